"""`fit world`, `distill` and `train` with the recipes `24gb`, under a cap on GPU memory.

python benchmarks/small_card.py --out runs/small-card

Weights and episodes are random, and a coin decides success so that there is something to learn.
"""

from __future__ import annotations

import json
import math
import shutil
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
import tyro

from oneiro.core.processes import CONTEXT, usable_cores
from oneiro.core.spec import ActionSpec, Spec

GIB = 2**30
JOINTS, TASK = tuple(f"joint {number}" for number in range(6)), "put the cube in the bowl"
TARGETS = ActionSpec(JOINTS, ("absolute",) * 6, (0.0,) * 6, (-1.0,) * 6, (1.0,) * 6)
EPISODES, STEPS, CHANCE_OF_SUCCESS = 20, 96, 0.15
# The robot's frames, and the world's as `inspect` proposes them.
FRAMES = {"released": ((480, 640), (192, 256)), "tiny": ((64, 128), (32, 64))}


def record(out: Path, size: str) -> Spec:
    from oneiro.data import layout
    from oneiro.data.episode import Episode
    from oneiro.data.writer import DatasetWriter

    height, width = FRAMES[size][0]
    robot = Spec(("front", "wrist"), height, width, TARGETS, 30, state=JOINTS)
    random, episodes = np.random.default_rng(0), []
    for number in range(EPISODES):
        cells = random.integers(256, size=(STEPS, 2, height // 32, width // 32, 3), dtype=np.uint8)
        targets = random.uniform(-1, 1, (STEPS, len(JOINTS))).astype(np.float32)
        success = (np.arange(STEPS) >= STEPS - 12) & (number % 2 == 0)
        frames = cells.repeat(32, axis=2).repeat(32, axis=3)
        episodes.append(
            Episode(TASK, frames, targets, targets, success, np.zeros((STEPS, 0), bool))
        )
    origin = layout.Origin("random", robot, STEPS, {})
    with closing(DatasetWriter(out, origin, video=False, workers=usable_cores())) as writer:
        writer.append(episodes)
    return robot


def make_inputs(out: Path, size: str) -> None:
    import torch

    from oneiro.backend.device import fast_dtype, pick_device
    from oneiro.core.vla import VlaOptions
    from oneiro.policies.base import NewPolicy
    from oneiro.policies.config import VlaSize
    from oneiro.policies.loading import create_policy
    from oneiro.policies.vla.export import write_new
    from oneiro.workflows.bench.inputs import random_world
    from oneiro.workflows.bench.settings import sized_config

    device, robot = pick_device(), record(out / "episodes", size)
    random_world(sized_config(size), device, fast_dtype(device)).save(out / "start")
    examples = dict.fromkeys(("actions", "state"), np.array([TARGETS.low, TARGETS.high]))
    options = VlaOptions(chunk=48, horizon=50, flow_steps=10)
    small = None if size == "released" else VlaSize()
    (out / "policy").mkdir()
    files = create_policy(
        out / "policy", "pi05", NewPolicy(robot, [TASK], examples, options, small)
    )
    with device:
        network = files.build().network.to(torch.bfloat16)
    write_new(files.checkpoint_spec, files.config, network.state_dict())


def capped(gib: float, *words: object) -> dict[str, Any]:
    """Runs a command in `gib` GiB, of which CUDA's own context takes its part."""
    import torch

    from oneiro.cli.demo import command_runner
    from oneiro.world_model.video.model import World

    def toss(*given: Any, judge: Callable[..., Any] = World.success) -> Any:
        found = judge(*given)
        return 0 * found + (torch.rand_like(found[:, :1]) < CHANCE_OF_SUCCESS)

    World.success = toss
    if on_gpu := torch.cuda.is_available():
        total = torch.cuda.get_device_properties(0).total_memory
        torch.cuda.set_per_process_memory_fraction((gib - 1) * GIB / total)
    began = time.monotonic()
    result = command_runner("auto", usable_cores())(*words)
    peak = outside = math.nan
    if on_gpu:
        free, _ = torch.cuda.mem_get_info()
        peak = torch.cuda.max_memory_reserved() / GIB
        outside = (total - free - torch.cuda.memory_reserved()) / GIB
    spent = time.monotonic() - began
    print(f"{words[0]}: {spent:.0f} s, peak {peak:.1f} GiB, and {outside:.1f} outside PyTorch")
    return result


def apart(work: Callable[..., Any], *given: object) -> Any:
    with ProcessPoolExecutor(1, mp_context=CONTEXT) as pool:
        return pool.submit(work, *given).result()


def print_stages(world: Path) -> None:
    for name, stage in json.loads((world / "world.json").read_text())["fit"].items():
        if name in ("codec", "dynamics"):
            print(f"  {name}: {stage['seconds'] / stage['steps']:.3f} s a step of {stage['batch']}")


def main(*, out: Path, size: str = "released", gib: float = 22, steps: int = 20) -> None:
    """`size` is `released` or `tiny`. `out` needs 35 GB. Finished commands are not repeated."""
    episodes, start, policy, world, student, run = (
        out / name for name in ("episodes", "start", "policy", "world", "student", "run")
    )
    if not policy.exists():
        apart(make_inputs, out, size)
    common = "--recipe", "24gb", "--overwrite"
    briefly = "--dynamics-fit.steps", steps, "--head-fit.steps", steps
    if not (world / "starts").exists():
        robot = "--robot.stride", 3, "--robot.size", *FRAMES[size][1], "--robot.chunk", 48
        fitting = "fit", "world", episodes, "--init", start, "--videos", 1, "--out", world
        apart(capped, gib, *fitting, *robot, *briefly, *common)
        apart(capped, gib, "keyframes", episodes, "--out", world / "starts")
        shutil.rmtree(start)
    print_stages(world)
    if not student.exists():
        lessons = "--rollouts", 24, "--fidelity-groups", 1, "--codec-fit.steps", steps
        apart(
            capped, gib, "distill", world, episodes, "--out", student, *lessons, *briefly, *common
        )
    print_stages(student)
    training = "train", "--policy", policy, "--world", student, "--out", run, "--iterations", 2
    apart(capped, gib, *training, "--eval.episodes", 8, *common)
    last = json.loads((run / "metrics.jsonl").read_text().splitlines()[-1])
    seconds = last["time/rollout"] + last["time/update"]
    print(
        f"  the second iteration: {last['imagined/rollouts']} episodes and "
        f"{last['imagined/frames']} robot steps in {seconds:.1f} s, of which the world took "
        f"{last['time/world']:.1f} and the update {last['time/update']:.1f}; "
        f"{last['train/useful_groups']:.0%} of groups were trained on"
    )


if __name__ == "__main__":
    tyro.cli(main)
