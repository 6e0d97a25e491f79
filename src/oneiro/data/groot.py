"""`meta/modality.json`, in which GR00T's datasets name their cameras and their vectors' parts."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from oneiro.core.files import read_json
from oneiro.core.spec import CAMERA_PREFIX
from oneiro.data import layout
from oneiro.data.faults import reading
from oneiro.data.metadata import Info


@dataclass(frozen=True)
class Modality:
    videos: tuple[str, ...] = ()
    """The features that GR00T reads."""
    names: dict[str, tuple[str, ...]] = field(default_factory=dict)
    """By feature, where its parts cover it: `gripper`, or `left_arm.0` in a longer part."""


def read_modality(root: Path, info: Info) -> Modality:
    if not (path := root / layout.MODALITY).is_file():
        return Modality()
    content, names = read_json(path), {}
    with reading(path, remedy="Correct it, or remove it: Oneiro can do without."):
        videos = [
            dict(video).get("original_key") or CAMERA_PREFIX + name
            for name, video in dict(content.get("video", {})).items()
        ]
        for group, key in (("action", info.action_key), ("state", info.state_key)):
            if key in info.features:
                names[key] = _names(dict(content.get(group, {})), key, info.features[key].size)
    return Modality(tuple(videos), names)


def _names(parts: dict[str, Any], key: str, size: int) -> tuple[str, ...]:
    names = {}
    for name, part in parts.items():
        start, end = int(part["start"]), int(part["end"])
        if dict(part).get("original_key") in (None, key) and 0 <= start < end <= size:
            for place in range(start, end):
                names[place] = name if end - start == 1 else f"{name}.{place - start}"
    return tuple(names[place] for place in range(size)) if len(names) == size else ()
