"""Pending work on a feature map, and how each kind of it is written into a destination of any strides.

Layout, padding and concatenation cost no pass of their own: each hands a view of its destination to its source.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...ops.channel.functions import channel_norm_into
from ...ops.convolution.operands import Pads
from ...ops.group.functions import group_norm_into
from ...ops.pointwise.functions import pointwise
from ...ops.pointwise.operands import Steps
from ...reference import ChannelKind
from ...runtime.layout import ALIGNMENT, Memory, Shape, allocate, channels_last

Addends = tuple[Tensor, Tensor | None, Tensor | None, Tensor | None]  # x, x_bias, residual and residual_bias


@dataclass(eq=False)
class Value:
    """A feature map's numbers, whatever their layout. Once they are computed, `work` becomes `Stored`."""

    shape: Shape
    dtype: torch.dtype
    device: torch.device
    work: Work

    @staticmethod
    def of(t: Tensor, bias: Tensor | None = None, private: bool = False) -> Value:
        return Value(t.shape, t.dtype, t.device, Stored(t, bias, private))

    def then(self, work: Work, shape: Shape | None = None) -> Value:
        return Value(self.shape if shape is None else shape, self.dtype, self.device, work)

    def write(self, out: Tensor, private: bool = True) -> None:
        """`private` says that no user's code can write to `out`."""
        self.work.write(out, private)
        if type(self.work) is not Stored or self.work.bias is not None:
            self.work = Stored(out, None, private)

    def laid_out(self, strides: Shape, address: int = 0) -> Tensor:
        """The numbers at these strides, for reading only."""
        if type(work := self.work) is Stored and work.bias is None and work.t.data_ptr() % ALIGNMENT == address:
            if work.t.stride() == strides:
                return work.t
            if all(n == 1 or a == b for n, a, b in zip(self.shape, work.t.stride(), strides, strict=True)):
                return work.t.as_strided(self.shape, strides)
        self.write(out := allocate(Memory(self.shape, strides, self.dtype, address), self.device))
        self.work = Stored(out, None, True)
        return out

    def stored(self) -> Stored:
        """The numbers in any layout, with no bias left to add."""
        work = self.work
        if isinstance(work, View):
            source = work.source.stored()
            self.work = Stored(work.apply(source.t), None, source.private)
        elif type(work) is not Stored or work.bias is not None:
            self.laid_out(channels_last(self.shape))
        assert isinstance(self.work, Stored)
        return self.work

    def addends(self) -> Addends:
        """What a kernel reads to get these numbers. Any other pending work is done now."""
        work = self.work
        if type(work) is Stored:
            return work.t, work.bias, None, None
        if type(work) is Sum:
            return work.addends()
        if isinstance(work, View) and (viewed := work.of_each(work.source.addends())) is not None:
            return viewed
        return self.stored().t, None, None, None

    def addend(self) -> tuple[Tensor, Tensor | None]:
        x, bias, residual, _ = self.addends()
        return (x, bias) if residual is None else (self.stored().t, None)


class Work:
    __slots__ = ()

    def write(self, out: Tensor, private: bool) -> None:
        raise NotImplementedError


@dataclass(slots=True)
class Stored(Work):
    """A tensor, plus the bias that its convolution has left to the next pass."""

    t: Tensor
    bias: Tensor | None
    private: bool

    def keeps_much_more(self) -> bool:
        return self.t.untyped_storage().nbytes() > 1.5 * self.t.nbytes

    def write(self, out: Tensor, private: bool) -> None:
        if self.bias is None and len(out) == 1 and self.t.stride()[1:] == out.stride()[1:]:
            out.copy_(self.t)  # whole frames, for which PyTorch's copy is as quick and costs the host less
        else:
            pointwise((self.t, self.bias, None, None), out)


@dataclass(slots=True)
class Sum(Work):
    first: Value
    second: Value  # it may broadcast

    def addends(self) -> Addends:
        return *self.first.addend(), *self.second.addend()

    def write(self, out: Tensor, private: bool) -> None:
        pointwise(self.addends(), out)

    def take_spare_memory(self) -> Tensor | None:
        """The first addend's memory, if nothing else can read it: a convolution's result that only this sum holds.

        To find out, the sum lets go of that value and sees whether it dies. So ask once, just before computing the sum.
        """
        work, others = self.first.work, weakref.ref(self.first)
        self.first = self.first.then(work)
        return work.t if type(work) is Stored and work.bias is not None and others() is None else None


class GroupNorm(NamedTuple):
    groups: int
    weight: Tensor | None
    bias: Tensor | None
    eps: float
    strides: Shape  # of eager's input


class ChannelNorm(NamedTuple):
    kind: ChannelKind
    eps: float
    strides: Shape  # of the tensor that eager reduces


@dataclass(slots=True)
class Normalised(Work):
    """A norm, if there is one, and an epilogue."""

    source: Value
    norm: GroupNorm | ChannelNorm | None
    steps: Steps = ()
    terms: tuple[Tensor, ...] = ()

    def write(self, out: Tensor, private: bool) -> None:
        source, norm = self.source, self.norm
        if norm is None:
            pointwise(source.addends(), out, self.steps, self.terms)
        elif isinstance(norm, GroupNorm):
            group_norm_into(out, source.laid_out(norm.strides), *norm[:4], self.steps, self.terms)
        else:
            addends, sum_out = source.addends(), None
            # A sum is a residual stream, which the block's next add reads.
            if type(source.work) is Sum and (sum_out := source.work.take_spare_memory()) is None:
                sum_out = allocate(Memory(source.shape, channels_last(source.shape), source.dtype), source.device)
            channel_norm_into(out, addends, norm.kind, norm.eps, self.steps, self.terms, norm.strides, sum_out)
            if sum_out is not None:
                source.work = Stored(sum_out, None, True)


@dataclass(slots=True)
class Widened(Work):
    """A cast to fp32. Most are undone by a cast back, and never computed."""

    source: Value

    def write(self, out: Tensor, private: bool) -> None:
        out.copy_(self.source.stored().t)


@dataclass(slots=True)
class Statistic(Work):
    """A step on the way from x to the root of its mean square. Most end in a `ChannelNorm`, and are never computed."""

    stage: str  # "square", "mean", "variance", "sqrt" or "rsqrt"
    source: Value
    strides: Shape  # of the square
    compute: Callable[[], Tensor]  # by PyTorch
    dim: int = 0
    eps: float = 0.0

    def write(self, out: Tensor, private: bool) -> None:
        out.copy_(self.compute())


@dataclass(slots=True)
class View(Work):
    """Some or all of the source's numbers, indexed in another way."""

    source: Value

    def apply(self, t: Tensor) -> Tensor:
        raise NotImplementedError

    def of_each(self, addends: Addends) -> Addends | None:
        """None if that would copy one."""
        viewed: Any = tuple([t if t is None else self.apply(t.expand(self.source.shape)) for t in addends])
        return viewed  # type: ignore[no-any-return]

    def write(self, out: Tensor, private: bool) -> None:
        pointwise(self.of_each(self.source.addends()) or (self.apply(self.source.stored().t), None, None, None), out)


@dataclass(slots=True)
class Sliced(View):
    index: Any

    def apply(self, t: Tensor) -> Tensor:
        return t[self.index]


@dataclass(slots=True)
class Expanded(View):
    shape: Shape

    def apply(self, t: Tensor) -> Tensor:
        return t.expand(self.shape)


@dataclass(slots=True)
class Permuted(View):
    dims: Shape

    def apply(self, t: Tensor) -> Tensor:
        return t.permute(self.dims)

    def write(self, out: Tensor, private: bool) -> None:
        self.source.write(out.permute(inverse(self.dims)), private)


@dataclass(slots=True)
class Reshaped(View):
    shape: Shape

    def apply(self, t: Tensor) -> Tensor:
        return t.reshape(self.shape)

    def of_each(self, addends: Addends) -> Addends | None:
        viewed: Any = tuple([t if t is None else _view(t.expand(self.source.shape), self.shape) for t in addends])
        return viewed if all((a is None) == (b is None) for a, b in zip(addends, viewed, strict=True)) else None

    def write(self, out: Tensor, private: bool) -> None:
        if (inner := _view(out, self.source.shape)) is None:
            View.write(self, out, private)
        else:
            self.source.write(inner, private)


@dataclass(slots=True)
class Upsampled(Work):
    """Each pixel repeated, by a factor for each dimension from 2 on."""

    source: Value
    factors: Shape

    def write(self, out: Tensor, private: bool) -> None:
        shape = self.source.shape
        blocks = out.view(*shape[:2], *[n for pair in zip(shape[2:], self.factors, strict=True) for n in pair])
        spread = (slice(None), slice(None), *(slice(None), None) * len(self.factors))
        pointwise(
            [t if t is None else t.expand(shape)[spread].expand_as(blocks) for t in self.source.addends()], blocks
        )


@dataclass(slots=True)
class Concatenated(Work):
    parts: Sequence[Value]
    dim: int

    def write(self, out: Tensor, private: bool) -> None:
        """A view comes last, since it often repeats a frame of another part, and can then be copied from that."""
        places = out.split_with_sizes([part.shape[self.dim] for part in self.parts], self.dim)
        for part, place in sorted(zip(self.parts, places, strict=True), key=lambda p: isinstance(p[0].work, View)):
            part.write(place, private)


@dataclass(slots=True)
class Padded(Work):
    source: Value
    pads: Pads
    mode: str  # "constant", which pads with zeros, "replicate" or "reflect"

    def write(self, out: Tensor, private: bool) -> None:
        """The source goes inside. Each border is then filled across the dimensions that are already complete."""
        nested = [out]
        for d, (before, _) in enumerate(self.pads, 2):
            nested.append(nested[-1].narrow(d, before, self.source.shape[d]))
        self.source.write(nested[-1], private)
        for d in reversed(range(2, out.ndim)):
            (before, after), whole, length = self.pads[d - 2], nested[d - 2], self.source.shape[d]
            for start, count, edge in ((0, before, before), (before + length, after, before + length - 1)):
                if count and self.mode == "constant":
                    whole.narrow(d, start, count).zero_()
                elif count and self.mode == "replicate":
                    whole.narrow(d, start, count).copy_(whole.narrow(d, edge, 1))
                elif count:
                    for i in range(start, start + count):
                        whole.select(d, i).copy_(whole.select(d, 2 * edge - i))


def inverse(dims: Shape) -> Shape:
    return tuple(map(dims.index, range(len(dims))))


def _view(t: Tensor, shape: Shape) -> Tensor | None:
    try:
        return t.view(shape)
    except RuntimeError:
        return None
