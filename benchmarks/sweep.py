"""Compares training settings by measured success on validation scenes.

python benchmarks/sweep.py --jobs 2 -- "" "--keyframe-share 0.25"
"""

from __future__ import annotations

import contextlib
import io
import shlex
import tempfile
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import tyro

from oneiro.cli.demo import command_runner
from oneiro.core.processes import CONTEXT
from oneiro.workflows.demo import STARTER

# Neither the scenes that `demo` is judged on, nor the seeds that it is usually given.
VALIDATION_SCENES, FIRST_SEED = 600_000, 1000


def trial(inputs: Path, episodes: int, flags: str, seed: int) -> str:
    import torch

    torch.set_num_threads(1)
    command = command_runner("auto", workers=1)
    with tempfile.TemporaryDirectory() as run, contextlib.redirect_stderr(io.StringIO()):
        trained = command(
            "train", "--recipe", "demo", "--policy", inputs / "baseline",
            "--world", inputs / "world", "--out", run, "--seed", seed,
            "--eval.env", "None", "--eval.every", 10**6, *shlex.split(flags),
        )  # fmt: skip
        scenes = "--episodes", episodes, "--seed", VALIDATION_SCENES, "--videos", 0
        result = command("eval", "tabletop", "--policy", trained["policy"], *scenes)
    return (
        f"{flags or 'the recipe':<50} seed {seed}: imagined {trained['imagined']['success']:.1%}, "
        f"measured {result['success']:.1%}, unsafe {result['unsafe']:.1%}"
    )


def main(
    settings: tuple[str, ...],
    /,
    inputs: Path = STARTER,
    seeds: int = 3,
    episodes: int = 500,
    jobs: int = 1,
) -> None:
    """Trains each quoted set of flags `seeds` times, from the baseline and world in `inputs`."""
    trials = [(flags, FIRST_SEED + number) for flags in settings for number in range(seeds)]
    with ProcessPoolExecutor(jobs, mp_context=CONTEXT) as pool:
        for line in pool.map(partial(trial, inputs, episodes), *zip(*trials, strict=True)):
            print(line, flush=True)


if __name__ == "__main__":
    tyro.cli(main)
