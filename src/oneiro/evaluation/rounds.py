"""The folder that `improve` leaves behind, and its record of each round."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import count, takewhile
from pathlib import Path
from typing import Any, Literal

from oneiro.core.files import read_document
from oneiro.evaluation.results import BudgetCheck, Verdict
from oneiro.training.run_folder import RunFolder

IMPROVE_FILE = "improve.json"


@dataclass(frozen=True)
class ImproveRecord:
    settings: dict[str, Any]
    """With every stage's defaults filled in."""
    inputs: dict[str, Any]
    """What the policy, the first world and the datasets are known by, since they may move."""
    device: str


@dataclass(frozen=True)
class Rate:
    success: float
    interval: tuple[float, ...]
    episodes: int
    unsafe: float | None = None
    """None where violations are not reported."""
    safe_success: float | None = None


@dataclass(frozen=True, kw_only=True)
class Round:
    number: int
    recorded_episodes: int
    real_episodes: int
    """Those, and all that were measured."""
    audit: Literal["trusted", "failed", "too few episodes"] | None = None
    candidate: Literal["train", "clone"] | None = None
    """The stage whose policy was measured."""
    imagined: Rate | None = None
    measured: Rate | None = None
    measured_before: Rate | None = None
    """The policy that had been kept so far, on the same scenes."""
    verdict: Verdict | None = None
    less_safe: bool = False
    safety_budgets: dict[str, BudgetCheck] = field(default_factory=dict)
    safety_budgets_before: dict[str, BudgetCheck] = field(default_factory=dict)
    promoted: bool = False
    reason: str
    warnings: tuple[str, ...] = ()


def budgets_of_kept(rounds: Sequence[Round]) -> dict[str, BudgetCheck]:
    """The latest measurement of the policy that is kept. Taking the best of them would flatter."""
    for found in reversed(rounds):
        if found.measured:
            return found.safety_budgets if found.promoted else found.safety_budgets_before
    return {}


class RoundFolder:
    def __init__(self, path: Path) -> None:
        self.episodes, self.clone, self.world = path / "episodes", path / "clone", path / "world"
        self.audit, self.evaluation = path / "audit", path / "evaluation"
        self.train, self.record = RunFolder(path / "train"), path / "round.json"

    def policy_of(self, stage: str | None) -> Path:
        return self.clone if stage == "clone" else self.train.policy


class ImproveFolder:
    def __init__(self, path: Path) -> None:
        self.path, self.record = path, path / IMPROVE_FILE
        self.policy, self.report = path / "policy", path / "report.html"
        self.rounds, self.latents = path / "rounds", path / "latents"

    def exists(self) -> bool:
        return self.record.is_file()

    def entries(self) -> list[Path]:
        """All that it writes, with its own document first."""
        return [self.record, self.policy, self.report, self.rounds, self.latents]

    def read(self) -> ImproveRecord:
        return read_document(self.record, "improve", ImproveRecord)

    def round(self, number: int) -> RoundFolder:
        return RoundFolder(self.rounds / str(number))

    def finished_rounds(self) -> list[Round]:
        records = takewhile(Path.is_file, (self.round(number).record for number in count(1)))
        return [read_document(path, "round", Round) for path in records]

    def promoted(self) -> Path | None:
        """The policy of the latest round that was promoted."""
        rounds = [found for found in self.finished_rounds() if found.promoted]
        return self.round(rounds[-1].number).policy_of(rounds[-1].candidate) if rounds else None
