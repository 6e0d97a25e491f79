"""A .npy file of pictures that may be split into parts, read in place a few rows at a time."""

from __future__ import annotations

import hashlib
import io
import math
import re
from bisect import bisect_right
from collections.abc import Callable
from itertools import accumulate, pairwise
from pathlib import Path

import numpy as np

from oneiro.core.errors import OneiroError
from oneiro.core.files import read_text, refuse_placeholder
from oneiro.data.npy import read_header

PART_MARK, SUMS_FILE = ".part_", "SHA256SUMS"
# As `split` numbers its parts. A download tool's unfinished files have longer names.
PART_SUFFIX = re.compile(r"[0-9]{1,6}|[a-z]{1,6}")
MOST_PARTS, HEADER_BYTES, HASHED_BYTES = 10_000, 4096, 16 * 2**20
SUM_LINE = re.compile(r"([0-9a-fA-F]{64}) [ *]?(.+)")


class SplitArray:
    """`path` itself, or `path.part_*` as if joined in name order.

    Rows are read and not mapped, since mapped pages would pile up in the process's memory.
    """

    def __init__(self, path: Path) -> None:
        self.path, parts = path, _parts_of(path)
        if not parts and not path.exists():
            raise OneiroError(
                f"{path} is missing, and so are its {PART_MARK}* files. Download them."
            )
        if path.exists():
            try:
                self._open([path])
                return
            except OneiroError:
                if not parts:  # Otherwise joining them was broken off.
                    raise
        self._open(parts)

    def read_row(self, row: int, into: np.ndarray) -> None:
        """`into` is contiguous, and as large as a row."""
        if not 0 <= row < self.shape[0]:
            raise IndexError(f"{self.path} has no row {row}")
        self._read(self._first + row * into.nbytes, into.data.cast("B"))

    def check_sum(self, progress: Callable[[int], object]) -> None:
        """Against the SHA256SUMS beside it. `progress` gets the bytes read so far."""
        expected, digest = _listed_sum(self.path), hashlib.sha256()
        buffer = memoryview(bytearray(min(HASHED_BYTES, self.nbytes)))
        for begin in range(0, self.nbytes, len(buffer)):
            block = buffer[: self.nbytes - begin]
            self._read(begin, block)
            digest.update(block)
            progress(begin + len(block))
        if digest.hexdigest() != expected:
            files = self.path if self.files == [self.path] else f"{self.path}{PART_MARK}*"
            raise OneiroError(
                f"Checksum mismatch: {files} has the SHA-256 {digest.hexdigest()}, and "
                f"{SUMS_FILE} lists {expected}. Download it again."
            )

    def _open(self, files: list[Path]) -> None:
        for file in files:
            refuse_placeholder(file)
        sizes = [file.stat().st_size for file in files]
        self.files, self._ends, self.nbytes = files, list(accumulate(sizes)), sum(sizes)
        self._first, self.shape = self._header()
        if self.nbytes != (whole := self._first + math.prod(self.shape)):
            raise OneiroError(_size_fault(files, sizes, whole))

    def _header(self) -> tuple[int, tuple[int, ...]]:
        content = bytearray(min(HEADER_BYTES, self.nbytes))
        self._read(0, memoryview(content))
        file = io.BytesIO(content)
        try:
            shape, by_columns, dtype = read_header(file)
        except ValueError:
            first = self.files[0]
            if first != self.path and (number := _number(first)):
                raise OneiroError(
                    f"{_numbered(first, number - 1)} is missing. Download it."
                ) from None
            raise OneiroError(
                f"{first} does not begin as a .npy file. Download it again."
            ) from None
        if by_columns or dtype != np.uint8 or min(shape, default=0) < 1:
            raise OneiroError(
                f"{self.path} holds {dtype} of shape {shape}, but must hold rows of uint8 "
                "pictures. Download it again."
            )
        return file.tell(), shape

    def _read(self, offset: int, into: memoryview) -> None:
        while into:
            part = bisect_right(self._ends, offset)
            with self.files[part].open("rb", buffering=0) as file:
                file.seek(offset - (self._ends[part - 1] if part else 0))
                count = file.readinto(into[: self._ends[part] - offset])
            if not count:
                raise OneiroError(f"{self.files[part]} has shrunk while in use. Download it again.")
            offset, into = offset + count, into[count:]


def _parts_of(path: Path) -> list[Path]:
    named = path.parent.glob(f"{path.name}{PART_MARK}*")
    parts = sorted(part for part in named if PART_SUFFIX.fullmatch(_suffix(part)))
    if len(parts) > MOST_PARTS:
        raise OneiroError(f"{path} has more than the limit of {MOST_PARTS} parts. Join them.")
    return parts


def _size_fault(files: list[Path], sizes: list[int], whole: int) -> str:
    """Names the part at fault. All but the last are as large as each other."""
    last, again = files[-1], "Download it again."
    if PART_MARK not in last.name:
        return f"{last} has {sizes[0]:,} bytes, but should have {whole:,}. {again}"
    for before, after in pairwise(files):
        if _number(after) > _number(before) + 1:
            return f"{_numbered(before, _number(before) + 1)} is missing. Download it."
    others = sizes[:-1] or sizes
    usual = max(sizes, key=lambda size: (sizes.count(size), size))
    for file, size in zip(files, others, strict=False):
        if size != usual:
            return f"{file} has {size:,} bytes, but the other parts have {usual:,}. {again}"
    left = whole - sum(sizes[:-1])
    if left <= 0:
        return f"{last} lies beyond the end of its array. Remove it."
    if sizes[-1] == usual < left:
        return (
            f"{_numbered(last, _number(last) + 1)} is missing: the parts end {left - usual:,} "
            "bytes early. Download it and any after it."
        )
    return f"{last} has {sizes[-1]:,} bytes, but should have {min(left, usual):,}. {again}"


def _suffix(part: Path) -> str:
    return part.name.rpartition(PART_MARK)[2]


def _number(part: Path) -> int:
    if (suffix := _suffix(part)).isdigit():
        return int(suffix)
    return sum((ord(letter) - ord("a")) * 26**place for place, letter in enumerate(suffix[::-1]))


def _numbered(like: Path, number: int) -> Path:
    suffix = _suffix(like)
    places = reversed(range(len(suffix)))
    letters = "".join(chr(ord("a") + number // 26**place % 26) for place in places)
    other = str(number).zfill(len(suffix)) if suffix.isdigit() else letters
    return like.with_name(like.name.removesuffix(suffix) + other)


def _listed_sum(path: Path) -> str:
    sums = path.with_name(SUMS_FILE)
    for line in read_text(sums).splitlines():
        if (match := SUM_LINE.fullmatch(line.strip())) and Path(match[2]).name == path.name:
            return match[1].casefold()
    raise OneiroError(f"{sums} lists no checksum of {path.name}. Download it again.")
