"""The forms that PyTorch's arithmetic has on other GPUs and in other releases.

Each kernel is held against its form as written down, and the self-check must choose the form that PyTorch has.
"""

import functools
import itertools
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
import written_orders as written
from compiling import check_compiled
from support import BF16, DEVICE, DTYPES, FP16, FP32, GPU, affine, assert_same_bits, check, cuda_arithmetic, rand

import fusenorm
from fusenorm.compiler.passes import allow_list
from fusenorm.dispatch import norms, selfcheck
from fusenorm.dispatch.exactness import Allowed
from fusenorm.eager.elementwise import ENTRIES
from fusenorm.eager.equality import same_bits
from fusenorm.eager.orders import MERGED_MEANS, order_of
from fusenorm.eager.strides import suggests_channels_last
from fusenorm.ops.chain import trial as chain_trial
from fusenorm.ops.group import order as group_order
from fusenorm.ops.group import plan as group_plan
from fusenorm.ops.group import trial as group_trial
from fusenorm.ops.group.operands import GroupOperands, GroupOptions
from fusenorm.ops.group.spec import FORMS, GroupOrder
from fusenorm.ops.rope.spec import COMPLEX_FORMS
from fusenorm.ops.row import trial as row_trial
from fusenorm.runtime.layout import Memory

imitated = pytest.mark.skipif(GPU, reason="a GPU has only the installed PyTorch's form")
HERE = torch.empty(0, device=DEVICE).device
LAST = torch.channels_last


def on_cpu():
    return selfcheck.Random(torch.device("cpu"))


# LayerNorm


@imitated
@pytest.mark.parametrize("width", [8, 72, 516])
@pytest.mark.parametrize("form", MERGED_MEANS)
def test_layer_norm_takes_pytorchs_form(form, width, imitate, monkeypatch):
    monkeypatch.setattr(written, "LAYER_NORM", form)
    monkeypatch.setattr(row_trial, "_ROWS", 16)
    imitate(interpreted=False)
    check("norm_modulate", rand(16, width, dtype=FP32) - 0.3, affine("layer", width, FP32))
    assert selfcheck.verdict_of(norms.LAYER_NORM_FORM, HERE) == form


@imitated
def test_a_chain_takes_it_too(fresh, monkeypatch):
    monkeypatch.setattr(written, "LAYER_NORM", "stepped")
    monkeypatch.setattr(norms, "LAYER_NORM_FORM", replace(norms.LAYER_NORM_FORM, assumed="stepped"))
    check_compiled(lambda x: F.layer_norm(x, (72,)) * x, rand(16, 72, dtype=FP32) - 0.3)


@pytest.mark.parametrize("width", [8, 72, 1536, 16384])
def test_the_self_check_of_a_width_fails_the_other_form(width, monkeypatch):
    monkeypatch.setattr(row_trial, "_ROWS", 128 if GPU else 32 if width < 100 else 4)
    with cuda_arithmetic():
        orders = [order_of("layer", width, 128, form) for form in MERGED_MEANS]
        passed = [row_trial._try_order(order, row_trial._ROWS, selfcheck.Random(HERE)) for order in orders]
    assert sorted(passed) == [False, True]


@pytest.mark.parametrize(
    "widths",
    [
        pytest.param([*range(8, 132, 4), *range(132, 16384, 1236), 4096, 8192, 16384], id="some"),
        *(
            pytest.param(range(start, 16385, 32), id=str(start), marks=pytest.mark.whole_matrix)
            for start in range(8, 40, 4)
        ),
    ],
)
def test_its_rows_tell_the_forms_apart_at_every_width(widths):
    """In the first column, whose result is a multiple of the mean. A row of four has nothing to merge."""

    def first_column(x, form):
        mean, squares = written.layer_sums(x, form)
        return (x[:, 0] - mean) / squares**0.5

    for width in widths:
        rows = row_trial.order_sensitive_rows(width, on_cpu()).numpy()[::2]
        parts = (rows[start : start + 8] for start in range(0, len(rows), 8))
        assert any((first_column(x, "weighted") != first_column(x, "stepped")).any() for x in parts), width


# A complex multiply


@imitated
@pytest.mark.parametrize("form", COMPLEX_FORMS)
def test_rope_takes_the_form_of_pytorchs_complex_multiply(form, imitate, monkeypatch):
    monkeypatch.setattr(written, "FUSED_PRODUCT", form.split()[1])
    imitate(interpreted=False)
    x, cos, sin = rand(1, 4, 2, 64, dtype=FP32), *rand(2, 4, 1, 32, dtype=FP32)
    check("norm_rope", x, cos, sin, interleaved=True, arithmetic="complex")
    assert list(selfcheck._verdicts.values()) == [form]


@imitated
@pytest.mark.parametrize("form", [*COMPLEX_FORMS, None])
def test_so_does_a_compiled_graph(form, monkeypatch):
    """A form that is not known stays ATen's."""

    def rotated(x, turn):
        pairs = F.layer_norm(x, (64,)).unflatten(-1, (-1, 2))
        return torch.view_as_real(torch.view_as_complex(pairs) * turn).flatten(-2)

    monkeypatch.setattr(written, "FUSED_PRODUCT", (form or COMPLEX_FORMS[1]).split()[1])
    monkeypatch.setattr(allow_list, "verdict", lambda check, _: form if "complex" in check.name else check.assumed)
    operators = check_compiled(rotated, rand(4, 64, dtype=FP32), torch.view_as_complex(rand(4, 32, 2, dtype=FP32)))
    assert ("aten.mul.Tensor" in operators) == (form is None)


# clamp

CLAMPS = [
    lambda x, low, high: torch.where(x.isnan(), x, torch.where(x > low, x, low).minimum(torch.tensor(high))),
    lambda x, low, high: torch.where((y := torch.where(x < low, low, x)) > high, high, y),
]


@imitated
@pytest.mark.parametrize("form", [0, 1, None])
def test_the_self_check_finds_what_clamp_makes_of_a_negative_zero(form, imitate, monkeypatch):
    eager = (lambda x, low, high: x) if form is None else CLAMPS[form]
    monkeypatch.setitem(ENTRIES, "clamp", ENTRIES["clamp"]._replace(eager=eager))
    imitate(interpreted=False)
    assert selfcheck.verdict_of(chain_trial.entries_check("clamp"), HERE) == (("clamp", form),)


@imitated
def test_a_graph_clamps_in_that_form(monkeypatch):
    """A CPU keeps -0.0, as torch 2.14 does on a GPU."""
    monkeypatch.setattr(allow_list, "proven_form", lambda name, device: int(name == "clamp"))
    x = torch.tensor([[-0.0, 0.0, -1.0, 2.0]])
    assert CLAMPS[1](x, 0.0, 1.0).signbit().tolist() == [[True, False, False, False]]
    assert check_compiled(lambda x: (x / x.abs().amax(-1, True)).clamp(0, 1), x) == ["fusenorm.chain.default"]


# GroupNorm


def unaligned(t):
    return t.new_empty(1 + t.numel())[1:].view_as(t).copy_(t)


def last(t):
    return t.contiguous(memory_format=LAST if t.ndim == 4 else torch.channels_last_3d)


# A shape, its groups, a layout, and the order of fp32 in a form that follows the layout.
MAPS = [
    ((2, 6, 4, 6), 2, torch.clone, GroupOrder(32, 4)),
    ((1, 4, 9, 40), 2, torch.clone, GroupOrder(512, 4)),
    ((1, 1, 18008), 1, torch.clone, GroupOrder(512, 4)),
    ((1, 2, 9, 31), 1, torch.clone, GroupOrder(512)),
    ((1, 2, 8, 40), 1, unaligned, GroupOrder(512)),
    ((1, 2, 9, 40), 1, lambda t: unaligned(t.mT).mT, GroupOrder(512, 4)),
    ((2, 6, 5, 7), 2, last, GroupOrder(32, channels=3)),
    ((1, 20, 3, 9, 65), 2, last, GroupOrder(512, channels=10)),
    ((1, 8, 18, 20), 2, lambda t: last(t)[:, :, 1:, ::2], GroupOrder(512, channels=4)),
    ((1, 1, 24, 24), 1, torch.clone, GroupOrder(512, channels=1)),
    ((1, 6, 17, 17), 3, last, GroupOrder(512, channels=2)),
    ((1, 10, 33, 33), 5, last, GroupOrder(64, channels=2, serial=True)),
    ((2, 4, 23, 23), 4, last, GroupOrder(64, channels=1, serial=True)),
]


def in_form(form, monkeypatch, x, groups, *parameters):
    """The kernels' result, whichever form PyTorch has."""
    monkeypatch.setattr(group_plan, "require_form", lambda options, operands: Allowed(form, ""))
    with fusenorm.trace() as calls:
        y = fusenorm.group_norm(x, groups, *parameters)
    assert [call.path for call in calls] == ["kernel"]
    return y


def as_written(form, x, groups, *parameters):
    return written.group_norm_beside(x, groups, *parameters, form=form)


@pytest.mark.parametrize(("shape", "groups", "lay_out", "order"), MAPS, ids=[str(m[0]) for m in MAPS])
@pytest.mark.parametrize("dtype", DTYPES if GPU else [FP32], ids=str)
def test_group_norm_follows_the_layout(shape, groups, lay_out, order, dtype, fresh, monkeypatch):
    x, parameters = lay_out(rand(*shape, dtype=dtype)), rand(2, shape[1], dtype=dtype)
    assert dtype != FP32 or group_order.order_of(Memory.of(x), groups, FORMS[-1]) == order
    for given in (parameters, ()) if order.lanes == 32 or shape[1] == 1 else (parameters,):
        got, want = in_form(FORMS[-1], monkeypatch, x, groups, *given), as_written(FORMS[-1], x, groups, *given)
        assert_same_bits(got, want)
        assert group_order.has_strides(Memory.of(got), Memory.of(want))


@pytest.mark.parametrize("form", FORMS, ids=str)
@pytest.mark.parametrize("dtype", [FP16, FP32], ids=str)
def test_each_form_of_group_norm_is_as_written(form, dtype, fresh, monkeypatch):
    x, parameters = rand(1, 8, 12, 12, dtype=dtype), rand(2, 8, dtype=dtype)
    assert_same_bits(in_form(form, monkeypatch, x, 2, *parameters), as_written(form, x, 2, *parameters))


def are_one_function(a, b, case):
    """A product of bf16 values is exact in fp32, so with rounded statistics it cannot matter whether it is fused."""
    rounded = a.rounded and case.dtype != FP32
    same_fusion = a.fused == b.fused or not case.bias or (rounded and case.dtype == BF16)
    plain = GroupOrder(case.order.lanes), GroupOrder(case.order.lanes, channels=1)
    same_order = a.follows_layout == b.follows_layout or case.order in plain
    return same_order and same_fusion and (a.rounded == b.rounded or case.dtype == FP32)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("order", {m[3] for m in MAPS} | {GroupOrder(32), GroupOrder(32, channels=255)}, ids=str)
def test_the_trials_input_tells_each_two_forms_apart(order, dtype):
    """It stands for every size that has the same order."""
    case = group_trial.Case(
        dtype, True, True, replace(order, vector=16 // dtype.itemsize) if order.vector > 1 else order
    )
    o = group_trial.revealing_operands(case, on_cpu())
    groups = o.x.shape[1] // (order.channels or 3)
    assert group_order.order_of(Memory.of(o.x), groups, FORMS[-1]) == case.order
    results = {
        form: written.group_norm(o.x[: 64 // groups], groups, o.weight, o.bias, group_trial._EPS, form)
        for form in FORMS
    }
    for a, b in itertools.combinations(FORMS, 2):
        assert same_bits(results[a], results[b]) == are_one_function(a, b, case), (a, b)


def test_the_trial_has_the_calls_order_for_any_number_of_channels():
    for channels, lanes in itertools.product([*range(1, 70), 255, 256, 1280], (32, 512)):
        case = group_trial.Case(BF16, True, True, GroupOrder(lanes, channels=channels))
        if lanes == 512 or 2 * channels < 512:
            x = group_trial.revealing_operands(case, lambda *shape: torch.empty(shape, device="meta")).x
            assert group_order.order_of(Memory.of(x), x.shape[1] // channels, FORMS[-1]) == case.order


@imitated
@pytest.mark.parametrize("form", [FORMS[0], FORMS[3], FORMS[5], None], ids=str)
@pytest.mark.parametrize("lay_out", [torch.clone, last])
def test_the_self_check_chooses_pytorchs_group_norm(form, lay_out, imitate, monkeypatch):
    """The last sums in an order that is none of the known ones. Under `exact=False` it gets the nearest form."""

    def group_norm(x, *args):
        if form is None:
            return written.group_norm(x.flip(-1), *args, form=FORMS[2]).flip(-1)
        return written.group_norm(x, *args, form=form)

    monkeypatch.setattr(group_trial, "F", type("F", (), {"group_norm": group_norm}))
    monkeypatch.setattr(group_trial, "_ALL_GROUPS", 12)
    monkeypatch.setattr(group_trial, "_GROUPS", 12)
    imitate(interpreted=False)
    call = (
        GroupOptions("group_norm", 2, 1e-5),
        GroupOperands(lay_out(rand(1, 8, 4, 4, dtype=FP16)), *rand(2, 8, dtype=FP16)),
    )
    if form is not None:
        assert group_trial.require_form(*call).verdict == form
        return
    with pytest.warns(UserWarning, match="GroupNorm of .* differs"), pytest.raises(Exception, match="failed"):
        group_trial.require_form(*call)
    fusenorm.configure(exact=False)
    try:
        assert group_trial.require_form(*call).verdict[:2] == FORMS[2][:2]
    finally:
        fusenorm.configure(exact=True)


@imitated
def test_a_compiled_graph_gives_channels_last_input_to_the_kernel(fresh, monkeypatch):
    """A CPU's GroupNorm keeps that layout, as torch 2.15's does on a GPU."""
    monkeypatch.setattr(group_trial, "ASSUMED", FORMS[-1])
    function = functools.partial(F.group_norm, num_groups=2)
    operators = check_compiled(lambda x: F.silu(function(x)), last(rand(2, 8, 6, 6, dtype=FP32)))
    assert operators == ["fusenorm.normalise_groups.default"]


def test_which_strides_are_taken_for_channels_last():
    """A CPU's GroupNorm gives its result the format that PyTorch suggests."""
    for shape in itertools.product((1, 2), (2, 4), (1, 3), (2, 3)):
        for dims, step in itertools.product(itertools.permutations(range(4)), (1, 2)):
            x = torch.ones([step * shape[d] for d in dims])[(slice(None, None, step),) * 4]
            x = x.permute([dims.index(d) for d in range(4)])
            assert suggests_channels_last(shape, x.stride()) != F.group_norm(x, 1).is_contiguous(), x.stride()
