"""The record of which files Oneiro wrote. No other file is ever deleted or replaced.

An output folder lists its files in a hidden one. An output within another has a record of its own,
which the outer one lists. A user's copy of an output is not listed, and so is theirs.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from oneiro.core.errors import OneiroError
from oneiro.core.space import writing
from oneiro.core.unrecorded import RECORD, is_stamped, unrecorded_files

HEADER = b"# oneiro.files 1: what Oneiro wrote in this folder. It deletes nothing else."
# Work in progress, which is Oneiro's with all that it holds.
SCRATCH = re.compile(r"\..+\.(partial|fitting|unfinished\.json)")
# Oneiro writes these, but what they hold is a person's work.
USERS_FILES = ("oneiro-labels.json",)


def begin_record(folder: Path) -> None:
    """An output from before there were records keeps its usual files."""
    folder.mkdir(parents=True, exist_ok=True)
    if not (record := folder / RECORD).is_file():
        earlier = unrecorded_files(folder)
        with writing(folder):
            note_output(folder)
            _write_record(record, earlier)


def record_all(folder: Path) -> None:
    """For a folder that nobody else can have seen yet."""
    files = [path.relative_to(folder) for path in files_under(folder)]
    _write_record(folder / RECORD, [path for path in files if path.name not in USERS_FILES])


def note_written(path: Path, flushed: bool = True) -> None:
    """Before `path` is written, so that a kill or a power cut cannot leave it unlisted."""
    if path.name in USERS_FILES or not (record := _record_above(path)):
        return
    name = os.fsencode(_real(path).relative_to(record.parent))
    if os.path.lexists(path):
        if name in record.read_bytes().splitlines():
            return
        if not is_stamped(path):
            raise foreign_file(path)
    _append(record, name, flushed)


def note_output(folder: Path) -> None:
    """A folder that has, or is about to have, a record of its own."""
    if record := _record_above(folder):
        _append(record, os.fsencode(_real(folder).relative_to(record.parent) / RECORD))


def own_files(path: Path, nested: bool = True) -> set[Path]:
    """At or under `path`. Without `nested`, outputs that were put there later are left out."""
    real = _real(path)
    for folder in (real, *real.parents):
        if SCRATCH.fullmatch(folder.name):
            return set(files_under(path))
        if listed := _listed(folder):
            names = {folder / name for name in listed}
            inner = [name.parent for name in names if name.name == RECORD and nested]
            own = {name for name in names if name.is_relative_to(real)}
            for output in inner:
                if output != folder and output.is_relative_to(real) and _listed(output):
                    own |= own_files(output)
            return {path / name.relative_to(real) for name in own}
    return set()


def foreign_files(path: Path) -> list[Path]:
    own = own_files(path)
    return [
        file
        for file in files_under(path)
        if file not in own and not any(map(SCRATCH.fullmatch, file.relative_to(path.parent).parts))
    ]


def require_own(paths: Iterable[Path]) -> None:
    """Before any of them is removed, so that a refusal changes nothing."""
    for path in paths:
        if foreign := foreign_files(path):
            raise foreign_file(foreign[0])


def foreign_file(path: Path) -> OneiroError:
    return OneiroError(
        f"{path} is not this command's output, and is in the way of it. Move it, or choose "
        "another --out."
    )


def files_under(path: Path) -> Iterator[Path]:
    """A symbolic link counts as a file, and is never followed."""
    if path.is_dir() and not path.is_symlink():
        for entry in sorted(path.iterdir()):
            yield from files_under(entry)
    elif os.path.lexists(path):
        yield path


def _listed(folder: Path) -> list[Path]:
    """Empty unless `folder` is an output. A name that leads out of it matches no file there."""
    if folder.is_symlink() or not folder.is_dir():
        return []
    if not (record := folder / RECORD).is_file():
        return unrecorded_files(folder)
    names = (Path(os.fsdecode(line)) for line in record.read_bytes().splitlines()[1:] if line)
    return [Path(RECORD), *(name for name in names if ".." not in name.parts)]


def _record_above(path: Path) -> Path | None:
    real = _real(path)
    for folder in (real, *real.parents):
        if SCRATCH.fullmatch(folder.name):
            return None
        if folder != real and (folder / RECORD).is_file():
            return folder / RECORD
    return None


def _real(path: Path) -> Path:
    """Its last part is not followed."""
    return path.resolve() if path.name in ("", "..") else path.parent.resolve() / path.name


def _write_record(record: Path, names: Iterable[Path]) -> None:
    aside = record.with_name(f"{RECORD}.partial")
    with aside.open("wb") as file:
        file.write(b"\n".join([HEADER, *map(os.fsencode, names)]))
        file.flush()
        os.fsync(file.fileno())
    aside.replace(record)


def _append(record: Path, name: bytes, flushed: bool = True) -> None:
    # Buffered, since a raw write to a nearly full disk stores part of the name and raises nothing.
    with record.open("ab") as file:
        file.write(b"\n" + name)
        file.flush()
        if flushed:
            os.fsync(file.fileno())
