"""Settings of `keyframes`."""

from __future__ import annotations

from dataclasses import dataclass

from oneiro.core.errors import require_range, require_seed


@dataclass(frozen=True, kw_only=True)
class KeyframeSettings:
    initial: int = 2000
    """The most initial states to keep."""
    keyframes: int = 600
    """The most keyframes to keep, shared evenly between success, failure and violation."""
    lead: int = 8
    """A keyframe lies at least this many frames before its event, where the episode allows."""
    align: int = 8
    """Keyframes lie on multiples of this, which should be the frames at which the policy was
    called."""
    cameras: tuple[str, ...] = ()
    """Cameras to keep; all by default."""
    seed: int = 0
    """Chooses which initial states and keyframes are kept."""

    def __post_init__(self) -> None:
        require_range(self, "initial", "align", low=1)
        require_range(self, "keyframes", "lead", low=0)
        require_seed(self, "seed")
