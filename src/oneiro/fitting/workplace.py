"""The checkpoints of a fit in progress. They lie beside its output until that is whole."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from oneiro.core.errors import OneiroError
from oneiro.core.files import beside, read_document, remove, write_document
from oneiro.core.migrations import require_resumable
from oneiro.core.records import differences

JOB_FILE = "job.json"


class OtherFitError(OneiroError):
    """The fit that was to be resumed had other settings or data."""


@dataclass(frozen=True)
class _Record:
    settings: dict[str, Any]


def is_begun(out: Path) -> bool:
    """Whether a fit of `out` has left a checkpoint."""
    return {path.name for path in beside(out, "fitting").glob("[!.]*")} > {JOB_FILE}


def unfinished_settings(out: Path) -> dict[str, Any]:
    return read_document(beside(out, "fitting") / JOB_FILE, "fitting", _Record).settings


class Workplace:
    """`settings` must hold all that decides the result: a resumed fit is compared by them."""

    def __init__(self, out: Path, settings: dict[str, Any]) -> None:
        self.out, self.work, self._settings = out, beside(out, "fitting"), settings

    @property
    def begun(self) -> bool:
        return is_begun(self.out)

    def open(self, resume: bool, overwrite: bool) -> None:
        """Starting again removes the checkpoints. Folders stay: they record their purpose."""
        if self.begun and resume:
            self._require_same(unfinished_settings(self.out))
            return
        if self.begun and not overwrite:
            raise OneiroError(
                f"An unfinished fit of {self.out} exists. Pass --resume to continue it, or "
                "--overwrite."
            )
        # First, so that a kill in here leaves nothing that passes for a fit to resume.
        (self.work / JOB_FILE).unlink(missing_ok=True)
        for path in self.work.glob("*.*"):
            if path.is_file():
                path.unlink()
        write_document(self.work / JOB_FILE, "fitting", _Record(self._settings))

    def discard(self) -> None:
        remove(self.work)

    def _require_same(self, earlier: dict[str, Any]) -> None:
        require_resumable(earlier, self.out)
        if changed := differences(earlier, self._settings):
            raise OtherFitError(
                f"The fit of {self.out} had other settings or data ({'; '.join(changed[:4])}). "
                "Repeat those, or pass --overwrite to start again."
            )
