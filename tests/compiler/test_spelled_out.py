"""Batch norm, pooling, interpolation and gathers fuse with what is around them, and keep their bits."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from compiling import arithmetic, back_end, check_compiled
from programs import assert_same, what_ran
from support import BF16, DEVICE, DTYPES, FP16, FP32, GPU, rand

import fusenorm
from fusenorm.compiler.backend import Backend
from fusenorm.compiler.passes import spelling_out

LAST = torch.channels_last
C, H, W = (24, 19, 22) if GPU else (4, 6, 8)
WHOLE = {str(op) for op in spelling_out._SPELLINGS} | {"fusenorm.normalise_batch.default"}


def a_map(dtype, layout=torch.contiguous_format):
    x = rand(2, C, H, W, dtype=dtype)
    x[0, 0, :2], x[0, 0, 1, ::2], x[1, 1, 2, 2], x[1, 2, 3, 3] = 0.0, -0.0, torch.nan, -torch.inf
    return x.contiguous(memory_format=layout)


def left_whole(functions, *inputs, **options):
    """The operators that were not spelled out."""
    operators = check_compiled(lambda *inputs: [f(*inputs) for f in functions], *inputs, **options)
    return [name for name in operators if name in WHOLE]


EVERY_MAP = pytest.mark.parametrize(
    ("dtype", "layout"), [(BF16, torch.contiguous_format), (FP16, LAST), (FP32, torch.contiguous_format)], ids=str
)


@pytest.mark.parametrize("layout", [torch.contiguous_format, LAST], ids=str)
@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
def test_batch_norm(dtype, layout):
    functions = [
        lambda x, p: (F.batch_norm(x, *p) + x).relu(),
        lambda x, p: F.batch_norm(x, p[0], p[1], eps=0.1),
        lambda x, p: F.batch_norm(x[:, :, 0, 0].contiguous(), *p),
        lambda x, p: F.batch_norm(x.contiguous().flatten(2), *p[:3]),
    ]
    assert left_whole(functions, a_map(dtype, layout), list(rand(4, C, dtype=dtype).exp())) == []


@pytest.mark.gpu
@pytest.mark.parametrize("layout", [torch.contiguous_format, LAST], ids=str)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_batch_norm_with_fp32_weights_has_the_bits_of_the_kernel_that_eager_chooses(dtype, layout):
    functions = [lambda x, p: F.batch_norm(x, *p).relu(), lambda x, p: F.instance_norm(x, weight=p[2], bias=p[3])]
    left_whole(functions, a_map(dtype, layout), list(rand(4, C, dtype=FP32).exp()))


@EVERY_MAP
def test_instance_norm(dtype, layout):
    functions = [lambda x, p: F.instance_norm(x).relu() + x]
    functions += [lambda x, p: F.instance_norm(x, weight=p[0], bias=p[1])] * (dtype != FP32 and GPU)
    assert left_whole(functions, a_map(dtype, layout), list(rand(2, C, dtype=dtype))) == []


@EVERY_MAP
def test_pooling(dtype, layout):
    functions = [
        partial(F.max_pool2d, kernel_size=3, stride=2, padding=1),
        partial(F.max_pool2d, kernel_size=(2, 3), ceil_mode=True),
        partial(F.max_pool2d, kernel_size=2, stride=3, padding=1, dilation=2, ceil_mode=True),
        partial(F.avg_pool2d, kernel_size=2),
        partial(F.avg_pool2d, kernel_size=3, stride=1, padding=1),
    ]
    assert left_whole(functions, a_map(dtype, layout)) == []


@pytest.mark.parametrize("mode", ["nearest", "nearest-exact", "bilinear", "bicubic"])
@EVERY_MAP
def test_interpolation(mode, dtype, layout):
    options = [{"scale_factor": 2.0}, {"size": (H + 3, W - 3)}, {"scale_factor": (1.0, 1.7)}]
    options += [{"size": (1, W + 5), "align_corners": True}] * ("nearest" not in mode)
    assert left_whole([partial(F.interpolate, mode=mode, **each) for each in options], a_map(dtype, layout)) == []


@pytest.mark.parametrize("dtype", [BF16, FP32], ids=str)
def test_interpolation_of_a_channels_last_picture(dtype):
    functions = [partial(F.interpolate, scale_factor=1.5, mode=mode) for mode in ("nearest", "bilinear", "bicubic")]
    assert left_whole(functions, rand(2, H, W, 3, dtype=dtype).permute(0, 3, 1, 2)) == []


def test_odd_sizes_and_layouts():
    functions = [
        lambda x: x[:, :1].permute(0, 2, 3, 1).contiguous().permute(0, 3, 1, 2).sum(0),
        lambda x: x[x[:, 0, 0, 0] == 0].sum(1),
        lambda x: F.instance_norm(x[:0]),
        lambda x: x + torch.full((W,), 2.5, device=DEVICE) + torch.full((W,), -100, device=DEVICE),
    ]
    left_whole(functions, a_map(FP32), real=True, paths=())


def test_interpolation_of_other_ranks():
    functions = [
        lambda x: F.interpolate(x.flatten(2), scale_factor=1.5, mode="linear"),
        lambda x: F.interpolate(x.flatten(2), scale_factor=3),
        lambda x: F.interpolate(x.unflatten(1, (2, -1)), scale_factor=(1, 2, 2)),
        lambda x: F.interpolate(x.unflatten(1, (2, -1)), (3, 7, 9), mode="trilinear"),
    ]
    assert left_whole(functions, a_map(BF16)) == []


@EVERY_MAP
def test_moves(dtype, layout):
    # Before 2.13, tracing gives a padding on the CPU other strides than it has.
    paddable = torch.Tensor.contiguous if not GPU and torch.__version__ < "2.13" else torch.Tensor.detach
    functions = [
        lambda x, i: x.roll((3, -1), (2, -1)) if GPU else x.contiguous().roll((3, -1), (2, -1)),
        lambda x, i: F.pixel_shuffle(x, 2),
        lambda x, i: F.pixel_unshuffle(x[:, :, :6], 2),
        lambda x, i: F.pad(paddable(x), (1, 2, 3, 0), "reflect"),
        lambda x, i: F.pad(paddable(x), (1, 2, 3, 0), "replicate"),
        lambda x, i: x.index_select(1, i[0]),
        lambda x, i: F.embedding(i.int(), x[0, 0]),
        lambda x, i: x.gather(-1, i.expand(1, 2, -1, -1)),
        lambda x, i: x[:, i - 2] * 2,
    ]
    assert left_whole(functions, a_map(dtype, layout), torch.randint(4, (3, 5), device=DEVICE)) == []


@pytest.mark.parametrize("experts", [2, 6, 8, 16])
@pytest.mark.parametrize("dtype", [BF16, FP32], ids=str)
def test_the_weighted_sum_over_a_tokens_experts(experts, dtype):
    inputs = rand(5 * experts, 64), torch.randperm(5 * experts, device=DEVICE), rand(5, experts, 1, dtype=dtype)
    assert left_whole([lambda rows, order, weights: (rows[order].view(5, experts, -1) * weights).sum(1)], *inputs) == []


@pytest.mark.parametrize(
    "function",
    [
        lambda x: F.max_pool2d(x, 2, return_indices=True),
        lambda x: F.avg_pool2d(x, 3, 1, 1, count_include_pad=False),
        lambda x: F.interpolate(x, scale_factor=1.01),
        lambda x: F.interpolate(x, scale_factor=1.01, mode="bilinear"),
        lambda x: x.sum((0, 1)),
    ],
)
def test_a_call_whose_arithmetic_is_not_known_stays_atens(function):
    assert len(left_whole([function], a_map(BF16), is_fused=False)) == 1


def test_sizes_may_change():
    def function(x):
        larger = F.interpolate(x, scale_factor=2.0, mode="bilinear") + F.interpolate(x, [2 * n for n in x.shape[2:]])
        return F.max_pool2d(F.pad(larger.roll(1, 2), (1, 1, 1, 1), "reflect"), 3, 2, ceil_mode=True)

    with back_end() as graphs, fusenorm.trace() as calls:
        compiled = torch.compile(function, backend=Backend(strict=True), dynamic=True)
        for size in ((5, 6), (7, 9), (8, 5)):
            with arithmetic():
                want = function(x := rand(2, 3, *size))
            assert_same(compiled(x), want)
    assert what_ran(calls).compiled == 3 and len(graphs) == 1 and WHOLE.isdisjoint(graphs[0])


@pytest.mark.gpu
def test_the_self_check_leaves_a_wrong_spelling_out(fresh, monkeypatch):
    def in_bf16(x, *options):
        return sum(x.unbind(1))

    target = torch.ops.aten.sum.dim_IntList
    monkeypatch.setitem(spelling_out._SPELLINGS, target, spelling_out._SPELLINGS[target]._replace(function=in_bf16))
    assert left_whole([lambda x: x.sum(1) * 2], rand(9, 8, 64)) == [str(target)]
