"""Flow-SDE: one denoising step made random, so that a flow policy has a likelihood.

Time runs from 1 (noise) to 0 (action). Arrays are [B, rows, numbers], and times [B].
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from typing import Any

import numpy as np
import torch
from torch import Tensor

from oneiro.core.interfaces import Noise


def step_times(steps: int) -> Tensor:
    return torch.linspace(1, 1 / steps, steps)


def random_step(
    x: Tensor, velocity: Tensor, time: Tensor, steps: int, level: float, shared: bool = False
) -> tuple[Tensor, Tensor]:
    """The next state's mean and standard deviation.

    The mean is drawn inwards to make room for the noise. With noise that the rows share, that is
    done only to what they share.
    """
    time, length = time[:, None, None], 1 / steps
    variance = level**2 * time / torch.where(time == 1, length, 1 - time) * length
    inwards = variance / (2 * time) * (x + (1 - time) * velocity)
    inwards = inwards.mean(dim=1, keepdim=True) if shared else inwards
    return x - length * velocity - inwards, variance.sqrt()


def step_log_prob(after: Tensor, mean: Tensor, std: Tensor, shared: bool = False) -> Tensor:
    """For each number of `after`, which may hold only the first rows and numbers: those that ran.

    A shared draw's density is spread evenly over the rows.
    """
    mean = mean[:, : after.shape[1], : after.shape[2]]
    draw, rows = (after - mean) / std.clamp(min=1e-30), after.shape[1] if shared else 1
    draw = draw.mean(dim=1, keepdim=True) if shared else draw
    density = -draw.square() / 2 - std.clamp(min=1e-30).log() - math.log(2 * math.pi) / 2
    return torch.where(std > 0, density / rows, 0).expand_as(after)


class FlowPolicy(ABC):
    """Denoising and exploring, for any network. A `prefix` is what that made of an observation."""

    exploration: float
    shared_noise: bool
    flow_steps: int
    horizon: int
    padded_size: int
    """That of the actions which the network denoises."""

    @abstractmethod
    def velocity(self, prefix: Any, x: Tensor, time: Tensor) -> Tensor: ...

    def start_noise(self, rows: np.ndarray, noise: Noise) -> Tensor:
        """Even without exploration, the actions depend on the noise that they start from."""
        return noise.normal(rows, self.horizon, self.padded_size)

    def exploring_noise(self, rows: np.ndarray, noise: Noise) -> dict[str, Tensor]:
        """What `explore` takes. Every step is equally likely to be a row's `chosen` one."""
        shares = torch.special.ndtr(noise.normal(rows))
        return {
            "chosen": (shares * self.flow_steps).long().clamp(max=self.flow_steps - 1),
            "start": self.start_noise(rows, noise),
            "draw": noise.normal(rows, 1 if self.shared_noise else self.horizon, self.padded_size),
        }

    def denoise(
        self, prefix: Any, x: Tensor, chosen: Tensor | None = None, draw: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Every state from `x` on and every velocity, [B, flow steps (+ 1), horizon, padded size].

        Each row's step number `chosen` is random, and adds its `draw`.
        """
        states, velocities = [x], []
        for number, time in enumerate(step_times(self.flow_steps).to(x.device)):
            velocity = self.velocity(prefix, x, time.expand(len(x)))
            x = x - velocity / self.flow_steps
            if chosen is not None and draw is not None:
                mean, std = self._random_step(states[-1], velocity, time.expand(len(x)))
                x = torch.where((chosen == number)[:, None, None], mean + std * draw, x)
            states.append(x)
            velocities.append(velocity)
        return torch.stack(states, dim=1), torch.stack(velocities, dim=1)

    def explore(
        self, prefix: Any, chosen: Tensor, start: Tensor, draw: Tensor
    ) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
        """The last state, and of each row's random step: before, after, velocity and time."""
        states, velocities = self.denoise(prefix, start, chosen, draw)
        rows = torch.arange(len(chosen), device=chosen.device)
        time = step_times(self.flow_steps).to(chosen.device)[chosen]
        before, after = states[rows, chosen], states[rows, chosen + 1]
        return states[:, -1], before, after, velocities[rows, chosen], time

    def score(self, before: Tensor, after: Tensor, velocity: Tensor, time: Tensor) -> Tensor:
        """The log-probability of a random step, for each number of `after`."""
        return step_log_prob(after, *self._random_step(before, velocity, time), self.shared_noise)

    def _random_step(self, x: Tensor, velocity: Tensor, time: Tensor) -> tuple[Tensor, Tensor]:
        return random_step(x, velocity, time, self.flow_steps, self.exploration, self.shared_noise)
