"""Where `setup` puts each simulator, and how one is started from there."""

from __future__ import annotations

import os
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from oneiro.core.errors import OneiroError
from oneiro.core.files import read_document
from oneiro.envs.options import SimulatorOptions
from oneiro.envs.process import Launch, SimulatorProcess

HOME_VARIABLE = "ONEIRO_HOME"
INSTALLATION_FILE = "simulator.json"
# They would show one interpreter the packages of another.
OUR_PATHS: dict[str, str | None] = {"PYTHONPATH": None, "PYTHONHOME": None}


@dataclass(frozen=True)
class Installation:
    """`setup` leaves this only once it has finished."""

    environ: dict[str, str]


def home() -> Path:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get(HOME_VARIABLE) or cache / "oneiro").expanduser().absolute()


def simulator_folder(simulator: str) -> Path:
    return home() / "simulators" / simulator


def interpreter_in(folder: Path) -> Path:
    return folder / "venv" / "bin" / "python"


def launch_in(simulator: str, options: SimulatorOptions) -> Launch:
    """In the interpreter of --python, or else that of `setup`. Its target is yet to be set."""
    environ, python = dict(OUR_PATHS), options.python
    if python is None:
        folder = simulator_folder(simulator)
        if not (folder / INSTALLATION_FILE).is_file():
            raise OneiroError(
                f"{simulator} is not set up in {folder}. Run `oneiro setup {simulator}`, "
                "or name an interpreter that has it with --python."
            )
        python = interpreter_in(folder)
        # `setup` compiles nothing, so without this every start would compile it all again.
        environ["PYTHONDONTWRITEBYTECODE"] = None
        environ |= read_document(folder / INSTALLATION_FILE, "simulator", Installation).environ
    return Launch("", {}, str(python), environ, options.simulator_timeout)


def ask(launch: Launch, target: str, **arguments: Any) -> dict[str, Any]:
    """What `target(**arguments).describe()` says in that interpreter."""
    with closing(SimulatorProcess(replace(launch, target=target, arguments=arguments))) as process:
        return process.describe()
