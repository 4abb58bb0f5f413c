"""The backward of single operations, alone or with its forward."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..norm import Norm
from ..runtime.trace import trace
from . import cases
from .case import FP32, Arguments, Case, Maker, least_bytes, tensors_in
from .contenders import OWN, contender_for, each_of, names_for
from .timing import Work, capturing_stream, copy_us, gpu_us, rotation

_CONSTANT = ("cos", "sin")  # every other operand needs a gradient


@dataclass(frozen=True)
class Differentiated(Case):
    with_forward: bool = False  # if not, the backward alone is timed


def _modulated_rms(rows: int, width: int, new: Maker) -> Arguments:
    """With tables of [1, 1, width], torch 2.11's compiled backward returns a gradient of the wrong shape."""
    return {"x": new(rows, width), "norm": Norm("rms", new(width)), "scale": new(width), "shift": new(width)}


_FORWARDS = [
    *cases.row_cases("Wan {}, 32760 x 1536", partial(cases.wan, 32760, 1536)),
    *cases.row_cases("Wan {}, 32760 x 5120", partial(cases.wan, 32760, 5120)),
    *cases.row_cases("Flux {}, 4096 x 3072", partial(cases.flux, 4096)),
    Case("RoPE, norm per head, 4608 x 24 x 128", "norm_rope", partial(cases.rope, 4608, 24, False)),
    Case("RoPE, norm across heads, 32760 x 5120", "norm_rope", partial(cases.rope, 32760, 40, True)),
]
CASES = [
    *(Differentiated(f"Backward: {case.name}", case.op, case.make, case.results) for case in _FORWARDS),
    Differentiated(
        "Forward and backward: RMSNorm + modulate, 16384 x 3072",
        "norm_modulate",
        partial(_modulated_rms, 16384, 3072),
        with_forward=True,
    ),
]


class Problem:
    """A case's arguments as leaves that need gradients, and an incoming gradient for each result."""

    def __init__(self, case: Case, new: Maker, dtype: torch.dtype | None = None) -> None:
        def converted(name: str, value: Any) -> Any:
            if isinstance(value, Norm):
                return replace(value, weight=converted("weight", value.weight))
            if not isinstance(value, Tensor):
                return value
            return value.detach().to(dtype or value.dtype).requires_grad_(name not in _CONSTANT)

        self.arguments = {name: converted(name, value) for name, value in case.make(new).items()}
        self.leaves = [t for t in tensors_in(self.arguments) if t.requires_grad]
        x = self.arguments["x"]
        self.incoming = [new(*x.shape).to(x.dtype) for _ in range(case.results)]

    def backward(self, results: Any) -> tuple[Tensor, ...]:
        return torch.autograd.grad(results, self.leaves, self.incoming)

    def both(self, forward: Work) -> tuple[Any, tuple[Tensor, ...]]:
        results = forward()
        return results, self.backward(results)


def moved_bytes(case: Differentiated) -> int:
    """A backward reads the inputs and the incoming gradients once, and writes each gradient once."""
    gradients = sum(leaf.nbytes for leaf in Problem(case, Maker("meta", fill=False)).leaves)
    return least_bytes(case) * (1 + case.with_forward) + gradients


def warm_ups(case: Differentiated) -> dict[str, float]:
    return {name: 2 * moved_bytes(case) for name in _names(case)[1:]}


def warm(case: Differentiated, name: str, device: str) -> None:
    _gradients(contender_for(case, name), Problem(case, Maker(device)))


def measure(case: Differentiated, device: str) -> dict[str, Any]:
    def one(name: str) -> dict[str, float]:
        bind = contender_for(case, name)
        with trace() as calls:
            got = _gradients(bind, Problem(case, Maker(device)))
        paths.update(call.path for call in calls)
        error = max(float((g.float() - w).norm() / w.norm()) for g, w in zip(got, want, strict=True))
        problems = [Problem(case, Maker(device)) for _ in range(rotation(moved))]
        work: list[Work]
        if case.with_forward:
            work = [partial(p.both, bind(p.arguments)) for p in problems]
        else:
            work = [partial(p.backward, bind(p.arguments)()) for p in problems]
        # A compiled backward may reuse what its forward saved, and then refuses to run twice.
        return {"us": gpu_us(work, rehearse=False), "error": error}

    moved, paths = moved_bytes(case), set[str]()
    with capturing_stream():
        want = _gradients(contender_for(case, "eager"), Problem(case, Maker(device), FP32))
        copy, measured = copy_us(moved, device), each_of(_names(case), one)
    measured["us"] = {"copy": copy} | measured["us"]
    return {"case": case.name, "bytes": moved, "path": "+".join(sorted(paths))} | measured


def _names(case: Differentiated) -> list[str]:
    return names_for(case, ["liger"]) if case.with_forward else list(OWN)


def _gradients(bind: Callable[[Arguments], Work], problem: Problem) -> tuple[Tensor, ...]:
    return problem.backward(bind(problem.arguments)())
