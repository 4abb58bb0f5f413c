"""What a benchmark case is."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from .. import ops, reference
from ..norm import Norm
from . import contracts

Arguments = dict[str, Any]
FP32 = torch.float32


class Maker:
    """Makes a case's tensors: bf16 unless told otherwise. Each new maker gives the same values again."""

    def __init__(self, device: str, fill: bool = True) -> None:
        self.device, self._generator = device, torch.Generator(device).manual_seed(0) if fill else None

    def __call__(self, *shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
        t = torch.empty(shape, dtype=dtype, device=self.device)
        return t if self._generator is None else t.normal_(generator=self._generator)


@dataclass(frozen=True)
class Case:
    name: str
    op: str  # a function of fusenorm, or "module.function" of fusenorm.compat
    make: Callable[[Maker], Arguments]
    results: int = 1  # how many have the size of the largest input

    @property
    def fused(self) -> Callable[..., Any]:
        module, _, name = self.op.rpartition(".")
        function: Callable[..., Any] = getattr(
            importlib.import_module(f"..compat.{module}", __package__) if module else ops, name
        )
        return function

    @property
    def eager(self) -> Callable[..., Any]:
        module, _, name = self.op.rpartition(".")
        function: Callable[..., Any] = getattr(contracts if module else reference, name)
        return function


def tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, nn.Module):
        yield from value.parameters()
    elif isinstance(value, (Norm, SimpleNamespace)):
        yield from tensors_in(vars(value))
    elif isinstance(value, (tuple, list, dict)):
        for item in value.values() if isinstance(value, dict) else value:
            yield from tensors_in(item)


def least_bytes(case: Case) -> int:
    """Each input read once and each large result written once."""
    sizes = [t.nbytes for t in tensors_in(case.make(Maker("meta", fill=False)))]
    return sum(sizes) + case.results * max(sizes)
