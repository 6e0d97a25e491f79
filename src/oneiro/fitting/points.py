"""Training the point codec. Nothing tells it what the objects are."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from oneiro.backend.device import mixed_precision
from oneiro.backend.inputs import from_pixels
from oneiro.fitting.codec import STATISTICS_RATE, ClipPool, picture_loss
from oneiro.training.fit_loop import BatchLoss
from oneiro.world.codecs.points import LOWEST_LOG_WEIGHT, PointCodec
from oneiro.world.config import POINT_CELL

MAX_POINT_NOISE = 0.02
COVERAGE_WEIGHT, SMOOTHNESS_WEIGHT = 0.003, 0.03
# Points first spread over everything, and only then settle. Both are shares of the fit.
COVERAGE_ENDS, SMOOTHNESS_BEGINS = 0.5, 0.2
LARGEST_JUMP = 0.3
BACKGROUND_SAMPLE = 64


def points_loss(codec: PointCodec, pool: ClipPool, batch: int) -> BatchLoss:
    pictures = from_pixels(pool.spread(BACKGROUND_SAMPLE))
    codec.background.copy_(pictures.flatten(0, 2).median(dim=0).values)
    if codec.backdrop is not None:
        codec.backdrop.data.copy_(pictures.median(dim=0).values)
    watched = batch // 2

    def loss(done: Tensor) -> Tensor:
        clips = pool.draw(batch)
        frames = clips[:, 3]
        with mixed_precision(clips.device):
            found, log_weights = codec.find(torch.cat([frames, *clips[:watched, 2::2].unbind(1)]))
            points, before, after = found.split([batch, watched, watched])
            level = torch.rand(batch, 1, 1, device=clips.device) * MAX_POINT_NOISE
            drawn = codec.draw(points + level * torch.randn_like(points))
        _track_statistics(codec, points.detach().flatten(1))
        error = drawn.float() - from_pixels(frames)
        uncovered = _uncovered(error.detach(), log_weights[:batch], codec.share_logits)
        # A point that jitters or jumps between objects is one that no dynamics can predict.
        jerks = (before + after - 2 * points[:watched]).abs().clamp(max=LARGEST_JUMP).mean()
        return (
            picture_loss(error)
            + COVERAGE_WEIGHT * (1 - done / COVERAGE_ENDS).clamp(min=0) * uncovered
            + SMOOTHNESS_WEIGHT * (done / SMOOTHNESS_BEGINS - 1).clamp(0, 1) * jerks
        )

    return loss


def _uncovered(error: Tensor, log_weights: Tensor, share_logits: Tensor) -> Tensor:
    """Draws points to what is still drawn wrongly. Without it, they all sit on the large things."""
    missed = F.avg_pool2d(error.square().sum(dim=3), POINT_CELL).flatten(1)  # [B, cells]
    shares = log_weights + share_logits.log_softmax(dim=0)
    peak = shares.detach().amax(dim=1, keepdim=True)
    covered = (shares - peak).clamp(min=LOWEST_LOG_WEIGHT).logsumexp(dim=1)
    return -(F.normalize(missed, p=1, dim=1) * covered).sum(dim=1).mean()


def _track_statistics(codec: PointCodec, places: Tensor) -> None:
    """All points share one scale, so that distances between them keep their meaning."""
    variance, mean = torch.var_mean(places, dim=0)
    codec.latent_mean.lerp_(mean[:, None, None], STATISTICS_RATE)
    codec.latent_scale.lerp_((variance.mean() + 1e-6).sqrt(), STATISTICS_RATE)
