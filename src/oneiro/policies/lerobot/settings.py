"""A LeRobot pi0.5's `config.json`: what it asks of us, and what an export must say in it."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from oneiro.core.errors import OneiroError, require_range
from oneiro.core.files import read_json, write_json
from oneiro.core.records import from_known
from oneiro.core.spec import CAMERA_PREFIX
from oneiro.policies.lerobot.names import CONFIG_FILE

T = TypeVar("T")

# The only values that our network can run.
REQUIRED = {
    "type": "pi05", "use_visual_memory": False, "use_proprioceptive_memory": False,
    "min_period": 0.004, "max_period": 4.0,
}  # fmt: skip
# With the `dtype` bfloat16, LeRobot rounds these as it loads them.
ROUNDED = re.compile(
    r"paligemma_with_expert\.(?!.*(vision_tower|multi_modal_projector|_layernorm|model\.norm))"
)


def known_part(record: type[T], table: Mapping[str, Any], source: object) -> T:
    """LeRobot and PEFT write null for what is not set."""
    return from_known(record, {k: v for k, v in table.items() if v is not None}, source)


@dataclass(frozen=True)
class Settings:
    chunk_size: int = 50
    n_action_steps: int | None = None
    num_inference_steps: int = 10
    input_features: dict[str, dict[str, Any]] | None = None
    dtype: str | None = None
    use_peft: bool = False

    def __post_init__(self) -> None:
        require_range(self, "chunk_size", "n_action_steps", "num_inference_steps", low=1, high=1024)

    @property
    def cameras(self) -> list[str]:
        """Their features, in the order that the network sees them. Empty ones are masked."""
        return [
            name
            for name, feature in (self.input_features or {}).items()
            if (feature.get("type") == "VISUAL" or name.startswith(CAMERA_PREFIX))
            and "empty_camera" not in name
        ]

    def rounds(self, plain_name: str) -> bool:
        return self.dtype == "bfloat16" and bool(ROUNDED.match(plain_name))


def read_settings(folder: Path) -> Settings:
    table = read_json(path) if (path := folder / CONFIG_FILE).is_file() else {}
    for key, value in REQUIRED.items():
        if table.get(key, value) != value:
            raise OneiroError(
                f"{path} has '{key}' {table[key]!r:.60}, and Oneiro's pi0.5 runs only with "
                f"{value!r}. Use a checkpoint that was trained so."
            )
    return known_part(Settings, table, path)


def update_settings(folder: Path, **values: Any) -> None:
    """Only keys that it has: a release of LeRobot refuses those that it does not know."""
    old = read_json(path) if (path := folder / CONFIG_FILE).is_file() else {}
    if (new := {key: values.get(key, value) for key, value in old.items()}) != old:
        write_json(path, new)
