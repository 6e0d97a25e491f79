"""What is read from any LeRobot checkpoint, and what is refused, with no lerobot installed."""

import json
import sys
from dataclasses import replace

import pytest
import torch
from safetensors.torch import save_file

from oneiro.core.errors import OneiroError, install_advice
from oneiro.core.monitor import SILENT
from oneiro.core.spec import Padded
from oneiro.core.vla import NO_OPTIONS, VlaOptions
from oneiro.envs.registry import find_env
from oneiro.policies.export import export_policy
from oneiro.policies.frozen import open_base, open_frozen
from oneiro.policies.in_lerobot.checkpoint import open_checkpoint

IMAGES, STATE = "observation.images.", "observation.state"
ROBOT = find_env("tabletop").spec


def inputs(**sizes):
    pictures = {
        IMAGES + name: {"type": "VISUAL", "shape": [3, *size]} for name, size in sizes.items()
    }
    return pictures | {STATE: {"type": "STATE", "shape": [4]}}


@pytest.fixture
def written(tmp_path):
    """Writes an ACT's files around one tensor, with more steps and other settings."""
    folder = tmp_path / "act"
    folder.mkdir()

    def write(after=(), reach=1.0, statistics=(STATE, "action"), **settings):
        config = {
            "type": "act", "vision_backbone": "resnet18", "chunk_size": 100, "n_action_steps": 20,
            "input_features": inputs(wrist=(64, 64), front=(64, 64)),
            "output_features": {"action": {"type": "ACTION", "shape": [4]}},
        }  # fmt: skip
        scaling = {
            "config": {"norm_map": {"STATE": "MIN_MAX", "ACTION": "MIN_MAX"}},
            "state_file": "statistics.safetensors",
        }
        before = [{"registry_name": "normalizer_processor"} | scaling]
        after = [{"registry_name": "unnormalizer_processor"} | scaling, *after]
        for name, content in {
            "config.json": config | settings,
            "policy_preprocessor.json": {"steps": before},
            "policy_postprocessor.json": {"steps": after},
        }.items():
            (folder / name).write_text(json.dumps(content))
        ends = {"min": -0.9 * reach, "max": reach}
        tables = {f"{f}.{key}": torch.full((4,), ends[key]) for f in statistics for key in ends}
        save_file(tables, folder / "statistics.safetensors")
        save_file({"model.weight": torch.zeros(3)}, folder / "model.safetensors")
        return folder

    return write


def test_its_needs_are_read_from_its_files(oneiro, written):
    folder = written(type="diffusion", chunk_size=None, n_obs_steps=2, horizon=24)
    facts = oneiro("inspect", folder)
    assert (facts["type"], facts["chunk"], facts["history"]) == ("diffusion", 20, 2)
    assert (facts["cameras"], facts["frame_size"]) == (["wrist", "front"], [64, 64])
    assert (facts["state_dim"], facts["action_dim"], facts["fps"]) == (4, 4, None)
    assert open_frozen(str(folder), VlaOptions(chunk=23)).chunk == 23
    with pytest.raises(OneiroError, match="plans 23 actions, and not 24"):
        open_frozen(str(folder), VlaOptions(chunk=24))


def test_a_dry_run_needs_no_lerobot_and_a_run_says_how_to_get_it(
    oneiro, written, tiny_encoder, tmp_path, monkeypatch
):
    monkeypatch.setitem(sys.modules, "draccus", None)
    given = "--policy", written(), "--encoder", tiny_encoder, "--out", tmp_path / "run"
    assert oneiro("improve", "--env", "tabletop", *given, "--dry-run")["recorded_episodes"]
    assert install_advice("lerobot") in oneiro.refuses("eval", "tabletop", *given[:2])


REFUSED = {
    "would import 'mine.Step'": {"after": [{"class": "mine.Step"}]},
    "'trust_remote_code'": {"after": [{"config": {"trust_remote_code": True}}]},
    "'auto_map'": {"vlm_config": {"auto_map": {"AutoModel": "mine.Model"}}},
    "'_attn_implementation'": {"towers": [{"_attn_implementation": "mine/kernel"}]},
    "not in its folder": {"after": [{"state_file": "../other.safetensors"}]},
    "no statistics of 'action'": {"statistics": [STATE]},
    "no statistics of 'observation.state'": {"statistics": ["action"]},
    "'observation.environment_state'": {
        "input_features": inputs(front=(64, 64)) | {"observation.environment_state": {}}
    },
    "n_obs_steps is 0": {"n_obs_steps": 0},
    "needs 96x96 frames": {"input_features": inputs(front=(96, 96))},
    "needs the camera top": {"input_features": inputs(top=(64, 64))},
    "cannot be in one unit": {"reach": 90.0},
}


@pytest.mark.parametrize("words", REFUSED)
def test_a_folder_is_vetted_before_lerobot_is_needed(oneiro, written, words):
    assert words in oneiro.refuses("eval", "tabletop", "--policy", written(**REFUSED[words]))


def test_weights_that_are_pickled_or_would_not_be_run_are_refused(oneiro, written):
    folder = written()
    torch.save({"model.weight": torch.zeros(3)}, folder / "model.pt")
    assert "would not be run: model.pt" in oneiro.refuses("inspect", folder)
    (folder / "model.safetensors").unlink()
    assert "model.safetensors is missing" in oneiro.refuses("inspect", folder)


def test_only_a_longer_chunk_turns_temporal_ensembling_off(oneiro, written, tmp_path):
    folder = written(temporal_ensemble_coeff=0.01, n_action_steps=1)
    export_policy(folder, tmp_path / "out", "auto", False, SILENT, NO_OPTIONS)
    assert oneiro("inspect", tmp_path / "out")["temporal_ensembling"]
    settings = open_checkpoint(folder, VlaOptions(chunk=10), ROBOT).settings
    assert (settings["temporal_ensemble_coeff"], settings["n_action_steps"]) == (None, 10)


def test_cameras_of_several_shapes_fit_the_frames_of_their_dataset(written):
    folder = written(input_features=inputs(front=(64, 64), wrist=(16, 32)))
    robot = replace(ROBOT, padded=(Padded("wrist", 32, 64),))
    assert open_base(str(folder), NO_OPTIONS, robot, "the robot").spec.padded == robot.padded
    with pytest.raises(OneiroError, match="camera wrist have another shape"):
        open_base(str(folder), NO_OPTIONS, ROBOT, "the robot")


def test_other_settings_make_it_another_base(written):
    first = open_frozen(str(written(num_inference_steps=5))).record
    assert first.is_same(open_frozen(str(written(num_inference_steps=5))).record)
    assert not first.is_same(open_frozen(str(written(num_inference_steps=6))).record)


def test_an_export_keeps_its_files_and_remembers_its_options(oneiro, written, tmp_path):
    folder, out = written(reach=90.0), tmp_path / "out"
    options = VlaOptions(chunk=5, cameras=("top", "front"))
    export_policy(folder, out, "auto", False, SILENT, options)
    assert all(path.read_bytes() == (out / path.name).read_bytes() for path in folder.iterdir())
    facts = oneiro("inspect", out)
    assert (facts["chunk"], facts["cameras"]) == (5, ["top", "front"])


def test_an_export_leaves_out_the_records_of_training(oneiro, written, tmp_path):
    ((folder := written()) / "train_config.json").write_text('{"output_dir": "/home/me"}')
    oneiro("export", folder, "--out", tmp_path / "out")
    assert (tmp_path / "out/config.json").exists()
    assert not (tmp_path / "out/train_config.json").exists()


def test_the_random_policy_is_told_why_it_is_no_base(oneiro, tmp_path):
    words = "improve", "--env", "tabletop", "--policy", "random", "--out", tmp_path / "run"
    assert "cannot be a base policy" in oneiro.refuses(*words)
