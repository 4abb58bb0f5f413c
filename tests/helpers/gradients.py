"""Comparing gradients with fp64 autograd of the reference, and with eager's error."""

import torch
from support import assert_same_bits, cuda_arithmetic
from torch.utils._pytree import tree_leaves, tree_map

import fusenorm
from fusenorm import Norm, reference

# Of the norm of the true gradient. Sums in fp32 may differ by this much from one order to another.
NOISE = 2e-6


def _leaves(arguments):
    found = [t for a in tree_leaves(arguments) for t in ((a.weight, a.bias) if isinstance(a, Norm) else (a,))]
    return [t for t in found if isinstance(t, torch.Tensor) and t.requires_grad]


def _widened(value):
    if isinstance(value, Norm):
        return _Exact(value.kind, _widened(value.weight), _widened(value.bias), value.eps, False, value.unit_offset)
    if isinstance(value, torch.Tensor) and value.is_floating_point():
        return value.detach().double().requires_grad_(value.requires_grad)
    return {"once": "eager", "complex": "separate"}.get(value, value) if isinstance(value, str) else value


class _Exact(Norm):
    def __call__(self, x):
        x = x - x.mean(-1, keepdim=True) if self.kind == "layer" else x
        y = x / (x.square().mean(-1, keepdim=True) + self.eps).sqrt()
        y = y if self.weight is None else y * (self.weight + self.unit_offset)
        return y if self.bias is None else y + self.bias


def differentiate(function, arguments, incoming):
    """The results, and the gradients of the arguments that need one. A result whose gradient is None is unused."""
    results = tree_leaves(function(**arguments))
    used = [(y, g.to(y.dtype)) for y, g in zip(results, incoming, strict=True) if g is not None and y.requires_grad]
    return results, torch.autograd.grad(
        [y for y, _ in used], _leaves(arguments), [g for _, g in used], allow_unused=True
    )


def traced(function, arguments, incoming):
    with torch.autograd.set_multithreading_enabled(False), fusenorm.trace() as calls:
        return *differentiate(function, arguments, incoming), [(call.op, call.path) for call in calls]


def check_gradients(op, incoming=None, paths=("kernel", "kernel"), functions=None, noise=NOISE, **arguments):
    """Assert the paths, eager's bits forward, no more error than eager's backward, and the same bits twice."""
    ours, theirs = functions or (getattr(fusenorm, op), getattr(reference, op))
    if incoming is None:
        with torch.no_grad():
            incoming = [torch.randn_like(y) for y in tree_leaves(theirs(**arguments))]
    before = [None if g is None else g.clone() for g in incoming]
    with cuda_arithmetic():
        with torch.no_grad():
            want = tree_leaves(theirs(**arguments))
        results, got, calls = traced(ours, arguments, incoming)
        again = traced(ours, arguments, incoming)[1]
    assert calls == list(zip((op, f"{op}_backward"), paths, strict=False))
    for result, expected in zip(results, want, strict=True):
        assert_same_bits(result, expected)
    assert all(g is None or torch.equal(g, kept) for g, kept in zip(incoming, before, strict=True))
    eager = differentiate(theirs, arguments, incoming)[1]
    exact = differentiate(theirs, tree_map(_widened, arguments), incoming)[1]
    typical = results[0].numel() ** 0.5  # the norm of a gradient whose terms do not happen to cancel
    for i, (fused, second, plain, true) in enumerate(zip(got, again, eager, exact, strict=True)):
        assert (fused is None) == (true is None), i
        if true is not None:
            assert_same_bits(second, fused)
            assert (fused.shape, fused.dtype) == (plain.shape, plain.dtype)
            error, allowed = (fused - true).norm(), (plain - true).norm() + noise * max(true.norm(), typical)
            assert error <= allowed, f"gradient {i}: {error / true.norm():.3g} against {allowed / true.norm():.3g}"
    return got
