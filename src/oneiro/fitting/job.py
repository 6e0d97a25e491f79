"""A fit's work in progress. It lies beside the output until that is whole."""

from __future__ import annotations

import shutil
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from oneiro.core.errors import OneiroError
from oneiro.core.files import (
    beside,
    check_output_folder,
    copy_folder,
    read_document,
    staged_folder,
    write_document,
)
from oneiro.core.records import differences
from oneiro.world.config import AUDIT_FILE, STARTS_FOLDER, VIDEOS_FOLDER, WORLD_FILE, WorldConfig
from oneiro.world.loading import read_world_config
from oneiro.world.model import World

JOB_FILE = "job.json"
# A job that does not name one of these goes on with any value of it.
OPTIONAL_SETTINGS = (
    "adapter_rank", "new_actions", "ema", "calibrate", "weight_decay", "costs", "state",
    "channel_mask", "most_false_violations", "robot", "train_codec", "train_decoder",
    "map_actions",
)  # fmt: skip


@dataclass(frozen=True)
class _Record:
    settings: dict[str, Any]


def check_world_output(out: Path, may_exist: bool) -> None:
    entries = WORLD_FILE, "*.safetensors", STARTS_FOLDER, AUDIT_FILE, VIDEOS_FOLDER
    check_output_folder(out, entries, may_exist)


class Job:
    """`settings` must hold all that decides the result: a resumed job is compared by them."""

    def __init__(self, out: Path, settings: dict[str, Any]) -> None:
        self.out, self.work, self._settings = out, beside(out, "fitting"), settings

    def finished(self) -> WorldConfig | None:
        if self.work.exists() or not (self.out / WORLD_FILE).is_file():
            return None
        config = read_world_config(self.out)
        self._require_same(config.fit.get("settings", {}))
        return config

    def open(self, resume: bool, overwrite: bool) -> None:
        """Starting again removes the checkpoints. Folders stay: they record their purpose."""
        begun = any(path.name != JOB_FILE for path in self.work.glob("[!.]*"))
        if begun and resume:
            self._require_same(read_document(self.work / JOB_FILE, "fitting", _Record).settings)
            return
        if begun and not overwrite:
            raise OneiroError(
                f"An unfinished fit of {self.out} exists. Pass --resume to continue it, or "
                "--overwrite."
            )
        for path in self.work.glob("*.*"):
            if path.is_file():
                path.unlink()
        write_document(self.work / JOB_FILE, "fitting", _Record(self._settings))

    def began_before(self, setting: str) -> bool:
        """Whether the open job is from a release that lacked this setting."""
        return setting not in read_document(self.work / JOB_FILE, "fitting", _Record).settings

    def finish(
        self,
        world: World,
        record: dict[str, Any],
        add_starts: Callable[[Path], None] | None = None,
        add_videos: Callable[[Path], None] | None = None,
    ) -> WorldConfig:
        world.config = replace(world.config, fit=record | {"settings": self._settings})
        with staged_folder(self.out) as folder:
            world.save(folder)
            if add_starts:
                add_starts(folder / STARTS_FOLDER)
            elif (self.out / STARTS_FOLDER).is_dir():  # They are pictures, and outlast a refit.
                copy_folder(self.out / STARTS_FOLDER, folder / STARTS_FOLDER)
            if add_videos:
                add_videos(folder / VIDEOS_FOLDER)
        shutil.rmtree(self.work)
        return world.config

    def _require_same(self, earlier: dict[str, Any]) -> None:
        unnamed = {key: self._settings.get(key) for key in OPTIONAL_SETTINGS}
        if changed := differences(unnamed | earlier, self._settings):
            raise OneiroError(
                f"The fit of {self.out} had other settings or data ({'; '.join(changed[:4])}). "
                "Repeat those, or pass --overwrite to start again."
            )
