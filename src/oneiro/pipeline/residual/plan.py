"""Checking a run of the residual method, and sharing out its budget."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from oneiro.algorithms.fitting.settings import CloneSettings
from oneiro.algorithms.residual.latent_world import open_datasets
from oneiro.algorithms.residual.settings import LatentFitSettings
from oneiro.core.errors import OneiroError
from oneiro.core.monitor import Monitor
from oneiro.core.residual import MOST_CHUNK, BaseRecord
from oneiro.core.spec import Spec, require_compatible
from oneiro.data.corpus import Corpus, require_actions_of
from oneiro.data.dataset import Dataset
from oneiro.envs.kind import EnvKind
from oneiro.evaluation.comparison.safety import measurable_budgets
from oneiro.evaluation.rounds import ImproveFolder
from oneiro.evaluation.settings import BudgetSettings, EvalSettings
from oneiro.nn.dinov2 import open_encoder
from oneiro.pipeline.plan import Plan
from oneiro.pipeline.residual.forecast import computing_minutes
from oneiro.pipeline.residual.settings import ResidualRecipe, ResidualSettings
from oneiro.pipeline.robot.description import check_shares, robot_or_env, usual_scenes
from oneiro.pipeline.settings import FinalSettings
from oneiro.pipeline.tables import (
    SharedTables,
    baseline_settings,
    baseline_spec,
    divide_budget,
    env_of,
    episodes_of,
    resolve_optional_table,
    resolve_table,
)
from oneiro.policies.detection import EXPERT
from oneiro.policies.frozen import open_base
from oneiro.rollout.actors import open_player
from oneiro.rollout.collect import check_collection
from oneiro.rollout.encoding import require_history_in
from oneiro.rollout.settings import CollectSettings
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


@dataclass(frozen=True, kw_only=True)
class ResidualTables(SharedTables):
    residual: ResidualSettings


@dataclass(frozen=True, kw_only=True)
class ResidualRunPlan(Plan):
    keeps_simulators = True
    why_unmeasured = (
        "Only the last round's policy is measured. This one records the next round's episodes."
    )

    settings: ResidualRecipe
    tables: ResidualTables
    chunk: int
    """Actions that are run from each of the base's chunks, while recording and by the residual."""
    seen: Spec
    """The cameras and the state that the residual reads."""
    base: BaseRecord | None
    """None until the run has cloned it."""

    def latest_residual(self, run: ImproveFolder, number: int) -> Path | None:
        """The one that plays the episodes of that round."""
        earlier = (run.round(own).train.policy for own in range(number - 1, 0, -1))
        return next(filter(Path.exists, earlier), None)

    def check_resume(self, run: ImproveFolder, device: torch.device) -> list[str]:
        """After a failed audit, and on a robot, what is learned from the episodes may change."""
        before, now = (one.settings | one.inputs for one in (run.read(), self.record(device)))
        refitted = ("residual.fit", "residual.train") if self.robot or run.was_set_back() else ()
        require_same(run.path, before, now, may_change=(*MAY_CHANGE, *refitted))
        return [name for name in ("residual", "datasets") if before.get(name) != now[name]]

    def set_aside_outdated(self, run: ImproveFolder, changed: list[str], monitor: Monitor) -> None:
        if changed and (fruitless := run.fruitless_round()):
            monitor.info("The last round gave no policy, so it is fitted again on its episodes.")
            fruitless.reopen(["fit"])

    def computing_minutes(self, device: torch.device) -> float:
        """If every episode lasts to its limit."""
        # Recorded frames are encoded for the fit, and those that a residual plays also as it acts.
        encoded = sum(self.recorded) + sum(self.recorded[1:]) + self.measured_episodes / 2
        pictures = encoded * math.ceil(self.env.max_steps / self.chunk) * len(self.settings.cameras)
        return computing_minutes(self.settings, pictures, device)


def plan_residual_run(recipe: ResidualRecipe, source: str, run: ImproveFolder) -> ResidualRunPlan:
    baseline = baseline_settings(recipe, source)
    if not (recipe.env or recipe.datasets) or not (recipe.policy or baseline):
        raise OneiroError(
            "Name the environment with --env and the policy with --policy. For a robot with no "
            "simulator, name its demonstrations with --datasets in place of --env."
        )
    recipe.residual.train.checked_options()
    robot, env = robot_or_env(recipe, source)
    if robot and recipe.budgets and not robot.recording.channels:
        raise OneiroError(
            f"{source}: a safety budget needs violations to be labelled. Name their kinds as "
            "`channels` under [robot]."
        )
    measurable_budgets(recipe.budgets, env.spec.cost_channels, env.name)
    seen = _shared_spec(recipe, env)
    recipe = replace(recipe, cameras=seen.cameras)
    warnings: tuple[str, ...] = ()
    base = None
    if baseline:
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

    if robot:
        scenes = max(FEWEST_VERDICT_SCENES, int(ROBOT_VERDICT_SHARE * recipe.budget))
        scenes = usual_scenes(robot.recording, min(scenes, VERDICT_SCENES))
        recipe = replace(recipe, eval={"episodes": scenes} | recipe.eval)
    tables = _resolve_tables(recipe, source, baseline)
    for name, table in (("eval", tables.eval), ("final", tables.final)):
        if table and table.chunk and table.chunk > chunk:
            raise OneiroError(
                f"{source}: {name}.chunk is {table.chunk}, but the residual runs {chunk} actions "
                "from each call. Lower it, or remove it."
            )
    if demonstrations := tables.demonstrations:
        check_collection(env, demonstrations)
        open_player(demonstrations.policy, env, "cpu")
    bootstrap_episodes = demonstrations.episodes if demonstrations else 0
    if tables.selection:
        if not demonstrations:
            raise OneiroError(f"{source}: [selection] needs [demonstrations] to clone.")
        bootstrap_episodes = tables.selection.most_episodes(demonstrations.episodes)
    recorded = divide_budget(
        recipe, tables.eval, bool(recipe.budgets), bootstrap_episodes, episodes_of(tables.final)
    )
    if robot:
        check_shares(robot.recording, min(recorded), tables.eval.episodes)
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
        bootstrap_episodes=bootstrap_episodes,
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


def _resolve_tables(
    recipe: ResidualRecipe, source: str, baseline: CloneSettings | None
) -> ResidualTables:
    eval_defaults = {"policy": "", "repeat_unsafe": False, "videos": FILMED_SCENES}
    scenes = max(FEWEST_VERDICT_SCENES, min(VERDICT_SCENES, int(VERDICT_SHARE * recipe.budget)))
    expert_defaults = {"policy": EXPERT, "cameras": recipe.cameras}
    return ResidualTables(
        residual=recipe.residual,
        eval=resolve_table(
            recipe, source, "eval", EvalSettings, eval_defaults | {"episodes": scenes}
        ),
        demonstrations=resolve_optional_table(
            recipe, source, "demonstrations", CollectSettings, expert_defaults
        ),
        baseline=baseline,
        selection=recipe.selection if baseline else None,
        final=resolve_optional_table(recipe, source, "final", FinalSettings, eval_defaults),
    )
