"""Ways to damage a file: its bytes, or what its format says in them."""

from __future__ import annotations

import copy
import io
import json
import re
import struct
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from random import Random
from typing import Any

import msgpack
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import safetensors.torch
import torch

NAN, INFINITY = float("nan"), float("inf")
SIZES = [0, -1, 1, 2, 255, 4097, 100_001, 10**7, 2**31, 2**40, 2**63 - 1, -(2**63)]
FRACTIONS = [0.5, -0.0, 1e-320, 1e39, 1e308, NAN, INFINITY, -INFINITY]
TEXTS = ["", " ", "1", "nan", "../x", "~nobody-at-all/x", "{x}", "a\0b", "点", "x" * 5000]
OTHERS = [None, True, False, [], {}, [[]], [None], [1, "a"], {"a": 1}, [0] * 100]
TYPES = ["|b1", "|i1", "<u8", "<f2", "<f8", ">f4", "<c8", "<U3", "|S3", "|V4", "<M8[s]", "|O"]
TENSOR_TYPES = [torch.bfloat16, torch.float8_e4m3fn, torch.uint16, torch.int32, torch.bool]
# What only text can spell.
JSON_WORDS = ["9" * 400, "9" * 5000, '"\\ud800"', *("[" * n + "]" * n for n in (600, 5000))]
TOML_WORDS = ["nan", "-inf", "1979-05-27", "07:32:00", "{}", "[{}]", "{a" + ".a" * 2000 + " = 1}"]
STAND_IN = "@word@"


def damaged(name: str, content: bytes, chance: Random) -> tuple[bytes | None, str]:
    """The new content, which is None for a file that is gone, and the kind of damage."""
    draw, suffix = chance.random(), name.partition(".")[2].rpartition(".")[2]
    if draw < 0.01:
        return None, "removed"
    if draw < 0.1:
        return content[: chance.randrange(len(content))], "cut"
    if draw < 0.4:
        return _bytes(content, chance), "bytes"
    change = BY_SUFFIX.get("npy" if ".npy." in name else suffix, _number)
    return change(content, chance), "structure"


def _bytes(content: bytes, chance: Random) -> bytes:
    changed = bytearray(content)
    for _ in range(chance.choice([1, 1, 2, 8])):
        # Formats keep their sizes near either end.
        near = chance.randrange(min(len(changed), 160) or 1)
        place = chance.choice(
            [near, max(0, len(changed) - 1 - near), chance.randrange(len(content))]
        )
        old, size = changed[place : place + 1], chance.choice([1, 2, 4, 8])
        removed, added = chance.choice(
            [
                (1, bytes(byte ^ 1 << chance.randrange(8) for byte in old)),
                (1, chance.randbytes(1)),
                (size, chance.choice([b"\0", b"\x7f", b"\xff"]) * size),
                (size, b""),
                (0, chance.randbytes(size)),
            ]
        )
        changed[place : place + removed] = added
    return bytes(changed)


def _number(content: bytes, chance: Random) -> bytes:
    """Another in the place of a number that is written out."""
    if not (found := list(re.finditer(rb"\d+", content))):
        return _bytes(content, chance)
    begin, end = chance.choice(found).span()
    other = chance.choice([*SIZES, *FRACTIONS, *TEXTS, "9" * 5000])
    return content[:begin] + str(other).encode() + content[end:]


def _odd(old: Any, chance: Random, more: list[Any]) -> Any:
    """Half of the time it is of the same type, so that it gets past the first check."""
    if chance.random() < 0.5:
        if isinstance(old, np.ndarray):
            return _array(old, chance)
        if type(old) in (int, float):
            return chance.choice(
                [old + 1, old - 1, -old, *SIZES, *FRACTIONS * (type(old) is float)]
            )
        if isinstance(old, str):
            return chance.choice([old.upper(), old[:-1], *TEXTS])
    return copy.deepcopy(chance.choice(chance.choice([SIZES, FRACTIONS, TEXTS, OTHERS, more])))


def _places(holder: Any) -> Iterator[tuple[Any, Any]]:
    for key in holder if isinstance(holder, dict) else range(min(len(holder), 4)):
        yield holder, key
        if isinstance(holder[key], (dict, list)):
            yield from _places(holder[key])


def _tree(value: Any, chance: Random, more: list[Any] = OTHERS) -> Any:
    """One value in it is replaced, removed or repeated."""
    top = [value]
    holder, key = chance.choice(list(_places(top)))
    draw = chance.random()
    if holder is top or draw < 0.75:
        holder[key] = _odd(holder[key], chance, more)
    elif draw < 0.9:
        del holder[key]
    elif isinstance(holder, list):
        holder.insert(key, holder[key])
    else:
        holder[chance.choice(TEXTS)] = holder[key]
    return top[0]


def _json(content: bytes, chance: Random) -> bytes:
    text = json.dumps(_tree(json.loads(content), chance, [STAND_IN]))
    return text.replace(f'"{STAND_IN}"', chance.choice(JSON_WORDS)).encode()


def _json_lines(content: bytes, chance: Random) -> bytes:
    lines = content.splitlines()
    place = chance.randrange(len(lines))
    changed = _json(lines[place], chance)
    lines[place : place + 1] = chance.choice([[changed]] * 6 + [[], [lines[place], changed]])
    return b"".join(line + b"\n" for line in lines)


def _toml(content: bytes, chance: Random) -> bytes:
    lines = content.decode().splitlines()
    place = chance.randrange(len(lines))
    key = lines[place].partition("=")[0].strip("[] ")
    words = [json.dumps(value) for value in (*SIZES, *FRACTIONS[:5], *TEXTS, *OTHERS[1:8])]
    word = chance.choice([*words, *JSON_WORDS, *TOML_WORDS])
    others = [f"{key} = {word}"] * 5 + [f"{key} = [{word}]", f"[{key}]", f"[[{key}]]", ""]
    lines[place] = chance.choice(others)
    return "\n".join(lines).encode()


def _array(array: np.ndarray, chance: Random) -> np.ndarray:
    if chance.random() < 0.5:
        flat = array.ravel()
        return chance.choice(
            [
                array[:0],
                array[1:],
                array[None],
                array[..., :-1],
                array.T,
                flat,
                flat[:1].reshape(()),
            ]
        )
    other = chance.choice([*TYPES, *["<f8", "<i8", "<u8"] * 4])
    try:
        changed = array.astype(other)
    except (ValueError, TypeError):
        changed = np.zeros(array.shape, other)
    if changed.dtype.kind in "fiu":
        odd = chance.choice(FRACTIONS if changed.dtype.kind == "f" else SIZES)
        changed.flat[chance.randrange(array.size)] = np.array(odd).astype(other)
    return changed


def _npy(content: bytes, chance: Random) -> bytes:
    if not content.startswith(b"\x93NUMPY"):
        return _bytes(content, chance)
    file, out = io.BytesIO(content), io.BytesIO()
    try:
        array = np.load(file, allow_pickle=True)  # The samples are our own.
    except ValueError:  # The first part of a split array.
        array = None
    if array is not None and chance.random() < 0.7:
        if array.dtype == object:
            records = _tree(array.tolist(), chance)
            np.save(out, np.fromiter(records if isinstance(records, list) else [records], object))
        else:
            np.save(out, _array(array, chance))
        return out.getvalue()
    file.seek(8)
    shape, by_columns, dtype = np.lib.format.read_array_header_1_0(file)
    header = {"descr": dtype.str, "fortran_order": by_columns, "shape": list(shape)}
    text = repr(_tree(header, chance, [*TYPES, "<U999999999", "<U0"]))
    line = re.sub(r"\[([^\[\]]+)\]", r"(\1,)", text).encode().ljust(117) + b"\n"
    return content[:8] + struct.pack("<H", len(line)) + line + file.read()


def _zip(content: bytes, chance: Random) -> bytes:
    out = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(content)) as old, zipfile.ZipFile(out, "w") as new:
        chosen = chance.choice([name for name in old.namelist() if name[-4:] in (".npy", ".pkl")])
        for name in old.namelist():
            member = damaged(name, old.read(name), chance)[0] if name == chosen else old.read(name)
            if member is not None:
                new.writestr(zipfile.ZipInfo(name), member)
    return out.getvalue()


def _parquet(content: bytes, chance: Random) -> bytes:
    table, out = pq.ParquetFile(pa.BufferReader(content)).read(), pa.BufferOutputStream()
    place, row = chance.randrange(table.num_columns), chance.randrange(len(table))
    name, cells, draw = table.column_names[place], table[place].to_pylist(), chance.random()
    if draw < 0.08:
        table = table.remove_column(place)
    elif draw < 0.12:
        table = table.append_column(name, table[place])
    elif draw < 0.2:
        parts = [table[:0]], [table[:row], table[row + 1 :]], [table, table[row : row + 1]]
        table = pa.concat_tables(chance.choice(parts))
    else:
        cells[row] = None if draw < 0.35 else _tree(cells[row], chance, [b"", b"\xff" * 3])
        for column in (cells, [cells[row]] * len(cells), [None] * len(cells)):
            try:  # A column holds one type, and parquet cannot hold them all.
                changed = table.set_column(place, name, pa.array(column))
                pq.write_table(changed, pa.BufferOutputStream())
            except (pa.ArrowException, OverflowError):
                continue
            table = changed
            break
    pq.write_table(table, out)
    return bytes(out.getvalue())


def _safetensors(content: bytes, chance: Random) -> bytes:
    """Another header, or a whole file with one tensor changed, missing or surplus."""
    end, draw = 8 + int.from_bytes(content[:8], "little"), chance.random()
    if draw < 0.25:
        header = _json(content[8:end], chance)
        return struct.pack("<Q", len(header)) + header + content[end:]
    tensors = safetensors.torch.load(content)
    name = chance.choice(sorted(tensors))
    tensor = tensors.pop(name)
    if draw < 0.3:
        tensors[chance.choice([name.upper(), *TEXTS])] = tensor
    elif draw < 0.45:
        tensors[name] = tensor.to(chance.choice(TENSOR_TYPES))
    elif draw < 0.95 and tensor.ndim and tensor.numel():
        changed = _array((tensor.float() if tensor.is_floating_point() else tensor).numpy(), chance)
        with suppress(TypeError, ValueError):  # No tensor has that type, so it is missing.
            tensors[name] = torch.from_numpy(changed.copy())
    return safetensors.torch.save(tensors, json.loads(content[8:end]).get("__metadata__"))


def _png(content: bytes, chance: Random) -> bytes:
    """Another size, depth or kind of colour, with the checksum put right."""
    fields = list(struct.unpack(">IIBB", content[16:26]))
    sides = [0, 1, 17, 4097, 13_000, 2**31 - 1]
    for place in chance.sample(range(4), 2):
        fields[place] = chance.choice(sides if place < 2 else [0, 1, 2, 3, 4, 6, 8, 16])
    chunk = b"IHDR" + struct.pack(">IIBB", *fields) + content[26:29]
    return content[:12] + chunk + struct.pack(">I", zlib.crc32(chunk)) + content[33:]


def _binary(content: bytes, chance: Random) -> bytes:
    end = 8 + int.from_bytes(content[4:8], "little")
    text = chance.choice([_json, _json, _number])(content[8:end], chance)
    return content[:4] + struct.pack("<I", len(text)) + text + content[end:]


def _msgpack(content: bytes, chance: Random) -> bytes:
    more = [b"", 2**64 - 1, msgpack.ExtType(1, b"x"), msgpack.Timestamp(0), *TYPES]
    return bytes(msgpack.packb(_tree(msgpack.unpackb(content), chance, more)))


def _http(content: bytes, chance: Random) -> bytes:
    head, gap, body = content.partition(b"\r\n\r\n")
    if b"Content-Length" in head:
        return _number(head, chance) + gap + body
    return head + gap + _json(body, chance)


BY_SUFFIX: dict[str, Callable[[bytes, Random], bytes]] = {
    "json": _json,
    "jsonl": _json_lines,
    "toml": _toml,
    "npy": _npy,
    "npz": _zip,
    "pruned_init": _zip,
    "parquet": _parquet,
    "safetensors": _safetensors,
    "png": _png,
    "binary": _binary,
    "msgpack": _msgpack,
    "http": _http,
}
