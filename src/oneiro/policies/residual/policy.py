"""The residual policy: the base proposes a chunk, and a small network shifts all of it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from oneiro.backend.weights import load_module, save_weights
from oneiro.core.files import write_document
from oneiro.core.interfaces import Noise, Observation, Policy, Scene
from oneiro.core.residual import residual_bound
from oneiro.nn.actor import Actor
from oneiro.nn.image_encoder import ENCODER_FILE, ImageEncoder, load_encoder
from oneiro.nn.projection import Projection, inputs_of
from oneiro.policies.acting import episode_actor
from oneiro.policies.config import POLICY_FILE, POLICY_WEIGHTS, PolicyConfig


class ResidualNetwork(nn.Module):
    def __init__(self, projection: Projection, actor: Actor) -> None:
        super().__init__()
        self.projection, self.actor = projection, actor


class ResidualPolicy:
    def __init__(
        self, config: PolicyConfig, base: Policy, folder: Path, device: torch.device
    ) -> None:
        assert config.residual is not None
        self.spec, self.chunk, self._base = config.spec, config.chunk, base
        self._encoder = load_encoder(folder / ENCODER_FILE, config.residual.size.encoder, device)
        self._network = load_network(config, folder, device)
        free = self._network.projection.free.cpu().numpy()
        self._bound = free * residual_bound(self.spec.action) * self.spec.action.scale

    def act(self, observation: Observation[Any], noise: Noise | None = None) -> np.ndarray:
        proposal = self._base.act(observation.narrowed(self.spec, self._base.spec), noise)
        return self.correct(observation, proposal[:, : self.chunk])

    def actor(self, scenes: Sequence[Scene], chunk: int) -> Callable[[Observation[Any]], Any]:
        propose = episode_actor(self._base, scenes, self.chunk)

        def act(observation: Observation[Any]) -> np.ndarray:
            proposal = propose(observation.narrowed(self.spec, self._base.spec))
            return self.correct(observation, proposal)[:, :chunk]

        return act

    @torch.no_grad()
    def correct(self, observation: Observation[Any], proposal: np.ndarray) -> np.ndarray:
        """[B, chunk, D]. It never takes an action out of range, nor any further out."""
        features = self._encoder(torch.as_tensor(observation.frames))
        inputs = inputs_of(features, observation.state, proposal, observation.instructions)
        residual = self._network.actor(self._network.projection(inputs)).cpu().numpy()
        action = self.spec.action
        low, high = np.minimum(proposal, action.low), np.maximum(proposal, action.high)
        return np.clip(proposal + (residual * self._bound)[:, None], low, high).astype(np.float32)


def load_network(config: PolicyConfig, folder: Path, device: torch.device) -> ResidualNetwork:
    def build() -> ResidualNetwork:
        assert config.residual is not None
        size = config.residual.size
        projection = Projection(config.spec, size)
        return ResidualNetwork(
            projection, Actor(projection.size, size.hidden, config.spec.action.size)
        )

    return load_module(build, folder / POLICY_WEIGHTS, device)


def save_residual(
    folder: Path, config: PolicyConfig, encoder: ImageEncoder, network: ResidualNetwork
) -> None:
    encoder.save(folder)
    save_weights(network, folder / POLICY_WEIGHTS)
    write_document(folder / POLICY_FILE, "policy", config)
