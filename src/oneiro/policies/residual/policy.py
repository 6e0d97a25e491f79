"""The residual policy: the base proposes a chunk, and a small network shifts all of it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from oneiro.core.interfaces import Noise, Observation, Policy, Scene
from oneiro.policies.acting import episode_actor
from oneiro.policies.config import PolicyConfig
from oneiro.policies.residual.correction import Correction


class ResidualPolicy:
    def __init__(
        self, config: PolicyConfig, base: Policy, folder: Path, device: torch.device
    ) -> None:
        assert config.residual is not None
        self.spec, self.chunk, self._base = config.spec, config.chunk, base
        self._correction, self._limits = Correction(config, folder, device), config.residual.limits

    def act(self, observation: Observation[Any], noise: Noise | None = None) -> np.ndarray:
        proposal = self._base.act(observation.narrowed(self.spec, self._base.spec), noise)
        return self.correct(observation, proposal[:, : self.chunk])

    def actor(self, scenes: Sequence[Scene], chunk: int) -> Callable[[Observation[Any]], Any]:
        propose = episode_actor(self._base, scenes, self.chunk)
        sent: dict[int, np.ndarray] = {}  # Each row's latest action.

        def act(observation: Observation[Any]) -> np.ndarray:
            proposal = propose(observation.narrowed(self.spec, self._base.spec))
            previous = np.stack([sent[row] for row in observation.rows]) if sent else None
            actions = self.correct(observation, proposal, previous)[:, :chunk]
            sent.update(zip(observation.rows, actions[:, -1], strict=True))
            return actions

        return act

    def correct(
        self,
        observation: Observation[Any],
        proposal: np.ndarray,
        previous: np.ndarray | None = None,
    ) -> np.ndarray:
        """[B, chunk, D], given the [B, D] actions that were sent last, where those are known."""
        offsets = self._correction(observation, proposal)
        actions = self.spec.action.nudged(proposal, offsets[:, None])
        if self._limits is None:
            return actions
        return self._limits.applied(self.spec, actions, observation.state, previous)
