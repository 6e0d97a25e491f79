"""The stages of a round of fine-tuning. `STAGES`, at the end, gives their order.

A stage that has nothing to learn from warns, and the run goes on: more episodes may mend it.
"""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from oneiro.algorithms.fitting.cloning import clone_policy
from oneiro.algorithms.fitting.distill import distill
from oneiro.algorithms.fitting.world import fit_world
from oneiro.algorithms.grpo.budgeting import checked_budgets
from oneiro.algorithms.grpo.plan import make_plan
from oneiro.algorithms.grpo.trainer import train
from oneiro.core.errors import NothingToLearnError, OneiroError
from oneiro.core.files import read_document
from oneiro.core.spec import AUDIT_FILE
from oneiro.data.keyframes import mine_starts
from oneiro.evaluation.audits.criteria import Audit
from oneiro.evaluation.audits.video import audit
from oneiro.evaluation.comparison.safety import budgets_of_training
from oneiro.evaluation.rounds import RoundScore, Waiting
from oneiro.pipeline.finetune.plan import FinetunePlan
from oneiro.pipeline.finetune.tightening import with_round_budgets
from oneiro.pipeline.outcomes import audit_outcome, audit_remedy
from oneiro.pipeline.stage import RoundState, Stage
from oneiro.runs.resume import OtherRunError
from oneiro.training.ranks import Ranks
from oneiro.world_model.video.config import STARTS_FOLDER
from oneiro.world_model.video.loading import read_world_config

State = RoundState[FinetunePlan]

# No success in this many imagined episodes shows that the success rate is under a tenth.
CONCLUSIVE_EPISODES = 30


def record_episodes(state: State) -> Waiting | None:
    """The last candidate plays even if it was not promoted: it shows where the world model errs.

    One that was measurably worse or less safe does not play again.
    """
    policy, rounds = state.kept_policy, state.run.finished_rounds()
    last = rounds[-1] if rounds else None
    if last and last.candidate and last.verdict != "worse" and not last.less_safe:
        policy = state.run.round(last.number).policy_of(last.candidate)
    settings = replace(
        state.plan.tables.collect, policy=str(policy), episodes=state.episodes,
        limit=state.episodes, seed=state.seed("collect"), vla=state.plan.settings.vla,
    )  # fmt: skip
    return state.episode_source.record(state, settings)


def clone_successes(state: State) -> None:
    """Behaviour cloning, in the rounds that ask for it. Training then begins from the clone."""
    plan, out = state.plan, state.folder.clone
    if state.number not in plan.settings.clone_rounds:
        return
    settings = replace(
        plan.tables.clone, init=Path(state.kept_policy), successes_only=True,
        seed=state.seed("clone"), vla=plan.settings.vla,
    )  # fmt: skip
    datasets = _all_datasets(state) if plan.settings.clone_all else state.recorded_datasets[-1:]
    if state.begin("cloning its successes", out):
        try:
            clone_policy(datasets, settings, out, state.device, **_workers_and_monitor(state))
        except NothingToLearnError:
            state.warn("No episode succeeded, so there was nothing to clone.")
    if out.exists():
        state.update(candidate="clone")


def fit_world_model(state: State) -> None:
    """On every episode so far, going on from the latest round's world model."""
    table, out = state.plan.tables.fit, state.folder.world
    settings = replace(table, seed=state.seed("fit"), cache=table.cache or state.run.latents)
    for number in range(1, state.number):
        if (earlier := state.run.round(number).world).exists():
            settings = settings.going_on_from(earlier)
    if state.begin("refitting the world" if settings.init else "fitting a world", out):
        datasets, ranks = _all_datasets(state), Ranks(state.device)
        fit = partial(fit_world, datasets, settings, out, ranks, **_workers_and_monitor(state))
        try:
            try:
                fit(resume=True)
            except OtherRunError:  # Labels were corrected while the run stood still.
                fit(overwrite=True)
        except NothingToLearnError as error:
            state.warn(f"No world was fitted. {error}")
    state.world = out if out.exists() else None


def audit_world_model(state: State) -> None:
    _audit(state, "The world", state.folder.audit)


def mine_initial_states(state: State) -> None:
    out = state.folder.world / STARTS_FOLDER
    if state.world and state.begin("mining initial states", out):
        settings = replace(state.plan.tables.keyframes, seed=state.seed("keyframes"))
        mine_starts(state.recorded_datasets, settings, out, **_workers_and_monitor(state))


def distil_world_model(state: State) -> None:
    """With [distill], training uses a student. Each round refits the teacher and distils afresh."""
    table, out = state.plan.tables.distill, state.folder.student
    if table is None or state.world is None:
        return
    # A large policy would not fit on one card with a large teacher. Its recordings stand in.
    policy = Path(state.newest_policy) if state.plan.policy_is_tiny else None
    settings = replace(table, policy=policy, seed=state.seed("distill"))
    if state.begin("distilling the world", out):
        try:
            distill(
                state.world, _all_datasets(state), settings, out, state.device, resume=True,
                **_workers_and_monitor(state),
            )  # fmt: skip
        except NothingToLearnError as error:
            state.warn(f"No world was distilled. {error}")
    state.world = out if out.exists() else None
    _audit(state, "The distilled world", state.folder.student_audit)


def train_policy(state: State) -> None:
    """GRPO in imagination."""
    run = state.folder.train
    has_policy = state.world is not None and _train(state, state.world)
    rows = run.read_metrics()
    if has_policy and _never_succeeds(rows) and not state.plan.tables.train.ignore_audit:
        state.warn(
            "The trained policy never succeeds even in imagination, so it is given no real "
            "episode. The world model needs more successes of this policy, or a longer fit."
        )
    elif has_policy:
        state.update(candidate="train", imagined=RoundScore.imagined_in(rows[-1]) if rows else None)
    # Periodic evaluation spends real episodes, even where training gives no policy.
    measured = sum(row.get("measured/episodes", 0) for row in rows)
    state.update(real_episodes=state.result.real_episodes + measured)
    if run.exists():
        state.update(training_budgets=budgets_of_training(run.read().settings))


def _train(state: State, world: Path) -> bool:
    """Returns whether there is a trained policy."""
    run, ranks, policy = state.folder.train, Ranks(state.device), Path(state.newest_policy)
    settings = replace(
        state.plan.tables.train, policy=policy, world=world, seed=state.seed("train"),
        vla=state.plan.settings.vla,
    )  # fmt: skip
    settings = with_round_budgets(settings, state, world)
    if run.policy.exists():
        return True
    try:
        checked_budgets(settings, read_world_config(world), world)
    except OneiroError as error:  # The cost model cannot keep them yet.
        state.warn(f"There was no training. {error}")
        return False
    state.begin(f"training {policy} in imagination", run.policy)
    try:
        training = make_plan(settings, ranks)
        state.monitor.warn_each(training.warnings)  # Such as that a student falls short.
        train(training, run, ranks, resume=True, **_workers_and_monitor(state))
    except NothingToLearnError as error:
        state.warn(f"Training gave no policy. {error}")
    return run.policy.exists()


def _never_succeeds(rows: list[dict[str, Any]]) -> bool:
    if not rows or rows[-1].get("imagined/success") != 0:
        return False
    was_never_rewarded = not any(row.get("imagined/return") for row in rows)
    return was_never_rewarded or rows[-1]["imagined/episodes"] >= CONCLUSIVE_EPISODES


def _audit(state: State, subject: str, out: Path) -> None:
    """Audits `state.world`, and withdraws it if it fails."""
    if state.world is None:
        return
    if state.begin(f"auditing the {state.world.name}", out):
        settings = replace(state.plan.tables.audit, seed=state.seed("audit"))
        datasets = _all_datasets(state)
        audit(state.world, datasets, settings, out, state.device, **_workers_and_monitor(state))
    result = read_document(out / AUDIT_FILE, "audit", Audit)
    state.update(audit=audit_outcome(result))
    if result.failed and not state.plan.tables.train.ignore_audit:
        videos = f" Its worst cases are in {out / 'videos'}." if result.videos else ""
        remedy = audit_remedy(state, "[fit]")
        state.warn(f"{subject} failed its audit. {' '.join(result.reasons)}{videos} {remedy}")
        state.world = None


def _all_datasets(state: State) -> list[Path]:
    return [*state.given_datasets, *state.recorded_datasets]


def _workers_and_monitor(state: State) -> dict[str, Any]:
    return {"workers": state.workers, "monitor": state.monitor}


STAGES: list[Stage] = [
    record_episodes,
    clone_successes,
    fit_world_model,
    audit_world_model,
    mine_initial_states,
    distil_world_model,
    train_policy,
]
