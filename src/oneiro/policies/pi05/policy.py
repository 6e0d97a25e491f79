"""pi0.5 as a policy. RL trains its expert alone, which explores by Flow-SDE."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from oneiro.backend.noise import RowNoise
from oneiro.core.interfaces import Noise, Observation, Trace
from oneiro.policies.config import PolicyConfig
from oneiro.policies.flow_sde import FlowPolicy
from oneiro.policies.pi05.network import Pi05Network, Prefix
from oneiro.policies.pi05.spec import Pi05Spec
from oneiro.policies.vla.policy import VlaPolicy

BOS, PAD, STATE_BINS = 2, 0, 256
SEEN = ("frames", "tokens", "mask")
NOT_KEPT = -1


def state_prompt(instruction: str, state: np.ndarray) -> str:
    """`state` is normalised. Below its range it reads -1."""
    bins = np.clip(np.floor((state + 1) * STATE_BINS / 2), -1, STATE_BINS - 1).astype(int)
    return f"Task: {cleaned(instruction)}, State: {' '.join(map(str, bins))};\nAction: "


def cleaned(instruction: str) -> str:
    return instruction.strip().replace("_", " ").replace("\n", " ")


class PrefixCache:
    """The frozen prefix's keys and values, kept from a rollout for the update.

    At the released size a row takes 10 MB. Those beyond `room` are worked out again.
    """

    def __init__(self, room: int) -> None:
        self._room = room
        self._rows: list[tuple[Tensor, Tensor]] = []

    def keep(self, prefix: Prefix) -> Tensor:
        """[B] tickets for `fetch`."""
        rows = len(prefix.mask)
        if prefix.memory.nbytes > self._room:
            return torch.full((rows,), NOT_KEPT)
        self._room -= prefix.memory.nbytes
        self._rows += zip(*prefix, strict=True)
        return torch.arange(len(self._rows) - rows, len(self._rows))

    def fetch(self, tickets: list[int], work_out: Callable[[list[int]], Prefix]) -> Prefix:
        """`work_out` gets the positions of the tickets that were not kept."""
        missing = [place for place, ticket in enumerate(tickets) if ticket == NOT_KEPT]
        fresh = iter(zip(*work_out(missing), strict=True) if missing else ())
        rows = [next(fresh) if ticket == NOT_KEPT else self._rows[ticket] for ticket in tickets]
        return Prefix(
            *(pad_sequence(list(part), batch_first=True) for part in zip(*rows, strict=True))
        )


class Pi05(VlaPolicy, FlowPolicy):
    network: Pi05Network
    checkpoint_spec: Pi05Spec

    def __init__(self, checkpoint_spec: Pi05Spec, config: PolicyConfig) -> None:
        super().__init__(checkpoint_spec, config)
        gelu = "none" if self.options.exact_gelu else "tanh"
        self.network = Pi05Network(checkpoint_spec.size, gelu)
        self.horizon = self.options.horizon or self.chunk
        self.flow_steps, self._cache = self.options.flow_steps or 1, PrefixCache(0)
        self.padded_size = checkpoint_spec.size.padded_action

    @property
    def trained_module(self) -> nn.Module:
        return self.network.expert

    def encode_inputs(
        self, instructions: Sequence[str], state: np.ndarray | None
    ) -> dict[str, Tensor]:
        if state is None or self.options.prompt != "state":
            newline = self._tokenizer("\n")
            known = {text: self._tokenizer(cleaned(text)) + newline for text in set(instructions)}
            prompts = [known[text] for text in instructions]
        else:
            assert self.checkpoint_spec.state is not None
            pairs = zip(instructions, self.checkpoint_spec.state.normalise(state), strict=True)
            prompts = [self._tokenizer(state_prompt(*pair)) for pair in pairs]
        length = self.checkpoint_spec.steps.tokenizing.max_length
        tokens = np.full((len(prompts), length), PAD, np.int64)
        for row, ids in enumerate(prompts):
            tokens[row, : 1 + len(ids)] = [BOS, *ids][:length]
        mask = np.arange(length) <= np.array([len(ids) for ids in prompts])[:, None]
        inputs = {"tokens": torch.from_numpy(tokens), "mask": torch.from_numpy(mask)}
        if state is not None and (relative := self.checkpoint_spec.relative) is not None:
            # [B, 1, D] what the state adds to a chunk, in the network's units. It stays in fp64,
            # because a joint's place can be vast beside the span of its moves.
            pose = np.pad(state, ((0, 0), (0, len(relative))))[:, None, : len(relative)]
            origin = pose * relative / self.checkpoint_spec.actions.span * 2
            inputs["origin"] = torch.from_numpy(origin)
        return inputs

    def trim_padding(self, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        used = int(inputs["mask"].sum(dim=1).max())
        return inputs | {name: inputs[name][:, :used] for name in ("tokens", "mask")}

    def resized(self, frames: Tensor, smooth: bool = True) -> Tensor:
        """[N, H, W, 3] to [N, 3, side, side] levels, in proportion and centred on black."""
        side, is_lerobot = self.network.size.siglip.side, self.checkpoint_spec.layout == "lerobot"
        smooth, ratio = smooth and not is_lerobot, max(frames.shape[1:3]) / side
        height, width = (max(1, int(n / ratio)) for n in frames.shape[1:3])
        if smooth and frames.shape[1:3] != (height, width) and frames.is_cpu:
            # Pillow is what openpi uses. PyTorch, which a GPU takes, is within one level of it.
            pictures = map(Image.fromarray, frames.clamp(0, 255).to(torch.uint8).numpy())
            smaller = [p.resize((width, height), Image.Resampling.BILINEAR) for p in pictures]
            frames = torch.from_numpy(np.stack(smaller))  # type: ignore[arg-type]
        images = frames.permute(0, 3, 1, 2).float()
        if images.shape[2:] != (height, width):
            images = F.interpolate(images, (height, width), mode="bilinear", antialias=smooth)
            images = images if is_lerobot else images.round()
        top, left = (side - height) // 2, (side - width) // 2
        return F.pad(images, (left, side - width - left, top, side - height - top))

    def prefix(self, inputs: dict[str, Tensor]) -> Prefix:
        rough = {name.casefold() for name in self.options.unsmoothed or ()}
        views = zip(self.spec.cameras, self._pictures(inputs["frames"]), strict=True)
        levels = [self.resized(view, name.casefold() not in rough) for name, view in views]
        images = torch.stack(levels, dim=1) / 127.5 - 1
        prefix: Prefix = self.network.prefix(images, inputs["tokens"], inputs["mask"])
        return prefix

    def velocity(self, prefix: Prefix, x: Tensor, time: Tensor) -> Tensor:
        return self.network.expert(x, time, *prefix)

    def decode(self, final: Tensor, steps: int, origin: Tensor | None = None) -> Tensor:
        actions = final[:, :steps, : self.spec.action.size].double()
        if origin is not None:
            actions = actions + origin.to(actions.device)
        return self.checkpoint_spec.actions.restore(actions).float()

    @torch.no_grad()
    def act(self, observation: Observation[Any], noise: Noise | None = None) -> np.ndarray:
        noise = noise or RowNoise(0, int(observation.rows.max()) + 1, self.device)
        inputs = self._inputs(observation) | {"start": self.start_noise(observation.rows, noise)}
        (final,) = self._in_passes(
            lambda part: (self.denoise(self.prefix(part), part["start"])[0][:, -1],), inputs
        )
        return self.decode(final, self.chunk, inputs.get("origin")).cpu().numpy()

    @torch.no_grad()
    def sample(
        self, observation: Observation[Any], steps: int, noise: Noise
    ) -> tuple[Tensor, Trace]:
        inputs = self._inputs(observation)

        def explore(part: dict[str, Tensor]) -> tuple[Tensor, ...]:
            prefix = self.prefix(part)
            explored = self.explore(prefix, part["chosen"], part["start"], part["draw"])
            return *explored, self._cache.keep(prefix)

        draws = self.exploring_noise(observation.rows, noise)
        final, before, after, velocity, time, ticket = self._in_passes(explore, inputs | draws)
        after = after[:, :steps, : self.spec.action.size]
        trace = {"before": before, "after": after, "time": time, "ticket": ticket}
        trace["log_prob"] = self.score(before, after, velocity, time)
        return self.decode(final, steps, inputs.get("origin")), self._kept(inputs | trace)

    def log_prob(self, trace: Trace) -> Tensor:
        def work_out(rows: list[int]) -> Prefix:
            return self.prefix(self._placed({name: trace[name][rows] for name in SEEN}))

        with torch.no_grad():
            prefix = self._cache.fetch(trace["ticket"].tolist(), work_out)
        before, after, time = (trace[name].to(self.device) for name in ("before", "after", "time"))
        return self.score(before, after, self.velocity(prefix, before, time), time)

    def cloning_targets(self, actions: np.ndarray) -> Tensor:
        normalised = torch.from_numpy(self.checkpoint_spec.actions.normalise(actions))
        is_relative = self.checkpoint_spec.relative is not None
        return self._padded(normalised if is_relative else normalised.float())

    def cloning_loss(self, inputs: dict[str, Tensor], targets: Tensor) -> Tensor:
        if "origin" in inputs:
            targets = (targets - self._padded(inputs["origin"])).float()
        noise = torch.randn_like(targets)
        time = 0.001 + 0.999 * torch.rand(len(targets), device=noise.device) ** (1 / 1.5)  # Beta.
        noisy = targets.lerp(noise, time[:, None, None])
        return F.mse_loss(self.velocity(self.prefix(inputs), noisy, time), noise - targets)

    def select_trainable(self, adapter_rank: int, whole: bool = False) -> None:
        prefix = self.network.prefix.requires_grad_(whole)
        for part in prefix.idle_parts():
            part.requires_grad_(False)

    def freeze_vision(self) -> None:
        self.network.prefix.siglip.requires_grad_(False)

    def begin_rollouts(self, cache_bytes: int) -> None:
        self._cache = PrefixCache(cache_bytes)

    def _padded(self, actions: Tensor) -> Tensor:
        return F.pad(actions, (0, self.padded_size - actions.shape[2]))
