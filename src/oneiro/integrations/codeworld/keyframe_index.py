"""`meta.npz`: all that CodeWorld-Safe's keyframe store knows of a keyframe but its pictures."""

from __future__ import annotations

import lzma
import zipfile
import zlib
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from oneiro.core.errors import OneiroError
from oneiro.core.files import refuse_placeholder
from oneiro.core.libero import LIBERO_ENV
from oneiro.core.spec import MEMORY_FRAMES
from oneiro.data.npy import as_float32, read_plain_header
from oneiro.data.starts import Cell

INDEX_FILE = "meta.npz"
MAX_INDEX_BYTES, MOST_KEYFRAMES = 512 * 2**20, 2_000_000
WHOLE, NUMBERS, TEXT = "iu", "fiu", "US"
NOUNS = {WHOLE: "whole numbers from 0", NUMBERS: "finite numbers", TEXT: "text"}
# `zipfile` raises the last for a method that it lacks, and for what claims to be encrypted.
_DAMAGE = (
    ValueError,
    OSError,
    EOFError,
    zipfile.BadZipFile,
    zlib.error,
    lzma.LZMAError,
    RuntimeError,
)


@dataclass(frozen=True)
class KeyframeIndex:
    actions: np.ndarray
    """[N, 4, D]"""
    states: np.ndarray
    """[N, S]"""
    steps: np.ndarray
    kinds: np.ndarray
    episodes: np.ndarray
    """[N] numbered from 0"""
    instructions: list[str]
    cells: list[Cell]

    def usual_cells(self) -> dict[str, Cell]:
        """For each instruction, the cell that has most of its keyframes."""
        pairs = Counter(zip(self.instructions, self.cells, strict=True)).most_common()
        return dict(pair for pair, _ in reversed(pairs))


def read_index(folder: Path) -> KeyframeIndex:
    path = folder / INDEX_FILE
    refuse_placeholder(path)
    try:
        with zipfile.ZipFile(path) as archive:
            if sum(entry.file_size for entry in archive.infolist()) > MAX_INDEX_BYTES:
                raise ValueError(
                    f"it unpacks to more than the limit of {MAX_INDEX_BYTES >> 20} MiB"
                )
            return _index(archive)
    except _DAMAGE as error:
        raise OneiroError(
            f"{path} is not an index of keyframes, or is damaged: "
            f"{str(error) or 'it ends early':.200}. Nothing in it was run. Download it again."
        ) from None


def _index(archive: zipfile.ZipFile) -> KeyframeIndex:
    count = _array(archive, "t0").size
    if not 0 < count <= MOST_KEYFRAMES:
        raise ValueError(f"it lists {count} keyframes, not 1 to {MOST_KEYFRAMES:,}")

    def column(name: str, kinds: str, *shape: int) -> np.ndarray:
        values, wanted = _array(archive, name), (count, *shape)
        if values.shape != wanted:
            raise ValueError(f"'{name}' has the shape {values.shape}, not {wanted}")
        if kinds and values.dtype.kind not in kinds:
            raise ValueError(f"'{name}' must hold {NOUNS[kinds]}")
        return values

    def whole(name: str) -> np.ndarray:
        if (values := column(name, WHOLE).astype(int)).min() < 0:
            raise ValueError(f"'{name}' must hold {NOUNS[WHOLE]}")
        return values

    def numbers(name: str, *shape: int) -> np.ndarray:
        if not np.isfinite(values := as_float32(column(name, NUMBERS, *shape))).all():
            raise ValueError(f"'{name}' must hold {NOUNS[NUMBERS]}")
        return values

    def texts(name: str) -> list[str]:
        if (values := column(name, TEXT)).dtype.kind == "S":
            return [value.decode("utf-8-sig").strip() for value in values.tolist()]
        # NumPy would take any number for a character.
        values = values.astype(values.dtype.newbyteorder("<"))
        return [row.tobytes().decode("utf-32-le").rstrip("\0").strip() for row in values[:, None]]

    spec = LIBERO_ENV
    return KeyframeIndex(
        actions=numbers("mem_actions", MEMORY_FRAMES, spec.action.size),
        states=numbers("states", len(spec.state)),
        steps=whole("t0"),
        kinds=whole("kind"),
        episodes=np.unique(column("uid", ""), return_inverse=True)[1],
        instructions=texts("instruction"),
        cells=list(map(Cell, texts("tcell"), whole("task_id").tolist())),
    )


def _array(archive: zipfile.ZipFile, name: str) -> np.ndarray:
    if f"{name}.npy" not in archive.namelist():
        raise ValueError(f"it has no '{name}'")
    with archive.open(f"{name}.npy") as file:
        try:
            # NumPy allocates whatever a header claims.
            read_plain_header(file, archive.getinfo(file.name).file_size)
            file.seek(0)
            return np.lib.format.read_array(file, allow_pickle=False)
        except ValueError:
            raise ValueError(f"'{name}' is pickled or cut short, and not a plain array") from None
