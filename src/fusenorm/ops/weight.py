"""`weight_norm`, its backward, and their two paths. A norm and its scaling cannot be split."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .. import aten
from ..checks import check_weight
from ..operands import WeightOperands, WeightOptions, needs_gradient
from ..runtime.launch import launcher_of
from ..runtime.layout import Memory, too_large
from ..runtime.orders import NoKernelOrder
from ..runtime.private import in_memory, needs_plain_operations
from ..runtime.trace import Call
from ..runtime.weight_layout import WeightLaunches, weight_launches
from .dispatch import Operation, Plan, Step, dispatch, torch_plan
from .verdict import require_weight_norm


def weight_norm(v: Tensor, g: Tensor, dim: int = 0) -> Tensor:
    """g * v / |v|, with the bits of `torch._weight_norm` in the result and in both gradients.

    Args:
        v: The direction, of any rank and strides.
        g: The magnitude: one element per norm, in any shape.
        dim: The norm is taken over every other dimension. As in PyTorch, -1 means over all of them.
    """
    w: Tensor = dispatch(WEIGHT, ("weight_norm", dim), (v, g))[0]
    return w


def weight_norm_interface(v: Tensor, g: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    """(w, norms) for the first or the last dimension, counted from 0."""
    results: tuple[Tensor, Tensor] = dispatch(WEIGHT, ("weight_norm_interface", dim), (v, g))
    return results


def weight_norm_backward(w_grad: Tensor, v: Tensor, g: Tensor, norms: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    """The gradients of v and g, likewise."""
    results: tuple[Tensor, Tensor] = dispatch(WEIGHT, ("weight_norm_backward", dim), (v, g, in_memory(w_grad), norms))
    return results


def result_layouts(options: WeightOptions, o: WeightOperands) -> dict[str, Memory]:
    """Where PyTorch computes the weight from separate operations, it decides the layout, and there are no norms."""
    if not _is_fused(options, o.v):
        w, norms = _reference(options, o)
        per_norm = Memory.dense((0,), w.dtype) if norms is None else Memory.dense(tuple(norms.shape), norms.dtype)
        return {"out": Memory.dense(tuple(w.shape), w.dtype, w), "row_out": per_norm}
    per_row = torch.promote_types(o.v.dtype, torch.float32) if o.w_grad is None else o.v.dtype
    return {"out": Memory.dense(tuple(o.v.shape), o.v.dtype), "row_out": Memory.dense(tuple(o.g.shape), per_row)}


def has_backward(options: WeightOptions, operands: WeightOperands) -> bool:
    return operands.w_grad is None and _is_fused(options, operands.v)


def keep(ctx: Any, options: WeightOptions, o: WeightOperands, results: Sequence[Tensor], needed: Any) -> None:
    """Save what `gradients` reads."""
    _keep(ctx, o.v, o.g, results[1], options.dim)


def gradients(ctx: Any, incoming: Sequence[Tensor | None]) -> Sequence[Tensor | None]:
    """Those of v and g."""
    (v, g, norms), w_grad = ctx.saved_tensors, incoming[0]
    if w_grad is None:
        return None, None
    if not torch.is_grad_enabled():
        return weight_norm_backward(w_grad, v, g, norms, ctx.dim)
    # The gradients need a graph of their own. Aliases keep each from flowing on where g was computed from v.
    v, g = (t.view_as(t) if t.requires_grad else t.detach().requires_grad_() for t in (v, g))
    return torch.autograd.grad(aten.weight_norm(v, g, ctx.dim), (v, g), w_grad, create_graph=True)


class _Recorded(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, v: Tensor, g: Tensor, dim: int, step: Step, addresses: list[int]) -> Any:
        w, norms = step((v, g), addresses)
        _keep(ctx, v, g, norms, dim)
        return w, norms

    @staticmethod
    def backward(ctx: Any, *incoming: Any) -> Any:
        return *gradients(ctx, incoming), None, None, None


def _keep(ctx: Any, v: Tensor, g: Tensor, norms: Tensor, dim: int) -> None:
    ctx.save_for_backward(v, g, norms)
    ctx.mark_non_differentiable(norms)
    ctx.set_materialize_grads(False)
    ctx.dim = dim


def _is_fused(options: WeightOptions, v: Tensor) -> bool:
    return options.dim in (0, v.ndim - 1) and v.ndim > 0


def _plan(options: WeightOptions, operands: WeightOperands, checked: None) -> Plan:
    v, dim, backward = operands.v, options.dim, operands.w_grad is not None
    if not _is_fused(options, v):
        return torch_plan(WEIGHT, options, f"PyTorch computes dim={dim} from separate operations")
    if reason := too_large((v.shape[dim], v.numel() // v.shape[dim])):
        return torch_plan(WEIGHT, options, reason)
    launches = weight_launches(operands, last=dim != 0)
    if launches is None:
        inner = _plan(options, WeightOperands(*_contiguous(operands)), None)
        return Plan(inner.call, partial(_on_copies, options))
    try:
        waived = require_weight_norm(launches.launches, dim != 0, backward, v.device)
    except NoKernelOrder as why:
        return torch_plan(WEIGHT, options, str(why))
    step = _kernel_step(launches, operands)
    if needs_gradient(v, operands.g):
        step = partial(_recorded, dim, step)
    return Plan(Call(options.op, "kernel", waived), step)


def _kernel_step(plan: WeightLaunches, operands: WeightOperands) -> Step:
    launchers = [launcher_of(launch, operands.v.device, plan.slots) for launch in plan.launches]
    per_row = torch.float32 if operands.w_grad is None else operands.v.dtype

    def step(tensors: Sequence[Any], addresses: list[int]) -> Any:
        out = torch.empty_like(tensors[0], memory_format=torch.contiguous_format)
        row_out = torch.empty_like(tensors[1], dtype=per_row, memory_format=torch.contiguous_format)
        addresses += out.data_ptr(), row_out.data_ptr()
        if plan.scratch:
            addresses.append((_sums := out.new_empty(plan.scratch, dtype=torch.float32)).data_ptr())  # kept to the end
        for launcher in launchers:
            launcher(addresses.copy())
        return out, row_out

    return step


def _recorded(dim: int, step: Step, tensors: Sequence[Any], addresses: list[int]) -> Any:
    return _Recorded.apply(tensors[0], tensors[1], dim, step, addresses)  # type: ignore[no-untyped-call]


def _on_copies(options: WeightOptions, tensors: Sequence[Any], addresses: list[int]) -> Any:
    """For strides that are not those of a matrix."""
    return dispatch(WEIGHT, options, _contiguous(tensors), traced=False)


def _contiguous(tensors: Sequence[Any]) -> list[Any]:
    return [None if t is None else t.contiguous() for t in tensors]


def _reference(options: WeightOptions, o: WeightOperands) -> tuple[Tensor, Tensor | None]:
    v, g, dim = o.v, o.g, options.dim
    if v.numel() == 0:  # PyTorch's operators crash on these, or leave the norms unwritten
        zeros = torch.zeros_like(g, dtype=torch.promote_types(g.dtype, torch.float32) if o.w_grad is None else None)
        return v * g.sum().to(v.dtype), zeros
    if o.w_grad is not None and o.norms is not None:
        return aten.weight_norm_backward(o.w_grad, v, g, o.norms, dim)
    if options.op == "weight_norm_interface" or (_is_fused(options, v) and not needs_plain_operations()):
        return aten.weight_norm_interface(v, g, dim)  # an operator's backward reads the norms
    return aten.weight_norm(v, g, dim), None


WEIGHT = Operation(
    WeightOptions, WeightOperands, check_weight, _reference, _plan, ("weight_norm", "weight_norm_interface")
)
