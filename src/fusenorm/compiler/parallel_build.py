"""Building fusenorm's kernels, and running their self-checks, while PyTorch traces and compiles the rest of a graph."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, map_arg

from ..dispatch.norms import LAYER_NORM_FORM
from ..dispatch.selfcheck import Check, verdict_of
from ..ops.chain.functions import OPERATOR
from ..ops.chain.plan import builds
from ..ops.chain.trial import entries_check
from ..runtime.device import capturing
from ..runtime.threads import Calls, alongside
from .passes.allow_list import has_cuda_arithmetic
from .passes.nodes import calls, value
from .passes.verdicts import verdict

_start: ContextVar[Callable[[Calls], None] | None] = ContextVar("start", default=None)


@contextlib.contextmanager
def building(inputs: Iterable[Any]) -> Iterator[None]:
    """Around the compile of a graph on these inputs. It starts the self-check, and ends when all is built."""
    checks = [partial(verdict_of, entries_check(), device) for device in devices_among(inputs) if not capturing(device)]
    # Triton swaps the warning filters on every thread that compiles, and may put back another thread's.
    with warnings.catch_warnings(), alongside(checks) as start:
        token = _start.set(start)
        try:
            yield
        finally:
            _start.reset(token)


def usual_checks(devices: Iterable[torch.device]) -> list[tuple[Check, torch.device]]:
    """Those whose verdicts the passes want for most graphs."""
    return [(check, device) for device in sorted(devices, key=str) for check in (entries_check(), LAYER_NORM_FORM)]


def build_chains(graph: Graph) -> None:
    """A backward is compiled when it is first needed, which is after `building`. Its chains are waited for here."""
    chains: list[Any] = [map_arg(node.args, value) for node in calls(graph, OPERATOR)]
    for text, operands in chains:
        if "layer_norm" in text:
            verdict(LAYER_NORM_FORM, operands[0].device)  # or `builds` would run its trial on fake tensors
    with alongside(()) as start:
        (_start.get() or start)([build for text, operands in chains for build in builds(text, operands)])


def devices_among(values: Iterable[Any]) -> set[torch.device]:
    return {t.device for t in values if isinstance(t, Tensor) and has_cuda_arithmetic(t.device)}
