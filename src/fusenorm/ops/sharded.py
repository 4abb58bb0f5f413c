"""Calls whose operands are DTensors."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from typing import Any


def has_dtensor(tensors: Sequence[Any]) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and any(isinstance(t, module.DTensor) for t in tensors)


def run_sharded(dispatch: Callable[..., Any], operation: Any, options: Any, operands: Any) -> Any:
    """DTensor's own rules share out each operation of the reference."""
    return operation.reference(options, operands)
