"""A tiny bundle in WoVR's layout, made of the reference's test weights."""

import json
import shutil
import zlib

import numpy as np
import torch
from safetensors.torch import load_file

from oneiro.integrations.wovr.released import (
    DIT_FILE,
    PLAIN_REWARD_FILE,
    TASK_REWARD_FILE,
    VAE_FILE,
)


def vectors(path):
    return {n: t.float() if t.is_floating_point() else t for n, t in load_file(path).items()}


def manifest(folder, name):
    content = json.loads((folder / "manifests" / f"{name}.json").read_text())
    (shapes,) = (value for value in content.values() if isinstance(value, dict))
    return shapes


def classifier_weights(shapes, last_bias):
    """The vectors store no classifier, but a rule that gives each value from its name and index."""
    weights = {}
    for name, shape in shapes.items():
        mixed = np.arange(np.prod(shape), dtype=np.uint32) + np.uint32(zlib.crc32(name.encode()))
        for _ in range(2):
            mixed = (mixed ^ mixed >> 16) * np.uint32(0x045D9F3B)
        even = ((mixed ^ mixed >> 16) / 2**31 - 1).reshape(shape)
        if name.endswith("num_batches_tracked"):
            weights[name] = torch.tensor(0)
        elif name in ("net.7.bias", "fusion_layer.3.bias"):
            weights[name] = torch.tensor([last_bias])
        elif len(shape) > 1:
            weights[name] = torch.tensor(even * np.sqrt(3 / np.prod(shape[1:]))).float()
        else:
            is_gain = name.endswith(("weight", "running_var"))
            weights[name] = torch.tensor(1 + 0.25 * even if is_gain else 0.1 * even).float()
    return weights


def write_bundle(folder, out, tasks=True):
    """With `tasks`, it is laid out as the Goal bundle is, and its files are wrapped."""
    (out / "dataset").mkdir(parents=True)
    for path in (folder / "dataset").iterdir():
        shutil.copyfile(path, out / "dataset" / path.name)
    shutil.copyfile(folder / "dit_tiny.safetensors", out / DIT_FILE)
    (out / "config.json").write_text('{"num_heads": 2}')
    vae = vectors(folder / "vae_tiny.safetensors")
    torch.save({"model_state": vae} if tasks else vae, out / VAE_FILE)
    if tasks:
        weights = classifier_weights(manifest(folder, "taskemb_resnet_rm"), 0.169)
        torch.save({"model_state_dict": weights}, out / TASK_REWARD_FILE)
    else:
        torch.save(
            classifier_weights(manifest(folder, "resnet_rm"), 0.249), out / PLAIN_REWARD_FILE
        )
    return out
