"""What RPent's two method tables share."""

from __future__ import annotations

from typing import Any

from oneiro.core.errors import OneiroError
from oneiro.envs.cameras import MAX_QUERY_SIDE
from oneiro.envs.kind import EnvKind
from oneiro.wire import values


def require_one_task(kind: EnvKind) -> None:
    if len(kind.tasks) > 1:
        raise OneiroError(
            f"RPent's methods are for one task, and {kind.name} has {len(kind.tasks)}. "
            f"Serve one of them, such as {kind.tasks[0].name}."
        )


def camera_request(camera_name: Any, height: Any, width: Any) -> dict[str, Any]:
    return {
        "camera_name": values.text(camera_name, "camera_name"),
        "height": values.whole_number(height, "height", 1, MAX_QUERY_SIDE),
        "width": values.whole_number(width, "width", 1, MAX_QUERY_SIDE),
    }
