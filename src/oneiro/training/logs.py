"""A run's metrics, as JSON Lines and for TensorBoard."""

from __future__ import annotations

import json
from typing import Any

from oneiro.core.files import format_stamp, write_bytes
from oneiro.training.run_folder import RunFolder


class MetricLog:
    """Opening the log forgets iterations from `first_iteration` on: they are about to be redone."""

    def __init__(self, run: RunFolder, first_iteration: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self.rows = [row for row in run.read_metrics() if row["iteration"] < first_iteration]
        write_bytes(run.metrics, "".join(json.dumps(row) + "\n" for row in self.rows).encode())
        self._file = run.metrics.open("a", encoding="utf-8")
        self._board = SummaryWriter(str(run.tensorboard), purge_step=first_iteration, flush_secs=10)

    def add(self, iteration: int, metrics: dict[str, Any]) -> None:
        self.rows.append(format_stamp("metrics") | {"iteration": iteration} | metrics)
        self._file.write(json.dumps(self.rows[-1]) + "\n")
        self._file.flush()
        for name, value in metrics.items():
            self._board.add_scalar(name, value, iteration)

    def close(self) -> None:
        self._file.close()
        self._board.close()
