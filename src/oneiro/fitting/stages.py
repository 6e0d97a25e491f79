"""Training a world's parts in turn: the codec, the dynamics, then the success head."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor, nn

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
from oneiro.fitting.latents import WINDOW_STRIDE, LatentStore
from oneiro.fitting.points import points_loss
from oneiro.fitting.settings import Stage, WorldTraining
from oneiro.training.adapters import adapted
from oneiro.training.fit_loop import BatchLoss, Schedule, fit_what_fits
from oneiro.world.codecs.base import Codec
from oneiro.world.codecs.light import LightCodec
from oneiro.world.codecs.points import PointCodec
from oneiro.world.codecs.wan import WanCodec
from oneiro.world.config import CHUNK, WorldConfig
from oneiro.world.model import World

# The codec learns from about this many frames, within these sizes.
CODEC_POOL_FRAMES, CODEC_POOL_BYTES = 20_000, (2**30, 4 * 2**30)
MAX_LATENT_BYTES = 16 * 2**30
MAX_HELD_OUT = 2000
CPU_BATCH_DIVISOR = 8
# Each stage's share of the time that is left when it begins. The head leaves some for the checks.
TIME_SHARES = {"codec": 0.25, "dynamics": 0.8, "head": 0.6}


def deadline_in(minutes: float | None) -> float:
    return time.monotonic() + 60 * (minutes or math.inf)


def most_frames(config: WorldConfig) -> int:
    latents = 3 / WINDOW_STRIDE if config.codec.kind == "wan" else 1
    return int(MAX_LATENT_BYTES / (2 * latents * math.prod(config.latent_shape)))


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

    @property
    def held_out(self) -> list[int]:
        return [number for number, entry in enumerate(self.corpus.entries) if entry.held_out]

    def fit_codec(self, teacher: Codec | None = None) -> None:
        codec, frame_bytes = self.world.codec, 3 * self.corpus.spec.pixels
        least, most = CODEC_POOL_BYTES
        room = min(most, max(least, CODEC_POOL_FRAMES * frame_bytes))
        size = count_frames(self.corpus, self.training) * frame_bytes
        sample = self.training[:: math.ceil(size / room)]
        pool = ClipPool(self._read("reading", sample), self.world.device)
        taught = pool.last_latents(teacher) if teacher else None
        self._run("codec", codec, self.how.codec_fit, partial(_codec_loss, codec, pool, taught))

    def fit_dynamics_and_head(self, adapter_rank: int = 0) -> dict[str, Any]:
        """Returns the record of all stages."""
        world, how, dynamics = self.world, self.how, self.world.dynamics
        store = LatentStore(world, self._read("encoding", self.training))
        predicting = partial(dynamics_loss, world, store, how)
        with adapted(dynamics, dynamics.blocks, adapter_rank) if adapter_rank else nullcontext():
            self._run("dynamics", dynamics, how.dynamics_fit, predicting)
        imagined = imagined_blocks(world, store, self._affordable_replays())
        judging = partial(head_loss, world, store, imagined, noise=how.head_noise)
        self._run("head", world.head, how.head_fit, judging)
        return {
            "episodes": len(self.training),
            "device": describe_device(world.device),
        } | self.record

    def check(self) -> dict[str, Any]:
        """How the world does on the held-out episodes."""
        every = math.ceil(len(self.held_out) / min(MAX_HELD_OUT, self._affordable_replays()))
        return check_held_out(self.world, self.corpus, self.held_out[::every], self.workers)

    def _affordable_replays(self) -> int:
        """A replayed episode costs about as much as a training example."""
        fitted = self.record["dynamics"]
        return int(max(16, fitted["steps"] * fitted["batch"] // 50))

    def _run(
        self, name: str, part: nn.Module, stage: Stage, loss: Callable[[int], BatchLoss]
    ) -> None:
        on_gpu = self.world.device.type == "cuda"
        batch = stage.batch if on_gpu else max(2, stage.batch // CPU_BATCH_DIVISOR)
        seconds = max(0.1, self.deadline - time.monotonic()) * TIME_SHARES[name]
        schedule = Schedule(stage.steps, stage.rate, seconds, self.how.muon)
        checkpoint = self.work / f"{name}.safetensors"
        summary, batch = fit_what_fits(name, part, loss, batch, schedule, self.monitor, checkpoint)
        self.record[name] = to_plain(summary) | {"batch": batch}

    def _read(self, name: str, numbers: list[int]) -> Iterator[Episode]:
        with self.monitor.task(name, len(numbers)) as progress:
            stream = self.corpus.stream(numbers, workers=self.workers)
            for count, episode in enumerate(stream, start=1):
                yield episode
                progress(count)


def _codec_loss(codec: Codec, pool: ClipPool, taught: Tensor | None, batch: int) -> BatchLoss:
    if isinstance(codec, PointCodec):
        return points_loss(codec, pool, batch)
    if isinstance(codec, WanCodec):
        return wan_loss(codec, pool, batch)
    assert isinstance(codec, LightCodec)
    return codec_loss(codec, pool, batch, taught)
