"""`serve policy`, to openpi's and RPent's clients and to our own."""

import base64
import io
import json
import os
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image
from places import SUPPORT
from scenes import DOT_ENV
from servers import COUNTER_SPEC, DIRECT, Log, Rpent, command, eventually, serving
from simulators import HOME
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect

from oneiro.backend.noise import SceneNoise
from oneiro.core.errors import OneiroError
from oneiro.core.interfaces import Scene
from oneiro.core.vla import NO_OPTIONS
from oneiro.envs.real import RealEnv
from oneiro.envs.registry import find_env
from oneiro.policies.loading import load_policy
from oneiro.policies.pictures import letterboxed
from oneiro.policies.remote.link import Description
from oneiro.rollout.actors import open_player
from oneiro.rollout.recording import play
from oneiro.serving.policy.batcher import Batcher
from oneiro.serving.policy.served import Served, open_served
from oneiro.serving.policy.server import MAX_REQUEST_BYTES, policy_server
from oneiro.serving.settings import PolicyServerSettings
from oneiro.wire import openpi

SPEC = replace(COUNTER_SPEC, state=("first", "second"))


class Echo:
    """Its three actions are the state, each view's top-left red, and noise."""

    spec, chunk = SPEC, 3

    def __init__(self):
        self.batches, self.gate = [], threading.Event()
        self.gate.set()

    def act(self, observation, noise):
        self.batches.append(len(observation.rows))
        assert self.gate.wait(30)
        drawn = noise.normal(observation.rows, 2).numpy()
        if "too long" in observation.instructions:
            raise OneiroError("Shorten the instruction.")
        if "crash" in observation.instructions:
            raise ValueError("a private detail")
        corners = observation.frames[:, :, 0, 0, 0]
        return np.stack([observation.state, corners, drawn], axis=1).astype(np.float32)


@contextmanager
def echoing(**settings):
    echo = Echo()
    served = Served(echo, Description(SPEC, 3, "echo", ()))
    echo.server = policy_server(served, PolicyServerSettings(**settings), Log())
    with serving(echo.server) as echo.url:
        try:
            yield echo
        finally:
            echo.gate.set()


@pytest.fixture
def echo():
    with echoing() as echo:
        yield echo


def marked(red):
    picture = np.zeros((4, 6, 3), np.uint8)
    picture[0, 0, 0] = red
    return picture


def as_png(picture, kind="png"):
    content = io.BytesIO()
    Image.fromarray(picture).save(content, kind)
    return {"format": kind, "data": base64.b64encode(content.getvalue()).decode()}


def predicting(number=0, **changes):
    images = {"main": as_png(marked(7)), "wrist": as_png(marked(9))}
    return {"instruction": "go", "images": images, "state": [[number, 2]], "mode": "eval"} | changes


def in_parts(prompt="go"):
    return {
        "video.top": np.stack([marked(1), marked(7)])[None],
        "video.wrist": marked(9)[None, None],
        "state.vector": np.float32([[[1, 2]]]),
        "annotation.human.task_description": [prompt],
    }


def as_rlinf(**changes):
    pictures = {"main_images": marked(7)[None], "wrist_images": marked(9)[None]}
    rest = {"extra_view_images": None, "states": np.float32([[1, 2]]), "task_descriptions": ["go"]}
    return pictures | rest | changes


def for_openpi(**changes):
    pictures = {"observation/image": marked(7), "observation/wrist_image": marked(9)}
    return openpi.encode(pictures | {"observation/state": [1, 2], "prompt": "go"} | changes)


@contextmanager
def websocket(url, **options):
    with connect(url.replace("http", "ws"), proxy=None, **options) as connection:
        assert openpi.decode(connection.recv(30))["oneiro"]["chunk"] == 3  # It speaks first.
        yield connection


def draws(scene, count):
    noise = SceneNoise([scene])
    return [noise.normal(np.zeros(1, int), 2)[0].tolist() for _ in range(count)]


def next_draw(client, prefix="vla", **options):
    return client(f"{prefix}.predict", in_parts(), options)["action.vector"][0, 2].tolist()


@pytest.mark.slow
def test_openpis_own_client_drives_it(oneiro, starter, tmp_path, monkeypatch):
    python = HOME / "openpi-client/bin/python"
    if not python.exists():
        pytest.skip("needs openpi-client, which .ci/clients installs")
    monkeypatch.setenv("ONEIRO_TOKEN", "a-secret-of-some-length")
    seen = RealEnv(find_env("tabletop")).reset([Scene(0, 0)])
    main, wrist = (letterboxed(view, 224, 224) for view in seen.frames[0])
    np.savez(
        tmp_path / "in.npz",
        main=main,
        wrist=wrist,
        state=seen.state[0],
        prompt=seen.instructions[0],
    )
    few = "--episodes", 6, "--workers", 1
    with command("policy", starter / "baseline") as (_, url):
        words = python, SUPPORT / "openpi_user.py", url.split(":")[-1], "in.npz"
        done = subprocess.run(words, capture_output=True, text=True, cwd=tmp_path, timeout=120)
        results = [
            oneiro("eval", "tabletop", "--policy", url, "--baseline", starter / "baseline", *few)
        ]
        results += [oneiro("eval", "tabletop", "--policy", url.replace("http", "ws"), *few)]
    assert done.returncode == 0, done.stderr
    told = json.loads(done.stdout)

    policy = load_policy(starter / "baseline", torch.device("cpu"))
    views = {"front": letterboxed(main, 64, 64), "wrist": letterboxed(wrist, 64, 64)}
    frames = np.array([[views[name] for name in policy.spec.cameras]])
    wanted = policy.act(replace(seen, frames=frames))[0]
    assert told["actions"] == told["afterwards"] == wanted.tolist()
    assert (told["dtype"], told["large"]) == ("float32", [8, 4])
    assert told["metadata"]["oneiro"]["spec"]["cameras"] == list(policy.spec.cameras)
    assert told["timings"] == [
        ["batch_size", "infer_ms"],
        ["batch_size", "infer_ms", "prev_total_ms"],
    ]
    assert told["bad request"].startswith("RuntimeError")
    assert "lacks 'observation/image'" in told["bad request"]
    assert "401" in told["bad key"]

    local = results[0]["baseline"]
    assert set(local["outcomes"]) == {0, 1}
    for result in results:
        assert (result["outcomes"], result["fingerprint"]) == (
            local["outcomes"],
            local["fingerprint"],
        )


@pytest.mark.slow
def test_a_flow_policy_plays_the_same_episodes_remotely(vlas):
    def actions_of(name):
        player, env = open_player(name, DOT_ENV, "cpu"), RealEnv(DOT_ENV)
        scenes = [Scene(5, number) for number in range(3)]
        return np.concatenate(
            [e.actions for e in play(env, scenes, player.actor(env, scenes), False)]
        )

    served = open_served(str(vlas / "pi05"), None, "cpu", NO_OPTIONS, Log())
    server, local = policy_server(served, PolicyServerSettings()), actions_of(str(vlas / "pi05"))
    with serving(server) as url:
        for scheme in ("http", "ws"):
            np.testing.assert_allclose(actions_of(url.replace("http", scheme)), local, atol=1e-4)
            eventually(lambda: len(server.sessions) == 0)
    assert served.fitted([np.zeros((14, 14, 3), np.uint8)]).shape == (1, 14, 14, 3)


def test_each_protocol_hands_over_the_views_upright_and_in_order(echo):
    reply = Rpent(echo.url)("predict", **predicting(1))
    assert (reply["shape"], reply["dtype"]) == ([1, 3, 2], "float32")
    with websocket(echo.url) as connection:
        connection.send(for_openpi())
        through_socket = openpi.decode(connection.recv(30))["actions"].tolist()
    parts = Rpent(echo.url)("vla.predict", in_parts(), {})["action.vector"][0].tolist()
    whole = Rpent(echo.url)("vla.predict", as_rlinf(), {"mode": "eval"})
    assert (whole.shape, whole.dtype) == ((1, 3, 2), np.float32)
    in_session = Rpent(echo.url, "rpc_1")("vla.predict", as_rlinf(), None)[0].tolist()
    for actions in (reply["actions"][0], through_socket, parts, whole[0].tolist(), in_session):
        assert actions[:2] == [[1, 2], [7, 9]]
    assert DIRECT.open(f"{echo.url}/healthz").status == 200


def test_an_observation_of_rlinfs_that_does_not_fit_is_named(echo):
    mistakes = {
        "'wrist_images' must be an array": as_rlinf(wrist_images=None),
        "'main_images' must be an array": as_rlinf(main_images=np.stack([marked(7)] * 2)),
        "must be uint8": as_rlinf(main_images=marked(7)[None] / 255),
        "'states' has the shape [1, 3]": as_rlinf(states=np.float32([[1, 2, 3]])),
        "'task_descriptions' is a list": as_rlinf(task_descriptions=["go", "stop"]),
        "Shorten the instruction": as_rlinf(task_descriptions=["too long"]),
    }
    for message, observation in mistakes.items():
        assert message in Rpent(echo.url).refused("vla.predict", observation, {"mode": "eval"})
    assert "only has 'eval'" in Rpent(echo.url).refused(
        "vla.predict", as_rlinf(), {"mode": "train"}
    )


def test_requests_that_wait_share_a_pass_and_a_bad_one_fails_alone(monkeypatch):
    waiting, answer = [], Batcher.answer
    monkeypatch.setattr(Batcher, "answer", lambda *given: waiting.append(1) or answer(*given))
    with echoing(max_batch=4) as echo, ThreadPoolExecutor(8) as threads:
        echo.gate.clear()
        clients = [Rpent(echo.url, f"rpc_{n}") for n in range(7)]

        def ask(n):
            changes = {"instruction": "too long"} if n == 6 else {}
            return clients[n].reply("predict", **predicting(n, **changes))

        replies = [threads.submit(ask, 0)]
        eventually(lambda: echo.batches)
        for n in range(1, 7):
            replies.append(threads.submit(ask, n))
            eventually(lambda n=n: len(waiting) == n + 1)
        assert Rpent(echo.url)("healthz") == {"status": "ok"}
        echo.gate.set()
        *good, bad = (reply.result() for reply in replies)
    assert [reply["result"]["actions"][0][0][0] for reply in good] == list(range(6))
    assert bad == {"ok": False, "error": "Shorten the instruction."}
    assert echo.batches == [1, 4, 2, 1, 1]


def test_each_session_keeps_its_own_memory_and_a_failure_leaves_it_alone(echo):
    first, second = Rpent(echo.url, "rpc_1"), Rpent(echo.url, "rpc_2")
    wanted = draws(Scene(4, 0), 3)
    assert next_draw(first, scene=[4, 0]) == wanted[0]
    assert next_draw(second, "env", scene=[4, 0]) == wanted[0]
    assert "private" not in first.refused(
        "vla.predict", in_parts("crash"), {"reset_memory": [True]}
    )
    assert next_draw(first, reset_memory=[False]) == wanted[1]
    assert next_draw(second, reset_memory=[True], scene=[4, 0]) == wanted[0]
    assert second("env.reset_session") == {"ok": True}
    assert next_draw(second) not in wanted
    assert next_draw(first) == wanted[2]
    assert first("vla.get_modality_config")["video_delta_indices"] == [0]


def test_a_session_cannot_be_named_in_the_options(echo):
    owner, other, plain = Rpent(echo.url, "rpc_1"), Rpent(echo.url, "rpc_2"), Rpent(echo.url)
    next_draw(owner, scene=[4, 0])
    forged = {"session_ids": ["rpc_1"], "reset_memory": [True]}
    for client in (other, plain):
        assert "cannot name session_ids" in client.refused("vla.predict", in_parts(), forged)
        assert "cannot name session_ids" in client.refused("vla.reset_session", "rpc_1")
        client.refused("vla.reset_session", session_id="rpc_1")
    # A client from before sessions names one fixed id, and still works.
    next_draw(plain, session_ids=["robocasa"], reset_memory=[True])
    assert plain("vla.reset_session", "robocasa") == {"ok": True}
    assert next_draw(owner) == draws(Scene(4, 0), 2)[1]
    other.session = "rpc_3"
    for method, arguments in (("vla.get_modality_config", {}), ("predict", predicting())):
        assert "session not found" in other.refused(method, **arguments)


@pytest.mark.parametrize("session", [None, "rpc_1"])
def test_a_cancelled_request_returns_before_the_policy_does(echo, session):
    echo.gate.clear()
    client = Rpent(echo.url, session)
    with ThreadPoolExecutor(1) as threads:
        asked = threads.submit(client.refused, "predict", **predicting())
        eventually(lambda: echo.batches)
        assert client("session.cancel")["cancelled"] == 1
        assert "cancelled" in asked.result()


def test_a_bad_prediction_request_never_reaches_the_policy(echo):
    main = as_png(marked(1))
    mistakes = {
        "lacks 'wrist'": {"images": {"main": main}},
        "must be a PNG": {"images": {"main": main, "wrist": as_png(marked(1), "bmp")}},
        "4096 pixels": {"images": {"main": main, "wrist": as_png(np.zeros((1, 5000), np.uint8))}},
        "base64": {"images": {"main": main, "wrist": {"data": 3}}},
        "NaN": {"state": [[float("nan"), 0]]},
        "must have [1, 2]": {"state": [[1, 2, 3]]},
        "'state'": {"state": None},
        "'instruction'": {"instruction": "go " * 2000},
        "'mode'": {"mode": "train"},
    }
    for said, change in mistakes.items():
        assert said in Rpent(echo.url).refused("predict", **predicting(**change))
    assert "video.top" in Rpent(echo.url).refused(
        "vla.predict", in_parts() | {"video.top": marked(1)}
    )
    assert echo.batches == []


def test_the_websocket_refuses_with_text_and_then_closes(echo):
    mistakes = {
        "not msgpack": b"\xc1",
        "must be a map": openpi.encode([1]),
        "binary msgpack": "text",
        "must be uint8": for_openpi(**{"observation/image": np.zeros((3, 4, 6), np.float32)}),
        "NaN": for_openpi(**{"observation/state": np.float32([np.nan, 0])}),
        "failed with ValueError": for_openpi(prompt="crash"),
    }
    for said, message in mistakes.items():
        with websocket(echo.url) as connection:
            connection.send(message)
            assert said in connection.recv(30)
            with pytest.raises(ConnectionClosed) as closed:
                connection.recv(30)
        assert closed.value.rcvd.code == 1011
    with websocket(echo.url) as connection, pytest.raises(ConnectionClosed):  # noqa: PT012
        connection.send(for_openpi(padding=bytes(MAX_REQUEST_BYTES)))
        connection.recv(30)
    with (
        pytest.raises(InvalidStatus, match="403"),
        websocket(echo.url, origin="http://pages.example"),
    ):
        pass
    assert echo.batches == [1]
    eventually(lambda: len(echo.server.sessions) == 0)


def test_websockets_count_as_sessions_and_idle_ones_are_closed():
    with echoing(max_sessions=1, session_timeout_s=1) as echo, websocket(echo.url) as idle:
        with pytest.raises(OneiroError, match="--max-sessions"):
            open_player(echo.url.replace("http", "ws"), DOT_ENV, "cpu")
        assert "idle" in idle.recv(30)


def test_cuda_device_hides_the_other_gpus(oneiro, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1,2,3")
    assert "not a policy" in oneiro.refuses("serve", "policy", "nowhere", "--cuda-device", 2)
    assert os.environ["CUDA_VISIBLE_DEVICES"] == "2"


def test_a_served_policy_is_checked_against_the_env_before_any_episode(echo, oneiro):
    assert "needs the camera top" in oneiro.refuses("eval", "tabletop", "--policy", echo.url)
    assert "that of `serve env`" in oneiro.refuses("eval", echo.url, "--policy", "expert")
    assert "cannot be served" in oneiro.refuses("serve", "policy", "expert")
    assert echo.batches == []
