"""On an untested GPU, each kernel is compared with its twin. Such a GPU is imitated on the device under test."""

import functools
import importlib
import inspect
import linecache
import re

import chains
import offline
import pytest
import sanitize
import torch
import torch.nn.functional as F
from compiling import back_end
from support import BF16, DEVICE, FP32, GPU, as_tuple, assert_same_bits, check, cuda_arithmetic, rand
from torch.utils.checkpoint import checkpoint

import fusenorm
from fusenorm import Norm
from fusenorm.bench.case import Maker
from fusenorm.bench.cases import CASES
from fusenorm.compiler import inductor
from fusenorm.compiler.backend import Backend
from fusenorm.compiler.checking import untested
from fusenorm.dispatch import core, samples, selfcheck, twin
from fusenorm.dispatch.operands import memory_by_field
from fusenorm.ops.activation.functions import activation
from fusenorm.ops.chain import launch as chain_launch
from fusenorm.ops.chain.functions import chain
from fusenorm.ops.pointwise.functions import pointwise
from fusenorm.ops.rope.by_axes import axis_rope
from fusenorm.ops.row import trial as row_trial
from fusenorm.ops.weight import trial as weight_trial
from fusenorm.runtime import launch
from fusenorm.runtime.layout import Memory

wide = functools.partial(rand, dtype=FP32)


@pytest.fixture
def doubted(imitate, monkeypatch):
    """The interpreter is too slow for millions of results, so there the built draws have to show each fault."""
    if not GPU:
        monkeypatch.setattr(twin, "_RESULTS", 2**12)
        monkeypatch.setattr(twin, "_MOST_DRAWS", 2)
        monkeypatch.setattr(row_trial, "_DRAWN_ELEMENTS", 1)
        monkeypatch.setattr(weight_trial, "_SIZES", (4, 8))
    imitate(untested=True, interpreted=False)
    for name in ("require_form", "require_silu") * (not GPU):  # their trials take the interpreter a minute
        module = importlib.import_module("fusenorm.ops.group.plan")
        monkeypatch.setattr(module, name, functools.partial(assuming, getattr(module, name)))


def assuming(require, *args):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("fusenorm.dispatch.exactness.verdict_of", lambda check, device: check.assumed)
        return require(*args)


def run(call):
    with cuda_arithmetic(), fusenorm.trace() as calls:
        return as_tuple(call()), calls


def compared():
    """The verdicts of the comparisons with a twin."""
    return {key: held for key, held in selfcheck._verdicts.items() if "Variant" in repr(key)}


def changed_copy(name, old, new):
    """The namespace of a copy of a module, in whose source one piece is replaced."""
    module = importlib.import_module(f"fusenorm.{name}")
    source = inspect.getsource(module)
    assert source.count(old) == 1 or not old
    source = source.replace(old, new) if old else source
    file, namespace = f"<changed {hash(source):x}>", {"__name__": module.__name__, "__package__": module.__package__}
    linecache.cache[file] = (len(source), None, source.splitlines(keepends=True), file)
    exec(compile(source, file, "exec"), namespace)
    return namespace


def break_kernels(monkeypatch, kernels, file, old, new):
    """Make the kernels of one module those of a copy, for which a piece of `file` was replaced."""
    changed = changed_copy(file, old, new)
    if file != kernels:
        helpers, changed = changed, changed_copy(kernels, "", "")
        changed.update({name: helpers[name] for name in changed.keys() & helpers.keys() if name[0] != "_"})
    load = launch.Kernel.load
    monkeypatch.setattr(launch.Kernel, "load", lambda k: changed[k.function] if k.module.endswith(kernels) else load(k))


def gated():
    return functools.partial(fusenorm.gated_add, rand(4, 256), rand(4, 256), wide(256))


def modulated():
    tables = {"scale": wide(256), "shift": wide(256)}
    return functools.partial(fusenorm.norm_modulate, rand(4, 256), Norm("layer", upcast=True), **tables)


def rotated():
    return functools.partial(fusenorm.norm_rope, rand(1, 2, 2, 64), wide(2, 1, 32), wide(2, 1, 32), interleaved=True)


def rotated_by_axes():
    x, tables = rand(1, 1, 1, 2, 2, 16), [(rand(1, 1, 1, 2, 1, 16), rand(1, 1, 1, 2, 1, 16))]
    return functools.partial(axis_rope, x, tables, first_head=0, pad=0, pad_every=0, out=None)


def summed():
    x, bias, residual = rand(1, 8, 8, 8), rand(8, 1, 1), rand(1, 8, 8, 8)
    return lambda: pointwise((x, bias, residual, None), torch.empty_like(x))


def normalised(op, *args, dtype=BF16):
    x, parameters = rand(2, 24, 8, 16, dtype=dtype), rand(2, 24, dtype=dtype)
    return functools.partial(op, x, *args, *parameters, eps=0.1)


ROW, ROPE, CHANNEL = "ops.row.kernel", "ops.rope.kernel", "ops.channel.kernel"
MODULATION = """y = mul(y, offset(modulation(scale, scale_term, block, choice, formula), scale_offset))
    if shift is not None:
        y = add(y, modulation(shift, shift_term, block, choice, formula))"""
FUSED_MODULATION = """factor = offset(modulation(scale, scale_term, block, choice, formula), scale_offset)
        y = tl.fma(y, factor, modulation(shift, shift_term, block, choice, formula))"""
GATE = "branch = mul(branch, modulation(gate, gate_term, block, None if formula.plain_gate else choice, formula))"
FUSED_GATE = "h, branch = fma(branch, load(gate, block), h).to(h.dtype), -0.0 * tl.abs(h)"
# A call, the module of its kernel, and one rounding taken out of that or of another module.
FAULTS = {
    "a gate": (gated, ROW, "kernels.stream", GATE, FUSED_GATE),
    "a modulation": (modulated, ROW, ROW, MODULATION, FUSED_MODULATION),
    "RoPE": (rotated, ROPE, ROPE, "sub(mul(a, cos_a), mul(b, sin_a))", "fma(a, cos_a, negate(mul(b, sin_a)))"),
    "RoPE by axes": (rotated_by_axes, ROPE, ROPE, "b, mul(a, cos_a))", "b, mul(a.to(tl.float32), cos_a))"),
    "weight norm": (
        lambda: functools.partial(fusenorm.weight_norm, wide(4, 64), wide(4, 1)),
        "ops.weight.kernel", "ops.weight.kernel", "y = g * v * r", "y = (g.to(tl.float64) * v * r).to(tl.float32)",
    ),
    "GroupNorm": (
        lambda: normalised(fusenorm.group_norm, 1, dtype=FP32),
        "ops.group.kernel", "ops.group.kernel", "fused != 0", "fused == 0",
    ),
    "the channel norm's result": (
        lambda: normalised(fusenorm.channel_norm, "l2"), CHANNEL, CHANNEL, "finish(y.to(dtype),", "finish(y,",
    ),
    "the channel norm's variance": (
        lambda: normalised(fusenorm.channel_norm, "rms", dtype=BF16 if GPU else FP32),
        CHANNEL, CHANNEL, "rsqrt(total * factor + eps)", "rsqrt(tl.fma(total, factor, eps))",
    ),
    "a bias": (summed, "ops.pointwise.kernel", "ops.pointwise.kernel", "h = add(h, _load", "h = add(widen(h), _load"),
    "an activation": (
        lambda: functools.partial(activation, "sigmoid", rand(4, 256), rand(4, 256)),
        "ops.activation.kernel", "ops.activation.kernel", "y = tl.load(table.pointer + y.to(tl.uint16, bitcast=True)"
        '.to(tl.int32), eviction_policy="evict_last")', "y = 1.0 / (1.0 + tl.exp(-y.to(tl.float32)))",
    ),
}  # fmt: skip


def assert_caught(call, break_it, monkeypatch):
    """The sound kernel passes. The broken one warns once, and its calls get the sound one's bits from PyTorch."""
    want, calls = run(call)
    assert [each.path for each in calls] == ["kernel"] and set(compared().values()) == {True}
    for key in compared():
        del selfcheck._verdicts[key]
    break_it()
    monkeypatch.setattr(launch, "_compiled", {})
    core.forget_plans()
    with pytest.warns(UserWarning, match="differs from the kernel's") as warned:
        for _ in range(2):
            core.forget_plans()
            got, calls = run(call)
    assert len(warned) == 1
    assert [(each.path, each.reason) for each in calls] == [
        ("torch", f"on this GPU, the kernel of {calls[0].op} differs from PyTorch")
    ]
    for result, expected in zip(got, want, strict=True):
        assert_same_bits(result, expected)


@pytest.mark.parametrize("name", FAULTS)
def test_a_kernel_without_one_rounding_is_caught(name, doubted, monkeypatch):
    make, *fault = FAULTS[name]
    assert_caught(make(), lambda: break_kernels(monkeypatch, *fault), monkeypatch)


def test_a_chain_without_one_rounding_is_caught(imitate, monkeypatch, request):
    def narrowed(*inputs):
        return chains.modulated(*inputs)[0].to(BF16)

    def fusing(*args):
        """The last add of the result takes the last product unrounded."""
        source = source_of(*args)
        (product, a, b), (left, right) = (re.findall(rf"(v\d+) = {both}\n", source)[-1][-n:] for both, n in patterns)
        assert left == product
        return source.replace(f"{left} + {right}", f"tl.fma({a}, {b}, {right})")

    patterns, source_of = [(r"(v\d+) \* (v\d+)", 3), (r"(v\d+) \+ (v\d+)", 2)], chain_launch.source_of
    (arguments,) = chains.calls_in(narrowed, rand(2, 3, 256), rand(2, 3, 256), wide(2, 1, 768))
    request.getfixturevalue("doubted")
    call = lambda: tuple(chain(**arguments))  # noqa: E731
    assert_caught(call, lambda: monkeypatch.setattr(chain_launch, "source_of", fusing), monkeypatch)


def test_a_backward_need_only_be_close(doubted, monkeypatch):
    def gradient():
        with torch.autograd.set_multithreading_enabled(False):
            return torch.autograd.grad(fusenorm.norm_modulate(x, None, scale=scale), x, seed)

    x, scale, seed = wide(4, 64).requires_grad_(), wide(64), wide(4, 64)
    want, calls = run(gradient)
    assert [each.path for each in calls] == ["kernel"] * 2 and list(compared().values()) == [True] * 2
    monkeypatch.setattr(twin, "_TOLERANCE", -1.0)
    selfcheck._verdicts.clear(), core.forget_plans()
    with pytest.warns(UserWarning, match="norm_modulate_backward differs"):
        got, calls = run(gradient)
    assert [each.path for each in calls] == ["kernel", "torch"]
    torch.testing.assert_close(got, want)


def test_made_up_indices_are_valid(doubted):
    """A backward has no shift among its operands, and an index can be too narrow for the number of rows."""
    shift, index = wide(1, 2, 16).requires_grad_(), torch.zeros(1, 200, dtype=torch.int8, device=DEVICE)
    with torch.autograd.set_multithreading_enabled(False), fusenorm.trace() as calls:
        fusenorm.norm_modulate(wide(1, 8, 16), None, shift=shift, index=index[:, :8]).backward(wide(1, 8, 16))
    check("gated_add", *wide(3, 1, 200, 2), index=index)
    assert [each.path for each in calls] == ["kernel"] * 2


def test_a_smaller_call_that_needs_a_copy_does_not_wait_for_itself(doubted, monkeypatch):
    monkeypatch.setattr(twin, "_RESULTS", 64)
    x, scale = wide(56).requires_grad_().unfold(0, 17, 1), wide(17).requires_grad_()
    with torch.autograd.set_multithreading_enabled(False), fusenorm.trace() as calls:
        fusenorm.norm_modulate(x, None, scale=scale).backward(wide(*x.shape))
    assert [each.path for each in calls] == ["kernel"] * 2


def test_where_the_twin_overflows_any_result_is_close():
    want = torch.tensor([1.0, torch.inf, torch.nan, 6e4])
    assert twin.is_close(torch.tensor([1.0, 6e4, torch.nan, torch.inf]), want)
    assert not twin.is_close(torch.tensor([torch.nan, 6e4, 0, 6e4]), want)


def test_a_kernel_is_compared_once_and_leaves_no_trace(doubted):
    calls = [(rand(rows, 64), rand(rows, 64)) for rows in (65, 66, 80)]
    state = torch.cuda.get_rng_state() if GPU else torch.get_rng_state()
    for residual, x in calls:
        check("gated_add", residual, x, out=residual)
    assert list(compared().values()) == [True]
    assert torch.equal(state, torch.cuda.get_rng_state() if GPU else torch.get_rng_state())
    check("gated_add", rand(1, 64)[:, :8], rand(8))
    assert list(compared().values()) == [True] * 2


def test_a_call_too_small_to_vouch_for_a_kernel_leaves_it_to_be_compared_again(doubted, monkeypatch):
    monkeypatch.setattr(twin, "_MOST_DRAWS", 2)
    for rows, verdicts in ((17, 1), (18, 1), (twin._RESULTS // 64, 2)):
        check("gated_add", rand(rows, 64), rand(rows, 64))
        assert len(compared()) == verdicts


def test_on_a_tested_gpu_nothing_is_compared(imitate):
    imitate(untested=False, interpreted=False)
    check("gated_add", rand(4, 64), rand(4, 64))
    assert not compared()


@pytest.mark.parametrize("obstacle", [(selfcheck, "capturing", True), (twin, "has_room", False)], ids=lambda o: o[1])
def test_until_it_can_be_compared_pytorch_runs(obstacle, doubted, monkeypatch):
    x = rand(4, 64)
    with monkeypatch.context() as meanwhile:
        meanwhile.setattr(*obstacle[:2], lambda *args: obstacle[2])
        check("gated_add", x, x, path="torch")
    check("gated_add", x, x)


def test_under_exact_false_another_order_passes(doubted, imitate):
    """With no GPU, eager really does sum in another order."""
    imitate(untested=True, interpreted=False, unknown_order="not known here")
    fusenorm.configure(exact=False)
    try:
        with fusenorm.trace() as calls:
            fusenorm.norm_modulate(wide(4, 256), Norm("layer"))
    finally:
        fusenorm.configure(exact=True)
    assert calls[0].path == "kernel" and list(compared().values()) == [True]


@pytest.mark.parametrize("part", range(4))
def test_no_sound_kernel_fails(part, request):
    """The interpreter takes a few."""
    cases = [case for case in sanitize.cases(DEVICE) if "a later form" not in case.name][part::4]
    request.getfixturevalue("doubted")
    for case in cases if GPU else [c for c in cases if sum(t.numel() for t in tensors_of(c)) < 3000][:3]:
        sanitize.check(case)
    assert set(compared().values()) == {True}


def tensors_of(case):
    return [t for t in case.arguments.values() if isinstance(t, torch.Tensor)]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_a_large_call_is_compared_at_a_small_size(case, fresh, monkeypatch):
    """Nothing runs: the smaller call is only planned."""

    def planned(operation, options, operands, plan):
        if plan.launches:
            call = twin._Sample(operation, options, memory_by_field(operands), plan, True)
            sizes.append(max(map(samples.span_of, (twin._smaller(call, random) or call).layouts.values())))

    sizes, random = [], selfcheck.Random(torch.device("cpu"))
    monkeypatch.setattr(core, "twin_failure", planned)
    monkeypatch.setattr(samples, "normal", lambda random: lambda count, dtype: torch.empty(count))
    offline.launches_of(case.fused, **case.make(Maker("cpu", fill=False)))
    assert sizes and (max(sizes) <= 4 * twin._RESULTS or "Weight norm" in case.name)


@pytest.mark.parametrize(
    ("shape", "strides", "smaller"),
    [
        ((2, 1000, 64), (64000, 64, 1), (2560, 64, 1)),
        ((2, 1000, 64), (64000, 1, 1000), (2560, 1, 40)),
        ((2, 1000, 64), (0, 192, 1), (0, 80, 1)),
        ((2, 1000, 64), (2**33 + 8, 65, 1), (2616, 65, 1)),
    ],
)
def test_a_smaller_layout_keeps_its_order_its_gaps_and_its_alignment(shape, strides, smaller):
    assert samples.resized(Memory(shape, strides, BF16), (2, 40, 64)).strides == smaller


def test_a_graph_is_compared_on_values_that_show_a_lost_rounding(imitate, monkeypatch):
    """Its first call is on zeros, and its compiled code fuses a product into an add."""

    def fused(graph, inputs):
        return lambda x, y: [(x.double() * y - y * y).to(BF16)]

    monkeypatch.setattr(inductor, "compiled", fused)
    zeros = torch.zeros(2, 16, 64, device=DEVICE).unbind()
    for doubted, state in ((False, "equal"), (True, "eager")):
        imitate(untested=doubted)
        with back_end(real=True), pytest.warns(UserWarning) if doubted else torch.no_grad():
            backend = Backend()
            torch.compile(lambda x, y: (x * y - y * y).to(BF16), backend=backend, dynamic=False)(*zeros)
        assert [outcome.state for outcome in backend.outcomes] == [state]


@pytest.mark.parametrize(
    ("function", "draws"),
    [
        (lambda x: x * 2, 2),
        (lambda x: x[x[0].long()], 0),
        (lambda x: F.binary_cross_entropy(x, x), 0),
        (lambda x: x.bernoulli(), 0),
        (lambda x: checkpoint(lambda t: t[t[0].long()], x, use_reentrant=False), 0),
    ],
)
def test_no_values_are_made_up_that_could_fail_an_assertion(function, draws, imitate):
    def backend(graph, inputs):
        counts.append(len(list(untested.revealing_inputs(graph, inputs, ()))))
        return graph

    imitate(untested=True)
    counts = []
    torch.compiler.reset()
    torch.compile(function, backend=backend, dynamic=False)(torch.zeros(4, 4, device=DEVICE))
    assert counts == [draws]
