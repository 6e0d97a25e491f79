"""`module:factory`, and what holds for any simulator in a process of its own."""

import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from scenes import has_marked_corner
from simulators import STAND_INS

from oneiro.core.errors import OneiroError
from oneiro.core.interfaces import Scene
from oneiro.data.dataset import Dataset
from oneiro.envs.handle import SimulatorLostError
from oneiro.envs.options import SimulatorOptions
from oneiro.envs.real import RealEnv
from oneiro.envs.registry import find_env
from oneiro.rollout.recording import play

pytestmark = pytest.mark.slow

ENV = "corridor:make"
EXPERT = "--policy", "expert", "--seed", 0, "--workers", 1
FORWARD = np.ones((1, 2), np.float32)


@pytest.fixture(scope="module", autouse=True)
def _importable():
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(STAND_INS)
        yield


@pytest.fixture
def fault(monkeypatch, tmp_path):
    monkeypatch.setenv("CORRIDOR_MARK", str(tmp_path / "mark"))
    return lambda name: monkeypatch.setenv("CORRIDOR_FAULT", name)


@pytest.fixture(scope="module")
def kind(_importable):
    return find_env(ENV)


@pytest.fixture(scope="module")
def recorded(oneiro, _importable, tmp_path_factory):
    out = tmp_path_factory.mktemp("corridor") / "dataset"
    oneiro("collect", ENV, *EXPERT, "--episodes", 2, "--out", out)
    return out


def eventually(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def test_a_users_env_is_recorded(recorded):
    dataset = Dataset(recorded)
    success, failure = dataset.stream([0, 1])
    assert (dataset.spec.cameras, dataset.spec.state) == (("image",), ("hand.place.0",))
    assert (success.instruction, len(success), success.succeeded) == ("hold the wall", 4, True)
    assert failure.states[:, 0].tolist() == list(range(12))
    assert failure.violations[:, 0].tolist() == [False] * 6 + [True] * 6
    assert has_marked_corner(success.frames[0, 0])


def test_gymnasiums_wrappers_and_an_env_without_state_or_costs(oneiro, tmp_path):
    pytest.importorskip("gymnasium")
    words = "collect", "corridor:wrapped", *EXPERT, "--episodes", 2, "--out", tmp_path / "data"
    assert oneiro.call(*words) == 0
    assert "50% succeeded." in oneiro.out
    assert "no render_fps" in oneiro.err
    dataset = Dataset(tmp_path / "data")
    assert (dataset.spec.cameras, dataset.spec.action.high) == (("top", "side"), (2, 2))
    assert [(len(e), e.instruction) for e in dataset.stream([0, 1])] == [
        (4, "hold on"),
        (7, "hold on"),
    ]


def test_an_episode_may_end_inside_a_chunk_and_only_needed_frames_are_drawn(
    kind, monkeypatch, tmp_path
):
    monkeypatch.setenv("CORRIDOR_RENDERS", str(log := tmp_path / "renders"))
    scenes, walks = [Scene(1, 0), Scene(3, 0)], np.float32([[[-1, 1]] * 8, [[1, 1]] * 8])
    with closing(RealEnv(kind, workers=2)) as env:
        play(env, scenes, lambda seen: walks[seen.rows], record=False)
        assert len(log.read_text()) == 2 + 3  # For each, one at the reset and one after a chunk.
        fell, lasted = play(env, scenes, lambda seen: walks[seen.rows], record=True)
        log.unlink()
        env.look_through(())
        play(env, scenes, lambda seen: walks[seen.rows], record=False)
    assert (len(fell), len(fell.frames), fell.succeeded, len(lasted.frames)) == (3, 3, False, 12)
    assert not log.exists()


def test_a_users_env_answers_liberos_queries(kind):
    with closing(kind.open()) as simulator:
        frame = simulator.reset(Scene(0, 0), ["image"]).frames[0, 0]
        np.testing.assert_array_equal(simulator.query("raw_obs")["agentview_image"], frame[::-1])
        size = {"camera_name": "agentview", "height": 32, "width": 16}
        np.testing.assert_array_equal(simulator.query("render_camera", **size)[::-2], frame)
        for name, arguments, message in (
            ("render_camera", size | {"depth": True}, "gives no depth"),
            ("render_camera", size | {"width": 10**6}, "from 1 to 2048"),
            ("render_camera", {"size": 3}, "do not fit"),
            ("get_camera_meta", size, "does not describe its cameras"),
            ("__class__", {}, "does not answer"),
        ):
            with pytest.raises(OneiroError, match=message):
                simulator.query(name, **arguments)
        assert simulator.run(FORWARD, ()).states.tolist() == [[1]]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("no_such_module:make", "cannot be imported"),
        ("corridor.py:make", "without .py, as in corridor:make"),
        ("corridor:nothing", "no function 'nothing'"),
        ("os:getcwd", "must return a Gymnasium env"),
        ("corridor:blind", "gives no frames"),
    ],
)
def test_a_wrong_factory_is_explained(name, message):
    with pytest.raises(OneiroError, match=message):
        find_env(name)


def test_an_env_that_never_tells_of_success_is_not_scored_as_failing(oneiro, fault):
    fault("no verdict")
    assert "no step said whether it succeeded" in oneiro.refuses("eval", ENV, *EXPERT)


@pytest.mark.parametrize(
    ("name", "message"),
    [("exits", "exited with status 3"), ("stalls", "stalled for 3 s")],
)
def test_a_loss_in_episode_3_keeps_the_others_and_scores_no_failure(
    oneiro, fault, tmp_path, monkeypatch, name, message
):
    out = tmp_path / "result"
    words = "eval", ENV, *EXPERT, "--episodes", 5, "--out", out, "--videos", 0
    fault(name)
    error = oneiro.refuses(*words, "--simulator-timeout", 3).partition("error: ")[2]
    for part in ("episode 3", message, "the wall has gone", "3 episodes had finished, 2 of them"):
        assert part in error
    assert not out.exists()

    fault("stuck")  # From here on nothing succeeds, so successes can only be the kept ones.
    assert oneiro(*words, "--resume")["outcomes"] == [1, 0, 1, 0, 0]
    assert [path.name for path in tmp_path.iterdir() if "result" in path.name] == ["result"]


def test_a_collection_keeps_the_episodes_before_a_loss(oneiro, fault, tmp_path):
    words = "collect", ENV, *EXPERT, "--episodes", 5, "--out", tmp_path / "data", "--frames", "png"
    fault("raises")
    error = oneiro.refuses(*words)
    assert "raised RuntimeError: no floor" in error
    assert len(Dataset(tmp_path / "data")) == 3
    fault("")
    assert oneiro(*words, "--resume")["episodes"] == 5


def test_a_restart_continues_the_episode_only_if_it_is_the_same_one(kind, fault, tmp_path):
    def third_episode():
        with closing(RealEnv(kind)) as env:
            return play(env, [Scene(0, 3)], lambda _: np.ones((1, 2, 2)), record=True)[0]

    fault("exits once")
    assert third_episode().states[:, 0].tolist() == list(range(12))
    (tmp_path / "mark").unlink()
    fault("exits once, unseeded")
    with pytest.raises(OneiroError, match="did not save episode 3"):
        third_episode()


def test_a_crash_in_native_code_says_where_and_a_reset_starts_again(kind, fault):
    fault("crashes")
    with closing(kind.open()) as simulator:
        simulator.reset(Scene(0, 3), ())
        first = simulator.pid
        with pytest.raises(SimulatorLostError, match=r"(?s)signal 11.*misbehave"):
            simulator.run(FORWARD.repeat(3, axis=0), ())
        simulator.reset(Scene(0, 0), ())
        assert simulator.pid not in (first, None)


def test_a_long_chunk_is_no_stall_and_can_be_cancelled(fault):
    fault("slow")
    with closing(find_env(ENV, SimulatorOptions(simulator_timeout=2)).open()) as simulator:
        simulator.reset(Scene(1, 0), ())
        threading.Timer(2.5, (cancel := threading.Event()).set).start()
        steps = len(simulator.run(FORWARD.repeat(4000, axis=0), (), cancel=cancel).success)
        assert 1 < steps < 4000
        assert simulator.run(FORWARD, (), cancel=cancel).states.tolist() == [[steps + 1]]
        assert len(simulator.run(FORWARD.repeat(2, axis=0), ()).success) == 2


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
def test_a_stuck_simulator_and_its_children_die_with_a_killed_parent(fault, tmp_path):
    fault("stalls")
    code = (
        "import numpy; from oneiro.envs.registry import find_env;"
        f"env = find_env('{ENV}').open(); env.reset((0, 3), ()); env.run(numpy.ones((3, 2)), ())"
    )
    mark = tmp_path / "mark"
    with subprocess.Popen([sys.executable, "-c", code], cwd=STAND_INS) as parent:
        try:
            eventually(lambda: mark.exists() and mark.read_text().endswith("\n"))
            pids = mark.read_text().split()
            assert all(map(is_running, pids))
        finally:
            os.kill(parent.pid, signal.SIGKILL)
    eventually(lambda: not any(map(is_running, pids)), seconds=10)


def test_a_sound_env_passes_the_preflight(oneiro, recorded):
    assert oneiro("eval", ENV, *EXPERT, "--episodes", 1, "--preflight", recorded)["success"] == 1
    assert "succeeds again" in oneiro.err


@pytest.mark.parametrize(
    ("name", "finding"),
    [
        (
            "flipped gripper",
            "convention differs: the recorded actions succeed only with the sign of 'grip'",
        ),
        ("dark", "env renders differently: its 'image' frames are 30% darker"),
        ("upside down", "convention differs: its 'image' frames are upside down"),
        ("stuck", "env behaves differently"),
    ],
)
def test_the_preflight_blames_the_env_before_any_policy(
    oneiro, recorded, fault, tmp_path, name, finding
):
    fault(name)
    words = "--policy", "never-opened", "--preflight", recorded, "--out", tmp_path / "result"
    assert finding in oneiro.refuses("eval", ENV, *words)
    assert [path.name for path in tmp_path.iterdir()] == ["result-preflight.png"]
    picture = np.asarray(Image.open(tmp_path / "result-preflight.png")).astype(int)
    side = len(picture)
    assert has_marked_corner(picture)
    assert np.abs(picture[:, :side] - picture[:, -side:]).max() > 50
