"""The two `torch.library` operators. They carry a call of any operation through compilers, tracers and dispatch modes.

Each ends in the same `dispatch` as an eager call, so the path is chosen when the operator runs, from real tensors.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..runtime.autocast import autocast_to
from ..runtime.cache import MOST_ENTRIES, remember
from ..runtime.layout import Memory
from ..runtime.private import switched_off
from .autograd import recomputed_gradients
from .core import dispatch, in_pytorch
from .operation import OPERATIONS, Operation
from .operator_call import autocast_dtype
from .operator_text import parse
from .outputs import OutputGuard

_TAGS = (torch.Tag.needs_exact_strides,)  # strides can decide the order in which PyTorch sums

_known_layouts: dict[Any, dict[str, Memory]] = {}


class _Call(NamedTuple):
    """What an operator's text says."""

    operation: Operation
    layouts: Callable[[Any, Any], dict[str, Memory]]
    options: Any
    slots: list[int]  # the place of each of the operator's tensors among the operands
    autocast: torch.dtype | None

    def operands(self, tensors: Sequence[Tensor]) -> Any:
        cls, given = self.operation.operands, dict(zip(self.slots, tensors, strict=True))
        return cls._make(map(given.get, range(len(cls._fields))))


@functools.lru_cache(maxsize=MOST_ENTRIES)
def _call_of(text: str) -> _Call:
    try:
        name, fields, named = parse(text)
        operation, autocast = OPERATIONS[name], named.pop("autocast", None)
        if operation.layouts is None:
            raise ValueError(f"{name} has no operator")
        slots = list(map(operation.operands._fields.index, fields))
        return _Call(operation, operation.layouts, operation.options(**named), slots, autocast)
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(f"fusenorm cannot read the call {text!r}. A newer release may have written it") from error


def _run(call: _Call, operands: Any) -> list[Tensor]:
    """Make the call. Returns the results that have no destination, with the strides that `_allocate` promised."""
    operation, options = call.operation, call.options
    leader, given = operation.roles.leader(operands), operation.roles.given_outputs(operands)
    with _autocast(leader.device.type, call.autocast):
        if reason := switched_off():
            returned = in_pytorch(operation, options, operands, reason)
        else:
            returned = dispatch(operation, options, operands, inside=True)
        layouts = _cached_layouts(call, operands)
    results = dict(zip(layouts, returned if isinstance(returned, tuple) else [returned], strict=True))
    return [_laid_out(results[name], m, leader) for name, m in layouts.items() if name not in given]


def _allocate(call: _Call, operands: Any) -> list[Tensor]:
    """`_run` for fake tensors: check the call, and allocate its results."""
    roles = call.operation.roles
    leader, given = roles.leader(operands), roles.given_outputs(operands)
    with _autocast(leader.device.type, call.autocast):
        call.operation.check(call.options, operands)
        OutputGuard.check_fake(call.options.op, roles, operands)
        layouts = call.layouts(call.options, operands)
    return [_laid_out(None, m, leader) for name, m in layouts.items() if name not in given]


def _cached_layouts(call: _Call, operands: Any) -> dict[str, Memory]:
    """Working them out again would cost more than the rest of a call."""
    key = call.options, call.autocast, *[t if t is None else (t.shape, t.stride(), t.dtype) for t in operands]
    return _known_layouts.get(key) or remember(_known_layouts, key, call.layouts(call.options, operands))


def _laid_out(result: Tensor | None, m: Memory, x: Tensor) -> Tensor:
    """The result with the strides that the compiler was promised, copied if PyTorch's own code gave it others."""
    if result is not None and result.stride() == m.strides and not result.storage_offset():
        return result
    tensor = x.new_empty_strided(m.shape, m.strides, dtype=m.dtype)
    return tensor if result is None else tensor.copy_(result)


def _autocast(device: str, dtype: torch.dtype | None) -> contextlib.AbstractContextManager[None]:
    """Restore autocast as it was when the call was traced. The "split" and "torch" paths can depend on it."""
    if autocast_dtype(device) == dtype or not torch.amp.is_autocast_available(device):
        return contextlib.nullcontext()
    return autocast_to(device, dtype)


def _compute(results: Any, text: str, inputs: list[Tensor]) -> Any:
    call = _call_of(text)
    return results(call, call.operands(inputs))


def _compute_into(results: Any, text: str, inputs: list[Tensor], outputs: list[Tensor]) -> Any:
    """Returns the one result with no destination, or an empty tensor: a list would block functionalisation."""
    call = _call_of(text)
    others = results(call, call.operands([*inputs, *outputs]))
    return others[0] if others else outputs[0].new_empty(0)


def _keep(ctx: Any, inputs: tuple[str, list[Tensor]], output: list[Tensor]) -> None:
    call = ctx.call = _call_of(inputs[0])
    operands = call.operands(inputs[1])
    needed = tuple(t is not None and t.requires_grad for t in operands)
    if (backward := call.operation.backward) and backward.covers(call.options, operands):
        backward.keeper(call.options, needed)(ctx, operands, tuple(output))
        ctx.gradients = backward.gradients
    else:
        ctx.save_for_backward(*operands)
        ctx.set_materialize_grads(False)
        ctx.gradients = functools.partial(_gradients_of_reference, needed)


def _gradients_of_reference(needed: Sequence[bool], ctx: Any, incoming: Sequence[Tensor | None]) -> list[Tensor | None]:
    operation, options = ctx.call.operation, ctx.call.options
    return recomputed_gradients(
        lambda *tensors: operation.reference(options, operation.operands(*tensors)), ctx.saved_tensors, needed, incoming
    )


def _backward(ctx: Any, incoming: list[Tensor | None]) -> tuple[None, list[Tensor | None]]:
    gradients = ctx.gradients(ctx, tuple(incoming))
    return None, [gradients[slot] for slot in ctx.call.slots]


def _define(name: str, schema: str, function: Any, mutated: tuple[str, ...] = ()) -> Any:
    define = torch.library.custom_op(f"fusenorm::{name}", mutates_args=mutated, schema=schema, tags=_TAGS)
    operator = define(functools.partial(function, _run))
    operator.register_fake(functools.partial(function, _allocate))
    return operator


COMPUTE = _define("compute", "(str call, Tensor[] inputs) -> Tensor[]", _compute)
COMPUTE.register_autograd(_backward, setup_context=_keep)
COMPUTE_INTO = _define(
    "compute_into", "(str call, Tensor[] inputs, Tensor(a!)[] outputs) -> Tensor", _compute_into, ("outputs",)
)
