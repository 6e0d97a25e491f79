"""What the dashboard and the labelling page share: static files, headers, answers and stopping."""

from __future__ import annotations

import asyncio
import json
import os
import zlib
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from aiohttp import web

from oneiro.core.errors import OneiroError
from oneiro.serving.access import Address, refusal
from oneiro.serving.hosting import listening, until_stopped

SHARED = Path(__file__).with_name("static")
# Named here, since the system's own table may be wrong and browsers are told not to guess.
TYPES = {
    ".html": "text/html; charset=utf-8",
    ".css": "text/css; charset=utf-8",
    ".js": "text/javascript; charset=utf-8",
    ".png": "image/png",
    ".jpg": "image/jpeg",
    ".webp": "image/webp",
    ".mp4": "video/mp4",
}
HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src 'self' data:; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}
# Below those that the system hands out by itself, and none that a browser refuses.
USUAL_PORTS = range(20000, 30000)


def page_address(host: str, port: int | None, subject: Path) -> Address:
    """By default a folder's page keeps its port, so that open tabs and links outlive a restart."""
    if port is not None:
        return Address(host, port)
    place = zlib.crc32(os.fsencode(os.path.realpath(subject))) % len(USUAL_PORTS)
    return Address(host, preferred_port=USUAL_PORTS[place])


def page_app(static: Path) -> web.Application:
    """Serves the files of `static`, with its index.html as the front page."""
    app = web.Application()
    for file in (*SHARED.iterdir(), *static.iterdir()):
        route = "/" if file.name == "index.html" else f"/{file.name}"
        app.router.add_get(route, partial(send_file, file))
    app.on_response_prepare.append(_add_headers)
    return app


def serve_page(app: web.Application, address: Address, announce: Callable[[str], None]) -> str:
    """Until Ctrl-C or SIGTERM. Once it answers, `announce` gets the link to open."""

    async def serve() -> str:
        async with listening(app, address, pages=True) as url:
            link = f"{url}/?token=TOKEN, with ONEIRO_TOKEN's value" if address.token else url
            asyncio.get_running_loop().call_soon(announce, link)  # Once signals are handled.
            await until_stopped()
        return url

    return asyncio.run(serve())


async def send_file(file: Path, request: web.Request) -> web.StreamResponse:
    return web.FileResponse(file, headers={"Content-Type": TYPES[file.suffix]})


async def send_answer(answer: Callable[[], dict[str, Any]]) -> web.StreamResponse:
    """Works it out on a thread. A fault in the user's files becomes a refusal that says so."""
    try:
        content = await asyncio.to_thread(answer)
        return web.json_response(content, dumps=partial(json.dumps, allow_nan=False))
    except OneiroError as error:
        return refusal(422, str(error))
    except FileNotFoundError:  # Its writer has just moved or deleted it.
        raise web.HTTPNotFound from None
    except (OSError, ValueError, KeyError, TypeError) as error:
        return refusal(422, f"A file of this folder is damaged or unreadable ({error!r}).")


async def _add_headers(request: web.Request, response: web.StreamResponse) -> None:
    response.headers.update(HEADERS)
