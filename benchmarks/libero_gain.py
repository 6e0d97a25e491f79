"""A run of `improve` on LIBERO against cloning alone, from as many real episodes.

oneiro improve libero-spatial-0 --seed 5 --out runs/libero
python benchmarks/libero_gain.py runs/libero --out runs/libero-cloning
"""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
import tyro
from PIL import Image, ImageDraw

from oneiro.backend.device import pick_device
from oneiro.cli.options import settings_in
from oneiro.cli.terminal import Terminal
from oneiro.core.processes import usable_cores
from oneiro.core.records import from_plain
from oneiro.episodes.corpus import Corpus
from oneiro.evaluation.evaluate import evaluate, recordings_folder
from oneiro.evaluation.replays import imagine_again
from oneiro.evaluation.results import Score, read_evaluation
from oneiro.evaluation.rounds import ImproveFolder
from oneiro.evaluation.verdict import explain, judge
from oneiro.fitting.cloning import clone_policy
from oneiro.fitting.coaching import clone_coach, teach_policy
from oneiro.rollout.collect import collect
from oneiro.workflows.improve.plan import ImprovePlan, plan_rounds
from oneiro.workflows.improve.settings import Recipe
from oneiro.world.imagination import Imagination
from oneiro.world.loading import load_world

MOMENTS, LABEL_WIDTH = 8, 64


def clone_alone(
    plan: ImprovePlan, run: ImproveFolder, out: Path, device: torch.device, workers: int
) -> dict[str, Path]:
    """The first round is the run's own. In each later one the clone plays, and learns on."""
    policy, stages = run.round(1).clone, plan.stages
    datasets = [*plan.given_datasets(run), run.round(1).episodes]
    shared = {"workers": workers, "monitor": Terminal()}
    for number, count in enumerate(plan.recorded[1:], start=2):
        episodes, clone = out / f"episodes-{number}", out / f"clone-{number}"
        recording = replace(
            stages.collect, policy=str(policy), episodes=count, limit=count,
            seed=plan.seed("collect", number),
        )  # fmt: skip
        collect(plan.env, recording, episodes, device="cpu", resume=True, **shared)
        datasets = [*datasets, episodes] if plan.loop.clone_all else [episodes]
        cloning = replace(stages.clone, init=policy, successes_only=True)
        clone_policy(datasets, cloning, clone, device, resume=True, **shared)
        policy = clone
    if not stages.coach:
        return {"cloning": policy}

    # All that a coach brings but its training. Of the world, only the encoder is used.
    world, coach, taught = run.round(1).world, out / "coach", out / "taught"
    if not taught.exists():
        clone_coach(datasets, world, policy, stages.coach, coach, device, **shared)
        teach_policy(
            datasets, world, coach, policy, stages.coach.teach, taught, device,
            horizon=stages.train.horizon, **shared,
        )  # fmt: skip
    return {"cloning": policy, "untrained-coach": taught}


def final_score(plan: ImprovePlan, policy: Path, out: Path, workers: int) -> Score:
    if not out.exists():
        judging = replace(plan.stages.final, policy=str(policy), seed=plan.seed("final"), videos=0)
        evaluate(
            plan.final_env, judging, out, device="cpu", workers=workers, resume=True,
            monitor=Terminal(),
        )  # fmt: skip
    return settings_in(read_evaluation(out), Score)


def real_above_imagined(run: ImproveFolder, scene: int) -> Image.Image:
    """For each policy. The world gets the first frame and the actions, and no other frame."""
    world = load_world(run.round(len(run.finished_rounds())).world, torch.device("cpu"))
    spec, rows = world.config.spec, {}
    for role, name in (("baseline", "Before"), ("policy", "After")):
        corpus = Corpus.of_world([recordings_folder(run.final, role)], spec, "The world")
        (episode,) = corpus.stream([scene])
        played = imagine_again(Imagination(world), episode)
        moments = np.linspace(0, len(episode) - 1, MOMENTS + 1).astype(int)[1:]
        rows[f"{name},\nreal"] = np.hstack(episode.frames[moments, 0])
        rows[f"{name},\nimagined"] = np.hstack(played.frames[moments, 0])
    margins = (0, 0), (LABEL_WIDTH, 0), (0, 0)
    picture = Image.fromarray(np.pad(np.vstack([*rows.values()]), margins, constant_values=255))
    for number, label in enumerate(rows):
        ImageDraw.Draw(picture).text((4, (number + 0.35) * spec.height), label, fill="black")
    return picture


def main(
    run: Path, /, *, out: Path, scene: int = 0, workers: int | None = None, device: str = "auto"
) -> None:
    """It can start once the run has its first world, and goes on where it stopped.

    With a finished run it prints the comparison, and draws that `scene` of the final evaluation.
    """
    folder = ImproveFolder(run)
    recipe = from_plain(Recipe, folder.read().settings, folder.record)
    plan = plan_rounds(recipe, folder.record, folder)
    workers, scores = workers or usable_cores(), {}
    for name, policy in clone_alone(plan, folder, out, pick_device(device), workers).items():
        scores[name] = final_score(plan, policy, out / f"final-{name}", workers)
        print(f"With no imagination, {name}: measured {scores[name].success:.1%}.")
    if final := folder.read_final():
        print(f"Baseline: measured {final.baseline.success:.1%}. Oneiro: {final.success:.1%}.")
        for name, other in ({"the baseline": final.baseline} | scores).items():
            found = judge(settings_in(final, Score), other).comparison
            print(f"Against {name}: {found.verdict}. {explain(found)}")
        real_above_imagined(folder, scene).save(out / "frames.png")


if __name__ == "__main__":
    tyro.cli(main)
