"""What `improve` gains with its defaults on Meta-World tasks that they were not tuned on.

    python benchmarks/residual.py --out runs/residual --jobs 16

It makes each task's baseline, runs `oneiro improve` from 300 and from 100 episodes, runs two rivals
without a world model, and measures all on the same fresh scenes. Finished parts are kept, so it can
be run again to go on, or only to print the table.
"""

from __future__ import annotations

import argparse
import json
import time
import traceback
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing, redirect_stderr
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from residual_baselines import make_baseline
from residual_rivals import RIVALS, Trial

from oneiro.backend.device import pick_device, release_memory
from oneiro.backend.noise import derive_seed
from oneiro.cli.main import execute
from oneiro.core.files import write_json
from oneiro.core.processes import CONTEXT
from oneiro.core.residual import DEFAULT_ENCODER
from oneiro.envs.real import RealEnv
from oneiro.envs.registry import find_env
from oneiro.evaluation.real.measure import play_scenes
from oneiro.evaluation.statistics import LEVEL, paired_p_value
from oneiro.nn.dinov2 import open_encoder
from oneiro.rollout.actors import open_player

TASKS = (
    "coffee-pull", "soccer", "door-lock", "lever-pull", "handle-pull", "sweep-into", "basketball",
    "bin-picking",
)  # fmt: skip
FRESH_SEED = 3_000_000
# From the episodes that are learned from to the flags of `improve`.
BUDGETS = {"300": (), "100": ("--budget", "400")}
WORLD4RL = {
    "coffee-pull": (47, 68),
    "soccer": (18, 31),
    "door-lock": (74, 92),
    "lever-pull": (31, 52),
    "handle-pull": (60, 71),
}
NOTES = """\
Cells are measured success in %, one for each seed. A run that promoted nothing shows the
baseline's, marked *. A rival needs no promotion, and where it is below the baseline its gain is 0.
World4RL's figures are from third-party summaries of arXiv 2509.19080. It has the v2 tasks, its own
baselines, episodes of 50 steps and 230 episodes a task, so they are not comparable one to one."""


@dataclass(frozen=True)
class Job:
    out: Path
    task: str
    part: str
    """`baseline`, `fresh`, `rivals`, or a key of BUDGETS."""
    seed: int
    scenes: int
    workers: int

    @property
    def result(self) -> Path:
        return self.out / self.task / f"{self.part}-{self.seed}.json"

    @property
    def baseline(self) -> Path:
        return self.out / self.task / "baseline"

    def run(self) -> None:
        if self.baseline.exists() if self.part == "baseline" else self.result.exists():
            return
        self.result.parent.mkdir(parents=True, exist_ok=True)
        with self.result.with_suffix(".log").open("a") as log, redirect_stderr(log):
            try:
                self._run()
            except Exception:  # The other jobs go on, and the table shows the gap.
                traceback.print_exc()
                print(f"{self.result.with_suffix('')} failed; see its log.", flush=True)
        release_memory()

    def _run(self) -> None:
        name, device = f"metaworld/{self.task}", pick_device()
        if self.part == "baseline":
            make_baseline(find_env(name), self.baseline.parent, device, self.workers)
        elif self.part == "fresh":
            write_json(self.result, {"outcomes": self._fresh(name, self.baseline)})
        elif self.part == "rivals":
            write_json(self.result, self._rivals(name, device))
        else:
            write_json(self.result, self._improve(name, device))

    def _improve(self, name: str, device: torch.device) -> dict[str, Any]:
        flags = "--env", name, "--policy", self.baseline, "--out", self.result.with_suffix("")
        flags += "--seed", self.seed, "--workers", self.workers, "--resume", *BUDGETS[self.part]
        began = time.monotonic()
        summary = execute(["improve", *map(str, flags)])[2]
        seconds = time.monotonic() - began
        peak = torch.cuda.max_memory_reserved() if device.type == "cuda" else None
        candidate = self.result.with_suffix("") / "rounds/3/train/policy"
        outcomes = self._fresh(name, candidate) if candidate.exists() else None
        return {"summary": summary, "seconds": seconds, "peak_bytes": peak, "outcomes": outcomes}

    def _fresh(self, name: str, policy: Path) -> list[bool]:
        kind = find_env(name)
        with closing(RealEnv(kind, (), self.workers)) as env:
            player = open_player(str(policy), kind, "auto")
            return [one.success for one in play_scenes(env, player, FRESH_SEED, self.scenes, {})[0]]

    def _rivals(self, name: str, device: torch.device) -> dict[str, float]:
        kind, encoder = find_env(name), open_encoder(Path(DEFAULT_ENCODER)).load(device)
        seeds = [derive_seed(self.seed, "rivals", number) % 2**32 for number in range(3)]
        torch.manual_seed(self.seed)
        with closing(RealEnv(kind, (), self.workers)) as env:
            trial = Trial(env, open_player(str(self.baseline), kind, "auto"), encoder)
            return {
                rival: trial.successes(FRESH_SEED, self.scenes, residual) / self.scenes
                for rival, residual in trial.improve(seeds, min(100, self.scenes)).items()
            }


def table(out: Path, tasks: list[str], seeds: list[int]) -> str:
    rows = [["Task", "Demonstrations", "Baseline", "300 episodes", "Estimated", "100 episodes"]]
    rows[0] += ["Cloning", "Q-function", "World4RL"]
    gains: dict[str, list[float]] = {name: [] for name in (*BUDGETS, *RIVALS)}
    gaps: dict[str, list[float]] = {part: [] for part in BUDGETS}
    worse = 0
    for task in tasks:
        (fresh,) = _read(out, task, "fresh", [0])
        before = np.array(fresh["outcomes"])
        cells: dict[str, list[str]] = {name: [] for name in (*gains, "estimated")}
        for part in BUDGETS:
            for run in _read(out, task, part, seeds):
                promoted, last = run["summary"]["promoted"], run["summary"]["rounds"][-1]
                after = np.array(run["outcomes"]) if promoted else before
                gains[part].append(after.mean() - before.mean())
                cells[part].append(f"{100 * after.mean():.1f}{'' if promoted else '*'}")
                wins, losses = int((after > before).sum()), int((after < before).sum())
                worse += losses > wins and paired_p_value(wins, losses) < LEVEL
                if last["imagined"]:  # Also of a candidate that was not promoted.
                    gaps[part].append(abs(last["imagined"]["success"] - np.mean(run["outcomes"])))
                    cells["estimated"] += [f"{100 * last['imagined']['success']:.0f}"] * (
                        part == "300"
                    )
        for run in _read(out, task, "rivals", seeds):
            for rival, success in run.items():
                gains[rival].append(max(0, success - before.mean()))
                cells[rival].append(f"{100 * success:.1f}")
        shown = list(json.loads((out / task / "baseline.json").read_text()))[-1]
        columns = (", ".join(cells[name]) for name in ("300", "estimated", "100", *RIVALS))
        published = "{} to {}".format(*WORLD4RL[task]) if task in WORLD4RL else ""
        rows.append([task, shown, f"{100 * before.mean():.1f}", *columns, published])

    mean = {name: f"{100 * np.mean(values):+.1f}" for name, values in gains.items()}
    rows.append(["Mean gain", "", "", mean["300"], "", mean["100"], *map(mean.get, RIVALS), ""])
    rows.insert(1, ["---"] * len(rows[0]))
    lead = np.mean(gains["300"]) - max(np.mean(gains[rival]) for rival in RIVALS)
    lines = [f"| {' | '.join(row)} |" for row in rows]
    lines += ["", f"Lead over the better rival: {100 * lead:+.1f} points."]
    lines += [
        f"From {part} episodes, over {len(gains[part])} runs, the estimate was off by "
        f"{100 * np.mean(values):.1f} points on average, and by {100 * max(values):.1f} at most."
        for part, values in gaps.items()
        if values
    ]
    return "\n".join([*lines, f"Promoted, but worse on the fresh scenes: {worse}.", "", NOTES])


def _read(out: Path, task: str, part: str, seeds: list[int]) -> list[dict[str, Any]]:
    paths = (out / task / f"{part}-{seed}.json" for seed in seeds)
    return [json.loads(path.read_text()) for path in paths if path.exists()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--tasks", nargs="+", default=list(TASKS))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1])
    parser.add_argument("--parts", nargs="*", default=["300", "rivals", "100"])
    parser.add_argument("--scenes", type=int, default=200, help="fresh ones, for each policy")
    parser.add_argument("--jobs", type=int, default=1, help="runs at once")
    parser.add_argument("--workers", type=int, default=1, help="simulator processes of each")
    args = parser.parse_args()

    def jobs(parts: list[str], seeds: list[int]) -> list[Job]:
        return [
            Job(args.out, task, part, seed, args.scenes, args.workers)
            for part in parts
            for seed in seeds
            for task in args.tasks
        ]

    with ProcessPoolExecutor(args.jobs, mp_context=CONTEXT) as pool:
        list(pool.map(Job.run, jobs(["baseline"], [0])))
        list(pool.map(Job.run, jobs(args.parts, args.seeds) + jobs(["fresh"], [0])))
    print(table(args.out, args.tasks, args.seeds))


if __name__ == "__main__":
    main()
