"""What the command that is writing a folder is doing, for a dashboard on the same machine.

The writer holds a lock on its progress file, which the system releases however the writer ends.
The file is in the temporary folder, so that a refused command leaves nothing in the user's.
"""

from __future__ import annotations

import hashlib
import json
import math
import os
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

from oneiro.core.errors import OneiroError
from oneiro.core.monitor import SILENT, Monitor, Progress
from oneiro.core.records import from_plain, to_plain

if sys.platform != "win32":
    import fcntl

SECONDS_BETWEEN_WRITES = 0.5
MAX_POINTS = 200

_current: ContextVar[Monitor] = ContextVar("progress", default=SILENT)


@dataclass(frozen=True)
class Snapshot:
    written: float = 0.0
    """Seconds since 1970."""
    stage: str = ""
    task: str = ""
    share: float = 0.0
    note: str = ""
    curves: dict[str, tuple[tuple[float, ...], ...]] = field(default_factory=dict)
    """Pairs of the task's share that was done, and the value then."""
    error: str = ""

    @property
    def has_begun(self) -> bool:
        """False for a command that was refused."""
        return bool(self.stage or self.task)


def temporary_file(folder: Path, suffix: str) -> Path:
    """The same for every spelling of the folder's path."""
    name = hashlib.sha256(os.fsencode(os.path.realpath(folder))).hexdigest()[:32]
    return Path(tempfile.gettempdir()) / f"oneiro-{name}.{suffix}"


def current_progress() -> Monitor:
    return _current.get()


@contextmanager
def publishing_progress(folder: Path) -> Iterator[None]:
    """A command within another, as `demo` runs them, reports to the outer one's file."""
    if _current.get() is not SILENT or sys.platform == "win32":
        yield
        return
    file = _ProgressFile(temporary_file(folder, "progress"))
    token = _current.set(file)
    try:
        file.write()
        yield
    except BaseException as error:
        file.write(error=str(error) if isinstance(error, (OneiroError, OSError)) else "")
        raise
    else:
        file.remove()
    finally:
        _current.reset(token)
        file.release()


def read_progress(folder: Path) -> tuple[Snapshot, bool] | None:
    """With whether its writer is alive. A command that ended well has left none."""
    path = temporary_file(folder, "progress")
    try:
        if path.lstat().st_uid != os.getuid():  # Anyone may write in that folder.
            return None
        with path.open("rb") as file:
            snapshot = from_plain(Snapshot, json.load(file), path)
            try:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                return snapshot, True
            # Its writer may have replaced it, and let go of it, since it was opened.
            return snapshot, os.fstat(file.fileno()).st_nlink == 0
    except (OSError, ValueError, OneiroError):
        return None


class _ProgressFile(Monitor):
    """A write that fails costs the dashboard its news, and never the command its work."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._content: dict[str, Any] = to_plain(Snapshot())
        self._held: IO[bytes] | None = None

    def stage(self, message: str) -> None:
        self.write(stage=message, task="", share=0.0, note="", curves={})

    @contextmanager
    def task(self, name: str, total: float, completed: float = 0) -> Iterator[Progress]:
        points: dict[str, list[tuple[float, float]]] = {}
        self.write(task=name, share=completed / (total or 1), note="", curves=points)

        def report(
            completed: float, note: str = "", curves: Mapping[str, float] | None = None
        ) -> None:
            share = completed / (total or 1)
            for curve, value in (curves or {}).items():
                if math.isfinite(value):
                    _extend(points.setdefault(curve, []), share, float(value))
            self._content.update(share=share, note=note)
            if share >= 1 or time.time() - self._content["written"] > SECONDS_BETWEEN_WRITES:
                self.write()

        yield report

    def write(self, **changes: Any) -> None:
        """Each version is locked before it takes the last one's place."""
        self._content.update(changes, written=time.time())
        with suppress(OSError):
            descriptor, aside = tempfile.mkstemp(prefix=self._path.name, dir=self._path.parent)
            file = os.fdopen(descriptor, "wb", buffering=0)
            try:
                fcntl.flock(file, fcntl.LOCK_EX)
                file.write(json.dumps(self._content, default=float).encode())
                os.replace(aside, self._path)
            except BaseException:
                file.close()
                Path(aside).unlink(missing_ok=True)
                raise
            self.release()
            self._held = file

    def remove(self) -> None:
        with suppress(OSError):
            self._path.unlink()

    def release(self) -> None:
        if self._held is not None:
            self._held.close()


def _extend(points: list[tuple[float, float]], share: float, value: float) -> None:
    """The latest point always stands, and those before it are thinned evenly."""
    if len(points) > 1 and points[-1][0] - points[-2][0] < 1 / MAX_POINTS:
        points.pop()
    points.append((share, value))
