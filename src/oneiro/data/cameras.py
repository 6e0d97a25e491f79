"""Which of a dataset's picture features are cameras that a policy or a world model can use."""

from __future__ import annotations

from collections.abc import Container
from contextlib import suppress
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from oneiro.data.groot import Modality
from oneiro.data.media import is_depth_image, is_depth_video
from oneiro.data.metadata import Entry, Info

PROBE_BYTES = 2**20


def unusable_pictures(
    info: Info, first: Entry, modality: Modality, ours: Container[str]
) -> dict[str, str]:
    """Each such feature's key, and why. Those that are `ours` are known to be cameras."""
    reasons = {}
    for key, feature in info.features.items():
        if feature.dtype not in ("image", "video") or key in ours:
            continue
        clip, one_channel = first.videos.get(key), len(feature.shape) == 2 or 1 in feature.shape
        if feature.is_depth or (
            is_depth_video(clip.path, one_channel) if clip else _holds_depth(first.data_path, key)
        ):
            reasons[key] = "it holds depth, and Oneiro reads only colour or grey pictures"
        elif clip and modality.videos and key not in modality.videos and not clip.path.exists():
            reasons[key] = "it has no videos, and GR00T's modality.json does not use it"
    return reasons


def _holds_depth(path: Path, key: str) -> bool:
    # A fault in the file is named when the episode is read.
    with suppress(pa.ArrowException, OSError, KeyError, TypeError, StopIteration):
        file = pq.ParquetFile(path.absolute(), buffer_size=PROBE_BYTES)
        batch = next(file.iter_batches(1, columns=[key], use_threads=False))
        return is_depth_image(batch[key][0].as_py()["bytes"])
    return False
