"""The work in progress of `fit policy`."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from oneiro.core.errors import OneiroError
from oneiro.core.files import read_document, write_document
from oneiro.core.monitor import Monitor
from oneiro.runs.fit_folder import FitFolder, is_finished, unfinished_settings
from oneiro.runs.resume import changes

# A policy's folder has its maker's layout, so this is added only for those who pass --resume.
RECEIPT_FILE = ".fitted.json"


@dataclass(frozen=True)
class _Receipt:
    settings: dict[str, Any]
    result: dict[str, Any]


class CloneJob(FitFolder):
    def __init__(
        self, out: Path, settings: dict[str, Any], resume: bool, overwrite: bool, monitor: Monitor
    ) -> None:
        super().__init__(out, settings)
        self._resume, self._overwrite, self.monitor = resume, overwrite, monitor
        self.checkpoint = self.work / "policy.safetensors"

    def finished(self) -> dict[str, Any] | None:
        """The result, if this very fit is resumed and has been done."""
        if not (self._resume and is_finished(self.out)):
            return None
        if not (self.out / RECEIPT_FILE).is_file():
            raise OneiroError(
                f"{self.out} is a finished policy, so there is nothing to resume. Pass --overwrite "
                "to fit it again, or another --out."
            )
        receipt = read_document(self.out / RECEIPT_FILE, "cloning", _Receipt)
        self.accept_finished(receipt.settings)
        self.monitor.info(f"{self.out} is already fitted.")
        return receipt.result

    def begin(self) -> None:
        """With neither flag, the same fit goes on, and another takes its place."""
        resume, monitor = self._resume, self.monitor
        if self.begun and not (resume or self._overwrite):
            if changed := changes(unfinished_settings(self.out), self.settings):
                monitor.warn(f"Starting again: the unfinished fit differs ({changed[0]}).")
            resume = not changed
        if self.begun and resume:
            monitor.info(f"Resuming the unfinished fit of {self.out}.")
        self.open(resume, overwrite=True)

    def leave_receipt(self, folder: Path, result: dict[str, Any]) -> None:
        if self._resume:
            write_document(folder / RECEIPT_FILE, "cloning", _Receipt(self.settings, result))
