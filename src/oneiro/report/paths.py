"""Keeping this machine's paths out of a page that will be shared."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterator
from dataclasses import is_dataclass
from pathlib import Path
from typing import Any

PATH_START = r"(?<![\w./:<…])"
# Within a sentence, a path is taken to end at the first space. Known ones may hold spaces.
ANY_FOLDER = r"(?:/[^\s/'\"]+)+(?=/[^\s/])"


def path_hider(run: Path, values: Any) -> Callable[[Any], Any]:
    """A path within the `run` then begins with its name, and any other keeps only its last part.

    `values` are all that the page shows.
    """
    roots = {str(run.resolve()), str(run.absolute())}
    given = (Path(text) for text in _texts(values) if os.path.isabs(text))
    outside = {str(path.parent) for path in given if not any(map(path.is_relative_to, roots))}
    known = sorted((roots | outside) - {"/"}, key=len, reverse=True)
    folders = "|".join(rf"{re.escape(folder)}(?![\w.-])" for folder in known)
    pattern = re.compile(f"{PATH_START}(?:{folders}|{ANY_FOLDER})")

    def shortened(folder: re.Match[str]) -> str:
        if folder[0] in roots:
            return run.resolve().name
        # An instruction may hold slashes too.
        is_path = folder[0] in outside or os.path.isdir(f"/{folder[0].split('/')[1]}")
        return "…" if is_path else folder[0]

    def hide(value: Any) -> Any:
        if isinstance(value, (list, tuple)):
            return [hide(item) for item in value]
        # Markup is a macro's output, whose values have been through here.
        is_plain = isinstance(value, (str, Path)) and not hasattr(value, "__html__")
        if not is_plain or str(value).startswith("data:"):
            return value
        return pattern.sub(shortened, str(value))

    return hide


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, (str, Path)):
        yield str(value)
    elif isinstance(value, dict) or is_dataclass(value):
        yield from _texts(list((value if isinstance(value, dict) else vars(value)).values()))
    elif isinstance(value, (list, tuple)):
        for item in value:
            yield from _texts(item)
