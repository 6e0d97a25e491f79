"""Our datasets and our pi0.5 against the real lerobot, which one process runs for all of these."""

import json
import os
import subprocess
from dataclasses import replace

import numpy as np
import pytest
import torch
from foreign import FAULTS, edited_at_random, recording, shown, spoil
from paying import pay_now_and_then
from places import SUPPORT
from scenes import SPEC, TINY_WORLD, dot_episode, write_dataset
from vlas import Given

from oneiro.backend.weights import CPU
from oneiro.core.errors import OneiroError
from oneiro.core.interfaces import Observation
from oneiro.core.spec import CAMERA_PREFIX, ActionSpec
from oneiro.data.dataset import Dataset
from oneiro.data.framing import shared_frame
from oneiro.policies.loading import open_policy

pytestmark = pytest.mark.slow

JOINTS = ("shoulder.pos", "wrist.pos", "Gripper.pos")
ARM = replace(
    SPEC,
    cameras=("front", "top", "wrist"),
    action=ActionSpec(JOINTS, ("absolute",) * 3, (0.0,) * 3, (-99.0,) * 3, (99.0,) * 3),
    state=(*JOINTS, "never_moves"),
    cost_channels=(),
)
# As after fine-tuning a base model: its own names and order, and one that the robot lacks.
SLOTS = [CAMERA_PREFIX + name for name in ("wrist", "base_0_rgb", "unused_0_rgb", "left_0_rgb")]
RENAMES = {CAMERA_PREFIX + "top": SLOTS[1], CAMERA_PREFIX + "front": SLOTS[3]}
RELATIVE = {"use_relative_actions": True, "chunk_size": 10, "n_action_steps": 8}
OTHERWISE = (
    *("--vla.chunk", 4, "--vla.horizon", 6, "--vla.flow-steps", 2),
    *("--vla.cameras", "front", "wrist"),
)
INSTRUCTIONS = (" Put the red_cube\naway ", "öffne die Tür")
# Actions span tens of units, and both sides work in fp32.
TOLERANCE = 2e-3


@pytest.fixture(scope="module")
def lerobot(lerobot_python, tmp_path_factory):
    pytest.importorskip("tokenizers", reason="needs the extra `vla`")
    home = tmp_path_factory.mktemp("lerobot_home")
    with (
        (home / "log").open("w") as log,
        subprocess.Popen(
            [lerobot_python, SUPPORT / "lerobot_user.py"],
            env=os.environ | {"HF_HUB_OFFLINE": "1", "HF_HOME": str(home)},
            stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log, text=True,
        ) as process,
    ):  # fmt: skip

        def call(name, **arguments):
            print(json.dumps([name, arguments], default=str), file=process.stdin, flush=True)
            answer = json.loads(process.stdout.readline() or "{}")
            assert "result" in answer, answer.get("error") or (home / "log").read_text()
            return answer["result"]

        yield call


@pytest.fixture(scope="module")
def arm(tmp_path_factory):
    random, episodes = np.random.default_rng(0), []
    for number in range(10):
        episode = dot_episode(number, 24, success_at=15 if number % 2 else None)
        poses = random.normal((30, -20, 5), 6, (25, 3)).astype(np.float32)
        episodes.append(
            replace(
                episode,
                frames=episode.frames[:, [0, 1, 0]],
                states=np.pad(poses[:-1], ((0, 0), (0, 1))),
                actions=poses[1:],
                violations=episode.violations[:, :0],
            )
        )
    return write_dataset(tmp_path_factory.mktemp("arm") / "dataset", episodes, spec=ARM)


@pytest.fixture(scope="module")
def create(lerobot, arm, tmp_path_factory):
    def checkpoint(settings=RELATIVE, state="QUANTILES", action="QUANTILES", **rest):
        folder = tmp_path_factory.mktemp("checkpoint") / "pretrained_model"
        modes = {"VISUAL": "IDENTITY", "STATE": state, "ACTION": action}
        lerobot(
            "create", folder=folder, dataset=arm, cameras=SLOTS, renames=RENAMES, modes=modes,
            settings={"num_inference_steps": 3} | settings, **rest,
        )  # fmt: skip
        return folder

    return checkpoint


@pytest.fixture(scope="module")
def base(create):
    return create()


@pytest.fixture(scope="module")
def adapted(create, base):
    layers = r".*(\.(q|v)_proj|action_in_proj|patch_embedding|lm_head)"
    adapter = {
        "r": 2, "lora_alpha": 3, "alpha_pattern": {"v_proj": 1}, "target_modules": layers,
        "full_training_modules": ["action_out_proj"],
    }  # fmt: skip
    return create(base=base, adapter=adapter)


@pytest.fixture
def both(lerobot, arm, tmp_path):
    """The actions of one folder here and of another there, for the same inputs and noise."""

    def actions(here, there=None, size=(30, 45), wrist_size=None):
        sizes = dict.fromkeys(ARM.cameras, size) | {"wrist": wrist_size or size}
        (height, width), padded = shared_frame(sizes)
        robot = replace(ARM, height=height, width=width, padded=padded)
        policy, random = open_policy(here, offered=robot).load(CPU), np.random.default_rng(1)
        views = {
            name: random.integers(256, size=(2, *sizes[name], 3), dtype="u1") for name in sizes
        }
        state = np.array([[33.3, -24.1, 6.2, 0], [-80, 70, 0.3, 0]], np.float32)
        noise = random.standard_normal((2, policy.horizon, 32), np.float32)
        features = {CAMERA_PREFIX + name: view for name, view in views.items()}
        np.savez(tmp_path / "seen", noise=noise, **features, **{"observation.state": state})
        frames = np.zeros((2, len(policy.spec.cameras), height, width, 3), np.uint8)
        for view, name in enumerate(policy.spec.cameras):
            frames[:, view, *robot.picture_of(name)] = views[name]
        seen = Observation(np.arange(2), frames, state, INSTRUCTIONS)
        theirs = lerobot(
            "act", folder=there or here, dataset=arm, seen=tmp_path / "seen.npz",
            instructions=INSTRUCTIONS,
        )  # fmt: skip
        return policy.act(seen, Given(torch.from_numpy(noise))), np.array(theirs)

    return actions


def agree(ours, theirs):
    assert ours.shape == theirs.shape
    np.testing.assert_allclose(ours, theirs, atol=TOLERANCE, rtol=0)


@pytest.mark.parametrize("frames", ["video", "png"])
def test_lerobot_opens_what_collect_writes(oneiro, lerobot, tmp_path, frames):
    root, flags = tmp_path / "episodes", ("--episodes", 2, "--frames", frames, "--workers", 1)
    oneiro("collect", "tabletop", "--policy", "expert", "--out", root, *flags)
    dataset = Dataset(root)
    first, second = dataset.stream([0, 1], dataset.spec.cameras)
    total = len(first) + len(second)
    places = [(first, 0), (first, len(first) - 1), (second, 0), (second, len(second) - 1)]
    rows = [0, len(first) - 1, len(first), total - 1]
    found = lerobot("read", dataset=root, rows=rows, out=tmp_path / "rows")
    assert found == {"episodes": 2, "frames": total, "fps": dataset.spec.fps}
    theirs = np.load(tmp_path / "rows.npz")
    assert theirs["task"].tolist() == [episode.instruction for episode, _ in places]
    assert theirs["next.success"].tolist() == [False, True, False, True]
    np.testing.assert_array_equal(theirs["action"], [e.actions[t] for e, t in places])
    np.testing.assert_array_equal(theirs["observation.state"], [e.states[t] for e, t in places])
    for view, camera in enumerate(dataset.spec.cameras):
        levels = 255 * theirs[CAMERA_PREFIX + camera].transpose(0, 2, 3, 1)
        ours = [episode.frames[step, view] for episode, step in places]
        np.testing.assert_allclose(levels, ours, atol=3 if frames == "video" else 1e-3)


@pytest.mark.parametrize("size", [(30, 45), (28, 28), (13, 9)])
def test_relative_actions_and_renamed_cameras_act_alike(both, base, size):
    agree(*both(base, size=size))


def test_cameras_of_different_shapes_act_alike(both, base):
    agree(*both(base, size=(30, 45), wrist_size=(45, 20)))


@pytest.mark.parametrize(
    ("state", "action", "settings"),
    [
        ("MEAN_STD", "MIN_MAX", {"chunk_size": 4, "n_action_steps": 4, "tokenizer_max_length": 50}),
        ("MIN_MAX", "MEAN_STD", RELATIVE | {"relative_exclude_joints": []}),
        ("QUANTILE10", "IDENTITY", RELATIVE | {"relative_exclude_joints": ["WRIST", "grip"]}),
        ("IDENTITY", "QUANTILE10", RELATIVE),
    ],
)
def test_every_normalisation_acts_alike(both, create, state, action, settings):
    agree(*both(create(settings, state, action)))


def test_an_adapter_acts_alike(both, base, adapted):
    ours, theirs = both(adapted)
    agree(ours, theirs)
    assert np.abs(theirs - both(base)[1]).max() > 100 * TOLERANCE


@pytest.fixture(scope="module")
def world(oneiro, arm, tmp_path_factory):
    out = tmp_path_factory.mktemp("arm_world") / "world"
    oneiro("fit", "world", arm, "--out", out, "--state", *TINY_WORLD)
    oneiro("keyframes", arm, "--out", out / "starts")
    return out


@pytest.mark.parametrize(("start", "flags"), [("base", OTHERWISE), ("adapted", ())])
def test_a_trained_export_gives_our_actions_there(
    oneiro, both, world, request, tmp_path, monkeypatch, start, flags
):
    pay_now_and_then(monkeypatch.setattr)
    source, run, out = request.getfixturevalue(start), tmp_path / "run", tmp_path / "out"
    oneiro(
        "train", "--policy", source, "--world", world, "--out", run, "--iterations", 1,
        "--grpo.groups", 2, "--grpo.group-size", 4, "--grpo.rate", 1e-2, "--eval.episodes", 2,
        "--device", "cpu", *flags,
    )  # fmt: skip
    assert oneiro("export", run, "--out", out)["changed_tensors"] > 0
    moved = out.rename(tmp_path / "moved")
    ours, theirs = both(run / "policy", moved)
    agree(ours, theirs)
    if not flags:
        assert np.abs(ours - both(source)[0]).max() > 100 * TOLERANCE


def read_alike(lerobot, root):
    """Asserts that. Returns the recording that each episode's actions are from."""
    dataset = Dataset(root)
    episodes = list(dataset.stream(range(len(dataset))))
    out = root.with_suffix(".npz")
    found = lerobot("read", dataset=root, rows=list(range(dataset.frames)), out=out)
    assert (found["episodes"], found["frames"]) == (len(dataset), dataset.frames)
    theirs, frames = np.load(out), np.concatenate([episode.frames for episode in episodes])
    for view, key in enumerate(dataset.camera_keys.values()):
        np.testing.assert_allclose(frames[:, view], theirs[key].transpose(0, 2, 3, 1) * 255, atol=2)
    np.testing.assert_array_equal(np.concatenate([e.actions for e in episodes]), theirs["action"])
    assert [e.instruction for e in episodes for _ in e.actions] == theirs["task"].tolist()
    return [64 * episode.actions[0, 0] for episode in episodes]


@pytest.mark.parametrize("seed", range(2 * len(FAULTS)))
def test_an_edited_dataset_reads_as_in_lerobot_or_is_refused_for_its_fault(lerobot, tmp_path, seed):
    chance = np.random.default_rng(seed)
    data = edited_at_random(chance)
    read_alike(lerobot, data.save(tmp_path / "sound"))
    expected = spoil(data, list(FAULTS)[seed % len(FAULTS)], chance)
    with pytest.raises(OneiroError, match=expected):
        shown(data.save(tmp_path / "spoilt"))


def test_what_lerobots_own_tools_merge_and_delete_reads_alike(lerobot, tmp_path):
    parts = [recording(first, [5, 8, 6]).save(tmp_path / str(first)) for first in (0, 3)]
    lerobot("merge", datasets=parts, out=tmp_path / "merged")
    lerobot("delete", dataset=tmp_path / "merged", episodes=[1, 3], out=tmp_path / "fewer")
    for name, sources in (("merged", [0, 1, 2, 3, 4, 5]), ("fewer", [0, 2, 4, 5])):
        assert read_alike(lerobot, tmp_path / name) == sources


@pytest.mark.parametrize("fault", ["lost frame", "reset timestamps", "second task", "stale task"])
def test_the_tool_that_a_refusal_names_mends_the_dataset(lerobot, tmp_path, fault):
    data = recording(0, [5, 8, 6, 7])
    FAULTS[fault](data, 1)
    mended = root = data.save(tmp_path / "spoilt")
    with pytest.raises(OneiroError) as refusal:
        shown(root)
    if "modify_tasks" in str(refusal.value):
        lerobot("set_task", dataset=root, episode=1, task="wave")
    else:
        assert "delete_episodes" in str(refusal.value)
        lerobot("delete", dataset=root, episodes=[1], out=(mended := tmp_path / "mended"))
    assert read_alike(lerobot, mended)[-2:] == [2, 3]
