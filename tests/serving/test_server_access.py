"""Who may reach a server, and what a malformed request does to it."""

import gzip
import json
import pickle
import socket
import urllib.error
import urllib.request
from urllib.parse import urlsplit

import pytest
from servers import DIRECT, Rpent, counter_env, post, serving

from oneiro.core.errors import OneiroError
from oneiro.envs.registry import find_env
from oneiro.serving.access import Address, is_loopback
from oneiro.serving.env.server import MAX_REQUEST_BYTES, env_server
from oneiro.serving.settings import EnvServerSettings

STEP = json.dumps({"method": "env.step", "args": [[1, 0]]}).encode()
TOKEN = "a-secret-of-some-length"


@pytest.fixture
def url():
    with serving(env_server(counter_env(), EnvServerSettings())) as url:
        Rpent(url)("env.reset")
        yield url
        state = Rpent(url)("env.step", [0, 0])[0]["states"]
        assert state[:2].tolist() == [0, 1], "a refused request has stepped the simulator"


def test_only_loopback_goes_without_a_token(oneiro, monkeypatch):
    assert all(map(is_loopback, ["127.0.0.1", "127.8.9.1", "::1", "LOCALHOST"]))
    assert not any(
        map(is_loopback, ["0.0.0.0", "", "::", "localhost.example", "127.0.0.1.example"])
    )
    assert EnvServerSettings().host == "127.0.0.1"
    for words in (("env", "tabletop"), ("policy", "nowhere")):
        assert "ONEIRO_TOKEN" in oneiro.refuses("serve", *words, "--host", "0.0.0.0")
    monkeypatch.setenv("ONEIRO_TOKEN", "short")
    with pytest.raises(OneiroError, match="at least 16"):
        Address("0.0.0.0")
    monkeypatch.setenv("ONEIRO_TOKEN", TOKEN)
    assert TOKEN not in repr(Address("0.0.0.0"))


def test_a_token_is_asked_of_every_call(monkeypatch):
    monkeypatch.setenv("ONEIRO_TOKEN", TOKEN)
    with serving(env_server(counter_env(), EnvServerSettings())) as url:
        stop = b'{"method": "shutdown"}'
        assert post(url, stop)[0] == 401
        for wrong in (f"Bearer {TOKEN}x", "Bearer ", TOKEN, "Bearer \xe9"):
            assert post(url, stop, Authorization=wrong)[0] == 401
        for scheme in ("Bearer", "Api-Key"):
            headers = {"Authorization": f"{scheme} {TOKEN}", "Host": "robot.example"}
            assert post(url, b'{"method": "healthz"}', **headers)[0] == 200
        assert DIRECT.open(f"{url}/healthz").status == 200
        assert find_env(url).name == "counter"
        monkeypatch.delenv("ONEIRO_TOKEN")
        with pytest.raises(OneiroError, match="Set ONEIRO_TOKEN"):
            find_env(url)


def test_a_page_of_another_origin_cannot_drive_it(url):
    port = urlsplit(url).port
    for origin in ("http://pages.example", "null", f"http://127.0.0.1:{port + 1}"):
        # A browser sends text/plain without asking first.
        assert post(url, STEP, Origin=origin, Content_Type="text/plain")[0] == 403
    assert post(url, STEP, Sec_Fetch_Site="cross-site")[0] == 403
    rebound = f"pages.example:{port}"
    assert post(url, STEP, Host=rebound, Origin=f"http://{rebound}")[0] == 403
    assert post(url, STEP, Host=rebound)[0] == 403
    assert post(url, b'{"method": "healthz"}', Host="localhost:9000")[0] == 200  # Through a tunnel.

    asking = urllib.request.Request(f"{url}/call", None, {"Origin": "null"}, method="OPTIONS")
    with pytest.raises(urllib.error.HTTPError) as refused:
        DIRECT.open(asking)
    assert "Access-Control-Allow-Origin" not in refused.value.headers


def test_a_malformed_request_is_explained(url):
    bodies = {
        b"": "not JSON",
        b"\xff\xfe\xfd": "not JSON",
        pickle.dumps({"method": "env.reset"}): "not JSON",
        b"[" * 100_000: "not JSON",
        b"[]": "must be a map",
        b"{}": "lacks 'method'",
        b'{"method": 3}': "'method'",
        b'{"method": "env.step", "args": {}}': "'args'",
        b'{"method": "env.step", "kwargs": []}': "'kwargs'",
        b'{"method": "env.reset", "session_id": []}': "'session_id'",
        b'{"method": "env.step", "args": [{"__ndarray__": "!"}]}': "base64",
    }
    for body, said in bodies.items():
        status, reply = post(url, body)
        assert (status, json.loads(reply)["ok"]) == (400, False)
        assert said in json.loads(reply)["error"]
    assert post(url, gzip.compress(STEP), Content_Encoding="gzip")[0] == 400
    assert post(url, STEP, Content_Type="application/x-oneiro")[0] == 400


def test_a_request_has_a_size_limit(url):
    status, reply = post(url, STEP.ljust(MAX_REQUEST_BYTES + 1))
    assert status == 413
    assert "2 MiB" in json.loads(reply)["error"]


def test_half_a_request_holds_nobody_up(url):
    with socket.create_connection(("127.0.0.1", urlsplit(url).port)) as slow:
        slow.sendall(
            b"POST /call HTTP/1.1\r\nHost: localhost\r\nContent-Length: 999\r\n\r\n" + STEP
        )
        assert Rpent(url)("env.get_task_language") == "count to ten"


def test_methods_come_from_a_fixed_table(url):
    for name in ("env.__class__", "env._kind", "env.methods", "env.close", "env.query", "reset"):
        assert "Choose from: healthz" in Rpent(url).refused(name)
    assert "It takes action" in Rpent(url).refused("env.step")
    assert "unexpected keyword" in Rpent(url).refused("env.step", [1, 0], session=None)


def test_a_port_in_use_is_explained(oneiro, url):
    pytest.importorskip("mujoco", reason="needs the MuJoCo simulator")
    assert "--port 0" in oneiro.refuses("serve", "env", "tabletop", "--port", urlsplit(url).port)
    assert "session_sweep_s" in oneiro.refuses("serve", "env", "tabletop", "--session-sweep-s", 0)
