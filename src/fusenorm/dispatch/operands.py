"""What shared code knows about the tensors of a call."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from ..runtime.layout import Memory


class Operands(Protocol):
    """A named tuple of tensors, in the order of the kernel's arguments. One that was not given is None."""

    @property
    def _fields(self) -> tuple[str, ...]: ...

    def __iter__(self) -> Iterator[Any]: ...


@dataclass(frozen=True, eq=False)
class Roles:
    """The part that each field of an operation's operands plays.

    Args:
        leaders: The first of these that is given leads: it sets the call's device, and results are allocated from it.
        outputs: The destinations that a caller may give, such as `out`.
        integers: Those that hold integers. All others hold floats.
        masks: Any of the others may hold booleans instead.
        read_first: Inputs whose elements a kernel loads before it stores over them, so that an output may be one of
            them. Any other input is copied first if an output is that tensor.
        never_plain: Inputs that must be DTensors if any operand is one. A plain tensor there is more likely one rank's
            own data than a replica. This goes for the outputs too.
        names: What error messages call an operand, where that is not its field.
    """

    leaders: tuple[str, ...] = ("x",)
    outputs: tuple[str, ...] = ()
    integers: tuple[str, ...] = ()
    masks: bool = False
    read_first: tuple[str, ...] = ()
    never_plain: tuple[str, ...] = ()
    names: dict[str, str] = dataclasses.field(default_factory=dict)

    def name(self, field: str) -> str:
        return self.names.get(field, field)

    def leading_field(self, operands: Operands) -> str:
        for field in self.leaders[:-1]:
            if getattr(operands, field) is not None:
                return field
        return self.leaders[-1]

    def leader(self, operands: Operands) -> Tensor:
        leader: Tensor = getattr(operands, self.leading_field(operands))
        return leader

    def given_outputs(self, operands: Operands) -> list[str]:
        return [field for field in self.outputs if getattr(operands, field) is not None]


def memory_by_field(operands: Operands) -> dict[str, Memory]:
    """The layouts of those that are given."""
    return {field: Memory.of(t) for field, t in present(operands)}


def present(operands: Operands) -> list[tuple[str, Tensor]]:
    """(field, tensor) for each operand that was given."""
    return [(field, t) for field, t in zip(operands._fields, operands) if t is not None]  # noqa: B905


def slots_of(operands: Operands) -> list[int]:
    """The positions of the operands that were given."""
    return [slot for slot, t in enumerate(operands) if t is not None]


def needs_gradient(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors)
