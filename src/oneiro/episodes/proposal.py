"""The settings that a dataset suggests for a world of its robot."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from oneiro.core.monitor import Monitor
from oneiro.core.spec import Kind, Spec
from oneiro.episodes.corpus import Corpus
from oneiro.episodes.dataset import Dataset

# The released worlds see 256 x 256 pixels, and Wan's sides are multiples of 32.
WORLD_PIXELS, LARGE_SIDE_MULTIPLE, SMALL_SIDE_MULTIPLE = 256 * 256, 32, 16
WORLD_FPS, LATENT_FRAMES = 10, 4
# The n_action_steps of LeRobot's pi0.5 and SmolVLA.
USUAL_CHUNK = 50
SAMPLED_EPISODES = 50
# A robot takes about this long to follow an action.
LAG_SECONDS = 0.1
LEAST_CORRELATION = 0.5


def propose(dataset: Dataset) -> dict[str, Any]:
    """The `[robot]` table of `fit world`. It is empty where the defaults serve."""
    spec, table = dataset.spec, dict[str, Any]()
    if spec != spec.robot:
        return table
    if (stride := round(spec.fps / WORLD_FPS)) > 1:
        table["stride"] = stride
    if (size := world_size(spec.height, spec.width)) != (spec.height, spec.width):
        table["size"] = list(size)
    kinds = apparent_kinds(dataset) if spec.action.assumed else ()
    if "absolute" in kinds:
        table["actions"] = _shortest(kinds)
    if "stride" in table or spec.action.rests_at_pose or set(kinds) == {"absolute"}:
        block = LATENT_FRAMES * table.get("stride", 1)
        table["chunk"] = max(1, USUAL_CHUNK // block) * block
    return table


def as_flags(table: dict[str, Any]) -> str:
    return " ".join(
        " ".join([f"--robot.{name}", *map(str, np.atleast_1d(value))])
        for name, value in table.items()
    )


def world_size(height: int, width: int) -> tuple[int, int]:
    """About the same shape, in no more than about a released world's pixels."""
    shrink = min(1.0, math.sqrt(WORLD_PIXELS / (height * width)))
    if shrink == 1:
        rows, columns = (max(1, round(side / SMALL_SIDE_MULTIPLE)) for side in (height, width))
        return rows * SMALL_SIDE_MULTIPLE, columns * SMALL_SIDE_MULTIPLE
    rows, columns = (max(1, int(side * shrink / LARGE_SIDE_MULTIPLE)) for side in (height, width))
    near = [(r, c) for r in (rows, max(1, rows - 1)) for c in (columns, max(1, columns - 1))]
    rows, columns = min(near, key=lambda cells: abs(math.log(cells[0] * width / cells[1] / height)))
    return rows * LARGE_SIDE_MULTIPLE, columns * LARGE_SIDE_MULTIPLE


def apparent_kinds(dataset: Dataset) -> tuple[Kind, ...]:
    """A target says where the state will be, and a delta how it changes. Empty without a state."""
    spec, lag = dataset.spec, max(1, round(dataset.spec.fps * LAG_SECONDS))
    numbers = range(0, len(dataset), -(-len(dataset) // SAMPLED_EPISODES))
    episodes = [episode for episode in dataset.stream(numbers, ()) if len(episode) > lag]
    if not (spec.state and episodes):
        return ()
    actions = np.concatenate([episode.actions[:-lag] for episode in episodes])
    before = np.concatenate([episode.states[:-lag] for episode in episodes])
    after = np.concatenate([episode.states[lag:] for episode in episodes])
    places, changes = _correlations(actions, after), _correlations(actions, after - before)
    kinds: list[Kind] = []
    for number, columns in enumerate(_candidates(spec)):
        to_beat = max(changes[number, columns].max(), LEAST_CORRELATION)
        unmoved = np.ptp(actions[:, number]) == 0 and actions[0, number] != 0
        kinds.append("absolute" if unmoved or places[number, columns].max() > to_beat else "delta")
    return tuple(kinds)


def warn_of_absolute_actions(corpus: Corpus, flag: str, monitor: Monitor) -> None:
    if corpus.spec.action.assumed and "absolute" in (kinds := apparent_kinds(corpus.datasets[0])):
        monitor.warn(
            f"{corpus.datasets[0].root} does not say what its actions are, so they are taken for "
            f"deltas. Its state follows them as targets: pass {flag} {' '.join(_shortest(kinds))}."
        )


def _shortest(kinds: Sequence[Kind]) -> list[Kind]:
    return list(kinds[:1] if len(set(kinds)) == 1 else kinds)


def _candidates(spec: Spec) -> list[list[int]]:
    """For each action, the state's number of the same name, or else all of them."""
    state = [name.casefold() for name in spec.state]
    names = (name.casefold() for name in spec.action.names)
    return [[state.index(name)] if name in state else list(range(len(state))) for name in names]


def _correlations(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """[N, A] and [N, B] to [A, B], without their signs. That of a constant is 0."""
    left, right = (
        (v - v.mean(axis=0)) / (v.std(axis=0) + 1e-9)
        for v in (first.astype(float), second.astype(float))
    )
    return np.asarray(np.abs(left.T @ right) / len(first))
