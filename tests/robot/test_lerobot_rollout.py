"""The residual method on a robot, under the real `lerobot-rollout`."""

import json
import os
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from places import ROOT
from toy_arm import TASKS, Bench, write_inputs

from oneiro.data.dataset import Dataset
from oneiro.data.label_file import Label
from oneiro.data.recorded_proposals import read_proposals
from oneiro.policies.folders import own_config
from oneiro.robot.session import open_session

pytestmark = pytest.mark.slow

LINE = "improve", "arm.toml", "--out", "run", "--workers", 1, "--resume"
ROUNDING = 1e-4


@pytest.fixture(scope="module")
def lerobot(lerobot_python, tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    variables = os.environ | {"HF_HOME": str(home), "HF_HUB_OFFLINE": "1"}
    script = [lerobot_python, ROOT / "tests/support/lerobot_arm.py"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with (
        (home / "log").open("w") as log,
        subprocess.Popen(script, text=True, env=variables, stderr=log, **pipes) as process,
    ):

        def call(name, **arguments):
            print(json.dumps([name, arguments], default=str), file=process.stdin, flush=True)
            answer = json.loads(process.stdout.readline() or "null")
            assert answer, (home / "log").read_text()
            assert "error" not in answer, answer["error"]
            return answer["result"]

        yield call


@pytest.fixture
def command(oneiro, tiny_encoder, tmp_path, monkeypatch):
    """It records the first round."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("oneiro.data.writer.dataset_statistics", lambda *_: {})  # Unread.
    for chart in ("rounds_chart", "success_chart"):
        monkeypatch.setattr(f"oneiro.report.rounds.{chart}", lambda _: "chart")
    write_inputs(tiny_encoder)
    oneiro("label", "demos", "--all-success")
    return oneiro(*LINE)["waiting"]["record"][0]["command"]


def line_with(setting):
    Path("other.toml").write_text(Path("arm.toml").read_text() + setting)
    return "improve", "other.toml", *LINE[2:]


def outcomes(root):
    dataset = Dataset(Path(root))
    return [episode.succeeded for episode in dataset.stream(range(len(dataset)), ())]


def assert_limited(sent, limits):
    assert (np.abs(np.diff(sent, axis=0)) <= np.add(limits.step, ROUNDING)).all()
    assert (np.clip(sent, limits.low, limits.high) == sent).all()


def test_from_the_recipe_to_an_export_that_lerobot_runs(oneiro, lerobot, command):
    session, root = open_session(Path("run/session")), Path("run/recordings/1/rollouts")
    first = lerobot("rollout", command=command, keys=["s", " f", " r", "-f"], steps=14)
    assert (first["code"], outcomes(root)) == (0, [True, False, False])
    assert list(map(len, first["sent"])) == [14, 14, 14, session.max_steps]
    assert np.allclose(first["between"][-1], 0, atol=0.01)  # It went home.
    assert len(Dataset(root.with_name("rollouts-set-aside"))) == 1
    assert "holds too few" in oneiro(*LINE)["waiting"]["causes"][0]

    dataset = Dataset(root)
    (episode,) = dataset.stream([0])
    proposals = read_proposals(dataset, 0, session.base.fingerprint, 12)
    assert (proposals.shape, episode.actions.tolist()) == ((2, 12, 2), first["sent"][0])
    assert_limited(episode.actions, session.limits)

    rest = lerobot("rollout", command=command, keys="sf" * 9)
    assert (len(rest["sent"]), "All are recorded" in rest["said"]) == (7, True)
    assert [e.instruction for e in Dataset(root).stream(range(10), ())] == [*TASKS] * 5
    assert lerobot("read", root=root.absolute()) == [10, 28 + session.max_steps + 56, [3, 32, 32]]

    waiting = oneiro(*LINE)["waiting"]
    assert (waiting["round"], waiting["stage"], waiting["label"]) == (2, "rollouts", [])
    assert open_session(Path("run/session")).residual == "../rounds/1/train/policy"
    assert Bench("f" + "s" * 9).sit()  # Too few failures for an audit.
    assert "raise robot.largest_change" in oneiro.refuses(*line_with("robot.largest_change = 0"))

    trials = oneiro(*line_with("robot.largest_change = 0.9"))["waiting"]["record"]
    bench = Bench([" ", *("s" if take["role"] == "new" else "f" for take in trials)])
    assert bench.sit()
    assert "baseline" not in " ".join(bench.prompts)
    scenes = len(outcomes("run/recordings/2/new"))
    assert 2 * scenes == len(bench.sent) - 1 < len(trials)  # They stopped early.
    labels = Dataset(Path("run/recordings/2/new")).label_file
    labels.save([Label(0, True, violations={"bump": (1,)})])  # A channel that no recipe names.
    waiting = oneiro(*LINE)["waiting"]
    assert [line[-2:] for line in waiting["label"]] == [["--channels", "bump"]] * 2
    labels.save([Label(0, True)])
    result = oneiro(*LINE)
    assert (result["promoted"], result["real_episodes"]) == (True, 20 + 2 * scenes)
    stored = json.loads(Path("run/rounds/2/evaluation/result.json").read_text())
    for warned in (result["rounds"][1], stored):
        assert "1 of the baseline's trials and 0 of" in " ".join(warned["warnings"])

    oneiro("export", "run", "--out", "better")
    assert set(own_config(Path("better")).residual.instructions) == set(TASKS)
    shutil.rmtree("policy")
    plain = [word for word in command if not word.startswith(("--strategy.", "--policy.path"))]
    plain += [command[1], f"--policy.path={Path('better').absolute()}", f"--task={TASKS[0]}"]
    homeless = "--return_to_initial_position=false"
    ran = lerobot("rollout", command=[*plain, homeless], steps=14, fault="interrupt")
    assert (ran["code"], len(ran["between"])) == (0, 14)
    assert_limited(np.array(ran["between"]), session.limits)
    (flags := Path("flags.yaml").absolute()).write_text("fps: 60")
    stored = [*(word for word in plain if word != "--fps=30"), f"--config_path={flags}"]
    for fast in ([*plain, "--fps=60"], stored):
        assert "needs --fps=30" in lerobot("rollout", command=[*fast, "--duration=1"])["code"]
    plain.append("--strategy.type=oneiro")
    by_keys = lerobot("rollout", command=plain, keys=[" q"], steps=14)
    assert np.allclose(by_keys["sent"], [ran["between"]], atol=0.05)
    assert not by_keys["between"]  # The key that stops it does not send it home.
    timed = lerobot("rollout", command=[*plain, "--duration=0.1"], keys=["-q"])
    assert len(timed["sent"][0]) == 3


def test_a_fault_stops_the_robot_names_its_cause_and_loses_nothing(lerobot, command):
    causes = {
        "connection": "ConnectionError: no status packet",
        "nan": "state is NaN",
        "late": "s late",
        "camera": "camera front gave no",
        "interrupt": "go on from here",
    }
    root = Path("run/recordings/1/rollouts")
    for number, (fault, cause) in enumerate(causes.items(), start=1):
        keys = ["-q"] if number > 1 else ["s", "-q"]
        found = lerobot("rollout", command=command, keys=keys, fault=fault, steps=6)
        assert (found["code"], len(found["sent"][-1])) == (int(fault != "interrupt"), 5)
        assert cause in found["said"]
        assert "support it first" in found["said"]
        assert number == 1 or not found["between"]  # Not even the way home.
        aside = Dataset(root.with_name("rollouts-set-aside"))
        assert (outcomes(root), len(aside), aside.entries[-1].length) == ([True], number, 5)


def test_the_way_home_comes_before_the_saving_and_can_be_halted(lerobot, command):
    for fault in ("halt", "interrupt"):
        found = lerobot("rollout", command=command, keys="s", fault=fault, steps=3)
        assert (found["code"], len(found["between"])) == (0, 3)
        said = found["said"]
        assert said.index("Halted") < said.index("Saving") < said.index("support it first")
    assert outcomes("run/recordings/1/rollouts") == [True, True]
    stays = lerobot("rollout", command=[*command, "--return_to_initial_position=false"], keys="s")
    assert ("support it first" in stays["said"], stays["between"]) == (True, [])
    assert "episode_seconds" in lerobot("rollout", command=[*command, "--duration=5"])["code"]


def test_an_episode_that_could_not_be_saved_is_saved_by_the_next_sitting(lerobot, command):
    root = Path("run/recordings/1/rollouts")
    for fault, key in (("encode", "s"), ("move", "f"), ("label", "s")):
        found = lerobot("rollout", command=command, keys=key, fault=fault)
        assert (found["code"], "The same command will save it" in found["said"]) == (1, True)
        assert lerobot("rollout", command=command)["code"] == 0
    assert outcomes(root) == [True, False, True]
    assert lerobot("read", root=root.absolute())[:2] == [3, 24]
    assert [path.name for path in root.parent.iterdir()] == ["rollouts"]


def test_another_robot_is_refused_before_it_moves(lerobot, command):
    for flag, expected in [
        ("--robot.camera=top", "no camera front"),
        ("--robot.side=48", "width 48 and height 48, not 32 and 32"),
        ("--robot.joints=x.pos z.pos", "the actions x.pos, z.pos, not x.pos, y.pos"),
        ("--fps=15", "needs --fps=30"),
    ]:
        found = lerobot("rollout", command=[*command, flag], keys="s")
        assert (expected in found["code"], found["sent"], found["between"]) == (True, [], [])
    assert "calibration" in lerobot("rollout", command=[*command, "--robot.start=90"])["said"]
    swapped = lerobot("rollout", command=[*command, "--robot.joints=y.pos x.pos"], keys="s")
    (episode,) = Dataset(Path("run/recordings/1/rollouts")).stream([0], ())
    assert episode.actions.tolist() == swapped["sent"][0]


def test_a_session_cannot_name_code_to_run(lerobot, command):
    session = open_session(folder := Path("run/session"))
    replace(session, base=replace(session.base, policy="my_arm:load")).save(folder)
    assert "--policy.plugin my_arm:load" in lerobot("rollout", command=command)["code"]
