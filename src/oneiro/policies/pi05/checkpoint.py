"""A pi0.5 folder in any layout: reading what it says, and writing a new one."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from torch import Tensor

from oneiro.core.errors import OneiroError
from oneiro.core.files import fingerprint, write_json
from oneiro.core.vla import VlaOptions
from oneiro.nn.sizes import VitSize
from oneiro.nn.vit import vision_heads
from oneiro.policies.config import PolicyConfig, VlaSize
from oneiro.policies.folders import RESIDUAL_REMEDY, weight_files
from oneiro.policies.lerobot.adapter import Adapter, find_adapter
from oneiro.policies.lerobot.names import PROCESSOR_FILE
from oneiro.policies.lerobot.processors import Processors, read_processors
from oneiro.policies.lerobot.settings import Settings, read_settings, update_settings
from oneiro.policies.pi05 import from_lerobot, from_openpi, tensors
from oneiro.policies.pi05.network import Pi05Size
from oneiro.policies.pi05.policy import BOS, PAD, Pi05, cleaned
from oneiro.policies.pi05.statistics import (
    STATISTICS_FILE,
    Range,
    as_openpi,
    find_statistics,
    read_ranges,
)
from oneiro.policies.vla.blueprint import (
    CLONED,
    DEFAULT_CHUNK,
    Blueprint,
    Cost,
    lies_inside,
    short_hash,
)
from oneiro.policies.vla.conventions import Conventions
from oneiro.policies.vla.decoder import DecoderSize
from oneiro.policies.vla.stored import Shapes, Sizes, shapes_of_views
from oneiro.policies.vla.text import NEW_VOCABULARY, find_tokenizer, write_tokenizer

USUAL_PROMPT_TOKENS = 24
# What openpi rounds to bf16 as it loads, and RLinf under its own names. JAX rounds everything.
ROUNDED = re.compile(
    r"paligemma_with_expert\.(?!.*(\.embeddings\.|input_layernorm|attention_layernorm|model\.norm))"
    r"|llm\.(?!.*norms\.)|img\.(?!stem|pos_embedding)"
)
FP32_WEIGHTS = re.compile(r"expert\.|prefix\.(siglip\.(patches|positions)|(layers\.\d+\.)?norm)")
TOKENIZER_REMEDY = (
    "It needs PaliGemma's. Give --vla.tokenizer google/paligemma-3b-pt-224 once "
    "you have accepted its licence on Hugging Face, or the path of openpi's "
    "paligemma_tokenizer.model."
)


@dataclass(kw_only=True)
class Pi05Blueprint(Blueprint):
    size: Pi05Size
    actions: Range
    state: Range | None
    settings: Settings
    steps: Processors
    """In other layouts than LeRobot's, these two hold only defaults."""
    relative: np.ndarray | None
    """[D] flags for the numbers that count from the state at the start of their chunk."""
    chosen_chunk: int | None
    """By a flag, a world or a policy that Oneiro wrote. A default does not go into an export."""

    @property
    def cost(self) -> Cost:
        size, options = self.size, self.options
        patches, rows = len(options.cameras or ()) * size.siglip.grid**2, options.horizon or 0
        prefix = patches * size.siglip.block_weights
        prefix += (patches + USUAL_PROMPT_TOKENS) * size.gemma.weights
        trained = size.expert.weights + (2 * size.expert.layers + 1) * 3 * size.expert.width**2
        step = 2.0 * rows * size.expert.weights
        memory = 4 * size.gemma.layers * size.gemma.head_size * (patches + USUAL_PROMPT_TOKENS)
        weights = sum(math.prod(s) for n, s in self.shapes.items() if "expert.lm_head" not in n)
        acting, kept = (
            2.0 * prefix + (options.flow_steps or 0) * step,
            2 * rows * size.expert.kept_numbers,
        )
        return Cost(weights, trained, 0, acting, step, kept + memory, rows)

    def make(self, config: PolicyConfig) -> Pi05:
        return Pi05(self, config)

    def views(self, name: str, tensor: Tensor) -> dict[str, Tensor]:
        return tensors.views(name, tensor)

    def _given_files(self) -> dict[str, Path]:
        given = self.options.statistics
        return super()._given_files() | ({"statistics": Path(given)} if given else {})

    def keeps_fp32(self, name: str) -> bool:
        return bool(FP32_WEIGHTS.match(name))

    def is_rounded(self, name: str) -> bool:
        if self.layout == "lerobot":
            return self.settings.rounds(tensors.plain_name(name))
        return self.layout == "orbax" or bool(ROUNDED.match(tensors.plain_name(name)))

    @property
    def loads_fp32_if_told(self) -> bool:
        return self.layout == "lerobot"

    def write_settings(self, out: Path, cameras: Sequence[str], widened: bool) -> None:
        if self.layout == "lerobot":
            own_chunk = min(self.settings.n_action_steps or 1, self.options.horizon or 1)
            update_settings(
                out,
                input_features=from_lerobot.features(self.settings, self.steps, cameras),
                chunk_size=self.options.horizon,
                n_action_steps=self.chosen_chunk or own_chunk,
                num_inference_steps=self.options.flow_steps,
                dtype="float32" if widened else self.settings.dtype,
                use_peft=False,
            )


def describe(
    folder: Path, shapes: Shapes, options: VlaOptions, action_size: int | None
) -> Pi05Blueprint:
    if any(tensors.plain_name(name).startswith("state_proj.") for name in shapes):
        raise OneiroError(f"{folder} holds pi0, not pi0.5. {RESIDUAL_REMEDY}")
    adapter = find_adapter(folder)
    layout = "lerobot" if adapter else _layout(folder, shapes)
    settings = read_settings(folder) if layout == "lerobot" else Settings()
    has_steps = (folder / PROCESSOR_FILE).is_file()
    steps = read_processors(folder / PROCESSOR_FILE) if has_steps else Processors()
    sizes = Sizes(shapes_of_views(shapes, tensors.views), folder)
    heads, warnings = vision_heads(
        [sizes("prefix.siglip.positions", 1)], options.vision_heads, folder
    )
    size = tensors.network_size(sizes, heads)
    _require_shapes(folder, shapes, size, layout)

    statistics = find_statistics(folder, options.statistics)
    actions, state = read_ranges(statistics, action_size)
    is_libero, given = from_openpi.is_libero(actions, state), options
    defaults = replace(from_openpi.LIBERO_DEFAULTS, vision_heads=heads)
    if layout == "lerobot":
        defaults = from_lerobot.defaults(settings, steps).over(defaults)
    options = _filled_in(folder, given, defaults)
    if layout == "lerobot":
        warnings += from_lerobot.differences(folder, settings, steps, options)
        if not given.chunk:
            warnings += from_lerobot.other_chunk(folder, settings, options.chunk)

    if options.prompt == "state" and not state:
        raise OneiroError(f"{statistics} has no statistics of the state. Give --vla.prompt plain.")
    if not 0 < len(actions) <= size.padded_action:
        raise OneiroError(
            f"{statistics} is for actions of {len(actions)} numbers, and {folder} gives up to "
            f"{size.padded_action}. Give its own with --vla.statistics."
        )
    relative = from_lerobot.relative_mask(folder, steps, statistics, actions, state)
    if has_steps and given.relative is not None:
        raise OneiroError(
            f"{folder / PROCESSOR_FILE} says which actions are relative. Leave out --vla.relative."
        )
    stated = from_openpi.relative_mask(given, statistics, actions, state)
    conventions = Conventions(
        actions=actions.ends,
        state=state.ends if state else None,
        relative=stated,
        adds_state=relative is not None,
        is_libero=is_libero,
        may_be_relative=not has_steps and given.relative is None and actions.ends is not None,
        unstated=() if layout == "lerobot" else from_openpi.unstated(folder, given, is_libero),
    )
    relative = relative if stated is None else stated
    reads_state = options.prompt == "state" or relative is not None
    tokenizer = find_tokenizer(folder, options.tokenizer)
    if not tokenizer and (saved := steps.tokenizer(folder)):
        tokenizer = find_tokenizer(saved, None)
    return Pi05Blueprint(
        folder=folder,
        layout=layout,
        shapes=shapes,
        options=options,
        action_size=len(actions),
        state_size=len(state) if state and reads_state else 0,
        vocabulary=size.vocabulary,
        tokenizer_file=tokenizer,
        tokenizer_remedy=TOKENIZER_REMEDY,
        statistics_hash=_statistics_hash(actions, state, relative, adapter),
        conventions=conventions,
        is_cloned=(folder / "assets" / CLONED / STATISTICS_FILE).is_file(),
        outside_statistics=None
        if lies_inside(statistics, folder)
        else as_openpi(statistics, actions, state),
        adapter=adapter,
        warnings=warnings,
        size=size,
        actions=actions,
        state=state,
        settings=settings,
        steps=steps,
        relative=relative,
        chosen_chunk=given.chunk,
    )


def _filled_in(folder: Path, given: VlaOptions, defaults: VlaOptions) -> VlaOptions:
    horizon = given.horizon or defaults.horizon or 1
    options = given.over(replace(defaults, chunk=min(DEFAULT_CHUNK, horizon)))
    if (options.chunk or 0) > (options.horizon or 0):
        raise OneiroError(
            f"--vla.chunk is {options.chunk}, but {folder} denoises {options.horizon} actions. "
            "Lower it, or raise --vla.horizon."
        )
    seen = [name.casefold() for name in options.cameras or ()]
    if unseen := [name for name in options.unsmoothed or () if name.casefold() not in seen]:
        raise OneiroError(
            f"--vla.unsmoothed names {unseen[0]}, but {folder} sees only {', '.join(seen)}. "
            "Name one of those, or none."
        )
    return options


def _statistics_hash(
    actions: Range, state: Range | None, relative: np.ndarray | None, adapter: Adapter | None
) -> str:
    """Trained policies store it, so the same files must always give the same one."""
    numbers = b"".join(
        np.array([part.low, part.span], np.float32).tobytes() for part in (actions, state) if part
    )
    numbers += b"" if relative is None else relative.tobytes()
    return short_hash(numbers + (fingerprint(adapter.base).encode() if adapter else b""))


def _layout(folder: Path, shapes: Shapes) -> str:
    if any(tensors.plain_name(name).startswith("llm.") for name in shapes):
        return "rlinf"
    if any(path.is_dir() for path in weight_files(folder)):
        return "orbax"
    wrapped = all(name.startswith("model.") for name in shapes)
    return "lerobot" if wrapped or (folder / PROCESSOR_FILE).is_file() else "openpi"


def _require_shapes(folder: Path, shapes: Shapes, size: Pi05Size, layout: str) -> None:
    stored = {tensors.plain_name(name): shape for name, shape in shapes.items()}
    expected = (tensors.rlinf_shapes if layout == "rlinf" else tensors.openpi_shapes)(size)
    if layout != "rlinf":  # The embedding is tied, and is stored under either name or both.
        expected[tensors.TIED_EMBEDDING] = expected[tensors.EMBEDDING]
        for name in {tensors.EMBEDDING, tensors.TIED_EMBEDDING, tensors.UNUSED_HEAD} - set(stored):
            del expected[name]
        if tensors.UNUSED_HEAD in stored:  # Never read, and its vocabulary may be another.
            expected[tensors.UNUSED_HEAD] = stored[tensors.UNUSED_HEAD]
    Sizes(stored, folder).require(expected)


def network_size(size: VlaSize, action_size: int) -> Pi05Size:
    width, grid = size.vision_width, size.side // size.patch
    tower = VitSize(width, size.vision_depth, size.heads, 2 * width, size.patch, grid)
    stream = DecoderSize(
        size.width, size.depth, size.heads, 1, size.width // size.heads, 3 * size.width
    )
    return Pi05Size(tower, stream, stream, NEW_VOCABULARY, action_size)


def create(
    folder: Path,
    size: Pi05Size,
    options: VlaOptions,
    instructions: Sequence[str],
    ranges: dict[str, np.ndarray],
) -> Pi05Blueprint:
    """Writes all but the weights. `ranges` has the [2, D] quantiles of `actions` and `state`."""
    tables = {
        name: {"q01": low.tolist(), "q99": high.tolist()} for name, (low, high) in ranges.items()
    }
    write_json(folder / "assets" / CLONED / STATISTICS_FILE, {"norm_stats": tables})
    texts = [*map(cleaned, instructions), "Task: , State: 0 1 2 3 4 5 6 7 8 9; Action: "]
    write_tokenizer(folder / "paligemma_tokenizer.model", texts, bos=BOS, pad=PAD)
    options = options.over(replace(from_openpi.LIBERO_DEFAULTS, vision_heads=size.siglip.heads))
    return describe(folder, tensors.openpi_shapes(size), options, ranges["actions"].shape[1])
