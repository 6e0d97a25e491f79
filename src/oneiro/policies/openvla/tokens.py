"""Scoring actions that are chosen as tokens."""

from __future__ import annotations

from torch import Tensor


def token_log_prob(logits: Tensor, tokens: Tensor, temperature: float) -> tuple[Tensor, Tensor]:
    """From [..., vocabulary] logits, the [...] log-probability of `tokens` and the entropy."""
    log_probs = (logits.float() / temperature).log_softmax(dim=-1)
    entropy = -(log_probs.exp() * log_probs).sum(dim=-1)
    return log_probs.gather(-1, tokens[..., None]).squeeze(-1), entropy
