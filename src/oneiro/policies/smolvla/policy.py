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
from oneiro.policies.flow_sde import chosen_steps, random_step, step_log_prob, step_times
from oneiro.policies.smolvla.saving import write_checkpoint
from oneiro.policies.smolvla.spec import SmolVlaSpec

TRAINED = ("model.vlm_with_expert.lm_expert.", "model.action_")
TOKENS, TOKEN_MASK = "observation.language.tokens", "observation.language.attention_mask"
PASS_ROWS = 32

Processor = Callable[[Any], Any]


class SmolVla(nn.Module):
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
        self._source, self._steps = source, options.flow_steps
        # SmolVLA pads a picture in its own way, so it is given none of our padding.
        boxes = {one.camera.casefold(): robot.picture_of(one.camera) for one in robot.padded}
        self._boxes = [boxes.get(name.casefold(), (slice(None),) * 2) for name in self.cameras]
        for name, weight in network.named_parameters():
            weight.requires_grad_(name.startswith(TRAINED))
            weight.data = weight.data.float() if weight.requires_grad else weight.data

    def act(self, observation: Observation[Tensor], noise: Noise) -> Tensor:
        """Even without exploration, the actions depend on the noise that they start from."""

        def denoise(rows: Tensor, x: Tensor) -> tuple[Tensor]:
            prefix = self._prefix(self._batch(observation, rows))
            for time in step_times(self._steps).to(x.device):
                x = x - self._velocity(prefix, x, time.expand(len(x))) / self._steps
            return (self._decoded(x, self.chunk),)

        return self._in_passes(denoise, self._draw(observation, noise, self.horizon))[0]

    def sample(
        self, observation: Observation[Tensor], steps: int, noise: Noise
    ) -> tuple[Tensor, Trace]:
        """One denoising step of each row, chosen at random, adds noise and is scored."""
        chosen = chosen_steps(noise.normal(observation.rows), self._steps)
        times = step_times(self._steps).to(chosen.device)

        def explore(rows: Tensor, x: Tensor, draw: Tensor) -> tuple[Tensor, ...]:
            prefix = self._prefix(self._batch(observation, rows))
            before, after, score = (torch.zeros_like(x) for _ in range(3))
            for number, time in enumerate(times[:, None].expand(-1, len(x))):
                velocity, random = self._velocity(prefix, x, time), chosen[rows] == number
                mean, std = self._random_step(x, velocity, time)
                drawn = mean + std * draw
                before[random], after[random] = x[random], drawn[random]
                score[random, :steps] = self._score(drawn[:, :steps], mean, std)[random]
                x = torch.where(random[:, None, None], drawn, x - velocity / self._steps)
            after, score = (part[:, :steps, : self.action_size] for part in (after, score))
            return self._decoded(x, steps), before, after, score, *(p.cpu() for p in prefix)

        start = self._draw(observation, noise, self.horizon)
        draw = self._draw(observation, noise, 1 if self.shared_noise else self.horizon)
        actions, *kept = self._in_passes(explore, start, draw)
        trace = dict(zip(("before", "after", "log_prob", "memory", "mask"), kept, strict=True))
        return actions, trace | {"time": times[chosen]}

    def log_prob(self, trace: Trace) -> Tensor:
        before, time = trace["before"], trace["time"]
        prefix = trace["memory"].to(before.device), trace["mask"].to(before.device)
        velocity = self._velocity(prefix, before, time)
        return self._score(trace["after"], *self._random_step(before, velocity, time))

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

    def _velocity(self, prefix: tuple[Tensor, Tensor], x: Tensor, time: Tensor) -> Tensor:
        from transformers import DynamicCache

        (memory, mask), cache = prefix, DynamicCache()
        for number, pair in enumerate(memory.unbind(1)):
            cache.update(pair[:, 0].float(), pair[:, 1].float(), number)
        velocity: Tensor = self.network.model.denoise_step(mask, cache, x, time)
        return velocity

    def _draw(self, observation: Observation[Tensor], noise: Noise, steps: int) -> Tensor:
        return noise.normal(observation.rows, steps, self.network.config.max_action_dim)

    def _random_step(self, x: Tensor, velocity: Tensor, time: Tensor) -> tuple[Tensor, Tensor]:
        return random_step(x, velocity, time, self._steps, self.exploration, self.shared_noise)

    def _score(self, after: Tensor, mean: Tensor, std: Tensor) -> Tensor:
        return step_log_prob(after, mean, std, self.shared_noise)

    def _in_passes(
        self, work: Callable[..., tuple[Tensor, ...]], *draws: Tensor
    ) -> tuple[Tensor, ...]:
        rows = torch.arange(len(draws[0]), device=draws[0].device)
        return InPasses(work, PASS_ROWS, "run the policy on")(rows, *draws)
