"""The order in which PyTorch sums over channels, and over rows. docs/numerics.md spells it out."""

from __future__ import annotations

import math
from collections.abc import Iterator

from ..kernels.powers import ceil_power, floor_power
from ..kernels.spec import Order
from ..runtime.layout import Memory
from .orders import NoKernelOrder

_Dimensions = list[tuple[int, int]]  # (size, stride): the channels, and then the others from the last to the first
_MOST_OFFSET = 2**31 - 1  # in bytes, for one launch of PyTorch's kernel


def channel_order(m: Memory, vector: int) -> tuple[Order, int]:
    """The order over dimension 1, and the number of equal runs of channels that are each summed in it.

    `vector` is how many neighbouring channels a lane takes at once. Raises `NoKernelOrder` if the order is not known.
    """
    if m.shape[1] == 1 or any(n > 1 and not stride for n, stride in zip(m.shape, m.strides, strict=True)):
        raise NoKernelOrder("the order of PyTorch's sum over one channel, or over a broadcast tensor, is not known")
    dimensions = [(m.shape[1], m.strides[1])]
    for d in (*range(len(m.shape) - 1, 1, -1), 0):
        if len(dimensions) > 1 and m.strides[d] == math.prod(dimensions[-1]):
            dimensions[-1] = dimensions[-1][0] * m.shape[d], dimensions[-1][1]
        elif m.shape[d] > 1:
            dimensions.append((m.shape[d], m.strides[d]))
    itemsize = m.dtype.itemsize
    order, *others = {
        _order(part, start, vector) for part, start in _parts(dimensions, m.address // itemsize, itemsize)
    }
    if others:
        raise NoKernelOrder("PyTorch cuts a tensor of this size into parts that it sums in different orders")
    return order, m.shape[1] // order.width


def column_order(groups: int, rows: int, width: int, processors: int, resident: int) -> tuple[int, int]:
    """Over the rows of a fresh [groups, rows, width]: the threads of one block that share a column, and its blocks.

    The width is a multiple of 4. The GPU has so many multiprocessors, each for so many threads at a time.
    """
    across = groups * width // 4
    span, height = _block(across, rows, 512 // 4)
    if rows < min(16 * height, 256):
        return 1, 1
    each, grid, wanted = -(-rows // height), -(-across // span), processors * (resident // (span * height))
    if each < 256 or grid > wanted:
        return height, 1
    return height, max(min(-(-wanted // grid), -(-each // 16)), -(-each // 256))


def _block(across: int, down: int, threads: int) -> tuple[int, int]:
    """The width and the height of PyTorch's block of threads."""
    span = min(floor_power(across), threads)
    height = min(floor_power(down), threads // min(span, 32))
    return min(span, threads // height), height


def _parts(dimensions: _Dimensions, start: int, itemsize: int) -> Iterator[tuple[_Dimensions, int]]:
    """Past 2^31 bytes, PyTorch halves the dimension that spans the most, and launches once for each half."""
    spans = [(size - 1) * stride for size, stride in dimensions]
    if sum(spans) * itemsize < _MOST_OFFSET:
        yield dimensions, start
        return
    d = max(reversed(range(len(spans))), key=spans.__getitem__)
    size, stride = dimensions[d]
    for first, length in ((0, size // 2), (size // 2, size - size // 2)):
        yield from _parts([*dimensions[:d], (length, stride), *dimensions[d + 1 :]], start + first * stride, itemsize)


def _order(dimensions: _Dimensions, start: int, vector: int) -> Order:
    (width, stride), *others = dimensions
    results, strides = math.prod(size for size, _ in others), [own for _, own in others]
    fastest = not others or stride < strides[0]
    vectors = fastest and stride == 1 and width >= 128
    if vectors and math.gcd(vector, width, start, *strides) != vector:
        raise NoKernelOrder(f"the order of PyTorch's sum over channels that are not aligned to {vector} is not known")
    # Where neighbouring results are neighbours in memory, a thread computes several, and a block has fewer threads.
    together = 1 if fastest or strides[0] != 1 else math.gcd(4, start, others[0][0], stride, *strides[1:])
    across, down = (width // vector if vectors else width, results) if fastest else (results // together, width)
    span, height = _block(across, down, 512 // together)
    group = span if fastest else 1
    shared = -(-width // group) >= min(16 * height, 256)  # the block's rows share one sum
    lanes = group * height if shared else group
    if -(-width // lanes) >= 256 and shared:
        raise NoKernelOrder(
            f"PyTorch may spread a sum over {width} channels among blocks, by a rule that follows the GPU"
        )
    step = min((vector if vectors else 4) * lanes, ceil_power(width))
    return Order("rms_unfused", width, lanes, step, group if fastest else lanes, strided=not vectors)
