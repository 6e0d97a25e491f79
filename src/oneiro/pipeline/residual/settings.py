"""Settings of `improve` with the residual method."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from oneiro.algorithms.residual.settings import AlgorithmSettings, DynamicsSettings
from oneiro.core.errors import require_range
from oneiro.core.residual import DEFAULT_ENCODER
from oneiro.pipeline.settings import RunSettings, SelectionSettings

# 200 rollouts, and both policies' trials in up to 100 scenes. Beside the hours that those take, a
# longer fit costs nothing.
ROBOT_DEFAULTS = {"budget": 400, "residual": {"fit": {"steps": 3000}}}


@dataclass(frozen=True, kw_only=True)
class ResidualSettings:
    """The table [residual]."""

    first_exploration: float = 0.5
    """The most noise that an episode of the first round has, as a share of the residual's bound."""
    exploration: float = 0.4
    """Likewise in later rounds."""
    fit: DynamicsSettings = DynamicsSettings()
    train: AlgorithmSettings = AlgorithmSettings()

    def __post_init__(self) -> None:
        require_range(self, "first_exploration", "exploration", low=0.01, high=1)

    def exploration_with(self, residual: Path | None) -> float:
        return self.exploration if residual else self.first_exploration


@dataclass(frozen=True, kw_only=True)
class ResidualRecipe(RunSettings):
    encoder: Path = Path(DEFAULT_ENCODER)
    """A DINOv2's folder or Hugging Face id."""
    cameras: tuple[str, ...] = ()
    """Cameras that the residual reads; by default all that the environment and --datasets share."""
    residual: ResidualSettings = ResidualSettings()
    selection: SelectionSettings | None = None
