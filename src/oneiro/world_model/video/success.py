"""The rule that turns a reward model's probabilities into the success of an imagined episode."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from oneiro.world_model.video.config import SuccessRule


def sustained(scores: Tensor, frames: int) -> Tensor:
    """[B, T] to [B, T - frames + 1]: the lowest score in each run of that many frames."""
    return scores.unfold(1, frames, 1).amin(dim=2)


def lasting_success(probabilities: Tensor, rule: SuccessRule) -> Tensor:
    """[B, T] probabilities to [B, T - frames + 1]: true where enough frames in a row pass."""
    return sustained(probabilities, rule.frames) > rule.threshold


def succeeds(probabilities: np.ndarray, rule: SuccessRule) -> bool:
    """Whether an episode with these [T] probabilities is a success."""
    if len(probabilities) < rule.frames:
        return False
    return bool(lasting_success(torch.as_tensor(probabilities)[None], rule).any())
