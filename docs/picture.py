"""Draws the README's picture from a finished demo: python docs/picture.py runs/demo"""

from __future__ import annotations

import sys
from pathlib import Path

import numpy as np
import torch
from matplotlib.figure import Figure

from oneiro.data.dataset import Dataset
from oneiro.data.starts import StartBatch
from oneiro.evaluation.real.evaluate import recordings_folder
from oneiro.rollout.imagined import replay_actions
from oneiro.world_model.video.imagination import Imagination
from oneiro.world_model.video.loading import load_world

COLUMNS, VISIBLE_ROWS = 7, slice(8, 54)


def main(run: Path) -> None:
    """Shows the first filmed scene that only the trained policy solved."""
    folders = (recordings_folder(run / "evaluations/001", role) for role in ("baseline", "policy"))
    films = [data.stream(range(len(data)), ["front"]) for data in map(Dataset, folders)]
    before, after = next((b, a) for b, a in zip(*films, strict=True) if a.succeeded > b.succeeded)
    world = load_world(run / "world", torch.device("cpu"))
    start = StartBatch.at(after, 0, world.config.spec.action.rest)
    dreamt = np.concatenate(
        [after.frames[:1], replay_actions(Imagination(world), start, [after.actions])[0].frames]
    )
    strips = {
        "Before\n(real)": before.frames,
        "After\n(real)": after.frames,
        "Same actions\n(imagined)": dreamt,
    }
    steps = np.linspace(0, after.success.argmax(), COLUMNS).astype(int)
    figure = Figure(figsize=(10, 2.95), layout="constrained")
    for row, (name, frames) in zip(figure.subplots(3, COLUMNS), strips.items(), strict=True):
        row[0].set_ylabel(name, rotation=0, ha="right", va="center")
        for axes, step in zip(row, steps, strict=True):
            axes.imshow(frames[step, 0, VISIBLE_ROWS], interpolation="nearest")
            axes.set(xticks=[], yticks=[], frame_on=False)
    figure.savefig(Path(__file__).with_name("demo.png"), dpi=110, metadata={"Software": None})


if __name__ == "__main__":
    main(Path(sys.argv[1]))
