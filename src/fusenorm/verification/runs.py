"""Running one call again and again from the same start, stock or fused, and leaving the model as it was found."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..eager.equality import as_numbers
from ..sites.objects import plain_values_of, reachable, tensors_of
from .measuring import measured
from .state import Attributes, Contents


class Run(NamedTuple):
    results: list[Tensor]  # on the CPU
    seconds: float
    peak_bytes: int | None


@dataclass(frozen=True)
class Side:
    """The model with its patch, or without."""

    call: Callable[[], Any]
    arguments: Any
    attributes: Attributes
    contents: Contents
    compiles: bool = False  # whether `torch.compile` is in effect

    def reset(self) -> None:
        self.attributes.restore()
        self.contents.restore()

    def run(self, context: AbstractContextManager[Any] | None = None) -> Run:
        self.reset()
        with torch.no_grad(), _stance(self.compiles), context or contextlib.nullcontext():
            returned, seconds, peak = measured(self.call)
        return Run([comparable(t).to("cpu", copy=True) for t in self._results(returned)], seconds, peak)

    def _results(self, returned: Any) -> list[Tensor]:
        """What it returned, and what it wrote to its arguments. Text and numbers count where there is no tensor."""
        results = tensors_of(returned)
        if not results and (values := plain_values_of(returned)):
            results = [torch.tensor(list(repr(values).encode()), dtype=torch.uint8)]
        handed_back = {id(each) for each in reachable(returned, modules=False) if not isinstance(each, Tensor)}
        args, kwargs = self.arguments
        given = reachable([each for each in (*args, *kwargs.values()) if id(each) not in handed_back], modules=False)
        return results + [t for t in given if isinstance(t, Tensor) and not self.contents.is_as_saved(t)]


def comparable(t: Tensor) -> Tensor:
    return as_numbers(t.detach().to_dense())


def _stance(compiles: bool) -> AbstractContextManager[Any]:
    """Setting a stance imports Dynamo. If nothing has done so yet, nothing is compiled."""
    if compiles or "torch._dynamo" not in sys.modules:
        return contextlib.nullcontext()
    stance: AbstractContextManager[Any] = torch.compiler.set_stance("force_eager")
    return stance


def is_under_torch_compile(module: nn.Module) -> bool:
    """By `torch.compile(module)`, by `module.compile()`, or by an assignment to its `forward`."""
    own = vars(module)
    return own.get("_compiled_call_impl") is not None or hasattr(own.get("forward"), "_torchdynamo_orig_callable")


@contextlib.contextmanager
def left_as_found(root: Any, contents: Contents) -> Iterator[None]:
    found = Attributes(root)
    try:
        yield
    finally:
        found.restore()
        contents.restore()
