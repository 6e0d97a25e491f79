"""What all audits of one world model have found. A later audit adds to that, and erases nothing."""

from __future__ import annotations

import hashlib
import os
from dataclasses import dataclass, field, replace
from pathlib import Path

from oneiro.core.errors import OneiroError
from oneiro.core.files import fingerprint, read_document, write_document
from oneiro.core.spec import AUDIT_FILE, WORLD_FILE
from oneiro.envs.installed import home
from oneiro.evaluation.audits.costs import CostMetrics
from oneiro.evaluation.audits.criteria import Audit
from oneiro.world_model.video.config import CostErrors, SuccessRule, WorldConfig

EVIDENCE_FILE = "evidence.json"
PART_FILES = [
    f"{part}.safetensors" for part in ("codec", "dynamics", "head", "cost_head", "state_reader")
]


@dataclass(frozen=True)
class Replayed:
    """One real episode, and what was imagined of it."""

    succeeded: bool
    imagined: bool
    follows: bool | None
    errors: tuple[tuple[float, ...], ...]
    """For each horizon: its steps, the summed squared errors imagined and frozen, and the count."""
    violations: dict[str, tuple[bool, ...]]
    """For each channel: whether it was violated, really and in imagination."""

    @property
    def labels(self) -> tuple[bool, dict[str, bool]]:
        return self.succeeded, {name: flags[0] for name, flags in self.violations.items()}

    def __post_init__(self) -> None:
        rows_fit = all(len(row) == 4 and min(row) >= 0 and row[3] > 0 for row in self.errors)
        if not rows_fit or any(len(flags) != 2 for flags in self.violations.values()):
            raise OneiroError("an episode's figures are damaged. Restore the file.")


@dataclass(frozen=True)
class RuleEvidence:
    """Another success rule rewards other episodes, so each has evidence of its own."""

    rule: SuccessRule
    episodes: dict[str, Replayed] = field(default_factory=dict)
    """By the episode's hash, so that each counts once."""
    same_task: tuple[str, ...] = ()
    task_faults: tuple[str, ...] = ()
    """They stand for as long as the same wordings count as one task."""
    faults: tuple[str, ...] | None = None
    """All that it has been failed for. None until an audit has trusted or failed it."""


@dataclass(frozen=True)
class Evidence:
    fingerprint: str
    rules: tuple[RuleEvidence, ...] = ()
    standing: tuple[str, ...] = ()
    """Faults whose episodes are not here to be outweighed, such as those of its teacher."""

    def under(self, rule: SuccessRule) -> RuleEvidence:
        return next((own for own in self.rules if own.rule == rule), RuleEvidence(rule))

    def adding(self, new: RuleEvidence) -> Evidence:
        others = (own for own in self.rules if own.rule != new.rule)
        return replace(self, rules=(*others, new))

    @property
    def is_settled(self) -> bool:
        """Whether an audit has had enough episodes to trust it or to fail it."""
        return any(own.faults is not None for own in self.rules)

    def faults(self, rule: SuccessRule) -> tuple[str, ...]:
        """Under a rule that no audit has settled, the faults under any other count."""
        own = self.under(rule).faults
        if own is None:
            own = tuple(fault for other in self.rules for fault in other.faults or ())
        return tuple(dict.fromkeys([*self.standing, *own]))


def read_evidence(world: Path) -> Evidence:
    """Only of the weights that are there now."""
    weights = _weights(world)
    for path in filter(Path.is_file, (_fallback_file(world), world / EVIDENCE_FILE)):
        if (stored := read_document(path, "evidence", Evidence)).fingerprint == weights:
            return stored
    last = _last_audit(world)
    return Evidence(weights, standing=last.reasons if last and last.failed else ())


def write_evidence(world: Path, evidence: Evidence) -> None:
    try:
        write_document(world / EVIDENCE_FILE, "evidence", evidence)
        _fallback_file(world).unlink(missing_ok=True)
    except OSError:
        write_document(_fallback_file(world), "evidence", evidence)


def _fallback_file(world: Path) -> Path:
    """For a world model whose folder cannot be written to, as a shared one often cannot."""
    name = hashlib.sha256(os.fsencode(world.resolve())).hexdigest()[:32]
    return home() / "audits" / f"{name}.json"


def inherit_faults(teacher: Path, student: Path, rule: SuccessRule) -> None:
    """A student learns what its teacher imagines, true or not."""
    if faults := read_evidence(teacher).faults(rule):
        standing = ("It was distilled from a world model that failed its audit.", *faults)
        write_evidence(student, Evidence(_weights(student), standing=standing))


def stored_audit(world: Path) -> Audit | None:
    """The last one of the weights that are there now, if it found them trusted or failed."""
    audit = _last_audit(world)
    return audit if audit and audit.conclusive else None


def audited_costs(world: Path) -> dict[str, CostMetrics]:
    """How the cost model that is there now did, in each channel and in `any`."""
    audit = _last_audit(world)
    return audit.violations if audit else {}


def known_cost_errors(world: WorldConfig, folder: Path) -> dict[str, CostErrors]:
    """The audit's, where it had enough episodes, and otherwise the fit's own."""
    if not world.spec.cost_channels:  # Finding the audit would hash the weights.
        return {}
    audited = [
        CostErrors(channel, metrics.clean, metrics.false, metrics.unsafe, metrics.missed)
        for channel, metrics in audited_costs(folder).items()
        if metrics.conclusive
    ]
    return {errors.channel: errors for errors in [*world.costs.errors, *audited] if errors.clean}


def store_audit(world: Path, new: Audit) -> None:
    """Of success and of violations, what showed nothing does not replace what did."""
    old = _last_audit(world) or new
    violations = old.violations | {
        name: figures
        for name, figures in new.violations.items()
        if figures.conclusive or not old.violations.get(name, figures).conclusive
    }
    kept = new if new.conclusive or not old.conclusive else old
    if kept.conclusive or violations:
        # The warnings were about one audit's figures, and these may come from two.
        write_document(
            world / AUDIT_FILE, "audit", replace(kept, violations=violations, warnings=())
        )


def _last_audit(world: Path) -> Audit | None:
    path = world / AUDIT_FILE
    audit = read_document(path, "audit", Audit) if path.is_file() else None
    return audit if audit and audit.fingerprint == _weights(world) else None


def _weights(world: Path) -> str:
    """A user's copy of one of its files is no part of it."""
    return fingerprint(world, PART_FILES) if (world / WORLD_FILE).is_file() else fingerprint(world)
