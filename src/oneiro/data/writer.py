"""Appending episodes to a LeRobot v3.0 dataset that stays whole at every moment."""

from __future__ import annotations

import json
from collections import deque
from concurrent.futures import Future
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa

from oneiro.core.files import remove, write_bytes, write_document, write_json
from oneiro.core.interrupts import deferred_interrupt
from oneiro.core.ownership import begin_record
from oneiro.core.pools import worker_pool
from oneiro.data import layout
from oneiro.data.dataset import Dataset
from oneiro.data.episode import Episode
from oneiro.data.shards import REWARD, ShardPlace, describe_features, encode_shard, parquet_bytes
from oneiro.data.statistics import dataset_statistics

# What `info.json` is called while its dataset is being replaced.
REPLACED_INFO = "meta/.replaced.partial"

# LeRobot reads the task text from the pandas index. Without this, every task reads as a number.
_TASK_INDEX = {
    "index_columns": ["task"],
    "column_indexes": [],
    "columns": [
        {"name": "task_index", "field_name": "task_index", "pandas_type": "int64",
         "numpy_type": "int64", "metadata": None},
        {"name": "task", "field_name": "task", "pandas_type": "unicode",
         "numpy_type": "object", "metadata": None},
    ],
}  # fmt: skip


class DatasetWriter:
    """Shards are encoded in the background, and count once `info.json` counts them."""

    def __init__(
        self, root: Path, origin: layout.Origin, video: bool, workers: int = 1, afresh: bool = False
    ) -> None:
        """With `afresh`, a dataset in `root` is replaced, but not before there are new episodes."""
        self._root, self._origin, self._video, self._workers = root, origin, video, workers
        self._next, self._afresh = ShardPlace(0, 0, 0, ()), afresh
        self._rewarded, self._written = False, origin
        if (root / layout.INFO).is_file() and not afresh:
            kept = Dataset(root)
            self._origin = self._written = kept.origin or origin
            self._rewarded = REWARD in kept.info.features
            shards = len({entry.data_path for entry in kept.entries})
            self._next = ShardPlace(shards, len(kept), kept.frames, kept.tasks)
            begin_record(root)
            self._remove_uncounted(shards)
        self._pool = worker_pool(workers)
        self._pending: deque[tuple[Future[dict[str, bytes]], ShardPlace]] = deque()

    def cover(self, episodes: list[Episode]) -> None:
        """Widen the range of actions to theirs, so that what is fitted can do as they did."""
        spec = self._origin.spec
        action = spec.action.covering(np.concatenate([episode.actions for episode in episodes]))
        self._origin = replace(self._origin, spec=replace(spec, action=action))

    def append(self, episodes: list[Episode]) -> None:
        if self._next.number == 0:  # Every file must have the first one's columns.
            self._rewarded = episodes[0].rewards is not None
        if not self._rewarded:
            episodes = [replace(episode, rewards=None) for episode in episodes]
        instructions = (episode.instruction for episode in episodes)
        place = replace(self._next, tasks=tuple(dict.fromkeys([*self._next.tasks, *instructions])))
        self._next = replace(place.past(episodes), number=place.number + 1)
        job = self._pool.submit(encode_shard, episodes, self._origin, self._video, place)
        self._pending.append((job, self._next))
        self._commit(at_most_pending=self._workers - 1)

    @deferred_interrupt()
    def close(self) -> None:
        try:
            self._commit(at_most_pending=0)
        finally:
            self._pool.shutdown(cancel_futures=True)
        if (self._root / layout.INFO).is_file():
            # Flags that a user has added cannot cover the new episodes yet.
            dataset = Dataset(self._root, use_flags=False)
            write_json(self._root / layout.STATS, dataset_statistics(dataset, self._workers))

    def _commit(self, at_most_pending: int) -> None:
        while self._pending and (
            len(self._pending) > at_most_pending or self._pending[0][0].done()
        ):
            job, totals = self._pending[0]
            files = job.result()
            if totals.number == 1:
                self._begin()
            elif self._origin != self._written:
                self._write_origin()
            for path, content in files.items():
                write_bytes(self._root / path, content)
            self._write_totals(totals)
            self._pending.popleft()

    def _begin(self) -> None:
        """A kill in here leaves the old dataset whole, or a folder that can be resumed."""
        root = self._root
        info, origin, mark = root / layout.INFO, root / layout.ORIGIN, root / REPLACED_INFO
        begin_record(root)
        if self._afresh and info.is_file():
            info.replace(mark)
        if self._afresh or mark.exists():
            for path in (root / "data", root / "videos", *root.glob("meta/*")):
                if path not in (origin, mark):
                    remove(path)
            mark.unlink(missing_ok=True)
        self._write_origin()

    def _write_origin(self) -> None:
        write_document(self._root / layout.ORIGIN, "dataset", self._origin)
        self._written = self._origin

    def _write_totals(self, totals: ShardPlace) -> None:
        tasks = pa.table(
            {"task_index": range(len(totals.tasks)), "task": totals.tasks},
            metadata={"pandas": json.dumps(_TASK_INDEX)},
        )
        write_bytes(self._root / layout.TASKS, parquet_bytes([tasks]))
        spec = self._origin.spec
        info = {
            "codebase_version": "v3.0",
            "robot_type": self._origin.env,
            "fps": int(spec.fps) if spec.fps == int(spec.fps) else spec.fps,
            "total_episodes": totals.first_episode,
            "total_frames": totals.first_frame,
            "total_tasks": len(totals.tasks),
            "chunks_size": layout.FILES_PER_CHUNK,
            "data_files_size_in_mb": 100,
            "video_files_size_in_mb": 200,
            "splits": {"train": f"0:{totals.first_episode}"},
            "data_path": layout.DATA_PATH,
            "video_path": layout.VIDEO_PATH if self._video else None,
            "features": describe_features(spec, self._video, self._rewarded),
        }
        write_json(self._root / layout.INFO, info)

    def _remove_uncounted(self, shards: int) -> None:
        """A killed writer may leave one shard's files. LeRobot would load them as data."""
        name = "chunk-{chunk_index:03d}/file-{file_index:03d}.*"
        for path in self._root.rglob(name.format(**ShardPlace(shards, 0, 0, ()).indices)):
            remove(path)
