"""Checking that a dataset's tables and its rows agree, before any frame is paired with a row."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow.parquet as pq

from oneiro.data import layout
from oneiro.data.faults import DELETE, name_episodes, reading, refuse_episodes
from oneiro.data.instructions import task_key
from oneiro.data.media import FRAME_TOLERANCE
from oneiro.data.metadata import Clip, Entry, Info, read_tasks
from oneiro.data.rows import episode_rows, index_columns, row_tasks, row_times

# Of a frame. It allows for rounding, where one clip ends and the next begins.
ROUNDING = 0.02
SET_TASKS = "`lerobot-edit-dataset --operation.type modify_tasks`"


class _Rows(NamedTuple):
    """One episode's."""

    entry: Entry
    times: np.ndarray
    task_indices: np.ndarray


def check_episodes(root: Path, info: Info, entries: Sequence[Entry]) -> dict[int, str]:
    """Refuse every contradiction. Returns the text of each task that a row names, by its index."""
    episodes = _read_rows(root, info, entries)
    if info.video_keys:
        _check_overlaps(root, info, entries)
        _check_times(root, info, episodes)
    tasks = _used_tasks(root, info, episodes)
    _check_one_task_each(root, episodes, tasks)
    if not (root / layout.MODALITY).exists():  # GR00T lists every kind of annotation as a task.
        _check_listed_tasks(root, info, episodes, tasks)
    return tasks


def _read_rows(root: Path, info: Info, entries: Sequence[Entry]) -> list[_Rows]:
    files = defaultdict(list)
    for entry in entries:
        files[entry.data_path].append(entry)
    episodes, miscounted, repeated = [], {}, {}
    for path, own in files.items():
        with reading(path, name_episodes([entry.number for entry in own])):
            file = pq.ParquetFile(path.absolute())
            table = file.read(index_columns(file), use_threads=False)
            for entry in own:
                rows = episode_rows(table, entry.number)
                if len(rows) != entry.length:
                    held = name_episodes(table["episode_index"].unique().to_pylist())
                    miscounted[entry.number] = (
                        f"has {len(rows)} rows instead of {entry.length} in {path}, whose rows "
                        f"are of {held}"
                    )
                    continue
                numbered = "frame_index" in rows.column_names
                if numbered and (count := len(rows["frame_index"].unique())) < len(rows):
                    repeated[entry.number] = f"has {count} frame numbers for {len(rows)} rows"
                episodes.append(_Rows(entry, row_times(rows, info.fps), row_tasks(rows)))
    refuse_episodes(
        root,
        f"the rows disagree with {info.episodes_table}",
        miscounted,
        "If rows were cut, correct `length` there. If episodes were merged or renumbered, correct "
        "the rows' `episode_index` or the file that the table names, or use the original datasets.",
    )
    refuse_episodes(
        root,
        "rows share a frame_index",
        repeated,
        f"Give each recording an episode_index of its own, or {DELETE}.",
    )
    return episodes


def _check_overlaps(root: Path, info: Info, entries: Sequence[Entry]) -> None:
    shared = {}
    for key in info.video_keys:
        for first, second in _overlapping(entries, key, info.fps):
            for one, other in ((first, second), (second, first)):
                shared[one.number] = (
                    f"has {_span(one.videos[key])} of {one.videos[key].path}, and episode "
                    f"{other.number} has {_span(other.videos[key])}"
                )
    refuse_episodes(
        root,
        "video clips overlap",
        shared,
        "A merge can leave that. Name the original datasets instead, which Oneiro reads side by "
        f"side, or correct from_timestamp, to_timestamp and file_index in {info.episodes_table}.",
    )


def _overlapping(entries: Sequence[Entry], key: str, fps: float) -> Iterator[tuple[Entry, Entry]]:
    longest: dict[Path, Entry] = {}  # In each file, the clip that reaches furthest so far.
    for entry in sorted(entries, key=lambda entry: entry.videos[key].start):
        clip = entry.videos[key]
        earlier = longest.setdefault(clip.path, entry)
        if earlier is not entry:
            start, end = earlier.videos[key].start, earlier.videos[key].end
            together = (clip.start - start) * fps < ROUNDING
            if together or (end is not None and (end - clip.start) * fps > FRAME_TOLERANCE):
                yield earlier, entry
            if end is None or clip.end is None or clip.end > end:
                longest[clip.path] = entry


def _span(clip: Clip) -> str:
    return f"{clip.start:.3f} s to " + ("the end" if clip.end is None else f"{clip.end:.3f} s")


def _check_times(root: Path, info: Info, episodes: Sequence[_Rows]) -> None:
    disordered, outside = {}, {}
    for entry, times, _ in episodes:
        rising = np.isfinite(times) & (times > np.append(-FRAME_TOLERANCE / info.fps, times[:-1]))
        if not rising.all():
            row = int(rising.argmin())
            disordered[entry.number] = f"has the timestamp {times[row]:.3f} in row {row}"
            continue
        for key, clip in entry.videos.items():
            # Some tools end a clip at its last frame, so a frame at the end counts, unless the
            # next clip begins with it.
            end = np.inf if clip.end is None else clip.end
            inside = clip.start + times <= end + FRAME_TOLERANCE / info.fps
            inside &= clip.start + times < clip.next_start - ROUNDING / info.fps
            if not inside.all():
                limit = min(end, clip.next_start) - ROUNDING / info.fps
                outside[entry.number] = (
                    f"has rows until {clip.start + times[-1]:.3f} s, and a clip of only "
                    f"{np.sum(clip.start + times < limit)} of {len(times)} frames, from "
                    f"{_span(clip)} (episode {entry.number}, camera {key})"
                )
    refuse_episodes(
        root,
        "timestamps do not rise from 0",
        disordered,
        f"Set each row's timestamp to the time of its frame within the episode, or {DELETE}.",
    )
    refuse_episodes(
        root,
        "rows lie beyond their video clip",
        outside,
        "If the camera lost frames, no row can be matched for sure: record again, or "
        f"{DELETE}. If it lost none, correct the rows' timestamps or those in "
        f"{info.episodes_table}.",
    )


def _used_tasks(root: Path, info: Info, episodes: Sequence[_Rows]) -> dict[int, str]:
    table, used, unclear = read_tasks(root, info), {}, {}
    for entry, _, indices in episodes:
        for index in np.unique(indices).tolist():
            texts = table.get(index, [])
            if len(texts) == 1:
                used[index] = texts[0]
            else:
                meant = " or ".join(f"{text!r:.100}" for text in texts[:4]) or "not among its tasks"
                unclear[entry.number] = f"has the task_index {index}, which is {meant}"
    refuse_episodes(
        root,
        f"{info.tasks_file} does not give one task",
        unclear,
        "List each task there once, in the order of its task_index from 0, and give the rows "
        "those numbers.",
    )
    return dict(sorted(used.items()))


def _check_one_task_each(root: Path, episodes: Sequence[_Rows], tasks: Mapping[int, str]) -> None:
    changing = {}
    for entry, _, indices in episodes:
        first = tasks[indices[0]]
        for row in np.flatnonzero(np.diff(indices)) + 1:
            if task_key(later := tasks[indices[row]]) != task_key(first):
                changing[entry.number] = f"goes from {first!r:.100} to {later!r:.100} in row {row}"
                break
    refuse_episodes(
        root,
        "the task changes midway",
        changing,
        "An episode succeeds or fails at one task. Split such episodes, or give each one "
        f"instruction with {SET_TASKS}.",
    )


def _check_listed_tasks(
    root: Path, info: Info, episodes: Sequence[_Rows], tasks: Mapping[int, str]
) -> None:
    """A task that was only reworded in the table of tasks is no contradiction."""
    known = {task_key(text) for texts in read_tasks(root, info).values() for text in texts}
    listed = {task_key(text) for rows in episodes for text in rows.entry.tasks}
    swapped = {}
    for entry, _, indices in episodes:
        own, text = set(map(task_key, entry.tasks)), tasks[indices[0]]
        if own and task_key(text) not in own and (task_key(text) in listed or own <= known):
            swapped[entry.number] = (
                f"is listed as {entry.tasks[0]!r:.100}, but its rows say {text!r:.100}"
            )
    refuse_episodes(
        root,
        f"the rows' task is not that of {info.episodes_table}",
        swapped,
        "A merge can leave that. Name the original datasets instead, or set the right tasks "
        f"with {SET_TASKS}.",
    )
