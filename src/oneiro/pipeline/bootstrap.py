"""Before the first round: the expert's demonstrations, and a baseline cloned from them."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

from oneiro.algorithms.fitting.cloning import clone_policy
from oneiro.algorithms.fitting.settings import CloneSettings
from oneiro.core.errors import NothingToLearnError, OneiroError
from oneiro.core.files import copy_folder, write_document
from oneiro.evaluation.rounds import Clone, Selection
from oneiro.evaluation.settings import EvalSettings
from oneiro.pipeline.plan import Plan
from oneiro.pipeline.selection import nearest_clone, next_clone
from oneiro.pipeline.settings import SelectionSettings
from oneiro.pipeline.simulator import evaluate_in
from oneiro.pipeline.stage import RunContext
from oneiro.rollout.collect import collect

# A clone that fails or succeeds in all of these first scenes plays no more.
SCREENING_SCENES = 10


def bootstrap(context: RunContext[Plan]) -> None:
    tables, run = context.plan.tables, context.run
    if run.baseline.exists() or run.round(1).episodes.exists() or run.finished_rounds():
        return
    if tables.selection:
        _select_baseline(context, tables.selection)
        return
    if tables.demonstrations:
        _demonstrate(context, tables.demonstrations.episodes)
    if tables.baseline:
        _clone(context, tables.baseline, run.baseline)


def _demonstrate(context: RunContext[Plan], count: int) -> None:
    plan = context.plan
    assert plan.tables.demonstrations is not None
    context.monitor.stage(f"Recording {count} demonstrations.")
    settings = replace(
        plan.tables.demonstrations, episodes=count, limit=count, seed=plan.seed("demonstrations")
    )
    collect(
        plan.env, settings, context.run.demonstrations, workers=context.workers,
        device=str(context.device), resume=True, monitor=context.monitor,
    )  # fmt: skip


def _clone(context: RunContext[Plan], settings: CloneSettings, out: Path) -> None:
    plan = context.plan
    context.monitor.stage(f"Cloning a first policy, for {settings.steps:,} steps.")
    clone_policy(
        plan.given_datasets(context.run), replace(settings, seed=plan.seed("baseline")), out,
        context.device, workers=context.workers, resume=True, monitor=context.monitor,
    )  # fmt: skip


def _select_baseline(context: RunContext[Plan], selection: SelectionSettings) -> None:
    """Clones and measures baselines until the success of one is in the range of [selection]."""
    run, tables, clones = context.run, context.plan.tables, context.run.read_clones()
    assert tables.demonstrations is not None
    assert tables.baseline is not None
    while len(clones) < selection.clones:
        if not clones:
            count, steps = tables.demonstrations.episodes, tables.baseline.steps
        elif selection.accepts(clones[-1].success):
            break
        else:
            count, steps = next_clone(clones, selection.success[1])
        if not clones or count > clones[-1].demonstrations:
            _demonstrate(context, count)
        attempt = len(clones) + 1
        try:
            out = run.clones / str(attempt) / "policy"
            _clone(context, replace(tables.baseline, steps=steps), out)
        except NothingToLearnError:  # The expert failed every time.
            clones.append(Clone(count, steps, None, 0))
        else:
            clones.append(Clone(count, steps, *_validate(context, attempt, selection)))
        write_document(run.selection, "selection", Selection(tuple(clones)))

    if (chosen := nearest_clone(clones, selection)) is None:
        low, high = selection.success
        rates = ", ".join(f"{clone.success or 0:.0%}" for clone in clones)
        raise OneiroError(
            f"No clone succeeded in {low:.0%} to {high:.0%} of the validation scenes. They "
            f"measured {rates}, and are kept in {run.clones}. With another --out, change "
            "[demonstrations] or [selection], or give a clone as --policy. Then lower --budget "
            "too, since the rounds would otherwise record the episodes that were set aside here."
        )
    context.monitor.info(f"Clone {chosen} measured {clones[chosen - 1].success:.0%}, and is taken.")
    copy_folder(run.clones / str(chosen) / "policy", run.baseline)


def _validate(
    context: RunContext[Plan], attempt: int, selection: SelectionSettings
) -> tuple[float, int]:
    """That clone's success rate, and the number of scenes that it played."""
    plan, folder = context.plan, context.run.clones / str(attempt)

    def play(part: str, scenes: int) -> int:
        context.monitor.stage(f"Measuring it on {scenes} validation scenes.")
        settings = EvalSettings(
            policy=str(folder / "policy"), episodes=scenes, seed=plan.seed(part, attempt), videos=0
        )
        result = evaluate_in(plan.env.with_training_layouts(), settings, folder / part, context)
        return round(result.success * scenes)

    first = min(SCREENING_SCENES, selection.episodes)
    successes = play("screening", first)
    if successes in (0, first) and not selection.accepts(successes / first):
        return successes / first, first
    if rest := selection.episodes - first:
        successes += play("validation", rest)
    return successes / selection.episodes, selection.episodes
