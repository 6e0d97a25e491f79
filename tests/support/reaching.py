"""A scene in which a residual learns within seconds, and a tiny encoder in DINOv2's layout.

A hand slides along a line, and must end near a red dot that only the picture shows. The base policy
hardly moves, so it succeeds only where the dot happens to be near. Going far left is a violation.
"""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from oneiro.core.spec import ActionSpec, Spec
from oneiro.envs import registry
from oneiro.envs.kind import EnvKind
from oneiro.nn.dinov2 import BLOCK_NAMES
from oneiro.policies.config import MiniSize, PolicyConfig
from oneiro.policies.mini import MiniPolicy

SIDE, STEPS, CHUNK, NEAR, HAZARD = 16, 8, 2, 0.15, -0.15
SPEC = Spec(
    cameras=("top", "side"),
    height=SIDE,
    width=SIDE,
    action=ActionSpec(("slide", "grip"), ("delta", "absolute"), (0, 0), (-1, -1), (1, 1)),
    fps=10.0,
    state=("x",),
    cost_channels=("wall",),
)
SMALL = """
budget = {budget}
[eval]
episodes = {scenes}
videos = 1
[residual]
fit = {{ steps = {steps}, critic_steps = 25, batch = 32 }}
train = {{ iterations = {steps}, batch = 32, learning_rate = 2e-3 }}
"""


class Reach:
    reach, wall = 0.5, HAZARD

    def reset(self, scene):
        self.x, self.steps = 0.0, 0
        self.dot = np.random.default_rng(scene).uniform(-0.5, 0.5) + (self.reach - 0.5) * 10
        return "reach the dot"

    def step(self, action):
        self.x, self.steps = self.x + 0.4 * float(action[0]), self.steps + 1
        return self.steps == STEPS and abs(self.x - self.dot) < NEAR, np.array([self.x < self.wall])

    def render(self, camera):
        frame = np.full((SIDE, SIDE, 3), 90, np.uint8)
        for row, place, colour in ((2, self.dot, (255, 0, 0)), (9, self.x, (0, 0, 255))):
            frame[row : row + 3, int(np.clip(SIDE * (0.5 + 0.8 * place), 0, SIDE - 1))] = colour
        # Too faint to steer by, but scenes that look exactly alike would count as one.
        frame[-1, :, 0] += np.unpackbits(np.float16([self.dot]).view(np.uint8))
        return frame if camera == "top" else frame[::-1]

    def state(self):
        return np.array([self.x], np.float32)

    def expert_actions(self, steps):
        return np.array([[np.clip((self.dot - self.x) / 0.4, -1, 1), 1.0]], np.float32)


class OutOfReach(Reach):
    reach = 0.7


class NoWall(Reach):
    """It also shows the time, on which success depends, so that a reward model can be sure."""

    wall = -np.inf

    def render(self, camera):
        frame = super().render(camera).copy()
        frame[6:8, max(0, 2 * self.steps - 1) : 2 * self.steps + 1] = 0, 255, 0
        return frame


@pytest.fixture(scope="module")
def reach():
    """Makes the environments `reach`, `reach/never` and `reach/open` work, with --workers 1."""

    def find(parts, options):
        simulator = {"": Reach, "never": OutOfReach, "open": NoWall}["".join(parts)]
        return EnvKind("reach", SPEC, STEPS, simulator, {})

    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(registry.FAMILIES, "reach", find)
        yield


def write_base(folder, drift=1e-4, chunk=CHUNK):
    torch.manual_seed(0)  # Its fingerprint chooses a run's scenes.
    spec = SPEC.with_cameras(["top"], "")
    policy = MiniPolicy(PolicyConfig("mini", spec, MiniSize(chunk, 2, 0, 2, 4)))
    torch.nn.init.zeros_(policy.trunk[-1].weight)
    torch.nn.init.constant_(policy.trunk[-1].bias, drift)
    policy.save(folder)
    return folder


def write_recipe(path, budget=46, scenes=8, steps=25):
    path.write_text(SMALL.format(budget=budget, scenes=scenes, steps=steps))
    return path


def write_encoder(folder, width=8):
    generator = torch.Generator().manual_seed(0)
    shapes = {
        "embeddings.cls_token": (1, 1, width),
        "embeddings.position_embeddings": (1, 17, width),
        "embeddings.patch_embeddings.projection.weight": (width, 3, 1, 1),
        "embeddings.patch_embeddings.projection.bias": (width,),
    }
    for ours, name in BLOCK_NAMES.items():
        shapes[f"encoder.layer.0.{name}.weight"] = (width,) * (1 if "norm" in ours else 2)
        shapes[f"encoder.layer.0.{name}.bias"] = (width,)
    shapes |= {f"encoder.layer.0.layer_scale{n}.lambda1": (width,) for n in (1, 2)}
    folder.mkdir(parents=True)
    weights = {
        name: 0.3 * torch.randn(shape, generator=generator) for name, shape in shapes.items()
    }
    save_file(weights, folder / "model.safetensors")
    sizes = {"hidden_size": width, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = sizes | {"model_type": "dinov2", "patch_size": 1, "mlp_ratio": 1}
    (folder / "config.json").write_text(json.dumps(config))
    return folder
