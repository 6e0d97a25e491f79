"""The episodes that `collect` plays in one scene: the policy's own, then replays and detours."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from oneiro.core.interfaces import Observation, Scene
from oneiro.core.spec import ActionSpec
from oneiro.data.action_kinds import recognise_actions
from oneiro.data.episode import Episode
from oneiro.envs.real import RealEnv
from oneiro.rollout.actors import Player, replaying, taking_over, with_noise, with_varied_noise
from oneiro.rollout.loop import Actor
from oneiro.rollout.recording import play
from oneiro.rollout.settings import CollectSettings

DETOUR_CHUNKS = 2

EpisodeId = tuple[Scene, int]
"""A scene, and which of its episodes this is. Together they fix the noise."""


def play_families(
    env: RealEnv, player: Player, scenes: list[Scene], settings: CollectSettings, most: int
) -> list[list[Episode]]:
    """For each scene, its episode followed by its replays and detours; `most` episodes in all."""
    recorder = _Recorder(env, player, settings)
    originals = dict(zip(scenes, recorder.originals(scenes), strict=True))
    families = {scene: [episode] for scene, episode in originals.items()}
    succeeded = [scene for scene in scenes if originals[scene].succeeded]
    unsafe = [scene for scene in scenes if originals[scene].violations.any()]
    again = (
        (recorder.replays, succeeded, range(1, 1 + settings.replays)),
        (recorder.detours, unsafe, range(1 + settings.replays, settings.episodes_per_scene)),
    )
    room = most - len(scenes)
    for repeat, chosen, numbers in again:
        ids = [(scene, number) for scene in chosen for number in numbers][:room]
        room -= len(ids)
        together = env.capacity or max(1, len(ids))
        for first in range(0, len(ids), together):
            batch = ids[first : first + together]
            episodes = repeat(batch, [originals[scene] for scene, _ in batch])
            for (scene, _), episode in zip(batch, episodes, strict=True):
                families[scene].append(replace(episode, replay=True))
    return list(families.values())


@dataclass(frozen=True)
class _Recorder:
    env: RealEnv
    player: Player
    settings: CollectSettings

    def originals(self, scenes: list[Scene]) -> list[Episode]:
        ids = [(scene, 0) for scene in scenes]
        act, generators = self.player.actor(self.env, scenes), _generators(ids)
        settings, action = self.settings, self.env.spec.action
        if settings.vary_noise:
            act = with_varied_noise(act, action, settings.noise, settings.step_noise, generators)
        else:
            act = self._noisy(act, settings.noise, generators, np.zeros(len(scenes), int))
        return self._play(ids, act)

    def replays(self, ids: list[EpisodeId], originals: list[Episode]) -> list[Episode]:
        generators, first = _generators(ids), np.zeros(len(ids), int)
        if self.settings.late_replays:
            for row, episode in enumerate(originals):
                # By the chunk in which success is confirmed, the outcome is mostly settled.
                chunks = int(episode.success.argmax()) // self.player.chunk
                first[row] = generators[row].integers(max(1, chunks))
        script = self._script(originals)
        return self._play(ids, self._noisy(script, self.settings.replay_noise, generators, first))

    def detours(self, ids: list[EpisodeId], originals: list[Episode]) -> list[Episode]:
        violations = np.array([episode.violations.any(axis=1).argmax() for episode in originals])
        first = np.maximum(0, violations // self.player.chunk + 1 - DETOUR_CHUNKS)
        policy = self.player.actor(self.env, [scene for scene, _ in ids])
        act = taking_over(self._script(originals), policy, first)
        noise = self.settings.detour_noise
        return self._play(ids, self._noisy(act, noise, _generators(ids), first, DETOUR_CHUNKS))

    def _script(self, episodes: list[Episode]) -> Actor:
        chunk, steps = self.player.chunk, self.env.max_steps
        scripts = [self._as_shown_by(one).pad(one.actions, steps + chunk) for one in episodes]
        return replaying(scripts, chunk, self.env.spec.action, steps)

    def _as_shown_by(self, episode: Episode) -> ActionSpec:
        """Where an env does not state its kinds of action, 0 may be far from holding still."""
        spec = self.env.spec
        if not spec.action.assumed or spec.action.rests_at_pose:
            return spec.action
        shown = recognise_actions(spec.action, spec.state, [episode], spec.fps).action
        return shown if shown.rests_at_pose else spec.action

    def _noisy(
        self,
        act: Actor,
        noise: tuple[float, ...],
        generators: list[np.random.Generator],
        first: np.ndarray,
        span: float = math.inf,
    ) -> Actor:
        action, step_noise = self.env.spec.action, self.settings.step_noise
        return with_noise(act, action, noise, step_noise, generators, first, span)

    def _play(self, ids: list[EpisodeId], act: Actor) -> list[Episode]:
        scenes, every = [scene for scene, _ in ids], self.settings.every(self.player.chunk)

        def as_run(observation: Observation[Any]) -> np.ndarray:
            actions = np.asarray(act(observation))
            return self.env.spec.action.clip(actions) if self.env.kind.built_in else actions

        return play(self.env, scenes, as_run, record=True, every=every)


def _generators(ids: list[EpisodeId]) -> list[np.random.Generator]:
    return [np.random.default_rng([*scene, number + 1]) for scene, number in ids]
