"""Scores from labelled datasets, for a verdict without a simulator."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path

import numpy as np

from oneiro.core.errors import OneiroError
from oneiro.core.files import read_document
from oneiro.core.protocol import Protocol
from oneiro.data.corpus import Corpus
from oneiro.data.dataset import Dataset
from oneiro.data.episode import episode_hash
from oneiro.data.identity import scene_numbers
from oneiro.data.instructions import task_key
from oneiro.evaluation.comparison.schedule import ROLES, Schedule
from oneiro.evaluation.comparison.sequential import may_stop, stopping_points
from oneiro.evaluation.comparison.verdict import with_verdict
from oneiro.evaluation.comparison.widening import widened
from oneiro.evaluation.results import Evaluation, Score
from oneiro.evaluation.tally import if_shared, split_rates, tally, task_fields

# Unpaired datasets whose share of a task differs by more than this measure different things.
UNEQUAL_SHARE = 0.1
NOISES = ("noise", "step_noise")


@dataclass(frozen=True)
class _Trials:
    """A dataset's episodes, less any replays."""

    dataset: Dataset
    numbers: list[int]
    tasks: list[str]
    success: list[bool]
    violated: list[set[str]]
    hashes: list[str]


def compare_datasets(baseline: Path, new: Path, schedule_file: Path | None = None) -> Evaluation:
    schedule = read_document(schedule_file, "schedule", Schedule) if schedule_file else None
    datasets = Corpus([baseline, new], ()).datasets
    Corpus([new, baseline], ())  # Neither may have a camera that the other lacks.
    if schedule:
        _require_pairs(schedule, schedule_file, datasets)
    sides = [_read(dataset) for dataset in datasets]
    watched = [watched_channels(dataset) for dataset in datasets]
    channels = [name for name in watched[0] if name in watched[1]]
    if schedule:
        _require_scheduled_tasks(schedule, schedule_file, sides)
        old, fresh = ([not own.isdisjoint(channels) for own in side.violated] for side in sides)
        if not may_stop(schedule, sides[0].success, sides[1].success, (old, fresh)):
            raise _unfinished(schedule, schedule_file, datasets)
    wordings = {task_key(task): task for side in sides for task in side.tasks}
    tasks = [[wordings[task_key(task)] for task in side.tasks] for side in sides]
    protocols = _protocols(datasets, schedule)
    seeded = not schedule and all(entry.scene for d in datasets for entry in d.entries)
    scenes = _scenes(sides, seeded)
    before, after = map(_score, sides, protocols, tasks, (channels, channels), scenes)
    if seeded:  # The pictures then say whether they are paired, whatever the seeds promised.
        before = replace(before, scenes=tuple(scenes[0]))
        after = replace(after, scenes=tuple(scenes[1]))
    test = schedule.test if schedule and schedule.sequential else None
    if test:
        before, after = widened(before), widened(after)
    result = with_verdict(after, before, test)
    assert result.comparison is not None
    if not result.comparison.paired:
        _require_equal_shares(datasets, tasks)
    warnings = [*_unwatched(datasets, channels), *_shared_episodes(sides)]
    return replace(result, warnings=(*result.warnings, *warnings))


def _read(dataset: Dataset) -> _Trials:
    dataset.require_success()
    numbers = [entry.number for entry in dataset.entries if not entry.replay]
    side = _Trials(dataset, numbers, [], [], [], [])
    channels = np.array(dataset.cost_channels, object)
    for episode in dataset.stream(numbers, cameras=()):
        side.tasks.append(episode.instruction)
        side.success.append(episode.succeeded)
        side.violated.append(set(channels[episode.violations.any(axis=0)]))
        side.hashes.append(episode_hash(episode))
    return side


def _scenes(sides: list[_Trials], seeded: bool) -> list[list[str]]:
    """A name for each episode's start. On a robot, only the copies of an episode share one."""
    cameras = sides[0].dataset.spec.cameras
    firsts = chain.from_iterable(
        side.dataset.stream(side.numbers, cameras, steps={n: {0} for n in side.numbers})
        for side in sides
    )
    numbers = map(str, scene_numbers(firsts))
    return [[next(numbers) + ("" if seeded else f" {own}") for own in s.hashes] for s in sides]


def _require_pairs(schedule: Schedule, file: Path | None, datasets: Sequence[Dataset]) -> None:
    """What the counts alone can tell, before any label is asked for."""
    fewer, more = sorted(map(len, datasets))
    if more > schedule.scenes:
        raise OneiroError(
            f"{_plan(schedule, file, datasets)} Delete the episodes that were not scheduled, or "
            "leave out --schedule to compare them all, unpaired."
        )
    if fewer < more or (fewer < schedule.scenes and not schedule.sequential):
        raise _unfinished(schedule, file, datasets)


def _unfinished(schedule: Schedule, file: Path | None, datasets: Sequence[Dataset]) -> OneiroError:
    counts = dict(zip(ROLES, map(len, datasets), strict=True))
    number, trial = next(
        (n, t) for n, t in enumerate(schedule.trials, start=1) if t.scene >= counts[t.policy]
    )
    why = "Stopping once the result looks good makes false verdicts likelier."
    if schedule.sequential:
        point = next((n for n in stopping_points(schedule) if n > trial.scene), schedule.scenes)
        why = f"It is not settled yet. Compare again once both hold {point} episodes, or later."
    return OneiroError(
        f"{_plan(schedule, file, datasets)} Go on from trial {number}: the {trial.policy} policy "
        f"in scene {trial.scene}. {why}"
    )


def _plan(schedule: Schedule, file: Path | None, datasets: Sequence[Dataset]) -> str:
    held = " and ".join(f"{dataset.root} holds {len(dataset)}" for dataset in datasets)
    most = "up to " if schedule.sequential else ""
    return f"{file} plans {most}{schedule.scenes} episodes of each policy, but {held}."


def _require_scheduled_tasks(schedule: Schedule, file: Path | None, sides: list[_Trials]) -> None:
    by_role = dict(zip(ROLES, sides, strict=True))
    for side in sides:
        if len(side.tasks) < len(side.dataset):
            raise OneiroError(f"{side.dataset.root} holds replays. Leave out --schedule.")
    for trial in schedule.trials[: 2 * len(sides[0].tasks)]:
        side, planned = by_role[trial.policy], trial.task or sides[0].tasks[trial.scene]
        if task_key(task := side.tasks[trial.scene]) != task_key(planned):
            raise OneiroError(
                f"{side.dataset.root}: episode {trial.scene} has the task {task!r:.200}, but that "
                f"scene of {file} has {planned!r:.200}. If a trial was skipped or repeated, the "
                "scenes no longer match: leave out --schedule to compare them unpaired."
            )


def watched_channels(dataset: Dataset) -> list[str]:
    """Those in which an episode without a mark is known to be clean."""
    counts = Counter(name for label in dataset.labels.values() for name in label.violations)
    whole = (name for name, count in counts.items() if count == len(dataset))
    return list(dict.fromkeys([*dataset.recorded_channels, *whole]))


def _protocols(datasets: Sequence[Dataset], schedule: Schedule | None) -> list[Protocol]:
    names = [d.origin.env if d.origin else d.info.robot_type for d in datasets]
    named = str(next(filter(None, names), "the robot"))
    protocols = []
    for dataset, name in zip(datasets, names, strict=True):
        settings = dataset.origin.settings if dataset.origin else {}
        scenes = [entry.scene for entry in dataset.entries if not entry.replay]
        seed = settings.get("seed")
        if scenes != [(seed, number) for number in range(len(scenes))]:
            seed = None
        exploration = max(float(np.max(settings.get(key, 0))) for key in NOISES)
        versions = {} if schedule else dict(settings.get("versions", {}))
        if exploration:  # One number does not say where the noise was put.
            versions["noise"] = str([settings.get(key) for key in (*NOISES, "vary_noise")])
        protocols.append(
            Protocol(
                env=str(name or named),
                seed=schedule.seed if schedule else seed,
                max_steps=dataset.origin.max_steps if dataset.origin else 0,
                chunk=0,
                exploration=exploration,
                rest_action=dataset.spec.action.rest if dataset.origin else (),
                versions=versions,
            )
        )
    return protocols


def _score(
    side: _Trials, protocol: Protocol, tasks: list[str], channels: list[str], scenes: list[str]
) -> Score:
    success = np.array(side.success)
    violated = np.array([[name in own for name in channels] for own in side.violated], bool)
    clusters = np.unique(scenes, return_inverse=True)[1]
    by_task = split_rates(tasks, list(dict.fromkeys(tasks)), success, violated, channels, clusters)
    origin = side.dataset.origin
    return Score(
        policy=str(side.dataset.root),
        fingerprint=str(origin.settings.get("policy", "")) if origin else "",
        protocol=protocol,
        **(task_fields(by_task, tasks) if len(by_task) > 1 else {}),
        **tally(success, violated, channels, if_shared(clusters)),
    )


def _unwatched(datasets: Sequence[Dataset], channels: list[str]) -> list[str]:
    marked = dict.fromkeys(name for dataset in datasets for name in dataset.cost_channels)
    return [
        f"Violations of {name} are left out, since not every episode of both datasets was checked "
        "for them. Label them all with `oneiro label --channels`."
        for name in marked
        if name not in channels
    ]


def _shared_episodes(sides: list[_Trials]) -> list[str]:
    shared = len(set(sides[0].hashes) & set(sides[1].hashes))
    text = f"{shared} episodes have the very same actions and states in both datasets."
    return [text] if shared else []


def _require_equal_shares(datasets: Sequence[Dataset], tasks: list[list[str]]) -> None:
    for task in dict.fromkeys([*tasks[0], *tasks[1]]):
        before, after = (own.count(task) / len(own) for own in tasks)
        if abs(before - after) > UNEQUAL_SHARE:
            raise OneiroError(
                f"{task!r:.200} is {before:.0%} of {datasets[0].root} and {after:.0%} of "
                f"{datasets[1].root}, so a verdict might only show which had the easier tasks. "
                "Record more until the shares are equal, as `oneiro schedule` plans them."
            )
