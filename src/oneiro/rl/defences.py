"""Keeping training on starts that can teach, and stopping it when it only learns to fool."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from oneiro.backend.noise import derive_seed
from oneiro.core.interfaces import Env
from oneiro.episodes.starts import StartPool
from oneiro.evaluation.measure import SCENES_PER_BATCH
from oneiro.evaluation.rates import logged_rate
from oneiro.world.config import CHUNK

REMEMBERED_STARTS = 256


def decided_keyframes(env: Env[Any, Any], starts: StartPool, seed: int) -> list[int]:
    """Those at which the world pays a robot that only holds still."""
    decided = []
    for first in range(0, len(starts.keyframes), SCENES_PER_BATCH):
        positions = starts.keyframes[first : first + SCENES_PER_BATCH]
        batch = starts.take(positions)
        still = [env.spec.action.pad(led, len(led) + CHUNK)[-CHUNK:] for led in batch.actions]
        env.reset(batch, seed=derive_seed(seed, "decided", first))
        actions = np.stack(still).repeat(starts.config.spec.frame_stride, axis=1)
        paid = env.step(torch.from_numpy(actions)).success.any(dim=1)
        decided += positions[paid.cpu().numpy()].tolist()
    return decided


def revisiting(chosen: np.ndarray, differing: Sequence[int], share: float, seed: int) -> np.ndarray:
    """`chosen`, with about a `share` of it replaced by starts whose last group differed."""
    random = np.random.default_rng(seed)
    spare = np.setdiff1d(np.array(differing, int), chosen)
    count = min(len(spare), random.binomial(len(chosen), share))
    result = chosen.copy()
    result[random.choice(len(chosen), count, replace=False)] = random.choice(spare, count, False)
    return result


def still_differing(
    earlier: Sequence[int], chosen: np.ndarray, differed: np.ndarray
) -> tuple[int, ...]:
    """The latest starts whose last group had both outcomes, the oldest first."""
    played = set(chosen.tolist())
    kept = [start for start in earlier if start not in played]
    return tuple(dict.fromkeys([*kept, *chosen[differed].tolist()]))[-REMEMBERED_STARTS:]


def gap_growth(rows: Sequence[dict[str, Any]]) -> float:
    """By how much more than at first imagined success leads measured success, at the last look.

    It is 0 while the two scores' intervals overlap, so that a few episodes stop nothing.
    """
    looks = [row for row in rows if "measured/success" in row]
    if len(looks) < 2:
        return 0.0
    first, last = looks[0], looks[-1]
    if logged_rate(last, "imagined").low <= logged_rate(last, "measured").high:
        return 0.0
    return max(0.0, _gap(last) - max(0.0, _gap(first)))


def _gap(row: dict[str, Any]) -> float:
    return float(row["imagined/success"] - row["measured/success"])
