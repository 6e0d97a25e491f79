"""What a user of the toy arm in `lerobot_arm.py` has: demonstrations, a policy and a recipe."""

import json
import shutil
from collections import defaultdict
from pathlib import Path

import numpy as np
from scenes import make_policy, relabel, write_dataset

from oneiro.core.spec import CAMERA_PREFIX, ActionSpec, Spec
from oneiro.data import layout
from oneiro.data.episode import Episode
from oneiro.robot.controller import load_players
from oneiro.robot.keys import ENTER, QUIT
from oneiro.robot.session import open_session
from oneiro.robot.sitting import Sitting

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


def write_bare(root, episodes):
    relabel(write_dataset(root, episodes, spec=SPEC))
    (root / layout.ORIGIN).unlink()
    info = json.loads((root / layout.INFO).read_text())
    (root / layout.INFO).write_text(json.dumps(info | {"robot_type": "toy_arm"}))


def write_inputs(encoder):
    write_bare(Path("demos"), list(map(demonstration, range(4))))
    make_policy(16, **vars(SPEC)).save(Path("policy"))
    Path("arm.toml").write_text(RECIPE.format(encoder=json.dumps(str(encoder))))


class Bench:
    """The arm, the recorder and the keys of a sitting, at a fraction of LeRobot's cost."""

    def __init__(self, keys, steps=8):
        """One of `keys` ends each episode. Any but S and F is followed by R."""
        self.keys, self.steps, self.prompts = list(keys), steps, []
        self.sent, self.held, self.generator = [], defaultdict(list), np.random.default_rng(0)

    def sit(self, folder=Path("run/session")):
        session = open_session(folder)
        return Sitting(session, folder, load_players(session, folder, "cpu"), *[self] * 3).run()

    def observe(self):
        pose = self.sent[-1][-1] if self.sent and self.sent[-1] else np.zeros(2)
        state = (pose + self.generator.normal(0, 1e-3, 2)).astype(np.float32)
        return {layout.STATE: state, CAMERA_PREFIX + "front": np.zeros((32, 32, 3), np.uint8)}

    def send(self, action):
        self.sent[-1].append(action)

    def pressed(self):
        return self.keys.pop(0) if len(self.sent[-1]) == self.steps else None

    def ask(self, prompt, choices):
        self.prompts.append(prompt)
        if choices != ENTER:
            return "r"
        self.sent.append([])
        return ENTER if self.keys else QUIT

    def append(self, root, columns, rows, task):
        keys = CAMERA_PREFIX + "front", layout.STATE, layout.ACTION
        frames, states, actions = (np.stack([row[key] for row in rows]) for key in keys)
        none = np.zeros((len(actions), 0), bool)
        self.held[root].append(Episode(task, frames[:, None], states, actions, none.any(1), none))
        labels = root / layout.LABELS
        kept = labels.read_bytes() if labels.exists() else None
        shutil.rmtree(root, ignore_errors=True)
        write_bare(root, self.held[root])
        if kept:
            labels.write_bytes(kept)

    def hold(self, *_):
        pass

    def go_home(self, halted):
        return True

    wait = prepare = await_enter = hold
    is_away = False
