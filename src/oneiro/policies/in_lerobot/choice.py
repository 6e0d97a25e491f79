"""Which checkpoints LeRobot itself runs, where a policy only has to act."""

from __future__ import annotations

from pathlib import Path

from oneiro.core.files import read_json
from oneiro.policies.detection import find_architecture
from oneiro.policies.folders import lerobot_type, own_config
from oneiro.policies.lerobot.names import CONFIG_FILE, OWN_STEPS
from oneiro.policies.registry import LEROBOT


def runs_in_lerobot(folder: Path) -> bool:
    """pi0.5 and SmolVLA keep our loaders, which can train them too, unless those lack a part."""
    architecture = find_architecture(folder)
    if architecture not in OWN_STEPS or lerobot_type(folder) != architecture or own_config(folder):
        return architecture == LEROBOT
    from oneiro.policies.lerobot.processors import all_steps  # It imports PyTorch.

    steps = {step.registry_name for step in all_steps(folder)}
    for_aloha = bool(read_json(folder / CONFIG_FILE).get("adapt_to_pi_aloha"))
    return for_aloha or bool(steps - {"", *OWN_STEPS[architecture]})
