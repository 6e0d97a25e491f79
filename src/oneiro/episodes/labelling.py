"""Giving a dataset's episodes their labels, one at a time or all at once."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from oneiro.core.errors import OneiroError
from oneiro.core.hub import is_hub_id
from oneiro.episodes import layout
from oneiro.episodes.dataset import Dataset
from oneiro.episodes.flags import find_flags, read_flags
from oneiro.episodes.label_file import Label, require_channel_names

DEFAULT_CHANNEL = "violation"
# Each has a digit key.
MAX_CHANNELS = 9


class Labelling:
    def __init__(self, root: Path, channels: Sequence[str] = ()) -> None:
        if is_hub_id(root):
            raise OneiroError(
                f"{root} is not a folder here, and labels are saved beside the data. If it is on "
                "Hugging Face, fetch it with `hf download --repo-type dataset --local-dir FOLDER`."
            )
        require_channel_names(channels)
        self.dataset = dataset = Dataset(root, use_flags=False)
        self.file, self._asked, self._lock = dataset.label_file, channels, threading.Lock()
        episodes, path = range(len(dataset)), find_flags(root)
        self._flags = read_flags(path, len(dataset), episodes) if path else [None for _ in episodes]
        self.instructions, self.recorded = [], []
        for flag, episode in zip(self._flags, dataset.stream(episodes, ()), strict=True):
            self.instructions.append(episode.instruction)
            self.recorded.append(episode.succeeded if dataset.has_success and not path else flag)

    def channels(self) -> list[str]:
        """Those that are asked for join those in use, whatever their letter case."""
        used = [name for label in self.file.read().values() for name in label.violations]
        names: dict[str, str] = {}
        for name in (*self.dataset.recorded_channels, *used, *self._asked):
            names.setdefault(name.strip().casefold(), name)
        if len(names) > MAX_CHANNELS and self._asked:
            raise OneiroError(
                f"That makes {len(names)} channels, and the page has keys for {MAX_CHANNELS}. "
                "Name fewer --channels."
            )
        return list(names.values())[:MAX_CHANNELS] or [DEFAULT_CHANNEL]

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
        if not any(flag is not None for flag in self._flags) and any(self.recorded):
            raise OneiroError(
                f"{self.dataset.root} already records its outcomes in "
                f"'{self.dataset.success_source}'. Leave out --all-success."
            )
        labels = self.file.read()
        unflagged = (labels.get(n, Label(n)) for n, flag in enumerate(self._flags) if flag is None)
        self.save(*(replace(label, success=True) for label in unflagged if label.success is None))

    def summary(self) -> dict[str, Any]:
        labels, outcomes = self.file.read(), list(self.recorded)
        for number, label in labels.items():
            if label.success is not None:
                outcomes[number] = label.success
        return {
            "file": str(self.dataset.root / layout.LABELS),
            "episodes": len(outcomes),
            "successes": outcomes.count(True),
            "failures": outcomes.count(False),
            "unlabelled": outcomes.count(None),
            "with_violations": sum(any(label.violations.values()) for label in labels.values()),
        }
