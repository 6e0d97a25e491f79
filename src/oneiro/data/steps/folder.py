"""A folder of step records: its files, and reading them while they grow."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from oneiro.core.errors import OneiroError
from oneiro.core.files import beside, check_stamp, read_document
from oneiro.core.parsing import parse_json

RECORDS_FILE, EPISODE_FILE, STEPS_FILE = "records.json", "episode.json", "steps.jsonl"
PAGE_BYTES = 2**20
RECORDS_FOLDER = "records"

Source = Literal["served", "evaluated"]
Outcome = Literal["success", "failure", "cancelled", "abandoned", "lost"]


@dataclass(frozen=True)
class RecordsHeader:
    source: Source


@dataclass(frozen=True, kw_only=True)
class EpisodeRecord:
    env: str
    label: str
    """Who played it, such as `session 3` or `baseline, scene 0`."""
    instruction: str
    cameras: tuple[str, ...]
    state_names: tuple[str, ...]
    action_names: tuple[str, ...]
    began: float
    """Seconds since 1970."""
    outcome: Outcome | None = None
    """This and the rest are set when the episode ends."""
    reason: str = ""
    steps: int = 0
    video: str | None = None
    size: int = 0
    """Bytes on disk."""


def unfinished_records(evaluation: Path) -> Path:
    """Where an evaluation's records are while it runs."""
    return beside(evaluation, f"{RECORDS_FOLDER}.partial")


class RecordsFolder:
    def __init__(self, path: Path) -> None:
        self.path = path

    def exists(self) -> bool:
        return (self.path / RECORDS_FILE).is_file()

    def source(self) -> Source:
        return read_document(self.path / RECORDS_FILE, "records", RecordsHeader).source

    def numbers(self) -> list[int]:
        names = (entry.name for entry in self.path.iterdir())
        return sorted(int(name) for name in names if name.isascii() and name.isdecimal())

    def episode(self, number: int) -> Path:
        return self.path / f"{number:06d}"

    def read_episode(self, number: int) -> EpisodeRecord:
        return read_document(self.episode(number) / EPISODE_FILE, "episode-record", EpisodeRecord)

    def read_steps(self, number: int, offset: int = 0) -> tuple[list[dict[str, Any]], int]:
        """The whole lines within a page of `offset`, and the offset that follows them."""
        path = self.episode(number) / STEPS_FILE
        if not path.is_file():
            return [], offset
        with path.open("rb") as file:
            file.seek(offset)
            *lines, _unfinished = file.read(PAGE_BYTES).split(b"\n")
        try:
            steps = [dict(parse_json(line.decode())) for line in lines]
        except (ValueError, TypeError):
            raise OneiroError(f"{path} is damaged. Delete its episode's folder.") from None
        for step in steps:
            check_stamp(step, "step", path)
        return steps, offset + sum(len(line) + 1 for line in lines)
