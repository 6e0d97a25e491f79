"""`oneiro export`"""

from __future__ import annotations

from typing import Any

from oneiro.api.export import ExportOptions, export

Args, FUNCTION = ExportOptions, export


def summarise(result: dict[str, Any]) -> str:
    if "base" in result:
        return "Wrote {policy}: a residual, whose base policy is at `{base}`.".format(**result)
    text = "Wrote {policy}. Its architecture is `{architecture}`, and its file format `{layout}`."
    return text.format(**result)
