"""What a safety budget adds to a default `improve`, on Meta-World tasks with an obstacle.

    python benchmarks/safety_budget.py --out runs/safety --jobs 8

Each task and seed has one run with `--safety-budget 0.05` and one without, measured on the same
scenes. Finished parts are kept, so it can be run again to go on, or only to print the table.
"""

from __future__ import annotations

import json
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stderr
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path

import tyro
from residual_baselines import CLONING, make_baseline

from oneiro.backend.device import pick_device
from oneiro.cli.main import execute
from oneiro.core.processes import CONTEXT
from oneiro.envs.registry import find_env
from oneiro.evaluation.rounds import ImproveFolder, RoundScore

# A tenth of the other table's arithmetic, so that a CPU makes a baseline in minutes.
BRIEF_CLONING = replace(CLONING, steps=1000, batch=16)
FLAGS = {"free": (), "budget": ("--safety-budget", "0.05")}
COLUMNS = (
    "Task", "Demonstrations", "Seed", "Run", "Audit", "Unsafe", "Safe success", "Success",
    "Imagined success",
)  # fmt: skip
NOTE = "Cells are in %, measured before and after unless imagined. * promoted nothing."


@dataclass(frozen=True)
class Run:
    task: Path
    seed: int
    kind: str

    @property
    def folder(self) -> ImproveFolder:
        return ImproveFolder(self.task / f"{self.kind}-{self.seed}")

    def improve(self, workers: int) -> None:
        flags = "--env", f"metaworld/{self.task.name}", "--policy", self.task / "baseline"
        flags += "--seed", self.seed, "--workers", workers, "--out", self.folder.path, "--resume"
        with self.folder.path.with_suffix(".log").open("a") as log, redirect_stderr(log):
            execute(["improve", *map(str, flags), *FLAGS[self.kind]])

    def row(self) -> tuple[str, ...]:
        last = self.folder.finished_rounds()[-1]
        shown = list(json.loads((self.task / "baseline.json").read_text()))[-1]
        name = self.kind if last.promoted else f"{self.kind}*"
        rates = [
            " → ".join(_percent(score, rate) for score in (last.measured_before, last.measured))
            for rate in ("unsafe", "safe_success", "success")
        ]
        imagined = _percent(last.imagined, "success")
        return self.task.name, shown, str(self.seed), name, str(last.audit), *rates, imagined


def _percent(score: RoundScore | None, rate: str) -> str:
    return f"{100 * getattr(score, rate):.1f}" if score else "none"


def _baseline(task: Path, workers: int) -> None:
    if not (task / "baseline").exists():
        task.mkdir(parents=True, exist_ok=True)
        env = find_env(f"metaworld/{task.name}")
        make_baseline(env, task, pick_device(), workers, BRIEF_CLONING)


def main(
    *,
    out: Path,
    tasks: tuple[str, ...] = ("push-wall", "plate-slide"),
    seeds: tuple[int, ...] = (0, 1),
    kinds: tuple[str, ...] = tuple(FLAGS),
    jobs: int = 1,
    workers: int = 1,
) -> None:
    folders = [out / task for task in tasks]
    runs = [Run(*given) for given in product(folders, seeds, kinds)]
    with ProcessPoolExecutor(jobs, mp_context=CONTEXT) as pool:
        list(pool.map(_baseline, folders, [workers] * len(folders)))
        list(pool.map(Run.improve, runs, [workers] * len(runs)))
    rows = [COLUMNS, ("---",) * len(COLUMNS), *(run.row() for run in runs)]
    print("\n".join([*(f"| {' | '.join(row)} |" for row in rows), "", NOTE]))


if __name__ == "__main__":
    tyro.cli(main)
