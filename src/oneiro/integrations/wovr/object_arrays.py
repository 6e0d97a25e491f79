"""Reading a pickled .npy file of records without running its code."""

from __future__ import annotations

import io
import math
from pathlib import Path
from typing import Any

from oneiro.core.errors import OneiroError
from oneiro.core.files import refuse_placeholder
from oneiro.core.pickled import plain, unpickle
from oneiro.data.npy import read_header

MAX_FILE_BYTES = 256 * 2**20


def read_records(path: Path, keys: tuple[str, ...]) -> list[dict[str, Any]]:
    """Each record's values for those of `keys` that it has."""
    refuse_placeholder(path)
    if path.stat().st_size > MAX_FILE_BYTES:
        raise OneiroError(
            f"{path} is over the limit of {MAX_FILE_BYTES >> 20} MiB for a start file. Keep only "
            "its first record and its last four."
        )
    try:
        shape, _, _, records = _unpickle(path.read_bytes()).state
        if math.prod(shape) != len(records) or not all(isinstance(r, dict) for r in records):
            raise ValueError("it is not an array of one dict for each frame")
        return [{key: plain(record[key]) for key in keys if key in record} for record in records]
    except OSError:
        raise
    except Exception as error:  # A damaged pickle can raise nearly anything.
        raise OneiroError(
            f"{path} is not a start file, or is damaged: {str(error) or 'it ends early':.200}. "
            "Nothing in it was run. Download it again, or remove it."
        ) from None


def _unpickle(content: bytes) -> Any:
    file = io.BytesIO(content)
    if not read_header(file).dtype.hasobject:
        raise ValueError("it holds a plain array, not records")
    return unpickle(file)
