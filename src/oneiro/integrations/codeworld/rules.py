"""How CodeWorld-Safe's own environment pays for success and ends an episode."""

from __future__ import annotations

import torch.nn.functional as F
from torch import Tensor

from oneiro.world_model.video.config import SuccessRule
from oneiro.world_model.video.env import ImaginedEnv, paid_once
from oneiro.world_model.video.imagination import Imagination

CODEWORLD_STEPS, CODEWORLD_THRESHOLD = 64, 0.2


class CodeWorldEnv(ImaginedEnv):
    """CodeWorld-Safe's rules: two likely frames within one chunk, and 64 steps from any start."""

    counts_earlier_steps = False

    def __init__(self, imagination: Imagination, horizon: int | None = None) -> None:
        super().__init__(imagination, SuccessRule(frames=2), horizon or CODEWORLD_STEPS)

    def _score(self, recent: Tensor, in_time: Tensor) -> tuple[Tensor, Tensor]:
        success = codeworld_success(recent[:, 1:]) & in_time
        return success, paid_once(success)


def codeworld_success(probabilities: Tensor) -> Tensor:
    """[B, K] true at the second of two frames of the chunk that reach the threshold."""
    likely = probabilities >= CODEWORLD_THRESHOLD
    return F.pad(likely[:, 1:] & likely[:, :-1], (1, 0))
