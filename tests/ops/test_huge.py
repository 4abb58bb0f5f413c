"""Tensors of more than 2^31 elements. Each test needs up to 24 GB of the GPU, so pytest-xdist's workers take turns.

Every element of a result is compared, with a reference that runs on one piece at a time.
"""

import dataclasses
import gc
from functools import partial

import pytest
import torch
from calls import each, modulation
from filelock import FileLock
from support import BF16, DEVICE, FP32, affine, as_tuple, assert_same_bits, cuda_arithmetic

import fusenorm
from fusenorm import Norm, reference
from fusenorm.bench import contracts
from fusenorm.compat import flaggems
from fusenorm.ops.activation.functions import activation

LIMIT, D, PIECES = 2**31, 4096, 171
BATCH, LENGTH = 64 * PIECES, 48
ROWS = BATCH * LENGTH  # even a column's offset passes the limit, when rows lie side by side

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def alone(tmp_path_factory):
    with FileLock(tmp_path_factory.getbasetemp().parent / "huge.lock"):
        yield
        gc.collect()
        torch.cuda.empty_cache()


def new(*shape, dtype=BF16):
    return torch.randn(shape, dtype=dtype, device=DEVICE)


def is_long(t, sizes):
    return isinstance(t, torch.Tensor) and not set(sizes).isdisjoint(t.shape)


def piece(value, i, sizes, pieces=PIECES):
    """Part i of a tensor, along its dimension that has one of these sizes. Anything else stays whole."""
    if isinstance(value, tuple):
        return tuple(piece(half, i, sizes, pieces) for half in value)
    if not is_long(value, sizes):
        return value
    dim = next(d for d, n in enumerate(value.shape) if n in sizes)
    return value.narrow(dim, i * (step := value.shape[dim] // pieces), step)


def check_huge(function, expected, arguments, sizes=(ROWS,), pieces=PIECES, overwritten=(), path="kernel", **outputs):
    before = arguments | {name: arguments[name].clone() for name in overwritten}
    with cuda_arithmetic(), fusenorm.trace() as calls:
        got = as_tuple(function(**arguments, **outputs))
    assert [call.path for call in calls] == [path], calls
    for i in range(pieces):
        with cuda_arithmetic():
            want = expected(**{name: piece(value, i, sizes, pieces) for name, value in before.items()})
        for result, part in zip(got, as_tuple(want), strict=True):
            assert_same_bits(piece(result, i, sizes, pieces), part)
    return got


def check(op, arguments, *args, **kwargs):
    return check_huge(getattr(fusenorm, op), getattr(reference, op), arguments, *args, **kwargs)


@pytest.mark.parametrize("kind", ["rms", "rms_unfused"])
def test_the_last_row_of_ones_is_one(kind):
    with fusenorm.trace() as calls:
        y = fusenorm.norm_modulate(torch.ones(LIMIT // D + 1, D, dtype=BF16, device=DEVICE), Norm(kind, eps=0))
    assert calls[0].path == "kernel"
    assert (y == 1).all()


@each()
def test_every_function(call):
    arguments, expected = call.make(new, BATCH, LENGTH, D), lambda **part: call.expected(part)
    got = check_huge(call.function, expected, arguments, (BATCH, ROWS), overwritten=["x"] * call.in_place)
    assert got[0].numel() > LIMIT


def test_tables_and_outputs():
    table, joined = new(ROWS, D), torch.zeros(ROWS, 2 * D + 8, dtype=BF16, device=DEVICE)
    arguments = {"residual": new(ROWS, D), "x": new(D), "norm": affine("layer", D), "gate": table}
    arguments |= {"scale": (new(D), table), "shift": table}
    check("add_norm_modulate", arguments, out=joined[:, :D], residual_out=joined[:, -D:])
    assert not joined[:, D:-D].any()


def test_the_written_out_order_in_place():
    residual, x = new(ROWS, D), new(ROWS, D)
    arguments = {"residual": residual, "x": x, "norm": affine("rms_unfused", D), "rounding": "once"}
    check("add_norm_modulate", arguments, overwritten=["residual", "x"], out=x, residual_out=residual)


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
def test_an_index_reaches_the_last_row_of_a_table(dtype):
    index = torch.randint(ROWS + 1, (1, ROWS), dtype=dtype, device=DEVICE)
    index[0, 0], index[0, -1] = ROWS, ROWS - 1
    check("norm_modulate", {"x": new(1, ROWS, D), "norm": Norm("rms"), "scale": new(1, ROWS + 1, D), "index": index})


@pytest.mark.parametrize("norm", [None, Norm("layer")], ids=["no norm", "layer"])
def test_a_transposed_stream(norm):
    check("add_norm_modulate", {"residual": new(D, ROWS).T, "x": new(ROWS, D), "norm": norm, "gate": new(D)})


def test_rows_that_are_read_twice():
    rows, width = ROWS // 8, 8 * D
    check("add_norm_modulate", {"residual": new(rows, width), "x": new(rows, width), "norm": Norm("rms")}, [rows])


def test_the_split_path():
    norm = Norm("layer", bias=new(D))
    check("add_norm_modulate", {"residual": new(ROWS, D), "x": new(D), "norm": norm, "shift": new(D)}, path="split")


@pytest.mark.parametrize(
    ("shape", "path"),
    [
        ((LIMIT - 2**14,), "kernel"),
        ((LIMIT - 2**14, 2), "kernel"),
        ((LIMIT + 2**14,), "torch"),
        ((LIMIT + 2**14, 1), "torch"),
    ],
    ids=str,
)
def test_as_many_rows_or_columns_as_32_bits_can_count(shape, path):
    x = new(*shape)
    check("gated_add", {"residual": x, "x": x, "gate": new(1)}, shape[:1], pieces=64, path=path)


@pytest.mark.parametrize("across_heads", [False, True], ids=["per head", "across heads"])
@pytest.mark.parametrize("interleaved", [True, False], ids=["interleaved", "halves"])
def test_rope_with_huge_tables_and_heads_first(interleaved, across_heads):
    x, out = new(1, 32, ROWS, D // 32).transpose(1, 2), new(1, ROWS, 32, D // 32)
    cos, sin = new(ROWS, 32, D // 32).chunk(2, -1)
    options = {"interleaved": interleaved, "across_heads": across_heads}
    norm = affine("rms", D if across_heads else D // 32)
    check("norm_rope", {"x": x, "cos": cos, "sin": sin, "norm": norm} | options, out=out)


def test_a_gated_activation():
    arguments = dict(zip(("x", "factor"), new(ROWS, 2 * D).chunk(2, 1), strict=True))
    check_huge(partial(activation, "silu"), lambda x, factor: torch.nn.functional.silu(x) * factor, arguments)


@pytest.mark.parametrize(
    ("count", "length", "dim", "pieces"),
    [(ROWS // 16, 16 * D, 0, PIECES), (255, LIMIT // 254, 0, 51), (4 * ROWS, D // 4, 1, PIECES), (D, ROWS, 1, 32)],
    ids=["first, looped", "first, in two stages", "last", "last, in two stages"],
)
def test_weight_norm_both_ways(count, length, dim, pieces):
    v, g = new(*((length, count) if dim else (count, length))), new(count)
    run = partial(check_huge, sizes=[count], pieces=pieces)
    w, norms = run(flaggems.weight_norm_interface, contracts.weight_norm_interface, {"v": v, "g": g, "dim": dim})
    saved = {"w_grad": w.normal_(), "saved_v": v, "saved_g": g, "saved_norms": norms, "dim": dim}
    run(flaggems.weight_norm_interface_backward, contracts.weight_norm_interface_backward, saved)


def trained(*shape):
    return new(*shape).requires_grad_()


def in_fp32(arguments, i):
    """Piece i of the arguments as new leaves, and those of them that need gradients."""

    def leaf(t):
        if not isinstance(t, torch.Tensor):
            return t
        return piece(t.detach(), i, [ROWS]).to(FP32).requires_grad_(t.requires_grad)

    part = {name: leaf(value) for name, value in arguments.items()}
    if norm := part.get("norm"):
        part["norm"] = dataclasses.replace(norm, weight=leaf(norm.weight))
    return part, leaves(part)


def leaves(arguments):
    tensors = [*arguments.values(), getattr(arguments.get("norm"), "weight", None)]
    return [t for t in tensors if getattr(t, "requires_grad", False)]


def assert_rows_close(got, want):
    assert ((got - want).norm(dim=-1) <= 0.02 * want.norm(dim=-1)).all()


GRADIENTS = {
    "gated_add": lambda: {"residual": new(D), "x": trained(1, ROWS, D), "gate": trained(1, 1, D)},
    "norm_modulate": lambda: (
        {"x": trained(1, ROWS, D), "norm": Norm("layer", trained(D))} | modulation(trained, 1, D, "scale shift")
    ),
    "norm_modulate per token": lambda: {"x": new(1, ROWS, D), "norm": Norm("rms"), "scale": trained(1, ROWS, D)},
    "add_norm_modulate": lambda: (
        {"residual": trained(1, ROWS, D), "x": new(1, 1, D), "norm": Norm("rms", trained(D))}
        | modulation(trained, 1, D)
    ),
    "norm_rope": lambda: (
        {"x": trained(1, ROWS, 32, D // 32), "norm": Norm("rms", trained(D // 32)), "interleaved": False}
        | {name: new(ROWS, 1, D // 64) for name in ("cos", "sin")}
    ),
}


@pytest.mark.parametrize("name", GRADIENTS)
def test_gradients(name):
    op, arguments = name.split()[0], GRADIENTS[name]()
    with torch.autograd.set_multithreading_enabled(False), fusenorm.trace() as calls:
        results = as_tuple(getattr(fusenorm, op)(**arguments))
        incoming = [new(*results[0].shape)] * len(results)
        grads = torch.autograd.grad(results, leaves(arguments), incoming)
    assert [call.path for call in calls] == ["kernel", "kernel"], calls
    del results
    sums = {n: 0 for n, grad in enumerate(grads) if not is_long(grad, [ROWS])}
    for i in range(PIECES):
        part, inputs = in_fp32(arguments, i)
        given = [piece(t, i, [ROWS]).float() for t in incoming]
        for n, want in enumerate(torch.autograd.grad(getattr(reference, op)(**part), inputs, given)):
            if n in sums:
                sums[n] += want
            else:
                assert_rows_close(piece(grads[n], i, [ROWS]), want)
    for n, want in sums.items():
        assert_rows_close(grads[n], want)


def test_group_norm():
    x = new(PIECES, 128, 320, 320)
    arguments = {"input": x, "num_groups": 32, "weight": new(128), "bias": new(128), "activation": "silu"}
    assert x.numel() > LIMIT
    check("group_norm", arguments, (PIECES,), out=torch.empty_like(x, memory_format=torch.channels_last))


def test_a_group_past_the_quick_division():
    check("group_norm", {"input": new(1, 2, 2**27 + 70001, dtype=FP32), "num_groups": 2}, (), 1)


def test_channel_norm():
    x = new(PIECES, 128, 320, 320)
    check("channel_norm", {"x": x, "kind": "l2", "weight": new(128), "activation": "silu"}, (PIECES,))


@pytest.mark.parametrize(("kind", "dtype", "frames"), [("l2", FP32, 3), ("rms", BF16, 3), ("rms_divided", BF16, 6)])
def test_channel_norm_where_pytorch_sums_each_half_of_the_channels(kind, dtype, frames):
    check("channel_norm", {"x": new(1, 96, frames, 1080, 1920, dtype=dtype), "kind": kind}, (), 1)
