"""The GRPO update, for any trainable policy and the experience of any environment.

Several ranks make the same update as one would: a minibatch is chosen among all their chunks,
and each rank passes over those that it holds.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from oneiro.algorithms.grpo.advantages import (
    Weighed,
    episode_scores,
    group_advantages,
    kept_episodes,
    valid_steps,
)
from oneiro.algorithms.grpo.experience import Experience
from oneiro.algorithms.grpo.losses import chunk_kl, grpo_loss, log_ratios, step_kl
from oneiro.algorithms.grpo.settings import GrpoSettings
from oneiro.backend.device import sent_to
from oneiro.core.errors import OneiroError
from oneiro.core.interfaces import Trace
from oneiro.policies.base import TrainablePolicy
from oneiro.policies.repeats import REPEATS, split_by_observation
from oneiro.training.parallel import Alone, own_part, whole
from oneiro.training.ranks import Ranks

FINAL_LEARNING_RATE_SHARE = 0.05
MAX_GRADIENT_NORM = 1.0
MEANS = ("loss", "ratio", "approx_kl", "clip_fraction", "kl_to_start", "ratio_drift")


class _Chunks(NamedTuple):
    """All that this rank ran, useful or not."""

    trace: Trace
    advantages: Tensor  # [N]
    length_weights: Tensor  # [N]

    def part(self, rows: Tensor) -> Trace:
        return {name: values[sent_to(values.device, rows)] for name, values in self.trace.items()}


class Grpo:
    def __init__(
        self,
        policy: TrainablePolicy,
        settings: GrpoSettings,
        parallel: Alone,
        ranks: Ranks,
        micro_batch: int | None = None,
    ) -> None:
        self.policy, self.settings, self.micro_batch = policy, settings, micro_batch
        self._parallel, self._ranks = parallel, ranks
        policy.exploration = settings.exploration
        self.parameters = [weight for weight in policy.parameters() if weight.requires_grad]
        if not self.parameters:
            raise OneiroError("All the policy's weights are frozen. Let some require a gradient.")
        first, second = settings.betas
        self.optimizer = torch.optim.AdamW(
            self.parameters, settings.rate, (first, second), settings.epsilon,
            settings.weight_decay, fused=True,
        )  # fmt: skip
        self._initial_weights = self._on_the_host() if settings.kl else []

    def _learning_rate(self, iteration: int) -> float:
        decay = self.settings.decay
        share = float(np.interp(iteration, decay, (1, FINAL_LEARNING_RATE_SHARE))) if decay else 1.0
        return self.settings.rate * share

    def update(
        self, experience: Experience, iteration: int, seed: int, weighed: Weighed | None = None
    ) -> dict[str, float]:
        """Learn from the groups whose scores differ, or as a constraint has `weighed` them.

        Without any such group, nothing is touched.
        """
        size, valid = self.settings.group_size, valid_steps(experience.dones)
        scores, episode = episode_scores(experience.rewards, valid), experience.episode_of
        advantages, kept = weighed or Weighed(
            group_advantages(scores, size, self.settings.deviation_floor),
            kept_episodes(scores, size),
        )
        useful = (kept & (not experience.discarded))[episode].nonzero().flatten().cpu()
        own = experience.to_pool(scores), experience.to_pool(kept), experience.order[useful]
        scores_by_rank, kept_by_rank, orders = zip(*self._ranks.gather(own), strict=True)
        everyone = torch.cat(scores_by_rank)
        if not_finite := (~everyone.isfinite()).nonzero().flatten().tolist():
            rollout = not_finite[0]
            raise OneiroError(
                f"Rollout {rollout} (group {rollout // size}) of iteration {iteration} has the "
                f"reward {everyone[rollout].item()}, so the world or the policy is producing NaN. "
                "No weight was changed by it. Check both with `oneiro inspect`."
            )
        order = torch.cat(orders).sort().values
        metrics = {
            "return": everyone.mean().item(),
            "useful_groups": torch.cat(kept_by_rank).float().mean().item(),
            "useful_chunks": len(order),
        }
        if not len(order):
            return metrics

        # For each useful chunk of any rank, its row here, or -1.
        rows = torch.full_like(order, -1)
        rows[torch.searchsorted(order, experience.order[useful])] = useful
        length_weights = valid[0].numel() / valid.sum(dim=(1, 2))
        chunks = _Chunks(dict(experience.trace), advantages[episode], length_weights[episode])
        if self.settings.kl:
            chunks.trace["at_start"] = self._at_start(chunks, useful)
        learning_rate = self._learning_rate(iteration)
        for group in self.optimizer.param_groups:
            group["lr"] = learning_rate
        return metrics | self._optimise(chunks, rows, seed) | {"rate": learning_rate}

    def _optimise(self, chunks: _Chunks, rows: Tensor, seed: int) -> dict[str, float]:
        random, parts = np.random.default_rng(seed), min(self.settings.minibatches, len(rows))
        history: list[Tensor] = []
        norms = []
        for _ in range(self.settings.epochs):
            for minibatch in rows[random.permutation(len(rows))].tensor_split(parts):
                history.append(self._gradient(chunks, minibatch, first=not history))
                norm = torch.nn.utils.clip_grad_norm_(self.parameters, MAX_GRADIENT_NORM)
                norms.append(whole(norm))
                self.optimizer.step()
                self.optimizer.zero_grad()
        totals = torch.stack(self._ranks.gather(torch.stack(history).cpu())).sum(dim=0)
        metrics = dict(zip(MEANS, totals.mean(dim=0).tolist(), strict=True))
        metrics |= {
            "ratio_drift": totals[0, -1].item(),
            "gradient_norm": torch.stack(norms).mean().item(),
        }
        if not np.isfinite(list(metrics.values())).all():
            raise OneiroError(
                "The policy's gradient became NaN. Start again with a lower learning rate "
                "(--grpo.rate)."
            )
        if not self.settings.kl:
            del metrics["kl_to_start"]
        return metrics

    def _gradient(self, chunks: _Chunks, minibatch: Tensor, first: bool) -> Tensor:
        """Returns this rank's terms of the minibatch's `MEANS`."""
        while True:
            try:
                return self._accumulate(chunks, minibatch, first)
            except torch.OutOfMemoryError:
                pass  # Retrying in here would keep the failed pass's tensors alive.
            tried = min(self.micro_batch or len(minibatch), len(minibatch))
            if tried == 1 or self._ranks.count > 1:  # Other ranks could not follow a retry.
                raise OneiroError(
                    f"The GPU has no room for a micro-batch of {tried}. Pass a smaller "
                    "--memory.micro-batch, --memory.recompute True or --memory.offload update, "
                    "with --resume."
                )
            self.micro_batch = tried // 2
            self.optimizer.zero_grad()

    def _accumulate(self, chunks: _Chunks, minibatch: Tensor, first: bool) -> Tensor:
        pieces = self._pieces(chunks, minibatch[minibatch >= 0])
        passes, terms = self._parallel.passes(len(pieces)), []
        padded = pieces + (torch.zeros(1, dtype=torch.long),) * (passes - len(pieces))
        for number, trace in enumerate(self.policy.micro_batches(map(chunks.part, padded))):
            rows = padded[number]
            share = len(rows) / len(minibatch) if number < len(pieces) else 0.0
            with self._parallel.accumulating(last=number == passes - 1):
                means = self._means(chunks, rows, trace, first)
                (means[0] * (share * self._ranks.count)).backward()
            terms.append(means.detach() * share)
        return torch.stack(terms).sum(dim=0)

    def _means(self, chunks: _Chunks, rows: Tensor, trace: Trace, first: bool) -> Tensor:
        device = chunks.advantages.device
        log_prob, sampled = self._parallel.forward(trace), sent_to(device, trace["log_prob"])
        # Before any step the weights are those that sampled, and the rest would be rounding.
        old = log_prob.detach() if first else sampled
        rows = sent_to(device, rows)
        advantage, weights = chunks.advantages[rows, None], chunks.length_weights[rows]
        everything = torch.ones_like(advantage)  # Only chunks that ran are here.
        loss = grpo_loss(log_prob, old, advantage, everything, self.settings.loss, weights)
        kl = log_prob.new_zeros(())
        if self.settings.kl:
            estimate = step_kl if self.settings.kl_per_step else chunk_kl
            kl = estimate(log_prob, trace["at_start"]).mean()
        drift = log_ratios(log_prob.detach(), sampled, self.settings.loss).expm1().abs().mean()
        return torch.stack([loss.value + self.settings.kl * kl, *loss[1:], kl, drift])

    def _pieces(self, chunks: _Chunks, rows: Tensor) -> tuple[Tensor, ...]:
        if not len(rows):
            return ()
        most = self.micro_batch or len(rows)
        if REPEATS in chunks.trace:
            return split_by_observation(rows, chunks.trace[REPEATS], most)
        return rows.tensor_split(-(-len(rows) // most))

    @torch.no_grad()
    def _at_start(self, chunks: _Chunks, useful: Tensor) -> Tensor:
        """The starting policy's log-probabilities. The device never holds both policies."""
        log_prob = chunks.trace["log_prob"].to(chunks.advantages.device, copy=True)
        with self._starting_weights(), self._parallel.acting():
            for rows in self._pieces(chunks, useful):
                log_prob[rows] = self.policy.log_prob(chunks.part(rows))
        return log_prob

    @contextmanager
    def _starting_weights(self) -> Iterator[None]:
        present = self._on_the_host()
        self._put(self._initial_weights)
        yield
        self._put(present)

    def _on_the_host(self) -> list[Tensor]:
        return [own_part(weight.detach()).to("cpu", copy=True) for weight in self.parameters]

    def _put(self, values: list[Tensor]) -> None:
        for weight, value in zip(self.parameters, values, strict=True):
            own_part(weight.detach()).copy_(value)
