"""`fit world`: a world model from recorded episodes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch

from oneiro.algorithms.fitting.held_out import film_held_out
from oneiro.algorithms.fitting.job import Job, stored_settings
from oneiro.algorithms.fitting.labels import with_readers
from oneiro.algorithms.fitting.material import (
    count_frames,
    having_seen,
    outcomes_in,
    split_episodes,
    training_episodes,
)
from oneiro.algorithms.fitting.pretrained import (
    PretrainedInit,
    adapter_rank,
    is_large,
    needs_recompute,
)
from oneiro.algorithms.fitting.robot import require_whole_block
from oneiro.algorithms.fitting.settings import WorldFitSettings
from oneiro.algorithms.fitting.stages import FitScope, Stages, deadline_in
from oneiro.backend.device import card_bytes
from oneiro.core.errors import NothingToLearnError, OneiroError
from oneiro.core.files import fingerprint
from oneiro.core.monitor import SILENT, Monitor
from oneiro.core.records import to_plain
from oneiro.core.spec import WORLD_FILE
from oneiro.data.corpus import Corpus
from oneiro.runs.resume import check_output_folder
from oneiro.training.ranks import Ranks
from oneiro.world_model.video.config import VIDEOS_FOLDER, WorldConfig
from oneiro.world_model.video.model import World

# These change nothing that is learned.
MAY_CHANGE_ON_RESUME = ("cache", "recompute", "videos")


def fit_world(
    datasets: Sequence[Path],
    settings: WorldFitSettings,
    out: Path,
    ranks: Ranks,
    *,
    workers: int = 1,
    resume: bool = False,
    overwrite: bool = False,
    monitor: Monitor = SILENT,
) -> WorldConfig:
    """Only the first rank's result is whole."""
    deadline, device = deadline_in(settings.minutes), ranks.device
    check_output_folder(out, WORLD_FILE, overwrite, resume)
    init = PretrainedInit(settings.init) if settings.init else None
    corpus, config, scope = _plan(datasets, settings, init, ranks)
    corpus.require_success_labels()
    monitor.warn_each(corpus.warnings)
    split = split_episodes(corpus, stored_settings(out).get("split") if resume else None, out)
    _require_both_outcomes(corpus, training_episodes(corpus, split.test))
    training = training_episodes(corpus, split.validation + split.test)
    config = having_seen(config, corpus, config, split.test)
    # The starting world model may move, so it is known by its weights.
    given = {
        "init": init and fingerprint(init.folder),
        "episodes": len(corpus),
        "channel_mask": to_plain(config.costs)["masks"],
        "data": corpus.digest(),
        "frames": count_frames(corpus, training),
        "split": to_plain(split),
    }
    job = Job(out, to_plain(settings) | given, MAY_CHANGE_ON_RESUME)
    if resume and (finished := job.finished()):
        monitor.info(f"{out} is already fitted.")
        return finished
    if not (resume and job.begun):
        corpus.require_known_actions("--robot.actions")
    for folder in filter(None, (out, settings.cache)):
        ranks.require_shared(folder)
    if ranks.leads:
        job.open(resume, overwrite)
    ranks.wait()
    validation = [number for number in split.validation if corpus.entries[number].length > 1]
    if device.type == "cpu" and settings.minutes is None:
        monitor.info("On a CPU, a fit can take hours. --minutes sets a limit.")
    if init:
        kind = "mapped" if settings.map_actions else "new" if scope.new_actions else "its own"
        monitor.info(f"Starting from {settings.init}, with {kind} action layers.")
        if init.cameras == config.spec.cameras != corpus.datasets[0].spec.cameras:
            monitor.info(f"Like that model, it imagines only {', '.join(init.cameras)}.")

    torch.manual_seed(settings.seed)
    if init:
        world = init.load(config, scope.new_actions, scope.adapter_rank, device, settings.new_head)
    else:
        world = World.untrained(config).to(device)
    stages = Stages(
        world, corpus, training, validation, settings, job.work, deadline, ranks, workers,
        monitor, settings.cache,
    )  # fmt: skip
    if not init or settings.train_codec or settings.train_decoder:
        stages.fit_codec(decoder_only=settings.train_decoder)
    if init and settings.map_actions:
        scope = replace(scope, old_action_weights=init.first_action_weights())
    record = stages.fit_after_codec(scope)
    if not ranks.leads:
        return config
    record |= {"adapter_rank": scope.adapter_rank, "new_actions": scope.new_actions}
    if checked := stages.check(settings.calibrate, settings.most_false_violations):
        record["held_out"] = checked
    else:
        monitor.warn("With fewer than 9 scenes none is held out, so this world is unchecked.")
    spread = validation[:: max(1, len(validation) // max(1, settings.videos))]
    with job.finishing(world, record) as folder:
        if filmed := spread[: settings.videos]:
            film_held_out(world, corpus, filmed, deadline, folder / VIDEOS_FOLDER)
    return world.config


def _plan(
    datasets: Sequence[Path], settings: WorldFitSettings, init: PretrainedInit | None, ranks: Ranks
) -> tuple[Corpus, WorldConfig, FitScope]:
    if init:
        corpus = init.corpus(datasets, settings)
        new_actions = init.needs_new_actions(corpus.spec.action, settings)
        config = init.planned(corpus, settings, new_actions)
        rank = adapter_rank(config, settings.adapter_rank)
    else:
        corpus = Corpus(datasets, settings.cameras)
        corpus = corpus.seen_as(settings.robot.applied_to(corpus.spec))
        parts = settings.codec, settings.dynamics, settings.sampler, settings.head
        config = WorldConfig(corpus.spec, corpus.max_steps, *parts, seen_episodes=())
        new_actions, rank = False, 0
    config = replace(config, robot_chunk=settings.robot.chunk or config.robot_chunk)
    require_whole_block(config.robot_chunk, config.spec.frame_stride)
    if init and settings.train_codec and is_large(config):
        raise OneiroError(f"The codec of {settings.init} is too large. Leave out --train-codec.")
    recompute = settings.recompute
    if recompute is None:
        own = -(-settings.dynamics_fit.batch // ranks.count)
        # Between ranks, the gradients are held once more.
        card = card_bytes(ranks.device) if rank or ranks.count == 1 else None
        recompute = needs_recompute(config, rank, own, card)
    config = with_readers(config, corpus, settings)
    tasks = [task for dataset in corpus.datasets for task in dataset.tasks]
    config = replace(
        config,
        instructions=tuple(dict.fromkeys([*config.instructions, *tasks])),
        success=settings.success.over(config.success),
        one_step_only=settings.pure_noise_share == 1,
        fidelity=None,  # Refitted to real episodes, it no longer answers to a teacher.
    )
    return corpus, config, FitScope(rank, new_actions, settings.ema, recompute, real=True)


def _require_both_outcomes(corpus: Corpus, training: list[int]) -> None:
    outcomes = outcomes_in(corpus, training)
    if False not in outcomes:
        raise NothingToLearnError(
            f"Failures are missing from {corpus}: a world that has seen only successes imagines "
            "success whatever the policy does. Add a dataset of the policy's own episodes, "
            "with `oneiro collect ENV --policy POLICY --noise 0.1 --replays 2`."
        )
    if True not in outcomes:
        raise NothingToLearnError(
            f"Successes are missing from {corpus}, so the world cannot learn what to pay for. "
            "Add a dataset of demonstrations."
        )
