"""`Operation`: everything that shared code needs to know about one operation."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from ..runtime.launch import Launch
from ..runtime.layout import Memory
from ..runtime.trace import Call
from .dimensions import Dimensions
from .operands import Operands, Roles
from .outputs import OutputGuard
from .samples import Shrink, keeping

Step = Callable[[Sequence[Any], list[int]], Any]  # takes the operands, and the addresses of those that are given
Keep = Callable[[Any, Sequence[Any], Any], None]  # takes autograd's context, the operands and the results

OPERATIONS: dict[str, Operation] = {}


class Plan(NamedTuple):
    """How to make every call that has one signature."""

    call: Call  # what `trace` reports
    step: Step
    lasting: bool = True  # False if the next call with this signature may do better
    guard: OutputGuard | None = None  # set by `dispatch`
    tiebreak: Hashable = None  # set by `dispatch`, from `Operation.tiebreak`
    differentiable: bool = False  # autograd sees what the step does, so it needs no node of its own
    launches: Sequence[Launch] = ()  # those that the step makes itself, and not through another call


@dataclass(frozen=True, eq=False)
class FusedBackward:
    """How an operation's kernel path is differentiated, in eager mode and as an operator alike.

    Args:
        keeper: Takes the options, and for each operand whether it needs a gradient. It is called once per plan, and
            returns the function that saves what `gradients` reads.
        gradients: Takes autograd's context and a gradient for each result. Returns one for each operand.
        covers: Whether it can differentiate a call with these options and operands.
    """

    keeper: Callable[[Any, Sequence[bool]], Keep]
    gradients: Callable[[Any, Sequence[Tensor | None]], Sequence[Tensor | None]]
    covers: Callable[[Any, Any], bool] = lambda options, operands: True


@dataclass(frozen=True, eq=False)
class Operation:
    """One or more public functions that share their operands and kernels. Making one registers it in `OPERATIONS`.

    `check`, `reference`, `plan`, `layouts` and `dimensions` each take a call's options and operands.

    Args:
        name: Exported programs store it, with the field names of `options` and `operands`. None of those may change.
        options: A named tuple of plain values. Its first field, `op`, is the function's name in messages and traces.
            Plans are looked up by these values, so no two operations may have equal ones.
        operands: A named tuple of tensors.
        roles: The part that each operand plays.
        check: Raises if the call is wrong, and reads no data. What it returns is a third argument to `plan`.
        reference: The call in plain PyTorch, which is the "torch" path.
        plan: Chooses the path for one signature. It gets only plain, non-empty tensors of the kernels' dtypes.
        layouts: The layout of each result if it has no destination, by name and in order. It must read no address,
            since it also gets fake tensors. With None there is no operator, and compilers trace the reference.
        backward: With None, a call that needs a gradient takes the "torch" path.
        dimensions: Where a call can be cut among ranks. With None, DTensors are refused.
        outputs: Takes the options, and gives those of `roles.outputs` that such a call writes. With None, it is all.
        tiebreak: Takes the options. It tells apart those that compare equal but need different plans, such as 0.0 and
            -0.0, and gives None for any others.
        replaces: Takes the options, and whether a gradient is needed. Gives the ATen operators, beyond plain
            arithmetic, that its kernels stand in for. While one is overridden, the call takes the "torch" path.
        shrunk: Gives the options and layouts of a smaller call that needs the same kernels, for `twin`. By default,
            every dimension but the last is cut.
        table_rows: Takes the options. Gives the rows of each indexed table that is not an operand, for `twin`.
        exact: False if its kernels promise only the accuracy of its reference, and not its bits.
    """

    name: str
    options: Any
    operands: Any
    roles: Roles
    check: Callable[[Any, Any], Any]
    reference: Callable[[Any, Any], Any]
    plan: Callable[[Any, Any, Any], Plan]
    layouts: Callable[[Any, Any], dict[str, Memory]] | None = None
    backward: FusedBackward | None = None
    dimensions: Callable[[Any, Any], Dimensions] | None = None
    outputs: Callable[[Any], tuple[str, ...]] | None = None
    tiebreak: Callable[[Any], Hashable] = lambda options: None
    replaces: Callable[[Any, bool], frozenset[str]] = lambda options, gradient: frozenset()
    shrunk: Shrink = keeping(-1)  # noqa: RUF009
    table_rows: Callable[[Any], Sequence[int]] = lambda options: ()
    exact: bool = True

    def __post_init__(self) -> None:
        if OPERATIONS.setdefault(self.name, self) is not self:
            raise ValueError(f"there is an operation named {self.name!r} already")

    def has_backward(self, options: Any, operands: Operands) -> bool:
        return self.backward is not None and self.backward.covers(options, operands)
