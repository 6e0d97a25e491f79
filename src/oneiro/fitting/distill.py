"""`distill`: a faster world, fitted to what its teacher imagines."""

from __future__ import annotations

import math
import time
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from oneiro.backend.device import fast_dtype
from oneiro.backend.noise import derive_seed
from oneiro.core.errors import OneiroError
from oneiro.core.files import fingerprint, format_stamp, write_json
from oneiro.core.hub import local_folder
from oneiro.core.monitor import SILENT, Monitor, Progress
from oneiro.core.records import to_plain
from oneiro.episodes import layout
from oneiro.episodes.corpus import Corpus
from oneiro.episodes.dataset import Dataset
from oneiro.episodes.start_files import open_starts
from oneiro.episodes.starts import StartPool, copy_starts
from oneiro.episodes.writer import DatasetWriter
from oneiro.evaluation.fidelity import measure_fidelity
from oneiro.fitting.job import Job, check_world_output
from oneiro.fitting.lessons import DatasetLessons, Lessons, PolicyLessons
from oneiro.fitting.settings import DistillSettings
from oneiro.fitting.stages import Stages, deadline_in, outcomes_in, training_episodes
from oneiro.rollout.dreams import Takes, dream
from oneiro.world.config import WAN_STRIDE, CodecConfig, LightConfig, WorldConfig
from oneiro.world.imagination import Imagination
from oneiro.world.loading import load_world, own_starts, read_world_config
from oneiro.world.model import World, part_builders

LESSON_GROUP, FIDELITY_GROUP = 4, 8
MOST_GROUPS, BATCH_BYTES = 16, 2**30
ROLLOUT_TIME_SHARE = 0.3
ROLLOUTS_DONE = "rollouts.json"


def student_config(teacher: WorldConfig, settings: DistillSettings) -> WorldConfig:
    """The same dynamics. The Wan VAE gives way to a light codec, and a classifier to a head."""
    codec = teacher.codec
    if codec.kind == "wan":
        widths = settings.encoder_widths, settings.decoder_widths
        fold = WAN_STRIDE >> max(0, len(settings.encoder_widths) - 1)
        codec = CodecConfig("light", LightConfig(codec.wan.channels, fold, *widths))
    sampler = replace(settings.sampler, bf16_timestep=teacher.sampler.bf16_timestep)
    head = teacher.head if teacher.judge == "latents" else settings.head
    return replace(teacher, codec=codec, sampler=sampler, head=head, judge="latents")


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
    if out.resolve() == folder.resolve():
        raise OneiroError(f"--out {out} is the teacher itself. Choose another.")
    check_world_output(out, overwrite or resume)
    config = read_world_config(folder)
    planned = student_config(config, settings)
    where = settings.starts or own_starts(folder)
    wanted = settings.policy or settings.starts or where.exists()
    starts = open_starts(where, config.spec, f"The world {name}") if wanted else None
    lessons = _lessons(config, datasets, starts, settings, device)
    given = {"teacher": fingerprint(folder), "policy": None, "starts": None}
    job = Job(
        out, to_plain(settings) | given | {k: v for one in lessons for k, v in one.identity.items()}
    )
    if resume and (finished := job.finished()):
        monitor.info(f"{out} is already distilled.")
        return finished
    job.open(resume, overwrite)

    teacher = Imagination(load_world(folder, device, fast_dtype(device)))
    corpus = _imagine_lessons(teacher, lessons, settings, job.work, deadline, workers, monitor)
    training = training_episodes(corpus, planned)
    if len(outcomes := outcomes_in(corpus, training)) < 2:
        raise OneiroError(
            f"{'All' if True in outcomes else 'None'} of the teacher's {len(corpus)} rollouts "
            "succeeded, so a student cannot learn what to pay for. Give a policy or datasets with "
            "both outcomes, or change --exploration, and pass --overwrite."
        )
    tasks = (*config.instructions, *corpus.datasets[0].tasks)
    scenes = set(config.seen_scenes).union(*(one.seen_scenes for one in lessons))
    planned = replace(
        planned, instructions=tuple(dict.fromkeys(tasks)), seen_scenes=tuple(sorted(scenes))
    )
    student = _first_student(folder, config, planned, settings.seed, device)
    stages = Stages(student, corpus, training, settings, job.work, deadline, workers, monitor)
    if planned.codec != config.codec:
        stages.fit_codec(teacher.world.codec)
    record = stages.fit_dynamics_and_head()
    # That check was against the teacher, and must not pass for one against real episodes.
    record["codec_psnr"] = record.pop("held_out", {}).get("codec_psnr")

    with monitor.task("fidelity", settings.fidelity_groups) as progress:
        batches = _fidelity_batches(config, lessons, settings, progress)
        fidelity = measure_fidelity(teacher, Imagination(student), batches, settings.seed)
    student.config = replace(planned, fidelity=fidelity)
    return job.finish(student, record, partial(copy_starts, starts) if starts else None)


def _lessons(
    config: WorldConfig,
    datasets: Sequence[Path],
    starts: StartPool | None,
    settings: DistillSettings,
    device: torch.device,
) -> list[Lessons]:
    lessons: list[Lessons] = []
    if datasets:
        lessons.append(DatasetLessons(datasets, config, settings.exploration))
    if settings.policy and starts is not None:
        lessons.append(PolicyLessons(settings.policy, starts, config, settings.exploration, device))
    if not lessons:
        raise OneiroError("The teacher needs actions to imagine. Name a dataset, or pass --policy.")
    return lessons


def _groups_in_a_batch(config: WorldConfig, group_size: int) -> int:
    spec = config.spec
    episode_bytes = config.max_steps * len(spec.cameras) * spec.height * spec.width * 3
    return min(MOST_GROUPS, max(1, BATCH_BYTES // (episode_bytes * group_size)))


def _imagine_lessons(
    teacher: Imagination,
    lessons: list[Lessons],
    settings: DistillSettings,
    work: Path,
    deadline: float,
    workers: int,
    monitor: Monitor,
) -> Corpus:
    """Stored as a dataset, so that an interruption loses only one batch."""
    config, root = teacher.world.config, work / "rollouts"
    if (work / ROLLOUTS_DONE).exists():
        return Corpus([root], ())
    stop_at = time.monotonic() + (deadline - time.monotonic()) * ROLLOUT_TIME_SHARE
    done = len(Dataset(root)) if (root / layout.INFO).is_file() else 0
    origin = layout.Origin("imagined", config.spec, config.max_steps, {})
    with (
        closing(DatasetWriter(root, origin, video=False, workers=workers // 2)) as writer,
        monitor.task("teacher", settings.rollouts, done) as progress,
    ):
        full = _groups_in_a_batch(config, LESSON_GROUP)
        while done < settings.rollouts and (not done or time.monotonic() < stop_at):
            groups = min(full, math.ceil((settings.rollouts - done) / LESSON_GROUP))
            source = lessons[done // (full * LESSON_GROUP) % len(lessons)]
            takes = source.draw(
                groups, LESSON_GROUP, False, derive_seed(settings.seed, "takes", done)
            )
            episodes = dream(teacher, takes, derive_seed(settings.seed, "dream", done), record=True)
            writer.append(episodes)
            done += len(episodes)
            progress(min(done, settings.rollouts))
    write_json(work / ROLLOUTS_DONE, format_stamp("rollouts"))
    return Corpus([root], ())


def _first_student(
    folder: Path, teacher: WorldConfig, planned: WorldConfig, seed: int, device: torch.device
) -> World:
    """A copy of the teacher in fp32, with new parts where the student's differ."""
    torch.manual_seed(seed)
    copy, build = load_world(folder, device), part_builders(planned)
    codec = copy.codec if planned.codec == teacher.codec else build["codec"]()
    head = copy.head if teacher.judge == "latents" else build["head"]()
    return World(planned, codec, copy.dynamics, head).to(device)


def _fidelity_batches(
    config: WorldConfig, lessons: list[Lessons], settings: DistillSettings, progress: Progress
) -> Iterator[Takes]:
    total = settings.fidelity_groups
    size = min(_groups_in_a_batch(config, FIDELITY_GROUP), math.ceil(total / len(lessons)))
    for number, done in enumerate(range(0, total, size)):
        seed, groups = derive_seed(settings.seed, "held out", done), min(size, total - done)
        yield lessons[number % len(lessons)].draw(groups, FIDELITY_GROUP, True, seed)
        progress(done + groups)
