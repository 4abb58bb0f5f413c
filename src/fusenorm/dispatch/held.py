"""`HeldCall`: `dispatch` for a caller that has looked up a signature of its own, and need not pay for a second."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from ..runtime.cache import remember
from ..runtime.overrides import overridden
from ..runtime.trace import listeners, record
from . import core
from .operation import Operation


class HeldCall:
    """One call of an operation, to be made many times. Its plan is kept among `dispatch`'s, and forgotten with them.

    The caller sees to it that nothing is compiling, that there is no `interference`, and that no output overlaps
    another operand. The operands must be plain, need no gradient, and differ between calls only in data and strides.
    """

    def __init__(self, operation: Operation, options: tuple[Any, ...]) -> None:
        self._operation, self._options = operation, options

    def __call__(self, *tensors: Tensor | None) -> Tensor:
        key: tuple[Any, ...] = self._options, self, overridden()
        addresses = []
        for t in tensors:
            if t is not None:
                addresses.append(t.data_ptr())
                key += t.stride()
        if (plan := core._plans.get(key)) is None:
            plan = core._plan(self._operation, self._options, self._operation.operands(*tensors))
            if plan.lasting:
                remember(core._plans, key, plan)
        if listeners.get():
            record(plan.call)
        result: Tensor = plan.step(tensors, addresses)
        return result
