"""The folder that `improve` leaves behind, and its record of each round."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import count, takewhile
from pathlib import Path
from typing import Any, Literal

from oneiro.core.files import beside, read_document, remove
from oneiro.core.ownership import note_output, note_written
from oneiro.evaluation.comparison.schedule import ROLES
from oneiro.evaluation.rates import Rate
from oneiro.evaluation.results import BudgetCheck, Evaluation, Verdict, read_evaluation
from oneiro.runs.folder import RunFolder
from oneiro.world_model.video.config import STARTS_FOLDER

IMPROVE_FILE = "improve.json"

Candidate = Literal["train", "clone", "taught"]


@dataclass(frozen=True)
class ImproveRecord:
    settings: dict[str, Any]
    """With every stage's defaults filled in."""
    inputs: dict[str, Any]
    """What the policy, the first world model and the datasets are known by, since they may move."""
    device: str


@dataclass(frozen=True)
class RoundScore:
    """What a round's record keeps of a policy's episodes."""

    success: float
    interval: tuple[float, ...]
    episodes: int
    unsafe: float | None = None
    """None where violations are not reported."""
    safe_success: float | None = None

    @classmethod
    def from_share(cls, success: float, episodes: int) -> RoundScore:
        return cls(success, Rate.from_share(success, episodes).interval, episodes)

    @classmethod
    def imagined_in(cls, row: dict[str, Any]) -> RoundScore | None:
        """From a row of a training run's metrics."""
        if "imagined/success" not in row:
            return None
        return cls.from_share(row["imagined/success"], row["imagined/episodes"])


@dataclass(frozen=True, kw_only=True)
class Round:
    number: int
    recorded_episodes: int
    real_episodes: int
    """Those, and all that were measured."""
    exploring: RoundScore | None = None
    """Measured in the recorded episodes, which have noise on their actions."""
    audit: Literal["trusted", "failed", "too few episodes"] | None = None
    candidate: Candidate | None = None
    """The stage whose policy was measured, or that records the next round's episodes."""
    imagined: RoundScore | None = None
    measured: RoundScore | None = None
    measured_before: RoundScore | None = None
    """The policy that had been kept so far, on the same scenes."""
    verdict: Verdict | None = None
    less_safe: bool = False
    safety_budgets: dict[str, BudgetCheck] = field(default_factory=dict)
    safety_budgets_before: dict[str, BudgetCheck] = field(default_factory=dict)
    training_budgets: dict[str, float] = field(default_factory=dict)
    """The run's own, or tighter where the kept policy was already safer."""
    promoted: bool = False
    reason: str
    warnings: tuple[str, ...] = ()


@dataclass(frozen=True)
class Clone:
    demonstrations: int
    """The first so many of the run's."""
    steps: int
    success: float | None
    """Measured on validation scenes. None if no demonstration succeeded."""
    episodes: int
    """Those scenes."""


@dataclass(frozen=True)
class Selection:
    clones: tuple[Clone, ...]
    """In order. The last one is the baseline, once the run has one."""


@dataclass(frozen=True)
class RecordingRequest:
    """Episodes for a person to record with one command."""

    role: str
    """`player` for episodes to learn from, and `baseline` or `new` in a trial."""
    policy: str
    dataset: str
    task: str
    episodes: int
    total: int
    """The episodes that the dataset holds afterwards."""
    command: tuple[str, ...]
    scene: int | None = None
    first: bool = True
    """Whether it is the first of its scene's two trials."""


@dataclass(frozen=True)
class Waiting:
    """What a person must do before the run can go on."""

    round: int
    stage: str
    """`rollouts` or `trials`."""
    causes: tuple[str, ...]
    record: tuple[RecordingRequest, ...]
    """In order. Those that are done are left out."""
    script: str | None
    """It runs them all."""
    label: tuple[tuple[str, ...], ...]
    """Commands."""


def episodes_spent(evaluation: Evaluation) -> int:
    """By both policies, with those that were played again to be filmed."""
    return 2 * evaluation.episodes + (evaluation.repeated_episodes or 0)


def budgets_of_kept(rounds: Sequence[Round]) -> dict[str, BudgetCheck]:
    """The latest measurement of the policy that is kept. Taking the best of them would flatter."""
    for result in reversed(rounds):
        if result.measured:
            return result.safety_budgets if result.promoted else result.safety_budgets_before
    return {}


class RoundFolder:
    def __init__(self, path: Path) -> None:
        self.episodes, self.clone, self.world = path / "episodes", path / "clone", path / "world"
        self.audit, self.evaluation = path / "audit", path / "evaluation"
        self.train, self.record = RunFolder(path / "train"), path / "round.json"
        self.student, self.student_audit = path / "student", path / "student-audit"
        self.taught = path / "taught"  # Only stored runs have one.
        self.extras = path / "extras"  # For the outputs of stages that a user adds.
        self.clips = self.evaluation / "clips.json"
        # These are for a round that a person records.
        self.accepted, self.settled = path / "rollouts.json", path / "candidate.json"
        self.exported, self.schedule = path / "exported", path / "schedule.json"

    @property
    def outputs(self) -> dict[str, tuple[Path, ...]]:
        """Each stage's own, and then those of the stages before training that rest on it."""
        student = self.student, self.student_audit
        return {
            "clone": (self.clone,),
            "fit": (self.world, self.audit, *student),
            "audit": (self.audit, self.student_audit),
            "keyframes": (self.world / STARTS_FOLDER, *student),
            "distill": student,
            "train": (self.train.policy,),
        }

    def reopen(self, stages: Sequence[str]) -> None:
        """What those stages made may have taken a night, so it is only moved aside."""
        # Training gave nothing of use, and rests on all the other stages.
        stale = [path for stage in stages if stage != "train" for path in self.outputs[stage]]
        stale += [self.train.path, self.extras]
        names = (self.record.with_name(f"earlier-{number}") for number in count(1))
        aside = next(path for path in names if not path.exists())
        aside.mkdir()
        if self.student in stale:
            self.discard_unfinished("distill")
        for path in filter(Path.exists, [*stale, self.settled, self.record]):
            (note_output if path.is_dir() else note_written)(aside / path.name)
            path.rename(aside / path.name)

    def discard_unfinished(self, stage: str) -> None:
        """What that stage has begun, and what began after it."""
        begun = {"fit": beside(self.world, "fitting"), "distill": beside(self.student, "fitting")}
        if stage in begun:
            remove(begun[stage])
        if not self.train.policy.exists():
            remove(self.train.path)

    def policy_of(self, stage: str | None) -> Path:
        return {"clone": self.clone, "taught": self.taught}.get(stage or "", self.train.policy)


class Recordings:
    """Where a person puts one round's datasets. `improve` only reads them."""

    def __init__(self, path: Path) -> None:
        self.rollouts, self.trials = path / "rollouts", {role: path / role for role in ROLES}


class ImproveFolder:
    def __init__(self, path: Path) -> None:
        self.path, self.record = path, path / IMPROVE_FILE
        self.policy, self.report = path / "policy", path / "report.html"
        self.rounds, self.latents = path / "rounds", path / "latents"
        self.recordings, self.first_exported = path / "recordings", self.rounds / "first-policy"
        self.waiting, self.script = path / "waiting.json", path / "record.sh"
        self.session = path / "session"
        self.demonstrations = self.rounds / "demonstrations"
        self.baseline, self.final = self.rounds / "baseline", self.rounds / "final"
        self.clones = self.rounds / "clones"
        self.selection = self.clones / "selection.json"

    def exists(self) -> bool:
        return self.record.is_file()

    def entries(self) -> list[Path]:
        """All that it writes, with its own document first."""
        asking = self.waiting, self.script, self.session
        return [self.record, self.policy, self.report, self.rounds, self.latents, *asking]

    def read(self) -> ImproveRecord:
        return read_document(self.record, "improve", ImproveRecord)

    def round(self, number: int) -> RoundFolder:
        return RoundFolder(self.rounds / str(number))

    def round_holding(self, policy: Path) -> RoundFolder:
        return RoundFolder(self.rounds / policy.relative_to(self.rounds).parts[0])

    def recordings_of(self, number: int) -> Recordings:
        return Recordings(self.recordings / str(number))

    def read_waiting(self) -> Waiting | None:
        return read_document(self.waiting, "waiting", Waiting) if self.waiting.is_file() else None

    def finished_rounds(self) -> list[Round]:
        records = takewhile(Path.is_file, (self.round(number).record for number in count(1)))
        return [read_document(path, "round", Round) for path in records]

    def read_clones(self) -> list[Clone]:
        if not self.selection.exists():
            return []
        return list(read_document(self.selection, "selection", Selection).clones)

    def read_final(self) -> Evaluation | None:
        return read_evaluation(self.final) if self.final.exists() else None

    def real_episodes(self) -> int:
        """Those spent on the baseline, the finished rounds and the final evaluation."""
        shown, final = self.read().settings.get("demonstrations"), self.read_final()
        spent = sum(result.real_episodes for result in self.finished_rounds())
        if clones := self.read_clones():
            spent += clones[-1].demonstrations + sum(clone.episodes for clone in clones)
        elif shown and self.demonstrations.exists():
            spent += shown["episodes"]
        return int(spent + (episodes_spent(final) if final else 0))

    def stages_to_come(self, rounds: int) -> list[str]:
        """Those that the round under way has yet to finish, before its policy is settled.

        All of them, if the last round gave no policy and so may be played again.
        """
        if fruitless := self.fruitless_round():
            return list(fruitless.outputs)
        number = len(self.finished_rounds()) + 1
        folder = self.round(number)
        if number > rounds or folder.settled.exists():
            return []
        return [name for name, paths in folder.outputs.items() if not paths[0].exists()]

    def fruitless_round(self) -> RoundFolder | None:
        """The last one, if it had no policy to measure and the next has not begun."""
        rounds = self.finished_rounds()
        if not rounds or rounds[-1].candidate:
            return None
        following = self.round(rounds[-1].number + 1)
        begun = following.accepted.exists() or following.episodes.exists()
        return None if begun else self.round(rounds[-1].number)

    def was_set_back(self) -> bool:
        """Whether the last round failed its audit or gave no policy, or is being played again."""
        rounds = self.finished_rounds()
        again = self.round(len(rounds) + 1).record.with_name("earlier-1").exists()
        return again or any(last.audit == "failed" or not last.candidate for last in rounds[-1:])

    def promoted(self) -> Path | None:
        """The policy of the latest round that was promoted."""
        rounds = [result for result in self.finished_rounds() if result.promoted]
        return self.round(rounds[-1].number).policy_of(rounds[-1].candidate) if rounds else None
