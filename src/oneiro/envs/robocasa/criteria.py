"""Showing a task's success check to an agent: its source, and the values that it works with."""

from __future__ import annotations

import ast
import inspect
import sys
import textwrap
from collections.abc import Iterator
from types import FrameType
from typing import Any

import numpy as np

MAX_TEXT_LENGTH = 20_000


def source_text(env: Any) -> str:
    """The check, then the functions and methods that it names."""
    sections = {"_check_success": env._check_success}
    sections |= {name: value for name, value in _mentioned(env) if _is_python(value)}
    return "\n".join(
        f"## {name}\n\n```python\n{_source(function)}```\n" for name, function in sections.items()
    )[:MAX_TEXT_LENGTH]


def progress(env: Any) -> dict[str, Any]:
    """The numbers and flags among the env's attributes that it reads, and its local variables."""
    variables = {
        name.removeprefix("self.").replace(".", "_"): value
        for name, value in _mentioned(env)
        if name.startswith("self.")
    }
    code = env._check_success.__code__

    def on_event(frame: FrameType, event: str, _value: Any) -> None:
        if event == "return" and frame.f_code is code:
            variables.update(frame.f_locals)

    earlier = sys.getprofile()
    sys.setprofile(on_event)
    try:
        env._check_success()
    finally:
        sys.setprofile(earlier)
    scalars = (bool, int, float, np.bool_, np.integer, np.floating)
    return {name: value for name, value in variables.items() if isinstance(value, scalars)}


def _mentioned(env: Any) -> Iterator[tuple[str, Any]]:
    """Each dotted name in the check that begins with `self` or a global, and its present value."""
    scope = env._check_success.__globals__ | {"self": env}
    for node in ast.walk(ast.parse(_source(env._check_success))):
        if isinstance(node, ast.Attribute):
            first, *rest = (name := ast.unparse(node)).split(".")
            value = scope.get(first)
            for attribute in rest:
                value = getattr(value, attribute, None)
            yield name, value


def _is_python(value: Any) -> bool:
    return inspect.isfunction(value) or inspect.ismethod(value)


def _source(function: Any) -> str:
    return textwrap.dedent(inspect.getsource(function))
