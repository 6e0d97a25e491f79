"""Versioned JSON documents, and writes that never leave half a file behind."""

from __future__ import annotations

import hashlib
import json
import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

from oneiro.core.codeworld import NESTED_WEIGHTS
from oneiro.core.errors import OneiroError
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
    return {"format": f"oneiro.{kind}", "format_version": FORMAT_VERSION}


def check_stamp(stamp: dict[str, Any], kind: str, path: Path) -> None:
    """Refuse a file of another kind, or one from a newer release."""
    if stamp.get("format") != f"oneiro.{kind}":
        raise OneiroError(f"{path} is not an Oneiro {kind} file. Check the path.")
    if str(stamp.get("format_version")).removesuffix(".0") != str(FORMAT_VERSION):
        raise OneiroError(
            f"{path} has format version {stamp.get('format_version')}, and this release reads "
            f"version {FORMAT_VERSION}. Upgrade Oneiro."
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
    return from_plain(record, body, path)


@contextmanager
def staged_file(path: Path) -> Iterator[Path]:
    """Write a hidden file, which takes the place of `path` only once it is whole."""
    aside = path.with_name(f".{path.name}.partial")
    try:
        with writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            yield aside
            os.replace(aside, path)
    except BaseException:
        with suppress(OSError):  # On a full disk it holds the last of the room.
            aside.unlink()
        raise


def write_bytes(path: Path, content: bytes) -> None:
    with staged_file(path) as aside:
        aside.write_bytes(content)


def write_json(path: Path, content: dict[str, Any]) -> None:
    write_bytes(path, (json.dumps(content, indent=1, ensure_ascii=False) + "\n").encode())


def write_document(path: Path, kind: str, record: object) -> None:
    write_json(path, format_stamp(kind) | to_plain(record))


def is_vacant(path: Path) -> bool:
    """What a killed write left aside does not count."""
    if not path.is_dir():
        return not path.exists()
    return all(
        entry.match(".*.partial") or (not entry.is_symlink() and is_vacant(entry))
        for entry in path.iterdir()
    )


def check_output_folder(
    out: Path, entries: Sequence[str], overwrite: bool, resumable: bool = False
) -> None:
    """Refuse to replace anything, unless asked to and the folder holds only our own output.

    `entries` are the patterns of all that the command writes. The first names its own document.
    """
    if is_vacant(out):
        return
    marker = out / entries[0]
    if not marker.is_file() or not str(read_json(marker).get("format")).startswith("oneiro."):
        raise OneiroError(f"{out} exists and is not this command's output. Choose another --out.")
    if not overwrite:
        resume = "--resume to continue it, " if resumable else ""
        raise OneiroError(
            f"{out} exists. Pass {resume}--overwrite to replace it, or another --out."
        )
    for path in out.glob("[!.]*"):
        if not any(path.match(Path(entry).parts[0]) for entry in entries):
            raise OneiroError(f"{path} is not this command's output. Move it, or change --out.")


def check_output_file(out: Path, overwrite: bool) -> None:
    if out.is_dir():
        raise OneiroError(f"{out} is a folder. Give --out a file name.")
    if out.exists() and not overwrite:
        raise OneiroError(f"{out} exists. Pass --overwrite to replace it, or another --out.")


def beside(path: Path, suffix: str) -> Path:
    """A hidden sibling of `path`: on the same file system, so that renaming is atomic."""
    path = path.resolve()
    return path.parent / f".{path.name}.{suffix}"


@contextmanager
def staged_folder(out: Path) -> Iterator[Path]:
    """Fill a hidden folder, which takes the place of `out` only once it is whole."""
    out = out.resolve()
    aside, replaced = beside(out, "partial"), beside(out, "replaced")
    undo_killed_swap(out)
    for leftover in (replaced, aside):
        shutil.rmtree(leftover, ignore_errors=True)
    try:
        with writing(out):
            aside.mkdir(parents=True)
            yield aside
            if out.exists():
                out.rename(replaced)
            aside.rename(out)
    except NoRoomError as error:
        error.filename = error.filename.replace(str(aside), str(out))
        raise
    finally:
        undo_killed_swap(out)
        shutil.rmtree(aside, ignore_errors=True)
    shutil.rmtree(replaced, ignore_errors=True)


def undo_killed_swap(out: Path) -> None:
    """Replacing a folder takes two renames. If only the first was made, put the old one back."""
    replaced = beside(out, "replaced")
    if replaced.exists() and beside(out, "partial").exists() and not out.exists():
        replaced.rename(out.resolve())


def remove(path: Path) -> None:
    """A file or a folder, if it is there. A kill leaves no part of it under its own name."""
    doomed = path.with_name(f".{path.name}.removed.partial")
    shutil.rmtree(doomed, ignore_errors=True)
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path.rename(doomed))
    else:
        path.unlink(missing_ok=True)


def copy_folder(source: Path, out: Path) -> None:
    """Contents only: an installed package's files may be read-only."""
    with staged_folder(out) as folder:
        for path in source.rglob("*"):
            if path.is_file():
                with staged_file(folder / path.relative_to(source)) as aside:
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
