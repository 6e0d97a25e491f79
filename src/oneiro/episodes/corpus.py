"""Several datasets of one robot, read as one."""

from __future__ import annotations

from collections.abc import Generator, Iterable, Sequence
from dataclasses import replace
from itertools import groupby, pairwise
from pathlib import Path

import numpy as np

from oneiro.core.errors import OneiroError
from oneiro.core.spec import require_compatible
from oneiro.episodes import layout
from oneiro.episodes.dataset import Dataset
from oneiro.episodes.episode import Episode, episode_hash
from oneiro.episodes.rows import Steps


class Corpus:
    """Episodes are numbered through the datasets in order."""

    def __init__(self, roots: Sequence[Path], cameras: Sequence[str], state: bool = False) -> None:
        if not roots:
            raise OneiroError("Name at least one dataset. `oneiro collect` records one.")
        self.datasets = [Dataset(root) for root in roots]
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
        widest = replace(
            spec.action,
            low=tuple(np.min([action.low for action in actions], axis=0).tolist()),
            high=tuple(np.max([action.high for action in actions], axis=0).tolist()),
        )
        self.spec = replace(spec, action=widest)
        self.max_steps = max(dataset.max_steps for dataset in self.datasets)
        self.seen_scenes = set().union(*(dataset.seen_scenes for dataset in self.datasets))
        self.entries = [entry for dataset in self.datasets for entry in dataset.entries]
        self._owners = [dataset for dataset in self.datasets for _ in dataset.entries]

    def __len__(self) -> int:
        return len(self.entries)

    def __str__(self) -> str:
        return ", ".join(str(dataset.root) for dataset in self.datasets)

    def require_success_labels(self) -> None:
        for dataset in self.datasets:
            dataset.require_success()

    def with_own_hashes(self, earlier: tuple[str, ...] | None) -> tuple[str, ...] | None:
        """Adds those of the episodes that may be trained on and name no scene to be known by."""
        if earlier is None:
            return None
        numbers = [n for n, entry in enumerate(self.entries) if not (entry.scene or entry.held_out)]
        return tuple(sorted({*earlier, *map(episode_hash, self.stream(numbers, frames=False))}))

    def unseen_by(self, scenes: Sequence[str], hashes: Sequence[str] | None) -> list[int]:
        """The episodes that a model with this record has surely not been trained on."""
        nameless = [number for number, entry in enumerate(self.entries) if not entry.scene]
        found = dict(
            zip(nameless, map(episode_hash, self.stream(nameless, frames=False)), strict=True)
        )
        known = set(hashes or ())

        def is_unseen(number: int) -> bool:
            entry = self.entries[number]
            if entry.scene:
                return entry.held_out or self._owners[number].scene_name(entry.scene) not in scenes
            return entry.held_out if hashes is None else found[number] not in known

        return list(filter(is_unseen, range(len(self))))

    def dataset_of(self, number: int) -> Dataset:
        return self._owners[number]

    def by_dataset(self, numbers: Iterable[int]) -> list[list[int]]:
        """The same numbers, cut wherever the dataset changes."""
        return [list(run) for _, run in groupby(numbers, lambda number: self._owners[number])]

    def stored_as(self, number: int) -> tuple[object, ...]:
        """It changes whenever the files of the episode's frames do."""
        entry = self.entries[number]
        files = [
            path.stat()
            for path in (entry.data_path, *(c.path for c in entry.videos.values()))
            if path.exists()
        ]
        return entry.number, entry.length, *((file.st_size, file.st_mtime_ns) for file in files)

    def stream(
        self,
        numbers: Iterable[int],
        frames: bool = True,
        workers: int = 1,
        steps: Steps | None = None,
    ) -> Generator[Episode]:
        for run in self.by_dataset(numbers):
            dataset, local = self._owners[run[0]], [self.entries[number].number for number in run]
            own = steps and {self.entries[number].number: steps[number] for number in run}
            yield from dataset.stream(local, self.spec.cameras if frames else (), workers, own)


def _require_same_action_names(datasets: Sequence[Dataset]) -> None:
    """Joints in another order would be learned as one robot's, and nothing else would show it."""
    named = [(dataset.root, names) for dataset in datasets if (names := dataset.action_names)]
    for (first, expected), (root, names) in pairwise(named):
        if [name.casefold() for name in names] != [name.casefold() for name in expected]:
            raise OneiroError(
                f"{root} names its actions {', '.join(names)}, and {first} "
                f"{', '.join(expected)}. Use datasets of one robot. If they mean the same, in the "
                f"same order, give them the same names in {layout.INFO}."
            )
