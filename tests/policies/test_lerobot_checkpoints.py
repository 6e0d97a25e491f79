"""LeRobot's processor steps and adapters, in folders that are written by hand."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file
from scenes import SPEC

from oneiro.backend.noise import SceneNoise
from oneiro.backend.weights import CPU
from oneiro.core.errors import OneiroError
from oneiro.core.interfaces import Observation
from oneiro.core.vla import VlaOptions
from oneiro.policies.base import NewPolicy
from oneiro.policies.config import VlaSize
from oneiro.policies.in_lerobot.choice import runs_in_lerobot
from oneiro.policies.lerobot.processors import Relative
from oneiro.policies.loading import create_policy, load_policy, open_policy
from oneiro.policies.vla.export import write_new

ROBOT = replace(SPEC, state=("push", "grip"))
BEFORE, AFTER, ADAPTER = (
    "policy_preprocessor.json",
    "policy_postprocessor.json",
    "adapter_config.json",
)
LAYER = "paligemma_with_expert.gemma_expert.model.layers.0.self_attn.q_proj"
STATISTICS = {
    "action.q01": [-2.0, 0], "action.q99": [2.0, 100], "action.mean": [0.0, 5],
    "action.std": [1.0, 0], "observation.state.mean": [50.0, 0], "observation.state.std": [10.0, 0],
}  # fmt: skip
STATE = np.array([[60, 0], [45, 0]], np.float32)


def step(name, state_file=None, **config):
    return {"registry_name": name, "config": config, "state_file": state_file}


def write(folder, name, content):
    (folder / name).write_text(json.dumps(content))


def read(folder, name):
    return json.loads((folder / name).read_text())


def write_steps(folder, relative=True, action="QUANTILES"):
    modes = {"norm_map": {"ACTION": action, "STATE": "MEAN_STD"}}
    joints = {"exclude_joints": ["grip"], "action_names": ["push", "grip"]}
    before = [
        step("rename_observations_processor", rename_map={}),
        step("to_batch_processor"),
        step("relative_actions_processor", enabled=relative, **joints),
        step("normalizer_processor", "n.safetensors", **modes),
        step("pi05_prepare_state_tokenizer_processor_step"),
    ]
    after = [
        step("unnormalizer_processor", "n.safetensors", **modes),
        step("absolute_actions_processor", enabled=relative),
    ]
    write(folder, BEFORE, {"steps": before})
    write(folder, AFTER, {"steps": after})


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    pytest.importorskip("sentencepiece", reason="needs the extra `vla`")
    folder, size = tmp_path_factory.mktemp("lerobot_pi05"), VlaSize(16, 8, 8, 1, 8, 1)
    torch.manual_seed(0)
    new = NewPolicy(ROBOT, ["go"], {"actions": np.eye(2)}, vla_size=size)
    files = create_policy(folder, "pi05", new)
    network = files.build().network
    weights = {name: 0.3 * torch.randn_like(w) for name, w in network.state_dict().items()}
    write_new(files.checkpoint_spec, files.config, weights)
    (folder / "policy.json").unlink()
    shutil.rmtree(folder / "assets")
    save_file({name: torch.tensor(v) for name, v in STATISTICS.items()}, folder / "n.safetensors")
    cameras = {f"observation.images.{name}": {"type": "VISUAL"} for name in ROBOT.cameras}
    chunks = {"chunk_size": 6, "n_action_steps": 5, "num_inference_steps": 2}
    write(folder, "config.json", {"type": "pi05", "input_features": cameras} | chunks)
    write_steps(folder)
    return folder


@pytest.fixture
def whole(original, tmp_path):
    return shutil.copytree(original, tmp_path / "whole")


@pytest.fixture
def adapter(whole, tmp_path):
    folder = shutil.copytree(whole, tmp_path / "adapter", ignore=lambda *_: ["model.safetensors"])
    write(folder, "config.json", read(whole, "config.json") | {"use_peft": True})
    settings = {"peft_type": "LORA", "base_model_name_or_path": "../whole", "lora_alpha": 2}
    write(folder, ADAPTER, settings)
    write_factors(folder)
    return folder


def write_factors(folder, layer=LAYER, inputs=8, value=0.25):
    factors = {"A": torch.full((4, inputs), value), "B": torch.full((8, 4), value)}
    named = {f"base_model.model.model.{layer}.lora_{n}.weight": t for n, t in factors.items()}
    save_file(named, folder / "adapter_model.safetensors")


def opened(folder, **options):
    return open_policy(folder, VlaOptions(**{"chunk": 5} | options), ROBOT)


def seen(state=STATE):
    frames = np.random.default_rng(0).integers(256, size=(2, 2, 16, 16, 3), dtype=np.uint8)
    return Observation(np.arange(2), frames, state, ("go", "go"))


def noise():
    return SceneNoise([(0, 0), (0, 1)])


@pytest.mark.parametrize("prompt", ["state", "plain"])
def test_relative_actions_count_from_the_state_of_their_chunk(whole, prompt):
    relative = opened(whole, prompt=prompt).load(CPU)
    write_steps(whole, relative=False)
    absolute = opened(whole, prompt=prompt).load(CPU)
    added = np.broadcast_to([[[60, 0]], [[45, 0]]], (2, 5, 2))
    moved = seen(STATE + np.float32([0, 7]))  # The gripper is excluded.
    np.testing.assert_allclose(
        relative.act(moved, noise()) - absolute.act(moved, noise()), added, atol=1e-4
    )
    imagined = seen(torch.from_numpy(STATE))
    (actions, trace), (plain, _) = (p.sample(imagined, 5, noise()) for p in (relative, absolute))
    np.testing.assert_allclose(actions - plain, added, atol=1e-4)
    np.testing.assert_allclose(relative.log_prob(trace).detach(), trace["log_prob"], atol=1e-4)


@pytest.mark.parametrize("mode", ["QUANTILES", "MEAN_STD"])
def test_cloning_fits_the_offsets_from_the_state(whole, mode):
    offsets = np.broadcast_to(np.float32([1.5, 5]), (2, 6, 2))

    def loss(relative, actions):
        write_steps(whole, relative, mode)
        policy = opened(whole).load(CPU)
        torch.manual_seed(0)
        return policy.cloning_loss(policy._inputs(seen()), policy.cloning_targets(actions)).item()

    assert loss(True, offsets + STATE[:, None]) == pytest.approx(loss(False, offsets), rel=1e-5)


@given(st.lists(st.text("abAB", max_size=3), max_size=4), st.integers(1, 5), st.data())
def test_only_named_joints_can_be_excluded(names, size, data):
    excluded = data.draw(st.lists(st.sampled_from(["", *names])))
    mask = Relative(True, tuple(name.swapcase() for name in excluded), tuple(names)).mask(size)
    assert mask.shape == (size,)
    assert mask[len(names) :].all()
    assert not any(
        flag for flag, name in zip(mask, names, strict=False) if name and name in excluded
    )
    assert mask.all() or any(excluded)


def test_a_state_that_never_varied_reads_as_its_mean(whole):
    np.testing.assert_allclose(
        opened(whole).checkpoint_spec.state.normalise(STATE), [[1, 0], [-0.5, 0]]
    )


def test_what_was_trained_before_steps_were_applied_still_opens(whole):
    """A trained policy stores this hash, and is refused if it changes."""
    write_steps(whole, relative=False, action="MEAN_STD")
    assert opened(whole).checkpoint_spec.statistics_hash == "383c81e5e8106094"


def test_a_call_gives_eight_actions_unless_told_and_only_a_choice_is_exported(
    oneiro, whole, tmp_path
):
    def exported(source):
        oneiro("export", source, "--out", tmp_path / "out", "--overwrite")
        return read(tmp_path / "out", "config.json")["n_action_steps"]

    changed("config.json", chunk_size=50, n_action_steps=50)(whole)
    found = oneiro("inspect", whole)
    assert (found["chunk"], "LeRobot runs 50 actions" in found["warnings"][-1]) == (8, True)
    assert exported(whole) == 50
    assert exported(trained(whole, tmp_path / "run", 0.1, chunk=None)) == 8


def test_the_relative_step_is_known_by_its_earlier_name(whole):
    text = (whole / BEFORE).read_text().replace("relative_actions", "delta_actions")
    (whole / BEFORE).write_text("\ufeff" + text, encoding="utf-8")
    assert opened(whole).checkpoint_spec.relative.tolist() == [True, False]


def changed(name, **values):
    return lambda folder: write(folder, name, read(folder, name) | values)


def inserted(name, place, entry):
    def insert(folder):
        steps = read(folder, name)["steps"]
        write(folder, name, {"steps": [*steps[:place], entry, *steps[place:]]})

    return insert


def configured(name, place, **values):
    def configure(folder):
        content = read(folder, name)
        content["steps"][place]["config"] |= values
        write(folder, name, content)

    return configure


def with_statistics(table, then=lambda folder: None):
    def change(folder):
        tensors = {name: torch.tensor(values) for name, values in (STATISTICS | table).items()}
        save_file(tensors, folder / "n.safetensors")
        then(folder)

    return change


PICTURES = {"features": {"top": {"type": "VISUAL"}}, "norm_map": {"VISUAL": "MEAN_STD"}}
SHORT_STATE = {"observation.state.mean": [0.0], "observation.state.std": [1.0]}
FAULTY_STEPS = {
    "postprocessor.json has the step 'mine.Clip'": inserted(AFTER, 1, {"class": "mine.Clip"}),
    "normalizer_processor after normalizer": inserted(BEFORE, 4, step("normalizer_processor")),
    "after absolute_actions_processor": inserted(AFTER, 0, step("absolute_actions_processor")),
    "must both be enabled": configured(AFTER, 1, enabled=False),
    "Restore both files": lambda folder: (folder / AFTER).unlink(),
    "'norm_map.ACTION' is 'ROBUST'": configured(AFTER, 0, norm_map={"ACTION": "ROBUST"}),
    "'min'": configured(AFTER, 0, norm_map={"ACTION": "MIN_MAX"}),
    "'exclude_joints' is 'grip'": configured(BEFORE, 2, exclude_joints="grip"),
    "'steps' is 3": changed(BEFORE, steps=3),
    "pictures of top": with_statistics({"top.mean": [0.5]}, configured(BEFORE, 3, **PICTURES)),
    "a state of 1": with_statistics(SHORT_STATE),
    "n.safetensors is missing": lambda folder: (folder / "n.safetensors").unlink(),
    "'use_visual_memory' True": changed("config.json", use_visual_memory=True),
    "n_action_steps is 0": changed("config.json", n_action_steps=0),
}
FAULTY_ADAPTERS = {
    "'use_dora' True": changed(ADAPTER, use_dora=True),
    "'peft_type' 'IA3'": changed(ADAPTER, peft_type="IA3"),
    "'init_lora_weights' 'pissa'": changed(ADAPTER, init_lora_weights="pissa"),
    "'(' in alpha_pattern": changed(ADAPTER, alpha_pattern={"(": 1}),
    "'base_model_name_or_path' is missing": changed(ADAPTER, base_model_name_or_path=None),
    "adapter of ../gone": changed(ADAPTER, base_model_name_or_path="../gone"),
    "no whole checkpoint": changed(ADAPTER, base_model_name_or_path="."),
    "type 'act'": changed("config.json", type="act"),
    "q_proj.lora_A.weight does not fit": lambda folder: write_factors(folder, inputs=7),
    "other.lora_A.weight does not fit": lambda folder: write_factors(folder, "other"),
    "NaN": lambda folder: write_factors(folder, value=np.nan),
}


@pytest.mark.parametrize("message", FAULTY_STEPS)
def test_what_cannot_be_applied_is_refused_by_name(oneiro, whole, message):
    FAULTY_STEPS[message](whole)
    assert message in oneiro.refuses("inspect", whole)


def test_a_step_that_we_do_not_apply_is_left_to_lerobot_and_not_trained(whole):
    assert not runs_in_lerobot(whole)
    inserted(BEFORE, 1, step("joint_affine_processor"))(whole)
    assert runs_in_lerobot(whole)
    with pytest.raises(OneiroError, match=r"'joint_affine_processor'.*residual method"):
        open_policy(whole)


@pytest.mark.parametrize("message", FAULTY_ADAPTERS)
def test_an_adapter_that_cannot_be_merged_is_refused_by_name(oneiro, adapter, message):
    FAULTY_ADAPTERS[message](adapter)
    assert message in oneiro.refuses("inspect", adapter)


def test_borrowed_statistics_must_be_relative_too(whole, original):
    write_steps(whole, relative=False)
    with pytest.raises(OneiroError, match="Only one of"):
        opened(whole, statistics=str(original / BEFORE))


def test_what_lerobot_would_do_otherwise_is_warned_of(whole):
    def warnings(**options):
        return " ".join(opened(whole, vision_heads=2, **options).warnings)

    assert not warnings() + warnings(cameras=("right",)) + warnings(cameras=("b", "a"))
    assert "in the order left, right" in warnings(cameras=("Right", "left"))
    assert "--vla.prompt plain" in warnings(prompt="plain")
    configured(BEFORE, 0, rename_map={"observation.pose": "observation.state"})(whole)
    assert "observation.pose as its state" in warnings()


@pytest.mark.parametrize(("rslora", "added"), [(False, 0.125), (True, 0.25)])
def test_an_adapter_is_exported_whole(oneiro, whole, adapter, tmp_path, rslora, added):
    changed(ADAPTER, use_rslora=rslora)(adapter)
    assert oneiro("export", adapter, "--out", tmp_path / "out")["changed_tensors"] == 1
    old, new = (load_file(folder / "model.safetensors") for folder in (whole, tmp_path / "out"))
    torch.testing.assert_close(new, old | {f"{LAYER}.weight": old[f"{LAYER}.weight"] + added})
    assert not list((tmp_path / "out").glob("adapter*"))
    assert read(tmp_path / "out", "config.json")["use_peft"] is False


def test_an_adapters_base_is_fetched_at_its_revision(whole, adapter, monkeypatch):
    places = {("maker/base", "v2"): whole}
    monkeypatch.setattr(
        "huggingface_hub.snapshot_download", lambda name, revision, **_: places[name, revision]
    )
    monkeypatch.setattr("huggingface_hub.list_repo_files", lambda *_, **__: ["model.safetensors"])
    changed(ADAPTER, base_model_name_or_path="maker/base", revision="v2")(adapter)
    assert opened(adapter).checkpoint_spec.weights_folder == whole


def trained(source, out, size, **options):
    policy = opened(source, **options).load(CPU)
    policy.select_trainable(0)
    with torch.no_grad():
        for weight in policy.changes().values():
            weight.add_(size)
    policy.save(out)
    return out


@pytest.mark.parametrize("cameras", [("left", "right"), ("right",), ("a", "right", "b", "c")])
def test_an_export_lists_the_cameras_that_it_saw(oneiro, whole, tmp_path, cameras):
    oneiro(
        "export", trained(whole, tmp_path / "run", 0.1, cameras=cameras), "--out", tmp_path / "out"
    )
    listed = read(tmp_path / "out", "config.json")["input_features"]
    assert list(listed) == [f"observation.images.{name}" for name in cameras]


def test_an_export_leaves_out_the_records_of_training(oneiro, whole, tmp_path):
    write(whole, "train_config.json", {"output_dir": "/home/me"})
    (whole / "wandb").mkdir()
    oneiro("export", trained(whole, tmp_path / "run", 0.1), "--out", out := tmp_path / "out")
    names = {path.name for path in out.iterdir()}
    assert names & {"config.json", "train_config.json", "wandb"} == {"config.json"}


def test_an_adapters_base_is_neither_replaced_nor_changed_unseen(oneiro, whole, adapter, tmp_path):
    policy = trained(adapter, tmp_path / "trained", 0.1)
    write(whole, "policy.json", {})  # The base may be an earlier export.
    assert "overwrite its source" in oneiro.refuses("export", policy, "--out", whole, "--overwrite")
    tensors = {name: 2 * t for name, t in load_file(whole / "model.safetensors").items()}
    save_file(tensors, whole / "model.safetensors")
    with pytest.raises(OneiroError, match="no longer those"):
        load_policy(policy, CPU)


@pytest.mark.parametrize(("size", "dtype"), [(0.1, "bfloat16"), (1e-5, "float32")])
def test_lerobot_is_told_not_to_round_a_small_change_away(oneiro, adapter, tmp_path, size, dtype):
    changed("config.json", dtype="bfloat16")(adapter)
    oneiro("export", trained(adapter, tmp_path / "trained", size), "--out", tmp_path / "out")
    assert read(tmp_path / "out", "config.json")["dtype"] == dtype
