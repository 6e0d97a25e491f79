"""Compares training settings by measured success on validation scenes.

python benchmarks/sweep.py --jobs 2 -- "" "--keyframe-share 0.25"
"""

from __future__ import annotations

import contextlib
import io
import re
import shlex
import tempfile
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from statistics import fmean

import tyro

from oneiro.cli.demo import command_runner
from oneiro.core.processes import CONTEXT
from oneiro.training.run_folder import RunFolder
from oneiro.workflows.demo import STARTER

# Neither the scenes that `demo` is judged on, nor the seeds that it is usually given.
VALIDATION_SCENES, FIRST_SEED = 600_000, 1000


def trial(inputs: Path, episodes: int, keep: Path | None, flags: str, seed: int) -> str:
    import torch

    torch.set_num_threads(1)
    command = command_runner("auto", workers=1)
    with tempfile.TemporaryDirectory() as scratch, contextlib.redirect_stderr(io.StringIO()):
        run = RunFolder((keep or Path(scratch)) / re.sub(r"[^\w.]+", "-", f"{seed} {flags}"))
        trained = command(
            "train", "--recipe", "demo", "--policy", inputs / "baseline",
            "--world", inputs / "world", "--out", run.path, "--resume", "--seed", seed,
            "--eval.env", "None", "--eval.every", 10**6, *shlex.split(flags),
        )  # fmt: skip
        scenes = "--episodes", episodes, "--seed", VALIDATION_SCENES, "--videos", 0
        result = command_runner("cpu", workers=1)(
            "eval", "tabletop", "--policy", trained["policy"], *scenes
        )
        rows = run.read_metrics()[1:]
        useful = fmean(row["train/useful_groups"] for row in rows)
    return (
        f"{flags or 'the recipe':<50} seed {seed}: imagined {trained['imagined']['success']:.1%}, "
        f"measured {result['success']:.1%}, unsafe {result['unsafe']:.1%}, "
        f"useful groups {useful:.1%}, {len(rows)} iterations"
    )


def main(
    settings: tuple[str, ...],
    /,
    inputs: Path = STARTER,
    seeds: int = 3,
    episodes: int = 500,
    jobs: int = 1,
    keep: Path | None = None,
) -> None:
    """Trains each quoted set of flags `seeds` times, from the baseline and world in `inputs`.

    The runs stay in `keep`, if that is given.
    """
    trials = [(flags, FIRST_SEED + number) for number in range(seeds) for flags in settings]
    with ProcessPoolExecutor(jobs, mp_context=CONTEXT) as pool:
        for line in pool.map(partial(trial, inputs, episodes, keep), *zip(*trials, strict=True)):
            print(line, flush=True)


if __name__ == "__main__":
    tyro.cli(main)
