"""WoVR's bundles through the commands: as they are, and as they arrive damaged."""

import json
import os
import shutil
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from bundles import write_bundle
from safetensors.torch import load_file, save_file

from oneiro.integrations.wovr import released
from oneiro.integrations.wovr.released import (
    DIT_FILE,
    PLAIN_REWARD_FILE,
    TASK_REWARD_FILE,
    VAE_FILE,
)
from oneiro.integrations.wovr.start_files import ReleasedStarts
from oneiro.policies.config import MiniSize, PolicyConfig
from oneiro.policies.mini import MiniPolicy
from oneiro.rollout.imagined import replay_actions
from oneiro.world_model.video.imagination import Imagination
from oneiro.world_model.video.loading import load_world, read_world_config

CPU = torch.device("cpu")
POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 10050753584\n"


@pytest.fixture
def copy(bundle, tmp_path):
    return shutil.copytree(bundle, tmp_path / "copy")


@pytest.fixture
def actions(tmp_path):
    np.save(tmp_path / "a.npy", np.random.default_rng(0).uniform(-1.5, 1.5, (5, 7)))
    return tmp_path / "a.npy"


@pytest.fixture
def policy(tmp_path):
    torch.manual_seed(0)
    MiniPolicy(PolicyConfig("mini", released.LIBERO, MiniSize())).save(tmp_path / "policy")
    return tmp_path / "policy"


def test_sizes_come_from_the_tensors(oneiro, bundle):
    config, found = read_world_config(bundle), oneiro("inspect", bundle)
    assert (config.dynamics.width, config.dynamics.ffn, config.dynamics.blocks) == (64, 96, 2)
    assert (config.codec.wan.encoder_width, config.codec.wan.decoder_width) == (6, 8)
    assert (found["kind"], found["starts"]) == ("world", {"initial": 2, "keyframe": 1})
    assert oneiro("inspect", bundle / "dataset")["kinds"] == found["starts"]
    assert found["sampler"] == {"steps": 5, "shift": 5.0, "bf16_timestep": True}


@pytest.mark.parametrize("given", [{"num_heads": 4}, {"heads": 4}, {"attention_head_dim": 16}])
def test_a_config_may_give_the_heads(copy, given):
    (copy / "config.json").write_text(json.dumps(given), encoding="utf-8-sig")
    assert read_world_config(copy).dynamics.heads == 4


def test_heads_that_do_not_fit_name_the_remedy(oneiro, copy):
    (copy / "config.json").unlink()
    assert str(copy / "config.json") in oneiro.refuses("inspect", copy)


@pytest.mark.parametrize("given", [{"fps": 0}, {"fps": "10"}, {"instructions": ["one"]}])
def test_a_bad_config_is_named_with_its_key(oneiro, copy, given):
    (copy / "config.json").write_text(json.dumps(given | {"heads": 2}))
    message = oneiro.refuses("inspect", copy)
    assert str(copy / "config.json") in message
    assert next(iter(given)) in message


@pytest.mark.slow
def test_imagine_reference_rounds_the_timestep_and_ignores_the_seed(
    oneiro, bundle, actions, tmp_path
):
    start, out = bundle / "dataset/traj0_kir.npy", tmp_path / "out.npz"
    flags = "--start", start, "--actions", actions, "--out", out, "--seed", 3
    oneiro("imagine", bundle, *flags, "--reference")
    world, starts = load_world(bundle, CPU), ReleasedStarts(start.parent, released.LIBERO)
    found, played = np.load(out), (starts.take([1]), [np.load(actions)])
    assert (found["frames"].shape, found["success"].shape) == ((5, 256, 256, 3), (5,))
    assert np.array_equal(
        found["frames"], replay_actions(Imagination(world, reference=True), *played)[0].frames[:, 0]
    )
    world.config = replace(world.config, sampler=replace(world.config.sampler, bf16_timestep=False))
    assert (
        found["frames"]
        != replay_actions(Imagination(world, reference=True), *played)[0].frames[:, 0]
    ).any()


@pytest.mark.slow
def test_the_plain_classifier_needs_no_instruction(oneiro, folder, actions, tmp_path):
    spatial = write_bundle(folder, tmp_path / "spatial", tasks=False)
    flags = "--start", spatial / "dataset", "--index", 2, "--actions", actions, "--overwrite"
    scores = {
        oneiro("imagine", spatial, *flags, "--out", tmp_path / "o.npz", *more)["imagined_success"]
        for more in (("--sampling-steps", 1), ("--sampling-steps", 1, "--instruction", "dance"), ())
    }
    assert len(scores) == 2


def test_an_unknown_instruction_is_refused(oneiro, bundle, actions, tmp_path):
    flags = "--start", bundle / "dataset", "--actions", actions, "--out", tmp_path / "o.npz"
    message = oneiro.refuses("imagine", bundle, *flags, "--instruction", "dance")
    assert "'dance'" in message
    assert "turn on the stove" in message


def test_reference_needs_the_wan_vae(oneiro, dot_world, actions, tmp_path):
    flags = "--start", dot_world / "starts", "--actions", actions, "--out", tmp_path / "o.npz"
    assert "light codec" in oneiro.refuses("imagine", dot_world, *flags, "--reference")


@pytest.mark.slow
@pytest.mark.parametrize("more", [(), ("--reference",)])
def test_train_takes_a_bundle_with_its_own_starts(oneiro, bundle, policy, tmp_path, more):
    small = "--grpo.groups", 1, "--grpo.group-size", 2, "--horizon", 8, "--eval.episodes", 1
    flags = "--iterations", 1, "--keyframe-share", 1, "--sampling-steps", 1, *small, *more
    oneiro("train", "--policy", policy, "--world", bundle, "--out", tmp_path / "run", *flags)
    row = json.loads((tmp_path / "run/metrics.jsonl").read_text().splitlines()[-1])
    assert (row["imagined/rollouts"], row["imagined/frames"]) == (2, 16)


class Payload:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def edit_tensors(path, change):
    if path.suffix == ".pth":
        content = torch.load(path)
        change(next(iter(content.values())))
        torch.save(content, path)
    else:
        tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
        change(tensors)
        save_file(tensors, path)


def last_bias(tensors):
    return max(name for name in tensors if name.endswith("bias"))


DAMAGE = {
    "is missing": lambda path: edit_tensors(path, lambda t: t.pop(last_bias(t))),
    "is surplus": lambda path: edit_tensors(path, lambda t: t.update(extra=torch.zeros(1))),
    "is [5], not": lambda path: edit_tensors(
        path, lambda t: t.update({last_bias(t): torch.ones(5)})
    ),
    "is damaged": lambda path: path.write_bytes(path.read_bytes()[:-5000]),
    "Git LFS pointer": lambda path: path.write_bytes(POINTER),
}


@pytest.mark.parametrize("fault", DAMAGE)
@pytest.mark.parametrize("name", [DIT_FILE, VAE_FILE, TASK_REWARD_FILE])
def test_a_damaged_file_is_named(oneiro, copy, name, fault):
    DAMAGE[fault](copy / name)
    message = oneiro.refuses("inspect", copy)
    assert str(copy / name) in message
    assert fault in message


@pytest.mark.parametrize(
    ("name", "named"),
    [(DIT_FILE, DIT_FILE), (VAE_FILE, VAE_FILE), (TASK_REWARD_FILE, PLAIN_REWARD_FILE)],
)
def test_a_missing_file_is_named(oneiro, copy, name, named):
    (copy / name).unlink()
    assert named in oneiro.refuses("inspect", copy)


@pytest.mark.parametrize("name", [VAE_FILE, TASK_REWARD_FILE, "dataset/traj1.npy"])
def test_a_pickle_that_names_a_function_is_refused_unrun(oneiro, copy, tmp_path, name):
    content = {"image": Payload(tmp_path / "ran")}
    if name.endswith(".npy"):
        np.save(copy / name, np.array([content]))
    else:
        torch.save(content, copy / name)
    assert f"{copy / name}" in oneiro.refuses("inspect", copy)
    assert "names" in oneiro.err
    assert not (tmp_path / "ran").exists()


@pytest.mark.slow
def test_a_hugging_face_id_is_read_from_the_hubs_cache(bundle, tmp_path):
    repository, commit = tmp_path / "cache/models--lab--world", "0" * 40
    shutil.copytree(bundle, repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    offline = os.environ | {"HF_HUB_CACHE": str(tmp_path / "cache"), "HF_HUB_OFFLINE": "1"}
    found, absent = (
        subprocess.run(
            [sys.executable, "-m", "oneiro", "inspect", name, "--json"],
            capture_output=True, text=True, env=offline, cwd=tmp_path,
        )
        for name in ("lab/world", "lab/other")
    )  # fmt: skip
    assert json.loads(found.stdout)["starts"]["keyframe"] == 1
    assert absent.stderr.startswith("error: There is no folder lab/other")
