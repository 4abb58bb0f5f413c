"""Compile a block's kernels side by side. Compiled in turn, they would make the first call twice as long."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from functools import partial

import torch
from torch import Tensor, nn

from ..eager.orders import MANY_ROWS
from ..runtime.device import capturing, facts
from ..runtime.private import interference
from ..runtime.threads import alongside
from .norms import bypass

Rehearsal = Sequence[tuple[nn.Module | None, Callable[[], object]]]  # each call, with the norm that it fuses
FEW = MANY_ROWS  # a rehearsal on this many tokens needs the same kernels as any longer call

_warm: set[Hashable] = set()


def warm_up(key: Hashable, x: Tensor, rehearsal: Callable[[], Rehearsal]) -> None:
    """Once per key, device and dtype, make the rehearsal's calls in a thread each, and drop their results.

    No user's code runs: a call whose norm has hooks is left out. Errors are left for the real calls to raise.
    """
    if torch.compiler.is_compiling():
        return
    key, device = (key, x.device, x.dtype), x.device
    if key in _warm or not x.is_cuda or type(x) is not Tensor:
        return
    if interference() or facts(device).no_kernels or capturing(device):
        return
    _warm.add(key)
    stream = torch.cuda.current_stream(device)

    def rehearse(norm: nn.Module | None, call: Callable[[], object]) -> None:
        with torch.no_grad(), torch.cuda.stream(stream):
            if norm is None or bypass(norm, x) is not None:
                call()

    try:
        calls = [partial(rehearse, norm, call) for norm, call in rehearsal()]
    except (AttributeError, IndexError, RuntimeError, TypeError, ValueError):
        return
    with alongside(calls):
        pass
