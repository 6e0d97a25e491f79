"""WoVR's start files: one pickled record for each frame."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from oneiro.core.errors import OneiroError
from oneiro.core.parsing import printable
from oneiro.core.spec import MAX_FRAME_SIDE, MEMORY_FRAMES, Spec
from oneiro.data.starts import MAX_STORE_BYTES, Moment, StartBatch, StartPool, StartsConfig
from oneiro.integrations.wovr.object_arrays import read_records

START_FILES = "*.[nN][pP][yY]"
KEYFRAME_MARK = "_kir"
INSTRUCTION_KEYS = ("instruction", "task")


def start_files(folder: Path) -> list[Path]:
    """Hidden files are left out: macOS puts one beside each file that it copies."""
    return sorted(path for path in folder.glob(START_FILES) if not path.name.startswith("."))


def read_start_file(path: Path, spec: Spec, truncate: bool = False) -> StartBatch:
    """The anchor is the first record. The last four are the memory, if there are that many.

    A picture of another size is resized, and then rounded unless `truncate` is set.
    """
    records = read_records(path, ("image", "delta_action", *INSTRUCTION_KEYS))
    if not records:
        raise OneiroError(f"{path} holds no records. Download it again, or remove it.")
    instruction, anchor = _instruction(path, records[0]), _views(path, records, 0, spec, truncate)
    if len(records) < MEMORY_FRAMES:
        return StartBatch.from_picture(anchor, instruction, spec.action.rest)
    latest = range(len(records) - MEMORY_FRAMES, len(records))
    frames = np.stack([anchor, *(_views(path, records, n, spec, truncate) for n in latest)])
    actions = np.stack([_action(path, records, number, spec) for number in latest])
    return StartBatch(frames[None], actions[None], np.array([latest[-1]]), (instruction,))


class ReleasedStarts(StartPool):
    """A folder of start files, each read once. Those named `_kir` are the keyframes."""

    def __init__(self, folder: Path, spec: Spec, truncate: bool = False) -> None:
        paths = start_files(folder)
        start_bytes = (1 + MEMORY_FRAMES) * spec.pixels * 3
        if len(paths) * start_bytes > MAX_STORE_BYTES:
            raise OneiroError(
                f"{folder} unpacks to more than the limit of {MAX_STORE_BYTES >> 30} GiB. "
                f"Keep at most {MAX_STORE_BYTES // start_bytes} start files in it."
            )
        self._starts, moments = [], []
        for number, path in enumerate(paths):
            start = read_start_file(path, spec, truncate)
            is_keyframe = KEYFRAME_MARK in path.name.casefold()
            step = int(start.steps[0]) if is_keyframe else 0
            self._starts.append(replace(start, steps=np.array([step])))
            moments.append(Moment(number, step, "keyframe" if is_keyframe else "initial"))
        super().__init__(folder, StartsConfig(spec), moments, START_FILES)

    def take(self, positions: Sequence[int] | np.ndarray) -> StartBatch:
        return StartBatch.joined([self._starts[position] for position in positions])


def _instruction(path: Path, record: dict[str, Any]) -> str:
    value = next((record[key] for key in INSTRUCTION_KEYS if key in record), None)
    if isinstance(value, np.ndarray) and value.size == 1:
        value = value.item()
    if isinstance(value, bytes):
        value = value.decode("utf-8-sig", errors="replace")
    if not isinstance(value, str):
        raise OneiroError(f"{path}: record 0 has no 'instruction' or 'task' text. Add one.")
    return printable(value.strip())


def _action(path: Path, records: list[dict[str, Any]], number: int, spec: Spec) -> np.ndarray:
    value = records[number].get("delta_action")
    numbers = value.tolist() if isinstance(value, np.ndarray) and value.ndim == 1 else value
    if (
        not isinstance(numbers, (list, tuple))
        or len(numbers) != spec.action.size
        or not all(isinstance(x, (int, float)) and abs(x) < 1e30 for x in numbers)
    ):
        raise OneiroError(
            f"{path}: record {number} needs a 'delta_action' of {spec.action.size} finite numbers, "
            "the action that led to its frame. Correct it, or remove the file."
        )
    return np.array(numbers, np.float32)


def _views(
    path: Path, records: list[dict[str, Any]], number: int, spec: Spec, truncate: bool
) -> np.ndarray:
    """[V, H, W, 3] from a picture that has the views from top to bottom."""
    image = records[number].get("image")
    if (
        not isinstance(image, np.ndarray)
        or (image.dtype, image.shape[2:]) != (np.uint8, (3,))
        or not 0 < min(image.shape[:2]) <= max(image.shape[:2]) <= MAX_FRAME_SIDE
    ):
        raise OneiroError(
            f"{path}: record {number} needs an 'image' of height x width x 3 uint8, with sides of "
            f"at most {MAX_FRAME_SIDE}. Correct it, or remove the file."
        )
    size = len(spec.cameras) * spec.height, spec.width
    if image.shape[:2] != size:
        image = _resized(image, size, truncate)
    return image.reshape(-1, spec.height, spec.width, 3)


def _resized(image: np.ndarray, size: tuple[int, int], truncate: bool) -> np.ndarray:
    import torch  # Pillow's bilinear filter antialiases, and WoVR's does not.

    unit = torch.tensor(image).permute(2, 0, 1)[None] / 255
    unit = torch.nn.functional.interpolate(unit, size, mode="bilinear")[0].permute(1, 2, 0)
    levels = (unit * 2 - 1 + 1) / 2 * 255 if truncate else (unit * 255).round()
    return levels.to(torch.uint8).numpy()
