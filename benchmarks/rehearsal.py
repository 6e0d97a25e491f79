"""A user of docs/real-arm.md, played from their demonstrations to a verdict.

python benchmarks/rehearsal.py --out runs/rehearsal
python benchmarks/rehearsal.py --out runs/rehearsal --policy diffusion --seeds 224 --no-cloning
    --scenes 200 "--flags=--rounds 1 --budget 200"

It needs `lerobot`. That records every episode, through the plug-in in `rehearsal_robot`, and trains
the base policy. Oneiro gets the recordings, and never the simulator.
"""

from __future__ import annotations

import json
import multiprocessing
import os
import re
import shlex
import shutil
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import rehearsal_training
import tyro
from lerobot.datasets.aggregate import aggregate_datasets
from lerobot.scripts import lerobot_record, lerobot_rollout
from rehearsal_measure import measure

from oneiro.cli.main import main as oneiro_main
from oneiro.core.files import read_json, write_json
from oneiro.envs.tabletop.spec import ARM_TASKS

GUIDE = Path(__file__).parents[1] / "docs/real-arm.md"
WEAK, LEAST_GAIN = (25, 60), 20
PROGRAMS = {
    "oneiro": oneiro_main,
    "lerobot-record": lerobot_record.main,
    "lerobot-rollout": lerobot_rollout.main,
    "lerobot-train": rehearsal_training.train,
}
RECORDING = """
--dataset.push_to_hub=false --dataset.reset_time_s=0 --play_sounds=false
--dataset.streaming_encoding=true --dataset.encoder_queue_maxsize=1000 --dataset.encoder_threads=1
"""
TRAINING = """
--policy.device=cpu --policy.push_to_hub=false --trackio.enable=false --num_workers=0
--batch_size=32 --use_policy_training_preset=false --optimizer.type=adamw
--optimizer.weight_decay=0.05 --scheduler.type=cosine_annealing_with_warmup
--scheduler.num_warmup_steps=100
"""
# Each runs 12 actions from a call, as a residual does, so no gain comes from a shorter chunk.
NETWORKS = {
    "act": """
        --policy.chunk_size=12 --policy.dim_model=96 --policy.n_heads=4 --policy.dim_feedforward=256
        --policy.n_encoder_layers=2 --policy.use_vae=false --policy.dropout=0 --policy.pre_norm=true
    """,
    "diffusion": """
        --policy.horizon=16 --policy.down_dims=[32,64] --policy.diffusion_step_embed_dim=32
        --policy.noise_scheduler_type=DDIM --policy.num_inference_steps=4
        --policy.prediction_type=sample --policy.drop_n_last_frames=3
    """,
}


@dataclass(frozen=True)
class Rehearsal:
    """Run again with the same `out`, it goes on where it stopped."""

    out: Path
    policy: Literal["act", "diffusion"] = "act"
    seeds: tuple[int, ...] = (221, 222, 223)
    """They share the demonstrations and the base policy."""
    cloning: bool = True
    demonstrations: int = 24
    steps: int = 1200
    """Of the base policy's training. Cloning gets half as many."""
    rollouts: int = 200
    """For cloning."""
    scenes: int = 500
    flags: str = ""
    """Further ones for `oneiro improve`."""

    def run(self, *words: object) -> str:
        """What the command printed."""
        printed = self.out / f"printed-{os.getpid()}"

        def command() -> None:
            with printed.open("w") as output, (self.out / "log").open("a") as log:
                os.dup2(output.fileno(), 1)
                os.dup2(log.fileno(), 2)
            sys.argv = list(map(str, words))
            sys.exit(PROGRAMS[sys.argv[0]]())

        in_fork(command, f"`{words[0]} {words[1]}` failed. See {self.out / 'log'}.")
        text = printed.read_text()
        printed.unlink()
        return text

    def record(self, root: Path, episodes: int, seed: int, *command: object) -> list[int]:
        """With LeRobot alone. Returns the numbers of the successes."""
        notes, parts = root.with_suffix(".jsonl"), [root.with_name(task) for task in ARM_TASKS]
        if not root.exists():
            notes.unlink(missing_ok=True)
            for part, instruction in zip(parts, ARM_TASKS.values(), strict=True):
                shutil.rmtree(part, ignore_errors=True)
                self.run(
                    *command, *robot_flags(seed, notes), *RECORDING.split(),
                    f"--dataset.root={part}", f"--dataset.repo_id=local/rollout_{part.name}",
                    f"--dataset.single_task={instruction}",
                    f"--dataset.num_episodes={episodes // len(parts)}",
                )  # fmt: skip
            merge(parts, root)
        outcomes = map(json.loads, notes.read_text().splitlines())
        return [number for number, own in enumerate(outcomes) if own["succeeded_at"] is not None]

    def train(self, out: Path, dataset: Path, *flags: str) -> Path:
        if not (out / rehearsal_training.WHOLE).exists():
            shutil.rmtree(out, ignore_errors=True)
            data = "--dataset.repo_id=local/episodes", f"--dataset.root={dataset}"
            self.run("lerobot-train", f"--output_dir={out}", *data, *TRAINING.split(), *flags)
        return out / rehearsal_training.WHOLE

    def base(self) -> Path:
        """What the user has before they meet Oneiro."""
        demos = self.out / "demos"
        teleoperation = "lerobot-record", "--teleop.type=tabletop_leader"
        self.record(demos, self.demonstrations, 1, *teleoperation)
        return self.train(
            self.out / self.policy / "base", demos, f"--policy.type={self.policy}",
            "--policy.pretrained_backbone_weights=null", "--policy.n_action_steps=12",
            *NETWORKS[self.policy].split(), f"--steps={self.steps}", "--optimizer.lr=1e-3",
        )  # fmt: skip

    def clone(self, base: Path) -> Path:
        """The base, trained further on the demonstrations and its own successes."""
        folder = self.out / self.policy / "cloning"
        folder.mkdir(exist_ok=True)
        playing = "lerobot-rollout", "--strategy.type=episodic", f"--policy.path={base}"
        successes = self.record(folder / "rollouts", self.rollouts, 2, *playing)
        merge([self.out / "demos", folder / "rollouts"], folder / "all")
        kept = [*range(self.demonstrations), *(self.demonstrations + n for n in successes)]
        return self.train(
            folder / "clone", folder / "all", f"--dataset.episodes={kept}",
            f"--policy.path={base.parent / rehearsal_training.NARROW}",
            f"--steps={self.steps // 2}", "--optimizer.lr=5e-4",
        )  # fmt: skip

    def improve(self, base: Path, folder: Path, seed: int) -> dict[str, Any]:
        """The guide's commands, with its recipe. Only the robot's flags differ."""
        os.chdir(folder)
        for name, target in (("demos", self.out / "demos"), ("policy", base)):
            if not Path(name).exists():
                shutil.copytree(target, name)
        recipe = re.search(r"```toml\n(.*?)```", GUIDE.read_text(), re.DOTALL)[1]
        flags = json.dumps(robot_flags(10 * seed, Path("notes.jsonl")))
        recipe = re.sub(r"flags = \[.*?\n\]", f"flags = {flags}", recipe, flags=re.DOTALL)
        Path("arm.toml").write_text(recipe)
        self.run("oneiro", "label", "demos", "--all-success")
        line = "oneiro", "improve", "arm.toml", "--out", "run", "--seed", seed, "--resume", "--json"
        line += tuple(shlex.split(self.flags))
        while waiting := (result := json.loads(self.run(*line)))["waiting"]:
            if not waiting["record"]:
                raise RuntimeError(f"There is nothing to record, and yet: {waiting['causes']}")
            self.run(*waiting["record"][0]["command"])  # This is all that run/record.sh holds.
        if result["promoted"] and not Path("better").exists():
            self.run("oneiro", "export", "run", "--out", "better")
        return result

    def measured(self, policy: Path, saved: Path, seed: int) -> dict[str, float]:
        """Success in %, in all and in each task."""
        if not saved.exists():
            in_fork(
                lambda: write_json(saved, measure(policy, 10 * seed + 2, self.scenes)),
                f"{policy} could not be measured.",
            )
        outcomes = read_json(saved)
        outcomes = {"all": [one for own in outcomes.values() for one in own]} | outcomes
        return {task: 100 * sum(own) / len(own) for task, own in outcomes.items()}

    def play(self, seed: int) -> dict[str, Any]:
        base, folder = self.base(), self.out / self.policy / f"seed-{seed}"
        folder.mkdir(exist_ok=True)
        result = self.improve(base, folder, seed)
        policies = {"base": base}
        if result["promoted"]:
            policies["oneiro"] = folder / "better"
        elif (last := folder / f"run/rounds/{len(result['rounds'])}/train/policy").exists():
            policies["unpromoted"] = last  # It is not the user's, but is worth knowing.
        if self.cloning:
            policies["cloning"] = self.clone(base)
        rates = {n: self.measured(p, folder / f"{n}.json", seed) for n, p in policies.items()}
        write_json(folder / "result.json", {"seed": seed, "measured": rates, "improve": result})
        return read_json(folder / "result.json")


def in_fork(work: Callable[[], object], failure: str) -> None:
    """A fresh interpreter would spend ten seconds on importing LeRobot."""
    process = multiprocessing.get_context("fork").Process(target=work)
    process.start()
    process.join()
    if process.exitcode:
        raise RuntimeError(failure)


def robot_flags(seed: int, notes: Path) -> list[str]:
    plugin = "--robot.discover_packages_path=rehearsal_robot", "--robot.type=tabletop_arm"
    return [*plugin, f"--robot.seed={seed}", f"--robot.notes={notes}"]


def merge(roots: list[Path], out: Path) -> None:
    names = [f"local/{root.name}" for root in roots]
    if not out.exists():
        in_fork(lambda: aggregate_datasets(names, "local/all", roots, out), f"{out} is unfinished.")


def shortfalls(rates: dict[str, dict[str, float]]) -> list[str]:
    before, after = rates["base"], rates.get("oneiro", rates["base"])
    checks = {
        "the base is not 25 to 60 %": WEAK[0] <= before["all"] <= WEAK[1],
        f"it gained under {LEAST_GAIN} points": after["all"] - before["all"] >= LEAST_GAIN - 1e-9,
        "a task got worse": all(after[task] >= before[task] for task in before),
    }
    return [fault for fault, holds in checks.items() if not holds]


def describe(result: dict[str, Any]) -> str:
    episodes = result["improve"]["real_episodes"]
    lines = [f"Seed {result['seed']}: {episodes} recorded episodes. Measured success, %:"]
    for name, rates in result["measured"].items():
        lines.append(f"  {name:<12}" + "  ".join(f"{k} {v:.1f}" for k, v in rates.items()))
    for played in result["improve"]["rounds"]:
        imagined = played["imagined"] and f"{played['imagined']['success']:.0%}"
        lines.append(f"  Round {played['number']}: audit {played['audit']}, imagined {imagined}.")
    faults = shortfalls(result["measured"])
    return "\n".join([*lines, f"  Missed: {'; '.join(faults)}." if faults else "  The bar is met."])


if __name__ == "__main__":
    rehearsal = tyro.cli(Rehearsal)
    rehearsal = Rehearsal(**vars(rehearsal) | {"out": rehearsal.out.absolute()})
    rehearsal.out.mkdir(parents=True, exist_ok=True)
    for seed in rehearsal.seeds:
        print(describe(rehearsal.play(seed)), flush=True)
