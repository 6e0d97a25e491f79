"""A new OpenVLA-OFT or pi0.5, with random weights and a tokenizer of its own."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from oneiro.core.spec import Spec
from oneiro.core.vla import VlaOptions
from oneiro.policies.config import PolicyConfig, VlaSize
from oneiro.policies.loading import PolicyFiles, needs
from oneiro.policies.openvla import checkpoint as openvla
from oneiro.policies.openvla import network as openvla_network
from oneiro.policies.pi05 import checkpoint as pi05
from oneiro.policies.pi05 import network as pi05_network
from oneiro.policies.vla.blueprint import Blueprint

QUANTILES = (0.01, 0.99)


def create_policy(
    folder: Path,
    architecture: str,
    size: VlaSize | None,
    options: VlaOptions,
    robot: Spec,
    instructions: Sequence[str],
    examples: dict[str, np.ndarray],
) -> PolicyFiles:
    """Writes all of a checkpoint but its weights. No `size` is the released one.

    `examples` are [N, D] `actions` and perhaps `state`, for the statistics.
    """
    ranges = {name: np.quantile(values, QUANTILES, axis=0) for name, values in examples.items()}
    options = replace(options, cameras=robot.cameras, tokenizer=None, statistics=None)
    blueprint: Blueprint
    if architecture == "openvla_oft":
        chosen = openvla.network_size(size) if size else openvla_network.RELEASED
        blueprint = openvla.create(folder, chosen, options, instructions, ranges)
    else:
        flow = pi05.network_size(size, robot.action.size) if size else pi05_network.RELEASED
        options = replace(options, prompt="state" if "state" in examples else "plain")
        blueprint = pi05.create(folder, flow, options, instructions, ranges)
    config = PolicyConfig(architecture, needs(blueprint, robot), vla=blueprint.options)
    return PolicyFiles(folder, config, blueprint)
