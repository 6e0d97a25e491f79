"""The Wan VAE's work on each episode's first frame, kept for as long as there is room."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from oneiro.backend.device import card_bytes
from oneiro.backend.inputs import from_pixels
from oneiro.world_model.video.codecs.wan import WanCodec
from oneiro.world_model.video.codecs.wan_layers import Past

# At the released size, one anchor's work takes about 150 MB. Further anchors are worked out anew.
BANK_BYTES, BANK_SHARE_OF_CARD = 6 * 2**30, 0.08


class AnchorBank:
    """Each tensor has a row for each view of each slot. They move only to grow."""

    def __init__(self, codec: WanCodec, pass_rows: int, moved: Callable[[], None]) -> None:
        self._codec, self._pass_rows, self._moved = codec, pass_rows, moved
        self._tensors: list[Tensor] = []
        self._slots, self._most_slots, self._encoder_layers = 0, 1, 0

    @property
    def latents(self) -> Tensor:
        return self._tensors[0]

    @property
    def encoder(self) -> list[Tensor]:
        return self._tensors[1 : 1 + self._encoder_layers]

    @property
    def decoder(self) -> list[Tensor]:
        return self._tensors[1 + self._encoder_layers :]

    def begin(self, anchors: Tensor) -> None:
        """Forget all work, and make room for that of [G, V, H, W, 3] frames."""
        self._anchors, views = anchors, anchors.shape[1]
        if self._slots < min(len(anchors), self._most_slots):
            self._moved()
            self._slots, self._tensors = 0, []
            one = self._work_out([0])
            card = card_bytes(anchors.device)
            room = min(BANK_BYTES, int(BANK_SHARE_OF_CARD * card)) if card else BANK_BYTES
            self._most_slots = max(1, room // sum(tensor.nbytes for tensor in one))
            slots = min(len(anchors), self._most_slots)
            self._tensors = [tensor.new_zeros(slots * views, *tensor.shape[1:]) for tensor in one]
            self._slots = slots
        self._held = [-1] * self._slots

    def replace(self, numbers: list[int], anchors: Tensor) -> None:
        """Give these numbers new [len(numbers), V, H, W, 3] frames, and keep the others' work."""
        self._anchors = self._anchors.clone()  # They may share memory with the caller's frames.
        self._anchors[numbers] = anchors
        self._held = [-1 if number in numbers else number for number in self._held]

    def locate(self, numbers: list[int]) -> Tensor:
        """[B, V] the rows that hold these anchors' work, which is done now if need be."""
        wanted = set(numbers)
        if len(wanted) > self._slots:
            raise torch.OutOfMemoryError("a pass has more anchors than the bank has slots")
        # Passes come round in turn. Giving up only the last slots keeps the others useful.
        spare = [slot for slot in reversed(range(self._slots)) if self._held[slot] not in wanted]
        spare.sort(key=lambda slot: self._held[slot] >= 0)
        missing = sorted(wanted - set(self._held))
        for first in range(0, len(missing), self._pass_rows):
            part = missing[first : first + self._pass_rows]
            slots = spare[first : first + len(part)]
            work, rows = self._work_out(part), self._rows(slots).flatten()
            for tensor, new in zip(self._tensors, work, strict=True):
                tensor[rows] = new
            for slot, number in zip(slots, part, strict=True):
                self._held[slot] = number
        slot_of = {number: slot for slot, number in enumerate(self._held)}
        return self._rows([slot_of[number] for number in numbers])

    def _rows(self, slots: list[int]) -> Tensor:
        views = self._anchors.shape[1]
        rows = torch.tensor(slots)[:, None] * views + torch.arange(views)
        return rows.to(self._anchors.device, non_blocking=True)

    def _work_out(self, numbers: list[int]) -> list[Tensor]:
        codec, encoder, decoder = self._codec, Past(), Past()
        pictures = from_pixels(self._anchors[numbers].flatten(0, 1)[:, None], codec.dtype)
        latents = codec.encode_pictures(pictures, encoder)
        codec.decode_pictures(latents, decoder)
        self._encoder_layers = len(encoder.inputs)
        inputs = encoder.inputs + decoder.inputs
        return [latents, *(video[:, :, 0].permute(0, 2, 3, 1) for video in inputs)]
