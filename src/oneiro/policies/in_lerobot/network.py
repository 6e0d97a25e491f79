"""Having LeRobot build a vetted checkpoint's network and processors, and checking what it did."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from oneiro.backend.weights import non_finite, refuse_faults
from oneiro.core.errors import OneiroError, install_advice, needing_extra
from oneiro.policies.in_lerobot.checkpoint import LeRobotCheckpoint
from oneiro.policies.in_lerobot.vetting import vetted_steps
from oneiro.policies.inventory import read_weights
from oneiro.policies.lerobot.names import PROCESSOR_FILES, TO_DEVICE, plain_name


def build_parts(checkpoint: LeRobotCheckpoint, device: torch.device) -> tuple[Any, Any, Any]:
    """LeRobot's `PreTrainedPolicy`, its preprocessor and its postprocessor."""
    with needing_extra(f"{checkpoint.folder} is a LeRobot policy, which", "lerobot", "lerobot"):
        import draccus
        from lerobot.policies.factory import get_policy_class, make_pre_post_processors

    folder, config_class = checkpoint.folder, _config_class(checkpoint)
    overrides = processor_overrides(folder, str(device))
    ours = {"device": str(device), "trust_remote_code": False, "pretrained_path": str(folder)}
    with guarded(folder, "load"), redirect_stdout(sys.stderr):
        config = draccus.decode(config_class, checkpoint.settings | ours)
        policy_class = get_policy_class(checkpoint.kind)
        network = policy_class.from_pretrained(folder, config=config, strict=True)
        before, after = make_pre_post_processors(config, folder, **overrides)
    _require_loaded(network.state_dict(), folder)
    network = network.to(device).eval()
    if memory := _memory(network, [*before.steps, *after.steps], checkpoint):
        raise OneiroError(
            f"{folder} cannot plan a chunk from its latest observations alone ({memory:.200}). "
            "Serve it with a session for each episode, and give Oneiro that URL."
        )
    return network, before, after


def processor_overrides(folder: Path, device: str) -> dict[str, dict[str, Any]]:
    """Keywords for `make_pre_post_processors`: inputs go to `device`, and actions to the CPU."""
    before, after = (TO_DEVICE in vetted_steps(folder / name) for name in PROCESSOR_FILES)
    return {
        "preprocessor_overrides": {TO_DEVICE: {"device": device}} if before else {},
        "postprocessor_overrides": {TO_DEVICE: {"device": "cpu"}} if after else {},
    }


@contextmanager
def guarded(folder: Path, verb: str) -> Iterator[None]:
    """For LeRobot's code. It fetches nothing, even at a first call, and errors are explained."""
    try:
        with _offline():
            yield
    except (OneiroError, torch.OutOfMemoryError):
        raise
    except ImportError as error:
        raise OneiroError(
            f"LeRobot lacks a package to {verb} {folder} ({error!s:.400}). Install it, or "
            f"the extra that ACT and Diffusion Policy need. {install_advice('lerobot')}"
        ) from None
    except Exception as error:  # LeRobot and transformers raise whatever a bad file leads to.
        raise OneiroError(
            f"LeRobot could not {verb} {folder} ({type(error).__name__}: {error!s:.400}). Check "
            "that LeRobot's own commands run it. If it needs a tokenizer or a model from Hugging "
            "Face, fetch that first with `hf download`."
        ) from None


def _config_class(checkpoint: LeRobotCheckpoint) -> Any:
    from lerobot.configs import PreTrainedConfig
    from lerobot.utils.import_utils import register_third_party_plugins

    if checkpoint.kind not in PreTrainedConfig.get_known_choices():
        register_third_party_plugins()  # Those that the user installed. No file names them.
    if checkpoint.kind not in (known := PreTrainedConfig.get_known_choices()):
        raise OneiroError(
            f"{checkpoint.folder} has the type {checkpoint.kind!r:.40}, which this LeRobot does "
            "not know. Upgrade it, or install the package that adds that type."
        )
    return known[checkpoint.kind]


@contextmanager
def _offline() -> Iterator[None]:
    """A checkpoint's files may name any repository, so only the Hugging Face cache is read."""
    from huggingface_hub import constants

    changes: list[tuple[object, str, object]] = [(constants, "HF_HUB_OFFLINE", True)]
    if find_spec("transformers"):
        from transformers import dynamic_module_utils

        # It would otherwise ask at the terminal whether to run a repository's code.
        changes.append((dynamic_module_utils, "TIME_OUT_REMOTE_CODE", 0))
    with ExitStack() as restoring:
        for module, name, value in changes:
            restoring.callback(setattr, module, name, getattr(module, name))
            setattr(module, name, value)
        yield


def _require_loaded(held: dict[str, Tensor], folder: Path) -> None:
    """Some of LeRobot's loaders catch an error, and return the weights that they began with."""
    stored = read_weights(folder)
    renamed = {plain_name(name): tensor for name, tensor in held.items()}
    faults, filled = non_finite(stored), set()
    for name, tensor in stored.items():
        if (weight := held.get(name, renamed.get(plain_name(name)))) is None:
            faults.append(f"{name} is surplus")
            continue
        filled.add(weight.data_ptr())  # Tied weights are stored once.
        if not torch.equal(weight.cpu(), tensor.to(weight.dtype)):
            faults.append(f"{name} was not loaded")
    missing = [
        f"{n} is missing" for n, w in held.items() if w.numel() and w.data_ptr() not in filled
    ]
    refuse_faults(folder, missing + faults)


def _memory(network: Any, steps: list[Any], checkpoint: LeRobotCheckpoint) -> str | None:
    """What it carries through an episode. One network serves many, and is reset for each chunk."""
    from lerobot.processor import ProcessorStep, RelativeActionsProcessorStep

    forgetful = (ProcessorStep.reset, RelativeActionsProcessorStep.reset)
    for step in steps:
        if type(step).reset not in forgetful:
            return f"its {type(step).__name__} keeps state"
    is_latest = network.config.observation_delta_indices == list(range(1 - checkpoint.history, 1))
    if not checkpoint.is_ensembled and not (is_latest and hasattr(network, "_queues")):
        try:
            network.chunk_inference_spec()
        except (ValueError, NotImplementedError) as error:
            return str(error) or "LeRobot does not serve it by chunks"
    return None
