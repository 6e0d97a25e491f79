"""The work in progress of `fit policy`."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from oneiro.core.errors import OneiroError
from oneiro.core.files import is_vacant, read_document, write_document
from oneiro.core.monitor import Monitor
from oneiro.core.records import differences
from oneiro.fitting.workplace import Workplace, unfinished_settings

# A policy's folder has its maker's layout, so this is added only for those who pass --resume.
RECEIPT_FILE = ".fitted.json"


@dataclass(frozen=True)
class _Receipt:
    settings: dict[str, Any]
    result: dict[str, Any]


class CloneJob(Workplace):
    @property
    def checkpoint(self) -> Path:
        return self.work / "policy.safetensors"

    def finished(self) -> dict[str, Any] | None:
        """The result, if this very fit has been done."""
        if self.work.exists() or is_vacant(self.out):
            return None
        if not (self.out / RECEIPT_FILE).is_file():
            raise OneiroError(
                f"{self.out} is a finished policy, so there is nothing to resume. Pass --overwrite "
                "to fit it again, or another --out."
            )
        receipt = read_document(self.out / RECEIPT_FILE, "cloning", _Receipt)
        self._require_same(receipt.settings)
        self.discard()
        return receipt.result

    def begin(self, resume: bool, overwrite: bool, monitor: Monitor) -> None:
        """With neither flag, the same fit goes on, and another takes its place."""
        if self.begun and not (resume or overwrite):
            if changed := differences(unfinished_settings(self.out), self._settings):
                monitor.warn(f"Starting again: the unfinished fit differs ({changed[0]}).")
            resume = not changed
        if self.begun and resume:
            monitor.info(f"Resuming the unfinished fit of {self.out}.")
        self.open(resume, overwrite=True)

    def leave_receipt(self, folder: Path, result: dict[str, Any]) -> None:
        write_document(folder / RECEIPT_FILE, "cloning", _Receipt(self._settings, result))
