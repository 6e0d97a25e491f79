"""How far a residual may move each number of an action."""

from __future__ import annotations

import numpy as np

from oneiro.core.spec import ActionSpec

# Shares of half an action's range. A target is a whole position and a delta only one step, while a
# gripper must move far to have any effect.
DELTA_BOUND, TARGET_BOUND, GRIPPER_BOUND = 0.3, 0.15, 0.6


def residual_bound(action: ActionSpec) -> np.ndarray:
    """[D], where an action's range spans -1 to 1."""
    kinds = [action.is_gripper, action.is_absolute]
    return np.select(kinds, [GRIPPER_BOUND, TARGET_BOUND], DELTA_BOUND).astype(np.float32)
