"""Training, exporting and cloning OpenVLA-OFT and pi0.5, as a user would."""

import json
import os
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from algorithms.fitting.test_policy import constant_episode, first_pushes
from paying import pay_now_and_then
from safetensors.torch import load_file, save_file
from scenes import dot_episode, write_dataset
from vlas import byte_tokenizer

from oneiro.backend.noise import SceneNoise
from oneiro.backend.weights import CPU
from oneiro.core.interfaces import Observation
from oneiro.core.libero import LIBERO
from oneiro.core.vla import VlaOptions
from oneiro.policies.loading import load_policy, open_policy, options_of_training
from oneiro.policies.pi05.policy import Pi05
from oneiro.policies.vla.adapters import is_adapter
from oneiro.runs.folder import RunFolder

pytestmark = pytest.mark.slow

BOTH = pytest.mark.parametrize("architecture", ["openvla_oft", "pi05"])
SMALL = ("--grpo.groups", 2, "--grpo.group-size", 4, "--eval.episodes", 2, "--device", "cpu")


def acts(policy):
    """Without exploration, on fixed frames."""
    shape = (3, len(policy.spec.cameras), policy.spec.height, policy.spec.width, 3)
    frames = np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8)
    seen = Observation(np.arange(3), frames, np.zeros((3, 8)), ("pick up the cup",) * 3)
    return policy.act(seen, SceneNoise([(0, n) for n in range(3)]))


def changes(folder):
    return load_file(folder / "changes.safetensors")


def writable_copy(source, target):
    shutil.copytree(source, target, copy_function=shutil.copyfile)
    for folder in (target, *target.rglob("*/")):
        folder.chmod(0o755)
    return target


@pytest.fixture
def train(oneiro, vlas, dot_world, tmp_path, monkeypatch):
    pay_now_and_then(monkeypatch.setattr)

    def run(policy, name, *flags):
        inputs = "--policy", vlas / policy, "--world", dot_world, "--out", tmp_path / name
        oneiro("train", *inputs, *SMALL, "--iterations", 2, "--grpo.rate", 1e-2, *flags)
        return RunFolder(tmp_path / name)

    return run


@BOTH
def test_an_export_acts_as_the_trained_policy_in_a_fresh_process(
    oneiro, vlas, train, tmp_path, architecture
):
    # Enough learning to change which action token is likeliest.
    run = train(architecture, "run", "--iterations", 4, "--grpo.rate", 3e-2)
    oneiro("export", run.path, "--out", tmp_path / "out")
    code = "from pathlib import Path; from test_vla import *; "
    code += "print(acts(load_policy(Path(sys.argv[1]), CPU)).tolist())"
    done = subprocess.run(
        [sys.executable, "-c", code, tmp_path / "out"],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}, capture_output=True, text=True,
    )  # fmt: skip
    assert done.returncode == 0, done.stderr
    trained, base = (acts(load_policy(folder, CPU)) for folder in (run.policy, vlas / architecture))
    np.testing.assert_allclose(json.loads(done.stdout), trained, atol=1e-5)
    assert np.abs(trained - base).max() > 0.01
    names = [
        {p.relative_to(f) for p in f.rglob("*")} for f in (vlas / architecture, tmp_path / "out")
    ]
    assert names[0] | {Path("README.md")} == names[1]


def test_only_adapters_or_the_expert_learn_unless_told_otherwise(train):
    assert all(map(is_adapter, changes(train("openvla_oft", "a").policy)))
    assert all(name.startswith("expert.") for name in changes(train("pi05", "b").policy))
    whole = changes(train("openvla_oft", "c", "--adapter-rank", 0, "--grpo.no-train-vision").policy)
    assert {"embedding.weight", "action_head.weight"} <= set(whole)
    assert not any(is_adapter(name) or name.startswith(("dino", "siglip")) for name in whole)


@BOTH
def test_the_first_ratio_is_one_and_resuming_is_exact(train, architecture):
    whole = train(architecture, "whole", "--iterations", 3, "--grpo.kl", 0.1)
    assert all(0 <= row["train/ratio_drift"] < 1e-4 for row in whole.read_metrics()[1:])
    assert whole.read_metrics()[-1]["train/kl_to_start"] > 0
    train(architecture, "parts", "--iterations", 1, "--grpo.kl", 0.1)
    parts = train(architecture, "parts", "--iterations", 3, "--resume")
    torch.testing.assert_close(changes(parts.policy), changes(whole.policy), atol=0, rtol=0)


@BOTH
def test_saving_memory_changes_nothing_that_is_learned(train, architecture):
    steady = "--grpo.epsilon", 1e-2
    plain = changes(train(architecture, "plain", *steady).policy)
    for number, flags in enumerate(
        [
            ("--memory.micro-batch", 1, "--memory.recompute", True, "--memory.offload", "update"),
            ("--memory.offload", "always"),
        ]
    ):
        found = changes(train(architecture, str(number), *steady, *flags).policy)
        torch.testing.assert_close(found, plain, atol=2e-5, rtol=1e-3)


def test_the_kl_term_holds_the_policy_near_its_start(train):
    flags = "--iterations", 6, "--grpo.rate", 3e-3
    loose, tight = (train("pi05", str(kl), *flags, "--grpo.kl", kl) for kl in (1e-9, 1e3))
    last = [
        [r["train/kl_to_start"] for r in run.read_metrics() if "train/loss" in r]
        for run in (loose, tight)
    ]
    assert last[1][-1] < 0.5 * last[0][-1]


def test_a_micro_batch_that_does_not_fit_is_halved(train, monkeypatch):
    plain, log_prob = changes(train("pi05", "plain", "--grpo.epsilon", 1e-2).policy), Pi05.log_prob

    def greedy(policy, trace):
        if len(trace["time"]) > 1:
            raise torch.OutOfMemoryError
        return log_prob(policy, trace)

    monkeypatch.setattr(Pi05, "log_prob", greedy)
    found = changes(train("pi05", "tight", "--grpo.epsilon", 1e-2).policy)
    torch.testing.assert_close(found, plain, atol=2e-5, rtol=1e-3)


@pytest.mark.parametrize("ranks", [(32, 32), (32, 0), (0, 32)])
def test_training_on_from_a_trained_policy_keeps_what_it_learned(train, ranks):
    first = train("openvla_oft", "first", "--adapter-rank", ranks[0])
    second = train(first.policy, "second", "--adapter-rank", ranks[1], "--grpo.rate", 1e-12)
    np.testing.assert_array_equal(*(acts(load_policy(run.policy, CPU)) for run in (first, second)))


def test_a_moved_or_changed_base_is_named(oneiro, vlas, train, tmp_path):
    base = shutil.copytree(vlas / "pi05", tmp_path / "base")
    run = train(base, "run")
    base.rename(tmp_path / "moved")
    assert "is gone" in oneiro.refuses("export", run.path, "--out", tmp_path / "out")
    train(tmp_path / "moved", "run", "--resume", "--iterations", 3)
    assert oneiro("inspect", run.policy)["base"] == str(tmp_path / "moved")
    assert "overwrite its source" in oneiro.refuses(
        "export", run.path, "--out", tmp_path / "moved", "--overwrite"
    )
    shutil.copyfile(vlas / "openvla_oft/model.safetensors", tmp_path / "moved/model.safetensors")
    assert "has changed" in oneiro.refuses("inspect", run.policy)


def test_exporting_the_built_in_policy_copies_it(oneiro, short_run, tmp_path):
    oneiro("export", short_run, "--out", tmp_path / "out")
    assert oneiro("inspect", tmp_path / "out") == oneiro("inspect", short_run / "policy")
    assert "--overwrite" in oneiro.refuses("export", short_run, "--out", tmp_path / "out")


def nudged(source, options, out, size):
    """As after training: a folder of changes to the checkpoint `source`."""
    policy = open_policy(source, options).load(CPU)
    torch.manual_seed(0)
    policy.select_trainable(4)
    with torch.no_grad():
        for weight in policy.changes().values():
            weight.add_(size * torch.randn_like(weight))
    policy.save(out)
    return policy


def assert_acts_as_trained(export, trained, policy):
    """Both folders are measured in their maker's precision, and `policy` is in fp32."""
    exported, exact = acts(load_policy(export, CPU)), acts(policy)
    np.testing.assert_allclose(exported, acts(load_policy(trained, CPU)), atol=1e-5)
    assert np.linalg.norm(exported - exact) < 0.03 * np.linalg.norm(exact)


def stored(folder):
    files = sorted(folder.rglob("model*.safetensors"))
    return {(path.name, name): t for path in files for name, t in load_file(path).items()}


@pytest.mark.parametrize("layout", ["openpi", "rlinf", "lerobot"])
def test_pi05_is_exported_in_its_own_layout(oneiro, vlas, golden, tmp_path, layout):
    source = golden / f"policies/pi05_tiny_{layout}"
    statistics = golden / "policies/pi05_tiny_rlinf/assets/lerobot/norm_stats.json"
    outside = {"statistics": str(statistics)} if layout == "lerobot" else {}
    options = VlaOptions(tokenizer=str(byte_tokenizer(tmp_path / "b.model")), horizon=10, **outside)
    policy = nudged(source, options, tmp_path / "trained", 0.02)
    assert oneiro("export", tmp_path / "trained", "--out", tmp_path / "out")["layout"] == layout
    (tmp_path / "b.model").unlink()
    moved = (tmp_path / "out").rename(tmp_path / "moved")
    assert_acts_as_trained(moved, tmp_path / "trained", policy)
    old, new = stored(source), stored(moved)
    assert {k: (t.shape, t.dtype) for k, t in old.items()} == {
        k: (t.shape, t.dtype) for k, t in new.items()
    }
    changed = sum(tensor.numel() for key, tensor in old.items() if not tensor.equal(new[key]))
    assert changed == sum(weight.numel() for weight in policy.network.expert.parameters())


@pytest.mark.parametrize(("size", "dtype"), [(0.1, torch.bfloat16), (1e-5, torch.float32)])
def test_merging_adapters_never_rounds_them_away_in_silence(
    oneiro, vlas, golden, tmp_path, size, dtype
):
    source = golden / "policies/openvla_oft_tiny"
    policy = nudged(source, VlaOptions(), tmp_path / "trained", size)
    oneiro("export", tmp_path / "trained", "--out", tmp_path / "out")
    assert ("loads it in bf16" in oneiro.err) == (dtype == torch.float32)
    old, new = stored(source), stored(tmp_path / "out")
    assert old.keys() == new.keys()
    changed = {key for key, tensor in old.items() if not tensor.float().equal(new[key].float())}
    assert {new[key].dtype for key in changed} == {dtype}
    assert not any("attn_pool" in name or "embed" in name for _, name in changed)
    for name in ("dataset_statistics.json", "config.json", "tokenizer.json"):
        assert (tmp_path / "out" / name).read_bytes() == (source / name).read_bytes()
    frames = torch.zeros(1, 1, 256, 256, 3)
    trained, exported, base = (
        one.logits(one.encode_inputs(["pick up the cup"], None) | {"frames": frames})
        for one in (policy, open_policy(tmp_path / "out").load(CPU), load_policy(source, CPU))
    )
    assert (exported - trained).norm() < 0.1 * (trained - base).norm()


@pytest.mark.parametrize("named", ["jax", "jax/params"])
def test_an_orbax_checkpoint_is_trained_and_exported_as_one(oneiro, vlas, golden, tmp_path, named):
    pytest.importorskip("orbax.checkpoint", reason="needs Orbax")
    from orbax_trees import TINY, random_tree, save_tree

    source, tree = tmp_path / named, TINY._replace(tokens=300, actions=8, heads=(4, 1, 6))
    save_tree(random_tree(tree), tmp_path / "jax/params")
    writable_copy(golden / "policies/pi05_tiny_rlinf/assets", source / "assets")
    options = VlaOptions(tokenizer=str(byte_tokenizer(tmp_path / "b.model")))
    policy = nudged(source, options, tmp_path / "trained", 0.02)
    assert oneiro("export", tmp_path / "trained", "--out", tmp_path / "out")["layout"] == "orbax"
    assert (tmp_path / "out/params/_METADATA").is_file()
    assert_acts_as_trained(tmp_path / "out", tmp_path / "trained", policy)


def test_rlinfs_training_result_is_read_and_written(oneiro, vlas, golden, tmp_path):
    source = writable_copy(golden / "policies/pi05_tiny_rlinf", tmp_path / "step")
    tensors = load_file(source / "model.safetensors")
    path = source / "actor/model_state_dict/full_weights.pt"
    path.parent.mkdir(parents=True)
    torch.save({f"model._fsdp_wrapped_module.{n}": t.clone() for n, t in tensors.items()}, path)
    (source / "model.safetensors").unlink()
    byte_tokenizer(source / "paligemma_tokenizer.model")
    policy = nudged(source, VlaOptions(), tmp_path / "trained", 0.02)
    oneiro("export", tmp_path / "trained", "--out", tmp_path / "out")
    assert_acts_as_trained(tmp_path / "out", tmp_path / "trained", policy)


def test_lerobots_own_statistics_and_config_are_followed(oneiro, vlas, golden, tmp_path):
    folder = writable_copy(golden / "policies/pi05_tiny_lerobot", tmp_path / "policy")
    features = {
        "observation.images.top": {},
        "observation.images.empty_camera_0": {},
        "observation.state": {},
    }
    (folder / "config.json").write_text(json.dumps({"chunk_size": 12, "input_features": features}))
    table = {
        "action.mean": [1.0, 2],
        "action.std": [0.5, 4],
        "observation.state.q01": [0.0],
        "observation.state.q99": [2.0],
    }
    save_file(
        {name: torch.tensor(values) for name, values in table.items()}, folder / "n.safetensors"
    )
    modes = {"norm_map": {"ACTION": "MEAN_STD", "STATE": "QUANTILES"}}
    steps = [
        {"registry_name": "normalizer_processor", "config": modes, "state_file": "n.safetensors"}
    ]
    (folder / "policy_preprocessor.json").write_text(json.dumps({"steps": steps}))
    found = oneiro("inspect", folder)
    assert (found["cameras"], found["action_dim"], found["state_dim"]) == (["top"], 2, 1)
    assert (found["options"]["horizon"], found["options"]["flow_steps"]) == (12, 10)
    assert open_policy(folder).checkpoint_spec.actions.restore(
        torch.tensor([-1.0, 2])
    ).tolist() == [
        0.5,
        10,
    ]
    elsewhere = VlaOptions(
        str(folder / "policy_preprocessor.json"), str(byte_tokenizer(tmp_path / "b.model")),
        prompt="plain", horizon=10, relative=(False,),
    )  # fmt: skip
    policy = nudged(golden / "policies/pi05_tiny_openpi", elsewhere, tmp_path / "trained", 0.02)
    np.testing.assert_allclose(
        acts(open_policy(tmp_path / "trained").load(CPU)), acts(policy), atol=1e-5
    )
    steps.append({"registry_name": "relative_actions_processor", "config": {"enabled": True}})
    (folder / "policy_preprocessor.json").write_text(json.dumps({"steps": steps}))
    assert "relative" in oneiro.refuses("inspect", folder)


def edit(name, change):
    def spoil(folder):
        content = json.loads((folder / name).read_text())
        (folder / name).write_text(json.dumps(change(content)))

    return spoil


def no_statistics(folder):
    (folder / "dataset_statistics.json").unlink()
    edit("config.json", lambda config: config | {"norm_stats": {}})(folder)


def respell(change, name="model.safetensors"):
    def spoil(folder):
        tensors = {key: tensor.clone() for key, tensor in load_file(folder / name).items()}
        save_file(change(tensors), folder / name)

    return spoil


OFT, PI = "openvla_oft_tiny", "pi05_tiny_openpi"
ONE_CAMERA = ("--vla.cameras", "image")
FAULTS = {
    "no statistics": (OFT, no_statistics, (), "dataset_statistics.json"),
    "two statistics": (
        OFT,
        edit("dataset_statistics.json", lambda s: s | {"more": s["libero_spatial_no_noops"]}),
        (),
        "Give --vla.statistics, one of: libero_spatial_no_noops, more",
    ),
    "unknown statistics": (OFT, None, ("--vla.statistics", "moon"), "no statistics 'moon'"),
    "action size": (
        OFT,
        edit(
            "dataset_statistics.json", lambda _: {"two": {"action": {"q01": [0, 0], "q99": [1, 1]}}}
        ),
        (),
        "2 numbers, not 7 (check --vla.statistics)",
    ),
    "no tokenizer": (OFT, lambda f: (f / "tokenizer.json").unlink(), (), "--vla.tokenizer"),
    "bad tokenizer": (
        OFT,
        lambda f: (f / "tokenizer.json").write_text("{}"),
        (),
        "not a tokenizer",
    ),
    "lost shard": (
        OFT,
        lambda f: (f / "model-00002-of-00003.safetensors").unlink(),
        (),
        "00002-of-00003.safetensors is missing",
    ),
    "index escapes": (
        OFT,
        edit("model.safetensors.index.json", lambda _: {"weight_map": {"a": "../x"}}),
        (),
        "own files",
    ),
    "short chunk": (OFT, None, ("--vla.chunk", 3), "raise --vla.chunk"),
    "wrist camera": (PI, None, (), "needs the camera wrist_image"),
    "state": (PI, None, (*ONE_CAMERA, "--vla.prompt", "state"), "--vla.prompt plain"),
    "long chunk": (PI, None, (*ONE_CAMERA, "--vla.chunk", 11), "raise --vla.horizon"),
    "PaliGemma's tokenizer": (PI, None, ONE_CAMERA, "google/paligemma-3b-pt-224"),
    "no norm_stats": (
        PI,
        lambda f: shutil.rmtree(f / "physical-intelligence"),
        (),
        "--vla.statistics",
    ),
    "surplus": (
        PI,
        respell(lambda t: t | {"memory.w": torch.ones(1)}),
        (),
        "memory.w is surplus",
    ),
    "missing": (
        PI,
        respell(lambda t: {k: v for k, v in t.items() if k != "time_mlp_in.bias"}),
        (),
        "time_mlp_in.bias is missing",
    ),
    "pi0": (PI, respell(lambda t: t | {"state_proj.bias": torch.ones(1)}), (), "holds pi0, not"),
    "pointer": (
        PI,
        lambda f: (f / "model.safetensors").write_text("version https://git-lfs"),
        (),
        "git lfs pull",
    ),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_policy_that_does_not_fit_is_refused_with_the_remedy(
    oneiro, vlas, golden, bundle, tmp_path, fault
):
    name, spoil, flags, expected = FAULTS[fault]
    folder = writable_copy(golden / "policies" / name, tmp_path / "policy")
    if spoil:
        spoil(folder)
    words = "train", "--policy", folder, "--world", bundle, "--out", tmp_path / "run", *flags
    assert expected in oneiro.refuses(*words)
    assert not (tmp_path / "run").exists()


def test_inspect_only_warns_of_a_missing_tokenizer(oneiro, golden):
    found = oneiro("inspect", golden / "policies" / PI, "--vla.vision-heads", 2)
    assert (found["kind"], found["action_dim"]) == ("policy", LIBERO.action.size)
    assert ["no tokenizer" in warning for warning in found["warnings"]] == [True]


def test_a_missing_extra_is_named(oneiro, vlas, dot_world, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "sentencepiece", None)
    words = "--policy", vlas / "openvla_oft", "--world", dot_world, "--out", tmp_path / "run"
    assert "oneiro[vla]" in oneiro.refuses("train", *words, "--dry-run")


@BOTH
def test_cloning_learns_from_pixels_and_goes_on_from_init(oneiro, vlas, tmp_path, architecture):
    episodes = [constant_episode(0.5), constant_episode(-0.5, column=3)]
    quick = "--steps", 120, "--batch", 16, "--shift", 0, "--workers", 1, "--device", "cpu"
    fit = "fit", "policy", write_dataset(tmp_path / "data", episodes), *quick
    size = "--vla-size.side", 16, "--vla-size.depth", 2, "--vla-size.width", 32, "--rate", 1e-2
    oneiro(*fit, "--architecture", architecture, *size, "--out", tmp_path / "new")
    assert first_pushes(tmp_path / "new", episodes) == pytest.approx((0.5, -0.5), abs=0.2)

    swapped = [replace(e, actions=-e.actions) for e in episodes]
    fit = "fit", "policy", write_dataset(tmp_path / "swapped", swapped), *quick, "--rate", 5e-3
    oneiro(*fit, "--init", tmp_path / "new", "--adapter-rank", 8, "--out", tmp_path / "tuned")
    assert first_pushes(tmp_path / "tuned", episodes) == pytest.approx((-0.5, 0.5), abs=0.2)


def test_pi05_can_be_cloned_with_the_state_in_its_prompt(oneiro, vlas, tmp_path):
    data = write_dataset(tmp_path / "data", [dot_episode(n, 12) for n in range(2)])
    flags = "--architecture", "pi05", "--state", "--steps", 2, "--batch", 2, "--vla-size.side", 16
    oneiro("fit", "policy", data, *flags, "--out", tmp_path / "policy", "--workers", 1)
    found = oneiro("inspect", tmp_path / "policy")
    assert (found["options"]["prompt"], found["state_dim"]) == ("state", 1)


@BOTH
def test_bench_train_says_that_its_weights_and_rewards_are_made_up(oneiro, vlas, architecture):
    found = oneiro(
        "bench",
        "train",
        "--policy",
        architecture,
        "--size",
        "tiny",
        "--path",
        "fast",
        "--episodes",
        8,
    )
    assert (found["weights"], found["rewards"][:6]) == ("random", "forced")
    assert list(found["phase_seconds"]) == ["world", "policy", "update"]
    assert found["frames_per_second"] == pytest.approx(
        8 * 32 / sum(found["phase_seconds"].values())
    )


def test_what_was_given_from_outside_travels_with_the_policy(oneiro, vlas, train, tmp_path):
    own = vlas / "pi05/assets/cloned/norm_stats.json"
    wider = json.loads(own.read_text())
    wider["norm_stats"]["actions"]["q99"][1] += 1
    (given := tmp_path / "wider.json").write_text(json.dumps(wider))
    tokenizer = shutil.copyfile(vlas / "pi05/paligemma_tokenizer.model", tmp_path / "t.model")
    sideways = vlas / "pi05" / os.path.relpath(tokenizer, vlas / "pi05")
    run = train(
        "pi05", "run", "--vla.statistics", given, "--vla.tokenizer", sideways, "--vla.flow-steps", 2
    )
    assert "statistics" in oneiro.refuses(
        "train", "--out", run.path, "--resume", "--vla.statistics", own
    )
    train("pi05", "run", "--resume", "--vla.statistics", given.rename(tmp_path / "moved.json"))
    for path in (tokenizer, tmp_path / "moved.json"):
        path.unlink()

    oneiro("export", run.path, "--out", out := tmp_path / "out")
    assert [json.loads(path.read_text()) for path in out.rglob("norm_stats.json")] == [wider] * 2
    np.testing.assert_allclose(*(acts(load_policy(f, CPU)) for f in (out, run.policy)), atol=1e-5)
    for trained in (run.policy, out):
        baseline = open_policy(vlas / "pi05", options_of_training(trained, vlas / "pi05"))
        assert baseline.config.vla.flow_steps == 2
        assert (
            baseline.checkpoint_spec.fingerprints()
            == open_policy(trained).checkpoint_spec.fingerprints()
        )
    mine = [out / "notes.txt", out / "README.md"]
    for path in mine:
        path.write_text("mine")
    (out / ".oneiro-files").unlink()  # The first release wrote neither a record nor a model card.
    oneiro("export", run.path, "--out", out, "--overwrite")
    assert [path.read_text() for path in mine] == ["mine", "mine"]
    for name in (".oneiro-files", "README.md"):
        (out / name).unlink()
    oneiro("export", run.path, "--out", out, "--overwrite")
    assert (out / "notes.txt").read_text() == "mine"
    assert "# A robot policy" in (out / "README.md").read_text()


def test_changed_statistics_or_another_rank_are_refused(oneiro, vlas, dot_world, train, tmp_path):
    base = shutil.copytree(vlas / "openvla_oft", tmp_path / "base")
    run = train(base, "run", "--iterations", 1)
    again = "train", "--policy", run.policy, "--world", dot_world, "--out", tmp_path / "again"
    assert "adapters of rank 32" in oneiro.refuses(*again, "--adapter-rank", 4)
    other = {"cloned": {"action": {"q01": [-9, -9], "q99": [9, 9]}}}
    (base / "dataset_statistics.json").write_text(json.dumps(other))
    assert "no longer those" in oneiro.refuses("export", run.path, "--out", tmp_path / "out")
