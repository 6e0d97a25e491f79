"""From what the robot observes, and what its base policy proposes, to a latent state."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from oneiro.backend.inputs import TEXT_FEATURES
from oneiro.core.errors import require_range
from oneiro.core.spec import Spec

# A chunk of any length is averaged down to this many actions.
SEGMENTS = 4
TASK_COMPONENTS = 8
# The state is known exactly, and would otherwise be lost among the many image components.
STATE_GAIN = 2.0
MOST_FITTED_FRAMES = 4096


class Inputs(NamedTuple):
    """One row for each call of the base policy."""

    features: Tensor  # [N, V, F]
    state: Tensor  # [N, S]
    proposal: Tensor  # [N, SEGMENTS, D] in the robot's units
    text: Tensor  # [N, TEXT_FEATURES]


@dataclass(frozen=True)
class LatentSize:
    features: int
    """What the image encoder gives for one camera."""
    components: int
    """Principal components that are kept of those."""
    tasks: int
    """Components that tell instructions apart."""

    def __post_init__(self) -> None:
        require_range(self, "features", "components", low=1, high=2**20)
        require_range(self, "tasks", low=0, high=TASK_COMPONENTS)


def segments_of(chunks: Tensor) -> Tensor:
    """[N, K, D] to [N, SEGMENTS, D]"""
    return F.adaptive_avg_pool1d(chunks.mT, SEGMENTS).mT


class Projection(nn.Module):
    """A latent state is the proposal, the state, each camera's components and the task's.

    Each camera has its own components, since a moving camera's would crowd out a fixed one's.
    """

    feature_mean: Tensor
    feature_basis: Tensor
    state_mean: Tensor
    state_scale: Tensor
    text_mean: Tensor
    text_basis: Tensor
    action_center: Tensor
    action_scale: Tensor

    def __init__(self, spec: Spec, size: LatentSize) -> None:
        super().__init__()
        views, state = len(spec.cameras), len(spec.state)
        for name, shape in {
            "feature_mean": (views, size.features),
            "feature_basis": (views, size.features, size.components),
            "state_mean": (state,),
            "state_scale": (state,),
            "text_mean": (TEXT_FEATURES,),
            "text_basis": (TEXT_FEATURES, size.tasks),
        }.items():
            self.register_buffer(name, torch.zeros(shape))
        self.register_buffer("action_center", torch.tensor(spec.action.center))
        self.register_buffer("action_scale", torch.tensor(spec.action.scale))
        self.changing = SEGMENTS * spec.action.size + state + views * size.components
        self.size = self.changing + size.tasks

    def forward(self, inputs: Inputs) -> Tensor:
        """[N, size]"""
        centred = inputs.features.float() - self.feature_mean
        parts = (
            (inputs.proposal - self.action_center) / self.action_scale,
            (inputs.state - self.state_mean) / self.state_scale,
            torch.einsum("nvf,vfc->nvc", centred, self.feature_basis),
            (inputs.text - self.text_mean) @ self.text_basis,
        )
        return torch.cat([part.flatten(1) for part in parts], dim=1)

    def proposal_in(self, latents: Tensor) -> Tensor:
        """[..., SEGMENTS, D], where an action's range spans -1 to 1."""
        return latents[..., : SEGMENTS * len(self.action_scale)].unflatten(-1, (SEGMENTS, -1))

    def fit(self, inputs: Inputs) -> None:
        """It reads no outcome, so held-out episodes may take part."""
        device = self.feature_mean.device
        rows = torch.randperm(len(inputs.features))[:MOST_FITTED_FRAMES]
        for view, basis in enumerate(self.feature_basis):
            features = inputs.features[rows, view].to(device).float()
            self.feature_mean[view] = features.mean(dim=0)
            _fit_basis(basis, features.sub_(self.feature_mean[view]))
        state, text = inputs.state.to(device), inputs.text[rows].to(device)
        self.state_mean.copy_(state.mean(dim=0))
        spread = (state - self.state_mean).square().mean(dim=0).sqrt()
        self.state_scale.copy_(spread.where(spread > 1e-6, 1) / STATE_GAIN)
        self.text_mean.copy_(text.mean(dim=0))
        _fit_basis(self.text_basis, text - self.text_mean)


def _fit_basis(basis: Tensor, centred: Tensor) -> None:
    """Fill [F, C] with the principal directions of [N, F], scaled to give a mean square of 1.

    They are half whitened: small objects lie in the weak components, but so does noise.
    """
    count = min(basis.shape[1], *centred.shape)
    if not count or not centred.any():
        return
    _, strengths, directions = torch.svd_lowrank(centred, min(count + 16, *centred.shape), niter=3)
    scaled = directions[:, :count] / strengths[:count].clamp(min=1e-3 * strengths[0]).sqrt()
    basis[:, :count] = scaled / (centred @ scaled).square().mean().sqrt()
