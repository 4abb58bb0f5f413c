"""`group_norm` against PyTorch's, or on the interpreter against its written-down order."""

import numpy
import pytest
import torch
import torch.nn.functional as F
import written_orders
from support import BF16, DEVICE, DTYPES, FP32, GPU, assert_same_bits, check, rand

import fusenorm
from fusenorm import reference
from fusenorm.ops.group import trial

LAST = torch.channels_last
SHAPES = [((2, 6, 5), 2), ((1, 6, 9, 11), 2), ((2, 8, 16, 16), 2), ((1, 4, 3, 31, 13), 1), ((1, 80, 2, 2), 2)]
if GPU:
    SHAPES += [((2, 320, 64, 64), 32), ((1, 128, 255, 257), 32), ((3, 96, 5, 30, 52), 32), ((1, 128, 512, 512), 32)]


def affine(x):
    return rand(2, x.shape[1], dtype=x.dtype).unbind()


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("shape", "groups"), SHAPES, ids=str)
def test_sizes(shape, groups, dtype):
    x = 3 * rand(*shape, dtype=dtype)
    assert check("group_norm", x, groups, *affine(x), 1e-6, activation="silu").is_contiguous()


def test_a_group_that_takes_deep_loads():
    check("group_norm", x := rand(1, 2, 17001, dtype=FP32), 1, *affine(x))


@pytest.mark.parametrize("dtype", [BF16, FP32], ids=str)
@pytest.mark.parametrize(("weight", "bias"), [(False, False), (True, False), (False, True)])
def test_without_a_weight_or_a_bias(weight, bias, dtype):
    w, b = affine(x := rand(2, 8, 12, 12, dtype=dtype))
    check("group_norm", x, 2, w if weight else None, b if bias else None)


def test_a_failed_self_check_takes_the_split_path(imitate, monkeypatch):
    imitate(interpreted=False)
    monkeypatch.setattr(trial, "_equal_form", lambda case, random: None)
    x = rand(1, 8, 4, 4)
    with pytest.warns(UserWarning, match="GroupNorm of torch.bfloat16 differs"):
        check("group_norm", x, 2, *affine(x), out=torch.empty_like(x, memory_format=LAST), path="split")


@pytest.mark.parametrize(
    "view",
    [
        lambda t: t.contiguous(memory_format=LAST),
        lambda t: t[:, :, 1:, ::2],
        lambda t: t.mT,
        lambda t: t[:1].expand_as(t),
    ],
    ids=["channels-last", "sliced", "transposed", "broadcast"],
)
def test_any_strides(view):
    x = view(rand(2, 8, 10, 12))
    y = check("group_norm", x, 4, *affine(x), activation="silu")
    assert y.stride() == (F.group_norm(x, 4) if GPU else written_orders.group_norm(x, 4)).stride()


def test_unaligned_operands():
    x, parameters = rand(1 + 8 * 200)[1:].view(1, 8, 200), rand(8, 3)
    check("group_norm", x, 2, parameters[:, 1], parameters[:, 2])


def test_destinations():
    x = rand(2, 8, 10, 12)
    buffer = torch.zeros(2, 8, 12, 14, dtype=BF16, device=DEVICE).contiguous(memory_format=LAST)
    check("group_norm", x, 2, *affine(x), activation="silu", out=buffer[:, :, 1:-1, 1:-1])
    assert not buffer[:, :, ::11].any() and not buffer[..., ::13].any()
    for own in (x.clone(), x.contiguous(memory_format=LAST)):
        check("group_norm", own, 2, *affine(x), out=own)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_special_values(dtype):
    """Subnormal means take the exact division."""
    x = rand(1, 8, 1100, dtype=FP32)
    x[0, 0] *= torch.finfo(dtype).tiny / 8
    x[0, 1], x[0, 2], x[0, 3] = 0, -0.0, 7
    x[0, 4, 5], x[0, 5, 1099], x[0, 6] = float("inf"), float("nan"), x[0, 6] * torch.finfo(dtype).max / 8
    weight = torch.full((8,), 1000, dtype=dtype, device=DEVICE)
    check("group_norm", x.to(dtype), 8, weight, torch.zeros_like(weight), activation="silu")


def test_a_single_pixel_takes_the_split_path():
    check("group_norm", x := rand(3, 8), 2, *affine(x), activation="silu", path="split")


@pytest.mark.parametrize("x", [torch.empty(0, 8, 4), torch.randn(2, 8, 4).double()], ids=["empty", "float64"])
def test_what_no_kernel_takes_runs_in_pytorch(x):
    with fusenorm.trace() as calls:
        assert_same_bits(fusenorm.group_norm(x.to(DEVICE), 2), F.group_norm(x.to(DEVICE), 2))
    assert [call.path for call in calls] == ["torch"]


def test_gradients_are_pytorchs():
    x, seed = rand(2, 8, 5, dtype=FP32).requires_grad_(), rand(2, 8, 5, dtype=FP32)
    with fusenorm.trace() as calls:
        got, want = (
            torch.autograd.grad(api.group_norm(x, 2, activation="silu"), x, seed) for api in (fusenorm, reference)
        )
    assert [(call.path, call.reason) for call in calls] == [("torch", "input needs a gradient")]
    assert_same_bits(*got, *want)


@pytest.mark.gpu
def test_autocast_makes_it_fp32():
    x = rand(2, 8, 12, 12)
    with torch.autocast("cuda", BF16):
        assert check("group_norm", x, 2, *rand(2, 8, dtype=FP32), activation="silu").dtype == FP32


def test_it_compiles_to_an_operator():
    weight, bias = affine(x := rand(2, 8, 6, 6))
    torch.compiler.reset()
    compiled = torch.compile(fusenorm.group_norm, backend="aot_eager", fullgraph=True)
    with fusenorm.trace() as calls:
        got = compiled(x, 2, weight, bias, activation="silu")
    assert [(call.op, call.path) for call in calls] == [("group_norm", "kernel")]
    assert_same_bits(got, check("group_norm", x, 2, weight, bias, activation="silu"))


def test_compiled_on_a_cpu_with_symbolic_groups_it_has_eagers_strides(plain_cpu):
    x = torch.randn(2, 8, 3, 5).contiguous(memory_format=LAST)
    torch.compiler.reset()
    got = torch.compile(
        lambda x: fusenorm.group_norm(x, x.shape[1] // 4), backend="aot_eager", fullgraph=True, dynamic=True
    )(x)
    want = F.group_norm(x, 2)
    assert got.stride() == want.stride()
    assert_same_bits(got, want)
    assert_same_bits(fusenorm.group_norm(x, numpy.int64(2), eps=numpy.float32(0.5)), F.group_norm(x, 2, eps=0.5))


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"input": None}, TypeError, "input must be a tensor"),
        ({"input": torch.ones(8)}, ValueError, r"input must be \[N, C, ...\]"),
        ({"input": torch.ones(2, 8, 3).int()}, TypeError, "input must be a floating-point tensor"),
        ({"num_groups": 3}, ValueError, "num_groups=3 does not divide"),
        ({"num_groups": 0}, ValueError, "num_groups=0"),
        ({"num_groups": 2.0}, TypeError, "num_groups must be an integer"),
        ({"weight": torch.ones(4)}, ValueError, r"weight has shape \[4\].*needs \[8\]"),
        ({"bias": torch.ones(8).half()}, TypeError, "bias is torch.float16, but input is torch.float32"),
        ({"weight": torch.ones(8, device="meta")}, ValueError, "weight is on meta"),
        ({"eps": "1"}, TypeError, "eps must be a number"),
        ({"activation": "relu"}, ValueError, "activation must be 'silu' or None"),
        ({"out": torch.ones(2, 8, 4)}, ValueError, "out has shape"),
        ({"out": torch.ones(2, 8, 3).half()}, TypeError, "out is torch.float16"),
    ],
)
def test_bad_input_is_named_before_anything_is_written(changes, error, message):
    out = torch.zeros(2, 8, 3)
    with pytest.raises(error, match=f"group_norm: {message}"):
        fusenorm.group_norm(**{"input": torch.randn(2, 8, 3), "num_groups": 2, "out": out} | changes)
    assert not out.any()
