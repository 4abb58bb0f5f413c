"""The path of every call. Checks and choices are made once per signature, and kept as a `Plan`.

A signature holds everything but the addresses: options, shapes, strides, dtypes, devices and alignment, and which of
PyTorch's operators are overridden. `dispatch` runs on every call, so it is written for speed.
"""

from __future__ import annotations

import warnings
from collections.abc import Container, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, is_grad_enabled, nn
from torch.compiler import is_compiling, is_dynamo_compiling

from ..runtime.cache import remember
from ..runtime.device import DTYPES, facts
from ..runtime.launch import CompileFailure
from ..runtime.overrides import ARITHMETIC, overridden, override_among
from ..runtime.private import STAND_INS, checkpointing, foreign_mode, interception, switched_off, transformed
from ..runtime.trace import listeners, record, record_fallback
from ..runtime.waiting import Postponed
from .autograd import recorded
from .operands import Operands, Roles, present
from .operation import Operation, Plan
from .operator_call import call_text, through_operator
from .outputs import OutputGuard
from .saving import unseen_by_checkpoint
from .sharded import has_dtensor, run_sharded
from .steps import torch_plan
from .twin import twin_failure

_PLAIN = (Tensor, nn.Parameter)
_NOT_STRIDED = "an operand is not a plain strided tensor"

_plans: dict[tuple[Any, ...], Plan] = {}


def forget_plans() -> None:
    """Call this after changing something that plans depend on. Compiled kernels and verdicts stay."""
    _plans.clear()


def dispatch(
    operation: Operation, options: tuple[Any, ...], tensors: Sequence[Any], traced: bool = True, inside: bool = False
) -> Any:
    """Make one call.

    Args:
        operation: What to run.
        options: The fields of `operation.options`. A plain tuple is quickest, and it may leave off the defaults.
        tensors: The fields of `operation.operands`, likewise.
        traced: False if this is a step of another call, which `trace` has already heard of.
        inside: True when a `torch.library` operator makes the call, so that it must not become one again.
    """
    if not inside and (is_compiling() or interception()):
        return _unplanned(operation, options, tensors, None)
    key: tuple[Any, ...] = options, is_grad_enabled(), overridden()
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
    except (RuntimeError, TypeError):  # a tensor has no address, or an option is unhashable, which the checks report
        plain, reason = False, _NOT_STRIDED
    if not plain:
        return _unplanned(operation, options, tensors, reason)

    if plan is None or (plan.tiebreak is not None and plan.tiebreak != operation.tiebreak(options)):
        plan = _plan(operation, operation.options(*options), operation.operands(*tensors))
        if plan.lasting:
            remember(_plans, key, plan)  # a plan is cheap to make again: the compiled kernels are kept elsewhere
    call, step, _, guard, _, _, _ = plan
    if guard is not None and (copied := guard.protect(tensors, addresses)) is not None:
        return dispatch(operation, options, copied, traced, inside)
    if listeners.get() and traced:
        record(call)
    return step(tensors, addresses)


def copying_plan(operation: Operation, options: Any, operands: Operands, slots: Container[int]) -> Plan:
    """For strides that a kernel cannot follow: call again, with contiguous copies of the operands at `slots`."""

    def copied(tensors: Iterable[Any]) -> list[Any]:
        return [t.contiguous() if slot in slots else t for slot, t in enumerate(tensors)]

    def step(tensors: Sequence[Any], addresses: list[int]) -> Any:
        return dispatch(operation, options, copied(tensors), traced=False)

    inner = _plan(operation, options, operation.operands(*copied(operands)))
    return Plan(inner.call, step, inner.lasting, differentiable=True)


def in_pytorch(operation: Operation, options: Any, operands: Operands, reason: str) -> Any:
    """Run the reference, with every check and with no plan."""
    operation.check(options, operands)
    _gradient(options.op, operation.roles, operands)
    if not is_dynamo_compiling():
        OutputGuard.check_once(options.op, operation.roles, operands)
    record_fallback(options.op, reason)
    return operation.reference(options, operands)


def _plan(operation: Operation, options: Any, operands: Operands) -> Plan:
    checked, roles = operation.check(options, operands), operation.roles
    gradient = _gradient(options.op, roles, operands)
    reason = (None if operation.backward else gradient) or _obstacle(roles, operands)
    reason = reason or _override(operation, options, operands, bool(gradient))
    guard = OutputGuard.of(options.op, roles, operands)
    try:
        plan = torch_plan(operation, options, reason) if reason else operation.plan(options, operands, checked)
        if reason := twin_failure(operation, options, operands, plan):
            plan = torch_plan(operation, options, reason)
    except Postponed as why:
        plan = torch_plan(operation, options, str(why), lasting=False)
    except CompileFailure as failure:
        warnings.warn(f"fusenorm: {options.op} runs in plain PyTorch. {failure}", stacklevel=4)
        plan = torch_plan(operation, options, str(failure))
    if gradient and not plan.differentiable:
        if operation.backward and operation.backward.covers(options, operands):
            plan = plan._replace(step=recorded(plan.step, operation.backward, options, operands))
        else:
            plan = torch_plan(operation, options, f"{gradient}, and this form has no fused backward")
    return plan._replace(guard=guard, tiebreak=operation.tiebreak(options))


def _unplanned(operation: Operation, given: tuple[Any, ...], tensors: Sequence[Any], reason: str | None) -> Any:
    """A call that has no signature, or that a compiler or a mode must see. It becomes an operator if it can."""
    options, operands, roles = operation.options(*given), operation.operands(*tensors), operation.roles
    if has_dtensor(tensors):
        operation.check(options, operands)
        _gradient(options.op, roles, operands)
        return run_sharded(dispatch, operation, options, operands)
    reason, fused_backward = switched_off() or transformed() or reason or _foreign(roles, operands), False
    if reason is None and not is_compiling() and all(type(t) in _PLAIN for _, t in present(operands)):
        # Checkpointing may run one pass under a mode and the other without. Both must save the same tensors.
        operation.check(options, operands)
        if gradient := _gradient(options.op, roles, operands):
            reason = _obstacle(roles, operands) if operation.has_backward(options, operands) else gradient
            fused_backward = not (reason := reason or _override(operation, options, operands, True))
    if reason or (text := call_text(operation, options, operands)) is None:
        return in_pytorch(operation, options, operands, reason or foreign_mode() or "no operator can carry this call")
    _gradient(options.op, roles, operands)
    if (mode := foreign_mode()) is None:
        return through_operator(text, operation, options, operands)
    if not (fused_backward and checkpointing()):
        return in_pytorch(operation, options, operands, mode)
    with unseen_by_checkpoint():
        results = in_pytorch(operation, options, operands, mode)
    through_operator(text, operation, options, operands)  # only to save what the checkpoint's other pass may
    return results


def _override(operation: Operation, options: Any, operands: Operands, gradient: bool) -> str | None:
    return override_among(ARITHMETIC | operation.replaces(options, gradient), operation.roles.leader(operands).device)


def _foreign(roles: Roles, operands: Operands) -> str | None:
    """Why an operator cannot take these operands. A subclass has rules for PyTorch's operators, and none for ours."""
    for t in (roles.leader(operands), *[t for t in operands if t is not None]):
        if type(t) not in _PLAIN and type(t) not in STAND_INS:
            return f"an operand is a {type(t).__name__}"
        if t.is_nested or t.layout != torch.strided:
            return _NOT_STRIDED
    return None


def _gradient(op: str, roles: Roles, operands: Operands) -> str | None:
    """Which operand needs a gradient, as a reason for `trace`, or None. Raises if such a call has a destination."""
    needing = [roles.name(field) for field, t in present(operands) if t.requires_grad]
    if not needing or not is_grad_enabled():
        return None
    if given := roles.given_outputs(operands):
        raise ValueError(f"{op}: {given[0]}= cannot be used here, since {needing[0]} needs a gradient")
    return f"{needing[0]} needs a gradient"


def _obstacle(roles: Roles, operands: Operands) -> str | None:
    """Why no kernel can take these operands."""
    if reason := facts(roles.leader(operands).device).no_kernels:
        return reason
    floats = [(field, t) for field, t in present(operands) if field not in roles.integers]
    for field, t in present(operands):
        name = roles.name(field)
        if t.numel() == 0:
            return f"{name} is empty"
        if field not in roles.integers and t.dtype not in DTYPES and not (roles.masks and t.dtype == torch.bool):
            return f"{name} is {t.dtype}"
        if t.is_neg():
            return f"{name} is a lazily negated view"
        if t.ndim == 0 and any(other.dtype != t.dtype or other.device != t.device for _, other in floats):
            return f"{name} has no dimensions, and PyTorch promotes such a tensor by other rules"
    return None
