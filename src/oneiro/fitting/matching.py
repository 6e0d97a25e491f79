"""Teaching a decoder to draw frames in which a policy finds what it finds in real ones.

A slight blur can move the built-in policy's keypoints enough to change its actions. It would then
make other mistakes in imagination than on the robot, and learn to mend those.
"""

from __future__ import annotations

from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from oneiro.backend.device import mixed_precision
from oneiro.backend.inputs import from_pixels
from oneiro.core.errors import OneiroError
from oneiro.core.spec import require_compatible
from oneiro.fitting.codec import ClipPool, picture_loss
from oneiro.policies.config import PolicyConfig
from oneiro.policies.mini import MiniPolicy
from oneiro.training.fit_loop import BatchLoss
from oneiro.world.codecs.base import BlockCodec
from oneiro.world.config import FRAMES_PER_LATENT, WorldConfig

KEYPOINT_WEIGHT = 0.5
# The match must outlast rounding to levels, and the noise that `train` adds.
MOST_PIXEL_NOISE = 8 * 2 / 255


def require_matchable(policy: PolicyConfig, world: WorldConfig) -> None:
    if policy.architecture != "mini" or world.codec.kind == "wan" or world.spec.robot_size:
        raise OneiroError(
            "match_policy needs the built-in policy, the codec `light` or `points`, and frames at "
            "the robot's own size. Leave it out."
        )


def require_seen_by(policy: PolicyConfig, name: Path, world: WorldConfig) -> None:
    require_matchable(policy, world)
    require_compatible(policy.spec, f"The policy {name}", world.spec.robot, "this world")


def matching_loss(
    codec: BlockCodec, pool: ClipPool, policy: MiniPolicy, views: list[int], batch: int
) -> BatchLoss:
    """`views` are the policy's cameras among the pool's. It looks only at a block's last frame."""
    last = codec.frames_to_teach

    def of_view(eye: torch.nn.Module, view: int) -> Tensor:
        blocks = pool.draw(batch, FRAMES_PER_LATENT, view)
        real = from_pixels(blocks[:, -last:])
        with mixed_precision(pool.device):
            with torch.no_grad():
                latents = codec.encode_blocks(blocks).float()
            drawn = codec.decode_blocks(latents, last).float()
        level = torch.rand(batch, 1, 1, 1, device=pool.device) * MOST_PIXEL_NOISE
        grain = level * torch.randn_like(real[:, -1])
        missed = F.l1_loss(eye(drawn[:, -1].clamp(-1, 1) + grain), eye(real[:, -1] + grain))
        return picture_loss(drawn - real) + KEYPOINT_WEIGHT * missed

    def loss(_done: Tensor) -> Tensor:
        pairs = zip(policy.eyes, views, strict=True)
        return torch.stack([of_view(eye, view) for eye, view in pairs]).mean()

    return loss
