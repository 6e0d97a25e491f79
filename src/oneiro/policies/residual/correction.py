"""A residual's own networks and files, apart from its base."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from oneiro.backend.weights import load_module, save_weights
from oneiro.core.errors import OneiroError
from oneiro.core.files import write_json
from oneiro.core.interfaces import Observation
from oneiro.core.limits import bound_shares
from oneiro.core.residual import LEROBOT_CONFIG
from oneiro.nn.actor import Actor
from oneiro.nn.image_encoder import ENCODER_FILE, ImageEncoder, load_encoder
from oneiro.nn.projection import Projection, inputs_of
from oneiro.nn.support import Support
from oneiro.policies.config import POLICY_WEIGHTS, PolicyConfig
from oneiro.policies.lerobot.names import CONFIG_FILE


class ResidualNetwork(nn.Module):
    """One for a real robot has a `support`, and fades far from what was recorded."""

    def __init__(self, projection: Projection, actor: Actor, support: Support | None) -> None:
        super().__init__()
        self.projection, self.actor, self.support = projection, actor, support

    def forward(self, latents: Tensor) -> Tensor:
        """[N, Z] to [N, D], from -1 to 1 in units of the bound."""
        residuals: Tensor = self.actor(latents) * self.projection.free.clamp(0, 1)
        return residuals * self.support(latents)[:, None] if self.support else residuals


class Correction:
    def __init__(self, config: PolicyConfig, folder: Path, device: torch.device) -> None:
        assert config.residual is not None
        self._folder, action, size = folder, config.spec.action, config.residual.size
        path = folder / ENCODER_FILE
        self._encoder = load_encoder(path, size.encoder, device, filmed=size.filmed)
        self._network = load_network(config, folder, device)
        self._bound = bound_shares(action, config.residual.limits) * action.scale

    @torch.no_grad()
    def __call__(self, observation: Observation[Any], proposal: np.ndarray) -> np.ndarray:
        """[B, D] what to add to every action of the [B, K, D] proposal, in the robot's units."""
        features = self._encoder(torch.as_tensor(observation.frames))
        inputs = inputs_of(features, observation.state, proposal, observation.instructions)
        # A product's rounding depends on its number of rows. A CPU takes them one at a time, so
        # that no episode depends on the others in its batch.
        batches = inputs.split(1) if features.is_cpu else [inputs]
        outputs = [self._network(self._network.projection(batch)) for batch in batches]
        residuals = torch.cat(outputs).cpu().numpy()
        if not np.isfinite(residuals).all():
            raise OneiroError(
                f"The residual {self._folder} gave NaN, so nothing was sent. Check that the "
                "robot's state and the base policy's actions are finite."
            )
        offsets: np.ndarray = residuals * self._bound
        return offsets


def load_network(config: PolicyConfig, folder: Path, device: torch.device) -> ResidualNetwork:
    def build() -> ResidualNetwork:
        assert config.residual is not None
        size = config.residual.size
        projection = Projection(config.spec, size)
        actor = Actor(projection.size, size.hidden, config.spec.action.size)
        support = Support(projection.size) if config.residual.limits else None
        return ResidualNetwork(projection, actor, support)

    return load_module(build, folder / POLICY_WEIGHTS, device)


def save_residual(
    folder: Path, config: PolicyConfig, encoder: ImageEncoder, network: ResidualNetwork
) -> None:
    encoder.save(folder)
    save_weights(network, folder / POLICY_WEIGHTS)
    describe_residual(folder, config)


def describe_residual(folder: Path, config: PolicyConfig) -> None:
    """LeRobot takes the folder of a real robot's residual for a policy of Oneiro's plug-in."""
    config.save(folder)
    if config.residual and config.residual.limits:
        write_json(folder / CONFIG_FILE, LEROBOT_CONFIG)
