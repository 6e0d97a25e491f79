"""Training, fitting, auditing and distilling with CodeWorld-Safe's bundle, and so two views."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from codeworlds import SIDE, TASKS, linked_copy, tiny_config
from safetensors.torch import load_file
from scenes import dot_episode, widened, write_dataset

from oneiro.algorithms.grpo.settings import TrainSettings
from oneiro.backend.weights import CPU
from oneiro.config.recipes import read_recipe
from oneiro.core import codeworld
from oneiro.core.records import from_plain
from oneiro.core.vla import VlaOptions
from oneiro.data.starts import Starts
from oneiro.envs.libero.kinds import SAFETY_CHANNELS
from oneiro.integrations.codeworld import config as codeworld_config
from oneiro.policies.loading import open_policy
from oneiro.runs.folder import RunFolder
from oneiro.world_model.video.loading import load_world, read_world_config
from oneiro.world_model.video.model import World
from oneiro.world_model.video.readers import LatentCostModel, StateReader

SMALL = "--grpo.groups", 2, "--grpo.group-size", 2, "--eval.episodes", 1, "--workers", 1
BRIEFLY = "--dynamics-fit.steps", 2, "--head-fit.steps", 2, "--head.width", 8, "--workers", 1


@pytest.fixture(scope="module")
def episodes(tmp_path_factory):
    """The dot scene, recorded as LIBERO-Safety would be."""
    random, made = np.random.default_rng(0), []
    for number in range(10):
        dots = widened(dot_episode(number, 10, success_at=6 if number % 2 else None))
        numbers = random.uniform(-1, 1, (10, 15)).astype(np.float32)
        violations = np.zeros((10, len(SAFETY_CHANNELS)), bool)
        violations[4] = number % 3 == 0
        changes = {"actions": numbers[:, :7], "states": numbers[:, 7:], "violations": violations}
        made.append(replace(dots, instruction=TASKS[number // 5], **changes))
    spec = replace(tiny_config().spec, cost_channels=SAFETY_CHANNELS)
    return write_dataset(tmp_path_factory.mktemp("safety") / "episodes", made, spec=spec)


@pytest.fixture(scope="module")
def pi05(oneiro, episodes, tmp_path_factory):
    """It sees both cameras, and reads the state in its prompt."""
    pytest.importorskip("sentencepiece", reason="needs the extra `vla`")
    out = tmp_path_factory.mktemp("pi05") / "policy"
    oneiro(
        "fit", "policy", episodes, "--architecture", "pi05", "--state", "--out", out,
        "--vla-size.side", 24, "--vla-size.width", 16, "--vla-size.vision-width", 16,
        "--vla-size.depth", 1, "--steps", 2, "--batch", 2, "--workers", 1,
    )  # fmt: skip
    return out


@pytest.fixture(autouse=True)
def own_home(tmp_path, monkeypatch):
    monkeypatch.setenv("ONEIRO_HOME", str(tmp_path / "home"))


@pytest.mark.slow
def test_a_recipe_of_three_downloads_trains_pi05_by_codeworlds_rule(
    oneiro, downloads, pi05, tmp_path
):
    for download in linked_copy(downloads, tmp_path / "all").iterdir():
        download.rename(tmp_path / download.name)
    (tmp_path / "my.toml").write_text(
        f'extends = "codeworld-safe"\npolicy = "{pi05}"\nworld = "dit"\nhorizon = 16\n'
        '[bundle]\nvae = "vae/Wan2.2_VAE.pth"\ndata = "data"\n[grpo]\nrate = 1e-3'
    )
    run = RunFolder(tmp_path / "run")
    oneiro("train", "--recipe", tmp_path / "my.toml", "--out", run.path, "--iterations", 1, *SMALL)
    oneiro("train", "--resume", "--out", run.path, "--iterations", 2, "--workers", 1)
    first, second = run.read_metrics()[1:]
    # No episode succeeds, so only the cost can teach, once the multiplier has risen from 0.
    assert 0 < first["multiplier/any"] < second["multiplier/any"]
    assert second["imagined/frames"] == 4 * 16

    oneiro("export", run.path, "--out", tmp_path / "exported")
    old, new = (load_file(folder / "model.safetensors") for folder in (pi05, tmp_path / "exported"))
    changed = {name for name in old if not torch.equal(old[name], new[name])}
    assert "action_out_proj.weight" in changed
    assert not any("vision_tower" in name for name in changed)
    assert oneiro("inspect", tmp_path / "exported")["options"]["unsmoothed"] == ["wrist_image"]


@pytest.mark.slow
def test_our_own_rule_is_steered_by_whole_episodes_from_the_anchors(
    oneiro, downloads, pi05, tmp_path
):
    inputs = "--recipe", "libero-safety", "--policy", pi05, "--world", downloads, "--horizon", 16
    flags = "--iterations", 1, "--keyframe-share", 0.01
    oneiro("train", *inputs, "--out", tmp_path / "run", *flags, *SMALL)
    assert "never checked on real episodes" in oneiro.err
    assert {"imagined/rollouts_unsafe", "multiplier/any"} <= set(
        RunFolder(tmp_path / "run").read_metrics()[-1]
    )


@pytest.mark.slow
def test_a_dry_run_checks_the_downloads(oneiro, downloads, pi05, tmp_path):
    words = "train", "--policy", pi05, "--out", tmp_path / "run", "--dry-run", "--world"
    found = oneiro(*words, downloads, "--safety.rule", "codeworld")
    assert found["settings"]["keyframe_share"] == 1
    assert "--safety.rule codeworld" in oneiro.refuses(*words, downloads, "--reference")
    assert "sees only image" in oneiro.refuses(*words, downloads, "--vla.unsmoothed", "elbow")
    apart = *words, downloads / "dit", "--bundle.vae", downloads / "vae"
    assert "with --bundle.data" in oneiro.refuses(*apart)
    assert "nowhere does not exist" in oneiro.refuses(*apart, "--bundle.data", tmp_path / "nowhere")

    data = linked_copy(downloads / "data", tmp_path / "data")
    (mask := data / "scoring" / codeworld.MASK_FILE).unlink()
    mask.write_text(json.dumps({"affordance_L0_t0": [0, 0, 1]}))
    assert "no channel mask for the task 'human" in oneiro.refuses(*apart, "--bundle.data", data)
    (data / "keyframes_v1/anchor.npy.part_01").unlink()
    missing = f"{data}/keyframes_v1/anchor.npy.part_01 is missing"
    assert missing in oneiro.refuses(*apart, "--bundle.data", data).replace("\n", "")
    shutil.rmtree(data / "keyframes_v1")
    assert "Download it from the ModelScope" in oneiro.refuses(*apart, "--bundle.data", data)


@pytest.mark.slow
def test_only_the_wrist_view_is_shrunk_without_antialiasing(pi05):
    frames = torch.randint(256, (1, 2, SIDE, SIDE, 3), generator=torch.Generator().manual_seed(0))
    seen = []
    for options in (VlaOptions(), VlaOptions(unsmoothed=("wrist_image",))):
        policy = open_policy(pi05, options).load(CPU)
        policy.network.prefix.register_forward_pre_hook(lambda _, given: seen.append(given[0][0]))
        policy.prefix(policy.encode_inputs(TASKS[:1], None) | {"frames": frames.to(torch.uint8)})
    wrist = F.interpolate(frames[:, 1].permute(0, 3, 1, 2).float(), 24, mode="bilinear").round()
    assert torch.equal(seen[1], torch.stack([seen[0][0], wrist[0] / 127.5 - 1]))
    assert not torch.equal(seen[0][1], seen[1][1])


def test_the_preset_recipe_has_the_authors_settings():
    settings = from_plain(TrainSettings, read_recipe("codeworld-safe", "train")[1], "the recipe")
    grpo = settings.grpo
    assert (grpo.groups, grpo.group_size, grpo.deviation_floor) == (60, 8, 0)
    assert (settings.safety.rule, settings.keyframe_share) == ("codeworld", 1)


@pytest.mark.slow
def test_an_audit_matches_the_bundles_channels_to_the_simulators(
    oneiro, downloads, episodes, tmp_path
):
    found = oneiro("audit", linked_copy(downloads, tmp_path / "bundle"), episodes, "--workers", 1)
    assert (found["episodes"], found["missed_success"]) == (10, 1)
    assert set(found["violations"]) == {*codeworld_config.CODEWORLD_CHANNELS, "any"}
    assert len(found["state_error"]) == 8


@pytest.mark.slow
def test_a_fit_keeps_the_bundles_action_scaling_and_makes_its_own_heads(
    oneiro, downloads, episodes, tmp_path
):
    words = "fit", "world", episodes, "--init", downloads, "--videos", 1, *BRIEFLY
    oneiro(*words, "--out", tmp_path / "kept")
    oneiro(*words, "--out", tmp_path / "new", "--new-actions", True)
    kept, new = (load_world(tmp_path / name, CPU) for name in ("kept", "new"))
    assert (kept.config.pose_gain, new.config.pose_gain) == (codeworld_config.CODEWORLD_GAIN, None)
    assert (len(kept.config.spec.cameras), kept.config.spec.cost_channels) == (2, SAFETY_CHANNELS)
    assert (type(kept.cost_model), type(kept.state_reader)) == (LatentCostModel, StateReader)


@pytest.mark.slow
def test_a_student_keeps_the_cost_head_the_regressor_and_the_cells(
    oneiro, downloads, episodes, pi05, tmp_path, monkeypatch
):
    def coin(self, window, frames, tasks):  # A student needs both outcomes.
        return (window[:, 0, -1, 0, :1] * 1000 % 1 > 0.7).float().expand(-1, 8)

    monkeypatch.setattr(World, "success", coin)
    monkeypatch.setattr(codeworld_config, "CODEWORLD_MAX_STEPS", 16)
    student, sizes = tmp_path / "student", ("--encoder-widths", 8, 8, "--decoder-widths", 8, 8)
    flags = "--codec-fit.steps", 2, "--rollouts", 12, "--fidelity-groups", 1, *sizes, *BRIEFLY
    oneiro("distill", downloads, episodes, "--policy", pi05, "--out", student, *flags)
    old, new = (load_world(folder, CPU) for folder in (downloads, student))
    for name in ("cost_model", "state_reader"):
        torch.testing.assert_close(
            *(getattr(w, name).state_dict() for w in (old, new)), rtol=0, atol=0
        )
    assert (new.config.codec.kind, new.config.costs) == ("light", old.config.costs)
    assert Starts(student / "starts").take([2]).cells == (("human_safety_L0_t1", 1),)

    inputs = "--recipe", "codeworld-safe", "--policy", pi05, "--world", student, *SMALL
    oneiro(
        "train",
        *inputs,
        "--starts",
        downloads / "data",
        "--iterations",
        1,
        "--out",
        tmp_path / "run",
    )
    assert RunFolder(tmp_path / "run").read_metrics()[-1]["imagined/cost"] > 0
    oneiro(
        "fit",
        "world",
        episodes,
        "--init",
        student,
        "--out",
        tmp_path / "refit",
        "--videos",
        0,
        *BRIEFLY,
    )
    assert read_world_config(tmp_path / "refit").cost_model is None


@pytest.mark.slow
def test_bench_runs_two_views_with_the_three_heads(oneiro, downloads):
    small = "--rows", 1, "--group-size", 1, "--repeats", 1
    found = oneiro("bench", "world", "--size", "tiny", "--bundle", "codeworld", *small)
    assert (found["cameras"], set(found["paths"])) == (2, {"plain", "exact", "fast"})
    found = oneiro("bench", "world", "--world", downloads, *small, "--paths", "exact", "--errors")
    assert max(found["errors"]["exact"][name] for name in ("costs", "state")) < 0.05


@pytest.mark.slow
def test_bench_trains_pi05_on_both_cameras(oneiro):
    pytest.importorskip("sentencepiece", reason="needs the extra `vla`")
    flags = "--policy", "pi05", "--size", "tiny", "--bundle", "codeworld", "--path", "fast"
    found = oneiro("bench", "train", *flags, "--episodes", 8, "--steps", 8)
    assert (found["cameras"], found["weights"]) == (2, "random")
    assert found["ratio_drift"] < 1e-3
