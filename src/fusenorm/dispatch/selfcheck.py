"""The self-check: does the installed PyTorch still compute what a kernel reproduces?

An operation describes each of its assumptions as a `Check`. The check's trial runs once per device, and the verdict is
kept here. A table of versions could not do this, because other installed packages change PyTorch's kernels.
"""

from __future__ import annotations

import threading
import warnings
from collections.abc import Callable, Hashable, Iterable, Mapping
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..runtime.autocast import autocast_to
from ..runtime.device import capturing, facts
from ..runtime.launch import Launch, launcher_of
from ..runtime.overrides import overridden
from ..runtime.tuning import trying
from ..runtime.waiting import Postponed, may_stall, stall
from ..runtime.workers import is_worker
from .operands import Operands, present, slots_of

_Key = tuple[torch.device, Hashable, frozenset[str]]  # a verdict lapses when an operator is overridden or restored
_locks: dict[_Key, threading.Lock] = {}
_verdicts: dict[_Key, Hashable] = {}


class Random:
    """Seeded fp32 input from a generator of its own."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._generator = torch.Generator(device).manual_seed(0)

    def __call__(self, *shape: int, mean: float = 0.3) -> Tensor:
        return torch.empty(shape, dtype=torch.float32, device=self.device).normal_(mean, generator=self._generator)

    def integers(self, count: int, end: int) -> Tensor:
        return torch.randint(end, (count,), device=self.device, generator=self._generator)


@dataclass(frozen=True)
class Check:
    """One assumption about PyTorch's arithmetic.

    Args:
        key: Checks with equal keys share a verdict.
        name: Completes "the self-check of ..." and "PyTorch's ... differs" in messages.
        trial: Runs a kernel and PyTorch on the same input, and returns the verdict. A falsy one means that they differ.
            Any other is handed back to the operation, so it can say which of several known forms matched.
        assumed: The verdict where no trial runs: on the interpreter, and with `exact=False`.
        sums: It is about a summation order, so it cannot hold on a device whose orders are not known.
        tuned: The trial takes the caller's launch shapes. Others take the default ones, unseen by `fusenorm tune`.
    """

    key: Hashable
    name: str
    trial: Callable[[Random], Hashable]
    assumed: Hashable = True
    sums: bool = True
    tuned: bool = False


def verdict_of(check: Check, device: torch.device) -> Any:
    """The first call for a device runs the trial, and warns if it fails. Raises `Postponed` if it cannot run now."""
    if facts(device).interpreted:
        return check.assumed
    key = device, check.key, overridden()
    with _locks.setdefault(key, threading.Lock()):
        if key not in _verdicts:
            if capturing(device):
                raise Postponed(f"the self-check of {check.name} cannot run inside a graph capture")
            if is_worker() or not may_stall():
                raise Postponed(f"the self-check of {check.name} is left to a later call")
            shapes = nullcontext() if check.tuned else trying({})
            with suppress(torch.OutOfMemoryError), torch.no_grad(), autocast_to(device.type, None), shapes, stall():
                _verdicts[key] = check.trial(Random(device))
            if key not in _verdicts:
                raise Postponed(f"the self-check of {check.name} waits for free memory")
            if not _verdicts[key]:
                warnings.warn(
                    f"fusenorm: on {device}, PyTorch's {check.name} differs from the kernel's, so PyTorch's runs in "
                    "its place. Results stay the same; only speed is lost.",
                    stacklevel=2,
                )
        return _verdicts[key]


def verdicts_of(checks: Iterable[tuple[Check, torch.device]]) -> dict[Any, Any]:
    """As `adopt` takes them. If some are postponed, all have begun."""
    found, postponed = {}, None
    for check, device in checks:
        try:
            found[device, check.key] = verdict_of(check, device)
        except Postponed as why:
            postponed = str(why)
    if postponed:
        raise Postponed(postponed)
    return found


def adopt(verdicts: Mapping[Any, Any]) -> None:
    """In a worker, which cannot run a trial."""
    _verdicts.clear()
    _verdicts.update({(device, key, overridden()): verdict for (device, key), verdict in verdicts.items()})


def run_once(launch: Launch, operands: Operands) -> None:
    """Launch a trial's kernel. The operands include its outputs."""
    tensors = [t for _, t in present(operands)]
    launcher_of(launch, tensors[0].device, slots_of(operands))([t.data_ptr() for t in tensors])
