"""The checkpoints of a fit in progress. They lie beside its output until that is whole."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from oneiro.core.files import beside, is_vacant, read_document, remove, write_document
from oneiro.runs.resume import check_own_output, require_same, without

JOB_FILE = "job.json"


@dataclass(frozen=True)
class _Record:
    settings: dict[str, Any]


def is_begun(out: Path) -> bool:
    """Whether a fit of `out` has left a checkpoint."""
    return {path.name for path in beside(out, "fitting").glob("[!.]*")} > {JOB_FILE}


def is_finished(out: Path) -> bool:
    """Whether `out` holds a result, and no later fit has set out to replace it."""
    return not (is_vacant(out) or beside(out, "fitting").exists())


def unfinished_settings(out: Path) -> dict[str, Any]:
    return read_document(beside(out, "fitting") / JOB_FILE, "fitting", _Record).settings


class FitFolder:
    """`settings` must hold all that decides the result, with the inputs' fingerprints."""

    def __init__(self, out: Path, settings: dict[str, Any], may_change: Sequence[str] = ()) -> None:
        self.out, self.work = out, beside(out, "fitting")
        self.settings = without(settings, may_change)

    @property
    def begun(self) -> bool:
        return is_begun(self.out)

    def open(self, resume: bool, overwrite: bool) -> None:
        """Starting again removes the checkpoints. Folders stay: they record their purpose."""
        if self.begun:
            check_own_output(self.work, overwrite, resume)
            if resume:
                require_same(self.out, unfinished_settings(self.out), self.settings)
                return
        # First, so that a kill in here leaves nothing that passes for a fit to resume.
        (self.work / JOB_FILE).unlink(missing_ok=True)
        for path in self.work.glob("*.*"):
            if path.is_file():
                path.unlink()
        write_document(self.work / JOB_FILE, "fitting", _Record(self.settings))

    def accept_finished(self, stored: dict[str, Any]) -> None:
        """Refuses a finished output whose `stored` settings are not this fit's."""
        require_same(self.out, stored, self.settings)
        self.discard()  # What a kill left of it.

    def discard(self) -> None:
        remove(self.work)
