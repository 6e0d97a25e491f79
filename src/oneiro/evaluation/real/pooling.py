"""From single episodes to a score: overall, for each env and for each task."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from oneiro.core.interfaces import Scene
from oneiro.core.protocol import Protocol
from oneiro.data.identity import seeds_of
from oneiro.data.instructions import MOST_TASKS, one_wording
from oneiro.envs.kind import EnvKind
from oneiro.evaluation.results import Score
from oneiro.evaluation.tally import if_shared, split_rates, tally, task_fields
from oneiro.rollout.actors import Player


@dataclass(frozen=True)
class Outcome:
    success: bool
    violated: tuple[str, ...]
    """Channels."""
    instruction: str = ""
    scene: str = ""
    """A hash of what could be observed at its start."""


def protocol_of(kinds: Sequence[EnvKind], player: Player, seed: int) -> Protocol:
    versions: dict[str, str] = {}
    for key in dict.fromkeys(key for kind in kinds for key in kind.versions):
        distinct = dict.fromkeys(kind.versions[key] for kind in kinds if key in kind.versions)
        versions[key] = " + ".join(distinct)
    return Protocol(
        " + ".join(kind.name for kind in kinds),
        seed,
        max(kind.max_steps for kind in kinds),
        player.chunk,
        player.exploration,
        kinds[0].spec.action.rest,
        versions,
        player.whole_chunk,
    )


def pool(
    kinds: Sequence[EnvKind], played: Sequence[Sequence[Outcome]], player: Player, seed: int
) -> Score:
    """`played` holds each env's outcomes, in the order of its scenes."""
    outcomes = [outcome for part in played for outcome in part]
    scenes = [
        (kind, Scene(seed, number))
        for kind, part in zip(kinds, played, strict=True)
        for number in range(len(part))
    ]
    channels = list(dict.fromkeys(name for kind in kinds for name in kind.spec.cost_channels))
    success = np.array([outcome.success for outcome in outcomes])
    violated = np.array([[name in o.violated for name in channels] for o in outcomes], bool)
    seen = tuple(outcome.scene for outcome in outcomes)
    clusters = _clusters(scenes, seen)
    split = partial(
        split_rates, success=success, violated=violated, channels=channels, clusters=clusters
    )
    envs, named = [kind.name for kind in kinds], [t.name for kind in kinds for t in kind.tasks]
    tasks = [
        task
        for kind, part in zip(kinds, played, strict=True)
        for task in _tasks(kind, part, seed, len(kinds) > 1)
    ]
    order = list(dict.fromkeys(filter(None, [*named, *tasks])))
    return Score(
        policy=player.name,
        fingerprint=player.fingerprint,
        protocol=protocol_of(kinds, player, seed),
        warnings=(*_warnings(kinds, player, seed, len(played[0])), *_repeats(kinds, played)),
        scenes=seen if all(seen) else None,
        envs=split([kind.name for kind, _ in scenes], envs) if len(envs) > 1 else None,
        **(task_fields(split(tasks, order), tasks) if order else {}),
        **tally(success, violated, channels, if_shared(clusters)),
    )


def _tasks(kind: EnvKind, outcomes: Sequence[Outcome], seed: int, pooled: bool) -> list[str]:
    """Each episode's, or "". An env that names no tasks has one for each of a few instructions."""
    if kind.tasks:
        return [kind.task(Scene(seed, number)).name for number in range(len(outcomes))]
    given = one_wording([outcome.instruction for outcome in outcomes])
    if all(given) and 1 < len(set(given)) <= MOST_TASKS:
        return [f"{kind.name}: {text}" if pooled else text for text in given]
    return [""] * len(outcomes)


def _clusters(scenes: list[tuple[EnvKind, Scene]], seen: Sequence[str]) -> np.ndarray:
    """Episodes that begin alike get one number, whatever their seeds promised."""
    numbers: dict[tuple[str, int | str], int] = {}
    clusters = []
    for (kind, scene), start in zip(scenes, seen, strict=True):
        stored = kind.init_state(scene)
        layout = kind.task(scene).name, (start or scene.number) if stored is None else stored
        clusters.append(numbers.setdefault(layout, len(numbers)))
    return np.array(clusters)


def _repeats(kinds: Sequence[EnvKind], played: Sequence[Sequence[Outcome]]) -> list[str]:
    warnings = []
    for kind, outcomes in zip(kinds, played, strict=True):
        starts = {outcome.scene for outcome in outcomes}
        has_layouts = any(task.init_states for task in kind.tasks)
        # Coarse pictures make a few scenes look alike by chance.
        if all(starts) and len(starts) <= len(outcomes) / 2 and not has_layouts:
            warnings.append(
                f"{len(outcomes)} episodes of {kind.name} began in only {len(starts)} different "
                "scenes, and the repeats of a scene count as one. Its reset should draw the scene "
                "from the seed that it is given."
            )
    return warnings


def _warnings(kinds: Sequence[EnvKind], player: Player, seed: int, episodes: int) -> list[str]:
    warnings = [warning for kind in kinds for warning in kind.warnings]
    if str(seed) in seeds_of(player.seen_scenes):
        warnings.append(
            f"{player.name} was shaped by scenes of seed {seed}, so its score is optimistic. "
            "Use another --seed."
        )
    warnings += [
        f"The {len(kind.tasks)} tasks of {kind.name} did not get equal shares of {episodes} "
        f"episodes. Make --episodes a multiple of {len(kind.tasks)}."
        for kind in kinds
        if kind.tasks and episodes % len(kind.tasks)
    ]
    return list(dict.fromkeys(warnings))
