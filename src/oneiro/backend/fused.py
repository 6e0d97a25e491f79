"""Chains of small operations that read their input once, for inference.

On a GPU each is one Triton kernel. Elsewhere, and where Triton cannot compile, the PyTorch code
beside it runs. Inputs are contiguous unless a function says otherwise.
"""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from functools import cache
from itertools import product
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

FP8 = torch.float8_e4m3fn
LARGEST_FP8 = 448.0
SMALLEST_TILE, ELEMENTS_PER_WARP = 2048, 512
# Winograd's F(3, 3) at the points 0, 1, -1, 2 and infinity: from five frames, and back to three.
TO_POINTS = (
    (2, -1, -2, 1, 0), (0, -2, -1, 1, 0), (0, 2, -3, 1, 0), (0, -1, 0, 1, 0), (0, 2, -1, -2, 1),
)  # fmt: skip
FROM_POINTS = ((1, 1, 1, 1, 0), (0, 1, -1, 2, 0), (0, 1, 1, 4, 1))


@cache
def has_kernels(device: torch.device) -> bool:
    if device.type != "cuda":
        return False
    try:
        from triton.runtime import driver

        driver.active.get_current_target()  # Builds Triton's own helper, which needs a compiler.
    except Exception as error:  # Triton has no one error for that.
        warnings.warn(
            f"Triton cannot run ({error}), so imagining is slower. Install it and a C compiler.",
            stacklevel=1,
        )
        return False
    return True


def add_layer_norm(
    x: Tensor,
    change: Tensor | None,
    gate: Tensor | None,
    scale: Tensor,
    shift: Tensor,
    epsilon: float,
) -> Tensor:
    """Adds `gate * change` to [B, F, N, D] `x` in place, and returns its layer norm.

    `scale` and `shift` are a layer's [D] weight and bias, or a modulation of [B, F, 1, D], to
    which 1 is added. Those and the gate may be rows of a larger tensor.
    """
    modulated = scale.ndim > 1
    if has_kernels(x.device):
        out = torch.empty_like(x)
        strides = 0 if gate is None else gate.stride(1), scale.stride(1) if modulated else 0
        _launch(
            "add_layer_norm", x, (x, change, gate, scale, shift, out, *strides),
            TOKENS=x.shape[2], SCALE_OFFSET=float(modulated), EPSILON=epsilon,
        )  # fmt: skip
        return out
    if change is not None and gate is not None:
        x.addcmul_(gate, change)
    elif change is not None:
        x.add_(change)
    if not modulated:
        return F.layer_norm(x, x.shape[-1:], scale, shift, epsilon)
    return torch.addcmul(shift, F.layer_norm(x, x.shape[-1:], eps=epsilon), 1 + scale)


def rms_norm_turn(x: Tensor, weight: Tensor, turns: Tensor | None, epsilon: float) -> Tensor:
    """The RMS norm of [B, S, D] `x`, which may be columns of a wider tensor and may be spoilt.

    With complex [S, head_size / 2] `turns`, each head's adjacent channels then turn by them.
    """
    if has_kernels(x.device):
        table = None if turns is None else torch.view_as_real(turns)
        tokens, pairs = (1, 1) if turns is None else turns.shape
        _launch(
            "rms_norm_turn", x, (x, weight, table, x.stride(1)),
            TOKENS=tokens, HEAD_SIZE=2 * pairs, EPSILON=epsilon,
        )  # fmt: skip
        return x
    normed = F.rms_norm(x, x.shape[-1:], weight, epsilon)
    if turns is None:
        return normed
    planes = torch.view_as_complex(normed.float().unflatten(-1, (-1, turns.shape[1], 2)))
    return torch.view_as_real(planes * turns[:, None]).flatten(2).to(x.dtype)


def add_norm_silu_pad(
    x: Tensor,
    bias: Tensor | None,
    skip: Tensor | None,
    gamma: Tensor,
    anchors: Tensor,
    slots: Tensor,
    keep_sum: bool,
) -> Tensor:
    """From [B, T, H, W, C] `x + bias + skip`, what a causal convolution reads: [B, 2 + T, H, W, C].

    That is a frame of zeros, the frame `anchors[slots]`, and the SiLU of the sum's RMS norm.
    With `keep_sum`, `x` holds the sum afterwards. Without, it may be spoilt.
    """
    out = x.new_empty(len(x), 2 + x.shape[1], *x.shape[2:])
    if has_kernels(x.device):
        _launch(
            "add_norm_silu_pad", x[0, 0], (x, bias, skip, gamma, anchors, slots, out, x.shape[1]),
            matrices=out.shape[:2].numel(),
            KEEP_SUM=keep_sum and not (bias is None and skip is None),
        )  # fmt: skip
        return out
    for part in (bias, skip):
        if part is not None:
            x.add_(part)
    out[:, 0], out[:, 1] = 0, anchors[slots]
    out[:, 2:] = F.silu(F.rms_norm(x, x.shape[-1:], gamma, 1e-24 / x.shape[-1]))
    return out


def norm_silu_to_points(
    x: Tensor, gamma: Tensor, anchors: Tensor, slots: Tensor, dtype: torch.dtype
) -> Tensor:
    """`add_norm_silu_pad` of [B, T, H, W, C] `x`, at Winograd's points: [5, B * T / 3, H, W, C]."""
    clips, triples = len(x), x.shape[1] // 3
    if has_kernels(x.device):
        out = x.new_empty(5, clips * triples, *x.shape[2:], dtype=dtype)
        arguments = x, gamma, anchors, slots, out
        _launch("norm_silu_to_points", x[0, 0], arguments, matrices=clips, TRIPLES=triples)
        return out
    padded = add_norm_silu_pad(x.float(), None, None, gamma.float(), anchors, slots, False)
    windows = padded.unfold(1, 5, 3).flatten(0, 1)  # [B * T / 3, H, W, C, 5]
    return torch.tensordot(padded.new_tensor(TO_POINTS), windows, ([1], [4])).to(dtype)


def frames_from_points(
    points: Sequence[Tensor], scales: Tensor, bias: Tensor, skip: Tensor | None
) -> Tensor:
    """From five of [N, H, W, C], their [3N, H, W, C] frames `* scales + bias + skip`."""
    triples, *picture = points[0].shape
    if has_kernels(bias.device):
        out = bias.new_empty(3 * triples, *picture)
        _launch("frames_from_points", out[0], (tuple(points), scales, bias, skip, out), triples)
        return out
    frames = torch.tensordot(scales.new_tensor(FROM_POINTS), torch.stack([*points]).float(), 1)
    frames = frames.transpose(0, 1).flatten(0, 1) * scales + bias
    return (frames if skip is None else frames + skip.view_as(frames)).to(bias.dtype)


def join_corners(corners: Tensor, bias: Tensor, entry: Tensor) -> Tensor:
    """[N, H + 1, W + 1, 2, 2, C] to [N, 2H, 2W, C], where (y, x) of a cell lies y down and x right.

    It adds the bias, and [N / k, H, W, C] `entry` to k pictures in a row. An `entry` of 2C channels
    gives the even ones to even rows, and the odd ones to odd rows.
    """
    pictures, channels, (height, width) = len(corners), len(bias), entry.shape[1:3]
    out, repeats = entry.new_empty(pictures, height, 2, width, 2, channels), pictures // len(entry)
    if has_kernels(entry.device):
        _launch(
            "join_corners", out[0], (corners, bias, entry, out, width, repeats),
            matrices=pictures, SPREAD=entry.shape[3] // channels,
        )  # fmt: skip
    else:
        spread = entry.repeat_interleave(repeats, dim=0).unflatten(3, (channels, -1))
        for y, x in product((0, 1), repeat=2):
            corner = corners[:, y : y + height, x : x + width, y, x]
            out[:, :, y, :, x] = corner + bias + spread[..., -y]
    return out.view(pictures, 2 * height, 2 * width, channels)


def to_fp8(x: Tensor, gelu: bool = False) -> tuple[Tensor, Tensor]:
    """[M, D] `x`, or its tanh GELU, as fp8 values and the [M, 1] scales that restore them."""
    if has_kernels(x.device):
        out, scales = torch.empty_like(x, dtype=FP8), x.new_empty(len(x), 1, dtype=torch.float32)
        _launch("to_fp8", x, (x, out, scales), GELU=gelu, LARGEST=LARGEST_FP8)
        return out, scales
    values = F.gelu(x.float(), approximate="tanh") if gelu else x.float()
    scales = values.abs().amax(dim=1, keepdim=True).clamp(min=1e-12) / LARGEST_FP8
    return (values / scales).to(FP8), scales


def _launch(
    name: str, matrix: Tensor, arguments: tuple[Any, ...], matrices: int = 1, **constants: Any
) -> None:
    """Covers the rows of so many matrices like `matrix`, whose last axis is its columns."""
    from oneiro.backend import kernels

    width = matrix.shape[-1]
    rows, columns = matrix.numel() // width, 1 << (width - 1).bit_length()
    tile_rows = max(1, SMALLEST_TILE // columns)
    warps = min(16, tile_rows * columns // ELEMENTS_PER_WARP)
    getattr(kernels, name)[(-(-rows // tile_rows), matrices)](
        *arguments, rows, **constants, WIDTH=width, ROWS=tile_rows, COLUMNS=columns, num_warps=warps
    )
