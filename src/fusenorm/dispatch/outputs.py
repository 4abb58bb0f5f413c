"""What an output such as `out=` may share memory with: an input that is exactly the same view, and nothing else."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ..runtime.private import example_of
from .errors import OperandError
from .operands import Operands, Roles, present, slots_of
from .overlap import Footprint, overlap, overlaps_itself


@dataclass(frozen=True, slots=True)
class _Pair:
    """An output and another operand."""

    output: int  # positions among the operands that were given
    other: int
    footprints: tuple[Footprint, Footprint]
    alike: bool  # if their addresses are equal too, they are the same view, which is allowed
    read_first: bool  # the kernels read `other` before they write
    error: str


class OutputGuard:
    """Made once per signature. What is left for each call is to compare addresses."""

    def __init__(self, op: str, roles: Roles, operands: Operands) -> None:
        self._op, self._pairs, outputs = op, [], roles.outputs
        given, self._slots = dict(present(operands)), slots_of(operands)
        self._outputs = [(field, slot) for field, slot in zip(given, self._slots, strict=True) if field in outputs]
        slot = list(given).index
        for field in roles.given_outputs(operands):
            out = given.pop(field)
            written = Footprint.of(out)
            if overlaps_itself(written):
                raise OperandError(
                    f"{op}: {field} overlaps itself: shape {list(out.shape)}, strides {list(out.stride())}"
                )
            for name, t in given.items():
                footprints = written, Footprint.of(t)
                alike = footprints[0] == footprints[1] and t.dtype == out.dtype and name not in outputs
                alike = alike and t.shape == out.shape[out.ndim - t.ndim :]
                error = f"{op}: {field} overlaps {roles.name(name)}" + " without being it" * (name not in outputs)
                self._pairs.append(_Pair(slot(field), slot(name), footprints, alike, name in roles.read_first, error))

    @staticmethod
    def of(op: str, roles: Roles, operands: Operands) -> OutputGuard | None:
        """None if the call writes to no tensor that it was given, or its tensors have no memory."""
        writes = roles.given_outputs(operands)
        return OutputGuard(op, roles, operands) if writes and not roles.leader(operands).is_meta else None

    @staticmethod
    def check_once(op: str, roles: Roles, operands: Operands) -> None:
        """For a call with no signature, whose tensors may have no address."""
        if all(type(t) in (Tensor, nn.Parameter) for _, t in present(operands)):
            try:
                addresses = [t.data_ptr() for _, t in present(operands)]
                if guard := OutputGuard.of(op, roles, operands):
                    guard.protect([*operands], addresses)
            except OperandError:
                raise
            except RuntimeError:
                return

    @staticmethod
    def check_fake(op: str, roles: Roles, operands: Any) -> None:
        """For fake tensors, at the traced sizes. The real call may miss an overlap, if the compiler adds copies."""
        if not roles.given_outputs(operands):
            return
        storages = [t.untyped_storage() for _, t in present(operands)]
        twins: dict[str, Any] = {}
        addresses = []
        for field, t in present(operands):
            shape, strides, offset = (
                [*map(example_of, sizes)] for sizes in (t.shape, t.stride(), [t.storage_offset()])
            )
            if None in (*shape, *strides, *offset):
                return
            twins[field] = torch.empty_strided(shape, strides, dtype=t.dtype, device="meta")
            addresses.append(storages.index(t.untyped_storage()) * 2**64 + offset[0] * t.itemsize)
        operands = operands._replace(**twins)
        OutputGuard(op, roles, operands).protect(operands, addresses)

    def protect(self, tensors: Sequence[Any], addresses: Sequence[Any]) -> list[Any] | None:
        """Raise on an overlap. If an output is an input that is not `read_first`, return operands with a copy of it."""
        for field, slot in self._outputs:
            if tensors[slot].is_inference() and not torch.is_inference_mode_enabled():
                raise OperandError(f"{self._op}: {field} is an inference tensor, and inference mode is off")
        copied = None
        for pair in self._pairs:
            distance = addresses[pair.other] - addresses[pair.output]
            written, read = pair.footprints
            if distance >= written.extent or -distance >= read.extent:
                continue
            if distance == 0 and pair.alike:
                if not pair.read_first:
                    copied = copied or list(tensors)
                    copied[self._slots[pair.other]] = tensors[self._slots[pair.other]].clone()
            elif overlap(written, read, distance):
                raise OperandError(pair.error)
        return copied
