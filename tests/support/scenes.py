"""A scene whose pictures can be read back exactly: a dot, a marked corner and two counters."""

import json
import shutil
from contextlib import closing
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from safetensors.torch import load_file, save_file

from oneiro.algorithms.fitting.encoding import encode_episodes
from oneiro.algorithms.fitting.latents import LatentStore
from oneiro.core.files import write_document
from oneiro.core.spec import WORLD_FILE, ActionSpec, Spec
from oneiro.data import layout
from oneiro.data.dataset import Dataset
from oneiro.data.episode import Episode
from oneiro.data.writer import DatasetWriter
from oneiro.envs.kind import EnvKind
from oneiro.policies.config import MiniSize, PolicyConfig
from oneiro.policies.mini import MiniPolicy
from oneiro.world_model.video.config import CostConfig
from oneiro.world_model.video.loading import read_world_config

SIDE = 16
REST = (0.0, -1.0)
SPEC = Spec(
    cameras=("left", "right"),
    height=SIDE,
    width=SIDE,
    action=ActionSpec(("push", "grip"), ("delta", "absolute"), REST, (-1.0, -1.0), (1.0, 1.0)),
    fps=10.0,
    state=("column",),
    cost_channels=("bump",),
)
WIDE_SPEC = replace(SPEC, height=2 * SIDE, width=2 * SIDE)
TINY_SIZES = (
    *(
        "--codec.light.encoder-widths",
        32,
        "--codec.light.decoder-widths",
        32,
        "--codec.light.channels",
        8,
    ),
    *("--dynamics.width", 32, "--dynamics.blocks", 1, "--dynamics.ffn", 32, "--dynamics.heads", 2),
    *("--head.width", 8, "--workers", 1),
)
TINY_WORLD = (*TINY_SIZES, "--codec-fit.steps", 3, "--dynamics-fit.steps", 3, "--head-fit.steps", 3)


def picture(column, view=0, episode=0, step=0):
    """Cells of 4 x 4 pixels: a red top-left corner, the two counters, and the dot's row."""
    cells = np.zeros((4, 4, 3), np.uint8)
    cells[0, 0] = (255, 0, 0)
    cells[0, 2], cells[0, 3] = episode * 12 % 256, step * 6 % 256
    cells[2 + view, column] = 255
    return cells.repeat(4, axis=0).repeat(4, axis=1)


def dot_column(frame, view=0):
    return int(np.asarray(frame)[9 + 4 * view, 1::4].min(axis=1).argmax())


def counters(frame):
    """The episode and the step that a picture shows."""
    return round(frame[1:3, 9:11].mean() / 12), round(frame[1:3, 13:15].mean() / 6)


def has_marked_corner(frame):
    red, green, blue = np.asarray(frame)[1, 1].tolist()
    return red > 180 and max(green, blue) < 80


def dot_episode(number, length, push_at=5, success_at=None, bump_at=None, counted=True):
    """The dot moves from column 0 to 2 on action `push_at` alone. `grip` names the step."""
    steps = np.arange(length)
    columns = 2 * (steps > push_at)
    frames = [
        [picture(columns[t], view, number * counted, t * counted) for view in (0, 1)] for t in steps
    ]
    return Episode(
        instruction="push the dot",
        frames=np.array(frames),
        states=columns[:, None].astype(np.float32),
        actions=np.stack([steps == push_at, steps / 64 * counted], axis=1).astype(np.float32),
        success=steps >= (length if success_at is None else success_at),
        violations=(steps == bump_at)[:, None],
    )


def widened(episode):
    """The Wan VAE needs sides of 32."""
    return replace(episode, frames=episode.frames.repeat(2, axis=2).repeat(2, axis=3))


def write_dataset(root, episodes, video=False, spec=SPEC):
    origin = layout.Origin("dots", spec, max(map(len, episodes)), {})
    with closing(DatasetWriter(root, origin, video)) as writer:
        writer.append(episodes)
    return root


def relabel(root, name=None, values=None):
    """Drop `next.success`, or turn it into another column."""
    (path,) = root.glob("data/*/*.parquet")
    rows, info = pq.read_table(path), json.loads((root / layout.INFO).read_text())
    del info["features"][layout.SUCCESS]
    if name:
        info["features"][name] = {"dtype": "float32", "shape": [1]}
        rows = rows.append_column(name, pa.array(values(rows[layout.SUCCESS].to_numpy())))
    pq.write_table(rows.drop_columns(layout.SUCCESS), path)
    (root / layout.INFO).write_text(json.dumps(info))
    return root


def successes(root):
    dataset = Dataset(root)
    return [np.flatnonzero(e.success).tolist() for e in dataset.stream(range(len(dataset)), ())]


def arm_dataset(root, count, tasks=("push the dot",), first=0, video=False, spec=SPEC):
    """As LeRobot records one: episodes that all differ, and no outcome, channel or origin."""
    episodes = []
    for number in range(first, first + count):
        episode = dot_episode(number, 12)
        own = {"states": episode.states + number, "violations": episode.violations[:, :0]}
        episodes.append(replace(episode, instruction=tasks[(number - first) % len(tasks)], **own))
    relabel(write_dataset(root, episodes, video, replace(spec, cost_channels=())))
    (root / layout.ORIGIN).unlink()
    return root


def stored(world, episodes):
    return LatentStore(world, [encode_episodes(world, episodes)])


def with_errors(world, out, *errors):
    shutil.copytree(world, out)
    config = replace(read_world_config(world), costs=CostConfig(errors=errors))
    write_document(out / WORLD_FILE, "world", config)
    return out


def make_policy(chunk=8, **spec):
    torch.manual_seed(0)
    needs = replace(SPEC, **{"cameras": ("right",), "state": ()} | spec)
    return MiniPolicy(PolicyConfig("mini", needs, MiniSize(chunk=chunk, hidden=16, keypoints=2)))


class DotSimulator:
    """Its expert pushes on action 5. It succeeds from action 11 on in even scenes."""

    def reset(self, scene):
        self.scene, self.column, self.steps = scene, 0, 0
        return "push the dot"

    def step(self, action):
        self.column = 2 if action[0] > 0.5 else self.column
        self.steps += 1
        return self.steps > 11 and self.scene.number % 2 == 0, np.array([False])

    def render(self, camera):
        return picture(self.column, SPEC.cameras.index(camera), self.scene.number, self.steps)

    def state(self):
        return np.array([self.column], np.float32)

    def expert_actions(self, steps):
        ahead = self.steps + np.arange(steps)
        return np.stack([ahead == 5, ahead / 64], axis=1).astype(np.float32)


DOT_ENV = EnvKind("dots", SPEC, 20, DotSimulator, {"scene": "1"})


# Ways to ruin the starter world: a file, and what becomes of each of its tensors.
SPOILERS = {
    "ignores actions": ("dynamics.safetensors", lambda n, t: t * 0 if "action_mlp" in n else t),
    "pays for failures": ("head.safetensors", lambda n, t: -t if "logits.2" in n else t),
    "never pays": ("head.safetensors", lambda n, t: t * 0 - 99 if n == "logits.2.bias" else t),
}


def spoil(path, change):
    tensors = {name: change(name, tensor.clone()) for name, tensor in load_file(path).items()}
    save_file(tensors, path)


def dot_frames(*steps):
    """[T, V, H, W, 3] whose counters show `steps`."""
    return np.array([[picture(0, view, step=step) for view in (0, 1)] for step in steps])


def begin_record(recorder, **changes):
    """A step record of the dot scene, with its reset."""
    about = {"env": "dots", "label": "session 1", "instruction": "push the dot", "fps": SPEC.fps}
    names = {"cameras": SPEC.cameras, "state_names": SPEC.state, "action_names": SPEC.action.names}
    writer = recorder.begin(**about | names | changes)
    writer.add("reset", frames=dot_frames(0), state=[0])
    return writer


ODD_CHANNEL = "<img src=x onerror=alert(1)> $\\bad$ 危"


class BumpingSimulator(DotSimulator):
    """Every fourth scene bumps on action 7, and scene 9 violates the odd channel on action 3."""

    def step(self, action):
        number, step = self.scene.number, self.steps
        flags = number % 4 == 0 and step == 7, number == 9 and step == 3
        return super().step(action)[0], np.array(flags)


BUMPING_ENV = replace(
    DOT_ENV,
    name="bumps",
    spec=replace(SPEC, cost_channels=("bump", ODD_CHANNEL)),
    make_simulator=BumpingSimulator,
)
