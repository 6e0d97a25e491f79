"""What parsed JSON and TOML must be, so that whatever walks, prints or stores them can."""

from __future__ import annotations

import json
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any

MAX_NESTING = 64

_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")


def parse_json(text: str) -> Any:
    """Raises `ValueError`."""
    value = parse_shallow(json.loads, text)
    if _SURROGATE.search(text):
        return json.loads(printable(json.dumps(value, ensure_ascii=False)))
    return value


def parse_shallow(parse: Callable[[str], Any], text: str) -> Any:
    """`parse(text)`, or `ValueError` if that is nested too deeply."""
    with suppress(RecursionError):
        value = parse(text)
        level = [value]
        for _ in range(MAX_NESTING + 1):
            holders = [item for item in level if isinstance(item, (dict, list))]
            if not holders:
                return value
            level = [part for h in holders for part in (h.values() if isinstance(h, dict) else h)]
    raise ValueError(f"it is nested more than {MAX_NESTING} deep")


def printable(text: str) -> str:
    """JSON and pickles can spell half of a surrogate pair, which UTF-8 cannot."""
    return text.encode(errors="replace").decode()
