"""RPent's LIBERO table, and our own client."""

import json
import signal
import subprocess
import sys
from contextlib import closing
from dataclasses import replace

import numpy as np
import psutil
import pytest
from places import ROOT
from servers import (
    END,
    EXIT,
    RAISE,
    STALL,
    Counter,
    Log,
    Rpent,
    command,
    counter_env,
    eventually,
    is_alive,
    serving,
)

from oneiro.core.errors import OneiroError
from oneiro.core.interfaces import Scene
from oneiro.data.steps.folder import RecordsFolder
from oneiro.envs.handle import SimulatorLostError, Stepper
from oneiro.envs.kind import Task
from oneiro.envs.options import SimulatorOptions
from oneiro.envs.registry import find_env
from oneiro.serving.env.server import env_server
from oneiro.serving.settings import EnvServerSettings


def served(kind, log=None, **settings):
    return serving(env_server(kind, EnvServerSettings(**settings), log or Log()))


@pytest.fixture
def counter():
    with served(counter_env()) as url:
        client = Rpent(url)
        client("env.reset")
        yield client


@pytest.fixture(scope="module")
def tabletop():
    pytest.importorskip("mujoco", reason="needs the MuJoCo simulator")
    with command("env", "tabletop", "--seed", 3) as (_, url):
        yield url


@pytest.mark.slow
def test_tabletop_answers_the_libero_table_as_a_direct_run_would(tabletop):
    client, cameras = Rpent(tabletop), ("front", "wrist")
    direct = Stepper(find_env("tabletop").make_simulator())
    assert client("healthz") == {"status": "ok"}
    meta = {"suite": "tabletop", "task": 0, "seed": 3, "max_episode_steps": 48}
    assert client("env.get_env_meta") == meta
    assert client("env.cached_image") is None

    def check(seen, report, index):
        assert set(seen) == {"main_images", "wrist_images", "states", "task_descriptions"}
        assert np.array_equal([seen["main_images"], seen["wrist_images"]], report.frames[index])
        assert np.array_equal(seen["states"], report.states[index])
        assert seen["task_descriptions"] == report.instruction == client("env.get_task_language")

    for _ in range(2):  # Every reset gives the same scene.
        check(client("env.reset")[0], direct.reset(Scene(3, 0), cameras), 0)
    action = direct.expert_actions(1)
    seen, reward, terminated, truncated, _ = client("env.step", action[0])
    check(seen, direct.run(action, cameras), 0)
    assert (reward, terminated, truncated) == (0, False, False)
    assert np.array_equal(client("env.cached_image"), seen["main_images"])

    image, depth = client(
        "env.render_camera", camera_name="agentview", height=64, width=64, depth=True
    )
    assert np.array_equal(image[::-1], seen["main_images"])
    assert depth.shape == (64, 64)
    assert np.array_equal(client("env.raw_obs")["agentview_image"], image)
    camera = client("env.get_camera_meta", camera_name="agentview", height=32, width=48)
    assert camera["intrinsic_K"][:2, 2].tolist() == [24, 16]
    assert "Choose from" in client.refused("env.render_camera", "navview", 8, 8)
    assert "'height'" in client.refused("env.render_camera", "agentview", 10**6, 8)

    actions = direct.expert_actions(46)
    everything, reward, terminated, _, _ = client("env.chunk_step", actions, return_all_frames=True)
    report = direct.run(actions, cameras, record=True)
    assert len(everything) == 46
    for index in (0, 20, 45):
        check(everything[index], report, index)
    assert terminated.tolist() == report.success.tolist() == (reward > 0).tolist()
    assert terminated.any()


@pytest.mark.slow
def test_eval_and_collect_through_a_server_equal_local_ones(oneiro, tabletop, starter, tmp_path):
    from oneiro.data.dataset import Dataset

    results, episodes = [], []
    for number, env in enumerate(("tabletop", tabletop)):
        few = "--episodes", 5, "--workers", 1 + number
        results.append(oneiro("eval", env, "--policy", starter / "baseline", *few))
        out = tmp_path / str(number)
        oneiro("collect", env, "--policy", "expert", *few, "--frames", "png", "--out", out)
        episodes.append([vars(episode) for episode in Dataset(out).stream(range(5))])
    assert results[0] == results[1]
    assert set(results[0]["outcomes"]) == {0, 1}
    np.testing.assert_equal(*episodes)
    assert "Pass it there" in oneiro.refuses(
        "eval", tabletop, "--policy", "expert", "--split", "all"
    )


def test_a_users_env_answers_the_libero_table():
    with served(find_env("servers:Lamp")) as url:
        client = Rpent(url)
        meta = {"suite": "servers:Lamp", "task": 0, "seed": 0, "max_episode_steps": 5}
        assert client("env.get_env_meta") == meta
        seen, _ = client("env.reset")
        assert (seen["task_descriptions"], seen["wrist_images"]) == ("light the lamp", None)
        assert client("env.render_camera", "agentview", 4, 4).shape == (4, 4, 3)
        seen, reward, terminated, _, _ = client("env.chunk_step", [[-1], [1], [-1]])
        assert (seen["main_images"].min(), seen["states"].tolist()) == (255, [1])
        assert (reward.tolist(), terminated.tolist()) == ([0, 1, 0], [False, True, True])


def test_only_the_servers_load_their_libraries():
    pytest.importorskip("mujoco", reason="needs the MuJoCo simulator")
    code = """
import sys
import oneiro.envs.remote, oneiro.policies.remote.rpent
from oneiro.cli.main import main
assert main("eval tabletop --policy expert --episodes 1 --workers 1".split()) == 0
assert not {"aiohttp", "msgpack", "websockets", "torch"} & sys.modules.keys()
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_a_marked_corner_arrives_the_same_way_up(counter):
    seen = counter("env.reset")[0]
    with closing(find_env(counter.url).open()) as handle:
        ours = handle.reset(Scene(0, 0), ["top", "wrist"]).frames[0]
    for views in (ours, [seen["main_images"], seen["wrist_images"]]):
        assert [view[0, 0].tolist() for view in views] == [[255, 0, 0], [255, 0, 1]]
        assert not np.any([view[-1] for view in views])


def test_a_chunk_runs_past_its_success_and_then_nothing_does(counter):
    seen, reward, terminated, truncated, info = counter("env.chunk_step", [[4, 0]] * 4)
    assert seen["states"][0] == 16
    assert (reward.tolist(), terminated.tolist()) == ([0, 0, 1, 1], [False, False, True, True])
    assert (truncated.tolist(), info["interrupted"]) == ([False] * 4, False)
    for method, actions in (("env.step", [0, 0]), ("env.chunk_step", [[0, 0]])):
        assert "Reset" in counter.refused(method, actions)
    counter("env.reset")
    assert counter("env.step", [-1, 0])[4]["violations"] == ["negative"]


def test_the_step_limit_truncates():
    with served(counter_env(), max_episode_steps=3) as url:
        client = Rpent(url)
        assert client("env.get_env_meta")["max_episode_steps"] == 3
        assert "Reset first" in client.refused("env.step", [0, 0])
        client("env.reset")
        assert client("env.step", [0, 0])[3] is False
        assert client("env.chunk_step", [[0, 0]] * 3)[3].tolist() == [False, True, True]
        assert "limit of 3" in client.refused("env.step", [0, 0])


def test_an_env_that_ends_itself_still_answers_for_each_action(counter):
    actions = [[1, 0], [1, END], [1, 0]]
    seen, reward, terminated, _, info = counter("env.chunk_step", actions, return_all_frames=True)
    assert [each["states"][0] for each in seen] == [1, 2, 2]
    assert (reward.tolist(), terminated.tolist()) == ([0, 0, 0], [False, True, True])
    assert (info["steps"], info["success"]) == (2, False)


def test_a_bad_action_changes_nothing(counter):
    nan = float("nan")
    for action in ([1], [1, 0, 0], [nan, 0], [1e300, 0], [[1, 0]], ["1", 0], [True, 0], None, {}):
        assert "'action'" in counter.refused("env.step", action)
    for chunk in ([], [1, 0], [[1, 0], [1]], [[1, 0], [nan, 0]], np.full((2, 2), np.inf)):
        assert "'actions'" in counter.refused("env.chunk_step", chunk)
        assert "'actions'" in counter.refused("oneiro.run", chunk)
    assert "at most 1024" in counter.refused("env.chunk_step", np.zeros((1025, 2)))
    assert "true or false" in counter.refused("env.chunk_step", [[1, 0]], return_all_frames="no")
    assert "Choose from: top" in counter.refused("oneiro.run", [[1, 0]], ["side"])
    assert "'scene'" in counter.refused("oneiro.reset", [-1, 0])
    assert counter("env.step", [0, 0])[0]["states"][:2].tolist() == [0, 1]


def test_a_reply_has_a_size_limit():
    kind = counter_env()
    with served(replace(kind, spec=replace(kind.spec, height=2048, width=2048))) as url:
        Rpent(url)("env.reset")
        said = Rpent(url).refused("env.chunk_step", np.zeros((11, 2)), return_all_frames=True)
        assert "at most 10 " in said


def test_a_suite_is_for_our_client_which_also_gets_its_training_layouts():
    tasks = Task("counter/a", 5, 50), Task("counter/b", 7, 50)
    fresh = replace(counter_env(), versions={"layouts": "fresh"}, max_steps=2)
    with served(replace(counter_env(), tasks=tasks, for_training=lambda: fresh)) as url:
        assert "such as counter/a" in Rpent(url).refused("env.get_env_meta")
        kind = find_env(url)
        assert (kind.tasks, kind.spec) == (tasks, fresh.spec)
        assert kind.for_training().versions == fresh.versions
        with closing(kind.for_training().open()) as handle:
            handle.reset(Scene(0, 0), ())
            handle.run(np.zeros((2, 2)), ())
            with pytest.raises(OneiroError, match="limit of 2"):
                handle.run(np.zeros((1, 2)), ())


@pytest.mark.slow
def test_a_lost_simulator_costs_one_episode_and_shows_no_traceback(tmp_path, monkeypatch):
    monkeypatch.setenv("COUNTER_BUSY", str(tmp_path / "busy"))
    log, records = Log(), RecordsFolder(tmp_path / "records")
    with served(counter_env(apart=True, timeout=2), log, records=records.path) as url:
        client = Rpent(url)
        client("env.reset")
        client("env.chunk_step", [[5, 0]] * 2, return_all_frames=True)
        for order, said in ((EXIT, "status 3"), (RAISE, "no such gear"), (STALL, "stalled")):
            pid = client("env.reset")[0]["states"][3]
            assert said in client.refused("env.step", [1, order])
            assert not is_alive(pid)
            assert "was lost. Reset" in client.refused("env.step", [1, 0])
        with closing(find_env(url).open()) as handle:
            handle.reset(Scene(0, 0), ())
            with pytest.raises(SimulatorLostError, match="status 3"):
                handle.run(np.array([[0.0, EXIT]]), ())
            handle.reset(Scene(0, 0), ["top"])
            handle.run(np.zeros((20, 2)), ["top"])
        client("env.reset")
    assert "its last words" in log.text
    assert "servers.py" in log.text  # From the traceback.
    outcomes = [records.read_episode(number).outcome for number in records.numbers()]
    assert outcomes == ["success", "lost", "lost", "lost", "lost", "failure", "abandoned"]


def test_a_served_episode_leaves_a_record_of_each_command(tmp_path):
    with served(counter_env(), records=tmp_path) as url:
        client = Rpent(url, "rpc_private")
        client("env.reset")
        client("env.step", [-1, 0])
        client.refused("env.step", [1])
        client("env.chunk_step", [[6, 0]] * 2, return_all_frames=True)
        folder = RecordsFolder(tmp_path).episode(1)
        steps = [json.loads(line) for line in (folder / "steps.jsonl").read_text().splitlines()]
        assert "rpc_private" not in (folder / "episode.json").read_text()
    assert [(step["command"], step["state"][0]) for step in steps] == [
        ("reset", 0), ("step", -1), ("chunk_step", 11),
    ]  # fmt: skip
    assert (steps[1]["violations"], steps[2]["success"]) == (["negative"], True)
    assert all((folder / name).is_file() for name in (*steps[0]["frames"], steps[2]["video"]))


def test_a_record_has_every_camera_of_the_reset_though_the_client_wants_fewer(tmp_path):
    kind, actions = counter_env(), np.array([[1.0, 0.0]] * 2)
    cameras, wanted = ("top", "wrist"), ("wrist",)
    with served(kind, records=tmp_path) as url:
        reports = []
        for source in (kind, find_env(url)):
            with closing(source.open()) as handle:
                handle.reset(Scene(0, 0), cameras)
                reports.append(handle.run(actions, wanted))
    np.testing.assert_array_equal(*(report.frames for report in reports), strict=True)
    lines = (RecordsFolder(tmp_path).episode(1) / "steps.jsonl").read_text().splitlines()
    assert [len(json.loads(line)["frames"]) for line in lines] == [len(cameras)] * 2


def test_robocasas_resets_draw_new_scenes_and_its_episodes_outlast_success_and_limit(tmp_path):
    class Kitchen(Counter):
        @property
        def queries(self):
            return {"raw_obs": lambda: {"scene": self.scene}, "last_step": lambda: [0, False, {}]}

    meta = {"task_name": "OpenDrawer", "split": "all"}
    kind = replace(counter_env(11), make_simulator=Kitchen, table="robocasa", meta=meta)
    with served(kind, seed=4, task_key="env_name", records=tmp_path) as url:
        client = Rpent(url)
        told = {"env_name": "OpenDrawer", "split": "all", "seed": 4, "camera_h": 4, "camera_w": 6}
        assert client("env.get_env_meta") == told
        assert [client("env.reset") for _ in range(2)] == [{"scene": [4, 0]}, {"scene": [4, 1]}]
        assert [client("env.step", [9, 0])[2] for _ in range(12)] == [False] * 10 + [True] * 2
    records = RecordsFolder(tmp_path)
    assert [records.read_episode(n).outcome for n in records.numbers()] == ["abandoned", "success"]
    assert [path.name[:5] for path in sorted(records.episode(2).glob("*view0*"))] == [
        "00000",
        "00010",
    ]


def test_a_failure_of_the_server_itself_stays_in_its_log():
    log = Log()
    with served(counter_env(), log) as url:  # This simulator shares the server's process.
        Rpent(url)("env.reset")
        assert "gear" not in Rpent(url).refused("env.step", [0, RAISE])
    assert "no such gear" in log.text


def test_a_step_without_an_answer_is_not_sent_again(counter, tmp_path, monkeypatch):
    steps, original = [], Counter.step

    def slowly(self, action):
        steps.append(action)
        eventually(lambda: (tmp_path / "go").exists())
        return original(self, action)

    monkeypatch.setattr(Counter, "step", slowly)
    with closing(find_env(counter.url, SimulatorOptions(simulator_timeout=0.2)).open()) as handle:
        handle.reset(Scene(0, 0), ())
        with pytest.raises(SimulatorLostError, match="timed out"):
            handle.run(np.array([[1.0, 0]]), ())
        (tmp_path / "go").touch()
        assert handle.reset(Scene(0, 0), ()).states[0, 0] == 0
    assert len(steps) == 1


def test_a_server_that_is_gone_is_explained(oneiro):
    with served(counter_env()) as url:
        assert "that of `serve policy`" in oneiro.refuses("eval", url, "--policy", url)
    assert "Check that the server is running" in oneiro.refuses("eval", url, "--policy", "expert")


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["shutdown", signal.SIGKILL])
def test_however_the_server_ends_it_leaves_no_simulator(ending):
    pytest.importorskip("mujoco", reason="needs the MuJoCo simulator")
    with command("env", "tabletop") as (process, url):
        Rpent(url)("env.reset")
        (simulator,) = psutil.Process(process.pid).children()
        if ending == "shutdown":
            assert Rpent(url)("shutdown") == {"ok": True}
        else:
            process.send_signal(ending)
        assert process.wait(15) == (-ending if ending == signal.SIGKILL else 0)
        eventually(lambda: not is_alive(simulator.pid))


@pytest.mark.slow
def test_a_short_soak_finds_no_fault():
    pytest.importorskip("mujoco", reason="needs the MuJoCo simulator")
    script = ROOT / "benchmarks" / "soak.py"
    flags = [
        "--clients",
        "3",
        "--seconds",
        "5",
        "--kill-every",
        "2",
        "--vanish-every",
        "4",
        "--idle",
        "3",
    ]
    done = subprocess.run(
        [sys.executable, script, *flags], capture_output=True, text=True, timeout=200
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert json.loads(done.stdout)["chunks compared"] > 0
