"""`fit world`: a world from recorded episodes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch

from oneiro.core.errors import NothingToLearnError, OneiroError
from oneiro.core.files import fingerprint
from oneiro.core.monitor import SILENT, Monitor
from oneiro.core.records import to_plain
from oneiro.core.spec import require_compatible
from oneiro.episodes.corpus import Corpus
from oneiro.fitting.job import Job, check_world_output
from oneiro.fitting.settings import WorldFitSettings
from oneiro.fitting.stages import Stages, count_frames, deadline_in, outcomes_in, training_episodes
from oneiro.world.config import WorldConfig
from oneiro.world.loading import load_world, read_world_config
from oneiro.world.model import World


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
    deadline = deadline_in(settings.minutes)
    check_world_output(out, overwrite or resume)
    corpus, config = _plan(datasets, settings)
    corpus.require_success_labels()
    training = training_episodes(corpus, config)
    _require_both_outcomes(corpus, training)
    # The starting world may move, so it is known by its weights.
    given = {"init": settings.init and fingerprint(settings.init), "episodes": len(corpus)}
    job = Job(out, to_plain(settings) | given | {"frames": count_frames(corpus, training)})
    if resume and (finished := job.finished()):
        monitor.info(f"{out} is already fitted.")
        return finished
    job.open(resume, overwrite)
    if device.type == "cpu" and settings.minutes is None:
        monitor.info("On a CPU, a fit can take hours. --minutes sets a limit.")

    torch.manual_seed(settings.seed)
    world = load_world(settings.init, device) if settings.init else World.untrained(config)
    world.to(device).config = config
    stages = Stages(world, corpus, training, settings, job.work, deadline, workers, monitor)
    if not settings.init:
        stages.fit_codec()
    record = stages.fit_dynamics_and_head()
    if stages.held_out:
        record["held_out"] = stages.check()
    else:
        monitor.warn("With fewer than 10 scenes none is held out, so this world is unchecked.")
    return job.finish(world, record)


def _plan(datasets: Sequence[Path], settings: WorldFitSettings) -> tuple[Corpus, WorldConfig]:
    if settings.init:
        config = read_world_config(settings.init)
        if config.judge != "latents":
            raise OneiroError(
                f"--init {settings.init} is one of WoVR's bundles, whose classifier cannot be "
                "refitted. Distil it with `oneiro distill`, and start from that."
            )
        corpus = Corpus(datasets, config.spec.cameras)
        require_compatible(config.spec, f"The world {settings.init}", corpus.spec, corpus)
    else:
        corpus = Corpus(datasets, settings.cameras)
        parts = settings.codec, settings.dynamics, settings.sampler, settings.head
        config = WorldConfig(corpus.spec, corpus.max_steps, *parts, seen_episodes=())
    tasks = [task for dataset in corpus.datasets for task in dataset.tasks]
    return corpus, replace(
        config,
        instructions=tuple(dict.fromkeys([*config.instructions, *tasks])),
        seen_scenes=tuple(sorted({*config.seen_scenes, *corpus.seen_scenes})),
        seen_episodes=corpus.with_own_hashes(config.seen_episodes),
        one_step_only=settings.pure_noise_share == 1,
        fidelity=None,  # Refitted to real episodes, it no longer answers to a teacher.
    )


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
