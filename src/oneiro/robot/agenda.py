"""Which episode comes next. The datasets alone say so, so a sitting may end at any point."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from oneiro.core.files import read_json
from oneiro.data import layout
from oneiro.data.dataset import Dataset
from oneiro.data.instructions import task_key
from oneiro.evaluation.comparison.schedule import ROLES, Schedule
from oneiro.evaluation.comparison.sequential import may_stop
from oneiro.robot.session import PLAYER, Session

AFRESH = "Lay the scene out afresh."


class Played(NamedTuple):
    task: str
    success: bool | None
    """None until its whole dataset is labelled."""
    unsafe: bool = False


@dataclass(frozen=True)
class Turn:
    role: str
    number: int
    """The episode's, in its role's dataset."""
    task: str
    prompt: str
    """It does not name a trial's policy, since whoever reads it also gives the outcome."""


def episode_count(root: Path) -> int:
    info = root / layout.INFO
    return int(read_json(info).get("total_episodes", 0)) if info.is_file() else 0


def played_in(root: Path) -> list[Played]:
    if not episode_count(root):
        return []
    dataset = Dataset(root)
    return [
        Played(
            episode.instruction,
            episode.succeeded if dataset.has_success else None,
            bool(episode.violations.any()),
        )
        for episode in dataset.stream(range(len(dataset)), ())
    ]


def set_aside_in(root: Path) -> Path:
    """The dataset for episodes that have no outcome. Nothing learns from them or counts them."""
    return root.with_name(f"{root.name}-set-aside")


def trials_are_over(schedule: Schedule, played: Mapping[str, Sequence[Played]]) -> bool:
    baseline, new = ([one.success for one in played[role]] for role in ROLES)
    if None in baseline or None in new:
        return min(len(baseline), len(new)) >= schedule.scenes
    # Every marked violation counts, since the verdict waits until all are checked for its channel.
    before, after = ([one.unsafe for one in played[role]] for role in ROLES)
    return may_stop(schedule, list(map(bool, baseline)), list(map(bool, new)), (before, after))


def next_turn(session: Session, played: Mapping[str, Sequence[Played]], task: str) -> Turn | None:
    """`task` serves a session that has none of its own, which never ends."""
    if session.schedule:
        return _next_trial(session.schedule, played)
    number = len(played[PLAYER])
    if not session.shares:
        return Turn(PLAYER, number, task, f"Episode {number + 1}: {task!r}. {AFRESH}")
    held = Counter(task_key(one.task) for one in played[PLAYER])
    missing = {own: max(0, share - held[task_key(own)]) for own, share in session.shares.items()}
    if not (left := sum(missing.values())):
        return None
    task = max(missing, key=missing.__getitem__)  # So the tasks take turns.
    prompt = f"Episode {number + 1} of {number + left}: {task!r}. {AFRESH}"
    return Turn(PLAYER, number, task, prompt)


def _next_trial(schedule: Schedule, played: Mapping[str, Sequence[Played]]) -> Turn | None:
    if trials_are_over(schedule, played):
        return None
    place, trial = next(
        (number % 2, trial)
        for number, trial in enumerate(schedule.trials)
        if trial.scene >= len(played[trial.policy])
    )
    task, laying = trial.task or "", "Lay it out as for the trial before." if place else AFRESH
    prompt = f"Scene {trial.scene}, trial {place + 1} of 2: {task!r}. {laying}"
    return Turn(trial.policy, trial.scene, task, prompt)
