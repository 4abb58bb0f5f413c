"""Operators for graphs that need neither autograd nor autocast, such as those that the compiler's passes rewrite.

They are defined without `custom_op`, whose wrappers cost more than a launch. No stored program holds one.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

DIRECT_NAMES: dict[Any, str] = {}  # what generated code calls in place of an operator
HOMES: dict[str, str] = {}  # the module whose import defines each operator, by its name

_library = torch.library.Library("fusenorm", "FRAGMENT")


def graph_operator(
    schema: str, function: Callable[..., Any], allocate: Callable[..., Any], direct: bool = False
) -> Any:
    """`allocate` takes the same arguments as fake tensors, and returns results of the right layouts.

    With `direct`, generated code calls `function` without PyTorch's dispatcher, which spares the host.
    """

    def run(*args: Any) -> Any:
        if not torch.is_grad_enabled():
            return function(*args)
        with torch.no_grad():  # an input may be marked for a gradient that this graph does not compute
            return function(*args)

    name = _library.define(schema)
    _library.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"fusenorm::{name}", allocate, lib=_library)
    packet, HOMES[name] = getattr(torch.ops.fusenorm, name), function.__module__
    if direct:
        packet.direct, DIRECT_NAMES[packet.default] = run, f"torch.ops.fusenorm.{name}.direct"
    return packet.default
