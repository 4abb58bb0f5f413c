"""`fusenorm.compat.wangp` against its contract."""

import itertools
import math
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from support import (
    BF16,
    DEVICE,
    DTYPES,
    FP16,
    FP32,
    GPU,
    TOKENS,
    assert_same_bits,
    check_contract,
    cuda_arithmetic,
    rand,
    tensor,
)
from torch import nn

import fusenorm
from fusenorm.bench import contracts
from fusenorm.compat.wangp import mean_square_scale_, norm_modulate, rms_rope_, scale_shift, split_rope, square_div_
from fusenorm.dispatch import core

N, D = 1031 if GPU else 9, 192


class WrittenOut(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.eps = nn.Parameter(rand(D), requires_grad=False), 1e-6

    def forward(self, x):
        return self.weight * (x * torch.rsqrt(x.float().pow(2).mean(-1, keepdim=True) + self.eps)).to(x.dtype)


def rms_module():
    return nn.RMSNorm(D, 1e-6, device=DEVICE, dtype=BF16).requires_grad_(False)


def fused_norms():
    """How many of the plans made so far have a norm in their kernel."""
    return sum(key[0][1] is not None for key in core._plans)


@pytest.mark.parametrize(
    ("segments", "launches"),
    [
        ([(0, 2, 2), (2, 2, 0), (2, N, 1)], 1),
        ([(5, 7, -1), (1, 3, 0), (8, 4, 1)], 1),
        ([(0, 5, 0), (3, N, 1), (4, 6, 2)], 3),
        ([], 1),
    ],
    ids=["covering", "gaps", "overlaps", "none"],
)
@pytest.mark.parametrize("tables", [BF16, FP32], ids=str)
def test_segments(segments, launches, tables):
    x = rand(N, D)
    x[0, :4] = -0.0
    check_contract(norm_modulate, x, rms_module(), *rand(2, 3, D, dtype=tables), segments, launches=launches)


def test_which_norms_are_fused(fresh):
    x, (shift, scale), segments = rand(N, D), rand(2, 3, D), [(0, N, 1)]
    hooked = rms_module()
    hooked.register_forward_hook(lambda module, inputs, y: 2 * y)
    for norm in (torch.tanh, nn.Identity(), hooked):
        check_contract(norm_modulate, x, norm, shift, scale, segments)
    assert fused_norms() == 0
    written = WrittenOut()
    for count, norm in enumerate((rms_module(), nn.LayerNorm(D, elementwise_affine=False), written), 1):
        check_contract(norm_modulate, x, norm, shift, scale, segments)
        assert fused_norms() == count
    written.eps, written.weight = 0.5, nn.Parameter(rand(D), requires_grad=False)
    check_contract(norm_modulate, x, written, shift, scale, segments)
    assert fused_norms() == 4


@pytest.mark.parametrize(
    ("segment", "message"),
    [
        ((0, N + 1, 0), "outside x of shape"),
        ((2, -1, 0), "outside x"),
        ((0, 2, 3), "have 3 rows"),
        ((0, 2), "three integers"),
    ],
)
def test_bad_segments(segment, message):
    with pytest.raises((TypeError, ValueError), match=f"segments .*{message}"):
        norm_modulate(rand(N, D), rms_module(), rand(3, D), rand(3, D), [segment])


def angles(*shape, dtype=BF16):
    turn = torch.rand(shape, device=DEVICE) * 2 * math.pi
    return torch.stack([turn.cos(), turn.sin()], -1).to(dtype)


@pytest.mark.parametrize(
    ("size", "pairs", "batch", "dtype"), [(128, 48, 1, BF16), (128, 64, 2, FP32), (72, 20, 1, FP32), (80, 1, 2, BF16)]
)
def test_rms_rope_in_a_packed_qkv(size, pairs, batch, dtype):
    qkv = rand(2, TOKENS, 3, 5, size)
    before, version, k = qkv.clone(), qkv._version, qkv[:, :, 1]
    assert check_contract(rms_rope_, k, rand(size), angles(batch, TOKENS + 2, 1, pairs, dtype=dtype), 1e-6) is k
    assert torch.equal(qkv[:, :, ::2], before[:, :, ::2])
    assert qkv._version > version


def test_rms_rope_is_no_further_from_fp64_than_eager():
    def chain(x, weight, rope):
        a, b = F.rms_norm(x, (128,), weight, 1e-6).chunk(2, -1)
        cos, sin = rope.unbind(-1)
        return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)

    given = rand(1, TOKENS, 8, 128), rand(128), angles(1, TOKENS, 1, 64)
    exact, eager = chain(*(t.double() for t in given)), chain(*given)
    assert (check_contract(rms_rope_, *given, 1e-6) - exact).norm() < (eager - exact).norm()


def test_a_rope_table_that_is_too_short_writes_nothing():
    x = rand(1, 5, 2, 8)
    before = x.clone()
    with pytest.raises(ValueError, match=r"rope has shape \[1, 4, 1, 4, 2\], but x of shape \[1, 5, 2, 8\]"):
        rms_rope_(x, rand(8), angles(1, 4, 1, 4), 1e-6)
    assert torch.equal(x, before)


@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize("frames", [1, 3, 6])
def test_scale_shift(frames, in_place):
    x = rand(2, 6, D + 8)[..., 8:]
    before, version = x.clone(), x._version
    y = check_contract(scale_shift, x, rand(2, frames, 6, D)[:, :, 1], rand(2, D, frames, dtype=FP32).mT, in_place)
    assert (y is x, x._version > version, torch.equal(x, before)) == (in_place, in_place, not in_place)


def test_frames_must_divide_the_length():
    with pytest.raises(ValueError, match=r"scale of shape \[1, 2, 8\] .* x of shape \[1, 5, 8\]"):
        scale_shift(rand(1, 5, 8), rand(1, 2, 8), rand(1, 2, 8), True)
    with pytest.raises(ValueError, match="scale_shift: x overlaps itself"):
        scale_shift(rand(8).expand(1, 4, 8), rand(1, 2, 8), rand(1, 2, 8), True)
    assert scale_shift(*rand(3, 2, 0, 8), False).shape == (2, 0, 8)


def test_under_torch_compile():
    modulate, shift = (torch.compile(f, fullgraph=True, backend="eager") for f in (norm_modulate, scale_shift))
    given = rand(N, D), rms_module(), rand(3, D), rand(3, D), [(1, 4, 2)]
    with fusenorm.trace() as calls:
        assert_same_bits(modulate(*given), contracts.norm_modulate(*given))
        for frames in (2, 3):
            given = rand(2, 6, D), *rand(2, 2, frames, D), False
            assert_same_bits(shift(*given), contracts.scale_shift(*given))
    assert [call.path for call in calls] == ["kernel"] * 3


def compact(grid, axes, heads, size, pad, dtype=BF16):
    """A cache and a layout whose tables are just wide enough."""
    pairs = heads * size // 2 - pad
    tables = [angles(grid[axis], len(range(a, pairs, len(axes))), dtype=dtype) for a, axis in enumerate(axes)]
    cos, sin = ([t[..., part].contiguous() for t in tables] for part in (0, 1))
    cache = SimpleNamespace(num_attention_heads=heads, pad_size=pad, use_fp32_freqs=dtype == FP32, rope_axes=axes)
    return cache, SimpleNamespace(grid_sizes=grid, axis_cos=cos, axis_sin=sin)


GRIDS = [
    pytest.param((2, 2, 3), (0, 1, 2), 4, 128, 1, marks=pytest.mark.whole_matrix),
    ((1, 2, 2), (0, 1, 2), 4, 128, 1),
    ((2, 2, 2), (2, 0, 1), 5, 24, 6),
    ((2, 3), (1, 0), 3, 16, 10),
    ((5,), (0,), 2, 64, 0),
    ((2, 1, 2), (0,), 7, 2, 1),
]


@pytest.mark.parametrize("dtype", [BF16, FP32], ids=str)
@pytest.mark.parametrize(("grid", "axes", "heads", "size", "pad"), GRIDS, ids=str)
def test_split_rope(grid, axes, heads, size, pad, dtype, monkeypatch):
    x, tables = rand(2, math.prod(grid), heads * size), compact(grid, axes, heads, size, pad, dtype)
    version = x._version
    assert check_contract(split_rope, x, *tables) is x
    assert x._version > version
    before = x.clone()
    check_contract(split_rope, x[..., size:], *tables, head_start=1, dim_head=size)
    assert torch.equal(x[..., :size], before[..., :size])
    monkeypatch.setenv("FUSENORM_DISABLE", "1")
    check_contract(split_rope, x[..., size:], *tables, head_start=1, dim_head=size, path="torch")


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_split_rope_at_ltx2s_width(dtype):
    check_contract(split_rope, rand(2, 1560, 4096, dtype=dtype), *compact((3, 20, 26), (0, 1, 2), 32, 128, 2, dtype))


def test_split_rope_pair_by_pair():
    """Quarter turns and half turns are exact, so each pair can be checked with Python's numbers."""
    grid, axes, heads, half, pad = (2, 3), (1, 0), 3, 4, 2
    cache, layout = compact(grid, axes, heads, 2 * half, pad)
    turns = [torch.randint(1, 4, t.shape).tolist() for t in layout.axis_cos]
    layout.axis_cos = [tensor([[(1j**n).real for n in row] for row in table], BF16) for table in turns]
    layout.axis_sin = [tensor([[(1j**n).imag for n in row] for row in table], BF16) for table in turns]
    x = rand(1, 6, heads * 2 * half)
    before, after = x.view(6, heads, 2, half).tolist(), check_contract(split_rope, x, cache, layout)
    after = after.view(6, heads, 2, half).tolist()
    for t, h, j in itertools.product(range(6), range(heads), range(half)):
        z, f = complex(before[t][h][0][j], before[t][h][1][j]), h * half + j
        if f >= pad and not (h % 2 == 0 and j < pad):
            column, a = divmod(f - pad, 2)
            z *= 1j ** turns[a][divmod(t, 3)[axes[a]]][column]
        assert complex(after[t][h][0][j], after[t][h][1][j]) == z


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda cache, layout: setattr(layout, "grid_sizes", (2, 2)), "grid_sizes"),
        (lambda cache, layout: setattr(cache, "rope_axes", (0, 2)), "rope_axes"),
        (lambda cache, layout: setattr(cache, "rope_axes", None), "rope_axes must be a sequence"),
        (lambda cache, layout: setattr(cache, "num_attention_heads", 5), "dim_head is 6"),
        (lambda cache, layout: layout.axis_sin.pop(), "a table for each"),
        (lambda cache, layout: layout.axis_sin.append(layout.axis_sin.pop()[:, 1:]), r"axis_sin\[1\] has shape"),
        (
            lambda cache, layout: layout.axis_cos.append(layout.axis_cos.pop().float()),
            r"axis_cos\[1\] is torch.float32",
        ),
    ],
)
def test_split_rope_names_what_does_not_fit(spoil, message):
    x, tables = rand(1, 6, 32), compact((2, 3), (0, 1), 2, 16, 2)
    before = x.clone()
    spoil(*tables)
    with pytest.raises((TypeError, ValueError), match=message):
        split_rope(x, *tables)
    assert torch.equal(x, before)


@pytest.mark.parametrize("function", [rms_rope_, scale_shift, split_rope], ids=lambda function: function.__name__)
def test_in_place_functions_keep_gradients(function):

    x, *others = {
        rms_rope_: (rand(1, 6, 2, 16, dtype=FP32), rand(16, dtype=FP32), angles(1, 6, 1, 8), 1e-6),
        scale_shift: (rand(1, 6, 32, dtype=FP32), *rand(2, 1, 2, 32), True),
        split_rope: (rand(1, 6, 32, dtype=FP32), *compact((2, 3), (0, 1), 2, 16, 2)),
    }[function]
    x.requires_grad_()
    with cuda_arithmetic(), fusenorm.trace() as calls:
        function(y := x * 1, *others)
    assert calls[0].path == ("torch" if function is split_rope else "kernel")
    with cuda_arithmetic(), torch.no_grad():
        step = 0.01 * rand(*x.shape, dtype=FP32)
        ends = [getattr(contracts, function.__name__)(x + sign * step, *others) for sign in (1, 0, -1)]
    assert_same_bits(y.detach(), ends[1])
    (x_grad,) = torch.autograd.grad(y, x, weights := rand(*x.shape, dtype=FP32))
    torch.testing.assert_close((x_grad * step).sum(), (weights * (ends[0] - ends[2])).sum() / 2, rtol=0.02, atol=1e-3)


def assert_fused(function, want, launches=1):
    with cuda_arithmetic(), fusenorm.trace() as calls:
        expected = want()
        assert_same_bits(function(), expected)
    assert [call.path for call in calls] == ["kernel"] * launches


@pytest.mark.parametrize(
    ("dtype", "segments", "launches"), [(FP32, [(1, 4, 2)], 1), (FP32, [], 1), (FP16, [(0, 2, 0), (3, N, 1)], 2)]
)
def test_a_modulation_in_another_dtype(dtype, segments, launches):
    x, norm, (shift, scale) = rand(N, D), rms_module(), rand(2, 3, D, dtype=FP32)
    assert_fused(
        lambda: norm_modulate(x, norm, shift, scale, segments, dtype),
        lambda: contracts.norm_modulate(norm(x).to(dtype), lambda y: y, shift, scale, segments),
        launches,
    )


def rotated(y, rope, interleaved):
    pairs = rope.shape[-2]
    first, second = (
        (slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2)) if interleaved else (slice(pairs), slice(pairs, 2 * pairs))
    )
    (cos, sin), a, b, y = rope.float().unbind(-1), y[..., first], y[..., second], y.clone()
    y[..., first], y[..., second] = a * cos - b * sin, b * cos + a * sin
    return y


@pytest.mark.parametrize("per_head", [False, True])
@pytest.mark.parametrize("form", ["halves", "interleaved", "rope first", "no rope"])
def test_each_form_of_rms_rope(form, per_head):
    x, interleaved = rand(2, TOKENS, 2, 3, 16)[:, :, 1], form != "halves"
    weight = rand(3, 16, dtype=FP32) if per_head else rand(16)
    rope = None if form == "no rope" else angles(1, TOKENS, 3 if per_head else 1, 6)

    def want():
        y = rotated(x.float(), rope, interleaved) if form == "rope first" else x.float()
        y = (F.rms_norm(y, (16,), None, 1e-6) * weight).to(BF16)
        return rotated(y.float(), rope, interleaved).to(BF16) if form in ("halves", "interleaved") else y

    def in_place():
        assert rms_rope_(x, weight, rope, 1e-6, interleaved=interleaved, rope_first=form == "rope first") is x
        return x

    assert_fused(in_place, want, 1 + (form == "rope first" or (per_head and rope is not None)))


@pytest.mark.parametrize(("token0", "turn", "length"), [(0, None, 5), (7, None, 5), (1, 2, 4)])
def test_split_rope_on_a_run_of_the_tokens(token0, turn, length):
    x, tables = rand(2, 12, 4 * 24), compact((3, 2, 2), (2, 0, 1), 4, 24, 2)
    start, counter = token0 + 3 * (turn or 0), turn and torch.tensor([turn], dtype=torch.int32, device=DEVICE)
    assert_fused(
        lambda: split_rope(x[:, start : start + length], *tables, 0, None, token0, counter, 3),
        lambda: contracts.split_rope(x.clone(), *tables)[:, start : start + length],
    )
    with pytest.raises(ValueError, match="from token0=9 on"):
        split_rope(x[:, :length], *tables, token0=9)


@pytest.mark.parametrize(("dtype", "weights"), [(BF16, BF16), (FP16, FP32)], ids=str)
def test_a_norm_from_mean_squares_that_were_found_before(dtype, weights):
    whole, weight = rand(2, TOKENS, 2 * D, dtype=dtype), rand(D, dtype=weights)
    norms, rows, rest = whole.float().norm(dim=-1, keepdim=True), whole[..., D:], whole[..., :D].clone()
    want = norms * norms / (2 * D)
    assert_same_bits(squares := square_div_(norms, 2 * D), want)
    assert squares is norms

    def eager(rows):
        return rows.clone().mul_((squares + 1e-6).rsqrt()).mul_(weight)

    assert_fused(lambda: mean_square_scale_(rows, squares, 1e-6, weight), lambda: eager(rows))
    assert torch.equal(whole[..., :D], rest)
    with pytest.raises(ValueError, match=r"weight has shape \[191\]"):
        mean_square_scale_(rows, squares, 1e-6, weight[1:])
    ours = mean_square_scale_(rest.clone(), squares, 1e-6, weight.requires_grad_())
    torch.testing.assert_close(*(torch.autograd.grad(y.float().sum(), weight) for y in (ours, eager(rest))))
