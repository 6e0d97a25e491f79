"""The frame stride, frame size and chunk that `fit world` takes where none is given."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from statistics import median

from oneiro.algorithms.fitting.job import stored_settings
from oneiro.algorithms.fitting.robot import RobotSettings
from oneiro.algorithms.fitting.settings import WorldFitSettings
from oneiro.core.monitor import Monitor
from oneiro.core.records import from_plain, to_plain
from oneiro.data.dataset import Dataset
from oneiro.data.proposal import as_flags, propose
from oneiro.world_model.video.config import CHUNK

PROPOSED = ("stride", "size", "chunk")


def with_proposal(
    settings: WorldFitSettings, roots: Sequence[Path], resumed: Path | None, monitor: Monitor
) -> WorldFitSettings:
    """What `inspect` proposes, for a new world model of a robot that Oneiro did not record.

    A pretrained init and an env each have a pace of their own, and so has a fit that is `resumed`.
    """
    given = to_plain(settings.robot)
    stored = stored_settings(resumed) if resumed else {}
    if settings.init or _has_any(given) or (stored and not _has_any(stored.get("robot", {}))):
        return settings
    datasets = [Dataset(root) for root in roots]
    if not datasets or any(dataset.origin for dataset in datasets):
        return settings
    table = {name: value for name, value in propose(datasets[0]).items() if name in PROPOSED}
    typical = median(entry.length for dataset in datasets for entry in dataset.entries)
    # Episodes of a second or so would be too short to learn from at that stride.
    if not table.keys() - {"chunk"} or typical <= 2 * CHUNK * table.get("stride", 0):
        return settings
    monitor.info(
        f"Taking {as_flags(table)}, as `inspect` proposes. With --robot.stride 1 the world model "
        "sees every frame at its full size."
    )
    return replace(settings, robot=from_plain(RobotSettings, given | table, roots[0]))


def _has_any(robot: dict[str, object]) -> bool:
    return any(robot.get(name) for name in PROPOSED)
