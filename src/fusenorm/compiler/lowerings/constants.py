"""A short `torch.tensor([...], device=gpu)` as numbers in the kernels that read it.

A worker traces it as a copy from the host, which would wait for the GPU on every call, and could not be replayed.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._inductor import ir
from torch._inductor.virtualized import ops
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.fx import Node

from ..passes.allow_list import is_exact
from ..passes.nodes import aten, value

_MOST_NUMBERS = 16


def lowering_of(node: Node) -> Callable[..., Any] | None:
    source: Any = node.args[0] if node.target is aten._to_copy.default else None
    if source is None or source.target is not aten.lift_fresh_copy.default or source.args[0].op != "get_attr":
        return None
    t, fake = getattr(node.graph.owning_module, source.args[0].target), value(node)
    if not t.is_cpu or t.ndim > 1 or not 0 < t.numel() <= _MOST_NUMBERS or t.dtype != fake.dtype:
        return None
    with unset_fake_temporarily():
        numbers = t.tolist() if t.ndim else [t.item()]
    if not all(is_exact(number, t.dtype) for number in numbers):
        return None
    node.meta["tensors"] = ()
    return functools.partial(_chosen, numbers, fake)


def _chosen(numbers: Sequence[Any], fake: Tensor) -> Any:
    def element(index: Any) -> Any:
        result = ops.constant(numbers[0], fake.dtype)
        for i, number in enumerate(numbers[1:], 1):
            is_here = ops.eq(ops.index_expr(index[0], torch.int32), ops.constant(i, torch.int32))
            result = ops.where(is_here, ops.constant(number, fake.dtype), result)
        return result

    return ir.Pointwise.create(device=fake.device, dtype=fake.dtype, inner_fn=element, ranges=list(fake.shape))
