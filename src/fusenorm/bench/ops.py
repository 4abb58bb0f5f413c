"""`fusenorm bench ops`: a copy, eager, `torch.compile`, the peers and fusenorm on each case, in one run."""

from __future__ import annotations

from typing import Any

import torch.nn.functional as F

from .. import ops
from ..norm import Norm
from ..runtime.trace import trace
from .case import Case, Maker, least_bytes
from .contenders import contender_for, each_of, names_for
from .timing import copy_us, differing_share, gpu_us, host_us, rotation


def warm_ups(case: Case) -> dict[str, float]:
    return {name: 2 * least_bytes(case) for name in names_for(case) if name != "eager"}


def warm(case: Case, name: str, device: str) -> None:
    contender_for(case, name)(case.make(Maker(device)))()


def measure(case: Case, device: str) -> dict[str, Any]:
    def one(name: str) -> dict[str, float]:
        bind = contender_for(case, name)
        differ = differing_share(
            bind(case.make(Maker(device)))(), want
        )  # some write to their input, so each gets its own
        return {"us": gpu_us([bind(arguments) for arguments in sets]), "differing": differ}

    moved, want = least_bytes(case), case.eager(**case.make(Maker(device)))
    sets = [case.make(Maker(device)) for _ in range(rotation(moved))]
    with trace() as calls:
        case.fused(**case.make(Maker(device)))
    copy, measured = copy_us(moved, device), each_of(names_for(case), one)
    measured["us"] = {"copy": copy} | measured["us"]
    return {"case": case.name, "bytes": moved, "path": calls[0].path} | measured


def host_cost(device: str) -> dict[str, float]:
    """Microseconds that one small call costs the host, the allocation of its result included."""
    new = Maker(device)
    x, weight, scale, shift, norm = new(1, 4, 1536), new(1536), new(1, 1, 1536), new(1, 1, 1536), Norm("layer")
    calls = {
        "F.rms_norm": lambda: F.rms_norm(x, (1536,), weight, 1e-6),
        "norm_modulate": lambda: ops.norm_modulate(x, norm, scale=scale, shift=shift),
    }
    return dict(zip(calls, host_us(list(calls.values())), strict=True))
