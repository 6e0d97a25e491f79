"""The labelling page's routes. Only the file of labels is ever written."""

from __future__ import annotations

import base64
import json
import math
import secrets
import threading
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from aiohttp import web

from oneiro.core.errors import OneiroError
from oneiro.core.hub import cached_dataset_id
from oneiro.core.records import from_plain, to_plain
from oneiro.data.label_changes import LabelChange, Outcome
from oneiro.data.label_file import Label
from oneiro.data.labelling import Labelling
from oneiro.data.media import encode_jpeg
from oneiro.report.served import page_app, send_answer

STATIC = Path(__file__).with_name("static")
# Frames are shown no higher than this, and smaller where an episode would decode to more than that.
SHOWN_HEIGHT, SHOWN_BYTES = 360, 512 * 2**20


@dataclass
class Suggestions:
    """Model-labelled outcomes, which another thread fills in. They are shown, and never saved."""

    outcomes: dict[int, Outcome] = field(default_factory=dict)
    waiting: int = 0
    """Episodes that the model has yet to look at."""
    failure: str | None = None


def labelling_page(labelling: Labelling, suggestions: Suggestions | None = None) -> web.Application:
    channels, decoding = labelling.channels(), threading.Lock()
    server_id = secrets.token_hex(4)

    async def overview(request: web.Request) -> web.StreamResponse:
        """Pages ask every second, and get it only if it differs from the version they know."""
        version = f"{server_id}-{labelling.file.version()}-{suggestions and suggestions.waiting}"
        if request.query.get("known") == version:
            return web.json_response({"version": version})
        return await send_answer(
            lambda: _overview(labelling, channels, suggestions) | {"version": version}
        )

    async def frames(request: web.Request) -> web.StreamResponse:
        if (number := int(request.match_info["number"])) >= len(labelling.dataset):
            raise web.HTTPNotFound
        return await send_answer(partial(_frames, labelling, number, decoding))

    async def save(request: web.Request) -> web.StreamResponse:
        return await send_answer(partial(_save, labelling, await request.read()))

    app = page_app(STATIC)
    app.router.add_get("/api/overview", overview)
    app.router.add_get("/api/frames/{number:[0-9]{1,9}}", frames)
    app.router.add_post("/api/label", save)
    return app


def _overview(
    labelling: Labelling, channels: list[str], suggestions: Suggestions | None
) -> dict[str, Any]:
    dataset, labels = labelling.dataset, labelling.file.read()
    model = suggestions and {"waiting": suggestions.waiting, "failure": suggestions.failure}
    episodes = [
        {
            "instruction": labelling.instructions[number],
            "frames": identity.frames,
            "hash": identity.hash,
            "recorded": to_plain(labelling.recorded[number]),
            "label": to_plain(labels.get(number, Label(number))),
            "suggested": to_plain(suggestions and suggestions.outcomes.get(number)),
        }
        for number, identity in enumerate(labelling.file.episodes)
    ]
    return {
        "name": cached_dataset_id(dataset.root) or dataset.root.resolve().name,
        "fps": dataset.info.fps,
        "cameras": list(dataset.camera_keys),
        "channels": channels,
        "episodes": episodes,
        "model": model,
    }


def _frames(labelling: Labelling, number: int, decoding: threading.Lock) -> dict[str, Any]:
    """Pictures rather than a video, since a browser cannot seek one to an exact frame."""
    dataset = labelling.dataset
    height, width = dataset.frame_size
    whole = dataset.entries[number].length * len(dataset.camera_keys) * height * width * 3
    scale = min(1, SHOWN_HEIGHT / height, math.sqrt(SHOWN_BYTES / whole))
    size = max(1, int(height * scale)), max(1, int(width * scale))
    with decoding:
        (episode,) = dataset.stream([number], size=size)
        pictures = (encode_jpeg(np.concatenate(views, axis=1)) for views in episode.frames)
        frames = [base64.b64encode(picture).decode() for picture in pictures]
    return {"frames": frames, "hash": labelling.file.episodes[number].hash}


def _save(labelling: Labelling, body: bytes) -> dict[str, Any]:
    try:
        change = from_plain(LabelChange, json.loads(body), "The label")
    except (ValueError, RecursionError):
        raise OneiroError("The label is not valid JSON.") from None
    episodes = labelling.file.episodes
    # A page that was left open may since have been pointed at another dataset.
    if not 0 <= change.episode < len(episodes) or change.hash != episodes[change.episode].hash:
        raise OneiroError(
            f"This label's episode {change.episode} is not in {labelling.dataset.root}. Run "
            "`oneiro label` on the page's own dataset again, with this page's --port."
        )
    label, conflict = labelling.change(change)
    return {"label": to_plain(label), "conflict": conflict}
