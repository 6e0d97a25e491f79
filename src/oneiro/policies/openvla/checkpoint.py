"""An OpenVLA-OFT folder, as released: reading what it says, and writing a new one."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from oneiro.core.errors import OneiroError, require_positive
from oneiro.core.files import read_json, write_json
from oneiro.core.libero import LIBERO, LIBERO_ENV
from oneiro.core.records import from_known, to_plain
from oneiro.core.vla import VlaOptions
from oneiro.nn.sizes import VitSize
from oneiro.nn.vit import vision_heads
from oneiro.policies.base import NewPolicy
from oneiro.policies.config import VlaSize
from oneiro.policies.folders import RESIDUAL_REMEDY
from oneiro.policies.inventory import HEAD, PROJECTOR, oft_part, oft_parts
from oneiro.policies.lerobot.names import plain_name
from oneiro.policies.openvla import tensors
from oneiro.policies.openvla.actions import (
    STATISTICS_FILE,
    ActionStatistics,
    choose_statistics,
    restored_actions,
)
from oneiro.policies.openvla.network import RELEASED, OpenVlaSize
from oneiro.policies.openvla.policy import BOS, PROMPT, OpenVla
from oneiro.policies.openvla.regression import Parts, RegressionOpenVla, RegressionSpec, read_parts
from oneiro.policies.openvla.spec import Normalisation, OpenVlaSpec
from oneiro.policies.vla.checkpoint import VlaCheckpoint
from oneiro.policies.vla.conventions import Conventions
from oneiro.policies.vla.decoder import DecoderSize
from oneiro.policies.vla.shapes import Shapes, Sizes
from oneiro.policies.vla.spec import CLONED, DEFAULT_CHUNK, short_hash
from oneiro.policies.vla.text import NEW_VOCABULARY, find_tokenizer, write_tokenizer

CONFIG_FILE, IMAGE_FILE = "config.json", "preprocessor_config.json"
# The parts of OpenVLA-OFT's other variants.
UNSUPPORTED_PARTS = {"noisy_action_projector": "a diffusion head", "vision_backbone": "FiLM"}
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


def _read_spec(
    folder: Path, shapes: Shapes, given: VlaOptions, action_size: int | None, is_base: bool
) -> OpenVlaSpec:
    # A run trains the action tokens, whatever other parts its base has.
    if not is_base:
        _require_known_variant(folder)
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
    heads, warnings = vision_heads(widths, given.vision_heads, folder)
    dino, siglip = (tensors.tower_size(sizes, tower, heads) for tower in towers)
    size = OpenVlaSize(
        dino, siglip, sizes("projector.fc1.weight", 0), _llama_size(sizes, llama, folder),
        sizes(tensors.HEAD, 0), vocabulary.n_action_bins, llama.rms_norm_eps,
    )  # fmt: skip
    sizes.require(tensors.stored_shapes(size))
    first_action = size.vocabulary - vocabulary.pad_to_multiple_of - size.bins
    if not (size.bins > 2 and 0 < first_action <= size.vocabulary - size.bins):
        raise OneiroError(f"{folder / CONFIG_FILE}: n_action_bins do not fit the vocabulary.")
    parts = None if is_base else read_parts(folder, size.llama.width)
    key, statistics, state = choose_statistics(folder, config, given, action_size)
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
    options = replace(given.over(defaults), statistics=key)
    is_libero = "libero" in key.casefold()
    ends = restored_actions(np.array([[-1.0], [1.0]]), statistics, bool(options.flip_gripper))
    conventions = Conventions(
        actions=np.sort(ends, axis=0) if all(statistics.mask[:-1]) else None,
        state=np.array([state.q01, state.q99]) if state else None,
        is_libero=is_libero,
        unstated=_unstated(given, is_libero, parts),
    )
    make: Callable[..., OpenVlaSpec] = OpenVlaSpec
    if parts:
        make = partial(RegressionSpec, parts=parts, state_statistics=state)
    return make(
        folder=folder,
        layout="openvla",
        shapes=shapes,
        options=options,
        action_size=len(statistics.q01),
        state_size=parts.state_size if parts else 0,
        vocabulary=size.vocabulary,
        tokenizer_file=find_tokenizer(folder, given.tokenizer),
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


def _unstated(given: VlaOptions, is_libero: bool, parts: Parts | None) -> tuple[str, ...]:
    """OpenVLA-OFT keeps these in its code, and only LIBERO's are published."""
    wanted = [] if is_libero else ["chunk", "flip_gripper"]
    if parts and not is_libero:
        wanted.append("bounds")
    if parts and not (is_libero and parts.state_size):
        wanted.append("cameras")
    return tuple(QUESTIONS[name] for name in wanted if getattr(given, name) is None)


def _require_statistics(
    folder: Path, key: str, parts: Parts, actions: ActionStatistics, state: ActionStatistics | None
) -> None:
    sizes = len(actions.q01), len(state.q01) if state else 0
    if sizes != (parts.action_size, parts.state_size):
        raise OneiroError(
            f"The regression head of {folder} is for {parts.action_size} numbers of `action` and "
            f"{parts.state_size} of `proprio`, and its statistics '{key}' have {sizes[0]} and "
            f"{sizes[1]}. Restore the {STATISTICS_FILE} of its training, or give --vla.statistics."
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
    means, stds = content.get("means"), content.get("stds")
    if tables is None and isinstance(means, list) and isinstance(stds, list):
        tables = [{"mean": m, "std": s} for m, s in zip(means, stds, strict=False)]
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


def _write_spec(folder: Path, new: NewPolicy, ranges: dict[str, np.ndarray]) -> OpenVlaSpec:
    size = network_size(new.vla_size) if new.vla_size else RELEASED
    llama = to_plain(_Llama(size.llama.heads, size.epsilon))
    write_json(folder / CONFIG_FILE, {"model_type": "openvla", "text_config": llama})
    halves = to_plain(Normalisation((0.5,) * 3, (0.5,) * 3))
    write_json(folder / IMAGE_FILE, {"tvf_normalize_params": [halves, halves]})
    low, high = ranges["actions"].tolist()
    write_json(folder / STATISTICS_FILE, {CLONED: {"action": {"q01": low, "q99": high}}})
    prompts = [PROMPT.format(text.lower()) for text in new.instructions]
    write_tokenizer(folder / "tokenizer.model", prompts, bos=BOS, pad=0)
    options = new.options.over(VlaOptions(vision_heads=size.dino.heads, flip_gripper=False))
    return _read_spec(folder, tensors.stored_shapes(size), options, None, is_base=False)


def _require_known_variant(folder: Path) -> None:
    for part, variant in UNSUPPORTED_PARTS.items():
        if path := oft_part(folder, part):
            raise OneiroError(
                f"{folder} is OpenVLA-OFT with {variant} ({path.name}), which Oneiro does not "
                f"run. {RESIDUAL_REMEDY}"
            )
    if (path := oft_part(folder, PROJECTOR)) and not oft_part(folder, HEAD):
        raise OneiroError(
            f"{folder} has {path.name} and no {HEAD} file, and Oneiro gives the state only to "
            f"OpenVLA-OFT's regression head. Restore that file if it had one. {RESIDUAL_REMEDY}"
        )


class OpenVlaCheckpoint(VlaCheckpoint):
    checkpoint_spec: OpenVlaSpec
    file_options = ("tokenizer",)

    read_spec = staticmethod(_read_spec)
    write_spec = staticmethod(_write_spec)
    further_files = staticmethod(oft_parts)

    def build(self) -> OpenVla:
        if isinstance(self.checkpoint_spec, RegressionSpec):
            return RegressionOpenVla(self.checkpoint_spec, self.config)
        return OpenVla(self.checkpoint_spec, self.config)

    @classmethod
    def require_log_probs(cls, folder: Path) -> None:
        if head := oft_part(folder, HEAD):
            raise OneiroError(
                f"{folder} is OpenVLA-OFT with a regression head ({head.name}), which gives no "
                "log-probabilities and cannot be fine-tuned here. The residual method takes it: "
                "`oneiro improve` with no recipe, or `oneiro train` in a latent world model."
            )
