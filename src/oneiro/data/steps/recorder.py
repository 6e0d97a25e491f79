"""Numbering the episodes of a records folder, and keeping the folder within its limits."""

from __future__ import annotations

import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

from oneiro.core.errors import OneiroError
from oneiro.core.files import is_vacant, remove, write_document
from oneiro.core.monitor import SILENT, Monitor
from oneiro.core.ownership import begin_record
from oneiro.data.steps.episode import EpisodeWriter, short_text
from oneiro.data.steps.folder import (
    RECORDS_FILE,
    EpisodeRecord,
    RecordsFolder,
    RecordsHeader,
    Source,
)

MAX_BYTES, MAX_EPISODES = 4 * 2**30, 10_000
SECONDS_BETWEEN_WARNINGS = 60


class Recorder:
    """Threads may share it. It adds to earlier records, and at a limit deletes the oldest."""

    def __init__(self, path: Path, source: Source, monitor: Monitor = SILENT) -> None:
        self.folder, self._monitor = RecordsFolder(path), monitor
        if is_vacant(path):
            write_document(path / RECORDS_FILE, "records", RecordsHeader(source))
        elif not self.folder.exists() or self.folder.source() != source:
            raise OneiroError(
                f"{path} holds something other than {source} records. Choose another."
            )
        self._lock, self._quiet_until = threading.Lock(), 0.0
        self._sizes = {number: self._size_of(number) for number in self.folder.numbers()}
        self._last = max(self._sizes, default=0)

    def begin(
        self,
        *,
        env: str,
        label: str,
        instruction: str,
        cameras: Sequence[str],
        fps: float,
        state_names: Sequence[str] = (),
        action_names: Sequence[str] = (),
    ) -> EpisodeWriter:
        """Anyone who can see the dashboard reads `label`, so it must not be a session's id."""
        record = EpisodeRecord(
            env=short_text(env),
            label=short_text(label),
            instruction=short_text(instruction),
            cameras=tuple(cameras),
            state_names=tuple(state_names),
            action_names=tuple(action_names),
            began=round(time.time(), 3),
        )
        number = self._claim_number()
        finished = partial(self._make_room, number)
        return EpisodeWriter(self.folder.episode(number), record, fps, self._warn, finished)

    def _claim_number(self) -> int:
        with self._lock:
            while True:
                self._last += 1
                try:
                    self.folder.episode(self._last).mkdir()
                    begin_record(self.folder.episode(self._last))
                except FileExistsError:  # Another server shares the folder.
                    continue
                except OSError:  # The episode's writer meets it too, and warns.
                    pass
                return self._last

    def _make_room(self, finished: int, size: int) -> None:
        with self._lock:
            self._sizes[finished] = size
            total, oldest = sum(self._sizes.values()), []
            while total > MAX_BYTES or len(self._sizes) > MAX_EPISODES:
                oldest.append(next(iter(self._sizes)))
                total -= self._sizes.pop(oldest[-1])
        for number in oldest:
            with suppress(OSError):
                remove(self.folder.episode(number))

    def _size_of(self, number: int) -> int:
        with suppress(OneiroError):
            if size := self.folder.read_episode(number).size:
                return size
        # Its writer was killed.
        return sum(file.stat().st_size for file in self.folder.episode(number).glob("*"))

    def _warn(self, message: str) -> None:
        if time.monotonic() >= self._quiet_until:
            self._quiet_until = time.monotonic() + SECONDS_BETWEEN_WARNINGS
            self._monitor.warn(message)
