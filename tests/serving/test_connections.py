"""Clients that connect and say nothing, or nothing sensible."""

import http.client
import os
import socket
import subprocess
import sys
from contextlib import ExitStack, closing, suppress
from urllib.parse import urlsplit

import pytest
from places import SUPPORT
from servers import Rpent, counter_env, serving

from oneiro.serving import connections, sessions
from oneiro.serving.env.server import env_server
from oneiro.serving.settings import EnvServerSettings

OPENINGS = {
    "nothing": b"",
    "half a head": b"POST /call HTTP/1.1\r\nHo",
    "half a body": b"POST /call HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9\r\n\r\n{",
    "one request": b"GET /healthz HTTP/1.1\r\nHost: localhost\r\n\r\n",
    "nonsense": b"GET / HTTP/1.1\r\nno colon\r\n\r\n",
}


def connect(url, opening=b""):
    link = socket.create_connection(("127.0.0.1", urlsplit(url).port), timeout=60)
    link.sendall(opening)
    return link


def is_hung_up(link):
    with suppress(ConnectionResetError):
        return link.recv(1) == b""
    return True


@pytest.mark.slow
def test_more_idle_connections_than_files_neither_stop_the_server_nor_fill_its_log(tmp_path):
    words = [sys.executable, "-m", "oneiro", "serve", "env", "servers:Lamp", "--parent-watch"]
    limited = ["sh", "-c", 'ulimit -n 256 && exec "$@"', "sh", *words]
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    options["env"] = os.environ | {"PYTHONPATH": str(SUPPORT)}
    with (
        (tmp_path / "log").open("w") as log,
        subprocess.Popen(limited, stderr=log, **options) as server,
    ):
        url = server.stdout.readline().split()[-1]
        for name, opening in OPENINGS.items():
            with ExitStack() as held:
                for _ in range(300):
                    held.enter_context(connect(url, opening))
                assert Rpent(url)("env.reset")[0]["task_descriptions"] == "light the lamp", name
        server.communicate()
    assert server.returncode == 0
    assert (tmp_path / "log").stat().st_size < 1000


def test_a_silent_connection_times_out_and_one_in_use_does_not(monkeypatch):
    monkeypatch.setattr(connections, "SECONDS_TO_SPEAK", 0.5)
    with (
        serving(env_server(counter_env(), EnvServerSettings())) as url,
        closing(http.client.HTTPConnection(urlsplit(url).netloc, timeout=60)) as used,
    ):
        used.request("GET", "/healthz")
        used.getresponse().read()
        with connect(url) as silent, connect(url, OPENINGS["half a head"]) as stuck:
            assert is_hung_up(silent)
            assert is_hung_up(stuck)
        used.request("GET", "/healthz")
        assert used.getresponse().status == 200


def test_sessions_cannot_take_every_connection(monkeypatch):
    monkeypatch.setattr(sessions, "connection_limit", lambda: sessions.SPARE_CONNECTIONS + 1)
    with serving(env_server(counter_env(), EnvServerSettings())) as url:
        second = Rpent(url, "rpc_1")
        second.session = "rpc_2"
        assert "ulimit -n" in second.refused("session.register")
