"""Building the demo's baseline, world and starts from nothing, with public commands alone."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from oneiro.core.files import copy_folder
from oneiro.world.config import STARTS_FOLDER

ENV = "tabletop"
# Far from the seeds that people pick, so that their evaluations meet fresh scenes.
DEMONSTRATION_SEED, SELECTION_SEED, COLLECTION_SEED = 910_000, 920_000, 930_000


class Command(Protocol):
    def __call__(self, *words: object) -> dict[str, Any]:
        """Run `oneiro WORDS...`, and return what it would print with --json."""


@dataclass(frozen=True)
class StarterRecipe:
    demonstrations: int = 5
    cloning_seeds: int = 12
    baseline_band: tuple[float, float] = (0.31, 0.40)
    selection_episodes: int = 600
    collections: tuple[tuple[int, tuple[float, ...]], ...] = (
        (4500, (0.05, 0.05, 0.05, 0.2)),
        (1200, (0.12, 0.12, 0.15, 0.35)),
    )
    """Scenes and exploration noise of each collection of the baseline's episodes."""
    replay_noise: tuple[float, ...] = (0.06, 0.06, 0.06, 0.2)
    cloning_flags: tuple[object, ...] = ()
    world_flags: tuple[object, ...] = ()
    keyframe_flags: tuple[object, ...] = ("--initial", 4000, "--keyframes", 900)


def build_starter(command: Command, out: Path, recipe: StarterRecipe) -> None:
    """Leaves `baseline`, and `world` with its starts. Finished steps are not repeated."""
    baseline, world, scratch = out / "baseline", out / "world", out / "scratch"
    if not baseline.exists():
        copy_folder(_choose_baseline(command, scratch, recipe), baseline)
    datasets = []
    for number, (episodes, noise) in enumerate(recipe.collections):
        datasets.append(scratch / f"episodes-{number}")
        _collect(
            command, baseline, episodes, COLLECTION_SEED + number, datasets[-1],
            "--noise", *noise, "--step-noise", 0.05,
            "--replays", 4, "--replay-noise", *recipe.replay_noise,
        )  # fmt: skip
    command("fit", "world", *datasets, "--out", world, "--resume", *recipe.world_flags)
    if not (world / STARTS_FOLDER).exists():
        command("keyframes", datasets[0], "--out", world / STARTS_FOLDER, *recipe.keyframe_flags)


def _collect(
    command: Command, policy: object, episodes: int, seed: int, out: Path, *flags: object
) -> None:
    command(
        "collect", ENV, "--policy", policy, "--episodes", episodes, "--seed", seed, "--out", out,
        "--cameras", "front", "--frames", "png", "--resume", *flags,
    )  # fmt: skip


def _choose_baseline(command: Command, scratch: Path, recipe: StarterRecipe) -> Path:
    """Cloning so few episodes is a lottery. Take the first seed that is weak but not hopeless."""
    demonstrations = scratch / "demonstrations"
    _collect(command, "expert", recipe.demonstrations, DEMONSTRATION_SEED, demonstrations)
    low, high = recipe.baseline_band
    rates = []
    for seed in range(recipe.cloning_seeds):
        clone = scratch / f"clone-{seed}"
        if not clone.exists():
            command(
                "fit",
                "policy",
                demonstrations,
                "--out",
                clone,
                "--seed",
                seed,
                *recipe.cloning_flags,
            )
        scenes = "--episodes", recipe.selection_episodes, "--seed", SELECTION_SEED
        rates.append(command("eval", ENV, "--policy", clone, *scenes)["success"])
        if low <= rates[-1] <= high:
            return clone
    closest = min(range(len(rates)), key=lambda seed: abs(rates[seed] - (low + high) / 2))
    return scratch / f"clone-{closest}"
