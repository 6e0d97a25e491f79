"""Which starts `train` draws, and when the gap to real episodes stops it."""

import numpy as np
import pytest
from paying import pays_pushing
from scenes import DOT_ENV

from oneiro.algorithms.grpo import plan, trainer
from oneiro.algorithms.grpo.defences import gap_growth
from oneiro.algorithms.grpo.worker import Worker
from oneiro.data.starts import Starts
from oneiro.runs.folder import RunFolder


@pytest.fixture
def drawn(monkeypatch):
    """The starts of each iteration."""
    found, roll_out = [], Worker.roll_out

    def watched(self, take, chosen, *rest):
        found.append(chosen.tolist())
        return roll_out(self, take, chosen, *rest)

    monkeypatch.setattr(Worker, "roll_out", watched)
    return found


@pytest.mark.slow
def test_keyframes_that_pay_for_holding_still_are_never_drawn(
    oneiro, train, head, drawn, dot_world, tmp_path
):
    def rule(rows, actions):
        still = (actions[:, :, 0] == 0).all(dim=1).numpy()
        return np.where(still, rows % 2 == 0, pays_pushing(rows, actions))

    head(rule)
    keyframes = Starts(dot_world / "starts").keyframes.tolist()
    flags = *train, "--keyframe-share", 1, "--iterations", 6
    oneiro(*flags, "--out", tmp_path / "run")
    assert f"Dropping {len(keyframes[::2])} of {len(keyframes)} keyframes" in oneiro.err
    assert set(np.ravel(drawn)) <= set(keyframes[1::2])
    oneiro(*flags, "--out", tmp_path / "all", "--no-drop-decided")
    assert set(np.ravel(drawn)) & set(keyframes[::2])


def look(imagined, measured, episodes=200):
    scores = {"imagined/success": imagined, "measured/success": measured}
    return scores | {"imagined/episodes": episodes, "measured/episodes": episodes}


@pytest.mark.parametrize(
    ("looks", "growth"),
    [
        ([look(0.9, 0.3)], 0),
        ([look(0.5, 0.4), look(0.9, 0.5)], 0.3),
        ([look(0.2, 0.4), look(0.8, 0.55)], 0.25),
        ([look(0.7, 0.4), look(0.9, 0.7)], 0),
        ([look(0.5, 0.5, 8), look(0.75, 0.25, 8)], 0),
    ],
)
def test_the_growth_of_the_gap(looks, growth):
    assert gap_growth(looks) == pytest.approx(growth)


@pytest.mark.slow
def test_a_growing_gap_stops_the_run_until_it_is_allowed(
    oneiro, train, head, tmp_path, monkeypatch
):
    head(pays_pushing)
    scores = iter([(0.4, 0.4), (0.6, 0.5), (0.8, 0.45), (0.9, 0.4)])
    monkeypatch.setattr(plan, "find_env", lambda _: DOT_ENV)
    monkeypatch.setattr(trainer, "evaluate_periodically", lambda *_: look(*next(scores)))
    run = RunFolder(tmp_path / "run")
    flags = "--eval.env", "dots", "--eval.every", 1, "--iterations", 3, "--workers", 1
    for _ in range(2):
        assert oneiro(*train, *flags, "--out", run.path, "--resume")["iterations"] == 2
        assert "grown by 35 points. Measured success was highest after 1 iter" in oneiro.err
    assert oneiro("train", "--out", run.path, "--resume", "--eval.stop-gap", 1)["iterations"] == 3
