"""What a teacher is asked to imagine: a policy's rollouts, or recorded actions with noise."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from oneiro.backend.noise import RowNoise
from oneiro.config.recipes import architecture_defaults
from oneiro.core.errors import OneiroError
from oneiro.core.files import fingerprint
from oneiro.core.interfaces import Observation
from oneiro.episodes.corpus import Corpus
from oneiro.episodes.metadata import HELD_OUT_EVERY
from oneiro.episodes.starts import StartBatch, StartPool
from oneiro.fitting.settings import DistillSettings
from oneiro.rollout.actors import replaying, with_noise
from oneiro.rollout.imagined import RolloutBatch
from oneiro.rollout.pairing import on_frames, pair_with_world
from oneiro.world.config import CHUNK, WorldConfig


class Lessons:
    """Every tenth start is held out, for the fidelity report."""

    identity: dict[str, Any]
    """What tells these lessons from others, when a job is resumed."""
    seen_scenes: set[str]

    def __init__(self, source: object, held_out: Sequence[bool]) -> None:
        if not any(held_out) or all(held_out):
            raise OneiroError(
                f"{source} has too few scenes to hold every tenth out for the fidelity report. "
                f"Give at least {HELD_OUT_EVERY}."
            )
        self._held_out = np.array(held_out)

    def draw(self, groups: int, group_size: int, held_out: bool, seed: int) -> RolloutBatch:
        pool = np.flatnonzero(self._held_out == held_out)
        chosen = np.random.default_rng(seed).choice(pool, groups, replace=groups > len(pool))
        return self._takes(np.sort(chosen), group_size, seed)

    def _takes(self, chosen: np.ndarray, group_size: int, seed: int) -> RolloutBatch:
        raise NotImplementedError


class PolicyLessons(Lessons):
    def __init__(
        self,
        folder: Path,
        starts: StartPool,
        world: WorldConfig,
        settings: DistillSettings,
        device: torch.device,
    ) -> None:
        files, self._steps, _ = pair_with_world(folder, settings.vla, world, "the teacher")
        config = files.config
        numbers = range(1, 1 + len(starts.initial))
        super().__init__(starts.folder, [number % HELD_OUT_EVERY == 0 for number in numbers])
        self._starts, self._world, self._device = starts, world, device
        self._policy = files.load(device)
        own = architecture_defaults(config.architecture, "train").get("grpo", {})
        usual = DistillSettings.exploration
        self._policy.exploration = settings.exploration * (own.get("exploration", usual) / usual)
        self.identity = {
            "policy": files.fingerprint,
            "starts": fingerprint(starts.folder, [starts.files]),
        }
        self.seen_scenes = {*config.seen_scenes, *starts.config.seen_scenes}

    def _takes(self, chosen: np.ndarray, group_size: int, seed: int) -> RolloutBatch:
        rows, policy = len(chosen) * group_size, self._policy
        noise = RowNoise(seed, rows, self._device)

        def explore(observation: Observation[Any]) -> Tensor:
            seen = observation.narrowed(self._world.spec, policy.spec)
            return policy.sample(seen, self._steps, noise)[0]

        starts = self._starts.take(self._starts.initial[chosen])
        act = on_frames(explore, self._world.spec)
        return RolloutBatch(starts, group_size, act, np.full(rows, self._world.frames_within()))


class DatasetLessons(Lessons):
    """Only first frames and actions are used, so the datasets need no labels."""

    def __init__(self, datasets: Sequence[Path], world: WorldConfig, exploration: float) -> None:
        self._corpus = corpus = Corpus.of_world(datasets, world.spec, "The teacher")
        super().__init__(corpus, [entry.held_out for entry in corpus.entries])
        self._world, self._exploration = world, exploration
        frames = sum(entry.length for entry in corpus.entries)
        self.identity = {"episodes": len(corpus), "frames": frames}
        self.seen_scenes = corpus.seen_scenes

    def _takes(self, chosen: np.ndarray, group_size: int, seed: int) -> RolloutBatch:
        action, limit = self._world.spec.action, self._world.frames_within()
        starts, scripts = [], []
        for episode in self._corpus.stream(chosen.tolist()):
            starts.append(StartBatch.at(episode, 0, action.rest))
            scripts += [episode.actions[:limit]] * group_size
        lengths = np.array([min(len(script) + CHUNK, limit) for script in scripts])
        generators = [np.random.default_rng([seed, row]) for row in range(len(scripts))]
        # The first row of each group plays the recording as it is.
        first_noisy = np.where(np.arange(len(scripts)) % group_size, 0, limit)
        replay = replaying(scripts, CHUNK, action, limit)
        act = with_noise(replay, action, [self._exploration], 0, generators, first_noisy)
        return RolloutBatch(StartBatch.joined(starts), group_size, act, lengths)
