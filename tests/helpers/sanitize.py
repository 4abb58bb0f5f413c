"""Launch each branch of each kernel once, at small and ragged sizes, for compute-sanitizer.

    export PYTHONPATH=src PYTORCH_NO_CUDA_MEMORY_CACHING=1
    for tool in memcheck racecheck; do
        compute-sanitizer --tool $tool --kernel-name-exclude kns=last_dim_kernel python tests/helpers/sanitize.py
    done

With no caching each tensor is an allocation of its own, so a step outside it is seen. The excluded kernels
are PyTorch's own for weight norm, which give the expected values here and read past their operands.
racecheck reports one false hazard in the convolution: the byte of shared memory by which Triton gives each warp its
role. In the machine code, a barrier of the whole program lies between each write of it and each read. Four roles that
only store a number get the same report, once the first role's warps meet at a barrier of their own.
`sanitize.py I N` runs the I-th of N parts, counted from 0.
"""

import sys
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

import chains
import compiling
import torch
import written_orders
from support import BF16, DEVICE, FP32, as_tuple, assert_same_bits, cuda_arithmetic

import fusenorm
from fusenorm import Norm, reference
from fusenorm.bench import contracts
from fusenorm.compat import sglang, wangp
from fusenorm.dispatch import core
from fusenorm.dispatch.exactness import Allowed
from fusenorm.ops.activation.functions import activation
from fusenorm.ops.activation.operands import FUNCTIONS
from fusenorm.ops.chain.functions import chain
from fusenorm.ops.chain.operands import ChainOptions
from fusenorm.ops.chain.plan import CHAIN
from fusenorm.ops.channel.functions import channel_norm_into
from fusenorm.ops.column_sum.functions import column_sum
from fusenorm.ops.convolution.launch import Variant, run_variant
from fusenorm.ops.group import plan as group_plan
from fusenorm.ops.group.spec import FORMS
from fusenorm.ops.loss.functions import cross_entropy
from fusenorm.ops.pointwise.functions import pointwise
from fusenorm.ops.rope.functions import general_rope
from fusenorm.ops.rope.operands import RopeOperands, RopeOptions
from fusenorm.ops.rope.plan import ROPE
from fusenorm.runtime.device import has_fp8, is_tested_hopper


class Case(NamedTuple):
    name: str
    fused: Callable
    eager: Callable
    arguments: dict


def later_group_norm(**arguments):
    with mock.patch.object(core, "_plans", {}), mock.patch.object(group_plan, "require_form") as require_form:
        require_form.return_value = Allowed(FORMS[-1], "")
        return fusenorm.group_norm(**arguments)


def written_group_norm(input, num_groups, weight, bias, activation):
    y = written_orders.group_norm_beside(input, num_groups, weight, bias, form=FORMS[-1])
    return torch.nn.functional.silu(y) if activation else y


def summed_columns(x, y, scale):
    return column_sum([x, y, scale], 1, 2, FP32, FP32)


def written_column_sums(x, y, scale):
    with compiling.arithmetic():
        return (x * (y * scale)).sum(1, keepdim=True)


def own_convolution(x, weight):
    variant, cached = Variant((), None, block=32, padding=((1, 0), (1, 1), (1, 1))), x[:, :, :1]
    parts = [t.contiguous(memory_format=torch.channels_last_3d) for t in (x[:, :, 1:], cached)]
    return run_variant(variant, parts[0], weight, parts[1]).contiguous()


def padded_convolution(x, weight):
    return torch.conv3d(torch.nn.functional.pad(x, (1, 1, 1, 1, 1, 0)).double(), weight.double()).to(x.dtype)


def wide_cross_entropy(logits, target, reduction):
    return torch.nn.functional.cross_entropy(logits.float(), target, reduction=reduction)


def cases(device):
    def new(*shape, dtype=BF16):
        return torch.randn(shape, device=device).to(dtype)

    def wide(*shape):
        return new(*shape, dtype=FP32)

    def leaf(*shape):
        return wide(*shape).requires_grad_()

    def index(entries, *shape):
        return torch.randint(entries, shape, device=device)

    def op(function, name, **arguments):
        return Case(f"{function}: {name}", getattr(fusenorm, function), getattr(reference, function), arguments)

    def compat(function, name, **arguments):
        return Case(f"{function.__name__}: {name}", function, getattr(contracts, function.__name__), arguments)

    def block(name, norm, length, width, make=new, **changes):
        arguments = {"residual": make(2, length, width), "x": make(2, length, width)}
        arguments |= {table: make(2, 1, width) for table in ("gate", "scale", "shift")}
        return op("add_norm_modulate", name, norm=norm, **arguments | changes)

    def in_place(case, **outputs):
        case.arguments.update({output: case.arguments[name] for output, name in outputs.items()})
        return case

    def indexed(make, width):
        return {table: make(2, 3, width) for table in ("gate", "scale", "shift")} | {"index": index(3, 2, 5)}

    def turn(name, heads, size, pairs, interleaved, norm=None, table_heads=1, make=new, **options):
        tables = {table: wide(3, table_heads, pairs) for table in ("cos", "sin")}
        arguments = {"x": make(2, 3, heads, size), "interleaved": interleaved, "norm": norm}
        return op("norm_rope", name, **arguments | tables | options)

    def per_channel(interleaved, make=new):
        def eager(x, cos, sin, interleaved, per_channel):
            options = RopeOptions("norm_rope", None, interleaved, False, "separate", per_channel=per_channel)
            return ROPE.reference(options, RopeOperands(x, cos, sin))

        arguments = {"x": make(2, 3, 3, 24), "cos": wide(3, 1, 20), "sin": wide(3, 1, 20), "interleaved": interleaved}
        return Case("norm_rope: per channel", general_rope, eager, arguments | {"per_channel": True})

    def by_axes(grid, heads, size, pad):
        widths = [len(range(a, heads * size // 2 - pad, len(grid))) for a in range(len(grid))]
        cos, sin = ([new(n, width) for n, width in zip(grid, widths, strict=True)] for _ in range(2))
        cache = SimpleNamespace(num_attention_heads=heads, pad_size=pad, rope_axes=range(len(grid)))
        layout = SimpleNamespace(grid_sizes=grid, axis_cos=cos, axis_sin=sin)
        x = new(1, torch.Size(grid).numel(), heads * size)
        return compat(wangp.split_rope, f"{len(grid)} axes", x=x, cache=cache, layout=layout)

    def weight(name, shape, dim):
        return op("weight_norm", name, v=leaf(*shape), g=leaf(shape[dim]), dim=dim)

    def activated(name, function, **arguments):
        def eager(x, factor=1):
            return (FUNCTIONS[function](x) if function else x) * factor

        return Case(f"activation: {name}", partial(activation, function), eager, arguments)

    yield op("gated_add", "split along the row", residual=new(3, 1031), x=new(3, 1031), gate=new(1031))
    yield op("gated_add", "transposed", residual=new(70, 131).T, x=new(131, 70), gate=(wide(70), new(131, 1)))
    yield block("many rows to a program", Norm("layer", new(72), new(72)), 9, 72)
    yield block("held in pieces", Norm("rms", new(1156)), 3, 1156, rounding="once")
    yield block("the written-out order", Norm("rms_unfused", new(1156)), 9, 1156)
    yield op("norm_modulate", "an odd width", x=new(5, 67)[:, ::2], norm=Norm("rms_unfused"), shift=new(35)[1:])
    yield block("indexed", Norm("layer"), 5, 72, **indexed(new, 72))
    yield block("transposed", Norm("layer"), 19, 1156, residual=new(2, 1156, 19).mT)
    yield op("norm_modulate", "transposed, even", x=new(72, 24).T, norm=Norm("layer"), scale=new(72))
    yield op("norm_modulate", "transposed, streamed", x=new(5124, 3).T, norm=Norm("rms"))
    yield in_place(block("in place", Norm("rms"), 3, 72), out="x", residual_out="residual")
    yield in_place(block("streamed, in place", Norm("rms"), 1, 16388), out="residual", residual_out="x")
    tables = {f"{table}{i}": new(2, 72) for table in ("scale", "shift", "gate") for i in (0, 1)}
    others = {"weight": None, "bias": None, "index": index(2, 2, 5), "eps": 1e-6}
    yield compat(sglang.fuse_layernorm_scale_shift_gate_select01_kernel, "passed", x=new(2, 5, 72), **tables, **others)

    yield turn("per head", 5, 72, 36, True, Norm("rms", new(72)), arithmetic="complex")
    yield turn("partial, tables per head", 3, 72, 10, True, table_heads=3)
    yield turn("halves, partial", 5, 72, 20, False, Norm("layer", new(72), new(72)), arithmetic="addcmul")
    yield turn("a head in pieces", 2, 1156, 578, True, Norm("rms"))
    yield turn("across held heads", 17, 4, 2, True, Norm("rms", new(68)), across_heads=True)
    yield turn("across heads, halves", 17, 68, 30, False, Norm("rms", new(1156)), across_heads=True)
    apart = new(2, 3, 3, 24).transpose(1, 2)
    yield turn("across heads that lie apart", 3, 24, 12, True, Norm("rms"), x=apart, across_heads=True)
    yield in_place(turn("in place", 9, 72, 24, True, Norm("rms")), out="x")
    yield in_place(turn("halves, in place", 9, 72, 24, False, Norm("rms")), out="x")
    yield per_channel(True)
    yield per_channel(False)
    yield by_axes((2, 1, 3), 5, 24, 7)
    yield by_axes((3,), 3, 6, 0)

    yield activated("gated", "silu", x=new(3, 1031), factor=new(3, 1031))
    yield activated("into a slice", "gelu tanh", x=new(19, 72), out=new(19, 80)[:, 8:])
    yield activated("a copy", None, x=new(19, 7), out=new(19, 9)[:, 2:])

    def last(*shape, dtype=BF16):
        return new(shape[0], *shape[2:], shape[1], dtype=dtype).movedim(-1, 1)

    def summed(name, x, kind=None, **addends):
        def fused(x, bias=None, residual=None):
            parts, out = (x, bias, residual, bias if residual is not None else None), torch.empty_like(x)
            if kind is None:
                return pointwise(parts, x.new_empty(x.shape), ("mul 0.3", "silu"))
            return channel_norm_into(out, parts, kind, 1e-6, (), (), x.contiguous().stride(), torch.empty_like(x))

        def eager(x, bias, residual=None):
            h = (x + bias if residual is None else (x + bias) + (residual + bias)).contiguous()
            return FUNCTIONS["silu"](h * 0.3) if kind is None else reference.channel_norm(h, kind, eps=1e-6)

        return Case(f"{'channel_norm' if kind else 'pointwise'}: {name}", fused, eager, {"x": x} | addends)

    affine = {"weight": new(6), "bias": new(6), "activation": "silu"}
    yield op("group_norm", "a few elements", input=new(2, 6, 7, 5), num_groups=2, out=last(2, 6, 7, 5), **affine)
    yield op("group_norm", "deep loads", input=new(1, 6, 5800), num_groups=2, **affine)
    yield op("group_norm", "odd, subnormal", input=wide(1, 2, 16411) * 1e-39, num_groups=2)
    yield in_place(op("group_norm", "in place", input=last(2, 6, 9, 8), num_groups=3, **affine), out="input")
    for name, maps, groups in (
        ("vectors", new(1, 6, 5804), 3), ("channels-last", last(1, 6, 77, 75), 2), ("serial", last(2, 6, 45, 47), 6),
    ):  # fmt: skip
        arguments = {"input": maps, "num_groups": groups, **affine}
        yield Case(f"group_norm: a later form, {name}", later_group_norm, written_group_norm, arguments)
    yield op("channel_norm", "contiguous", x=new(2, 70, 7, 5), kind="l2", weight=new(70), factor=2.0, activation="silu")
    yield in_place(op("channel_norm", "vectors, in place", x=last(1, 136, 3, 5), kind="rms_divided"), out="x")
    yield op("channel_norm", "rounded", x=new(1, 96, 4, 6), kind="l2_rounded")
    yield summed("a sum", last(2, 72, 5, 12), "rms", bias=new(72, 1, 1), residual=last(2, 72, 5, 12))
    yield summed("two layouts", last(2, 70, 9, 8), bias=new(70, 1, 1), residual=new(2, 70, 9, 8))
    yield summed("odd", last(1, 3, 9, 7, dtype=FP32), bias=wide(3, 1, 1))

    yield weight("first", (5, 300), 0)
    yield weight("first, looped", (2, 8200), 0)
    yield weight("first, in two stages", (2, 33001), 0)
    yield weight("last", (70, 9), 1)
    yield weight("last, in two stages", (1100, 5), 1)
    yield weight("last, many long columns", (1030, 1027), 1)

    yield block("backward, many rows to a tile", Norm("layer", leaf(72), leaf(72)), 9, 72, leaf)
    yield block("backward, in pieces", Norm("rms", leaf(1156)), 3, 1156, leaf, rounding="once", scale=leaf(2, 3, 1156))
    yield block("backward, indexed", Norm("rms"), 5, 72, leaf, **indexed(leaf, 72))
    yield op("gated_add", "backward", residual=leaf(3, 1031), x=leaf(3, 1031), gate=(leaf(1031), leaf(3, 1031)))
    yield turn("backward, per head", 5, 72, 20, True, Norm("rms", leaf(72)), make=leaf)
    yield turn("backward, across heads", 3, 24, 10, False, Norm("rms", leaf(72)), make=leaf, across_heads=True)
    yield per_channel(True, leaf)

    def chained(name, function, *inputs):
        def fused(text, operands):
            return tuple(map(chains.comparable, chain(text, operands)))

        def eager(text, operands):
            return tuple(map(chains.comparable, CHAIN.reference(ChainOptions("chain", text), operands)))

        (call,) = chains.calls_in(function, *inputs)
        return Case(f"chain: {name}", fused, eager, call)

    yield chained("many rows to a program", chains.modulated, *chains.rows(new, 9, 72))
    yield chained("held in pieces", chains.modulated, *chains.rows(new, 3, 1156))
    yield chained("RoPE, interleaved", chains.rotated, *chains.heads(new, 3, 5, 72))
    yield chained("RoPE, halves, two streams", chains.rotated_halves, *chains.heads(new, 3, 5, 64))
    yield chained("softmax", chains.attention_weights, *chains.rows(new, 9, 72))
    yield chained("softmax, a long row", chains.attention_weights, *chains.rows(new, 3, 2100))
    yield chained("log-softmax", chains.log_probabilities, *chains.rows(new, 9, 72))
    yield chained("a norm's backward", chains.norms_gradient, *chains.rows(new, 9, 1156))
    yield chained("softmax's backward", chains.scores_gradient, *chains.rows(new, 9, 72))
    for rows in (70, 1100):
        factors = {"x": new(2, rows, 132), "y": new(2, rows, 132), "scale": wide(2, rows, 1)}
        yield Case(f"column_sum: {rows} rows", summed_columns, written_column_sums, factors)
    for filters in (3, 96, 200) if is_tested_hopper(torch.device(device, 0)) else ():
        whole_numbers = {"x": index(3, 2, 72, 3, 9, 67).to(BF16), "weight": index(3, filters, 72, 3, 3, 3).to(BF16)}
        yield Case(f"convolution: {filters} filters", own_convolution, padded_convolution, whole_numbers)
    for width in (12_288, 12_801):
        labelled = {"logits": leaf(5, width), "target": index(width, 5), "reduction": "none"}
        yield Case(f"loss: {width} classes", cross_entropy, wide_cross_entropy, labelled)
    yield chained("narrow rows, after a permute", chains.permuted, *chains.maps(new, 96, 5))
    yield chained("int8", chains.to_int8, *chains.rows(new, 9, 1156))
    if device == "cpu" or has_fp8(torch.device(device)):
        yield chained("fp8", chains.to_fp8, *chains.rows(new, 9, 72))


def evaluate(function, arguments):
    """The results, and the gradients of whatever needs them."""
    norm = arguments.get("norm") or Norm("rms")
    given = [t for value in (*arguments.values(), norm.weight, norm.bias) for t in as_tuple(value)]
    leaves = [t for t in given if getattr(t, "requires_grad", False)]
    with torch.autograd.set_multithreading_enabled(False):  # `trace` sees its own thread
        results = as_tuple(function(**arguments))
        incoming = [torch.arange(t.numel(), device=t.device).view(t.shape).sin() for t in results]
        return results, torch.autograd.grad(results, leaves, incoming) if leaves else ()


def check(case):
    inputs = {name: value for name, value in case.arguments.items() if name not in ("out", "residual_out")}

    def eager(**inputs):
        return case.eager(**inputs | ({"x": inputs["x"].clone()} if case.fused is wangp.split_rope else {}))

    want_grads = evaluate(eager, inputs)[1]
    with cuda_arithmetic():
        with torch.no_grad():
            want = as_tuple(eager(**inputs))
        with fusenorm.trace() as calls:
            got, grads = evaluate(case.fused, case.arguments)
    assert [call.path for call in calls] == ["kernel"] * (1 + bool(grads)), calls
    for result, expected in zip(got, want, strict=True):
        assert_same_bits(result.detach(), expected)
    torch.testing.assert_close(grads, want_grads, rtol=1e-3, atol=1e-3)


def main(part=0, parts=1):
    torch.manual_seed(0)
    chosen = list(cases(DEVICE))[part::parts]
    for case in chosen:
        print(case.name, flush=True)
        check(case)
    print(f"{len(chosen)} cases ran on kernels and gave PyTorch's results")


if __name__ == "__main__":
    if not torch.cuda.is_available():
        sys.exit("sanitize.py needs a CUDA GPU")
    main(*map(int, sys.argv[1:]))
