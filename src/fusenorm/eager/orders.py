"""The order in which PyTorch's CUDA kernels sum a row, for each kind of norm and each width."""

from __future__ import annotations

import functools
import itertools
import struct
from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch import Tensor

from ..kernels.powers import ceil_power, floor_power
from ..kernels.spec import Merge, Order

MANY_ROWS = 16  # with at least this many rows, the order of `mean` does not depend on how many
_WIDEST_MEAN = 130_560  # beyond it, `mean` may spread a row over several blocks
_WIDEST_SOFTMAX = 9216  # beyond it, the order depends on the dtype and on each row's alignment
_WIDEST_FUSED = 2**24  # beyond it, PyTorch's fused norms use another kernel

# The forms of LayerNorm, by how it merges the means of two lanes. Each is given for equal counts, where no fma rounds.
MERGED_MEANS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "weighted": lambda low, high: low * 0.5 + high * 0.5,
    "stepped": lambda low, high: (low - high) * 0.5 + high,
}


class NoKernelOrder(Exception):
    """No kernel can give PyTorch's bits here, so this step has to run in PyTorch. The message says why."""


class NormInput(NamedTuple):
    """The tensor that eager would pass to the norm. A kernel never stores it, but its strides decide the order."""

    sources: Sequence[Tensor]  # what it is computed from; the first gives its dtype
    shape: tuple[int, ...]
    once: bool = False  # it is widened to fp32
    fresh: bool = False  # it is a new tensor, and not the first source itself

    def last_is_fastest(self) -> bool:
        """Whether the last dimension has the smallest stride. In doubt, False."""
        x = self.sources[0]
        if self._follows_first():
            return x.shape[-1] == 1 or all(x.stride(-1) < x.stride(d) for d in range(x.ndim - 1) if x.shape[d] > 1)
        # Every source affects the layout, even through the strides of dimensions of size 1.
        wide = [t for t in self.sources if t.ndim and t.shape[-1] > 1]
        return all(t.stride(-1) < stride for t in wide for stride in t.stride()[:-1] if stride)

    def may_be_channels_last(self) -> bool:
        """Whether PyTorch would take it for channels-last. In doubt, True."""
        x = self.sources[0]
        if len(self.shape) not in (4, 5):
            return False
        if not self._follows_first():
            return not self.last_is_fastest()
        strides = [x.stride(d) for d in (1, *range(x.ndim - 1, 1, -1), 0) if x.shape[d] > 1 or d == 1]
        return strides == sorted(strides)

    def _follows_first(self) -> bool:
        """An elementwise result is laid out like its first operand, unless that is broadcast."""
        return self.sources[0].shape == self.shape and 0 not in self.sources[0].stride()


def fp32(value: float) -> float:
    return float(struct.unpack("f", struct.pack("f", value))[0])


def mean_factor(rows: int, width: int) -> float:
    """What `mean` multiplies a row's sum by."""
    return fp32(fp32(rows) / fp32(rows * width))


def order_of(kind: str, width: int, rows: int, merged_mean: str = "weighted") -> Order:
    if kind == "rms_unfused":
        return _mean_order(width, floor_power(min(rows, MANY_ROWS)))
    return _softmax_order(width) if kind == "softmax" else _fused_order(kind, width, merged_mean)


def is_misaligned(t: Tensor) -> bool:
    """Whether PyTorch's kernel would get it off a 4-element boundary. One that is not contiguous is copied first."""
    return t.is_contiguous() and t.data_ptr() % (4 * t.itemsize) != 0


@functools.cache
def _mean_order(width: int, rows: int) -> Order:
    vectors = width >= 128
    if width > _WIDEST_MEAN or (vectors and width % 4):
        raise NoKernelOrder(f"the order of PyTorch's mean at width {width} is not known")
    span = min(floor_power(width // 4 if vectors else width), 512)
    height = min(rows, 512 // min(span, 32))
    group = min(span, 512 // height)
    lanes = group * height if -(-width // group) >= min(16 * height, 256) else group
    return Order("rms_unfused", width, lanes, min(4 * lanes, ceil_power(width)), group, strided=not vectors)


def _softmax_order(width: int) -> Order:
    """A warp or a whole block takes the row. Each lane adds every so many columns."""
    if width > _WIDEST_SOFTMAX:
        raise NoKernelOrder(f"the order of PyTorch's softmax at width {width} is not known")
    lanes = min(ceil_power(width), 32) if width <= 2048 else 1024
    return Order("softmax", width, lanes, lanes, min(lanes, 32), strided=True)


@functools.cache
def _fused_order(kind: str, width: int, merged_mean: str) -> Order:
    if width % 4 or width > _WIDEST_FUSED:
        raise NoKernelOrder(f"the order of PyTorch's {kind}_norm at width {width} is not known")
    lanes = min(ceil_power(width) // 4, 128)
    merges = _merges(width, lanes) if kind == "layer" else ()
    return Order(kind, width, lanes, 4 * lanes, min(lanes, 32), merges=merges, merged_mean=merged_mean)


def _merges(width: int, lanes: int) -> tuple[Merge, ...]:
    """LayerNorm's tree over 128 lanes, of which only the first `lanes` can hold anything."""
    counts = [4 * len(range(4 * lane, width, 512)) for lane in range(lanes)]
    merges = []
    for half in (16, 8, 4, 2, 1, 2, 1):
        alone = len(counts) <= half
        if alone:
            half, pairs = len(counts), [(n, 0) for n in counts]
        else:
            pairs = [(counts[i], counts[i + half]) for i in range(len(counts)) if not i & half]
        weights, first = [], 0
        for (low, high), run in itertools.groupby(pairs):
            reciprocal = fp32(1 / (low + high)) if low else 0.0
            weights.append((first, fp32(low * reciprocal), fp32(high * reciprocal), float(high)))
            first += len(list(run))
        merges.append(Merge(len(pairs) // half, half, alone, tuple(weights)))
        counts = [low + high for low, high in pairs]
    return tuple(merges)
