"""pi0.5 as a policy. RL trains its expert alone, which explores by Flow-SDE."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn

from oneiro.backend.noise import RowNoise
from oneiro.core.interfaces import Noise, Observation, Trace
from oneiro.policies.config import PolicyConfig
from oneiro.policies.flow_sde import chosen_steps, random_step, step_log_prob, step_times
from oneiro.policies.pi05.network import Pi05Network, Prefix
from oneiro.policies.pi05.prefix_cache import PrefixCache
from oneiro.policies.pi05.spec import Pi05Spec
from oneiro.policies.vla.policy import VlaPolicy

BOS, PAD, STATE_BINS = 2, 0, 256
SEEN = ("frames", "tokens", "mask")


def state_prompt(instruction: str, state: np.ndarray) -> str:
    """`state` is normalised. Below its range it reads -1."""
    bins = np.clip(np.floor((state + 1) * STATE_BINS / 2), -1, STATE_BINS - 1).astype(int)
    return f"Task: {cleaned(instruction)}, State: {' '.join(map(str, bins))};\nAction: "


def cleaned(instruction: str) -> str:
    return instruction.strip().replace("_", " ").replace("\n", " ")


class Pi05(VlaPolicy):
    network: Pi05Network
    checkpoint_spec: Pi05Spec

    def __init__(self, checkpoint_spec: Pi05Spec, config: PolicyConfig) -> None:
        super().__init__(checkpoint_spec, config)
        gelu = "none" if self.options.exact_gelu else "tanh"
        self.network = Pi05Network(checkpoint_spec.size, gelu)
        self.horizon = self.options.horizon or self.chunk
        self._steps, self._cache = self.options.flow_steps or 1, PrefixCache(0)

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

    def denoise(
        self, prefix: Prefix, x: Tensor, chosen: Tensor | None = None, draw: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Every state from `x` on and every mean, [B, steps (+ 1), horizon, padded action].

        Each row's step number `chosen` is random, and adds its `draw`.
        """
        states, means = [x], []
        for number, time in enumerate(step_times(self._steps).to(x.device)):
            velocity = self.network.expert(x, time.expand(len(x)), *prefix)
            mean = x = x - velocity / self._steps
            if chosen is not None and draw is not None:
                mean, std = self._random_step(states[-1], velocity, time.expand(len(x)))
                x = torch.where((chosen == number)[:, None, None], mean + std * draw, x)
            states.append(x)
            means.append(mean)
        return torch.stack(states, dim=1), torch.stack(means, dim=1)

    def decode(self, final: Tensor, steps: int, origin: Tensor | None = None) -> Tensor:
        actions = final[:, :steps, : self.spec.action.size].double()
        if origin is not None:
            actions = actions + origin.to(actions.device)
        return self.checkpoint_spec.actions.restore(actions).float()

    @torch.no_grad()
    def act(self, observation: Observation[Any], noise: Noise | None = None) -> np.ndarray:
        """Even without exploration, the actions depend on the noise that they start from."""
        noise = noise or RowNoise(0, int(observation.rows.max()) + 1, self.device)
        inputs = self._inputs(observation) | {"start": self._draw(observation, noise, self.horizon)}
        (final,) = self._in_passes(
            lambda part: (self.denoise(self.prefix(part), part["start"])[0][:, -1],), inputs
        )
        return self.decode(final, self.chunk, inputs.get("origin")).cpu().numpy()

    @torch.no_grad()
    def sample(
        self, observation: Observation[Any], steps: int, noise: Noise
    ) -> tuple[Tensor, Trace]:
        inputs = self._inputs(observation)
        draws = {
            "chosen": chosen_steps(noise.normal(observation.rows), self._steps),
            "start": self._draw(observation, noise, self.horizon),
            "draw": self._draw(observation, noise, 1 if self.shared_noise else self.horizon),
        }

        def explore(part: dict[str, Tensor]) -> tuple[Tensor, ...]:
            prefix, chosen = self.prefix(part), part["chosen"]
            states, means = self.denoise(prefix, part["start"], chosen, part["draw"])
            rows = torch.arange(len(chosen), device=chosen.device)
            around = states[rows, chosen], states[rows, chosen + 1], means[rows, chosen]
            return states[:, -1], *around, self._cache.keep(prefix)

        final, before, after, mean, ticket = self._in_passes(explore, inputs | draws)
        time = step_times(self._steps).to(self.device)[draws["chosen"].to(self.device)]
        after = after[:, :steps, : self.spec.action.size]
        log_prob = self._log_prob(after, mean, self._random_step(before, before, time)[1])
        trace = {"before": before, "after": after, "time": time, "ticket": ticket}
        actions = self.decode(final, steps, inputs.get("origin"))
        return actions, self._kept(inputs | trace | {"log_prob": log_prob})

    def log_prob(self, trace: Trace) -> Tensor:
        def work_out(rows: list[int]) -> Prefix:
            return self.prefix(self._placed({name: trace[name][rows] for name in SEEN}))

        with torch.no_grad():
            prefix = self._cache.fetch(trace["ticket"].tolist(), work_out)
        before, after, time = (trace[name].to(self.device) for name in ("before", "after", "time"))
        velocity = self.network.expert(before, time, *prefix)
        return self._log_prob(after, *self._random_step(before, velocity, time))

    def cloning_targets(self, actions: np.ndarray) -> Tensor:
        normalised = torch.from_numpy(self.checkpoint_spec.actions.normalise(actions))
        return self._padded(
            normalised.float() if self.checkpoint_spec.relative is None else normalised
        )

    def cloning_loss(self, inputs: dict[str, Tensor], targets: Tensor) -> Tensor:
        if "origin" in inputs:
            targets = (targets - self._padded(inputs["origin"])).float()
        noise = torch.randn_like(targets)
        time = 0.001 + 0.999 * torch.rand(len(targets), device=noise.device) ** (1 / 1.5)  # Beta.
        noisy = targets.lerp(noise, time[:, None, None])
        return F.mse_loss(self.network.expert(noisy, time, *self.prefix(inputs)), noise - targets)

    def select_trainable(self, adapter_rank: int, whole: bool = False) -> None:
        prefix = self.network.prefix.requires_grad_(whole)
        for part in prefix.idle_parts():
            part.requires_grad_(False)

    def freeze_vision(self) -> None:
        self.network.prefix.siglip.requires_grad_(False)

    def begin_rollouts(self, cache_bytes: int) -> None:
        self._cache = PrefixCache(cache_bytes)

    def _padded(self, actions: Tensor) -> Tensor:
        return F.pad(actions, (0, self.network.size.padded_action - actions.shape[2]))

    def _draw(self, observation: Observation[Any], noise: Noise, rows: int) -> Tensor:
        return noise.normal(observation.rows, rows, self.network.size.padded_action)

    def _random_step(self, x: Tensor, velocity: Tensor, time: Tensor) -> tuple[Tensor, Tensor]:
        return random_step(x, velocity, time, self._steps, self.exploration, self.shared_noise)

    def _log_prob(self, after: Tensor, mean: Tensor, std: Tensor) -> Tensor:
        return step_log_prob(after, mean, std, self.shared_noise)
