"""A decoder that learns to draw for the built-in policy."""

import pytest
import torch
from scenes import TINY_SIZES, dot_episode, make_policy

from oneiro.backend.inputs import from_pixels
from oneiro.backend.weights import CPU
from oneiro.core.monitor import SILENT
from oneiro.fitting import matching
from oneiro.fitting.codec import ClipPool
from oneiro.training.fit_loop import Schedule, fit
from oneiro.workflows.improve import round as rounds
from oneiro.world.codecs.points import PointCodec
from oneiro.world.config import PointsConfig
from oneiro.world.loading import load_world

EPISODE = dot_episode(0, 12, counted=False)


def keypoints_missed(steps):
    """By a decoder too narrow to draw every pixel."""
    policy, pool = make_policy().requires_grad_(False), ClipPool([EPISODE], CPU)
    codec = PointCodec(PointsConfig(4, 8, 4), 16, 16)
    codec.encoder.requires_grad_(False)
    loss = matching.matching_loss(codec, pool, policy, [1], 8)
    fit("decoder", codec, loss, Schedule(steps, 2e-2), SILENT)
    (eye,), frames = policy.eyes, torch.tensor(EPISODE.frames[:, 1])
    drawn = codec.draw(codec.find(frames)[0]).clamp(-1, 1)
    return (eye(drawn) - eye(from_pixels(frames))).abs().mean().item()


@pytest.mark.parametrize("view", [0, 1])
def test_clips_can_be_drawn_from_one_camera(view):
    frames = ClipPool([EPISODE], CPU).draw(32, 1, view)[:, 0]
    assert (frames[:, 9 + 4 * view] == 255).any(dim=2).any(dim=1).all()
    assert not frames[:, 13 - 4 * view].any()


def test_keypoints_come_nearer_than_by_pixels_alone(monkeypatch):
    matched = keypoints_missed(40)
    monkeypatch.setattr(matching, "KEYPOINT_WEIGHT", 0)
    assert matched < 0.7 * keypoints_missed(40)


@pytest.mark.slow
def test_only_the_decoder_learns(oneiro, dots, dot_world, tmp_path):
    make_policy().save(tmp_path / "policy")
    steps = "--match-fit.steps", 2, "--dynamics-fit.steps", 1, "--head-fit.steps", 1
    flags = *TINY_SIZES, *steps, "--match-policy", tmp_path / "policy", "--videos", 0
    oneiro("fit", "world", dots, "--init", dot_world, *flags, "--out", tmp_path / "world")
    old, new = (load_world(folder, CPU).codec for folder in (dot_world, tmp_path / "world"))
    clip = torch.tensor(EPISODE.frames[None, :9, 0])
    assert torch.equal(latents := new.encode(clip), old.encode(clip))
    assert not torch.equal(new.decode(latents, 8), old.decode(latents, 8))


@pytest.mark.parametrize(
    ("flags", "expected"),
    [(("--cameras", "left"), "right"), (("--robot.size", 32, 32), "the robot's own size")],
)
def test_a_policy_that_could_not_look_at_the_frames_is_refused(
    oneiro, dots, tmp_path, flags, expected
):
    make_policy().save(tmp_path / "policy")
    line = "fit", "world", dots, *TINY_SIZES, "--match-policy", tmp_path / "policy", *flags
    assert expected in oneiro.refuses(*line, "--out", tmp_path / "world")


def test_a_round_fits_its_world_for_the_clone_that_it_will_train(oneiro, tmp_path, monkeypatch):
    pytest.importorskip("mujoco", reason="needs the MuJoCo simulator")
    fitted = []
    monkeypatch.setattr(rounds.RoundRunner, "_collect", lambda _: 0)
    monkeypatch.setattr(rounds.RoundRunner, "_clone", lambda _: True)
    monkeypatch.setattr(rounds.RoundRunner, "play", lambda self: self._learn())
    monkeypatch.setattr(rounds, "fit_world", lambda _, given, *__, **___: fitted.append(given))
    oneiro("improve", "tabletop", "--rounds", 1, "--match-policy", "--out", tmp_path / "run")
    assert [given.match_policy for given in fitted] == [tmp_path / "run/rounds/1/clone"]
