"""From what the robot observes, and what its base policy proposes, to a latent state."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import ArrayLike
from torch import Tensor, nn

from oneiro.backend.device import sent_to
from oneiro.backend.inputs import TEXT_FEATURES, text_features
from oneiro.core.limits import measured_joints, pose_places
from oneiro.core.spec import Spec
from oneiro.nn.colours import COLOUR_FEATURES, ColourOffsets
from oneiro.nn.image_encoder import feature_size
from oneiro.nn.sizes import LatentSize
from oneiro.nn.waypoints import Waypoints

# A chunk of any length is averaged down to this many actions.
SEGMENTS = 4
# The state is known exactly, and would otherwise be lost among the many image components.
STATE_GAIN = 2.0
# Filmed tokens also tell the light and the session, by which episodes are soon memorised.
FILMED_TOKEN_GAIN = 0.25
# Of half an action's range, so that the jitter of a joint at rest is not magnified.
LEAST_MOTION = 0.02
MOST_FITTED_ROWS = 4096


class Inputs(NamedTuple):
    """One row for each call of the base policy."""

    features: Tensor  # [N, V, F]
    state: Tensor  # [N, S]
    proposal: Tensor  # [N, SEGMENTS, D] in the robot's units
    text: Tensor  # [N, TEXT_FEATURES]

    def rows(self, chosen: Tensor, device: torch.device) -> Inputs:
        return Inputs(*(part[chosen].to(device) for part in self))

    def split(self, size: int) -> list[Inputs]:
        return [Inputs(*parts) for parts in zip(*(part.split(size) for part in self), strict=True)]


class InputRows(Protocol):
    """`Inputs`, or what reads their large features only for the rows that are asked for."""

    @property
    def proposal(self) -> Tensor: ...

    def rows(self, chosen: Tensor, device: torch.device) -> Inputs: ...


def inputs_of(
    features: Tensor, state: ArrayLike | None, proposal: ArrayLike, instructions: Sequence[str]
) -> Inputs:
    """On the device of the [N, V, F] `features`. `proposal` is [N, K, D]."""
    state = np.zeros((len(features), 0)) if state is None else state
    states = sent_to(features.device, np.array(state, np.float32))
    chunks = sent_to(features.device, np.array(proposal, np.float32))
    text = text_features(instructions, features.device)
    return Inputs(features, states, segments_of(chunks), text)


def segments_of(chunks: Tensor) -> Tensor:
    """[N, K, D] to [N, SEGMENTS, D]"""
    return F.adaptive_avg_pool1d(chunks.mT, SEGMENTS).mT


class Components(nn.Module):
    """Principal components for each view, since a moving camera's would crowd out a fixed one's.

    They are half whitened: small objects lie in the weak components, but so does noise.
    """

    mean: Tensor
    basis: Tensor

    def __init__(self, views: int, features: int, components: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(views, features))
        self.register_buffer("basis", torch.zeros(views, features, components))

    def forward(self, features: Tensor) -> Tensor:
        """[N, V, F] to [N, V, C], with a mean square of 1."""
        return torch.einsum("nvf,vfc->nvc", features - self.mean, self.basis)

    def fit(self, features: Tensor) -> None:
        for mean, basis, own in zip(self.mean, self.basis, features.unbind(1), strict=True):
            mean.copy_(own.mean(dim=0, dtype=torch.float32))
            count = min(basis.shape[1], *own.shape)
            if not count or (own == own[0]).all():
                continue
            centred = own - mean
            _, strengths, directions = torch.svd_lowrank(centred, min(count + 16, *own.shape), 3)
            weakest = 1e-3 * strengths[0]
            scaled = directions[:, :count] / strengths[:count].clamp(min=weakest).sqrt()
            basis[:, :count] = scaled / (centred @ scaled).square().mean().sqrt()


class Projection(nn.Module):
    """A latent state is the proposal, the state, the cameras' components, waypoints and the task.

    A proposed target is given as the motion from the measured pose. Otherwise it would all but
    repeat the state, and what the base policy intends would be lost in the difference.
    """

    state_mean: Tensor
    state_scale: Tensor
    action_center: Tensor
    action_scale: Tensor
    proposal_scale: Tensor
    free: Tensor
    """[D] 1 where a residual may act, and 0 for a delta that the base always leaves at 0."""

    def __init__(self, spec: Spec, size: LatentSize) -> None:
        super().__init__()
        views, state = len(spec.cameras), len(spec.state)
        self.tokens = Components(views, feature_size(size.encoder) - COLOUR_FEATURES, size.tokens)
        self.colour_offsets = ColourOffsets(views, broad=size.filmed)
        self.colours = Components(views, COLOUR_FEATURES, size.colours)
        self.task = Components(1, TEXT_FEATURES, size.tasks)
        self.register_buffer("state_mean", torch.zeros(state))
        self.register_buffer("state_scale", torch.ones(state))
        self.register_buffer("action_center", torch.tensor(spec.action.center))
        self.register_buffer("action_scale", torch.tensor(spec.action.scale))
        self.register_buffer("proposal_scale", torch.tensor(spec.action.scale))
        self.register_buffer("free", torch.ones(spec.action.size))
        self._poses = [(n, at) for n, at in enumerate(pose_places(spec)) if at is not None]
        self._token_gain = FILMED_TOKEN_GAIN if size.filmed else 1.0
        self._is_absolute = spec.action.is_absolute.tolist()
        self.joints, pictures = measured_joints(spec), views * (size.tokens + size.colours)
        shape = pictures, size.tasks, size.waypoints, len(self.joints)
        self.waypoints = Waypoints(*shape) if size.waypoints else None
        self._first_state = SEGMENTS * spec.action.size
        self._first_way = self._first_state + state + pictures
        self.changing = self._first_way + size.waypoints * len(self.joints)
        self.size = self.changing + size.tasks
        self._grippers = [place for number, place in self._poses if number not in self.joints]
        self.progress_size = self.size - self._first_way + len(self._grippers)

    def forward(self, inputs: Inputs) -> Tensor:
        """[N, size]"""
        pictures, task = self.scene(inputs)
        parts = [
            (inputs.proposal - self.origin(inputs.state)) / self.proposal_scale,
            (inputs.state - self.state_mean) / self.state_scale,
            pictures,
        ]
        if self.waypoints:
            parts.append(self.waypoints(pictures, task, inputs.state[:, [*self.joints.values()]]))
        return torch.cat([part.flatten(1) for part in (*parts, task)], dim=1)

    def scene(self, inputs: Inputs) -> tuple[Tensor, Tensor]:
        """The [N, C] components of the pictures, and the [N, T] of the task."""
        tokens = self._token_gain * self.tokens(inputs.features[..., :-COLOUR_FEATURES])
        colours = self.colours(self.colour_offsets(inputs.features[..., -COLOUR_FEATURES:]))
        pictures = torch.cat([tokens.flatten(1), colours.flatten(1)], dim=1)
        return pictures, self.task(inputs.text[:, None])[:, 0]

    def progress_in(self, latents: Tensor) -> tuple[Tensor, Tensor]:
        """The [..., K * J] ways to the waypoints, and the grippers' poses followed by the task."""
        grippers = [latents[..., self._first_state + place, None] for place in self._grippers]
        others = torch.cat([*grippers, latents[..., self.changing :]], dim=-1)
        return latents[..., self._first_way : self.changing], others

    def motion_in(self, latents: Tensor) -> Tensor:
        """[..., D] from the origin to the proposal's mean, in the robot's units."""
        return self._segments_in(latents).mean(dim=-2) * self.proposal_scale

    def proposal_in(self, latents: Tensor) -> Tensor:
        """[..., SEGMENTS, D], where an action's range spans -1 to 1."""
        first, scale = self._first_state, self.action_scale
        proposal = self._segments_in(latents)
        state = latents[..., first : first + len(self.state_mean)] * self.state_scale
        origin = self.origin(state + self.state_mean) - self.action_center
        return proposal * (self.proposal_scale / scale) + origin / scale

    def gives_same_states(self, other: Projection) -> bool:
        """`free` is of the base policy, and plays no part in a latent state."""
        ours, theirs = self.state_dict(), other.state_dict()
        names = ours.keys() - {"free"}
        return ours.keys() == theirs.keys() and all(torch.equal(ours[n], theirs[n]) for n in names)

    def fit(self, inputs: InputRows) -> None:
        """It reads no outcome, so held-out episodes may take part."""
        chosen = torch.randperm(len(inputs.proposal))[:MOST_FITTED_ROWS]
        features, state, proposal, text = inputs.rows(chosen, self.state_mean.device)
        self.tokens.fit(features[..., :-COLOUR_FEATURES])
        self.colour_offsets.fit(features[..., -COLOUR_FEATURES:])
        self.colours.fit(self.colour_offsets(features[..., -COLOUR_FEATURES:]))
        self.task.fit(text[:, None])
        self.state_mean.copy_(state.mean(dim=0))
        spread = (state - self.state_mean).square().mean(dim=0).sqrt()
        self.state_scale.copy_(spread.where(spread > 1e-6, 1) / STATE_GAIN)
        motion = (proposal - self.origin(state)).square().mean(dim=(0, 1)).sqrt()
        for number, _ in self._poses:
            self.proposal_scale[number] = motion.maximum(LEAST_MOTION * self.action_scale)[number]
        self.find_free_actions(inputs)

    def find_free_actions(self, inputs: InputRows) -> None:
        """A base cannot undo a drift in a direction in which it never moves."""
        moved = inputs.proposal.flatten(0, 1).any(dim=0)
        self.free.copy_(moved | torch.tensor(self._is_absolute, device=moved.device))

    def _segments_in(self, latents: Tensor) -> Tensor:
        """[..., SEGMENTS, D] the proposal as a latent state holds it."""
        return latents[..., : self._first_state].unflatten(-1, (SEGMENTS, -1))

    def origin(self, state: Tensor) -> Tensor:
        """[..., S] to [..., 1, D]: the measured pose, or else the middle of the action's range."""
        origin = self.action_center.repeat(*state.shape[:-1], 1)
        for number, place in self._poses:
            origin[..., number] = state[..., place]
        return origin.unsqueeze(-2)
