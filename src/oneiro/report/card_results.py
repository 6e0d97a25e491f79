"""The part of a model card that says how a policy did, in Markdown."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from pathlib import Path

from oneiro.evaluation.comparison.safety import explain_budget
from oneiro.evaluation.comparison.verdict import explain, safety_warning, task_warnings
from oneiro.evaluation.provenance import Measurement, Provenance
from oneiro.evaluation.rates import Rate
from oneiro.evaluation.results import Rates, Score
from oneiro.report.paths import path_hider

# Markdown's, HTML's, and those of the Hub's formulas.
MARKUP = re.compile(r"[\\`*_\[\]<>|&~#$]")
URL = re.compile(r"\w+://\S+")
UNMEASURED = (
    "**This policy has not been measured.** No saved evaluation of these weights was found when "
    "they were exported, so nothing here shows that they are better than any others, or safe."
)
TERMS = (
    "Measured episodes ran in the simulator or on the robot that is named, and not in a world "
    "model. Brackets hold 95 % confidence intervals."
)


def results_in_markdown(provenance: Provenance, policy: Path) -> list[str]:
    """Its paragraphs. Any text that came from a file is escaped, and loses its paths and URLs."""
    hide = path_hider(policy, provenance)

    def as_text(value: str) -> str:
        return MARKUP.sub(r"\\\g<0>", " ".join(hide(URL.sub("(a server)", value)).split()))

    paragraphs = ["## Results", TERMS if provenance.measurements else UNMEASURED]
    if provenance.caveat:
        paragraphs.append(f"**Warning:** {provenance.caveat}")
    for measurement in provenance.measurements:
        paragraphs += _measured(measurement, as_text)
    if imagined := provenance.imagined:
        paragraphs += [
            "### Imagined, which is not a measurement",
            f"Its imagined success was {Rate(imagined.success, *imagined.interval)} over "
            f"{imagined.episodes:,} episodes, in the world model that it was trained in. A policy "
            "can improve there and nowhere else.",
        ]
    return paragraphs


def _measured(measurement: Measurement, as_text: Callable[[str], str]) -> Iterator[str]:
    result = measurement.result
    yield f"### Measured on {as_text(result.protocol.env)}, over {result.episodes:,} episodes"
    sentences = [measurement.remark]
    if result.comparison:
        verdict = f"The verdict on success against {measurement.baseline}: {result.verdict}."
        evidence = explain(result.comparison)  # Why a round promoted nothing may quote it.
        sentences[:0] = [verdict] if evidence in measurement.remark else [verdict, evidence]
    else:
        sentences.append("It was not compared with another policy.")
    if result.protocol.seed is not None:
        sentences.append(f"The seed was {result.protocol.seed}.")
    if not result.protocol.whole_chunk:
        sentences.append(f"Only the first {result.protocol.chunk} actions of each chunk were run.")
    if result.protocol.exploration:
        sentences.append(f"It explored, with a noise of {result.protocol.exploration:g}.")
    yield as_text(" ".join(sentences))

    rates = ("success", "unsafe") if result.violations else ("success",)
    columns = ["Policy", "Task", "Episodes", *(f"Measured {name}" for name in rates)]
    rows = [columns, ["---"] * len(columns)]
    for role, score in (("This one", result), ("Baseline", result.baseline)):
        for task, part in _parts(score) if score else ():
            figures = (str(part.rate(name)) for name in rates)
            rows.append([role, as_text(task), f"{part.episodes:,}", *figures])
    yield "\n".join(f"| {' | '.join(row)} |" for row in rows)

    warnings = [safety_warning(result), *task_warnings(result), *result.warnings]
    yield from (f"**Warning:** {as_text(text)}" for text in dict.fromkeys(warnings) if text)
    for channel, check in (result.safety_budgets or {}).items():
        yield as_text(explain_budget(channel, check))


def _parts(score: Score) -> list[tuple[str, Rates]]:
    return [("All", score), *(score.envs or {}).items(), *(score.tasks or {}).items()]
