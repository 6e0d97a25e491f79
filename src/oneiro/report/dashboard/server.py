"""The dashboard's routes. They only read, and serve only the page and recorded media."""

from __future__ import annotations

import asyncio
import json
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from aiohttp import web

from oneiro.core.errors import OneiroError
from oneiro.report.dashboard import answers
from oneiro.report.dashboard.curves import curves
from oneiro.report.dashboard.watched import Watched
from oneiro.serving.access import Address, Handler, refusal
from oneiro.serving.hosting import listening, until_stopped

T = TypeVar("T")
Query = Mapping[str, str]

STATIC = Path(__file__).with_name("static")
MEDIA_NAME = r"(?:[0-9]{5,9}-(?:view[0-9]{1,3}|action)|episode)\.(?:png|jpg|mp4|webp)"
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


def serve_dashboard(path: Path, address: Address, announce: Callable[[str], None]) -> str:
    """Until Ctrl-C or SIGTERM. `announce` gets the URL once it answers."""
    app = dashboard(path)

    async def serve() -> str:
        async with listening(app, address, pages=True) as url:
            asyncio.get_running_loop().call_soon(announce, url)  # Once signals are handled.
            await until_stopped()
        return url

    return asyncio.run(serve())


def dashboard(path: Path) -> web.Application:
    watched = Watched(path)
    watched.require_showable()
    app = web.Application()
    for file in STATIC.iterdir():
        route = "/" if file.name == "index.html" else f"/{file.name}"
        app.router.add_get(route, partial(_static, file))
    questions = {"overview": _overview, "curves": _curves, "episodes": _episodes, "steps": _steps}
    for name, answer in questions.items():
        app.router.add_get(f"/api/{name}", _answering(partial(answer, watched)))
    app.router.add_get(f"/media/{{name:{MEDIA_NAME}}}", partial(_media, watched))
    app.on_response_prepare.append(_add_headers)
    return app


def _overview(watched: Watched, query: Query) -> dict[str, Any]:
    return answers.overview(watched)


def _curves(watched: Watched, query: Query) -> dict[str, Any]:
    return curves(_named(watched.trainings(), query, "training"))


def _episodes(watched: Watched, query: Query) -> dict[str, Any]:
    records = _named(watched.records(), query, "records")
    return answers.episodes(watched, records, _number(query, "before"))


def _steps(watched: Watched, query: Query) -> dict[str, Any]:
    records, number = _named(watched.records(), query, "records"), _number(query, "episode")
    if not records.episode(number).is_dir() or not watched.holds(records.episode(number)):
        raise web.HTTPNotFound
    return answers.steps(records, number, _number(query, "offset"), query.get("began", ""))


async def _media(watched: Watched, request: web.Request) -> web.StreamResponse:
    records = _named(await asyncio.to_thread(watched.records), request.query, "records")
    file = records.episode(_number(request.query, "episode")) / request.match_info["name"]
    if not watched.holds(file) or not file.is_file():
        raise web.HTTPNotFound
    return await _static(file, request)


async def _static(file: Path, request: web.Request) -> web.StreamResponse:
    return web.FileResponse(file, headers={"Content-Type": TYPES[file.suffix]})


def _answering(answer: Callable[[Query], dict[str, Any]]) -> Handler:
    async def handle(request: web.Request) -> web.StreamResponse:
        try:
            content = await asyncio.to_thread(answer, request.query)
            return web.json_response(content, dumps=partial(json.dumps, allow_nan=False))
        except OneiroError as error:
            return refusal(422, str(error))
        except FileNotFoundError:  # Its writer has just moved or deleted it.
            raise web.HTTPNotFound from None
        except (OSError, ValueError, KeyError, TypeError) as error:
            return refusal(422, f"A file of this folder is damaged or unreadable ({error!r}).")

    return handle


def _named(parts: dict[str, T], query: Query, key: str) -> T:
    if (name := query.get(key)) not in parts:
        raise web.HTTPNotFound
    return parts[name]


def _number(query: Query, key: str) -> int:
    text = query.get(key, "0")
    if not text.isdecimal() or len(text) > 12:
        raise web.HTTPBadRequest(text=f"{key} must be a whole number.")
    return int(text)


async def _add_headers(request: web.Request, response: web.StreamResponse) -> None:
    response.headers.update(HEADERS)
