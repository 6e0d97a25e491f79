"""OpenVLA-OFT as a policy. It explores by sampling each token at a temperature."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from oneiro.backend.device import sent_to
from oneiro.core.errors import OneiroError
from oneiro.core.interfaces import Noise, Observation, Trace
from oneiro.nn.lora import LoraLinear
from oneiro.policies.config import PolicyConfig
from oneiro.policies.openvla.actions import decoding_table, nearest_tokens
from oneiro.policies.openvla.network import OpenVlaNetwork
from oneiro.policies.openvla.spec import OpenVlaSpec
from oneiro.policies.openvla.tuned import tuned_features, tuned_logits
from oneiro.policies.repeats import REPEATS, repeated_rows
from oneiro.policies.vla import adapters
from oneiro.policies.vla.policy import VlaPolicy

PROMPT = "In: What action should the robot take to {}?\nOut: "
BOS, PROMPT_TOKENS = 1, 128
INPUTS = "frames", "tokens", "mask"
# The towers' output for a micro-batch's distinct rows, where it has been computed beforehand.
FEATURES = "features"
# The tuned towers keep an eighth of the activations that the memory plan allows a row.
TOWER_MICRO_BATCHES = 6
# Behaviour cloning spreads a target over about this many bins, so that neighbours learn together.
TARGET_SPREAD = 3.0


def token_log_prob(logits: Tensor, tokens: Tensor, temperature: float) -> Tensor:
    """From [..., vocabulary] logits, the [...] log-probability of `tokens`."""
    log_probs = (logits.float() / temperature).log_softmax(dim=-1)
    return log_probs.gather(-1, tokens[..., None]).squeeze(-1)


def _distinct_rows(inputs: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
    """The [M] rows that need to be run, and for each of all [B] its place among those."""
    is_new = ~repeated_rows(*(inputs[name] for name in INPUTS))
    # Prompts of one length share a call of attention if they are neighbours.
    order = inputs["mask"].cpu()[is_new].sum(dim=1).argsort(stable=True)
    return is_new.nonzero()[order, 0], order.argsort()[is_new.cumsum(dim=0) - 1]


class OpenVla(VlaPolicy):
    network: OpenVlaNetwork
    table: Tensor
    image_mean: Tensor
    image_std: Tensor

    def __init__(self, checkpoint_spec: OpenVlaSpec, config: PolicyConfig) -> None:
        super().__init__(checkpoint_spec, config)
        self.network = checkpoint_spec.network()
        flip = bool(self.options.flip_gripper)
        self._coding = checkpoint_spec.statistics, checkpoint_spec.size.bins, flip
        towers = checkpoint_spec.normalisations
        for name, values in (
            ("table", decoding_table(*self._coding)),
            ("image_mean", [value for part in towers for value in part.mean]),
            ("image_std", [value for part in towers for value in part.std]),
        ):
            constant = torch.tensor(values, dtype=torch.float32, device="cpu")
            self.register_buffer(name, constant, persistent=False)

    def encode_inputs(
        self, instructions: Sequence[str], state: np.ndarray | None
    ) -> dict[str, Tensor]:
        tokens = np.zeros((len(instructions), PROMPT_TOKENS), np.int64)
        mask = np.zeros(tokens.shape, bool)
        prompts = {text: self._tokenizer(PROMPT.format(text.lower())) for text in set(instructions)}
        for row, text in enumerate(instructions):
            if len(ids := prompts[text]) >= PROMPT_TOKENS:
                raise OneiroError(
                    f"The instruction {text!r:.80} makes a prompt of {len(ids)} tokens, and "
                    f"OpenVLA-OFT takes {PROMPT_TOKENS - 1}. Shorten it."
                )
            tokens[row, -len(ids) :], mask[row, -len(ids) :] = ids, True
        tokens[:, 0], mask[:, 0] = BOS, True
        return {"tokens": torch.from_numpy(tokens), "mask": torch.from_numpy(mask)}

    def trim_padding(self, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        used = inputs["mask"].any(dim=0)
        return inputs | {name: inputs[name][:, used] for name in ("tokens", "mask")}

    def resized(self, frames: Tensor) -> Tensor:
        """[N, H, W, 3] to [N, 3, side, side] whole levels, whatever the aspect ratio."""
        images, side = frames.permute(0, 3, 1, 2).float(), self.network.size.dino.side
        if images.shape[2:] != (side, side):
            images = F.interpolate(images, (side, side), mode="bicubic", antialias=True)
        return images.clamp(0, 255).round()

    def normalised(self, resized: Tensor) -> Tensor:
        mean, std = self.image_mean[:, None, None], self.image_std[:, None, None]
        return (resized.repeat(1, 2, 1, 1) / 255 - mean) / std

    def images(self, inputs: dict[str, Tensor]) -> Tensor:
        """[B, V, 6, side, side]"""
        views = self._pictures(inputs["frames"])
        return torch.stack([self.normalised(self.resized(view)) for view in views], dim=1)

    def logits(self, inputs: dict[str, Tensor]) -> Tensor:
        """[B, chunk, D, bins]"""
        images, shape = self.images(inputs), (self.chunk, self.spec.action.size)
        logits = self.network(images, inputs["tokens"], inputs["mask"], shape[0] * shape[1])
        return logits.unflatten(1, shape)

    @property
    def is_tuned(self) -> bool:
        """Whether GRPO runs the tuned path. A small policy would not repay its compilation."""
        return self.footprint.is_large and isinstance(self.network.action_head, LoraLinear)

    def _grpo_logits(self, inputs: dict[str, Tensor]) -> Tensor:
        """What `logits` gives, for `inputs` on any device."""
        if not self.is_tuned:
            return self.logits(self._placed(inputs))
        inputs, shape = self.trim_padding(inputs), (self.chunk, self.spec.action.size)
        rows, copies = _distinct_rows(inputs)
        features = inputs.get(FEATURES)
        if features is None:
            features = self._features(inputs["frames"][rows])
        tokens, mask = inputs["tokens"][rows], inputs["mask"][rows]
        logits = tuned_logits(self.network, features, tokens, mask, shape[0] * shape[1])
        return logits[sent_to(self.device, copies)].unflatten(1, shape)

    def _features(self, frames: Tensor) -> Tensor:
        return tuned_features(self.network, self.images({"frames": frames.to(self.device)}))

    def micro_batches(self, parts: Iterable[Trace]) -> Iterator[Trace]:
        """On one micro-batch, the towers' kernels take longer to launch than to run.

        So the tuned path runs them for several at once, and again once those have their gradients.
        """
        parts = iter(parts)
        while together := list(islice(parts, TOWER_MICRO_BATCHES if self.is_tuned else 1)):
            if len(together) == 1:
                yield together[0]
                continue
            frames = [part["frames"][_distinct_rows(part)[0]] for part in together]
            joined = torch.cat(frames).to(self.device)
            with torch.no_grad():
                features = self._features(joined)
            learns = any(weight.requires_grad for weight in self.network.dino.parameters())
            shares = features.requires_grad_(learns).split([len(part) for part in frames])
            for part, share in zip(together, shares, strict=True):
                yield part | {FEATURES: share}
            if learns:
                torch.autograd.backward(self._features(joined), features.grad)

    def decode(self, tokens: Tensor) -> Tensor:
        return self.table[tokens, torch.arange(tokens.shape[-1], device=tokens.device)]

    @torch.no_grad()
    def act(self, observation: Observation[Any], noise: Noise | None = None) -> np.ndarray:
        inputs = self._inputs(observation)
        (tokens,) = self._in_passes(lambda part: (self.logits(part).argmax(dim=3),), inputs)
        return self.decode(tokens).cpu().numpy()

    @torch.no_grad()
    def sample(
        self, observation: Observation[Any], steps: int, noise: Noise
    ) -> tuple[Tensor, Trace]:
        inputs = self._inputs(observation)
        (logits,) = self._in_passes(lambda part: (self._grpo_logits(part)[:, :steps],), inputs)
        shares = torch.special.ndtr(noise.normal(observation.rows, *logits.shape[1:3], 1))
        below = (logits / self.exploration).softmax(dim=3).cumsum(dim=3)
        sampled = (below < shares.to(below.device) * below[..., -1:]).sum(dim=3)
        log_prob = token_log_prob(logits, sampled, self.exploration)
        trace = inputs | {"sampled": sampled, "log_prob": log_prob}
        if self.is_tuned:
            trace[REPEATS] = repeated_rows(*(inputs[name] for name in INPUTS))
        return self.decode(sampled), self._kept(trace)

    def log_prob(self, trace: Trace) -> Tensor:
        sampled = sent_to(self.device, trace["sampled"])
        logits = self._grpo_logits(trace)[:, : sampled.shape[1]]
        return token_log_prob(logits, sampled, self.exploration)

    def cloning_targets(self, actions: np.ndarray) -> Tensor:
        return torch.from_numpy(nearest_tokens(actions, *self._coding))

    def cloning_loss(self, inputs: dict[str, Tensor], targets: Tensor) -> Tensor:
        logits = self.logits(inputs)
        distance = torch.arange(logits.shape[3], device=logits.device) - targets[..., None]
        wanted = (-((distance / TARGET_SPREAD) ** 2) / 2).softmax(dim=3)
        return -(wanted * logits.log_softmax(dim=3)).sum(dim=3).mean()

    def select_trainable(self, adapter_rank: int, whole: bool = False) -> None:
        has_adapters = any(map(adapters.is_adapter, self.changed))
        if adapter_rank and not has_adapters:
            adapters.add_adapters(self.network, adapter_rank)

    def freeze_vision(self) -> None:
        self.network.dino.requires_grad_(False)
        self.network.siglip.requires_grad_(False)
