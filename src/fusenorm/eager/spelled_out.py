"""Larger operators of ATen's, spelled out in elementwise steps and moves that have the bits of their CUDA kernels.

A compiled graph takes these in their place, so that they fuse with what surrounds them. Each function takes its
operator's arguments, and raises `Declined` for a call whose arithmetic it does not know. `addcmul` stands for an fma.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .orders import fp32

Taps = list[tuple[Tensor, Tensor]]  # along one axis: the places that each result reads, and their weights

_MOST_TAPS = 16  # of a window. Larger ones take Inductor many seconds
_LONGEST_SUM = 16
_index: Callable[..., Tensor] = torch.ops.aten.index.Tensor
_unchecked_index: Callable[..., Tensor] = torch.ops.aten._unsafe_index.Tensor


class Declined(Exception):
    pass


def _require(condition: Any) -> None:
    if not condition:
        raise Declined


def _like(x: Tensor, number: float) -> Tensor:
    return torch.full((1,), number, dtype=torch.float32, device=x.device)


def _along(t: Tensor, dim: int, rank: int) -> Tensor:
    return t.reshape(-1, *[1] * (rank - dim % rank - 1))


def _places(x: Tensor, count: int) -> Tensor:
    return torch.arange(count, device=x.device)


def _picked(x: Tensor, dim: int, places: Tensor) -> Tensor:
    return _unchecked_index(x, [*[None] * (dim % x.ndim), places])


def _is_usual(x: Tensor) -> bool:
    """Whether it is contiguous or channels-last."""
    return x.is_contiguous() or (x.ndim in (4, 5) and x.movedim(1, -1).is_contiguous())


# Norms and sums


def batch_norm(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, mean: Tensor, variance: Tensor, training: bool,
    momentum: float, eps: float, cudnn: bool,
) -> Tensor:  # fmt: skip
    """In inference. cuDNN's kernel for channels-last data with fp32 weights has other arithmetic."""
    given = [t for t in (weight, bias, mean, variance) if t is not None]
    _require(not training and x.ndim <= 5 and _is_usual(x) and all(t.is_contiguous() for t in given))

    def by_channel(t: Tensor) -> Tensor:
        return _along(t.float(), 1, x.ndim)

    centred = x.float() - by_channel(mean)
    scaled = centred if weight is None else by_channel(weight) * centred
    shift = _like(x, 0) if bias is None else by_channel(bias)
    return torch.addcmul(shift, scaled, torch.rsqrt(by_channel(variance) + eps)).to(x.dtype)


def short_sum(x: Tensor, dims: Sequence[int] | None, keepdim: bool = False, dtype: Any = None) -> Tensor:
    """Over a short dimension that is not the fastest, as over a token's experts. One thread keeps four totals."""
    _require(dims and len(dims) == 1 and dtype is None and x.ndim > 1 and x.is_contiguous())
    dim = (dims or [0])[0] % x.ndim
    _require(isinstance(length := x.shape[dim], int) and 1 < length <= _LONGEST_SUM)
    _require(math.prod(x.shape[dim + 1 :]) > 1 and x.numel() * x.itemsize < 2**31)
    terms = [x.select(dim, i).float() for i in range(length)]
    totals = [functools.reduce(torch.add, terms[i + 4 :: 4], terms[i] + 0.0) for i in range(min(length, 4))]
    total = functools.reduce(torch.add, totals).to(x.dtype)
    return total.unsqueeze(dim) if keepdim else total


# Pooling


def max_pool(
    x: Tensor, kernel: Sequence[int], stride: Sequence[int] = (), padding: Sequence[int] = (0,),
    dilation: Sequence[int] = (1,), ceil_mode: bool = False,
) -> Tensor:  # fmt: skip
    """Of equal values the first is kept, which decides the sign of a zero."""
    taps = _window(x, kernel, stride, padding, dilation, ceil_mode, -math.inf)
    return functools.reduce(lambda best, tap: torch.where((tap > best) | (tap != tap), tap, best), taps)


def average_pool(
    x: Tensor, kernel: Sequence[int], stride: Sequence[int] = (), padding: Sequence[int] = (0,),
    ceil_mode: bool = False, counts_padding: bool = True, divisor: int | None = None,
) -> Tensor:  # fmt: skip
    _require(divisor or (not ceil_mode and (counts_padding or not any(padding))))
    taps = [tap.float() for tap in _window(x, kernel, stride, padding, (1,), ceil_mode, 0)]
    return (functools.reduce(torch.add, taps[1:], taps[0] + 0.0) / _like(x, divisor or len(taps))).to(x.dtype)


def _window(x: Tensor, *options: Any) -> list[Tensor]:
    """For each place in a 2-D window, row by row, what all the windows have there."""
    *sizes, ceil_mode, filler = options
    _require(all(isinstance(n, int) for each in sizes for n in each))
    kernel, stride, padding, dilation = ([*(each or sizes[0])] * (2 // len(each or sizes[0])) for each in sizes)
    _require(math.prod(kernel) <= _MOST_TAPS)
    pads, slices = list[int](), []
    for n, size, step, pad, gap in zip(x.shape[-2:], kernel, stride, padding, dilation, strict=True):
        reach, overhang = gap * (size - 1) + 1, step - 1 if ceil_mode else 0
        steps = (n + 2 * pad - reach + overhang) // step
        if ceil_mode and steps * step >= n + pad:  # no window starts in the padding
            steps -= 1
        pads[:0] = pad, pad + overhang
        slices.append([slice(i * gap, i * gap + steps * step + 1, step) for i in range(size)])
    padded = F.pad(x, pads, value=filler) if any(pads) else x
    return [padded[..., rows, columns] for rows, columns in itertools.product(*slices)]


# Interpolation


def nearest(is_exact: bool, x: Tensor, size: Sequence[int], *factors: float | None) -> Tensor:
    places = []
    for dim, (n, new, factor) in _axes(x, size, factors):
        _require(factor in (None, 1) or new != n)  # some kernels then pass the factor over
        centres = _places(x, new).float() + 0.5 * is_exact
        places.append(_along((centres * _step(x, n, new, factor)).long().clamp(max=n - 1), dim, x.ndim))
    return _unchecked_index(x, [None, None, *places])


def interpolated(is_cubic: bool, x: Tensor, size: Sequence[int], corners: bool, *factors: float | None) -> Tensor:
    """Linear or cubic."""
    _require(any(new != n for n, new in zip(x.shape[2:], size, strict=True)))  # or else it is a copy
    axes = []
    for dim, (n, new, factor) in _axes(x, size, factors):
        places = _along(_places(x, new).float(), dim, x.ndim)
        if corners:
            source = places * _step(x, n - 1, torch.sym_max(new - 1, 1), None)
        else:
            source = torch.addcmul(_like(x, -0.5), places + 0.5, _step(x, n, new, factor))
        axes.append(_cubic_taps(source, n) if is_cubic else _linear_taps(source.clamp(min=0), n))
    return _blended(x, axes, ()).to(x.dtype)


def _axes(x: Tensor, size: Sequence[int], factors: Sequence[float | None]) -> enumerate[tuple[Any, ...]]:
    _require(all(factor is None or (isinstance(factor, float) and factor > 0) for factor in factors))
    return enumerate(itertools.zip_longest(x.shape[2:], size, factors), 2)


def _step(x: Tensor, n: int, new: int, factor: float | None) -> Tensor:
    """Between the sources of neighbouring results."""
    if factor or (isinstance(n, int) and isinstance(new, int)):
        return _like(x, fp32(1 / factor if factor else fp32(n) / fp32(new)))
    return _like(x, n) / _like(x, new)


def _linear_taps(source: Tensor, n: int) -> Taps:
    first = source.long()
    part = source - first.float()
    return [(first.clamp(max=n - 1), 1.0 - part), ((first + 1).clamp(max=n - 1), part)]


def _cubic_taps(source: Tensor, n: int) -> Taps:
    """Keys' kernel, with a = -0.75."""

    def fma(a: Tensor, b: Tensor | float, c: float) -> Tensor:
        return torch.addcmul(_like(a, c), a, b if isinstance(b, Tensor) else _like(a, b))

    def near(t: Tensor) -> Tensor:
        return fma(t, t * fma(t, 1.25, -2.25), 1)

    def far(t: Tensor) -> Tensor:
        return fma(t, fma(t, fma(t, -0.75, 3.75), -6), 3)

    part = source - (below := source.floor())
    rest, first = 1.0 - part, below.long()
    weights = far(part + 1.0), near(part), near(rest), far(rest + 1.0)
    return [((first + i).clamp(0, n - 1), weight) for i, weight in enumerate(weights, -1)]


def _blended(x: Tensor, axes: Sequence[Taps], places: tuple[Tensor, ...]) -> Tensor:
    """The last axis is blended first. Along each, only the second tap's product is rounded by itself."""
    if not axes:
        return _unchecked_index(x, [None, None, *places]).float()
    first, second, *rest = [(_blended(x, axes[1:], (*places, place)), weight) for place, weight in axes[0]]
    return functools.reduce(lambda total, tap: torch.addcmul(total, *tap), (first, *rest), second[0] * second[1])


# Moves


def selected(x: Tensor, dim: int, index: Tensor) -> Tensor:
    _require(x.ndim and index.ndim)
    return _index(x, [*[None] * (dim % x.ndim), _not_wrapped(index)])


def embedded(weight: Tensor, index: Tensor, *options: Any) -> Tensor:
    return selected(weight, 0, index)


def gathered(x: Tensor, dim: int, index: Tensor, sparse_grad: bool = False) -> Tensor:
    _require(x.ndim == index.ndim > 0)
    places = [_along(_places(x, n), d, x.ndim) for d, n in enumerate(index.shape)]
    places[dim] = _not_wrapped(index)
    return _index(x, places)


def _not_wrapped(index: Tensor) -> Tensor:
    """A negative index is an error in these operators, so it is made too large."""
    return torch.where(index < 0, torch.iinfo(index.dtype).max, index)


def rolled(x: Tensor, shifts: Sequence[int], dims: Sequence[int] = ()) -> Tensor:
    _require(dims and x.ndim)
    for shift, dim in zip(shifts, dims, strict=True):
        x = _picked(x, dim, (_places(x, x.shape[dim]) - shift) % x.shape[dim])
    return x


def shuffled(x: Tensor, factor: int) -> Tensor:
    *batch, channels, height, width = x.shape
    parts = x.reshape(-1, channels // factor**2, factor, factor, height, width).permute(0, 1, 4, 2, 5, 3)
    return parts.reshape(*batch, channels // factor**2, height * factor, width * factor)


def unshuffled(x: Tensor, factor: int) -> Tensor:
    *batch, channels, height, width = x.shape
    parts = x.reshape(-1, channels, height // factor, factor, width // factor, factor).permute(0, 1, 3, 5, 2, 4)
    return parts.reshape(*batch, channels * factor**2, height // factor, width // factor)


def padded(is_reflected: bool, x: Tensor, pads: Sequence[int]) -> Tensor:
    """By reflection, or by repeating the edge."""
    _require(all(isinstance(n, int) and n >= 0 for n in pads))
    for dim, before, after in zip(range(-1, -x.ndim, -1), pads[::2], pads[1::2], strict=False):
        places, last = _places(x, before + x.shape[dim] + after) - before, x.shape[dim] - 1
        x = _picked(x, dim, last - (last - places.abs()).abs() if is_reflected else places.clamp(0, last))
    return x
