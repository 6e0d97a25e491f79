"""Several datasets of one robot, read as one."""

from __future__ import annotations

import copy
from collections import Counter
from collections.abc import Generator, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import combinations, groupby, pairwise
from pathlib import Path

import numpy as np

from oneiro.core.errors import OneiroError
from oneiro.core.spec import ActionSpec, Spec, require_compatible
from oneiro.core.units import Extent, require_same_units
from oneiro.data import layout
from oneiro.data.dataset import Dataset
from oneiro.data.episode import Episode, episode_hash
from oneiro.data.identity import labelled_digest, seeds_of
from oneiro.data.metadata import HELD_OUT_EVERY, Entry
from oneiro.data.rows import Steps
from oneiro.data.timing import first_pose, thinned


class Corpus:
    """Episodes are numbered through the datasets in order."""

    def __init__(
        self, roots: Sequence[Path], cameras: Sequence[str], state: bool = False, every: int = 1
    ) -> None:
        """The reader looks at one frame in `every`. With 0 it follows each dataset's own pace."""
        if not roots:
            raise OneiroError("Name at least one dataset. `oneiro collect` records one.")
        self.datasets = [Dataset(root) for root in roots]
        for dataset in self.datasets:
            dataset.require_observed(every)
        spec = self.datasets[0].spec.with_cameras(cameras, roots[0])
        if state and not spec.state:
            raise OneiroError(f"{roots[0]} has no '{layout.STATE}'. Leave out --state.")
        spec = replace(spec, state=spec.state if state else (), cost_channels=())
        actions = [dataset.spec.action for dataset in self.datasets]
        stated = next((action for action in actions if not action.assumed), spec.action)
        if stated.size == spec.action.size:
            spec = replace(spec, action=stated)
        for dataset in self.datasets[1:]:
            require_compatible(spec, roots[0], dataset.spec, dataset.root)
        _require_same_action_names(self.datasets)
        for first, second in combinations(self.datasets, 2):
            _require_same_numbers(first, second, state)
        widest = replace(
            spec.action,
            low=tuple(np.min([action.low for action in actions], axis=0).tolist()),
            high=tuple(np.max([action.high for action in actions], axis=0).tolist()),
        )
        self.spec = replace(spec, action=widest)
        self.max_steps = max(dataset.max_steps for dataset in self.datasets)
        self.seen_scenes = set().union(*(dataset.seen_scenes for dataset in self.datasets))
        self._owners = [dataset for dataset in self.datasets for _ in dataset.entries]
        self._recorded, self._stride = self, 1

    def __len__(self) -> int:
        return len(self._owners)

    def __str__(self) -> str:
        return ", ".join(str(dataset.root) for dataset in self.datasets)

    @cached_property
    def entries(self) -> list[Entry]:
        return [entry for dataset in self.datasets for entry in _split_by_task(dataset)]

    @cached_property
    def listed_entries(self) -> list[Entry]:
        """As each dataset lists them: at its own rate, and held out without regard to tasks."""
        return [entry for dataset in self.datasets for entry in dataset.entries]

    @classmethod
    def of_world(cls, roots: Sequence[Path], world: Spec, named: object) -> Corpus:
        """The datasets as a world model sees them, if they are of its robot. No state is needed."""
        corpus = cls(roots, world.cameras)
        corpus.require_robot_of(world, named)
        return corpus.seen_as(world)

    def require_robot_of(self, world: Spec, named: object) -> None:
        needs = replace(world, state=())
        is_raw = self.spec == self.spec.robot
        require_compatible(needs.robot if is_raw else needs, named, self.spec, self)
        for dataset in self.datasets:
            if world.action.rests_at_pose:
                _require_action_names(dataset, world.action.names, named)
            if not dataset.origin and dataset.spec.action.assumed:
                _require_units_of(dataset, world.action, named)

    def require_known_actions(self, flag: str) -> None:
        """`flag` is how the user states their kinds."""
        first = self.datasets[0]
        if not self.spec.action.assumed or (
            first.origin and first.origin.spec.action.rests_at_pose
        ):
            return
        if first.recognition.may_be_velocities:
            in_env = " Or state `action_kinds` in the env's metadata." if first.origin else ""
            raise OneiroError(
                f"{first.root} does not say what its actions are, and its state fits both "
                "absolute targets and velocity commands. If a repeated action holds the robot "
                f"still, pass {flag} absolute; if 0 does, {flag} delta. You may give one kind for "
                f"each number.{in_env}"
            )
        if not first.origin and first.recognition.in_doubt:
            raise OneiroError(
                f"{first.root} does not say what its actions are. They move like absolute "
                "targets, but no state shows whether they are. If a repeated action holds the "
                f"robot still, pass {flag} absolute; if 0 does, {flag} delta."
            )

    @property
    def warnings(self) -> list[str]:
        return [warning for dataset in self.datasets for warning in dataset.warnings]

    def seen_as(self, other: Spec) -> Corpus:
        """With a world model's or a policy's frame stride, frame size and kinds of action."""
        recorded, action = self._recorded, self._recorded.spec.action
        if action.assumed and action.size == other.action.size:
            action = replace(other.action, low=action.low, high=action.high)
        spec = recorded.spec.scaled_to(other.height, other.width)
        seen = copy.copy(recorded)
        seen.spec = replace(spec, action=action, frame_stride=other.frame_stride)
        seen._stride = stride = other.frame_stride // recorded.spec.frame_stride
        seen.entries = [
            replace(entry, length=-(-entry.length // stride)) for entry in recorded.entries
        ]
        return seen

    def require_success_labels(self) -> None:
        for dataset in self.datasets:
            dataset.require_success()

    @cached_property
    def hashes(self) -> list[str]:
        """Of the episodes as recorded, so that any world model knows them again."""
        if self._recorded is not self:
            return self._recorded.hashes
        return list(map(episode_hash, self.stream(range(len(self)), frames=False)))

    def distinct(self, numbers: Iterable[int]) -> list[int]:
        """Without those that repeat an earlier one."""
        first: dict[str, int] = {}
        for number in numbers:
            first.setdefault(self.hashes[number], number)
        return list(first.values())

    def digest(self) -> str:
        return labelled_digest(self._recorded.stream(range(len(self)), frames=False))

    def unseen_by(
        self, scenes: Sequence[str], hashes: Sequence[str] | None, spared: Sequence[str]
    ) -> list[int]:
        """The episodes that have surely not shaped a model with this record."""
        seeds, known, kept_back = seeds_of(scenes), set(hashes or ()), set(spared)
        fitted = {self._owners[n] for n, own in enumerate(self.hashes) if own in known}

        def is_unseen(number: int) -> bool:
            entry, own = self.entries[number], self.hashes[number]
            if own in known or own in kept_back:
                return own not in known
            if entry.scene:
                return str(entry.scene.seed) not in seeds
            if hashes is None:
                return entry.held_out
            # A fit that lists none as spared has chosen its weights by those that it held out.
            held_out = entry.held_out or self.listed_entries[number].held_out
            return not (held_out and self._owners[number] in fitted and not spared)

        return list(filter(is_unseen, range(len(self))))

    def dataset_of(self, number: int) -> Dataset:
        return self._owners[number]

    def watched_in(self, number: int) -> tuple[str, ...]:
        """A name for each column of the episode's violations, or "" where that says nothing."""
        return self._owners[number].watched_in(self.entries[number].number)

    def by_dataset(self, numbers: Iterable[int]) -> list[list[int]]:
        """The same numbers, cut wherever the dataset changes."""
        return [list(run) for _, run in groupby(numbers, lambda number: self._owners[number])]

    def stored_as(self, number: int) -> tuple[object, ...]:
        """It changes whenever the files of the episode's frames do."""
        entry = self.entries[number]
        paths = entry.data_path, *(clip.path for clip in entry.videos.values())
        files = [path.stat() for path in paths if path.exists()]
        return entry.number, entry.length, *((file.st_size, file.st_mtime_ns) for file in files)

    def stream(
        self,
        numbers: Iterable[int],
        frames: bool = True,
        workers: int = 1,
        steps: Steps | None = None,
    ) -> Generator[Episode]:
        spec, stride = self.spec, self._stride
        for run in self.by_dataset(numbers):
            dataset, local = self._owners[run[0]], [self.entries[number].number for number in run]
            own = None
            if steps or stride > 1:
                own = {self.entries[n].number: self._recorded_steps(n, steps) for n in run}
            cameras, size = spec.cameras if frames else (), (spec.height, spec.width)
            for episode in dataset.stream(local, cameras, workers, own, size, stride):
                posed = spec.action.rests_at_pose
                rest = first_pose(episode, spec.action, dataset.state_names) if posed else None
                yield thinned(replace(episode, rest=rest), stride, spec.action)

    def _recorded_steps(self, number: int, steps: Steps | None) -> set[int]:
        wanted = steps[number] if steps else range(self.entries[number].length)
        return {step * self._stride for step in wanted}


def held_out_ids(entries: Sequence[Entry]) -> list[int]:
    return [number for number, entry in enumerate(entries) if entry.held_out]


def has_robot_settings(world: Spec) -> bool:
    """Whether a stride, a size or absolute targets were stated, and not just recognised."""
    return world != world.robot or (world.action.rests_at_pose and not world.action.assumed)


def _split_by_task(dataset: Dataset) -> Iterator[Entry]:
    """Hold out every tenth episode of each task. Tasks that take turns would not all have one."""
    if len(dataset.tasks) < 2 or any(e.scene or e.reserved is not None for e in dataset.entries):
        yield from dataset.entries
        return
    counts: Counter[str] = Counter()
    episodes = dataset.stream(range(len(dataset)), cameras=())
    for entry, episode in zip(dataset.entries, episodes, strict=True):
        counts[episode.instruction] += 1
        yield replace(entry, reserved=counts[episode.instruction] % HELD_OUT_EVERY == 0)


def _require_same_action_names(datasets: Sequence[Dataset]) -> None:
    """Joints in another order would be learned as one robot's, and nothing else would show it."""
    for first, second in pairwise(dataset for dataset in datasets if dataset.action_names):
        _require_action_names(second, first.action_names or (), first.root)


def _require_same_numbers(first: Dataset, second: Dataset, state: bool) -> None:
    """The same units, and the same order where GR00T's parts or the state's names give one."""
    parts = [dataset.modality.names.get(dataset.info.action_key, ()) for dataset in (first, second)]
    states = [dataset.state_names if state else () for dataset in (first, second)]
    for what, (own, other) in (("actions", parts), ("state", states)):
        if own != other and sorted(own) == sorted(other):
            raise OneiroError(
                f"{first.root} has its {what} in the order {', '.join(own)}, and {second.root} in "
                f"the order {', '.join(other)}. Reorder one's columns, or leave it out."
            )
    one, another = first.spec.action, second.spec.action
    if first.origin and second.origin and (one.low, one.high) == (another.low, another.high):
        return
    extents = _meant_actions(first), _meant_actions(second)
    if first.origin and second.origin:  # Two envs that declare different ranges are two robots.
        extents = replace(extents[0], loose=False), replace(extents[1], loose=False)
    require_same_units(one.names, *extents)
    if state:  # One number of a state, such as a force, may well be large in only one dataset.
        extents = first.ranges[1].extent(first.root), second.ranges[1].extent(second.root)
        require_same_units(states[0], *extents, least=2)


def _meant_actions(dataset: Dataset) -> Extent:
    """Random actions and noise fill the range that an env declares, whatever its units."""
    extent = dataset.ranges[0].extent(dataset.root)
    played = dataset.origin.settings if dataset.origin else {}
    noisy = any(np.any(played.get(key)) for key in ("noise", "step_noise", "replays", "detours"))
    if noisy or played.get("policy") == "random":
        return replace(extent, loose=Extent.of(dataset.spec.action, dataset.root).loose)
    return extent


def require_actions_of(dataset: Dataset, robot: ActionSpec, owner: str) -> None:
    """Refuses other names or units than an env's, before any episode is recorded beside it."""
    _require_action_names(dataset, robot.names, owner)
    if not (dataset.origin and dataset.origin.env == owner):
        _require_units_of(dataset, robot, owner)


def _require_units_of(dataset: Dataset, robot: ActionSpec, owner: object) -> None:
    if robot.assumed and dataset.spec.action.rests_at_pose:
        robot = replace(robot, kinds=dataset.spec.action.kinds)
    require_same_units(robot.names, Extent.of(robot, owner), _meant_actions(dataset))


def _require_action_names(dataset: Dataset, expected: Sequence[str], owner: object) -> None:
    names = dataset.action_names
    if names and not layout.is_made_up(expected) and _folded(names) != _folded(expected):
        raise OneiroError(
            f"{dataset.root} names its actions {', '.join(names)}, and {owner} "
            f"{', '.join(expected)}. Use datasets of one robot. If they mean the same, in the "
            f"same order, give them the same names in {layout.INFO}."
        )


def _folded(names: Sequence[str]) -> list[str]:
    return [name.casefold() for name in names]
