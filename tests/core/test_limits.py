"""A real robot's motion limits, and what demonstrations make of them."""

from dataclasses import replace

import numpy as np
import pytest
from scenes import SPEC as DELTAS

from oneiro.core.errors import OneiroError
from oneiro.core.limits import MotionLimits, demonstrated_limits
from oneiro.envs.tabletop.spec import ARM_SPEC

LIMITS = MotionLimits((1,) * 4, (-5,) * 4, (5,) * 4, (0.5,) * 4, (2,) * 4)


def sweep(pace):
    """x sweeps at that pace, y at a hundredth of it, z stays, and the gripper shuts at once."""
    steps = np.arange(101.0)
    return np.stack([pace * steps, pace * steps / 100, 0 * steps + 3, 7 * (steps < 50)], axis=1)


def test_the_limits_are_the_demonstrations_own_range_and_steps():
    actions = sweep(0.2)
    limits = demonstrated_limits(ARM_SPEC, [actions], [actions - [0.6, 0, 0, 0]])
    assert limits.low == pytest.approx((0, 0, 3, 0))
    assert limits.high == pytest.approx((20, 0.2, 3, 7))
    assert limits.step == pytest.approx((0.2, 0.002, 0, 7))
    assert limits.lead == pytest.approx((0.6, 0.002, 0, 7))
    # Four steps' travel, but for the gripper, which gets its usual share of the range.
    assert limits.bound == pytest.approx((0.8, 0.008, 0, 0.6 * 3.5))


def test_one_glitch_in_a_recording_does_not_set_the_speed():
    episodes = [sweep(0.2) for _ in range(40)]
    episodes[0][60, 0] = 0
    assert demonstrated_limits(ARM_SPEC, episodes, episodes).step[0] == pytest.approx(0.2)


def test_a_delta_is_limited_by_its_range_alone():
    spec = replace(DELTAS, action=replace(DELTAS.action, kinds=("delta",) * DELTAS.action.size))
    actions = np.linspace(-1, 1, 50)[:, None].repeat(spec.action.size, axis=1)
    limits = demonstrated_limits(replace(spec, state=()), [actions], [actions[:, :0]])
    reversal = np.array([3, -3], np.float32)[None, :, None].repeat(spec.action.size, axis=2)
    assert limits.applied(spec, reversal, None, None)[0, :, 0].tolist() == [1, -1]


def test_a_robot_that_begins_out_of_range_is_led_back_at_the_limited_speed():
    targets = LIMITS.applied(ARM_SPEC, np.zeros((1, 4, 4)), np.full((1, 4), 9.0), None)
    assert targets[0, :, 0].tolist() == [7, 6.5, 6, 5.5]


@pytest.mark.parametrize("fault", [np.nan, np.inf])
def test_nothing_is_sent_for_an_action_or_a_state_that_is_not_finite(fault):
    fine, wrong = np.zeros((1, 2, 4)), np.full((1, 2, 4), fault)
    for chunks, state in ((wrong, fine[:, 0]), (fine, wrong[:, 0])):
        with pytest.raises(OneiroError, match="nothing was sent"):
            LIMITS.applied(ARM_SPEC, chunks, state, None)


def test_a_short_quick_move_does_not_make_its_whole_range_the_bound():
    actions = sweep(0.2).clip(max=1)
    assert demonstrated_limits(ARM_SPEC, [actions], [actions]).bound[0] == pytest.approx(0.2)
