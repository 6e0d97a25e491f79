"""LeRobot datasets as other people's tools leave them, written without Oneiro's writer.

Each frame shows its recording and its step, and each action repeats them.
"""

import json
from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from scenes import SIDE, counters, picture

from oneiro.data.dataset import Dataset
from oneiro.data.media import encode_video

FPS, CAMERA = 10, "observation.images.top"
TASKS = ("push the dot", "pull the dot", "lift the dot")
COUNTERS = ("frame_index", "episode_index", "index", "task_index")
V3_PATHS = {
    "data_path": "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet",
    "video_path": "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4",
}
V2_PATHS = {
    "data_path": "data/chunk-{episode_chunk:03d}/episode_{episode_index:06d}.parquet",
    "video_path": "videos/chunk-{episode_chunk:03d}/{video_key}/episode_{episode_index:06d}.mp4",
}


@dataclass
class Take:
    """An episode: the steps that are left of a recording, and where its frames lie."""

    source: int
    steps: list[int]
    video: int
    start: int
    end: int
    rows: dict = field(default_factory=dict)
    """Columns to store in place of the true ones."""
    listed: dict = field(default_factory=dict)
    """The same for the table of episodes."""

    @property
    def task(self):
        return TASKS[self.source % len(TASKS)]


@dataclass
class Recording:
    takes: list[Take]
    videos: list[list[tuple[int, int]]]
    """Each file's frames, as their recording and step."""
    tasks: list[tuple[int, str]] = field(default_factory=lambda: list(enumerate(TASKS)))
    info: dict = field(default_factory=dict)
    table_order: list[int] | None = None

    def truth(self):
        return [[(take.source, step) for step in take.steps] for take in self.takes]

    def save(self, root, version="v3.0"):
        listed, tables = [], []
        for number, take in enumerate(self.takes):
            first = sum(map(len, tables))
            tables.append(_rows(take, number, first))
            row = {"episode_index": number, "tasks": [take.task], "length": len(take.steps)}
            if version == "v3.0":
                row |= _places(take, number, first)
            listed.append(row | take.listed)
        listed = [listed[row] for row in self.table_order or range(len(listed))]
        (self._save_v3 if version == "v3.0" else self._save_v2)(root, tables, listed)
        features = {
            CAMERA: _feature("video", [SIDE, SIDE, 3], ["height", "width", "channels"]),
            "observation.state": _feature("float32", [2]),
            "action": _feature("float32", [2]),
            "next.success": _feature("bool", [1]),
            "timestamp": _feature("float32", [1]),
        } | {name: _feature("int64", [1]) for name in COUNTERS}
        features[CAMERA]["info"] = {"video.fps": FPS, "video.codec": "h264"}
        info = {
            "codebase_version": version, "robot_type": "dots", "fps": FPS, "chunks_size": 1000,
            "total_episodes": len(tables), "total_frames": sum(map(len, tables)),
            "total_tasks": len(self.tasks), "features": features,
        } | (V3_PATHS if version == "v3.0" else V2_PATHS)  # fmt: skip
        _write(root / "meta/info.json", json.dumps(info | self.info).encode())
        return root

    def _save_v3(self, root, tables, listed):
        for file in range(0, len(tables), 2):
            rows = pa.concat_tables(tables[file : file + 2])
            _write(root / f"data/chunk-000/file-{file // 2:03d}.parquet", rows)
        for file, frames in enumerate(self.videos):
            _write(root / f"videos/{CAMERA}/chunk-000/file-{file:03d}.mp4", _video(frames))
        _write(root / "meta/episodes/chunk-000/file-000.parquet", pa.Table.from_pylist(listed))
        pandas = {"index_columns": ["task"], "column_indexes": [], "columns": []}
        for name, kind in (("task_index", "int64"), ("task", "object")):
            types = {"pandas_type": kind, "numpy_type": kind, "metadata": None}
            pandas["columns"].append({"name": name, "field_name": name} | types)
        tasks = [{"task_index": index, "task": text} for index, text in self.tasks]
        table = pa.Table.from_pylist(tasks, metadata={"pandas": json.dumps(pandas)})
        _write(root / "meta/tasks.parquet", table)
        statistics = dict.fromkeys(("min", "max", "mean", "std"), (1.0, 1.0)) | {"count": [1]}
        _write(root / "meta/stats.json", json.dumps({"action": statistics}).encode())

    def _save_v2(self, root, tables, listed):
        for number, (take, rows) in enumerate(zip(self.takes, tables, strict=True)):
            _write(root / f"data/chunk-000/episode_{number:06d}.parquet", rows)
            own = [frame for frame in self.videos[take.video] if frame[0] == take.source]
            _write(root / f"videos/chunk-000/{CAMERA}/episode_{number:06d}.mp4", _video(own))
        tasks = [{"task_index": index, "task": text} for index, text in self.tasks]
        for name, lines in (("episodes", listed), ("tasks", tasks)):
            _write(root / f"meta/{name}.jsonl", "\n".join(map(json.dumps, lines)).encode())


def _feature(dtype, shape, names=None):
    return {"dtype": dtype, "shape": shape, "names": names}


def _rows(take, number, first):
    steps, vector = np.array(take.steps), pa.list_(pa.float32(), 2)
    columns = {
        "observation.state": [[0, 0] for _ in steps],
        "action": [[take.source / 64, step / 64] for step in steps],
        "next.success": (steps == steps[-1]) & (take.source % 2 == 1),
        "timestamp": steps / FPS,
        "frame_index": np.arange(len(steps)),
        "episode_index": np.full(len(steps), number),
        "index": first + np.arange(len(steps)),
        "task_index": np.full(len(steps), TASKS.index(take.task)),
    } | take.rows
    types = {"observation.state": vector, "action": vector, "timestamp": pa.float32()}
    return pa.table({n: pa.array(np.asarray(v).tolist(), types.get(n)) for n, v in columns.items()})


def _places(take, number, first):
    return {
        "dataset_from_index": first,
        "dataset_to_index": first + len(take.steps),
        "data/chunk_index": 0,
        "data/file_index": number // 2,
        "meta/episodes/chunk_index": 0,
        "meta/episodes/file_index": 0,
        f"videos/{CAMERA}/chunk_index": 0,
        f"videos/{CAMERA}/file_index": take.video,
        f"videos/{CAMERA}/from_timestamp": take.start / FPS,
        f"videos/{CAMERA}/to_timestamp": take.end / FPS,
    }


def _video(frames):
    return encode_video((picture(0, 0, *frame) for frame in frames), FPS, "dataset")


def _write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, bytes):
        path.write_bytes(content)
    else:
        pq.write_table(content, path)


def recording(first, lengths):
    """Whole episodes, one after another in one video."""
    takes, frames = [], []
    for source, length in enumerate(lengths, start=first):
        takes.append(Take(source, list(range(length)), 0, len(frames), len(frames) + length))
        frames += [(source, step) for step in range(length)]
    return Recording(takes, [frames])


def shown(root):
    """For each row of each episode, the recording and the step that its frame shows."""
    dataset = Dataset(root)
    return [[counters(views[0]) for views in e.frames] for e in dataset.stream(range(len(dataset)))]


def edit_info(root, change):
    info = json.loads((root / "meta/info.json").read_text())
    change(info)
    (root / "meta/info.json").write_text(json.dumps(info))
    return root


def edit_rows(root, change):
    for path in root.glob("data/*/*.parquet"):
        pq.write_table(change(pq.read_table(path)), path)
    return root


def edited_at_random(chance):
    """Two recordings, merged, trimmed, thinned, pruned and renumbered, with nothing amiss."""
    data, other = (recording(first, chance.integers(7, 13, 3).tolist()) for first in (0, 3))
    if chance.random() < 0.5:
        offset = len(data.videos[0])
        data.takes += [replace(t, start=t.start + offset, end=t.end + offset) for t in other.takes]
        data.videos[0] += other.videos[0]
    else:
        data.takes += [replace(take, video=1) for take in other.takes]
        data.videos += other.videos
    stride, ends_at_last_frame = int(chance.choice([1, 1, 2])), chance.random() < 0.4
    for take in data.takes:
        head, tail, middle = chance.integers(0, 3, 3).tolist()
        take.steps = take.steps[head : len(take.steps) - tail : stride]
        if middle and len(take.steps) > 2:
            del take.steps[1]
        take.end -= ends_at_last_frame
    data.info["fps"] = FPS // stride if chance.random() < 0.5 else FPS
    data.takes = [data.takes[n] for n in chance.permutation(6)[: chance.integers(4, 7)]]
    return data


def _shared_clip(data, number):
    take, other = data.takes[number], data.takes[number - 1]
    take.video, take.start = other.video, other.start + 1
    take.end = other.end + 1
    return rf"clips overlap in episodes [\d, ]*\b{number - 1}, {number}\b"


def _lost_frame(data, number):
    """The video lacks the frame of the episode's last row, and every later one of its clip."""
    take = data.takes[number]
    frames = data.videos[take.video]
    kept = [frame for frame in frames if frame[0] != take.source or frame[1] < take.steps[-1]]
    for other in data.takes:
        if other.video == take.video and other.start > take.start:
            other.start -= len(frames) - len(kept)
            other.end -= len(frames) - len(kept)
    last = take.start + take.steps[-1]
    # Were the next recording's episode deleted, nothing would show whose frame comes next.
    followed = any(other.video == take.video and other.start == last for other in data.takes)
    take.end = last if followed or last == len(kept) else last - 1
    data.videos[take.video] = kept
    return rf"only \d+ of {len(take.steps)} frames.*If (it|the camera) lost frames"


def _clip_past_the_video(data, number):
    data.takes[number].start += 500
    data.takes[number].end += 500
    return rf"has no frame at .*episode {number}, camera"


def _running_timestamps(data, number):
    take = data.takes[number]
    take.rows["timestamp"] = (np.array(take.steps) + 13) / FPS
    return rf"beyond their video clip in episode {number}\."


def _reset_timestamps(data, number):
    data.takes[number].rows["timestamp"] = np.zeros(len(data.takes[number].steps))
    return rf"timestamps do not rise from 0 in episode {number}\."


def _repeated_number(data, number):
    data.takes[number].listed["episode_index"] = number - 1
    return rf"repeats a number in episode {number - 1}\."


def _gap(data, number):
    data.takes[number].listed["episode_index"] = 99
    return rf"lacks episode {number}\."


def _stale_total(data, number):
    data.info["total_episodes"] = number
    return rf"counts {number} episodes, but .* also has episodes? {number}\b"


def _unsorted_table(data, number):
    order = list(range(len(data.takes)))
    order[number - 1], order[number] = number, number - 1
    data.table_order = order
    return rf"out of order in episodes {number - 1}, {number}\."


def _stale_rows(data, number):
    data.takes[number].rows["episode_index"] = [99] * len(data.takes[number].steps)
    return rf"rows disagree with .* in episode {number}\. .* has 0 rows"


def _stale_length(data, number):
    data.takes[number].listed["length"] = 40
    return rf"rows disagree with .* in episode {number}\. .* instead of 40"


def _stale_task(data, number):
    take = data.takes[number]
    take.rows["task_index"] = [(take.source + 1) % len(TASKS)] * len(take.steps)
    return rf"rows' task is not that of .* in episode {number}\."


def _second_task(data, number):
    take = data.takes[number]
    later = np.arange(len(take.steps)) > 0
    take.rows["task_index"] = (take.source + later) % len(TASKS)
    return rf"task changes midway in episode {number}\. .* in row 1\."


def _ambiguous_task(data, number):
    data.tasks.append((TASKS.index(data.takes[number].task), "wave"))
    return rf"does not give one task in episodes? [\d, ]*\b{number}\b"


FAULTS = {
    "shared clip": _shared_clip,
    "lost frame": _lost_frame,
    "clip past the video": _clip_past_the_video,
    "running timestamps": _running_timestamps,
    "reset timestamps": _reset_timestamps,
    "repeated number": _repeated_number,
    "gap": _gap,
    "stale total": _stale_total,
    "unsorted table": _unsorted_table,
    "stale rows": _stale_rows,
    "stale length": _stale_length,
    "stale task": _stale_task,
    "second task": _second_task,
    "ambiguous task": _ambiguous_task,
}


def spoil(data, fault, chance):
    """Returns a pattern of the refusal that names the cause."""
    return FAULTS[fault](data, int(chance.integers(1, len(data.takes))))
