"""Writing one episode's record, a command at a time."""

from __future__ import annotations

import json
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from oneiro.core.files import format_stamp, write_document
from oneiro.core.ownership import note_written
from oneiro.core.parsing import printable
from oneiro.data.steps.film import Film
from oneiro.data.steps.folder import EPISODE_FILE, STEPS_FILE, EpisodeRecord, Outcome

MAX_MEDIA_BYTES, MAX_LOG_BYTES = 128 * 2**20, 16 * 2**20
MAX_NUMBERS, MAX_TEXT = 4096, 1000
# What even the smallest file takes on most disks.
BLOCK_BYTES = 4096


class EpisodeWriter:
    """For one thread at a time. A failing disk or encoder costs records, and never the episode."""

    def __init__(
        self,
        path: Path,
        record: EpisodeRecord,
        fps: float,
        warn: Callable[[str], None],
        on_finish: Callable[[int], None],
    ) -> None:
        self._path, self._record, self._warn, self._on_finish = path, record, warn, on_finish
        self._film: Film | None = Film(fps)
        self._commands = self._steps = self._media_bytes = self._log_bytes = 0
        self._began = time.monotonic()
        with self._dropped_on_failure():
            write_document(path / EPISODE_FILE, "episode-record", record)

    def add(
        self,
        command: str,
        *,
        frames: np.ndarray | None = None,
        state: ArrayLike | None = None,
        actions: ArrayLike | None = None,
        success: bool = False,
        truncated: bool = False,
        violations: Sequence[str] = (),
        seconds: float | None = None,
    ) -> None:
        """Record what a command led to. The first is the reset.

        `frames` is [T, V, H, W, 3] uint8: those that were rendered anyway, the latest last.
        `state` is [S] after the command, and `actions` the [K, D] that it ran.
        """
        if (film := self._film) is None:
            return
        ran = np.empty((0, 0)) if actions is None else np.atleast_2d(np.asarray(actions))
        self._steps += len(ran)
        if self._log_bytes >= MAX_LOG_BYTES:
            return
        index, self._commands = self._commands, self._commands + 1
        if frames is None or not frames.size or self._media_bytes + film.size >= MAX_MEDIA_BYTES:
            frames = None
        line = format_stamp("step") | {
            "index": index,
            "command": short_text(command),
            "step": self._steps,
            "time": round(time.monotonic() - self._began, 3),
            "seconds": None if seconds is None else round(seconds, 4),
            "actions": _numbers(ran[: MAX_NUMBERS // max(1, ran.shape[1])]),
            "state": None if state is None else _numbers(np.ravel(state)[:MAX_NUMBERS]),
            "success": bool(success),
            "truncated": bool(truncated),
            "violations": list(violations),
        }
        with self._dropped_on_failure(f"{index:05d}-*"):
            stills, clip = {}, {}
            if frames is not None:
                stills, clip = film.stills(frames, index), film.clip(frames, index)
                film.extend(frames)
            # Readers learn of these files from the line, so they never see half of one.
            size = self._write(stills | clip)
            self._append(line | {"frames": list(stills), "video": next(iter(clip), None)})
            self._media_bytes += size

    def finish(self, outcome: Outcome, reason: str = "") -> None:
        """Only the first call counts."""
        if (film := self._film) is None:
            return
        self._film = None
        record = replace(
            self._record, outcome=outcome, reason=short_text(reason), steps=self._steps
        )
        with self._dropped_on_failure("episode.mp4", "episode.webp"):
            self._media_bytes += self._write(video := film.finish())
            record = replace(record, video=next(iter(video), None))
        size = self._media_bytes + self._log_bytes + 3 * BLOCK_BYTES
        with self._dropped_on_failure():
            write_document(self._path / EPISODE_FILE, "episode-record", replace(record, size=size))
        self._on_finish(size)

    def _write(self, files: dict[str, bytes]) -> int:
        for name, content in files.items():
            note_written(self._path / name, flushed=False)
            (self._path / name).write_bytes(content)
        return sum(-(-len(content) // BLOCK_BYTES) * BLOCK_BYTES for content in files.values())

    def _append(self, line: dict[str, Any]) -> None:
        content = json.dumps(line, separators=(",", ":")).encode() + b"\n"
        if not self._log_bytes:
            note_written(self._path / STEPS_FILE, flushed=False)
        with (self._path / STEPS_FILE).open("ab") as log:
            log.truncate(self._log_bytes)  # A failed write may have left part of its line.
            log.write(content)
        self._log_bytes += len(content)

    @contextmanager
    def _dropped_on_failure(self, *patterns: str) -> Iterator[None]:
        """Removes the files that match."""
        try:
            yield
        except Exception as error:  # The encoders' errors have no narrower class in common.
            with suppress(OSError):
                for file in [file for pattern in patterns for file in self._path.glob(pattern)]:
                    file.unlink()
            self._warn(f"A step record was dropped: {error}. Check the folder and its free space.")


def short_text(text: str) -> str:
    return printable(text[:MAX_TEXT])


def _numbers(array: np.ndarray) -> Any:
    """Nested lists. JSON has no NaN or infinity, so those become null."""
    rounded = array.astype(np.float64).round(6)
    return np.where(np.isfinite(rounded), rounded.astype(object), np.array(None)).tolist()
