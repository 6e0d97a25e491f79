"""Draws the README's picture from a run of `improve` on Meta-World that promoted its policy.

    python docs/picture.py metaworld/door-lock baseline run

It plays the first scene of the run's verdict that only the new policy won, once with each policy.
"""

from __future__ import annotations

import argparse
import json
import tempfile
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from PIL import Image

import oneiro
from oneiro.data.dataset import Dataset
from oneiro.data.episode import Episode

PICTURE = Path(__file__).with_name("metaworld.png")
CAMERA, COLUMNS = "corner4", 6


def first_scene_won(run: Path) -> tuple[int, int]:
    """Its seed and its number."""
    result = json.loads(max(run.glob("rounds/*/evaluation/result.json")).read_text())
    won = np.greater(result["outcomes"], result["baseline"]["outcomes"])
    return result["protocol"]["seed"], int(np.flatnonzero(won)[0])


def play(env: str, policy: Path, seed: int, number: int) -> Episode:
    with tempfile.TemporaryDirectory() as folder:
        out = Path(folder, "episodes")
        recording = {"episodes": number + 1, "seed": seed, "cameras": CAMERA, "frames": "png"}
        oneiro.collect(env, policy=str(policy), out=out, workers=1, **recording)
        (episode,) = Dataset(out).stream([number], [CAMERA])
        return episode


def draw(strips: dict[str, Episode]) -> Image.Image:
    figure = Figure(figsize=(9, 3.2), dpi=100, layout="constrained")
    rows = figure.subplots(len(strips), COLUMNS)
    for row, (name, episode) in zip(rows, strips.items(), strict=True):
        row[0].set_ylabel(name, rotation=0, ha="right", va="center")
        steps = np.linspace(0, len(episode.actions) - 1, COLUMNS).astype(int)
        for axes, step in zip(row, steps, strict=True):
            axes.imshow(episode.frames[step, 0])
            axes.set(xticks=[], yticks=[], frame_on=False)
            axes.set_xlabel(f"step {step}", fontsize=8)
    figure.savefig(PICTURE)
    return Image.open(PICTURE).convert("RGB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("env")
    parser.add_argument("baseline", type=Path)
    parser.add_argument("run", type=Path)
    args = parser.parse_args()
    scene = first_scene_won(args.run)
    before, after = (play(args.env, one, *scene) for one in (args.baseline, args.run / "policy"))
    if before.succeeded or not after.succeeded:
        raise SystemExit("The scene did not repeat. Use the machine that made the run.")
    picture = draw({"Baseline\nfails": before, "Improved\nsucceeds": after})
    picture.quantize(256).save(PICTURE, optimize=True)  # A palette makes it a third of the size.


if __name__ == "__main__":
    main()
