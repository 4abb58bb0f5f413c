"""The summation orders, at every width that matters and in fp32, where a wrong order cannot hide."""

import pytest
import torch
import triton
import triton.language as tl
import written_orders
from support import BF16, DEVICE, FP16, FP32, GPU, KINDS, WIDTHS, affine, check, rand, tensor

from fusenorm import Norm
from fusenorm.eager.orders import order_of
from fusenorm.kernels import orders

FEW = range(1, 18) if GPU else (1, 2, 5, 8, 16)


@triton.jit
def sums_kernel(x, means, totals, order: tl.constexpr, size: tl.constexpr):
    state = orders.begin(1, order)
    for start in range(0, order.width, size):
        columns = start + tl.arange(0, size)[None, :]
        values = tl.load(x + tl.program_id(0) * order.width + columns, columns < order.width)
        state = orders.absorb(state, values, start, True, order)
    mean, total = orders.conclude(state, order)
    tl.store(means + tl.program_id(0) + tl.arange(0, 1), mean)
    tl.store(totals + tl.program_id(0) + tl.arange(0, 1), total)


@pytest.mark.parametrize("width", [4, 20, 164, 328, *WIDTHS])
@pytest.mark.parametrize("kind", KINDS)
def test_sums_equal_the_written_down_orders(kind, width):
    for rows in (1, 2, 5, 8, 16) if kind == "rms_unfused" else (4,):
        x, order = rand(rows, width, dtype=FP32), order_of(kind, width, rows)
        means, totals = torch.empty(2, rows, device=DEVICE)
        sums_kernel[(rows,)](x, means, totals, order, 2 * order.step, num_warps=2, enable_fp_fusion=False)
        x, means, totals = (t.cpu().numpy() for t in (x, means, totals))
        if kind == "layer":
            assert [means.tolist(), totals.tolist()] == [a.tolist() for a in written_orders.layer_sums(x)]
        elif kind == "rms":
            assert totals.tolist() == written_orders.rms_sum(x).tolist()
        else:
            factor = written_orders.f32(rows) / written_orders.f32(rows * width)
            assert (totals * factor).tolist() == written_orders.mean(x * x).tolist()


@pytest.mark.parametrize("dtype", [FP32, BF16, FP16] if GPU else [FP32], ids=str)
@pytest.mark.parametrize("width", WIDTHS)
@pytest.mark.parametrize("kind", KINDS)
def test_every_width_and_row_count(kind, width, dtype):
    norm, tables = affine(kind, width, dtype), rand(3, width, dtype=dtype)
    for rows in [*FEW, 4099] if GPU else FEW if kind == "rms_unfused" else (3,):
        residual, x = rand(2, rows, width, dtype=dtype)
        check("add_norm_modulate", residual, x, norm, gate=tables[0], scale=tables[1], shift=tables[2])


@pytest.mark.parametrize("width", [4, 8, 12, 100, 164, 260, 516, 8164, 20992, 65536, 70004])
@pytest.mark.parametrize("kind", KINDS)
def test_narrow_awkward_and_very_wide_rows(kind, width):
    for rows in (1, 259) if GPU else (1,):
        check("norm_modulate", rand(rows, width, dtype=FP32), affine(kind, width, FP32))


@pytest.mark.parametrize("width", [1, 2, 3, 7, 33, 65, 127])
def test_the_written_out_order_takes_any_narrow_width(width):
    for rows in (1, 5, 40):
        check("norm_modulate", rand(rows, width, dtype=FP32), affine("rms_unfused", width, FP32))


@pytest.mark.parametrize("dtype", [FP32, BF16], ids=str)
@pytest.mark.parametrize("width", [72, 1536])
@pytest.mark.parametrize("kind", KINDS)
def test_special_values(kind, width, dtype):
    x = rand(11, width, dtype=FP32)
    x[0, 5], x[1, 0], x[2], x[3], x[4], x[5, -1] = torch.nan, torch.inf, 0.0, -0.0, 1e18, 1e30
    x[6] *= 1e-40  # subnormal values
    x[7] *= 1e-20  # a subnormal variance
    x[8] *= 1e20  # squares that overflow
    x[9, ::3] = -0.0
    for eps in (0.0, 1e-6):
        check("norm_modulate", x.to(dtype), Norm(kind, eps=eps), scale=rand(width, dtype=dtype))


def test_known_values():
    layer = check("norm_modulate", tensor([1, 2, 3]), Norm("layer", eps=0), path="split")
    assert layer.tolist() == pytest.approx([-1.2247, 0, 1.2247], abs=1e-4)
    squares = check("norm_modulate", tensor([300, 400], FP16), Norm("rms_unfused", eps=0))
    assert squares.tolist() == pytest.approx([0.8486, 1.1318], abs=1e-4)
    strided = check("norm_modulate", tensor([3, 4]), Norm("rms_unfused", tensor([1, 9, 2, 9])[::2], eps=0))
    assert strided.tolist() == pytest.approx([0.8485, 2.2627], abs=1e-4)
    mixed = check("norm_modulate", tensor([1, 1], BF16), Norm("rms_unfused", tensor([2, 3]), eps=0))
    assert (mixed.tolist(), mixed.dtype) == ([2, 3], BF16)
    for rounding, first in (("eager", 0.447265625), ("once", 0.44921875)):
        residual, x = tensor([2**-8, 0], BF16), tensor([1, 3], BF16)
        y, _ = check("add_norm_modulate", residual, x, Norm("rms_unfused", eps=0), rounding=rounding)
        assert y[0].item() == first
    zero = tensor([0.0])
    assert check("norm_modulate", tensor([1.0]), None, scale=zero, shift=zero, scale_offset=0).item() == 0
