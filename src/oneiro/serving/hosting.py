"""Running an aiohttp application on an address, behind the guard, until it is told to stop."""

from __future__ import annotations

import asyncio
import logging
import os
import signal
import socket
import threading
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from functools import partial

from aiohttp import web
from aiohttp.http import HttpProcessingError

from oneiro.core.errors import OneiroError
from oneiro.serving.access import Address, guard
from oneiro.serving.connections import Connections

SECONDS_TO_FINISH = 2.0
"""For requests that are under way when a server stops."""
BACKLOG = 1024


def _is_our_fault(record: logging.LogRecord) -> bool:
    """A client that does not speak HTTP is told so. It must not be able to fill the log."""
    return not (record.exc_info and isinstance(record.exc_info[1], HttpProcessingError))


_LOGGER = logging.getLogger(__name__)
_LOGGER.addFilter(_is_our_fault)


@asynccontextmanager
async def listening(
    app: web.Application, address: Address, pages: bool = False
) -> AsyncIterator[str]:
    """Serves `app`, and yields its URL. A handler is cancelled when its client hangs up."""
    connections = Connections()
    app.middlewares.insert(0, guard(address.token, pages))
    app.middlewares.insert(1, connections.track)
    with _bind(address) as listener:
        runner = web.AppRunner(
            app,
            access_log=None,
            logger=_LOGGER,
            handler_cancellation=True,
            shutdown_timeout=SECONDS_TO_FINISH,
            auto_decompress=False,  # A small body could otherwise unpack to any size.
        )
        await runner.setup()
        assert runner.server is not None
        accepting = asyncio.create_task(connections.accept(listener, runner.server))
        try:
            host = f"[{address.host}]" if ":" in address.host else address.host
            yield f"http://{host}:{listener.getsockname()[1]}"
        finally:
            accepting.cancel()
            await asyncio.wait([accepting])
            listener.close()
            await runner.cleanup()


async def until_stopped(stop: asyncio.Event | None = None, watch_stdin: bool = False) -> None:
    """Returns at Ctrl-C, SIGTERM or `stop`, and with `watch_stdin` when stdin closes."""
    loop, stopped = asyncio.get_running_loop(), stop or asyncio.Event()
    on_main = threading.current_thread() is threading.main_thread()
    signals = (signal.SIGINT, signal.SIGTERM) if on_main else ()
    for number in signals:
        loop.add_signal_handler(number, stopped.set)

    def drain_stdin() -> None:
        with suppress(OSError):
            while os.read(0, 4096):
                pass
        with suppress(RuntimeError):  # The loop has already ended.
            loop.call_soon_threadsafe(stopped.set)

    if watch_stdin:
        threading.Thread(target=drain_stdin, daemon=True).start()
    try:
        await stopped.wait()
    finally:
        for number in signals:
            loop.remove_signal_handler(number)


def _bind(address: Address) -> socket.socket:
    family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
    bind = partial(socket.create_server, family=family, backlog=BACKLOG)
    try:
        if address.preferred_port:
            with suppress(OSError):
                return bind((address.host, address.preferred_port))
        return bind((address.host, address.port))
    except (OSError, TypeError) as error:  # TypeError is for a name that cannot be encoded.
        raise OneiroError(
            f"Cannot listen on {address.host}:{address.port} ({error}). Choose another --host or "
            "--port; --port 0 takes a free one."
        ) from None
