"""A tiny model of each kind for the fuzzer. Each reader loads its model, and then runs it."""

from __future__ import annotations

import json
import shutil
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from fuzzing_samples import SPEC, STARTER, STEPS, Target, require, sample_episode

import oneiro
from oneiro.backend.weights import CPU
from oneiro.core.interfaces import Observation, Scene
from oneiro.core.monitor import SILENT
from oneiro.core.spec import require_compatible
from oneiro.data.layout import Origin
from oneiro.data.writer import DatasetWriter
from oneiro.nn.dinov2 import open_encoder
from oneiro.policies.acting import episode_actor
from oneiro.policies.frozen import open_frozen
from oneiro.policies.vla.text import NEW_VOCABULARY, Tokenizer, write_tokenizer
from oneiro.workflows.inspection import inspect

EPISODES, TEXTS = 10, ("task 0", "task 1")
HERE = {"workers": 1, "device": "cpu"}
SIZES = {
    "size": {"chunk": 2, "channels": 2, "keypoints": 2, "hidden": 4},
    "vla_size": {"side": 16, "width": 16, "vision_width": 16, "depth": 1},
}


@contextmanager
def _inputs() -> Iterator[Path]:
    """A folder that holds `episodes`, and is no part of the sample."""
    with TemporaryDirectory() as scratch:
        origin = Origin("sample", SPEC, STEPS, {})
        episodes = [sample_episode(number) for number in range(EPISODES)]
        with closing(DatasetWriter(Path(scratch) / "episodes", origin, False)) as writer:
            # Small actions are within a residual's reach of an untrained policy's.
            writer.append([replace(one, actions=one.actions / 10) for one in episodes])
        yield Path(scratch)


def _write_policy(folder: Path, architecture: str = "mini", name: str = "policy") -> None:
    with _inputs() as inputs:
        settings = {"architecture": architecture, "steps": 1, "batch": 2, **SIZES, **HERE}
        oneiro.fit_policy(inputs / "episodes", out=folder / name, **settings)


def _read_policy(folder: Path) -> Any:
    """An environment refuses an action that is not finite, so that is no fault here."""
    policy, episode = open_frozen(str(folder / "policy"), offered=SPEC), sample_episode(0)
    require_compatible(policy.spec, policy.title, SPEC, "the robot")
    act = episode_actor(policy.load("cpu"), [Scene(0, 0)], policy.chunk)
    seen = Observation(np.arange(1), episode.frames[:1], episode.states[:1], TEXTS[:1])
    actions = act(seen.narrowed(SPEC, policy.spec))
    require(actions.shape == (1, policy.chunk, SPEC.action.size), "the actions' shape")
    return actions


def write_encoder(folder: Path) -> None:
    from transformers import Dinov2Config, Dinov2Model

    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    Dinov2Model(Dinov2Config(patch_size=2, image_size=8, **sizes)).save_pretrained(folder)


def _read_encoder(folder: Path) -> Any:
    return open_encoder(folder).load(CPU)(torch.from_numpy(sample_episode(1).frames[0])).numpy()


def _write_latent_world(folder: Path) -> None:
    _write_policy(folder, name="base")
    with _inputs() as inputs:
        write_encoder(inputs / "encoder")
        given = {"policy": folder / "base", "encoder": inputs / "encoder", "kind": "latent"}
        short = {"steps": 1, "critic_steps": 1, "batch": 4}
        oneiro.fit_world(inputs / "episodes", out=folder / "world", **given, **short, **HERE)


def _read_world(folder: Path) -> Any:
    return inspect(folder / "world", 1, SILENT)


def _write_residual(folder: Path) -> None:
    _write_latent_world(folder)
    short = {"iterations": 1, "batch": 4, "ignore_audit": True}
    oneiro.train(world=folder / "world", out=folder / "run", **short, **HERE)
    oneiro.export(folder / "run", out=folder / "policy")


def _write_video_world(folder: Path) -> None:
    shutil.copytree(STARTER / "safe/world", folder / "world")


def _write_tokenizers(folder: Path) -> None:
    write_tokenizer(folder / "tokenizer.model", TEXTS, bos=2, pad=0)
    pieces = ["<unk>", *" task01", "ta", "tas"]
    vocabulary = {piece: number for number, piece in enumerate(pieces)}
    model = {"type": "BPE", "unk_token": "<unk>", "vocab": vocabulary, "merges": ["t a", "ta s"]}
    tidy = {"type": "Replace", "pattern": {"Regex": " +"}, "content": " "}
    content = {"version": "1.0", "added_tokens": [], "normalizer": tidy, "model": model}
    (folder / "tokenizer.json").write_text(json.dumps(content))


def _read_tokenizers(folder: Path) -> Any:
    tokenizers = [Tokenizer(path, NEW_VOCABULARY) for path in sorted(folder.iterdir())]
    found = [tokenizer("task 1, 点") for tokenizer in tokenizers]
    require(all(0 <= token < NEW_VOCABULARY for ids in found for token in ids), "a token")
    return found


POLICY, WORLD = ("policy/**/*",), ("world/*.json", "world/*.safetensors")

TARGETS = {
    **{
        name: Target(partial(_write_policy, architecture=name), _read_policy, POLICY)
        for name in ("mini", "pi05", "openvla_oft")
    },
    "residual": Target(_write_residual, _read_policy, POLICY),
    "encoder": Target(write_encoder, _read_encoder),
    "latent-world": Target(_write_latent_world, _read_world, WORLD),
    "video-world": Target(_write_video_world, _read_world, WORLD),
    "tokenizers": Target(_write_tokenizers, _read_tokenizers),
}
