"""A run's plan for a robot, and its sittings, without LeRobot."""

import json
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from places import ROOT
from toy_arm import Bench, write_inputs

from oneiro.core.errors import OneiroError
from oneiro.core.interfaces import Scene
from oneiro.evaluation.comparison.schedule import ScheduleSettings, plan_schedule
from oneiro.robot.agenda import Played, trials_are_over
from oneiro.robot.controller import Controller, load_players
from oneiro.robot.session import PLAYER, open_session
from oneiro.robot.spool import Spool

LINE = "improve", "arm.toml", "--out", "run", "--workers", 1
SESSION, ROUNDING = Path("run/session"), 1e-4


@pytest.fixture
def inputs(tiny_encoder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("oneiro.data.writer.dataset_statistics", lambda *_: {})  # Unread.
    write_inputs(tiny_encoder)


@pytest.mark.usefixtures("inputs")
def test_the_guides_recipe_states_its_hours_and_limits_and_checks_its_cameras(oneiro, tiny_encoder):
    recipe = (ROOT / "docs/real-arm.md").read_text().partition("```toml\n")[2].partition("```")[0]
    Path("arm.toml").write_text(recipe := f"encoder = {json.dumps(str(tiny_encoder))}\n{recipe}")
    assert "camera front has width 640 and height 480, not 32 and 32" in oneiro.refuses(*LINE)
    Path("arm.toml").write_text(recipe.replace("640", "32").replace("480", "32"))
    plan = oneiro(*LINE, "--dry-run")
    assert (sum(plan["recorded_episodes"]), plan["robot_minutes"]) == (200, 400 * 16 / 60)
    assert "up to 1.8 hours at the robot: 200 rollouts and at most 200 trials" in oneiro.err
    assert "x.pos: corrected by at most 2, kept from -9.6 to 10" in oneiro.err
    assert not Path("run").exists()


@pytest.mark.usefixtures("inputs")
def test_no_exploration_moves_a_target_past_the_limits(oneiro):
    oneiro(*LINE)
    session = open_session(SESSION)
    player, limits = load_players(session, SESSION, "cpu")[PLAYER], session.limits

    class Still:
        spec = player.base.spec

        def act(self, observation, noise):
            return np.zeros((1, 16, 2), np.float32)

    wild, reading = replace(player, base=Still(), exploration=1000), Bench("").observe()
    controllers = [Controller(wild, Scene(0, number), "") for number in range(10)]
    sent = np.array([[own.step(reading) for _ in range(40)] for own in controllers])
    assert np.abs(sent).max(axis=(0, 1)) == pytest.approx(limits.bound, abs=ROUNDING)
    assert np.abs(np.diff(sent, axis=1)).max(axis=(0, 1)) == pytest.approx(limits.step, abs=1e-4)


@pytest.mark.usefixtures("inputs")
def test_the_rows_of_an_episode_that_a_kill_cut_short_are_set_aside(oneiro):
    oneiro(*LINE)
    bench, spool = Bench(""), Spool(root := Path("run/recordings/1/rollouts").resolve())
    spool.begin("reach")
    for number in range(4):
        spool.add(bench.observe() | {"action": np.full(2, number, np.float32)})
    rows = spool.folder / "rows.npy"
    rows.write_bytes(rows.read_bytes()[:-1000])
    assert bench.sit()
    (episode,) = bench.held[root.with_name("rollouts-set-aside")]
    assert (episode.instruction, episode.actions[:, 0].tolist()) == ("reach", [0, 1, 2])
    assert not spool.folder.exists()


@pytest.mark.usefixtures("inputs")
def test_no_action_is_sent_after_a_stall(oneiro, monkeypatch, capsys):
    oneiro(*LINE)
    bench = Bench("s")

    def clock():
        return 60.0 * (len(bench.sent) == 1 and len(bench.sent[0]) >= 3)

    monkeypatch.setattr("oneiro.robot.sitting.time", SimpleNamespace(perf_counter=clock))
    assert not bench.sit()
    assert (len(bench.sent[0]), "stalled for 60 s" in capsys.readouterr().out) == (3, True)


@pytest.mark.usefixtures("inputs")
def test_a_residual_of_several_tasks_refuses_another_instruction(oneiro):
    oneiro(*LINE)
    player = load_players(open_session(SESSION), SESSION, "cpu")[PLAYER]
    Controller(replace(player, instructions=("push",)), Scene(0, 0), "")
    of_two = replace(player, instructions=("push", "pull"))
    Controller(of_two, Scene(0, 0), "Pull")
    with pytest.raises(OneiroError, match="Give as --task: 'push', 'pull'"):
        Controller(of_two, Scene(0, 0), "shove")


def test_trials_go_on_while_a_winner_is_behind_in_safety_though_the_latest_are_unchecked():
    schedule = plan_schedule(ScheduleSettings(scenes=40, sequential=True), 0.05)
    baseline, clean, unsafe = [Played("", False)] * 14, Played("", True), Played("", True, True)
    assert trials_are_over(schedule, {"baseline": baseline, "new": [unsafe] + [clean] * 13})
    assert not trials_are_over(schedule, {"baseline": baseline, "new": [unsafe] * 2 + [clean] * 12})
