"""`fit world`: the codec, then the dynamics, then the success head."""

from __future__ import annotations

import math
import shutil
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from oneiro.backend.device import describe_device
from oneiro.core.errors import OneiroError
from oneiro.core.files import (
    beside,
    check_output_folder,
    copy_folder,
    fingerprint,
    read_document,
    staged_folder,
    write_document,
)
from oneiro.core.monitor import SILENT, Monitor
from oneiro.core.records import differences, to_plain
from oneiro.core.spec import require_compatible
from oneiro.episodes.corpus import Corpus
from oneiro.episodes.episode import Episode
from oneiro.fitting.codec import ClipPool, codec_loss
from oneiro.fitting.dynamics import dynamics_loss
from oneiro.fitting.heads import head_loss, imagined_blocks
from oneiro.fitting.held_out import check_held_out
from oneiro.fitting.latents import LatentStore
from oneiro.fitting.points import points_loss
from oneiro.fitting.settings import Stage, WorldFitSettings
from oneiro.training.fit_loop import BatchLoss, Schedule, fit
from oneiro.world.codecs.base import Codec
from oneiro.world.codecs.light import LightCodec
from oneiro.world.codecs.points import PointCodec
from oneiro.world.config import CHUNK, STARTS_FOLDER, WORLD_FILE, WorldConfig
from oneiro.world.model import World, load_world, read_world_config

CODEC_POOL_BYTES = 2**30
MAX_LATENT_BYTES = 16 * 2**30
MAX_HELD_OUT = 2000
CPU_BATCH_DIVISOR = 8
# Each stage's share of the time that is left when it begins. The head leaves some for the checks.
TIME_SHARES = {"codec": 0.25, "dynamics": 0.8, "head": 0.6}
JOB_FILE = "job.json"


@dataclass(frozen=True)
class _Job:
    settings: dict[str, Any]


def fit_world(
    datasets: Sequence[Path],
    settings: WorldFitSettings,
    out: Path,
    device: torch.device,
    *,
    workers: int = 1,
    resume: bool = False,
    overwrite: bool = False,
    monitor: Monitor = SILENT,
) -> WorldConfig:
    deadline = time.monotonic() + 60 * (settings.minutes or math.inf)
    check_output_folder(out, (WORLD_FILE, "*.safetensors", STARTS_FOLDER), overwrite or resume)
    corpus, config = _plan(datasets, settings)
    training = _training_episodes(corpus, config)
    # The starting world may move, so it is known by its weights.
    given = {"init": settings.init and fingerprint(settings.init), "episodes": len(corpus)}
    job = _Job(to_plain(settings) | given | {"frames": _frames(corpus, training)})
    work = beside(out, "fitting")
    if resume and not work.exists() and (out / WORLD_FILE).is_file():
        finished = read_world_config(out)
        _require_same_job(_Job(finished.fit.get("settings", {})), job, out)
        monitor.info(f"{out} is already fitted.")
        return finished
    _open_work_folder(work, job, out, resume, overwrite)
    if device.type == "cpu" and settings.minutes is None:
        monitor.info("The default fit takes about two hours on a CPU. --minutes sets a limit.")

    torch.manual_seed(settings.seed)
    world = load_world(settings.init, device) if settings.init else World.untrained(config)
    world.to(device)
    record: dict[str, Any] = {"episodes": len(training), "device": describe_device(device)}

    def run(name: str, part: nn.Module, stage: Stage, loss: Callable[[int], BatchLoss]) -> None:
        batch = stage.batch if device.type == "cuda" else max(2, stage.batch // CPU_BATCH_DIVISOR)
        batch_loss = loss(batch)
        seconds = max(0.1, deadline - time.monotonic()) * TIME_SHARES[name]
        schedule = Schedule(stage.steps, stage.rate, seconds, settings.muon)
        summary = fit(name, part, batch_loss, schedule, monitor, work / f"{name}.safetensors")
        record[name] = to_plain(summary) | {"batch": batch}

    def read(name: str, numbers: list[int]) -> Iterator[Episode]:
        with monitor.task(name, len(numbers)) as progress:
            for count, episode in enumerate(corpus.stream(numbers, workers=workers), start=1):
                yield episode
                progress(count)

    if not settings.init:
        pool = ClipPool(read("reading", _codec_sample(corpus, training)), device)
        run("codec", world.codec, settings.codec_fit, partial(_codec_loss, world.codec, pool))
        del pool
    store = LatentStore(world, read("encoding", training))
    noise = settings.memory_noise, settings.pure_noise_share
    run(
        "dynamics",
        world.dynamics,
        settings.dynamics_fit,
        lambda n: dynamics_loss(world, store, n, *noise),
    )
    # One replayed episode costs about as much as one training example, so this stays a small share.
    replays = max(16, record["dynamics"]["steps"] * record["dynamics"]["batch"] // 50)
    imagined = imagined_blocks(world, store, replays)
    judging = partial(head_loss, world, store, imagined, noise=settings.memory_noise)
    run("head", world.head, settings.head_fit, judging)

    held_out = [number for number, entry in enumerate(corpus.entries) if entry.held_out]
    if held_out:
        checked = held_out[:: -(-len(held_out) // min(MAX_HELD_OUT, replays))]
        record["held_out"] = check_held_out(world, corpus, checked, workers)
    else:
        monitor.warn("With fewer than 10 scenes none is held out, so this world is unchecked.")
    world.config = replace(config, fit=record | {"settings": job.settings})
    with staged_folder(out) as folder:
        world.save(folder)
        if (out / STARTS_FOLDER).is_dir():  # They are pictures, and suit the new world too.
            copy_folder(out / STARTS_FOLDER, folder / STARTS_FOLDER)
    shutil.rmtree(work)
    return world.config


def _codec_loss(codec: Codec, pool: ClipPool, batch: int) -> BatchLoss:
    if isinstance(codec, PointCodec):
        return points_loss(codec, pool, batch)
    assert isinstance(codec, LightCodec)
    return codec_loss(codec, pool, batch)


def _plan(datasets: Sequence[Path], settings: WorldFitSettings) -> tuple[Corpus, WorldConfig]:
    if settings.init:
        config = read_world_config(settings.init)
        corpus = Corpus(datasets, config.spec.cameras)
        require_compatible(config.spec, f"The world {settings.init}", corpus.spec, corpus)
    else:
        corpus = Corpus(datasets, settings.cameras)
        parts = settings.codec, settings.dynamics, settings.sampler, settings.head
        config = WorldConfig(corpus.spec, corpus.max_steps, *parts)
    tasks = [task for dataset in corpus.datasets for task in dataset.tasks]
    return corpus, replace(
        config,
        instructions=tuple(dict.fromkeys([*config.instructions, *tasks])),
        seen_scenes=tuple(sorted({*config.seen_scenes, *corpus.seen_scenes})),
    )


def _training_episodes(corpus: Corpus, config: WorldConfig) -> list[int]:
    corpus.require_success_labels()
    numbers = [n for n, e in enumerate(corpus.entries) if not e.held_out and e.length > CHUNK]
    if not numbers:
        raise OneiroError(
            f"{corpus} has no episode of more than {CHUNK} frames. Record longer ones."
        )
    if _frames(corpus, numbers) * math.prod(config.latent_shape) * 2 > MAX_LATENT_BYTES:
        raise OneiroError(
            f"{corpus} encodes to more than the {MAX_LATENT_BYTES >> 30} GiB of latents that "
            "fitting keeps in memory. Use fewer episodes or fewer --cameras."
        )
    outcomes: set[bool] = set()
    for episode in corpus.stream(numbers, frames=False):
        outcomes.add(episode.succeeded)
        if len(outcomes) == 2:
            return numbers
    if True in outcomes:
        raise OneiroError(
            f"Failures are missing from {corpus}: a world that has seen only successes imagines "
            "success whatever the policy does. Add a dataset of the policy's own episodes, "
            "with `oneiro collect ENV --policy POLICY --noise 0.1 --replays 2`."
        )
    raise OneiroError(
        f"Successes are missing from {corpus}, so the world cannot learn what to pay for. "
        "Add a dataset of demonstrations."
    )


def _frames(corpus: Corpus, numbers: list[int]) -> int:
    return sum(corpus.entries[number].length for number in numbers)


def _codec_sample(corpus: Corpus, numbers: list[int]) -> list[int]:
    """Evenly spread episodes that fit the pool."""
    spec = corpus.spec
    size = _frames(corpus, numbers) * len(spec.cameras) * spec.height * spec.width * 3
    return numbers[:: int(np.ceil(size / CODEC_POOL_BYTES))]


def _open_work_folder(work: Path, job: _Job, out: Path, resume: bool, overwrite: bool) -> None:
    """Checkpoints live beside the output until it is whole."""
    if any(work.glob("*.safetensors")) and resume:
        _require_same_job(read_document(work / JOB_FILE, "fitting", _Job), job, out)
        return
    if any(work.glob("*.safetensors")) and not overwrite:
        raise OneiroError(
            f"An unfinished fit of {out} exists. Pass --resume to continue it, or --overwrite."
        )
    shutil.rmtree(work, ignore_errors=True)
    write_document(work / JOB_FILE, "fitting", job)


def _require_same_job(earlier: _Job, job: _Job, out: Path) -> None:
    if changed := differences(earlier.settings, job.settings):
        raise OneiroError(
            f"The fit of {out} had other settings or data ({'; '.join(changed[:4])}). "
            "Repeat those, or pass --overwrite to start again."
        )
