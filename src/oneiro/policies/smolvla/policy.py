"""SmolVLA as a plug-in. Its action expert learns, and explores by Flow-SDE."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from oneiro.backend.passes import InPasses
from oneiro.core.interfaces import Noise, Observation, Trace
from oneiro.core.spec import Spec
from oneiro.data.layout import ACTION
from oneiro.policies.flow_sde import FlowPolicy
from oneiro.policies.smolvla.saving import write_checkpoint
from oneiro.policies.smolvla.spec import SmolVlaSpec

TRAINED = ("model.vlm_with_expert.lm_expert.", "model.action_")
TOKENS, TOKEN_MASK = "observation.language.tokens", "observation.language.attention_mask"
TRACE_KEYS = ("before", "after", "time", "log_prob", "memory", "mask")
PASS_ROWS = 32

Processor = Callable[[Any], Any]


class SmolVla(nn.Module, FlowPolicy):
    """P is the length of the prefix: the tokens of the pictures, the instruction and the state.

    Nothing that makes the prefix learns. So a trace keeps its keys and values, on the host.
    """

    def __init__(
        self, network: Any, before: Processor, after: Processor, source: SmolVlaSpec, robot: Spec
    ) -> None:
        super().__init__()
        options = source.options
        assert options.cameras and options.chunk and options.horizon and options.flow_steps  # noqa: PT018
        self.cameras, self.chunk, self.horizon = options.cameras, options.chunk, options.horizon
        self.state_size, self.action_size = source.state_size, source.action_size
        self.exploration, self.shared_noise = 1.0, False
        self.network, self._before, self._after = network, before, after
        self._source, self.flow_steps = source, options.flow_steps
        self.padded_size = network.config.max_action_dim
        # SmolVLA pads a picture in its own way, so it is given none of our padding.
        boxes = {one.camera.casefold(): robot.picture_of(one.camera) for one in robot.padded}
        self._boxes = [boxes.get(name.casefold(), (slice(None),) * 2) for name in self.cameras]
        for name, weight in network.named_parameters():
            weight.requires_grad_(name.startswith(TRAINED))
            weight.data = weight.data.float() if weight.requires_grad else weight.data

    def act(self, observation: Observation[Tensor], noise: Noise) -> Tensor:
        def denoise(rows: Tensor, start: Tensor) -> tuple[Tensor]:
            states, _ = self.denoise(self._prefix(self._batch(observation, rows)), start)
            return (self._decoded(states[:, -1], self.chunk),)

        return self._in_passes(denoise, self.start_noise(observation.rows, noise))[0]

    def sample(
        self, observation: Observation[Tensor], steps: int, noise: Noise
    ) -> tuple[Tensor, Trace]:
        def explore(rows: Tensor, *draws: Tensor) -> tuple[Tensor, ...]:
            prefix = self._prefix(self._batch(observation, rows))
            final, before, after, velocity, time = self.explore(prefix, *draws)
            score = self.score(before, after[:, :steps], velocity, time)
            after, score = (part[:, :steps, : self.action_size] for part in (after, score))
            memory, mask = (part.cpu() for part in prefix)
            return self._decoded(final, steps), before, after, time, score, memory, mask

        draws = self.exploring_noise(observation.rows, noise)
        actions, *kept = self._in_passes(explore, draws["chosen"], draws["start"], draws["draw"])
        return actions, dict(zip(TRACE_KEYS, kept, strict=True))

    def log_prob(self, trace: Trace) -> Tensor:
        before, time = trace["before"], trace["time"]
        prefix = trace["memory"].to(before.device), trace["mask"].to(before.device)
        return self.score(before, trace["after"], self.velocity(prefix, before, time), time)

    def loss(self, observation: Observation[Tensor], actions: Tensor) -> Tensor:
        batch = self._batch(observation, torch.arange(len(actions)), {ACTION: actions})
        loss: Tensor = self.network(batch)[0]
        return loss

    def freeze_vision(self) -> None:
        """It never learns."""

    def save(self, folder: Path) -> None:
        trained = {n: w for n, w in self.network.named_parameters() if w.requires_grad}
        write_checkpoint(self._source, trained, folder)

    def _batch(
        self, observation: Observation[Tensor], rows: Tensor, more: Trace | None = None
    ) -> dict[str, Any]:
        """Passes those rows through the checkpoint's preprocessor."""
        assert observation.state is not None
        pictures = observation.frames[rows].permute(1, 0, 4, 2, 3) / 255  # [V, B, 3, H, W]
        views = zip(self._source.camera_keys, pictures, self._boxes, strict=True)
        batch: dict[str, Any] = {key: view[..., *box] for key, view, box in views}
        batch[self._source.state_key] = observation.state[rows]
        batch["task"] = [observation.instructions[row] for row in rows.tolist()]
        return dict(self._before(batch | (more or {})))

    def _decoded(self, x: Tensor, steps: int) -> Tensor:
        """The rows must be the latest `_batch`'s, since relative actions count from its state."""
        actions: Tensor = self._after(x[:, :steps, : self.action_size])
        return actions

    def _prefix(self, batch: dict[str, Any]) -> tuple[Tensor, Tensor]:
        """[B, layers, 2, heads, P, width] keys and values, and [B, P] which are no padding."""
        from lerobot.policies.common.vla_utils import make_att_2d_masks

        network = self.network
        tokens, mask, blocks = network.model.embed_prefix(
            *network.prepare_images(batch), batch[TOKENS], batch[TOKEN_MASK],
            network.prepare_state(batch),
        )  # fmt: skip
        _, cache = network.model.vlm_with_expert.forward(
            make_att_2d_masks(mask, blocks), mask.cumsum(dim=1) - 1, None, [tokens, None], True
        )
        pairs = [torch.stack([layer.keys, layer.values], dim=1) for layer in cache.layers]
        return torch.stack(pairs, dim=1), mask

    def velocity(self, prefix: tuple[Tensor, Tensor], x: Tensor, time: Tensor) -> Tensor:
        from transformers import DynamicCache

        (memory, mask), cache = prefix, DynamicCache()
        for number, pair in enumerate(memory.unbind(1)):
            cache.update(pair[:, 0].float(), pair[:, 1].float(), number)
        velocity: Tensor = self.network.model.denoise_step(mask, cache, x, time)
        return velocity

    def _in_passes(
        self, work: Callable[..., tuple[Tensor, ...]], *draws: Tensor
    ) -> tuple[Tensor, ...]:
        rows = torch.arange(len(draws[0]), device=draws[0].device)
        return InPasses(work, PASS_ROWS, "run the policy on")(rows, *draws)
