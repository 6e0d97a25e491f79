"""What the loop of rounds needs of either method's plan."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar

import torch

from oneiro.backend.device import describe_device
from oneiro.backend.noise import derive_seed
from oneiro.core.monitor import Monitor
from oneiro.core.records import to_plain
from oneiro.envs.kind import EnvKind
from oneiro.evaluation.comparison.promotion import promotion_level
from oneiro.evaluation.rounds import ImproveFolder, ImproveRecord
from oneiro.evaluation.settings import BudgetSettings, EvalSettings
from oneiro.pipeline.robot.settings import TRIAL_SETTINGS, Robot
from oneiro.pipeline.settings import RunSettings
from oneiro.pipeline.tables import SharedTables, recorded_tables


@dataclass(frozen=True, kw_only=True)
class Plan(ABC):
    """Everything in it has been checked, before any real episode is spent."""

    why_unmeasured: ClassVar[str]
    """The reason in the record of a round whose policy is not measured."""
    keeps_simulators: ClassVar[bool]
    """Whether its fits leave the memory for simulators to go on running between stages."""

    settings: RunSettings
    tables: SharedTables
    """Each stage's own settings, with their defaults filled in."""
    env: EnvKind
    policy: Path | str
    """The first policy: the user's, or the baseline that the run will clone."""
    recorded: tuple[int, ...]
    """Episodes that each round records."""
    inputs: dict[str, Any]
    """Fingerprints and versions, by which a resumed run knows that its inputs are the same."""
    pretrained: Path | None
    """The encoder or the world model that the first fit begins from."""
    safety: BudgetSettings
    """The safety budgets that real episodes are checked against."""
    warnings: tuple[str, ...] = ()
    final_env: EnvKind | None = None
    """With the held-out scenes of [final]."""
    robot: Robot | None = None
    """Set where a person records the episodes. `env` then has no simulator."""

    @abstractmethod
    def check_resume(self, run: ImproveFolder, device: torch.device) -> list[str]:
        """Refuses a run that began otherwise. Returns the tables that have changed, and may."""

    @abstractmethod
    def set_aside_outdated(self, run: ImproveFolder, changed: list[str], monitor: Monitor) -> None:
        """The outputs that the `changed` tables have outdated, so that they are made again."""

    def record(self, device: torch.device) -> ImproveRecord:
        tables = {*vars(self.tables), "robot"}
        flags = {key: value for key, value in to_plain(self.settings).items() if key not in tables}
        settings = flags | recorded_tables(self.tables)
        if self.robot:
            trials = {key: settings["eval"][key] for key in TRIAL_SETTINGS}
            settings.update(eval=trials, robot=to_plain(self.robot.recording))
        return ImproveRecord(settings, self.inputs, describe_device(device))

    def eval_settings(self, table: EvalSettings) -> EvalSettings:
        """`table` with the run's policy options and safety budgets."""
        return replace(table, vla=self.settings.vla, **vars(self.safety))

    @property
    def promotion_level(self) -> float:
        """The p-value that a new policy must stay below."""
        return promotion_level(self.settings.verdicts, bool(self.safety.budgets))

    @property
    def measured_episodes(self) -> int:
        return self.settings.budget - self.tables.bootstrap_episodes - sum(self.recorded)

    @property
    def robot_minutes(self) -> float:
        """If every episode lasts to its limit, and every trial is played."""
        seconds = self.env.max_steps / self.env.spec.fps
        if self.robot:
            recording = self.robot.recording
            assert recording.episode_seconds is not None
            seconds = recording.episode_seconds + recording.reset_seconds
        return self.settings.budget * seconds / 60

    def computing_minutes(self, device: torch.device) -> float | None:
        """None where it depends too much on the models to be foretold."""
        return None

    def acting_device(self, device: torch.device) -> str:
        """The device on which policies play real episodes."""
        return str(device)

    def seed(self, stage: str, number: int = 0) -> int:
        """A run that goes on from another's policy meets new scenes, even under the same seed."""
        return derive_seed(self.settings.seed, f"{stage} {self.inputs['policy']}", number) % 2**32

    def given_datasets(self, run: ImproveFolder) -> list[Path]:
        """All that no round records."""
        demonstrations = [run.demonstrations] if self.tables.demonstrations else []
        return [*self.settings.datasets, *demonstrations]

    def input_paths(self) -> list[Path]:
        """All that the run reads, and so must not overwrite."""
        given = None if self.tables.baseline else Path(self.policy)
        return [path for path in (given, self.pretrained, *self.settings.datasets) if path]
