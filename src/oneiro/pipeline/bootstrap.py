"""Before the first round: the expert's demonstrations, and a baseline cloned from them."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

from oneiro.algorithms.fitting.cloning import clone_policy
from oneiro.algorithms.fitting.settings import CloneSettings
from oneiro.core.errors import NothingToLearnError, OneiroError
from oneiro.core.files import copy_folder, write_document
from oneiro.evaluation.real.evaluate import evaluate
from oneiro.evaluation.rounds import Clone, Selection
from oneiro.evaluation.settings import EvalSettings
from oneiro.pipeline.plan import Plan
from oneiro.pipeline.selection import nearest_clone, next_clone
from oneiro.pipeline.settings import SelectionSettings
from oneiro.pipeline.stage import RunContext
from oneiro.rollout.collect import collect

# A clone that fails or succeeds in all of these first scenes plays no more.
SCREENING_SCENES = 10


class Bootstrap(RunContext[Plan]):
    def prepare(self) -> None:
        plan, run = self.plan, self.run
        if run.baseline.exists() or run.round(1).episodes.exists() or run.finished_rounds():
            return
        if plan.tables.selection:
            self._select(plan.tables.selection)
            return
        if plan.tables.demonstrations:
            self._demonstrate(plan.tables.demonstrations.episodes)
        if plan.tables.baseline:
            self._clone(plan.tables.baseline, run.baseline)

    def _demonstrate(self, count: int) -> None:
        assert self.plan.tables.demonstrations is not None
        self.monitor.stage(f"Recording {count} demonstrations.")
        settings = replace(
            self.plan.tables.demonstrations, episodes=count, limit=count,
            seed=self.plan.seed("demonstrations"),
        )  # fmt: skip
        collect(
            self.plan.env, settings, self.run.demonstrations, workers=self.workers,
            device=str(self.device), resume=True, monitor=self.monitor,
        )  # fmt: skip

    def _clone(self, settings: CloneSettings, out: Path) -> None:
        self.monitor.stage(f"Cloning a first policy, for {settings.steps:,} steps.")
        clone_policy(
            self.plan.given_datasets(self.run), replace(settings, seed=self.plan.seed("baseline")),
            out, self.device, workers=self.workers, resume=True, monitor=self.monitor,
        )  # fmt: skip

    def _select(self, settings: SelectionSettings) -> None:
        run, tables, clones = self.run, self.plan.tables, self.run.read_clones()
        assert tables.demonstrations is not None
        assert tables.baseline is not None
        while len(clones) < settings.clones:
            if not clones:
                count, steps = tables.demonstrations.episodes, tables.baseline.steps
            elif settings.accepts(clones[-1].success):
                break
            else:
                count, steps = next_clone(clones, settings.success[1])
            if not clones or count > clones[-1].demonstrations:
                self._demonstrate(count)
            cloning = replace(tables.baseline, steps=steps)
            clones.append(self._clone_and_measure(count, cloning, len(clones) + 1, settings))
            write_document(run.selection, "selection", Selection(tuple(clones)))
        if (chosen := nearest_clone(clones, settings)) is None:
            raise self._none_in_range(clones, settings)
        self.monitor.info(
            f"Clone {chosen} measured {clones[chosen - 1].success:.0%}, and is taken."
        )
        copy_folder(run.clones / str(chosen) / "policy", run.baseline)

    def _none_in_range(self, clones: list[Clone], settings: SelectionSettings) -> OneiroError:
        low, high = settings.success
        rates = ", ".join(f"{clone.success or 0:.0%}" for clone in clones)
        return OneiroError(
            f"No clone succeeded in {low:.0%} to {high:.0%} of the validation scenes. They "
            f"measured {rates}, and are kept in {self.run.clones}. With another --out, change "
            "[demonstrations] or [selection], or give a clone as --policy. Then lower --budget "
            "too, since the rounds would otherwise record the episodes that were set aside here."
        )

    def _clone_and_measure(
        self, count: int, cloning: CloneSettings, attempt: int, settings: SelectionSettings
    ) -> Clone:
        folder, first = self.run.clones / str(attempt), min(SCREENING_SCENES, settings.episodes)
        try:
            self._clone(cloning, folder / "policy")
        except NothingToLearnError:  # The expert failed every time.
            return Clone(count, cloning.steps, None, 0)
        successes = self._successes(folder, "screening", first, attempt)
        if successes in (0, first) and not settings.accepts(successes / first):
            return Clone(count, cloning.steps, successes / first, first)
        if rest := settings.episodes - first:
            successes += self._successes(folder, "validation", rest, attempt)
        return Clone(count, cloning.steps, successes / settings.episodes, settings.episodes)

    def _successes(self, folder: Path, part: str, scenes: int, attempt: int) -> int:
        self.monitor.stage(f"Measuring it on {scenes} validation scenes.")
        settings = EvalSettings(
            policy=str(folder / "policy"), episodes=scenes, seed=self.plan.seed(part, attempt),
            videos=0,
        )  # fmt: skip
        result = evaluate(
            self.plan.env.with_training_layouts(), settings, folder / part, workers=self.workers,
            device=self.plan.acting_device(self.device), resume=True, monitor=self.monitor,
        )  # fmt: skip
        return round(result.success * scenes)
