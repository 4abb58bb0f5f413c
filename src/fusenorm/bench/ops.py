"""`fusenorm bench ops`: a copy, eager, `torch.compile` and fusenorm on each case, in one run."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

from .. import ops
from ..norm import Norm
from ..runtime.trace import trace
from .case import Case, Maker, least_bytes
from .timing import copy_us, differing, gpu_us, host_us, rotation


def measure(case: Case) -> dict[str, Any]:
    def first_results(function: Callable[..., Any]) -> Any:
        return function(**case.make(Maker("cuda")))  # some write to their input, so each gets its own

    torch.compiler.reset()
    compiled = torch.compile(case.eager, dynamic=False, fullgraph=True)
    contenders = {"eager": case.eager, "compile": compiled, "fusenorm": case.fused}
    moved, want = least_bytes(case), first_results(case.eager)
    with trace() as calls:
        differ = {name: differing(first_results(f), want) for name, f in contenders.items()}
    sets = [case.make(Maker("cuda")) for _ in range(rotation(moved))]
    times = {name: gpu_us([partial(f, **arguments) for arguments in sets]) for name, f in contenders.items()}
    return {
        "case": case.name,
        "bytes": moved,
        "path": calls[0].path,
        "us": {"copy": copy_us(moved)} | times,
        "differing": differ,
    }


def host_cost() -> dict[str, float]:
    """Microseconds that one small call costs the host, the allocation of its result included."""
    new = Maker("cuda")
    x, weight, scale, shift, norm = new(1, 4, 1536), new(1536), new(1, 1, 1536), new(1, 1, 1536), Norm("layer")
    calls = {
        "F.rms_norm": lambda: F.rms_norm(x, (1536,), weight, 1e-6),
        "norm_modulate": lambda: ops.norm_modulate(x, norm, scale=scale, shift=shift),
    }
    return dict(zip(calls, host_us(list(calls.values())), strict=True))
