"""Keeping simulators running between the stages of one command, since LIBERO starts slowly."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from oneiro.envs.handle import Handle
from oneiro.envs.kind import EnvKind
from oneiro.envs.process import SimulatorProcess

_SPARES: ContextVar[list[SimulatorProcess] | None] = ContextVar("spares", default=None)


@contextmanager
def keeping_simulators() -> Iterator[None]:
    spares: list[SimulatorProcess] = []
    token = _SPARES.set(spares)
    try:
        yield
    finally:
        _SPARES.reset(token)
        for process in spares:
            process.close()


def take_or_open(kind: EnvKind) -> Handle:
    """Spares of another env are closed, so that no more run than one stage needs."""
    spares = _SPARES.get()
    while spares:
        if (process := spares.pop()).launch == kind.launch:
            return process
        process.close()
    return kind.open()


def keep(kind: EnvKind, idle: Handle) -> bool:
    """Whether it was kept. A user's own env may hold a robot, so it never is."""
    spares = _SPARES.get()
    if spares is None or not (kind.built_in and isinstance(idle, SimulatorProcess) and idle.pid):
        return False
    spares.append(idle)
    return True
