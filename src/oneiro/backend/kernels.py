"""Triton kernels. `fused.py` says what each computes, and checks and launches them.

A program holds whole rows of a matrix and computes in fp32. No kernel is specialised on the
number of rows, so a batch that shrinks compiles nothing.
"""

import triton
import triton.language as tl


@triton.jit
def _tile(rows: int, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tuple:
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, COLUMNS)[None, :]
    return row, column, (row < rows) & (column < WIDTH)


@triton.jit
def _read(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.load(pointers, mask, other=0.0).to(tl.float32)


@triton.jit
def _norm_silu(value: tl.tensor, gamma: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    value *= tl.rsqrt(tl.maximum(tl.sum(value * value, 1)[:, None], 1e-24) / WIDTH) * gamma
    return value * tl.sigmoid(value)


@triton.jit(do_not_specialize=["rows"])
def add_layer_norm(
    x: tl.tensor,
    change: tl.tensor,
    gate: tl.tensor,
    scale: tl.tensor,
    shift: tl.tensor,
    out: tl.tensor,
    gate_stride: int,
    scale_stride: int,
    rows: int,
    TOKENS: tl.constexpr,
    SCALE_OFFSET: tl.constexpr,
    EPSILON: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row, column, inside = _tile(rows, WIDTH, ROWS, COLUMNS)
    place, frame = row * WIDTH + column, row // TOKENS
    value = _read(x + place, inside)
    if change is not None:
        step = _read(change + place, inside)
        if gate is not None:
            step *= _read(gate + frame * gate_stride + column, inside)
        value += step
        tl.store(x + place, value, inside)
    centred = tl.where(inside, value - tl.sum(value, 1)[:, None] / WIDTH, 0.0)
    normed = centred * tl.rsqrt(tl.sum(centred * centred, 1)[:, None] / WIDTH + EPSILON)
    control = frame * scale_stride + column
    normed *= SCALE_OFFSET + _read(scale + control, inside)
    tl.store(out + place, normed + _read(shift + control, inside), inside)


@triton.jit(do_not_specialize=["rows"])
def rms_norm_turn(
    x: tl.tensor,
    weight: tl.tensor,
    turns: tl.tensor,
    row_stride: int,
    rows: int,
    TOKENS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    EPSILON: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row, column, inside = _tile(rows, WIDTH, ROWS, COLUMNS)
    value = _read(x + row * row_stride + column, inside)
    value *= tl.rsqrt(tl.sum(value * value, 1)[:, None] / WIDTH + EPSILON)
    value *= _read(weight + column, column < WIDTH)
    if turns is not None:
        turn = _read(turns + row % TOKENS * HEAD_SIZE + column % HEAD_SIZE, inside)
        cos, sin = tl.split(tl.reshape(turn, (ROWS, COLUMNS // 2, 2)))
        real, imaginary = tl.split(tl.reshape(value, (ROWS, COLUMNS // 2, 2)))
        turned = tl.join(real * cos - imaginary * sin, real * sin + imaginary * cos)
        value = tl.reshape(turned, (ROWS, COLUMNS))
    tl.store(x + row * row_stride + column, value, inside)


@triton.jit(do_not_specialize=["rows", "frames"])
def add_norm_silu_pad(
    x: tl.tensor,
    bias: tl.tensor,
    skip: tl.tensor,
    gamma: tl.tensor,
    anchors: tl.tensor,
    slots: tl.tensor,
    out: tl.tensor,
    frames: int,
    rows: int,
    KEEP_SUM: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    pixel, column, inside = _tile(rows, WIDTH, ROWS, COLUMNS)
    picture, cell, size = tl.program_id(1), pixel * WIDTH + column, tl.cast(rows, tl.int64) * WIDTH
    clip, frame = picture // (2 + frames), picture % (2 + frames)
    channel = tl.broadcast_to(column, (ROWS, COLUMNS))
    if frame < 2:
        value = _read(anchors + tl.load(slots + clip) * size + cell, inside & (frame == 1))
    else:
        place = (picture - 2 * (clip + 1)) * size + cell
        value = _read(x + place, inside)
        if bias is not None:
            value += _read(bias + channel, inside)
        if skip is not None:
            value += _read(skip + place, inside)
        if KEEP_SUM:
            tl.store(x + place, value, inside)
        value = _norm_silu(value, _read(gamma + channel, inside), WIDTH)
    tl.store(out + picture * size + cell, value, inside)


@triton.jit(do_not_specialize=["rows"])
def norm_silu_to_points(
    x: tl.tensor,
    gamma: tl.tensor,
    anchors: tl.tensor,
    slots: tl.tensor,
    out: tl.tensor,
    rows: int,
    TRIPLES: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    pixel, column, inside = _tile(rows, WIDTH, ROWS, COLUMNS)
    clip, cell, size = tl.program_id(1), pixel * WIDTH + column, tl.cast(rows, tl.int64) * WIDTH
    point = tl.num_programs(1) * TRIPLES * size
    gain = _read(gamma + tl.broadcast_to(column, (ROWS, COLUMNS)), inside)
    # a to e are five frames in a row, of which the next triple needs the last two again.
    b = _read(anchors + tl.load(slots + clip) * size + cell, inside)
    a = tl.zeros_like(b)
    for triple in tl.static_range(TRIPLES):
        source = x + 3 * (clip * TRIPLES + triple) * size + cell
        c = _norm_silu(_read(source, inside), gain, WIDTH)
        d = _norm_silu(_read(source + size, inside), gain, WIDTH)
        e = _norm_silu(_read(source + 2 * size, inside), gain, WIDTH)
        target = out + (clip * TRIPLES + triple) * size + cell
        tl.store(target, 2 * a - b - 2 * c + d, inside)
        tl.store(target + point, d - 2 * b - c, inside)
        tl.store(target + 2 * point, 2 * b - 3 * c + d, inside)
        tl.store(target + 3 * point, d - b, inside)
        tl.store(target + 4 * point, 2 * b - c - 2 * d + e, inside)
        a, b = d, e


@triton.jit(do_not_specialize=["rows"])
def frames_from_points(
    points: tl.tuple,
    scales: tl.tensor,
    bias: tl.tensor,
    skip: tl.tensor,
    out: tl.tensor,
    rows: int,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    pixel, column, inside = _tile(rows, WIDTH, ROWS, COLUMNS)
    triple, cell, size = tl.program_id(1), pixel * WIDTH + column, tl.cast(rows, tl.int64) * WIDTH
    channel, source = tl.broadcast_to(column, (ROWS, COLUMNS)), triple * size + cell
    scale, shift = _read(scales + channel, inside), _read(bias + channel, inside)
    a, b = _read(points[0] + source, inside), _read(points[1] + source, inside)
    c, d = _read(points[2] + source, inside), _read(points[3] + source, inside)
    frames = a + b + c + d, b - c + 2 * d, b + c + 4 * d + _read(points[4] + source, inside)
    for frame in tl.static_range(3):
        place, value = (3 * triple + frame) * size + cell, frames[frame] * scale + shift
        if skip is not None:
            value += _read(skip + place, inside)
        tl.store(out + place, value, inside)


@triton.jit(do_not_specialize=["rows", "columns", "repeats"])
def join_corners(
    corners: tl.tensor,
    bias: tl.tensor,
    entry: tl.tensor,
    out: tl.tensor,
    columns: int,
    repeats: int,
    rows: int,
    SPREAD: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    pixel, channel, inside = _tile(rows, WIDTH, ROWS, COLUMNS)
    picture, cells = tl.program_id(1).to(tl.int64), rows // 4
    y, x = pixel.to(tl.int32) // (2 * columns), pixel.to(tl.int32) % (2 * columns)
    cell = (picture * (cells // columns + 1) + (y + 1) // 2) * (columns + 1) + (x + 1) // 2
    value = _read(corners + (4 * cell + 2 * (y % 2) + x % 2) * WIDTH + channel, inside)
    value += _read(bias + tl.broadcast_to(channel, (ROWS, COLUMNS)), inside)
    source = (picture // repeats * cells + y // 2 * columns + x // 2) * WIDTH * SPREAD
    wide = tl.arange(0, COLUMNS * SPREAD)[None, :]
    spread = _read(entry + source + wide, (pixel < rows) & (wide < WIDTH * SPREAD))
    if SPREAD == 2:
        even, odd = tl.split(tl.reshape(spread, (ROWS, COLUMNS, 2)))
        spread = tl.where(y % 2 == 0, even, odd)
    tl.store(out + (picture * rows + pixel) * WIDTH + channel, value + spread, inside)


@triton.jit(do_not_specialize=["rows"])
def to_fp8(
    x: tl.tensor,
    out: tl.tensor,
    scales: tl.tensor,
    rows: int,
    GELU: tl.constexpr,
    LARGEST: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row, column, inside = _tile(rows, WIDTH, ROWS, COLUMNS)
    value = _read(x + row * WIDTH + column, inside)
    if GELU:  # The tanh form, since (1 + tanh(u)) / 2 is sigmoid(2u).
        value *= tl.sigmoid(1.5957691216 * (value + 0.044715 * value * value * value))
    scale = tl.maximum(tl.max(tl.abs(value), 1)[:, None], 1e-12) / LARGEST
    tl.store(scales + row, scale, row < rows)
    tl.store(out + row * WIDTH + column, (value * (1 / scale)).to(out.dtype.element_ty), inside)
