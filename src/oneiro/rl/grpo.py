"""The GRPO update, for any trainable policy and the experience of any environment."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from oneiro.core.errors import OneiroError
from oneiro.core.interfaces import Trace, TrainablePolicy
from oneiro.rl.advantages import episode_scores, group_advantages, kept_episodes, valid_steps
from oneiro.rl.experience import Experience
from oneiro.rl.losses import grpo_loss
from oneiro.rl.settings import GrpoSettings

FINAL_RATE_SHARE = 0.05
MAX_GRADIENT_NORM = 1.0


class Grpo:
    def __init__(self, policy: TrainablePolicy, settings: GrpoSettings) -> None:
        self.policy, self.settings = policy, settings
        policy.exploration = settings.exploration
        if not settings.train_vision:
            policy.freeze_vision()
        self._parameters = [p for p in policy.parameters() if p.requires_grad]
        self.optimizer = torch.optim.Adam(self._parameters, settings.rate, fused=True)

    def rate(self, iteration: int) -> float:
        decay = self.settings.decay
        share = float(np.interp(iteration, decay, (1, FINAL_RATE_SHARE))) if decay else 1.0
        return self.settings.rate * share

    def update(self, experience: Experience, iteration: int, seed: int) -> dict[str, float]:
        """Learn from the groups whose scores differ. Without any, nothing is touched."""
        size = self.settings.group_size
        valid = valid_steps(experience.dones)
        scores = episode_scores(experience.rewards, valid)
        for rollout in (~scores.isfinite()).nonzero().flatten().tolist():
            raise OneiroError(
                f"Rollout {rollout} (group {rollout // size}) of iteration {iteration} has the "
                f"reward {scores[rollout].item()}, so the world or the policy is producing NaN. "
                "No weight was changed by it. Check both with `oneiro inspect`."
            )
        kept = kept_episodes(scores, size)
        metrics = {"return": scores.mean().item(), "useful_groups": kept.float().mean().item()}
        chunks = kept[experience.episode_of].nonzero().flatten()
        if not len(chunks):
            return metrics | {"useful_chunks": 0}

        episode = experience.episode_of[chunks]
        advantages = group_advantages(scores, size, self.settings.deviation_floor)[episode]
        length_weights = valid[0].numel() / valid.sum(dim=(1, 2))[episode]
        trace = {name: values[chunks] for name, values in experience.trace.items()}
        for group in self.optimizer.param_groups:
            group["lr"] = self.rate(iteration)
        learned = self._optimise(trace, advantages, length_weights, seed)
        return metrics | learned | {"useful_chunks": len(chunks), "rate": self.rate(iteration)}

    def _optimise(
        self, trace: Trace, advantages: Tensor, length_weights: Tensor, seed: int
    ) -> dict[str, float]:
        count, device = len(advantages), advantages.device
        parts = min(self.settings.minibatches, count)

        def log_prob(rows: Tensor) -> Tensor:
            return self.policy.log_prob({name: values[rows] for name, values in trace.items()})

        with torch.no_grad():
            in_order = torch.arange(count, device=device).tensor_split(parts)
            old = torch.cat([log_prob(rows) for rows in in_order])
        random, history = np.random.default_rng(seed), []
        for _ in range(self.settings.epochs):
            for rows in torch.as_tensor(random.permutation(count), device=device).tensor_split(
                parts
            ):
                advantage = advantages[rows, None]
                everything = torch.ones_like(advantage)  # Only chunks that ran are here.
                loss = grpo_loss(
                    log_prob(rows), old[rows], advantage, everything,
                    self.settings.loss, length_weights[rows],
                )  # fmt: skip
                self.optimizer.zero_grad()
                loss.value.backward()
                norm = torch.nn.utils.clip_grad_norm_(self._parameters, MAX_GRADIENT_NORM)
                self.optimizer.step()
                history.append(torch.stack([*loss, norm]).detach())
        means = torch.stack(history).mean(dim=0)
        if not means.isfinite().all():
            raise OneiroError("The policy's gradient became NaN. Start again with a lower rate.")
        names = ("loss", "ratio", "approx_kl", "clip_fraction", "gradient_norm")
        return dict(zip(names, means.tolist(), strict=True))
