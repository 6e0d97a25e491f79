"""`tabletop/arm`: position targets, and two tasks in one scene."""

from contextlib import closing

import numpy as np
import pytest
import torch

from oneiro.core.errors import OneiroError
from oneiro.core.interfaces import Observation, Scene
from oneiro.envs.registry import find_env
from oneiro.envs.tabletop.arm import Arm
from oneiro.envs.tabletop.simulator import Tabletop
from oneiro.envs.tabletop.spec import ARM_MAX_STEPS, ARM_SPEC, ARM_TASKS
from oneiro.policies.config import MiniSize, PolicyConfig
from oneiro.policies.mini import MiniPolicy


def laid_out(task, number=0):
    arm = Arm([task])
    arm.reset(Scene(3, number))
    return arm


@pytest.mark.parametrize("done", ARM_TASKS)
@pytest.mark.parametrize("number", range(3))
def test_only_the_task_that_was_asked_for_succeeds(done, number):
    actions = laid_out(done, number).expert_actions(ARM_MAX_STEPS)
    for asked in ARM_TASKS:
        arm = laid_out(asked, number)
        assert any(arm.step(action)[0] for action in actions) == (asked == done)


def test_repeating_the_pose_holds_still_and_a_target_is_reached():
    arm = laid_out("pad")
    pose = arm.state()
    for target in (pose, pose + np.array([3, -2, 1, -4])):
        for _ in range(30):
            arm.step(target)
        np.testing.assert_allclose(arm.state(), target, atol=0.02)


@pytest.mark.parametrize("camera", ARM_SPEC.cameras)
def test_its_pictures_are_the_middle_rows_of_tabletops(camera):
    plain = Tabletop()
    plain.reset(Scene(3, 0))
    np.testing.assert_array_equal(laid_out("pad").render(camera), plain.render(camera)[8:56])


def test_scenes_take_turns_at_the_tasks_that_their_kind_names():
    kind, scenes = find_env("Tabletop/Arm"), [Scene(0, number) for number in range(4)]
    with closing(kind.open()) as simulator:
        given = [simulator.reset(scene, ()).instruction for scene in scenes]
    alone = [find_env(kind.task(scene).name).make_simulator().reset(scene) for scene in scenes]
    assert given == alone
    assert set(given) == set(ARM_TASKS.values())
    with pytest.raises(OneiroError, match="tabletop/arm/vase"):
        find_env("tabletop/arm/cup")


def test_the_built_in_policy_aims_from_the_arms_pose():
    policy = MiniPolicy(PolicyConfig("mini", ARM_SPEC, MiniSize()))
    for weight in policy.trunk[-1].parameters():
        torch.nn.init.zeros_(weight)
    state, frames = np.array([[-9, 4, 11, 7]], np.float32), np.zeros((1, 2, 48, 64, 3), np.uint8)
    actions = policy.act(Observation(np.array([0]), frames, state, ("",)))
    np.testing.assert_allclose(actions[0], [[-9, 4, 11, 3.6]] * 8, atol=1e-5)
    assert policy.noise_shape.tolist() == [1, 1, 1, 4]
