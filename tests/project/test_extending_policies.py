"""The registry of architectures, and the example that adds one."""

import importlib
import pkgutil
import sys
from unittest.mock import patch

import pytest
from paying import pay_now_and_then
from places import ROOT
from safetensors.torch import load_file

from oneiro.policies.base import PolicyCheckpoint
from oneiro.policies.registry import ARCHITECTURES

EXAMPLES = ROOT / "examples/extending"


@pytest.fixture
def registered(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    with patch.dict(ARCHITECTURES):
        importlib.import_module("policy")
        yield
    del sys.modules["policy"]


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_each_entry_names_a_complete_checkpoint(name):
    checkpoint = pkgutil.resolve_name(ARCHITECTURES[name].checkpoint)
    assert issubclass(checkpoint, PolicyCheckpoint)
    assert not checkpoint.__abstractmethods__


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (["--architecture", "smolvla"], "Choose one of mini, openvla_oft, pi05."),
        (["--architecture", "openvla_oft", "--state"], "Leave out --state."),
    ],
)
def test_a_policy_that_cannot_be_made_is_refused(oneiro, tmp_path, flags, expected):
    assert expected in oneiro.refuses("fit", "policy", tmp_path, "--out", tmp_path / "p", *flags)


@pytest.mark.slow
def test_the_example_is_cloned_trained_resumed_and_exported(
    oneiro, dots, dot_world, tmp_path, monkeypatch, registered
):
    pay_now_and_then(monkeypatch.setattr)
    new, run, out = tmp_path / "new", tmp_path / "run", tmp_path / "out"
    oneiro("fit", "policy", dots, "--architecture", "linear", "--steps", 3, "--out", new)
    small = "--grpo.groups", 2, "--grpo.group-size", 4, "--eval.episodes", 2, "--device", "cpu"
    train = "train", "--policy", new, "--world", dot_world, "--out", run, *small
    oneiro(*train, "--iterations", 1)
    assert oneiro(*train, "--iterations", 2, "--resume")["iterations"] == 2
    oneiro("export", run, "--out", out)
    assert oneiro("inspect", out)["architecture"] == "linear"
    before, after = (load_file(one / "model.safetensors")["layer.weight"] for one in (new, out))
    assert not before.equal(after)
