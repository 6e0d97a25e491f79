"""Checking a run of the residual method, and sharing out its budget."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import torch

from oneiro.algorithms.residual.latent_world import open_datasets
from oneiro.algorithms.residual.settings import LatentFitSettings
from oneiro.backend.device import cpu_has_bf16
from oneiro.core.errors import OneiroError
from oneiro.core.monitor import Monitor
from oneiro.core.residual import MOST_CHUNK, BaseRecord
from oneiro.core.spec import Spec, require_compatible
from oneiro.data.corpus import Corpus, require_actions_of
from oneiro.data.dataset import Dataset
from oneiro.envs.kind import EnvKind
from oneiro.evaluation.comparison.safety import measurable_budgets
from oneiro.evaluation.rounds import ImproveFolder
from oneiro.evaluation.settings import BudgetSettings
from oneiro.nn.dinov2 import open_encoder
from oneiro.pipeline.plan import Plan
from oneiro.pipeline.residual.settings import ResidualRecipe
from oneiro.pipeline.robot.description import (
    check_episode_counts,
    require_violation_channels,
    robot_or_env,
    trial_scenes,
)
from oneiro.pipeline.robot.settings import Robot
from oneiro.pipeline.tables import (
    SharedTables,
    baseline_settings,
    baseline_spec,
    check_demonstrations,
    divide_budget,
    env_of,
    shared_tables,
)
from oneiro.policies.frozen import open_base
from oneiro.rollout.encoding import require_history_in
from oneiro.runs.resume import require_same

# The verdict takes this many paired scenes, or this share of a small budget for each policy.
VERDICT_SCENES, VERDICT_SHARE, FEWEST_VERDICT_SCENES = 150, 3 / 8, 8
ROBOT_VERDICT_SHARE = 1 / 4
FILMED_SCENES = 3
# These may move, or change nothing that is learned. A run may be given further datasets, since
# that is the remedy for a policy that never succeeds.
MAY_CHANGE = (
    "encoder", "datasets", "vla.tokenizer", "vla.statistics", "simulator.python",
    "simulator.cuda_device", "simulator.simulator_timeout", "robot.flags",
    "robot.reset_seconds", "robot.largest_change",
)  # fmt: skip


class Seconds(NamedTuple):
    picture: float
    fit_step: float
    train_step: float


# For `--dry-run`: from an H100, and from one core of an EPYC with and without bf16 instructions.
ON_GPU = Seconds(0.001, 0.002, 0.004)
ON_CORE_BF16, ON_CORE = Seconds(0.02, 0.025, 0.05), Seconds(0.055, 0.08, 0.12)
MOST_USEFUL_CORES = 8


@dataclass(frozen=True, kw_only=True)
class ResidualRunPlan(Plan):
    keeps_simulators = True
    why_unmeasured = (
        "Only the last round's policy is measured. This one records the next round's episodes."
    )

    settings: ResidualRecipe
    chunk: int
    """Actions that are run from each of the base's chunks, while recording and by the residual."""
    seen: Spec
    """The cameras and the state that the residual reads."""
    base: BaseRecord | None
    """None until the run has cloned it."""

    def latest_residual(self, run: ImproveFolder, number: int) -> Path | None:
        """The one that plays the episodes of that round."""
        earlier = (run.round(before).train.policy for before in range(number - 1, 0, -1))
        return next(filter(Path.exists, earlier), None)

    def check_resume(self, run: ImproveFolder, device: torch.device) -> list[str]:
        """After a failed audit, and on a robot, what is learned from the episodes may change."""
        stored, current = run.read(), self.record(device)
        before, now = stored.settings | stored.inputs, current.settings | current.inputs
        refitted = ("residual.fit", "residual.train") if self.robot or run.was_set_back() else ()
        require_same(run.path, before, now, may_change=(*MAY_CHANGE, *refitted))
        return [name for name in ("residual", "datasets") if before.get(name) != now[name]]

    def set_aside_outdated(self, run: ImproveFolder, changed: list[str], monitor: Monitor) -> None:
        if changed and (fruitless := run.fruitless_round()):
            monitor.info("The last round gave no policy, so it is fitted again on its episodes.")
            fruitless.reopen(["fit"])

    def computing_minutes(self, device: torch.device) -> float:
        """Roughly, if every episode lasts to its limit."""
        pace, cores = ON_GPU, 1
        if device.type == "cpu":
            pace = ON_CORE_BF16 if cpu_has_bf16() else ON_CORE
            cores = min(torch.get_num_threads(), MOST_USEFUL_CORES)
        # Recorded frames are encoded for the fit, and those that a residual plays also as it acts.
        encoded = sum(self.recorded) + sum(self.recorded[1:]) + self.measured_episodes / 2
        pictures = encoded * math.ceil(self.env.max_steps / self.chunk) * len(self.settings.cameras)
        fit, train = self.settings.residual.fit, self.settings.residual.train
        learning = fit.steps * pace.fit_step + train.iterations * pace.train_step
        return (pictures * pace.picture + self.settings.rounds * learning) / cores / 60


def plan_residual_run(recipe: ResidualRecipe, source: str, run: ImproveFolder) -> ResidualRunPlan:
    baseline = baseline_settings(recipe, source)
    if not (recipe.env or recipe.datasets) or not (recipe.policy or baseline):
        raise OneiroError(
            "Name the environment with --env and the policy with --policy. For a robot with no "
            "simulator, name its demonstrations with --datasets in place of --env."
        )
    recipe.residual.train.checked_options()
    robot, env = robot_or_env(recipe, source)
    if robot and recipe.budgets:
        require_violation_channels(robot.recording, source)
    measurable_budgets(recipe.budgets, env.spec.cost_channels, env.name)
    seen = _shared_spec(recipe, env)
    recipe = replace(recipe, cameras=seen.cameras)

    warnings: tuple[str, ...] = ()
    base = None
    if baseline:  # It is not cloned yet, so its settings say what it will need.
        needs, base_chunk, identity = baseline_spec(baseline, env), baseline.size.chunk, "cloned"
    else:
        base = open_base(str(recipe.policy), recipe.vla, env.spec, env.name)
        needs, base_chunk, warnings = base.spec, base.chunk, base.warnings
        identity = base.record.fingerprint or "served"
    require_compatible(needs, "The policy", seen, "what --cameras and --datasets leave")
    chunk = min(base_chunk, MOST_CHUNK)
    if recipe.datasets:
        _check_datasets(recipe, env, chunk, must_be_labelled=not robot)
        if base:
            require_history_in(map(Dataset, recipe.datasets), base)
    encoder = open_encoder(recipe.encoder).load(torch.device("cpu"))

    tables = shared_tables(
        recipe, source, baseline, seen.cameras, {"videos": FILMED_SCENES}, _scenes(recipe, robot)
    )
    tables = replace(tables, selection=recipe.selection if baseline else None)
    _check_tables(tables, source, env, chunk)
    recorded = divide_budget(recipe, tables, bool(recipe.budgets))
    if robot:
        check_episode_counts(robot.recording, min(recorded), tables.eval.episodes)
    return ResidualRunPlan(
        settings=recipe,
        tables=tables,
        env=env,
        policy=recipe.policy or run.baseline,
        robot=robot,
        seen=seen,
        base=base.record if base else None,
        chunk=chunk,
        recorded=recorded,
        inputs={
            "policy": identity,
            "chunk": base_chunk,
            "encoder_weights": encoder.fingerprint,
            "versions": env.with_training_layouts().versions,
        },
        pretrained=recipe.encoder,
        safety=BudgetSettings(
            safety_budget=recipe.safety_budget, channel_budgets=recipe.channel_budgets
        ),
        warnings=warnings,
        final_env=env_of(recipe, tables.final.init_states) if tables.final else None,
    )


def _check_datasets(
    recipe: ResidualRecipe, env: EnvKind, chunk: int, must_be_labelled: bool
) -> None:
    """A person at a robot is asked for the labels instead, with the first rollouts."""
    if must_be_labelled:
        settings = LatentFitSettings(cameras=recipe.cameras)
        corpus, *_ = open_datasets(recipe.datasets, settings, env.spec)
    else:
        corpus = Corpus(recipe.datasets, recipe.cameras, bool(env.spec.state))
    for dataset in corpus.datasets:
        if chunk % dataset.observed_every:
            raise OneiroError(
                f"{dataset.root} holds a new frame only every {dataset.observed_every} steps, but "
                f"the residual runs {chunk} actions from each call. Record it with "
                f"`oneiro collect --chunk {chunk}`, or with `--observe steps`."
            )
        require_actions_of(dataset, env.spec.action, env.name)


def _shared_spec(recipe: ResidualRecipe, env: EnvKind) -> Spec:
    """The cameras and the state that every episode will have."""
    others = [Dataset(root).spec for root in recipe.datasets]
    shared = [name for name in env.spec.cameras if all(name in spec.cameras for spec in others)]
    seen = env.spec.with_cameras(recipe.cameras or shared, env.name)
    return seen if all(spec.state for spec in others) else replace(seen, state=())


def _scenes(recipe: ResidualRecipe, robot: Robot | None) -> int:
    """The default of eval.episodes."""
    share = ROBOT_VERDICT_SHARE if robot else VERDICT_SHARE
    scenes = max(FEWEST_VERDICT_SCENES, min(VERDICT_SCENES, int(share * recipe.budget)))
    return trial_scenes(robot.recording, scenes) if robot else scenes


def _check_tables(tables: SharedTables, source: str, env: EnvKind, chunk: int) -> None:
    for name, table in (("eval", tables.eval), ("final", tables.final)):
        if table and table.chunk and table.chunk > chunk:
            raise OneiroError(
                f"{source}: {name}.chunk is {table.chunk}, but the residual runs {chunk} actions "
                "from each call. Lower it, or remove it."
            )
    check_demonstrations(tables, env)
    if tables.selection and not tables.demonstrations:
        raise OneiroError(f"{source}: [selection] needs [demonstrations] to clone.")
