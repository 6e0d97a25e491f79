"""Servers on loopback for tests, simulators that misbehave, and a client in RPent's manner."""

import asyncio
import base64
import json
import os
import subprocess
import sys
import threading
import time
import urllib.error
import urllib.request
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from oneiro.core.monitor import Monitor
from oneiro.core.spec import ActionSpec, Spec
from oneiro.envs.kind import EnvKind
from oneiro.envs.process import Launch

DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class Log(Monitor):
    def __init__(self):
        self.text = ""

    def warn(self, message):
        self.text += message + "\n"


@contextmanager
def serving(server):
    """Runs the server on a thread, and yields its URL."""
    ready, found = threading.Event(), {}

    async def serve():
        async with server.running() as url:
            found.update(url=url, loop=asyncio.get_running_loop())
            ready.set()
            await server.stop.wait()

    thread = threading.Thread(target=asyncio.run, args=(serve(),), daemon=True)
    thread.start()
    assert ready.wait(30)
    try:
        yield found["url"]
    finally:
        if not found["loop"].is_closed():
            found["loop"].call_soon_threadsafe(server.stop.set)
        thread.join(30)
        assert not thread.is_alive()


@contextmanager
def command(*words, **environ):
    """Runs `oneiro serve ...` as a user would, and yields the process and its URL."""
    with subprocess.Popen(
        [sys.executable, "-m", "oneiro", "serve", *map(str, words), "--parent-watch"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        env=os.environ | environ,
    ) as process:
        try:
            announced = process.stdout.readline()
            assert announced.startswith("RPC server listening on http://127.0.0.1:")
            yield process, announced.split()[-1]
            if process.poll() is None:
                process.terminate()
                assert process.wait(60) == 0
        finally:
            process.kill()


def eventually(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)


def post(url, body, **headers):
    """The status and the raw body."""
    request = urllib.request.Request(f"{url}/call", body, {"Content-Type": "application/json"})
    for name, value in headers.items():
        request.add_header(name.replace("_", "-"), value)
    try:
        with DIRECT.open(request, timeout=120) as response:
            return response.status, response.read()
    except urllib.error.HTTPError as error:
        return error.code, error.read()


def tag(array):
    data = base64.b64encode(array.tobytes()).decode()
    return {"__ndarray__": data, "dtype": str(array.dtype), "shape": list(array.shape)}


def untag(table):
    if set(table) != {"__ndarray__", "dtype", "shape"}:
        return table
    data = base64.b64decode(table["__ndarray__"])
    return np.frombuffer(data, table["dtype"]).reshape(table["shape"])


class Rpent:
    """RPent's wire format, written without the package's encoders: a connection for each call."""

    def __init__(self, url, session=None):
        self.url, self.session = url, session
        if session:
            assert self("session.register") == {"ok": True, "session_id": session}

    def reply(self, method, *args, **kwargs):
        request = {"method": method, "args": args, "kwargs": kwargs}
        request |= {"session_id": self.session} if self.session else {}
        status, body = post(self.url, json.dumps(request, default=tag).encode())
        assert status in (200, 400)
        return json.loads(body, object_hook=untag)

    def __call__(self, method, *args, **kwargs):
        reply = self.reply(method, *args, **kwargs)
        assert reply["ok"], reply
        return reply["result"]

    def refused(self, method, *args, **kwargs):
        reply = self.reply(method, *args, **kwargs)
        assert reply["ok"] is False
        assert "traceback" not in str(reply).lower()
        return reply["error"]


COUNTER_SPEC = Spec(
    cameras=("top", "wrist"),
    height=4,
    width=6,
    action=ActionSpec(("add", "order"), ("delta",) * 2, (0, 0), (-9, -9), (9, 9)),
    fps=10.0,
    state=("total", "steps", "scene", "pid"),
    cost_channels=("negative",),
)
DAWDLE, STALL, EXIT, RAISE, END = 1, 2, 3, 4, 5


class Counter:
    """Adds up its actions' first numbers, and succeeds at 10. The second is one of the orders."""

    def reset(self, scene):
        self.total, self.steps, self.scene, self.ended = 0.0, 0, scene, False
        return "count to ten"

    def step(self, action):
        add, order = action
        if order in (DAWDLE, STALL):
            Path(os.environ["COUNTER_BUSY"]).touch()
            time.sleep(0.05 if order == DAWDLE else 600)
        elif order == EXIT:
            print("its last words", flush=True)
            os._exit(3)
        elif order == RAISE:
            raise ZeroDivisionError("no such gear")
        self.total, self.steps, self.ended = self.total + add, self.steps + 1, order == END
        return self.total >= 10, np.array([self.total < 0])

    def render(self, camera):
        frame = np.full((4, 6, 3), self.steps % 256, np.uint8)
        frame[0, 0] = 255, 0, COUNTER_SPEC.cameras.index(camera)
        return frame

    def state(self):
        return np.array([self.total, self.steps, self.scene.number, os.getpid()])

    def expert_actions(self, steps):
        return np.tile(np.float32([1, 0]), (steps, 1))


def counter_env(max_steps=20, apart=False, timeout=30.0):
    """In the server's own process, which is quick, or `apart` as real simulators are."""
    path = os.pathsep.join([str(Path(__file__).parent), *filter(None, [os.getenv("PYTHONPATH")])])
    launch = Launch("servers:Counter", environ={"PYTHONPATH": path}, timeout=timeout)
    return EnvKind("counter", COUNTER_SPEC, max_steps, Counter, {}, launch if apart else None)


def is_alive(pid):
    try:
        return Path(f"/proc/{int(pid)}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


class Lamp:
    """A user's Gymnasium env with one camera. Any positive action lights it."""

    action_space = SimpleNamespace(low=-np.ones(1), high=np.ones(1), dtype=np.float32)

    def __init__(self):
        self.metadata = {"render_fps": 10, "max_episode_steps": 5}

    def reset(self, seed):
        self.lit = False
        return np.zeros(1, np.float32), {"instruction": "light the lamp"}

    def step(self, action):
        self.lit = bool(action[0] > 0)
        return np.float32([self.lit]), 0.0, self.lit, False, {"is_success": self.lit}

    def render(self):
        return np.full((8, 8, 3), 255 * self.lit, np.uint8)
