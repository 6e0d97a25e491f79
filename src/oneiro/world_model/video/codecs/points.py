"""The point codec: a frame is where a few points lie, learned from pixels alone.

Motion is then a sum and contact a distance, which dynamics learn from little computing.
Places are (row, column) from the picture's centre, where its longer side spans -1 to 1.
"""

from __future__ import annotations

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from oneiro.backend.device import mixed_precision
from oneiro.backend.inputs import from_pixels
from oneiro.training.fit_loop import BatchLoss
from oneiro.world_model.video.codecs.base import (
    STATISTICS_MOMENTUM,
    BlockCodec,
    Residual,
    picture_loss,
    with_noise,
)
from oneiro.world_model.video.codecs.clips import ClipPool
from oneiro.world_model.video.codecs.config import PATCH, POINT_CELL, PointsConfig
from oneiro.world_model.video.config import FRAMES_PER_LATENT

SHARPNESS = 8.0
FIRST_REACH = 0.16
# Further out, exponentials become denormal numbers, on which a CPU is many times slower.
FURTHEST_REACH, LOWEST_LOG_WEIGHT = 5.0, -25.0
PLACE_GAIN = 0.3
MAX_POINT_NOISE = 0.02
COVERAGE_WEIGHT, SMOOTHNESS_WEIGHT = 0.003, 0.03
# Points first spread over everything, and only then settle. Both are shares of the fit.
COVERAGE_ENDS, SMOOTHNESS_BEGINS = 0.5, 0.2
LARGEST_JUMP = 0.3
BACKGROUND_SAMPLE = 64


class PointCodec(BlockCodec):
    Settings = PointsConfig
    background: Tensor
    trained_frames = 1  # It draws every frame alike.

    def __init__(self, config: PointsConfig, height: int, width: int) -> None:
        super().__init__(2 * config.count)
        self._cells = height // POINT_CELL, width // POINT_CELL
        count, finding, drawing = config.count, config.encoder_width, config.decoder_width
        self.encoder = nn.Sequential(
            nn.Conv2d(3, finding // 2, 2, stride=2),
            nn.ReLU(),
            nn.Conv2d(finding // 2, finding, 2, stride=2),
            Residual(finding),
            nn.SiLU(),
            nn.Conv2d(finding, count, 1),
        )
        self.decoder = nn.Sequential(
            nn.Conv2d(3 * count + 2, drawing, 3, padding=1),
            Residual(drawing),
            nn.SiLU(),
            nn.Conv2d(drawing, (3 + config.backdrop) * POINT_CELL**2, 1),
        )
        self.log_reach = nn.Parameter(torch.full((count, 1), math.log(FIRST_REACH)))
        # How much of a picture each point answers for. Only fitting reads it.
        self.share_logits = nn.Parameter(torch.zeros(count, 1))
        self.register_buffer("background", torch.zeros(3))
        self.backdrop = nn.Parameter(torch.zeros(height, width, 3)) if config.backdrop else None

    def encode_blocks(self, blocks: Tensor) -> Tensor:
        points, _ = self.find(blocks.flatten(0, 1))
        return self._to_latents(points.unflatten(0, blocks.shape[:2]))

    def encode_overlapping(self, frames: Tensor, blocks: Tensor) -> Tensor:
        return self._to_latents(self.find(frames)[0][blocks])

    def decode_blocks(self, latents: Tensor, last: int = FRAMES_PER_LATENT) -> Tensor:
        places = latents.float() * self.latent_scale + self.latent_mean
        points = places.flatten(2)[:, :, -last:].transpose(1, 2).flatten(0, 1).unflatten(1, (-1, 2))
        return self.draw(points).unflatten(0, (len(latents), last))

    def find(self, frames: Tensor) -> tuple[Tensor, Tensor]:
        """[B, H, W, 3] uint8 to [B, K, 2] points, and each one's [B, K, cells] log weights."""
        images = from_pixels(frames, self.dtype) - self.background
        maps = self.encoder(images.permute(0, 3, 1, 2)).float().flatten(2).contiguous()
        log_weights = (maps * SHARPNESS).log_softmax(dim=2)
        weights = log_weights.clamp(min=LOWEST_LOG_WEIGHT).exp().unflatten(2, self._cells)
        rows, columns = self._axes(frames.device)
        # Not a matrix product, which autocast would round to a fraction of a pixel.
        centres = (weights.sum(dim=3) * rows).sum(dim=2), (weights.sum(dim=2) * columns).sum(dim=2)
        return torch.stack(centres, dim=2), log_weights

    def draw(self, points: Tensor) -> Tensor:
        """[B, K, 2] points to [B, H, W, 3] in about [-1, 1]."""
        rows, columns = self._axes(points.device)
        scaled = self.log_reach.float().exp()[:, 0]
        down = (rows[:, None, None] - points[:, None, None, :, 0]) / scaled  # [B, h, 1, K]
        right = (columns[:, None] - points[:, None, None, :, 1]) / scaled  # [B, 1, w, K]
        bumps = _bell(down) * _bell(right)
        # Perspective makes a thing's look depend on its place.
        places = torch.stack(torch.meshgrid(rows, columns, indexing="ij"), dim=2) * PLACE_GAIN
        parts = bumps, bumps * down, bumps * right, places.expand(len(points), -1, -1, -1)
        features = torch.cat(parts, dim=3).to(self.dtype).permute(0, 3, 1, 2)
        cells = self.decoder(features).permute(0, 2, 3, 1)
        cells = cells.unflatten(3, (POINT_CELL, POINT_CELL, -1))
        pixels = cells.transpose(2, 3).flatten(3, 4).flatten(1, 2)  # [B, H, W, 3 or 4]
        colours = pixels[..., :3] + self.background
        if self.backdrop is None:
            return colours
        return self.backdrop + pixels[..., 3:].sigmoid() * (colours - self.backdrop)

    @property
    def latent_noise(self) -> float:
        return MAX_POINT_NOISE / self.latent_scale.mean().item()

    def loss(self, pool: ClipPool, batch: int) -> BatchLoss:
        pictures = from_pixels(pool.spread(BACKGROUND_SAMPLE))
        self.background.copy_(pictures.flatten(0, 2).median(dim=0).values)
        if self.backdrop is not None:
            self.backdrop.data.copy_(pictures.median(dim=0).values)
        tracked = batch // 2

        def loss(done: Tensor) -> Tensor:
            clips = pool.draw(batch)
            frames = clips[:, 3]
            neighbours = clips[:tracked, 2], clips[:tracked, 4]
            with mixed_precision(clips.device):
                places, log_weights = self.find(torch.cat([frames, *neighbours]))
                points, before, after = places.split([batch, tracked, tracked])
                drawn = self.draw(with_noise(points, MAX_POINT_NOISE))
            self._track_statistics(points.detach().flatten(1))
            error = drawn.float() - from_pixels(frames)
            uncovered = _uncovered(error.detach(), log_weights[:batch], self.share_logits)
            # A point that jitters or jumps between objects is one that no dynamics can predict.
            jerks = (before + after - 2 * points[:tracked]).abs().clamp(max=LARGEST_JUMP).mean()
            return (
                picture_loss(error)
                + COVERAGE_WEIGHT * (1 - done / COVERAGE_ENDS).clamp(min=0) * uncovered
                + SMOOTHNESS_WEIGHT * (done / SMOOTHNESS_BEGINS - 1).clamp(0, 1) * jerks
            )

        return loss

    def _track_statistics(self, places: Tensor) -> None:
        """All points share one scale, so that distances between them keep their meaning."""
        variance, mean = torch.var_mean(places, dim=0)
        self.latent_mean.lerp_(mean[:, None, None], STATISTICS_MOMENTUM)
        self.latent_scale.lerp_((variance.mean() + 1e-6).sqrt(), STATISTICS_MOMENTUM)

    def _to_latents(self, points: Tensor) -> Tensor:
        """[B, 4, K, 2] to [B, 2K, 2, 2]."""
        places = points.flatten(2).transpose(1, 2).unflatten(2, (PATCH, PATCH))
        return ((places - self.latent_mean) / self.latent_scale).to(self.dtype)

    def _axes(self, device: torch.device) -> tuple[Tensor, ...]:
        """The centres of the cells' rows and columns."""
        return tuple(
            (2 * torch.arange(cells, device=device) + 1 - cells) / max(self._cells)
            for cells in self._cells
        )


def _uncovered(error: Tensor, log_weights: Tensor, share_logits: Tensor) -> Tensor:
    """Draws points to what is still drawn wrongly. Without it, they all sit on the large things."""
    missed = F.avg_pool2d(error.square().sum(dim=3), POINT_CELL).flatten(1)  # [B, cells]
    shares = log_weights + share_logits.log_softmax(dim=0)
    peak = shares.detach().amax(dim=1, keepdim=True)
    covered = (shares - peak).clamp(min=LOWEST_LOG_WEIGHT).logsumexp(dim=1)
    return -(F.normalize(missed, p=1, dim=1) * covered).sum(dim=1).mean()


def _bell(distance: Tensor) -> Tensor:
    return (-distance.square().clamp(max=FURTHEST_REACH**2) / 2).exp()
