"""Failures of the machine, as errors that say what to do."""

from __future__ import annotations

from collections.abc import Iterator
from concurrent.futures import BrokenExecutor
from contextlib import contextmanager

from oneiro.core.errors import OneiroError
from oneiro.core.space import NO_ROOM

RESUMING = "Where a command has --resume, that continues it."


@contextmanager
def explained_failures() -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:  # As when the output goes to `head`, which needs no remedy.
        raise
    except BrokenExecutor as error:
        raise OneiroError(
            "A worker process ended unexpectedly. Use fewer --workers if memory ran out. "
            + RESUMING
        ) from error
    except OSError as error:
        if error.errno not in NO_ROOM:
            raise OneiroError(
                f"{error}. Check the path, its permissions and free space."
            ) from error
        raise OneiroError(
            f"There is no room to write {error.filename or 'the output'} ({error.strerror}). "
            f"Free some space, and run it again. {RESUMING}"
        ) from error
