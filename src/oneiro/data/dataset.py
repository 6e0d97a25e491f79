"""A LeRobot or WoVR dataset, opened for reading. Frames are decoded only when asked for."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import replace
from functools import cached_property
from itertools import groupby
from pathlib import Path

from oneiro.core.errors import OneiroError
from oneiro.core.files import read_document
from oneiro.core.hub import dataset_folder
from oneiro.core.libero import LIBERO
from oneiro.core.pools import worker_pool
from oneiro.core.spec import CAMERA_PREFIX, ActionSpec, Spec, picture_box
from oneiro.data import layout
from oneiro.data.action_kinds import Recognition, recognise_actions
from oneiro.data.cameras import unusable_pictures
from oneiro.data.consistency import check_episodes
from oneiro.data.episode import Episode, episode_hash
from oneiro.data.faults import name_episodes
from oneiro.data.flags import find_flags, read_flags
from oneiro.data.framing import camera_sizes, shared_frame
from oneiro.data.groot import Modality, read_modality
from oneiro.data.label_file import Identity, Label, LabelFile
from oneiro.data.label_folder import find_labels, label_folder
from oneiro.data.labels import flagged, labelled, success_column
from oneiro.data.metadata import Entry, read_entries, read_info, read_tasks
from oneiro.data.rows import Camera, Columns, Steps, read_episodes
from oneiro.data.trajectories import describe_trajectories, read_trajectories, trajectory_files
from oneiro.data.units import Ranges, require_one_unit

JOB_BYTES = 16 * 2**20
MAX_EPISODE_BYTES = 8 * 2**30
# Starting a worker takes about as long as decoding this many jobs.
JOBS_PER_WORKER = 4
# What all decoding processes may take together, and what one takes before it holds a frame.
DECODING_BYTES, WORKER_BYTES = 1280 * 2**20, 112 * 2**20
# A job's frames are in the worker, in the message that it sends, and in the reader's queue.
COPIES_OF_A_JOB = 3
SAMPLED_EPISODES = 50


def is_dataset(folder: Path) -> bool:
    return (folder / layout.INFO).is_file() or bool(trajectory_files(folder))


class Dataset:
    def __init__(self, name: Path, use_flags: bool = True) -> None:
        """`name` is a folder or a Hugging Face id. Without `use_flags`, only columns count."""
        self.root = root = dataset_folder(name)
        arrays = [] if (root / layout.INFO).is_file() else trajectory_files(root)
        self._is_wovr = bool(arrays)
        if arrays:
            self.info, self.entries = describe_trajectories(root, arrays)
        else:
            self.info = read_info(root)
            self.entries = read_entries(root, self.info)
        ours = root / layout.ORIGIN
        self.origin = read_document(ours, "dataset", layout.Origin) if ours.is_file() else None
        self.modality = Modality() if arrays else read_modality(root, self.info)
        self.warnings = [] if arrays else self._leave_out_unusable_pictures()
        self._flags_file = find_flags(root) if use_flags else None
        self._has_labels = use_flags and find_labels(root) is not None
        self.camera_keys = {key.removeprefix(CAMERA_PREFIX): key for key in self.info.camera_keys}
        self.recorded_channels = tuple(
            key.removeprefix(layout.VIOLATION_PREFIX) for key in self.info.violation_keys
        )
        if self.info.action_key not in self.info.features or not self.camera_keys:
            raise OneiroError(
                f"{root / layout.INFO} must list an '{layout.ACTION}' feature and a camera. "
                + " ".join([f"It lists: {', '.join(self.info.features)}.", *self.warnings])
            )
        self.camera_sizes = camera_sizes(self.info, root)
        self.frame_size, self._padded = shared_frame(self.camera_sizes)

    def _leave_out_unusable_pictures(self) -> list[str]:
        ours = [CAMERA_PREFIX + name for name in self.origin.spec.cameras] if self.origin else []
        reasons = unusable_pictures(self.info, self.entries[0], self.modality, ours)
        if reasons:
            kept = {key: own for key, own in self.info.features.items() if key not in reasons}
            self.info = replace(self.info, features=kept)
            self.entries = read_entries(self.root, self.info)
        return [f"{self.root}: '{key}' is left out, since {why}." for key, why in reasons.items()]

    def __len__(self) -> int:
        return len(self.entries)

    @property
    def frames(self) -> int:
        return sum(entry.length for entry in self.entries)

    @cached_property
    def _task_texts(self) -> dict[int, str]:
        """No episode is read without these, and so none before all have been checked."""
        return {0: ""} if self._is_wovr else check_episodes(self.root, self.info, self.entries)

    @cached_property
    def tasks(self) -> tuple[str, ...]:
        """Those that an episode has. Our own datasets keep all, since `collect` numbers by them."""
        if self.origin:
            return tuple(texts[0] for _, texts in sorted(read_tasks(self.root, self.info).items()))
        return tuple(dict.fromkeys(self._task_texts.values()))

    @property
    def success_source(self) -> str | None:
        """The files or the column that say which episodes succeeded, if all have an outcome."""
        if len(self.labelled_outcomes) == len(self):
            return layout.LABELS
        rest = layout.FLAGS if self._flags else self._success_key
        return f"{layout.LABELS} and {rest}" if rest and self.labelled_outcomes else rest

    @property
    def has_success(self) -> bool:
        return self.success_source is not None

    def require_success(self) -> None:
        if self.has_success:
            return
        label = f"`oneiro label {self.root}`"
        if self.labelled_outcomes:
            missing = set(range(len(self))) - self.labelled_outcomes
            raise OneiroError(
                f"{self.root} has no outcome for {name_episodes(missing)} ({len(missing)} of "
                f"{len(self)} are unlabelled). Go on with {label}."
            )
        raise OneiroError(
            f"{self.root} has no '{layout.SUCCESS}' column and no reward column that is always 0 "
            "or 1, or none that ever shows a success, "
            f"so it does not say which episodes succeeded. Run {label}, with --all-success "
            f"for demonstrations, or save a {layout.FLAGS} in {label_folder(self.root)}, with a "
            "line such as `0,yes` or `1,no` for each episode."
        )

    @cached_property
    def label_file(self) -> LabelFile:
        episodes = self._read(range(len(self)))
        return LabelFile(self.root, [Identity(episode_hash(e), len(e)) for e in episodes])

    @cached_property
    def labels(self) -> dict[int, Label]:
        return self.label_file.read() if self._has_labels else {}

    @cached_property
    def labelled_outcomes(self) -> set[int]:
        """The episodes whose label says whether they succeeded."""
        return {number for number, label in self.labels.items() if label.success is not None}

    @cached_property
    def _flags(self) -> list[bool | None] | None:
        path = self._flags_file
        return read_flags(path, len(self), self.labelled_outcomes) if path else None

    @cached_property
    def cost_channels(self) -> tuple[str, ...]:
        """The recorded ones, and those in which a label marks a violation."""
        marks = (pair for label in self.labels.values() for pair in label.violations.items())
        return tuple(dict.fromkeys([*self.recorded_channels, *(n for n, seen in marks if seen)]))

    def watched_in(self, number: int) -> tuple[str, ...]:
        """`cost_channels`, with "" for each that nobody watched for in that episode."""
        labelled = self.labels[number].violations if number in self.labels else {}
        known = {*self.recorded_channels, *labelled}
        return tuple(name if name in known else "" for name in self.cost_channels)

    @cached_property
    def _success_key(self) -> str | None:
        return success_column(self.info, self.entries, ours=self.origin is not None)

    @property
    def max_steps(self) -> int:
        return self.origin.max_steps if self.origin else max(e.length for e in self.entries)

    @property
    def observed_every(self) -> int:
        return self.origin.observed_every if self.origin else 1

    def require_observed(self, every: int) -> None:
        """Refuse a reader of one row in `every`, if some of those only repeat an earlier one."""
        if every % self.observed_every:
            raise OneiroError(
                f"{self.root} holds a new frame only every {self.observed_every} steps, where its "
                f"policy was called. That serves `fit world --kind latent` with the same chunk, "
                "and `fit policy` with no --every. For anything else, record with "
                "`oneiro collect --observe steps`."
            )

    @property
    def seen_scenes(self) -> set[str]:
        """One name, such as `tabletop:7`, stands for all scenes of a collection's seed."""
        env = self.origin.env if self.origin else "unknown"
        return {f"{env}:{entry.scene.seed}" for entry in self.entries if entry.scene}

    @cached_property
    def spec(self) -> Spec:
        declared = self.origin.spec if self.origin else None
        action = declared.action if declared else self.recognition.action
        if action.size != self.info.size_of(self.info.action_key):
            raise OneiroError(
                f"{self.root}: {layout.INFO} and {layout.ORIGIN} disagree on the action's size. "
                "Restore both from the same source."
            )
        if action.assumed and not action.rests_at_pose and self.recognition.action.rests_at_pose:
            # Its environment did not say what its actions are, and the episodes show it.
            action = replace(self.recognition.action, low=action.low, high=action.high)
        return Spec(
            tuple(self.camera_keys),
            *self.frame_size,
            action=action,
            fps=self.info.fps,
            frame_stride=declared.frame_stride if declared else 1,
            state=self.state_names,
            cost_channels=self.cost_channels,
            robot_size=declared.robot_size if declared else (),
            padded=self._padded or (declared.padded if declared else ()),
        )

    def stream(
        self,
        numbers: Iterable[int],
        cameras: Sequence[str] | None = None,
        workers: int = 1,
        steps: Steps | None = None,
        size: tuple[int, int] | None = None,
        stride: int = 1,
        check_all: bool = False,
    ) -> Iterator[Episode]:
        """Episodes in the order given, with all cameras unless some, or none, are named.

        With `size`, each frame is scaled to that height and width as soon as it is decoded. A
        success that names no frame lasts long enough for a world model at this `stride` to see it.
        `check_all` decodes even the frames that `steps` leaves out.
        """
        numbers, flags = list(numbers), self._flags
        names = list(self.camera_keys) if cameras is None else cameras
        episodes = self._read(numbers, names, workers, steps, size, check_all)
        for number, episode in zip(numbers, episodes, strict=True):
            if flags and (flag := flags[number]) is not None:
                episode = flagged(episode, flag, stride)
            if self.labels:
                episode = labelled(episode, self.labels.get(number), self.cost_channels, stride)
            yield episode

    def _read(
        self,
        numbers: Iterable[int],
        names: Sequence[str] = (),
        workers: int = 1,
        steps: Steps | None = None,
        size: tuple[int, int] | None = None,
        check_all: bool = False,
    ) -> Iterator[Episode]:
        """As the columns have them, without flags or labels. `names` are the cameras'."""
        size = size or self.frame_size
        read = read_trajectories if self._is_wovr else read_episodes
        cameras = tuple(self._camera(name, size) for name in names)
        columns = Columns(
            self.info, cameras, size, self._success_key, self._task_texts, check_all=check_all
        )
        jobs = list(self._jobs(numbers, len(names) * math.prod(self.frame_size) * 3))
        held = (self._held_bytes(job, steps, len(names) * math.prod(size) * 3) for job in jobs)
        affordable = DECODING_BYTES // (WORKER_BYTES + COPIES_OF_A_JOB * max(held, default=0))
        workers = min(workers, len(jobs) // JOBS_PER_WORKER, affordable)
        with worker_pool(workers) as pool:
            pending: deque[Future[list[Episode]]] = deque()
            for job in jobs:
                own = steps and {entry.number: steps[entry.number] for entry in job}
                pending.append(pool.submit(read, job, replace(columns, steps=own)))
                if len(pending) > workers:
                    yield from pending.popleft().result()
            while pending:
                yield from pending.popleft().result()

    def _camera(self, name: str, size: tuple[int, int]) -> Camera:
        box = picture_box(self._padded, name, self.frame_size, size)
        return Camera(self.camera_keys[name], self.camera_sizes[name], box)

    def _jobs(self, numbers: Iterable[int], frame_bytes: int) -> Iterator[list[Entry]]:
        entries = (self.entries[number] for number in numbers)
        for _, neighbours in groupby(entries, lambda entry: entry.data_path):
            job: list[Entry] = []
            for entry in neighbours:
                job.append(entry)
                if sum(member.length for member in job) * frame_bytes >= JOB_BYTES:
                    yield job
                    job = []
            if job:
                yield job

    def _held_bytes(self, job: list[Entry], steps: Steps | None, frame_bytes: int) -> int:
        counts = (min(e.length, len(steps[e.number])) if steps else e.length for e in job)
        sizes = [frame_bytes * count for count in counts]
        for entry, size in zip(job, sizes, strict=True):
            if size > MAX_EPISODE_BYTES:
                raise OneiroError(
                    f"{self.root}: episode {entry.number} decodes to more than the limit of "
                    f"{MAX_EPISODE_BYTES >> 30} GiB. Use fewer --cameras or shorter episodes."
                )
        return sum(sizes)

    @property
    def state_names(self) -> tuple[str, ...]:
        return self._names(self.info.state_key)

    @property
    def action_names(self) -> tuple[str, ...] | None:
        """Those that the dataset gives, as against those made up for it."""
        names = self._names(self.info.action_key)
        return None if layout.is_made_up(names) else names

    def _names(self, key: str) -> tuple[str, ...]:
        """One name for each number of a vector feature. LeRobot allows several forms, or none."""
        feature = self.info.features.get(key)
        if feature is None:
            return ()
        made_up = tuple(f"{key}.{position}" for position in range(feature.size))
        return feature.number_names or self.modality.names.get(key) or made_up

    @cached_property
    def ranges(self) -> tuple[Ranges, Ranges]:
        """Of the actions and of the states."""
        actions, states = [], []
        for episode in self._read(range(len(self))):
            actions.append((episode.actions.min(axis=0), episode.actions.max(axis=0)))
            states.append((episode.states.min(axis=0), episode.states.max(axis=0)))
        return Ranges.of(actions), Ranges.of(states)

    @cached_property
    def recognition(self) -> Recognition:
        """The actions as the data shows them, within the range recorded."""
        if self._is_wovr:
            return Recognition(LIBERO.action)
        names, (actions, states) = self._names(self.info.action_key), self.ranges
        require_one_unit(self.root, names, actions, states)
        deltas = ActionSpec(
            names,
            kinds=tuple("delta" for _ in names),
            rest=(0.0,) * len(names),
            low=tuple(actions.low.min(axis=0).tolist()),
            high=tuple(actions.high.max(axis=0).tolist()),
            assumed=True,
        )
        sample = list(self._read(range(0, len(self), math.ceil(len(self) / SAMPLED_EPISODES))))
        return recognise_actions(deltas, self.state_names, sample, self.info.fps)
