"""What the recipe `libero-spatial-0` gains on LIBERO tasks, beside cloning the successes.

    python benchmarks/libero_gain.py --out runs/libero --jobs 6 --workers 5

Finished parts are kept, so it can be run again to go on, or only to print the table.
"""

from __future__ import annotations

from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stderr
from dataclasses import dataclass
from itertools import product
from pathlib import Path

import numpy as np
import tyro
from residual_rivals import CLONING_STEPS, cloning_bursts

import oneiro
from oneiro.algorithms.residual.base import Algorithm
from oneiro.algorithms.residual.optimise import Bursts
from oneiro.algorithms.residual.registry import ALGORITHMS
from oneiro.core.processes import CONTEXT
from oneiro.data.dataset import Dataset
from oneiro.evaluation.results import read_evaluation
from oneiro.evaluation.rounds import ImproveFolder

COLUMNS = "Task", "Seed", "Demonstrations", "Audit", "Baseline", "Oneiro", "Imagined", "Cloning"
NOTE = "Cells are success in %, measured unless imagined. * promoted nothing, and so gains 0."


class Cloning(Algorithm):
    """Imitates the residuals of the recorded successes, and imagines nothing."""

    def train(self) -> Bursts:
        within_reach = self.data.within_reach[self.data.last_rows]
        return cloning_bursts(self.data.of_episodes(within_reach), self.actor)


ALGORITHMS["cloning"] = Cloning


@dataclass(frozen=True)
class Run:
    env: str
    seed: int
    out: Path
    recipe: str
    workers: int | None

    @property
    def folder(self) -> ImproveFolder:
        return ImproveFolder(self.out / f"{self.env.replace('/', '-')}-{self.seed}")

    def beside(self, name: str) -> Path:
        return Path(f"{self.folder.path}-{name}")

    def play(self) -> None:
        """The rival learns from the run's own episodes, and plays its final scenes."""
        run, shared = self.folder, {"workers": self.workers, "resume": True}
        with self.beside("log").open("a") as log, redirect_stderr(log):
            oneiro.improve(self.recipe, env=self.env, seed=self.seed, out=run.path, **shared)
            oneiro.train(
                world=run.round(len(run.finished_rounds())).world, algorithm="cloning",
                iterations=CLONING_STEPS, ignore_audit=True, out=self.beside("clone"), resume=True,
            )  # fmt: skip
            final, table = run.read_final(), run.read().settings["final"]
            oneiro.evaluate(
                self.env, policy=self.beside("clone") / "policy",
                baseline=None if final else run.baseline,
                seed=final.protocol.seed if final else self.seed, episodes=table["episodes"],
                init_states=table["init_states"], videos=0, out=self.beside("cloning"), **shared,
            )  # fmt: skip

    def scores(self) -> tuple[float, float, float]:
        """Of the baseline, of the policy that the run kept, and of the rival, in %."""
        final, cloning = self.folder.read_final(), read_evaluation(self.beside("cloning"))
        baseline = (final or cloning).baseline
        assert baseline is not None
        return 100 * baseline.success, 100 * (final or baseline).success, 100 * cloning.success

    def row(self) -> tuple[str, ...]:
        last, (before, after, cloning) = self.folder.finished_rounds()[-1], self.scores()
        shown = len(Dataset(self.folder.demonstrations).entries)
        imagined = f"{100 * last.imagined.success:.0f}" if last.imagined else ""
        ours = f"{after:.1f}" if last.promoted else f"{after:.1f}*"
        cells = f"{before:.1f}", ours, imagined, f"{cloning:.1f}"
        return self.env, str(self.seed), str(shown), str(last.audit), *cells


def main(
    *,
    out: Path,
    envs: tuple[str, ...] = ("libero/spatial/0", "libero/spatial/2", "libero/object/0"),
    seeds: tuple[int, ...] = (0, 1),
    recipe: str = "libero-spatial-0",
    jobs: int = 1,
    workers: int | None = None,
) -> None:
    out.mkdir(parents=True, exist_ok=True)
    runs = [Run(env, seed, out, recipe, workers) for env, seed in product(envs, seeds)]
    if jobs > 1:
        with ProcessPoolExecutor(jobs, mp_context=CONTEXT) as pool:
            list(pool.map(Run.play, runs))
    else:
        for run in runs:
            run.play()
    before, after, cloning = np.array([run.scores() for run in runs]).T
    ours, theirs = np.mean(after - before), np.maximum(0, cloning - before).mean()
    gains = "Mean gain", "", "", "", "", f"{ours:+.1f}", "", f"{theirs:+.1f}"
    rows = [COLUMNS, ("---",) * len(COLUMNS), *(run.row() for run in runs), gains]
    print("\n".join([*(f"| {' | '.join(row)} |" for row in rows), "", NOTE]))


if __name__ == "__main__":
    tyro.cli(main)
