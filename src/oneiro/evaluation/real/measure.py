"""Measuring one policy in real episodes."""

from __future__ import annotations

from collections.abc import Callable
from itertools import compress

import numpy as np

from oneiro.core.interfaces import Scene
from oneiro.core.monitor import SILENT, Monitor, report_success
from oneiro.data.episode import Episode
from oneiro.data.identity import scene_hash
from oneiro.data.steps.recorder import Recorder
from oneiro.envs.real import RealEnv
from oneiro.evaluation.real.pooling import Outcome, pool
from oneiro.evaluation.real.step_records import film
from oneiro.evaluation.results import Score
from oneiro.rollout.actors import Player
from oneiro.rollout.lanes import Lanes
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
    finished: dict[str, Outcome] = {}  # The lanes write here, since `known` may be being saved.

    def play_batch(lane: RealEnv, batch: list[Scene], record: bool) -> list[Episode]:
        try:
            if record:
                played = film(lane, player, batch, recorder, label)
            else:
                lane.look_through(player.cameras)
                played = play(lane, batch, player.actor(lane, batch), record=False)
        except CutShortError as error:
            finished.update(_outcomes(lane, batch, error.finished))
            raise
        finished.update(_outcomes(lane, batch, dict(enumerate(played))))
        return played

    with monitor.task(label, episodes, len(successes)) as progress, Lanes(env, player) as lanes:
        size = lanes.capacity or SCENES_PER_BATCH
        jobs = [
            (record, lanes.submit(play_batch, part[start : start + size], record))
            for part, record in ((scenes[:filmed], True), (unfilmed, False))
            for start in range(0, len(part), size)
        ]
        for record, result in jobs:
            try:
                played = result()
            finally:
                known.update(finished)
            after_batch()
            films += played if record else []
            successes += [episode.succeeded for episode in played]
            report_success(progress, len(successes), successes)
    return [known[str(scene.number)] for scene in scenes], films


def _outcomes(env: RealEnv, batch: list[Scene], played: dict[int, Episode]) -> dict[str, Outcome]:
    """By scene number, for those rows of the env's latest batch."""
    outcomes, seen = {}, env.first_seen
    for row, episode in played.items():
        assert seen is not None
        violated = compress(env.spec.cost_channels, episode.violations.sum(axis=0))
        start = scene_hash(seen.frames[row], np.asarray(seen.state)[row], episode.instruction)
        outcome = Outcome(episode.succeeded, tuple(violated), episode.instruction, start)
        outcomes[str(batch[row].number)] = outcome
    return outcomes
