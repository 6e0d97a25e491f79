"""What the recipe `libero-spatial-0` gains on LIBERO tasks, beside cloning the successes.

    python benchmarks/libero_gain.py --out runs/libero --envs libero/spatial/0 libero/object/0

Finished parts are kept, so it can be run again to go on, or only to print the table.
"""

from __future__ import annotations

import json
from contextlib import closing
from pathlib import Path

import numpy as np
import torch
import tyro
from residual_rivals import Trial

from oneiro.backend.device import pick_device
from oneiro.backend.noise import derive_seed
from oneiro.cli.main import execute
from oneiro.core.files import write_json
from oneiro.core.processes import usable_cores
from oneiro.envs.options import SimulatorOptions
from oneiro.envs.real import RealEnv
from oneiro.envs.registry import find_env
from oneiro.evaluation.rounds import ImproveFolder
from oneiro.nn.dinov2 import open_encoder
from oneiro.rollout.actors import open_player

COLUMNS = "Task", "Seed", "Audit", "Baseline", "Oneiro", "Imagined", "Cloning"
NOTE = "Cells are success in %, measured unless imagined. * promoted nothing, and so gains 0."


def score_cloning(run: ImproveFolder, workers: int) -> dict[str, float]:
    """It records as many episodes as the run did, and plays the run's final scenes."""
    settings, final = run.read().settings, run.read_final()
    name, scenes, seed = settings["env"], settings["final"]["episodes"], settings["seed"]
    recorded = [one.recorded_episodes for one in run.finished_rounds()]
    seeds = [derive_seed(seed, "rivals", number) % 2**32 for number in range(len(recorded))]
    encoder = open_encoder(Path(settings["encoder"])).load(pick_device())
    base = open_player(str(run.baseline), find_env(name), "auto")
    torch.manual_seed(seed)
    with closing(RealEnv(find_env(name).with_training_layouts(), (), workers)) as env:
        cloned = Trial(env, base, encoder).improve(seeds, recorded[0], ["cloning"])["cloning"]

    kind = find_env(name, SimulatorOptions(init_states=settings["final"]["init_states"]))
    with closing(RealEnv(kind, (), workers)) as env:
        trial = Trial(env, base, encoder)
        if final is None or final.baseline is None:  # Nothing was promoted.
            before = after = trial.successes(seed, scenes, None) / scenes
        else:
            seed, before, after = final.protocol.seed, final.baseline.success, final.success
        cloning = trial.successes(seed, scenes, cloned) / scenes
    return {"baseline": before, "oneiro": after, "cloning": cloning}


def main(
    *,
    out: Path,
    envs: tuple[str, ...] = ("libero/spatial/0",),
    seeds: tuple[int, ...] = (0, 1),
    recipe: str = "libero-spatial-0",
    workers: int | None = None,
) -> None:
    workers = workers or usable_cores()
    rows, gains = [COLUMNS, ("---",) * len(COLUMNS)], []
    for env in envs:
        for seed in seeds:
            run = ImproveFolder(out / f"{env.replace('/', '-')}-{seed}")
            flags = "--env", env, "--seed", seed, "--out", run.path, "--workers", workers
            execute(["improve", recipe, *map(str, flags), "--resume"])
            if not (kept := run.path.with_suffix(".json")).exists():
                write_json(kept, score_cloning(run, workers))
            scores, last = json.loads(kept.read_text()), run.finished_rounds()[-1]
            before, after, cloning = (100 * scores[k] for k in ("baseline", "oneiro", "cloning"))
            imagined = f"{100 * last.imagined.success:.0f}" if last.imagined else ""
            ours = f"{after:.1f}" if last.promoted else f"{after:.1f}*"
            cells = f"{before:.1f}", ours, imagined, f"{cloning:.1f}"
            rows.append((env, str(seed), str(last.audit), *cells))
            gains.append((after - before, max(0, cloning - before)))
    ours_gain, cloning_gain = np.mean(gains, axis=0)
    rows.append(("Mean gain", "", "", "", f"{ours_gain:+.1f}", "", f"{cloning_gain:+.1f}"))
    print("\n".join([*(f"| {' | '.join(row)} |" for row in rows), "", NOTE]))


if __name__ == "__main__":
    tyro.cli(main)
