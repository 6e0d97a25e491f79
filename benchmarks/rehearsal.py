"""The user who has an arm and no simulator, played from their demonstrations to a verdict.

python benchmarks/rehearsal.py --out runs/rehearsal --jobs 3 --workers 4
python benchmarks/rehearsal.py --out runs/tuning --validation --seeds 1 -- "train.iterations = 30"

`improve` gets datasets and files of outcomes, and asks for more. Afterwards the policies are
measured in `tabletop/arm` on further scenes, which teach and choose nothing.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import time
import tomllib
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import tyro
from rehearsal_robot import ENV, Robot

from oneiro.config.recipes import merged
from oneiro.core.errors import NothingToLearnError
from oneiro.core.files import read_json, write_json
from oneiro.core.processes import CONTEXT
from oneiro.envs.tabletop.spec import ARM_TASKS

RECIPE, DEMONSTRATIONS = "tabletop-arm", 80
# The first seed, and the first of the seeds of the scenes that are measured.
VALIDATION, FRESH = (1000, 600_000), (102, 6_000_002)
CHUNK, WEAK, LEAST_GAIN = 48, (0.25, 0.6), 0.15
TINY = """
budget = 48
eval.episodes = 6
clone.steps = 3
fit = { videos = 0, codec_fit.steps = 3, dynamics_fit.steps = 3, head_fit.steps = 3 }
audit.videos = 0
train = { iterations = 1, ignore_audit = true, grpo.groups = 2, eval.episodes = 2 }
"""


@dataclass(frozen=True)
class Rehearsal:
    out: Path
    seed: int
    scenes: int
    """The seed of those that are measured."""
    changes: str
    """To the recipe, as TOML, with semicolons for line ends."""
    episodes: int
    tiny: bool
    device: str
    workers: int

    @property
    def home(self) -> Path:
        """Rehearsals of one seed share the demonstrations and the baseline."""
        return self.out / f"seed-{self.seed}"

    @property
    def folder(self) -> Path:
        name = hashlib.sha256(self.changes.encode()).hexdigest()[:8]
        return self.home / (f"changed-{name}" if self.changes else "recipe")

    def oneiro(self, *words: object, device: str | None = None) -> dict[str, Any]:
        # Imported here, since every simulator's process imports this file again.
        from oneiro.cli.demo import command_runner

        return command_runner(device or self.device, self.workers)(*words)

    def begin(self) -> None:
        """What the user has before they meet Oneiro."""
        demos, baseline = self.home / "demos", self.home / "baseline"
        robot = Robot(self.home / "robot", self.workers)
        robot.demonstrate(demos, 8 if self.tiny else DEMONSTRATIONS, 100 * self.seed)
        if not baseline.exists():
            self.oneiro("inspect", demos)
            self.oneiro("label", demos, "--all-success")
            self.oneiro(
                "fit", "policy", demos, "--state", "--actions", "absolute", "--size.chunk", CHUNK,
                "--seed", self.seed, "--out", baseline, *("--steps", 20) * self.tiny,
            )  # fmt: skip
        self.measure(baseline, self.home / "baseline.json")

    def improve(self) -> dict[str, Any]:
        """Does whatever `improve` asks, until it has finished."""
        robot, recipe = Robot(self.folder / "robot", self.workers), self.folder / "recipe.toml"
        changes = tomllib.loads(self.changes.replace(";", "\n"))
        table = merged(tomllib.loads(TINY * self.tiny), changes) | {"extends": RECIPE}
        recipe.write_text("".join(f"{key} = {_toml(value)}\n" for key, value in table.items()))
        line = "improve", recipe, "--policy", self.home / "baseline", "--seed", self.seed
        line += "--datasets", self.home / "demos", "--out", self.folder / "run", "--resume"
        while waiting := (result := self.oneiro(*line))["waiting"]:
            if not waiting["record"]:
                raise RuntimeError(f"There is nothing to record, and yet: {waiting['causes']}")
            tasks = defaultdict(list)
            for take in waiting["record"]:
                tasks[take["dataset"], take["policy"]] += [take["task"]] * take["episodes"]
            # Both policies of a trial meet the same scenes.
            seed = 100 * self.seed + 2 * waiting["round"] + (waiting["stage"] == "trials")
            for (dataset, policy), instructions in tasks.items():
                robot.run(Path(dataset), policy, instructions, seed)
        return result

    def rivals(self) -> dict[str, Path]:
        """No world, and as many rollouts: all by the baseline, or in rounds by the latest clone.

        They also get the baseline's trials, which teach `improve` nothing.
        """
        from oneiro.evaluation.rounds import ImproveFolder

        run, robot = ImproveFolder(self.folder / "run"), Robot(self.folder / "robot", self.workers)
        settings, rounds = run.read().settings["clone"], run.finished_rounds()
        baseline, demos, rival = self.home / "baseline", self.home / "demos", self.folder / "rivals"
        flags = [f"--{name}={settings[name]}" for name in ("steps", "rate", "batch", "every")]

        def record(name: str, policy: Path, number: int, episodes: int) -> Path:
            if not (rival / name).exists():
                tasks = list(islice(cycle(ARM_TASKS.values()), episodes))
                robot.run(rival / name, str(policy), tasks, 100 * self.seed + 2 * number)
            return rival / name

        def clone(name: str, datasets: list[Path]) -> Path:
            if not (rival / name).exists():
                given = "--init", baseline, "--successes-only", "--seed", self.seed, *flags
                try:
                    self.oneiro("fit", "policy", *datasets, *given, "--out", rival / name)
                except NothingToLearnError:
                    return baseline
            return rival / name

        first = [run.recordings_of(1).rollouts]
        trials = list(filter(Path.exists, [run.recordings_of(len(rounds)).trials["baseline"]]))
        at_once, in_rounds = [*first, *trials], [*first, demos]
        for later in rounds[1:]:
            share = later.number, later.recorded_episodes
            at_once.append(record(f"baseline-{later.number}", baseline, *share))
            player = clone(f"player-{later.number}", in_rounds)
            in_rounds.append(record(f"rollouts-{later.number}", player, *share))
        return {
            "cloning": clone("at-once", at_once),
            "cloning+demos": clone("with-demos", [*at_once, demos]),
            "cloning+rounds": clone("in-rounds", [*in_rounds, *trials]),
        }

    def measure(self, policy: Path, saved: Path) -> dict[str, float]:
        """Success in all, and in each task."""
        if not saved.exists():
            scenes = "--episodes", self.episodes, "--seed", self.scenes, "--videos", 0
            write_json(saved, self.oneiro("eval", ENV, "--policy", policy, *scenes, device="cpu"))
        found = read_json(saved)
        tasks = {name.split("/")[-1]: task["success"] for name, task in found["tasks"].items()}
        return {"all": found["success"]} | tasks

    def play(self) -> dict[str, Any]:
        if not (saved := self.folder / "result.json").exists():
            self.folder.mkdir(exist_ok=True)
            began, run = time.monotonic(), self.improve()
            policies = self.rivals() | {"oneiro": Path(run["policy"])}
            # A candidate that its trials did not promote is not the user's, but is worth knowing.
            folder = self.folder / f"run/rounds/{len(run['rounds'])}"
            last = folder / "train/policy"
            policies |= {"unpromoted": last} if last.exists() and not run["promoted"] else {}
            policies |= {"before training": folder / "clone"} if (folder / "clone").exists() else {}
            rates = {"baseline": self.measure(self.home / "baseline", self.home / "baseline.json")}
            rates |= {n: self.measure(p, self.folder / f"{n}.json") for n, p in policies.items()}
            found = {"seed": self.seed, "changes": self.changes, "measured": rates, "improve": run}
            write_json(saved, found | {"seconds": round(time.monotonic() - began)})
        return read_json(saved)


def _toml(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key} = {_toml(item)}" for key, item in value.items()) + "}"
    return json.dumps(value)


def _logged(rehearsal: Rehearsal, step: str) -> Any:
    import torch

    torch.set_num_threads(1)
    path = rehearsal.home / f"{'begin' if step == 'begin' else rehearsal.folder.name}.log"
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a", buffering=1) as log, contextlib.redirect_stderr(log):
        return getattr(rehearsal, step)()


def shortfalls(result: dict[str, Any]) -> list[str]:
    rates = result["measured"]
    before, after = rates["baseline"], rates["oneiro"]
    checks = {
        "the baseline is not 25 to 60 %": WEAK[0] <= before["all"] <= WEAK[1],
        "it gained under 15 points": after["all"] - before["all"] >= LEAST_GAIN - 1e-9,
        "a task got worse": all(after[task] >= before[task] for task in before),
        "cloning did as well": all(after["all"] > rates[n]["all"] for n in rates if "cloning" in n),
        "it recorded over 500 episodes": result["improve"]["real_episodes"] <= 500,
    }
    return [fault for fault, holds in checks.items() if not holds]


def describe(result: dict[str, Any]) -> str:
    lines = [
        f"Seed {result['seed']} {result['changes']}: {result['improve']['real_episodes']} "
        f"recorded episodes, {result['seconds']} s. Measured success, %:"
    ]
    for name, rates in result["measured"].items():
        lines.append(f"  {name:<16}" + "  ".join(f"{k} {100 * v:.1f}" for k, v in rates.items()))
    for found in result["improve"]["rounds"]:
        imagined = found["imagined"] and f"{found['imagined']['success']:.0%}"
        said = " ".join([found["reason"], *found["warnings"]])
        lines.append(
            f"  Round {found['number']}: audit {found['audit']}, imagined {imagined}. {said}"
        )
    faults = shortfalls(result)
    return "\n".join([*lines, f"  Missed: {'; '.join(faults)}." if faults else "  The bar is met."])


def main(
    changes: tuple[str, ...] = ("",),
    /,
    *,
    out: Path,
    seeds: int = 3,
    validation: bool = False,
    episodes: int = 500,
    tiny: bool = False,
    jobs: int = 1,
    workers: int = 1,
    device: str = "auto",
) -> None:
    """Run again with the same `out`, it goes on where it stopped. `tiny` only checks the script."""
    seed, scenes = VALIDATION if validation or tiny else FRESH
    rest = 10 if tiny else episodes, tiny, device, workers
    rehearsals = [
        Rehearsal(out.absolute(), seed + number, scenes + number, change, *rest)
        for number in range(seeds)
        for change in changes
    ]
    with ProcessPoolExecutor(jobs, mp_context=CONTEXT) as pool:
        list(pool.map(_logged, rehearsals[:: len(changes)], ["begin"] * seeds))
        for result in pool.map(_logged, rehearsals, ["play"] * len(rehearsals)):
            print(describe(result), flush=True)


if __name__ == "__main__":
    tyro.cli(main)
