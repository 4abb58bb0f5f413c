"""The two paths of a weight norm, and its gradients."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...dispatch.addressing import too_large
from ...dispatch.autograd import recomputed_gradients
from ...dispatch.core import copying_plan, dispatch
from ...dispatch.operands import slots_of
from ...dispatch.operation import FusedBackward, Keep, Operation, Plan
from ...dispatch.steps import torch_plan
from ...eager import aten
from ...eager.orders import NoKernelOrder
from ...runtime.layout import Memory
from ...runtime.overrides import WEIGHT_NORMS, overridden
from ...runtime.private import in_memory, needs_plain_operations
from ...runtime.trace import Call
from .launch import weight_launches, weight_step
from .operands import ROLES, WeightOperands, WeightOptions, check_weight, weight_dimensions
from .trial import require_weight_norm


def _plan(options: WeightOptions, operands: WeightOperands, checked: None) -> Plan:
    v, dim = operands.v, options.dim
    if not _is_fused(options, v):
        return torch_plan(WEIGHT, options, f"PyTorch computes dim={dim} from separate operations")
    if reason := too_large((v.shape[dim], v.numel() // v.shape[dim])):
        return torch_plan(WEIGHT, options, reason)
    launches = weight_launches(operands, last=dim != 0)
    if launches is None:
        return copying_plan(WEIGHT, options, operands, slots_of(operands))
    try:
        waived = require_weight_norm(operands, dim != 0, launches.launches)
    except NoKernelOrder as why:
        return torch_plan(WEIGHT, options, str(why))
    return Plan(Call(options.op, "kernel", waived), weight_step(launches, operands), launches=launches.launches)


def _is_fused(options: WeightOptions, v: Tensor) -> bool:
    return options.dim in (0, v.ndim - 1) and v.ndim > 0


def _reference(options: WeightOptions, o: WeightOperands) -> tuple[Tensor, Tensor | None]:
    v, g, dim = o.v, o.g, options.dim
    if v.numel() == 0:  # PyTorch's operators crash on these, or leave the norms unwritten
        zeros = torch.zeros_like(g, dtype=torch.promote_types(g.dtype, torch.float32) if o.w_grad is None else None)
        return v * g.sum().to(v.dtype), zeros
    if o.w_grad is not None and o.norms is not None:
        return aten.weight_norm_backward(o.w_grad, v, g, o.norms, dim)
    if options.op == "weight_norm_interface":
        return aten.weight_norm_interface(v, g, dim)
    if not _is_fused(options, v) or needs_plain_operations():
        return aten.weight_norm(v, g, dim), None
    w, norms = aten.weight_norm_interface(v, g, dim)  # an operator's backward reads the norms
    replaced = not torch.compiler.is_dynamo_compiling() and "_weight_norm" in overridden()
    return aten.weight_norm(v, g, dim) if replaced else w, norms


def _replaces(options: WeightOptions, gradient: bool) -> frozenset[str]:
    """The twins of PyTorch's two operators may be the very overrides, so they do not yield to any."""
    return WEIGHT_NORMS if options.op == "weight_norm" else frozenset()


def _layouts(options: WeightOptions, o: WeightOperands) -> dict[str, Memory]:
    """If PyTorch has no fused operator for this dim, its own code decides the layout, and there are no norms."""
    if not _is_fused(options, o.v):
        w, norms = _reference(options, o)
        per_norm = Memory.dense((0,), w.dtype) if norms is None else Memory.dense(tuple(norms.shape), norms.dtype)
        return {"out": Memory.dense(tuple(w.shape), w.dtype, w), "row_out": per_norm}
    per_row = torch.promote_types(o.v.dtype, torch.float32) if o.w_grad is None else o.v.dtype
    return {"out": Memory.dense(tuple(o.v.shape), o.v.dtype), "row_out": Memory.dense(tuple(o.g.shape), per_row)}


def _keeper(options: WeightOptions, needed: Sequence[bool]) -> Keep:
    def keep(ctx: Any, tensors: Sequence[Any], results: Sequence[Tensor]) -> None:
        ctx.save_for_backward(tensors[0], tensors[1], norms := results[1])
        ctx.mark_non_differentiable(norms)
        ctx.set_materialize_grads(False)
        ctx.dim = options.dim

    return keep


def _gradients(ctx: Any, incoming: Sequence[Tensor | None]) -> Sequence[Tensor | None]:
    (v, g, norms), w_grad = ctx.saved_tensors, incoming[0]
    if w_grad is None:
        return None, None, None, None
    if torch.is_grad_enabled():  # `create_graph`: the gradients must be differentiable, which the kernel's are not
        found = recomputed_gradients(partial(aten.weight_norm, dim=ctx.dim), (v, g), (True, True), [w_grad])
    else:
        found = dispatch(WEIGHT, ("weight_norm_backward", ctx.dim), (v, g, in_memory(w_grad), norms))
    return *found, None, None


def _has_backward(options: WeightOptions, operands: WeightOperands) -> bool:
    return operands.w_grad is None and _is_fused(options, operands.v)


WEIGHT = Operation(
    "weight", WeightOptions, WeightOperands, ROLES, check_weight, _reference, _plan,
    layouts=_layouts, backward=FusedBackward(_keeper, _gradients, _has_backward), dimensions=weight_dimensions,
    replaces=_replaces, shrunk=lambda options, layouts, cut: (options, layouts),  # its kernels follow both sizes
)  # fmt: skip
