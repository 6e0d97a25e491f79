"""The settings that a dataset suggests for a world model of its robot."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from oneiro.core.spec import Kind
from oneiro.data.dataset import Dataset

# The released world models see 256 x 256 pixels, and Wan's sides are multiples of 32.
WORLD_PIXELS, LARGE_SIDE_MULTIPLE, SMALL_SIDE_MULTIPLE = 256 * 256, 32, 16
WORLD_FPS, LATENT_FRAMES = 10, 4
# The n_action_steps of LeRobot's pi0.5 and SmolVLA.
USUAL_CHUNK = 50


def propose(dataset: Dataset) -> dict[str, Any]:
    """The `[robot]` table of `fit world`. It is empty where the defaults serve."""
    spec, table = dataset.spec, dict[str, Any]()
    if spec != spec.robot:
        return table
    if (stride := round(spec.fps / WORLD_FPS)) > 1:
        table["stride"] = stride
    if (size := world_size(spec.height, spec.width)) != (spec.height, spec.width):
        table["size"] = list(size)
    kinds = dataset.recognition.action.kinds if spec.action.assumed else ()
    if "absolute" in kinds:
        table["actions"] = _shortest(kinds)
    if "stride" in table or spec.action.rests_at_pose:
        block = LATENT_FRAMES * table.get("stride", 1)
        table["chunk"] = max(1, USUAL_CHUNK // block) * block
    return table


def as_flags(table: dict[str, Any]) -> str:
    return " ".join(
        " ".join([f"--robot.{name}", *map(str, np.atleast_1d(value))])
        for name, value in table.items()
    )


def world_size(height: int, width: int) -> tuple[int, int]:
    """About the same shape, in no more than about a released world model's pixels."""
    shrink = min(1.0, math.sqrt(WORLD_PIXELS / (height * width)))
    if shrink == 1:
        rows, columns = (max(1, round(side / SMALL_SIDE_MULTIPLE)) for side in (height, width))
        return rows * SMALL_SIDE_MULTIPLE, columns * SMALL_SIDE_MULTIPLE
    rows, columns = (max(1, int(side * shrink / LARGE_SIDE_MULTIPLE)) for side in (height, width))
    near = [(r, c) for r in (rows, max(1, rows - 1)) for c in (columns, max(1, columns - 1))]
    rows, columns = min(near, key=lambda cells: abs(math.log(cells[0] * width / cells[1] / height)))
    return rows * LARGE_SIDE_MULTIPLE, columns * LARGE_SIDE_MULTIPLE


def _shortest(kinds: Sequence[Kind]) -> list[Kind]:
    return list(kinds[:1] if len(set(kinds)) == 1 else kinds)
