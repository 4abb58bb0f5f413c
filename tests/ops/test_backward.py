"""The backward of the row and rope operations."""

from functools import partial

import pytest
import torch
from gradients import check_gradients, differentiate, traced
from support import BF16, DEVICE, DTYPES, FP32, GPU, KINDS, affine, assert_same_bits, cuda_arithmetic, rand

import fusenorm
from fusenorm import Norm, reference
from fusenorm.ops.backward import functions as backward
from fusenorm.ops.rope.functions import general_rope
from fusenorm.ops.rope.operands import RopeOperands, RopeOptions
from fusenorm.ops.rope.plan import ROPE
from fusenorm.ops.row.functions import norm_of_sum

TOKENS = 1031 if GPU else 3
WIDTH = 1152 if GPU else 136


def leaf(*shape, dtype=BF16):
    return rand(*shape, dtype=dtype).requires_grad_()


def trained(kind, width, dtype=BF16, **options):
    norm = affine(kind, width, dtype, **options)
    for t in (norm.weight, norm.bias):
        t is None or t.requires_grad_()
    return norm


def block(shape, table_shape, dtype=BF16, table_dtype=None):
    tables = {name: leaf(*table_shape, dtype=table_dtype or dtype) for name in ("gate", "scale", "shift")}
    return {"residual": leaf(*shape, dtype=dtype), "x": leaf(*shape, dtype=dtype)} | tables


@pytest.mark.parametrize("rounding", ["eager", "once"])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("kind", KINDS)
def test_every_operand(kind, dtype, rounding):
    arguments = block((2, TOKENS, WIDTH), (2, 1, WIDTH), dtype)
    check_gradients("add_norm_modulate", **arguments, norm=trained(kind, WIDTH, dtype), rounding=rounding)


@pytest.mark.parametrize("width", [64, 72, 576, 1536, 2240, 3072, 5120, 7168, 16384] if GPU else [72, 576, 2240])
@pytest.mark.parametrize("kind", ["layer", "rms"])
def test_widths(kind, width):
    arguments = block((1, 4099 if GPU else 19 if width < 100 else 3, width), (1, 1, width), FP32)
    check_gradients("add_norm_modulate", **arguments, norm=trained(kind, width, FP32))


def test_wans_dtypes():
    arguments = block((2, TOKENS, WIDTH), (2, 1, WIDTH), BF16, FP32)
    check_gradients("add_norm_modulate", **arguments, norm=Norm("layer", upcast=True))


def test_a_unit_offset_and_a_scale_offset():
    norm = trained("rms_unfused", WIDTH, upcast=True, unit_offset=True)
    check_gradients("norm_modulate", x=leaf(TOKENS, WIDTH), norm=norm, scale=leaf(WIDTH), scale_offset=0.25)


def test_rows_far_from_zero():
    """The mean is rounded to fp32, so the noise grows with it. It must not grow with its square."""
    x = (rand(TOKENS, WIDTH, dtype=FP32) + 1024).requires_grad_()
    check_gradients("norm_modulate", noise=1024 * 2**-22, x=x, norm=trained("layer", WIDTH, FP32))


@pytest.mark.parametrize(
    "table", [(WIDTH,), (1, 1, 1, WIDTH), (2, 3, 1, WIDTH), (3, 1, WIDTH), (2, 1, 1, WIDTH), (TOKENS, WIDTH),
              (2, 3, TOKENS, WIDTH), (2, 3, TOKENS, 1), (2, 1, 1, 1), ()], ids=str,
)  # fmt: skip
def test_broadcast_tables(table):
    check_gradients("add_norm_modulate", **block((2, 3, TOKENS, WIDTH), table, FP32), norm=Norm("layer"))


@pytest.mark.parametrize("op", ["gated_add", "add_norm_modulate"])
def test_a_broadcast_stream(op):
    arguments = {"residual": leaf(TOKENS, WIDTH), "x": leaf(2, 1, WIDTH), "gate": leaf(2, TOKENS, WIDTH)}
    check_gradients(op, **arguments, **({} if op == "gated_add" else {"norm": Norm("rms")}))


@pytest.mark.parametrize("term", [(2, TOKENS, WIDTH), (2, 1, WIDTH), (1, 1, WIDTH)], ids=str)
def test_pairs(term):
    tables = {name: (leaf(1, 1, WIDTH, dtype=FP32), leaf(*term)) for name in ("gate", "scale", "shift")}
    arguments = block((2, TOKENS, WIDTH), ()) | tables
    check_gradients("add_norm_modulate", **arguments, norm=Norm("layer", upcast=True))


@pytest.mark.parametrize(("tables", "indices", "entries"), [(2, 2, 2), (1, 2, 3), (2, 1, 7)])
@pytest.mark.parametrize("width", [72, WIDTH * 4])
def test_an_index(tables, indices, entries, width):
    """Some rows of the tables are chosen by no token."""
    index = torch.randint(max(entries - 1, 2), (indices, TOKENS), device=DEVICE)
    arguments = block((2, TOKENS, width), (tables, entries, width), FP32)
    arguments["scale"] = leaf(width, dtype=FP32), arguments["scale"]
    check_gradients("add_norm_modulate", **arguments, norm=trained("rms", width, FP32), index=index)


def test_an_index_outside_the_table_marks_its_own_row():
    x, index = leaf(1, 3, WIDTH), torch.tensor([[1, 2, 0]], device=DEVICE)
    arguments = {"x": x, "norm": Norm("rms"), "scale": rand(1, 2, WIDTH), "index": index}
    _, (grad,), calls = traced(fusenorm.norm_modulate, arguments, [rand(1, 3, WIDTH)])
    assert {path for _, path in calls} == {"kernel"}
    assert grad.isnan().sum(-1).tolist() == [[0, WIDTH, 0]]


@pytest.mark.parametrize("width", [72, 2500])
def test_no_norm(width):
    arguments = block((2, TOKENS, width), (2, 1, width))
    check_gradients("add_norm_modulate", **arguments, norm=None)
    check_gradients("gated_add", **{name: arguments[name] for name in ("residual", "x", "gate")})
    check_gradients("norm_modulate", x=arguments["x"], norm=None, shift=arguments["shift"])


def test_an_add_with_no_gate_passes_its_gradient_on():
    incoming = rand(3, WIDTH)
    grads = check_gradients("gated_add", [incoming], ["kernel"], residual=leaf(3, WIDTH), x=leaf(3, WIDTH))
    assert {grad.data_ptr() for grad in grads} == {incoming.data_ptr()}


NAMES = ["residual", "x", "gate", "weight", "bias", "scale", "shift"]


def saved_by(function, arguments):
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        return function(**arguments), saved


@pytest.mark.parametrize("name", NAMES)
def test_only_what_is_needed_is_saved_and_computed(name, monkeypatch):
    tensors = block((1, TOKENS, WIDTH), (1, 1, WIDTH), FP32) | {n: leaf(WIDTH, dtype=FP32) for n in ("weight", "bias")}
    tensors = {other: t.requires_grad_(other == name) for other, t in tensors.items()}
    arguments = {"norm": Norm("layer", tensors.pop("weight"), tensors.pop("bias"))} | tensors
    (_, h), saved = saved_by(fusenorm.add_norm_modulate, arguments)
    large = {t.data_ptr() for t in saved if t.numel() > WIDTH}
    assert large == {h.data_ptr(), *([tensors["x"].data_ptr()] if name == "gate" else [])}
    assert h.requires_grad == (name in NAMES[:3])

    dispatch, counts = backward.dispatch, []
    monkeypatch.setattr(backward, "dispatch", lambda *args: counts.append(len(args[1].wanted)) or dispatch(*args))
    check_gradients("add_norm_modulate", **arguments)
    assert set(counts) == {1}


@pytest.mark.parametrize("indexed", [False, True])
@pytest.mark.parametrize("unused", [0, 1])
def test_one_result_is_unused(unused, indexed):
    incoming = [None if i == unused else rand(2, TOKENS, WIDTH) for i in range(2)]
    arguments = block((2, TOKENS, WIDTH), (2, 1 + indexed, WIDTH))
    index = torch.randint(2, (2, TOKENS), device=DEVICE) if indexed else None
    check_gradients("add_norm_modulate", incoming, **arguments, norm=trained("rms", WIDTH), index=index)


@pytest.mark.parametrize("layout", ["transposed", "every other", "one value", "offset"])
def test_gradients_and_streams_of_any_strides(layout):
    def strided():
        return {
            "transposed": lambda: rand(2, WIDTH, TOKENS).mT,
            "every other": lambda: rand(2, TOKENS, 2 * WIDTH)[..., ::2],
            "one value": lambda: rand(1).expand(2, TOKENS, WIDTH),
            "offset": lambda: rand(2, TOKENS + 1, WIDTH + 1)[:, 1:, 1:],
        }[layout]()

    arguments = block((2, TOKENS, WIDTH), (2, 1, WIDTH))
    arguments |= {} if layout == "one value" else {"residual": strided().requires_grad_()}
    check_gradients("add_norm_modulate", [strided(), strided()], **arguments, norm=trained("layer", WIDTH))


@pytest.mark.parametrize("rows", [1, 2, 7])
def test_fewer_rows_than_programs_and_poisoned_memory(rows, monkeypatch):
    empty = torch.empty
    monkeypatch.setattr(torch, "empty", lambda *args, **kwargs: empty(*args, **kwargs).fill_(float("nan")))
    norm = trained("layer", WIDTH, FP32, eps=0.0)
    check_gradients("add_norm_modulate", **block((rows, WIDTH), (WIDTH,), FP32), norm=norm)


def test_the_split_path_has_the_same_backward():
    arguments = block((2, TOKENS, 130), (2, 1, 130), FP32)
    check_gradients("add_norm_modulate", paths=("split", "kernel"), **arguments, norm=trained("layer", 130, FP32))


def test_the_norm_of_a_sum_that_is_not_written():
    def eager(residual, x, norm):
        return reference.add_norm_modulate(residual, x, norm, rounding="once" if x.itemsize < 8 else "eager")[0]

    arguments = {"residual": leaf(TOKENS, WIDTH), "x": leaf(TOKENS, WIDTH), "norm": trained("rms", WIDTH)}
    check_gradients("norm_modulate", functions=(norm_of_sum, eager), **arguments)


def angles(*shape):
    turns = torch.rand(shape, device=DEVICE) * 6
    return {"cos": turns.cos(), "sin": turns.sin()}


@pytest.mark.parametrize(("size", "pairs"), [(64, 32), (72, 20)])
@pytest.mark.parametrize("where", ["no norm", "per head", "across heads"])
@pytest.mark.parametrize("interleaved", [True, False])
def test_rope(interleaved, where, size, pairs):
    across, tables = where == "across heads", (TOKENS, 1, pairs) if size == 64 else (2, TOKENS, 3, pairs)
    norm = None if where == "no norm" else trained("rms" if size == 64 else "layer", size * 3 if across else size)
    x = rand(2, TOKENS, 3, 3, size)[:, :, 1].requires_grad_()  # as in a packed QKV
    check_gradients("norm_rope", x=x, **angles(*tables), interleaved=interleaved, norm=norm, across_heads=across)


@pytest.mark.parametrize("across", [False, True])
def test_rope_on_heads_that_lie_apart(across):
    x, incoming = (rand(2, 12, TOKENS, 128, dtype=FP32).transpose(1, 2) for _ in range(2))
    norm = trained("rms", 1536 if across else 128, FP32)
    options = {"interleaved": True, "norm": norm, "across_heads": across, "arithmetic": "complex"}
    check_gradients("norm_rope", [incoming], x=x.requires_grad_(), **angles(TOKENS, 1, 64), **options)


@pytest.mark.parametrize("tables", [False, True], ids=["fixed", "trained"])
@pytest.mark.parametrize("across", [False, True])
@pytest.mark.parametrize("interleaved", [True, False])
def test_rope_with_an_entry_per_channel(interleaved, across, tables):
    def eager(x, cos, sin, norm):
        exact = RopeOptions("norm_rope", None, interleaved, False, "separate", per_channel=True)
        return ROPE.reference(exact, RopeOperands(norm(x.flatten(2) if across else x).view_as(x), cos, sin))

    fused = partial(general_rope, interleaved=interleaved, across_heads=across, per_channel=True)
    arguments = {name: t.requires_grad_(tables) for name, t in angles(TOKENS, 1, 24).items()}
    arguments |= {"x": leaf(2, TOKENS, 3, 32, dtype=FP32), "norm": trained("rms", 96 if across else 32, FP32)}
    check_gradients("norm_rope", None, ("kernel", "torch" if tables else "kernel"), (fused, eager), **arguments)


RARE = {
    "RoPE tables": lambda: (
        {"x": leaf(2, 3, 2, 16, dtype=FP32), "interleaved": False, "norm": Norm("layer")}
        | {name: t.requires_grad_() for name, t in angles(3, 1, 4).items()}
    ),
    "an odd head": lambda: {"x": leaf(2, 3, 2, 9, dtype=FP32), "interleaved": True} | angles(3, 1, 4),
    "a very wide row": lambda: {"x": leaf(1, 16400, dtype=FP32), "norm": trained("rms", 16400, FP32)},
    "a weight per head": lambda: {"x": leaf(4, 3, 8, dtype=FP32), "norm": Norm("rms_unfused", leaf(3, 8, dtype=FP32))},
    "a larger result": lambda: block((3, 8), (8,), FP32) | {"norm": Norm("layer"), "scale": leaf(2, 1, 8, dtype=FP32)},
    "unequal tables": lambda: (
        block((2, 3, 8), (2, 2, 8), FP32)
        | {"norm": None, "shift": leaf(1, 3, 8, dtype=FP32), "index": torch.tensor([[1, 0, 1]], device=DEVICE)}
    ),
}


@pytest.mark.parametrize("case", RARE)
def test_rare_cases_go_back_through_pytorch(case):
    arguments = RARE[case]()
    op = "norm_rope" if "cos" in arguments else "add_norm_modulate" if "residual" in arguments else "norm_modulate"
    forward = "split" if case in ("a weight per head", "a larger result") else "kernel"
    check_gradients(op, paths=(forward, "torch"), **arguments)


@pytest.mark.parametrize("op", ["gated_add", "add_norm_modulate", "once", "norm_rope"])
def test_double_backward(op):
    arguments = block((2, 3, 16), (2, 2, 16), FP32) | {"index": torch.tensor([[1, 0, 1]], device=DEVICE)}
    norm = trained("layer", 16, FP32)
    if op == "norm_rope":
        arguments = {"x": leaf(2, 3, 2, 16, dtype=FP32), "norm": norm, "interleaved": True} | angles(3, 1, 6)
    elif op == "gated_add":
        del arguments["scale"], arguments["shift"]
    else:
        op, arguments = "add_norm_modulate", arguments | {"norm": norm, "rounding": "once" if op == "once" else "eager"}

    def penalty(function, **arguments):
        loss = sum(y.sin().sum() for y in torch.utils._pytree.tree_leaves(function(**arguments)))
        inputs = [t for t in (*arguments.values(), norm.weight) if getattr(t, "requires_grad", False)]
        grads = torch.autograd.grad(loss, inputs, create_graph=True, allow_unused=True)
        return sum(grad.square().sum() for grad in grads if grad is not None)

    one = [torch.ones((), device=DEVICE)]
    _, got, calls = traced(partial(penalty, getattr(fusenorm, op)), arguments, one)
    assert [path for _, path in calls] == ["kernel", "torch", "kernel"]
    torch.testing.assert_close(got, differentiate(partial(penalty, getattr(reference, op)), arguments, one)[1], **LOOSE)


LOOSE = {"rtol": 1e-3, "atol": 1e-3}


@pytest.mark.parametrize(
    ("kind", "affine", "bias"),
    [("LayerNorm", 1, 1), ("LayerNorm", 1, 0), ("LayerNorm", 0, 0), ("RMSNorm", 1, 0), ("RMSNorm", 0, 0)],
)
@pytest.mark.parametrize("shape", [WIDTH, (3, 16)], ids=str)
def test_the_modules(kind, affine, bias, shape):
    options = {"elementwise_affine": affine, "device": DEVICE} | ({"bias": bias} if kind == "LayerNorm" else {})
    stock, ours = (getattr(package, kind)(shape, **options) for package in (torch.nn, fusenorm.nn))
    for parameter in stock.parameters():
        parameter.data.normal_()
    ours.load_state_dict(stock.state_dict())
    assert isinstance(ours, type(stock)) and repr(ours) == repr(stock)
    x = leaf(2, TOKENS, *stock.normalized_shape, dtype=FP32)
    incoming = rand(*x.shape, dtype=FP32)
    with cuda_arithmetic(), torch.autograd.set_multithreading_enabled(False), fusenorm.trace() as calls:
        got = torch.autograd.grad(y := ours(x), [x, *ours.parameters()], incoming)
        with torch.no_grad():
            assert_same_bits(y, stock(x))
    assert [call.path for call in calls] == ["kernel", "kernel"]
    torch.testing.assert_close(got, torch.autograd.grad(stock(x), [x, *stock.parameters()], incoming), **LOOSE)


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize(("weight", "dtype"), [(FP32, FP32), (FP32, BF16), (BF16, BF16)], ids=str)
@pytest.mark.parametrize("kind", ["LayerNorm", "RMSNorm"])
def test_the_modules_follow_pytorchs_rules_for_dtypes(kind, weight, dtype, autocast):
    stock, ours = (getattr(package, kind)(64, device=DEVICE, dtype=weight) for package in (torch.nn, fusenorm.nn))
    x = rand(2, 3, 64, dtype=dtype)
    if GPU and kind == "LayerNorm" and weight != dtype and not autocast:
        with pytest.raises(RuntimeError, match="BFloat16"):
            ours(x)
        return
    with cuda_arithmetic(), torch.no_grad(), torch.autocast(DEVICE, BF16, autocast), fusenorm.trace() as calls:
        assert_same_bits(ours(x), stock(x))
    fused = {"LayerNorm": GPU if autocast else weight == dtype, "RMSNorm": not autocast or dtype == FP32}[kind]
    assert [call.path for call in calls] == ["kernel" if fused else "torch"]
