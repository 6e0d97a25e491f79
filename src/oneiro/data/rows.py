"""Reading episodes out of one data file and its videos."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from oneiro.core.errors import OneiroError
from oneiro.data import layout
from oneiro.data.episode import Episode
from oneiro.data.faults import DELETE, RESTORE, reading
from oneiro.data.media import decode_image, rgb_of, scaled, video_frames
from oneiro.data.metadata import Entry, Info
from oneiro.data.npy import as_float32, first_non_finite

Steps = Mapping[int, Collection[int]]
"""For each episode, the steps whose frames are wanted. It then holds only those, in order."""


class Camera(NamedTuple):
    key: str
    stored_size: tuple[int, ...]
    box: tuple[slice, slice]
    """Where its picture lies in a scaled frame."""


@dataclass(frozen=True)
class Columns:
    """What to read: the actions, states and violations that `info` lists, and these."""

    info: Info
    cameras: tuple[Camera, ...]
    scaled_size: tuple[int, int]
    success_key: str | None
    tasks: Mapping[int, str]
    steps: Steps | None = None
    check_all: bool = False
    """Decode the frames that are not wanted too, to find any that is damaged."""

    def wanted(self, entry: Entry) -> list[int]:
        if self.steps is None:
            return list(range(entry.length))
        return sorted({step for step in self.steps[entry.number] if 0 <= step < entry.length})


def read_episodes(entries: list[Entry], columns: Columns) -> list[Episode]:
    """All `entries` share a data file, and have passed `check_episodes`."""
    path, info = entries[0].data_path, columns.info
    wanted = [info.action_key, *info.violation_keys]
    if info.size_of(info.state_key):
        wanted.append(info.state_key)
    if columns.success_key:
        wanted.append(columns.success_key)
    wanted += [camera.key for camera in columns.cameras if camera.key not in entries[0].videos]
    with reading(path, f"episode {entries[0].number}"):
        file = pq.ParquetFile(path.absolute())
        if missing := [name for name in wanted if name not in file.schema_arrow.names]:
            raise OneiroError(
                f"{path} lacks '{missing[0]}' (episode {entries[0].number}), which {layout.INFO} "
                "lists. Add that column, or take the feature out of the list."
            )
        wanted += index_columns(file)
        table = file.read_row_groups(_row_groups(file, entries), wanted, use_threads=False)
    episodes = []
    for entry in entries:
        with reading(path, f"episode {entry.number}", f"Correct those rows, or {DELETE}."):
            episodes.append(_episode(entry, episode_rows(table, entry.number), columns))
    return episodes


def index_columns(file: pq.ParquetFile) -> list[str]:
    """Those that give a row's episode, time and task. GR00T's files have only some of them."""
    names = file.schema_arrow.names
    if "episode_index" not in names:
        raise KeyError("episode_index")
    times = [name for name in ("frame_index", "timestamp") if name in names]
    return ["episode_index", _task_column(names), *times]


def episode_rows(table: pa.Table, number: int) -> pa.Table:
    rows = table.filter(pc.equal(table["episode_index"], number))
    return rows.sort_by("frame_index") if "frame_index" in rows.column_names else rows


def row_times(rows: pa.Table, fps: float) -> np.ndarray:
    """[T] seconds from the start of the episode's clip."""
    if "timestamp" in rows.column_names:
        return _scalars(rows, "timestamp")
    numbered = "frame_index" in rows.column_names
    return (_scalars(rows, "frame_index") if numbered else np.arange(len(rows))) / fps


def row_tasks(rows: pa.Table) -> np.ndarray:
    """[T] each row's index in the table of tasks."""
    return np.asarray(pa.array(_scalars(rows, _task_column(rows.column_names))).cast(pa.int64()))


def _task_column(names: list[str]) -> str:
    annotations = (n for n in names if n.startswith("annotation.") and "task_description" in n)
    if (name := "task_index" if "task_index" in names else next(annotations, None)) is None:
        raise KeyError("task_index")
    return name


def _scalars(rows: pa.Table, name: str) -> np.ndarray:
    """[T] float64. A converter may have stored each as a list of one."""
    column = rows[name].combine_chunks()
    if pa.types.is_nested(column.type) and not pa.types.is_struct(column.type):
        column = column.flatten()
    return np.asarray(column.cast(pa.float64())).reshape(len(rows))


def _row_groups(file: pq.ParquetFile, entries: list[Entry]) -> list[int]:
    numbers = [entry.number for entry in entries]
    # `file.schema` makes a reference cycle, which would keep megabytes of metadata for every job.
    leaves = pq.ParquetSchema(file.metadata)
    column = [leaf.path for leaf in leaves].index("episode_index")
    bounds = (
        file.metadata.row_group(g).column(column).statistics for g in range(file.num_row_groups)
    )
    return [
        group
        for group, known in enumerate(bounds)
        if known is None
        or not known.has_min_max
        or any(known.min <= n <= known.max for n in numbers)
    ]


def _episode(entry: Entry, rows: pa.Table, columns: Columns) -> Episode:
    info = columns.info
    shape = len(columns.wanted(entry)), len(columns.cameras), *columns.scaled_size, 3
    frames = np.zeros(shape, np.uint8)
    for view, camera in enumerate(columns.cameras):
        _decode_camera(entry, rows, camera, columns, frames[:, view])
    violations = np.zeros((entry.length, len(info.violation_keys)), bool)
    for channel, key in enumerate(info.violation_keys):
        violations[:, channel] = _numbers(rows, key, 1)[:, 0]
    label, unlabelled = columns.success_key, np.zeros(0, bool)
    return Episode(
        instruction=columns.tasks[row_tasks(rows)[0]],
        frames=frames,
        states=_numbers(rows, info.state_key, info.size_of(info.state_key)),
        actions=_numbers(rows, info.action_key, info.size_of(info.action_key)),
        success=_numbers(rows, label, 1)[:, 0] > 0 if label else unlabelled,
        violations=violations,
        scene=entry.scene,
        replay=entry.replay,
    )


def read_numbers(rows: pa.Table, name: str) -> np.ndarray:
    """All of a column's numbers in one float32 vector."""
    column = rows[name].combine_chunks()
    if pa.types.is_nested(column.type) and not pa.types.is_struct(column.type):
        if len(pc.list_value_length(column).unique()) > 1:
            raise ValueError(f"'{name}' does not have equally many numbers in every frame")
        column = column.flatten()
    return as_float32(column.to_numpy(zero_copy_only=False))


def _numbers(rows: pa.Table, name: str, size: int) -> np.ndarray:
    """[T, size] float32"""
    if size == 0:
        return np.zeros((len(rows), 0), np.float32)
    values = read_numbers(rows, name)
    if values.size != len(rows) * size:
        raise ValueError(f"'{name}' does not have {size} numbers in every frame")
    values = values.reshape(len(rows), size)
    if (frame := first_non_finite(values)) is not None:
        raise ValueError(f"'{name}' is NaN, infinite or empty in frame {frame}")
    return values


def _decode_camera(
    entry: Entry, rows: pa.Table, camera: Camera, columns: Columns, out: np.ndarray
) -> None:
    """Fills [wanted, H, W, 3] a frame at a time, so that full-size ones never pile up."""
    key, stored, box = camera
    clip, fps = entry.videos.get(key), columns.info.fps
    path, count = clip.path if clip else entry.data_path, 0
    places = {step: place for place, step in enumerate(columns.wanted(entry))}
    steps = list(range(entry.length) if columns.check_all else places)
    pictures = out[:, *box]
    remedy = f"{RESTORE} A command that takes --cameras can also do without this one."
    with reading(path, f"episode {entry.number}, camera {key}", remedy):
        frames: Iterator[Any]
        if clip:
            # A video that lost frames ends early, and none of its rows can then be trusted.
            steps = sorted({*steps, entry.length - 1})
            times = clip.start + row_times(rows, fps)[steps]
            frames = video_frames(path, times, fps, clip.next_start)
        else:
            frames = (_picture(rows[key][step].as_py(), step) for step in steps)
        for count, frame in enumerate(frames, start=1):
            size = frame.shape[:2] if isinstance(frame, np.ndarray) else (frame.height, frame.width)
            if size != stored:
                raise OneiroError(
                    f"{path}: episode {entry.number}, camera {key} has frames of {size}, but "
                    f"{layout.INFO} says {stored}. Correct the shape there."
                )
            if (place := places.get(steps[count - 1])) is not None:
                rgb = frame if isinstance(frame, np.ndarray) else rgb_of(frame)
                pictures[place] = scaled(rgb, pictures.shape[1:3])
        if count < len(steps):
            raise OneiroError(
                f"{path} has no frame at {times[count]:.3f} s, the time of row {steps[count]} "
                f"(episode {entry.number}, camera {key}), so only {count} of {len(steps)} frames "
                "were read. If the video is whole, correct the rows' timestamps or the clip's file "
                f"and start. If it lost frames, leave this camera out of --cameras, or {DELETE}."
            )


def _picture(cell: dict[str, bytes], step: int) -> np.ndarray:
    try:
        return decode_image(cell["bytes"])
    except (ValueError, TypeError):
        raise ValueError(f"frame {step} is not a readable PNG or JPEG picture") from None
