"""A block's feed-forward. Its hidden tensor is the block's largest, so the activation overwrites it where it can."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..ops.activation.functions import activation
from ..reference import Modulation
from ..runtime.overrides import ACTIVATIONS, override_among
from ..sites.slots import is_plain
from .activations import activated
from .rewrite import Rewrite, knows_method
from .streams import add, add_and_normalise, are_plain

_FEED_FORWARD = "diffusers.models.attention.FeedForward.forward"
_PACKAGES = ("torch", "diffusers", "peft")  # whose linear layers keep no reference to their result


def feed_forward(
    h: Tensor, branch: Tensor, tables: Sequence[Modulation], norm: Any, ff: Any, index: Tensor | None = None
) -> Tensor:
    """The second half of a block. The tables are the branch's gate, then the feed-forward's shift, scale, gate."""
    gate, shift, scale, ff_gate = tables
    y, h = add_and_normalise(h, branch, gate, norm, scale, shift, index)
    for step in steps_of(ff):
        y = step(y)
    return add(h, y, ff_gate, index)


def steps_of(ff: Any) -> Sequence[Callable[[Tensor], Tensor]]:
    """The calls that make up `ff`. The caller loops over them, so that nothing holds an input after its step."""
    if torch.compiler.is_compiling() or not (is_plain(ff) and knows_method(type(ff), "forward", _FEED_FORWARD)):
        return [ff]
    steps = list(ff.net)
    if steps and is_plain(steps[0]) and not _GELU.obstacle(steps[0]):
        steps[0] = partial(_gelu, steps[0])
    return steps


def gated(x: Tensor, gate_layer: Any, module: Any, value_layer: Any, function: str | None = None) -> Tensor:
    """`module(gate_layer(x)) * value_layer(x)`. `module` and `function` are as in `activated`."""
    gate, private = _applied(gate_layer, x)
    y = activated(gate, module, function=function)
    del gate
    value: Tensor = value_layer(x)
    if y.function is None or not are_plain(value) or (value.shape, value.dtype) != (y.x.shape, y.x.dtype):
        return y.computed() * value
    return activation(y.function, y.x, value, y.x if private else None)


def _gelu(self: Any, hidden_states: Tensor) -> Any:
    y, private = _applied(self.proj, hidden_states)
    gelu: Any = F.gelu
    in_place = private and not override_among(ACTIVATIONS)
    return gelu(y, approximate=self.approximate, out=y) if in_place else self.gelu(y)


def _applied(layer: Any, x: Tensor) -> tuple[Tensor, bool]:
    """The layer's result, and whether nothing else can see it. Hooks are looked for first, as one may remove itself."""
    new = not torch.compiler.is_compiling() and _returns_new_tensor(layer)
    y = layer(x)
    return y, new and are_plain(y)


def _returns_new_tensor(layer: Any) -> bool:
    """Whether this is a linear layer with no hooks: a plain or quantised one, or an adapter around one."""
    if not is_plain(layer):
        return False
    package = getattr(type(layer).forward, "__globals__", {}).get("__name__", "").partition(".")[0]
    linear = isinstance(layer, nn.Linear) or _returns_new_tensor(getattr(layer, "base_layer", None))
    return linear and package in _PACKAGES


_GELU = Rewrite("diffusers.models.activations.GELU", _gelu, ("diffusers.models.activations.GELU.gelu",))
FUNCTIONS = (_FEED_FORWARD, *_GELU.functions)
