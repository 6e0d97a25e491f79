"""Reading and checking the `meta` folder of a LeRobot v2.0, v2.1 or v3.0 dataset."""

from __future__ import annotations

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow.parquet as pq

from oneiro.core.errors import OneiroError, require_positive
from oneiro.core.files import read_json, read_text, what_is_missing
from oneiro.core.interfaces import Scene
from oneiro.core.parsing import parse_json
from oneiro.core.records import from_known, with_known_keys
from oneiro.data import layout
from oneiro.data.faults import name_episodes, reading, refuse_episodes

VERSIONS = ("v2.0", "v2.1", "v3.0")
HELD_OUT_EVERY = 10
MAX_EPISODE_FRAMES, MAX_VECTOR = 100_000, 65_536


@dataclass(frozen=True)
class Feature:
    dtype: str
    shape: tuple[int, ...]
    names: Any = None
    info: Any = None
    video_info: Any = None
    """Where older datasets keep `info`."""

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_depth(self) -> bool:
        """Whether it is flagged so."""
        tables = [table for table in (self.info, self.video_info) if isinstance(table, dict)]
        return any(table.get("is_depth_map") or table.get("video.is_depth_map") for table in tables)

    @property
    def number_names(self) -> tuple[str, ...]:
        """One for each number of a vector, or none."""
        names = _flat_names(self.names)
        return tuple(names) if len(names) == self.size else ()


@dataclass(frozen=True)
class Info:
    fps: float
    total_episodes: int
    total_frames: int
    features: dict[str, Feature]
    data_path: str
    video_path: str | None = None
    codebase_version: str = "v3.0"
    chunks_size: int | None = None
    robot_type: Any = None

    def __post_init__(self) -> None:
        require_positive(self, "fps", "total_episodes")
        if self.file_per_episode and self.chunks_size is not None:
            require_positive(self, "chunks_size")
        for key, least in ((self.action_key, 1), (self.state_key, 0)):
            if (feature := self.features.get(key)) and not least <= feature.size <= MAX_VECTOR:
                raise OneiroError(
                    f"'{key}' has the shape {list(feature.shape)!s:.60}, but must hold {least} to "
                    f"{MAX_VECTOR:,} numbers."
                )

    @property
    def action_key(self) -> str:
        return self.first_of(layout.ACTION_KEYS) or layout.ACTION

    @property
    def state_key(self) -> str:
        return self.first_of(layout.STATE_KEYS) or layout.STATE

    @property
    def file_per_episode(self) -> bool:
        return self.codebase_version.casefold().startswith("v2.")

    @property
    def tasks_file(self) -> str:
        return layout.V2_TASKS if self.file_per_episode else layout.TASKS

    @property
    def episodes_table(self) -> str:
        return layout.V2_EPISODES if self.file_per_episode else "meta/episodes"

    @property
    def video_keys(self) -> list[str]:
        return [key for key in self.camera_keys if self.features[key].dtype == "video"]

    @property
    def violation_keys(self) -> list[str]:
        return [key for key in self.features if key.startswith(layout.VIOLATION_PREFIX)]

    def size_of(self, key: str) -> int:
        """0 for a feature that the dataset lacks."""
        return self.features[key].size if key in self.features else 0

    def first_of(self, keys: Sequence[str]) -> str | None:
        return next((key for key in keys if key in self.features), None)

    @property
    def camera_keys(self) -> list[str]:
        return [
            key
            for key, feature in self.features.items()
            if feature.dtype in ("image", "video") and not feature.is_depth
        ]


class Clip(NamedTuple):
    """An episode's part of a video file."""

    path: Path
    start: float = 0.0
    """In seconds. A row's timestamp counts from here."""
    end: float | None = None
    next_start: float = math.inf
    """Where the file's next clip begins."""


@dataclass(frozen=True)
class Entry:
    """Where an episode is stored."""

    number: int
    length: int
    data_path: Path
    videos: dict[str, Clip]
    scene: Scene | None = None
    replay: bool = False
    column: int = 0
    """Its place in an array that holds several episodes side by side."""
    reserved: bool | None = None
    """Whether it is for validation, in a dataset that makes that split itself."""
    tasks: tuple[str, ...] = ()
    """As the table of episodes lists them. The rows have the last word."""

    @property
    def held_out(self) -> bool:
        """Every tenth scene is never trained on. Its replays are held out with it."""
        if self.reserved is not None:
            return self.reserved
        number = self.number if self.scene is None else self.scene.number
        return number % HELD_OUT_EVERY == HELD_OUT_EVERY - 1


def read_info(root: Path) -> Info:
    path = root / layout.INFO
    if not path.is_file():
        raise OneiroError(
            f"{root} is not a LeRobot dataset: {what_is_missing(root, layout.INFO)}. "
            "Give the dataset's top folder, or record one with `oneiro collect`."
        )
    content = read_json(path)
    version = str(content.get("codebase_version")).casefold()
    if version not in VERSIONS or content.get("storage_format", "lerobot") != "lerobot":
        raise OneiroError(
            f"{path} says version {version}, and Oneiro reads LeRobot {', '.join(VERSIONS)} in "
            "parquet. Convert the dataset with LeRobot's own converter."
        )
    # LeRobot adds keys between releases, so those that we do not read are passed over.
    if isinstance(features := content.get("features"), dict):
        content["features"] = {key: with_known_keys(Feature, one) for key, one in features.items()}
    return from_known(Info, content, path)


def read_tasks(root: Path, info: Info) -> dict[int, list[str]]:
    """All that each task_index can mean. In a sound table that is one text."""
    path = root / info.tasks_file
    with reading(path, remedy="It must give each task's `task_index` and its text, as `task`."):
        if info.file_per_episode:
            pairs = [(row["task_index"], row["task"]) for row in _json_lines(path)]
        else:
            columns = pq.ParquetFile(path.absolute()).read().to_pydict()
            texts = columns.get("task") or columns["__index_level_0__"]
            # LeRobot v3.0 finds a task by its place in the table, whatever index stands there.
            pairs = [*zip(columns["task_index"], texts, strict=True), *enumerate(texts)]
        tasks: dict[int, list[str]] = {}
        for index, text in pairs:
            if type(text) not in (str, int):  # Some of LeRobot's tools leave a task its number.
                raise ValueError(f"task {index} has no text")
            if str(text) not in tasks.setdefault(int(index), []):
                tasks[int(index)].append(str(text))
        return tasks


def read_entries(root: Path, info: Info) -> list[Entry]:
    listed = list((_v2_entries if info.file_per_episode else _v3_entries)(root, info))
    if (root / layout.ORIGIN).is_file():  # Our writer may have been stopped before it counted them.
        listed = [entry for entry in listed if entry.number < info.total_episodes]
    _check_numbers(root, info, [entry.number for entry in listed])
    return _with_next_starts(sorted(listed, key=lambda entry: entry.number))


def _check_numbers(root: Path, info: Info, numbers: list[int]) -> None:
    table, total, counts = info.episodes_table, info.total_episodes, Counter(numbers)
    renumber = (
        "Number the episodes from 0, without gaps or repeats, in that table and in their rows, and "
        "set total_episodes to their count. After a merge, name the original datasets instead."
    )
    repeated = {n: f"is there {count} times" for n, count in counts.items() if count > 1}
    refuse_episodes(root, f"{table} repeats a number", repeated, renumber)
    # The total may be anything, so no more numbers are tried than could be there.
    if missing := [n for n in range(min(total, len(numbers) + 1)) if n not in counts]:
        raise OneiroError(
            f"{root / layout.INFO} counts {total} episodes, but {table} lacks "
            f"{name_episodes(missing)}. {renumber}"
        )
    if uncounted := [number for number in numbers if not 0 <= number < total]:
        raise OneiroError(
            f"{root / layout.INFO} counts {total} episodes, but {table} also has "
            f"{name_episodes(uncounted)}. Correct total_episodes, or take them out of that table."
        )
    if info.video_keys and not info.file_per_episode:
        refuse_episodes(
            root,
            f"{table} is out of order",
            {n: f"stands in row {row}" for row, n in enumerate(numbers) if n != row},
            "LeRobot finds a video by that row, and would show another episode's frames. Sort the "
            "table by episode_index.",
        )


def _with_next_starts(entries: list[Entry]) -> list[Entry]:
    starts = defaultdict(set)
    for entry in entries:
        for clip in entry.videos.values():
            starts[clip.path].add(clip.start)
    following = {path: dict(pairwise(sorted(own))) for path, own in starts.items()}

    def bounded(clip: Clip) -> Clip:
        return clip._replace(next_start=following[clip.path].get(clip.start, math.inf))

    return [
        replace(entry, videos={key: bounded(clip) for key, clip in entry.videos.items()})
        for entry in entries
    ]


def _flat_names(names: Any) -> list[str]:
    """From a list, from lists within a list or a table, or from a table of each name's place."""
    if isinstance(names, dict):
        if all(type(place) is int for place in names.values()):
            return sorted(names, key=names.__getitem__)
        names = [group for group in names.values() if isinstance(group, list | dict)]
    if isinstance(names, list):
        return [name for group in names for name in _flat_names(group)]
    return [] if names is None else [str(names)]


def _listed_tasks(row: dict[str, Any]) -> tuple[str, ...]:
    tasks = row.get("tasks") or []
    return tuple(map(str, tasks if isinstance(tasks, list) else [tasks]))


def _json_lines(path: Path) -> Iterator[Any]:
    # Not `splitlines`, which also breaks at characters that a task's text may hold.
    for number, line in enumerate(read_text(path).split("\n"), start=1):
        if line.strip():
            try:
                yield parse_json(line)
            except ValueError:
                raise ValueError(f"line {number} is not valid JSON") from None


def _length(row: dict[str, Any]) -> int:
    number, length = row["episode_index"], int(row["length"])
    if not 0 < length <= MAX_EPISODE_FRAMES:
        raise ValueError(f"episode {number} has {length} frames, not 1 to {MAX_EPISODE_FRAMES}")
    return length


def _v2_entries(root: Path, info: Info) -> Iterator[Entry]:
    path, per_chunk = root / layout.V2_EPISODES, info.chunks_size or layout.FILES_PER_CHUNK
    with reading(path, remedy="It must have a line of `episode_index` and `length` per episode."):
        for row in _json_lines(path):
            number, length = int(row["episode_index"]), _length(row)
            indices = {"episode_chunk": number // per_chunk, "episode_index": number}
            videos = {
                key: Clip(_fill(info.video_path, indices | {"video_key": key}, root))
                for key in info.video_keys
            }
            data_path = _fill(info.data_path, indices, root)
            yield Entry(number, length, data_path, videos, tasks=_listed_tasks(row))


def _v3_entries(root: Path, info: Info) -> Iterator[Entry]:
    for path in sorted(root.glob("meta/episodes/*/[!.]*.parquet")):
        with reading(path):
            file = pq.ParquetFile(path.absolute())
            wanted = [name for name in file.schema_arrow.names if not name.startswith("stats/")]
            for row in file.read(wanted).to_pylist():
                yield _v3_entry(root, info, row)


def _v3_entry(root: Path, info: Info, row: dict[str, Any]) -> Entry:
    def place(template: str | None, prefix: str, **names: str) -> Path:
        indices = {name: int(row[f"{prefix}/{name}"]) for name in ("chunk_index", "file_index")}
        return _fill(template, indices | names, root)

    def clip(key: str) -> Clip:
        start, end = float(row[f"videos/{key}/from_timestamp"]), f"videos/{key}/to_timestamp"
        if not 0 <= start < math.inf:
            raise ValueError(f"episode {number}'s clip of {key} begins at {start} s")
        path = place(info.video_path, f"videos/{key}", video_key=key)
        return Clip(path, start, None if row.get(end) is None else float(row[end]))

    number, length = int(row["episode_index"]), _length(row)
    videos = {key: clip(key) for key in info.video_keys}
    has_scene = row.get(layout.SCENE_SEED) is not None
    scene = Scene(row[layout.SCENE_SEED], row[layout.SCENE_NUMBER]) if has_scene else None
    if scene and not all(type(part) is int and part >= 0 for part in scene):
        raise ValueError(f"episode {number}'s seed and scene must be whole numbers from 0")
    replay = bool(row.get(layout.REPLAY))
    data_path = place(info.data_path, "data")
    return Entry(number, length, data_path, videos, scene, replay, tasks=_listed_tasks(row))


def _fill(template: str | None, values: dict[str, Any], root: Path) -> Path:
    """Fill in a path template without `str.format`, which would follow attributes."""
    filled = re.sub(
        r"\{(\w+)(?::0(\d)d)?\}",
        lambda match: str(values.get(match[1], match[0])).zfill(int(match[2] or 0)),
        template or "",
    )
    path = Path(filled)
    if not filled or "{" in filled or path.is_absolute() or ".." in path.parts:
        raise OneiroError(
            f"{root / layout.INFO}: the path template '{template}' must name a file inside the "
            f"dataset, using only {', '.join(values)}."
        )
    return root / path
