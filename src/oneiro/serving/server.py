"""What both servers share: health, sessions, shutting down, and the run from start to end."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager
from typing import Any

from aiohttp import web

from oneiro.core.errors import OneiroError
from oneiro.core.monitor import Monitor
from oneiro.serving.access import HEALTH_PATH, Address
from oneiro.serving.hosting import listening, until_stopped
from oneiro.serving.rpc import Dispatcher, Method
from oneiro.serving.sessions import Call, Sessions
from oneiro.serving.settings import ServerSettings
from oneiro.wire import calls, values
from oneiro.wire.arrays import keep_freed_memory


class Server:
    def __init__(
        self,
        sessions: Sessions[Any],
        methods: Mapping[str, Method],
        settings: ServerSettings,
        max_request_bytes: int,
        monitor: Monitor,
    ) -> None:
        self.sessions, self.stop = sessions, asyncio.Event()
        self._settings = settings
        common: dict[str, Method] = {
            "healthz": self._healthz,
            "shutdown": self._shutdown,
            "session.register": self._register,
            "session.cancel": self._cancel,
            "session.close": self._close,
        }
        self.app = web.Application(client_max_size=max_request_bytes)
        dispatcher = Dispatcher({**common, **methods}, sessions, monitor)
        self.app.router.add_post(calls.PATH, dispatcher.handle)
        self.app.router.add_get(HEALTH_PATH, _health_page)

    @asynccontextmanager
    async def running(self) -> AsyncIterator[str]:
        """Yields the URL. On leaving, every session is closed."""
        sweep = asyncio.create_task(self.sessions.sweep())

        async def close_sessions(_: web.Application) -> None:
            sweep.cancel()
            await self.sessions.close_all()

        # First so that calls under way end at once, and again for any that registered meanwhile.
        self.app.on_shutdown.append(close_sessions)
        self.app.on_cleanup.append(close_sessions)
        async with listening(self.app, Address(self._settings.host, self._settings.port)) as url:
            yield url

    def run(self, announce: Callable[[str], None]) -> str:
        """Serves until it is stopped, and returns the URL that it had."""
        keep_freed_memory()

        async def serve() -> str:
            async with self.running() as url:
                # Only once signals are handled: a parent may send one as soon as it reads this.
                asyncio.get_running_loop().call_soon(announce, url)
                await until_stopped(self.stop, self._settings.parent_watch)
            return url

        return asyncio.run(serve())

    async def _healthz(self, call: Call, /) -> dict[str, Any]:
        return {"status": "ok"}

    async def _shutdown(self, call: Call, /) -> dict[str, Any]:
        self.stop.set()
        return {"ok": True}

    async def _register(self, call: Call, /) -> dict[str, Any]:
        await self.sessions.make_room(call.session_id)
        if self.sessions.register(call.session_id):
            self.sessions.hear(call)
        return {"ok": True, "session_id": call.session_id}

    async def _cancel(self, call: Call, /, episode: Any = False) -> dict[str, Any]:
        reached = self.sessions.cancel(call.session_id, values.flag(episode, "episode"))
        return {"ok": True, "cancelled": reached}

    async def _close(self, call: Call, /) -> dict[str, Any]:
        if call.session_id is None:
            raise OneiroError("session.close needs a session_id. The shared session stays open.")
        await self.sessions.close(call.session_id)
        return {"ok": True}


async def _health_page(request: web.Request) -> web.Response:
    return web.Response(text="OK\n")
