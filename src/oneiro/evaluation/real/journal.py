"""The outcomes of an evaluation that is under way, so that a failure costs no finished episode."""

from __future__ import annotations

import hashlib
import json
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from oneiro.core.files import beside, read_document, write_document
from oneiro.core.records import to_plain
from oneiro.evaluation.real.pooling import Outcome

SECONDS_BETWEEN_WRITES = 5


@dataclass(frozen=True)
class Pages:
    pages: dict[str, dict[str, Outcome]]
    """For each policy under one protocol, the outcomes by scene number."""
    players: dict[str, dict[str, Any]] = field(default_factory=dict)
    """For each page, how its policy was set up. The same weights can play in several ways."""
    request: dict[str, Any] | None = None
    """Of the command that wrote last."""


class Journal:
    """It lies beside `out`, which appears only once it is whole. Without `out` it is not stored."""

    def __init__(self, out: Path | None, resume: bool = False) -> None:
        self.path = out and beside(out, "unfinished.json")
        stored = Pages({})
        if resume and self.path and self.path.is_file():
            stored = read_document(self.path, "unfinished-evaluation", Pages)
        self._pages, self._players, self.request = stored.pages, stored.players, stored.request
        self._written = time.monotonic()

    def begin(self, request: dict[str, Any], overwrite: bool) -> None:
        """An overwrite is stored at once, or `--resume` would go back to what it replaces."""
        self.request = request
        if overwrite:
            self._write()

    def page(self, player: dict[str, Any], *decisive: object) -> dict[str, Outcome]:
        """The outcomes so far under everything that decides them. Add to it, then `save`."""
        text = json.dumps(to_plain(decisive), sort_keys=True)
        key = hashlib.sha256(text.encode()).hexdigest()[:16]
        if self._players.get(key, player) != player:
            self._pages[key] = {}
        self._players[key] = player
        return self._pages.setdefault(key, {})

    @property
    def outcomes(self) -> list[Outcome]:
        return [outcome for page in self._pages.values() for outcome in page.values()]

    def save(self, now: bool = False) -> None:
        due = now or time.monotonic() > self._written + SECONDS_BETWEEN_WRITES
        if due and any(self._pages.values()):
            self._write()

    def discard(self) -> None:
        if self.path:
            self.path.unlink(missing_ok=True)

    def _write(self) -> None:
        if self.path:
            pages = Pages(self._pages, self._players, self.request)
            write_document(self.path, "unfinished-evaluation", pages)
            self._written = time.monotonic()
