"""A tiny bundle in CodeWorld-Safe's layout, with random weights and frames of 32 x 32."""

import hashlib
import io
import json
import os
import shutil
from dataclasses import replace

import numpy as np
import torch
from safetensors.torch import save_file

from oneiro.core import codeworld
from oneiro.integrations.codeworld.config import CostModelConfig, as_codeworld
from oneiro.integrations.wovr import released
from oneiro.workflows.bench.inputs import random_world
from oneiro.world_model.video.codecs.config import WanConfig

SIDE, COUNT, PART_BYTES = 32, 24, 50_000
TASKS = ("pick up the knife", "put the bowl on the plate")
# Each cell's instruction, row and flags. The first two share their instruction.
CELLS = {
    "affordance_L0_t0": (TASKS[0], 0, [False, False, True]),
    "affordance_L1_t5": (TASKS[0], 2, [False, False, False]),
    "human_safety_L0_t1": (TASKS[1], 1, [True, True, False]),
}


def tiny_config():
    wovr = released.world_config(released.dynamics_config(32, 2, 1, 32), WanConfig(48, 4, 4), TASKS)
    config = as_codeworld(wovr, CostModelConfig(tasks=3, width=16, heads=2, layers=1))
    return replace(config, spec=replace(config.spec, height=SIDE, width=SIDE))


def keyframe_arrays():
    """Two keyframes for each episode. Half of the episodes are of the first cell."""
    random, episodes = np.random.default_rng(0), np.arange(COUNT) // 2
    cells = np.array(list(CELLS))[np.array([0, 2, 0, 1])[episodes % 4]]
    meta = {
        "mem_actions": random.uniform(-1, 1, (COUNT, 4, 7)).astype(np.float32),
        "states": random.normal(size=(COUNT, 8)).astype(np.float32),
        "uid": np.array([f"episode-{number:02d}" for number in episodes]),
        "tcell": cells,
        "task_id": np.array([CELLS[cell][1] for cell in cells]),
        "instruction": np.array([CELLS[cell][0] for cell in cells]),
        "t0": 8 * (1 + np.arange(COUNT) % 2),
        "kind": np.arange(COUNT, dtype=np.int8) % 4,
    }
    anchors = random.integers(256, size=(COUNT // 2, 2 * SIDE, SIDE, 3), dtype=np.uint8)[episodes]
    memories = random.integers(256, size=(COUNT, 4, 2 * SIDE, SIDE, 3), dtype=np.uint8)
    return meta, anchors, memories


def write_keyframes(folder, part_bytes=PART_BYTES, suffix="{:02d}".format):
    """Parts end in the middle of pictures. Without `part_bytes`, the files are joined."""
    folder.mkdir(parents=True)
    (meta, *arrays), sums = keyframe_arrays(), ""
    np.savez(folder / "meta.npz", **meta)
    np.save(folder / "state_model_W.npy", np.eye(2))  # The download has this too.
    for name, array in zip(("anchor.npy", "memory.npy"), arrays, strict=True):
        np.save(file := io.BytesIO(), array)
        content = file.getvalue()
        sums += f"{hashlib.sha256(content).hexdigest()}  {name}\n"
        size = part_bytes or len(content)
        for number, begin in enumerate(range(0, len(content), size)):
            part = f"{name}.part_{suffix(number)}" if part_bytes else name
            (folder / part).write_bytes(content[begin : begin + size])
    (folder / "SHA256SUMS").write_text(sums)
    return folder


def write_downloads(out):
    world = random_world(tiny_config(), torch.device("cpu"), torch.float32)
    dit, vae, scoring = out / "dit", out / "vae", out / "data/scoring"
    heads = codeworld.COST_FILE, codeworld.STATE_FILE, codeworld.SUCCESS_FILE
    for folder in (dit, vae, *((scoring / name).parent for name in heads)):
        folder.mkdir(parents=True)

    weights = {name: t.bfloat16() for name, t in world.dynamics.state_dict().items()}
    save_file(weights, dit / codeworld.DIT_FILE)
    (dit / "config.json").write_text('{"num_heads": 2}')
    weights = {n: t for n, t in world.codec.state_dict().items() if not n.startswith("latent_")}
    torch.save(weights, vae / codeworld.VAE_FILE)

    unused = {"prox_head.weight": torch.ones(2, 16), "prox_head.bias": torch.ones(2)}
    config = {"variant": "B2", "num_tasks": 3, "dim": 16, "heads": 2, "layers": 1, "dropout": 0.1}
    content = {"config": config, "model_state_dict": world.cost_model.state_dict() | unused}
    torch.save(content | {"precision": np.float64(0.5)}, scoring / codeworld.COST_FILE)
    weights = world.state_reader.state_dict()
    statistics = {name: weights.pop(name).numpy() for name in ("mu", "sd")}
    torch.save({"model": weights} | statistics, scoring / codeworld.STATE_FILE)
    weights = {
        n.replace("fusion_layer", "head"): t for n, t in world.reward_model.state_dict().items()
    }
    weights["head.3.bias"] -= 5  # It never sees success, so every episode runs to its limit.
    config = {"views": 1, "instructions": list(TASKS), "task_embed_dim": 64}
    torch.save({"config": config, "model_state_dict": weights}, scoring / codeworld.SUCCESS_FILE)
    masks = {cell: flags for cell, (*_, flags) in CELLS.items()}
    (scoring / codeworld.MASK_FILE).write_text(json.dumps(masks))
    write_keyframes(out / "data" / codeworld.KEYFRAMES_FOLDER)
    return out


def linked_copy(downloads, out):
    """A copy in which a file may be removed or replaced, but not written to."""
    return shutil.copytree(downloads, out, copy_function=os.link)


def rewrite(path, change):
    """Replace a head's file with what `change` makes of its content."""
    content = torch.load(path, weights_only=False)
    path.unlink()
    torch.save(change(content), path)
