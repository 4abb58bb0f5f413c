"""Who runs a case: eager PyTorch, `torch.compile`, fusenorm and the peers."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch

from ..compiler.backend import backend
from ..entry import compile, patch
from .case import Arguments, Case
from .example import Example
from .peers import PEERS
from .timing import Work
from .workers import reported

OWN = ("eager", "compile", "fusenorm")
EXACT = ("exact", "graphs", "backend")  # `fusenorm.compile`, the same with CUDA graphs forced, and its back end alone


def names_for(case: Case, peers: Iterable[str] = PEERS) -> list[str]:
    return [*OWN, *(name for name in peers if PEERS[name].installed and PEERS[name].computes(case))]


def contender_for(case: Case, name: str) -> Callable[[Arguments], Work]:
    """A function that makes a call ready, given its arguments."""
    if name in PEERS:
        return partial(PEERS[name].bind, case.op)
    function = case.fused if name == "fusenorm" else case.eager
    if name == "compile":
        torch.compiler.reset()  # or each case would count towards the limit on recompiling
        function = torch.compile(function, dynamic=False, fullgraph=True)
    return lambda arguments: partial(function, **arguments)


def as_contender(example: Example, model: Any, name: str) -> Any:
    """The model, changed in place."""
    if name == "compile":
        torch.compiler.reset()
        example.compiled_by_pytorch(model)
    elif name == "fusenorm":
        patch(model, strict=True)
    elif name == "exact":
        compile(model, wait=True)
    elif name == "backend":
        model.decoder.compile(backend=backend, options={"strict": True})
    return model


def each_of(names: Iterable[str], measure: Callable[[str], dict[str, Any]]) -> dict[str, Any]:
    """The contenders' figures, by measure and then by name.

    A case is worth having without `torch.compile` or a peer, so their errors go under "skipped".
    """
    measured: dict[str, Any] = {}
    for name in names:
        try:
            figures = measure(name)
        except Exception as error:
            if name in ("eager", "fusenorm", *EXACT):
                raise
            figures = {"skipped": reported(error)}
        for key, figure in figures.items():
            measured.setdefault(key, {})[name] = figure
    return measured
