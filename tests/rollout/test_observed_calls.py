"""`collect --observe calls` and `--vary-noise`."""

import numpy as np
import pytest
from reaching import CHUNK, STEPS, Reach, write_base

from oneiro.data.dataset import Dataset

pytestmark = pytest.mark.usefixtures("reach")


@pytest.fixture
def record(oneiro, tmp_path):
    def record(name, *flags, episodes=3):
        given = "--policy", write_base(tmp_path / "base"), "--episodes", episodes, "--workers", 1
        oneiro("collect", "reach", *given, "--noise", 0.2, "--out", tmp_path / name, *flags)
        return list(Dataset(tmp_path / name).stream(range(episodes)))

    return record


@pytest.mark.parametrize("frames", ["png", "video"])
def test_rows_between_calls_repeat_what_the_policy_was_shown(record, monkeypatch, frames):
    whole, drawn, render = record("steps", "--frames", "png"), [], Reach.render
    monkeypatch.setattr(Reach, "render", lambda *given: drawn.append(1) or render(*given))
    held = record("calls", "--observe", "calls", "--frames", frames)
    assert len(drawn) == 3 * 2 * (STEPS // CHUNK + 1)
    calls = np.arange(STEPS) // CHUNK * CHUNK
    for sparse, full in zip(held, whole, strict=True):
        assert np.array_equal(sparse.actions, full.actions)
        assert np.array_equal(sparse.states, full.states[calls])
        error = np.abs(sparse.frames - full.frames[calls].astype(int)).mean()
        assert error <= (0 if frames == "png" else 2)


def test_nothing_takes_a_repeated_frame_for_a_new_one(oneiro, record, tmp_path):
    record("calls", "--observe", "calls")
    given = tmp_path / "calls", "--out", tmp_path / "out", "--workers", 1
    for command in (("fit", "policy", "--every", 1), ("fit", "world"), ("keyframes",)):
        assert "a new frame only every 2 steps" in oneiro.refuses(*command, *given)
    assert oneiro("fit", "policy", *given, "--steps", 1)["frames"] == 12
    again = "collect", "reach", "--policy", tmp_path / "base", "--noise", 0.2, "--workers", 1
    assert "observed_every" in oneiro.refuses(*again, "--out", tmp_path / "calls", "--resume")


def test_varied_noise_spares_a_delta_that_the_policy_never_moves(oneiro, tmp_path):
    given = "--policy", write_base(tmp_path / "base", drift=0.0), "--episodes", 3, "--workers", 1
    oneiro("collect", "reach", *given, "--noise", 0.2, "--vary-noise", "--out", tmp_path / "data")
    actions = np.concatenate([one.actions for one in Dataset(tmp_path / "data").stream(range(3))])
    assert actions.any(axis=0).tolist() == [False, True]


def test_varied_noise_leaves_some_episodes_nearly_alone(record):
    sizes = [
        np.array([np.sqrt(np.square(episode.actions).mean()) for episode in episodes])
        for episodes in (record("even", episodes=40), record("varied", "--vary-noise", episodes=40))
    ]
    assert sizes[0].min() > 0.06
    assert (sizes[1] < 0.04).sum() >= 4
    assert sizes[1].mean() == pytest.approx(sizes[0].mean() / 2, rel=0.25)
