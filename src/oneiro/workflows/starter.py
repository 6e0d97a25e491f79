"""Building the demo's baseline, world model and initial states with public commands alone."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Protocol

from oneiro.core.files import copy_folder
from oneiro.world_model.video.config import STARTS_FOLDER

ENV = "tabletop"
# Far from the seeds that people pick, so that their evaluations meet fresh scenes.
DEMONSTRATION_SEED, SELECTION_SEED, COLLECTION_SEED = 910_000, 920_000, 930_000
NEAR_MISSES = ("--step-noise", 0.05, "--late-replays", "--replay-noise", 0.15, 0.15, 0.12, 0.25)
EXPLORATION = ("--noise", 0.06, 0.06, 0.08, 0.25, "--replays", 2, *NEAR_MISSES)
# The baseline never grasps in some layouts. A clumsy expert shows the world model those grasps too.
CLUMSINESS = ("--noise", 0.12, 0.12, 0.14, 0.25, "--replays", 3, *NEAR_MISSES)
# A world model knows that a high carry clears the vase only if its episodes go high as well as low.
DETOURS = (
    *("--step-noise", 0.05, "--late-replays", "--replay-noise", 0.15, 0.15, 0.2, 0.25),
    *("--detour-noise", 0.15, 0.15, 0.4, 0.1),
)
# The data-collection policy is meant to find where its world model is wrong.
UNRESTRAINED = ("--grpo.kl", 0, "--grpo.deviation-floor", 0.25)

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
    second_fit: Flags = ("--costs",)
    cameras: tuple[str, ...] = ("front",)
    world_recipe: str = ENV
    collection_seed: int = COLLECTION_SEED
    exploration: Flags = EXPLORATION
    clumsiness: Flags = CLUMSINESS
    least_unsafe: float = 0.0
    """The baseline must leave this much for a constraint to cut."""


SAFE_STARTER = StarterRecipe(
    baseline_band=(0.29, 0.42),
    selection_episodes=300,
    least_unsafe=0.25,
    expert_scenes=800,
    scout_scenes=1200,
    scouting=("--iterations", 100, "--grpo.decay", 50, 100, "--safety-budget", 0.15),
    second_fit=("--dynamics-fit.steps", 14_000, "--most-false-violations", 0.025),
    cameras=("front", "wrist"),
    world_recipe="tabletop-safe",
    collection_seed=940_000,
    exploration=("--noise", 0.06, 0.06, 0.16, 0.25, "--replays", 2, "--detours", 2, *DETOURS),
    clumsiness=("--noise", 0.12, 0.12, 0.22, 0.25, "--replays", 3, "--detours", 1, *DETOURS),
)


def build_starter(command: Command, out: Path, recipe: StarterRecipe) -> None:
    """Leaves `baseline`, and `world` with its initial states. Finished steps are not repeated.

    A world model that knows only the baseline's episodes gets exploited. So a data-collection
    policy is trained in a first world model. Its real episodes show where that model was wrong,
    and the model is refitted to them. The data-collection policy is then thrown away.
    """
    baseline, world, scratch = out / "baseline", out / "world", out / "scratch"
    if (world / STARTS_FOLDER).exists():
        return
    if not baseline.exists():
        copy_folder(_choose_baseline(command, scratch, recipe), baseline)
    own, clumsy, scouted = (scratch / f"{who}-episodes" for who in ("baseline", "expert", "scout"))
    first_world, starts, scout = scratch / "first-world", scratch / "starts", scratch / "scout"

    collect, seed = partial(_collect, command, recipe.cameras), recipe.collection_seed
    collect(baseline, recipe.baseline_scenes, seed, own, *recipe.exploration)
    if not starts.exists():
        command("keyframes", own, "--out", starts, *recipe.mining)
    collect("expert", recipe.expert_scenes, seed + 1, clumsy, *recipe.clumsiness)
    fit = "fit", "world", "--recipe", recipe.world_recipe, "--resume"
    command(*fit, own, clumsy, "--out", first_world, *recipe.first_fit)
    command(
        "train", "--policy", baseline, "--world", first_world, "--starts", starts,
        "--out", scout, "--resume", *UNRESTRAINED, *recipe.scouting,
    )  # fmt: skip
    collect(scout / "policy", recipe.scout_scenes, seed + 2, scouted, *recipe.exploration)
    command(*fit, own, clumsy, scouted, "--init", first_world, "--out", world, *recipe.second_fit)
    copy_folder(starts, world / STARTS_FOLDER)


def _collect(
    command: Command,
    cameras: tuple[str, ...],
    policy: object,
    episodes: int,
    seed: int,
    out: Path,
    *flags: object,
) -> None:
    command(
        "collect", ENV, "--policy", policy, "--episodes", episodes, "--seed", seed, "--out", out,
        "--cameras", *cameras, "--frames", "png", "--resume", *flags,
    )  # fmt: skip


def _choose_baseline(command: Command, scratch: Path, recipe: StarterRecipe) -> Path:
    """Behaviour cloning on so few episodes is a lottery. Take the first weak but usable seed."""
    demonstrations = scratch / "demonstrations"
    count = recipe.demonstrations
    _collect(command, recipe.cameras, "expert", count, DEMONSTRATION_SEED, demonstrations)
    low, high = recipe.baseline_band
    rates = []
    for seed in range(recipe.cloning_seeds):
        clone = scratch / f"clone-{seed}"
        if not clone.exists():
            command(
                "fit", "policy", demonstrations, "--out", clone, "--seed", seed, *recipe.cloning
            )
        scenes = "--episodes", recipe.selection_episodes, "--seed", SELECTION_SEED
        measured = command("eval", ENV, "--policy", clone, *scenes)
        rates.append(measured["success"])
        if low <= rates[-1] <= high and measured["unsafe"] >= recipe.least_unsafe:
            return clone
    closest = min(range(len(rates)), key=lambda seed: abs(rates[seed] - (low + high) / 2))
    return scratch / f"clone-{closest}"
