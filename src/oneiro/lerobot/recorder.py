"""Adding episodes to a dataset with LeRobot's own writer, each one whole or not at all.

That writer leaves its files unreadable until it is closed. So it gets a hidden copy of the
dataset's metadata for each episode, and its files are moved over afterwards.
"""

from __future__ import annotations

import shutil
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lerobot.datasets import LeRobotDataset
from lerobot.utils.constants import DEFAULT_FEATURES

from oneiro.core.errors import OneiroError
from oneiro.core.files import beside, flush, is_vacant, read_json
from oneiro.core.ownership import files_under
from oneiro.data import layout
from oneiro.robot.controller import Reading

METADATA, READY = "meta", "ready"


@dataclass(frozen=True)
class LeRobotRecorder:
    features: dict[str, Any]
    robot_type: str
    fps: int
    encoder: Any

    def prepare(self, root: Path, columns: Mapping[str, int]) -> None:
        _move_in(root)
        if is_vacant(root):
            return
        before = _shapes(read_json(root / layout.INFO).get("features", {}))
        now = _shapes(self._features(columns))
        if differing := sorted(key for key in before | now if before.get(key) != now.get(key)):
            raise OneiroError(
                f"{root} was begun with another '{differing[0]}'. Give the robot the flags that it "
                "had then, or move that dataset away."
            )

    def append(
        self, root: Path, columns: Mapping[str, int], rows: Iterable[Reading], task: str
    ) -> None:
        aside, name = beside(root, "partial"), f"local/rollout_{root.name}"
        shutil.rmtree(aside, ignore_errors=True)
        writing = {
            "rgb_encoder": self.encoder,
            "streaming_encoding": True,
            "encoder_drop_on_full": False,
        }
        if is_vacant(root):
            features = self._features(columns)
            dataset = LeRobotDataset.create(
                name, self.fps, features, aside, self.robot_type, **writing
            )
        else:
            shutil.copytree(root / METADATA, aside / METADATA)
            dataset = LeRobotDataset.resume(name, aside, **writing)
        try:
            for row in rows:
                dataset.add_frame({**row, "task": task})
            dataset.save_episode()
        finally:
            dataset.finalize()
        for path in list(files_under(aside)):
            kept = root / path.relative_to(aside)
            if kept.is_file() and kept.read_bytes() == path.read_bytes():
                path.unlink()
            else:
                flush(path)
        aside.rename(beside(root, READY))
        _move_in(root)

    def _features(self, columns: Mapping[str, int]) -> dict[str, Any]:
        own = {
            k: {"dtype": "float32", "shape": (size,), "names": None} for k, size in columns.items()
        }
        return self.features | own


def _shapes(features: Mapping[str, Any]) -> dict[str, list[int]]:
    return {key: list(own["shape"]) for key, own in features.items() if key not in DEFAULT_FEATURES}


def _move_in(root: Path) -> None:
    """The files of an episode that is ready. A move that was cut short is finished."""
    if not (ready := beside(root, READY)).is_dir():
        return
    names = [path.relative_to(ready) for path in files_under(ready)]
    # Until the metadata names them, the new files are no part of the dataset.
    for name in sorted(names, key=lambda own: (own.parts[0] == METADATA, own == Path(layout.INFO))):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (ready / name).replace(root / name)
        flush((root / name).parent)
    shutil.rmtree(ready)
