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
NEAR_MISSES = ("--step-noise", 0.05, "--late-replays", "--replay-noise", 0.15, 0.15, 0.12, 0.25)
EXPLORATION = ("--noise", 0.06, 0.06, 0.08, 0.25, "--replays", 2, *NEAR_MISSES)
# The baseline never grasps in some layouts. A clumsy expert shows the world those grasps too.
CLUMSINESS = ("--noise", 0.12, 0.12, 0.14, 0.25, "--replays", 3, *NEAR_MISSES)

Flags = tuple[object, ...]


class Command(Protocol):
    def __call__(self, *words: object) -> dict[str, Any]:
        """Run `oneiro WORDS...`, and return what it would print with --json."""


@dataclass(frozen=True)
class StarterRecipe:
    demonstrations: int = 5
    cloning: Flags = ()
    cloning_seeds: int = 7
    baseline_band: tuple[float, float] = (0.29, 0.40)
    selection_episodes: int = 600
    baseline_scenes: int = 1600
    expert_scenes: int = 1200
    mining: Flags = ("--keyframes", 600)
    first_fit: Flags = ("--dynamics-fit.steps", 1500, "--head-fit.steps", 1500)
    scouting: Flags = ("--iterations", 80, "--grpo.decay", 40, 80)
    scout_scenes: int = 1600
    second_fit: Flags = ()


def build_starter(command: Command, out: Path, recipe: StarterRecipe) -> None:
    """Leaves `baseline`, and `world` with its starts. Finished steps are not repeated.

    A world that knows only the baseline's episodes gets exploited. So a scout is trained in a
    first world, the scout's real episodes show where that world was wrong, and it is refitted.
    The scout is then thrown away.
    """
    baseline, world, scratch = out / "baseline", out / "world", out / "scratch"
    if (world / STARTS_FOLDER).exists():
        return
    if not baseline.exists():
        copy_folder(_choose_baseline(command, scratch, recipe), baseline)
    own, clumsy, scouted = (scratch / f"{who}-episodes" for who in ("baseline", "expert", "scout"))
    first_world, starts, scout = scratch / "first-world", scratch / "starts", scratch / "scout"

    _collect(command, baseline, recipe.baseline_scenes, COLLECTION_SEED, own, *EXPLORATION)
    if not starts.exists():
        command("keyframes", own, "--out", starts, *recipe.mining)
    _collect(command, "expert", recipe.expert_scenes, COLLECTION_SEED + 1, clumsy, *CLUMSINESS)
    fit = "fit", "world", "--recipe", ENV, "--resume"
    command(*fit, own, clumsy, "--out", first_world, *recipe.first_fit)
    command(
        "train", "--policy", baseline, "--world", first_world, "--starts", starts,
        "--out", scout, "--resume", *recipe.scouting,
    )  # fmt: skip
    seed = COLLECTION_SEED + 2
    _collect(command, scout / "policy", recipe.scout_scenes, seed, scouted, *EXPLORATION)
    command(*fit, own, clumsy, scouted, "--init", first_world, "--out", world, *recipe.second_fit)
    copy_folder(starts, world / STARTS_FOLDER)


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
                "fit", "policy", demonstrations, "--out", clone, "--seed", seed, *recipe.cloning
            )
        scenes = "--episodes", recipe.selection_episodes, "--seed", SELECTION_SEED
        rates.append(command("eval", ENV, "--policy", clone, *scenes)["success"])
        if low <= rates[-1] <= high:
            return clone
    closest = min(range(len(rates)), key=lambda seed: abs(rates[seed] - (low + high) / 2))
    return scratch / f"clone-{closest}"
