"""A user's own policy, in every command that takes one."""

# ruff: noqa: F811
import json
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from paying import pays_pushing
from plugged import reacher  # noqa: F401
from safetensors.torch import load_file
from scenes import SPEC, dot_frames

from oneiro.core.files import PLUGIN_FILE, fingerprint
from oneiro.core.interfaces import Observation
from oneiro.core.monitor import SILENT
from oneiro.core.vla import NO_OPTIONS
from oneiro.policies.loading import open_policy
from oneiro.policies.plugins.naming import naming_plugins
from oneiro.serving.policy.served import open_served

pytestmark = pytest.mark.usefixtures("reacher")

NAMED = "--plugin", "reacher:load"
# Its weights lie deep in a file of its own kind, and are rounded.
ODD_LAYOUT = {
    'save_model(self, folder / "reacher.safetensors")': '(folder / "net").mkdir(); '
    'torch.save({n: t.half() for n, t in self.state_dict().items()}, folder / "net/w[0].bin")',
    'load_model(policy, folder / "reacher.safetensors")': "policy.load_state_dict("
    'torch.load(folder / "net/w[0].bin"))',
}


@pytest.fixture
def train(dot_world, head):
    head(pays_pushing)
    small = "--grpo.groups", 3, "--grpo.group-size", 4, "--eval.episodes", 2
    return "train", "--world", dot_world, *small


def built(name="reacher:load"):
    with naming_plugins(NAMED, "reacher:load"):
        return open_policy(Path(name), offered=SPEC).load(torch.device("cpu"))


def pushes(policy):
    seen = Observation(np.arange(1), dot_frames(0)[:, :1], None, ("push the dot",))
    return policy.act(seen)[..., 0].mean()


def test_a_plugin_learns_what_is_paid_and_is_exported_in_its_own_layout(oneiro, train):
    oneiro(*train, "--policy", "reacher:load", "--out", "run", "--iterations", 6)
    assert pushes(built("run/policy")) > pushes(built()) + 0.1
    last = json.loads(Path("run/metrics.jsonl").read_text().splitlines()[1])
    assert last["train/ratio_drift"] < 1e-3

    for source in ("run", "run/checkpoints/000006"):
        assert oneiro("export", source, "--out", "out", "--overwrite")["layout"] == "reacher:load"
        names = {path.name for path in Path("out").iterdir()}
        ours = {"policy.json", PLUGIN_FILE, "README.md", ".oneiro-files"}
        assert names == {"reacher.safetensors", *ours}
        assert 'plugin="MODULE:FACTORY"' in Path("out/README.md").read_text()
    alone = sys.modules["reacher"].load(Path("out"), SPEC)
    torch.testing.assert_close(alone.state_dict(), built("run/policy").plugin.state_dict())
    Path("out/notes.txt").write_text("mine")
    oneiro("export", "run", "--out", "out", "--overwrite")
    assert Path("out/notes.txt").read_text() == "mine"


@pytest.mark.slow
def test_a_run_resumes_exactly_whatever_the_plugin_saves(oneiro, train, reacher):
    reacher(ODD_LAYOUT)
    start = *train, "--policy", "reacher:load"
    oneiro(*start, "--out", "whole", "--iterations", 2)
    oneiro(*start, "--out", "halves", "--iterations", 1)
    halfway = fingerprint(Path("halves/policy"))
    oneiro("train", "--out", "halves", "--resume", "--iterations", 2, *NAMED)
    exact = "checkpoints/000002/trainer/weights.safetensors"
    torch.testing.assert_close(
        *(load_file(f"{run}/{exact}") for run in ("whole", "halves")), atol=0, rtol=0
    )
    assert fingerprint(Path("whole/policy")) == fingerprint(Path("halves/policy")) != halfway
    for _ in range(2):
        oneiro("export", "halves", "--out", "out", "--overwrite")
    assert pushes(built("out")) == pushes(built("whole/policy"))


@pytest.mark.slow
def test_no_file_makes_its_plugin_be_imported(oneiro, train, dots):
    oneiro(*train, "--policy", "reacher:load", "--out", "run", "--iterations", 1)
    Path("recipe.toml").write_text('policy = "reacher:load"')
    del sys.modules["reacher"]
    for line in (
        ("train", "--out", "run", "--resume"),
        (*train, "--recipe", "recipe.toml", "--out", "other"),
        (*train, "--policy", "run/policy", "--out", "other"),
        (*train, "--policy", "run/policy", "--out", "other", "--plugin", "reacher:other"),
        ("fit", "policy", dots, "--init", "run/policy", "--out", "other"),
        ("serve", "policy", "run/checkpoints/000001"),
        ("check", "policy", "run/policy", "--dataset", dots),
    ):
        assert "add --plugin reacher:load" in oneiro.refuses(*line)
    oneiro("export", "run", "--out", "exported")
    assert "reacher" not in sys.modules
    assert not Path("other").exists()
    oneiro(
        *train, "--recipe", "recipe.toml", "--out", "other", "--dry-run", "--plugin=reacher:load"
    )


def test_a_folder_of_the_plugins_own_is_opened_by_the_flag(oneiro, train):
    Path("own").mkdir()
    theirs = built().plugin
    torch.nn.init.constant_(theirs.head[2].bias, 0.25)
    theirs.save(Path("own"))
    assert "--plugin module:factory" in oneiro.refuses(*train, "--policy", "own", "--out", "run")
    assert "must be module:factory" in oneiro.refuses(*train, "--plugin", "a.py", "--out", "run")
    oneiro(*train, "--policy", "own", "--out", "run", "--iterations", 1, *NAMED)
    bias = built("run/policy").plugin.head[2].bias
    assert 0 < (bias - 0.25).abs().max() < 0.01


def test_a_saved_plugin_is_served(oneiro):
    (policy := built()).save(Path("saved"))
    with naming_plugins(NAMED, "reacher:load"):
        served = open_served("saved", None, "cpu", NO_OPTIONS, SILENT)
    assert served.description.spec.cameras == ("left",)
    assert pushes(served.policy) == pushes(policy)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"files": ["../reacher.py"]}, "outside the folder"),
        ({"files": ["gone.bin"]}, "gone.bin is missing"),
        ({"factory": "reacher:load; ls"}, "must be module:factory"),
        ({"format_version": 2}, "Upgrade Oneiro"),
    ],
)
def test_a_damaged_record_is_refused(oneiro, change, words):
    built().save(Path("saved"))
    record = Path("saved", PLUGIN_FILE)
    record.write_text(json.dumps(json.loads(record.read_text()) | change))
    assert words in oneiro.refuses("export", "saved", "--out", "out")
    assert not Path("out").exists()


def test_what_a_plugin_lacks_is_named_before_training(oneiro, train, reacher):
    line = *train, "--policy", "reacher:load", "--out", "run"
    assert "freeze_vision" in oneiro.refuses(*line, "--grpo.no-train-vision")
    reacher({"return policy": "return policy.requires_grad_(False)"})
    assert "frozen" in oneiro.refuses(*line)
    assert not Path("run").exists()
