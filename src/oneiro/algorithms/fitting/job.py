"""The work in progress of `fit world` and `distill`."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from oneiro.core.files import copy_files, staged_folder
from oneiro.core.ownership import own_files
from oneiro.runs.fit_folder import FitFolder, is_begun, is_finished, unfinished_settings
from oneiro.world_model.video.config import STARTS_FOLDER, WorldConfig
from oneiro.world_model.video.loading import read_world_config
from oneiro.world_model.video.model import World


def stored_settings(out: Path) -> dict[str, Any]:
    """Those of the unfinished fit of `out`, or else of the finished one. Empty if there is none."""
    if is_begun(out):
        return unfinished_settings(out)
    return dict(read_world_config(out).fit.get("settings", {})) if is_finished(out) else {}


class Job(FitFolder):
    def finished(self) -> WorldConfig | None:
        if not is_finished(self.out):
            return None
        config = read_world_config(self.out)
        self.accept_finished(config.fit.get("settings", {}))
        return config

    @contextmanager
    def finishing(self, world: World, record: dict[str, Any]) -> Iterator[Path]:
        """Saves the world model in a folder, which the caller adds to before it becomes `out`."""
        world.config = replace(world.config, fit=record | {"settings": self.settings})
        with staged_folder(self.out) as folder:
            world.save(folder)
            yield folder
            if not (folder / STARTS_FOLDER).exists():  # They are pictures, and outlast a refit.
                earlier = filter(Path.is_file, own_files(self.out / STARTS_FOLDER))
                copy_files(earlier, self.out, folder)
        self.discard()
