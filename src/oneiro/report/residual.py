"""The part of a page that shows what a residual changes."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from oneiro.policies.folders import own_config
from oneiro.report.chart import changes_chart
from oneiro.report.rendering import svg_uri


def residual_facts(policy: Path) -> dict[str, Any] | None:
    """None for any other policy."""
    config = own_config(policy)
    if not (config and config.residual):
        return None
    residual = config.residual
    return {
        "actions": residual.changes,
        "chart": svg_uri(changes_chart(residual.changes)),
        "chunk": residual.chunk,
        "base_chunk": residual.base.chunk,
    }
