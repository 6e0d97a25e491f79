"""The work in progress of `fit world` and `distill`."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from oneiro.core.files import copy_files, staged_folder
from oneiro.core.ownership import own_files
from oneiro.evaluation.audits.evidence import inherit_faults
from oneiro.runs.fit_folder import FitFolder, is_begun, is_finished, unfinished_settings
from oneiro.world_model.video.config import STARTS_FOLDER, VIDEOS_FOLDER, WorldConfig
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

    def finish(
        self,
        world: World,
        record: dict[str, Any],
        add_starts: Callable[[Path], None] | None = None,
        add_videos: Callable[[Path], None] | None = None,
        teacher: Path | None = None,
    ) -> WorldConfig:
        world.config = replace(world.config, fit=record | {"settings": self.settings})
        with staged_folder(self.out) as folder:
            world.save(folder)
            if teacher:
                inherit_faults(teacher, folder, world.config.success)
            if add_starts:
                add_starts(folder / STARTS_FOLDER)
            else:  # They are pictures, and outlast a refit.
                copy_files(
                    filter(Path.is_file, own_files(self.out / STARTS_FOLDER)), self.out, folder
                )
            if add_videos:
                add_videos(folder / VIDEOS_FOLDER)
        self.discard()
        return world.config
