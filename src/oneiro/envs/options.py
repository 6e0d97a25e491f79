"""How a real environment is run, whichever policy plays in it."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from oneiro.core.errors import require_range


@dataclass(frozen=True, kw_only=True)
class SimulatorOptions:
    init_states: str | None = None
    """LIBERO and LIBERO-Safety: `official`, `fresh` for new layouts, `official+fresh` for new ones
    once each official one has been played, or another folder of init files. By default `collect`
    and the rounds of `improve` take fresh ones, and everything else the official ones."""
    frame_size: int | None = None
    """LIBERO and LIBERO-Safety: draw frames of this side, and not 256. For a small policy."""
    split: Literal["target", "pretrain", "all"] | None = None
    """RoboCasa's kitchens and objects; `target` by default."""
    instruction: str | None = None
    """A Gymnasium env's task in words, in place of any that it states."""
    python: Path | None = None
    """The simulator's interpreter; by default the one from `oneiro setup`, or else this one."""
    cuda_device: int | None = None
    """Render on this GPU, numbered as CUDA numbers it."""
    simulator_timeout: float = 30.0
    """Seconds that one step may take before the simulator counts as stalled. A reset may take four
    times as long, and the start ten times."""

    def __post_init__(self) -> None:
        require_range(self, "frame_size", low=16, high=1024)
        require_range(self, "cuda_device", low=0, high=255)
        require_range(self, "simulator_timeout", low=0.05, high=86_400)


DEFAULT_OPTIONS = SimulatorOptions()
