"""Each Triton kernel gives what the PyTorch code beside it gives. A CPU interprets them."""

import pytest
import torch

from oneiro.backend import fused

pytest.importorskip("triton", reason="needs Triton")

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
WIDTHS = [12, 64, 160]


def both_ways(monkeypatch, compute):
    """`compute` gets a source of random tensors, and returns all that it wrote."""
    results = []
    for kernels in (True, False):
        monkeypatch.setattr(fused, "has_kernels", lambda _, kernels=kernels: kernels)
        torch.manual_seed(0)
        results.append(compute(lambda *shape: torch.randn(shape).to(DEVICE)))
    return results


@pytest.mark.parametrize("width", WIDTHS)
@pytest.mark.parametrize("kind", ["first", "gated", "ungated"])
def test_add_layer_norm(monkeypatch, width, kind):
    def compute(draw):
        x, change = draw(3, 4, 5, width) + 3, draw(3, 4, 5, width)
        gate, scale, shift = draw(3, 4, 3, 1, width).unbind(2)
        parts = {
            "first": (None, None, scale, shift),
            "gated": (change, gate, draw(width), draw(width)),
            "ungated": (change, None, scale, shift),
        }
        return x, fused.add_layer_norm(x, *parts[kind], 1e-6)

    torch.testing.assert_close(*both_ways(monkeypatch, compute), atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize(("width", "head"), [(12, 6), (64, 32), (160, 16), (64, None)])
def test_rms_norm_turn_leaves_its_neighbours_alone(monkeypatch, width, head):
    def compute(draw):
        before, x, after = draw(3, 7, 3 * width).chunk(3, dim=2)
        turns = head and torch.exp(1j * draw(7, head // 2))
        return before, after, fused.rms_norm_turn(x, draw(width), turns, 1e-6)

    torch.testing.assert_close(*both_ways(monkeypatch, compute), atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize("width", WIDTHS)
@pytest.mark.parametrize("parts", [0, 1, 2])
def test_add_norm_silu_pad(monkeypatch, width, parts):
    def compute(draw):
        x, skip, anchors = draw(3, 2, 3, 5, width), draw(3, 2, 3, 5, width), draw(4, 3, 5, width)
        x[0, 0, 0, 0] = 0
        added = (draw(width) if parts else None, skip if parts == 2 else None)
        slots = torch.tensor([3, 0, 3], device=DEVICE)
        return x, fused.add_norm_silu_pad(x, *added, draw(width), anchors, slots, keep_sum=True)

    torch.testing.assert_close(*both_ways(monkeypatch, compute), atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize("width", WIDTHS)
@pytest.mark.parametrize("frames", [3, 12])
def test_norm_silu_to_points(monkeypatch, width, frames):
    def compute(draw):
        x, anchors = draw(3, frames, 3, 5, width), draw(4, 3, 5, width)
        x[0, 0, 0, 0] = 0
        slots = torch.tensor([3, 0, 3], device=DEVICE)
        return x, fused.norm_silu_to_points(x, draw(width), anchors, slots, torch.float32)

    torch.testing.assert_close(*both_ways(monkeypatch, compute), atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize("width", WIDTHS)
@pytest.mark.parametrize("skips", [False, True])
def test_frames_from_points(monkeypatch, width, skips):
    def compute(draw):
        points, skip = [draw(4, 3, 5, width) for _ in range(5)], draw(2, 6, 3, 5, width)
        return fused.frames_from_points(points, draw(width), draw(width), skip if skips else None)

    torch.testing.assert_close(*both_ways(monkeypatch, compute), atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize("width", WIDTHS)
@pytest.mark.parametrize(("repeats", "spread"), [(2, 1), (1, 2)])
def test_join_corners(monkeypatch, width, repeats, spread):
    def compute(draw):
        entry = draw(4 // repeats, 3, 5, spread * width)
        return fused.join_corners(draw(4, 4, 6, 2, 2, width), draw(width), entry)

    torch.testing.assert_close(*both_ways(monkeypatch, compute))


@pytest.mark.filterwarnings("ignore:overflow")
@pytest.mark.parametrize("gelu", [False, True])
def test_to_fp8(monkeypatch, gelu):
    if DEVICE.type == "cpu":  # The interpreter rounds to fp8 wrongly, so it stops short of that.
        monkeypatch.setattr(fused, "FP8", torch.float32)

    def compute(draw):
        x = draw(9, 48) * draw(9, 1).mul(3).exp()
        x[0] = 0
        values, scales = fused.to_fp8(x, gelu)
        return values.float(), scales

    ours, expected = both_ways(monkeypatch, compute)
    torch.testing.assert_close(ours[1], expected[1], atol=0, rtol=1e-3)
    assert (ours[0] - expected[0]).norm() < 0.01 * expected[0].norm()
