"""Settings of `collect`."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Literal

from oneiro.core.errors import OneiroError, require_range, require_seed
from oneiro.core.vla import NO_OPTIONS, VlaOptions

MAX_EPISODES = 1_000_000
NOISES = ("noise", "replay_noise", "detour_noise")


@dataclass(frozen=True, kw_only=True)
class CollectSettings:
    policy: str
    """A policy's folder, Hugging Face id or server's URL; `expert` for the env's scripted one,
    or `random`."""
    episodes: int = 100
    """Scenes to play. Replays and detours come on top."""
    limit: int | None = None
    """Stop once this many episodes have been played, replays and detours included."""
    seed: int = 0
    """Chooses the scenes. Evaluate on another."""
    chunk: int | None = None
    """Run only this many actions from each call of the policy; all of them by default."""
    cameras: tuple[str, ...] = ()
    """Cameras to record; all by default."""
    frames: Literal["auto", "video", "png"] = "auto"
    """How frames are stored. `auto` is video where PyAV is installed."""
    observe: Literal["steps", "calls"] = "steps"
    """Take the frames and the state at every step, or only at each call of the policy. That is
    several times faster, and is all that a latent world model reads."""
    noise: tuple[float, ...] = (0.0,)
    """Exploration: the standard deviation of one draw shared by a chunk, where an action spans -1
    to 1. One number, or one for each number in an action."""
    vary_noise: bool = False
    """Scale --noise by a factor from 0 to 1 that is drawn for each episode. Some episodes then show
    the policy nearly as it is, however little noise it can bear. A delta gets none until the
    policy itself has moved it."""
    step_noise: float = 0.0
    """The standard deviation of a further draw for every single action, in replays too."""
    replays: int = 0
    """Times to replay each success open-loop with perturbed actions, which yields near misses."""
    replay_noise: tuple[float, ...] = (0.1,)
    """Like --noise, for replays."""
    late_replays: bool = False
    """Perturb each replay only from a random chunk on, so that near misses of the task's later
    stages are as common as those of its first."""
    detours: int = 0
    """Times to play each unsafe episode again: the same up to shortly before its first violation,
    and from there the policy with --detour-noise. This shows a world model how violations are
    avoided."""
    detour_noise: tuple[float, ...] = (0.3,)
    """Like --noise, for the two chunks that lead to the violation."""
    vla: VlaOptions = NO_OPTIONS

    def __post_init__(self) -> None:
        require_range(self, "episodes", "limit", low=1, high=MAX_EPISODES)
        require_range(self, "replays", "detours", low=0, high=16)
        require_range(self, "chunk", low=1, high=4096)
        require_range(self, "step_noise", low=0)
        require_seed(self, "seed")
        if self.late_replays and not self.replays:
            raise OneiroError("--late-replays changes replays, but --replays is 0. Raise it.")
        for name in NOISES:
            if not all(0 <= value < math.inf for value in getattr(self, name)):
                raise OneiroError(f"{name} is {getattr(self, name)}, but must be at least 0.")

    def every(self, chunk: int) -> int:
        """Steps from one observation to the next, for a policy with this chunk."""
        return chunk if self.observe == "calls" else 1

    @property
    def episodes_per_scene(self) -> int:
        """The most episodes that one scene may give."""
        return 1 + self.replays + self.detours
