"""Is a distilled world as useful as its teacher? Trains in each on `tabletop`, and measures.

python benchmarks/distilling.py --jobs 6
"""

from __future__ import annotations

import contextlib
import io
import shlex
import statistics
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import tyro

from oneiro.cli.demo import command_runner
from oneiro.cli.distill import summarise
from oneiro.core.files import copy_folder
from oneiro.core.processes import CONTEXT, usable_cores
from oneiro.workflows.demo import STARTER
from oneiro.workflows.starter import CLUMSINESS, EXPLORATION

BASELINE = STARTER / "baseline"
COLLECTION_SEED, TEST_SCENES, FIRST_SEED = 950_000, 3_000_000, 2200


def fit_teacher(out: Path) -> None:
    """On episodes of the baseline, a clumsy expert, and a policy trained in the demo's world."""
    command = command_runner("auto", usable_cores())
    command(
        "train", "--recipe", "demo", "--policy", BASELINE, "--world", STARTER / "world",
        "--out", out / "scout", "--seed", 11, "--success.threshold", 0.7, "--resume",
    )  # fmt: skip
    players = (
        (BASELINE, 2600, EXPLORATION),
        ("expert", 2600, CLUMSINESS),
        (out / "scout/policy", 3000, EXPLORATION),
    )
    datasets = [out / f"episodes-{number}" for number in range(len(players))]
    for number, (policy, scenes, noise) in enumerate(players):
        command(
            "collect", "tabletop", "--policy", policy, "--episodes", scenes, *noise, "--resume",
            "--seed", COLLECTION_SEED + number, "--out", datasets[number],
            "--cameras", "front", "--frames", "png",
        )  # fmt: skip
    teacher = out / "teacher"
    command("fit", "world", *datasets, "--recipe", "tabletop-wan", "--out", teacher, "--resume")
    copy_folder(STARTER / "world/starts", teacher / "starts")


def distil(out: Path, workers: int, number: int, flags: str) -> Path:
    student = out / f"student-{number}"
    result = command_runner("auto", workers)(
        "distill", out / "teacher", "--policy", BASELINE, "--out", student, "--resume",
        "--fidelity-groups", 144, *shlex.split(flags),
    )  # fmt: skip
    print(summarise(result), flush=True)
    return student


def gain(episodes: int, workers: int, world: Path, seed: int) -> float:
    import torch

    torch.set_num_threads(1)
    command, run = command_runner("auto", workers), world.with_name(f"{world.name}-run-{seed}")
    with contextlib.redirect_stderr(io.StringIO()):
        trained = command(
            "train", "--recipe", "demo", "--policy", BASELINE, "--world", world, "--out", run,
            "--seed", seed, "--eval.env", "None", "--eval.every", 10**6, "--resume",
        )  # fmt: skip
        result = command(
            "eval", "tabletop", "--policy", trained["policy"], "--baseline", BASELINE,
            "--episodes", episodes, "--seed", TEST_SCENES + seed, "--videos", 0, "--device", "cpu",
        )  # fmt: skip
    print(
        f"{world.name} seed {seed}: imagined {trained['imagined']['success']:.1%}, measured "
        f"{result['baseline']['success']:.1%} to {result['success']:.1%}, {result['verdict']}",
        flush=True,
    )
    return float(result["comparison"]["gain"])


def main(
    students: tuple[str, ...] = ("",),
    /,
    out: Path = Path("runs/distilling"),
    seeds: int = 3,
    episodes: int = 1000,
    jobs: int = 1,
) -> None:
    """Each of `students`, after `--`, is a quoted set of flags for `distill`."""
    if not (out / "teacher/starts").exists():
        fit_teacher(out)
    workers = max(1, usable_cores() // (1 + len(students)))
    measure = partial(gain, episodes, max(1, usable_cores() // (1 + seeds)))
    with ProcessPoolExecutor(jobs, mp_context=CONTEXT) as pool:

        def train_in(world: Path) -> list:
            return [pool.submit(measure, world, FIRST_SEED + n) for n in range(seeds)]

        distilled = pool.map(partial(distil, out, workers), range(len(students)), students)
        runs = {out / "teacher": train_in(out / "teacher")}
        runs |= {student: train_in(student) for student in distilled}
        for world, jobs_of_world in runs.items():
            mean = statistics.mean(job.result() for job in jobs_of_world)
            print(f"{world.name} gains {100 * mean:.1f} measured points on average.")


if __name__ == "__main__":
    tyro.cli(main)
