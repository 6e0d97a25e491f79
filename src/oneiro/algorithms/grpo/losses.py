"""The clipped, masked GRPO objective and the estimators around it."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from oneiro.algorithms.grpo.settings import LossSettings

_SUMMED_AXES = {"token": (), "action": (2,), "chunk": (1, 2)}


class Loss(NamedTuple):
    value: Tensor
    ratio: Tensor
    approx_kl: Tensor
    clip_fraction: Tensor


def log_ratios(log_probs: Tensor, old_log_probs: Tensor, settings: LossSettings) -> Tensor:
    axes, log_ratio = _SUMMED_AXES[settings.ratio], log_probs - old_log_probs
    return log_ratio.sum(dim=axes, keepdim=True) if axes else log_ratio


def grpo_loss(
    log_probs: Tensor,
    old_log_probs: Tensor,
    advantages: Tensor,
    mask: Tensor,
    settings: LossSettings,
    length_weights: Tensor | None = None,
) -> Loss:
    """Log-probabilities are [N, K, D]; advantages and mask are [N, K] or [N, 1].

    `length_weights` [N] is the step limit over the episode's length, so that every episode counts
    equally. With it the mean runs over all entries, and without it over the valid ones.
    """
    log_ratio = log_ratios(log_probs, old_log_probs, settings)
    log_ratio, advantages, mask = torch.broadcast_tensors(
        log_ratio, advantages[..., None], mask[..., None].bool()
    )
    # Masking first keeps an overflow in a masked entry out of the gradient.
    log_ratio = torch.where(mask, log_ratio, 0)
    ratio = log_ratio.exp()
    plain = -advantages * ratio
    clipped = -advantages * ratio.clamp(1 - settings.clip_low, 1 + settings.clip_high)
    surrogate = torch.maximum(plain, clipped)
    if settings.dual_clip is not None:
        surrogate = torch.minimum(surrogate, settings.dual_clip * advantages.abs())

    def valid_mean(values: Tensor) -> Tensor:
        return (values * mask).sum() / mask.sum().clamp(min=1)

    if length_weights is None:
        value = valid_mean(surrogate)
    else:
        value = (surrogate * mask * length_weights[:, None, None]).mean()
    with torch.no_grad():
        return Loss(value, valid_mean(ratio), valid_mean(-log_ratio), valid_mean(clipped > plain))


def chunk_kl(log_probs: Tensor, reference: Tensor) -> Tensor:
    """[N, K, D] to [N, D]: an estimate of the whole chunk's KL, in each action dimension.

    Steps may share one draw and each hold a part of its log-probability, so they are summed first.
    The value is k3's and the gradient is k2's, since those are the unbiased ones. k3's own gradient
    fades as the policy drifts.
    """
    gap = log_probs.sum(dim=1) - reference.sum(dim=1)
    k2, k3 = gap.square() / 2, (-gap).clamp(max=20).expm1() + gap
    return k3.detach() + (k2 - k2.detach())


def step_kl(log_probs: Tensor, reference: Tensor) -> Tensor:
    """[N, K, D] to [N, K, D]: the clamped k3 estimate of each step's KL."""
    reverse = (reference - log_probs).clamp(-20, 20)
    return (reverse.exp() - reverse - 1).clamp(-10, 10)
