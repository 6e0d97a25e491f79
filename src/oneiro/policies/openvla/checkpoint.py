"""An OpenVLA-OFT folder, as released: reading what it says, and writing a new one."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
from torch import Tensor

from oneiro.core.errors import OneiroError, require_positive
from oneiro.core.files import read_json, write_json
from oneiro.core.libero import LIBERO, LIBERO_ENV
from oneiro.core.records import from_known, to_plain
from oneiro.core.vla import VlaOptions
from oneiro.nn.sizes import VitSize
from oneiro.nn.vit import vision_heads
from oneiro.policies.config import PolicyConfig, VlaSize
from oneiro.policies.inventory import require_known_variant
from oneiro.policies.lerobot.names import plain_name
from oneiro.policies.openvla import tensors
from oneiro.policies.openvla.actions import (
    STATISTICS_FILE,
    ActionStatistics,
    choose_statistics,
    restored_actions,
)
from oneiro.policies.openvla.network import OpenVlaNetwork, OpenVlaSize
from oneiro.policies.openvla.policy import BOS, PROMPT, OpenVla
from oneiro.policies.openvla.regression import (
    Parts,
    RegressionNetwork,
    RegressionOpenVla,
    read_parts,
)
from oneiro.policies.vla.blueprint import CLONED, DEFAULT_CHUNK, Blueprint, Cost, short_hash
from oneiro.policies.vla.conventions import Conventions
from oneiro.policies.vla.decoder import DecoderSize
from oneiro.policies.vla.stored import Shapes, Sizes
from oneiro.policies.vla.text import NEW_VOCABULARY, find_tokenizer, write_tokenizer

CONFIG_FILE, IMAGE_FILE = "config.json", "preprocessor_config.json"
USUAL_PROMPT_TOKENS = 36
QUESTIONS = {
    "chunk": "--vla.chunk, its NUM_ACTIONS_CHUNK",
    "flip_gripper": "--vla.flip-gripper, True only if a last number of 0 or 1 must become +1 or -1",
    "bounds": "--vla.bounds, `quantiles` for BOUNDS_Q99 or `extremes` for BOUNDS",
    "cameras": "--vla.cameras, as many as its num_images_in_input",
}


@dataclass(frozen=True)
class _Llama:
    """The defaults are transformers', as in the reference."""

    num_attention_heads: int = 32
    rms_norm_eps: float = 1e-6

    def __post_init__(self) -> None:
        require_positive(self, "num_attention_heads", "rms_norm_eps")


@dataclass(frozen=True)
class _Tokens:
    n_action_bins: int = 256
    pad_to_multiple_of: int = 64


@dataclass(frozen=True)
class Normalisation:
    mean: tuple[float, ...]
    std: tuple[float, ...]

    def __post_init__(self) -> None:
        if not len(self.mean) == len(self.std) == 3 or min(self.std) <= 0:
            raise OneiroError("each tower needs 3 means and 3 positive deviations.")


@dataclass(kw_only=True)
class OpenVlaBlueprint(Blueprint):
    size: OpenVlaSize
    first_action: int
    statistics: ActionStatistics
    normalisations: list[Normalisation]

    @property
    def cost(self) -> Cost:
        size, views = self.size, len(self.options.cameras or ())
        towers, patches = (size.dino, size.siglip), views * size.dino.grid**2
        tokens = patches + USUAL_PROMPT_TOKENS + (self.options.chunk or 0) * self.action_size
        seeing = sum(tower.block_weights for tower in towers) + size.projector * size.llama.width
        flop = 2.0 * (tokens * size.llama.weights + patches * seeing)
        kept = tokens * size.llama.kept_numbers + views * sum(t.kept_numbers for t in towers)
        matrices = [s for n, s in self.shapes.items() if len(s) == 2 and s[0] != size.vocabulary]
        weights = sum(map(math.prod, self.shapes.values()))
        return Cost(weights, weights, sum(map(sum, matrices)), flop, flop, kept, tokens)

    def network(self) -> OpenVlaNetwork:
        return OpenVlaNetwork(self.size)

    def make(self, config: PolicyConfig) -> OpenVla:
        return OpenVla(self, config)

    def views(self, name: str, tensor: Tensor) -> dict[str, Tensor]:
        return tensors.views(self.size, self.first_action, plain_name(name), tensor)


@dataclass(kw_only=True)
class RegressionBlueprint(OpenVlaBlueprint):
    parts: Parts
    state_statistics: ActionStatistics | None

    def network(self) -> OpenVlaNetwork:
        return RegressionNetwork(self.size, self.action_size, self.state_size)

    def make(self, config: PolicyConfig) -> OpenVla:
        return RegressionOpenVla(self, config)

    def views(self, name: str, tensor: Tensor) -> dict[str, Tensor]:
        return {} if plain_name(name) == tensors.HEAD else super().views(name, tensor)

    def further_weights(self) -> dict[str, Tensor]:
        return {name: weight.bfloat16() for name, weight in self.parts.weights.items()}


def describe(
    folder: Path,
    shapes: Shapes,
    options: VlaOptions,
    action_size: int | None,
    trained_tokens: bool = False,
) -> OpenVlaBlueprint:
    """With `trained_tokens` it is the base of a run, which taught it tokens whatever it had."""
    if not trained_tokens:
        require_known_variant(folder)
    if missing := [name for name in (CONFIG_FILE, IMAGE_FILE) if not (folder / name).exists()]:
        raise OneiroError(
            f"{folder} holds OpenVLA-OFT's weights, but no {missing[0]}. Copy into it all but the "
            "weights and their index from the checkpoint that its training began with."
        )
    config = read_json(folder / CONFIG_FILE)
    sizes = Sizes({plain_name(name): shape for name, shape in shapes.items()}, folder)
    llama = from_known(_Llama, config.get("text_config", {}), folder / CONFIG_FILE)
    vocabulary = from_known(_Tokens, config, folder / CONFIG_FILE)
    towers = tensors.DINO, tensors.SIGLIP
    widths = [sizes(f"{tower}pos_embed", 2) for tower in towers]
    heads, warnings = vision_heads(widths, options.vision_heads, folder)
    dino, siglip = (tensors.tower_size(sizes, tower, heads) for tower in towers)
    size = OpenVlaSize(
        dino, siglip, sizes("projector.fc1.weight", 0), _llama_size(sizes, llama, folder),
        sizes(tensors.HEAD, 0), vocabulary.n_action_bins, llama.rms_norm_eps,
    )  # fmt: skip
    sizes.require(tensors.stored_shapes(size))
    first_action = size.vocabulary - vocabulary.pad_to_multiple_of - size.bins
    if not (size.bins > 2 and 0 < first_action <= size.vocabulary - size.bins):
        raise OneiroError(f"{folder / CONFIG_FILE}: n_action_bins do not fit the vocabulary.")
    parts = None if trained_tokens else read_parts(folder, size.llama.width)
    key, statistics, state = choose_statistics(folder, config, options, action_size)
    state = state if parts and parts.state_size else None
    if parts:
        _require_statistics(folder, key, parts, statistics, state)
    defaults = VlaOptions(
        cameras=LIBERO_ENV.cameras if parts else LIBERO.cameras,
        chunk=DEFAULT_CHUNK,
        vision_heads=heads,
        flip_gripper=True,
        center_crop=True if parts else None,
    )
    filled = replace(options.over(defaults), statistics=key)
    is_libero = "libero" in key.casefold()
    ends = restored_actions(np.array([[-1.0], [1.0]]), statistics, bool(filled.flip_gripper))
    conventions = Conventions(
        actions=np.sort(ends, axis=0) if all(statistics.mask[:-1]) else None,
        state=np.array([state.q01, state.q99]) if state else None,
        is_libero=is_libero,
        unstated=_unstated(options, is_libero, parts),
    )
    make: Callable[..., OpenVlaBlueprint] = OpenVlaBlueprint
    if parts:
        make = partial(RegressionBlueprint, parts=parts, state_statistics=state)
    return make(
        folder=folder,
        layout="openvla",
        shapes=shapes,
        options=filled,
        action_size=len(statistics.q01),
        state_size=parts.state_size if parts else 0,
        vocabulary=size.vocabulary,
        tokenizer_file=find_tokenizer(folder, options.tokenizer),
        tokenizer_remedy="Copy Llama-2's tokenizer.json into it, or give --vla.tokenizer.",
        statistics_hash=short_hash(repr((statistics, state) if state else statistics).encode()),
        conventions=conventions,
        is_cloned=key == CLONED,
        warnings=warnings,
        size=size,
        first_action=first_action,
        statistics=statistics,
        normalisations=_normalisations(folder / IMAGE_FILE),
    )


def _unstated(options: VlaOptions, is_libero: bool, parts: Parts | None) -> tuple[str, ...]:
    """OpenVLA-OFT keeps these in its code, and only LIBERO's are published."""
    wanted = [] if is_libero else ["chunk", "flip_gripper"]
    if parts and not is_libero:
        wanted.append("bounds")
    if parts and not (is_libero and parts.state_size):
        wanted.append("cameras")
    return tuple(QUESTIONS[name] for name in wanted if getattr(options, name) is None)


def _require_statistics(
    folder: Path, key: str, parts: Parts, actions: ActionStatistics, state: ActionStatistics | None
) -> None:
    found = len(actions.q01), len(state.q01) if state else 0
    if found != (parts.action_size, parts.state_size):
        raise OneiroError(
            f"The regression head of {folder} is for {parts.action_size} numbers of `action` and "
            f"{parts.state_size} of `proprio`, and its statistics '{key}' have {found[0]} and "
            f"{found[1]}. Restore the {STATISTICS_FILE} of its training, or give --vla.statistics."
        )


def _llama_size(sizes: Sizes, llama: _Llama, folder: Path) -> DecoderSize:
    layer, heads = f"{tensors.LLAMA}layers.0.", llama.num_attention_heads
    width = sizes(tensors.HEAD, 1)
    if width % (2 * heads):
        raise OneiroError(
            f"{folder / CONFIG_FILE}: num_attention_heads is {heads}, which does not suit a width "
            f"of {width}. Use the config that came with the weights."
        )
    key_heads = max(1, sizes(f"{layer}self_attn.k_proj.weight", 0) * heads // width)
    layers, ffn = sizes.count(f"{tensors.LLAMA}layers."), sizes(f"{layer}mlp.up_proj.weight", 0)
    return DecoderSize(width, layers, heads, key_heads, width // heads, ffn)


def _normalisations(path: Path) -> list[Normalisation]:
    content = read_json(path)
    tables = content.get("tvf_normalize_params")
    means, deviations = content.get("means"), content.get("stds")
    if tables is None and isinstance(means, list) and isinstance(deviations, list):
        tables = [{"mean": m, "std": s} for m, s in zip(means, deviations, strict=False)]
    if not isinstance(tables, list) or len(tables) != 2:
        raise OneiroError(
            f"{path} does not say how to normalise for two towers. Download it again."
        )
    return [from_known(Normalisation, table, path) for table in tables]


def network_size(size: VlaSize) -> OpenVlaSize:
    width, grid = size.vision_width, size.side // size.patch
    tower = VitSize(width, size.vision_depth, size.heads, 2 * width, size.patch, grid)
    llama = DecoderSize(
        size.width, size.depth, size.heads, size.heads, size.width // size.heads, 3 * size.width
    )
    tokens = _Tokens()
    vocabulary = NEW_VOCABULARY + tokens.n_action_bins + tokens.pad_to_multiple_of
    return OpenVlaSize(replace(tower, registers=1), tower, 2 * size.width, llama, vocabulary)


def create(
    folder: Path,
    size: OpenVlaSize,
    options: VlaOptions,
    instructions: Sequence[str],
    ranges: dict[str, np.ndarray],
) -> OpenVlaBlueprint:
    """Writes all but the weights. `ranges` has the [2, D] quantiles of the `actions`."""
    llama = to_plain(_Llama(size.llama.heads, size.epsilon))
    write_json(folder / CONFIG_FILE, {"model_type": "openvla", "text_config": llama})
    halves = to_plain(Normalisation((0.5,) * 3, (0.5,) * 3))
    write_json(folder / IMAGE_FILE, {"tvf_normalize_params": [halves, halves]})
    low, high = ranges["actions"].tolist()
    write_json(folder / STATISTICS_FILE, {CLONED: {"action": {"q01": low, "q99": high}}})
    prompts = [PROMPT.format(text.lower()) for text in instructions]
    write_tokenizer(folder / "tokenizer.model", prompts, bos=BOS, pad=0)
    options = options.over(VlaOptions(vision_heads=size.dino.heads, flip_gripper=False))
    return describe(folder, tensors.stored_shapes(size), options, None)
