"""The stages of a round of the residual method. `STAGES`, at the end, gives their order."""

from __future__ import annotations

from oneiro.algorithms.residual.latent_world import fit_latent_world
from oneiro.algorithms.residual.settings import LatentFitSettings, ResidualTrainSettings
from oneiro.algorithms.residual.train import plan_residual, train_residual
from oneiro.core.errors import NothingToLearnError, OneiroError
from oneiro.core.residual import residual_bound
from oneiro.data.dataset import Dataset
from oneiro.evaluation.audits.latent import audit_latent_world, read_latent_audit
from oneiro.evaluation.rounds import RoundScore, Waiting
from oneiro.pipeline.outcomes import audit_outcome, audit_remedy
from oneiro.pipeline.residual.plan import ResidualRunPlan
from oneiro.pipeline.stage import RoundState, Stage
from oneiro.rollout.settings import CollectSettings

State = RoundState[ResidualRunPlan]


def record_episodes(state: State) -> Waiting | None:
    """The latest residual plays, or else the base policy, with noise on its actions."""
    plan = state.plan
    residual = plan.latest_residual(state.run, state.number)
    exploration = plan.settings.residual.exploration_with(residual)
    settings = CollectSettings(
        policy=str(residual or plan.policy),
        episodes=state.episodes,
        seed=state.seed("collect"),
        chunk=plan.chunk,
        cameras=plan.settings.cameras,
        # The base is shown these frames again, and must propose just what it did.
        frames="png",
        observe="calls",
        noise=tuple((exploration * residual_bound(plan.env.spec.action)).tolist()),
        vary_noise=True,
        vla=plan.settings.vla,
    )
    return state.episode_source.record(state, settings)


def score_exploration(state: State) -> None:
    episodes = Dataset(state.recorded_datasets[-1]).stream(range(state.episodes), cameras=())
    success = sum(episode.succeeded for episode in episodes) / state.episodes
    state.update(exploring=RoundScore.from_share(success, state.episodes))


def fit_world_model(state: State) -> None:
    """From scratch, on every episode so far."""
    plan, out = state.plan, state.folder.world
    settings = LatentFitSettings(
        **vars(plan.settings.residual.fit), policy=str(plan.policy), encoder=plan.settings.encoder,
        cameras=plan.settings.cameras, cache=state.run.latents, seed=state.seed("fit"),
        vla=plan.settings.vla,
    )  # fmt: skip
    if state.begin("fitting a latent world model", out):
        try:
            fit_latent_world(
                [*state.recorded_datasets, *state.given_datasets], settings, out, state.device,
                robot=plan.env.spec, max_steps=plan.env.max_steps, workers=state.workers,
                limits=plan.robot.limits if plan.robot else None, monitor=state.monitor,
            )  # fmt: skip
        except NothingToLearnError:
            raise OneiroError(
                f"{plan.policy} succeeded in none of its {sum(plan.recorded[: state.number])} "
                "episodes, so there is no reward to learn from. They are kept. Run this again with "
                "--resume and --datasets DEMONSTRATIONS, or improve a policy that sometimes "
                "succeeds."
            ) from None
    state.world = out


def audit_world_model(state: State) -> None:
    """For the report. Training itself refuses a world model that fails."""
    out = state.folder.audit
    if state.begin("auditing it", out):
        audit_latent_world(state.folder.world, (), out, state.device)
    state.update(audit=audit_outcome(read_latent_audit(out)))


def train_policy(state: State) -> None:
    """A new residual over the base policy."""
    plan, run = state.plan, state.folder.train
    state.update(training_budgets=plan.safety.budgets)
    if state.world is None:
        return
    settings = ResidualTrainSettings(
        **vars(plan.settings.residual.train), world=state.world, policy=str(plan.policy),
        safety_budget=plan.settings.safety_budget, channel_budgets=plan.settings.channel_budgets,
        seed=state.seed("train"), vla=plan.settings.vla,
    )  # fmt: skip
    if state.begin("training a residual in it", run.policy):
        try:
            training = plan_residual(settings)
            train_residual(training, run, state.device, overwrite=True, monitor=state.monitor)
        except NothingToLearnError as error:  # The next round's episodes may mend it.
            reason = f"There was no training. {error}"
            if state.result.audit == "failed":
                reason += f" {audit_remedy(state, '[residual.fit]')}"
            state.update(reason=reason)
            return
    state.update(candidate="train", imagined=RoundScore.imagined_in(run.read_metrics()[-1]))


STAGES: list[Stage] = [
    record_episodes,
    score_exploration,
    fit_world_model,
    audit_world_model,
    train_policy,
]
