"""Training a world model's parts in turn: the codec, the dynamics, then what reads its latents."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterator
from contextlib import closing, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain, repeat
from pathlib import Path
from typing import Any, cast

import torch
from torch import nn

from oneiro.algorithms.fitting.action_map import map_stage, mapped_actions
from oneiro.algorithms.fitting.dynamics import dynamics_loss, held_out_loss
from oneiro.algorithms.fitting.encoding import Encoded, encoded_bytes
from oneiro.algorithms.fitting.held_out import check_held_out, codec_psnr
from oneiro.algorithms.fitting.labels import step_labels
from oneiro.algorithms.fitting.latent_cache import LatentCache, Shard
from oneiro.algorithms.fitting.latents import LatentStore
from oneiro.algorithms.fitting.material import count_frames
from oneiro.algorithms.fitting.pretrained import is_large
from oneiro.algorithms.fitting.readers import cost_loss, standardise, state_loss
from oneiro.algorithms.fitting.reward_model import Blocks, imagined_blocks, reward_model_loss
from oneiro.algorithms.fitting.rotation import Rotation, room_on, sample_within
from oneiro.algorithms.fitting.settings import Stage, WorldTraining
from oneiro.backend.device import cpu_bf16, describe_device
from oneiro.backend.noise import derive_seed
from oneiro.backend.weights import read_tensors, write_tensors
from oneiro.core.monitor import SILENT, Monitor, counted
from oneiro.data.corpus import Corpus
from oneiro.data.episode import Episode
from oneiro.nn.lora import adapted
from oneiro.training.fit_loop import CHECKS, BatchLoss, FitSummary, Schedule, Setup, fit_what_fits
from oneiro.training.ranks import Ranks
from oneiro.world_model.video.codecs.base import BlockCodec, Codec
from oneiro.world_model.video.codecs.clips import ClipPool
from oneiro.world_model.video.model import World
from oneiro.world_model.video.readers import LatentCostModel, StateReader

# The codec learns from about this many frames, within these sizes.
CODEC_POOL_FRAMES, CODEC_POOL_BYTES = 20_000, (2**30, 4 * 2**30)
MAX_HELD_OUT = 2000
CPU_BATCH_DIVISOR = 8
# Against a deadline, larger frames get a smaller batch still, or one step could take all the time.
HURRIED_CPU_PIXELS = 2**14
# Each stage's share of the time that is left when it begins. Some is left for the checks.
TIME_SHARES = {"codec": 0.25, "held out": 0.05, "encoding": 0.3, "dynamics": 0.8, "head": 0.6}
TIME_SHARES |= {"cost_head": 0.5, "state_reader": 0.3, "action_map": 0.1, "reading": 0.1}
TITLES = {"head": "reward model", "cost_head": "cost model"}
# Held-out batches, as a share of those that train, and at most in one check.
CHECKING_SHARE, MOST_CHECKED_BATCHES = 0.05, 32
# Of the time that --minutes leaves, for all the checks.
CHECKING_TIME_SHARE = 0.2
LEAST_IMPROVEMENT = 0.01


def deadline_in(minutes: float | None) -> float:
    return time.monotonic() + 60 * (minutes or math.inf)


@dataclass(frozen=True)
class FitScope:
    """What of the dynamics learns, and how."""

    adapter_rank: int = 0
    new_actions: bool = False
    """The action layers then learn whole, even beside adapters."""
    ema: float = 0.0
    recompute: bool = False
    real: bool = False
    """The episodes are real: some are held out, and they train the cost model and state reader."""
    old_action_weights: tuple[torch.Tensor, ...] = ()
    """With them, a map to the actions that they read is fitted first."""


@dataclass
class Stages:
    """All ranks encode and train the dynamics. The first does the rest alone."""

    world: World
    corpus: Corpus
    training: list[int]
    held_out: list[int]
    """The validation episodes, which choose the weights to keep and calibrate the probabilities."""
    settings: WorldTraining
    work: Path
    """Where checkpoints go, and are resumed from."""
    deadline: float
    ranks: Ranks
    workers: int
    monitor: Monitor
    cache: Path | None = None
    record: dict[str, Any] = field(default_factory=dict)
    _held_out_store: LatentStore | None = None

    def fit_codec(self, teacher: Codec | None = None, decoder_only: bool = False) -> None:
        if self.ranks.leads:
            self._fit_codec(teacher, decoder_only)
        self.ranks.follow_the_first(self.world.codec)
        # As it will be stored, so that a later fit finds the same latents.
        self.world.codec.half().float()

    def fit_after_codec(self, scope: FitScope) -> dict[str, Any]:
        """Returns the record of all stages."""
        world, settings = self.world, self.settings
        place = self.cache or self.work / "latents"
        cache = LatentCache(place, world, self.corpus, self.ranks, self.workers, self.monitor)
        if scope.real and self.held_out:
            self._held_out_store = self._encode_held_out(cache)
        shards = cache.encode(cache.shards(self.training), self._end_of("encoding"))
        if (episodes := sum(len(shard.numbers) for shard in shards)) < len(self.training):
            self.monitor.warn(
                f"There was time to encode only {episodes} of {len(self.training)} episodes. "
                "Raise --minutes to use them all."
            )
        store = LatentStore(world)

        def load(chosen: list[int]) -> int:
            store.fill([self._read(shards[position], scope.real) for position in chosen])
            return len(store.places)

        rotation = Rotation([shard.size for shard in shards], load, world.device, settings.seed)
        self._fit_dynamics(store, rotation, scope)
        if self.ranks.leads:
            imagined = imagined_blocks(world, store, self._affordable_replays(), self.monitor)
            loss = partial(reward_model_loss, world, store, imagined, noise=settings.head_noise)
            self._run("head", world.reward_model, settings.head_fit, loss, Setup())
            if scope.real:
                self._fit_readers(store, imagined)
        return {"episodes": episodes, "device": describe_device(world.device)} | self.record

    def _fit_dynamics(self, store: LatentStore, rotation: Rotation, scope: FitScope) -> None:
        world, settings, stage = self.world, self.settings, self.settings.dynamics_fit
        dynamics, batch = world.dynamics, self._batch(stage)
        # A large model keeps a GPU busy by itself, and has no memory to spare for a graph.
        setup = Setup(
            renew=partial(rotation.renew, batch=batch),
            ranks=self.ranks,
            graphed=not (scope.recompute or is_large(world.config)),
        )
        if self._held_out_store and len(self._held_out_store.places):
            own = -(-batch // self.ranks.count)
            check_of = partial(held_out_loss, world, self._held_out_store, settings, own)
            setup = replace(setup, held_out_loss=check_of(self._checked_batches(check_of(1))))
        torch.manual_seed(derive_seed(settings.seed, "dynamics"))  # The ranks must draw alike.
        dynamics.blocks.recompute, rank = scope.recompute, scope.adapter_rank
        predicting = partial(dynamics_loss, world, store, settings, self.ranks)
        if scope.old_action_weights:
            with mapped_actions(dynamics, scope.old_action_weights) as mapping:
                unchecked = replace(setup, held_out_loss=None)  # Every rank must keep the same.
                self._run("action_map", mapping, map_stage(stage), predicting, unchecked)
        with adapted(dynamics, dynamics.blocks, rank) if rank else nullcontext():
            if scope.new_actions:
                dynamics.action_mlp1.requires_grad_(True)
                dynamics.action_mlp2.requires_grad_(True)
            regularisation = {"ema": scope.ema, "weight_decay": settings.weight_decay}
            self._run("dynamics", dynamics, stage, predicting, setup, **regularisation)

    def check(self, calibrate: bool, most_false: float | None = None) -> dict[str, Any] | None:
        """How the world model does on the held-out episodes."""
        if self._held_out_store is None:
            return None
        store, most = self._held_out_store, self._affordable_replays()
        metrics = check_held_out(self.world, store, most, calibrate, most_false, self.monitor)
        psnr = codec_psnr(self.world, self.corpus, self.held_out, self.deadline)
        return metrics | {"codec_psnr": psnr}

    def _fit_codec(self, teacher: Codec | None, decoder_only: bool) -> None:
        corpus, codec, frame_bytes = self.corpus, self.world.codec, 3 * self.corpus.spec.pixels
        least, most = CODEC_POOL_BYTES
        wanted = min(most, max(least, CODEC_POOL_FRAMES * frame_bytes))
        every = math.ceil(count_frames(corpus, self.training) * frame_bytes / wanted)
        sample, pool = self.training[::every], ClipPool((), self.world.device, teacher)
        monitors = chain([self.monitor], repeat(SILENT))  # Later, the codec's own progress shows.

        def load(chosen: list[int]) -> int:
            numbers = [sample[position] for position in chosen]
            pool.fill(self._read_in_time(numbers, next(monitors)), count_frames(corpus, numbers))
            return len(pool)

        sizes = [corpus.entries[number].length * frame_bytes for number in sample]
        rotation = Rotation(sizes, load, self.world.device, self.settings.seed)
        setup = Setup(renew=partial(rotation.renew, batch=self._batch(self.settings.codec_fit)))
        loss = cast(BlockCodec, codec).decoder_loss if decoder_only else codec.loss
        self._run("codec", codec, self.settings.codec_fit, partial(loss, pool), setup)

    def _read_in_time(self, numbers: list[int], monitor: Monitor) -> Iterator[Episode]:
        """As many as there is time for, and at least one."""
        end = self._end_of("reading")
        with (
            closing(self.corpus.stream(numbers, workers=self.workers)) as episodes,
            monitor.task("reading", len(numbers)) as progress,
        ):
            for episode in counted(episodes, progress):
                yield episode
                if time.monotonic() > end:
                    return

    def _encode_held_out(self, cache: LatentCache) -> LatentStore:
        numbers = self.held_out[:: math.ceil(len(self.held_out) / MAX_HELD_OUT)]
        sizes = [encoded_bytes(self.world.config, self.corpus.entries[n].length) for n in numbers]
        chosen = [numbers[n] for n in sample_within(sizes, room_on(self.world.device) // 4, 0)]
        shards = cache.encode(cache.shards(chosen), self._end_of("held out"))
        return LatentStore(self.world, (self._read(shard, labelled=True) for shard in shards))

    def _read(self, shard: Shard, labelled: bool) -> Encoded:
        config = self.world.config
        if labelled and (config.spec.cost_channels or config.spec.state):
            return shard.read() | step_labels(config, self.corpus, shard.numbers)
        return shard.read()

    def _fit_readers(self, store: LatentStore, imagined: Blocks) -> None:
        """One that these episodes say nothing about stays as it is."""
        model, reader, settings = self.world.cost_model, self.world.state_reader, self.settings
        if isinstance(model, LatentCostModel) and not store.violations.isnan().all():
            loss = partial(cost_loss, model, store, imagined, noise=settings.head_noise)
            self._run("cost_head", model, settings.head_fit, loss, Setup())
        if isinstance(reader, StateReader) and not store.states.isnan().all():
            standardise(reader, store)
            stage = replace(settings.head_fit, steps=-(-settings.head_fit.steps // 2))
            reading = partial(state_loss, reader, store, noise=settings.head_noise)
            self._run("state_reader", reader, stage, reading, Setup())

    def _checked_batches(self, check_one: Callable[[], float]) -> int:
        """Those of each held-out check. Against a deadline, the time of one batch decides."""
        steps, kept = self.settings.dynamics_fit.steps, self.work / "checks.safetensors"
        batches = min(MOST_CHECKED_BATCHES, math.ceil(CHECKING_SHARE * steps / CHECKS))
        if kept.is_file():  # A resumed fit compares its losses with those before.
            return int(read_tensors(kept)["batches"])
        if batches > 1 and self.ranks.leads and math.isfinite(self.deadline):
            began = time.monotonic()
            check_one()
            seconds = max(1e-6, time.monotonic() - began)
            affordable = CHECKING_TIME_SHARE * (self.deadline - began) / (CHECKS * seconds)
            batches = max(1, min(batches, int(affordable)))
            write_tensors(kept, {"batches": torch.tensor(batches)})
        return batches

    def _affordable_replays(self) -> int:
        """A replayed episode costs about as much as a training example."""
        fitted = self.record["dynamics"]
        return int(max(16, fitted["steps"] * fitted["batch"] // 50))

    def _batch(self, stage: Stage) -> int:
        if self.world.device.type == "cuda":
            return stage.batch
        larger = self.corpus.spec.pixels // HURRIED_CPU_PIXELS if self.settings.minutes else 1
        return max(2, stage.batch // (CPU_BATCH_DIVISOR * max(1, larger)))

    def _end_of(self, name: str) -> float:
        return time.monotonic() + max(0.1, self.deadline - time.monotonic()) * TIME_SHARES[name]

    def _run(
        self,
        name: str,
        part: nn.Module,
        stage: Stage,
        loss: Callable[[int], BatchLoss],
        setup: Setup,
        **regularisation: float,
    ) -> None:
        seconds = max(0.01, self._end_of(name) - time.monotonic())
        seconds = setup.ranks.of_first(seconds) if setup.ranks else seconds
        schedule = Schedule(stage.steps, stage.rate, seconds, self.settings.muon, **regularisation)
        setup = replace(setup, checkpoint=self.work / f"{name}.safetensors")
        title, batch = TITLES.get(name, name.replace("_", " ")), self._batch(stage)
        with cpu_bf16(self.settings.cpu_bf16):
            summary, batch = fit_what_fits(title, part, loss, batch, schedule, self.monitor, setup)
        record = {"steps": summary.steps, "seconds": summary.seconds, "batch": batch}
        self.record[name] = record | _validation(summary)


def _validation(summary: FitSummary) -> dict[str, Any]:
    if not summary.curve:
        return {}
    best, loss = min(summary.curve, key=lambda point: point[1])
    before = summary.curve[max(0, len(summary.curve) - 3)][1]
    falling = len(summary.curve) == 1 or loss < (1 - LEAST_IMPROVEMENT) * before
    return {
        "held_out_loss": [list(point) for point in summary.curve],
        "kept_step": best,
        "still_improving": best == summary.curve[-1][0] and falling,
    }
