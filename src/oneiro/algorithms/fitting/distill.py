"""`distill`: a faster world model, fitted to what its teacher imagines."""

from __future__ import annotations

from collections.abc import Sequence
from copy import deepcopy
from dataclasses import replace
from pathlib import Path

import torch

from oneiro.algorithms.fitting.distillation_data import (
    ActionSource,
    DatasetSource,
    DistillationData,
    PolicySource,
)
from oneiro.algorithms.fitting.encoding import latent_bytes
from oneiro.algorithms.fitting.held_out import codec_psnr
from oneiro.algorithms.fitting.job import Job
from oneiro.algorithms.fitting.material import (
    having_seen,
    held_out_episodes,
    outcomes_in,
    training_episodes,
)
from oneiro.algorithms.fitting.pretrained import adapter_rank, needs_recompute
from oneiro.algorithms.fitting.settings import DistillSettings
from oneiro.algorithms.fitting.stages import FitScope, Stages, deadline_in
from oneiro.backend.device import card_bytes, fast_dtype, release_memory
from oneiro.core.errors import NothingToLearnError, OneiroError
from oneiro.core.files import fingerprint
from oneiro.core.hub import local_folder
from oneiro.core.monitor import SILENT, Monitor
from oneiro.core.records import to_plain
from oneiro.core.spec import WORLD_FILE
from oneiro.data.corpus import Corpus, held_out_ids
from oneiro.data.starts import copy_starts
from oneiro.evaluation.audits.evidence import inherit_faults, known_cost_errors
from oneiro.evaluation.audits.fidelity import measure_fidelity, teacher_trials
from oneiro.integrations.initial_states import open_starts
from oneiro.runs.resume import check_output_folder
from oneiro.training.ranks import Ranks
from oneiro.world_model.video.codecs.config import PATCH, CodecConfig, LightConfig
from oneiro.world_model.video.config import STARTS_FOLDER, Fidelity, SuccessRule, WorldConfig
from oneiro.world_model.video.imagination import Imagination
from oneiro.world_model.video.loading import (
    READERS,
    load_parts,
    load_world,
    own_starts,
    read_world_config,
)
from oneiro.world_model.video.model import World, part_builders

MAX_LATENT_BYTES = 16 * 2**30


def student_config(teacher: WorldConfig, settings: DistillSettings) -> WorldConfig:
    """The same dynamics. A causal codec becomes a light one, and the reward model reads latents."""
    codec = teacher.codec
    if codec.settings.causal:
        widths = settings.encoder_widths, settings.decoder_widths
        fold = codec.settings.side_multiple // PATCH >> max(0, len(settings.encoder_widths) - 1)
        codec = CodecConfig("light", LightConfig(teacher.latent_shape[0], fold, *widths))
    rounded = teacher.sampler.bf16_timestep or settings.sampler.bf16_timestep
    sampler = replace(settings.sampler, bf16_timestep=rounded)
    head = settings.head if teacher.head.model.reads_frames else teacher.head
    return replace(
        teacher,
        codec=codec,
        sampler=sampler,
        head=head,
        one_step_only=settings.pure_noise_share == 1,
    )


def distill(
    name: Path,
    datasets: Sequence[Path],
    settings: DistillSettings,
    out: Path,
    device: torch.device,
    *,
    workers: int = 1,
    resume: bool = False,
    overwrite: bool = False,
    monitor: Monitor = SILENT,
) -> WorldConfig:
    deadline, folder = deadline_in(settings.minutes), local_folder(name)
    check_output_folder(out, WORLD_FILE, overwrite, resume, inputs=[folder])
    config = read_world_config(folder)
    # The student keeps the cost model, and `train` holds down only channels with known errors.
    costs = replace(config.costs, errors=tuple(known_cost_errors(config, folder).values()))
    config = replace(config, success=settings.success.over(config.success), costs=costs)
    planned = student_config(config, settings)
    where = settings.starts or own_starts(folder)
    wanted = settings.policy or settings.starts or where.exists()
    starts = open_starts(where, config.spec, f"The world {name}") if wanted else None
    recorded = Corpus.of_world(datasets, config.spec, "The teacher") if datasets else None
    sources: list[ActionSource] = []
    if recorded is not None:
        sources.append(DatasetSource(recorded, config, settings.exploration))
    if settings.policy and starts is not None:
        sources.append(PolicySource(settings.policy, starts, config, settings, device))
    if not sources:
        raise OneiroError("The teacher needs actions to imagine. Name a dataset, or pass --policy.")
    identity = _identity(folder, config, sources, settings)
    # Inputs may move, so they are known by their contents.
    data = None if recorded is None else recorded.digest()
    job = Job(out, to_plain(settings) | {"policy": None, "starts": None, "data": data} | identity)
    if resume and (finished := job.finished()):
        monitor.info(f"{out} is already distilled.")
        return finished
    job.open(resume, overwrite)

    most_frames = int(MAX_LATENT_BYTES / latent_bytes(planned))
    rollouts = DistillationData(config, device, sources, settings, identity, most_frames)
    corpus = rollouts.imagine(_teacher(folder, rollouts), job.work, deadline, workers, monitor)
    release_memory()
    training = training_episodes(corpus, held_out_ids(corpus.entries))
    if len(outcomes := outcomes_in(corpus, training)) < 2:
        raise NothingToLearnError(
            f"{'All' if True in outcomes else 'None'} of the teacher's {len(corpus)} rollouts "
            "succeeded, so a student cannot learn what to pay for. Give a policy or datasets with "
            "both outcomes, or change --exploration, and pass --overwrite."
        )
    tasks = (*config.instructions, *corpus.datasets[0].tasks)
    scenes = set(config.seen_scenes).union(*(one.seen_scenes for one in sources))
    planned = replace(
        planned, instructions=tuple(dict.fromkeys(tasks)), seen_scenes=tuple(sorted(scenes))
    )
    if recorded is not None:
        planned = having_seen(planned, recorded, config, held_out_ids(recorded.entries))
    torch.manual_seed(settings.seed)
    rank = adapter_rank(config, settings.adapter_rank)
    student = _first_student(folder, config, planned, bool(rank), device)
    stages = Stages(
        student, corpus, training, held_out_episodes(corpus), settings, job.work, deadline,
        Ranks(device), workers, monitor,
    )  # fmt: skip
    if planned.codec != config.codec:
        stages.fit_codec(load_parts(folder, {"codec": fast_dtype(device)}, device)[1]["codec"])
    recompute = needs_recompute(planned, rank, settings.dynamics_fit.batch, card_bytes(device))
    record = stages.fit_after_codec(FitScope(rank, recompute=recompute))
    record["adapter_rank"] = rank
    record["codec_psnr"] = codec_psnr(student, corpus, stages.held_out) if stages.held_out else None

    student.config = replace(planned, fidelity=_fidelity(folder, student, rollouts, monitor))
    with job.finishing(student, record) as staged:
        inherit_faults(folder, staged, student.config.success)
        if starts:
            copy_starts(starts, staged / STARTS_FOLDER)
    return student.config


def _identity(
    folder: Path, teacher: WorldConfig, sources: list[ActionSource], settings: DistillSettings
) -> dict[str, object]:
    """All that decides the teacher's rollouts."""
    identity: dict[str, object] = {
        "teacher": fingerprint(folder),
        "seed": settings.seed,
        "exploration": settings.exploration,
    }
    if teacher.success != SuccessRule():
        identity["rule"] = to_plain(teacher.success)
    return identity | {key: value for source in sources for key, value in source.identity.items()}


def _teacher(folder: Path, rollouts: DistillationData) -> Imagination:
    world = load_world(folder, rollouts.device, fast_dtype(rollouts.device))
    world.config = replace(world.config, success=rollouts.config.success)
    return Imagination(world)


def _fidelity(
    folder: Path, student: World, rollouts: DistillationData, monitor: Monitor
) -> Fidelity:
    """A 24 GB card has room for only one copy of large dynamics."""
    device, settings, dynamics = rollouts.device, rollouts.settings, student.dynamics
    dynamics.cpu()
    release_memory()
    with monitor.task("fidelity", settings.fidelity_groups) as progress:
        batches = rollouts.held_out_batches(progress)
        trials = teacher_trials(_teacher(folder, rollouts), batches, settings.seed)
    release_memory()
    dynamics.to(device)
    # On a GPU, imagining rounds the weights, so it gets a copy of those that would change.
    rounded = next(dynamics.parameters()).dtype == fast_dtype(device)
    copy = deepcopy(student, {id(dynamics): dynamics} if rounded else {})
    return measure_fidelity(Imagination(copy), trials, settings.seed)


def _first_student(
    folder: Path, teacher: WorldConfig, planned: WorldConfig, frozen: bool, device: torch.device
) -> World:
    """A copy of the teacher, with new parts where the student's differ. What learns is fp32."""
    copied = {"dynamics": fast_dtype(device) if frozen else torch.float32}
    copied |= dict.fromkeys(READERS, torch.float32)  # The student's latents are the teacher's.
    if planned.codec == teacher.codec:
        copied["codec"] = torch.float32
    if planned.head == teacher.head:
        copied["reward_model"] = torch.float32
    parts = load_parts(folder, copied, device)[1]
    parts |= {name: build() for name, build in part_builders(planned).items() if name not in parts}
    return World(planned, **parts).to(device)
