"""Having a teacher imagine its lessons, in batches that fit in memory."""

from __future__ import annotations

import math
import time
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from oneiro.backend.noise import derive_seed
from oneiro.core.files import format_stamp, read_document, remove, write_json
from oneiro.core.monitor import Monitor, Progress
from oneiro.episodes import layout
from oneiro.episodes.corpus import Corpus
from oneiro.episodes.dataset import Dataset
from oneiro.episodes.writer import DatasetWriter
from oneiro.fitting.lessons import Lessons
from oneiro.fitting.settings import DistillSettings
from oneiro.rollout.imagined import RolloutBatch, imagine_episodes
from oneiro.world.config import WorldConfig
from oneiro.world.imagination import Imagination

LESSON_GROUP, FIDELITY_GROUP = 4, 8
GPU_GROUPS, CPU_GROUPS, BATCH_BYTES = 128, 16, 2**30
SHARD_EPISODES = 64
ROLLOUT_TIME_SHARE = 0.3
# If this many rollouts all end alike, more of them will not help.
HOPELESS_ROLLOUTS = 512
ROLLOUTS_FOLDER, ROLLOUTS_DONE = "rollouts", "rollouts.json"


@dataclass(frozen=True)
class Teaching:
    config: WorldConfig
    device: torch.device
    lessons: list[Lessons]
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
        spec = replace(config.spec, state=())  # A dream has one only at the end of each chunk.
        origin = layout.Origin("imagined", spec, config.max_steps, self.identity)
        stop_at = time.monotonic() + (deadline - time.monotonic()) * ROLLOUT_TIME_SHARE
        done, frames = _kept(root, origin)
        outcomes: set[bool] = set()
        began_at, full = done, self._groups_in_a_batch(LESSON_GROUP)
        room = self.most_frames - full * LESSON_GROUP * config.frames_within()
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
                groups = min(full, math.ceil((wanted - done) / LESSON_GROUP))
                source = self.lessons[done // (full * LESSON_GROUP) % len(self.lessons)]
                takes = source.draw(groups, LESSON_GROUP, False, self._seed("takes", done))
                episodes = imagine_episodes(teacher, takes, self._seed("dream", done))
                for first in range(0, len(episodes), SHARD_EPISODES):
                    writer.append(episodes[first : first + SHARD_EPISODES])
                done, frames = done + len(episodes), frames + sum(map(len, episodes))
                outcomes |= {episode.succeeded for episode in episodes}
                progress(min(done, wanted))
        write_json(work / ROLLOUTS_DONE, format_stamp("rollouts"))
        return Corpus([root], ())

    def held_out_batches(self, progress: Progress) -> Iterator[RolloutBatch]:
        total, lessons = self.settings.fidelity_groups, self.lessons
        size = min(self._groups_in_a_batch(FIDELITY_GROUP), math.ceil(total / len(lessons)))
        for number, done in enumerate(range(0, total, size)):
            source, groups = lessons[number % len(lessons)], min(size, total - done)
            yield source.draw(groups, FIDELITY_GROUP, True, self._seed("held out", done))
            progress(done + groups)

    def _seed(self, purpose: str, done: int) -> int:
        return derive_seed(self.settings.seed, purpose, done)

    def _groups_in_a_batch(self, group_size: int) -> int:
        group_bytes = 3 * self.config.spec.pixels * self.config.frames_within() * group_size
        most = GPU_GROUPS if self.device.type == "cuda" else CPU_GROUPS
        return min(most, max(1, BATCH_BYTES // group_bytes))


def _kept(root: Path, origin: layout.Origin) -> tuple[int, int]:
    """The episodes and frames that an earlier call left. Those of other lessons are removed."""
    if (root / layout.INFO).is_file():
        earlier = read_document(root / layout.ORIGIN, "dataset", layout.Origin)
        # The teacher decides the controller, which older rollouts do not name.
        action = replace(earlier.spec.action, controller=origin.spec.action.controller)
        if replace(earlier, spec=replace(earlier.spec, action=action)) == origin:
            dataset = Dataset(root)
            return len(dataset), dataset.frames
        remove(root)
    return 0, 0
