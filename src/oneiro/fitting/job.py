"""The work in progress of `fit world` and `distill`."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from oneiro.core.files import copy_files, staged_folder
from oneiro.core.ownership import own_files
from oneiro.evaluation.evidence import inherit_faults
from oneiro.fitting.workplace import Workplace
from oneiro.world.config import STARTS_FOLDER, VIDEOS_FOLDER, WORLD_FILE, WorldConfig
from oneiro.world.loading import read_world_config
from oneiro.world.model import World

OPTIONAL_SETTINGS = (
    "adapter_rank", "new_actions", "ema", "calibrate", "weight_decay", "costs", "state",
    "channel_mask", "most_false_violations", "robot", "train_codec", "train_decoder",
    "map_actions", "new_head", "match_policy", "match_fit", "success", "data",
)  # fmt: skip


class Job(Workplace):
    optional = OPTIONAL_SETTINGS

    def finished(self) -> WorldConfig | None:
        if self.work.exists() or not (self.out / WORLD_FILE).is_file():
            return None
        config = read_world_config(self.out)
        self._require_same(config.fit.get("settings", {}))
        self.discard()  # What a kill left of it.
        return config

    def finish(
        self,
        world: World,
        record: dict[str, Any],
        add_starts: Callable[[Path], None] | None = None,
        add_videos: Callable[[Path], None] | None = None,
        teacher: Path | None = None,
    ) -> WorldConfig:
        world.config = replace(world.config, fit=record | {"settings": self._settings})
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
