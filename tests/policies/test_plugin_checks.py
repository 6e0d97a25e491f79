"""`check policy`, on the documented plug-in and on broken copies of it."""

# ruff: noqa: F811
import re

import pytest
from plugged import PAGE, reacher  # noqa: F401
from scenes import make_policy

from oneiro.policies.plugins.conformance import CHECKS

pytestmark = pytest.mark.usefixtures("reacher")

ACT = "return self.in_units(self(observation.frames))"
DRAW = "noise.normal(observation.rows, steps, self.action_size)"
TRACE = 'trace = {"frames": observation.frames, "drawn": drawn}'
SCORE = '{"log_prob": self.log_prob(trace)}'
DENSITY = 'torch.distributions.Normal(mean, self.exploration).log_prob(trace["drawn"])'
BUILT = "policy = Reacher(robot)"
SAVE = 'save_model(self, folder / "reacher.safetensors")'

# The checks that must fail and no other, what they must say, and the change to the example.
BROKEN = [
    ("act", "[4, 8, 2]", {ACT: f"{ACT}[:, 0]"}),
    ("act", "ndarray", {ACT: f"{ACT}.numpy()"}),
    ("act", "torch.int64", {ACT: f"{ACT}.long()"}),
    ("act", "NaN", {ACT: f"{ACT} * 0 / 0"}),
    ("act", "reacher.py", {ACT: f"{ACT}.view(1000)"}),
    ("sample", "[4, 1, 2]", {"steps, noise):\n": "steps, noise):\n        steps = 8\n"}),
    ("sample", "no 'log_prob'", {SCORE: "{}"}),
    ("sample", "actions and a dict", {f", trace | {SCORE}": ""}),
    ("sample", "'text' is a tuple", {TRACE: f'{TRACE} | {{"text": observation.instructions}}'}),
    ("sample", "pad it", {TRACE: f'{TRACE} | {{"tokens": torch.eye(len(drawn))}}'}),
    ("range", "'push' lies far outside", {"return self.low + ": "return 90 + "}),
    ("repeatable rows", "Draw only from `noise`", {DRAW: "torch.randn_like(mean)"}),
    ("rows", "observation.rows", {"normal(observation.rows": "normal(range(len(mean))"}),
    ("rows", "over the batch", {ACT: f"{ACT} + len(observation.rows) / 20"}),
    ("exploration gradients", "would be alike", {DRAW: "0"}),
    ("exploration", "ignores self.exploration", {"self.exploration": "0.1"}),
    ("ratio", "times as likely", {SCORE: '{"log_prob": self.log_prob(trace) + 0.1}'}),
    ("gradients", "has no gradient", {DENSITY: f"{DENSITY}.detach()"}),
    ("gradients loss", "spare.weight", {BUILT: f"{BUILT}; policy.spare = nn.Linear(1, 1)"}),
    ("gradients", "is zero", {DENSITY: f"{DENSITY}.detach() + (mean - mean)"}),
    ("gradients", "NaN gradient", {DENSITY: f"{DENSITY} + (mean - mean.detach()).sqrt()"}),
    (
        "precision",
        "gain is torch.bfloat16",
        {
            BUILT: f"{BUILT}; policy.gain = nn.Parameter(torch.ones(()).bfloat16())",
            "16 * self.eye": "16 * self.gain * self.eye",
        },
    ),
    ("loss", "one number", {"beta=0.1": "reduction='none'"}),
    ("factory", "other weights", {BUILT: f"torch.seed(); {BUILT}"}),
    ("save", "other actions", {"if folder:": "if False:"}),
    ("save", "wrote nothing", {SAVE: "pass"}),
    ("save", "'policy.json'", {"reacher.safetensors": "policy.json"}),
]
MISSHAPEN = {
    "has no log_prob, chunk": {
        "def log_prob": "def score",
        "    chunk = 8\n": "",
        "self.chunk": "8",
    },
    "act(observation, noise)": {"def act(self, observation, noise)": "def act(self, observation)"},
    "load(folder, robot)": {"def load(folder, robot)": "def load()"},
    "torch.nn.Module": {"return policy": "return None"},
    "cameras is 'left'": {"cameras[:1]": "cameras[0]"},
    "state_size is None": {"state_size = 0": "state_size = None"},
    "needs the camera wrist": {"robot.cameras[:1]": "('wrist',)"},
    "robot state of 3 numbers": {"state_size = 0": "state_size = 3"},
    "actions have 5 numbers": {"len(robot.action.names)": "5"},
    "no function 'load'": {"def load": "def make"},
    "No module named 'not_installed'": {"import torch\n": "import not_installed\n"},
}


def test_the_example_passes_every_check_that_the_docs_list(oneiro, dots, reacher):
    line = "check", "policy", "reacher:load", "--dataset", dots
    assert oneiro(*line)["checks"] == dict.fromkeys(CHECKS, "passed")
    assert all(f"`{name}`" in PAGE.partition("## Checking it")[2] for name in CHECKS)
    assert {name for failing, _, _ in BROKEN for name in failing.split()} == set(CHECKS)
    reacher({"def loss": "def other"})
    assert oneiro(*line)["checks"]["loss"] == "absent"


@pytest.mark.parametrize(("failing", "words", "changes"), BROKEN, ids=[b[1] for b in BROKEN])
def test_a_broken_plugin_fails_its_check(oneiro, dots, reacher, failing, words, changes):
    reacher(changes)
    message = oneiro.refuses("check", "policy", "reacher:load", "--dataset", dots)
    assert re.findall(r"^  (\w+): ", message, re.MULTILINE) == failing.split()
    assert words in message


@pytest.mark.parametrize("words", MISSHAPEN)
def test_a_plugin_that_cannot_be_tried_is_told_why(oneiro, dots, reacher, words):
    reacher(MISSHAPEN[words])
    assert words in oneiro.refuses("check", "policy", "reacher:load", "--dataset", dots)


def test_only_plugins_are_checked_and_on_one_source(oneiro, dots, tmp_path):
    make_policy().save(tmp_path / "mini")
    assert "oneiro inspect" in oneiro.refuses("check", "policy", "mini")
    both = "--env", "tabletop", "--dataset", dots
    assert "not both" in oneiro.refuses("check", "policy", "reacher:load", *both)
