"""Three ways to get from one window to the next. They differ only in how the codec is used.

A path's state is one tensor for the anchor and one for the memory, with a row for each episode.
"""

from __future__ import annotations

from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from oneiro.backend.inputs import from_pixels, to_pixels
from oneiro.core.spec import MEMORY_FRAMES
from oneiro.world import quirks
from oneiro.world.codecs.wan import WanCodec
from oneiro.world.codecs.wan_layers import Past
from oneiro.world.model import World

# At the released size, one anchor's work takes about 150 MB. Further anchors are worked out anew.
ANCHOR_CACHE_BYTES = 6 * 2**30


class Path(Protocol):
    def begin(self, frames: Tensor) -> tuple[Tensor, Tensor]:
        """The state for starts of [G, 5, V, H, W, 3] frames."""

    def encode(self, anchor: Tensor, memory: Tensor) -> Tensor:
        """The window's two clean latents."""

    def decode(self, anchor: Tensor, window: Tensor, last: int) -> tuple[Tensor, Tensor]:
        """The next memory, and at least the `last` frames as [B, T, V, H, W, 3] uint8."""


class CarriedPath:
    """For codecs whose blocks are independent: the last latent is the next memory."""

    def __init__(self, world: World) -> None:
        self._world = world

    def begin(self, frames: Tensor) -> tuple[Tensor, Tensor]:
        anchor, memory = self._world.encode(frames).unbind(2)
        return anchor, memory

    def encode(self, anchor: Tensor, memory: Tensor) -> Tensor:
        return torch.stack([anchor, memory], dim=2)

    def decode(self, anchor: Tensor, window: Tensor, last: int) -> tuple[Tensor, Tensor]:
        return window[:, :, -1], self._world.decode(window, last)


class PlainPath:
    """For the Wan VAE: the state is frames, and every chunk encodes and decodes a whole clip."""

    def __init__(self, world: World, codec: WanCodec, reference: bool) -> None:
        self._world, self._codec, self._reference = world, codec, reference

    def begin(self, frames: Tensor) -> tuple[Tensor, Tensor]:
        return frames[:, :1], frames[:, 1:]

    def encode(self, anchor: Tensor, memory: Tensor) -> Tensor:
        world, frames = self._world, torch.cat([anchor, memory], dim=1)
        if not self._reference:
            return world.encode(frames)
        pictures = quirks.to_model(quirks.round_trip(world.split_frames(frames)), world.dtype)
        return world.stack_latents(self._codec.encode_pictures(pictures))

    def decode(self, anchor: Tensor, window: Tensor, last: int) -> tuple[Tensor, Tensor]:
        pictures = self._codec.decode_pictures(self._world.split_latents(window))
        quantise = quirks.from_model if self._reference else to_pixels
        frames = self._world.stack_frames(quantise(pictures))
        return frames[:, -MEMORY_FRAMES:], frames


class _AnchorWork(NamedTuple):
    """Each tensor has one row for each view."""

    latent: list[Tensor]
    encoder: list[Tensor]
    decoder: list[Tensor]


class SharedAnchorPath:
    """The plain path's mathematics, with each anchor encoded and decoded once for its group."""

    def __init__(self, world: World, codec: WanCodec) -> None:
        self._world, self._codec = world, codec

    def begin(self, frames: Tensor) -> tuple[Tensor, Tensor]:
        self._anchors, self._room = frames[:, :1], ANCHOR_CACHE_BYTES
        self._kept: dict[int, _AnchorWork] = {}
        return torch.arange(len(frames)), frames[:, 1:]  # On the host, which looks them up.

    def encode(self, anchor: Tensor, memory: Tensor) -> Tensor:
        world, works = self._world, self._works(anchor)
        pictures = from_pixels(world.split_frames(memory), world.dtype)
        latent = self._codec.encode_pictures(pictures, Past(_joined([w.encoder for w in works])))
        return world.stack_latents(torch.cat([*_joined([w.latent for w in works]), latent], dim=2))

    def decode(self, anchor: Tensor, window: Tensor, last: int) -> tuple[Tensor, Tensor]:
        past = Past(_joined([work.decoder for work in self._works(anchor)]))
        pictures = self._codec.decode_pictures(self._world.split_latents(window[:, :, 1:]), past)
        frames = self._world.stack_frames(to_pixels(pictures[:, -max(last, MEMORY_FRAMES) :]))
        return frames[:, -MEMORY_FRAMES:], frames

    def _works(self, anchor: Tensor) -> list[_AnchorWork]:
        found = {n: self._kept.get(n) or self._work_out(n) for n in set(anchor.tolist())}
        return [found[number] for number in anchor.tolist()]

    def _work_out(self, number: int) -> _AnchorWork:
        views = self._world.split_frames(self._anchors[number : number + 1])
        encoder, decoder = Past(), Past()
        latent = self._codec.encode_pictures(from_pixels(views, self._world.dtype), encoder)
        self._codec.decode_pictures(latent, decoder)
        work = _AnchorWork([latent], encoder.inputs, decoder.inputs)
        size = sum(tensor.nbytes for part in work for tensor in part)
        if size <= self._room:
            self._kept[number], self._room = work, self._room - size
        return work


def choose_path(world: World, tuned: bool, reference: bool) -> Path:
    if not isinstance(world.codec, WanCodec):
        return CarriedPath(world)
    if tuned and not reference:
        return SharedAnchorPath(world, world.codec)
    return PlainPath(world, world.codec, reference)


def _joined(rows: list[list[Tensor]]) -> list[Tensor]:
    return [torch.cat(layer) for layer in zip(*rows, strict=True)]
