"""`demo`: the whole job on the built-in scene, as the commands that a user would type."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from oneiro.core.errors import require_range
from oneiro.core.files import beside, copy_folder, read_document, remove, write_document
from oneiro.core.ownership import begin_record
from oneiro.core.records import to_plain
from oneiro.rollout.settings import MAX_EPISODES
from oneiro.runs.folder import RunFolder
from oneiro.runs.resume import check_output_folder, require_same
from oneiro.workflows.starter import ENV, SAFE_STARTER, Command, StarterRecipe, build_starter

STARTER = Path(__file__).parents[1] / "starter"
DEMO_FILE = "demo.json"
# Each --seed is evaluated on scenes of its own, above every seed that built or tuned anything.
FIRST_TEST_SEED = 2_000_000


@dataclass(frozen=True, kw_only=True)
class DemoSettings:
    seed: int = 0
    """Chooses the training's randomness and the scenes of the final evaluation."""
    from_scratch: bool = False
    """Build the baseline, the world model and the initial states instead of using those in the
    package."""
    safe: bool = False
    """Make the policy safer too: with both cameras, a cost model and a safety budget."""
    episodes: int = 500
    """Paired real episodes in the final evaluation."""
    iterations: int | None = None
    """Training iterations; by default those of the recipe `demo` or `demo-safe`."""

    def __post_init__(self) -> None:
        require_range(self, "seed", low=0, high=2**32 - 1 - FIRST_TEST_SEED)
        require_range(self, "episodes", low=1, high=MAX_EPISODES)
        require_range(self, "iterations", low=1)

    @property
    def packaged(self) -> Path:
        """Holds the baseline and the world model that are shipped for this demo."""
        return STARTER / "safe" if self.safe else STARTER

    @property
    def training_recipe(self) -> str:
        return "demo-safe" if self.safe else "demo"


def run_demo(
    command: Command,
    settings: DemoSettings,
    out: Path,
    *,
    resume: bool = False,
    overwrite: bool = False,
    recipe: StarterRecipe | None = None,
) -> dict[str, Any]:
    """Returns the final evaluation."""
    run, baseline, world = RunFolder(out), out / "baseline", out / "world"
    entries = baseline, world, beside(world, "fitting"), out / "scratch"
    check_output_folder(out, DEMO_FILE, overwrite, resume, entries=entries)
    if resume and (out / DEMO_FILE).is_file():
        earlier = read_document(out / DEMO_FILE, "demo", DemoSettings)
        require_same(out, to_plain(earlier), to_plain(settings))
    elif overwrite:
        run.clear()
        for folder in entries:
            remove(folder)
    begin_record(out)
    write_document(out / DEMO_FILE, "demo", settings)

    if settings.from_scratch:
        build_starter(command, out, recipe or (SAFE_STARTER if settings.safe else StarterRecipe()))
    for folder in (baseline, world):
        if not folder.exists():
            copy_folder(settings.packaged / folder.name, folder)

    length: tuple[object, ...] = ()
    if iterations := settings.iterations:
        length = "--iterations", iterations, "--grpo.decay", iterations // 2, iterations
    training = settings.training_recipe
    command(
        "train", "--recipe", training, "--policy", baseline, "--world", world, "--out", out,
        "--seed", settings.seed, "--resume", *length,
    )  # fmt: skip
    # The run's own, since a release may retune the recipe.
    budgets = ("--safety-budget", run.read().settings["safety_budget"]) if settings.safe else ()
    result = command(
        "eval", ENV, "--policy", run.policy, "--baseline", baseline, *budgets,
        "--episodes", settings.episodes, "--seed", FIRST_TEST_SEED + settings.seed,
        "--out", run.evaluations / "001", "--overwrite",
    )  # fmt: skip
    return result | command("report", out)
