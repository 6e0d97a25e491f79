"""How the arrays of openpi's JAX π0.5 correspond to the tensors of its PyTorch one."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from itertools import product
from pathlib import Path

import torch
from torch import Tensor

from oneiro.core.errors import OneiroError

Shape = tuple[int, ...]
Reader = Callable[[str], Tensor]

IMG, LLM = "PaliGemma/img", "PaliGemma/llm"
PALIGEMMA = "paligemma_with_expert.paligemma"
SIGLIP = f"{PALIGEMMA}.model.vision_tower.vision_model"
GEMMA = f"{PALIGEMMA}.model.language_model"
EXPERT = "paligemma_with_expert.gemma_expert.model"
# Checkpoints do not record LoRA's alpha. openpi's two variants set it to these ranks, which makes
# the attention's factor alpha / rank equal to 1. The MLP's LoRA has no factor at all.
STOCK_RANKS = {"gemma": 16, "expert": 32}


@dataclass(frozen=True)
class Rule:
    """One array, which stacks a tensor for each layer and each of `names`.

    Axes are named after their sizes. `stored` and `wanted` describe one tensor's numbers in JAX
    and in PyTorch, where `a*b` joins two axes.
    """

    path: str
    names: tuple[str, ...]  # "{}" stands for the layer's number.
    stored: str
    wanted: str
    depth: str = ""  # The axis of the layers, if there is one.
    lora: str = ""  # What the paths of its LoRA pair start with, if it can have one.
    sums_heads: bool = False

    @property
    def axes(self) -> list[str]:
        parts = [str(len(self.names))] if len(self.names) > 1 else []
        return [*self.depth.split(), *parts, *self.stored.split()]

    @property
    def pair(self) -> tuple[str, ...]:
        return (f"{self.lora}a", f"{self.lora}b") if self.lora else ()

    def places(self, shape: Shape) -> dict[str, Shape]:
        """Each tensor's name, and its index in the array."""
        layers: list[Shape] = [(n,) for n in range(shape[0])] if self.depth else [()]
        return {
            name.format(*layer): (*layer, part) if len(self.names) > 1 else layer
            for layer, (part, name) in product(layers, enumerate(self.names))
        }

    def tensor_shape(self, shape: Shape) -> Shape:
        size = dict(zip(self.axes, shape, strict=True))
        return tuple(math.prod(size[a] for a in axis.split("*")) for axis in self.wanted.split())

    def reorder(self, piece: Tensor) -> Tensor:
        """A view of one tensor's numbers, in PyTorch's order but with no axes joined yet."""
        # Positions are looked up by name, so a square kernel gives its two sides different ones.
        stored = self.stored.split()
        return piece.permute([stored.index(a) for a in self.wanted.replace("*", " ").split()])


def _dense(path: str, name: str, inputs: str, outputs: str, depth: str = "") -> Iterator[Rule]:
    rows, columns = outputs.replace(" ", "*"), inputs.replace(" ", "*")
    weight, bias = (f"{name}.weight",), (f"{name}.bias",)
    yield Rule(f"{path}/kernel", weight, f"{inputs} {outputs}", f"{rows} {columns}", depth)
    yield Rule(f"{path}/bias", bias, outputs, rows, depth)


def _layer_norm(path: str, name: str, depth: str = "") -> Iterator[Rule]:
    yield Rule(f"{path}/scale", (f"{name}.weight",), "siglip", "siglip", depth)
    yield Rule(f"{path}/bias", (f"{name}.bias",), "siglip", "siglip", depth)


def _siglip() -> Iterator[Rule]:
    stem, places = (f"{SIGLIP}.embeddings.{kind}_embedding" for kind in ("patch", "position"))
    yield Rule(f"{IMG}/embedding/kernel", (f"{stem}.weight",), "y x 3 siglip", "siglip 3 y x")
    yield Rule(f"{IMG}/embedding/bias", (f"{stem}.bias",), "siglip", "siglip")
    yield Rule(f"{IMG}/pos_embedding", (f"{places}.weight",), "1 patch siglip", "1*patch siglip")

    path, name = f"{IMG}/Transformer/encoderblock", f"{SIGLIP}.encoder.layers.{{}}"
    attention, heads = f"{path}/MultiHeadDotProductAttention_0", "siglip_heads siglip_head"
    for source, target, inputs, outputs in (
        (f"{attention}/query", "self_attn.q_proj", "siglip", heads),
        (f"{attention}/key", "self_attn.k_proj", "siglip", heads),
        (f"{attention}/value", "self_attn.v_proj", "siglip", heads),
        (f"{attention}/out", "self_attn.out_proj", heads, "siglip"),
        (f"{path}/MlpBlock_0/Dense_0", "mlp.fc1", "siglip", "siglip_mlp"),
        (f"{path}/MlpBlock_0/Dense_1", "mlp.fc2", "siglip_mlp", "siglip"),
    ):
        yield from _dense(source, f"{name}.{target}", inputs, outputs, "blocks")
    for n in (0, 1):
        yield from _layer_norm(f"{path}/LayerNorm_{n}", f"{name}.layer_norm{n + 1}", "blocks")
    yield from _layer_norm(f"{IMG}/Transformer/encoder_norm", f"{SIGLIP}.post_layernorm")
    projector = f"{PALIGEMMA}.model.multi_modal_projector.linear"
    yield from _dense(f"{IMG}/head", projector, "siglip", "gemma")


def _stream(width: str, model: str, suffix: str, fused: bool) -> Iterator[Rule]:
    """The two streams share each layer's folder, where the expert's entries end in `suffix`."""
    layer, mlp = f"{model}.layers.{{}}", f"{width}_mlp"

    def attention(einsum: str, letters: str, stored: str, wanted: str) -> Rule:
        path = f"{LLM}/layers/attn/{einsum}_einsum{suffix}"
        names = tuple(f"{layer}.self_attn.{letter}_proj.weight" for letter in letters)
        return Rule(f"{path}/w", names, stored, wanted, "layers", f"{path}/lora_", letters == "o")

    for letters in ("qkv",) if fused else ("q", "kv"):
        heads = "kv_heads" if letters == "kv" else "heads"
        yield attention(letters, letters, f"{heads} {width} head", f"{heads}*head {width}")
    yield attention("attn_vec", "o", f"heads head {width}", f"{width} heads*head")

    for leaf, parts, inputs, outputs in (
        ("gating_einsum", ("gate", "up"), width, mlp),
        ("linear", ("down",), mlp, width),
    ):
        path = f"{LLM}/layers/mlp{suffix}/{leaf}"
        names = tuple(f"{layer}.mlp.{part}_proj.weight" for part in parts)
        stored, wanted = f"{inputs} {outputs}", f"{outputs} {inputs}"
        yield Rule(path, names, stored, wanted, "layers", f"{path}_lora_")

    for norm, name, depth in (
        ("layers/pre_attention_norm", f"{layer}.input_layernorm", "layers"),
        ("layers/pre_ffw_norm", f"{layer}.post_attention_layernorm", "layers"),
        ("final_norm", f"{model}.norm", ""),
    ):
        path = f"{LLM}/{norm}{suffix}"
        if model == EXPERT:
            yield from _dense(f"{path}/Dense_0", f"{name}.dense", width, "modulation", depth)
        else:
            yield Rule(f"{path}/scale", (f"{name}.weight",), width, width, depth)


def _rules(fused: bool) -> Iterator[Rule]:
    yield from _siglip()
    table = "token gemma"
    yield Rule(f"{LLM}/embedder/input_embedding", (f"{PALIGEMMA}.lm_head.weight",), table, table)
    yield from _stream("gemma", GEMMA, "", fused)
    yield from _stream("expert", EXPERT, "_1", fused)
    yield from _dense("action_in_proj", "action_in_proj", "action", "expert")
    yield from _dense("action_out_proj", "action_out_proj", "expert", "action")
    for name in ("time_mlp_in", "time_mlp_out"):
        yield from _dense(name, name, "expert", "time")


class Layout:
    """The arrays of one checkpoint, checked against π0.5's. Sizes come from their shapes.

    Paths are joined by "/", without the leading `params` or the trailing `value`.
    """

    def __init__(self, shapes: Mapping[str, Shape], folder: Path) -> None:
        if "state_proj/kernel" in shapes or "action_time_mlp_in/kernel" in shapes:
            raise OneiroError(
                f"{folder} holds π0, not π0.5: its expert has no adaptive norms. "
                "Use a checkpoint that was trained with pi05=True."
            )
        self.shapes, self.folder = dict(shapes), folder
        # With as many key-value heads as query heads, openpi keeps all three in one array.
        self.rules = list(_rules(fused=f"{LLM}/layers/attn/qkv_einsum/w" in shapes))
        if faults := self._path_faults() or self._shape_faults():
            more = f", and {len(faults) - 3} more" if len(faults) > 3 else ""
            raise OneiroError(
                f"{folder} does not hold openpi's π0.5: {'; '.join(faults[:3])}{more}. "
                "Use the unedited `params` folder of a π0.5 checkpoint."
            )

    def tensor_shapes(self) -> dict[str, Shape]:
        return {
            name: rule.tensor_shape(self.shapes[rule.path])
            for rule in self.rules
            for name in rule.places(self.shapes[rule.path])
        }

    def unusual_ranks(self) -> set[int]:
        """Ranks of attention LoRA that come from an edited config, whose alpha is unknown."""
        return {
            self.shapes[rule.pair[0]][-1]
            for rule in self.rules
            for width, rank in STOCK_RANKS.items()
            if self._has_lora(rule) and "head" in rule.axes and width in rule.axes
            if self.shapes[rule.pair[0]][-1] != rank
        }

    def to_tensors(self, read: Reader) -> dict[str, Tensor]:
        """Tensors keep their array's dtype, except that merging LoRA gives fp32."""
        tensors = {}
        for rule in self.rules:
            array = self._merged(rule, read)
            shape = rule.tensor_shape(self.shapes[rule.path])
            for name, place in rule.places(self.shapes[rule.path]).items():
                piece = rule.reorder(array[place])
                tensors[name] = piece.clone(memory_format=torch.contiguous_format).view(shape)
        return tensors

    def to_arrays(
        self, read: Reader, changed: Mapping[str, Tensor]
    ) -> Iterator[tuple[str, Tensor]]:
        """Every array in turn, with `changed` put in. `read` must return arrays of its own."""
        self._check_changes(changed)
        for rule in self.rules:
            places = rule.places(self.shapes[rule.path])
            pair = rule.pair if self._has_lora(rule) else ()
            if changed.keys().isdisjoint(places):
                yield from ((path, read(path)) for path in (rule.path, *pair))
                continue
            array = self._merged(rule, read)
            # Half precision would round small updates away.
            array = array.to(torch.promote_types(array.dtype, torch.float32))
            for name in changed.keys() & places.keys():
                piece = rule.reorder(array[places[name]])
                piece.copy_(changed[name].detach().reshape(piece.shape))
            yield rule.path, array
            if pair:  # The array now includes the pair's product, which must not count twice.
                yield pair[0], read(pair[0])
                yield pair[1], read(pair[1]).zero_()

    def _has_lora(self, rule: Rule) -> bool:
        return any(path in self.shapes for path in rule.pair)

    def _merged(self, rule: Rule, read: Reader) -> Tensor:
        if not self._has_lora(rule):
            return read(rule.path)
        array = read(rule.path).float()  # (layers, ..., in, out)
        a, b = (read(path).float() for path in rule.pair)  # (..., in, rank), (..., rank, out)
        if rule.sums_heads:
            # openpi contracts the heads in each of the two products separately, so that every
            # head's `a` meets the sum of all heads' `b`.
            b = b.sum(1, keepdim=True)
        for layer, weight in enumerate(array):  # All layers at once would take gigabytes.
            weight += a[layer] @ b[layer]
        return array

    def _path_faults(self) -> list[str]:
        faults = [f"{rule.path} is missing" for rule in self.rules if rule.path not in self.shapes]
        for rule in filter(self._has_lora, self.rules):
            absent = (path for path in rule.pair if path not in self.shapes)
            faults += [f"{path} is missing from its LoRA pair" for path in absent]
        known = {path for rule in self.rules for path in (rule.path, *rule.pair)}
        return faults + [f"{path} is surplus" for path in self.shapes if path not in known]

    def _shape_faults(self) -> list[str]:
        axes = {rule.path: rule.axes for rule in self.rules}
        for rule in filter(self._has_lora, self.rules):
            *stack, inputs, outputs = rule.axes
            rank = f"{rule.lora}rank"
            axes[rule.pair[0]] = [*stack, inputs, rank]
            axes[rule.pair[1]] = [*stack, rank, outputs]
        if faults := [
            f"{path} is {list(self.shapes[path])}, but needs {len(names)} axes, none of them empty"
            for path, names in axes.items()
            if len(self.shapes[path]) != len(names) or 0 in self.shapes[path]
        ]:
            return faults

        # The majority sets each size, so that the blame falls on the odd array.
        votes: dict[str, Counter[int]] = defaultdict(Counter)
        for path, names in axes.items():
            for axis, length in zip(names, self.shapes[path], strict=True):
                votes[axis][int(axis) if axis.isdigit() else length] += 1
        size = {axis: count.most_common(1)[0][0] for axis, count in votes.items()}
        size |= {"time": size["expert"], "modulation": 3 * size["expert"]}
        return [
            f"{path} is {list(self.shapes[path])}, not {expected}"
            for path, names in axes.items()
            if list(self.shapes[path]) != (expected := [size[axis] for axis in names])
        ]

    def _check_changes(self, changed: Mapping[str, Tensor]) -> None:
        shapes = self.tensor_shapes()
        for name, tensor in changed.items():
            if name not in shapes:
                fault = "it has no such tensor"
            elif tensor.shape != shapes[name]:
                fault = f"it is {list(shapes[name])} there, not {list(tensor.shape)}"
            else:
                continue
            raise OneiroError(
                f"{name} does not fit {self.folder}: {fault}. "
                "Use the checkpoint that training started from."
            )
