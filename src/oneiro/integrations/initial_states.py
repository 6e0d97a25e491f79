"""Recognising the initial states, and reading the actions, that a user hands over."""

from __future__ import annotations

from pathlib import Path

import numpy as np

from oneiro.core.codeworld import DATA_SOURCE, KEYFRAMES_FOLDER
from oneiro.core.errors import OneiroError
from oneiro.core.hub import is_hub_id
from oneiro.core.spec import Spec, require_compatible
from oneiro.data.corpus import Corpus
from oneiro.data.dataset import is_dataset
from oneiro.data.media import decode_image
from oneiro.data.npy import as_float32, first_non_finite, map_numbers
from oneiro.data.starts import (
    STARTS_FILE,
    STARTS_TABLE,
    StartBatch,
    StartPool,
    Starts,
    read_starts_config,
)
from oneiro.integrations.codeworld.keyframe_store import KeyframeStore, find_keyframe_store
from oneiro.integrations.wovr.start_files import (
    START_FILES,
    ReleasedStarts,
    read_start_file,
    start_files,
)

MAX_ACTIONS = 10_000
MAX_PICTURE_BYTES = 64 * 2**20
FILE_SUFFIXES = (".png", ".jpg", ".jpeg", ".npy")


def open_starts(folder: Path, spec: Spec, world: object, truncate: bool = False) -> StartPool:
    """Our store, CodeWorld-Safe's or WoVR's start files, as `world` with its `spec` sees them."""
    if not (folder / STARTS_FILE).is_file():
        if store := find_keyframe_store(folder):
            pool = KeyframeStore(store)
            require_compatible(spec, world, pool.config.spec, f"the keyframes {store}")
            pool.cameras = spec.cameras
            return pool
        if start_files(folder):
            return ReleasedStarts(folder, spec, truncate)
        if folder.name == KEYFRAMES_FOLDER:
            raise OneiroError(
                f"{folder} is missing or empty. Download it from {DATA_SOURCE}, or name other "
                "starts with --starts."
            )
    mined = read_starts_config(folder).spec
    require_compatible(spec.robot, world, mined.robot, f"the starts {folder}")
    if _view(mined) != _view(spec):
        raise OneiroError(
            f"{world} has another frame stride, frame size or kind of action than the starts "
            f"{folder}. Mine them again with `oneiro keyframes DATASET --world WORLD`."
        )
    return Starts(folder, spec.cameras)


def read_start(path: Path, index: int, spec: Spec, truncate: bool = False) -> StartBatch:
    """From initial states, a start file, a dataset's episode, or a picture (no instruction)."""
    folder = path.parent if path.name in (STARTS_FILE, STARTS_TABLE) else path
    if (folder / STARTS_FILE).is_file() or find_keyframe_store(folder):
        starts = open_starts(folder, spec, "The world")
        return starts.take([_checked(index, len(starts), folder)])
    if is_dataset(path) or (is_hub_id(path) and path.suffix.casefold() not in FILE_SUFFIXES):
        corpus = Corpus.of_world([path], spec, "The world")
        (episode,) = corpus.stream([_checked(index, len(corpus), path)])
        return StartBatch.at(episode, 0, spec.action.rest)
    if files := [path] if path.match(START_FILES) else start_files(path):
        return read_start_file(files[_checked(index, len(files), path)], spec, truncate)
    return StartBatch.from_picture(_read_views(path, spec), "", spec.action.rest)


def read_actions(path: Path, spec: Spec) -> np.ndarray:
    """[T, D] float32"""
    size = spec.action.size
    remedy = f"Save a T x {size} array of numbers with numpy.save."
    actions = map_numbers(path, remedy)
    if actions.ndim != 2 or actions.shape[1] != size:
        raise OneiroError(f"{path} holds {actions.dtype} of shape {actions.shape}. {remedy}")
    if not 0 < len(actions) <= MAX_ACTIONS:
        raise OneiroError(f"{path} holds {len(actions)} actions. Give 1 to {MAX_ACTIONS}.")
    actions = as_float32(actions)
    if (row := first_non_finite(actions)) is not None:
        raise OneiroError(f"{path}: action {row} is NaN or infinite. Correct it.")
    return actions


def _view(spec: Spec) -> tuple[object, ...]:
    return spec.frame_stride, spec.height, spec.width, spec.action.rests_at_pose


def _checked(index: int, count: int, owner: Path) -> int:
    if not 0 <= index < count:
        raise OneiroError(f"--index is {index}, but {owner} has only 0 to {count - 1}.")
    return index


def _read_views(path: Path, spec: Spec) -> np.ndarray:
    remedy = "Give a folder of starts, a .npy start file, a dataset, or a PNG or JPEG picture."
    if not path.is_file() or path.stat().st_size > MAX_PICTURE_BYTES:
        raise OneiroError(f"{path} is not a start. {remedy}")
    try:
        picture = decode_image(path.read_bytes())
    except ValueError:
        raise OneiroError(f"{path} is not a start. {remedy}") from None
    height = len(spec.cameras) * spec.height
    if picture.shape[:2] != (height, spec.width):
        raise OneiroError(
            f"{path} is {picture.shape[0]} pixels high and {picture.shape[1]} wide. Resize it to "
            f"{height} by {spec.width}, with {', '.join(spec.cameras)} from top to bottom."
        )
    return picture.reshape(-1, spec.height, spec.width, 3)
