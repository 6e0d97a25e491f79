"""A real robot's rate, frame sizes, absolute targets and long chunks, from dataset to policy."""

import json
import shlex
import shutil
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from scenes import (
    SPEC,
    TINY_WORLD,
    counters,
    dot_episode,
    make_policy,
    relabel,
    stored,
    write_dataset,
)

from oneiro.algorithms.fitting import cloning, imitation
from oneiro.backend.weights import CPU
from oneiro.core.errors import OneiroError
from oneiro.core.spec import ActionSpec, Padded
from oneiro.core.vla import NO_OPTIONS
from oneiro.data import layout
from oneiro.data.corpus import Corpus
from oneiro.data.dataset import Dataset
from oneiro.data.framing import shared_frame
from oneiro.data.media import encode_png
from oneiro.data.proposal import propose, world_size
from oneiro.data.starts import Starts
from oneiro.data.timing import first_pose, frame_actions, thinned
from oneiro.policies.loading import open_policy
from oneiro.policies.pictures import letterboxed
from oneiro.rollout.pairing import pair_with_world
from oneiro.world_model.video.config import SuccessRule
from oneiro.world_model.video.env import ImaginedEnv
from oneiro.world_model.video.imagination import Imagination
from oneiro.world_model.video.loading import load_world, read_world_config
from oneiro.world_model.video.robot import mean_actions

JOINTS = ("pan.pos", "gripper.pos")
TARGETS = ActionSpec(JOINTS, ("absolute",) * 2, (0.0, 0.0), (0.0, 0.0), (100.0, 100.0))
ARM = replace(SPEC, height=32, width=48, fps=30.0, action=TARGETS, state=JOINTS, cost_channels=())
LENGTH, TASKS = 40, ("push the dot", "pull the dot")
ROBOT = "--robot.stride 3 --robot.size 16 16 --robot.actions absolute --robot.chunk 36"


def arm_episode(number):
    """Its joints follow their targets a step late, from a pose of its own."""
    episode = dot_episode(number, LENGTH)
    poses = 40 + number + np.random.default_rng(number).uniform(-1, 2, (LENGTH + 1, 2)).cumsum(0)
    return replace(
        episode,
        instruction=TASKS[number % 2],
        frames=episode.frames.repeat(2, axis=2).repeat(3, axis=3),
        states=poses[:-1].astype(np.float32),
        actions=poses[1:].astype(np.float32),
        violations=episode.violations[:, :0],
    )


def recorded(root, episodes, spec=ARM, video=False):
    """As LeRobot leaves it, with a file of outcomes."""
    relabel(write_dataset(root, episodes, video, spec))
    (root / layout.ORIGIN).unlink()
    (root / layout.FLAGS).write_text(
        "".join(f"{n},{int(n % 4 < 2)}\n" for n in range(len(episodes)))
    )
    return root


def edited(source, root, change):
    info = json.loads((shutil.copytree(source, root) / layout.INFO).read_text())
    change(info)
    (root / layout.INFO).write_text(json.dumps(info))
    return root


@pytest.fixture(scope="module")
def arm(tmp_path_factory):
    return recorded(tmp_path_factory.mktemp("arm") / "data", [arm_episode(n) for n in range(20)])


@pytest.fixture(scope="module")
def world(oneiro, arm, tmp_path_factory):
    out = tmp_path_factory.mktemp("arm_world") / "world"
    oneiro("fit", "world", arm, "--out", out, "--videos", 0, *ROBOT.split(), *TINY_WORLD)
    oneiro("keyframes", arm, "--out", out / "starts", "--workers", 1)
    return out


@pytest.fixture
def policy(world, tmp_path):
    make_policy(chunk=50, **vars(read_world_config(world).spec.robot)).save(tmp_path / "policy")
    return tmp_path / "policy"


@pytest.mark.parametrize("seed", range(20))
def test_thinning_loses_no_event_and_agrees_with_imagination(seed):
    random = np.random.default_rng(seed)
    stride, length = map(int, random.integers([2, 1], [7, 30]))
    at, bump = map(int, random.integers(length, size=2))
    episode = dot_episode(0, length, bump_at=bump)
    actions = random.normal(size=(length, 2)).astype(np.float32)
    episode = replace(episode, actions=actions, success=np.arange(length) == at)
    seen = thinned(episode, stride, SPEC.action)
    np.testing.assert_array_equal(seen.states, episode.states[::stride])
    assert np.flatnonzero(seen.success).tolist() == [at // stride]
    assert np.flatnonzero(seen.violations).tolist() == [bump // stride]
    np.testing.assert_allclose(stride * seen.actions[:, 0].sum(), actions[:, 0].sum(), atol=1e-5)
    whole = torch.from_numpy(actions[None, : length // stride * stride])
    live = mean_actions(whole, stride)[0]
    np.testing.assert_allclose(live, seen.actions[: length // stride], atol=1e-6)


def test_a_last_short_group_of_actions_is_filled_by_holding_still():
    actions = np.array([[3, 1], [3, 2], [3, 6], [3, 5]], np.float32)
    assert frame_actions(actions, 3, SPEC.action).tolist() == [[3, 3], [1, 5]]


def test_the_first_pose_is_the_state_unless_that_is_unnamed_or_in_other_units():
    episode = arm_episode(0)
    (pan, gripper), first = episode.states[0], episode.actions[0]
    assert first_pose(episode, TARGETS, ("Gripper.pos", "pan.pos")).tolist() == [gripper, pan]
    assert first_pose(episode, TARGETS, ("a", "gripper.pos")).tolist() == [first[0], gripper]
    radians = replace(episode, states=np.radians(episode.states))
    assert first_pose(radians, TARGETS, JOINTS).tolist() == first.tolist()
    mixed = replace(TARGETS, kinds=("delta", "absolute"))
    assert first_pose(episode, mixed, JOINTS).tolist() == [0, gripper]


@pytest.mark.parametrize(
    ("size", "expected"),
    [((480, 640), (192, 256)), ((640, 480), (256, 192)), ((720, 1280), (160, 288)),
     ((512, 512), (256, 256)), ((48, 64), (48, 64)), ((84, 84), (80, 80))],
)  # fmt: skip
def test_proposed_sizes(size, expected):
    assert world_size(*size) == expected


@pytest.mark.slow
def test_inspect_proposes_flags_and_tells_targets_from_deltas(oneiro, arm, dots, tmp_path):
    flags = "--robot.stride 3 --robot.actions absolute --robot.chunk 48"
    assert oneiro.call("inspect", arm, "--workers", 1) == 0
    assert f"    {flags}\n" in oneiro.out
    assert propose(Dataset(dots)) == {}

    def with_a_delta(episode):
        return replace(episode, actions=episode.actions - episode.states * [1, 0])

    episodes = [with_a_delta(arm_episode(n)) for n in range(4)]
    mixed = recorded(tmp_path / "mixed", episodes, replace(ARM, fps=10.0))
    assert propose(Dataset(mixed)) == {"actions": ["delta", "absolute"]}


@pytest.mark.slow
def test_a_world_learns_from_every_third_frame_and_from_the_pose_held(arm, world):
    loaded, raw = load_world(world, CPU), arm_episode(5)
    corpus = Corpus.of_world([arm], loaded.config.spec, "it")
    (episode,) = corpus.stream([5])
    assert episode.frames.shape == (14, 2, 16, 16, 3) == (corpus.entries[5].length, 2, 16, 16, 3)
    assert [counters(frame[0])[1] for frame in episode.frames[:4]] == pytest.approx(
        [0, 3, 6, 9], abs=1
    )
    assert episode.success[-4:].all()
    assert not episode.success[:-5].any()
    assert [n for n, entry in enumerate(corpus.entries) if entry.held_out] == [18, 19]

    windows = stored(loaded, [episode]).windows(torch.tensor([0, 0]), torch.tensor([0, 12]))
    np.testing.assert_allclose(windows.actions[0, 1:5], [raw.states[0]] * 4)
    np.testing.assert_allclose(windows.actions[0, 5], raw.actions[:3].mean(axis=0), rtol=1e-6)
    np.testing.assert_allclose(windows.actions[1, -1], raw.actions[-1], rtol=1e-6)
    starts = Starts(world / "starts")
    start = starts.take([n for n in starts.initial if starts.moments[n].episode == 5])
    np.testing.assert_allclose(start.actions[0], windows.actions[0, 1:5])
    np.testing.assert_array_equal(start.frames[0, -1], episode.frames[0])


@pytest.mark.slow
def test_a_long_chunk_is_the_worlds_chunks_in_turn_at_the_robots_rate_and_size(world, head):
    loaded, starts = load_world(world, CPU), Starts(world / "starts")
    start = starts.take(starts.initial[:2])
    actions = 40 + 20 * torch.rand(2, 36, 2, generator=torch.Generator().manual_seed(0))
    by_hand, means = Imagination(loaded), actions.unflatten(1, (12, 3)).mean(dim=2)
    by_hand.begin(start, 1, 0)
    by_hand.advance(means[:, :8], 1)
    expected = by_hand.advance(means[:, 8:], 1)

    head(lambda rows, _: rows == 0)
    env = ImaginedEnv(Imagination(loaded), SuccessRule())
    assert env.reset(start).frames.shape == (2, 2, 32, 48, 3)
    step = env.step(actions)
    assert step.reward.nonzero().tolist() == [[0, 5]]  # With the second frame, after six actions.
    torch.testing.assert_close(step.observation.state, expected.state[1:])
    shrunk = step.observation.frames[0].float().view(2, 16, 2, 16, 3, 3).mean(dim=(2, 4))
    np.testing.assert_allclose(
        shrunk.mean(dim=(1, 2)), expected.frames[1, 0].float().mean(dim=(1, 2)), atol=1
    )
    assert step.done.tolist() == [True, False]
    assert env.step(actions[1:]).done.all()  # Its 40 steps are over.


@pytest.mark.slow
def test_later_commands_follow_the_world(oneiro, arm, world, policy, tmp_path, head):
    chunks = []
    head(lambda rows, actions: chunks.append(actions.shape[1]) or rows % 2)
    small = "--grpo.groups", 2, "--grpo.group-size", 2, "--eval.episodes", 2, "--iterations", 1
    oneiro("train", "--policy", policy, "--world", world, *small, "--out", tmp_path / "run",
           "--keyframe-share", 0)  # fmt: skip
    assert set(chunks) == {12}
    assert open_policy(tmp_path / "run/policy").config.spec == open_policy(policy).config.spec
    chunks.clear()
    oneiro("eval", "--world", world, "--policy", policy, "--episodes", 2)
    assert set(chunks) == {12}
    audited = oneiro("audit", shutil.copytree(world, tmp_path / "world"), arm, "--workers", 1)
    assert (audited["episodes"], audited["picture_error"][-1]["steps"]) == (2, 16)


@pytest.mark.slow
def test_imagine_and_a_refit_keep_the_settings(oneiro, arm, world, tmp_path):
    np.save(tmp_path / "actions.npy", arm_episode(0).actions)
    given = "--start", arm, "--actions", tmp_path / "actions.npy", "--out", tmp_path / "out.npz"
    assert oneiro("imagine", world, *given)["frames"] == 14
    oneiro(
        "fit", "world", arm, "--init", world, "--out", tmp_path / "next", "--videos", 0, *TINY_WORLD
    )
    old, new = map(read_world_config, (world, tmp_path / "next"))
    assert (new.spec, new.robot_chunk, new.fit["new_actions"]) == (old.spec, 36, False)


@pytest.mark.slow
def test_another_robots_world_is_a_beginning_only_with_robot_settings(
    oneiro, arm, world, dot_world, tmp_path
):
    fit = "fit", "world", arm, "--init", dot_world, "--out", tmp_path / "next", *TINY_WORLD
    assert "10 fps, not 30 fps" in oneiro.refuses(*fit)
    assert "that --robot.size" in oneiro.refuses(*fit, "--robot.stride", 3)
    found = oneiro(*fit, *ROBOT.split(), "--train-codec", "--videos", 0)
    assert (found["new_actions"], found["codec"]["steps"]) == (True, 3)
    assert read_world_config(tmp_path / "next").spec == read_world_config(world).spec


@pytest.mark.slow
def test_what_a_call_runs_is_whole_blocks_and_a_difference_is_named(world, policy):
    config = read_world_config(world)

    def paired(chunk, most=None):
        return pair_with_world(policy, NO_OPTIONS, replace(config, robot_chunk=chunk), "it", most)

    assert [paired(chunk)[1:] for chunk in (None, 48)] == [(24, ()), (48, ())]
    assert paired(50).steps == paired(100).steps == 48
    assert "run 48 too" in paired(50).warnings[0]
    with pytest.raises(OneiroError, match="at least 12"):
        paired(48, most=11)


@pytest.mark.slow
def test_starts_that_were_mined_for_no_world_are_refused(oneiro, arm, world, policy, tmp_path):
    mine = "keyframes", arm, "--workers", 1, "--keyframes", 0, "--out", tmp_path / "starts"
    train = "train", "--policy", policy, "--world", world, "--out", tmp_path / "run", "--dry-run"
    train += "--starts", tmp_path / "starts", "--keyframe-share", 0
    oneiro(*mine)
    assert "--world WORLD" in oneiro.refuses(*train)
    oneiro(*mine, "--world", world, "--overwrite")
    oneiro(*train)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--robot.stride 0", "stride"),
        ("--robot.size 16", "a height and a width"),
        ("--robot.size 20 20", "multiples of"),
        ("--robot.stride 3 --robot.chunk 8", "12 actions"),
        ("--robot.actions delta delta delta", "pan.pos, gripper.pos"),
    ],
)
def test_bad_settings_are_named(oneiro, arm, tmp_path, flags, cause):
    assert cause in oneiro.refuses(
        "fit", "world", arm, "--out", tmp_path / "w", *shlex.split(flags)
    )


@pytest.mark.slow
def test_cloning_recognises_targets_unless_told_otherwise(oneiro, arm, dots, tmp_path):
    clone = "fit", "policy", "--steps", 1, "--workers", 1, "--overwrite", "--out", tmp_path / "p"
    oneiro(*clone, arm)
    assert open_policy(tmp_path / "p").config.spec.action.kinds == TARGETS.kinds
    oneiro(*clone, arm, "--actions", "delta")
    assert open_policy(tmp_path / "p").config.spec.action.kinds == ("delta", "delta")
    assert "recorded as delta absolute" in oneiro.refuses(*clone, dots, "--actions", "absolute")


CAMERA = "observation.images.right"
DISAGREEMENTS = {
    "30 fps, not 25 fps": lambda info: info.update(fps=25),
    "needs the camera right": lambda info: info["features"].pop(CAMERA),
    "camera right have another shape": lambda info: info["features"][CAMERA].update(
        shape=[16, 48, 3]
    ),
    "names its actions gripper.pos, pan.pos": lambda info: info["features"]["action"][
        "names"
    ].reverse(),
}


@pytest.mark.slow
@pytest.mark.parametrize("cause", DISAGREEMENTS)
def test_a_dataset_that_disagrees_with_another_or_a_world_is_named(arm, world, tmp_path, cause):
    other = edited(arm, tmp_path / "other", DISAGREEMENTS[cause])
    with pytest.raises(OneiroError, match=cause):
        Corpus([arm, other], ())
    with pytest.raises(
        OneiroError, match=cause.replace("needs the camera right", "no camera 'right'")
    ):
        Corpus.of_world([other], read_world_config(world).spec, "it")


def test_a_camera_of_another_shape_gives_a_policy_the_same_letterbox(tmp_path):
    picture = np.full((36, 96, 3), 200, np.uint8)
    picture[:18, :48] = 90
    source = recorded(tmp_path / "source", [arm_episode(0)])
    root = edited(
        source, tmp_path / "wide", lambda i: i["features"][CAMERA].update(shape=[36, 96, 3])
    )
    (path,) = root.glob("data/*/*.parquet")
    rows = pq.read_table(path).drop_columns(CAMERA)
    pq.write_table(
        rows.append_column(CAMERA, pa.array([{"bytes": encode_png(picture)}] * LENGTH)), path
    )

    corpus = Corpus([root], ())
    frame = next(corpus.stream([0])).frames[0, 1]
    assert frame.shape == (64, 96, 3)
    np.testing.assert_array_equal(frame[corpus.spec.picture_of("right")], picture)
    np.testing.assert_array_equal(letterboxed(frame, 96, 96), letterboxed(picture, 96, 96))
    small = next(corpus.seen_as(corpus.spec.scaled_to(32, 48)).stream([0])).frames[0, 1]
    assert np.flatnonzero(small.any(axis=(1, 2))).tolist() == list(range(7, 25))


def test_cameras_of_one_shape_are_not_padded():
    sizes = {"wrist": (240, 320), "front": (480, 640)}
    assert shared_frame(sizes) == ((480, 640), ())
    assert shared_frame(sizes | {"top": (720, 1280)}) == ((960, 1280), (Padded("top", 720, 1280),))


def test_a_stride_reads_the_same_frames_from_video(tmp_path):
    pytest.importorskip("av")
    corpus = Corpus([recorded(tmp_path, [arm_episode(0)], video=True)], ())
    (seen,) = corpus.seen_as(replace(corpus.spec, frame_stride=3)).stream([0])
    np.testing.assert_array_equal(seen.frames, next(corpus.stream([0])).frames[::3])


@pytest.mark.slow
def test_a_pi05_runs_the_robots_chunk_in_the_world_and_its_student(
    oneiro, arm, world, tmp_path, head
):
    pytest.importorskip("sentencepiece", reason="needs the extra `vla`")
    pi05, student, frames = tmp_path / "pi05", tmp_path / "student", []
    size = "--vla-size.side", 16, "--vla-size.width", 8, "--vla-size.vision-width", 8
    oneiro(
        "fit", "policy", arm, "--architecture", "pi05", "--state", "--actions", "absolute", *size,
        "--vla-size.depth", 1, "--vla.horizon", 50, "--vla.flow-steps", 2, "--steps", 1,
        "--batch", 2, "--every", 20, "--workers", 1, "--out", pi05,
    )  # fmt: skip
    head(lambda rows, actions: frames.append(actions.shape[1]) or rows % 2)
    quick = "--dynamics-fit.steps", 2, "--head-fit.steps", 2, "--fidelity-groups", 1, "--workers", 1
    oneiro("distill", world, "--policy", pi05, "--rollouts", 8, *quick, "--out", student)
    taught, teacher = map(read_world_config, (student, world))
    assert (taught.spec, taught.robot_chunk) == (teacher.spec, 36)

    frames.clear()
    small = "--grpo.groups", 1, "--grpo.group-size", 2, "--eval.episodes", 2, "--iterations", 1
    oneiro("train", "--policy", pi05, "--world", student, *small, "--out", tmp_path / "run",
           "--keyframe-share", 0)  # fmt: skip
    trained = open_policy(tmp_path / "run/policy").config
    assert (set(frames), trained.chunk, trained.spec.height) == ({12}, 36, ARM.height)


def test_cloning_keeps_only_the_frames_that_it_learns_from(oneiro, arm, tmp_path, monkeypatch):
    kept = []

    def look(policy, episodes, every, *_):
        kept.append(imitation.examples_of(episodes, policy, every, CPU)["frames"])
        return SimpleNamespace(steps=0, seconds=0)

    monkeypatch.setattr(cloning, "imitate", look)
    monkeypatch.setattr(imitation, "MAX_FRAME_BYTES", 20 * 3 * ARM.pixels * 3)
    clone = "fit", "policy", arm, "--workers", 1, "--out", tmp_path / "policy"
    assert "Raise --every" in oneiro.refuses(*clone, "--every", 13)
    oneiro(*clone, "--every", 14)
    np.testing.assert_array_equal(kept[0][3:6], arm_episode(1).frames[::14])
