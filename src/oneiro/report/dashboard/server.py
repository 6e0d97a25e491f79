"""The dashboard's routes. They only read, and serve only the page and recorded media."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from aiohttp import web

from oneiro.core.errors import OneiroError
from oneiro.report.dashboard import answers
from oneiro.report.dashboard.curves import curves
from oneiro.report.dashboard.watched import Watched
from oneiro.report.served import page_app, send_answer, send_file

T = TypeVar("T")
Query = Mapping[str, str]

STATIC = Path(__file__).with_name("static")
MEDIA_NAME = r"(?:[0-9]{5,9}-(?:view[0-9]{1,3}|action)|episode)\.(?:png|jpg|mp4|webp)"


def dashboard(path: Path) -> web.Application:
    """The folder need not exist yet, since its command may have been started at the same time."""
    if path.is_file():
        raise OneiroError(
            f"{path} is a file. Give the --out of `train`, `demo`, `improve` or `eval`, or the "
            "--records of `serve env`."
        )
    watched, watching_since = Watched(path), time.time()
    app = page_app(STATIC)
    questions: dict[str, Callable[[Query], dict[str, Any]]] = {
        "overview": lambda _: answers.overview(watched, watching_since),
        "curves": lambda query: curves(_named(watched.trainings(), query, "training")),
        "episodes": partial(_episodes, watched),
        "steps": partial(_steps, watched),
    }
    for name, answer in questions.items():
        app.router.add_get(f"/api/{name}", partial(_answer, answer))
    app.router.add_get(f"/media/{{name:{MEDIA_NAME}}}", partial(_media, watched))
    return app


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
    return await send_file(file, request)


async def _answer(
    answer: Callable[[Query], dict[str, Any]], request: web.Request
) -> web.StreamResponse:
    return await send_answer(partial(answer, request.query))


def _named(parts: dict[str, T], query: Query, key: str) -> T:
    if (name := query.get(key)) not in parts:
        raise web.HTTPNotFound
    return parts[name]


def _number(query: Query, key: str) -> int:
    text = query.get(key, "0")
    if not text.isdecimal() or len(text) > 12:
        raise web.HTTPBadRequest(text=f"{key} must be a whole number.")
    return int(text)
