"""Between a world model's frames and a policy, which keeps to the robot's rate and frame size."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from oneiro.core.spec import Spec


def robot_frames(frames: Tensor, spec: Spec) -> Tensor:
    """[..., H, W, 3] uint8, scaled back. A policy then resizes them as it does on the robot."""
    if not spec.robot_size:
        return frames
    pictures = frames.flatten(0, -4)
    scaled = pictures.new_empty(len(pictures), *spec.robot_size, 3)
    for picture, out in zip(pictures, scaled, strict=True):  # All at once, floats would be large.
        planes = picture.permute(2, 0, 1)[None].float()
        planes = F.interpolate(planes, spec.robot_size, mode="bilinear", antialias=True)
        out.copy_(planes[0].permute(1, 2, 0).round_())
    return scaled.unflatten(0, frames.shape[:-3])


def mean_actions(actions: Tensor, stride: int) -> Tensor:
    """[B, K, D] to [B, K / stride, D], as `data.timing.frame_actions` does for recordings."""
    return actions if stride == 1 else actions.unflatten(1, (-1, stride)).mean(dim=2)


def at_last_steps(values: Tensor, stride: int) -> Tensor:
    """[B, F, ...] to [B, F * stride, ...]: a frame's value at the step before it, else 0."""
    if stride == 1:
        return values
    spread = torch.zeros_like(values).repeat_interleave(stride, dim=1)
    spread[:, stride - 1 :: stride] = values
    return spread
