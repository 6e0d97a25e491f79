"""Given datasets that would not go with the env's own episodes, under both methods of `improve`."""

import json
from dataclasses import replace
from pathlib import Path

import pytest
from scenes import DOT_ENV, SPEC, dot_episode, make_policy, write_dataset

from oneiro.data import layout
from oneiro.envs import registry

pytestmark = pytest.mark.slow

NAMES = list(SPEC.action.names)


@pytest.fixture
def improve(monkeypatch, tmp_path, tiny_encoder):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(registry.FAMILIES, "dots", lambda *_: DOT_ENV)
    make_policy().save(Path("policy"))

    def line(method, *datasets):
        own = ("--encoder", tiny_encoder) if method == "residual" else ()
        given = "--env", "dots", "--policy", "policy", "--out", "run", "--workers", 1
        return "improve", *given, "--method", method, *own, "--datasets", *datasets

    return line


def named(name, actions, state=True):
    """A dataset as LeRobot writes it, with these names for its actions."""
    episodes = [dot_episode(n, 20, success_at=15) for n in range(2)]
    episodes = episodes if state else [replace(episode, states=None) for episode in episodes]
    root = write_dataset(Path(name), episodes, spec=SPEC if state else replace(SPEC, state=()))
    info = json.loads((root / layout.INFO).read_text())
    info["features"]["action"]["names"] = actions
    (root / layout.INFO).write_text(json.dumps(info))
    (root / layout.ORIGIN).unlink()
    return root


@pytest.mark.parametrize("method", ["residual", "finetune"])
@pytest.mark.parametrize("actions", [NAMES[::-1], {"motors": ["motor_0", "motor_1"]}])
def test_other_action_names_are_refused_before_any_episode(oneiro, improve, method, actions):
    line = improve(method, named("unnamed", None), named("other", actions))
    for flags in (["--dry-run"], []):
        said = oneiro.refuses(*line, *flags)
        assert "other names its actions" in said
        assert ", ".join(NAMES) in said
    assert not Path("run").exists()


@pytest.mark.parametrize("method", ["residual", "finetune"])
def test_the_same_names_or_none_pass(oneiro, improve, method):
    datasets = named("unnamed", None), named("same", [name.upper() for name in NAMES])
    assert oneiro(*improve(method, *datasets), "--dry-run")["dry_run"]


def test_a_dataset_that_is_cloned_must_have_the_state_that_the_policy_reads(oneiro, improve):
    make_policy(state=SPEC.state).save(Path("policy"))
    line = *improve("finetune", named("blind", NAMES, state=False)), "--dry-run"
    assert oneiro(*line)["dry_run"]
    assert "needs a robot state" in oneiro.refuses(*line, "--clone-rounds", 1, "--clone-all")
