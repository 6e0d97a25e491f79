"""`OpenVlaNetwork.forward` with the same mathematics, for frozen weights that have adapters.

All rows' tokens lie in one [N, width] matrix without their padding. So attention needs no mask,
which would rule out its fastest kernel.
"""

from __future__ import annotations

from itertools import groupby
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from oneiro.backend.compiled import compiled_on_gpu
from oneiro.backend.device import sent_to
from oneiro.nn.attention import attend
from oneiro.nn.lora_products import Product, products
from oneiro.nn.vit import Vit, add_scaled
from oneiro.policies.openvla.network import OpenVlaNetwork
from oneiro.policies.vla.decoder import Rotation, rotation

VIT_PRODUCTS = ("q", "k", "v"), ("o",), ("fc1",), ("fc2",)
DECODER_PRODUCTS = ("q", "k", "v"), ("o",), ("gate", "up"), ("down",)

Runs = list[tuple[int, int]]
"""For each run of neighbouring rows of one length, their number and that length."""


def tuned_features(network: OpenVlaNetwork, images: Tensor) -> Tensor:
    """[B, V, 6, side, side] to [B, V, patches, both widths]."""
    pictures = images.flatten(0, 1)
    seen = _tower(network.dino, pictures[:, :3]), _tower(network.siglip, pictures[:, 3:])
    return torch.cat(seen, dim=2).unflatten(0, images.shape[:2])


def tuned_logits(
    network: OpenVlaNetwork, features: Tensor, tokens: Tensor, mask: Tensor, count: int
) -> Tensor:
    """From the `features` and [B, S] (BOS, padding, prompt), the [B, count, bins] logits.

    With the prompts on the host, it never waits for the GPU.
    """
    prompts = mask.sum(dim=1).tolist()
    tokens, mask = sent_to(features.device, tokens), sent_to(features.device, mask)
    x, full_mask = network.embed(features.flatten(0, 1), tokens, mask, count)
    others = full_mask.shape[1] - mask.shape[1]
    runs = [(len(list(rows)), others + length) for length, rows in groupby(prompts)]
    hidden = _decoder(network, x, full_mask, runs, count)
    return network.action_head(network.norm(hidden)[0]).float()


def _tower(tower: Vit, images: Tensor) -> Tensor:
    x, size = tower.embed(images), tower.size
    shape = (*x.shape[:2], size.heads, -1)

    def run(x: Tensor, block: Any, qkv: Product, o: Product, fc1: Product, fc2: Product) -> Tensor:
        attended = attend(*(part.view(shape) for part in qkv(block.norm1, x)))
        x = add_scaled(x, o(_joined, attended)[0], block.scale1)
        return add_scaled(x, fc2(F.gelu, *fc1(block.norm2, x))[0], block.scale2)

    x, blocks = x.flatten(0, 1), tower.blocks
    for parts in zip(blocks, *(products(blocks, *names) for names in VIT_PRODUCTS), strict=True):
        x = blocks.run(run, x, *parts)
    return x.unflatten(0, shape[:2])[:, -(size.grid**2) :]


def _decoder(network: OpenVlaNetwork, x: Tensor, mask: Tensor, runs: Runs, count: int) -> Tensor:
    """[B, T, width] under a [B, T] mask, to the [B, count, width] that the head reads."""
    layers, total = network.layers, sum(rows * length for rows, length in runs)
    # `nonzero` would give the same, but wait for the GPU.
    kept = (~mask).flatten().byte().argsort(stable=True)[:total]
    positions = (mask.cumsum(dim=1) - 1).flatten()[kept]
    turn = rotation(positions[None], network.size.llama.head_size)
    cos, sin = (part[0].to(x.dtype) for part in turn)
    # As in a causal model, each token is read one place before its own.
    read = mask.sum(dim=1).cumsum(dim=0)[:, None] + torch.arange(-count - 1, -1, device=x.device)
    x = x.flatten(0, 1).index_select(0, kept)
    adapted = (products(layers, *names) for names in DECODER_PRODUCTS)
    for layer, *parts in zip(layers, *adapted, strict=True):
        wanted = read if layer is layers[-1] else None
        x = layers.run(_layer, x, (cos, sin), runs, wanted, layer, *parts)
    return x.unflatten(0, read.shape)


def _layer(
    x: Tensor,
    turn: Rotation,
    runs: Runs,
    wanted: Tensor | None,
    layer: Any,
    qkv: Product,
    o: Product,
    gate_and_up: Product,
    down: Product,
) -> Tensor:
    """The new [N, width] `x`, or only its tokens at the [B, count] places that are `wanted`."""
    query, key, value = qkv(lambda x: layer.norm1(x)[0], x)
    query, key, query_runs = _rotated(query, *turn), _rotated(key, *turn), runs
    if wanted is not None:
        x, query = (part.index_select(0, wanted.flatten()) for part in (x, query))
        query_runs = [(rows, wanted.shape[1]) for rows, _ in runs]
    head_size = turn[0].shape[2]
    keys, values = _split(key, runs, head_size), _split(value, runs, head_size)
    x = x + o(_joined, *map(attend, _split(query, query_runs, head_size), keys, values))[0]
    return x + down(_swiglu, *gate_and_up(lambda x: layer.norm2(x)[0], x))[0]


def _split(x: Tensor, runs: Runs, head_size: int) -> list[Tensor]:
    """[N, width] to each run's [rows, length, heads, head size]."""
    parts = x.split([rows * length for rows, length in runs]) if len(runs) > 1 else [x]
    return [part.view(*run, -1, head_size) for part, run in zip(parts, runs, strict=True)]


def _joined(*runs: Tensor) -> Tensor:
    """Each run's [rows, length, width] to [N, width]."""
    parts = [run.flatten(0, 1) for run in runs]
    return torch.cat(parts) if len(parts) > 1 else parts[0]


@compiled_on_gpu
def _rotated(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """[N, heads * head size], by the [N, 1, head size] cosines and signed sines."""
    heads = x.unflatten(1, (-1, cos.shape[2]))
    swapped = heads.unflatten(2, (2, -1)).flip(2).flatten(2)
    return (heads * cos + swapped * sin).flatten(1)


@compiled_on_gpu
def _swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return F.silu(gate) * up
