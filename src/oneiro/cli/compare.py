"""`oneiro compare`"""

from __future__ import annotations

from typing import Any

from oneiro.api.compare import CompareOptions, compare
from oneiro.cli.scores import describe_scores

Args, FUNCTION = CompareOptions, compare


def summarise(result: dict[str, Any]) -> str:
    return describe_scores(result)
