"""Keeping a second command out of a folder that one is still writing."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from oneiro.core.errors import OneiroError
from oneiro.core.files import finish_swap
from oneiro.core.progress import publishing_progress, temporary_file


@contextmanager
def claimed(out: Path | None, otherwise: str = ", or choose another --out") -> Iterator[None]:
    """The claim ends with the process, however that ends. `demo` may claim its own again."""
    with ExitStack() as stack:
        if out is not None and os.environ.get("LOCAL_RANK", "0") == "0":
            # Not beside `out`, where a refused command would leave it behind. The empty file
            # stays, since removing it would let two commands lock two files of one name.
            path = temporary_file(out, "lock")
            try:
                stack.enter_context(FileLock(path, timeout=0, is_singleton=True))
            except Timeout:
                raise OneiroError(
                    f"Another oneiro command is still writing {out}. Wait for it or stop it"
                    f"{otherwise}."
                ) from None
            except PermissionError:  # Another user's leftover file is no reason to refuse.
                pass
            finish_swap(Path(out))
            stack.enter_context(publishing_progress(out))
        yield
