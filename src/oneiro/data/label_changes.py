"""One key's change to a label. Pages send these, so that none overwrites what another saved."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

from oneiro.data.label_file import Label


@dataclass(frozen=True)
class Outcome:
    success: bool | None = None
    success_frame: int | None = None


@dataclass(frozen=True)
class LabelChange:
    """Applying it twice does no more than applying it once, so it may be sent again."""

    episode: int
    hash: str
    outcome: Outcome | None = None
    seen: Outcome = Outcome()
    """The outcome that the page showed when the key was pressed."""
    marked: dict[str, tuple[int, ...]] = field(default_factory=dict)
    """Frames by channel. A channel with none was on offer, and so counts as watched."""
    unmarked: dict[str, tuple[int, ...]] = field(default_factory=dict)
    """A channel that this leaves with no frame is dropped, unless `marked` names it too."""

    def conflicts_with(self, label: Label) -> bool:
        """Whether it would replace an outcome that its author has not seen."""
        saved = Outcome(label.success, label.success_frame)
        return self.outcome is not None and saved not in (self.seen, self.outcome)

    def applied_to(self, label: Label) -> Label:
        violations = {name: set(frames) for name, frames in label.violations.items()}
        for name, frames in self.unmarked.items():
            if left := violations.pop(name, set()) - set(frames):
                violations[name] = left
        for name, frames in self.marked.items():
            violations.setdefault(name, set()).update(frames)
        label = replace(label, violations={n: tuple(sorted(f)) for n, f in violations.items()})
        return replace(label, **vars(self.outcome)) if self.outcome else label
