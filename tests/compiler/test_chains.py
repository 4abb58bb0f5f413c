"""Each spelling of the hot chains becomes one pass, with eager's bits."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from compiling import back_end, check_compiled
from support import BF16, FP16, FP32, GPU, rand

from fusenorm.compiler.backend import Backend

CHAIN, CLONE = "fusenorm.chain.default", "aten.clone.default"
B, L, TEXT, H, D = (2, 77, 19, 6, 128) if GPU else (2, 3, 2, 2, 16)
W = 1152 if GPU else 40


def layer(x, *parameters):
    return F.layer_norm(x, x.shape[-1:], *parameters, eps=1e-6)


def rms(x, weight):
    return F.rms_norm(x, x.shape[-1:], weight, 1e-6)


def written_rms(x, weight):
    return weight * (x.float() * torch.rsqrt(x.float().pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


def written_layer(x):
    centred = x.float() - x.float().mean(-1, keepdim=True)
    return (centred / torch.sqrt(centred.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


def modulated(x, branch, table, weight):
    gate, scale, shift = table.chunk(3, -1)
    h = x + gate[:, None] * branch
    return layer(h) * (1 + scale[:, None]) + shift[:, None], h


def with_addcmul(x, branch, table, weight):
    gate, scale, shift = table[:, None].chunk(3, -1)
    h = torch.addcmul(x, branch, gate)
    return torch.addcmul(shift, layer(h, weight, weight), 1 + scale), h


def in_fp32(x, branch, table, weight):
    gate, scale, shift = (t.float() for t in table[:, None].chunk(3, -1))
    h = (x.float() + branch * gate).type_as(x)
    return (layer(h.float()) * (1 + scale) + shift).type_as(x), h


def sandwich(x, branch, table, weight):
    gate, scale, _ = table[:, None].chunk(3, -1)
    h = x + gate * written_rms(branch, weight)
    return rms(h, weight) * scale, h


def two_modulations(x, branch, table, weight):
    y = written_layer(x + branch)
    return tuple(y * t for t in table[:, None].chunk(3, -1))


def to_int8(x, branch, table, weight):
    y = (layer(x) * weight).reshape(-1, x.shape[-1])
    scale = y.abs().amax(-1, keepdim=True).float().clamp(min=1e-5) / 127
    return (y / scale).round().clamp(-128, 127).to(torch.int8), scale


def to_fp8(x, branch, table, weight):
    y = F.gelu(x, approximate="tanh")
    scale = y.abs().max(-1, keepdim=True)[0].float() / 448
    return (y.float() / scale).to(torch.float8_e4m3fn).view(torch.int8), scale


ROWS = [
    modulated,
    with_addcmul,
    in_fp32,
    sandwich,
    two_modulations,
    to_int8,
    pytest.param(to_fp8, marks=pytest.mark.gpu),
]


def row_inputs(dtype=BF16, width=W):
    return [rand(*shape, dtype=dtype) for shape in ((B, L, width), (B, L, width), (B, 3 * width), (width,))]


@pytest.mark.parametrize("dtype", [BF16, FP16, FP32] if GPU else [BF16], ids=str)
@pytest.mark.parametrize("function", ROWS)
def test_a_norm_and_what_surrounds_it_is_one_pass(function, dtype):
    assert check_compiled(function, *row_inputs(dtype)) == [CHAIN]


@pytest.mark.parametrize("width", [4, 72, 2432, 5120, 16384] if GPU else [4, 1032])
def test_widths(width):
    assert check_compiled(modulated, *row_inputs(FP32, width)) == [CHAIN]


@pytest.mark.parametrize("is_wide", [False, True])
def test_a_column_major_stream_is_made_contiguous_once_if_it_is_wide(is_wide, monkeypatch):
    monkeypatch.setattr("fusenorm.compiler.passes.chains.WIDEST_TRANSPOSED", W - is_wide)
    x, *others = row_inputs()
    assert check_compiled(modulated, x.mT.contiguous().mT, *others) == [CLONE] * is_wide + [CHAIN]


def test_symbolic_sizes():
    def function(x, *others):
        torch._check(x.shape[-1] == W)
        return modulated(x, *others)

    x, branch, *others = row_inputs()
    for t in (x, branch):
        torch._dynamo.mark_dynamic(t, 1)
    assert check_compiled(function, x, branch, *others, dynamic=None) == [CHAIN]


def stacked(angles):
    cos, sin = (t.repeat_interleave(2, -1) for t in angles.unbind(-1))
    return lambda x: (x.float() * cos + swapped(x).float() * sin).to(x.dtype)


def swapped(x):
    a, b = x.reshape(*x.shape[:-1], -1, 2).unbind(-1)
    return torch.stack([-b, a], -1).flatten(3)


def halves(angles):
    cos, sin = (torch.cat([t, t], -1).to(BF16) for t in angles.unbind(-1))
    return lambda x: x * cos + torch.cat([-x[..., D // 2 :], x[..., : D // 2]], -1) * sin


def complex_numbers(angles):
    turns = torch.view_as_complex(angles)

    def rotate(x):
        pairs = torch.view_as_complex(x.float().reshape(*x.shape[:-1], -1, 2))
        return torch.view_as_real(pairs * turns).flatten(3).type_as(x)

    return rotate


def matrices(angles):
    cos, sin = angles.unbind(-1)
    table = torch.stack([cos, -sin, sin, cos], -1).unflatten(-1, (2, 2))

    def rotate(x):
        pairs = x.float().reshape(*x.shape[:-1], -1, 1, 2)
        y = table[..., 0] * pairs[..., 0]
        return y.addcmul_(table[..., 1], pairs[..., 1]).reshape(x.shape).type_as(x)

    return rotate


def assigned(angles):
    cos, sin = angles.unbind(-1)

    def rotate(x):
        (a, b), out = x.unflatten(-1, (-1, 2)).unbind(-1), torch.empty_like(x)
        out[..., 0::2], out[..., 1::2] = a * cos - b * sin, a * sin + b * cos
        return out

    return rotate


ROTATIONS = [stacked, halves, complex_numbers, matrices, assigned]


def without_tables(operators):
    """A table whose channels are not neighbours is packed first."""
    return [name for name in operators if name != CLONE]


@pytest.mark.parametrize("across", [False, True], ids=["each_head", "across_heads"])
@pytest.mark.parametrize("spelling", ROTATIONS)
def test_a_norm_and_rope_is_one_pass(spelling, across):
    x, weight = rand(B, L, H * D), rand(H * D if across else D)
    rotate = spelling(rand(L, 1, D // 2, 2, dtype=FP32))

    def function(x):
        y = rms(x, weight).unflatten(-1, (H, D)) if across else layer(x.unflatten(-1, (H, D)), weight)
        return rotate(y).transpose(1, 2)

    assert without_tables(check_compiled(function, x)) == [CHAIN]


@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
@pytest.mark.parametrize("spelling", [stacked, matrices])
def test_rope_after_a_concatenation(spelling, dynamic):
    text, image, weight = rand(B, TEXT, H, D), rand(B, L, H, D), rand(D)
    rotate = spelling(rand(TEXT + L, 1, D // 2, 2, dtype=FP32))
    if dynamic:
        torch._dynamo.maybe_mark_dynamic(image, 1)
    operators = check_compiled(
        lambda *both: rotate(torch.cat([rms(x, weight) for x in both], 1)), text, image, dynamic=None
    )
    assert without_tables(operators) == [CHAIN]


def test_rope_after_a_concatenation_of_any_length():
    text, image, weight = rand(B, TEXT + 2, H, D), rand(B, L, H, D), rand(D)
    table = rand(TEXT + 2 + L, 1, D // 2, 2, 2, dtype=FP32)
    for t, dim in ((text, 1), (image, 1), (table, 0)):
        torch._dynamo.mark_dynamic(t, dim)

    def function(table, *both):
        x = torch.cat([rms(x, weight) for x in both], 1)
        pairs = x.float().reshape(*x.shape[:-1], -1, 1, 2)
        return (table[..., 0] * pairs[..., 0] + table[..., 1] * pairs[..., 1]).reshape(*x.shape).to(BF16)

    operators = check_compiled(function, table, text, image, dynamic=None)
    assert operators.count(CHAIN) == 1 and "aten.mul.Tensor" not in operators


def test_rope_on_some_tokens():
    x, weight = rand(B, TEXT + L, H, D), rand(D)
    rotate = stacked(rand(L, D // 2, 2, dtype=FP32))

    def function(x):
        y = layer(x.transpose(1, 2), weight, weight)
        y[:, :, TEXT:] = rotate(y[:, :, TEXT:])
        return y

    assert check_compiled(function, x) == [CHAIN]


def test_a_concatenation_with_a_part_that_has_no_norm():
    def function(a, b, weight):
        return torch.cat([written_rms(a, weight).transpose(1, 2), b.transpose(1, 2)], 2)

    assert check_compiled(function, rand(B, L, H, D), rand(B, TEXT, H, D), rand(D)) == [CHAIN]


def dropped(x):
    return torch.native_dropout(x, 0.5, True)[0]


def after_the_norm(a, b):
    y = layer(a)
    return dropped(y), y + dropped(b)


def before_the_norm(a, b):
    h = a + b
    return dropped(h), dropped(b), layer(h)


def before_a_concatenation(a, b):
    y = layer(h := a + b)
    return dropped(h), dropped(b), torch.cat([y, layer(b)])


@pytest.mark.parametrize("function", [after_the_norm, before_the_norm, before_a_concatenation])
def test_no_draw_of_random_numbers_is_moved_past_another(function):
    a, b, backend = rand(L, W), rand(L, W), Backend(strict=True)
    with back_end() as graphs:
        torch.compile(function, backend=backend, dynamic=False)(a, b)
    assert [outcome.state for outcome in backend.outcomes] == ["equal"] and CHAIN in graphs[0]


def test_a_chain_stops_at_what_waits_for_it():
    def function(x, weight, matrix):
        h = x * 2
        y = layer(h, weight)
        return layer(h + y @ matrix) + y

    operators = check_compiled(function, rand(B * L, W), rand(W), rand(W, W))
    assert operators == [CHAIN, "aten.mm.default", CHAIN]


@pytest.mark.parametrize("spelling", ROTATIONS if GPU else [stacked, halves, assigned])
def test_a_misaligned_weight_takes_the_torch_path(spelling):
    weight, rotate = rand(D + 1, dtype=FP32)[1:], spelling(rand(TEXT + L, 1, D // 2, 2, dtype=FP32))

    def function(text, image):
        return rotate(torch.cat([layer(text, weight), written_rms(image, weight)], 1))

    parts = [rand(B, n, H, D, dtype=FP32) for n in (TEXT, L)]
    assert without_tables(check_compiled(function, *parts, paths=["torch"])) == [CHAIN]


def test_inductors_code_calls_a_chain_without_the_dispatcher(monkeypatch):
    direct = mock.Mock(wraps=torch.ops.fusenorm.chain.direct)
    monkeypatch.setattr(torch.ops.fusenorm.chain, "direct", direct)
    assert check_compiled(lambda x: F.layer_norm(x, (64,)), rand(3, 64), real=True) == ["fusenorm.chain.default"]
    assert direct.called
