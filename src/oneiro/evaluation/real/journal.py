"""The outcomes of an evaluation that is under way, so that a failure costs no finished episode."""

from __future__ import annotations

import hashlib
import json
import time
from dataclasses import dataclass
from pathlib import Path

from oneiro.core.files import beside, read_document, write_document
from oneiro.core.records import to_plain
from oneiro.evaluation.real.pooling import Outcome

SECONDS_BETWEEN_WRITES = 5


@dataclass(frozen=True)
class Pages:
    pages: dict[str, dict[str, Outcome]]
    """For each policy under one protocol, the outcomes by scene number."""


class Journal:
    """It lies beside `out`, which appears only once it is whole. Without `out` it is not stored."""

    def __init__(self, out: Path | None, resume: bool = False) -> None:
        self.path = out and beside(out, "unfinished.json")
        self._pages: dict[str, dict[str, Outcome]] = {}
        self._written = time.monotonic()
        if resume and self.path and self.path.is_file():
            self._pages = read_document(self.path, "unfinished-evaluation", Pages).pages

    def page(self, *decisive: object) -> dict[str, Outcome]:
        """The outcomes so far under everything that decides them. Add to it, then `save`."""
        key = json.dumps(to_plain(decisive), sort_keys=True)
        return self._pages.setdefault(hashlib.sha256(key.encode()).hexdigest()[:16], {})

    @property
    def outcomes(self) -> list[Outcome]:
        return [outcome for page in self._pages.values() for outcome in page.values()]

    def save(self, now: bool = False) -> None:
        due = now or time.monotonic() > self._written + SECONDS_BETWEEN_WRITES
        if self.path and due and any(self._pages.values()):
            write_document(self.path, "unfinished-evaluation", Pages(self._pages))
            self._written = time.monotonic()

    def discard(self) -> None:
        if self.path:
            self.path.unlink(missing_ok=True)
