"""Putting the environment server together."""

from __future__ import annotations

from collections.abc import Callable
from functools import wraps
from typing import TYPE_CHECKING, Any

from oneiro.core.monitor import SILENT, Monitor
from oneiro.envs.kind import EnvKind
from oneiro.serving.env.executor import SessionExecutor
from oneiro.serving.env.libero_table import LiberoTable
from oneiro.serving.env.own_table import OwnTable
from oneiro.serving.env.robocasa_table import RoboCasaTable
from oneiro.serving.env.session import EnvSession
from oneiro.serving.env.stream import Streams
from oneiro.serving.rpc import Method
from oneiro.serving.server import Server
from oneiro.serving.sessions import Call, Sessions
from oneiro.serving.settings import EnvServerSettings
from oneiro.wire.arrays import MIB
from oneiro.wire.calls import STREAM_PATH

if TYPE_CHECKING:
    from oneiro.data.steps.recorder import Recorder

MAX_REQUEST_BYTES = 2 * MIB


def env_server(kind: EnvKind, settings: EnvServerSettings, monitor: Monitor = SILENT) -> Server:
    kind, recorder = kind.lasting(settings.max_episode_steps), _recorder(settings, monitor)
    monitor.warn_each(kind.warnings)

    def make_executor(number: int) -> SessionExecutor:
        label = f"session {number}" if number else "shared session"
        return SessionExecutor(EnvSession(label, recorder))

    sessions = Sessions(make_executor, settings)
    own = OwnTable(kind, settings.max_episode_steps)
    rpent = RoboCasaTable if kind.table == "robocasa" else LiberoTable

    async def describe(call: Call, /, training: Any = False) -> dict[str, Any]:
        sessions.require_known(call)
        return own.describe(training)

    table = rpent(kind, settings).methods() | own.methods()
    methods = {name: _at_session(sessions, method) for name, method in table.items()}
    methods["oneiro.describe"] = describe
    server = Server(sessions, methods, settings, MAX_REQUEST_BYTES, monitor)
    server.app.router.add_get(STREAM_PATH, Streams(sessions, own, monitor).handle)
    return server


def _at_session(sessions: Sessions[SessionExecutor], method: Callable[..., Any]) -> Method:
    """`method` runs on its session's thread, with that session in place of the call."""

    @wraps(method)
    async def run(call: Call, /, *args: Any, **kwargs: Any) -> Any:
        async with sessions.use(call) as executor:
            return await executor.work(call, lambda session: method(session, *args, **kwargs))

    return run


def _recorder(settings: EnvServerSettings, monitor: Monitor) -> Recorder | None:
    if settings.records is None:
        return None
    from oneiro.data.steps.recorder import Recorder  # It brings in the video libraries.

    return Recorder(settings.records, "served", monitor)
