"""Autocast casts a weight once for its whole region, so the gradients of all its readers are added in 16 bits.

Any code in the region may become such a reader, on any step. So compiled code does not cast these weights. It is given
autocast's own casts in their place.
"""

from __future__ import annotations

import copy
import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule

from ..tracing import graphs

_DIMENSIONS = 8  # more than a weight has


def may_be_cast_once(t: Tensor) -> bool:
    kind = t.device.type
    is_on = torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
    return is_on and torch.is_autocast_cache_enabled() and t.dtype == torch.float32


def shared_cast(weight: Tensor) -> Tensor:
    """For a fake too."""
    return _casts([weight], _new_factor(weight.device, torch.get_autocast_dtype(weight.device.type)))[0]


def with_casts(inputs: Sequence[Any], positions: Sequence[int]) -> list[Any]:
    """The inputs, with autocast's cast for each weight at these positions. Those are on one device."""
    given = list(inputs)
    if positions:
        device = given[positions[0]].device
        factor = _factor(device, torch.get_autocast_dtype(device.type))
        for i, cast in zip(positions, _casts([given[i] for i in positions], factor), strict=True):
            given[i] = cast
    return given


def taking_casts(graph: GraphModule, positions: Sequence[int]) -> GraphModule:
    """The graph for the inputs that `with_casts` gives. Its steps stay, since autocast leaves a cast as it is."""
    if not positions:
        return graph
    inputs = graphs.inputs_of(module := GraphModule(graph, copy.deepcopy(graph.graph)))
    graphs.forget_real_inputs(module)
    with graphs.on_fakes(graph):
        for i in positions:
            weight = graphs.example(inputs[i])
            inputs[i].meta["example_value"] = weight.to(torch.get_autocast_dtype(weight.device.type))
    return module


def _casts(weights: Sequence[Tensor], factor: Tensor) -> list[Tensor]:
    """PyTorch has no call that gives them. But a product with an empty factor launches nothing, and saves the cast."""
    saved: list[Tensor] = []
    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(saved.append, lambda nothing: nothing):
        for weight in weights:
            torch.linalg.vecdot(weight, factor)
    return [t for t in saved if t.ndim < _DIMENSIONS]


def _new_factor(device: torch.device, dtype: torch.dtype) -> Tensor:
    return torch.empty(0, *[1] * (_DIMENSIONS - 1), device=device, dtype=dtype, requires_grad=True)


_factor = functools.cache(_new_factor)
