"""The usual plans. Their steps run on every call, so they are written for speed."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from ..runtime.launch import Launch, launcher_of
from ..runtime.layout import Memory
from ..runtime.trace import Call
from .operands import Operands, Roles, slots_of
from .operation import Operation, Plan


def kernel_plan(call: Call, launch: Launch, roles: Roles, operands: Operands, results: dict[str, Memory]) -> Plan:
    """Launch into the given outputs or new ones, and return them in the order of `results`."""
    leader, source = roles.leader(operands), operands._fields.index(roles.leading_field(operands))
    x, slots = Memory.of(leader), slots_of(operands)
    outputs: list[tuple[int, Callable[[Tensor], Tensor] | None]] = []
    for field, m in results.items():
        slot, allocate = operands._fields.index(field), None
        if slot not in slots:
            allocate = torch.empty_like if m[:3] == x[:3] else partial(_allocate, m)  # the first is quicker
            slots.append(slot)
        outputs.append((slot, allocate))
    launcher, single = launcher_of(launch, leader.device, slots), len(outputs) == 1

    def step(tensors: Sequence[Any], addresses: list[int]) -> Any:
        written = []
        for slot, allocate in outputs:
            if allocate is None:
                increment_version(result := tensors[slot])
            else:
                addresses.append((result := allocate(tensors[source])).data_ptr())
            written.append(result)
        launcher(addresses)
        return result if single else tuple(written)

    return Plan(call, step, launches=[launch])


def torch_plan(operation: Operation, options: Any, reason: str, lasting: bool = True) -> Plan:
    """Run the operation's reference."""

    def step(tensors: Sequence[Any], addresses: list[int]) -> Any:
        return operation.reference(options, operation.operands(*tensors))

    return Plan(Call(options.op, "torch", reason), step, lasting, differentiable=True)


def _allocate(m: Memory, x: Tensor) -> Tensor:
    return x.new_empty_strided(m.shape, m.strides, dtype=m.dtype)
