"""What the runs around a policy's folder know of it: what it was made from, and how it did."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path

from oneiro.core.files import fingerprint
from oneiro.evaluation.results import Evaluation, read_evaluation
from oneiro.evaluation.rounds import ImproveFolder, RoundScore
from oneiro.policies.inventory import checkpoint_fingerprint
from oneiro.runs.folder import RunFolder, run_holding


@dataclass(frozen=True)
class Measurement:
    result: Evaluation
    baseline: str
    """What its baseline is, in words."""
    remark: str = ""


@dataclass
class Provenance:
    measurements: list[Measurement] = field(default_factory=list)
    """All that are of these very weights. Their outcomes have no say in their order."""
    imagined: RoundScore | None = None
    origin: Path | None = None
    """The policy that the outermost run began with, or with no run the policy itself."""
    caveat: str = ""


FIRST_POLICY, ANOTHER_POLICY = "the policy that the run began with", "another policy"


def fingerprints_of(policy: Path) -> set[str]:
    """A stored result may know it by either."""
    return {fingerprint(policy), checkpoint_fingerprint(policy)}


def provenance_of(policy: Path) -> Provenance:
    policy, own = policy.resolve(), fingerprints_of(policy)
    provenance = Provenance(origin=policy)
    rounds = next(filter(ImproveFolder.exists, map(ImproveFolder, policy.parents)), None)
    if rounds and policy == rounds.policy:
        policy = rounds.promoted() or policy
    if run := run_holding(policy):
        provenance = Provenance(_of_run(run), _imagined(run, policy), _origin(run))
    if rounds and policy.is_relative_to(rounds.rounds):
        provenance.measurements[:0] = _of_rounds(rounds)
        # The first round knows where a Hugging Face id was downloaded to.
        provenance.origin = _origin(rounds) or _origin(rounds.round(1).train)
    provenance.measurements = [m for m in provenance.measurements if m.result.fingerprint in own]
    return provenance


def _origin(run: RunFolder | ImproveFolder) -> Path | None:
    named = run.exists() and run.read().settings.get("policy")
    return run.path / named if named and (run.path / named).is_dir() else None


def _of_run(run: RunFolder) -> list[Measurement]:
    first, measurements = run.read().fingerprints.get("policy"), []
    for result in map(read_evaluation, run.saved_evaluations()):
        is_first = result.baseline and result.baseline.fingerprint == first
        measurements.append(Measurement(result, FIRST_POLICY if is_first else ANOTHER_POLICY))
    return sorted(measurements, key=lambda one: -one.result.episodes)


def _of_rounds(run: ImproveFolder) -> list[Measurement]:
    measurements = []
    if final := run.read_final():
        remark = "These scenes were held out, and were not used for selection."
        measurements.append(Measurement(final, FIRST_POLICY, remark))
    baseline = FIRST_POLICY
    for record in run.finished_rounds():
        if (folder := run.round(record.number).evaluation).exists():
            remark = (
                "These episodes decided that it was promoted, so its score here may flatter it."
                if record.promoted
                else f"It was not promoted. {record.reason}"
            )
            measurements.append(Measurement(read_evaluation(folder), baseline, remark))
        if record.promoted:
            baseline = f"the policy that round {record.number} promoted"
    return measurements


def _imagined(run: RunFolder, policy: Path) -> RoundScore | None:
    rows = run.read_metrics()
    if policy != run.policy:  # A checkpoint is named after its iteration.
        rows = [row for row in rows if str(row["iteration"]) == policy.name.lstrip("0")]
    return RoundScore.imagined_in(rows[-1]) if rows else None
