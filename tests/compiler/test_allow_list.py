"""Each entry of the table against eager, in Inductor's kernels and in the chain kernel."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from compiling import arithmetic, back_end, check_compiled
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from programs import assert_same, what_ran
from support import BF16, DEVICE, DTYPES, FP16, FP32, GPU, assert_same_bits, rand

import fusenorm
from fusenorm.compiler import inductor
from fusenorm.compiler.backend import Backend
from fusenorm.compiler.lowerings import floats
from fusenorm.compiler.passes import allow_list
from fusenorm.eager.elementwise import ENTRIES, FP8, FUNCTIONS
from fusenorm.eager.equality import differing
from fusenorm.runtime.device import has_fp8

aten = torch.ops.aten
# Each way of reaching an entry: its name there, and a function of up to three tensors.
SPELLINGS = [
    *[("cast", lambda x, *_, dtype=dtype: x.to(dtype, copy=True)) for dtype in DTYPES],
    ("to_integer", lambda x, *_: x.to(torch.int8)),
    ("to_fp8", lambda x, *_: x.to(FP8)),
    ("add", lambda x, y, _: x + y),
    ("add", lambda x, *_: x + 0.1),
    ("add", lambda x, *_: 1 + x),
    ("sub", lambda x, y, _: x - y),
    ("sub", lambda x, *_: x - 1e-6),
    ("sub", lambda x, *_: 0.3 - x),
    ("mul", lambda x, y, _: x * y),
    ("mul", lambda x, *_: x * 0.7),
    ("mul", lambda x, *_: x / 127),
    ("div", lambda x, y, _: x / y),
    ("addcmul", torch.addcmul),
    ("neg", lambda x, *_: -x),
    ("abs", lambda x, *_: x.abs()),
    ("square", lambda x, *_: x**2),
    ("cube", lambda x, *_: x.pow(3.0)),
    ("reciprocal", lambda x, *_: x.reciprocal()),
    ("sqrt", lambda x, *_: x.sqrt()),
    ("sqrt", lambda x, *_: x**0.5),
    ("rsqrt", lambda x, *_: x.rsqrt()),
    ("rsqrt", lambda x, *_: x**-0.5),
    ("round", lambda x, *_: x.round()),
    ("clamp", lambda x, *_: x.clamp(-448, 0.1)),
    ("clamp", lambda x, *_: x.clamp(max=0)),
    ("clamp", lambda x, *_: x.clamp_min(1e-12)),
    ("clamp", lambda x, *_: x.relu()),
    ("sigmoid", lambda x, *_: x.sigmoid()),
    ("tanh", lambda x, *_: x.tanh()),
    ("silu", lambda x, *_: F.silu(x)),
    ("silu_backward", lambda x, y, _: aten.silu_backward(y, x)),
    ("gelu_backward", lambda x, y, _: aten.gelu_backward(y, x)),
    ("gelu_backward_tanh", lambda x, y, _: aten.gelu_backward(y, x, approximate="tanh")),
    ("gelu", lambda x, *_: F.gelu(x)),
    ("gelu_tanh", lambda x, *_: F.gelu(x, approximate="tanh")),
    ("reciprocal", lambda x, *_: x**-1),
    ("clamp", lambda x, *_: F.relu6(x)),
    ("where", lambda x, y, z: torch.where(y > z, x, z)),
    ("where", lambda x, y, _: x.masked_fill(y < 0, -0.3)),
    ("leaky_relu", lambda x, *_: F.leaky_relu(x, 0.2)),
    ("leaky_relu", lambda x, y, _: F.prelu(x, y.flatten()[: x.shape[1]].to(x.dtype))),
    *[
        (name, lambda x, *_, name=name: FUNCTIONS[name].eager(x))
        for name in FUNCTIONS
        if ENTRIES[name].tried_on == ("x",)
    ],
    ("pow", lambda x, y, _: x**y),
    ("pow", lambda x, *_: x**2.2),
    ("pow", lambda x, *_: 10000.3**x),
    ("maximum", lambda x, y, _: torch.maximum(x, y)),
    ("minimum", lambda x, y, _: torch.minimum(x, y)),
    ("softplus", lambda x, *_: F.softplus(x)),
    ("softplus", lambda x, *_: F.softplus(x, 3.3, 7)),
    ("elu", lambda x, *_: F.elu(x, 0.3)),
    ("elu", lambda x, *_: F.selu(x)),
]
SPECIAL = [
    0.0,
    -0.0,
    1.0,
    -1.0,
    0.5,
    math.inf,
    -math.inf,
    math.nan,
    1e-40,
    -1e-45,
    6e-8,
    65504.0,
    3.3e38,
    -464.0,
    465.0,
    2.5,
]
ON_INTERPRETER = {"cast", "add", "sub", "mul", "div", "addcmul", "neg", "abs", "square", "rsqrt", "round", "silu"}
ON_INTERPRETER |= {"where", "leaky_relu", "exp", "log", "sin", "floor"}


def spellings(names=ENTRIES):
    return [(name, f) for name, f in SPELLINGS if name in names and (name != "to_fp8" or has_fp8(torch.device(DEVICE)))]


def operands(dtypes, rows):
    """x has every 16-bit pattern, in fp32 with random low bits too. All triples of special values follow."""
    patterns = (
        torch.arange(2**16, device=DEVICE).to(torch.int16).view(FP16 if dtypes[0] == FP16 else BF16).to(dtypes[0])
    )
    noisy = (patterns.float().view(torch.int32) | torch.randint(2**16, (2**16,), device=DEVICE).int()).view(FP32)
    x = torch.cat([patterns, noisy.to(dtypes[0]), rand(2**16, dtype=dtypes[0])]).view(-1, 256)
    x = x[torch.randperm(len(x))[:rows]]
    special = torch.tensor(list(itertools.product(SPECIAL, repeat=3)), device=DEVICE).T.reshape(3, -1, 256)[:, :rows]
    others = [
        torch.where(rand(*x.shape) > 0, x.flatten()[torch.randperm(x.numel())].view_as(x), rand(*x.shape)) for _ in "yz"
    ]
    return [torch.cat([t.to(dtype), s.to(dtype)]) for t, s, dtype in zip((x, *others), special, dtypes, strict=True)]


def faults(cases, got, want):
    counts = [differing(*(t.float() if t.dtype == FP8 else t for t in pair)) for pair in zip(got, want, strict=True)]
    return [(i, name, count) for i, ((name, _), count) in enumerate(zip(cases, counts, strict=True)) if count]


def unchecked(function, monkeypatch):
    """The function compiled with no check, and the entries that Inductor's kernels computed."""
    used = []
    for name in ("_pointwise", "_lookup"):
        lower = getattr(floats, name)
        monkeypatch.setattr(floats, name, lambda use, *rest, lower=lower: used.append(use.op) or lower(use, *rest))
    return torch.compile(
        function, backend=lambda *graph: inductor.compiled(*graph), fullgraph=True, dynamic=False
    ), used


MIXES = [(dtype,) * 3 for dtype in DTYPES] + [(BF16, FP16, FP32), (FP32, BF16, BF16)]


def proven():
    return {name for name in ENTRIES if allow_list.proven_form(name, torch.empty(0, device=DEVICE).device) is not None}


@pytest.mark.gpu
def test_the_self_check_passes_all_but_erf_and_pow_and_fails_a_wrong_formula(fresh, monkeypatch):
    """Triton 3.6 has another erf and another pow than PyTorch 2.11."""
    monkeypatch.setitem(ENTRIES, "sigmoid", ENTRIES["sigmoid"]._replace(formula=ENTRIES["silu"].formula))
    assert set(ENTRIES) - proven() - {"gelu", "gelu_backward", "erf", "pow"} == {"sigmoid"}


def test_every_entry_has_a_case():
    assert {name for name, _ in SPELLINGS} == set(ENTRIES)


@pytest.mark.parametrize("dtypes", MIXES if GPU else MIXES[2:3], ids=str)
def test_entries_in_inductor(dtypes, monkeypatch):
    cases, inputs = spellings(), operands(dtypes, None)
    with back_end(real=True):
        compiled, used = unchecked(lambda *inputs: [f(*inputs) for _, f in cases], monkeypatch)
        assert faults(cases, compiled(*inputs), [f(*inputs) for _, f in cases]) == []
    looked_up = {name for name in ENTRIES if dtypes[0] != FP32} - {"gelu_backward"}  # which has two operands
    fused = proven() | looked_up if GPU else [name for name in ENTRIES if ENTRIES[name].on_cpu]
    assert set(used) == {name for name, _ in cases if name in fused}


@pytest.mark.parametrize("dtypes", MIXES if GPU else MIXES[::2], ids=str)
def test_entries_in_a_chain(dtypes, monkeypatch):
    """x * 1 leads to a reduction, so everything that reads it joins the chain."""
    cases, inputs = spellings(proven() if GPU else ON_INTERPRETER), operands(dtypes, None if GPU else 4)

    def function(x, y, z):
        x = x * 1
        return [x.abs().amax(-1), *(f(x, y, z) for _, f in cases)]

    with back_end() as graphs, fusenorm.trace() as calls:
        compiled, _ = unchecked(function, monkeypatch)
        got = compiled(*inputs)
    with arithmetic():
        assert faults([("amax", None), *cases], got, function(*inputs)) == []
    assert {*graphs[0]} <= {"fusenorm.chain.default", "aten.gt.Tensor", "aten.lt.Scalar", "aten._to_copy.default"}
    assert [call.path for call in calls] == ["kernel"] and len(graphs[0]) <= 4


@pytest.mark.gpu
def test_functions_of_every_fp32_value(monkeypatch):
    cases = spellings({"sigmoid", "tanh", "silu", "gelu", "gelu_tanh", "rsqrt", *FUNCTIONS} & proven())
    with back_end():
        compiled, used = unchecked(lambda x: [f(x, x, x) for _, f in cases], monkeypatch)
        for start in range(-(2**31), 2**31, 2**26):
            x = (torch.arange(2**26, device=DEVICE, dtype=torch.int32) + start).view(FP32)
            assert faults(cases, compiled(x), [f(x, x, x) for _, f in cases]) == []
    assert set(used) == {name for name, _ in cases}


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.atan(),
        lambda x: x**-2,
        lambda x: torch.add(x, x, alpha=3),
        lambda x: x * -0.0,
        lambda x: x.softmax(0),
        lambda x: x.mean(0),
        lambda x: x.double() * 2,
    ],
)
def test_what_the_table_lacks_stays_atens(function, monkeypatch):
    with back_end(real=True) as graphs:
        compiled, used = unchecked(function, monkeypatch)
        assert_same_bits(compiled(x := rand(5, 64)), function(x))
    assert not used and not any(name.startswith("fusenorm") for name in graphs[0])


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_operands_that_are_converted_first(dtype, monkeypatch):
    """Integers, fp8 and a tensor with no dimensions are rounded to the result's dtype before they are used."""
    x, whole = operands([dtype] * 3, None)[0], torch.randint(-(2**40), 2**40, (256,), device=DEVICE)
    others = [
        whole,
        whole.int(),
        (whole >> 28).short(),
        whole.to(torch.int8),
        whole.byte(),
        whole > 0,
        torch.tensor(0.3).cuda(),
    ]
    fp8 = [whole.to(torch.int8).view(each) for each in (FP8, torch.float8_e5m2) if has_fp8(x.device)]

    def function(x, others, fp8):
        results = [x * t for t in others] + [t.to(dtype) for t in (*others, *fp8)]
        return [*results, x.int(), x.long(), others[0] / 7, others[1] / others[3]]

    monkeypatch.setattr(inductor, "_in_aten", pytest.fail)
    with back_end():
        assert_same(unchecked(function, monkeypatch)[0](x, others, fp8), function(x, others, fp8))


def test_a_power_of_a_number_is_contiguous_as_in_eager():
    check_compiled(lambda x: [2.5**x, torch.pow(2.5, x)], rand(3, 8).T, real=True, is_fused=None, paths=())


def test_a_mask_is_inductors(monkeypatch):
    def function(keep, at):
        square = F.pad(keep, (3, 0), value=True)[None].repeat(8, 1)
        return torch.where(square & square.T & ~(at + 1 >= at[:, None]), rand_table, -math.inf)

    rand_table, inputs = rand(8, 8), (rand(5) > 0, torch.arange(8, device=DEVICE))
    monkeypatch.setattr(inductor, "_in_aten", pytest.fail)
    with back_end(real=True):
        assert_same_bits(unchecked(function, monkeypatch)[0](*inputs), function(*inputs))


# A function of x, with 2 frames and then 4, and of y, with 4. Beside it is the operator that is left to ATen.
MOVED = {
    "padded up to a length": (lambda x, y: F.pad(x, (1, 1, 1, 1, 4 - x.shape[1], 0)), aten.constant_pad_nd.default),
    "padded after its end": (lambda x, y: F.pad(x, (1, 1, 1, 1, 1, 4 - x.shape[1])), None),
    "padded by its length": (lambda x, y: F.pad(x, (1, 1, 1, 1, x.shape[1], 0)), None),
    "written at the end": (lambda x, y: y.slice_scatter(x, 1, 4 - x.shape[1]), aten.slice_scatter.default),
    "joined to what is left": (lambda x, y: torch.cat([y[:, x.shape[1] :], x], 1), None),
}


@pytest.mark.parametrize("name", MOVED)
def test_a_move_whose_offset_may_become_zero_stays_atens(name, monkeypatch):
    (function, atens), left, in_aten = MOVED[name], set(), inductor._in_aten
    monkeypatch.setattr(inductor, "_in_aten", lambda op, *args, **named: left.add(op) or in_aten(op, *args, **named))
    with back_end(real=True), fusenorm.trace() as calls:
        compiled = torch.compile(function, backend=Backend(strict=True), fullgraph=True)
        for frames in (2, 4):
            x, y = rand(16, frames, 4, 6), rand(16, 4, 4, 6)
            torch._dynamo.maybe_mark_dynamic(x, 1)
            assert_same_bits(compiled(x, y), function(x, y))
            assert frames == 4 or left == {atens} - {None}
    assert what_ran(calls).compiled == 2


def test_no_move_is_an_entry_that_rounds():
    assert set(allow_list._MOVES) & set(allow_list._ELEMENTWISE) == {aten.clone.default, aten.where.self}


REDUCTIONS = [
    lambda x, *_: F.layer_norm(x, x.shape[-1:]),
    lambda x, y, _: (x + y).softmax(-1),
    lambda x, *_: x.log_softmax(-1, dtype=FP32),
    lambda x, *_: x.roll(1, 1),
    lambda x, *_: F.max_pool2d(x, 3, 1, 1),
    lambda x, *_: x * x.float().pow(2).mean(-1, keepdim=True),
    lambda x, y, _: x - (x.float() * y).sum(-1, keepdim=True),
    lambda x, *_: x / x.abs().amax(-1, keepdim=True),
    lambda x, *_: torch.stack([x[..., 1::2], -x[..., ::2]], -1).flatten(-2),
]
STEPS = [f for name, f in spellings(ENTRIES if GPU else ON_INTERPRETER) if not name.startswith("to_")] + REDUCTIONS * 2


@settings(max_examples=12 if GPU else 6, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck))
@given(st.data())
@pytest.mark.parametrize("seed", range(4 if GPU else 1))
def test_random_graphs(seed, data):
    torch.manual_seed(seed)
    width, dtype = data.draw(st.sampled_from([8, 72, 256])) * (seed + 1), data.draw(st.sampled_from(DTYPES))
    inputs = [
        rand(2, 3, width, dtype=dtype),
        rand(3, 2, width, dtype=dtype).transpose(0, 1),
        rand(2, 1, width, dtype=dtype),
    ]
    places = st.tuples(*[st.integers(0, 99)] * 3)
    program = data.draw(st.lists(st.tuples(st.sampled_from(STEPS), places), min_size=3, max_size=10))

    def function(*values):
        values = [*values, F.layer_norm(values[0], (width,))]
        for step, picks in program:
            values.append(step(*[values[-1 - pick % len(values)] for pick in picks]))
        return values[3], values[-1], values[-2]

    assert "fusenorm.chain.default" in check_compiled(function, *inputs)
