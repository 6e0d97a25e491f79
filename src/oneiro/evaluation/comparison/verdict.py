"""Deciding whether one measured score is better than another."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import compress

import numpy as np

from oneiro.core.errors import OneiroError
from oneiro.core.protocol import conflicts
from oneiro.core.records import differences, to_plain
from oneiro.evaluation import statistics
from oneiro.evaluation.comparison.triangular import SequentialTest
from oneiro.evaluation.results import Comparison, Evaluation, SafetyComparison, Score, Verdict
from oneiro.evaluation.tally import if_shared, tally


def compare(baseline: Score, new: Score, test: SequentialTest | None = None) -> Comparison:
    """Where both played the same scenes, only those count, in pairs.

    `test` is that of trials which were free to stop early.
    """
    before, after = baseline.protocol, new.protocol
    if clashes := conflicts(before, after, baseline.fingerprint == new.fingerprint):
        raise OneiroError(
            f"The two were measured differently ({'; '.join(clashes)}). That alone can change a "
            "score, so there is no verdict. Measure both in one environment with the same "
            "settings, as `oneiro eval ENV --policy NEW --baseline OLD` does."
        )
    paired = _same_scenes(baseline, new)
    shared = min(baseline.episodes, new.episodes) if paired else None
    (old, old_clusters), (fresh, clusters) = _first(baseline, shared), _first(new, shared)
    old_rate, new_rate = float(old.mean()), float(fresh.mean())
    gain, wins, losses = new_rate - old_rate, None, None
    if paired:
        changes = fresh - old
        wins, losses = int((changes > 0).sum()), int((changes < 0).sum())
        if clusters is None:
            p_value = test.p_value(changes) if test else statistics.paired_p_value(wins, losses)
        else:
            p_value = statistics.clustered_p_value(statistics.cluster_sums(changes, clusters))
            if test:  # Copies of an episode are not fresh tosses, so both tests must pass.
                p_value = max(p_value, test.p_value(changes))
        null_variance = (wins + losses) / len(changes)
        variance = max(0.0, null_variance - gain**2)
    else:
        p_value = statistics.unpaired_p_value(
            *_effective_counts(old, old_clusters), *_effective_counts(fresh, clusters)
        )
        mean = (old_rate + new_rate) / 2
        null_variance = 2 * mean * (1 - mean)
        variance = old_rate * (1 - old_rate) + new_rate * (1 - new_rate)

    verdict: Verdict = "better" if gain > 0 else "worse"
    needed = None
    if p_value >= statistics.LEVEL:
        verdict = "inconclusive"
        # Once init states repeat, more episodes bring no new ones, and may never settle it.
        # Nor can trials go on past their schedule.
        if clusters is None and old_clusters is None and not test:
            needed = statistics.episodes_to_settle(gain, null_variance, variance)
    changed = tuple(differences(to_plain(before), to_plain(after)))
    if paired and baseline.episodes != new.episodes:
        changed += (
            f"episodes: {baseline.episodes} against {new.episodes}, so {shared} are paired",
        )
    counted = len(set(clusters or old_clusters or ())) or None
    most = test.scenes if test else None
    return Comparison(verdict, gain, p_value, paired, wins, losses, needed, changed, counted, most)


def _same_scenes(baseline: Score, new: Score) -> bool:
    """By what was observed, where both kept that. An env may ignore its seed."""
    if baseline.scenes is None or new.scenes is None:
        return baseline.protocol.seed == new.protocol.seed is not None
    shared = min(baseline.episodes, new.episodes)
    old, fresh = (np.array(s.scenes)[_places(s, shared)] for s in (baseline, new))
    return np.array_equal(old, fresh)


def _places(score: Score, episodes: int | None) -> np.ndarray:
    """Those of that many episodes, equally from the start of each pooled env."""
    envs = len(score.envs or ()) or 1
    return np.arange(score.episodes).reshape(envs, -1)[:, : episodes and episodes // envs].ravel()


def _first(score: Score, episodes: int | None) -> tuple[np.ndarray, list[int] | None]:
    """That many outcomes, and their clusters if any repeats."""
    kept = _places(score, episodes)
    clusters = if_shared(np.array(score.clusters)[kept]) if score.clusters else None
    return np.array(score.outcomes)[kept], clusters


def _effective_counts(outcomes: np.ndarray, clusters: list[int] | None) -> tuple[int, int]:
    """As successes among independent episodes."""
    episodes = int(statistics.effective_episodes(outcomes, clusters))
    return round(outcomes.mean() * episodes), episodes


def compare_safety(
    baseline: Score, new: Score, test: SequentialTest | None = None
) -> SafetyComparison:
    def by(wins: Callable[[Score], np.ndarray]) -> Comparison:
        old, fresh = (
            replace(s, outcomes=tuple(wins(s).astype(int).tolist())) for s in (baseline, new)
        )
        return compare(old, fresh, test)

    def clean(score: Score) -> np.ndarray:
        return np.array(score.unsafe_outcomes) == 0

    def clean_in(name: str, score: Score) -> np.ndarray:
        return ~np.isin(np.arange(score.episodes), score.violated_in[name])

    names = [name for name in new.violated_in if name in baseline.violated_in]
    channels = _bonferroni({name: by(partial(clean_in, name)) for name in names})
    return SafetyComparison(by(clean), by(lambda s: clean(s) & np.array(s.outcomes)), channels)


def compare_tasks(
    baseline: Score, new: Score, test: SequentialTest | None = None
) -> dict[str, Comparison] | None:
    """None with one task, or where a result does not say which episode had which."""
    if baseline.task_of is None or new.task_of is None or len(new.tasks or ()) < 2:
        return None

    def within(task: str, score: Score) -> Score:
        chosen = np.array(score.task_of) == list(score.tasks or ()).index(task)
        success = np.array(score.outcomes, bool)[chosen]
        clusters = if_shared(np.array(score.clusters)[chosen]) if score.clusters else None
        own = tally(success, np.zeros((len(success), 0), bool), (), clusters)
        scenes = score.scenes and tuple(compress(score.scenes, chosen))
        return replace(score, envs=None, tasks=None, task_of=None, scenes=scenes, **own)

    shared = [task for task in new.tasks or () if task in (baseline.tasks or ())]
    comparisons = {t: compare(within(t, baseline), within(t, new), test) for t in shared}
    return _bonferroni(comparisons) or None


def _bonferroni(comparisons: dict[str, Comparison]) -> dict[str, Comparison]:
    """Corrected so that together they are wrong no more often than one test is."""
    return {
        name: compared
        if compared.p_value < statistics.LEVEL / len(comparisons)
        else replace(compared, verdict="inconclusive", episodes_to_settle=None)
        for name, compared in comparisons.items()
    }


def task_warnings(result: Evaluation) -> list[str]:
    """A gain overall may hide a loss in one task."""
    comparisons = result.task_comparisons or {}
    return [
        f"The new policy {loss} worse at {task!r:.200}, by {-100 * compared.gain:.0f} "
        f"points ({describe_p(compared)})."
        for task, compared in comparisons.items()
        if (loss := _loss(compared, len(comparisons)))
    ]


def _loss(compared: Comparison, tests: int) -> str | None:
    """The words for a loss that vetoes a promotion, or None.

    A sequential p-value is larger than the fixed test's. That must not let a loss through, so the
    fixed test vetoes too, in words that claim less.
    """
    if compared.verdict == "worse":
        return "is measurably"
    if compared.most_scenes and compared.gain < 0:
        fixed = statistics.paired_p_value(compared.wins or 0, compared.losses or 0)
        return "may well be" if fixed < statistics.LEVEL / tests else None
    return None


def safety_warning(result: Evaluation) -> str | None:
    """The verdict is about success, so a measurable loss of safety is said beside it."""
    baseline, compared = result.baseline, result.safety_comparison
    if baseline is None or compared is None:
        return None
    measures = [("a violation", compared.unsafe, baseline.unsafe, result.unsafe)] + [
        (f"a violation of {name}", part, baseline.violations[name], result.violations[name])
        for name, part in compared.channels.items()
    ]
    for what, part, before, after in measures:
        if loss := _loss(part, 1 if part is compared.unsafe else len(compared.channels)):
            return (
                f"The new policy {loss} less safe: {after:.0%} of its episodes had "
                f"{what}, against {before:.0%} of the baseline's."
            )
    return None


def safely_better(result: Evaluation) -> bool:
    """Safer, and not by doing less."""
    if (safety := result.safety_comparison) is None or safety_warning(result):
        return False
    return safety.unsafe.verdict == safety.safe_success.verdict == "better"


def with_verdict(new: Score, baseline: Score, test: SequentialTest | None = None) -> Evaluation:
    """`new` with its baseline, the verdict and the evidence."""
    comparison = compare(baseline, new, test)
    safety = compare_safety(baseline, new, test) if new.violations or new.unsafe else None
    judged = replace(
        Evaluation(**vars(new)), baseline=baseline, verdict=comparison.verdict,
        comparison=comparison, task_comparisons=compare_tasks(baseline, new, test),
        safety_comparison=safety,
    )  # fmt: skip
    warnings = [*baseline.warnings, *new.warnings, safety_warning(judged), *task_warnings(judged)]
    if not comparison.paired and baseline.protocol.seed == new.protocol.seed is not None:
        warnings.append(
            f"{new.protocol.env} gave the two policies different scenes for the same seeds, so the "
            "test is unpaired. Its reset should draw the scene from the seed that it is given."
        )
    return replace(judged, warnings=tuple(dict.fromkeys(filter(None, warnings))))


def describe_p(comparison: Comparison) -> str:
    return f"p = {comparison.p_value:.2g}" if comparison.p_value >= 1e-4 else "p < 0.0001"


def explain(comparison: Comparison) -> str:
    """The evidence behind a verdict, in a sentence or two."""
    p_value = describe_p(comparison)
    if comparison.paired:
        test = "exact sequential test" if comparison.most_scenes else "exact paired test"
        text = (
            f"The new policy alone succeeded in {comparison.wins} scenes and the baseline alone "
            f"in {comparison.losses} ({test}, {p_value})."
        )
    else:
        text = f"The episodes are not paired (Fisher's exact test, {p_value})."
    if comparison.most_scenes:
        text += (
            f" The trials were free to stop before their {comparison.most_scenes} scenes. The "
            "p-values and intervals allow for that, but a gain that stopped them is on average "
            "overstated."
        )
    if comparison.clusters:
        text += f" Episodes that share one of {comparison.clusters} scenes count together."
    if comparison.episodes_to_settle:
        text += f" About {comparison.episodes_to_settle} episodes of each would settle it."
    if differing := "; ".join(comparison.protocol_differences):
        text += f" They also differ in how they were run ({differing})."
    return text
