"""Encoded episodes on the device, and the training windows cut from them."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from oneiro.algorithms.fitting.encoding import WINDOW_STRIDE, Encoded
from oneiro.core.spec import MEMORY_FRAMES
from oneiro.world_model.video.config import CHUNK, FRAMES_PER_LATENT
from oneiro.world_model.video.model import World

# Every rollout passes through an episode's start, so that window counts more than once.
EXTRA_STARTS = 2


class Windows(NamedTuple):
    latents: Tensor  # [B, C, 4, h, w]
    actions: Tensor  # [B, 13, D]
    success: Tensor  # [B, 8] for the generated frames
    text: Tensor  # [B, TEXT_FEATURES]
    violations: Tensor  # [B, 8, channels] of the last eight actions; NaN where unknown


class LatentStore:
    def __init__(self, world: World, parts: Iterable[Encoded] = ()) -> None:
        self._device, action = world.device, world.config.spec.action
        self.whole_windows = world.config.codec.settings.causal
        self.stride = WINDOW_STRIDE if self.whole_windows else 1
        self._rest = torch.tensor(action.rest, device=self._device)
        self._is_absolute = torch.tensor(action.is_absolute, device=self._device)
        if parts := list(parts):
            self.fill(parts)

    def fill(self, parts: list[Encoded]) -> None:
        """Hold these instead. They are used up, so that they are never in memory twice."""
        device, self.latents = self._device, torch.empty(0)

        def joined(name: str) -> Tensor:
            return torch.cat([part[name] for part in parts]).to(device)

        self.actions, self.success = joined("actions"), joined("success")
        self.lengths, self.text = joined("lengths"), joined("text")
        self.first_frames = joined("first_frames")
        unknown = torch.zeros(len(self.actions), 0, device=device)
        self.violations = joined("violations") if "violations" in parts[0] else unknown
        self.states = joined("states") if "states" in parts[0] else unknown
        self._rests = joined("rests") if "rests" in parts[0] else self._rest.expand(len(self), -1)
        sizes, shape = [len(part["latents"]) for part in parts], parts[0]["latents"].shape[1:]
        self.latents = torch.empty(sum(sizes), *shape, dtype=torch.float16, device=device)
        for rows in self.latents.split(sizes):
            rows.copy_(parts.pop(0)["latents"])

        self.offsets = self.lengths.cumsum(dim=0) - self.lengths
        self.succeeded = torch.zeros(len(self), dtype=torch.bool, device=device)
        self.succeeded[torch.repeat_interleave(self.lengths)[self.success]] = True
        held = 1 + 3 * ((self.lengths - 1) // self.stride + 1)
        self._anchors = held.cumsum(dim=0) - held if self.whole_windows else self.offsets

        # A window needs all its frames.
        inside = (self.lengths - CHUNK + self.stride - 1) // self.stride
        counts = torch.where(self.lengths > CHUNK, inside + EXTRA_STARTS, 0)
        episodes = torch.repeat_interleave(counts)
        numbers = torch.arange(len(episodes), device=device) - (counts.cumsum(0) - counts)[episodes]
        self.places = torch.stack([episodes, (numbers - EXTRA_STARTS).clamp(0) * self.stride], 1)

    def __len__(self) -> int:
        return len(self.lengths)

    def draw(self, count: int, random: torch.Generator | None = None) -> Windows:
        chosen = torch.randint(len(self.places), (count,), generator=random, device=self._device)
        return self.windows(*self.places[chosen].unbind(1))

    def places_of(self, rows: Tensor, earlier: Tensor | int = 0) -> tuple[Tensor, Tensor]:
        """The episodes and window steps at or before these rows of `actions`."""
        episodes = torch.searchsorted(self.offsets, rows.contiguous(), right=True) - 1
        steps = (rows - self.offsets[episodes] - earlier).clamp(min=0)
        return episodes, steps // self.stride * self.stride

    def moments(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """[B, C, h, w] latents at or just before these rows, and their [B, S] states."""
        episodes, steps = self.places_of(rows)
        latents = self.windows(episodes, steps).latents[:, :, 1]
        return latents, self.states[self.offsets[episodes] + steps]

    def windows(self, episodes: Tensor, steps: Tensor) -> Windows:
        """The windows in which the policy, at frame `steps`, takes its next eight actions.

        Steps are multiples of `stride`. Before an episode the robot rests, and after it the robot
        holds still.
        """
        device = episodes.device
        first, last = self.offsets[episodes, None], self.lengths[episodes, None] - 1
        anchors, later = self._anchors[episodes, None], torch.arange(3, device=device)
        if self.whole_windows:
            after = 1 + 3 * (steps[:, None].minimum(last) // self.stride) + later
        else:
            after = (steps[:, None] + FRAMES_PER_LATENT * later).minimum(last)
        frames = torch.cat([anchors, anchors + after], dim=1)

        taken = steps[:, None] + torch.arange(-MEMORY_FRAMES, CHUNK, device=device)  # [B, 12]
        rows = first + taken.clamp(min=0).minimum(last)
        before = self._rests[episodes, None]
        actions = torch.where((taken < 0)[..., None], before, self.actions[rows])
        actions = torch.where((taken > last)[..., None], actions * self._is_absolute, actions)
        unseen = (taken > last)[:, MEMORY_FRAMES:, None]
        return Windows(
            latents=self.latents[frames].transpose(1, 2).float(),
            actions=torch.cat([self._rest.expand(len(steps), 1, -1), actions], dim=1),
            success=self.success[rows[:, MEMORY_FRAMES:]],
            text=self.text[episodes],
            violations=self.violations[rows[:, MEMORY_FRAMES:]].masked_fill(unseen, torch.nan),
        )
