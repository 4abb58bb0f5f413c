"""Random calls against the reference, bit for bit, with guards around every buffer.

| Variable | Meaning | With a GPU | Without |
|---|---|---|---|
| PROPERTY_CONFIGURATIONS | How many are drawn. Each compiles a kernel or two | 110 | 50 |
| PROPERTY_CASES | Calls for each | 16 | 2 |
| PROPERTY_SEED | Another one draws others | 0 | 0 |

Gradients get an eighth as many configurations again. The run ends with the number of cases that took each path.
After a change to what the kernels share, run 440 on a GPU.
"""

import itertools
import math
import os
import re
from collections import Counter
from dataclasses import dataclass

import hypothesis
import pytest
import strategies
import torch
from hypothesis import HealthCheck, Phase
from strategies import Case
from support import GPU, as_tuple, assert_same_bits, cuda_arithmetic

import fusenorm
from fusenorm import Norm, reference
from fusenorm.eager import aten
from fusenorm.ops.weight.functions import weight_norm_backward

CONFIGURATIONS = int(os.environ.get("PROPERTY_CONFIGURATIONS", 110 if GPU else 50))
CASES = int(os.environ.get("PROPERTY_CASES", 16 if GPU else 2))
SEED = int(os.environ.get("PROPERTY_SEED", 0))
PER_SHARD = 5

pytestmark = pytest.mark.filterwarnings("ignore:ComplexHalf")


def shards(share):
    """Many small items, so that pytest-xdist can spread the compiles."""
    return pytest.mark.parametrize("shard", range(max(round(CONFIGURATIONS * share / PER_SHARD), 1)))


@pytest.fixture
def explore(request):
    """Runs `check(configuration, seed)`, which returns the path that it took, and counts the paths."""

    def run(configurations, check, cases=CASES, title="forward"):
        paths = Counter()

        @hypothesis.seed(f"{request.node.name} {SEED}")
        @hypothesis.settings(
            max_examples=PER_SHARD, derandomize=True, database=None, deadline=None,
            suppress_health_check=list(HealthCheck), report_multiple_bugs=False,
            phases=[Phase.generate] if GPU else [Phase.generate, Phase.shrink],  # each step would compile
        )  # fmt: skip
        @hypothesis.given(configurations, hypothesis.strategies.integers(0, 2**31))
        def holds(configuration, seed):
            hypothesis.assume(seed)  # or every shard would begin with the same, simplest example
            for case in range(seed, seed + cases):
                paths[check(configuration, case)] += 1

        request.node.user_properties.append((f"random {title} cases", counts := {}))
        try:
            holds()
        finally:
            counts.update(paths)

    return run


def tensors_of(arguments):
    norm = arguments.get("norm")
    values = [*arguments.values(), *([norm.weight, norm.bias] if norm else [])]
    values = [t for value in values for t in (value if isinstance(value, tuple) else [value])]
    return [t for t in values if isinstance(t, torch.Tensor)]


def is_ordered(t):
    strides = list(t.stride())
    tied = len(strides) > 1 and t.shape[-1] > 1 and strides[-1] == strides[-2]
    return 0 not in strides and strides == sorted(strides, reverse=True) and not tied


def sensible_paths(arguments, shape, stream):
    """What docs/api.md and docs/numerics.md promise. The norm sees a tensor of the shape `stream`."""
    norm, tensors = arguments.get("norm"), tensors_of(arguments)
    dtypes = {t.dtype for t in tensors if t.is_floating_point()}
    if torch.float64 in dtypes or any(t.numel() == 0 or (t.ndim == 0 and len(dtypes) > 1) for t in tensors):
        return {"torch"}
    if shape != stream:
        return {"kernel", "split"}
    if norm is None:
        return {"kernel"}
    if stream[-1] % 4:
        return {"split"} if stream[-1] >= 128 or norm.kind == "layer" else {"kernel", "split"}
    sources = tensors_of({name: arguments.get(name) for name in ("residual", "x", "gate")})
    usual = all(map(is_ordered, sources)) and all(t.data_ptr() % 16 == 0 for t in tensors)
    return {"kernel"} if usual and (norm.bias is None or norm.weight is not None) else {"kernel", "split"}


def steps(t):
    return [stride for n, stride in zip(t.shape, t.stride(), strict=True) if n > 1]


def check_call(op, case, arguments, outputs, stream):
    with cuda_arithmetic():
        want = as_tuple(getattr(reference, op)(**arguments))
        layouts, want = [None if t is arguments["x"] else steps(t) for t in want], [t.clone() for t in want]
        given = case.outputs(outputs, arguments, want)
        with case.guards, fusenorm.trace() as calls:
            got = as_tuple(getattr(fusenorm, op)(**arguments, **given))
    (call,) = calls
    assert call.op == op
    assert call.path in sensible_paths(arguments, want[0].shape if op != "norm_rope" else stream, stream), call
    assert bool(call.reason) == (call.path != "kernel")
    for name, result, expected, strides in zip(("out", "residual_out"), got, want, layouts, strict=False):
        assert_same_bits(result, expected)
        assert given.get(name, result) is result
        # On a CPU, PyTorch first copies operands of another dtype, which can change the order of their dimensions.
        if strides and name not in given and (GPU or len({t.dtype for t in tensors_of(arguments)}) == 1):
            assert call.path != "kernel" or steps(result) == strides
    case.guards.assert_intact()
    return call.path


def check_row(row, seed):
    case = Case(seed)
    arguments = case.row_arguments(row)
    stream = arguments["x"].shape
    if "residual" in arguments:
        stream = reference.gated_add(*map(arguments.get, ("residual", "x", "gate")), index=arguments["index"]).shape
    return check_call(row.op, case, arguments, row.outputs, stream)


def check_rope(rope, seed):
    case = Case(seed)
    arguments = case.rope_arguments(rope)
    x = arguments["x"]
    return check_call("norm_rope", case, arguments, rope.outputs, x.flatten(3 - arguments["across_heads"]).shape)


def check_weight(weight, seed):
    case, dim = Case(seed), weight.dim
    shape = list(weight.others)
    shape.insert(max(dim, 0), count := case.random.choice(weight.counts))
    v, g = case.operand(weight.v, shape), case.operand(weight.g, [1 if dim == -1 else count])
    path = "kernel" if dim in (0, v.ndim - 1) else "torch"
    with cuda_arithmetic(), fusenorm.trace() as calls:
        want = [reference.weight_norm(v, g, dim)]
        with case.guards:
            got = [fusenorm.weight_norm(v, g, dim)]
        if weight.w_grad and path == "kernel":
            operands = case.operand(weight.w_grad, shape), v, g, aten.weight_norm_interface(v, g, dim)[1], dim
            want += aten.weight_norm_backward(*operands)
            with case.guards:
                got += weight_norm_backward(*operands)
    assert {call.path for call in calls} == {path}, calls
    for result, expected in zip(got, want, strict=True):
        assert_same_bits(result, expected)
    case.guards.assert_intact()
    return path


def in_fp64(arguments):
    """The same formula on new leaves, with none of the options that would round to fp32 on the way."""

    def widened(t):
        if isinstance(t, tuple):
            return tuple(map(widened, t))
        floating = isinstance(t, torch.Tensor) and t.is_floating_point()
        return t.detach().double().requires_grad_(t.requires_grad) if floating else t

    exact = {name: widened(value) for name, value in arguments.items() if name not in ("rounding", "arithmetic")}
    if norm := arguments.get("norm"):
        kind = "layer" if norm.kind == "layer" else "rms"
        exact["norm"] = ExactNorm(Norm(kind, eps=norm.eps), widened(norm.weight), widened(norm.bias), norm.unit_offset)
    return exact


@dataclass
class ExactNorm:
    plain: Norm
    weight: torch.Tensor | None
    bias: torch.Tensor | None
    unit_offset: bool

    def __call__(self, x):
        y = self.plain(x) if self.weight is None else self.plain(x) * (self.weight + self.unit_offset)
        return y if self.bias is None else y + self.bias


def gradients_of(results, incoming, arguments):
    """Straight from autograd's engine: `torch.autograd.grad` would switch the guards off while it runs."""
    inputs = tuple(t for t in tensors_of(arguments) if t.requires_grad)
    used = [(y, dy.to(y.dtype)) for y, dy in zip(results, incoming, strict=True) if dy is not None and y.requires_grad]
    if not used:
        return [None] * len(inputs)
    with torch.autograd.set_multithreading_enabled(False):
        run = torch.autograd.Variable._execution_engine.run_backward
        return run(*zip(*used, strict=True), False, False, inputs, allow_unreachable=True, accumulate_grad=False)


def check_gradient(gradient, seed):
    case, rope = Case(seed, special=False), isinstance(gradient.call, strategies.Rope)
    op = "norm_rope" if rope else gradient.call.op
    arguments = case.rope_arguments(gradient.call) if rope else case.row_arguments(gradient.call)
    floats = [t for t in tensors_of(arguments) if t.is_floating_point()]
    with cuda_arithmetic():
        want = [t.clone() for t in as_tuple(getattr(reference, op)(**arguments))]
    for t in list(itertools.compress(floats, gradient.needed)) or floats[:1]:
        t.requires_grad_()

    def centred(shape, dtype):  # so that long sums stay within fp16
        return (case.values(shape, torch.float32) - 0.3).to(dtype)

    incoming = [
        layout and case.operand(layout._replace(dtype=y.dtype), y.shape, centred)
        for layout, y in zip(gradient.incoming, want, strict=True)
    ]
    with case.guards, fusenorm.trace() as calls:
        with cuda_arithmetic():
            results = as_tuple(getattr(fusenorm, op)(**arguments))
        got = gradients_of(results, incoming, arguments)
    case.guards.assert_intact()
    paths = [call.path for call in calls]
    assert [call.op for call in calls] == [op, f"{op}_backward"][: len(calls)]
    if paths[0] != "torch":
        for result, expected in zip(results, want, strict=True):
            assert_same_bits(result.detach(), expected)
    if paths[1:] == ["torch"]:
        assert re.search("RoPE table|head size is odd|larger than the stream|no dimensions", calls[1].reason), calls

    exact = in_fp64(arguments)
    expected = gradients_of(as_tuple(getattr(reference, op)(**exact)), incoming, exact)
    # A wrong term is as large as a right one. Rounding is far smaller, but grows with the length of a sum.
    noise = max(2**-16, *(2 * torch.finfo(t.dtype).eps for t in floats)) * (4 if "torch" in paths else 1)
    for t, grad, right in zip([t for t in floats if t.requires_grad], got, expected, strict=True):
        assert (grad is None) == (right is None)
        if grad is not None and want[0].numel():
            assert (grad.shape, grad.dtype) == (t.shape, t.dtype)
            size = right.abs().max() + 4 * math.sqrt(want[0].numel() / t.numel())
            assert (grad - right).abs().max() <= noise * size, (calls, t.shape)
    return paths[1] if paths[1:] else "torch" if paths == ["torch"] else "passed on"


@shards(0.3)
def test_add_norm_modulate(shard, explore):
    explore(strategies.row_configurations("add_norm_modulate"), check_row)


@shards(0.25)
def test_norm_rope(shard, explore):
    explore(strategies.rope_configurations(), check_rope)


@shards(0.25)
def test_norm_modulate(shard, explore):
    explore(strategies.row_configurations("norm_modulate"), check_row)


@shards(0.1)
def test_weight_norm(shard, explore):
    explore(strategies.weight_configurations(), check_weight)


@shards(0.1)
def test_gated_add(shard, explore):
    explore(strategies.row_configurations("gated_add"), check_row)


@shards(0.125)
def test_gradients(shard, explore):
    op = ["add_norm_modulate", "norm_rope", "norm_modulate", "add_norm_modulate", "gated_add"][shard % 5]
    explore(strategies.gradient_configurations(op), check_gradient, max(CASES // 4, 1), "gradient")
