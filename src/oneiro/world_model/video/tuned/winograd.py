"""The Wan VAE's residual blocks by Winograd's method along time, in 5 / 9 of the arithmetic.

Three frames of a 3 x 3 x 3 convolution take five 3 x 3 ones in place of nine. The method's sums
magnify rounding errors, so a bf16 model's products are made in fp16, which has three more bits.
"""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from oneiro.backend.fused import TO_POINTS, frames_from_points, norm_silu_to_points
from oneiro.world_model.video.codecs.wan_layers import Norm, ResidualBlock

# The three taps along time, at the points of `TO_POINTS`.
TAPS_TO_POINTS = (
    (1 / 2, 0, 0), (-1 / 2, -1 / 2, -1 / 2), (-1 / 6, 1 / 6, -1 / 6), (1 / 6, 1 / 3, 2 / 3),
    (0, 0, 1),
)  # fmt: skip
# Narrower layers wait for memory, of which this method moves more.
LEAST_CHANNELS = 256
# Half of fp16's range, which leaves room for rounding.
LARGEST_VALUE = 2.0**15


class WinogradConv:
    """A norm, a SiLU and a causal convolution, for videos whose frames come in threes."""

    def __init__(self, norm: Norm, conv: nn.Conv3d) -> None:
        self._gamma, self._bias, weight = norm.gamma.flatten(), conv.bias, conv.weight.detach()
        self._dtype = torch.float16 if weight.dtype == torch.bfloat16 else weight.dtype
        taps = torch.tensor(TAPS_TO_POINTS, device=weight.device)
        points = torch.stack([(weight.float() * row[:, None, None]).sum(dim=2) for row in taps])
        # By Cauchy-Schwarz no product passes this bound, whatever the video.
        bound = _longest_pixel(norm) * points.norm(dim=2).sum(dim=(2, 3)).amax(dim=0)  # [outputs]
        self._scales = (bound / LARGEST_VALUE).clamp(min=1e-20)
        self.weights = [
            point.to(self._dtype).contiguous(memory_format=torch.channels_last)
            for point in points / self._scales[:, None, None, None]
        ]

    def __call__(
        self, x: Tensor, anchors: Tensor, slots: Tensor, skip: Tensor | None = None
    ) -> Tensor:
        """Takes and gives [B, T, H, W, C]. The frame before `x` is `anchors[slots]`."""
        assert self._bias is not None
        points = norm_silu_to_points(x, self._gamma, anchors, slots, self._dtype)
        products = [
            F.conv2d(point.permute(0, 3, 1, 2), weight, padding=1).permute(0, 2, 3, 1).contiguous()
            for point, weight in zip(points, self.weights, strict=True)
        ]
        frames = frames_from_points(products, self._scales, self._bias, skip)
        return frames.unflatten(0, x.shape[:2])


def suits(block: ResidualBlock) -> bool:
    """Whether its layers are wide enough to gain, and their inputs cannot overflow fp16."""
    norms = [layer for layer in block.residual if isinstance(layer, Norm)]
    return all(
        len(norm.gamma) >= LEAST_CHANNELS and _longest_pixel(norm) < LARGEST_VALUE for norm in norms
    )


def _longest_pixel(norm: Norm) -> float:
    """A bound on the length of a pixel's channels at any point. A SiLU only shortens them."""
    most_frames = max(sum(map(abs, row)) for row in TO_POINTS)
    return float(most_frames * len(norm.gamma) ** 0.5 * norm.gamma.detach().abs().max().item())
