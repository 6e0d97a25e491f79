"""Scores as text."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from oneiro.core.records import from_plain
from oneiro.evaluation.results import Comparison
from oneiro.evaluation.verdict import explain

RATES = ("success", "unsafe", "safe_success")


def describe_scores(result: dict[str, Any]) -> str:
    """A table of the policy and its baseline, then the verdict if there is one."""
    header = "".join(f"{name.replace('_', ' '):<22}" for name in RATES)
    lines = [f"{'measured':<10}{'episodes':<10}{header}"]
    for name, score in (("baseline", result.get("baseline")), ("policy", result)):
        if score:
            cells = "".join(f"{describe_rate(score, rate):<22}" for rate in RATES)
            lines.append(f"{name:<10}{score['episodes']:<10}{cells}")
    lines += [*_describe_parts(result, "envs"), *_describe_parts(result, "tasks")]
    if channels := result["violations"] if result.get("tasks") else None:
        lines += [
            "",
            "Violations: " + ", ".join(f"{n} {100 * r:.1f} %" for n, r in channels.items()),
        ]
    lines.append("Brackets hold 95 % Wilson intervals.")
    if clusters := result.get("clusters"):
        lines[-1] += (
            f" Episodes that share one of the {len(set(clusters))} init states are a cluster."
        )
    if not result["violations"]:
        lines.append("This environment has no violation channels, so no episode can be unsafe.")
    if "comparison" in result:
        comparison = from_plain(Comparison, result["comparison"], "the result")
        lines += ["", f"Verdict: {comparison.verdict} ({100 * comparison.gain:+.1f} points)"]
        lines.append(explain(comparison))
    lines += [f"warning: {warning}" for warning in result["warnings"]]
    return "\n".join(line.rstrip() for line in lines)


def _describe_parts(result: dict[str, Any], key: str) -> list[str]:
    """Success in each env or task."""
    if len(parts := result.get(key, {})) < 2:
        return []
    before, width = result.get("baseline", {}).get(key, {}), max(map(len, parts)) + 2
    header = f"{key[:-1]:<{width}}{'episodes':<10}{'success':<24}{'baseline' if before else ''}"
    lines = ["", header]
    for name, part in parts.items():
        cells = (describe_rate(side, "success") for side in (part, before.get(name)) if side)
        lines.append(f"{name:<{width}}{part['episodes']:<10}" + "".join(f"{c:<24}" for c in cells))
    return lines


def describe_ranking(result: dict[str, Any]) -> str:
    lines = ["Imagined success in {world}, over {episodes} episodes each:".format(**result)]
    for score in result["ranking"]:
        lines.append(f"  {describe_rate(score, 'imagined_success'):<22}{score['policy']}")
    lines.append("Nothing here was measured. Only real episodes can say that a policy is better.")
    return "\n".join(lines + [f"warning: {warning}" for warning in result["warnings"]])


def columns(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) + 3 for column in zip(*rows, strict=True)]
    return ["".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def describe_rate(score: dict[str, Any], name: str) -> str:
    low, high = score[f"{name}_interval"]
    return f"{100 * score[name]:.1f} % [{100 * low:.1f}, {100 * high:.1f}]"
