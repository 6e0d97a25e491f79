"""Scores as text."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import fields
from typing import Any

from oneiro.core.records import from_plain
from oneiro.evaluation.comparison.safety import channels_note, explain_budget, safety_rows
from oneiro.evaluation.comparison.verdict import describe_p, explain
from oneiro.evaluation.rates import Rate
from oneiro.evaluation.results import Evaluation

RATES = ("success", "unsafe", "safe_success")


def describe_scores(result: dict[str, Any]) -> str:
    """A table of the policy and its baseline, then the verdict if there is one."""
    own = {f.name: result[f.name] for f in fields(Evaluation) if f.name in result}
    evaluation = from_plain(Evaluation, own, "the result")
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
    lines += filter(None, [channels_note(evaluation)])
    if not result["violations"]:
        lines.append("No violation channel was recorded, so no episode can count as unsafe.")
    if comparison := evaluation.comparison:
        lines += ["", f"Verdict: {comparison.verdict} ({100 * comparison.gain:+.1f} points)"]
        lines.append(explain(comparison))
    lines += [explain_budget(*pair) for pair in (evaluation.safety_budgets or {}).items()]
    lines += [f"warning: {warning}" for warning in result["warnings"]]
    return "\n".join(line.rstrip() for line in lines)


def _describe_safety(result: Evaluation) -> list[str]:
    if not (found := safety_rows(result)):
        return []
    if not result.baseline:
        return ["", *columns([("measured", "policy"), *((r.name, str(r.after)) for r in found)])]
    rows = [("measured", "baseline", "policy", "change")]
    for row in found:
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
    rates = RATES[: 2 if result["violations"] else 1]
    sides = [parts, before] if before else [parts]
    rows = [
        [key[:-1], "episodes", *(h for rate in rates for h in (rate, "baseline")[: len(sides)])]
    ]
    compared = result.get("task_comparisons", {}) if key == "tasks" else {}
    rows[0].append("verdict" if compared else "")
    for name, part in parts.items():
        cells = (describe_rate(s[name], rate) if name in s else "" for rate in rates for s in sides)
        rows.append(
            [name, str(part["episodes"]), *cells, compared.get(name, {}).get("verdict", "")]
        )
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
                *(
                    (name.replace("_", " "), describe_rate(score, f"imagined_{name}"))
                    for name in RATES[1:]
                    if score[f"imagined_{name}"] is not None
                ),
                *((name, str(Rate(rate, *intervals[name]))) for name, rate in channels.items()),
            ]
            lines += [f"      imagined {line}" for line in columns(rows)]
    lines.append("Nothing here was measured. Only real episodes can say that a policy is better.")
    return "\n".join(lines + [f"warning: {warning}" for warning in result["warnings"]])


def columns(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) + 3 for column in zip(*rows, strict=True)]
    return ["".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def describe_rate(score: dict[str, Any], name: str) -> str:
    return str(Rate.read(score, name))
