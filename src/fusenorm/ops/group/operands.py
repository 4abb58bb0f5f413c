"""The operands and options of GroupNorm, and their checks."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from ...dispatch.checks import check_output
from ...dispatch.dimensions import Dimensions
from ...dispatch.errors import OperandError, OperandTypeError
from ...dispatch.operands import Roles
from ..pointwise.operands import Steps, check_feature_map

ROLES = Roles(outputs=("out",), read_first=("x",), never_plain=("x",), names={"x": "input"})


class GroupOperands(NamedTuple):
    x: Tensor
    weight: Tensor | None = None
    bias: Tensor | None = None
    out: Tensor | None = None
    term0: Tensor | None = None  # of the epilogue
    term1: Tensor | None = None


class GroupOptions(NamedTuple):
    op: str
    groups: int
    eps: float
    steps: Steps = ()


def check_group(options: GroupOptions, o: GroupOperands) -> None:
    op, groups = options.op, options.groups
    check_feature_map(op, ROLES, o)
    channels = o.x.shape[1]
    if groups < 1 or channels % groups:
        raise OperandError(
            f"{op}: num_groups={groups} does not divide the channels of input, of shape {list(o.x.shape)}"
        )
    for name, t in (("weight", o.weight), ("bias", o.bias)):
        if t is None:
            continue
        if tuple(t.shape) != (channels,):
            raise OperandError(
                f"{op}: {name} has shape {list(t.shape)}, but input of shape {list(o.x.shape)} needs [{channels}]"
            )
        # On a CPU, PyTorch takes fp32 parameters with 16-bit input.
        if t.dtype != o.x.dtype and not (o.x.is_cpu and o.x.itemsize == 2 and t.dtype == torch.float32):
            raise OperandTypeError(f"{op}: {name} is {t.dtype}, but input is {o.x.dtype}")
    check_output(op, "out", o.out, tuple(o.x.shape), o.x.dtype)


def group_dimensions(options: GroupOptions, o: GroupOperands) -> Dimensions:
    """Only the batch can be cut."""
    return Dimensions({"out": tuple(o.x.shape)}, [-o.x.ndim], {"weight": (None,), "bias": (None,)})
