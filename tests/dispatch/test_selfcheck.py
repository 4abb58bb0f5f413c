"""The self-check. On the interpreter, where it is normally off, it is turned on against the written-down orders."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from support import BF16, DEVICE, FP16, FP32, GPU, KINDS, affine, assert_same_bits, check, rand

import fusenorm
from fusenorm import Norm, reference
from fusenorm.dispatch import exactness, selfcheck
from fusenorm.eager import aten
from fusenorm.ops.row import trial
from fusenorm.ops.weight import trial as weight_trial

DRAWN = trial._DRAWN_ELEMENTS


@pytest.fixture(autouse=True)
def checking(imitate, monkeypatch):
    imitate(interpreted=False, untested=False)
    if not GPU:
        monkeypatch.setattr(trial, "_DRAWN_ELEMENTS", 1)


@pytest.mark.parametrize("kind", KINDS)
def test_it_passes_once_per_order_and_leaves_the_global_generator_alone(kind):
    inputs = [rand(rows, 128) for rows in (16, 17, 40)]
    states = torch.get_rng_state(), torch.cuda.get_rng_state() if GPU else torch.empty(0)
    for x in inputs:
        check("norm_modulate", x, Norm(kind))
    *form, order, few_rows, more_rows = selfcheck._verdicts.values()
    assert (len(form), order, few_rows, more_rows) == (kind == "layer", True, True, True)
    assert torch.equal(states[0], torch.get_rng_state())
    assert not GPU or torch.equal(states[1], torch.cuda.get_rng_state())


def test_each_few_row_order_is_checked():
    for rows in (1, 2, 3, 16):
        check("norm_modulate", rand(rows, 64), Norm("rms_unfused"))
    assert list(selfcheck._verdicts.values()) == [True] * 4  # the last also for its class of row counts


def sum_in_another_order(monkeypatch, where=lambda x: True):
    """As a new release of PyTorch might: the same sums, with the columns one place further on."""
    call = Norm.__call__

    def rolled(norm, x):
        if not where(x.float() if norm.upcast else x):
            return call(norm, x)
        weight, bias = (t if t is None else t.roll(1, -1) for t in (norm.weight, norm.bias))
        return call(replace(norm, weight=weight, bias=bias), x.roll(1, -1)).roll(-1, -1)

    monkeypatch.setattr(Norm, "__call__", rolled)


@pytest.mark.parametrize("kind", KINDS)
def test_another_order_in_pytorch_leads_to_the_split_path(kind, monkeypatch):
    sum_in_another_order(monkeypatch)
    x, norm = rand(2, 16, 128, dtype=FP32), affine(kind, 128, FP32)
    with pytest.warns(UserWarning, match=f"{kind} at width 128 differs"):
        check("add_norm_modulate", x, x, norm, scale=x, path="split")
    check("norm_rope", x[None], x[0, 0, :64], x[0, 1, :64], interleaved=True, norm=norm, path="split")
    with fusenorm.trace() as calls:
        fusenorm.norm_modulate(x, norm)
    assert calls[0].reason == f"the self-check of {kind} at width 128 failed"


@pytest.mark.parametrize(("kind", "dtype"), [("rms", BF16), ("layer", FP16)], ids=str)
def test_so_does_another_order_for_one_dtype(kind, dtype, monkeypatch):
    monkeypatch.setattr(trial, "_DRAWN_ELEMENTS", DRAWN if GPU or dtype == BF16 else DRAWN // 8)
    sum_in_another_order(monkeypatch, lambda x: x.dtype == dtype)
    with pytest.warns(UserWarning, match=f"{kind} at width 128 for 32 to 64 rows of {dtype} differs"):
        check("norm_modulate", rand(32, 128, dtype=dtype), affine(kind, 128, dtype), path="split")
    check("norm_modulate", rand(32, 128, dtype=FP32), affine(kind, 128, FP32))


@pytest.mark.parametrize(("kind", "rows"), [("layer", 3), ("rms_unfused", 300)])
def test_so_does_another_order_for_some_row_counts(kind, rows, monkeypatch):
    sum_in_another_order(monkeypatch, lambda x: len(x) < 4 or len(x) >= 300)
    with pytest.warns(UserWarning, match="rows of torch.float32 differs"):
        check("norm_modulate", rand(rows, 128, dtype=FP32), Norm(kind), path="split")
    check("norm_modulate", rand(16, 128, dtype=FP32), Norm(kind))


@pytest.mark.parametrize("dim", [0, 1])
def test_weight_norm_is_tried_in_the_calls_dtype_and_size(dim, monkeypatch):
    interface = aten.weight_norm_interface

    def otherwise_for_large_bf16(v, g, dim):
        w, norms = interface(v, g, dim)
        return w, norms.nextafter(2 * norms) if v.dtype == BF16 and v.numel() > 64 else norms

    monkeypatch.setattr(aten, "weight_norm_interface", otherwise_for_large_bf16)
    monkeypatch.setattr(weight_trial, "_SIZES", weight_trial._SIZES if GPU else (4, 8))
    shape = (1, -1) if dim else (-1, 1)
    check("weight_norm", rand(8, 8), rand(8).view(shape), dim)
    with pytest.warns(UserWarning, match="weight norm of the .* dimension differs"):
        check("weight_norm", rand(16, 16), rand(16).view(shape), dim, path="torch")


def test_a_verdict_lapses_when_an_operator_is_overridden(monkeypatch):
    here, trials = rand(1).device, []
    counted = selfcheck.Check("counted", "a count", lambda random: trials.append(1) or len(trials))
    assert [exactness.require(counted, here).verdict for _ in range(2)] == [1, 1]
    monkeypatch.setattr(F, "gelu", lambda x: x)
    assert exactness.require(counted, here).verdict == 2


def test_another_rope_arithmetic_in_pytorch_leads_to_the_torch_path(monkeypatch):
    monkeypatch.setattr(torch.Tensor, "addcmul", lambda a, b, c: a + b * c)
    arguments = rand(1, 2, 2, 8), rand(4), rand(4)
    with pytest.warns(UserWarning, match="addcmul RoPE differs"):
        check("norm_rope", *arguments, interleaved=True, arithmetic="addcmul", path="torch")


def test_a_trial_runs_once_and_can_say_which_form_matched():
    here, draws = rand(1).device, []
    form = selfcheck.Check("form", "a form", lambda random: draws.append(random(4)) or ("fma", 2), assumed="plain")
    assert [exactness.require(form, here) for _ in range(2)] == [(("fma", 2), "")] * 2
    (drawn,) = draws
    assert_same_bits(drawn, selfcheck.Random(here)(4))
    fusenorm.configure(exact=False)
    try:
        assert exactness.require(form, here).verdict == "plain"
    finally:
        fusenorm.configure(exact=True)


def test_it_waits_for_free_memory():
    def trial(random):
        tried.append(1)
        if len(tried) == 1:
            raise torch.OutOfMemoryError
        return len(tried)

    here, tried = rand(1).device, []
    with pytest.raises(selfcheck.Postponed, match="waits for free memory"):
        exactness.require(selfcheck.Check("large", "a large trial", trial), here)
    assert exactness.require(selfcheck.Check("large", "a large trial", trial), here).verdict == 2


def test_it_waits_for_a_capture_to_end(monkeypatch):
    x = rand(16, 128)
    with monkeypatch.context() as capture:
        capture.setattr(selfcheck, "capturing", lambda _: True)
        check("norm_modulate", x, Norm("rms"), path="split")
    assert not selfcheck._verdicts
    check("norm_modulate", x, Norm("rms"))


@pytest.mark.gpu
def test_a_first_call_inside_a_real_capture():
    x, norm, scale = rand(64, 320), Norm("layer"), rand(320)
    for path in ("split", "kernel"):
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph), fusenorm.trace() as calls:
            y = fusenorm.norm_modulate(x, norm, scale=scale)
        assert calls[0].path == path
        x.copy_(rand(64, 320))
        graph.replay()
        assert_same_bits(y, reference.norm_modulate(x, norm, scale=scale))
        check("norm_modulate", x, norm, scale=scale)


@pytest.mark.gpu
def test_nothing_synchronises_after_it():
    x, index = rand(1, 16, 128), torch.zeros(1, 16, dtype=torch.long, device=DEVICE)
    check("norm_modulate", x, Norm("rms"))
    torch.cuda.set_sync_debug_mode("error")
    try:
        with fusenorm.trace() as calls:
            fusenorm.norm_modulate(x, Norm("rms"), scale=x, index=index)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert calls[0].path == "kernel"


def test_a_check_on_another_thread_leaves_autocasts_cached_casts():
    weight, x = torch.randn(4, 4, device=DEVICE, requires_grad=True), torch.randn(4, 4, device=DEVICE)
    check = selfcheck.Check("any", "any", lambda random: "it ran")
    with torch.autocast(DEVICE), ThreadPoolExecutor(1) as thread:
        before = x @ weight
        assert thread.submit(selfcheck.verdict_of, check, x.device).result() == "it ran"
        assert (x @ weight).grad_fn.next_functions[1] == before.grad_fn.next_functions[1]
