"""What a user of the toy arm in `lerobot_arm.py` has: demonstrations, a policy and a recipe."""

import json
from pathlib import Path

import numpy as np
from scenes import make_policy, relabel, write_dataset

from oneiro.core.spec import ActionSpec, Spec
from oneiro.data import layout
from oneiro.data.episode import Episode

JOINTS, TASKS, STEPS = ("x.pos", "y.pos"), ("reach", "wave: it's <b>"), 20
ACTION = ActionSpec(JOINTS, ("absolute",) * 2, (0, 0), (-10, -5), (10, 5), rests_at_pose=True)
SPEC = Spec(("front",), 32, 32, ACTION, 30.0, state=JOINTS)
RECIPE = """
policy = "policy"
datasets = ["demos"]
encoder = {encoder}
budget = 60
rounds = 2
eval.episodes = 20
residual.fit = {{ steps = 2, critic_steps = 2, batch = 8 }}
residual.train = {{ iterations = 2, batch = 8 }}
robot.flags = ["--robot.type=toy_arm", "--strategy.rgb_encoder.vcodec=h264"]
"""


def demonstration(number):
    reach = (-1) ** (number // 2) * (1 - number / 50) * np.array([10, 5])
    path = (np.linspace(0, 1, STEPS + 1)[:, None] * reach).astype(np.float32)
    frames = np.random.default_rng(number).integers(256, size=(STEPS, 1, 32, 32, 3), dtype=np.uint8)
    nothing = np.zeros((STEPS, 0), bool)
    return Episode(TASKS[number % 2], frames, path[:-1], path[1:], nothing.any(axis=1), nothing)


def write_inputs(encoder):
    demos = Path("demos")
    relabel(write_dataset(demos, list(map(demonstration, range(4))), spec=SPEC))
    (demos / layout.ORIGIN).unlink()
    info = json.loads((demos / layout.INFO).read_text())
    (demos / layout.INFO).write_text(json.dumps(info | {"robot_type": "toy_arm"}))
    make_policy(16, **vars(SPEC)).save(Path("policy"))
    Path("arm.toml").write_text(RECIPE.format(encoder=json.dumps(str(encoder))))
