"""Every file of weights in another's checkpoint is run, known to be idle, or refused by name."""

import json
import shutil
from fnmatch import fnmatch

import numpy as np
import pytest
import torch
from checkpoints import acts, oft_checkpoint, openpi_checkpoint
from safetensors.torch import load_file, save_file
from scenes import SPEC

from oneiro.backend.weights import CPU
from oneiro.policies.loading import load_policy, open_policy

pytest.importorskip("tokenizers", reason="needs the extra `vla`")

BOTH = pytest.mark.parametrize("build", [oft_checkpoint, openpi_checkpoint])
RESULT = "actor/model_state_dict/full_weights.pt"
CRITIC = {"value_head.mlp.0.bias": torch.zeros(8), "noise_head.mlp.0.bias": torch.zeros(8)}


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    (save_file if path.suffix == ".safetensors" else torch.save)(content, path)


def taken_out(folder):
    tensors = {name: t.clone() for name, t in load_file(folder / "model.safetensors").items()}
    (folder / "model.safetensors").unlink()
    return tensors


def in_shards(tensors):
    names = list(tensors)
    return {
        f"actor/model-0000{n + 1}-of-00002.safetensors": {k: tensors[k] for k in names[n::2]}
        for n in range(2)
    }


WAYS = {
    "full weights": lambda tensors: {RESULT: tensors, "actor/dcp_checkpoint/__0_0.distcp": {}},
    "wrapped": lambda t: {RESULT: {f"_fsdp_wrapped_module.{n}": v for n, v in t.items()}},
    "converted": lambda tensors: {"model.pt": {"fsdp_checkpoint": {"model": tensors}}},
    "shards": in_shards,
}


@BOTH
@pytest.mark.parametrize("way", WAYS)
def test_rlinfs_results_are_read_without_their_critic(tmp_path, build, way):
    folder = build(tmp_path / "step")
    plain = load_policy(folder, CPU)
    tensors = taken_out(folder) | CRITIC
    for name, content in WAYS[way](tensors).items():
        write(folder / name, content)
    found = load_policy(folder, CPU)
    assert found.config.architecture == plain.config.architecture
    np.testing.assert_array_equal(acts(found), acts(plain))

    before = open_policy(folder).fingerprint
    for name, content in WAYS[way]({name: t + 1 for name, t in tensors.items()}).items():
        write(folder / name, content)
    assert open_policy(folder).fingerprint != before


@BOTH
def test_a_result_is_found_by_its_file_and_exported_with_its_critic(oneiro, tmp_path, build):
    folder = build(tmp_path / "step")
    write(folder / RESULT, taken_out(folder) | CRITIC)
    assert oneiro("inspect", folder / RESULT) == oneiro("inspect", folder)
    oneiro("export", folder / RESULT, "--out", tmp_path / "out")
    assert CRITIC.keys() <= torch.load(tmp_path / "out" / RESULT).keys()


def test_rlinfs_lora_is_merged(tmp_path):
    folder, layer = oft_checkpoint(tmp_path / "step"), "projector.fc3"
    tensors = taken_out(folder)
    down, up = torch.eye(2, 16), torch.ones(16, 2)
    expected = tensors[f"{layer}.weight"].float() + up @ down
    tensors[f"{layer}.base_layer.weight"] = tensors.pop(f"{layer}.weight")
    tensors |= {f"{layer}.lora_A.default.weight": down, f"{layer}.lora_B.default.weight": up}
    write(folder / RESULT, {f"base_model.model.{n}": t for n, t in (tensors | CRITIC).items()})
    assert open_policy(folder).load(CPU).network.fc3.weight.equal(expected)


@BOTH
def test_unread_weights_are_refused_and_training_state_is_not(oneiro, tmp_path, build):
    folder = build(tmp_path / "policy")
    for name in ("optimizer.pt", "metadata.pt", "checkpoints/000100/model.safetensors"):
        write(folder / name, CRITIC)
    assert oneiro("inspect", folder)["kind"] == "policy"
    for name in (RESULT, "ema.safetensors", "adapter_model.safetensors", "heads/grasp.bin"):
        write(folder / name, CRITIC)
        assert f"would not be run: {name}" in oneiro.refuses("inspect", folder)
        (folder / name).unlink()


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("actor/dcp_checkpoint/__0_0.distcp", {}, "convert_dcp_to_pt.py"),
        (RESULT, {"backbone.weight": torch.ones(1)}, "RLinf's result for another policy"),
        (RESULT, {"vision_backbone.x": torch.ones(1)}, "Copy into it all but the weights"),
        ("lora_adapter/adapter_model.safetensors", {}, "merge_lora_weights_and_save.py"),
    ],
)
def test_what_cannot_be_read_is_named(oneiro, tmp_path, name, content, expected):
    write(tmp_path / name, content)
    assert expected in oneiro.refuses("inspect", tmp_path)


@pytest.mark.parametrize("kind", ["act", "diffusion", "pi0"])
def test_a_lerobot_policy_that_only_acts_is_not_trained(oneiro, dots, tmp_path, kind):
    write(tmp_path / "policy/model.safetensors", {"model.backbone.weight": torch.ones(1)})
    (tmp_path / "policy/config.json").write_text(json.dumps({"type": kind}))
    clone = "fit", "policy", dots, "--init"
    for words in (clone, ("improve", "--env", "tabletop", "--method", "finetune", "--policy")):
        refusal = oneiro.refuses(*words, tmp_path / "policy", "--out", tmp_path / "out")
        assert f"LeRobot policy of the type '{kind}'" in refusal
        assert "residual method" in refusal


@pytest.mark.slow
def test_grpo_says_which_method_takes_a_server(oneiro, dot_world, tmp_path):
    words = "train", "--world", dot_world, "--out", tmp_path / "run"
    refusal = oneiro.refuses(*words, "--policy", "ws://127.0.0.1:1")
    assert "behind a server" in refusal
    assert "oneiro improve --policy ws://127.0.0.1:1" in refusal


@pytest.mark.parametrize(
    ("layout", "kept"),
    [
        ("openpi", ("layernorm", "model.norm", ".embeddings.", "action_", "time_mlp")),
        ("rlinf", ("norms.", "img.stem", "pos_embedding", "action_", "time_mlp")),
    ],
)
def test_a_small_update_is_measured_as_the_makers_loader_rounds_it(oneiro, tmp_path, layout, kept):
    policy = open_policy(openpi_checkpoint(tmp_path / "base", layout=layout)).load(CPU)
    policy.select_trainable(0)
    with torch.no_grad():
        for weight in policy.changes().values():
            weight.mul_(1.001)
    policy.save(tmp_path / "trained")
    oneiro("export", tmp_path / "trained", "--out", tmp_path / "out")
    assert "loads it in bf16" in oneiro.err

    loaded = shutil.copytree(tmp_path / "out", tmp_path / "loaded")
    rounded = {
        name: tensor if any(part in name for part in kept) else tensor.bfloat16()
        for name, tensor in taken_out(loaded).items()
    }
    write(loaded / "model.safetensors", rounded)
    theirs = acts(open_policy(loaded).load(CPU))
    for folder in ("trained", "out"):
        np.testing.assert_array_equal(acts(load_policy(tmp_path / folder, CPU)), theirs)
    assert np.abs(acts(policy) - theirs).max() > 1e-4


@pytest.mark.slow
def test_cloning_says_when_it_widens_a_checkpoint(oneiro, dots, tmp_path):
    folder = oft_checkpoint(tmp_path / "base", "dots", ([-1, -1], [1, 1]))
    oneiro(
        *("fit", "policy", dots, "--init", folder, "--out", tmp_path / "tuned", "--workers", 1),
        *("--steps", 2, "--batch", 2, "--rate", 1e-5, "--vla.cameras", SPEC.cameras[0]),
        *("--vla.chunk", 4, "--vla.flip-gripper", False),
    )
    assert "stored in fp32, but the maker's code loads it in bf16" in oneiro.err


SHARD = "diffusion_pytorch_model-00001-of-00003.safetensors"
STOCK = [SHARD, "Wan2.2_VAE.pth", "models_t5_umt5-xxl-enc-bf16.pth"]
DIFFUSERS = ["model_index.json", f"transformer/{SHARD}", "text_encoder/model.safetensors"]


@pytest.fixture
def hub(monkeypatch):
    """Sets the files that every model lists. Gives the patterns that were asked to be fetched."""
    fetched = []

    def download(name, allow_patterns, **_):
        fetched.append(allow_patterns)
        raise OSError("no network")

    def listing(files):
        monkeypatch.setattr("huggingface_hub.list_repo_files", lambda *_, **__: files)
        monkeypatch.setattr("huggingface_hub.snapshot_download", download)
        return fetched

    return listing


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        (DIFFUSERS, "in Diffusers' layout"),
        ([f"high_noise_model/{SHARD}", "Wan2.1_VAE.pth"], "other than Wan2.2-TI2V-5B"),
    ],
)
def test_another_video_model_is_refused_before_it_is_fetched(
    oneiro, hub, tmp_path, files, expected
):
    fetched = hub(files)
    assert expected in oneiro.refuses("inspect", "hf:lab/video")
    words = "fit", "world", tmp_path, "--init", "hf:lab/video", "--out", tmp_path / "out"
    assert expected in oneiro.refuses(*words)
    assert fetched == []


def test_stock_wan_is_fetched_only_to_begin_a_fit(oneiro, hub, tmp_path):
    fetched = hub(STOCK)
    assert "fit world DATASET --init hf:lab/video" in oneiro.refuses("inspect", "hf:lab/video")
    assert fetched == []
    oneiro.refuses("fit", "world", tmp_path, "--init", "hf:lab/video", "--out", tmp_path / "out")
    assert [name for name in STOCK if any(fnmatch(name, p) for p in fetched[0])] == STOCK[:2]


def test_a_downloaded_diffusers_folder_is_named_too(oneiro, tmp_path):
    (tmp_path / "model_index.json").write_text("{}")
    assert "in Diffusers' layout" in oneiro.refuses("inspect", tmp_path)
