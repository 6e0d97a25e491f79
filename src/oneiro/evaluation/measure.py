"""Measuring one policy in real episodes."""

from __future__ import annotations

from functools import partial

import numpy as np

from oneiro.core.interfaces import Scene
from oneiro.core.monitor import SILENT, Monitor
from oneiro.envs.real import RealEnv
from oneiro.episodes.episode import Episode
from oneiro.episodes.steps.recorder import Recorder
from oneiro.evaluation.live import recorded_steps
from oneiro.evaluation.results import Protocol, Score, tally
from oneiro.rollout.actors import Player
from oneiro.rollout.recording import play

SCENES_PER_BATCH = 64


def measure(
    env: RealEnv,
    player: Player,
    seed: int,
    episodes: int,
    recorded: int = 0,
    monitor: Monitor = SILENT,
    label: str = "eval",
    recorder: Recorder | None = None,
) -> tuple[Score, list[Episode]]:
    """Also returns the first `recorded` episodes, with all their frames."""
    scenes = [Scene(seed, number) for number in range(episodes)]
    success, violated, recordings = [], [], []
    with monitor.task(label, episodes) as progress:
        for part, record in ((scenes[:recorded], True), (scenes[recorded:], False)):
            for start in range(0, len(part), SCENES_PER_BATCH):
                batch = part[start : start + SCENES_PER_BATCH]
                follow = partial(recorded_steps, recorder, label, env, batch) if recorder else None
                played = play(
                    env, batch, player.actor(env, batch), record, follow if record else None
                )
                success += [episode.succeeded for episode in played]
                violated += [episode.violations.any(axis=0) for episode in played]
                recordings += played if record else []
                progress(len(success), f"measured success {np.mean(success):.0%}")
    kind = env.kind
    protocol = Protocol(
        kind.name,
        seed,
        kind.max_steps,
        player.chunk,
        player.exploration,
        kind.spec.action.rest,
        kind.versions,
    )
    fields = tally(np.array(success), np.array(violated), kind.spec.cost_channels)
    if f"{kind.name}:{seed}" in player.seen_scenes:
        fields["warnings"] = (
            f"{player.name} was shaped by scenes of seed {seed}, so its score is optimistic. "
            "Use another --seed.",
        )
    score = Score(policy=player.name, fingerprint=player.fingerprint, protocol=protocol, **fields)
    return score, recordings
