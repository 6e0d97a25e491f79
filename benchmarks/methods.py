"""Oneiro against its rivals and its own parts, all with the same real episodes to learn from.

python benchmarks/methods.py --out runs/methods --jobs 8
python benchmarks/methods.py --out runs/tuning --validation --seeds 2 -- "real; grpo.rate = 1e-3"
"""

from __future__ import annotations

import contextlib
import json
import re
import time
import tomllib
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor, as_completed
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
import tyro
from rivals import BASELINE, clone_successes, real_grpo

from oneiro.backend.device import pick_device
from oneiro.cli.demo import command_runner
from oneiro.cli.terminal import Terminal
from oneiro.core.processes import CONTEXT
from oneiro.core.recipes import merged, read_recipe
from oneiro.core.records import from_plain
from oneiro.evaluation.rounds import ImproveFolder
from oneiro.workflows.improve.loop import improve
from oneiro.workflows.improve.plan import plan_rounds
from oneiro.workflows.improve.settings import Recipe

METHODS = tomllib.loads(Path(__file__).with_suffix(".toml").read_text())
# The first seed, and the first of the seeds of the scenes that are measured.
VALIDATION, FRESH = (1000, 600_000), (100, 6_000_000)


@dataclass(frozen=True)
class Trial:
    method: str
    """A table of methods.toml, then any changes to it, each after a semicolon."""
    recorded: int
    seed: int
    scenes: int

    @property
    def name(self) -> str:
        return self.method.partition(";")[0].strip()

    def settings(self) -> dict[str, Any]:
        table = METHODS[self.name]
        shared = {key: table[key] for key in table if not key.isdigit()}
        changes = tomllib.loads("\n".join(self.method.split(";")[1:]))
        return merged(merged(shared, table.get(str(self.recorded), {})), changes)


def in_imagination(trial: Trial, folder: Path, device: torch.device, workers: int) -> Path:
    """Promotion's episodes come on top. They choose among candidates, and teach none of them."""
    source, shipped = read_recipe("tabletop", "improve")
    recipe = from_plain(Recipe, merged(shipped, trial.settings()), source)
    budget = trial.recorded + 2 * recipe.rounds * recipe.eval["episodes"]
    plan = plan_rounds(replace(recipe, budget=budget, seed=trial.seed), source)
    assert sum(plan.recorded) == trial.recorded
    run = ImproveFolder(folder / "run")
    return Path(
        improve(plan, run, device, workers=workers, resume=True, monitor=Terminal())["policy"]
    )


def measure(trial: Trial, out: Path, episodes: int, device: str, workers: int) -> dict[str, Any]:
    torch.set_num_threads(1)
    folder = out / re.sub(r"[^\w.]+", "-", f"{trial.method} {trial.recorded} {trial.seed}")
    if (saved := folder / "measured.json").exists():
        return json.loads(saved.read_text())
    folder.mkdir(parents=True, exist_ok=True)
    began, command = time.monotonic(), command_runner("cpu", workers)
    with (folder / "log").open("a", buffering=1) as log, contextlib.redirect_stderr(log):
        given = trial.settings(), trial.recorded, trial.seed, folder
        if trial.name == "baseline":
            policy = BASELINE
        elif trial.name == "cloning":
            policy = clone_successes(*given, command)
        elif trial.name == "real":
            policy = real_grpo(*given, workers)
        else:
            policy = in_imagination(trial, folder, pick_device(device), workers)
        scenes = "--episodes", episodes, "--seed", trial.scenes, "--videos", 0
        result = command(
            "eval", "tabletop", "--policy", policy, *scenes, "--out", folder / "eval", "--overwrite"
        )
    found = {"success": result["success"], "seconds": round(time.monotonic() - began)}
    saved.write_text(json.dumps(found))
    return found


def main(
    methods: tuple[str, ...] = tuple(METHODS),
    /,
    *,
    out: Path,
    recorded: tuple[int, ...] = (1000, 5000),
    seeds: int = 3,
    validation: bool = False,
    episodes: int = 500,
    jobs: int = 1,
    workers: int = 1,
    device: str = "auto",
) -> None:
    """Prints measured success. Run again with the same `out`, it goes on where it stopped."""
    first_seed, first_scenes = VALIDATION if validation else FRESH
    trials = [
        Trial(method, count, first_seed + number, first_scenes + number)
        for number in range(seeds)
        for count in recorded
        for method in methods
    ]
    with ProcessPoolExecutor(jobs, mp_context=CONTEXT) as pool:
        begun = {pool.submit(measure, t, out, episodes, device, workers): t for t in trials}
        for future in as_completed(begun):
            print(begun[future], future.exception() or future.result(), flush=True)
    rows = defaultdict(list)
    for future, trial in begun.items():
        rows[trial.recorded, trial.method].append(100 * future.result()["success"])
    for (count, method), rates in rows.items():
        each = ", ".join(f"{rate:.1f}" for rate in rates)
        print(f"| {count} | {method} | {each} | {fmean(rates):.1f} |")


if __name__ == "__main__":
    tyro.cli(main)
