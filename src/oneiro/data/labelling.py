"""Giving a dataset's episodes their labels, one at a time or all at once."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from oneiro.core.errors import OneiroError
from oneiro.data.dataset import Dataset
from oneiro.data.episode import Episode
from oneiro.data.flags import find_flags, read_flags
from oneiro.data.label_changes import LabelChange
from oneiro.data.label_file import Label, require_channel_names
from oneiro.data.label_folder import find_labels

DEFAULT_CHANNEL = "violation"
# Each has a digit key.
MAX_CHANNELS = 9


@dataclass(frozen=True)
class Recorded:
    """What the dataset itself says of an episode, in a label's terms."""

    success: bool | None
    success_frame: int | None
    violations: dict[str, list[int]]


def _recorded(episode: Episode, success: bool | None, channels: Sequence[str]) -> Recorded:
    def frames(flags: np.ndarray) -> list[int]:
        """Action t led to what frame t + 1 shows, and the last action's frame is not stored."""
        return sorted({min(int(step) + 1, len(episode) - 1) for step in np.flatnonzero(flags)})

    first = frames(episode.success)[0] if success and episode.succeeded else None
    return Recorded(
        success, first, dict(zip(channels, map(frames, episode.violations.T), strict=True))
    )


class Labelling:
    def __init__(self, root: Path, channels: Sequence[str] = ()) -> None:
        require_channel_names(channels)
        self.dataset = dataset = Dataset(root, use_flags=False)
        self.file, self._asked, self._lock = dataset.label_file, channels, threading.RLock()
        episodes, path = range(len(dataset)), find_flags(dataset.root)
        self._flags = read_flags(path, len(dataset), episodes) if path else [None for _ in episodes]
        self.instructions: list[str] = []
        self.recorded: list[Recorded] = []
        for flag, episode in zip(self._flags, dataset.stream(episodes, ()), strict=True):
            self.instructions.append(episode.instruction)
            success = episode.succeeded if dataset.has_success and not path else flag
            self.recorded.append(_recorded(episode, success, dataset.recorded_channels))
        if find_labels(dataset.root) not in (None, self.file.path):
            self.save()  # They lie in a cache, and are copied out of it.

    def channels(self) -> list[str]:
        """The recorded and the marked ones, and those asked for, whatever their letter case."""
        watched = [pair for label in self.file.read().values() for pair in label.violations.items()]
        marked = [name for name, frames in watched if frames]
        spellings = {_folded(name): name for name, _ in watched}
        asked = [spellings.get(_folded(name), name) for name in self._asked]
        names: dict[str, str] = {}
        # Those asked for keep their keys, whichever of them is marked first.
        for name in (*self.dataset.recorded_channels, *asked, *marked):
            names.setdefault(_folded(name), name)
        if len(names) > MAX_CHANNELS and self._asked:
            raise OneiroError(
                f"That makes {len(names)} channels, and the page has keys for {MAX_CHANNELS}. "
                "Name fewer --channels."
            )
        return list(names.values())[:MAX_CHANNELS] or [DEFAULT_CHANNEL]

    def withdrawn_channels(self) -> list[str]:
        """Those that were on offer earlier, and are not now, since nothing was marked in them."""
        watched = (name for label in self.file.read().values() for name in label.violations)
        offered = {*self.channels(), DEFAULT_CHANNEL}
        return [name for name in dict.fromkeys(watched) if name not in offered]

    def change(self, change: LabelChange) -> tuple[Label, bool]:
        """The label as it now is, and whether a conflict has left it as it was."""
        with self._lock:
            label = self.file.read().get(change.episode, Label(change.episode))
            if change.conflicts_with(label):
                return label, True
            self.save(label := change.applied_to(label))
            return label, False

    def save(self, *labels: Label) -> None:
        try:
            with self._lock:
                self.file.save(labels)
        except OSError as error:
            raise OneiroError(
                f"{self.file.path} could not be written ({error.strerror}). Free some space, or "
                "make its folder writable. The earlier labels are unharmed."
            ) from None

    def mark_all_success(self) -> None:
        """An outcome that a person gave stays. A column that never marks a success is unused."""
        flagged = any(flag is not None for flag in self._flags)
        if not flagged and any(recorded.success for recorded in self.recorded):
            raise OneiroError(
                f"{self.dataset.root} already records its outcomes in "
                f"'{self.dataset.success_source}'. Leave out --all-success."
            )
        labels = self.file.read()
        unflagged = (labels.get(n, Label(n)) for n, flag in enumerate(self._flags) if flag is None)
        self.save(*(replace(label, success=True) for label in unflagged if label.success is None))

    def outcomes(self) -> list[bool | None]:
        """Each episode's: a person's, or else the recorded one."""
        outcomes = [recorded.success for recorded in self.recorded]
        for number, label in self.file.read().items():
            if label.success is not None:
                outcomes[number] = label.success
        return outcomes

    def summary(self) -> dict[str, Any]:
        labels, outcomes = self.file.read(), self.outcomes()
        return {
            "file": str(self.file.path),
            "episodes": len(outcomes),
            "successes": outcomes.count(True),
            "failures": outcomes.count(False),
            "unlabelled": outcomes.count(None),
            "with_violations": sum(any(label.violations.values()) for label in labels.values()),
        }


def _folded(channel: str) -> str:
    return channel.strip().casefold()
