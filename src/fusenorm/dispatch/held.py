"""`dispatch` for callers that know most of a signature already, and need not pay for all of it again."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ..runtime.cache import remember
from ..runtime.overrides import overridden
from ..runtime.trace import listeners
from . import core
from .operation import Operation, Plan

_address, _shape, _strides = Tensor.data_ptr, Tensor.size, Tensor.stride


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
        result: Tensor = _plan_of(key, self._operation, self._options, tensors).step(tensors, addresses)
        return result


def graph_call(operation: Operation, options: tuple[Any, ...], tensors: Sequence[Tensor]) -> Any:
    """A call that a compiled graph makes. Its options fix the dtypes, and its plain operands are on one device."""
    addresses = [*map(_address, tensors)]
    layouts = *map(_shape, tensors), *map(_strides, tensors), *[address & 15 for address in addresses]
    return _plan_of((options, tensors[0].device, overridden(), layouts), operation, options, tensors).step(
        tensors, addresses
    )


def _plan_of(key: tuple[Any, ...], operation: Operation, options: tuple[Any, ...], tensors: Sequence[Any]) -> Plan:
    """It also tells `trace` of the call."""
    if (plan := core._plans.get(key)) is None:
        plan = core._plan(operation, operation.options(*options), operation.operands(*tensors))
        if plan.lasting:
            remember(core._plans, key, plan)
    for calls in listeners.get():
        calls.append(plan.call)
    return plan
