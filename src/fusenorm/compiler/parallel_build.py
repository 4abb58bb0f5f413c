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
from ..dispatch.selfcheck import verdict_of, verdicts_of
from ..ops.chain.functions import OPERATOR
from ..ops.chain.plan import builds
from ..ops.chain.trial import PROVEN_ENTRIES, proven_entries
from ..ops.rope.trial import form_check
from ..runtime.device import capturing
from ..runtime.threads import Calls, alongside
from .passes.allow_list import complex_form, has_cuda_arithmetic
from .passes.nodes import aten, calls, value

_start: ContextVar[Callable[[Calls], None] | None] = ContextVar("start", default=None)


@contextlib.contextmanager
def building(inputs: Iterable[Any]) -> Iterator[None]:
    """Around the compile of a graph on these inputs. It starts the self-check, and ends when all is built."""
    checks = [partial(proven_entries, device) for device in devices_among(inputs) if not capturing(device)]
    # Triton swaps the warning filters on every thread that compiles, and may put back another thread's.
    with warnings.catch_warnings(), alongside(checks) as start:
        token = _start.set(start)
        try:
            yield
        finally:
            _start.reset(token)


def await_forms(graph: Graph) -> None:
    """Finish the self-checks that the passes depend on. Tensors must be real."""
    values = [value(node) for node in graph.nodes]
    for device in devices_among(values):
        proven_entries(device)
        if calls(graph, aten.native_layer_norm.default):
            verdict_of(LAYER_NORM_FORM, device)
        if has_complex(values):
            complex_form(device)


def verdicts_for(devices: Iterable[torch.device], is_complex: bool) -> dict[Any, Any]:
    """Those that `await_forms` may want, for a worker. Raises `Postponed`."""
    checks = [PROVEN_ENTRIES, LAYER_NORM_FORM, *[form_check("complex")] * is_complex]
    return {key: verdict for device in devices for key, verdict in verdicts_of(checks, device).items()}


def has_complex(values: Iterable[Any]) -> bool:
    return any(isinstance(t, Tensor) and t.is_complex() for t in values)


def build_chains(graph: Graph) -> None:
    """A backward is compiled when it is first needed, which is after `building`. Its chains are waited for here."""
    chains: list[Any] = [map_arg(node.args, value) for node in calls(graph, OPERATOR)]
    with alongside(()) as start:
        (_start.get() or start)([build for text, operands in chains for build in builds(text, operands)])


def devices_among(values: Iterable[Any]) -> set[torch.device]:
    return {t.device for t in values if isinstance(t, Tensor) and has_cuda_arithmetic(t.device)}
