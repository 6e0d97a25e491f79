"""A residual over each kind of base, in the commands that take a policy."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from plugged import reacher  # noqa: F401
from policies.test_remote_policies import openpi_server
from reaching import CHUNK, SPEC, write_base
from scenes import SPEC as DOTS
from servers import Log, command, serving

from oneiro.backend.weights import CPU
from oneiro.core.errors import OneiroError
from oneiro.core.interfaces import Observation, Scene
from oneiro.core.residual import residual_bound
from oneiro.core.vla import NO_OPTIONS
from oneiro.nn.actor import Actor
from oneiro.nn.dinov2 import open_encoder
from oneiro.nn.projection import Projection, inputs_of
from oneiro.nn.sizes import LatentSize
from oneiro.policies.acting import episode_actor
from oneiro.policies.config import PolicyConfig, Residual
from oneiro.policies.frozen import open_base, open_frozen
from oneiro.policies.plugins.naming import naming_plugins
from oneiro.policies.residual.correction import ResidualNetwork, save_residual
from oneiro.policies.residual.naming import naming_base
from oneiro.serving.policy.served import open_served
from oneiro.serving.policy.server import policy_server
from oneiro.serving.settings import PolicyServerSettings

pytestmark = pytest.mark.usefixtures("reach")

PLAY = "--episodes", 3, "--videos", 0, "--workers", 1


def observation(spec):
    generator, shape = np.random.default_rng(0), (6, len(spec.cameras), spec.height, spec.width, 3)
    state = generator.normal(size=(6, len(spec.state))).astype(np.float32)
    return Observation(
        np.arange(6), generator.integers(256, size=shape, dtype=np.uint8), state, ("a",) * 6
    )


@pytest.fixture
def residual_over(tiny_encoder, tmp_path):
    """Writes one with random weights, which are large enough to reach the bound."""

    def write(name, spec=SPEC, folder="residual"):
        torch.manual_seed(0)
        base, files = open_base(str(name), NO_OPTIONS, spec, "it"), open_encoder(tiny_encoder)
        size, encoder, seen = (
            LatentSize(files.size, 0, 4, 4, 16),
            files.load(CPU),
            observation(spec),
        )
        projection, proposal = Projection(spec, size), np.ones((6, 1, spec.action.size))
        features = encoder(torch.from_numpy(seen.frames))
        projection.fit(inputs_of(features, seen.state, proposal, seen.instructions))
        actor = Actor(projection.size, size.hidden, spec.action.size)
        torch.nn.init.normal_(actor.network.weights[-1])
        config = PolicyConfig("residual", spec, residual=Residual(base.record, size, base.chunk))
        save_residual(tmp_path / folder, config, encoder, ResidualNetwork(projection, actor, None))
        return tmp_path / folder

    return write


def actions(name, spec=SPEC):
    policy = open_frozen(str(name), offered=spec).load("cpu")
    act = episode_actor(policy, [Scene(0, number) for number in range(6)], policy.chunk)
    return act(observation(spec).narrowed(spec, policy.spec))


def require_bounded_change(residual, base, spec):
    added = (actions(residual, spec) - actions(base, spec)) / spec.action.scale
    shares = np.abs(added) / residual_bound(spec.action)
    assert 0.5 < shares.max() <= 1 + 1e-5


def test_it_shifts_a_whole_chunk_within_its_bound_and_the_range(residual_over, tmp_path):
    residual = residual_over(write_base(tmp_path / "base", drift=0.8))
    require_bounded_change(residual, tmp_path / "base", SPEC)
    found = actions(residual)
    assert found.shape == (6, CHUNK, 2)
    assert np.array_equal(found[:, 0], found[:, 1])
    assert found.max() == 1


def test_an_action_does_not_depend_on_the_other_rows_of_its_batch(residual_over, tmp_path):
    residual = residual_over(write_base(tmp_path / "base"))
    policy, seen = open_frozen(str(residual), offered=SPEC).load("cpu"), observation(SPEC)
    proposal = np.zeros((6, CHUNK, 2), np.float32)
    together = policy.correct(seen, proposal)
    for size in range(1, 6):
        few = Observation(seen.rows[:size], seen.frames[:size], seen.state[:size], ("a",) * size)
        assert np.array_equal(policy.correct(few, proposal[:size]), together[:size])


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ["mini", "openvla_oft", "pi05"])
def test_an_export_holds_its_base_and_acts_alike(
    oneiro, vlas, residual_over, tmp_path, architecture
):
    base = shutil.copytree(vlas / architecture, tmp_path / "base")
    (base / "README.md").write_text(card := "---\nlicense: gemma\n---\n")
    residual = residual_over(base, DOTS)
    require_bounded_change(residual, base, DOTS)
    before = actions(residual, DOTS)
    assert oneiro("export", residual, "--out", tmp_path / "exported")["base"] == "base"
    oneiro("export", residual, "--out", tmp_path / "exported", "--overwrite")
    assert "would overwrite" in oneiro.refuses("export", residual, "--out", base, "--overwrite")
    shutil.rmtree(base)
    moved = (tmp_path / "exported").rename(tmp_path / "moved")
    assert np.array_equal(actions(moved, DOTS), before)
    assert (moved / "BASE_MODEL_CARD.md").read_text() == card
    assert "license: gemma" in (moved / "README.md").read_text()
    assert str(tmp_path) not in (moved / "policy.json").read_text()
    assert oneiro("inspect", moved)["base"] == str(moved / "base")


def test_a_base_that_has_gone_or_changed_is_named_with_its_remedy(oneiro, residual_over, tmp_path):
    residual = residual_over(write_base(tmp_path / "base"))
    line = "eval", "reach", "--policy", residual, *PLAY
    expected = oneiro(*line)["outcomes"]
    moved = (tmp_path / "base").rename(tmp_path / "moved")
    for words in (line, ("inspect", residual), ("export", residual, "--out", tmp_path / "out")):
        assert "is gone. Restore it, or pass --base" in oneiro.refuses(*words)
    assert oneiro(*line, "--base", moved)["outcomes"] == expected
    other = write_base(tmp_path / "base", drift=0.1)
    assert "has changed since" in oneiro.refuses(*line)
    other = other.rename(tmp_path / "other")
    assert "is not the base policy" in oneiro.refuses(*line, "--base", other)


def test_residuals_stack_but_are_not_fine_tuned(oneiro, residual_over, dots, tmp_path):
    first = residual_over(write_base(tmp_path / "base"))
    second = residual_over(first, folder="second")
    require_bounded_change(second, first, SPEC)
    expected = actions(second)
    with naming_base(str((tmp_path / "base").rename(tmp_path / "moved"))):
        assert np.array_equal(actions(second), expected)
    oneiro("export", second, "--out", tmp_path / "out", "--base", tmp_path / "moved")
    assert np.array_equal(actions(tmp_path / "out"), expected)
    line = "fit", "policy", dots, "--init", first, "--out", tmp_path / "tuned"
    assert "Give its base" in oneiro.refuses(*line)

    config = json.loads((second / "policy.json").read_text())
    config["residual"]["base"]["policy"] = "."
    (second / "policy.json").write_text(json.dumps(config))
    assert "its own base" in oneiro.refuses("inspect", second)


def test_a_server_is_contacted_only_when_it_is_named(oneiro, residual_over, tmp_path):
    with openpi_server(lambda _: np.zeros((5, 2), np.float32)) as (url, asked):
        residual = residual_over(url)
        line = "eval", "reach", "--policy", residual, *PLAY
        assert "Pass --base" in oneiro.refuses(*line)
        assert f"--base {url}" in oneiro("inspect", residual)["warnings"][0]
        assert oneiro("export", residual, "--out", tmp_path / "alone")["base"] == url
        assert not (tmp_path / "alone/base").exists()
        assert not asked
        assert oneiro(*line, "--base", url)["episodes"] == 3
    assert len(asked) == 3


@pytest.mark.slow
def test_it_is_served_over_a_served_base(residual_over, tmp_path):
    base = write_base(tmp_path / "base", drift=0.1)
    expected = actions(residual_over(base, folder="local"))
    with command("policy", base, "--port", 0) as (_, inner):
        residual = residual_over(inner)
        with command("policy", residual, "--base", inner, "--port", 0) as (_, outer):
            assert actions(outer) == pytest.approx(expected, abs=0.02)
    with naming_base(str(base)):  # Our server says what it serves, so the folder will do too.
        assert np.array_equal(actions(residual), expected)


def test_a_served_base_does_not_lose_its_memory_unnoticed(residual_over, tmp_path, monkeypatch):
    monkeypatch.setattr("oneiro.policies.frozen.require_named", lambda *_: None)

    def serve(name, base=None):
        with naming_base(base):
            return open_served(str(name), None, "cpu", NO_OPTIONS, log)

    base, log = write_base(tmp_path / "base"), Log()
    inner = serve(base)
    inner = replace(inner, description=replace(inner.description, remembers=True))
    with serving(policy_server(inner, PolicyServerSettings(), Log())) as url:
        residual = residual_over(url)
        with pytest.raises(OneiroError, match="Give --base the folder"):
            serve(residual, url)
    serve(residual, str(base))
    assert not log.text
    with openpi_server(lambda _: np.zeros((5, 2), np.float32)) as (url, _):
        serve(residual_over(url, folder="theirs"), url)
    assert "If that base has a memory" in log.text


@pytest.mark.usefixtures("reacher")
def test_a_plugin_is_imported_only_when_it_is_named(oneiro, residual_over, tmp_path):
    spec, named = replace(DOTS, cameras=("front", "wrist")), ("--plugin", "reacher:load")
    with naming_plugins(named):
        residual = residual_over("reacher:load", spec)
        require_bounded_change(residual, "reacher:load", spec)
        expected = actions(residual, spec)
    assert "--plugin reacher:load" in oneiro("inspect", residual)["warnings"][0]
    line = "export", residual, "--out", tmp_path / "exported"
    assert "--plugin reacher:load" in oneiro.refuses(*line)
    oneiro(*line, *named)
    with naming_plugins(named):
        assert np.array_equal(actions(tmp_path / "exported", spec), expected)
