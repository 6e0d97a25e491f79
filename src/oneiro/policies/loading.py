"""Opening a policy's folder."""

from __future__ import annotations

from pathlib import Path

import torch

from oneiro.backend.weights import load_module
from oneiro.core.errors import OneiroError
from oneiro.core.files import read_document
from oneiro.policies.config import POLICY_FILE, POLICY_WEIGHTS, PolicyConfig
from oneiro.policies.mini import MiniPolicy


def read_policy_config(folder: Path) -> PolicyConfig:
    """What the policy needs, without loading its weights."""
    if not (folder / POLICY_FILE).is_file():
        nested = folder / "policy"
        remedy = (
            f"Did you mean {nested}?"
            if (nested / POLICY_FILE).is_file()
            else "Give a folder written by `oneiro fit policy`, or a run's `policy` folder."
        )
        raise OneiroError(f"{folder} is not a policy: it has no {POLICY_FILE}. {remedy}")
    return read_document(folder / POLICY_FILE, "policy", PolicyConfig)


def load_policy(folder: Path, device: torch.device) -> MiniPolicy:
    config = read_policy_config(folder)
    return load_module(lambda: MiniPolicy(config), folder / POLICY_WEIGHTS, device)
