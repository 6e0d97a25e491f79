"""Outputs that were written before each kept a record of its files. Theirs are known by name."""

from __future__ import annotations

import json
import os
import re
from contextlib import suppress
from pathlib import Path

DOCUMENTS = (
    "policy.json", "world.json", "starts.json", "result.json", "audit.json", "run.json",
    "improve.json", "demo.json", "episode.json", "meta/oneiro.json",
)  # fmt: skip
FOLDERS = re.compile(
    r"policy|baseline|world|starts|videos|violations|episodes|records|trainer|shards|checkpoints"
    r"|evaluations?|tensorboard|rounds|clone|audit|train|student(-audit)?|coach|taught|final"
    r"|demonstrations|exported|first-policy|latents|earlier-\d+|\d+|data|meta|chunk-\d+|scratch"
    r"|observation\.images\..+|clone-\d+|(baseline|expert|scout)-episodes|first-world|scout"
)
FILES = re.compile(
    r"(policy|world|starts|result|audit|run|improve|demo|episode|records|round|candidate|rollouts"
    r"|schedule|waiting|clips|state|oneiro|oneiro_plugin|info|stats|\.fitted)\.json"
    r"|(model|changes|codec|dynamics|head|cost_head|state_reader|optimizer|weights|[0-9a-f]{32}"
    r"|encoder|transitions|(model|shard)-[\w-]*\d+)\.safetensors|model\.safetensors\.index\.json|\.metadata"
    r"|(starts|tasks)\.parquet|file-\d+\.(parquet|mp4)|(metrics|steps)\.jsonl|report\.html"
    r"|record\.sh|events\.out\.tfevents\..+|\d{5}-view\d+\.(png|jpg)"
    r"|(episode(-\d+)?|(violation-)?\d+-(episode|policy|baseline|action)[\w-]*)\.(mp4|webp)"
)
STAMP = b'"format": "oneiro.'


def is_stamped(path: Path) -> bool:
    """Whether it is one of Oneiro's JSON documents."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return STAMP in file.read(64)


def unrecorded_files(folder: Path) -> list[Path]:
    """Relative to `folder`. Empty if it is not an output."""
    if not any(is_stamped(folder / name) for name in DOCUMENTS):
        return []
    found = []
    for place, folders, files in os.walk(folder):
        folders[:] = filter(FOLDERS.fullmatch, folders)
        names = [*filter(FILES.fullmatch, files), *_named_by_a_plugin(Path(place))]
        found += [Path(place, name).relative_to(folder) for name in names]
    return found


def _named_by_a_plugin(folder: Path) -> list[str]:
    with suppress(OSError, ValueError, KeyError, TypeError):
        names = json.loads((folder / "oneiro_plugin.json").read_bytes())["files"]
        return [name for name in names if not os.path.isabs(name) and ".." not in Path(name).parts]
    return []
