"""Finding what there is to show in a folder. It is looked at afresh for each request."""

from __future__ import annotations

from contextlib import suppress
from pathlib import Path

from oneiro.data.steps.folder import RECORDS_FOLDER, RecordsFolder, unfinished_records
from oneiro.evaluation.results import RESULT_FILE
from oneiro.evaluation.rounds import ImproveFolder, RoundFolder
from oneiro.runs.folder import RunFolder


def changed(file: Path) -> float:
    """0 for one that is not there."""
    with suppress(OSError):
        return file.stat().st_mtime
    return 0.0


class Watched:
    """Its parts have names, oldest first. A request can only look a name up, never make a path."""

    def __init__(self, path: Path) -> None:
        self.path = path.resolve()
        self.improve = ImproveFolder(self.path)

    def trainings(self) -> dict[str, RunFolder]:
        runs = {"Training": RunFolder(self.path)}
        runs |= {name: folder.train for name, folder in self._rounds().items()}
        return {name: run for name, run in runs.items() if self.holds(run.path) and run.exists()}

    def results(self) -> dict[str, Path]:
        files = {name: folder / RESULT_FILE for name, folder in self.evaluations().items()}
        return {name: file for name, file in files.items() if self.holds(file) and file.is_file()}

    def training_of(self, result: Path) -> Path | None:
        """The run that holds this result. A round's result brings its own budgets."""
        run = RunFolder(self.path)
        return self.path if run.exists() and result.is_relative_to(run.evaluations) else None

    def records(self) -> dict[str, RecordsFolder]:
        """An evaluation's records keep their name when they move into its finished folder."""
        places = [("Episodes", self.path)]
        for name, folder in self.evaluations().items():
            places += [(name, folder / RECORDS_FOLDER), (name, unfinished_records(folder))]
        folders = [(name, RecordsFolder(path)) for name, path in places if self.holds(path)]
        return {name: records for name, records in folders if records.exists()}

    def holds(self, path: Path) -> bool:
        """False where a link leads out of the folder."""
        try:
            target = path.resolve()
        except (OSError, RuntimeError):  # Links that form a loop.
            return False
        return any(map(target.is_relative_to, (self.path, unfinished_records(self.path))))

    def _rounds(self) -> dict[str, RoundFolder]:
        numbers = sorted(int(p.name) for p in self.improve.rounds.glob("*") if p.name.isdecimal())
        return {f"Round {number}": self.improve.round(number) for number in numbers}

    def evaluations(self) -> dict[str, Path]:
        """Where one is, or is about to be."""
        saved = RunFolder(self.path).evaluations
        running = unfinished_records(saved / "*").name
        before, _, after = running.partition("*")
        names = {path.name[len(before) : -len(after)] for path in saved.glob(running)}
        names |= {path.name for path in saved.glob("[!.]*")}
        return (
            {"Evaluation": self.path}
            | {f"Evaluation {name}": saved / name for name in sorted(names) if name}
            | {name: folder.evaluation for name, folder in self._rounds().items()}
            | {"Final evaluation": self.improve.final}
        )
