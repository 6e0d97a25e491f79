"""What serving adds to one step with two 256 x 256 frames. The simulator itself does nothing.

python benchmarks/transport.py --steps 600
"""

from __future__ import annotations

import os
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import replace
from multiprocessing.connection import Connection
from pathlib import Path

import numpy as np
import tyro

from oneiro.core.interfaces import Scene
from oneiro.core.libero import LIBERO, WRIST_CAMERA
from oneiro.core.processes import CONTEXT, follow_parent
from oneiro.envs.handle import Stepper
from oneiro.envs.kind import EnvKind
from oneiro.envs.process import Launch
from oneiro.envs.registry import find_env
from oneiro.wire.calls import Caller

SPEC = replace(LIBERO, cameras=("image", WRIST_CAMERA), state=tuple("12345678"))
ROUNDS, MOST_ADDED_MS = 20, 2.0
DIRECT, OURS = "in this process", "served, our client"


class Still:
    def __init__(self) -> None:
        self._frame = np.random.default_rng(0).integers(256, size=(256, 256, 3), dtype=np.uint8)

    def reset(self, scene: Scene) -> str:
        return "hold still"

    def step(self, action: np.ndarray) -> tuple[bool, np.ndarray]:
        return False, np.zeros(0, bool)

    def render(self, camera: str) -> np.ndarray:
        return self._frame

    def state(self) -> np.ndarray:
        return np.zeros(8, np.float32)

    def expert_actions(self, steps: int) -> np.ndarray:
        return np.zeros((steps, 7), np.float32)


def still_env() -> EnvKind:
    path = os.pathsep.join(filter(None, [str(Path(__file__).parent), os.getenv("PYTHONPATH")]))
    launch = Launch("transport:Still", environ={"PYTHONPATH": path})
    return EnvKind("still", SPEC, 10**9, Still, {}, launch)


def serve(pipe: Connection) -> None:
    from oneiro.serving.env.server import env_server
    from oneiro.serving.settings import EnvServerSettings

    follow_parent()
    env_server(still_env(), EnvServerSettings()).run(pipe.send)


def milliseconds(step: Callable[[], object]) -> float:
    began = time.perf_counter()
    step()
    return 1000 * (time.perf_counter() - began)


def main(steps: int = 600) -> None:
    """Exits with 1 if the median step of our client takes over 2 ms more than a direct one."""
    ours, theirs = CONTEXT.Pipe()
    server = CONTEXT.Process(target=serve, args=(theirs,), daemon=True)
    server.start()
    theirs.close()
    url, action = ours.recv(), np.zeros((1, 7), np.float32)
    handles = {
        DIRECT: Stepper(Still()),
        "in a subprocess": still_env().open(),
        OURS: find_env(url).open(),
    }
    ways: dict[str, Callable[[], object]] = {}
    with ExitStack() as stack:
        for name, handle in handles.items():
            stack.enter_context(closing(handle)).reset(Scene(0, 0), SPEC.cameras)
            ways[name] = lambda handle=handle: handle.run(action, SPEC.cameras)
        rpent = Caller(url, in_binary=False)
        rpent.call("env.reset")
        # RPent's client connects anew for each call.
        ways["served, RPent's JSON"] = lambda: (rpent.call("env.step", action[0]), rpent.close())

        # Taking turns spreads the machine's other load over all of them. The first turn warms up.
        times: dict[str, list[float]] = {name: [] for name in ways}
        for turn in range(ROUNDS + 1):
            for name, step in ways.items():
                taken = [milliseconds(step) for _ in range(max(1, steps // ROUNDS))]
                times[name] += taken if turn else []
    server.terminate()
    server.join()

    added = {name: np.median(taken) - np.median(times[DIRECT]) for name, taken in times.items()}
    print(f"{'ms a step':<22}{'median':>8}{'mean':>8}{'95%':>8}{'added':>8}")
    for name, taken in times.items():
        figures = np.median(taken), np.mean(taken), np.percentile(taken, 95), added[name]
        print(f"{name:<22}" + "".join(f"{figure:8.2f}" for figure in figures))
    raise SystemExit(int(added[OURS] > MOST_ADDED_MS))


if __name__ == "__main__":
    tyro.cli(main)
