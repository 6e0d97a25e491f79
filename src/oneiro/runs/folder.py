"""The folder that a training run leaves behind."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

from oneiro.core.errors import OneiroError
from oneiro.core.files import (
    check_stamp,
    read_document,
    read_text,
    remove,
    what_is_missing,
    write_document,
)
from oneiro.core.ownership import RECORD, begin_record, own_files, require_own
from oneiro.core.parsing import parse_json
from oneiro.runs.resume import check_own_output, foreign_output, require_same

RUN_FILE = "run.json"


@dataclass(frozen=True)
class RunRecord:
    settings: dict[str, Any]
    """Paths are absolute, or relative to the run where they lie inside it."""
    fingerprints: dict[str, str]
    """Of the policy, the world model and the initial states."""
    device: str
    versions: dict[str, str]

    @property
    def is_residual(self) -> bool:
        return self.settings.get("method") == "residual"


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.policy = path / "policy"
        self.metrics = path / "metrics.jsonl"
        self.tensorboard = path / "tensorboard"
        self.checkpoints = path / "checkpoints"
        self.evaluations = path / "evaluations"
        self.report = path / "report.html"

    def exists(self) -> bool:
        return (self.path / RUN_FILE).is_file()

    def contents(self) -> list[Path]:
        """What is here that a run would write. Other files may share the folder."""
        ours = (self.policy, self.checkpoints, self.metrics, self.tensorboard, self.evaluations)
        return [path for path in (*ours, self.report, self.path / RUN_FILE) if path.exists()]

    def check(
        self,
        record: RunRecord,
        inputs: Iterable[Path],
        may_change: Sequence[str],
        resume: bool,
        overwrite: bool,
    ) -> None:
        """Refuses unless the run of `record` may be written here. It changes nothing."""
        if not self.exists():
            if taken := [self.path] if self.path.is_file() else self.contents():
                raise foreign_output(taken[0])
            return
        check_own_output(self.path, overwrite, resume, inputs=inputs, entries=self.contents())
        if resume:
            stored, current = (run.settings | run.fingerprints for run in (self.read(), record))
            require_same(self.path, stored, current, may_change)

    def clear(self) -> None:
        """In an order that leaves a run which can be resumed, wherever a kill stops it."""
        require_own(self.contents())
        for path in self.contents():
            remove(path)

    def read(self) -> RunRecord:
        if not self.exists():
            raise OneiroError(
                f"{self.path} is not a run: {what_is_missing(self.path, RUN_FILE)}. "
                "Give the --out of `oneiro train`."
            )
        return read_document(self.path / RUN_FILE, "run", RunRecord)

    def write(self, record: RunRecord) -> None:
        begin_record(self.path)
        write_document(self.path / RUN_FILE, "run", record)

    def portable(self, path: Path) -> Path:
        """How to store `path` so that `self.path / stored` finds it, even after the run moves."""
        path, own = path.resolve(), self.path.resolve()
        return path.relative_to(own) if path.is_relative_to(own) else path

    def read_metrics(self) -> list[dict[str, Any]]:
        if not self.metrics.is_file():
            return []
        # A killed run may leave its last line unfinished.
        *lines, _ = read_text(self.metrics).split("\n")
        rows = []
        for number, line in enumerate(lines, start=1):
            try:
                rows.append(dict(parse_json(line)))
            except (ValueError, TypeError):
                raise OneiroError(f"{self.metrics}: line {number} is damaged. Delete it.") from None
            check_stamp(rows[-1], "metrics", self.metrics)
            if type(rows[-1].get("iteration")) is not int:
                raise OneiroError(f"{self.metrics}: line {number} has no iteration. Delete it.")
        return rows

    def saved_checkpoints(self) -> list[Path]:
        # One that has been deleted may have left a user's files behind.
        folders = [
            path
            for path in self.checkpoints.glob("*/")
            if path.name.isdecimal() and (own_files(path) - {path / RECORD}) & set(path.iterdir())
        ]
        return sorted(folders, key=lambda folder: int(folder.name))

    def saved_evaluations(self) -> list[Path]:
        return sorted(path.parent for path in self.evaluations.glob("[!.]*/result.json"))

    @contextmanager
    def new_evaluation(self) -> Iterator[Path]:
        """An empty folder that no other process is given. It goes again if it stays empty."""
        for number in count(1):
            folder = self.evaluations / f"{number:03d}"
            with suppress(FileExistsError):
                folder.mkdir(parents=True)
                break
        try:
            yield folder
        finally:
            with suppress(OSError):
                folder.rmdir()


def run_holding(policy: Path) -> RunFolder | None:
    """The run whose result or checkpoint `policy` is."""
    parent = policy.parent
    run = RunFolder(parent.parent if parent.name == "checkpoints" else parent)
    return run if run.exists() and policy.is_dir() else None
