"""The names and shapes of pi0.5's tensors in each layout, and where ours lie in them.

LeRobot's names are openpi's with small changes, and an Orbax checkpoint is read under openpi's.
"""

from __future__ import annotations

import math
import re

from torch import Tensor

from oneiro.nn.sizes import VitSize
from oneiro.policies.lerobot.names import plain_name
from oneiro.policies.pi05.network import Pi05Size
from oneiro.policies.vla.decoder import DecoderSize, our_name
from oneiro.policies.vla.shapes import (
    Shapes,
    Sizes,
    linear_shapes,
    mlp_shapes,
    norm_shapes,
    numbered,
    patch_shapes,
    under,
)

ROOT = "paligemma_with_expert."
VISION = f"{ROOT}paligemma.model.vision_tower.vision_model."
PROJECTOR = f"{ROOT}paligemma.model.multi_modal_projector.linear"
GEMMA, EXPERT = f"{ROOT}paligemma.model.language_model.", f"{ROOT}gemma_expert.model."
EMBEDDING, TIED_EMBEDDING = f"{ROOT}paligemma.lm_head.weight", f"{GEMMA}embed_tokens.weight"
UNUSED_HEAD = f"{ROOT}gemma_expert.lm_head.weight"
STREAMS = ("prefix", "expert")

OUR_PREFIXES = {
    PROJECTOR: "prefix.projector",
    "img.head": "prefix.projector",
    f"{VISION}post_layernorm": "prefix.image_norm",
    "img.encoder.norm": "prefix.image_norm",
    GEMMA: "prefix.",
    EXPERT: "expert.",
}
VISION_NAMES = {
    "embeddings.patch_embedding": "patches", "embeddings.position_embedding.weight": "positions",
    "stem": "patches", "encoder.layers": "blocks", "layer_norm": "norm", "self_attn.": "",
    "attn.": "", "mlp.": "", "out_proj": "o", "_proj.": ".",
}  # fmt: skip


def views(name: str, tensor: Tensor) -> dict[str, Tensor]:
    name = plain_name(name)
    if name in (EMBEDDING, TIED_EMBEDDING, "llm.embedder.embedding.weight"):
        return {"prefix.embedding.weight": tensor}
    for theirs, ours in OUR_PREFIXES.items():
        if name.startswith(theirs):
            return {ours + our_name(name.removeprefix(theirs)): tensor}
    if name.startswith((VISION, "img.")):
        return _vision_views(name.removeprefix(VISION).removeprefix("img."), tensor)
    if name.startswith("llm."):
        return _rlinf_views(name, tensor)
    return {} if name == UNUSED_HEAD else {f"expert.{name}": tensor}


def _vision_views(name: str, tensor: Tensor) -> dict[str, Tensor]:
    named = {name: tensor}
    if name == "pos_embedding":
        named = {"positions": tensor[0]}
    elif "in_proj_" in name:
        parts = zip("qkv", tensor.chunk(3), strict=True)
        named = {name.replace("in_proj_", f"{part}."): view for part, view in parts}
    for theirs, ours in VISION_NAMES.items():
        named = {key.replace(theirs, ours): view for key, view in named.items()}
    return {f"prefix.siglip.{key}": view for key, view in named.items()}


def _rlinf_views(name: str, tensor: Tensor) -> dict[str, Tensor]:
    """Its two streams share each layer, and are told apart by a number."""
    match = re.fullmatch(r"llm\.(layers\.\d+\.)?(?:attn\.)?(\w+)\.([01])\.([\w.]+)", name)
    if not match:
        return {name: tensor}
    layer, part, stream, leaf = match.groups("")
    place = f"{STREAMS[int(stream)]}.{layer}"
    if leaf == "w_gating" and tensor.ndim == 3:
        return {f"{place}gate.weight": tensor[0].T, f"{place}up.weight": tensor[-1].T}
    if leaf == "w_linear":
        return {f"{place}down.weight": tensor.t()}
    norms = {"pre_attention_norms": "norm1", "pre_ffw_norms": "norm2", "final_norms": "norm"}
    leaf = leaf.replace("scale", "weight").replace("ada_modulation", "dense")
    return {f"{place}{norms.get(part, part.removesuffix('_proj'))}.{leaf}": tensor}


def network_size(size_of: Sizes, heads: int) -> Pi05Size:
    """`size_of` knows our own names."""
    tower, width = "prefix.siglip.", size_of("prefix.siglip.positions", 1)
    siglip = VitSize(
        width, size_of.count(f"{tower}blocks."), heads, size_of(f"{tower}blocks.0.fc1.weight", 0),
        size_of(f"{tower}patches.weight", 2), math.isqrt(size_of(f"{tower}positions", 0)),
    )  # fmt: skip
    head_size = size_of("prefix.layers.0.k.weight", 0)
    gemma, expert = (
        DecoderSize(
            width=size_of(f"{stream}.layers.0.q.weight", 1),
            layers=size_of.count("prefix.layers."),
            heads=size_of("prefix.layers.0.q.weight", 0) // head_size,
            key_heads=1,
            head_size=head_size,
            ffn=size_of(f"{stream}.layers.0.up.weight", 0),
        )
        for stream in STREAMS
    )
    vocabulary = size_of("prefix.embedding.weight", 0)
    return Pi05Size(siglip, gemma, expert, vocabulary, size_of("expert.action_in_proj.weight", 1))


def openpi_shapes(size: Pi05Size) -> Shapes:
    tower, width = size.siglip, size.siglip.width
    block = norm_shapes("layer_norm1", width) | norm_shapes("layer_norm2", width)
    block |= mlp_shapes(tower)
    for part in ("q", "k", "v", "out"):
        block |= linear_shapes(f"self_attn.{part}_proj", width, width)
    vision = numbered("encoder.layers.", tower.blocks, block) | norm_shapes("post_layernorm", width)
    vision |= patch_shapes("embeddings.patch_embedding", tower)
    vision["embeddings.position_embedding.weight"] = (tower.grid**2, width)
    shapes = under(VISION, vision) | _projections(size)
    for prefix, stream, norm in (
        (GEMMA, size.gemma, {"weight": (size.gemma.width,)}),
        (EXPERT, size.expert, linear_shapes("dense", 3 * size.expert.width, size.expert.width)),
    ):
        layer = stream.shapes() | under("input_layernorm.", norm)
        layer |= under("post_attention_layernorm.", norm)
        shapes |= under(prefix, numbered("layers.", stream.layers, layer) | under("norm.", norm))
    shapes[EMBEDDING] = (size.vocabulary, size.gemma.width)
    shapes[UNUSED_HEAD] = (size.vocabulary, size.expert.width)
    return shapes | linear_shapes(PROJECTOR, size.gemma.width, width)


def rlinf_shapes(size: Pi05Size) -> Shapes:
    tower, width = size.siglip, size.siglip.width
    block = norm_shapes("norm1", width) | norm_shapes("norm2", width) | mlp_shapes(tower)
    block |= {"attn.in_proj_weight": (3 * width, width), "attn.in_proj_bias": (3 * width,)}
    block |= linear_shapes("attn.out_proj", width, width)
    shapes = numbered("img.encoder.layers.", tower.blocks, block) | patch_shapes("img.stem", tower)
    shapes |= norm_shapes("img.encoder.norm", width)
    shapes["img.pos_embedding"] = (1, tower.grid**2, width)
    for number, stream, norm in (
        (0, size.gemma, {"scale": (size.gemma.width,)}),
        (1, size.expert, linear_shapes("ada_modulation", 3 * size.expert.width, size.expert.width)),
    ):
        attention = zip("qkvo", stream.shapes().values(), strict=False)
        layer = {f"attn.{part}_proj.{number}.weight": shape for part, shape in attention}
        layer[f"mlps.{number}.w_gating"] = (2, stream.width, stream.ffn)
        layer[f"mlps.{number}.w_linear"] = (stream.ffn, stream.width)
        layer |= under(f"pre_attention_norms.{number}.", norm)
        layer |= under(f"pre_ffw_norms.{number}.", norm)
        shapes |= numbered("llm.layers.", stream.layers, layer)
        shapes |= under(f"llm.final_norms.{number}.", norm)
    shapes["llm.embedder.embedding.weight"] = (size.vocabulary, size.gemma.width)
    return shapes | linear_shapes("img.head", size.gemma.width, width) | _projections(size)


def _projections(size: Pi05Size) -> Shapes:
    width, action = size.expert.width, size.padded_action
    return (
        linear_shapes("action_in_proj", width, action)
        | linear_shapes("action_out_proj", action, width)
        | linear_shapes("time_mlp_in", width, width)
        | linear_shapes("time_mlp_out", width, width)
    )
