"""The checkpoints of a fit in progress. They lie beside its output until that is whole."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from oneiro.core.errors import OneiroError
from oneiro.core.files import beside, read_document, remove, write_document
from oneiro.core.recipes import merged
from oneiro.core.records import differences

JOB_FILE = "job.json"


class OtherFitError(OneiroError):
    """The fit that was to be resumed had other settings or data."""


@dataclass(frozen=True)
class _Record:
    settings: dict[str, Any]


class Workplace:
    """`settings` must hold all that decides the result: a resumed fit is compared by them."""

    optional: tuple[str, ...] = ()
    """A fit that does not name one of these goes on with any value of it."""

    def __init__(self, out: Path, settings: dict[str, Any]) -> None:
        self.out, self.work, self._settings = out, beside(out, "fitting"), settings

    @property
    def begun(self) -> bool:
        names = {path.name for path in self.work.glob("[!.]*")}
        return names > {JOB_FILE}

    def open(self, resume: bool, overwrite: bool) -> None:
        """Starting again removes the checkpoints. Folders stay: they record their purpose."""
        if self.begun and resume:
            self._require_same(self._earlier())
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

    def began_before(self, setting: str) -> bool:
        """Whether the open fit is from a release that lacked this setting."""
        return setting not in self._earlier()

    def discard(self) -> None:
        remove(self.work)

    def _earlier(self) -> dict[str, Any]:
        return read_document(self.work / JOB_FILE, "fitting", _Record).settings

    def _changed_from(self, earlier: dict[str, Any]) -> list[str]:
        """An optional setting, or one that a table has gained since, takes its present value."""
        present = {
            key: value
            for key, value in self._settings.items()
            if key in self.optional or isinstance(earlier.get(key), dict)
        }
        return differences(merged(present, earlier), self._settings)

    def _require_same(self, earlier: dict[str, Any]) -> None:
        if changed := self._changed_from(earlier):
            raise OtherFitError(
                f"The fit of {self.out} had other settings or data ({'; '.join(changed[:4])}). "
                "Repeat those, or pass --overwrite to start again."
            )
