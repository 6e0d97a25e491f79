"""Before the first round: the expert's demonstrations, and a baseline cloned from them."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

from oneiro.algorithms.fitting.cloning import clone_policy
from oneiro.core.errors import NothingToLearnError, OneiroError
from oneiro.core.files import copy_folder, write_document
from oneiro.evaluation.real.evaluate import evaluate
from oneiro.evaluation.results import read_evaluation
from oneiro.evaluation.rounds import Clone, Selection
from oneiro.evaluation.settings import EvalSettings
from oneiro.pipeline.plan import Plan
from oneiro.pipeline.settings import SelectionSettings
from oneiro.pipeline.stage import RunContext
from oneiro.rollout.collect import collect


class Bootstrap(RunContext[Plan]):
    def prepare(self) -> None:
        plan, run = self.plan, self.run
        if run.baseline.exists() or run.round(1).episodes.exists() or run.finished_rounds():
            return
        if plan.tables.selection:
            self._select(plan.tables.selection)
            return
        if plan.tables.demonstrations:
            self._demonstrate(plan.tables.demonstrations.episodes, run.demonstrations)
        if plan.tables.baseline:
            self._clone(plan.given_datasets(run), run.baseline)

    def _demonstrate(self, count: int, out: Path, attempt: int = 0) -> None:
        assert self.plan.tables.demonstrations is not None
        self.monitor.stage(f"Recording {count} demonstrations.")
        settings = replace(
            self.plan.tables.demonstrations, episodes=count, limit=count,
            seed=self.plan.seed("demonstrations", attempt),
        )  # fmt: skip
        collect(
            self.plan.env, settings, out, workers=self.workers, device=str(self.device),
            resume=True, monitor=self.monitor,
        )  # fmt: skip

    def _clone(self, datasets: list[Path], out: Path, attempt: int = 0) -> None:
        assert self.plan.tables.baseline is not None
        self.monitor.stage("Cloning a first policy.")
        settings = replace(self.plan.tables.baseline, seed=self.plan.seed("baseline", attempt))
        clone_policy(
            datasets, settings, out, self.device, workers=self.workers, resume=True,
            monitor=self.monitor,
        )  # fmt: skip

    def _select(self, settings: SelectionSettings) -> None:
        """A weak clone is followed by one of more demonstrations, and a strong one by fewer."""
        assert self.plan.tables.demonstrations is not None
        count, (low, high) = self.plan.tables.demonstrations.episodes, settings.success
        clones: list[Clone] = []
        while len(clones) < settings.clones:
            clones.append(self._clone_and_measure(count, len(clones) + 1, settings.episodes))
            write_document(self.run.selection, "selection", Selection(tuple(clones)))
            success = clones[-1].success
            if success is not None and low <= success <= high:
                chosen = self.run.clones / str(len(clones))
                copy_folder(chosen / "demonstrations", self.run.demonstrations)
                copy_folder(chosen / "policy", self.run.baseline)
                return
            count = max(1, count - 1) if success and success > high else count + 1
        rates = ", ".join(f"{clone.success or 0:.0%}" for clone in clones)
        raise OneiroError(
            f"No clone succeeded in {low:.0%} to {high:.0%} of the validation scenes. They "
            f"measured {rates}, and are kept in {self.run.clones}. With another --out, change "
            "[demonstrations] or [selection], or give a clone as --policy. Then lower --budget "
            "too, since the rounds would otherwise record the episodes that were set aside here."
        )

    def _clone_and_measure(self, count: int, attempt: int, scenes: int) -> Clone:
        folder = self.run.clones / str(attempt)
        dataset, policy = folder / "demonstrations", folder / "policy"
        scores = folder / "validation"
        if not scores.exists():
            self._demonstrate(count, dataset, attempt)
            try:
                self._clone([*self.plan.settings.datasets, dataset], policy, attempt)
            except NothingToLearnError:  # The expert failed every time.
                return Clone(count, None, 0)
            self.monitor.stage(f"Measuring it on {scenes} validation scenes.")
            seed = self.plan.seed("validation", attempt)
            evaluate(
                self.plan.env.with_training_layouts(),
                EvalSettings(policy=str(policy), episodes=scenes, seed=seed, videos=0),
                scores, workers=self.workers, device=self.plan.acting_device(self.device),
                resume=True, monitor=self.monitor,
            )  # fmt: skip
        return Clone(count, read_evaluation(scores).success, scenes)
