"""`fusenorm check`: what is installed, and which path each summation order takes on this GPU."""

from __future__ import annotations

import argparse
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import torch

from .. import ops, reference
from ..bench.case import FP32, Maker
from ..bench.environment import environment
from ..eager.equality import same_bits
from ..norm import KINDS, Norm
from ..runtime.installation import why_gpu_unused
from ..runtime.trace import trace

HELP = "show versions, the device and the self-check's verdicts"


def add_options(parser: argparse.ArgumentParser) -> None:
    """It has none."""


def main(parser: argparse.ArgumentParser, args: argparse.Namespace) -> int:
    """Print the report. Returns 1 if any result differs from PyTorch's."""
    for name, value in environment().items():
        print(f"{name:10} {value}")
    if advice := why_gpu_unused():
        print(f"\n{advice}")
    if not torch.cuda.is_available():
        print('\nWith no GPU there is no self-check: every operation takes the "torch" path.')
        return 0
    print("\nSelf-check. A width or row count that is not listed is checked at its first use.")
    trials, equal = _trials(), []
    with ThreadPoolExecutor(8) as pool:  # most of the time is compiling
        for name, (path, reason, same) in zip(trials, pool.map(_run, trials.values()), strict=True):
            print(f"  {name:36} {path:7} {'equal to PyTorch' if same else 'DIFFERS FROM PYTORCH'}  {reason}".rstrip())
            equal.append(same)
    return 0 if all(equal) else 1


def _trials() -> dict[str, tuple[str, dict[str, Any]]]:
    new = partial(Maker("cuda"), dtype=FP32)
    trials: dict[str, tuple[str, dict[str, Any]]] = {}
    shapes = [(kind, 256, width) for kind in KINDS for width in (128, 1536, 5120)] + [(KINDS[2], 1, 5120)]
    for kind, rows, width in shapes:
        norm = Norm(kind, new(width), new(width) if kind == "layer" else None)
        trials[f"{kind}, {rows} x {width}"] = "norm_modulate", {"x": new(rows, width), "norm": norm}
    for arithmetic in ("separate", "complex", "addcmul"):
        tensors = {"x": new(1, 64, 8, 128), "cos": new(1, 64, 1, 64), "sin": new(1, 64, 1, 64)}
        trials[f"RoPE, {arithmetic}"] = "norm_rope", {"interleaved": True, "arithmetic": arithmetic, **tensors}
    maps, affine = new(2, 96, 32, 32), {"weight": new(96), "bias": new(96), "activation": "silu"}
    trials["GroupNorm"] = "group_norm", {"input": maps, "num_groups": 32, **affine}
    for channel_kind in ("l2", "rms"):
        trials[f"channel norm, {channel_kind}"] = "channel_norm", {"x": maps, "kind": channel_kind, **affine}
    for dim in (0, 1):
        trials[f"weight norm, dim {dim}"] = "weight_norm", {"v": new(512, 512), "g": new(512), "dim": dim}
    return trials


def _run(trial: tuple[str, dict[str, Any]]) -> tuple[str, str, bool]:
    op, arguments = trial
    with trace() as calls:
        result = getattr(ops, op)(**arguments)
    return calls[0].path, calls[0].reason, same_bits(result, getattr(reference, op)(**arguments))
