"""The two `torch.library` operators. They carry a call of any operation through compilers, tracers and dispatch modes.

Each ends in the same `dispatch` as an eager call, so the path is chosen when the operator runs, from real tensors.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..operands import OUTPUTS, GradientOptions, present, x_of
from ..runtime.layout import Memory
from ..runtime.private import switched_off
from ..tracing import autocasts, constant, fixed
from .dispatch import dispatch, in_pytorch
from .library_families import FAMILIES, Family
from .library_text import parse, text_of
from .outputs import OutputGuard
from .recomputed import keep_operands, recomputed_gradients

_NAMES = {family.operation.options: name for name, family in FAMILIES.items()}
_TAGS = (torch.Tag.needs_exact_strides,)  # strides can decide the order in which PyTorch sums


class _Call(NamedTuple):
    """What an operator's text says."""

    family: Family
    options: Any
    slots: list[int]  # of the tensors that come with it
    autocast: torch.dtype | None

    def operands(self, tensors: Sequence[Tensor]) -> Any:
        cls, given = self.family.operation.operands, dict(zip(self.slots, tensors, strict=True))
        return cls._make(map(given.get, range(len(cls._fields))))


def call_text(options: Any, operands: Any) -> str | None:
    """The operators' first argument. None if the operation is not in `FAMILIES`, or an option is not a plain value."""
    given = [field for field, _ in present(operands)]
    fields = [field for field in given if field not in OUTPUTS] + [field for field in given if field in OUTPUTS]
    return _describe(type(options), fixed(options), tuple(fields), x_of(operands).device.type)


def has_fused_backward(options: Any, operands: Any) -> bool:
    family = FAMILIES.get(_NAMES.get(type(options), ""))
    return family is not None and family.backward is not None and family.fused(options, operands)


def through_operator(text: str, options: Any, operands: Any) -> Any:
    """What `dispatch` returns, from one call of an operator."""
    inputs = [t for field, t in present(operands) if field not in OUTPUTS]
    outputs = [t for field, t in present(operands) if field in OUTPUTS]
    if not outputs:
        results = torch.ops.fusenorm.compute.default(text, inputs)
        return results[0] if len(results) == 1 and type(options) is not GradientOptions else tuple(results)
    other = torch.ops.fusenorm.compute_into.default(text, inputs, outputs)
    if options.op != "add_norm_modulate":
        return operands.out
    return tuple([other if t is None else t for t in (operands.out, operands.residual_out)])


@constant
def _describe(cls: Any, options: tuple[Any, ...], fields: tuple[str, ...], device: str) -> str | None:
    named = dict(zip(cls._fields, options, strict=True))
    if autocast := _autocast_on(device):
        named["autocast"] = autocast
    try:
        return text_of(_NAMES[cls], fields, named)
    except (KeyError, TypeError):
        return None


@functools.lru_cache(maxsize=4096)
def _call_of(text: str) -> _Call:
    try:
        name, fields, named = parse(text)
        family, autocast = FAMILIES[name], named.pop("autocast", None)
        slots = list(map(family.operation.operands._fields.index, fields))
        return _Call(family, family.operation.options(**named), slots, autocast)
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(f"fusenorm cannot read the call {text!r}. A newer release may have written it") from error


def _run(call: _Call, operands: Any) -> list[Tensor]:
    """The results that have no destination, laid out as `_allocate` says."""
    operation, options = call.family.operation, call.options
    with _autocast(operands.x.device.type, call.autocast):
        if reason := switched_off():
            returned = in_pytorch(operation, options, operands, reason)
        else:
            returned = dispatch(operation, options, operands, inside=True)
        layouts = _layouts(call, operands)
    results = dict(zip(layouts, returned if isinstance(returned, tuple) else [returned], strict=True))
    return [_laid_out(results[name], m, operands.x) for name, m in layouts.items() if _is_new(name, operands)]


def _allocate(call: _Call, operands: Any) -> list[Tensor]:
    """The same, with no data."""
    with _autocast(operands.x.device.type, call.autocast):
        call.family.operation.check(call.options, operands)
        OutputGuard.check_fake(call.options.op, operands)
        layouts = call.family.layouts(call.options, operands)
    return [_laid_out(None, m, operands.x) for name, m in layouts.items() if _is_new(name, operands)]


_known_layouts: dict[Any, dict[str, Memory]] = {}


def _layouts(call: _Call, operands: Any) -> dict[str, Memory]:
    """Working them out would cost more than the rest of a call."""
    key = call.options, call.autocast, *[t if t is None else (t.shape, t.stride(), t.dtype) for t in operands]
    if (layouts := _known_layouts.get(key)) is None:
        if len(_known_layouts) >= 4096:
            _known_layouts.clear()
        layouts = _known_layouts[key] = call.family.layouts(call.options, operands)
    return layouts


def _is_new(result: str, operands: Any) -> bool:
    return result not in OUTPUTS or getattr(operands, result, None) is None


def _laid_out(result: Tensor | None, m: Memory, x: Tensor) -> Tensor:
    """A compiler relies on the strides that it was promised. Kernels give those, and PyTorch's own code mostly does."""
    if result is not None and result.stride() == m.strides and not result.storage_offset():
        return result
    tensor = x.new_empty_strided(m.shape, m.strides, dtype=m.dtype)
    return tensor if result is None else tensor.copy_(result)


def _autocast_on(device: str) -> torch.dtype | None:
    return torch.get_autocast_dtype(device) if autocasts(device) else None


def _autocast(device: str, dtype: torch.dtype | None) -> contextlib.AbstractContextManager[None]:
    """Autocast as it was where the call was traced. PyTorch's code on the other two paths can depend on it."""
    if _autocast_on(device) == dtype or not torch.amp.is_autocast_available(device):
        return contextlib.nullcontext()
    return _switched_autocast(device, dtype)


@contextlib.contextmanager
def _switched_autocast(device: str, dtype: torch.dtype | None) -> Iterator[None]:
    """Unlike `torch.autocast`, it leaves no mark in a graph that is being traced, and keeps the cache of casts."""
    was_enabled, old = torch.is_autocast_enabled(device), torch.get_autocast_dtype(device)
    torch.set_autocast_enabled(device, dtype is not None)
    torch.set_autocast_dtype(device, dtype or old)
    try:
        yield
    finally:
        torch.set_autocast_enabled(device, was_enabled)
        torch.set_autocast_dtype(device, old)


def _compute(results: Any, text: str, inputs: list[Tensor]) -> Any:
    call = _call_of(text)
    return results(call, call.operands(inputs))


def _compute_into(results: Any, text: str, inputs: list[Tensor], outputs: list[Tensor]) -> Any:
    """At most one result is left with no destination. A compiler can see through a write only if no list comes back."""
    call = _call_of(text)
    others = results(call, call.operands([*inputs, *outputs]))
    return others[0] if others else outputs[0].new_empty(0)


def _keep(ctx: Any, inputs: tuple[str, list[Tensor]], output: list[Tensor]) -> None:
    call = ctx.call = _call_of(inputs[0])
    operands = call.operands(inputs[1])
    needed = tuple(t is not None and t.requires_grad for t in operands)
    if (backward := call.family.backward) and call.family.fused(call.options, operands):
        backward.keep(ctx, call.options, operands, tuple(output), needed)
        ctx.gradients = backward.gradients
    else:
        keep_operands(ctx, call.options, operands, needed)
        ctx.gradients = functools.partial(recomputed_gradients, call.family.operation)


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
