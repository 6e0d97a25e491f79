"""The sizes and cameras that a LeRobot checkpoint lists as its features."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from oneiro.core.errors import OneiroError
from oneiro.core.spec import CAMERA_PREFIX
from oneiro.policies.lerobot.settings import known_part


@dataclass(frozen=True)
class _Feature:
    shape: tuple[int, ...]


def feature_shape(
    features: dict[str, dict[str, Any]], name: str, axes: int, path: Path
) -> tuple[int, ...]:
    shape = known_part(_Feature, features[name], path).shape if name in features else ()
    if len(shape) != axes or min(shape) < 1:
        raise OneiroError(f"{path} gives no size for '{name}'. Restore the file.")
    return shape


def camera_keys(cameras: tuple[str, ...], keys: list[str], folder: Path) -> tuple[str, ...]:
    """A camera that the checkpoint knows keeps its place. The others take the free ones in turn."""
    known = {key.removeprefix(CAMERA_PREFIX).casefold(): key for key in keys}
    wanted = [name.casefold() for name in cameras]
    if not 1 <= len(set(wanted)) == len(wanted) <= len(keys):
        raise OneiroError(
            f"{folder} has places for the cameras {', '.join(known) or 'of no name'}, and cannot "
            f"take {', '.join(cameras) or 'none'}. Name each at most once in --vla.cameras."
        )
    free = (key for name, key in known.items() if name not in wanted)
    return tuple(known.get(name) or next(free) for name in wanted)
