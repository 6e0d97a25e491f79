"""Tiny checkpoints with random weights, laid out as their makers' code saves them."""

import json

import numpy as np
import torch
from safetensors.torch import save_file

from oneiro.backend.noise import SceneNoise
from oneiro.core.interfaces import Observation
from oneiro.policies.config import VlaSize
from oneiro.policies.openvla import checkpoint as openvla
from oneiro.policies.openvla.tensors import stored_shapes
from oneiro.policies.pi05 import checkpoint as pi05
from oneiro.policies.pi05.tensors import openpi_shapes, rlinf_shapes

WIDTH = 16
TINY = VlaSize(side=16, vision_width=WIDTH, width=WIDTH, depth=1)
LIBERO_ACTIONS = [-0.9] * 6 + [-1.0], [0.9] * 6 + [1.0]
LIBERO_STATE = (
    [-0.4, -0.3, 0.0, 1.5, -2.7, -1.1, 0.0, -0.04],
    [0.1, 0.3, 1.3, 3.3, 2.4, 0.6, 0.04, 0.0],
)


def quantiles(ends):
    return {"q01": list(ends[0]), "q99": list(ends[1])}


def random_tensors(shapes):
    """Each is exact in bf16."""
    generator = torch.Generator().manual_seed(0)
    return {
        name: (0.3 * torch.randn(shape, generator=generator)).bfloat16().float()
        for name, shape in shapes.items()
    }


def add_tokenizer(folder):
    words = ["<pad>", "<eos>", "<bos>", "<unk>", "pick", "up", "the", "cup", *map(str, range(256))]
    model = {
        "type": "WordLevel",
        "vocab": {w: n for n, w in enumerate(words)},
        "unk_token": "<unk>",
    }
    content = {"version": "1.0", "added_tokens": [], "pre_tokenizer": {"type": "Whitespace"}}
    unused = dict.fromkeys(["truncation", "padding", "normalizer", "post_processor", "decoder"])
    (folder / "tokenizer.json").write_text(json.dumps(content | unused | {"model": model}))


def openpi_checkpoint(folder, actions=LIBERO_ACTIONS, state=LIBERO_STATE, layout="openpi"):
    (assets := folder / "assets/lab/robot").mkdir(parents=True)
    tables = {"actions": quantiles(actions), "state": quantiles(state)}
    (assets / "norm_stats.json").write_text(json.dumps({"norm_stats": tables}))
    shapes = (rlinf_shapes if layout == "rlinf" else openpi_shapes)(pi05.network_size(TINY, 8))
    save_file(random_tensors(shapes), folder / "model.safetensors")
    add_tokenizer(folder)
    return folder


def oft_checkpoint(folder, key="libero_goal_no_noops", actions=LIBERO_ACTIONS, state=LIBERO_STATE):
    """The variant with action tokens."""
    folder.mkdir(parents=True)
    halves = {"mean": [0.5] * 3, "std": [0.5] * 3}
    tables = {
        name: quantiles(ends) | {"min": [2 * x for x in ends[0]], "max": [2 * x for x in ends[1]]}
        for name, ends in (("action", actions), ("proprio", state))
    }
    tables["action"]["mask"] = [True] * (len(actions[0]) - 1) + [False]
    for name, content in {
        "config.json": {"model_type": "openvla", "text_config": {"num_attention_heads": 2}},
        "preprocessor_config.json": {"tvf_normalize_params": [halves, halves]},
        "dataset_statistics.json": {key: tables},
    }.items():
        (folder / name).write_text(json.dumps(content))
    tensors = random_tensors(stored_shapes(openvla.network_size(TINY)))
    save_file({name: t.bfloat16() for name, t in tensors.items()}, folder / "model.safetensors")
    add_tokenizer(folder)
    return folder


def add_regression_head(folder, action_size=7, state_size=8):
    """As saved under DistributedDataParallel. Gives the tensors of both files."""
    head = {"layer_norm1": (action_size * WIDTH,), "fc1": (WIDTH, action_size * WIDTH)}
    for block in range(2):
        head[f"mlp_resnet_blocks.{block}.ffn.0"] = (WIDTH,)
        head[f"mlp_resnet_blocks.{block}.ffn.1"] = (WIDTH, WIDTH)
    head |= {"layer_norm2": (WIDTH,), "fc2": (action_size, WIDTH)}
    parts = {"action_head": {f"model.{name}": shape for name, shape in head.items()}}
    if state_size:
        parts["proprio_projector"] = {"fc1": (WIDTH, state_size), "fc2": (WIDTH, WIDTH)}
    written = {}
    for part, layers in parts.items():
        shapes = {f"{name}.weight": shape for name, shape in layers.items()}
        tensors = random_tensors(shapes | {f"{n}.bias": shape[:1] for n, shape in layers.items()})
        saved = {f"module.{name}": tensor.bfloat16() for name, tensor in tensors.items()}
        torch.save(saved, folder / f"{part}--150000_checkpoint.pt")
        written |= tensors
    return written


def seen_by(policy, state=None, rows=2):
    spec, generator = policy.spec, np.random.default_rng(0)
    frames = generator.integers(256, size=(rows, len(spec.cameras), 24, 24, 3), dtype=np.uint8)
    states = None if state is None else np.tile(np.float32(state), (rows, 1))
    return Observation(np.arange(rows), frames, states, ("pick up the cup", "the cup")[:rows])


def acts(policy, state=None):
    return policy.act(seen_by(policy, state), SceneNoise([(0, 0), (0, 1)]))
