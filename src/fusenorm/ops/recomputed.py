"""Gradients for an operator call that has no backward kernel: run the reference again, and differentiate that."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .dispatch import Operation


def keep_operands(ctx: Any, options: Any, operands: Any, needed: Sequence[bool]) -> None:
    ctx.save_for_backward(*operands)
    ctx.set_materialize_grads(False)
    ctx.options, ctx.needed = options, needed


def recomputed_gradients(operation: Operation, ctx: Any, incoming: Sequence[Tensor | None]) -> list[Tensor | None]:
    again, saved = torch.is_grad_enabled(), ctx.saved_tensors
    with torch.enable_grad():
        # Aliases keep a gradient from flowing on where one operand was computed from another, or is another.
        aliases = {
            slot: t.view_as(t) if again and t.requires_grad else t.detach().requires_grad_()
            for slot, t in enumerate(saved)
            if ctx.needed[slot]
        }
        results = operation.reference(ctx.options, operation.operands(*map(aliases.get, range(len(saved)), saved)))
    pairs = zip(results if isinstance(results, tuple) else [results], incoming, strict=True)
    used = [(result, g) for result, g in pairs if result is not None and result.requires_grad and g is not None]
    if not used:
        return [None] * len(saved)
    outputs, given = zip(*used, strict=True)
    found = torch.autograd.grad(outputs, [*aliases.values()], given, create_graph=again, allow_unused=True)
    return list(map(dict(zip(aliases, found, strict=True)).get, range(len(saved))))
