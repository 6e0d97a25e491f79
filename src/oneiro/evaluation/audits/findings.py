"""Accumulating an audit's replays into its metrics."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from oneiro.core.budgets import ANY
from oneiro.core.spec import Spec
from oneiro.data.media import side_by_side
from oneiro.evaluation.audits.costs import StateError, Violations, cost_metrics, cost_warnings
from oneiro.evaluation.audits.criteria import Audit, FrameError, find_faults
from oneiro.evaluation.audits.evidence import Evidence, Replayed, RuleEvidence
from oneiro.evaluation.audits.replays import Replay
from oneiro.evaluation.audits.task_findings import TaskFindings
from oneiro.evaluation.overlays import marked_pair, showing
from oneiro.evaluation.rates import rate_fields, rate_if_any
from oneiro.world_model.video.config import CHUNK, SuccessRule


@dataclass(frozen=True)
class _Case:
    number: int
    replay: Replay
    violations: Violations | None
    finding: str
    badness: tuple[float, ...]


class Findings:
    """Keeps numbers from every replay, and frames only from the worst."""

    def __init__(self, spec: Spec, videos: int, tasks: TaskFindings) -> None:
        self._spec, self._videos, self._tasks = spec, videos, tasks
        self._episodes: dict[str, Replayed] = {}
        self._state_errors: list[np.ndarray] = []  # [S, 2] imagined and frozen
        self._worst: dict[str, list[_Case]] = defaultdict(list)

    def add(self, number: int, name: str, replay: Replay, recorded: Sequence[str]) -> None:
        """`name` is the episode's hash. `recorded` names the channels of its violations."""
        wrong = replay.succeeded != replay.real.succeeded
        self._tasks.add(replay)
        self._add_state(replay)
        violations = Violations.matched(replay.real.violations, recorded, replay.violations)
        self._episodes[name] = Replayed(
            replay.real.succeeded, replay.succeeded, replay.follows, _summed_errors(replay),
            violations.outcomes() if violations else {},
        )  # fmt: skip

        # A false success and a missed violation are worst: a policy would gain by them.
        real = "success" if replay.real.succeeded else "failure"
        imagined = "success" if replay.succeeded else "failure"
        badness = wrong and replay.succeeded, wrong, float(replay.errors.mean())
        case = _Case(number, replay, violations, f"real-{real}-imagined-{imagined}", badness)
        self._keep("", case)
        if violations and (error := violations.worst_error()):
            kind, steps = error
            finding = f"{kind}-at-step-{steps.argmax()}"
            severity = kind == "missed", int(steps.sum())
            self._keep("violation-", replace(case, finding=finding, badness=severity))

    def summarise(
        self, earlier: Evidence, rule: SuccessRule, same_task: tuple[str, ...], trained_on: int
    ) -> tuple[Audit, Evidence]:
        """The audit of these replays together with the `earlier` ones, and the pooled evidence."""
        before = earlier.under(rule)
        pooled = dict(before.episodes)
        for name, replayed in self._episodes.items():
            # Another seed must not draw a failure again. Only corrected labels replace a replay.
            if name not in pooled or pooled[name].labels != replayed.labels:
                pooled[name] = replayed
        false = [one.imagined for one in pooled.values() if not one.succeeded]
        missed = [not one.imagined for one in pooled.values() if one.succeeded]
        follows = [one.follows for one in pooled.values() if one.follows is not None]
        errors = _picture_errors(pooled.values())
        faults, gaps = find_faults(false, missed, follows, errors)
        earlier_task_faults = before.task_faults if before.same_task == same_task else ()
        task_faults = tuple(self._tasks.faults()) or earlier_task_faults
        faults, gaps = [*earlier.standing, *faults, *task_faults], gaps + self._tasks.gaps()
        if gaps and not faults:  # A failure stands until there are enough episodes to outweigh it.
            faults = [fault for fault in before.faults or () if fault not in before.task_faults]
        if gaps and trained_on:
            gaps.append(
                f"{trained_on} episodes were left out, since it may have been fitted to them."
            )
        channels = self._spec.cost_channels
        outcomes = {
            name: [one.violations[name] for one in pooled.values() if name in one.violations]
            for name in (*channels, ANY)
        }
        violations = {name: cost_metrics(flags) for name, flags in outcomes.items() if flags}
        warnings = [*cost_warnings(channels, violations), *self._tasks.warnings()]
        if self._spec.state and not self._state_errors:
            warnings.append(
                f"The state reader was not tested: no replayed episode of over {CHUNK} steps "
                f"records a state of {len(self._spec.state)} numbers."
            )
        result = Audit(
            trusted=not faults and not gaps,
            failed=bool(faults),
            reasons=(*faults, *gaps) or ("It passed every check.",),
            fingerprint=earlier.fingerprint,
            rule=rule,
            episodes=len(false) + len(missed),
            episodes_trained_on=trained_on,
            failures=len(false),
            successes=len(missed),
            picture_error=tuple(errors),
            tasks=self._tasks.figures(),
            violations=violations,
            state_error=self._state_error(),
            warnings=tuple(warnings),
            **rate_fields(
                false_success=rate_if_any(false),
                missed_success=rate_if_any(missed),
                follows_actions=rate_if_any(follows),
                wrong_task_success=rate_if_any(self._tasks.wrong_task_successes),
            ),
        )
        settled = tuple(faults) if result.conclusive else None
        return result, earlier.adding(RuleEvidence(rule, pooled, same_task, task_faults, settled))

    def videos(self) -> Iterator[tuple[str, np.ndarray]]:
        """Names and frames, real beside imagined."""
        for prefix, cases in self._worst.items():
            for place, case in enumerate(reversed(cases), start=1):
                name = f"{prefix}{place:02d}-episode-{case.number}-{case.finding}"
                yield name, _video(case.replay, case.violations)

    def _add_state(self, replay: Replay) -> None:
        real = replay.real.states
        if replay.states.size and real.shape[1] == replay.states.shape[1]:
            later = real[CHUNK::CHUNK]
            self._state_errors += list(np.stack([replay.states - later, real[0] - later], axis=2))

    def _state_error(self) -> tuple[StateError, ...]:
        if not self._state_errors:
            return ()
        errors = np.sqrt(np.square(self._state_errors).mean(axis=0)).tolist()  # [S, 2]
        return tuple(StateError(n, *pair) for n, pair in zip(self._spec.state, errors, strict=True))

    def _keep(self, prefix: str, case: _Case) -> None:
        if self._videos:  # A copy, since a view would keep its whole batch.
            own = replace(case.replay, frames=case.replay.frames.copy())
            cases = [*self._worst[prefix], replace(case, replay=own)]
            self._worst[prefix] = sorted(cases, key=lambda case: case.badness)[-self._videos :]


def _summed_errors(replay: Replay) -> tuple[tuple[float, ...], ...]:
    sums: dict[int, np.ndarray] = defaultdict(lambda: np.zeros(3))
    for step, pair in enumerate(zip(replay.errors, replay.frozen_errors, strict=True)):
        sums[_horizon(step + 1)] += (*pair, 1)
    return tuple((steps, *own.round(4).tolist()) for steps, own in sums.items())


def _picture_errors(episodes: Iterable[Replayed]) -> list[FrameError]:
    sums: dict[int, np.ndarray] = defaultdict(lambda: np.zeros(3))
    for steps, *own in (row for episode in episodes for row in episode.errors):
        sums[int(steps)] += own
    return [
        FrameError(steps, *np.sqrt(own[:2] / own[2]).tolist())
        for steps, own in sorted(sums.items())
    ]


def _horizon(steps: int) -> int:
    """8, 16, 32 and so on."""
    return max(CHUNK, 1 << (steps - 1).bit_length())


def _video(replay: Replay, violations: Violations | None) -> np.ndarray:
    real = replay.real.frames[1:]
    if violations is None:
        return side_by_side(real, replay.frames)
    left, right = (showing(flags)[1:] for flags in (violations.real, violations.imagined))
    return marked_pair(real, left, replay.frames, right)
