"""Oneiro against its rivals and its own parts, all with the same real episodes to learn from.

python benchmarks/methods.py --out runs/methods --jobs 8
python benchmarks/methods.py --out runs/tuning --validation --seeds 2 -- "real; grpo.rate = 1e-3"
"""

from __future__ import annotations

import contextlib
import json
import re
import shutil
import time
import tomllib
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor, as_completed
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean
from typing import Any

import tyro

from oneiro.config.recipes import merged, read_recipe
from oneiro.core.files import write_document
from oneiro.core.processes import CONTEXT
from oneiro.core.records import from_plain
from oneiro.evaluation.rounds import ImproveFolder
from oneiro.pipeline.finetune.settings import FinetuneRecipe

METHODS = tomllib.loads(Path(__file__).with_suffix(".toml").read_text())
# The first seed, and the first of the seeds of the scenes that are measured.
VALIDATION, FRESH = (1000, 600_000), (110, 6_100_000)
RECIPES = {1000: "tabletop-small", 5000: "tabletop-large"}
UNFILMED = {stage: {"videos": 0} for stage in ("fit", "audit", "eval")}
ENDED = "ended"
# The first stages that a row would only repeat after `full`, and what shows that they are whole.
SHARED = {
    "no-keyframes": (("episodes", "clone", "world", "audit"), "audit"),
    "no-refit": (("episodes",), "clone"),
}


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

    def folder(self, out: Path) -> Path:
        return out / re.sub(r"[^\w.]+", "-", f"{self.method} {self.recorded} {self.seed}")

    def twin(self) -> Trial | None:
        return replace(self, method="full") if self.method in SHARED else None

    def recipe(self) -> FinetuneRecipe:
        source, shipped = read_recipe(RECIPES[self.recorded], "improve")
        table = merged(merged(shipped, UNFILMED), self.settings())
        recipe = from_plain(FinetuneRecipe, table, source)
        budget = self.recorded + 2 * recipe.verdicts * recipe.eval["episodes"]
        return replace(recipe, budget=budget, seed=self.seed)


def in_imagination(trial: Trial, out: Path, device: str, workers: int) -> Path:
    """Promotion's episodes come on top. They choose among candidates, and teach none of them."""
    from oneiro.api.terminal import Terminal
    from oneiro.backend.device import pick_device
    from oneiro.pipeline.finetune.plan import plan_finetuning
    from oneiro.pipeline.improve import improve

    recipe, run = trial.recipe(), ImproveFolder(trial.folder(out) / "run")
    plan, where = plan_finetuning(recipe, trial.method, run), pick_device(device)
    assert sum(plan.recorded) == trial.recorded
    if (twin := trial.twin()) and twin.folder(out).exists() and not run.exists():
        _take_stages(twin.folder(out), run, *SHARED[trial.method])
        write_document(run.record, "improve", plan.record(where))
    found = improve(recipe, run.path, where, workers=workers, resume=True, monitor=Terminal())
    return Path(found["policy"])


def _take_stages(twin: Path, run: ImproveFolder, stages: tuple[str, ...], then: str) -> None:
    theirs, own = ImproveFolder(twin / "run").round(1), run.round(1)
    while not (getattr(theirs, then).exists() or (twin / ENDED).exists()):
        time.sleep(1)
    for stage in stages:
        if (source := getattr(theirs, stage)).exists():
            skipped = shutil.ignore_patterns("*starts*")
            shutil.copytree(source, getattr(own, stage), ignore=skipped, dirs_exist_ok=True)


def measure(trial: Trial, out: Path, episodes: int, device: str, workers: int) -> dict[str, Any]:
    # Imported here, since every simulator's process imports this file again.
    import torch
    from rivals import BASELINE, clone_successes, real_grpo

    from oneiro.backend.device import pick_device
    from oneiro.cli.demo import command_runner

    torch.set_num_threads(1)
    folder, began = trial.folder(out), time.monotonic()
    if (saved := folder / "measured.json").exists():
        return json.loads(saved.read_text())
    with (folder / "log").open("a", buffering=1) as log, contextlib.redirect_stderr(log):
        given = trial.settings(), trial.recorded, trial.seed, folder, workers
        if trial.name == "cloning":
            policy = clone_successes(*given, pick_device(device))
        elif trial.name == "real":
            policy = real_grpo(*given)
        elif trial.name == "baseline":
            policy = BASELINE
        else:
            policy = in_imagination(trial, out, device, workers)
        scenes = "--episodes", episodes, "--seed", trial.scenes, "--videos", 0
        result = command_runner("cpu", workers)(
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
    trials.sort(key=lambda trial: trial.twin() is not None)
    for trial in trials:
        trial.folder(out).mkdir(parents=True, exist_ok=True)
        (trial.folder(out) / ENDED).unlink(missing_ok=True)
    with ProcessPoolExecutor(jobs, mp_context=CONTEXT) as pool:
        begun = {pool.submit(measure, t, out, episodes, device, workers): t for t in trials}
        for future in as_completed(begun):
            (begun[future].folder(out) / ENDED).touch()
            print(begun[future], future.exception() or future.result(), flush=True)
    rows = defaultdict(list)
    for future, trial in begun.items():
        rows[trial.recorded, trial.method].append(100 * future.result()["success"])
    for (count, method), rates in rows.items():
        each = ", ".join(f"{rate:.1f}" for rate in rates)
        print(f"| {count} | {method} | {each} | {fmean(rates):.1f} |")


if __name__ == "__main__":
    tyro.cli(main)
