"""The implementations of a video world model's parts, by the names that `world.json` stores.

An entry is a class, or the `module:name` of one, so that parsing flags does not import torch.
"""

from __future__ import annotations

import pkgutil
from typing import Any

from oneiro.core.errors import OneiroError

CODECS: dict[str, type | str] = {
    "light": "oneiro.world_model.video.codecs.light:LightCodec",
    "points": "oneiro.world_model.video.codecs.points:PointCodec",
    "wan": "oneiro.world_model.video.codecs.wan:WanCodec",
}
REWARD_MODELS: dict[str, type | str] = {
    "latents": "oneiro.world_model.video.reward_models:ConvRewardModel",
    "frames": "oneiro.integrations.wovr.reward_models:FrameClassifier",
    "frames_and_task": "oneiro.integrations.wovr.reward_models:TaskClassifier",
}
# The first that recognises a folder opens it. CodeWorld-Safe's may also hold WoVR's VAE.
BUNDLES: dict[str, type | str] = {
    "codeworld": "oneiro.integrations.codeworld.bundle:CodeWorldBundle",
    "wovr": "oneiro.integrations.wovr.bundle:WovrBundle",
}


def registered_name(registry: dict[str, type | str], name: str, key: str) -> str:
    """`name` as the registry spells it. `key` is the setting that gave it."""
    for known in registry:
        if known.casefold() == name.casefold():
            return known
    raise OneiroError(
        f"'{key}' is {name!r:.60}, but must be one of {list(registry)}. If it is an extension, "
        "run this from the program that registers it."
    )


def registered_class(registry: dict[str, type | str], name: str) -> Any:
    entry = registry[name]
    return pkgutil.resolve_name(entry) if isinstance(entry, str) else entry
