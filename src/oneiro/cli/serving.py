"""What the two `serve` commands share."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from oneiro.serving.server import Server


def run_server(server: Server, as_json: bool) -> dict[str, Any]:
    def announce(url: str) -> None:
        # RPent's servers print these words, and scripts wait for them.
        where = sys.stderr if as_json else sys.stdout
        print(f"RPC server listening on {url}", file=where, flush=True)

    return {"url": server.run(announce)}
