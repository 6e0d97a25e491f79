"""Encoded episodes on disk. A file is named after all that decides it, so none is ever stale."""

from __future__ import annotations

import hashlib
import math
import shutil
import time
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from oneiro.algorithms.fitting.encoding import Encoded, encode_episodes, encoded_bytes
from oneiro.backend.weights import read_tensors, write_tensors
from oneiro.core.errors import OneiroError
from oneiro.core.monitor import Monitor, counted
from oneiro.data.corpus import Corpus
from oneiro.training.ranks import Ranks
from oneiro.world_model.video.model import World

SHARD_BYTES, FEWEST_EPISODES = 2 * 2**20, 4
# Against a deadline, shards are encoded in passes that each reach across all the data.
HURRIED_PASSES = 8


@dataclass(frozen=True)
class Shard:
    path: Path
    numbers: list[int]
    size: int
    """In bytes, about."""

    def read(self) -> Encoded:
        return read_tensors(self.path)


class LatentCache:
    def __init__(
        self,
        folder: Path,
        world: World,
        corpus: Corpus,
        ranks: Ranks,
        workers: int,
        monitor: Monitor,
    ) -> None:
        self._folder, self._world, self._corpus = folder, world, corpus
        self._ranks, self._workers, self._monitor = ranks, workers, monitor
        self._codec = hashlib.sha256(repr((world.config.codec, corpus.spec.cameras)).encode())
        if (spec := corpus.spec) != spec.robot:
            self._codec.update(repr((spec.height, spec.width, spec.frame_stride)).encode())
        for tensor in world.codec.state_dict().values():
            self._codec.update(tensor.half().cpu().contiguous().numpy().data)

    def shards(self, numbers: list[int]) -> list[Shard]:
        """Each dataset is cut alone, so that adding another changes none of its shards."""
        shards = []
        for own in self._corpus.by_dataset(numbers):
            episodes = self._corpus.stream(own, frames=False)
            for members, size in self._cut(own):
                name = self._codec.copy()
                for number, episode in zip(members, episodes, strict=False):
                    stored = self._corpus.stored_as(number)
                    name.update(repr((stored, episode.instruction)).encode())
                    name.update(episode.actions.tobytes() + episode.success.tobytes())
                    name.update(b"" if episode.rest is None else episode.rest.tobytes())
                path = self._folder / f"{name.hexdigest()[:32]}.safetensors"
                shards.append(Shard(path, members, size))
        return shards

    def encode(self, shards: list[Shard], deadline: float) -> list[Shard]:
        """Encodes those that are missing, until the deadline. Returns those that there are."""
        missing = self._ranks.of_first([n for n, s in enumerate(shards) if not s.path.is_file()])
        self._require_space(sum(shards[number].size for number in missing))
        passes = HURRIED_PASSES if math.isfinite(deadline) else 1
        own = missing[self._ranks.number :: self._ranks.count]
        if own:
            in_passes = [shards[n] for first in range(passes) for n in own[first::passes]]
            self._write(in_passes, deadline)
        self._ranks.wait()
        there = self._ranks.of_first([shard.path.is_file() for shard in shards])
        return [shard for shard, flag in zip(shards, there, strict=True) if flag]

    def _write(self, shards: list[Shard], deadline: float) -> None:
        numbers = [number for shard in shards for number in shard.numbers]
        with (
            closing(self._corpus.stream(numbers, workers=self._workers)) as episodes,
            self._monitor.task("encoding", len(numbers)) as progress,
        ):
            taken = counted(episodes, progress)
            for shard in shards:
                encoded = encode_episodes(self._world, islice(taken, len(shard.numbers)))
                write_tensors(shard.path, encoded)
                if time.monotonic() > deadline:
                    break

    def _cut(self, numbers: list[int]) -> Iterator[tuple[list[int], int]]:
        members: list[int] = []
        size = 0
        for number in numbers:
            members.append(number)
            size += encoded_bytes(self._world.config, self._corpus.entries[number].length)
            if (size >= SHARD_BYTES and len(members) >= FEWEST_EPISODES) or number == numbers[-1]:
                yield members, size
                members, size = [], 0

    def _require_space(self, needed: int) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)
        if needed > (free := shutil.disk_usage(self._folder).free):
            raise OneiroError(
                f"The latents need {needed / 2**30:.1f} GiB in {self._folder}, which has "
                f"{free / 2**30:.1f} GiB free. Make room there, and pass --resume."
            )
