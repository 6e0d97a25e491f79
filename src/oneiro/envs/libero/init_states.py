"""Reading a task's stored layouts, without torch and without running the file."""

from __future__ import annotations

import io
import zipfile
from functools import cache
from pathlib import Path

import numpy as np

from oneiro.core.codeworld import INIT_STATES_FOLDER, find
from oneiro.core.errors import OneiroError
from oneiro.core.files import refuse_placeholder
from oneiro.core.pickled import plain, unpickle

MAX_FILE_BYTES = 64 * 2**20
SUFFIXES = (".pruned_init", ".npy")


def find_init_file(root: Path, folder: str, task: str) -> Path:
    """`folder` is the task's place under LIBERO's own init_files; `root` may lie at any depth.

    It may also be a download of CodeWorld-Safe's that holds its init states.
    """
    root, parts = find(root, INIT_STATES_FOLDER) or root, Path(folder).parts
    for skipped in range(len(parts) + 1):
        for suffix in SUFFIXES:
            if (path := root.joinpath(*parts[skipped:], task + suffix)).is_file():
                return path
    raise OneiroError(
        f"{root} has no init states for {task}. Put them in {Path(folder, task)}{SUFFIXES[0]} "
        "(or .npy) there, or pass --init-states official or fresh."
    )


def read_init_states(path: Path) -> np.ndarray:
    """[N, 1 + positions + velocities]: MuJoCo's states, each beginning with its time."""
    refuse_placeholder(path)
    try:
        states = np.array(_read_rows(path), np.float64)
        if states.ndim != 2 or not states.size or not np.isfinite(states).all():
            raise ValueError("it must hold rows of finite numbers")
    except Exception as error:  # A damaged pickle can raise nearly anything.
        raise OneiroError(
            f"{path} is not a file of init states, or is damaged: "
            f"{str(error) or 'it ends early':.200}. Nothing in it was run. Restore the file."
        ) from None
    return states


def _read_rows(path: Path) -> object:
    _require_small(path.stat().st_size)
    if path.suffix == ".npy":
        return np.load(path, mmap_mode="r", allow_pickle=False)
    with zipfile.ZipFile(path) as archive:  # As torch.save writes it.
        pickles = [entry for entry in archive.infolist() if entry.filename.endswith("data.pkl")]
        if len(pickles) != 1:
            raise ValueError("it holds no data.pkl")
        _require_small(sum(entry.file_size for entry in archive.infolist()))
        beside = pickles[0].filename.removesuffix(".pkl")
        storages = cache(lambda key: archive.read(f"{beside}/{key}"))
        content = unpickle(io.BytesIO(archive.read(pickles[0])), storages)
    rows = [plain(row) for row in content] if isinstance(content, list) else [plain(content)]
    _require_small(sum(row.nbytes for row in rows))  # A pickle may name one row many times.
    return rows if isinstance(content, list) else rows[0]


def _require_small(size: int) -> None:
    if size > MAX_FILE_BYTES:
        raise ValueError(f"it is over the limit of {MAX_FILE_BYTES >> 20} MiB")
