"""Gradients: from an operation's fused backward, or by running its reference again and differentiating that."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .operands import Operands
from .operation import FusedBackward, Step


def recorded(step: Step, backward: FusedBackward, options: Any, operands: Operands) -> Step:
    """The step, as one node of autograd's graph."""
    keep = backward.keeper(options, [t is not None and t.requires_grad for t in operands])
    apply: Any = _Recorded.apply

    def forward(ctx: Any, addresses: list[int], tensors: Sequence[Any]) -> Any:
        results = step(tensors, addresses)
        ctx.gradients = backward.gradients
        keep(ctx, tensors, results)
        return results

    return lambda tensors, addresses: apply(forward, addresses, *tensors)


class _Recorded(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, forward: Any, addresses: list[int], *tensors: Any) -> Any:
        return forward(ctx, addresses, tensors)

    @staticmethod
    def backward(ctx: Any, *incoming: Any) -> Any:
        return None, None, *ctx.gradients(ctx, incoming)[: len(ctx.needs_input_grad) - 2]


def grad_dtype_of(t: Tensor) -> torch.dtype | None:
    """What autograd casts its gradient to, if anything. A leaf can choose, as FSDP2 has its weights do."""
    return t.grad_dtype if t.is_leaf else t.dtype


def new_leaf(values: Tensor, grad_dtype: torch.dtype | None) -> Tensor:
    leaf = values.detach().requires_grad_()
    if grad_dtype != leaf.dtype:
        leaf.grad_dtype = grad_dtype
    return leaf


def recomputed_gradients(
    function: Callable[..., Any], inputs: Sequence[Any], needed: Sequence[bool], incoming: Sequence[Tensor | None]
) -> list[Tensor | None]:
    """A gradient for each needed input of `function(*inputs)`. Under `create_graph` they have a graph of their own."""
    again = torch.is_grad_enabled()
    with torch.enable_grad():
        # Aliases keep a gradient from flowing on where one operand was computed from another, or is another.
        aliases = {
            slot: t.view_as(t) if again and t.requires_grad else new_leaf(t, grad_dtype_of(t))
            for slot, t in enumerate(inputs)
            if needed[slot]
        }
        results = function(*map(aliases.get, range(len(inputs)), inputs))
    pairs = zip(results if isinstance(results, tuple) else [results], incoming, strict=True)
    used = [(result, g) for result, g in pairs if result is not None and result.requires_grad and g is not None]
    if not used:
        return [None] * len(inputs)
    outputs, given = zip(*used, strict=True)
    found = torch.autograd.grad(outputs, [*aliases.values()], given, create_graph=again, allow_unused=True)
    return list(map(dict(zip(aliases, found, strict=True)).get, range(len(inputs))))
