"""Each trainer's seeded losses on a CPU, step by step. A refactoring must not change them.

ONEIRO_PINNED=exact demands the very same numbers, which only the kind of machine that recorded them
gives. ONEIRO_PINNED=record writes them anew, for a deliberate change to the maths.
"""

import json
import os
import shutil

import first_release as stored
import numpy as np
import pytest
import torch
from first_release import BRIEF, DYNAMICS, GRPO, LIGHT, MINI, POINTS, STUDENT, VLA, VLA_GRPO, WAN
from safetensors.torch import load_file, save_file

pytestmark = pytest.mark.slow

PINNED = stored.HERE / "losses.json"
MODE = os.environ.get("ONEIRO_PINNED")
# Another CPU's kernels sum in another order, and an optimiser that normalises gradients magnifies
# that. With PyTorch held to its oldest kernels, cloning and the point codec's world stayed within
# 1e-4, and the light codec's world within 1.2e-2. Only the exact mode sees less than these.
TOLERANCE = 1e-3
LOOSER = dict.fromkeys(("world-light", "world-wan", "distillation"), 5e-2)

BUILT_IN = f"train --policy mini {GRPO} --iterations 3"
LATENT = (
    "fit world rollouts --kind latent --encoder encoder --policy mini --steps 4 --critic-steps 3 "
    "--batch 8"
)
# The defaults of `distill` when its losses were pinned.
FIRST_STUDENT = (
    "--pure-noise-share 0.9 --huber None --memory-noise 0.15 --head-noise 0.15 "
    "--dynamics-fit.rate 1e-3"
)
# Each begins from stored files, so that a change to one trainer fails only its own test.
TRAINERS = {
    "cloning": f"fit policy demos {MINI} --steps 5",
    "cloning-openvla": f"fit policy demos --architecture openvla_oft {VLA}",
    "cloning-pi05": f"fit policy demos --architecture pi05 {VLA}",
    "world-light": f"fit world rollouts {LIGHT} {DYNAMICS} {BRIEF}",
    "world-points": f"fit world rollouts --recipe tabletop {POINTS} {DYNAMICS} {BRIEF}",
    "world-wan": f"fit world rollouts {WAN} {DYNAMICS} {BRIEF} {stored.NO_READERS}",
    "world-adapters": f"fit world rollouts --init world --adapter-rank 2 --videos 0 {BRIEF}",
    "distillation": f"distill teacher rollouts --policy mini {STUDENT} {BRIEF} {FIRST_STUDENT}",
    "grpo": f"{BUILT_IN} --world world --grpo.exploration 0.5 --keyframe-share 0.3",
    "grpo-safe": f"{BUILT_IN} --world checked --grpo.exploration 0.5 --safety-budget 0.05",
    "grpo-openvla": f"train --policy openvla_oft {VLA_GRPO} --iterations 2 --grpo.rate 1e-2",
    "grpo-pi05": f"train --policy pi05 {VLA_GRPO} --iterations 2 --grpo.rate 1e-2",
}


def write_encoder(folder, width=8):
    """A random DINOv2 of one block."""
    shapes = {
        "embeddings.cls_token": (1, 1, width),
        "embeddings.position_embeddings": (1, 17, width),
        "embeddings.patch_embeddings.projection.weight": (width, 3, 1, 1),
        "embeddings.patch_embeddings.projection.bias": (width,),
    }
    attention = "attention.query", "attention.key", "attention.value", "output.dense"
    for name in ("norm1", "norm2", "mlp.fc1", "mlp.fc2", *(f"attention.{a}" for a in attention)):
        shapes[f"encoder.layer.0.{name}.weight"] = (width,) if "norm" in name else (width, width)
        shapes[f"encoder.layer.0.{name}.bias"] = (width,)
    shapes |= {f"encoder.layer.0.layer_scale{n}.lambda1": (width,) for n in (1, 2)}
    random = np.random.default_rng(0)
    weights = {name: torch.tensor(random.uniform(-1, 1, shape)) for name, shape in shapes.items()}
    folder.mkdir()
    save_file({name: w.float() for name, w in weights.items()}, folder / "model.safetensors")
    sizes = {"hidden_size": width, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = sizes | {"model_type": "dinov2", "patch_size": 1, "mlp_ratio": 1}
    (folder / "config.json").write_text(json.dumps(config))


def write_checked_world(world, folder):
    """As if its cost model had been right on 100 clean episodes. Two allow no low budget."""
    path = shutil.copytree(world, folder) / "world.json"
    config = json.loads(path.read_text())
    for errors in config["costs"]["errors"]:
        errors["clean"] = 100
    path.write_text(json.dumps(config))
    (folder / "audit.json").unlink()


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    folder = stored.unpack(tmp_path_factory.mktemp("inputs"))
    write_encoder(folder / "encoder")
    write_checked_world(folder / "world", folder / "checked")
    return folder


@pytest.fixture
def losses_of(oneiro, inputs, monkeypatch):
    """Runs a command in fp32 on one thread, and gives every loss that it differentiated."""
    losses, backward, threads = [], torch.Tensor.backward, torch.get_num_threads()

    def noted(loss, *args, **kwargs):
        losses.append(loss.item())
        backward(loss, *args, **kwargs)

    def run(line, out):
        losses.clear()
        oneiro(*line.split(), "--out", out, "--device", "cpu", "--workers", 1)
        return list(losses)

    monkeypatch.chdir(inputs)
    monkeypatch.setattr(torch.Tensor, "backward", noted)
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)
    torch.set_num_threads(1)
    yield run
    torch.set_num_threads(threads)


def weight_norms(folder):
    """Of each file, since no loss shows the last step, nor which step's weights were kept."""
    return [
        float(torch.cat([t.double().flatten() for t in load_file(path).values()]).norm())
        for path in sorted(folder.glob("*.safetensors"))
    ]


def check(name, **numbers):
    pinned = json.loads(PINNED.read_text())
    assert len(set(numbers["losses"])) > 2, "Nothing was learned, so nothing would be pinned."
    if MODE == "record":
        PINNED.write_text(json.dumps(pinned | {name: numbers}, indent=1, sort_keys=True) + "\n")
        pytest.skip("recorded")
    assert numbers.keys() == pinned[name].keys()
    for key, values in pinned[name].items():
        near = pytest.approx(values, rel=LOOSER.get(name, TOLERANCE), abs=1e-4)
        expected = values if MODE == "exact" else near
        assert numbers[key] == expected, key


@pytest.mark.parametrize("name", TRAINERS)
def test_a_trainer_has_its_pinned_losses(name, losses_of, tmp_path):
    if name.endswith(("openvla", "pi05")):
        pytest.importorskip("sentencepiece", reason="needs the extra `vla`")
    losses = losses_of(TRAINERS[name], out := tmp_path / "out")
    if not name.startswith("grpo"):
        check(name, losses=losses, weight_norms=weight_norms(out))
        return
    rows = [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()][1:]
    keys = "imagined/return", "train/gradient_norm", "multiplier/any"
    metrics = {key: [row[key] for row in rows if key in row] for key in keys}
    check(name, losses=losses, weight_norms=weight_norms(out / "policy"), **metrics)


def test_the_latent_world_model_has_its_pinned_losses(losses_of, tmp_path):
    check("world-latent", losses=losses_of(LATENT, tmp_path / "latent"))


def test_the_actor_critic_has_its_pinned_losses(losses_of, tmp_path):
    losses_of(LATENT, world := tmp_path / "latent")
    line = f"train --world {world} --iterations 5 --batch 8 --ignore-audit --safety-budget 0.05"
    check("actor-critic", losses=losses_of(line, tmp_path / "run"))
