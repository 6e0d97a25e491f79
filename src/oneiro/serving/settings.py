"""Settings of the servers. Readable without aiohttp."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from oneiro.core.errors import require_positive, require_range, require_seed
from oneiro.core.vla import NO_OPTIONS, VlaOptions


@dataclass(frozen=True, kw_only=True)
class ServerSettings:
    host: str = "127.0.0.1"
    """Any address but loopback needs a token in ONEIRO_TOKEN."""
    port: int = 0
    """0 takes a free one. The URL is printed."""
    max_sessions: int = 64
    """Sessions that may be open at once."""
    session_timeout_s: float = 3600.0
    """A session that makes no call for this long is closed, even if its client is connected."""
    session_sweep_s: float = 60.0
    """How often to look for such sessions."""
    parent_watch: bool = False
    """Stop when stdin closes, as it does when the parent that holds it dies."""

    def __post_init__(self) -> None:
        require_range(self, "max_sessions", low=1, high=4096)
        require_positive(self, "session_timeout_s", "session_sweep_s")


@dataclass(frozen=True, kw_only=True)
class EnvServerSettings(ServerSettings):
    max_sessions: int = 64
    """Sessions that may be open at once. Each has a simulator's process of its own."""
    seed: int = 0
    """The scene of RPent's `env.reset`. Our own client names its scenes."""
    max_episode_steps: int | None = None
    """By default each task's own, but 10000 for RPent's clients of LIBERO, as they expect."""
    task_key: Literal["task_name", "env_name"] = "task_name"
    """RoboCasa: what `env.get_env_meta` calls the task. RPent's versions differ in it."""
    records: Path | None = None
    """A folder for step records of every episode, which `oneiro report` shows."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_range(self, "max_episode_steps", low=1, high=1_000_000)
        require_seed(self, "seed")


@dataclass(frozen=True, kw_only=True)
class PolicyServerSettings(ServerSettings):
    max_sessions: int = 512
    """Sessions that may be open at once. Each WebSocket is one."""
    max_batch: int = 64
    """Requests that are answered by one pass of the policy."""
    batch_wait_ms: float = 2.0
    """How long the first request of a batch waits for others."""
    seed: int = 0
    """Chooses the noise of a policy that needs some, for clients that name no scene."""
    vla: VlaOptions = NO_OPTIONS

    def __post_init__(self) -> None:
        super().__post_init__()
        require_range(self, "max_batch", low=1, high=1024)
        require_range(self, "batch_wait_ms", low=0, high=1000)
        require_seed(self, "seed")
