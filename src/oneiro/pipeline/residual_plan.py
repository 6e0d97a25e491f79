"""Checking a run of the residual method, and sharing out its budget."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

import torch

from oneiro.algorithms.latent_world import open_datasets
from oneiro.algorithms.settings import LatentFitSettings
from oneiro.backend.device import describe_device
from oneiro.config.recipes import merged
from oneiro.core.errors import OneiroError
from oneiro.core.monitor import Monitor
from oneiro.core.protocol import version_differences
from oneiro.core.records import differences, to_plain
from oneiro.core.residual import MOST_CHUNK
from oneiro.core.spec import Spec, require_compatible
from oneiro.envs.kind import EnvKind
from oneiro.episodes.corpus import require_action_names
from oneiro.episodes.dataset import Dataset
from oneiro.evaluation.comparison.safety import measurable_budgets
from oneiro.evaluation.rounds import ImproveFolder, ImproveRecord
from oneiro.evaluation.settings import EvalSettings
from oneiro.fitting.settings import CloneSettings
from oneiro.nn.dinov2 import open_encoder
from oneiro.pipeline.plan import Plan
from oneiro.pipeline.settings import (
    FinalSettings,
    ResidualFlags,
    ResidualRecipe,
    ResidualSettings,
    SelectionSettings,
)
from oneiro.pipeline.tables import (
    baseline_settings,
    baseline_spec,
    env_of,
    episodes_of,
    if_given,
    recorded_tables,
    resolved,
    share_out,
)
from oneiro.policies.frozen import open_base
from oneiro.rollout.actors import EXPERT, open_player
from oneiro.rollout.collect import check_collection
from oneiro.rollout.settings import CollectSettings

# The verdict takes this many paired scenes, or this share of a small budget for each policy.
VERDICT_SCENES, VERDICT_SHARE, FEWEST_VERDICT_SCENES = 150, 3 / 8, 8
FILMED_SCENES = 3
# These may move, or change nothing that is learned. A run may be given further datasets, since
# that is the remedy for a policy that never succeeds.
FREE_ON_RESUME = "policy", "encoder", "datasets", "vla", "simulator"


@dataclass(frozen=True)
class ResidualStages:
    residual: ResidualSettings
    eval: EvalSettings
    demonstrations: CollectSettings | None
    baseline: CloneSettings | None
    selection: SelectionSettings | None
    final: FinalSettings | None


@dataclass(frozen=True, kw_only=True)
class ResidualRun(Plan):
    loop: ResidualFlags
    stages: ResidualStages
    chunk: int
    """Actions that are run from each of the base's chunks, while recording and by the residual."""

    @property
    def budgets(self) -> dict[str, float]:
        return self.loop.budgets

    @property
    def given_policy(self) -> str:
        return str(self.policy)

    @property
    def selection(self) -> SelectionSettings | None:
        return self.stages.selection

    def input_paths(self) -> Sequence[Path]:
        given = [] if self.stages.baseline else [Path(self.policy)]
        return [*given, self.loop.encoder, *self.loop.datasets]

    def judging(self, settings: EvalSettings) -> EvalSettings:
        loop = self.loop
        budgets = {"safety_budget": loop.safety_budget, "channel_budgets": loop.channel_budgets}
        return replace(settings, vla=loop.vla, **budgets)  # type: ignore[arg-type]

    def record(self, device: torch.device) -> ImproveRecord:
        settings = {f.name: to_plain(getattr(self.loop, f.name)) for f in fields(ResidualFlags)}
        settings |= recorded_tables(self.stages)
        return ImproveRecord(settings, self.inputs, describe_device(device))

    def require_same(self, run: ImproveFolder, device: torch.device) -> None:
        """After a failed audit, what is learned from the same episodes may change too."""
        may_refit = run.was_set_back()

        def decisive(record: ImproveRecord) -> dict[str, Any]:
            kept = {k: v for k, v in record.settings.items() if k not in FREE_ON_RESUME}
            if may_refit:
                kept = merged(kept, {"residual": {"fit": None, "train": None}})
            return kept | record.inputs

        before, after = decisive(run.read()), decisive(self.record(device))
        changed = version_differences(before.pop("versions"), after.pop("versions"))
        if changed := changed + differences(before, after):
            raise OneiroError(
                f"{run.path} began with other settings or inputs ({'; '.join(changed[:4])}). "
                "Leave those as they were, or start a new run with another --out."
            )

    def reopen(self, run: ImproveFolder, device: torch.device, monitor: Monitor) -> None:
        before, now = run.read().settings, self.record(device).settings
        changed = any(before.get(key) != now[key] for key in ("residual", "datasets"))
        if changed and (fruitless := run.fruitless_round()):
            monitor.info("The last round gave no policy, so it is fitted again on its episodes.")
            fruitless.reopen(["fit"])


def plan_residual_run(recipe: ResidualRecipe, source: object, run: ImproveFolder) -> ResidualRun:
    baseline = baseline_settings(recipe, source, bool(recipe.policy), bool(recipe.datasets))
    if not recipe.env or not (recipe.policy or baseline):
        raise OneiroError(
            "Name the environment with --env and the policy with --policy. A robot that a person "
            "records, with no environment, takes --method finetune."
        )
    env = env_of(recipe)
    measurable_budgets(recipe.budgets, env.spec.cost_channels, env.name)
    seen = _seen(recipe, env)
    recipe = replace(recipe, cameras=seen.cameras)
    warnings: tuple[str, ...] = ()
    if baseline:
        needs, chunk, known_by = baseline_spec(baseline, env), baseline.size.chunk, "cloned"
    else:
        base = open_base(str(recipe.policy), recipe.vla, env.spec, env.name)
        needs, chunk, warnings = base.spec, base.chunk, base.warnings
        known_by = base.record.fingerprint or "served"
    require_compatible(needs, "The policy", seen, "what --cameras and --datasets leave")
    chunk = min(chunk, MOST_CHUNK)
    if recipe.datasets:
        reading = LatentFitSettings(cameras=seen.cameras)
        for dataset in open_datasets(recipe.datasets, reading, env.spec)[0].datasets:
            dataset.require_observed(chunk)
            require_action_names(dataset, env.spec.action.names, env.name)
    open_encoder(recipe.encoder).load(torch.device("cpu"))

    stages = _stages(recipe, source, baseline)
    if shown := stages.demonstrations:
        check_collection(env, shown)
        open_player(shown.policy, env, "cpu")
    before_rounds = shown.episodes if shown else 0
    if stages.selection:
        if not shown:
            raise OneiroError(f"{source}: [selection] needs [demonstrations] to clone.")
        before_rounds = stages.selection.most_episodes(shown.episodes)
    others = before_rounds, episodes_of(stages.final)
    return ResidualRun(
        loop=recipe,
        stages=stages,
        env=env,
        policy=recipe.policy or run.baseline,
        chunk=chunk,
        recorded=share_out(recipe, stages.eval, bool(recipe.budgets), *others),
        inputs={
            "policy": known_by,
            "chunk": chunk,
            "versions": env.with_training_layouts().versions,
        },
        warnings=warnings,
        final_env=env_of(recipe, stages.final.init_states) if stages.final else None,
    )


def _seen(recipe: ResidualRecipe, env: EnvKind) -> Spec:
    """The cameras and the state that every episode will have."""
    others = [Dataset(root).spec for root in recipe.datasets]
    shared = [name for name in env.spec.cameras if all(name in spec.cameras for spec in others)]
    seen = env.spec.with_cameras(recipe.cameras or shared, env.name)
    return seen if all(spec.state for spec in others) else replace(seen, state=())


def _stages(
    recipe: ResidualRecipe, source: object, baseline: CloneSettings | None
) -> ResidualStages:
    judging = {"policy": "", "repeat_unsafe": False, "videos": FILMED_SCENES}
    scenes = max(FEWEST_VERDICT_SCENES, min(VERDICT_SCENES, int(VERDICT_SHARE * recipe.budget)))
    showing = {"policy": EXPERT, "cameras": recipe.cameras}
    return ResidualStages(
        recipe.residual,
        resolved(recipe, source, "eval", EvalSettings, judging | {"episodes": scenes}),
        if_given(recipe, source, "demonstrations", CollectSettings, showing),
        baseline,
        recipe.selection if baseline else None,
        if_given(recipe, source, "final", FinalSettings, judging),
    )
