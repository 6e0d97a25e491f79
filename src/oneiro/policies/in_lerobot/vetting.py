"""Checking a LeRobot checkpoint before LeRobot reads any of it, since its files can name code."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from oneiro.core.errors import OneiroError
from oneiro.data.layout import ACTION
from oneiro.policies.config import POLICY_WEIGHTS
from oneiro.policies.folders import weight_files
from oneiro.policies.lerobot.processors import FROZEN_REMEDY, Normalising, listed_steps
from oneiro.policies.lerobot.settings import known_part


def refuse_code(value: Any, path: Path) -> None:
    """These keys make transformers import a file of the folder, or fetch a kernel."""
    for item in value if isinstance(value, list) else ():
        refuse_code(item, path)
    for key, item in value.items() if isinstance(value, dict) else ():
        fetched = key.endswith(("_implementation", "_implementation_internal")) and "/" in str(item)
        if item and (key in ("auto_map", "trust_remote_code", "configuration_files") or fetched):
            raise OneiroError(
                f"{path} asks for code to be run, by its '{key}', and Oneiro runs none from a "
                "checkpoint. Remove that key, or load it with a --plugin of your own."
            )
        refuse_code(item, path)


def vetted_steps(path: Path, known: Sequence[str] | None = None) -> dict[str, dict[str, Any]]:
    """Each processor step's settings, with its files named in full.

    Unless `known` lists them, the steps may be any that LeRobot has registered.
    """
    if not path.is_file():
        raise OneiroError(
            f"{path} is missing. Restore it. A checkpoint from before LeRobot had processors needs "
            "`python -m lerobot.processor.migrate_policy_normalization`."
        )
    configs = {}
    for step, entry in listed_steps(path):
        if "class" in entry:
            raise OneiroError(
                f"{path} has a step that would import {entry['class']!r:.100}, and Oneiro runs no "
                "code from a checkpoint. Remove it, or load it with a --plugin of your own."
            )
        if known is not None and step.registry_name not in known:
            raise OneiroError(
                f"{path} has the step {step.registry_name!r:.100}, which Oneiro does not know. Use "
                f"a checkpoint with no others than {', '.join(known)}. {FROZEN_REMEDY}"
            )
        refuse_code(step.config, path)
        files = step.artifacts | ({"state_file": step.state_file} if step.state_file else {})
        for name in map(Path, files.values()):
            if name.is_absolute() or ".." in name.parts or not (path.parent / name).exists():
                raise OneiroError(f"{path} needs {name}, which is not in its folder. Restore it.")
        places = {key: str((path.parent / name).absolute()) for key, name in files.items()}
        configs[step.registry_name] = step.config | places
    return configs


def normalising_step(
    configs: dict[str, dict[str, Any]], name: str, path: Path, feature: str
) -> Normalising:
    """Where statistics are missing, LeRobot passes the numbers on as they are, and says nothing."""
    step = known_part(Normalising, configs.get(name, {}), path)
    kind = "ACTION" if feature == ACTION else "STATE"
    if step.mode(feature, kind) != "IDENTITY" and feature not in step.statistics:
        raise OneiroError(
            f"{path} has no statistics of '{feature}', as in a base model. Fine-tune it on your "
            "robot with lerobot-train first."
        )
    return step


def safetensors_files(folder: Path) -> list[Path]:
    """LeRobot saves its weights in no other form."""
    files = weight_files(folder)
    if not files or any(path.suffix != ".safetensors" for path in files):
        raise OneiroError(f"{folder / POLICY_WEIGHTS} is missing. Restore it.")
    return files
