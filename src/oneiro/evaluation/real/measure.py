"""Measuring one policy in real episodes."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import compress

import numpy as np

from oneiro.core.interfaces import Scene
from oneiro.core.monitor import SILENT, Monitor, report_success
from oneiro.data.episode import Episode
from oneiro.data.identity import scene_hash
from oneiro.data.steps.recorder import Recorder
from oneiro.envs.real import RealEnv
from oneiro.evaluation.real.pooling import Outcome, pool
from oneiro.evaluation.real.step_records import recorded_steps
from oneiro.evaluation.results import Score
from oneiro.rollout.actors import Player
from oneiro.rollout.recording import CutShortError, play

SCENES_PER_BATCH = 64


def measure(env: RealEnv, player: Player, seed: int, episodes: int) -> Score:
    outcomes, _ = play_scenes(env, player, seed, episodes, {})
    return pool([env.kind], [outcomes], player, seed)


def play_scenes(
    env: RealEnv,
    player: Player,
    seed: int,
    episodes: int,
    known: dict[str, Outcome],
    *,
    filmed: int = 0,
    after_batch: Callable[[], None] = lambda: None,
    monitor: Monitor = SILENT,
    label: str = "eval",
    recorder: Recorder | None = None,
) -> tuple[list[Outcome], list[Episode]]:
    """Every scene's outcome, and the first `filmed` episodes with all their frames.

    Outcomes go into `known` as they come, by scene number. Those already there are not played
    again, except for their films.
    """
    scenes = [Scene(seed, number) for number in range(episodes)]
    # A simulator resets far faster while it stays with one task.
    unfilmed = [scene for scene in scenes[filmed:] if str(scene.number) not in known]
    unfilmed.sort(key=lambda scene: env.kind.task(scene).name)
    films: list[Episode] = []
    env.surveying = True
    successes = [known[key].success for key in map(str, range(filmed, episodes)) if key in known]

    def note(batch: Sequence[Scene], played: dict[int, Episode]) -> None:
        for row, episode in played.items():
            violated = compress(env.spec.cost_channels, episode.violations.sum(axis=0))
            seen = env.first_seen
            assert seen is not None
            start = scene_hash(seen.frames[row], np.asarray(seen.state)[row], episode.instruction)
            outcome = Outcome(episode.succeeded, tuple(violated), episode.instruction, start)
            known[str(batch[row].number)] = outcome
            successes.append(episode.succeeded)

    with monitor.task(label, episodes, len(successes)) as progress:
        for part, record in ((scenes[:filmed], True), (unfilmed, False)):
            # Films hold every camera, since the report's world model may need any of them.
            env.look_through(env.kind.spec.cameras if record else player.cameras)
            for batch in _batches(part, env.capacity or SCENES_PER_BATCH):
                follow = partial(recorded_steps, recorder, label, env, batch) if recorder else None
                try:
                    act = player.actor(env, batch)
                    played = play(env, batch, act, record, follow if record else None)
                except CutShortError as error:
                    note(batch, error.finished)
                    raise
                note(batch, dict(enumerate(played)))
                after_batch()
                films += played if record else []
                report_success(progress, len(successes), successes)
    return [known[str(scene.number)] for scene in scenes], films


def _batches(scenes: list[Scene], size: int) -> Iterator[list[Scene]]:
    return (scenes[start : start + size] for start in range(0, len(scenes), size))
