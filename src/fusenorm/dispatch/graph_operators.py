"""Operators that only the compiler's own passes put into a graph, which by then is past autograd and autocast.

They are defined without `custom_op`, whose wrappers cost more than a launch. No stored program holds one.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

_library = torch.library.Library("fusenorm", "FRAGMENT")


def graph_operator(schema: str, function: Callable[..., Any], allocate: Callable[..., Any]) -> Any:
    """`allocate` takes the same arguments as fake tensors, and returns results of the right layouts."""

    def run(*args: Any) -> Any:
        if not torch.is_grad_enabled():
            return function(*args)
        with torch.no_grad():  # an input may be marked for a gradient that this graph does not compute
            return function(*args)

    name = _library.define(schema)
    _library.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"fusenorm::{name}", allocate, lib=_library)
    packet = getattr(torch.ops.fusenorm, name)
    packet.direct = run  # for generated code, which need not go through PyTorch's dispatcher
    return packet.default
