"""One round. Every stage leaves its output whole or not at all, so what exists is skipped."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from oneiro.backend.device import release_memory
from oneiro.core.errors import NothingToLearnError, OneiroError
from oneiro.core.files import read_document
from oneiro.core.monitor import Monitor
from oneiro.core.spec import AUDIT_FILE
from oneiro.episodes.keyframes import mine_starts
from oneiro.evaluation.audits.criteria import Audit
from oneiro.evaluation.audits.video import audit
from oneiro.evaluation.comparison.safety import budgets_of_training, describe_channel
from oneiro.evaluation.results import Evaluation
from oneiro.evaluation.rounds import (
    Candidate,
    ImproveFolder,
    Round,
    budgets_of_kept,
)
from oneiro.fitting.cloning import clone_policy
from oneiro.fitting.distill import distill
from oneiro.fitting.world import fit_world
from oneiro.pipeline.judging import (
    after_a_failed_audit,
    audit_outcome,
    imagined_rate,
    judged,
    measure_candidate,
)
from oneiro.policies.registry import ARCHITECTURES
from oneiro.rl.budgeting import checked_budgets, least_budgets
from oneiro.rl.plan import make_plan
from oneiro.rl.settings import TrainSettings
from oneiro.rl.trainer import train
from oneiro.rollout.collect import collect
from oneiro.runs.resume import OtherRunError
from oneiro.training.ranks import Ranks
from oneiro.workflows.improve.plan import ImprovePlan
from oneiro.workflows.improve.tightening import as_begun, tightened
from oneiro.world.config import STARTS_FOLDER
from oneiro.world.loading import read_world_config

SCOUTED = (
    "It was a scouting round: its policy is not measured, and records the next one's episodes."
)
# So many imagined episodes without a success put its rate under a tenth.
TELLING_EPISODES = 30


def _never_succeeds(rows: list[dict[str, Any]]) -> bool:
    if not rows or rows[-1].get("imagined/success") != 0:
        return False
    was_never_paid = not any(row.get("imagined/return") for row in rows)
    return was_never_paid or rows[-1]["imagined/episodes"] >= TELLING_EPISODES


@dataclass
class RoundRunner:
    plan: ImprovePlan
    run: ImproveFolder
    number: int
    device: torch.device
    workers: int
    monitor: Monitor
    _setbacks: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._folder, self._stages = self.run.round(self.number), self.plan.stages
        self._kept = self.run.promoted() or self.plan.policy
        self._own = [self.run.round(number).episodes for number in range(1, self.number + 1)]
        self._all = [*self.plan.given_datasets(self.run), *self._own]

    def play(self) -> Round:
        result = self._learn()
        if result.candidate is None:
            return result
        if self.number not in self.plan.loop.measured_rounds:
            return replace(result, reason=SCOUTED)
        return judged(result, self._evaluate(result.candidate), self.plan)

    def _learn(self) -> Round:
        """All but the measuring."""
        recorded = self._collect()
        candidate: Candidate | None = None
        if self.number in self.plan.loop.clone_rounds and self._clone():
            candidate = "clone"
        folder, policy = self._folder, self._folder.clone if candidate else self._kept
        world, found = (
            folder.world,
            self._audit(folder.world, folder.audit) if self._fit() else None,
        )
        usable = self._passes(found, "The world", folder.audit)
        if usable and self._stages.distill and (usable := self._distil(policy)):
            world, found = folder.student, self._audit(folder.student, folder.student_audit)
            usable = self._passes(found, "The distilled world", folder.student_audit)
        if usable and self._train(policy, world):
            candidate = "train"

        rows, trained = folder.train.read_metrics(), folder.train.exists()
        return Round(
            number=self.number,
            recorded_episodes=recorded,
            real_episodes=recorded + sum(row.get("measured/episodes", 0) for row in rows),
            audit=audit_outcome(found) if found else None,
            candidate=candidate,
            imagined=imagined_rate(rows[-1]) if rows and candidate == "train" else None,
            training_budgets=budgets_of_training(folder.train.read().settings) if trained else {},
            reason="There was no new policy to measure.",
            warnings=tuple(self._setbacks),
        )

    @property
    def _share(self) -> int:
        return self.plan.recorded[self.number - 1]

    def _player(self) -> Path:
        """The last candidate plays even if it was not promoted: it shows where the world errs.

        One that was measurably worse or less safe is not let loose again.
        """
        for last in self.run.finished_rounds()[-1:]:
            if last.candidate and last.verdict != "worse" and not last.less_safe:
                return self.run.round(last.number).policy_of(last.candidate)
        return self._kept

    def _collect(self) -> int:
        """Returns the number of episodes."""
        player, episodes = self._player(), self._share
        settings = replace(
            self._stages.collect, policy=str(player), episodes=episodes, limit=episodes,
            seed=self._seed("collect"), vla=self.plan.loop.vla,
        )  # fmt: skip
        if self._begins(f"recording {episodes} episodes of {player}", self._folder.world):
            collect(
                self.plan.env, settings, self._folder.episodes,
                device=self.plan.acts_on(self.device), resume=True, **self._shared,
            )  # fmt: skip
        return episodes

    def _clone(self) -> bool:
        settings = replace(
            self._stages.clone, init=self._kept, successes_only=True, seed=self._seed("clone"),
            vla=self.plan.loop.vla,
        )  # fmt: skip
        datasets = self._all if self.plan.loop.clone_all else self._own[-1:]
        if self._begins("cloning its successes", out := self._folder.clone):
            try:
                clone_policy(datasets, settings, out, self.device, **self._shared)
            except NothingToLearnError:
                self._set_back("No episode succeeded, so there was nothing to clone.")
        return out.exists()

    def _fit(self) -> bool:
        given, out = self._stages.fit, self._folder.world
        settings = replace(given, seed=self._seed("fit"), cache=given.cache or self.run.latents)
        for number in range(1, self.number):
            if (earlier := self.run.round(number).world).exists():
                settings = settings.going_on_from(earlier)
        if self._begins("refitting the world" if settings.init else "fitting a world", out):
            fit = partial(fit_world, self._all, settings, out, Ranks(self.device), **self._shared)
            try:
                try:
                    fit(resume=True)
                except OtherRunError:  # Labels were corrected while it stood still.
                    fit(overwrite=True)
            except NothingToLearnError as error:
                self._set_back(f"No world was fitted. {error}")
        return out.exists()

    def _audit(self, world: Path, out: Path) -> Audit:
        settings = replace(self._stages.audit, seed=self._seed("audit"))
        if self._begins(f"auditing the {world.name}", out):
            audit(world, self._all, settings, out, self.device, **self._shared)
        return read_document(out / AUDIT_FILE, "audit", Audit)

    def _passes(self, found: Audit | None, named: str, saved: Path) -> bool:
        if found and found.failed and not self._stages.train.ignore_audit:
            videos = f" Its worst cases are in {saved / 'videos'}." if found.videos else ""
            remedy = after_a_failed_audit(self._own, "[fit]", self.number < self.plan.loop.rounds)
            self._set_back(f"{named} failed its audit. {' '.join(found.reasons)}{videos} {remedy}")
            return False
        return found is not None

    def _mine_starts(self) -> None:
        if self._begins("mining starts", starts := self._folder.world / STARTS_FOLDER):
            mining = replace(self._stages.keyframes, seed=self._seed("keyframes"))
            mine_starts(self._own, mining, starts, **self._shared)

    def _distil(self, policy: Path) -> bool:
        """The next round refits the teacher, and distils it afresh."""
        assert self._stages.distill is not None
        self._mine_starts()
        # A large policy would not fit on one card with a large teacher. Its recordings stand in.
        player = policy if ARCHITECTURES[self.plan.architecture].tiny else None
        settings = replace(self._stages.distill, policy=player, seed=self._seed("distill"))
        if self._begins("distilling the world", out := self._folder.student):
            try:
                distill(
                    self._folder.world, self._all, settings, out, self.device, resume=True,
                    **self._shared,
                )  # fmt: skip
            except NothingToLearnError as error:
                self._set_back(f"No world was distilled. {error}")
        return out.exists()

    def _train(self, policy: Path, world: Path) -> bool:
        run, ranks = self._folder.train, Ranks(self.device)
        self._mine_starts()
        settings = replace(
            self._stages.train, policy=policy, world=world, seed=self._seed("train"),
            vla=self.plan.loop.vla,
        )  # fmt: skip
        settings = as_begun(settings, run) if run.exists() else self._tightened(settings, world)
        if not run.policy.exists() and not self._can_keep_budgets(settings, world):
            return False
        if self._begins(f"training {policy} in imagination", run.policy):
            try:
                training = make_plan(settings, ranks)
                for warning in training.warnings:  # Such as that a student falls short.
                    self.monitor.warn(warning)
                train(training, run, ranks, resume=True, **self._shared)
            except NothingToLearnError as error:
                self._set_back(f"Training gave no policy. {error}")
        if not run.policy.exists():
            return False
        if _never_succeeds(run.read_metrics()) and not settings.ignore_audit:
            self._set_back(
                "The trained policy never succeeds even in imagination, so it is given no real "
                "episode. The world model needs more successes of this policy, or a longer fit."
            )
            return False
        return True

    def _tightened(self, settings: TrainSettings, world: Path) -> TrainSettings:
        if not (kept := self.plan.budgets and budgets_of_kept(self.run.finished_rounds())):
            return settings
        tighter = tightened(settings, kept, least_budgets(read_world_config(world), world))
        for channel, budget in tighter.budgets.items():
            if budget < settings.budgets[channel]:
                self.monitor.info(
                    f"Training for at most {100 * budget:.3g} % of episodes with "
                    f"{describe_channel(channel)}, since a policy that is less safe than the kept "
                    "one could not be promoted."
                )
        return tighter

    def _can_keep_budgets(self, settings: TrainSettings, world: Path) -> bool:
        """A cost head that cannot yet may after the next round's episodes, so the run goes on."""
        try:
            checked_budgets(settings, read_world_config(world), world)
        except OneiroError as error:
            self._set_back(f"There was no training. {error}")
            return False
        return True

    def _evaluate(self, candidate: str) -> Evaluation:
        self._begins(f"measuring it against {self._kept}", out := self._folder.evaluation)
        policy = self._folder.policy_of(candidate)
        return measure_candidate(
            self.plan, self.number, policy, self._kept, out, self.device, **self._shared
        )

    @property
    def _shared(self) -> dict[str, Any]:
        return {"workers": self.workers, "monitor": self.monitor}

    def _seed(self, stage: str) -> int:
        return self.plan.seed(stage, self.number)

    def _begins(self, doing: str, unless: Path) -> bool:
        if unless.exists():
            return False
        release_memory()  # The stage before may have filled the GPU.
        self.monitor.stage(f"Round {self.number} of {self.plan.loop.rounds}: {doing}.")
        return True

    def _set_back(self, message: str) -> None:
        self.monitor.warn(message)
        self._setbacks.append(message)
