"""The kinds of output, and their files in a folder from before each kept a record of them."""

from __future__ import annotations

import json
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

RECORD = ".oneiro-files"
STAMP = b'"format": "oneiro.'


class Layout(NamedTuple):
    """Regular expressions for paths within an output."""

    files: str
    outputs: str = ""
    """The folders that are outputs themselves."""


CLIP = r"\.(mp4|webp)"
RUN = Layout(
    r"run\.json|metrics\.jsonl|report\.html|tensorboard/events\.out\.tfevents\.[\d.]+",
    r"policy|(checkpoints|evaluations)/\d+",
)
# By each one's own document. The first that a folder holds says what it is.
LAYOUTS = {
    "demo.json": Layout(
        rf"demo\.json|{RUN.files}", rf"baseline|world|scratch/[\w-]+|{RUN.outputs}"
    ),
    "improve.json": Layout(
        r"(improve|waiting)\.json|report\.html|record\.sh|latents/[0-9a-f]{32}\.safetensors"
        r"|rounds/\d+/(earlier-\d+/)?(round|candidate|rollouts|schedule)\.json",
        r"policy|rounds/(demonstrations|baseline|final|first-policy)|rounds/\d+/(earlier-\d+/)?"
        r"(episodes|clone|world|starts|audit|student(-audit)?|coach|taught|train|policy|evaluation"
        r"|exported)",
    ),
    "run.json": RUN,
    "world.json": Layout(
        r"(world|audit|evidence)\.json|(codec|dynamics|head|cost_head|state_reader)\.safetensors"
        rf"|videos/episode-\d+{CLIP}",
        "starts",
    ),
    "policy.json": Layout(
        r"(policy|oneiro_plugin|\.fitted|\w*config|dataset_statistics|tokenizer)\.json"
        r"|(model(-\d+-of-\d+)?|changes)\.safetensors|model\.safetensors\.index\.json"
        r"|(assets/.+/)?norm_stats\.json|\w*tokenizer\.model|policy_(pre|post)processor[\w.]+"
        r"|trainer/(state\.json|(optimizer|weights|shards/[\w-]+)\.safetensors)"
    ),
    "starts.json": Layout(r"starts\.(json|parquet)"),
    "result.json": Layout(
        rf"(result|clips|records/records)\.json|(videos|violations)/\d+-(policy|baseline)-[\w-]+{CLIP}",
        r"episodes/(policy|baseline)|records/\d+",
    ),
    "meta/oneiro.json": Layout(
        r"meta/((oneiro|info|stats)\.json|tasks\.parquet)"
        r"|(data|meta/episodes|videos/[^/]+)/chunk-\d+/file-\d+\.(parquet|mp4)"
    ),
    "episode.json": Layout(
        rf"episode\.json|steps\.jsonl|\d+-view\d+\.(png|jpg)|(\d+-action|episode){CLIP}"
    ),
    "audit.json": Layout(rf"audit\.json|videos/(violation-)?\d+-episode-[\w-]+{CLIP}"),
}


def is_stamped(path: Path) -> bool:
    """Whether it is one of Oneiro's JSON documents."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return STAMP in file.read(64)


def document_of(folder: Path) -> str | None:
    """The one that says which kind of output the folder is."""
    return next((name for name in LAYOUTS if is_stamped(folder / name)), None)


def unrecorded_files(folder: Path) -> list[Path]:
    """Relative to `folder`. Empty if it is not an output."""
    if not (document := document_of(folder)):
        return []
    layout, paths = LAYOUTS[document], _named_by_a_plugin(folder)
    for place, folders, files in os.walk(folder):
        within = Path(place).relative_to(folder)
        paths += [within / name for name in files if re.fullmatch(layout.files, str(within / name))]
        for name in [name for name in folders if re.fullmatch(layout.outputs, str(within / name))]:
            folders.remove(name)
            inner = folder / within / name
            own = [Path(RECORD)] if (inner / RECORD).is_file() else unrecorded_files(inner)
            paths += [within / name / path for path in own]
    return paths


def _named_by_a_plugin(folder: Path) -> list[Path]:
    with suppress(OSError, ValueError, KeyError, TypeError):
        paths = map(Path, json.loads((folder / "oneiro_plugin.json").read_bytes())["files"])
        return [path for path in paths if not path.is_absolute() and ".." not in path.parts]
    return []
