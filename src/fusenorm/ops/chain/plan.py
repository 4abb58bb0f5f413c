"""The two paths of a chain: a launch for each loop, or each step in PyTorch."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...dispatch.addressing import too_large
from ...dispatch.exactness import require
from ...dispatch.operands import present
from ...dispatch.operation import Operation, Plan
from ...dispatch.selfcheck import Check
from ...dispatch.steps import torch_plan
from ...eager.elementwise import ENTRIES
from ...eager.orders import NoKernelOrder, is_misaligned
from ...runtime.autocast import autocast_to
from ...runtime.device import capturing, facts
from ...runtime.launch import Launch, compiled_for, launcher_of
from ...runtime.layout import Memory
from ...runtime.overrides import ROW_NORMS
from ...runtime.private import example_of
from ...runtime.trace import Call
from ..row.trial import order_check, require_order_for
from .launch import loop_launch, orders_of
from .operands import (
    ROLES,
    ChainOperands,
    ChainOptions,
    Extents,
    allocated,
    check_chain,
    extents_of,
    shape_of,
    shrunk_chain,
    strides_by_axis,
)
from .program import NORM_BACKWARDS, NORMS, ORDERS, SOFTMAXES, Chain, Frame, Loop, Step, chain_of
from .trial import (
    EAGER_SOFTMAXES,
    eager_norm_backward,
    eager_softmax_backward,
    norm_backward_check,
    softmax_backward_check,
    softmax_check,
)


def _plan(options: ChainOptions, operands: Any, checked: None) -> Plan:
    chain, tensors = chain_of(options.text), [t for _, t in present(operands)]
    extents, device, waived = extents_of(chain, tensors), tensors[0].device, ""
    try:
        described = [_describe(chain, extents, n, [*map(Memory.of, tensors)], device) for n in range(len(chain.loops))]
        for loop, sizes in zip(chain.loops, extents.sizes, strict=True):
            waived = _require_orders(loop, math.prod(sizes[: loop.leading]), tensors) or waived
    except NoKernelOrder as why:
        return torch_plan(CHAIN, options, str(why))
    launchers = [(launcher_of(launch, device, range(len(places))), places) for launch, places in described]

    def step(tensors: Sequence[Any], addresses: list[int]) -> list[Tensor]:
        results = allocated(extents.results, tensors[0])
        addresses += [result.data_ptr() for result in results]
        for launcher, places in launchers:
            launcher([addresses[slot] + offset for slot, offset in places])
        return results

    return Plan(Call(options.op, "kernel", waived), step, launches=[launch for launch, _ in described])


def _require_orders(loop: Loop, rows: int, tensors: list[Tensor]) -> str:
    """Raises `NoKernelOrder` unless PyTorch would sum as the kernel does. Returns the note for `trace`."""
    waived = ""
    for step, order in zip(loop.sums().values(), orders_of(loop, rows, tensors[0].device), strict=True):
        given = [loop.steps[arg] for arg in step.args]
        loaded = [tensors[source.detail[0]] for source in given if source.op == "load"]
        if order.kind != "softmax" and any(map(is_misaligned, loaded)):
            raise NoKernelOrder("PyTorch sums in another order where x, weight or bias is not aligned to 4 elements")
        if check := _own_check(loop, step, order.width):
            waived = require(check, tensors[0].device).note
        else:
            waived = require_order_for(order, rows, step.dtype, (len(given) > 1, len(given) > 2), tensors[0].device)
    return waived


def _own_check(loop: Loop, step: Step, width: int) -> Check | None:
    """None for the sums that the row operations have too."""
    dtype = loop.steps[step.args[0]].dtype
    if step.op in NORM_BACKWARDS:
        return norm_backward_check(step.op, width, dtype, len(step.args) > 3 + (step.op == "layer_norm_backward"))
    if step.op == "softmax_backward":
        return softmax_backward_check(width, dtype)
    return softmax_check(step.op, width, dtype) if step.op in SOFTMAXES else None


def builds(text: str, fakes: Sequence[Tensor]) -> list[Callable[[], object]]:
    """What the first call with operands like these fake ones would compile. They can run side by side."""
    chain, device = chain_of(text), fakes[0].device
    if facts(device).interpreted or capturing(device):
        return []
    traced = [[tuple(map(example_of, sizes)) for sizes in (t.shape, t.stride(), [t.storage_offset()])] for t in fakes]
    if any(None in sizes for own in traced for sizes in own):
        return []
    operands = [
        Memory(shape, steps, t.dtype, at * t.itemsize) for t, (shape, steps, (at,)) in zip(fakes, traced, strict=True)
    ]
    extents, found = extents_of(chain, operands), list[Callable[[], object]]()
    for n, (loop, sizes) in enumerate(zip(chain.loops, extents.sizes, strict=True)):
        rows = math.prod(sizes[: loop.leading])
        with contextlib.suppress(NoKernelOrder):
            found.append(partial(compiled_for, _describe(chain, extents, n, operands, device)[0], device))
            for step, order in zip(loop.sums().values(), orders_of(loop, rows, device), strict=True):
                found.append(partial(require, _own_check(loop, step, order.width) or order_check(order, rows), device))
    return found


def _describe(
    chain: Chain, extents: Extents, n: int, operands: list[Memory], device: torch.device
) -> tuple[Launch, list[tuple[int, int]]]:
    """A loop's launch. For each view: which tensor it is, counting results after operands, and a byte offset."""
    loop, sizes = chain.loops[n], extents.sizes[n]
    if reason := too_large((*sizes[: loop.leading], math.prod(loop.inner))):
        raise NoKernelOrder(reason)
    stored, places = [], [(slot, 0) for _, slot, _ in loop.loads()]
    for _, result, _ in loop.stores:
        m, along = extents.results[result], chain.results[result].along
        offset = 0 if along is None else extents.starts[n].get(result, 0) * m.strides[along] * m.dtype.itemsize
        stored.append(m._replace(address=offset))
        places.append((len(operands) + result, offset))
    return loop_launch(loop, sizes, operands, stored, device), places


def _reference(options: ChainOptions, operands: Any) -> list[Tensor]:
    chain = chain_of(options.text)
    extents = extents_of(chain, operands)
    results = allocated(extents.results, operands[0])
    for loop, sizes, starts in zip(chain.loops, extents.sizes, extents.starts, strict=True):
        values: list[Any] = []
        with autocast_to(operands[0].device.type, None):
            for step in loop.steps:
                values.append(_in_pytorch(step, values, loop, sizes, operands))
        for i, result, frame in loop.stores:
            part = results[result]
            if (along := chain.results[result].along) is not None:
                part = part.narrow(along, starts.get(result, 0), shape_of(frame, sizes)[along])
            _on_axes(part, frame, sizes).copy_(_own(values[i]))
    return results


def _in_pytorch(step: Step, values: list[Any], loop: Loop, sizes: list[int], operands: Any) -> Any:
    """Every tensor has one dimension for each axis. A norm gives a tuple of its result and its statistics."""
    args, inner = [_own(values[i]) for i in step.args], loop.inner
    if step.op == "load":
        return _on_axes(operands[step.detail[0]], step.detail[1], sizes)
    if step.op == "number":
        return float.fromhex(step.detail)
    if step.op == "statistic":
        return values[step.args[0]][1 + step.detail]
    if step.op == "side":
        return args[0].expand(sizes).narrow(loop.side, step.detail, 1)
    if step.op == "join":
        return torch.cat(torch.broadcast_tensors(*args), loop.side or 0)
    if step.op in ENTRIES:
        return ENTRIES[step.op].eager(*args).to(step.dtype)
    x, column = args[0].expand(sizes).flatten(loop.leading), (*sizes[: loop.leading], *[1] * len(inner))
    if step.op in SOFTMAXES:
        return EAGER_SOFTMAXES[step.op](x, -1, dtype=step.dtype).unflatten(-1, inner)
    if step.op == "softmax_backward":
        return eager_softmax_backward(x, args[1].expand(sizes).flatten(loop.leading)).unflatten(-1, inner)
    if step.op in NORM_BACKWARDS:
        count, rows = 3 + (step.op == "layer_norm_backward"), x.shape[:-1]
        statistics = [t.expand(column).reshape(*rows, 1).contiguous() for t in args[2:count]]
        given = args[1].expand(sizes).flatten(loop.leading), *statistics, *(t.reshape(-1) for t in args[count:])
        return eager_norm_backward(step.op, x, *given).unflatten(-1, inner)
    if step.op not in NORMS:
        return getattr(torch, step.op)(x.contiguous(), -1).view(column)
    weight, bias = [*(t.reshape(-1) for t in args[1:]), None, None][:2]
    norm = partial(torch.native_layer_norm, bias=bias) if step.op == "layer_norm" else torch.ops.aten._fused_rms_norm
    y, *statistics = norm(x, x.shape[-1:], weight=weight, eps=step.detail)
    return y.unflatten(-1, inner), statistics[0].reshape(column), statistics[-1].reshape(column)


def _own(value: Any) -> Any:
    return value[0] if isinstance(value, tuple) else value


def _on_axes(t: Tensor, frame: Frame, sizes: list[int]) -> Tensor:
    used = {axis for axes in frame for axis in axes}
    shape = [size if axis in used else 1 for axis, size in enumerate(sizes)]
    return t.as_strided(shape, strides_by_axis(frame, t.stride(), sizes))


def _replaces(options: ChainOptions, gradient: bool) -> frozenset[str]:
    steps = {step.op for loop in chain_of(options.text).loops for step in loop.steps}
    norms = [ROW_NORMS[NORMS.get(op.removesuffix("_backward")) or ORDERS[op]] for op in steps & ORDERS.keys()]
    return frozenset(op.removesuffix("_tanh") for op in steps).union(*norms)


CHAIN = Operation(
    "chain", ChainOptions, ChainOperands, ROLES, check_chain, _reference, _plan, replaces=_replaces, shrunk=shrunk_chain
)
