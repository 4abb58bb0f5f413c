"""`channel_norm` against PyTorch's operations, or on the interpreter against their written-down orders."""

import pytest
import torch
import torch.nn.functional as F
from support import BF16, DEVICE, DTYPES, FP16, FP32, GPU, assert_same_bits, check, cuda_arithmetic, rand

import fusenorm
from fusenorm import reference
from fusenorm.dispatch.selfcheck import Random
from fusenorm.eager import reductions
from fusenorm.eager.orders import NoKernelOrder
from fusenorm.ops.channel import trial
from fusenorm.ops.channel.functions import channel_norm_into
from fusenorm.ops.channel.operands import KINDS
from fusenorm.runtime.layout import Memory

LAST = torch.channels_last
# The pixel counts are divisible by 4, 2 or 1, and some are so few that a block has more rows.
SHAPES = [
    (1, 96, 8, 16),
    (1, 48, 8, 16),
    (1, 96, 3, 22),
    (2, 20, 3, 11),
    (1, 384, 2, 2),
    (1, 256, 3, 11),
    (3, 72, 1, 1),
]
if GPU:
    SHAPES += [(2, 192, 120, 104), (1, 640, 44, 80), (1, 144, 33, 35), (1, 1024, 33, 35)]


@pytest.mark.parametrize("layout", [torch.contiguous_format, LAST], ids=["contiguous", "channels-last"])
@pytest.mark.parametrize(
    ("kind", "dtype"), [("l2", FP32), ("l2_rounded", BF16), ("rms", FP32), ("rms_divided", BF16)], ids=str
)
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_orders(shape, kind, dtype, layout):
    x = rand(*shape, dtype=dtype).contiguous(memory_format=layout)
    assert check("channel_norm", x, kind).is_contiguous(memory_format=layout)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("kind", KINDS)
def test_the_whole_epilogue(kind, dtype):
    x, (weight, bias) = rand(2, 24, 2, 3, 4, dtype=dtype), rand(2, 24, dtype=dtype)
    out = torch.empty_like(x, memory_format=torch.channels_last_3d)
    check("channel_norm", x, kind, weight, bias, 1e-6, factor=24**0.5, activation="silu", out=out)


def test_the_kinds_are_the_models_spellings():
    x = rand(2, 24, 4, 4)
    with cuda_arithmetic():
        spellings = {
            "l2": F.normalize(x.float(), dim=1, eps=1e-6).to(BF16),
            "l2_rounded": F.normalize(x, dim=1, eps=1e-6),
            "rms": (x * torch.rsqrt(x.float().pow(2).mean(1, keepdim=True) + 1e-6)).to(BF16),
            "rms_divided": x / torch.sqrt(torch.mean(x**2, dim=1, keepdim=True) + 1e-6),
        }
    for kind, want in spellings.items():
        assert_same_bits(check("channel_norm", x, kind, eps=1e-6), want)


@pytest.mark.parametrize(
    "view",
    [
        lambda t: t[:, :, 1:, ::2],
        lambda t: t.mT,
        lambda t: t.transpose(0, 1),
        lambda t: t[:, 1:, :, 1:],
        lambda t: t[..., 0, 0],
    ],
    ids=["sliced", "transposed", "channels first", "unaligned", "a matrix"],
)
@pytest.mark.parametrize("dtype", [FP16, FP32], ids=str)
def test_any_strides(view, dtype):
    check("channel_norm", view(rand(6, 70, 4, 8, dtype=dtype)), "l2")


def test_in_place_with_a_wider_weight():
    check("channel_norm", x := rand(2, 24, 5), "rms", rand(24, dtype=FP32), rand(24, dtype=FP16), out=x)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("kind", KINDS)
def test_special_values(kind, dtype):
    x = rand(1, 24, 8, dtype=FP32)
    x[..., 0] *= torch.finfo(dtype).tiny / 8
    x[..., 1], x[..., 2], x[0, 3, 3], x[0, 4, 4] = 0, -0.0, float("inf"), float("nan")
    x[..., 5] *= torch.finfo(dtype).max / 8
    check("channel_norm", x.to(dtype), kind, activation="silu")


@pytest.mark.parametrize(("channels", "path"), [(96, "kernel"), (1024, "split")])
@pytest.mark.parametrize("kind", KINDS)
def test_a_sum_that_is_held_in_another_layout_than_eagers(kind, channels, path):
    x, residual = (rand(1, channels, 8, 16).contiguous(memory_format=LAST) for _ in range(2))
    biases, out, total = rand(2, channels, 1, 1), torch.empty_like(x), torch.empty_like(x)
    h = ((x + biases[0]) + (residual + biases[1])).contiguous()
    with cuda_arithmetic(), fusenorm.trace() as calls:
        channel_norm_into(out, (x, biases[0], residual, biases[1]), kind, 1e-6, ("silu",), (), h.stride(), total)
        assert_same_bits(out, reference.channel_norm(h, kind, eps=1e-6, activation="silu"))
    assert_same_bits(total, h)
    assert [call.path for call in calls] == [path]


@pytest.mark.parametrize(
    "x",
    [lambda: rand(2, 1, 4), lambda: rand(1, 8, 4).expand(2, 8, 4), lambda: rand(3, 130)],
    ids=["one", "broadcast", "130"],
)
def test_unknown_orders_take_the_split_path(x):
    check("channel_norm", x(), "l2", factor=2, path="split")


def test_past_2_to_the_31_bytes_pytorch_sums_each_half_of_the_channels():
    def order(*shape):
        found, runs = reductions.channel_order(Memory.dense(shape, FP32), 4)
        return runs, found.width, found.lanes

    assert order(1, 96, 4, 720, 1280) == (1, 96, 4)
    assert order(1, 96, 4, 1080, 1920) == order(2, 96, 4, 1080, 1920) == (2, 48, 1)
    with pytest.raises(NoKernelOrder, match="different orders"):
        order(1, 97, 4, 1080, 1920)


@pytest.mark.skipif(GPU, reason="test_huge.py runs it at its real size")
def test_the_kernel_adds_up_those_halves(fresh, monkeypatch):
    x = rand(1, 96, 128, dtype=FP32)
    monkeypatch.setattr(reductions, "_MOST_OFFSET", x.nbytes - 8)
    from written_orders import channel_sums

    with fusenorm.trace() as calls:
        got = fusenorm.channel_norm(x, "l2")
    assert [call.path for call in calls] == ["kernel"]
    assert_same_bits(got, x / torch.from_numpy(sum(channel_sums(half, True) for half in x.chunk(2, 1)) ** 0.5))


@pytest.mark.parametrize(("norm", "dtype"), [(True, FP32), (False, FP32), (False, BF16), (False, FP16)], ids=str)
def test_the_self_check_sees_another_order(norm, dtype):
    m, other = (Memory.dense((1, 96, pixels), dtype) for pixels in (128, 129))
    order, _ = reductions.channel_order(m, 16 // dtype.itemsize)
    with cuda_arithmetic():
        assert [trial._try_order(order, norm, seen, Random(torch.device(DEVICE))) for seen in (m, other)] == [
            True,
            False,
        ]


def test_gradients_are_pytorchs():
    x, weight, seed = rand(2, 8, 5, dtype=FP32), rand(8, dtype=FP32).requires_grad_(), rand(2, 8, 5, dtype=FP32)
    with fusenorm.trace() as calls:
        got, want = (
            torch.autograd.grad(api.channel_norm(x, "rms", weight), weight, seed) for api in (fusenorm, reference)
        )
    assert [call.path for call in calls] == ["torch"]
    assert_same_bits(*got, *want)


def test_it_compiles_to_an_operator():
    x, weight = rand(2, 8, 6, 6), rand(8)
    torch.compiler.reset()
    compiled = torch.compile(fusenorm.channel_norm, backend="aot_eager", fullgraph=True)
    with fusenorm.trace() as calls:
        got = compiled(x, "l2", weight, factor=8**0.5, activation="silu")
    assert [(call.op, call.path) for call in calls] == [("channel_norm", "kernel")]
    assert_same_bits(got, check("channel_norm", x, "l2", weight, factor=8**0.5, activation="silu"))


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"x": None}, TypeError, "x must be a tensor"),
        ({"x": torch.ones(8)}, ValueError, r"x must be \[N, C, ...\]"),
        ({"kind": "layer"}, ValueError, "kind must be one of"),
        ({"weight": torch.ones(8, 1)}, ValueError, r"weight has shape \[8, 1\].*needs \[8\]"),
        ({"bias": torch.ones(8).int()}, TypeError, "bias must be a floating-point tensor"),
        ({"bias": torch.ones(8, device="meta")}, ValueError, "bias is on meta"),
        ({"factor": torch.ones(())}, TypeError, "factor must be a number"),
        ({"activation": "relu"}, ValueError, "activation must be 'silu' or None"),
        ({"out": torch.ones(2, 8, 4)}, ValueError, "out has shape"),
    ],
)
def test_bad_input_is_named_before_anything_is_written(changes, error, message):
    out = torch.zeros(2, 8, 3)
    with pytest.raises(error, match=f"channel_norm: {message}"):
        fusenorm.channel_norm(**{"x": torch.randn(2, 8, 3), "kind": "l2", "out": out} | changes)
    assert not out.any()
