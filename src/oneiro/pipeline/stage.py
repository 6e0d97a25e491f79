"""The two interfaces of a round: its stages, and the source of its real episodes."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Generic, TypeVar

import torch

from oneiro.backend.device import release_memory
from oneiro.core.monitor import Monitor
from oneiro.evaluation.results import Evaluation
from oneiro.evaluation.rounds import ImproveFolder, Round, Waiting
from oneiro.pipeline.plan import Plan
from oneiro.rollout.settings import CollectSettings

PlanT = TypeVar("PlanT", bound=Plan)


@dataclass
class RunContext(Generic[PlanT]):
    """What stays the same through all the rounds."""

    plan: PlanT
    episode_source: EpisodeSource
    run: ImproveFolder
    device: torch.device
    workers: int
    monitor: Monitor


@dataclass
class RoundState(RunContext[PlanT]):
    """What a stage is given. It leaves here what later stages and the round's record need."""

    number: int
    world: Path | None = None
    """The world model to train in. None until one is fitted, or once it is found unusable."""
    result: Round = field(init=False)
    """The round's record so far. Its `candidate` names the policy that will be measured."""

    def __post_init__(self) -> None:
        self.folder = self.run.round(self.number)
        self.episodes = self.plan.recorded[self.number - 1]
        self.kept_policy = self.run.promoted() or self.plan.policy
        self.result = Round(
            number=self.number, recorded_episodes=self.episodes, real_episodes=self.episodes,
            reason="There was no new policy to measure.",
        )  # fmt: skip

    @property
    def recorded_datasets(self) -> list[Path]:
        """Those of every round so far, with this round's last."""
        return self.episode_source.datasets(self.run, self.number)

    @property
    def given_datasets(self) -> list[Path]:
        return self.plan.given_datasets(self.run)

    @property
    def newest_policy(self) -> Path | str:
        candidate = self.result.candidate
        return self.folder.policy_of(candidate) if candidate else self.kept_policy

    def seed(self, stage: str) -> int:
        return self.plan.seed(stage, self.number)

    def begin(self, doing: str, output: Path) -> bool:
        """Announces the work that writes `output`. Returns False if that is already there."""
        if output.exists():
            return False
        release_memory()  # The stage before may have filled the GPU.
        self.monitor.stage(f"Round {self.number} of {self.plan.settings.rounds}: {doing}.")
        return True

    def update(self, **fields: Any) -> None:
        self.result = replace(self.result, **fields)

    def warn(self, message: str) -> None:
        """Shows it now, and keeps it for the report."""
        self.monitor.warn(message)
        self.update(warnings=(*self.result.warnings, message))


Stage = Callable[[RoundState[Any]], Waiting | None]
"""One step of a round. It returns None, or what a person must do before the run can go on.

A resumed round calls its stages again. So a stage writes its output whole or not at all, does
that work only if `state.begin` says to, and updates the state in either case.
"""


class EpisodeSource(ABC):
    """Where real episodes come from. One that needs a person first returns what they must do."""

    @abstractmethod
    def datasets(self, run: ImproveFolder, number: int) -> list[Path]:
        """What may be learned from in that round, with the round's own episodes last."""

    @abstractmethod
    def record(self, state: RoundState[Any], settings: CollectSettings) -> Waiting | None:
        """Gets the round's episodes of `settings.policy`."""

    @abstractmethod
    def measure(self, state: RoundState[Any]) -> Evaluation | Waiting:
        """Plays the newest policy and the kept one on the same scenes."""

    def settle(self, state: RoundState[Any]) -> None:
        """Called after the last stage. A source may store the result, so that it cannot change."""
        return
