"""Reading and checking the `meta` folder of a LeRobot v2.1 or v3.0 dataset."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from oneiro.core.errors import OneiroError, require_positive
from oneiro.core.files import read_json, read_text
from oneiro.core.interfaces import Scene
from oneiro.core.parsing import parse_json
from oneiro.core.records import from_plain
from oneiro.episodes import layout

HELD_OUT_EVERY = 10
MAX_EPISODE_FRAMES, MAX_VECTOR = 100_000, 65_536


@dataclass(frozen=True)
class Feature:
    dtype: str
    shape: tuple[int, ...]
    names: Any = None
    info: Any = None

    @property
    def size(self) -> int:
        return math.prod(self.shape)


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
            if (found := self.features.get(key)) and not least <= found.size <= MAX_VECTOR:
                raise OneiroError(
                    f"'{key}' has the shape {list(found.shape)!s:.60}, but must hold {least} to "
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
        return self.codebase_version.casefold() == "v2.1"

    @property
    def tasks_file(self) -> str:
        return layout.V2_TASKS if self.file_per_episode else layout.TASKS

    @property
    def video_keys(self) -> list[str]:
        return [key for key in self.camera_keys if self.features[key].dtype == "video"]

    def first_of(self, keys: Sequence[str]) -> str | None:
        return next((key for key in keys if key in self.features), None)

    @property
    def camera_keys(self) -> list[str]:
        def is_depth(feature: Feature) -> bool:
            info = feature.info if isinstance(feature.info, dict) else {}
            return bool(info.get("is_depth_map") or info.get("video.is_depth_map"))

        return [
            key
            for key, feature in self.features.items()
            if feature.dtype in ("image", "video") and not is_depth(feature)
        ]


class Clip(NamedTuple):
    """An episode's part of a video file."""

    path: Path
    start: float
    """In seconds."""
    frames: int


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

    @property
    def held_out(self) -> bool:
        """Every tenth scene is never trained on. Its replays are held out with it."""
        if self.reserved is not None:
            return self.reserved
        number = self.number if self.scene is None else self.scene.number
        return number % HELD_OUT_EVERY == HELD_OUT_EVERY - 1


@contextmanager
def reading(path: Path, what: str = "", whole: str = "the dataset") -> Iterator[None]:
    """Report any fault in a file of the `whole` as the user's to fix, naming the file."""
    context = f" ({what})" if what else ""
    if not path.is_file():
        raise OneiroError(f"{path} is missing{context}. Restore it, or copy {whole} again.")
    try:
        yield
    except KeyError as error:
        raise OneiroError(f"{path} lacks {error}{context}. Copy {whole} again.") from None
    except (pa.ArrowException, OSError, ValueError, TypeError, IndexError, OverflowError) as error:
        raise OneiroError(
            f"{path} is damaged{context}: {error!s:.300}. Copy {whole} again."
        ) from None


def read_info(root: Path) -> Info:
    path = root / layout.INFO
    if not path.is_file():
        raise OneiroError(
            f"{root} is not a LeRobot dataset: it has no {layout.INFO}. "
            "Give the dataset's top folder, or record one with `oneiro collect`."
        )
    content = read_json(path)
    version = str(content.get("codebase_version")).casefold()
    if version not in ("v2.1", "v3.0") or content.get("storage_format", "lerobot") != "lerobot":
        raise OneiroError(
            f"{path} says version {version}, and Oneiro reads LeRobot v2.1 and v3.0 in parquet. "
            "Convert the dataset with LeRobot's own converter."
        )
    if isinstance(features := content.get("features"), dict):
        content["features"] = {key: _known(Feature, value) for key, value in features.items()}
    return from_plain(Info, _known(Info, content), path)


def read_tasks(root: Path, info: Info) -> tuple[str, ...]:
    path = root / info.tasks_file
    with reading(path):
        if info.file_per_episode:
            by_index = {row["task_index"]: row["task"] for row in _json_lines(path)}
        else:
            columns = pq.ParquetFile(path).read().to_pydict()
            texts = columns.get("task") or columns["__index_level_0__"]
            by_index = dict(zip(columns["task_index"], texts, strict=True))
        for index, text in by_index.items():
            if type(text) not in (str, int):  # Some of LeRobot's tools leave a task its number.
                raise ValueError(f"task {index} has no text")
        return tuple(str(by_index[index]) for index in range(len(by_index)))


def read_entries(root: Path, info: Info) -> list[Entry]:
    table = layout.V2_EPISODES if info.file_per_episode else "meta/episodes"
    read = _v2_entries if info.file_per_episode else _v3_entries
    entries = {entry.number: entry for entry in read(root, info)}
    # Rows beyond the total belong to a shard whose writer was interrupted.
    for number in range(info.total_episodes):
        if number not in entries:
            raise OneiroError(
                f"{root / layout.INFO} counts {info.total_episodes} episodes, but {table} "
                f"lacks episode {number}. Copy the dataset again."
            )
    return [entries[number] for number in range(info.total_episodes)]


def _known(record: Any, table: Any) -> Any:
    """LeRobot adds keys between releases, so ignore those that we do not read."""
    names = {field.name for field in fields(record)}
    return {k: v for k, v in table.items() if k in names} if isinstance(table, dict) else table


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
    with reading(path):
        for row in _json_lines(path):
            number, length = int(row["episode_index"]), _length(row)
            indices = {"episode_chunk": number // per_chunk, "episode_index": number}
            videos = {
                key: Clip(_fill(info.video_path, indices | {"video_key": key}, root), 0.0, length)
                for key in info.video_keys
            }
            yield Entry(number, length, _fill(info.data_path, indices, root), videos)


def _v3_entries(root: Path, info: Info) -> Iterator[Entry]:
    for path in sorted(root.glob("meta/episodes/*/[!.]*.parquet")):
        with reading(path):
            file = pq.ParquetFile(path)
            wanted = [name for name in file.schema_arrow.names if not name.startswith("stats/")]
            for row in file.read(wanted).to_pylist():
                yield _v3_entry(root, info, row)


def _v3_entry(root: Path, info: Info, row: dict[str, Any]) -> Entry:
    def place(template: str | None, prefix: str, **names: str) -> Path:
        indices = {name: int(row[f"{prefix}/{name}"]) for name in ("chunk_index", "file_index")}
        return _fill(template, indices | names, root)

    def clip(key: str) -> Clip:
        start, end = float(row[f"videos/{key}/from_timestamp"]), f"videos/{key}/to_timestamp"
        # Reading past the end of a short clip would give the next episode's frames.
        held = length if row.get(end) is None else round((row[end] - start) * info.fps)
        return Clip(place(info.video_path, f"videos/{key}", video_key=key), start, held)

    number, length = row["episode_index"], _length(row)
    videos = {key: clip(key) for key in info.video_keys}
    has_scene = row.get(layout.SCENE_SEED) is not None
    scene = Scene(row[layout.SCENE_SEED], row[layout.SCENE_NUMBER]) if has_scene else None
    if scene and not all(type(part) is int and part >= 0 for part in scene):
        raise ValueError(f"episode {number}'s seed and scene must be whole numbers from 0")
    replay = bool(row.get(layout.REPLAY))
    return Entry(number, length, place(info.data_path, "data"), videos, scene, replay)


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
