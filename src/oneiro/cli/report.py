"""`oneiro report`"""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tyro.conf import FlagCreatePairsOff, Positional

from oneiro.api.options import OnDevice
from oneiro.api.terminal import Terminal
from oneiro.core.errors import OneiroError


@dataclass(frozen=True, kw_only=True)
class Args(OnDevice):
    run: Positional[Path]
    """The run's folder. Its report.html is written afresh. --serve also takes the folder of an
    evaluation, or of a server's records."""
    evaluation: Path | None = None
    """A saved result of `eval`; by default the run's latest for its policy."""
    serve: FlagCreatePairsOff[bool] = False
    """Write nothing, and serve a dashboard that follows the folder as it grows, or waits for it."""
    host: str = "127.0.0.1"
    """With --serve: the address to listen on. Any but loopback needs a token in ONEIRO_TOKEN."""
    port: int | None = None
    """With --serve: by default the same one each time for this folder, if that is free. 0 takes
    any free one."""


def run(args: Args) -> dict[str, Any]:
    if args.serve:
        return _serve(args)
    if (args.host, args.port) != (Args.host, Args.port):
        raise OneiroError("--host and --port belong to the dashboard. Add --serve.")
    return _write(args)


def _serve(args: Args) -> dict[str, Any]:
    from oneiro.report.dashboard.server import dashboard
    from oneiro.report.served import page_address, serve_page

    if args.evaluation:
        raise OneiroError("The dashboard shows every evaluation. Leave out --evaluation.")
    address = page_address(args.host, args.port, args.run)

    def announce(link: str) -> None:
        Terminal().info(f"The dashboard of {args.run} is at {link} (Ctrl-C stops it).")
        if not args.run.exists():
            Terminal().info(f"{args.run} does not exist yet. The dashboard waits for it.")

    return {"url": serve_page(dashboard(args.run), address, announce)}


def _write(args: Args) -> dict[str, Any]:
    from oneiro.evaluation.rounds import ImproveFolder
    from oneiro.report.page import write_report
    from oneiro.report.rounds import write_rounds_report
    from oneiro.runs.folder import RunFolder

    if (rounds := ImproveFolder(args.run)).exists():
        if args.evaluation:
            raise OneiroError(f"Each round of {args.run} has its own. Leave out --evaluation.")
        return {"report": str(write_rounds_report(rounds))}
    return {"report": str(write_report(RunFolder(args.run), args.evaluation, args.device))}


def summarise(result: dict[str, Any]) -> str:
    return f"Open {result['report']} in a browser." if "report" in result else "Stopped."
