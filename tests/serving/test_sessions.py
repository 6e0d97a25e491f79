"""State for each client, idleness, clean-up and cancellation."""

import asyncio
import json
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from urllib.parse import urlsplit

import numpy as np
import pytest
from servers import DAWDLE, STALL, Rpent, counter_env, eventually, is_alive, serving

from oneiro.core.errors import OneiroError
from oneiro.core.interfaces import Scene
from oneiro.data.steps.folder import RecordsFolder
from oneiro.envs.channel import Channel
from oneiro.envs.registry import find_env
from oneiro.serving.env.server import env_server
from oneiro.serving.sessions import Call, Sessions
from oneiro.serving.settings import EnvServerSettings, ServerSettings
from oneiro.wire.calls import Caller

LONG_CHUNK = [[0, DAWDLE]] * 1000  # 50 s, unless it is stopped


def served(apart=False, **settings):
    return serving(env_server(counter_env(10_000, apart), EnvServerSettings(**settings)))


@pytest.fixture
def busy(tmp_path, monkeypatch):
    """Waits until a simulator has begun a slow step."""
    monkeypatch.setenv("COUNTER_BUSY", str(tmp_path / "busy"))
    return lambda: eventually((tmp_path / "busy").exists)


@pytest.fixture
def background():
    with ThreadPoolExecutor(8) as threads:
        yield threads.submit


def total_and_steps(client):
    total, steps = client("env.step", [0, 0])[0]["states"][:2]
    return total, steps - 1


def test_each_session_has_its_own_episode_and_callers_without_one_share_another(background):
    with served() as url:
        clients = [Rpent(url), *(Rpent(url, f"rpc_{n}") for n in range(1, 6))]

        def play(number):
            clients[number]("env.reset")
            return [clients[number]("env.step", [-number, 0])[0]["states"][0] for _ in range(10)]

        playing = [background(play, number) for number in range(6)]
        for number, totals in enumerate(playing):
            assert totals.result() == [-number * step for step in range(1, 11)]
        assert total_and_steps(Rpent(url)) == (0, 10)
        assert total_and_steps(Rpent(url, "rpc_2")) == (-20, 10)  # Registering again is harmless.


def test_an_unknown_session_gets_nothing_not_even_the_shared_one():
    with served(max_sessions=2) as url:
        Rpent(url)("env.reset")
        first, stranger = Rpent(url, "rpc_1"), Rpent(url)
        Rpent(url, "rpc_2")
        stranger.session = "rpc_3"
        for method in ("env.reset", "env.get_env_meta", "session.cancel", "session.close"):
            assert "session not found" in stranger.refused(method)
        assert "session not found" in stranger.refused("env.step", [1, 0])
        assert "--max-sessions" in stranger.refused("session.register")
        first("session.close")
        assert "session not found" in first.refused("env.reset")
        stranger("session.register")
        stranger.session = "../elsewhere"
        for client in (stranger, Rpent(url)):
            assert "letters, digits" in client.refused("session.register")
        assert "needs a session_id" in Rpent(url).refused("session.close")
        assert total_and_steps(Rpent(url)) == (0, 0)


@pytest.mark.slow
def test_the_sweep_takes_idle_sessions_and_their_simulators_but_no_busy_one(busy, background):
    with served(apart=True, session_timeout_s=2, session_sweep_s=0.05) as url:
        Rpent(url)("env.reset")
        working = Rpent(url, "rpc_working")
        working("env.reset")
        chunk = background(working, "env.chunk_step", LONG_CHUNK)
        idle = Rpent(url, "rpc_idle")
        pid = idle("env.reset")[0]["states"][3]
        eventually(lambda: not is_alive(pid))
        assert "session not found" in idle.refused("env.step", [0, 0])
        assert working("session.cancel")["cancelled"] == 1
        assert chunk.result()[4]["steps"] == total_and_steps(working)[1]
        assert total_and_steps(Rpent(url)) == (0, 0)


def test_clean_up_waits_for_the_call_under_way_and_none_follows_it():
    events = []

    class State:
        def abort(self, closing):
            pass

        async def close(self):
            events.append("cleaned")

    async def use(sessions, name):
        async with sessions.use(Call("a")):
            await asyncio.sleep(0.05)
            events.append(name)

    async def scenario():
        sessions = Sessions(lambda number: State(), ServerSettings())
        sessions.register("a")
        work = use(sessions, "running"), use(sessions, "queued"), sessions.close("a")
        return await asyncio.gather(*work, use(sessions, "late"), return_exceptions=True)

    _, queued, _, late = asyncio.run(scenario())
    assert events == ["running", "cleaned"]
    assert "cancelled before it began" in str(queued)
    assert "session not found" in str(late)


@pytest.mark.parametrize("session", [None, "rpc_1"])
def test_cancelling_stops_a_chunk_and_the_episode_goes_on(busy, background, session):
    with served(apart=True) as url:
        client, bystander = Rpent(url, session), Rpent(url, "rpc_2")
        client("env.reset")
        chunk = background(client, "env.chunk_step", LONG_CHUNK)
        busy()
        assert client("healthz") == {"status": "ok"}  # It takes no lock.
        assert bystander("session.cancel")["cancelled"] == 0
        assert client("session.cancel")["cancelled"] == 1
        _, reward, _, _, info = chunk.result()
        assert info["interrupted"]
        assert len(reward) == info["steps"] == total_and_steps(client)[1] < 1000
        client("session.cancel")  # With nothing under way, it leaves later calls alone.
        assert client("env.chunk_step", [[0, 0]] * 3)[4]["steps"] == 3


@pytest.mark.parametrize(
    ("method", "arguments", "outcome"),
    [("session.cancel", {"episode": True}, "cancelled"), ("session.close", {}, "abandoned")],
)
def test_ending_an_episode_kills_a_stuck_simulator(
    busy, background, tmp_path, method, arguments, outcome
):
    with served(apart=True, records=tmp_path / "records") as url:
        client = Rpent(url, "rpc_1")
        pid = client("env.reset")[0]["states"][3]
        step = background(client.refused, "env.step", [0, STALL])
        busy()
        client(method, **arguments)
        assert "cancelled" in step.result()
        assert not is_alive(pid)
        client.refused("env.step", [0, 0])
        assert RecordsFolder(tmp_path / "records").read_episode(1).outcome == outcome


def test_a_client_that_hangs_up_stops_its_chunk(busy):
    with served() as url:
        Rpent(url)("env.reset")
        body = json.dumps({"method": "env.chunk_step", "args": [LONG_CHUNK]}).encode()
        head = f"POST /call HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n"
        with socket.create_connection(("127.0.0.1", urlsplit(url).port)) as connection:
            connection.sendall(head.encode() + body)
            busy()
        assert 0 < total_and_steps(Rpent(url))[1] < 1000


def test_a_stream_is_checked_cancelled_and_hung_up_like_any_call(busy, background):
    with served() as url, closing(Caller(url, in_binary=True)) as caller:
        caller.session = "rpc_1"
        assert caller.open_stream() is None  # The session is unknown.
        client = Rpent(url, "rpc_1")
        client("env.reset")
        with caller.open_stream() as replaced, caller.open_stream() as link:
            assert replaced.recv(1) == b""
            stream = Channel(link)
            for request in ({"method": "shutdown"}, [[[np.nan, 0]], [], False]):
                stream.send(request)
                assert stream.receive()["ok"] is False
            stream.send([LONG_CHUNK, [], False])
            busy()
            assert client("session.cancel")["cancelled"] == 1
            ran = len(stream.receive()["result"]["success"])
            assert ran == total_and_steps(client)[1] < 1000
            stream.send([LONG_CHUNK, [], False])
        assert total_and_steps(client)[1] < 1000
        with caller.open_stream() as link:
            link.sendall((2**30).to_bytes(8, "little"))
            assert "limit of 2 MiB" in Channel(link).receive()["error"]


def test_our_client_passes_on_a_cancellation_and_can_be_closed_from_outside(busy, background):
    with served() as url, closing(find_env(url).open()) as handle:
        handle.reset(Scene(0, 0), ())
        cancel = threading.Event()
        chunk = background(handle.run, np.array(LONG_CHUNK, float), (), cancel=cancel)
        busy()
        cancel.set()
        assert 0 < len(chunk.result().success) < 1000
        chunk = background(handle.run, np.array(LONG_CHUNK, float), ())
        time.sleep(0.1)
        handle.close()
        with pytest.raises(OneiroError):
            chunk.result()
        assert handle.reset(Scene(0, 7), ()).states[0, :3].tolist() == [0, 0, 7]


CLIENT = """
import sys, numpy
from oneiro.core.interfaces import Scene
from oneiro.envs.remote import remote_env
handle = remote_env(sys.argv[1]).open()
print(int(handle.reset(Scene(0, 0), ()).states[0, 3]), flush=True)
handle.run(numpy.array([[0.0, float(sys.argv[2])]]), ())
input()
"""


@pytest.mark.slow
@pytest.mark.parametrize("order", [0, STALL], ids=["between calls", "in a stuck step"])
def test_a_killed_clients_simulator_is_freed(busy, tmp_path, order):
    kind, records = counter_env(apart=True, timeout=600), RecordsFolder(tmp_path / "records")
    with serving(server := env_server(kind, EnvServerSettings(records=records.path))) as url:
        words = [sys.executable, "-c", CLIENT, url, str(order)]
        with subprocess.Popen(words, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as client:
            pid = int(client.stdout.readline())
            if order:
                busy()
            client.kill()
        eventually(lambda: not is_alive(pid) and len(server.sessions) == 0)
    assert records.read_episode(1).outcome == "abandoned"


def test_a_client_that_is_still_there_keeps_its_session(monkeypatch):
    monkeypatch.setattr("oneiro.serving.sessions.SECONDS_TO_RETURN", 0.5)
    with (
        serving(server := env_server(counter_env(), EnvServerSettings())) as url,
        closing(find_env(url).open()) as ours,
    ):
        ours.reset(Scene(0, 0), ())
        per_call = Rpent(url, "rpc_1")
        per_call("env.reset")
        for stream in (False, True):  # As behind a proxy, and then one that has really left.
            with closing(Caller(url, in_binary=True)) as caller:
                caller.open_session()
                caller.call("env.reset")
                if stream:
                    caller.open_stream().close()
                else:
                    pooled = Rpent(url)
                    pooled.session = caller.session
        eventually(lambda: caller.session not in server.sessions)
        assert total_and_steps(per_call) == total_and_steps(pooled) == (0, 0)
        assert ours.run(np.array([[1.0, 0]]), ()).states[0, 0] == 1


def test_a_session_whose_connection_has_closed_gives_way_at_the_limit():
    with served(max_sessions=1) as url:
        waiting = Rpent(url)
        waiting.session = "rpc_2"
        with closing(Caller(url, in_binary=False)) as caller:
            caller.open_session()
            caller.call("env.reset")
            assert "--max-sessions" in waiting.refused("session.register")
        eventually(lambda: waiting.reply("session.register")["ok"])
