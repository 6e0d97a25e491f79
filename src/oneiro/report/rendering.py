"""Filling a template. Every value is escaped, so that users' text stays text."""

from __future__ import annotations

import base64
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jinja2

from oneiro.core.files import FORMAT_VERSION, write_bytes
from oneiro.core.ownership import begin_record
from oneiro.evaluation.comparison.verdict import describe_p
from oneiro.report.paths import path_hider


def _environment(finalize: Callable[[Any], Any]) -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        finalize=finalize,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["percent"] = lambda rate: f"{100 * rate:.1f}"
    environment.filters["thousands"] = lambda number: f"{number:,.0f}"
    environment.filters["p_value"] = describe_p
    return environment


def write_page(out: Path, template: str, **values: Any) -> Path:
    name = out.resolve().parent.name
    page = _environment(path_hider(out.parent, values)).get_template(template)
    begin_record(out.parent)
    write_bytes(out, page.render(format_version=FORMAT_VERSION, name=name, **values).encode())
    return out


def data_uri(content: bytes, media_type: str) -> str:
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"


def flattened(table: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in table.items():
        name = prefix + key
        flat |= flattened(value, f"{name}.") if isinstance(value, dict) else {name: value}
    return flat
