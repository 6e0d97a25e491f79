"""Cross-validating a latent world model: each episode tests the member that never saw it."""

from __future__ import annotations

from dataclasses import dataclass, field

import torch
from torch import Tensor

from oneiro.evaluation.rates import rate_fields, rate_if_any
from oneiro.world_model.latent.model import LatentWorld
from oneiro.world_model.latent.transitions import FOLDS, Transitions, held_out

PREDICTED_CHUNKS = 3
FEWEST_EPISODES, FEWEST_OF_EACH = 30, 10
MOST_ERROR, LEAST_FOLLOWING, LEAST_REWARD_AUC, LEAST_CRITIC_AUC = 0.8, 0.6, 0.75, 0.55


@dataclass(frozen=True)
class EventMetrics:
    episodes: int
    """Those in which it happened."""
    auc: float | None
    """The chance that a chunk with the event is rated above one without it. 0.5 is guessing."""


@dataclass(frozen=True, kw_only=True)
class LatentAudit:
    trusted: bool
    failed: bool
    """It showed a fault. With too few episodes, a model may be neither trusted nor failed."""
    reasons: tuple[str, ...]
    episodes: int
    successes: int
    failures: int
    prediction_error: float | None
    """The squared error of short predictions, as a share of that of predicting no change."""
    follows_actions: float | None
    """The share of episodes that are predicted better with their own residuals than with others."""
    follows_actions_interval: tuple[float, ...] | None
    reward_auc: float | None
    critic_auc: float | None
    """The chance that a frame of a success is valued above a frame of a failure."""
    violations: dict[str, EventMetrics] = field(default_factory=dict)
    warnings: tuple[str, ...] = ()


@torch.no_grad()
def cross_validate(world: LatentWorld, data: Transitions) -> LatentAudit:
    latents = data.latents.expand(FOLDS, -1, -1)
    logits = held_out(world(latents, data.residuals.expand(FOLDS, -1, -1))[1], data.folds)
    values = held_out(world.critic(latents), data.folds)[:, 0]
    reward, *costs = (
        EventMetrics(int(happened.sum()), area_under_curve(own[known], events[known] > 0))
        for happened, own, events, known in zip(
            data.outcomes.T, logits.T, data.events.T, data.labelled.T, strict=True
        )
    )
    episodes, successes = len(data.outcomes), reward.episodes
    critic = area_under_curve(values, data.outcomes[data.episodes, 0])
    error, follows = _predictions(world, data)
    following = rate_if_any(follows) if world.config.base else None

    faults, gaps = [], []
    if len(follows) < FEWEST_EPISODES:
        gaps.append(
            f"It was tested on {len(follows)} episodes, and the audit needs {FEWEST_EPISODES}."
        )
    else:
        faults += _high_error(error)
        if following and following.value < LEAST_FOLLOWING:
            # Few episodes fall short by chance, so that is a fault only beyond the interval.
            reasons = faults if following.high < LEAST_FOLLOWING else gaps
            reasons.append(
                f"It predicts only {following.value:.0%} of episodes better with their own "
                f"residuals than with others, and the audit needs {LEAST_FOLLOWING:.0%}. Record "
                "more episodes that explore, with `oneiro collect --noise 0.15 --vary-noise`."
            )
    if min(successes, episodes - successes) < FEWEST_OF_EACH:
        gaps.append(
            f"It was tested on {successes} successes and {episodes - successes} failures, and the "
            f"audit needs {FEWEST_OF_EACH} of each."
        )
    else:
        faults += _low_auc("Its reward model", reward.auc, LEAST_REWARD_AUC)
        faults += _low_auc("Its critic", critic, LEAST_CRITIC_AUC)
    violations = dict(zip(world.config.events[1:], costs, strict=True))
    warnings = [text for name, cost in violations.items() for text in cost_faults(name, cost)]
    if not world.config.base:
        warnings.append("It was fitted with no --policy, so a residual's effect was not tested.")
    return LatentAudit(
        trusted=not faults and not gaps,
        failed=bool(faults),
        reasons=tuple(faults + gaps) or ("It is within every limit.",),
        episodes=episodes,
        successes=successes,
        failures=episodes - successes,
        prediction_error=error,
        reward_auc=reward.auc,
        critic_auc=critic,
        violations=violations,
        warnings=tuple(warnings),
        **rate_fields(follows_actions=following),
    )


def cost_faults(channel: str, metrics: EventMetrics) -> list[str]:
    if metrics.episodes < FEWEST_OF_EACH:
        return []
    return _low_auc(f"Its cost model for '{channel}'", metrics.auc, LEAST_REWARD_AUC)


def area_under_curve(scores: Tensor, labels: Tensor) -> float | None:
    """Of the ROC curve, with ties counted as halves. None unless both labels occur."""
    positive, negative = scores[labels], scores[~labels].sort().values
    if not len(positive) or not len(negative):
        return None
    below = sum(torch.searchsorted(negative, positive, right=right) for right in (False, True))
    return float(torch.as_tensor(below).double().mean()) / (2 * len(negative))


def _predictions(world: LatentWorld, data: Transitions) -> tuple[float | None, list[bool]]:
    """The relative error, and for each episode whether its own residuals predict it better."""
    steps = max(1, min(PREDICTED_CHUNKS, int(data.remaining.median())))
    tested = data.remaining >= steps
    if not tested.any():
        return None, []
    rows = torch.arange(len(data), device=tested.device)
    truth = data.latents[(rows + steps).clamp(max=len(data) - 1)]

    def errors(shift: int) -> Tensor:
        latents = data.latents.expand(FOLDS, -1, -1)
        for step in range(steps):
            residuals = data.residuals[(rows + step + shift) % len(data)]
            latents, _ = world(latents, residuals.expand(FOLDS, -1, -1))
        return (held_out(latents, data.folds) - truth).square().mean(dim=1) * tested

    own, others = errors(0), errors(len(data) // 2)
    frozen = (data.latents - truth).square().mean(dim=1) * tested
    lead, share_tested = data.mean_by_episode(torch.stack([others - own, tested.float()], 1)).T
    error = float(own.sum() / frozen.sum().clamp(min=1e-12))
    return error, (lead > 0)[share_tested > 0].tolist()


def _high_error(error: float | None) -> list[str]:
    if error is None or error <= MOST_ERROR:
        return []
    return [
        f"Its short predictions have {error:.1%} of the error of predicting no change. The limit "
        f"is {MOST_ERROR:.0%}."
    ]


def _low_auc(named: str, auc: float | None, least: float) -> list[str]:
    if auc is None or auc >= least:
        return []
    return [f"{named} has an AUC of {auc:.2f} on held-out episodes, and the audit needs {least}."]
