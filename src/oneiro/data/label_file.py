"""`oneiro-labels.json`: what a person saw in each episode, kept beside the dataset's own files."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from oneiro.core.budgets import ANY
from oneiro.core.errors import OneiroError, require_range
from oneiro.core.files import MAX_TEXT_BYTES, format_stamp, read_document, write_bytes
from oneiro.core.records import to_plain
from oneiro.data import layout
from oneiro.data.label_folder import find_labels, label_folder

MAX_CHANNEL_NAME = 64


class Identity(NamedTuple):
    """What a label must agree with."""

    hash: str
    frames: int


@dataclass(frozen=True)
class Label:
    episode: int
    success: bool | None = None
    success_frame: int | None = None
    """The first that shows the task accomplished."""
    violations: dict[str, tuple[int, ...]] = field(default_factory=dict)
    """For each channel that was watched for, the frames that show one."""
    hash: str | None = None
    """Of the episode's numbers, so that the label finds it again once episodes are renumbered."""
    set_aside: bool = False
    """Its episode is known to be gone. It counts again if that comes back."""

    def __post_init__(self) -> None:
        if min([self.episode, *self.frames]) < 0:
            raise OneiroError(f"episode {self.episode}'s label has a negative number.")
        if self.success_frame is not None and not self.success:
            raise OneiroError(f"episode {self.episode} has a success_frame, but no success.")
        require_range(self, "success_frame", low=1)
        require_channel_names(list(self.violations))

    @property
    def frames(self) -> list[int]:
        marks = [frame for frames in self.violations.values() for frame in frames]
        return marks if self.success_frame is None else [*marks, self.success_frame]


@dataclass(frozen=True)
class _Content:
    labels: tuple[Label, ...]


def require_channel_names(names: Sequence[str]) -> None:
    for name in names:
        if not 0 < len(name.strip()) <= MAX_CHANNEL_NAME or name.casefold() == ANY:
            raise OneiroError(
                f"{name[:80]!r} cannot name a channel. Use 1 to {MAX_CHANNEL_NAME} characters, "
                f"and not '{ANY}', which stands for all channels."
            )


class LabelFile:
    """The file is read afresh before each change, and no change drops another episode's label."""

    def __init__(self, root: Path, episodes: Sequence[Identity]) -> None:
        self.path, self.episodes, self._root = label_folder(root) / layout.LABELS, episodes, root
        copies = Counter(episode.hash for episode in episodes)
        self._numbers = {e.hash: n for n, e in enumerate(episodes) if copies[e.hash] == 1}

    def read(self) -> dict[int, Label]:
        """By the numbers that their episodes have now."""
        placed, strays = self._placed()
        if lost := [label for label in strays if not label.set_aside]:
            raise OneiroError(
                f"{self.path} labels episode {lost[0].episode}, which the dataset does not hold: "
                f"it was deleted or recorded again, or the file is another dataset's ({len(lost)} "
                f"of its {len(placed) + len(strays)} labels have none). Restore the episodes, "
                f"or run `oneiro label {self._root} --set-aside`, which keeps those labels "
                "unused."
            )
        return placed

    def version(self) -> str:
        """It changes whenever the file is written."""
        try:
            status = self.path.stat()
        except FileNotFoundError:
            return "none"
        return f"{status.st_ino}-{status.st_mtime_ns}-{status.st_size}"

    def save(self, labels: Sequence[Label]) -> None:
        placed, strays = self._placed()
        for label in labels:
            if label.episode >= len(self.episodes):
                raise OneiroError(f"{self._root} has no episode {label.episode}.")
            self._require_inside(label)
            placed[label.episode] = label
        self._write(placed, strays)

    def set_aside_strays(self) -> int:
        placed, strays = self._placed()
        if count := sum(not label.set_aside for label in strays):
            self._write(placed, [replace(label, set_aside=True) for label in strays])
        return count

    def _placed(self) -> tuple[dict[int, Label], list[Label]]:
        """Those whose episodes are here, and the others."""
        path = find_labels(self._root)
        labels = read_document(path, "labels", _Content).labels if path else ()
        placed: dict[int, Label] = {}
        strays = []
        for label in labels:
            if (number := self._number_of(label)) is None or (number in placed and label.set_aside):
                strays.append(label)
            elif number in placed:
                raise OneiroError(f"{self.path} labels episode {number} twice. Keep only one.")
            else:
                placed[number] = replace(label, episode=number, set_aside=False)
                self._require_inside(placed[number])
        return placed, strays

    def _number_of(self, label: Label) -> int | None:
        exists = label.episode < len(self.episodes)
        if exists and label.hash in (None, self.episodes[label.episode].hash):
            return label.episode
        return self._numbers.get(label.hash or "")

    def _require_inside(self, label: Label) -> None:
        length = self.episodes[label.episode].frames
        if (last := max(label.frames, default=0)) >= length:
            raise OneiroError(
                f"{self.path}: episode {label.episode} has no frame {last}. Number its frames from "
                f"0 to {length - 1}."
            )

    def _write(self, placed: dict[int, Label], strays: Sequence[Label]) -> None:
        labels = [
            *(replace(placed[n], hash=self.episodes[n].hash) for n in sorted(placed)),
            *strays,
        ]
        lines = ",\n".join(json.dumps(to_plain(label)) for label in labels)
        content = f'{json.dumps(format_stamp("labels"))[:-1]}, "labels": [\n{lines}\n]}}\n'.encode()
        if len(content) > MAX_TEXT_BYTES:
            raise OneiroError(
                f"{self.path} would pass the limit of {MAX_TEXT_BYTES >> 20} MiB, so this label "
                "was not saved. Split the dataset."
            )
        write_bytes(self.path, content)
