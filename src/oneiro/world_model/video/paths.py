"""Three ways to get from one window to the next. They differ only in how the codec is used.

A path's state is one tensor for the anchor and one for the memory, with a row for each episode.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from oneiro.backend.device import scaled_to_card
from oneiro.backend.inputs import from_pixels, to_pixels
from oneiro.backend.noise import Place, RowNoise
from oneiro.core.interfaces import Noise
from oneiro.core.spec import MEMORY_FRAMES
from oneiro.world_model.video.codecs.wan import WanCodec
from oneiro.world_model.video.config import FRAMES_PER_LATENT
from oneiro.world_model.video.model import World
from oneiro.world_model.video.tuned.anchors import AnchorBank
from oneiro.world_model.video.tuned.wan import TunedWan

# Pixels of a frame, over the rows that the VAE takes at once: enough to fill a GPU, in little
# memory. The dynamics need more rows than that.
PIECE_PIXELS = 2**19


class CodecPath(ABC):
    derived_weights: Sequence[Tensor] = ()
    """Those that it has worked out from the world model's, and holds beside them."""

    def __init__(self, world: World) -> None:
        self._world = world

    def noise(self, seed: int, place: Place) -> Noise:
        return RowNoise(seed, place.total, self._world.device, place.first)

    @abstractmethod
    def begin(self, frames: Tensor) -> tuple[Tensor, Tensor]:
        """The state for initial states of [G, 5, V, H, W, 3] frames."""

    def restart(self, numbers: list[int], frames: Tensor) -> tuple[Tensor, Tensor]:
        """The state for initial states that replace those with these numbers among `begin`'s."""
        return self.begin(frames)

    def locate(self, anchor: Tensor) -> Tensor:
        """The `anchor` that `encode` and `decode` take. Only this may wait for the device."""
        return anchor

    @abstractmethod
    def encode(self, anchor: Tensor, memory: Tensor) -> Tensor:
        """The window's two clean latents."""

    @abstractmethod
    def decode(self, anchor: Tensor, window: Tensor, last: int) -> tuple[Tensor, Tensor]:
        """The next memory, and at least the `last` frames as [B, T, V, H, W, 3] uint8."""


class CarriedPath(CodecPath):
    """For codecs whose blocks are independent: the last latent is the next memory."""

    def begin(self, frames: Tensor) -> tuple[Tensor, Tensor]:
        anchor, memory = self._world.encode(frames).unbind(2)
        return anchor, memory

    def encode(self, anchor: Tensor, memory: Tensor) -> Tensor:
        return torch.stack([anchor, memory], dim=2)

    def decode(self, anchor: Tensor, window: Tensor, last: int) -> tuple[Tensor, Tensor]:
        if not last:
            spec = self._world.config.spec
            none = len(window), 0, len(spec.cameras), spec.height, spec.width, 3
            return window[:, :, -1], window.new_empty(none, dtype=torch.uint8)
        return window[:, :, -1], self._world.decode(window, last)


class PlainPath(CodecPath):
    """For a causal codec: the state is frames, and every chunk encodes and decodes a whole clip."""

    def begin(self, frames: Tensor) -> tuple[Tensor, Tensor]:
        return frames[:, :1], frames[:, 1:]

    def encode(self, anchor: Tensor, memory: Tensor) -> Tensor:
        return self._world.encode(torch.cat([anchor, memory], dim=1))

    def decode(self, anchor: Tensor, window: Tensor, last: int) -> tuple[Tensor, Tensor]:
        frames = self._draw(window)
        return frames[:, -MEMORY_FRAMES:], frames

    def _draw(self, window: Tensor) -> Tensor:
        return self._world.decode(window, 1 + FRAMES_PER_LATENT * (window.shape[2] - 1))


class SharedAnchorPath(CodecPath):
    """The plain path, tuned for the Wan VAE: each anchor is worked out once for its group."""

    def __init__(self, world: World, codec: WanCodec, moved: Callable[[], None]) -> None:
        super().__init__(world)
        self._vae = TunedWan(codec)
        self.derived_weights = self._vae.derived_weights
        self._piece = max(1, scaled_to_card(PIECE_PIXELS, world.device) // world.config.spec.pixels)
        self._bank = AnchorBank(codec, self._piece, moved)

    def begin(self, frames: Tensor) -> tuple[Tensor, Tensor]:
        self._bank.begin(frames[:, 0])
        return torch.arange(len(frames)), frames[:, 1:]  # On the host, which looks them up.

    def restart(self, numbers: list[int], frames: Tensor) -> tuple[Tensor, Tensor]:
        self._bank.replace(numbers, frames[:, 0])
        return torch.tensor(numbers), frames[:, 1:]

    def locate(self, anchor: Tensor) -> Tensor:
        return self._bank.locate(anchor.tolist())

    def encode(self, anchor: Tensor, memory: Tensor) -> Tensor:
        world, bank, latents = self._world, self._bank, []
        for rows, frames in zip(anchor.split(self._piece), memory.split(self._piece), strict=True):
            pictures = from_pixels(world.split_frames(frames), world.dtype)
            latents.append(self._vae.encode(pictures, bank.encoder, rows.flatten()))
        clean = torch.cat([bank.latents[anchor.flatten()], torch.cat(latents)], dim=2)
        return world.stack_latents(clean)

    def decode(self, anchor: Tensor, window: Tensor, last: int) -> tuple[Tensor, Tensor]:
        world, pieces, last = self._world, [], max(last, MEMORY_FRAMES)
        for rows, part in zip(anchor.split(self._piece), window.split(self._piece), strict=True):
            latents = world.split_latents(part[:, :, 1:])
            pictures = self._vae.decode(latents, self._bank.decoder, rows.flatten(), last)
            pieces.append(to_pixels(pictures))
        frames = world.stack_frames(torch.cat(pieces))
        return frames[:, -MEMORY_FRAMES:], frames


def choose_path(world: World, tuned: bool, reference: bool, moved: Callable[[], None]) -> CodecPath:
    """`moved` is called when tensors that a captured graph may read are replaced."""
    if not world.config.codec.settings.causal:
        return CarriedPath(world)
    if reference:
        return world.config.bundle.reference_path(world)
    if tuned and isinstance(world.codec, WanCodec):
        return SharedAnchorPath(world, world.codec, moved)
    return PlainPath(world)
