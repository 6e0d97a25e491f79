"""A pi0.5 folder in any layout: reading what it says, and writing a new one."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

import numpy as np

from oneiro.core.errors import OneiroError
from oneiro.core.files import fingerprint, write_json
from oneiro.core.vla import VlaOptions
from oneiro.nn.sizes import VitSize
from oneiro.nn.vit import vision_heads
from oneiro.policies.base import NewPolicy
from oneiro.policies.config import VlaSize
from oneiro.policies.folders import NORM_STATS_FILE, RESIDUAL_REMEDY, weight_files
from oneiro.policies.inventory import processor_states
from oneiro.policies.lerobot.names import PROCESSOR_FILE, plain_name
from oneiro.policies.lerobot.processors import Processors, read_processors
from oneiro.policies.lerobot.settings import Settings, read_settings
from oneiro.policies.pi05 import from_lerobot, from_openpi, tensors
from oneiro.policies.pi05.network import RELEASED, Pi05Size
from oneiro.policies.pi05.policy import BOS, PAD, Pi05, cleaned
from oneiro.policies.pi05.spec import Pi05Spec
from oneiro.policies.pi05.statistics import Range, as_openpi, find_statistics, read_ranges
from oneiro.policies.vla.checkpoint import VlaCheckpoint
from oneiro.policies.vla.conventions import Conventions
from oneiro.policies.vla.decoder import DecoderSize
from oneiro.policies.vla.peft_adapter import Adapter, find_adapter
from oneiro.policies.vla.shapes import Shapes, Sizes, shapes_of_views
from oneiro.policies.vla.spec import CLONED, DEFAULT_CHUNK, lies_inside, short_hash
from oneiro.policies.vla.text import NEW_VOCABULARY, find_tokenizer, write_tokenizer

TOKENIZER_REMEDY = (
    "It needs PaliGemma's. Give --vla.tokenizer google/paligemma-3b-pt-224 once "
    "you have accepted its licence on Hugging Face, or the path of openpi's "
    "paligemma_tokenizer.model."
)


def _read_spec(
    folder: Path, shapes: Shapes, given: VlaOptions, action_size: int | None, is_base: bool
) -> Pi05Spec:
    if any(plain_name(name).startswith("state_proj.") for name in shapes):
        raise OneiroError(f"{folder} holds pi0, not pi0.5. {RESIDUAL_REMEDY}")
    adapter = find_adapter(folder)
    layout = "lerobot" if adapter else _layout(folder, shapes)
    settings = read_settings(folder) if layout == "lerobot" else Settings()
    has_steps = (folder / PROCESSOR_FILE).is_file()
    steps = read_processors(folder / PROCESSOR_FILE) if has_steps else Processors()
    sizes = Sizes(shapes_of_views(shapes, tensors.views), folder)
    vision_width = sizes("prefix.siglip.positions", 1)
    heads, warnings = vision_heads([vision_width], given.vision_heads, folder)
    size = tensors.network_size(sizes, heads)
    _require_shapes(folder, shapes, size, layout)

    statistics = find_statistics(folder, given.statistics)
    actions, state = read_ranges(statistics, action_size)
    is_libero = from_openpi.is_libero(actions, state)
    defaults = replace(from_openpi.LIBERO_DEFAULTS, vision_heads=heads)
    if layout == "lerobot":
        defaults = from_lerobot.defaults(settings, steps).over(defaults)
    options = _filled_in(folder, given, defaults)
    if layout == "lerobot":
        warnings += from_lerobot.differences(folder, settings, steps, given, options)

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
    is_outside = not lies_inside(statistics, folder)
    return Pi05Spec(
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
        is_cloned=(folder / "assets" / CLONED / NORM_STATS_FILE).is_file(),
        outside_statistics=as_openpi(statistics, actions, state) if is_outside else None,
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
    if any(plain_name(name).startswith("llm.") for name in shapes):
        return "rlinf"
    if any(path.is_dir() for path in weight_files(folder)):
        return "orbax"
    wrapped = all(name.startswith("model.") for name in shapes)
    return "lerobot" if wrapped or (folder / PROCESSOR_FILE).is_file() else "openpi"


def _require_shapes(folder: Path, shapes: Shapes, size: Pi05Size, layout: str) -> None:
    stored = {plain_name(name): shape for name, shape in shapes.items()}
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


def _write_spec(folder: Path, new: NewPolicy, ranges: dict[str, np.ndarray]) -> Pi05Spec:
    size = network_size(new.vla_size, new.robot.action.size) if new.vla_size else RELEASED
    tables = {
        name: {"q01": low.tolist(), "q99": high.tolist()} for name, (low, high) in ranges.items()
    }
    write_json(folder / "assets" / CLONED / NORM_STATS_FILE, {"norm_stats": tables})
    texts = [*map(cleaned, new.instructions), "Task: , State: 0 1 2 3 4 5 6 7 8 9; Action: "]
    write_tokenizer(folder / "paligemma_tokenizer.model", texts, bos=BOS, pad=PAD)
    options = replace(new.options, prompt="state" if "state" in ranges else "plain")
    options = options.over(replace(from_openpi.LIBERO_DEFAULTS, vision_heads=size.siglip.heads))
    shapes, action_size = tensors.openpi_shapes(size), ranges["actions"].shape[1]
    return _read_spec(folder, shapes, options, action_size, is_base=False)


class Pi05Checkpoint(VlaCheckpoint):
    checkpoint_spec: Pi05Spec
    file_options = ("tokenizer", "statistics")

    read_spec = staticmethod(_read_spec)
    write_spec = staticmethod(_write_spec)
    further_files = staticmethod(processor_states)

    def build(self) -> Pi05:
        return Pi05(self.checkpoint_spec, self.config)
