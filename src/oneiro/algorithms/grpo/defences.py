"""Dropping keyframes that teach nothing, and noticing a policy that exploits the world model."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from oneiro.algorithms.grpo.worker import Worker
from oneiro.backend.noise import derive_seed
from oneiro.core.monitor import Monitor
from oneiro.data.starts import StartPool
from oneiro.evaluation.rates import logged_rate
from oneiro.evaluation.real.measure import SCENES_PER_BATCH
from oneiro.world_model.video.config import CHUNK


def drop_decided_keyframes(starts: StartPool, worker: Worker, seed: int, monitor: Monitor) -> None:
    """Those at which the world model rewards a robot that only holds still. All ranks call it."""
    with worker.acting():
        own = _decided_keyframes(worker, starts, seed) if worker.ranks.leads else []
    if decided := worker.ranks.of_first(own):
        say = monitor.warn if len(decided) == len(starts.keyframes) else monitor.info
        say(
            f"Dropping {len(decided)} of {len(starts.keyframes)} keyframes, where the world pays "
            "for holding still."
        )
        starts.keyframes = np.setdiff1d(starts.keyframes, decided)


def _decided_keyframes(env: Worker, starts: StartPool, seed: int) -> list[int]:
    decided = []
    for first in range(0, len(starts.keyframes), SCENES_PER_BATCH):
        positions = starts.keyframes[first : first + SCENES_PER_BATCH]
        batch = starts.take(positions)
        still = [env.spec.action.pad(led, len(led) + CHUNK)[-CHUNK:] for led in batch.actions]
        env.reset(batch, seed=derive_seed(seed, "decided", first))
        actions = np.stack(still).repeat(starts.config.spec.frame_stride, axis=1)
        rewarded = env.step(torch.from_numpy(actions)).success.any(dim=1)
        decided += positions[rewarded.cpu().numpy()].tolist()
    return decided


def gap_growth(rows: Sequence[dict[str, Any]]) -> float:
    """How much the lead of imagined over measured success has grown since the first evaluation.

    It is 0 while the two scores' intervals overlap, so that a few episodes stop nothing.
    """
    evaluations = [row for row in rows if "measured/success" in row]
    if len(evaluations) < 2:
        return 0.0
    first, last = evaluations[0], evaluations[-1]
    if logged_rate(last, "imagined").low <= logged_rate(last, "measured").high:
        return 0.0
    return max(0.0, _gap(last) - max(0.0, _gap(first)))


def _gap(row: dict[str, Any]) -> float:
    return float(row["imagined/success"] - row["measured/success"])
