"""Playing against others' policy servers: mocks of openpi's and of RPent's, on loopback."""

import json
import threading
from contextlib import contextmanager
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import msgpack
import numpy as np
import pytest
from servers import COUNTER_SPEC, Counter, counter_env, eventually, tag, untag
from websockets.sync.server import serve

from oneiro.core.errors import OneiroError
from oneiro.core.interfaces import Observation, Scene
from oneiro.core.interrupts import AbandonedError, abandoned_at
from oneiro.core.spec import ActionSpec
from oneiro.core.vla import VlaOptions
from oneiro.data.dataset import Dataset
from oneiro.envs.kind import EnvKind
from oneiro.envs.real import RealEnv
from oneiro.envs.robocasa.spec import SENSORS
from oneiro.envs.robocasa.spec import SPEC as ROBOCASA
from oneiro.policies.remote.policy import RemotePolicy
from oneiro.rollout.actors import open_player
from oneiro.rollout.collect import collect
from oneiro.rollout.recording import play
from oneiro.rollout.settings import CollectSettings
from oneiro.wire import rldx

SCENES = [Scene(0, number) for number in range(3)]


def played(url, kind, **options):
    player, env = open_player(url, kind, "cpu", **options), RealEnv(kind)
    return play(env, SCENES, player.actor(env, SCENES), record=False)


@contextmanager
def running(server):
    with server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"127.0.0.1:{server.socket.getsockname()[1]}"
        finally:
            server.shutdown()


@contextmanager
def openpi_server(answer):
    """Yields its URL, and the requests of each connection that made any."""
    conversations = []

    def restore(table):
        if b"__ndarray__" not in table:
            return table
        return np.frombuffer(table[b"data"], table[b"dtype"]).reshape(table[b"shape"])

    def talk(connection):
        connection.send(msgpack.packb({}))
        requests = []
        for message in connection:
            requests.append(msgpack.unpackb(message, object_hook=restore))
            if isinstance(actions := answer(requests[-1]), str):
                return connection.send(actions)
            parts = {
                b"data": actions.tobytes(),
                b"dtype": actions.dtype.str,
                b"shape": actions.shape,
            }
            connection.send(msgpack.packb({"actions": {b"__ndarray__": True} | parts}))
        conversations.extend([requests] if requests else [])

    with running(serve(talk, "127.0.0.1", 0)) as address:
        yield f"ws://{address}", conversations


def test_an_openpi_server_gets_liberos_request_and_a_connection_for_each_episode(tmp_path):
    def answer(request):
        return np.tile([request["observation/state"][2] / 2, 0], (10, 1))  # The scene's number.

    with openpi_server(answer) as (url, conversations):
        settings = CollectSettings(policy=url, episodes=3, frames="png")
        episodes = list(collect(counter_env(), settings, tmp_path / "out").stream(range(3)))
        eventually(lambda: len(conversations) == 3)
    assert [(e.succeeded, len(e.actions)) for e in episodes] == [
        (False, 20),
        (True, 20),
        (True, 10),
    ]
    assert len(Dataset(tmp_path / "out")) == 3
    for requests in conversations:
        states = np.array([request["observation/state"] for request in requests])
        assert len(set(states[:, 2])) == 1
        assert states[:, 1].tolist() == list(range(0, 5 * len(states), 5))
    first = conversations[0][0]
    assert set(first) == {
        "observation/image",
        "observation/wrist_image",
        "observation/state",
        "prompt",
    }
    for view, key in enumerate(("observation/image", "observation/wrist_image")):
        assert first[key].shape == (224, 224, 3)
        assert first[key][40, 2].tolist() == [255, 0, view]  # The marked corner, under the padding.
        assert not first[key][:37].any()


@pytest.mark.parametrize(
    ("reply", "said"),
    [
        (np.zeros((3, 2)), "--vla.chunk 3"),
        (np.zeros((5, 7)), r"episode \d: 'actions' has the shape \[5, 7\]"),
        (np.full((5, 2), np.nan), "NaN"),
        ("Traceback:\n  File x\nKeyError: 'state'\n", "refused: KeyError: 'state'$"),
    ],
)
def test_a_bad_reply_stops_the_run_with_its_reason(reply, said):
    with openpi_server(lambda request: reply) as (url, _), pytest.raises(OneiroError, match=said):
        played(url, counter_env())


def test_the_chunk_and_cameras_of_anothers_policy_can_be_chosen(oneiro):
    with openpi_server(lambda request: np.zeros((3, 2))) as (url, conversations):
        played(url, counter_env(6), options=VlaOptions(chunk=3, cameras=("top",)))
        eventually(lambda: len(conversations) == 3)
        assert "local policy" in oneiro.refuses(
            "eval", "tabletop", "--policy", url, "--exploration", 1
        )
    assert [len(requests) for requests in conversations] == [2, 2, 2]
    assert "observation/wrist_image" not in conversations[0][0]
    assert "Check that a policy server is running" in oneiro.refuses(
        "eval", "tabletop", "--policy", url
    )


KITCHEN_SPEC = replace(
    COUNTER_SPEC,
    cameras=("robot0_agentview_left", "robot0_agentview_right", "robot0_eye_in_hand"),
    action=ActionSpec(tuple("abcdefghijkl"), ("delta",) * 12, (0,) * 12, (-9,) * 12, (9,) * 12),
    state=tuple("abcdefghijklmnop"),
)


@pytest.mark.parametrize("stalls", ["before its greeting", "before its answer"])
def test_giving_up_on_a_stalled_server_leaves_no_thread_that_would_delay_the_exit(stalls):
    connections, given_up, over = [], threading.Event(), threading.Event()

    def talk(connection):
        connections.append(connection)
        if len(connections) == 1:  # It only asks what the server is.
            return connection.send(msgpack.packb({}))
        if stalls == "before its answer":
            connection.send(msgpack.packb({}))
            connection.recv()
        given_up.set()
        over.wait()

    def asking():
        return {one for one in threading.enumerate() if one.name.startswith("policy")}

    frames, before = np.zeros((1, len(COUNTER_SPEC.cameras), 8, 8, 3), np.uint8), asking()
    with running(serve(talk, "127.0.0.1", 0)) as address:
        actor = RemotePolicy(f"ws://{address}", COUNTER_SPEC).actor(SCENES, 1)
        try:
            with pytest.raises(AbandonedError), abandoned_at(given_up):
                actor(Observation(np.arange(1), frames, None, ("count",)))
            eventually(lambda: asking() <= before)
        finally:
            over.set()


class Kitchen(Counter):
    """RoboCasa's sizes. A frame shows its step and scene. Scene 0 succeeds at step 12."""

    renders = 0

    def step(self, action):
        self.steps += 1
        return self.scene.number == 0 and self.steps >= 12, np.array([False])

    def render(self, camera):
        Kitchen.renders += 1
        pixel = self.steps, self.scene.number, KITCHEN_SPEC.cameras.index(camera)
        return np.full((4, 6, 3), pixel, np.uint8)

    def state(self):
        return np.arange(16.0)


class Rldx:
    """With sessions it is as RPent's draft, and without them as its main branch."""

    def __init__(self, has_sessions):
        self.has_sessions, self.prefix = has_sessions, "env" if has_sessions else "vla"
        self.open, self.memories, self.forgotten = set(), {}, set()

    def answer(self, method, args, kwargs, session_id):
        if method == "healthz":
            return {"status": "ok"}
        if self.has_sessions and method == "session.register":
            return self.open.add(session_id)
        assert not self.has_sessions or session_id in self.open
        if method == ("session.close" if self.has_sessions else "vla.reset_session"):
            self.open.discard(session_id)
            return self.forgotten.add(session_id or args[0])
        if method == f"{self.prefix}.get_modality_config":
            return {"video_delta_indices": [-6, -4, -2, 0], "hist_maxlen": 8}
        assert method == f"{self.prefix}.predict"
        seen, options = args
        assert ("session_ids" in options) != self.has_sessions
        memory = self.memories.setdefault(session_id or options["session_ids"][0], [])
        assert options["reset_memory"] == [not memory]
        memory.append(seen)
        values = {"end_effector_position": [1, 2, 3], "end_effector_rotation": [4, 5, 6]}
        values |= {"gripper_close": [0.49], "base_motion": [0.5, 7, 8, 9], "control_mode": [0.5]}
        return {f"action.{name}": np.tile(np.float32(v), (1, 16, 1)) for name, v in values.items()}

    def server(self):
        answer = self.answer

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                body = self.rfile.read(int(self.headers["Content-Length"]))
                try:
                    reply = {"ok": True, "result": answer(**json.loads(body, object_hook=untag))}
                except AssertionError:
                    reply = {"ok": False, "error": "unknown method"}
                self.send_response(200)
                self.end_headers()  # As in RPent, with no length.
                self.wfile.write(json.dumps(reply, default=tag).encode())

            def log_message(self, *words):
                pass

        return ThreadingHTTPServer(("127.0.0.1", 0), Handler)


@pytest.mark.parametrize("has_sessions", [False, True])
def test_rldx_gets_its_frame_history_and_a_session_for_each_episode(has_sessions):
    policy, Kitchen.renders = Rldx(has_sessions), 0
    with running(policy.server()) as address:
        episodes = played(f"http://{address}", EnvKind("kitchen", KITCHEN_SPEC, 20, Kitchen, {}))
    assert [len(episode.actions) for episode in episodes] == [12, 20, 20]
    assert episodes[0].actions[0].tolist() == [1, 2, 3, 4, 5, 6, -1, 0.5, 7, 8, 9, 1]
    assert Kitchen.renders == 3 * (3 + (12 + 20 + 20) // 2)  # Only every other step.
    assert not policy.open
    assert len(policy.memories) == 3
    assert policy.memories.keys() <= policy.forgotten
    for memory in policy.memories.values():
        pixels = np.array([seen["video.robot0_eye_in_hand"][0, :, 0, 0] for seen in memory])
        assert pixels[..., 0].tolist() == [[0] * 4, [2, 4, 6, 8], [10, 12, 14, 16]][: len(memory)]
        assert len(np.unique(pixels[..., 1])) == 1
        assert (pixels[..., 2] == 2).all()
    assert memory[0]["state.base_rotation"].tolist() == [[[5, 6, 7, 8]]]
    assert memory[0]["annotation.human.task_description"] == ["count to ten"]


def test_robocasas_parts_are_cut_where_its_adapter_has_them():
    cut = rldx.Parts(ROBOCASA).cut_state(np.arange(16))
    named = {key: [ROBOCASA.state[int(n)] for n in part[0, 0]] for key, part in cut.items()}
    assert named["state.base_rotation"] == list(SENSORS["robot0_base_quat"])
    assert named["state.end_effector_position_relative"] == list(SENSORS["robot0_base_to_eef_pos"])
    assert [ROBOCASA.action.names[n] for n in (6, 11)] == ["grip", "base_mode"]

    parts, actions = rldx.Parts(ROBOCASA), np.random.default_rng(0).uniform(-1, 1, (8, 12))
    actions[:, [6, 11]] = np.sign(actions[:, [6, 11]])
    assert np.array_equal(parts.join_actions(parts.cut_actions(actions)), np.float32(actions))
    assert parts.join_state(parts.cut_state(np.arange(16))).tolist() == list(range(16))
