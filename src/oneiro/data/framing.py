"""One size of frame for a dataset's cameras, whatever their own sizes are."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

from oneiro.core.errors import OneiroError
from oneiro.core.spec import CAMERA_PREFIX, MAX_FRAME_SIDE, Padded
from oneiro.data import layout
from oneiro.data.metadata import Feature, Info

MOST_CHANNELS = 4


def camera_sizes(info: Info, root: Path) -> dict[str, tuple[int, ...]]:
    """Each camera's height and width, as stored."""
    sizes: dict[str, tuple[int, ...]] = {}
    for key in info.camera_keys:
        feature = info.features[key]
        size = _picture_size(feature)
        if len(size) != 2 or not all(1 <= side <= MAX_FRAME_SIDE for side in size):
            raise OneiroError(
                f"{root / layout.INFO}: the camera {key} has the shape {feature.shape}. It needs a "
                f"height and a width from 1 to {MAX_FRAME_SIDE}, and channels. Correct it there."
            )
        sizes[key.removeprefix(CAMERA_PREFIX)] = size
    return sizes


def _picture_size(feature: Feature) -> tuple[int, ...]:
    """Converters often name the axes wrongly or not at all, so the names only settle a tie."""
    shape = feature.shape
    if len(shape) != 3:
        return shape[:-1]
    channels_first = shape[0] <= MOST_CHANNELS
    if channels_first == (shape[2] <= MOST_CHANNELS):
        channels_first = isinstance(feature.names, list) and "channel" in str(feature.names[:1])
    return shape[1:] if channels_first else shape[:-1]


def shared_frame(
    sizes: Mapping[str, tuple[int, ...]],
) -> tuple[tuple[int, int], tuple[Padded, ...]]:
    """The least frame that holds each picture, once all are scaled to the same longer side.

    Fitting that frame into a square then gives what fitting the picture itself would.
    """
    longest = max(map(max, sizes.values()))
    pictures = [
        Padded(camera, *(max(1, round(side * longest / max(size))) for side in size))
        for camera, size in sizes.items()
    ]
    frame = max(one.height for one in pictures), max(one.width for one in pictures)
    return frame, tuple(one for one in pictures if (one.height, one.width) != frame)
