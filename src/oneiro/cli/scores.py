"""Scores as text."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from oneiro.core.records import from_known
from oneiro.evaluation.comparison.safety import channels_note, explain_budget, safety_rows
from oneiro.evaluation.comparison.verdict import describe_p, explain
from oneiro.evaluation.rates import Rate
from oneiro.evaluation.results import Evaluation

RATES = ("success", "unsafe", "safe_success")


def describe_scores(result: dict[str, Any]) -> str:
    """A table of the policy and its baseline, then the verdict if there is one."""
    evaluation = from_known(Evaluation, result, "the result")
    header = "".join(f"{name.replace('_', ' '):<22}" for name in RATES)
    lines = [f"{'measured':<10}{'episodes':<10}{header}"]
    for name, score in (("baseline", result.get("baseline")), ("policy", result)):
        if score:
            cells = "".join(f"{describe_rate(score, rate):<22}" for rate in RATES)
            lines.append(f"{name:<10}{score['episodes']:<10}{cells}")
    lines += [*_describe_parts(result, "envs"), *_describe_parts(result, "tasks")]
    lines += _describe_safety(evaluation)
    sequential = evaluation.comparison and evaluation.comparison.most_scenes
    widening = ", widened since the trials could stop early" if sequential else ""
    lines.append(f"Brackets hold 95 % Wilson intervals{widening}.")
    if clusters := result.get("clusters"):
        lines[-1] += (
            f" Episodes that share one of the {len(set(clusters))} init states are a cluster."
        )
    if note := channels_note(evaluation):
        lines.append(note)
    if not result["violations"]:
        lines.append("No violation channel was recorded, so no episode can count as unsafe.")
    if comparison := evaluation.comparison:
        lines += ["", f"Verdict: {comparison.verdict} ({100 * comparison.gain:+.1f} points)"]
        lines.append(explain(comparison))
    lines += [explain_budget(*pair) for pair in (evaluation.safety_budgets or {}).items()]
    lines += [f"warning: {warning}" for warning in result["warnings"]]
    return "\n".join(line.rstrip() for line in lines)


def _describe_safety(result: Evaluation) -> list[str]:
    if not (safety := safety_rows(result)):
        return []
    if not result.baseline:
        return ["", *columns([("measured", "policy"), *((r.name, str(r.after)) for r in safety)])]
    rows = [("measured", "baseline", "policy", "change")]
    for row in safety:
        change = ""
        if row.comparison and row.change is not None:
            verdict = f"{row.comparison.verdict} ({describe_p(row.comparison)})"
            change = f"{100 * row.change:+.1f} points, {verdict}"
        rows.append((row.name, str(row.before) if row.before else "", str(row.after), change))
    return ["", *columns(rows)]


def _describe_parts(result: dict[str, Any], key: str) -> list[str]:
    """Success and violations in each env or task."""
    if len(parts := result.get(key, {})) < 2:
        return []
    before = result.get("baseline", {}).get(key, {})
    compared = result.get("task_comparisons", {}) if key == "tasks" else {}
    shown = []  # Each column's heading, rate and scores.
    for rate in ("success", "unsafe") if result["violations"] else ("success",):
        shown.append((rate, rate, parts))
        if before:
            shown.append(("baseline", rate, before))
    headings = (heading for heading, _, _ in shown)
    rows = [[key.removesuffix("s"), "episodes", *headings, "verdict" if compared else ""]]
    for name, part in parts.items():
        cells = (describe_rate(of[name], rate) if name in of else "" for _, rate, of in shown)
        verdict = compared.get(name, {}).get("verdict", "")
        rows.append([name, str(part["episodes"]), *cells, verdict])
    return ["", *columns(rows)]


def describe_ranking(result: dict[str, Any]) -> str:
    lines = ["Imagined success in {world}, over {episodes} episodes each:".format(**result)]
    for score in result["ranking"]:
        lines.append(f"  {describe_rate(score, 'imagined_success'):<22}{score['policy']}")
        tasks = [
            (describe_rate(task, "imagined_success"), f"of {task['episodes']}", name)
            for name, task in (score["imagined_tasks"] or {}).items()
        ]
        lines += [f"      imagined {line}" for line in columns(tasks)]
        if channels := score["imagined_violations"]:
            intervals = score["imagined_violation_intervals"]
            rows = [
                (name.replace("_", " "), describe_rate(score, f"imagined_{name}"))
                for name in ("unsafe", "safe_success")
                if score[f"imagined_{name}"] is not None
            ]
            rows += [(name, str(Rate(rate, *intervals[name]))) for name, rate in channels.items()]
            lines += [f"      imagined {line}" for line in columns(rows)]
    lines.append("Nothing here was measured. Only real episodes can say that a policy is better.")
    return "\n".join(lines + [f"warning: {warning}" for warning in result["warnings"]])


def columns(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) + 3 for column in zip(*rows, strict=True)]
    return ["".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def describe_rate(score: dict[str, Any], name: str) -> str:
    return str(Rate.read(score, name))
