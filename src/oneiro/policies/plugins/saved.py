"""What Oneiro keeps beside a plug-in's own files. Reading it imports nothing."""

from __future__ import annotations

import shutil
from dataclasses import dataclass
from pathlib import Path

from oneiro.core.errors import OneiroError
from oneiro.core.factories import FACTORY_NAME
from oneiro.core.files import PLUGIN_FILE, read_document
from oneiro.core.naming import is_named
from oneiro.policies.config import POLICY_FILE

OUR_NAMES = (POLICY_FILE, PLUGIN_FILE, "trainer")


@dataclass(frozen=True)
class Saved:
    factory: str | None
    """None for a plug-in that comes with Oneiro."""
    weights: str
    """A hash, by which the folder has a fingerprint whatever its layout."""
    parameters: int
    files: tuple[str, ...]
    """All that the plug-in wrote."""

    def __post_init__(self) -> None:
        if self.factory is not None and not FACTORY_NAME.fullmatch(self.factory):
            raise OneiroError("'factory' must be module:factory. Restore the file.")
        for path in map(Path, self.files):
            if path.is_absolute() or ".." in path.parts or not path.parts:
                raise OneiroError(f"'{path}' lies outside the folder. Restore the file.")

    @property
    def layout(self) -> str:
        return self.factory or "lerobot"


def read_saved(folder: Path) -> Saved:
    saved = read_document(folder / PLUGIN_FILE, "plugin", Saved)
    for name in saved.files:
        if not (folder / name).is_file():
            raise OneiroError(f"{folder / name} is missing. Restore it, or copy the folder again.")
    return saved


def unnamed_plugin(folder: Path) -> Saved | None:
    """What a folder says of itself, if its plug-in may not be imported."""
    saved = read_saved(folder) if (folder / PLUGIN_FILE).is_file() else None
    return saved if saved and saved.factory and not is_named(saved.factory) else None


def copy_saved(folder: Path, out: Path) -> None:
    """A checkpoint's optimiser is left behind."""
    for name in (*read_saved(folder).files, POLICY_FILE, PLUGIN_FILE):
        (out / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(folder / name, out / name)
