"""Reading and checking a LeRobot v3.0 dataset's `meta` folder."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from oneiro.core.errors import OneiroError, require_positive
from oneiro.core.files import read_json
from oneiro.core.interfaces import Scene
from oneiro.core.records import from_plain
from oneiro.episodes import layout

HELD_OUT_EVERY = 10
MAX_EPISODE_FRAMES = 100_000


@dataclass(frozen=True)
class Feature:
    dtype: str
    shape: tuple[int, ...]
    names: Any = None
    info: Any = None


@dataclass(frozen=True)
class Info:
    fps: float
    total_episodes: int
    total_frames: int
    features: dict[str, Feature]
    data_path: str
    video_path: str | None = None

    def __post_init__(self) -> None:
        require_positive(self, "fps", "total_episodes")

    @property
    def camera_keys(self) -> list[str]:
        def is_depth(feature: Feature) -> bool:
            info = feature.info if isinstance(feature.info, dict) else {}
            return bool(info.get("is_depth_map") or info.get("video.is_depth_map"))

        return [
            key
            for key, feature in self.features.items()
            if feature.dtype in ("image", "video") and not is_depth(feature)
        ]


@dataclass(frozen=True)
class Entry:
    """Where an episode is stored."""

    number: int
    length: int
    data_path: Path
    videos: dict[str, tuple[Path, float]]
    """For each video feature, its file and the second at which the episode starts."""
    scene: Scene | None
    replay: bool

    @property
    def held_out(self) -> bool:
        """Every tenth scene is never trained on. Its replays are held out with it."""
        number = self.number if self.scene is None else self.scene.number
        return number % HELD_OUT_EVERY == HELD_OUT_EVERY - 1


@contextmanager
def reading(path: Path, what: str = "") -> Iterator[None]:
    """Report any fault in a dataset's file as the user's to fix, naming the file."""
    context = f" ({what})" if what else ""
    if not path.is_file():
        raise OneiroError(f"{path} is missing{context}. Restore it, or copy the dataset again.")
    try:
        yield
    except KeyError as error:
        raise OneiroError(f"{path} lacks {error}{context}. Copy the dataset again.") from None
    except (pa.ArrowException, OSError, ValueError, TypeError, IndexError) as error:
        raise OneiroError(f"{path} is damaged{context}: {error}. Copy the dataset again.") from None


def read_info(root: Path) -> Info:
    path = root / layout.INFO
    if not path.is_file():
        raise OneiroError(
            f"{root} is not a LeRobot dataset: it has no {layout.INFO}. "
            "Give the dataset's top folder, or record one with `oneiro collect`."
        )
    content = read_json(path)
    version = str(content.get("codebase_version")).casefold()
    if version != "v3.0" or content.get("storage_format", "lerobot") != "lerobot":
        raise OneiroError(
            f"{path} says version {version}, and Oneiro reads LeRobot v3.0 in parquet. "
            "Convert the dataset with LeRobot's own converter."
        )
    if isinstance(features := content.get("features"), dict):
        content["features"] = {key: _known(Feature, value) for key, value in features.items()}
    return from_plain(Info, _known(Info, content), path)


def read_tasks(root: Path) -> tuple[str, ...]:
    path = root / layout.TASKS
    with reading(path):
        columns = pq.ParquetFile(path).read().to_pydict()
        texts = columns.get("task") or columns["__index_level_0__"]
        by_index = dict(zip(columns["task_index"], texts, strict=True))
        return tuple(str(by_index[index]) for index in range(len(by_index)))


def read_entries(root: Path, info: Info) -> list[Entry]:
    entries = {}
    for path in sorted(root.glob("meta/episodes/*/[!.]*.parquet")):
        with reading(path):
            file = pq.ParquetFile(path)
            wanted = [name for name in file.schema_arrow.names if not name.startswith("stats/")]
            for row in file.read(wanted).to_pylist():
                entries[row["episode_index"]] = _entry(root, info, row)
    # Rows beyond the total belong to a shard whose writer was interrupted.
    for number in range(info.total_episodes):
        if number not in entries:
            raise OneiroError(
                f"{root / layout.INFO} counts {info.total_episodes} episodes, but meta/episodes "
                f"lacks episode {number}. Copy the dataset again."
            )
    return [entries[number] for number in range(info.total_episodes)]


def _known(record: Any, table: Any) -> Any:
    """LeRobot adds keys between releases, so ignore those that we do not read."""
    names = {field.name for field in fields(record)}
    return {k: v for k, v in table.items() if k in names} if isinstance(table, dict) else table


def _entry(root: Path, info: Info, row: dict[str, Any]) -> Entry:
    def place(template: str | None, prefix: str, **names: str) -> Path:
        indices = {name: int(row[f"{prefix}/{name}"]) for name in ("chunk_index", "file_index")}
        return root / _fill(template or "", indices | names, root)

    number, length = row["episode_index"], int(row["length"])
    if not 0 < length <= MAX_EPISODE_FRAMES:
        raise ValueError(f"episode {number} has {length} frames, not 1 to {MAX_EPISODE_FRAMES}")
    videos = {
        key: (
            place(info.video_path, f"videos/{key}", video_key=key),
            float(row[f"videos/{key}/from_timestamp"]),
        )
        for key in info.camera_keys
        if info.features[key].dtype == "video"
    }
    has_scene = row.get(layout.SCENE_SEED) is not None
    scene = Scene(row[layout.SCENE_SEED], row[layout.SCENE_NUMBER]) if has_scene else None
    replay = bool(row.get(layout.REPLAY))
    return Entry(number, length, place(info.data_path, "data"), videos, scene, replay)


def _fill(template: str, values: dict[str, Any], root: Path) -> Path:
    """Fill in a path template without `str.format`, which would follow attributes."""
    filled = re.sub(
        r"\{(\w+)(?::0(\d)d)?\}",
        lambda match: str(values.get(match[1], match[0])).zfill(int(match[2] or 0)),
        template,
    )
    path = Path(filled)
    if not filled or "{" in filled or path.is_absolute() or ".." in path.parts:
        raise OneiroError(
            f"{root / layout.INFO}: the path template '{template}' must name a file inside the "
            "dataset, using only chunk_index, file_index and video_key."
        )
    return path
