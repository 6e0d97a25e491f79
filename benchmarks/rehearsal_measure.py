"""A policy's success at the rehearsal's table, in scenes that teach and choose nothing.

It plays a sitting's scenes at once, and draws only the frames that the policy reads.
"""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

import numpy as np
from rehearsal_table import SITTING_SCENES, Table

from oneiro.core.interfaces import Observation, Scene
from oneiro.envs.tabletop.spec import ARM_SPEC, ARM_TASKS
from oneiro.policies.acting import episode_actor
from oneiro.policies.frozen import open_frozen
from oneiro.rollout.loop import Actor


def measure(policy: Path, seed: int, scenes: int) -> dict[str, list[bool]]:
    """Whether each scene succeeded, by task. The tasks take turns."""
    frozen, tasks = open_frozen(str(policy), offered=ARM_SPEC), list(ARM_TASKS)
    loaded, outcomes = frozen.load("cpu"), {task: [] for task in tasks}
    for first in range(0, scenes, SITTING_SCENES):
        numbers = range(first, min(first + SITTING_SCENES, scenes))
        tables = [Table(Scene(seed, number), tasks[number % len(tasks)]) for number in numbers]
        act = episode_actor(loaded, [table.scene for table in tables], frozen.chunk)
        _play(tables, act, frozen.history)
        for table in tables:
            outcomes[table.task].append(table.succeeded_at is not None)
    return outcomes


def _play(tables: list[Table], act: Actor, history: int) -> None:
    seen = [[_look(table)] for table in tables]  # Each table's latest `history` steps.
    while rows := [row for row, table in enumerate(tables) if not table.is_over]:
        instructions = tuple(ARM_TASKS[tables[row].task] for row in rows)
        *earlier, latest = (
            Observation(np.array(rows), *map(np.stack, zip(*step, strict=True)), instructions)
            for step in zip(*(seen[row] for row in rows), strict=True)
        )
        for row, chunk in zip(rows, act(replace(latest, earlier=tuple(earlier))), strict=True):
            table, seen[row] = tables[row], []
            for number, targets in enumerate(chunk):
                if not table.is_over:
                    table.move(targets)
                if len(chunk) - number <= history:
                    seen[row].append(_look(table))


def _look(table: Table) -> tuple[np.ndarray, np.ndarray]:
    return np.stack([table.render(camera) for camera in ARM_SPEC.cameras]), table.state()
