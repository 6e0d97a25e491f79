"""What the loop of rounds needs of either method's plan."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import torch

from oneiro.backend.noise import derive_seed
from oneiro.core.monitor import Monitor
from oneiro.envs.kind import EnvKind
from oneiro.evaluation.rounds import ImproveFolder, ImproveRecord
from oneiro.evaluation.settings import EvalSettings
from oneiro.fitting.settings import CloneSettings
from oneiro.pipeline.settings import FinalSettings, RunSettings, SelectionSettings
from oneiro.rollout.settings import CollectSettings


class SharedStages(Protocol):
    @property
    def eval(self) -> EvalSettings: ...
    @property
    def demonstrations(self) -> CollectSettings | None: ...
    @property
    def baseline(self) -> CloneSettings | None: ...
    @property
    def final(self) -> FinalSettings | None: ...


@dataclass(frozen=True, kw_only=True)
class Plan(ABC):
    """Everything in it has been checked, before any real episode is spent."""

    loop: RunSettings
    stages: SharedStages
    env: EnvKind
    policy: Path | str
    recorded: tuple[int, ...]
    """Episodes that each round records."""
    inputs: dict[str, Any]
    warnings: tuple[str, ...] = ()
    final_env: EnvKind | None = None

    @property
    @abstractmethod
    def budgets(self) -> dict[str, float]:
        """Shares of episodes that may have a violation."""

    @property
    @abstractmethod
    def given_policy(self) -> str:
        """As the user named it."""

    @abstractmethod
    def input_paths(self) -> Sequence[Path]:
        """All that the run reads, and so must not overwrite."""

    @abstractmethod
    def judging(self, settings: EvalSettings) -> EvalSettings:
        """With the run's policy options and safety budgets."""

    @abstractmethod
    def record(self, device: torch.device) -> ImproveRecord: ...

    @abstractmethod
    def require_same(self, run: ImproveFolder, device: torch.device) -> None:
        """Refuse to resume a run that began otherwise."""

    @property
    def selection(self) -> SelectionSettings | None:
        return None

    def reopen(self, run: ImproveFolder, device: torch.device, monitor: Monitor) -> None:
        """On resuming, set aside what a setting that may change has outdated."""
        return

    def notes(self) -> list[str]:
        """What a user should know before the first episode."""
        return []

    def acts_on(self, device: torch.device) -> str:
        """The device on which policies play real episodes."""
        return str(device)

    def seed(self, stage: str, number: int = 0) -> int:
        """A run that goes on from another's policy meets new scenes, even under the same seed."""
        return derive_seed(self.loop.seed, f"{stage} {self.inputs['policy']}", number) % 2**32

    def given_datasets(self, run: ImproveFolder) -> list[Path]:
        """All that no round records."""
        return [*self.loop.datasets, *[run.demonstrations] * bool(self.stages.demonstrations)]
