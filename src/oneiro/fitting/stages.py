"""Training a world's parts in turn: the codec, the dynamics, then the success head."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn

from oneiro.backend.device import describe_device
from oneiro.core.errors import OneiroError
from oneiro.core.monitor import Monitor
from oneiro.core.records import to_plain
from oneiro.episodes.corpus import Corpus
from oneiro.episodes.episode import Episode
from oneiro.fitting.codec import ClipPool, codec_loss, wan_loss
from oneiro.fitting.dynamics import dynamics_loss
from oneiro.fitting.heads import head_loss, imagined_blocks
from oneiro.fitting.held_out import check_held_out
from oneiro.fitting.latents import LatentStore
from oneiro.fitting.points import points_loss
from oneiro.fitting.settings import Stage, WorldTraining
from oneiro.training.fit_loop import BatchLoss, Schedule, fit
from oneiro.world.codecs.base import Codec
from oneiro.world.codecs.light import LightCodec
from oneiro.world.codecs.points import PointCodec
from oneiro.world.codecs.wan import WanCodec
from oneiro.world.config import CHUNK, WorldConfig
from oneiro.world.model import World

CODEC_POOL_BYTES = 2**30
MAX_LATENT_BYTES = 16 * 2**30
MAX_HELD_OUT = 2000
CPU_BATCH_DIVISOR = 8
# Each stage's share of the time that is left when it begins. The head leaves some for the checks.
TIME_SHARES = {"codec": 0.25, "dynamics": 0.8, "head": 0.6}


def deadline_in(minutes: float | None) -> float:
    return time.monotonic() + 60 * (minutes or math.inf)


def most_frames(config: WorldConfig) -> int:
    return MAX_LATENT_BYTES // (2 * math.prod(config.latent_shape))


def training_episodes(corpus: Corpus, config: WorldConfig) -> list[int]:
    numbers = [n for n, e in enumerate(corpus.entries) if not e.held_out and e.length > CHUNK]
    if not numbers:
        raise OneiroError(
            f"{corpus} has no episode of more than {CHUNK} frames. Record longer ones."
        )
    if count_frames(corpus, numbers) > most_frames(config):
        raise OneiroError(
            f"{corpus} encodes to more than the {MAX_LATENT_BYTES >> 30} GiB of latents that "
            "fitting keeps in memory. Use fewer episodes or fewer cameras."
        )
    return numbers


def outcomes_in(corpus: Corpus, numbers: list[int]) -> set[bool]:
    outcomes: set[bool] = set()
    for episode in corpus.stream(numbers, frames=False):
        outcomes.add(episode.succeeded)
        if len(outcomes) == 2:
            break
    return outcomes


def count_frames(corpus: Corpus, numbers: list[int]) -> int:
    return sum(corpus.entries[number].length for number in numbers)


@dataclass
class Stages:
    world: World
    corpus: Corpus
    training: list[int]
    how: WorldTraining
    work: Path
    """Where checkpoints go, and are resumed from."""
    deadline: float
    workers: int
    monitor: Monitor
    record: dict[str, Any] = field(default_factory=dict)

    def fit_codec(self, teacher: Codec | None = None) -> None:
        spec, codec = self.corpus.spec, self.world.codec
        size = (
            count_frames(self.corpus, self.training)
            * len(spec.cameras)
            * spec.height
            * spec.width
            * 3
        )
        sample = self.training[:: math.ceil(size / CODEC_POOL_BYTES)]
        pool = ClipPool(self._read("reading", sample), self.world.device)
        self._run("codec", codec, self.how.codec_fit, partial(_codec_loss, codec, pool, teacher))

    def fit_dynamics_and_head(self) -> dict[str, Any]:
        """Returns the record of all stages, with the check on held-out episodes."""
        world, how, record = self.world, self.how, self.record
        store = LatentStore(world, self._read("encoding", self.training))
        self._run(
            "dynamics", world.dynamics, how.dynamics_fit, partial(dynamics_loss, world, store, how)
        )
        # A replayed episode costs about as much as a training example, so this stays a small share.
        replays = max(16, record["dynamics"]["steps"] * record["dynamics"]["batch"] // 50)
        imagined = imagined_blocks(world, store, replays)
        judging = partial(head_loss, world, store, imagined, noise=how.head_noise)
        self._run("head", world.head, how.head_fit, judging)

        if held_out := [n for n, entry in enumerate(self.corpus.entries) if entry.held_out]:
            checked = held_out[:: math.ceil(len(held_out) / min(MAX_HELD_OUT, replays))]
            record["held_out"] = check_held_out(world, self.corpus, checked, self.workers)
        return {"episodes": len(self.training), "device": describe_device(world.device)} | record

    def _run(
        self, name: str, part: nn.Module, stage: Stage, loss: Callable[[int], BatchLoss]
    ) -> None:
        on_gpu = self.world.device.type == "cuda"
        batch = stage.batch if on_gpu else max(2, stage.batch // CPU_BATCH_DIVISOR)
        batch_loss = loss(batch)
        seconds = max(0.1, self.deadline - time.monotonic()) * TIME_SHARES[name]
        schedule = Schedule(stage.steps, stage.rate, seconds, self.how.muon)
        checkpoint = self.work / f"{name}.safetensors"
        summary = fit(name, part, batch_loss, schedule, self.monitor, checkpoint)
        self.record[name] = to_plain(summary) | {"batch": batch}

    def _read(self, name: str, numbers: list[int]) -> Iterator[Episode]:
        with self.monitor.task(name, len(numbers)) as progress:
            stream = self.corpus.stream(numbers, workers=self.workers)
            for count, episode in enumerate(stream, start=1):
                yield episode
                progress(count)


def _codec_loss(codec: Codec, pool: ClipPool, teacher: Codec | None, batch: int) -> BatchLoss:
    if isinstance(codec, PointCodec):
        return points_loss(codec, pool, batch)
    if isinstance(codec, WanCodec):
        return wan_loss(codec, pool, batch)
    assert isinstance(codec, LightCodec)
    return codec_loss(codec, pool, batch, teacher)
