"""The self-check. On the interpreter, where it is normally off, it is turned on against the written-down orders."""

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, FP32, GPU, KINDS, affine, assert_same_bits, check, rand

import fusenorm
from fusenorm import Norm, reference
from fusenorm.dispatch import exactness, selfcheck
from fusenorm.runtime import device


@pytest.fixture(autouse=True)
def checking(fresh, monkeypatch):
    if not GPU:
        for module in (exactness, selfcheck):
            monkeypatch.setattr(module, "facts", lambda _: device.Facts())
        monkeypatch.setattr(exactness, "compiled_for", lambda *args: None)


@pytest.mark.parametrize("kind", KINDS)
def test_it_passes_once_per_order_and_leaves_the_global_generator_alone(kind):
    inputs = [rand(rows, 128) for rows in (16, 17, 40)]
    states = torch.get_rng_state(), torch.cuda.get_rng_state() if GPU else torch.empty(0)
    for x in inputs:
        check("norm_modulate", x, Norm(kind))
    assert list(selfcheck._verdicts.values()) == [True]
    assert torch.equal(states[0], torch.get_rng_state())
    assert not GPU or torch.equal(states[1], torch.cuda.get_rng_state())


def test_each_few_row_order_is_checked():
    for rows in (1, 2, 3, 16):
        check("norm_modulate", rand(rows, 64), Norm("rms_unfused"))
    assert list(selfcheck._verdicts.values()) == [True] * 3


@pytest.mark.parametrize("kind", KINDS)
def test_another_order_in_pytorch_leads_to_the_split_path(kind, monkeypatch):
    """The same sums, with the columns one place further on."""
    layer_norm, rms_norm, mean = F.layer_norm, F.rms_norm, torch.Tensor.mean

    def rolled(norm):
        def function(x, shape, *rest):
            rest = [a.roll(1, -1) if isinstance(a, torch.Tensor) else a for a in rest]
            with monkeypatch.context() as original:
                original.setattr(F, norm.__name__, norm)
                return norm(x.roll(1, -1), shape, *rest).roll(-1, -1)

        return function

    monkeypatch.setattr(F, "layer_norm", rolled(layer_norm))
    monkeypatch.setattr(F, "rms_norm", rolled(rms_norm))
    monkeypatch.setattr(torch.Tensor, "mean", lambda x, *args, **kwargs: mean(x.roll(1, -1), *args, **kwargs))
    x, norm = rand(2, 16, 128, dtype=FP32), affine(kind, 128, FP32)
    with pytest.warns(UserWarning, match=f"{kind} at width 128 differs"):
        check("add_norm_modulate", x, x, norm, scale=x, path="split")
    check("norm_rope", x[None], x[0, 0, :64], x[0, 1, :64], interleaved=True, norm=norm, path="split")
    with fusenorm.trace() as calls:
        fusenorm.norm_modulate(x, norm)
    assert calls[0].reason == f"the self-check of {kind} at width 128 failed"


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
