"""The operands and options of the channel norm, and their checks."""

from __future__ import annotations

from typing import NamedTuple

from torch import Tensor

from ...dispatch.checks import check_output
from ...dispatch.dimensions import Dimensions
from ...dispatch.operands import Roles
from ...dispatch.samples import Cut, Layouts, resized
from ...reference import ChannelKind
from ...runtime.layout import Shape
from ..pointwise.operands import Steps, check_feature_map, shrunk_maps

KINDS: tuple[ChannelKind, ...] = ("l2", "l2_rounded", "rms", "rms_divided")
ROLES = Roles(outputs=("out", "sum_out"), read_first=("x", "residual"), never_plain=("x",))


class ChannelOperands(NamedTuple):
    """The norm's input is (x + x_bias) + (residual + residual_bias), and `sum_out` receives it."""

    x: Tensor
    x_bias: Tensor | None = None
    residual: Tensor | None = None
    residual_bias: Tensor | None = None
    out: Tensor | None = None
    sum_out: Tensor | None = None
    term0: Tensor | None = None  # of the epilogue
    term1: Tensor | None = None


class ChannelOptions(NamedTuple):
    op: str
    kind: ChannelKind
    eps: float
    steps: Steps = ()
    strides: Shape | None = None  # of the dense tensor that eager would normalise, if that is not x itself


def check_channel(options: ChannelOptions, o: ChannelOperands) -> None:
    if options.kind not in KINDS:
        raise ValueError(f"{options.op}: kind must be one of {KINDS}, not {options.kind!r}")
    check_feature_map(options.op, ROLES, o)
    check_output(options.op, "out", o.out, tuple(o.x.shape), o.x.dtype)


def shrunk_channel(options: ChannelOptions, layouts: Layouts, cut: Cut) -> tuple[ChannelOptions, Layouts]:
    """For `Operation.shrunk`."""
    smaller = shrunk_maps(options, layouts, cut)[1]
    if options.strides is not None:
        options = options._replace(
            strides=resized(layouts["x"]._replace(strides=options.strides), smaller["x"].shape).strides
        )
    return options, smaller


def channel_dimensions(options: ChannelOptions, o: ChannelOperands) -> Dimensions:
    """Every dimension but the channels can be cut."""
    return Dimensions({"out": tuple(o.x.shape)}, [-o.x.ndim, *range(2 - o.x.ndim, 0)], {})
