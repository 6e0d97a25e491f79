"""Adds an encoder: a linear autoencoder over square patches of four frames.

Run this file in place of `oneiro`, or import it before you call Oneiro from Python:

    python encoder.py fit world episodes --out world --codec.kind linear --codec.options patch 4
"""

import sys
from dataclasses import dataclass

from torch import Tensor, nn

from oneiro.backend.inputs import from_pixels
from oneiro.cli.main import main
from oneiro.core.errors import require_positive
from oneiro.training.fit_loop import BatchLoss
from oneiro.world_model.video.codecs.base import BlockCodec, picture_loss, with_noise
from oneiro.world_model.video.codecs.clips import ClipPool
from oneiro.world_model.video.codecs.config import PATCH, CodecSettings
from oneiro.world_model.video.registry import CODECS

FRAMES = 4  # In one latent.


@dataclass(frozen=True)
class LinearSettings(CodecSettings):
    patch: int = 8
    """Pixels on a side of one latent cell."""
    channels: int = 16

    def __post_init__(self) -> None:
        require_positive(self, "patch", "channels")

    @property
    def side_multiple(self) -> int:
        return PATCH * self.patch

    def latent_shape(self, height: int, width: int) -> tuple[int, int, int]:
        return self.channels, height // self.patch, width // self.patch


class LinearCodec(BlockCodec):
    Settings = LinearSettings

    def __init__(self, settings: LinearSettings, height: int, width: int) -> None:
        super().__init__(settings.channels)
        patch = settings.patch
        self.encoder = nn.Conv2d(3 * FRAMES, settings.channels, patch, stride=patch)
        self.decoder = nn.ConvTranspose2d(settings.channels, 3 * FRAMES, patch, stride=patch)

    def encode_blocks(self, blocks: Tensor) -> Tensor:
        return (self._project(blocks) - self.latent_mean) / self.latent_scale

    def decode_blocks(self, latents: Tensor, last: int = FRAMES) -> Tensor:
        frames = self.decoder(latents).unflatten(1, (FRAMES, 3))  # [B, 4, 3, H, W]
        return frames[:, -last:].movedim(2, -1)

    def loss(self, pool: ClipPool, batch: int) -> BatchLoss:
        def reconstruction(_done: Tensor) -> Tensor:
            blocks = pool.draw(batch, FRAMES)
            latents = self.batch_standardised(self._project(blocks))
            return picture_loss(self.decode_blocks(with_noise(latents)) - from_pixels(blocks))

        return reconstruction

    def _project(self, blocks: Tensor) -> Tensor:
        """[B, 4, H, W, 3] uint8 to [B, C, h, w]."""
        return self.encoder(from_pixels(blocks, self.dtype).movedim(-1, 2).flatten(1, 2))


CODECS["linear"] = LinearCodec

if __name__ == "__main__":
    sys.exit(main())
