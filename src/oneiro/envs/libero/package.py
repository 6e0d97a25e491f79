"""The installed `libero` package: its files, and importing it without torch or a question."""

from __future__ import annotations

import ast
import hashlib
import json
import os
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from oneiro.core.errors import OneiroError
from oneiro.core.files import read_text
from oneiro.envs.installed import home


def package_root() -> Path:
    package = find_spec("libero")
    places = package.submodule_search_locations if package else None
    if not places:
        raise OneiroError(f"{sys.executable} has no LIBERO. Run `oneiro setup`, or check --python.")
    return Path(next(iter(places))) / "libero"


def read_task_map(name: str) -> dict[str, Any]:
    """The one table in that file of `libero.benchmark`, which would import torch."""
    path = package_root() / "benchmark" / name
    if not path.is_file():
        raise OneiroError(
            f"{path} is missing, so this is another LIBERO than the one asked for. "
            "Run `oneiro setup`, or check --python."
        )
    (table,) = (node for node in ast.parse(read_text(path)).body if isinstance(node, ast.Assign))
    return dict(ast.literal_eval(table.value))


def configure() -> None:
    """Before its first import. Its own ~/.libero may point into another interpreter."""
    root = package_root()
    folder = home() / "libero-paths" / hashlib.sha256(bytes(root)).hexdigest()[:16]
    folder.mkdir(parents=True, exist_ok=True)
    places = {
        "benchmark_root": root,
        "bddl_files": root / "bddl_files",
        "init_states": root / "init_files",
        "datasets": root.parent / "datasets",
        "assets": root / "assets",
    }
    aside = folder / f".{os.getpid()}.partial"  # Simulators start side by side.
    aside.write_text(json.dumps(places, default=str, ensure_ascii=False))  # JSON is YAML too.
    aside.replace(folder / "config.yaml")
    os.environ["LIBERO_CONFIG_PATH"] = str(folder)
