"""A world as a coach meets it: as the points of its codec, with no frame drawn."""

from __future__ import annotations

from dataclasses import replace

from torch import Tensor

from oneiro.backend.noise import Place, RowNoise, derive_seed
from oneiro.core.interfaces import Observation
from oneiro.core.spec import Spec
from oneiro.episodes.starts import StartBatch
from oneiro.world.config import PATCH, SuccessRule, WorldConfig
from oneiro.world.env import ImaginedEnv
from oneiro.world.imagination import Imagination


def coach_spec(config: WorldConfig) -> Spec:
    """The robot with no camera, and the points for its state."""
    numbers = 2 * config.codec.points.count * len(config.spec.cameras)
    names = tuple(f"point_{number}" for number in range(numbers))
    return replace(config.spec.robot, cameras=(), state=names)


def latest_points(latents: Tensor) -> Tensor:
    """[B, 2K, V * 2, 2] to [B, 2K * V]. Each cell is a frame, and a policy sees only the last."""
    return latents[:, :, PATCH - 1 :: PATCH, -1].flatten(1).float()


class CoachEnv(ImaginedEnv):
    """The `noise` keeps a coach from relying on more than a policy could see."""

    frames_shown = 0

    def __init__(
        self, imagination: Imagination, rule: SuccessRule, horizon: int | None, noise: float
    ) -> None:
        super().__init__(imagination, rule, horizon)
        self.spec, self._deviation = coach_spec(self.world.config), noise

    def reset(
        self, starts: StartBatch, group_size: int = 1, seed: int = 0, place: Place | None = None
    ) -> Observation[Tensor]:
        first, total = place or Place(0, len(starts) * group_size)
        self._noise = RowNoise(derive_seed(seed, "points"), total, self._device, first)
        return super().reset(starts, group_size, seed, place)

    def _observe(self, frames: Tensor, state: Tensor) -> Observation[Tensor]:
        points = latest_points(self._imagination.memory)
        points = points + self._deviation * self._noise.normal(
            self._imagination.rows, points.shape[1]
        )
        return super()._observe(frames[:, :0], points)
