"""A scene that is compiled once must begin every episode as if it were compiled again."""

from importlib import import_module

import numpy as np
import pytest

pytest.importorskip("mujoco", reason="needs the MuJoCo simulator")

SCENE = '<mujoco><worldbody><body pos="0 0 {}"><geom size="0.1"/></body></worldbody></mujoco>'


def test_a_kept_model_forgets_what_an_episode_changed_in_it():
    compiler = import_module("oneiro.envs.libero.compiling").Compiler()
    model = compiler.model_of(SCENE.format(1))
    model.body_pos[1], model.geom_size[0, 0] = 5, 2

    assert compiler.model_of(SCENE.format(1)) is model
    np.testing.assert_array_equal(model.body_pos[1], [0, 0, 1])
    assert model.geom_size[0, 0] == 0.1
    assert compiler.model_of(SCENE.format(3)).body_pos[1, 2] == 3
