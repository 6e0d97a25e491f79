"""A session's station, with the one thread that works it."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any

from oneiro.serving.env.station import Station
from oneiro.serving.sessions import Call

if TYPE_CHECKING:
    from oneiro.episodes.steps.folder import Outcome

SECONDS_TO_YIELD = 1.0
"""For a call to heed its episode's cancellation, before its simulator is killed."""


class Seat:
    """Work stays in order even when a caller hangs up, and so gives up the session's lock early."""

    def __init__(self, station: Station) -> None:
        self._station = station
        self._thread = ThreadPoolExecutor(1, "session")

    async def work(self, call: Call, job: Callable[[Station], Any]) -> Any:
        def run() -> Any:
            call.require_wanted()
            self._station.cancelled = call.cancelled
            return job(self._station)

        return await asyncio.wrap_future(self._thread.submit(run))

    def abort(self, closing: bool) -> None:
        outcome: Outcome = "abandoned" if closing else "cancelled"
        ended = self._thread.submit(self._station.end, outcome)
        loop = asyncio.get_running_loop()

        def kill_unless_ended() -> None:
            if not (ended.running() or ended.done()):
                loop.run_in_executor(None, self._station.kill, outcome)
                loop.call_later(SECONDS_TO_YIELD, kill_unless_ended)  # It may have been starting.

        loop.call_later(SECONDS_TO_YIELD, kill_unless_ended)

    async def close(self) -> None:
        closed = self._thread.submit(self._station.close)
        self._thread.shutdown(wait=False)
        await asyncio.wrap_future(closed)
