"""PyTorch's weight-norm operators, whose names are private. They are used here alone.

If one is gone, its formula stands in. The kernel's sums differ from that, so the self-check then chooses the formula.
"""

from __future__ import annotations

import contextlib
import threading
from typing import Any

import torch
from torch import Tensor

FORWARD, BACKWARD = "_weight_norm_interface", "_weight_norm_interface_backward"
_displaced: dict[tuple[str, str], Any] = {}  # by operator and dispatch key


class _Thread(threading.local):
    in_operator = False


_thread = _Thread()


def weight_norm(v: Tensor, g: Tensor, dim: int) -> Tensor:
    if not hasattr(torch, "_weight_norm"):
        return _formula(v, g.reshape(()) if dim == -1 or v.ndim == 0 else _kept(g, v, dim))[0]
    if v.ndim == 0:
        return torch._weight_norm(v[None], g.reshape(()), -1)[0]
    return torch._weight_norm(v, _kept(g, v, dim) if dim != -1 else g.reshape(1) if g.ndim > v.ndim else g, dim)


def weight_norm_interface(v: Tensor, g: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    """(w, norms), for the first or last dimension. The operator ignores strides, so it gets contiguous tensors."""
    if hasattr(torch, FORWARD):
        w, norms = _call(torch._weight_norm_interface, v.contiguous(), _kept(g, v, dim).contiguous(), dim)
    else:
        w, norms = _formula(v.contiguous(), _kept(g, v, dim))
    return w, norms.view(g.shape)


def weight_norm_backward(w_grad: Tensor, v: Tensor, g: Tensor, norms: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    """The gradients of v and g, for the first or last dimension."""
    operands = w_grad, v, _kept(g, v, dim), _kept(norms, v, dim)
    operator: Any = getattr(torch.ops.aten, BACKWARD, _backward_formula)
    v_grad, g_grad = _call(operator, *(t.contiguous() for t in operands), dim)
    return v_grad, g_grad.view(g.shape)


def remember_kernels() -> None:
    """Keep hold of the operators' present kernels, before fusenorm's own functions can be registered over them."""
    for name in (FORWARD, BACKWARD):
        for key in ("CPU", "CUDA"):
            with contextlib.suppress(AttributeError, RuntimeError):
                _displaced[name, key] = torch.library.get_kernel(f"aten::{name}", key)


def is_calling() -> bool:
    """Whether this thread is in a call from here. If so, an override that is fusenorm's must `call_displaced`."""
    return not torch.compiler.is_dynamo_compiling() and _thread.in_operator


def call_displaced(name: str, *arguments: Any) -> tuple[Tensor, Tensor]:
    """What an operator gave before it was overridden."""
    key = arguments[0].device.type.upper()
    if (kernel := _displaced.get((name, key))) is None:
        return _formula(*arguments[:2]) if name == FORWARD else _backward_formula(*arguments)
    results: tuple[Tensor, Tensor] = kernel.call_boxed(
        torch.DispatchKeySet(getattr(torch.DispatchKey, key)), *arguments
    )
    return results


def _call(operator: Any, *arguments: Any) -> Any:
    if torch.compiler.is_dynamo_compiling():
        return operator(*arguments)
    was_in, _thread.in_operator = _thread.in_operator, True
    try:
        return operator(*arguments)
    finally:
        _thread.in_operator = was_in


def _formula(v: Tensor, g: Tensor) -> tuple[Tensor, Tensor]:
    norms = v.to(torch.promote_types(v.dtype, torch.float32)).square().sum_to_size(g.shape).sqrt()
    return (v * (g / norms)).to(v.dtype), norms


def _backward_formula(w_grad: Tensor, v: Tensor, g: Tensor, norms: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    g_grad = (w_grad * (unit := v / norms)).sum_to_size(g.shape)
    return ((w_grad - unit * g_grad) * (g / norms)).to(v.dtype), g_grad.to(g.dtype)


def _kept(t: Tensor, v: Tensor, dim: int) -> Tensor:
    """One value per norm, in the shape that broadcasts with v. Autograd and the compiler assume it."""
    shape = tuple([n if d == dim % v.ndim else 1 for d, n in enumerate(v.shape)])
    return t if t.shape == shape else t.reshape(shape)  # a view's node would delay the hooks on its gradient


def log_softmax_backward(gradient: Tensor, result: Tensor) -> Tensor:
    """Over the last dimension."""
    found: Tensor = torch.ops.aten._log_softmax_backward_data(gradient, result, -1, result.dtype)
    return found
