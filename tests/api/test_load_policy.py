"""`oneiro.load_policy` on each kind of policy."""

from dataclasses import replace

import numpy as np
import pytest
from plugged import reacher  # noqa: F401
from policies.test_remote_policies import openpi_server
from policies.test_residual_policy import actions, observation, residual_over  # noqa: F401
from reaching import SPEC, write_base
from scenes import SPEC as DOTS
from scenes import make_policy
from servers import command

from oneiro import OneiroError, load_policy, make_env
from oneiro.policies.plugins.naming import naming_plugins

# ruff: noqa: F811


def batch(spec):
    """The six observations that `actions` plays."""
    seen = observation(spec)
    return dict(zip(spec.cameras, seen.frames.swapaxes(0, 1), strict=True)) | {"state": seen.state}


def first_of(observations):
    return {name: values[0] for name, values in observations.items()}


def test_one_observation_and_a_batch_get_the_commands_actions(tmp_path):
    make_policy().save(tmp_path / "policy")
    policy, expected = load_policy(tmp_path / "policy"), actions(tmp_path / "policy", DOTS)
    assert np.array_equal(policy(batch(DOTS), "a"), expected)
    assert np.array_equal(policy(batch(DOTS), ["a"] * 6), expected)
    assert policy(first_of(batch(DOTS)), "a") == pytest.approx(expected[0], abs=1e-6)
    larger = {name: np.full((48, 48, 3), 7, np.uint8) for name in DOTS.cameras} | {"state": [0]}
    fitted = {name: np.full((16, 16, 3), 7, np.uint8) for name in DOTS.cameras} | {"state": [0]}
    assert np.array_equal(policy(larger, "a"), policy(fitted, "a"))


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ["openvla_oft", "pi05"])
def test_a_large_policy_repeats_itself_under_a_seed(vlas, architecture):
    policy, expected = load_policy(vlas / architecture), actions(vlas / architecture, DOTS)
    assert np.array_equal(policy(batch(DOTS), "a"), expected)
    policy.reset()
    assert np.array_equal(policy(batch(DOTS), "a"), expected) == (architecture != "pi05")
    policy.reset(seed=0)
    assert np.array_equal(policy(batch(DOTS), "a"), expected)


def test_a_residual_finds_its_base_or_is_told_where_it_is(residual_over, tmp_path):
    residual = residual_over(write_base(tmp_path / "base"))
    expected = actions(residual)
    assert np.array_equal(load_policy(residual)(batch(SPEC), "a"), expected)
    moved = (tmp_path / "base").rename(tmp_path / "moved")
    with pytest.raises(OneiroError, match="is gone"):
        load_policy(residual)
    assert np.array_equal(load_policy(residual, base=moved)(batch(SPEC), "a"), expected)


@pytest.mark.usefixtures("reach")
def test_a_server_is_contacted_only_when_the_program_names_it(residual_over):
    with openpi_server(lambda _: np.zeros((5, 2), np.float32)) as (url, conversations):
        residual = residual_over(url)
        with pytest.raises(OneiroError, match="was served at"):
            load_policy(residual)
        with pytest.raises(OneiroError, match="env="):
            load_policy(url)
        for policy in (load_policy(residual, base=url), load_policy(url, env="reach")):
            for _ in range(3):
                assert policy(first_of(batch(SPEC)), "a").shape == (5, 2)
            policy.reset()
    assert list(map(len, conversations)) == [3, 3]


@pytest.mark.slow
def test_oneiros_server_says_which_robot_it_is_for(tmp_path):
    base = write_base(tmp_path / "base", drift=0.1)
    with command("policy", base, "--port", 0) as (_, url):
        policy = load_policy(url)
        assert policy(batch(SPEC), "a") == pytest.approx(actions(base), abs=1e-6)
        policy.reset()


@pytest.mark.usefixtures("reacher")
def test_a_plugin_is_imported_only_when_the_program_names_it(residual_over, starter):
    spec = replace(DOTS, cameras=("front", "wrist"))
    with naming_plugins(["reacher:load"]):
        residual = residual_over("reacher:load", spec)
        expected = actions(residual, spec)
    with pytest.raises(OneiroError, match="needs the plug-in reacher:load"):
        load_policy(residual)
    assert np.array_equal(load_policy(residual, plugin="reacher:load")(batch(spec), "a"), expected)

    env = make_env(starter / "world", num_envs=2)
    seen, info = env.reset(seed=0)
    policy = load_policy("reacher:load", env=env)
    assert policy(seen, info["instruction"]).shape == (2, policy.chunk, 4)


def test_bad_arguments_are_refused_with_a_remedy(tmp_path):
    base = write_base(tmp_path / "base")
    for path, arguments, remedy in [
        (3, {}, "Give a string or a path"),
        (tmp_path, {}, "is not a policy"),
        (base, {"plugin": "arm"}, "module:factory"),
        (base, {"env": 3}, "an environment's name"),
        (base, {"env": "tabletop"}, "does not fit tabletop"),
        (base, {"vla": {"chunks": 5}}, "Did you mean 'chunk'"),
        (base, {"vla": 5}, "Give a dict"),
    ]:
        with pytest.raises(OneiroError, match=remedy):
            load_policy(path, **arguments)


def test_bad_observations_are_refused_with_a_remedy(tmp_path):
    policy, good = load_policy(write_base(tmp_path / "base")), batch(SPEC)
    for seen, instruction, remedy in [
        (good["top"], "a", r"keys \['top', 'state'\]"),
        ({"top": good["top"]}, "a", r"lacks \['state'\]"),
        (good | {"top": good["top"] / 255}, "a", "uint8 RGB"),
        (good | {"top": good["top"].transpose(0, 3, 1, 2)}, "a", r"\[B, H, W, 3\]"),
        (good | {"state": good["state"][:2]}, "a", r"shape \(6, 1\)"),
        (good | {"state": good["state"] + np.inf}, "a", "finite"),
        (good, ["a"], "a list of 6"),
        (good, None, "one string"),
    ]:
        with pytest.raises(OneiroError, match=remedy):
            policy(seen, instruction)
