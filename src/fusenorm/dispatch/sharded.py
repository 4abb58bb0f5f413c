"""Calls whose operands are DTensors. Each rank makes an ordinary call on its own part of them.

Each dimension of the mesh cuts one free axis of the call, or none. `torch.distributed.tensor` takes most of a second
to import, so it is imported only by the functions that have a DTensor in hand.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import increment_version
from torch.compiler import is_compiling

from ..runtime.layout import Shape
from ..runtime.private import transformed
from .dimensions import Dimensions
from .operands import Operands, Roles, needs_gradient, present
from .operation import Operation
from .outputs import OutputGuard
from .saving import watching_wrappers


class _Cut(NamedTuple):
    """How a call is shared among the ranks."""

    mesh: Any
    axes: list[int | None]  # the axis that each dimension of the mesh cuts
    parts: dict[int, tuple[int, int]]  # the start and length of this rank's part of each axis that is cut

    def placements(self, dims: dict[int, int]) -> tuple[Any, ...]:
        """The placements of a tensor that has each of these axes at the given dimension."""
        from torch.distributed.tensor import Replicate, Shard

        return tuple([Shard(dims[axis]) if axis in dims else Replicate() for axis in self.axes])


def has_dtensor(tensors: Sequence[Any]) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and any(isinstance(t, module.DTensor) for t in tensors)


def run_sharded(dispatch: Callable[..., Any], operation: Operation, options: Any, operands: Any) -> Any:
    """Call `dispatch` on this rank's parts, and wrap the results. The global operands have passed their checks."""
    if is_compiling() or transformed() or not needs_gradient(*operands):
        return _run_on_parts(dispatch, operation, options, operands)
    with watching_wrappers() as watch:  # a write to a DTensor does not change the version of its part
        returned = _run_on_parts(dispatch, operation, options, operands)
    for t in (*operands, *(returned if isinstance(returned, tuple) else [returned])):
        if has_dtensor([t]):
            watch(t, _own(t))
    return returned


def _run_on_parts(dispatch: Callable[..., Any], operation: Operation, options: Any, operands: Any) -> Any:
    if operation.dimensions is None:
        raise TypeError(f"{options.op}: its operands cannot be DTensors")
    roles = operation.roles
    mesh, dimensions = _mesh_of(options.op, roles, operands), operation.dimensions(options, operands)
    cut, given = _cut_of(mesh, dimensions, operands), dict(present(operands))
    placements = {field: cut.placements(dimensions.spanned(field, s)) for field, s in dimensions.results.items()}
    outputs: dict[str, Any] = {field: given.pop(field) for field in roles.given_outputs(operands)}
    local = {field: _part(t, dimensions.spanned(field, t.shape), cut) for field, t in given.items()}
    if not is_compiling():
        local |= {field: _own(t) for field, t in outputs.items() if t.placements == placements[field]}
        if outputs.keys() - local.keys():  # the local call will not see them all
            OutputGuard.check_once(options.op, roles, operands._make(t if t is None else _own(t) for t in operands))
    if mesh.get_coordinate() is None:  # this rank has no data, and needs only the results' dtypes
        local = {field: torch.empty(t.shape, dtype=t.dtype, device="meta") for field, t in given.items()}

    for option, axis in dimensions.offsets:
        if axis in cut.parts:
            options = options._replace(**{option: getattr(options, option) + cut.parts[axis][0]})
    returned = dispatch(operation, tuple(options), [local.get(field) for field in operands._fields])

    results = []
    for field, result in zip(placements, returned if isinstance(returned, tuple) else [returned], strict=True):
        out = outputs.get(field)
        if out is not None and field in local:
            increment_version(out)
        elif result is not None:
            result = _whole(result, dimensions.results[field], mesh, placements[field])
            out = result if out is None else out.copy_(result.redistribute(mesh, out.placements))
        results.append(out)
    return tuple(results) if isinstance(returned, tuple) else results[0]


def _mesh_of(op: str, roles: Roles, operands: Operands) -> Any:
    sharded: dict[str, Any] = {field: t for field, t in present(operands) if has_dtensor([t])}
    first = next(iter(sharded))
    mesh, leader = sharded[first].device_mesh, roles.name(first)
    for field, _ in present(operands):
        t = sharded.get(field)
        if t is None:
            if field in roles.never_plain or field in roles.outputs:
                raise TypeError(f"{op}: {field} is a plain tensor, but it must be a DTensor since {leader} is one")
        elif t.device_mesh != mesh:
            raise ValueError(f"{op}: {roles.name(field)} is on {t.device_mesh}, but {leader} is on {mesh}")
        elif field in roles.outputs and any(p.is_partial() for p in t.placements):
            raise ValueError(f"{op}: {field} has placements {t.placements}, but a result cannot be Partial")
    return mesh


def _cut_of(mesh: Any, dimensions: Dimensions, operands: Any) -> _Cut:
    """On each dimension of the mesh, the first operand that is sharded along a free axis decides."""
    from torch.distributed.tensor import DTensor, Shard

    axes: list[int | None] = [None] * mesh.ndim
    for field, t in present(operands):
        if isinstance(t, DTensor):
            for axis, dim in dimensions.spanned(field, t.shape).items():
                for i, placement in enumerate(t.placements):
                    if axes[i] is None and type(placement) is Shard and placement.dim == dim:
                        axes[i] = axis
    parts: dict[int, tuple[int, int]] = {}
    shape = next(iter(dimensions.results.values()))
    for i, position in enumerate(mesh.get_coordinate() or ()):
        if (cut := axes[i]) is not None:  # as `torch.chunk` cuts, which is how `Shard` is defined
            start, length = parts.get(cut, (0, shape[cut]))
            chunk = -(-length // mesh.size(i))
            skipped = min(position * chunk, length)
            parts[cut] = start + skipped, min(chunk, length - skipped)
    return _Cut(mesh, axes, parts)


def _part(t: Any, dims: dict[int, int], cut: _Cut) -> Tensor:
    """What this rank reads of an input. Where other ranks read the same copy, its gradient is a partial sum."""
    from torch.distributed.tensor import DTensor, Partial

    recorded = needs_gradient(t)
    if recorded and not isinstance(t, DTensor):
        t = DTensor.from_local(t, cut.mesh, cut.placements({}))  # whose backward adds up the partial sums
    sharded = {}
    if isinstance(t, DTensor):
        pairs = zip(cut.axes, t.placements, strict=True)
        sharded = {axis: dims[axis] for axis, placement in pairs if axis in dims and not placement.is_replicate()}
        wanted = cut.placements(sharded)
        if recorded and any(placement.is_partial() for placement in t.placements):
            # In PyTorch 2.10 the first's backward takes a Partial gradient for a summed one. The second's sums it.
            t = t.redistribute(cut.mesh, wanted).redistribute(cut.mesh, wanted)
        elif t.placements != wanted:
            t = t.redistribute(cut.mesh, wanted)
        if recorded:
            summed = [axis is not None and axis not in sharded for axis in cut.axes]
            t = t.to_local(grad_placements=[Partial() if summed[i] else p for i, p in enumerate(wanted)])
    part = _own(t)
    for axis, (start, length) in cut.parts.items():
        if axis in dims and axis not in sharded:
            part = part.narrow(dims[axis], start, length)
    return part


def _own(t: Any) -> Tensor:
    """The memory that this rank holds, once any collective that fills it has finished."""
    if has_dtensor([t]):
        with torch.no_grad():
            t = t.to_local()
    own: Tensor = _Awaited.apply(t) if not is_compiling() and hasattr(t, "wait") else t  # type: ignore[no-untyped-call]
    return own


class _Awaited(torch.autograd.Function):
    """`wait` alone would cut the result of an asynchronous collective off from its graph."""

    @staticmethod
    def forward(ctx: Any, t: Any) -> Any:
        return t.wait().detach()

    @staticmethod
    def backward(ctx: Any, *incoming: Any) -> Any:
        return incoming


def _whole(part: Tensor, shape: Shape, mesh: Any, placements: tuple[Any, ...]) -> Any:
    """Wrap this rank's dense part of a result as a DTensor, whose strides are in the same order as the part's."""
    from torch.distributed.tensor import DTensor

    order = list(range(len(shape)))
    if mesh.get_coordinate() is None:
        part = torch.empty(0, dtype=part.dtype)
    elif is_compiling():
        part = part.contiguous()
    elif not part.is_contiguous():
        order.sort(key=part.stride, reverse=True)
    strides, step = [0] * len(shape), 1
    for dim in reversed(order):
        strides[dim], step = step, step * max(shape[dim], 1)
    return DTensor.from_local(part, mesh, placements, shape=torch.Size(shape), stride=tuple(strides))
