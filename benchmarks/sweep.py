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
from oneiro.runs.folder import RunFolder
from oneiro.workflows.demo import DemoSettings

# Neither the scenes that `demo` is judged on, nor the seeds that it is usually given.
VALIDATION_SCENES, FIRST_SEED = 600_000, 1000
FRESH_SCENES, FRESH_SEED = 8_000_000, 200


def trial(
    recipe: str | None,
    inputs: Path,
    scenes: tuple[object, ...],
    keep: Path | None,
    flags: str,
    seed: int,
) -> str:
    import torch

    torch.set_num_threads(1)
    command = command_runner("auto", workers=1)
    with tempfile.TemporaryDirectory() as scratch, contextlib.redirect_stderr(io.StringIO()):
        run = RunFolder((keep or Path(scratch)) / re.sub(r"[^\w.]+", "-", f"{seed} {flags}"))
        trained = command(
            "train", *(("--recipe", recipe) if recipe else ()), "--policy", inputs / "baseline",
            "--world", inputs / "world", "--out", run.path, "--resume", "--seed", seed,
            "--eval.env", "None", "--eval.every", 10**6, *shlex.split(flags),
        )  # fmt: skip
        result = command_runner("cpu", workers=1)(
            "eval", "tabletop", "--policy", trained["policy"], *scenes
        )
        rows = run.read_metrics()[1:]
        useful = fmean(row["train/useful_groups"] for row in rows)
    rates = [row["imagined/unsafe"] for row in rows if "imagined/unsafe" in row]
    unsafe = f" and unsafe {rates[-1]:.1%}" if rates else ""
    return (
        f"{flags or recipe or 'the defaults':<50} seed {seed}: "
        f"imagined {trained['imagined']['success']:.1%}"
        f"{unsafe}, measured {result['success']:.1%}, unsafe {result['unsafe']:.1%}, "
        f"safe success {result['safe_success']:.1%}, "
        f"useful groups {useful:.1%}, {len(rows)} iterations"
    )


def main(
    settings: tuple[str, ...],
    /,
    safe: bool = False,
    defaults: bool = False,
    inputs: Path | None = None,
    fresh: bool = False,
    seeds: int = 3,
    episodes: int = 500,
    jobs: int = 1,
    keep: Path | None = None,
) -> None:
    """Trains each quoted set of flags `seeds` times, from the baseline and world in `inputs`.

    They are the demo's by default, or with `safe` those of `demo --safe`. `fresh` takes seeds and
    scenes on which no setting is ever chosen. With `defaults` no recipe is used. The runs stay in
    `keep`, if that is given.
    """
    first, layouts = (FRESH_SEED, FRESH_SCENES) if fresh else (FIRST_SEED, VALIDATION_SCENES)
    scenes = "--episodes", episodes, "--seed", layouts, "--videos", 0
    demo = DemoSettings(safe=safe)
    recipe, inputs = None if defaults else demo.training_recipe, inputs or demo.packaged
    line = "eval", "tabletop", "--policy", inputs / "baseline", *scenes
    before = command_runner("cpu", workers=1)(*line)
    print(f"the baseline: measured {before['success']:.1%}, unsafe {before['unsafe']:.1%}")
    run = partial(trial, recipe, inputs, scenes, keep)
    trials = [(flags, first + number) for number in range(seeds) for flags in settings]
    with ProcessPoolExecutor(jobs, mp_context=CONTEXT) as pool:
        for outcome in pool.map(run, *zip(*trials, strict=True)):
            print(outcome, flush=True)


if __name__ == "__main__":
    tyro.cli(main)
