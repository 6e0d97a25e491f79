"""WoVR's training data: pairs of `rgb.npy` and `actions.npy`, described as a LeRobot dataset is."""

from __future__ import annotations

from pathlib import Path

import numpy as np

from oneiro.core.errors import OneiroError
from oneiro.core.libero import LIBERO
from oneiro.data import layout
from oneiro.data.episode import Episode
from oneiro.data.media import scaled
from oneiro.data.metadata import MAX_EPISODE_FRAMES, Entry, Feature, Info
from oneiro.data.npy import as_float32, first_non_finite, map_numbers
from oneiro.data.rows import Columns

PICTURES, ACTIONS = "rgb.npy", "actions.npy"
TRAINING, VALIDATION = "train_data", "val_data"
MAX_TRAJECTORIES = 1_000_000
_REMEDY = (
    f"Save {PICTURES} as T x N x height x width x 3 and {ACTIONS} as T x N x "
    f"{LIBERO.action.size} with numpy.save, for N episodes of T frames."
)


def trajectory_files(root: Path) -> list[Path]:
    """`root` is the folder that holds `train_data`, or any on the way down to a file."""
    below = ("", "*/", "*/*/", f"{TRAINING}/*/*/", f"{VALIDATION}/*/*/")
    return sorted(path for folders in below for path in root.glob(folders + PICTURES))


def describe_trajectories(root: Path, files: list[Path]) -> tuple[Info, list[Entry]]:
    validation = {path for path in files if path.relative_to(root).parts[0] == VALIDATION}
    is_split = 0 < len(validation) < len(files)
    picture = _open_pair(files[0])[0].shape[2:]
    entries: list[Entry] = []
    for path in files:
        frames, count, *own = _open_pair(path)[0].shape
        if tuple(own) != picture:
            raise OneiroError(
                f"{path} has frames of {tuple(own[:2])}, and {files[0]} of {picture[:2]}. "
                "Resize them to match."
            )
        if len(entries) + count > MAX_TRAJECTORIES:
            raise OneiroError(f"{root} is over the limit of {MAX_TRAJECTORIES} episodes. Split it.")
        reserved = path in validation if is_split else None
        for column in range(count):
            entries.append(
                Entry(len(entries), frames - 1, path, {}, column=column, reserved=reserved)
            )
    features = {
        LIBERO.cameras[0]: Feature("image", picture),
        layout.ACTION: Feature("float32", (LIBERO.action.size,)),
    }
    total = sum(entry.length for entry in entries)
    return Info(LIBERO.fps, len(entries), total, features, PICTURES), entries


def read_trajectories(entries: list[Entry], columns: Columns) -> list[Episode]:
    """All `entries` share a file."""
    pictures, actions = _open_pair(entries[0].data_path)
    return [_episode(entry, pictures, actions, columns) for entry in entries]


def _episode(entry: Entry, pictures: np.ndarray, actions: np.ndarray, columns: Columns) -> Episode:
    # WoVR's action t led to frame t, so its first action and its last frame have no row here.
    taken = as_float32(actions[1:, entry.column])
    if (row := first_non_finite(taken)) is not None:
        raise OneiroError(
            f"{entry.data_path.with_name(ACTIONS)}: episode {entry.number}'s action {row + 1} is "
            "NaN or infinite. Correct it."
        )
    places = {step: place for place, step in enumerate(columns.wanted(entry))}
    frames = np.empty((len(places), len(columns.cameras), *columns.scaled_size, 3), np.uint8)
    if columns.cameras:
        for step in range(entry.length) if columns.check_all else places:
            levels = _levels(pictures[step, entry.column], entry, step).astype(np.uint8)
            if step in places:
                frames[places[step]] = scaled(levels, columns.scaled_size)
    return Episode(
        instruction=columns.tasks[0],
        frames=frames,
        states=np.zeros((entry.length, 0), np.float32),
        actions=taken,
        success=np.zeros(0, bool),
        violations=np.zeros((entry.length, 0), bool),
    )


def _levels(picture: np.ndarray, entry: Entry, step: int) -> np.ndarray:
    """From 0 to 255. As in WoVR, a frame of floats that stays within 1 is on the scale 0 to 1."""
    if picture.dtype == np.uint8:
        return picture
    scale = 255 if picture.dtype.kind == "f" and picture.max() <= 1 else 1
    levels: np.ndarray = np.rint(picture.astype(np.float32) * scale)
    if not (levels.min() >= 0 and levels.max() <= 255):
        raise OneiroError(
            f"{entry.data_path}: episode {entry.number}'s frame {step} has values outside 0 to "
            "255. Save the frames as uint8."
        )
    return levels


def _open_pair(path: Path) -> tuple[np.ndarray, np.ndarray]:
    pictures, actions = (map_numbers(file, _REMEDY) for file in (path, path.with_name(ACTIONS)))
    if pictures.shape[4:] != (3,) or not pictures.size:
        raise OneiroError(f"{path} has the shape {pictures.shape}. {_REMEDY}")
    if actions.shape != (*pictures.shape[:2], LIBERO.action.size):
        raise OneiroError(
            f"{path.with_name(ACTIONS)} has the shape {actions.shape}, beside frames of "
            f"{pictures.shape}. {_REMEDY}"
        )
    if not 1 < len(pictures) <= MAX_EPISODE_FRAMES:
        raise OneiroError(
            f"{path} has episodes of {len(pictures)} frames. Give 2 to {MAX_EPISODE_FRAMES}."
        )
    return pictures, actions
