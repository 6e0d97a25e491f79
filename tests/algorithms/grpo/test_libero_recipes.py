"""The LIBERO recipes, and planning a run at full size without its weights."""

import json
import math
import os
import shutil
import struct
import subprocess
import sys
from dataclasses import replace

import pytest

from oneiro import OneiroError
from oneiro.algorithms.grpo.forecast import GIB, h100_seconds, plan_memory
from oneiro.algorithms.grpo.settings import TrainSettings
from oneiro.config.recipes import architecture_defaults, merged, read_recipe
from oneiro.core.records import from_plain
from oneiro.policies.loading import open_policy
from oneiro.workflows.bench.settings import sized_config

SUITES = {"spatial": (0.612, 0.775), "object": (0.367, 0.779), "goal": (0.482, 0.601)}
WORLD = sized_config("released")


def recipe(name):
    table = merged(architecture_defaults("openvla_oft", "train"), read_recipe(name, "train")[1])
    return from_plain(TrainSettings, table, name)


@pytest.fixture(scope="module")
def full_size(golden, tmp_path_factory):
    """A full-size OpenVLA-OFT whose file of weights is one hole."""
    folder, source = tmp_path_factory.mktemp("full_size"), golden / "policies"
    for name in ("dataset_statistics.json", "preprocessor_config.json", "tokenizer.json"):
        shutil.copyfile(source / "openvla_oft_tiny" / name, folder / name)
    (folder / "config.json").write_text('{"text_config": {"model_type": "llama"}}')
    manifest, header, end = json.loads((source / "manifest_openvla_oft.json").read_text()), {}, 0
    for name, shape in manifest.get("tensors", manifest).items():
        begin, end = end, end + 2 * math.prod(shape)
        header[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [begin, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with (folder / "model.safetensors").open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        file.truncate(file.tell() + end)
    return folder


@pytest.mark.parametrize("suite", SUITES)
def test_each_recipe_names_its_inputs_its_protocol_and_the_published_scores(suite):
    ours, theirs = recipe(f"libero-{suite}"), recipe(f"libero-{suite}-wovr")
    for settings in (ours, theirs):
        assert str(settings.policy) == f"hf:Haozhan72/Openvla-oft-SFT-libero-{suite}-traj1"
        assert str(settings.world) == f"hf:RLinf/RLinf-Wan-LIBERO-{suite.title()}"
        assert settings.vla.statistics == f"libero_{suite}_no_noops"
        assert (settings.protocol.env, settings.protocol.published) == (
            f"libero/{suite}",
            SUITES[suite],
        )
        assert (settings.grpo.exploration, settings.grpo.loss.ratio) == (1.6, "token")
    grpo = theirs.grpo
    assert (grpo.groups * grpo.group_size, grpo.epochs, grpo.minibatches) == (1024, 1, 4)
    assert (grpo.rate, grpo.decay, theirs.reference, theirs.adapter_rank) == (2e-5, (), True, 0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("gib", "offload", "recompute"),
    [(79, "never", False), (47, "update", False), (39, "update", False), (23, "always", True)],
)
def test_a_smaller_card_offloads_and_recomputes(full_size, gib, offload, recompute):
    plan = plan_memory(open_policy(full_size).footprint, WORLD, recipe("libero-goal"), gib * GIB, 1)
    assert (plan.offload, plan.recompute) == (offload, recompute)
    assert plan.micro_batch >= 1
    assert plan.peak_bytes < gib * GIB


@pytest.mark.slow
def test_training_every_weight_needs_several_gpus(full_size):
    inputs = open_policy(full_size).footprint, WORLD, recipe("libero-goal-wovr"), 79 * GIB
    with pytest.raises(OneiroError, match="--adapter-rank 32"):
        plan_memory(*inputs, 1)
    plan = plan_memory(*inputs, 8)
    assert (plan.sharded, plan.offload) == (True, "never")


@pytest.mark.slow
def test_the_calculated_time_is_near_the_measured_one(full_size):
    """`bench train --size released` took 18.0 s, with its groups' first observations shared."""
    settings, footprint = recipe("libero-goal"), open_policy(full_size).footprint
    settings = replace(settings, horizon=32, grpo=replace(settings.grpo, groups=8))
    memory = plan_memory(footprint, WORLD, settings, 79 * GIB, 1)
    assert 18.0 < h100_seconds(footprint, WORLD, settings, memory) < 1.1 * 18.0


@pytest.mark.slow
def test_a_recipes_name_is_all_that_a_dry_run_needs(vlas, full_size, bundle, tmp_path):
    settings, commit = recipe("libero-spatial"), "0" * 40
    for name, folder in ((settings.policy, full_size), (settings.world, bundle)):
        repository = tmp_path / "cache" / "--".join(["models", *name.parts]).replace("hf:", "")
        shutil.copytree(folder, repository / "snapshots" / commit, copy_function=os.symlink)
        (repository / "refs").mkdir()
        (repository / "refs/main").write_text(commit)
    (tmp_path / "RLinf").mkdir()  # A clone of that project must not hide the id.
    offline = os.environ | {"HF_HUB_CACHE": str(tmp_path / "cache"), "HF_HUB_OFFLINE": "1"}
    words = "train", "--recipe", "libero-spatial", "--out", "run", "--dry-run", "--json"
    done = subprocess.run(
        [sys.executable, "-m", "oneiro", *words],
        capture_output=True,
        text=True,
        env=offline,
        cwd=tmp_path,
    )
    assert done.returncode == 0, done.stderr
    found = json.loads(done.stdout)
    assert (found["settings"]["grpo"]["exploration"], found["settings"]["vla"]["vision_heads"]) == (
        1.6,
        16,
    )
    assert found["settings"]["keyframe_share"] == pytest.approx(1 / 3)
    assert found["memory"]["peak_bytes"] > 15e9
    assert found["h100_hours"] > 1
    assert not (tmp_path / "run").exists()


def test_eval_takes_its_protocol_and_baseline_from_a_recipe(oneiro, starter, tmp_path):
    pytest.importorskip("mujoco", reason="needs the MuJoCo simulator")
    protocol = (
        'env = "tabletop"\nepisodes = 3\nmax_steps = 9\nexploration = 0.2\npublished = [0.25, 0.5]'
    )
    shutil.copytree(starter / "baseline", tmp_path / "weak")
    (tmp_path / "my.toml").write_text(f'extends = "demo"\npolicy = "weak"\n[protocol]\n{protocol}')
    words = (
        "eval",
        "--recipe",
        tmp_path / "my.toml",
        "--policy",
        starter / "baseline",
        "--workers",
        1,
    )
    found = oneiro(*words)
    assert (found["episodes"], found["baseline"]["policy"]) == (3, str(tmp_path / "weak"))
    assert (found["protocol"]["max_steps"], found["protocol"]["exploration"]) == (9, 0.2)
    assert found["published"] == {"baseline": 0.25, "policy": 0.5}
    assert "Name the environment" in oneiro.refuses("eval", "--policy", "expert")


def test_a_recipe_that_extends_itself_is_refused(oneiro, tmp_path):
    (tmp_path / "my.toml").write_text('extends = "my.toml"')
    assert "extends itself" in oneiro.refuses(
        "train", "--recipe", tmp_path / "my.toml", "--out", "r"
    )
