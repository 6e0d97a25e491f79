"""The commands of docs/plugins.md as they are written there, and the others that take a policy."""

# ruff: noqa: F811
import re
import shlex
import shutil
import sys
from pathlib import Path

import pytest
from algorithms.fitting.test_distill import QUICK, coin  # noqa: F401
from pipeline.test_improve import write_recipe
from plugged import PAGE, reacher  # noqa: F401
from scenes import SPEC

pytest.importorskip("mujoco", reason="needs the MuJoCo simulator")
pytestmark = pytest.mark.usefixtures("reacher")

NAMED = "--plugin", "reacher:load"
SMALL = {
    "fit": "--steps 2 --workers 1",
    "train": "--iterations 1 --grpo.groups 2 --grpo.group-size 2 --eval.episodes 2",
    "eval": "--episodes 2 --videos 0 --workers 1",
}

# A plug-in that succeeds now and then, as `improve` needs.
ABLE = """
from oneiro.backend.weights import CPU, load_module, save_weights
from oneiro.policies.folders import own_config
from oneiro.policies.mini import MiniPolicy
from oneiro.workflows.demo import STARTER

class Able(MiniPolicy):
    cameras, state_size, action_size = ("front",), 0, 4

    def act(self, observation, noise):
        return torch.from_numpy(super().act(observation))

    def save(self, folder):
        save_weights(self, folder / "able.safetensors")

def load(folder, robot):
    path = folder / "able.safetensors" if folder else STARTER / "baseline/model.safetensors"
    return load_module(lambda: Able(own_config(STARTER / "baseline")), path, CPU)
"""


@pytest.fixture
def able(reacher):
    reacher({"    return policy\n": f"    return policy\n{ABLE}"})


@pytest.mark.slow
def test_the_documented_commands_lead_to_an_exported_policy(oneiro, starter):
    shutil.copytree(starter / "world", "world")
    recording = "--episodes", 2, "--cameras", "front", "--workers", 1
    oneiro("collect", "tabletop", "--policy", "expert", "--out", "episodes", *recording)
    for line in re.findall(r"```sh\n(.*?)```", PAGE, re.DOTALL)[0].splitlines():
        _, command, *rest = shlex.split(line)
        oneiro(command, *rest, *SMALL.get(command, "").split())
    assert oneiro("collect", "tabletop", "--policy", "exported", *NAMED, "--out", "own", *recording)

    del sys.modules["reacher"]
    unread = oneiro("inspect", "exported")
    assert oneiro("inspect", "run")["policy"] == unread["fingerprint"]
    assert "--plugin reacher:load" in unread.pop("warnings")[0]
    assert "reacher" not in sys.modules
    assert oneiro("inspect", "exported", *NAMED) == unread
    assert oneiro("inspect", "reacher:load")["fingerprint"] != unread["fingerprint"]


@pytest.mark.slow
def test_cloning_follows_the_plugins_loss(oneiro, dots, reacher):
    line = "fit", "policy", dots, "--init", "reacher:load", "--out", "cloned", "--workers", 1
    reacher(
        {"return nn.functional.smooth_l1_loss(": "return (self.head[2].bias - 1).abs().sum() #"}
    )
    oneiro(*line, "--steps", 1)
    oneiro(*line, "--steps", 30, "--rate", 0.1, "--overwrite")
    policy = sys.modules["reacher"].load(Path("cloned"), SPEC)
    assert (policy.head[2].bias - 1).abs().max() < 0.2
    reacher({"def loss": "def other"})
    assert "Add loss(observation, actions)" in oneiro.refuses(*line, "--overwrite")


@pytest.mark.slow
def test_a_run_is_not_resumed_from_other_first_weights(oneiro, dot_world, reacher):
    small = "--grpo.groups", 1, "--grpo.group-size", 2, "--eval.episodes", 1, "--iterations", 1
    line = "train", "--policy", "reacher:load", "--world", dot_world, "--out", "run", *small
    oneiro(*line)
    reacher({"policy = Reacher": "torch.manual_seed(1); policy = Reacher"})
    assert "other settings or inputs (policy" in oneiro.refuses(*line, "--resume")


@pytest.mark.slow
def test_improve_takes_a_plugin_through_a_round(oneiro, starter, able, tmp_path):
    changes = "rounds = 1\nbudget = 26\neval = { episodes = 8, videos = 0 }\n"
    recipe = write_recipe(
        tmp_path,
        starter / "world",
        changes + "train = { ignore_audit = true, iterations = 1, horizon = 16 }",
    )
    found = oneiro("improve", recipe, "--policy", "reacher:load", "--out", "run", "--workers", 1)
    assert [(done["candidate"], done["promoted"]) for done in found["rounds"]] == [("train", False)]
    assert Path("run/rounds/1/train/policy/able.safetensors").is_file()


@pytest.mark.slow
def test_a_plugin_gives_a_teacher_its_lessons(oneiro, dot_world, coin):
    found = oneiro("distill", dot_world, "--policy", "reacher:load", "--out", "out", *QUICK)
    assert found["fidelity"]["rollouts"] == 8
