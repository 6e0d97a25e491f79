"""A run's metrics, as JSON Lines, for TensorBoard, and for Weights & Biases if it was asked for."""

from __future__ import annotations

import json
import time
from typing import Any

from oneiro.core.files import format_stamp, write_bytes
from oneiro.core.ownership import note_written
from oneiro.core.space import writing
from oneiro.runs.folder import RunFolder
from oneiro.training.tracking import track


class MetricLog:
    """Opening the log forgets iterations from `first_iteration` on: they are about to be redone.

    Nothing waits in a buffer. TensorBoard's own writer has a thread, which a full disk kills.
    """

    def __init__(self, run: RunFolder, first_iteration: int) -> None:
        from tensorboard.compat.proto.event_pb2 import SessionLog

        self._folder, self._metrics = run.path, run.metrics
        self.rows = [row for row in run.read_metrics() if row["iteration"] < first_iteration]
        self._rewrite()
        # TensorBoard reads the files in the order of their names.
        seconds, rest = divmod(time.time_ns(), 10**9)
        self._board = run.tensorboard / f"events.out.tfevents.{seconds}.{rest:09d}"
        with writing(self._board):
            note_written(self._board)
        self._add_event(first_iteration, file_version="brain.Event:2")
        self._add_event(first_iteration, session_log=SessionLog(status=SessionLog.START))
        for row in self.rows:  # A resumed command is a new run there.
            metrics = {name: value for name, value in row.items() if "/" in name}
            track(self._folder, "iteration", row["iteration"], metrics)

    def add(self, iteration: int, metrics: dict[str, Any]) -> None:
        self.rows.append(format_stamp("metrics") | {"iteration": iteration} | metrics)
        with writing(self._metrics), self._metrics.open("a", encoding="utf-8") as file:
            file.write(json.dumps(self.rows[-1]) + "\n")
        self._add_scalars(iteration, metrics)

    def amend(self, metrics: dict[str, Any]) -> None:
        """Add these to the last iteration's."""
        self.rows[-1] |= metrics
        self._rewrite()
        self._add_scalars(self.rows[-1]["iteration"], metrics)

    def _rewrite(self) -> None:
        write_bytes(self._metrics, "".join(json.dumps(row) + "\n" for row in self.rows).encode())

    def _add_scalars(self, step: int, metrics: dict[str, Any]) -> None:
        values = [{"tag": name, "simple_value": value} for name, value in metrics.items()]
        self._add_event(step, summary={"value": values})
        track(self._folder, "iteration", step, metrics)

    def _add_event(self, step: int, **content: Any) -> None:
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.summary.writer.record_writer import RecordWriter

        event = Event(wall_time=time.time(), step=step, **content)
        with writing(self._board):
            self._board.parent.mkdir(exist_ok=True)
            with self._board.open("ab") as file:
                RecordWriter(file).write(event.SerializeToString())
