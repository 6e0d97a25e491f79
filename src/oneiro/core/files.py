"""Versioned JSON documents, and writes that never leave half a file behind."""

from __future__ import annotations

import errno
import filecmp
import hashlib
import json
import os
import shutil
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

from oneiro.core.codeworld import NESTED_WEIGHTS
from oneiro.core.errors import OneiroError
from oneiro.core.migrations import latest_version, upgrade
from oneiro.core.ownership import (
    RECORD,
    SCRATCH,
    begin_record,
    files_under,
    foreign_file,
    foreign_files,
    note_output,
    note_written,
    own_files,
    record_all,
)
from oneiro.core.parsing import parse_json
from oneiro.core.records import from_plain, to_plain
from oneiro.core.space import NoRoomError, writing

T = TypeVar("T")

FORMAT_VERSION = 1
MAX_TEXT_BYTES = 64 * 2**20
# It holds a hash of a plug-in's weights, whose own files may have any names.
PLUGIN_FILE = "oneiro_plugin.json"
WEIGHT_FILES = (
    PLUGIN_FILE,
    "*.safetensors",
    "*.pth",
    "**/full_weights.pt",
    "**/manifest.ocdbt",
    *NESTED_WEIGHTS,
)
LFS_MARK = b"version https://git-lfs"
FINGERPRINT_BLOCK, FINGERPRINT_BLOCKS = 2**20, 256


def format_stamp(kind: str) -> dict[str, Any]:
    return {"format": f"oneiro.{kind}", "format_version": latest_version(kind)}


def check_stamp(stamp: dict[str, Any], kind: str, path: Path) -> None:
    """Refuse a file of another kind, or one from a newer release."""
    if stamp.get("format") != f"oneiro.{kind}":
        raise OneiroError(f"{path} is not an Oneiro {kind} file. Check the path.")
    latest = latest_version(kind)
    if str(stamp.get("format_version")).removesuffix(".0") not in map(str, range(1, latest + 1)):
        raise OneiroError(
            f"{path} has format version {stamp.get('format_version')}, and this release reads "
            f"version {latest}. Upgrade Oneiro."
        )


def refuse_placeholder(path: Path) -> None:
    """Refuse a file that is missing, or that a clone without Git LFS left in its place."""
    if not path.is_file():
        raise OneiroError(f"{path} is missing. Restore it, or copy the folder again.")
    with path.open("rb") as file:
        if LFS_MARK in file.read(2 * len(LFS_MARK)):
            raise OneiroError(
                f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull` there."
            )


def what_is_missing(folder: Path, contents: str) -> str:
    """Why a folder is not what it was given as. A mistyped path is likelier than missing files."""
    if folder.is_dir():
        return f"it has no {contents}"
    return "it is a file, and not a folder" if folder.exists() else "there is no such folder"


def read_text(path: Path) -> str:
    """Read UTF-8 or UTF-16, with or without a byte-order mark."""
    if not path.is_file():
        raise OneiroError(f"{path} does not exist. Check the path, or restore the file.")
    if path.stat().st_size > MAX_TEXT_BYTES:
        raise OneiroError(f"{path} is over the limit of {MAX_TEXT_BYTES >> 20} MiB for text files.")
    raw = path.read_bytes()
    try:
        return raw.decode("utf-16" if raw[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    except UnicodeDecodeError:
        raise OneiroError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = parse_json(read_text(path))
    except ValueError as error:
        raise OneiroError(f"{path} is not valid JSON ({error}). Restore the file.") from None
    if not isinstance(content, dict):
        raise OneiroError(f"{path} must hold a JSON object. Restore the file.")
    return content


def read_document(path: Path, kind: str, record: type[T]) -> T:
    content = read_json(path)
    check_stamp(content, kind, path)
    body = {key: value for key, value in content.items() if key not in format_stamp(kind)}
    upgrade(body, kind, int(float(content["format_version"])))
    return from_plain(record, body, path)


@contextmanager
def staged_file(path: Path, recorded: bool = True) -> Iterator[Path]:
    """Write a hidden file, which takes the place of `path` only once it is whole and on the disk.

    A file that the user has named is not `recorded` as part of the output that it may lie in.
    """
    aside = path.with_name(f".{path.name}.partial")
    try:
        with writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            if recorded:
                note_written(path)
            yield aside
            flush(aside)
            os.replace(aside, path)
            flush(path.parent)
    except BaseException:
        with suppress(OSError):  # On a full disk it holds the last of the room.
            aside.unlink()
        raise


def flush(path: Path) -> None:
    """A file's bytes, or a folder's names. After a power cut, a rename may outlast either."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno != errno.EINVAL:  # Some network file systems cannot flush a folder.
            raise
    finally:
        os.close(descriptor)


def write_bytes(path: Path, content: bytes, recorded: bool = True) -> None:
    with staged_file(path, recorded) as aside:
        aside.write_bytes(content)


def write_json(path: Path, content: dict[str, Any], recorded: bool = True) -> None:
    write_bytes(path, (json.dumps(content, indent=1, ensure_ascii=False) + "\n").encode(), recorded)


def write_document(path: Path, kind: str, record: object, recorded: bool = True) -> None:
    write_json(path, format_stamp(kind) | to_plain(record), recorded)


def is_vacant(path: Path) -> bool:
    """What a killed write left aside does not count."""
    if not path.is_dir():
        return not path.exists()
    return all(
        entry.match(".*.partial")
        or entry.name == RECORD
        or (not entry.is_symlink() and is_vacant(entry))
        for entry in path.iterdir()
    )


def beside(path: Path, suffix: str) -> Path:
    """A hidden sibling of `path`: on the same file system, so that renaming is atomic."""
    path = path.resolve()
    return path.parent / f".{path.name}.{suffix}"


@contextmanager
def staged_folder(out: Path, revised: Collection[str] = ()) -> Iterator[Path]:
    """Fill a hidden folder, which takes the place of `out` only once it is whole and on the disk.

    Whatever else lay in `out` lies there afterwards too, and so does its prose, unless the caller
    has `revised` that file.
    """
    out = out.resolve()
    aside = beside(out, "partial")
    finish_swap(out)
    shutil.rmtree(aside, ignore_errors=True)
    try:
        with writing(out):
            aside.mkdir(parents=True)
            yield aside
            for path in _prose_in(out):
                if path.name not in revised:
                    (aside / path.name).unlink(missing_ok=True)
            record_all(aside)
            for path in (*aside.rglob("*"), aside):
                flush(path)
            note_output(out)
            if out.exists():
                _move_aside(out, aside)
            aside.rename(out)
            flush(out.parent)
    except NoRoomError as error:
        error.filename = error.filename.replace(str(aside), str(out))
        raise
    finally:
        finish_swap(out)
        shutil.rmtree(aside, ignore_errors=True)


def _prose_in(folder: Path) -> list[Path]:
    """An export brings these from its base, and its user then rewrites them."""
    return [*folder.glob("README*"), *folder.glob("LICENSE*")]


def _move_aside(out: Path, new: Path) -> None:
    """Unless a foreign file is in the way of another one in `new`."""
    begin_record(out)
    for path in foreign_files(out):
        name = path.relative_to(out)
        is_copy = (new / name).is_file() and path.is_file() and filecmp.cmp(path, new / name, False)
        is_taken = (new / name).exists() or any((new / up).is_file() for up in name.parents)
        if is_taken and not is_copy:
            raise foreign_file(path)
    note_output(replaced := beside(out, "replaced"))
    out.rename(replaced)


def finish_swap(out: Path) -> None:
    """Replacing a folder takes several renames. After a kill this undoes them, or ends them."""
    out, replaced = out.resolve(), beside(out, "replaced")
    if not replaced.exists():
        return
    if beside(out, "partial").exists() and not out.exists():
        replaced.rename(out)
        return
    if (replaced / RECORD).is_file():
        own = own_files(replaced, nested=False) - set(_prose_in(replaced))
        _move_others(replaced, out, own, {folder for path in own for folder in path.parents})
    _delete(replaced)


def _move_others(old: Path, new: Path, own: set[Path], own_folders: set[Path]) -> None:
    for entry in sorted(set(old.iterdir()) - own):
        target = new / entry.name
        if entry.is_dir() and not entry.is_symlink() and (entry in own_folders or target.is_dir()):
            _move_others(entry, target, own, own_folders)
        elif not os.path.lexists(target) and not SCRATCH.fullmatch(entry.name):
            new.mkdir(parents=True, exist_ok=True)
            entry.rename(target)


def remove(path: Path) -> None:
    """What Oneiro wrote of a file or a folder. Anything else in there stays."""
    foreign = set(foreign_files(path))
    if not foreign:
        _delete(path)
        return
    for file in set(files_under(path)) - foreign:
        if file.name != RECORD:
            file.unlink()


def _delete(path: Path) -> None:
    """A kill leaves no part of it under its own name."""
    doomed = path.with_name(f".{path.name}.removed.partial")
    shutil.rmtree(doomed, ignore_errors=True)
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path.rename(doomed))
    else:
        path.unlink(missing_ok=True)


def copy_folder(source: Path, out: Path) -> None:
    """Contents only: an installed package's files may be read-only."""
    with staged_folder(out) as folder:
        copy_files([path for path in source.rglob("*") if path.is_file()], source, folder)


def copy_files(paths: Iterable[Path], source: Path, out: Path) -> None:
    """Each to its own place, from under `source` to under `out`."""
    for path in paths:
        with staged_file(out / path.relative_to(source)) as aside:
            shutil.copyfile(path, aside)


def fingerprint(folder: Path, patterns: Sequence[str] = WEIGHT_FILES) -> str:
    """A short hash of the files that match, to tell whether two folders hold the same model.

    Of a file over 256 MiB it reads that much, evenly spread.
    """
    digest = hashlib.sha256()
    for path in sorted(path for pattern in patterns for path in folder.glob(pattern)):
        size = path.stat().st_size
        with path.open("rb") as file:
            for offset in range(0, size, max(FINGERPRINT_BLOCK, size // FINGERPRINT_BLOCKS)):
                file.seek(offset)
                digest.update(file.read(FINGERPRINT_BLOCK))
    return digest.hexdigest()[:16]
