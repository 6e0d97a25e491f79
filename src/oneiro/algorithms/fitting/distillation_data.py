"""What a teacher imagines for its student: a policy's rollouts, or recorded actions with noise."""

from __future__ import annotations

import math
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from oneiro.algorithms.fitting.settings import DistillSettings
from oneiro.backend.noise import RowNoise, derive_seed
from oneiro.config.recipes import architecture_defaults
from oneiro.core.errors import OneiroError
from oneiro.core.files import fingerprint, format_stamp, read_document, remove, write_json
from oneiro.core.interfaces import Observation
from oneiro.core.monitor import Monitor, Progress
from oneiro.data import layout
from oneiro.data.corpus import Corpus, held_out_ids
from oneiro.data.dataset import Dataset
from oneiro.data.metadata import HELD_OUT_EVERY
from oneiro.data.starts import StartBatch, StartPool
from oneiro.data.writer import DatasetWriter
from oneiro.rollout.actors import replaying, with_noise
from oneiro.rollout.imagined import RolloutBatch, imagine_episodes
from oneiro.rollout.pairing import on_frames, pair_with_world
from oneiro.world_model.video.config import CHUNK, WorldConfig
from oneiro.world_model.video.imagination import Imagination

TRAINING_GROUP, FIDELITY_GROUP = 4, 8
GPU_GROUPS, CPU_GROUPS, BATCH_BYTES = 128, 16, 2**30
SHARD_EPISODES = 64
ROLLOUT_TIME_SHARE = 0.3
# If this many rollouts all end alike, more of them will not help.
HOPELESS_ROLLOUTS = 512
ROLLOUTS_FOLDER, ROLLOUTS_DONE = "rollouts", "rollouts.json"


class ActionSource(ABC):
    """Every tenth initial state is held out, for the fidelity report."""

    identity: dict[str, Any]
    """What tells this source from others, when a job is resumed."""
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
        return self._batch(np.sort(chosen), group_size, seed)

    @abstractmethod
    def _batch(self, chosen: np.ndarray, group_size: int, seed: int) -> RolloutBatch: ...


class PolicySource(ActionSource):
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

    def _batch(self, chosen: np.ndarray, group_size: int, seed: int) -> RolloutBatch:
        rows, policy = len(chosen) * group_size, self._policy
        noise = RowNoise(seed, rows, self._device)

        def explore(observation: Observation[Any]) -> Tensor:
            seen = observation.narrowed(self._world.spec, policy.spec)
            return policy.sample(seen, self._steps, noise)[0]

        starts = self._starts.take(self._starts.initial[chosen])
        act = on_frames(explore, self._world.spec)
        return RolloutBatch(starts, group_size, act, np.full(rows, self._world.frames_within()))


class DatasetSource(ActionSource):
    """Only first frames and actions are used, so the datasets need no labels."""

    def __init__(self, corpus: Corpus, world: WorldConfig, exploration: float) -> None:
        # Where no task has ten episodes, every tenth of the dataset is held out.
        entries = corpus.entries if held_out_ids(corpus.entries) else corpus.listed_entries
        super().__init__(corpus, [entry.held_out for entry in entries])
        self._corpus, self._world, self._exploration = corpus, world, exploration
        frames = sum(entry.length for entry in corpus.entries)
        self.identity = {"episodes": len(corpus), "frames": frames}
        self.seen_scenes = corpus.seen_scenes

    def _batch(self, chosen: np.ndarray, group_size: int, seed: int) -> RolloutBatch:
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


@dataclass(frozen=True)
class DistillationData:
    config: WorldConfig
    device: torch.device
    sources: list[ActionSource]
    settings: DistillSettings
    identity: dict[str, Any]
    """All that decides the rollouts. They are reused for as long as it stays the same."""
    most_frames: int

    def imagine(
        self, teacher: Imagination, work: Path, deadline: float, workers: int, monitor: Monitor
    ) -> Corpus:
        """Stored as a dataset, so that an interruption loses only one batch."""
        config, root, wanted = self.config, work / ROLLOUTS_FOLDER, self.settings.rollouts
        if (work / ROLLOUTS_DONE).exists():
            return Corpus([root], ())
        spec = replace(config.spec, state=())  # An imagined episode has one only after each chunk.
        origin = layout.Origin("imagined", spec, config.max_steps, self.identity)
        stop_at = time.monotonic() + (deadline - time.monotonic()) * ROLLOUT_TIME_SHARE
        done, frames = _kept(root, origin)
        outcomes: set[bool] = set()
        began_at, full = done, self._groups_in_a_batch(TRAINING_GROUP)
        room = self.most_frames - full * TRAINING_GROUP * config.frames_within()
        with (
            closing(DatasetWriter(root, origin, video=False, workers=workers - 1)) as writer,
            monitor.task("teacher", wanted, min(done, wanted)) as progress,
        ):
            while done < wanted and (not done or time.monotonic() < stop_at):
                if done and frames > room:
                    monitor.info(f"Fitting has memory for no more than these {done} rollouts.")
                    break
                if done - began_at >= HOPELESS_ROLLOUTS and len(outcomes) < 2:
                    break
                groups = min(full, math.ceil((wanted - done) / TRAINING_GROUP))
                source = self.sources[done // (full * TRAINING_GROUP) % len(self.sources)]
                batch = source.draw(groups, TRAINING_GROUP, False, self._seed("takes", done))
                episodes = imagine_episodes(teacher, batch, self._seed("dream", done))
                for first in range(0, len(episodes), SHARD_EPISODES):
                    writer.append(episodes[first : first + SHARD_EPISODES])
                done, frames = done + len(episodes), frames + sum(map(len, episodes))
                outcomes |= {episode.succeeded for episode in episodes}
                progress(min(done, wanted))
        write_json(work / ROLLOUTS_DONE, format_stamp("rollouts"))
        return Corpus([root], ())

    def held_out_batches(self, progress: Progress) -> Iterator[RolloutBatch]:
        total, sources = self.settings.fidelity_groups, self.sources
        size = min(self._groups_in_a_batch(FIDELITY_GROUP), math.ceil(total / len(sources)))
        for number, done in enumerate(range(0, total, size)):
            source, groups = sources[number % len(sources)], min(size, total - done)
            yield source.draw(groups, FIDELITY_GROUP, True, self._seed("held out", done))
            progress(done + groups)

    def _seed(self, purpose: str, done: int) -> int:
        return derive_seed(self.settings.seed, purpose, done)

    def _groups_in_a_batch(self, group_size: int) -> int:
        group_bytes = 3 * self.config.spec.pixels * self.config.frames_within() * group_size
        most = GPU_GROUPS if self.device.type == "cuda" else CPU_GROUPS
        return min(most, max(1, BATCH_BYTES // group_bytes))


def _kept(root: Path, origin: layout.Origin) -> tuple[int, int]:
    """The episodes and frames that an earlier call left. Those of other sources are removed."""
    if (root / layout.INFO).is_file():
        earlier = read_document(root / layout.ORIGIN, "dataset", layout.Origin)
        # The teacher decides the controller, which older rollouts do not name.
        action = replace(earlier.spec.action, controller=origin.spec.action.controller)
        if replace(earlier, spec=replace(earlier.spec, action=action)) == origin:
            dataset = Dataset(root)
            return len(dataset), dataset.frames
        remove(root)
    return 0, 0
