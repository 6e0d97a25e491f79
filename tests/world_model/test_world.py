"""Fitting a world, imagining in it, and loading it strictly."""

import json
import shutil
from dataclasses import replace

import av
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from scenes import REST, TINY_SIZES, TINY_WORLD, dot_episode, write_dataset

from oneiro.algorithms.fitting import stages
from oneiro.core.monitor import SILENT
from oneiro.data.starts import StartBatch, Starts
from oneiro.training.fit_loop import Schedule, fit
from oneiro.training.optimizers import orthogonalise
from oneiro.world_model.video.codecs.clips import ClipPool
from oneiro.world_model.video.codecs.config import LightConfig
from oneiro.world_model.video.codecs.light import LightCodec
from oneiro.world_model.video.config import SamplerConfig, SuccessRule
from oneiro.world_model.video.env import ImaginedEnv
from oneiro.world_model.video.imagination import Imagination
from oneiro.world_model.video.loading import load_world

CPU = torch.device("cpu")


@pytest.fixture
def world(dot_world):
    return load_world(dot_world, CPU).requires_grad_(False)


@pytest.fixture
def clip():
    return torch.tensor(dot_episode(3, 13).frames[None])


def test_each_camera_passes_through_the_codec_alone_and_the_dynamics_see_both(world, clip):
    other = clip.clone()
    other[:, :, 1] = 255 - other[:, :, 1]
    latents = [world.encode(frames) for frames in (clip, other)]
    assert latents[0].shape == (1, 8, 4, 8, 4)
    assert torch.equal(latents[0][..., :4, :], latents[1][..., :4, :])
    actions, noise = torch.zeros(1, 13, 2), torch.zeros(1, 8, 2, 8, 4)
    first, second = (world.generate(z[:, :, :2], actions, noise)[:, :, 2:, :4] for z in latents)
    assert not torch.equal(first, second)


@pytest.mark.parametrize("last", [1, 3, 8])
def test_decoding_only_the_last_frames_gives_the_same_frames(world, clip, last):
    latents = world.encode(clip)
    difference = world.decode(latents, last).int() - world.decode(latents, 13)[:, -last:].int()
    assert difference.abs().max() <= 1


def test_a_row_imagines_the_same_whether_or_not_others_are_dropped(world, dot_world):
    world.config = replace(world.config, sampler=SamplerConfig(steps=4, shift=1))  # Noise matters.
    starts, actions = Starts(dot_world / "starts").take([0]), torch.zeros(4, 8, 2)
    results = []
    for kept in (np.arange(4), np.array([1, 3])):
        imagination = Imagination(world)
        imagination.begin(starts, group_size=4, seed=1)
        imagination.advance(actions, 1)
        imagination.keep(kept)
        results.append(imagination.advance(actions[kept], 1)[0])
    torch.testing.assert_close(results[1], results[0][[1, 3]], atol=1e-6, rtol=0)
    assert (results[0][1] - results[0][3]).abs().max() > 1e-5


def scripted_env(world, probabilities):
    """Four rows from step 0 whose head gives the [4, T] `probabilities`."""
    imagination, script = (
        Imagination(world),
        iter(torch.tensor(probabilities).float().split(8, dim=1)),
    )
    advance = imagination.advance
    imagination.advance = lambda *given: advance(*given)._replace(
        success=next(script)[imagination.rows]
    )
    return ImaginedEnv(imagination, SuccessRule())


def test_success_must_last_and_may_do_so_across_chunks(world):
    script = np.zeros((4, 24))
    script[0, 3:5] = script[1, 3] = script[1, 5] = script[2, 7:9] = 1
    env = scripted_env(world, script)
    seen = env.reset(StartBatch.at(dot_episode(0, 24), 0, REST), group_size=4)
    rows, paid = [], []
    while len(seen.rows):
        rows.append(seen.rows.tolist())
        step = env.step(torch.zeros(len(seen.rows), 8, 2))
        paid += [
            (seen.rows[row], 8 * len(rows) - 8 + k) for row, k in step.reward.nonzero().tolist()
        ]
        seen = step.observation
    assert rows == [[0, 1, 2, 3], [1, 2, 3], [1, 3]]
    assert paid == [(0, 4), (2, 8)]


def test_a_keyframe_has_only_the_steps_that_were_left(world):
    script = np.zeros((2, 8))
    script[0, 2:], script[1, 3:] = 1, 1
    env = scripted_env(world, script)
    env.reset(StartBatch.at(dot_episode(0, 24), 20, REST), group_size=2)
    step = env.step(torch.zeros(2, 8, 2))
    assert step.done.all()
    assert step.reward.sum(dim=1).tolist() == [1, 0]


def test_the_head_reads_the_instruction(oneiro, dot_world, dots, tmp_path):
    np.save(tmp_path / "a.npy", np.zeros((3, 2)))
    flags = "imagine", dot_world, "--start", dots, "--actions", tmp_path / "a.npy", "--overwrite"
    scores = {
        oneiro(*flags, "--out", tmp_path / "o.npz", *instruction)["imagined_success"]
        for instruction in ((), ("--instruction", "Push the dot."), ("--instruction", "stay"))
    }
    assert len(scores) == 2


def test_imagine_writes_a_video_of_every_action(oneiro, dot_world, tmp_path):
    np.save(tmp_path / "a.npy", np.zeros((11, 2), int))
    files = "--start", dot_world / "starts", "--actions", tmp_path / "a.npy"
    oneiro("imagine", dot_world, *files, "--out", tmp_path / "dream.MP4")
    with av.open(str(tmp_path / "dream.MP4")) as video:
        assert [(f.height, f.width) for f in video.decode(video=0)] == [(32, 16)] * 11


@pytest.mark.parametrize(
    ("actions", "expected"),
    [
        (np.zeros((4, 7)), "T x 2"),
        (np.zeros((0, 2)), "0 actions"),
        (np.array([[0, 0], [np.inf, 0]]), "action 1"),
        (np.array([{"a": 1}]), "it is pickled"),
    ],
)
def test_imagine_refuses_bad_actions(oneiro, dot_world, tmp_path, actions, expected):
    np.save(tmp_path / "a.npy", actions)
    files = "--start", dot_world / "starts", "--actions", tmp_path / "a.npy"
    message = oneiro.refuses("imagine", dot_world, *files, "--out", tmp_path / "o.npz")
    assert "a.npy" in message
    assert expected in message


DAMAGE = {
    "is missing": lambda tensors: tensors.pop("text.bias"),
    "is surplus": lambda tensors: tensors.update(extra=torch.zeros(1)),
    "is [3], not [8]": lambda tensors: tensors.update({"text.bias": torch.zeros(3)}),
    "holds NaN": lambda tensors: tensors["text.bias"].fill_(torch.nan),
}


@pytest.mark.parametrize("fault", DAMAGE)
def test_loading_is_strict(oneiro, dot_world, tmp_path, fault):
    path = shutil.copytree(dot_world, tmp_path / "world") / "head.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    DAMAGE[fault](tensors)
    save_file(tensors, path)
    message = oneiro.refuses("inspect", tmp_path / "world")
    assert str(path) in message
    assert fault in message


def test_a_truncated_or_newer_world_is_refused(oneiro, dot_world, tmp_path):
    folder = shutil.copytree(dot_world, tmp_path / "world")
    weights, config = folder / "codec.safetensors", folder / "world.json"
    weights.write_bytes(weights.read_bytes()[:-10])
    assert f"{weights} is damaged or incomplete" in oneiro.refuses("inspect", folder)
    config.write_text(json.dumps(json.loads(config.read_text()) | {"format_version": 99}))
    assert "Upgrade Oneiro" in oneiro.refuses("inspect", folder)


@pytest.mark.parametrize(("success_at", "expected"), [(9, "Failures"), (None, "Successes")])
def test_fitting_needs_both_outcomes(oneiro, tmp_path, success_at, expected):
    data = write_dataset(
        tmp_path / "d", [dot_episode(n, 12, success_at=success_at) for n in range(3)]
    )
    assert f"{expected} are missing" in oneiro.refuses(
        "fit", "world", data, "--out", tmp_path / "w"
    )


@pytest.mark.slow
def test_fitting_reads_a_dataset_that_lerobot_wrote(oneiro, golden, tmp_path):
    oneiro("fit", "world", golden / "lerobot/v30_video", "--out", tmp_path / "w", *TINY_WORLD)
    found = oneiro("inspect", tmp_path / "w")
    assert (found["cameras"], found["action_dim"]) == (["image", "wrist_image"], 7)


@pytest.mark.slow
def test_minutes_end_a_fit_that_has_steps_left(oneiro, dots, tmp_path):
    endless = "--dynamics-fit.steps", 10**9, "--minutes", 0.02
    found = oneiro("fit", "world", dots, "--out", tmp_path / "w", *TINY_SIZES, *endless)
    assert 0 < found["dynamics"]["steps"] < 10**9
    assert (found["episodes"], found["held_out"]["failures"]) == (16, 2)


@pytest.mark.slow
def test_init_keeps_the_codec_and_trains_the_rest(oneiro, dots, dot_world, tmp_path):
    oneiro("fit", "world", dots, "--out", tmp_path / "w", "--init", dot_world, *TINY_WORLD)
    same = {
        path.stem: path.read_bytes() == (tmp_path / "w" / path.name).read_bytes()
        for path in dot_world.glob("*.safetensors")
    }
    assert [name for name, kept in same.items() if kept] == ["codec"]
    assert len(same) == 5


@pytest.mark.slow
def test_an_interrupted_fit_resumes_without_repeating_a_stage(
    oneiro, dots, dot_world, tmp_path, monkeypatch
):
    def interrupt(*_, **__):
        raise KeyboardInterrupt

    flags = "fit", "world", dots, "--out", tmp_path / "w", *TINY_WORLD
    with monkeypatch.context() as patch:
        patch.setattr(stages, "reward_model_loss", interrupt)
        assert oneiro.call(*flags) == 130
    assert "--resume" in oneiro.refuses(*flags)
    assert "seed: 0 against 1" in oneiro.refuses(*flags, "--resume", "--seed", 1)
    monkeypatch.setattr(stages, "dynamics_loss", lambda *_: interrupt)
    oneiro(*flags, "--resume")
    name = "dynamics.safetensors"
    assert (tmp_path / "w" / name).read_bytes() == (dot_world / name).read_bytes()
    assert [path.name for path in tmp_path.iterdir()] == ["w"]


@pytest.mark.slow
def test_the_light_codec_can_be_fitted_to_another_codecs_latents():
    torch.manual_seed(0)
    episodes = [dot_episode(0, 12, push_at=n, counted=False) for n in range(8)]
    pool = ClipPool(episodes, CPU)
    teacher, student = (LightCodec(LightConfig(8, 4, (w,), (w,)), 16, 16) for w in (48, 32))
    fit("teacher", teacher, teacher.loss(pool, 16), Schedule(200, 3e-3), SILENT)
    frozen = {name: tensor.clone() for name, tensor in teacher.state_dict().items()}
    fit(
        "student",
        student,
        student.loss(ClipPool(episodes, CPU, teacher), 16),
        Schedule(300, 5e-3),
        SILENT,
    )
    clips = pool.draw(32)
    with torch.no_grad():
        latents = teacher.encode(clips)
        assert (student.encode(clips) - latents).square().mean() < 0.02 * latents.square().mean()
        assert (student.decode(latents, 4).float() - clips[:, 1:]).abs().mean() < 8
    torch.testing.assert_close(teacher.state_dict(), frozen, atol=0, rtol=0)


@pytest.mark.parametrize("shape", [(3, 32, 96), (2, 96, 32)])
def test_orthogonalising_evens_the_singular_values_and_keeps_the_directions(shape):
    matrices = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    left, _, right = torch.linalg.svd(matrices, full_matrices=False)
    in_their_basis = left.mT @ orthogonalise(matrices) @ right.mT
    values = in_their_basis.diagonal(dim1=1, dim2=2)
    assert 0.65 < values.min() <= values.max() < 1.25
    torch.testing.assert_close(in_their_basis, torch.diag_embed(values), atol=1e-4, rtol=0)


@pytest.mark.slow
def test_refitting_keeps_the_starts_and_spares_a_users_files(oneiro, dots, dot_world, tmp_path):
    out = shutil.copytree(dot_world, tmp_path / "world")
    flags = "fit", "world", dots, "--out", out, *TINY_WORLD
    assert "episodes: 20 against 40" in oneiro.refuses(*flags[:3], *flags[2:], "--resume")
    (out / "notes.txt").write_text("mine")
    oneiro(*flags, "--overwrite", "--seed", 1)
    assert (out / "notes.txt").read_text() == "mine"
    assert oneiro("inspect", out)["starts"] == oneiro("inspect", dot_world)["starts"]
