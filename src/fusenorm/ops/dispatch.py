"""The path of every call. Checks and choices are made once per signature, and kept as a `Plan`.

A signature holds everything but the addresses: options, shapes, strides, dtypes, devices and alignment.
`dispatch` and the function that `kernel_step` returns run on every call, so they are written for speed.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from math import copysign
from typing import Any, NamedTuple

import torch
from torch import Tensor, is_grad_enabled, nn
from torch.autograd.graph import increment_version
from torch.compiler import is_compiling, is_dynamo_compiling

from ..norm import FUSABLE, ModuleRMSNorm, Norm, width_of
from ..operands import OUTPUTS, Operands, RowOptions, present, public_name, slots_of, x_of
from ..runtime import selfcheck
from ..runtime.device import DTYPES, facts
from ..runtime.launch import CompileFailure, Launch, launcher_of
from ..runtime.layout import Memory
from ..runtime.private import STAND_INS, interference, needs_plain_operations, switched_off
from ..runtime.trace import Call, listeners, record, record_fallback
from .outputs import OutputGuard
from .sharded import has_dtensor, run_sharded

Step = Callable[[Sequence[Any], list[int]], Any]  # takes the operands, and the addresses of those that are given

_PLAIN = (Tensor, nn.Parameter)
_MOST_PLANS = 4096
_OFFSET = RowOptions._fields.index("scale_offset")
_NOT_STRIDED = "an operand is not a plain strided tensor"


class Plan(NamedTuple):
    call: Call
    step: Step
    lasting: bool = True  # False if the next call with this signature may do better
    guard: OutputGuard | None = None
    zero: float = 0.0  # 1 or -1 if the scale offset is a zero of that sign, which a key cannot tell


@dataclass(frozen=True, eq=False)
class Operation:
    """A family of operations that share a kernel."""

    options: Any  # the named tuples that give the plain ones of a call their names
    operands: Any
    check: Callable[[Any, Any], Any]
    reference: Callable[[Any, Any], Any]
    plan: Callable[[Any, Any, Any], Plan]  # also takes what `check` returned
    differentiable: tuple[str, ...] = ()  # the operations whose plans see to gradients themselves


_plans: dict[tuple[Any, ...], Plan] = {}


def forget_plans() -> None:
    """After a change to something that plans depend on. Compiled kernels and verdicts stay."""
    _plans.clear()


def norm_parts(norm: Norm | nn.Module | None, x: Tensor) -> tuple[Any, Tensor | None, Tensor | None]:
    """A `norm=` argument as the fields of `NormOptions`, its weight and its bias."""
    if norm is None:
        return None, None, None
    width, autocast = None, False
    if type(norm) is not Norm:
        if not isinstance(norm, Norm):
            width, norm = width_of(norm), Norm.from_module(norm, getattr(x, "dtype", None))
        if type(norm) not in FUSABLE:
            raise TypeError(f"norm is a {type(norm).__name__}, but subclasses of Norm cannot be fused")
        autocast = type(norm) is ModuleRMSNorm and torch.is_autocast_enabled("cuda")
    return (type(norm), norm.kind, norm.eps, norm.upcast, norm.unit_offset, width, autocast), norm.weight, norm.bias


def dispatch(
    operation: Operation, options: tuple[Any, ...], tensors: Sequence[Any], traced: bool = True, inside: bool = False
) -> Any:
    """`traced` is False for a step of another call, and `inside` is True when an operator makes the call."""
    if not inside and (is_compiling() or interference()):
        return _unplanned(operation, options, tensors, None)
    key: tuple[Any, ...] = options, is_grad_enabled()
    addresses, slot, plain, reason = [], 0, True, None
    try:
        for t in tensors:
            slot += 1
            if t is not None:
                if type(t) not in _PLAIN:
                    plain = False
                    break
                addresses.append(address := t.data_ptr())
                key += slot, t.shape, t.stride(), t.dtype, t.device, t.requires_grad, t.is_neg(), address & 15
        plan = _plans.get(key)
    except (RuntimeError, TypeError):  # no address, or an option that cannot be a key and that the checks will name
        plain, reason = False, _NOT_STRIDED
    if not plain:
        return _unplanned(operation, options, tensors, reason)

    if plan is None or (plan[4] and plan[4] != copysign(1, options[_OFFSET])):
        plan = _plan(operation, operation.options(*options), operation.operands(*tensors))
        if plan.lasting:
            if len(_plans) >= _MOST_PLANS:
                _plans.clear()  # a plan is cheap to make again: the compiled kernels are kept elsewhere
            _plans[key] = plan
    call, step, _, guard, _ = plan
    if guard is not None and (copied := guard.protect(tensors, addresses)) is not None:
        return dispatch(operation, options, copied, traced, inside)
    if listeners.get() and traced:
        record(call)
    return step(tensors, addresses)


def kernel_step(launch: Launch, operands: Operands, results: dict[str, Memory]) -> Step:
    """Launch into the given outputs or new ones, and return them in the order of `results`."""
    x, source, slots = Memory.of(operands.x), operands._fields.index("x"), slots_of(operands)
    outputs: list[tuple[int, Callable[[Tensor], Tensor] | None]] = []
    for field, m in results.items():
        slot, allocate = operands._fields.index(field), None
        if slot not in slots:
            allocate = torch.empty_like if m[:3] == x[:3] else partial(_allocate, m)  # the first is quicker
            slots.append(slot)
        outputs.append((slot, allocate))
    launcher, single = launcher_of(launch, operands.x.device, slots), len(outputs) == 1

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

    return step


def torch_plan(operation: Operation, options: Any, reason: str, lasting: bool = True) -> Plan:
    def step(tensors: Sequence[Any], addresses: list[int]) -> Any:
        return operation.reference(options, operation.operands(*tensors))

    return Plan(Call(options.op, "torch", reason), step, lasting)


def _allocate(m: Memory, x: Tensor) -> Tensor:
    return x.new_empty_strided(m.shape, m.strides, dtype=m.dtype)


def _plan(operation: Operation, options: Any, operands: Operands) -> Plan:
    checked = operation.check(options, operands)
    gradient = _gradient(options.op, operands)
    reason = (None if options.op in operation.differentiable else gradient) or _obstacle(operands)
    guard = OutputGuard.of(options.op, operands)
    try:
        if not (reason or selfcheck.rounding_holds(operands.x.device)):
            reason = "the self-check of 16-bit rounding failed"
        plan = torch_plan(operation, options, reason) if reason else operation.plan(options, operands, checked)
    except selfcheck.Postponed as why:
        plan = torch_plan(operation, options, str(why), lasting=False)
    except CompileFailure as failure:
        warnings.warn(f"fusenorm: {options.op} runs in plain PyTorch. {failure}", stacklevel=4)
        plan = torch_plan(operation, options, str(failure))
    zero = isinstance(options, RowOptions) and options.scale_offset == 0
    return plan._replace(guard=guard, zero=copysign(1, options.scale_offset) if zero else 0.0)


def _unplanned(operation: Operation, given: tuple[Any, ...], tensors: Sequence[Any], reason: str | None) -> Any:
    """A call that has no signature, or that something must see. Without a reason against it, an operator makes it."""
    from .library import call_text, has_fused_backward, through_operator  # whose operators call `dispatch`

    options, operands = operation.options(*given), operation.operands(*tensors)
    if has_dtensor(tensors):
        operation.check(options, operands)
        _gradient(options.op, operands)
        return run_sharded(dispatch, operation, options, operands)
    reason = switched_off() or needs_plain_operations() or reason or _foreign(operands)
    if reason is None and not is_compiling() and all(type(t) in _PLAIN for _, t in present(operands)):
        # Checkpointing may run one pass under a dispatch mode and the other without. Both must save the same tensors.
        operation.check(options, operands)
        if gradient := _gradient(options.op, operands):
            reason = _obstacle(operands) if has_fused_backward(options, operands) else gradient
    if reason is None and (text := call_text(options, operands)) is not None:
        _gradient(options.op, operands)
        return through_operator(text, options, operands)
    return in_pytorch(operation, options, operands, reason or "no operator can carry this call")


def in_pytorch(operation: Operation, options: Any, operands: Operands, reason: str) -> Any:
    """The reference, with every check and with no plan."""
    operation.check(options, operands)
    _gradient(options.op, operands)
    if not is_dynamo_compiling():
        OutputGuard.check_once(options.op, operands)
    record_fallback(options.op, reason)
    return operation.reference(options, operands)


def _foreign(operands: Operands) -> str | None:
    """Why an operator cannot take these operands. A subclass has rules for PyTorch's operators, and none for ours."""
    for t in (x_of(operands), *[t for t in operands if t is not None]):
        if type(t) not in _PLAIN and type(t) not in STAND_INS:
            return f"an operand is a {type(t).__name__}"
        if t.is_nested or t.layout != torch.strided:
            return _NOT_STRIDED
    return None


def _gradient(op: str, operands: Operands) -> str | None:
    """Why the call must be differentiable, if it must. Then it may not write to a given tensor."""
    needing = [public_name(field) for field, t in present(operands) if t.requires_grad]
    if not needing or not is_grad_enabled():
        return None
    for field in OUTPUTS:
        if getattr(operands, field, None) is not None:
            raise ValueError(f"{op}: {field}= cannot be used here, since {needing[0]} needs a gradient")
    return f"{needing[0]} needs a gradient"


def _obstacle(operands: Operands) -> str | None:
    """Why no kernel can take these operands."""
    if reason := facts(operands.x.device).no_kernels:
        return reason
    floats = [(field, t) for field, t in present(operands) if field != "indices"]
    for field, t in present(operands):
        name = public_name(field)
        if t.numel() == 0:
            return f"{name} is empty"
        if field != "indices" and t.dtype not in DTYPES:
            return f"{name} is {t.dtype}"
        if t.is_neg():
            return f"{name} is a lazily negated view"
        if t.ndim == 0 and any(other.dtype != t.dtype or other.device != t.device for _, other in floats):
            return f"{name} has no dimensions, and PyTorch promotes such a tensor by other rules"
    return None
