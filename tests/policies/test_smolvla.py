"""SmolVLA: what is refused before LeRobot reads a folder, and a tiny one in the real lerobot."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from places import SUPPORT
from safetensors.torch import load_file, save_file
from scenes import TINY_WORLD

from oneiro.core.errors import OneiroError, install_advice
from oneiro.core.vla import NO_OPTIONS, VlaOptions
from oneiro.policies.smolvla.saving import rounded_fairly
from oneiro.policies.smolvla.spec import read_spec, text_folder

BEFORE, AFTER = "policy_preprocessor.json", "policy_postprocessor.json"
IMAGES = "observation.images."


@pytest.fixture
def described(tmp_path):
    """Writes a SmolVLA's files without its weights, with more steps and other settings."""

    def write(before=(), after=(), statistics=("observation.state", "action"), **settings):
        cameras = {IMAGES + name: {"type": "VISUAL"} for name in ("a", "b", "c", "empty_camera_0")}
        features = {"input_features": cameras, "output_features": {"action": {"shape": [2]}}}
        scaling = {
            "config": {"norm_map": {"STATE": "MEAN_STD", "ACTION": "MEAN_STD"}},
            "state_file": "statistics.safetensors",
        }
        renaming = {"config": {"rename_map": {IMAGES + "top": IMAGES + "b"}}}
        usual = [
            {"registry_name": "rename_observations_processor"} | renaming,
            {"registry_name": "tokenizer_processor"},
            {"registry_name": "normalizer_processor"} | scaling,
        ]
        for name, content in {
            "config.json": {"type": "smolvla"} | features | settings,
            BEFORE: {"steps": [*usual, *before]},
            AFTER: {"steps": [{"registry_name": "unnormalizer_processor"} | scaling, *after]},
        }.items():
            (tmp_path / name).write_text(json.dumps(content), "utf-8-sig")
        means = {f"{feature}.mean": torch.zeros(5) for feature in statistics}
        save_file(means, tmp_path / "statistics.safetensors")
        save_file({"model.action_in_proj.bias": torch.zeros(1)}, tmp_path / "model.safetensors")
        return tmp_path

    return write


def test_without_the_extra_the_error_says_what_to_install(oneiro, described, monkeypatch):
    monkeypatch.setitem(sys.modules, "draccus", None)
    message = oneiro.refuses("inspect", described())
    assert "is a SmolVLA" in message
    assert install_advice("smolvla") in message


REFUSED = {
    "would import 'mine.Step'": {"before": [{"class": "mine.Step"}]},
    "would import 'lerobot.Step'": {
        "after": [{"registry_name": "device_processor", "class": "lerobot.Step"}]
    },
    "'trust_remote_code'": {
        "before": [{"registry_name": "tokenizer_processor", "config": {"trust_remote_code": True}}]
    },
    "not in its folder": {"after": [{"registry_name": "device_processor", "state_file": ".."}]},
    "no statistics of 'action'": {"statistics": ["observation.state", "so100.buffer.action"]},
    "no statistics of 'observation.state'": {"statistics": ["action"]},
    "no size for 'action'": {"output_features": {}},
    "num_steps is 0": {"num_steps": 0},
    "plans 50 actions": {"n_action_steps": 51},
}


@pytest.mark.parametrize("words", REFUSED)
def test_a_folder_is_vetted_before_lerobot_is_needed(oneiro, described, words):
    assert words in oneiro.refuses("inspect", described(**REFUSED[words]))


@pytest.mark.parametrize(
    ("words", "change"),
    [
        ("'joint_affine_processor'", {"after": [{"registry_name": "joint_affine_processor"}]}),
        ("adapt_to_pi_aloha", {"adapt_to_pi_aloha": True}),
    ],
)
def test_what_our_loader_lacks_is_left_to_lerobot_and_not_trained(oneiro, described, words, change):
    folder = described(**change)
    assert oneiro("inspect", folder)["architecture"] == "lerobot"
    with pytest.raises(OneiroError, match=words):
        read_spec(folder, NO_OPTIONS)


def test_a_folder_without_its_base_or_its_processors_is_told_what_to_do(oneiro, described):
    folder = described()
    (folder / "model.safetensors").rename(folder / "adapter_model.safetensors")
    adapter = {"peft_type": "LORA", "base_model_name_or_path": "../gone"}
    (folder / "adapter_config.json").write_text(json.dumps(adapter))
    assert "no whole checkpoint" in oneiro.refuses("inspect", folder)
    (folder / BEFORE).unlink()
    assert "migrate_policy_normalization" in oneiro.refuses("inspect", folder)


@pytest.mark.parametrize(
    ("file", "content", "words"),
    [
        ("tokenizer_config.json", {"auto_map": {"AutoTokenizer": ["mine.Tokenizer"]}}, "auto_map"),
        ("config.json", {"text_config": {"_attn_implementation": "some/kernel"}}, "_attn_impl"),
        ("config.json", {"model_type": "llava"}, "needs a smolvlm"),
    ],
)
def test_the_language_models_files_may_name_no_code(tmp_path, file, content, words):
    (folder := tmp_path / "vlm").mkdir()
    (folder / "config.json").write_text('{"model_type": "smolvlm"}')
    assert text_folder("vlm", tmp_path, "smolvlm") == folder
    (folder / file).write_text(json.dumps(content))
    with pytest.raises(OneiroError, match=words):
        text_folder("vlm", tmp_path, "smolvlm")


def test_cameras_keep_the_places_that_training_gave_them(described):
    def keys(*cameras):
        found = read_spec(described(), VlaOptions(cameras=cameras)).camera_keys
        return [key.removeprefix(IMAGES) for key in found]

    assert read_spec(described(), NO_OPTIONS).options.cameras == ("a", "top", "c")
    assert keys("C", "top") == ["c", "top"]
    assert keys("side", "a", "wrist") == ["top", "a", "c"]
    for cameras in ("a", "A"), ("1", "2", "3", "4"):
        with pytest.raises(OneiroError, match="has places for the cameras a, top, c"):
            keys(*cameras)


@given(st.floats(-100, 100).filter(lambda x: abs(x) > 1e-3), st.floats(-1e-3, 1e-3))
def test_fair_rounding_keeps_a_change_that_the_nearest_would_lose(value, share):
    old, generator = torch.tensor(value).bfloat16().expand(4096), torch.Generator().manual_seed(0)
    assert torch.equal(rounded_fairly(old.float(), torch.bfloat16, generator), old)
    new, step = old.float() * (1 + share), abs(value) / 128
    assert torch.equal(new.bfloat16(), old)
    assert torch.equal(rounded_fairly(new, torch.float32, generator), new)
    errors = rounded_fairly(new, torch.bfloat16, generator).double() - new
    assert errors.abs().max() <= 1.01 * step
    assert errors.mean().abs() < step / 40


@pytest.mark.slow
def test_a_tiny_smolvla_trains_here_and_its_export_acts_alike_in_lerobot(
    oneiro, lerobot_python, dots, tmp_path
):
    """One test, since importing lerobot costs more than all that is done with it."""
    oneiro("fit", "world", dots, "--out", world := tmp_path / "world", "--state", *TINY_WORLD)
    oneiro("keyframes", dots, "--out", world / "starts", "--workers", 1)
    done = subprocess.run(
        [lerobot_python, SUPPORT / "smolvla_user.py", world, dots],
        env=os.environ | {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path / "hub")},
        cwd=tmp_path, capture_output=True, text=True,
    )  # fmt: skip
    assert done.returncode == 0, done.stderr[-4000:]
    seen = json.loads(done.stdout)

    found = [seen["inspect"][key] for key in ("architecture", "cameras", "chunk", "state_dim")]
    assert found == ["smolvla", ["right", "left"], 8, 1]
    assert set(seen["check"].get("checks", seen["check"]).values()) == {"passed"}
    assert (seen["resumed"]["iterations"], seen["exported"]["layout"]) == (2, "lerobot")
    rows = map(json.loads, (tmp_path / "run/metrics.jsonl").read_text().splitlines()[1:])
    assert all(row["train/ratio_drift"] < 1e-3 < row["train/gradient_norm"] for row in rows)

    actions = seen["actions"]
    for name, both in actions.items():
        assert both["same_weights"], name
        # LeRobot also computes the expert of `cloned` in bf16, and Oneiro in fp32.
        tolerance = 0.01 if name == "cloned" else 1e-5
        np.testing.assert_allclose(both["ours"], both["theirs"], atol=tolerance, err_msg=name)
    assert (
        np.abs(np.subtract(actions["exported"]["theirs"], actions["start"]["theirs"])).max() > 0.01
    )
    np.testing.assert_allclose(actions["merged"]["theirs"], actions["adapter"]["theirs"], atol=1e-5)
    assert np.abs(np.subtract(actions["merged"]["theirs"], actions["start"]["theirs"])).max() > 0.01
    assert json.loads((tmp_path / "merged/config.json").read_text())["use_peft"] is False
    assert json.loads((tmp_path / "cloned/config.json").read_text())["n_action_steps"] == 4

    for first, last in ("start", "exported"), ("halved", "cloned"):
        old, new = (load_file(tmp_path / name / "model.safetensors") for name in (first, last))
        assert {n: t.dtype for n, t in old.items()} == {n: t.dtype for n, t in new.items()}
        changed = {name for name in old if not torch.equal(old[name], new[name])}
        assert "model.vlm_with_expert.lm_expert.layers.0.mlp.up_proj.weight" in changed
        assert not any(".vlm." in name or "state_proj" in name for name in changed)
    assert {tensor.dtype for tensor in new.values()} == {torch.float32, torch.bfloat16}

    assert "action_out_proj.bias is missing" in seen["missing"]["error"]
    assert "x is surplus" in seen["surplus"]["error"]
    assert "action_out_proj.bias holds NaN" in seen["nan"]["error"]
