"""The names and shapes of an OpenVLA-OFT checkpoint's tensors, and where ours lie in them."""

from __future__ import annotations

import math
import re

from torch import Tensor

from oneiro.nn.sizes import VitSize
from oneiro.policies.openvla.network import OpenVlaSize
from oneiro.policies.vla.decoder import our_name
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

DINO, SIGLIP = "vision_backbone.featurizer.", "vision_backbone.fused_featurizer."
LLAMA, HEAD = "language_model.model.", "language_model.lm_head.weight"
TOWER_NAMES = {
    "patch_embed.proj": "patches", "cls_token": "class_token", "reg_token": "registers",
    "attn.proj": "o", "mlp.": "", "ls1.scale_factor": "scale1", "ls2.scale_factor": "scale2",
}  # fmt: skip


def tower_size(sizes: Sizes, prefix: str, heads: int) -> VitSize:
    return VitSize(
        width=sizes(f"{prefix}pos_embed", 2),
        blocks=max(1, sizes.count(f"{prefix}blocks.") - 1),
        heads=heads,
        mlp=sizes(f"{prefix}blocks.0.mlp.fc1.weight", 0),
        patch=sizes(f"{prefix}patch_embed.proj.weight", 2),
        grid=math.isqrt(sizes(f"{prefix}pos_embed", 1)),
        registers=sizes(f"{prefix}reg_token", 1) if prefix == DINO else None,
    )


def stored_shapes(size: OpenVlaSize) -> Shapes:
    width, shapes = size.llama.width, _tower(DINO, size.dino) | _tower(SIGLIP, size.siglip)
    shapes |= linear_shapes("projector.fc1", size.projector, size.dino.width + size.siglip.width)
    shapes |= linear_shapes("projector.fc2", width, size.projector)
    shapes |= linear_shapes("projector.fc3", width, width)
    norms = {"input_layernorm.weight": (width,), "post_attention_layernorm.weight": (width,)}
    shapes |= numbered(f"{LLAMA}layers.", size.llama.layers, size.llama.shapes() | norms)
    table = size.vocabulary, width
    return shapes | {
        f"{LLAMA}embed_tokens.weight": table,
        f"{LLAMA}norm.weight": (width,),
        HEAD: table,
    }


def _tower(prefix: str, size: VitSize) -> Shapes:
    width, mlp = size.width, mlp_shapes(size)
    block = norm_shapes("norm1", width) | norm_shapes("norm2", width) | mlp
    block |= linear_shapes("attn.qkv", 3 * width, width) | linear_shapes("attn.proj", width, width)
    shapes = norm_shapes("norm", width) | {"pos_embed": (1, size.grid**2, width)}
    shapes |= patch_shapes("patch_embed.proj", size)
    if size.registers is None:
        pool = mlp | norm_shapes("norm", width) | {"latent": (1, 1, width)}
        for name, outputs in (("q", width), ("kv", 2 * width), ("proj", width)):
            pool |= linear_shapes(name, outputs, width)
        shapes |= under("attn_pool.", pool)
    else:
        block |= {"ls1.scale_factor": (width,), "ls2.scale_factor": (width,)}
        shapes |= {"cls_token": (1, 1, width), "reg_token": (1, size.registers, width)}
    return under(prefix, shapes | numbered("blocks.", size.blocks + 1, block))


def views(size: OpenVlaSize, first_action: int, name: str, tensor: Tensor) -> dict[str, Tensor]:
    if name == HEAD:
        return {"action_head.weight": tensor[first_action : first_action + size.bins]}
    if name.startswith(LLAMA):
        return {our_name(name.removeprefix(LLAMA)).replace("embed_tokens", "embedding"): tensor}
    if name.startswith("projector."):
        return {name.removeprefix("projector."): tensor}
    tower, blocks = ("dino", size.dino.blocks) if DINO in name else ("siglip", size.siglip.blocks)
    name = name.split(".", 2)[2]
    if re.match(rf"norm\.|attn_pool\.|blocks\.{blocks}\.", name):
        return {}
    if name == "pos_embed":
        return {f"{tower}.positions": tensor[0]}
    if "attn.qkv" in name:
        parts = zip("qkv", tensor.chunk(3), strict=True)
        return {f"{tower}.{name.replace('attn.qkv', part)}": view for part, view in parts}
    for theirs, ours in TOWER_NAMES.items():
        name = name.replace(theirs, ours)
    return {f"{tower}.{name}": tensor}
