"""Telling a full disk from other failures, whichever library met it."""

from __future__ import annotations

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from oneiro.core.errors import OneiroError

# A full disk, a quota, and a limit on the size of files.
NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class NoRoomError(OSError):
    """Its `filename` is what could not be written."""


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """A failed write names no file, and safetensors and torch raise errors of their own."""
    try:
        yield
    except (NoRoomError, OneiroError):
        raise
    except Exception as error:
        if code := _lack_of_room(error):
            raise NoRoomError(code, os.strerror(code), str(path)) from error
        raise


def _lack_of_room(error: BaseException | None) -> int | None:
    """The error number, if that is what lies behind `error`."""
    while error is not None:
        for code in NO_ROOM:
            if getattr(error, "errno", None) == code or os.strerror(code) in str(error):
                return code
        error = None if error.__suppress_context__ else error.__context__
    return None
