"""What training code does around a fused call."""

import pytest
import torch
import torch.nn.functional as F
from support import BF16, DEVICE, FP32, assert_same_bits, rand
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode
from transformers.models.llama.modeling_llama import LlamaRMSNorm

import fusenorm
from fusenorm import Norm, reference
from fusenorm.patching.installed import NEEDS_GRADIENT

LOOSE = {"rtol": 1e-4, "atol": 1e-4}


@pytest.fixture(params=["norm_modulate", "weight_norm"])
def call(request):
    """A function of a package and an x of [4, 16]."""
    table = rand(4, 1, dtype=FP32)
    return {
        "norm_modulate": lambda ops, x: ops.norm_modulate(x, Norm("layer"), scale=table),
        "weight_norm": lambda ops, x: ops.weight_norm(x, table),
    }[request.param]


LOSSES = {
    "zeros with no data": lambda y: y.sgn(),
    "a slice of those": lambda y: torch.cat([y.new_ones(1, 16), y]).sgn(),
    "sparse": lambda y: F.embedding(torch.tensor([1, 1, 3], device=DEVICE), y, sparse=True).square(),
}


@pytest.mark.parametrize("loss", LOSSES)
def test_incoming_gradients_that_are_not_in_memory(call, loss):
    x = rand(4, 16, dtype=FP32).requires_grad_()
    incoming = torch.autograd.grad(LOSSES[loss](y := call(reference, x)).sum(), y)[0]
    want = torch.autograd.grad(y, x, torch.zeros_like(y) + incoming)[0]
    with torch.autograd.set_multithreading_enabled(False), fusenorm.trace() as calls:
        y = call(fusenorm, x)
        (got,) = torch.autograd.grad(*((y, x, incoming) if incoming.is_sparse else (LOSSES[loss](y).sum(), x)))
    assert [each.path for each in calls] == ["kernel", "kernel"]
    torch.testing.assert_close(got, want, **LOOSE)


def test_a_vectorised_jacobian():
    x, table = rand(1, 2, 2, 8, dtype=FP32), rand(2, 1, 4, dtype=FP32)

    def jacobian(ops):
        def rotate(x):
            return ops.norm_rope(x, table, table, interleaved=True, norm=Norm("rms"), across_heads=True)

        return torch.autograd.functional.jacobian(rotate, x, vectorize=True)

    with fusenorm.trace() as calls:
        torch.testing.assert_close(jacobian(fusenorm), jacobian(reference), **LOOSE)
    assert calls[0].path == "kernel"


@pytest.mark.parametrize("dtype", [BF16, FP32], ids=str)
@pytest.mark.parametrize("x", ["changed in place", "an inference tensor"])
def test_a_patched_norm_allows_what_its_stock_code_allows(x, dtype):
    module, values = LlamaRMSNorm(64).to(DEVICE, dtype), rand(2, 64, dtype=dtype)

    def step():
        with torch.inference_mode(x == "an inference tensor"):
            h = values * 1
        y = module(h)
        if x == "changed in place":
            h += y
        return torch.autograd.grad(y.float().square().sum(), module.weight)[0]

    want = step()
    fusenorm.patch(module)
    with fusenorm.trace() as calls:
        assert_same_bits(step(), want)
    assert [call.reason for call in calls] == [NEEDS_GRADIENT]


@pytest.mark.parametrize("kind", ["layer", "rms_unfused"])
def test_a_stream_that_needs_no_gradient_may_be_changed_in_place(kind):
    values, scale = rand(2, 64, dtype=FP32), rand(64, dtype=FP32).requires_grad_()

    def gradient(ops):
        h = values.clone()
        h += ops.norm_modulate(h, Norm(kind), scale=scale)
        return torch.autograd.grad(h.square().sum(), scale)

    with fusenorm.trace() as calls:
        torch.testing.assert_close(gradient(fusenorm), gradient(reference), **LOOSE)
    assert calls[0].path == "kernel"


@pytest.mark.filterwarnings("ignore:Mismatch dtype")
def test_the_input_of_a_module_that_widens_it_may_be_changed_in_place():
    x = rand(2, 64).requires_grad_()

    def gradient(package):
        h = x * 1
        h += package.RMSNorm(64, device=DEVICE)(h)
        return torch.autograd.grad(h.float().square().sum(), x)

    with fusenorm.trace() as calls:
        torch.testing.assert_close(gradient(fusenorm.nn), gradient(torch.nn), rtol=0.03, atol=0.03)
    assert calls[0].path == "kernel"


def test_a_checkpoint_does_not_hide_a_change_to_a_saved_input():
    x = rand(2, 64).requires_grad_()

    def block(ops, in_place, x):
        h = (x * 1).add_(1)
        y = ops.norm_modulate(h, Norm("rms_unfused", upcast=True))
        return (h.add_(y) if in_place else h + y).float().square().sum()

    def gradient(*options):
        return torch.autograd.grad(checkpoint(block, *options, x, use_reentrant=False), x)

    with fusenorm.trace() as calls:
        torch.testing.assert_close(gradient(fusenorm, False), gradient(reference, True), rtol=0.03, atol=0.03)
    assert calls[0].path == "kernel"
    with pytest.raises(RuntimeError, match=r"shape \[2, 64\] .* modified by an inplace operation"):
        gradient(fusenorm, True)


def test_frozen_tables_may_be_inference_tensors():
    x = rand(2, 64, dtype=FP32).requires_grad_()
    with torch.inference_mode():
        scale = rand(64, dtype=FP32)
    with fusenorm.trace() as calls:
        got, want = (ops.norm_modulate(x, Norm("rms"), scale=scale).square().sum() for ops in (fusenorm, reference))
    assert calls[0].path == "kernel"
    torch.testing.assert_close(*(torch.autograd.grad(loss, x) for loss in (got, want)), **LOOSE)


@pytest.mark.parametrize(("dtype", "path"), [(FP32, "kernel"), (torch.float64, "torch")], ids=str)
def test_checkpointing_with_a_dispatch_mode_over_one_pass(dtype, path):
    x = rand(2, 64, dtype=dtype).requires_grad_()
    with FlopCounterMode(display=False), fusenorm.trace() as calls:
        y = checkpoint(fusenorm.norm_modulate, x, Norm("rms_unfused"), scale=x[0], use_reentrant=False)
    assert [call.path for call in calls] == [path]
    want = reference.norm_modulate(x, Norm("rms_unfused"), scale=x[0])
    torch.testing.assert_close(*(torch.autograd.grad(t.sum(), x) for t in (y, want)), **LOOSE)


@pytest.mark.parametrize("kind", ["LayerNorm", "RMSNorm"])
def test_the_modules_serve_wherever_pytorchs_do(kind):
    module, x = getattr(fusenorm.nn, kind)(64, device=DEVICE), rand(2, 64, dtype=FP32)
    with fusenorm.trace() as calls:
        assert_same_bits(fusenorm.norm_modulate(x, module), module(x))
    assert [call.path for call in calls] == ["kernel", "kernel"]
    torch.testing.assert_close(torch.fx.symbolic_trace(torch.nn.Sequential(module))(x), module(x))
