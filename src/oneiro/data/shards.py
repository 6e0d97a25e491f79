"""Encoding some episodes as one LeRobot data file, with their videos and table rows."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from oneiro.core.spec import CAMERA_PREFIX, Spec
from oneiro.data import layout
from oneiro.data.episode import Episode
from oneiro.data.media import encode_png, encode_video

COUNTERS = ("frame_index", "episode_index", "index", "task_index")
# Parquet stores a repeated picture once, for as long as its dictionary has room.
PAGE_BYTES = 2**28
LONE_CAMERA, REWARD = "observation.image", layout.REWARD_KEYS[0]


@dataclass(frozen=True)
class ShardPlace:
    """Where a shard, or one of its episodes, falls in the dataset."""

    number: int
    first_episode: int
    first_frame: int
    tasks: tuple[str, ...]

    @property
    def indices(self) -> dict[str, int]:
        chunk, file = divmod(self.number, layout.FILES_PER_CHUNK)
        return {"chunk_index": chunk, "file_index": file}

    def past(self, episodes: list[Episode]) -> ShardPlace:
        """The place in the same shard that follows these episodes."""
        frames = self.first_frame + sum(map(len, episodes))
        return replace(self, first_episode=self.first_episode + len(episodes), first_frame=frames)


def camera_key(camera: str) -> str:
    """A name such as lerobot/pusht's `observation.image` is a whole key already."""
    return camera if camera == LONE_CAMERA else CAMERA_PREFIX + camera


def describe_features(spec: Spec, video: bool, rewarded: bool = False) -> dict[str, Any]:
    """The `features` of `info.json`. They must match the data columns exactly."""

    def feature(dtype: str, shape: list[int], names: Any = None) -> dict[str, Any]:
        return {"dtype": dtype, "shape": shape, "names": names}

    picture = feature(
        "video" if video else "image", [spec.height, spec.width, 3], ["height", "width", "channels"]
    )
    if video:
        picture["info"] = {"video.codec": "h264", "video.pix_fmt": "yuv444p", "video.fps": spec.fps}
    features = {camera_key(camera): picture for camera in spec.cameras}
    if spec.state:
        features[layout.STATE] = feature("float32", [len(spec.state)], list(spec.state))
    features[layout.ACTION] = feature("float32", [spec.action.size], list(spec.action.names))
    for flag in (layout.SUCCESS, *(layout.VIOLATION_PREFIX + name for name in spec.cost_channels)):
        features[flag] = feature("bool", [1])
    if rewarded:
        features[REWARD] = feature("float32", [1])
    features["timestamp"] = feature("float32", [1])
    return features | {counter: feature("int64", [1]) for counter in COUNTERS}


def encode_shard(
    episodes: list[Episode], origin: layout.Origin, video: bool, place: ShardPlace
) -> dict[str, bytes]:
    """The shard's files, by their paths within the dataset.

    The episodes hold one frame for every `origin.observed_every` steps.
    """
    spec, every = origin.spec, origin.observed_every
    tables, rows, own = [], [], place
    for episode in episodes:
        tables.append(_frame_table(episode, origin, video, own))
        rows.append(_episode_row(episode, spec, video, own, own.first_frame - place.first_frame))
        own = own.past([episode])
    files = {
        layout.DATA_PATH.format(**place.indices): parquet_bytes(tables),
        layout.EPISODES_PATH.format(**place.indices): parquet_bytes([pa.Table.from_pylist(rows)]),
    }
    for view, camera in enumerate(spec.cameras if video else ()):
        frames = (e.frames[step // every, view] for e in episodes for step in range(len(e)))
        path = layout.VIDEO_PATH.format(video_key=camera_key(camera), **place.indices)
        files[path] = encode_video(frames, spec.fps, "dataset")
    return files


def parquet_bytes(tables: list[pa.Table]) -> bytes:
    """One row group for each table, so that an episode can be read alone."""
    sink = pa.BufferOutputStream()
    with pq.ParquetWriter(sink, tables[0].schema, dictionary_pagesize_limit=PAGE_BYTES) as writer:
        for table in tables:
            writer.write_table(table)
    return bytes(sink.getvalue())


def _frame_table(
    episode: Episode, origin: layout.Origin, video: bool, place: ShardPlace
) -> pa.Table:
    spec, steps = origin.spec, np.arange(len(episode))
    columns: dict[str, Any] = {}
    for view, camera in enumerate(() if video else spec.cameras):
        pictures = [encode_png(frame) for frame in episode.frames[:, view]]
        columns[camera_key(camera)] = [
            {"bytes": pictures[step // origin.observed_every], "path": f"frame-{step:06d}.png"}
            for step in steps
        ]
    if spec.state:
        columns[layout.STATE] = _vectors(episode.states)
    columns[layout.ACTION] = _vectors(episode.actions)
    columns[layout.SUCCESS] = episode.success.astype(bool)
    for channel, name in enumerate(spec.cost_channels):
        columns[layout.VIOLATION_PREFIX + name] = episode.violations[:, channel].astype(bool)
    if episode.rewards is not None:
        columns[REWARD] = episode.rewards.astype(np.float32)
    columns["timestamp"] = (steps / spec.fps).astype(np.float32)
    task = place.tasks.index(episode.instruction)
    counters = (steps, place.first_episode, place.first_frame + steps, task)
    for name, value in zip(COUNTERS, counters, strict=True):
        columns[name] = np.full(len(steps), value, np.int64)
    return pa.table(columns)


def _vectors(values: np.ndarray) -> pa.Array:
    flat = pa.array(values.astype(np.float32).ravel())
    if values.shape[1] == 1:  # LeRobot stores a feature of shape [1] as a plain scalar.
        return flat
    return pa.FixedSizeListArray.from_arrays(flat, values.shape[1])


def _episode_row(
    episode: Episode, spec: Spec, video: bool, place: ShardPlace, offset: int
) -> dict[str, Any]:
    """`offset` counts the frames before it in the shard's videos."""
    row: dict[str, Any] = {
        "episode_index": place.first_episode,
        "tasks": [episode.instruction],
        "length": len(episode),
        "dataset_from_index": place.first_frame,
        "dataset_to_index": place.first_frame + len(episode),
    }
    videos = [f"videos/{camera_key(camera)}" for camera in spec.cameras] if video else []
    for prefix in ("data", "meta/episodes", *videos):
        row |= {f"{prefix}/{name}": value for name, value in place.indices.items()}
    for prefix in videos:
        row[f"{prefix}/from_timestamp"] = offset / spec.fps
        row[f"{prefix}/to_timestamp"] = (offset + len(episode)) / spec.fps
    if episode.scene is not None:
        row[layout.SCENE_SEED], row[layout.SCENE_NUMBER] = episode.scene
        row[layout.REPLAY] = episode.replay
    return row
