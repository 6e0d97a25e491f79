"""How well imagined success ranks 20 policies, of which half were trained in that world.

python benchmarks/ranking.py --out runs/ranking --jobs 2
"""

from __future__ import annotations

import contextlib
import io
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from statistics import correlation, fmean
from typing import Any

import torch
import tyro

from oneiro.cli.demo import command_runner
from oneiro.core.processes import CONTEXT
from oneiro.runs.folder import RunFolder
from oneiro.workflows.demo import STARTER

DEMONSTRATIONS = (1, 2, 3, 4, 6, 8, 12, 20, 40, 100)
RUNS, CHECKPOINTS, ITERATIONS = 2, 5, 100
SEED = 7_000_000
RULE = "--success.threshold", 0.85


def command(*words: object) -> dict[str, Any]:
    torch.set_num_threads(1)
    with contextlib.redirect_stderr(io.StringIO()):
        # The built-in policy plays real episodes sooner on the CPU.
        return command_runner("cpu" if "tabletop" in words else "auto", workers=1)(*words)


def cloned(out: Path, demonstrations: int) -> list[Path]:
    episodes, policy = out / f"demonstrations-{demonstrations}", out / f"clone-{demonstrations}"
    command(
        "collect", "tabletop", "--policy", "expert", "--episodes", demonstrations, "--resume",
        "--seed", SEED + demonstrations, "--cameras", "front", "--frames", "png", "--out", episodes,
    )  # fmt: skip
    if not policy.exists():
        command("fit", "policy", episodes, "--out", policy)
    return [policy]


def trained(out: Path, world: Path, seed: int) -> list[Path]:
    run = RunFolder(out / f"run-{seed}")
    command(
        "train", "--policy", STARTER / "baseline", "--world", world, "--out", run.path, "--resume",
        "--iterations", ITERATIONS, "--checkpoint-every", ITERATIONS // CHECKPOINTS, *RULE,
        "--grpo.decay", ITERATIONS // 2, ITERATIONS, "--seed", seed,
    )  # fmt: skip
    return run.saved_checkpoints()


def scores(world: Path, episodes: int, policy: Path) -> tuple[float, float]:
    flags = "--policy", policy, "--episodes", episodes, "--seed", SEED, "--videos", 0
    imagined = command("eval", "--world", world, *flags, *RULE)["ranking"][0]["imagined_success"]
    return imagined, command("eval", "tabletop", *flags)["success"]


def main(out: Path, world: Path = STARTER / "world", episodes: int = 400, jobs: int = 1) -> None:
    """The others are clones of the expert, from few demonstrations to many."""
    with ProcessPoolExecutor(jobs, mp_context=CONTEXT) as pool:
        made = [pool.submit(trained, out, world, seed) for seed in range(RUNS)]
        made += [pool.submit(cloned, out, count) for count in DEMONSTRATIONS]
        policies = [policy for future in made for policy in future.result()]
        pairs = list(pool.map(partial(scores, world, episodes), policies))
    for policy, (imagined, measured) in zip(policies, pairs, strict=True):
        print(f"{policy.relative_to(out)!s:<28} imagined {imagined:.1%}, measured {measured:.1%}")
    gaps = [100 * (imagined - measured) for imagined, measured in pairs]
    print(
        f"{len(pairs)} policies: correlation {correlation(*zip(*pairs, strict=True)):.3f}, "
        f"mean absolute gap {fmean(map(abs, gaps)):.1f} points, mean gap {fmean(gaps):+.1f}"
    )


if __name__ == "__main__":
    tyro.cli(main)
