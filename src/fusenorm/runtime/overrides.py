"""Which of PyTorch's operators have been given other code, as FlagGems' `enable` and PyTorch's `python_native` do.

A kernel stands in only for PyTorch's own code. An override may choose its code by dtype, shape or address, so no trial
could vouch for it, and it is simply called.
"""

from __future__ import annotations

import functools
import operator
import os
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
import torch.nn.functional as F

from .device import DTYPES

# The ATen operators behind each piece of the references, without their overloads.
ARITHMETIC = frozenset({"add", "sub", "mul", "div", "neg", "addcmul", "gather", "_to_copy", "copy_", "clone"})
_WRITTEN_OUT = frozenset({"pow", "square", "mean", "rsqrt"})
ROW_NORMS = {
    "layer": frozenset({"layer_norm", "native_layer_norm", "native_layer_norm_backward"}),
    "rms": _WRITTEN_OUT | {"rms_norm", "_fused_rms_norm", "_fused_rms_norm_backward"},
    "rms_unfused": _WRITTEN_OUT,
    "softmax": frozenset(
        {"softmax", "_softmax", "log_softmax", "_log_softmax", "_safe_softmax", "_softmax_backward_data"}
    ),
}
GROUP_NORMS = frozenset({"group_norm", "native_group_norm"})
CHANNEL_NORMS = _WRITTEN_OUT | {"sqrt", "linalg_vector_norm", "clamp_min"}
WEIGHT_NORMS = frozenset({"_weight_norm", "_weight_norm_interface", "_weight_norm_interface_backward"})
LOSS = ROW_NORMS["softmax"] | {"cross_entropy_loss", "_log_softmax_backward_data", "nll_loss_backward"}
ACTIVATIONS = frozenset({"silu", "gelu", "sigmoid"})
# What the rewrites skip, reorder or spell in another way, around the operations.
REARRANGED = ARITHMETIC | {
    "cat", "constant_pad_nd", "replication_pad3d", "convolution", "cudnn_convolution",
    "upsample_nearest2d", "upsample_nearest3d", "_upsample_nearest_exact2d",
}  # fmt: skip
# What only a compiled graph fuses.
_COMPILED = {
    "sum", "amax", "abs", "rsub", "reciprocal", "round", "clamp", "clamp_max", "relu", "tanh", "silu_backward",
    "exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "sin", "cos", "erf", "floor", "ceil", "maximum", "minimum",
    "softplus", "mish", "elu", "hardsigmoid", "hardswish", "hardtanh", "leaky_relu", "_prelu_kernel", "where",
    "masked_fill", "batch_norm", "native_batch_norm", "avg_pool2d", "upsample_linear1d", "upsample_bilinear2d",
    "upsample_trilinear3d", "upsample_bicubic2d", "gelu_backward",
}  # fmt: skip
_WATCHED = REARRANGED.union(*ROW_NORMS.values(), GROUP_NORMS, CHANNEL_NORMS, WEIGHT_NORMS, ACTIVATIONS, LOSS, _COMPILED)

_FUNCTIONS = ("layer_norm", "rms_norm", "group_norm", "silu", "gelu")  # of `F`, which some libraries assign to
_functional, _functions_in = vars(F), operator.itemgetter(*_FUNCTIONS)
_registered: set[str] = getattr(torch.library, "_impls", set())  # from Python, as in "aten/add.Tensor/CUDA"
_dump = getattr(torch._C, "_dispatch_dump", lambda name: "")

# The last answer, after what it was found from: the two counts, the functions, and the registrations that might go.
_last: tuple[int, int, Any, set[str], frozenset[str]] = (-1, -1, None, set(), frozenset())


def overridden() -> frozenset[str]:
    """The names above that are overridden now. Every call asks, so it looks again only after a sign of change.

    One that has several overrides is also there as "NAME again".

    A registration from C++ comes with an import. One from Python changes their count, unless another has gone.
    """
    registrations, modules, functions, removable, names = _last
    if (
        len(_registered) == registrations
        and len(sys.modules) == modules
        and _functions_in(_functional) == functions
        and removable <= _registered
    ):
        return names
    return _look()


def override_among(names: frozenset[str], device: torch.device | None = None) -> str | None:
    """A reason for `trace`, if one of these operators is overridden. Given a device, only for calls on that."""
    if not (found := overridden()):
        return None
    both = [name for name in found & names if device is None or not _always_declines(name, device)]
    return f"PyTorch's {min(both)} is overridden" if both else None


@functools.cache
def _always_declines(name: str, device: torch.device) -> bool:
    """Whether the only override is PyTorch's own, and hands every call on this device back to ATen's kernel.

    RMSNorm's is registered for all GPUs, and serves a few. Its module has one function that decides by the device.
    """
    key = device.type.upper()
    try:
        routes = sys.modules["torch._native.registry"]._graphs.values()
        own = [r for each in routes for r in each if (r.op_symbol, r.dispatch_key, r.active) == (name, key, True)]
        gates = [route.cond_fn.__globals__["_is_supported"] for route in own]
        with ThreadPoolExecutor(1) as clean:  # a tracer's modes belong to its thread, and would make these fake
            probes = clean.map(lambda dtype: torch.empty(0, dtype=dtype, device=device), DTYPES)
        served = [gate(probe) for probe in probes for gate in gates]
    except (AttributeError, KeyError, TypeError):
        return False
    return bool(own) and not any(served) and f"{name} again" not in overridden()


def _look() -> frozenset[str]:
    global _last
    _always_declines.cache_clear()
    keys, modules, functions = _registered.copy(), len(sys.modules), _functions_in(_functional)
    backends = ("CPU",) if os.environ.get("TRITON_INTERPRET") == "1" else ("CUDA", "XPU")
    aten = {key for key in keys if key.startswith("aten/") and _reaches(key.rpartition("/")[2], backends)}
    counts = Counter(key.split("/")[1].partition(".")[0] for key in aten) | _displaced(backends)
    counts.update(name for name, function in zip(_FUNCTIONS, functions, strict=True) if not _is_pytorchs(function))
    names = _WATCHED.intersection(counts)
    _last = len(keys), modules, functions, aten, (found := names | {f"{n} again" for n in names if counts[n] > 1})
    return found


def _reaches(dispatch_key: str, backends: tuple[str, ...]) -> bool:
    """Whether a call on one of these back ends would run what is registered for this key."""
    backend = dispatch_key.removeprefix("Autograd").removeprefix("Autocast")
    return not backend or backend in backends or backend.startswith("Composite")


def _is_pytorchs(function: Any) -> bool:
    """`functools.wraps` copies a function's module and name, but not its globals."""
    return getattr(function, "__globals__", None) is _functional or type(function) is type(len)


def _displaced(backends: tuple[str, ...]) -> Counter[str]:
    """For each operator, how many of its kernels for these back ends lie under a later one."""
    overloads = {"pow": ".Tensor_Scalar", "mean": ".dim", "sum": ".dim_IntList", "rsub": ".Scalar"}
    overloads |= dict.fromkeys(("add", "sub", "mul", "div"), ".Tensor")
    tables = {name: _dump(f"aten::{name}{overloads.get(name, '')}") for name in _WATCHED}
    return Counter({name: sum(table.count(f"\n{b} (inactive)") for b in backends) for name, table in tables.items()})
