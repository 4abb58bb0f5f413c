"""From a convolution's operands to the launch of fusenorm's own kernel."""

from __future__ import annotations

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from ...kernels.spec import Strides, View
from ...runtime.cache import MOST_ENTRIES
from ...runtime.device import is_tested_hopper, processors
from ...runtime.launch import Descriptor, Integer, Kernel, Launch, Launcher, Pointer, launcher_of
from ...runtime.layout import ALIGNMENT, Memory, Shape, allocate, channels_last
from .operands import Convolution, Pads
from .tiling import BLOCKS, PITCH, STRIP, TAPS, Sizes, Tiling, quickest

_KERNEL = Kernel.beside(__name__, "convolution_kernel")
_SIDE = 3  # of a filter
_VECTOR = 8  # elements in 16 bytes


class Problem(NamedTuple):
    """Of a convolution in three dimensions, whose operands are dense and channels-last."""

    dtype: torch.dtype
    earlier: int  # how many of the input's frames come before x's, in a tensor of their own
    x: Shape
    weight: Shape
    padding: Pads

    @staticmethod
    def of(dtype: torch.dtype, earlier: int, x: Shape, weight: Shape, padding: Pads) -> Problem:
        """A picture is a video of one frame."""
        if len(x) == 4:
            x, weight, padding = (*x[:2], 1, *x[2:]), (*weight[:2], 1, *weight[2:]), ((0, 0), *padding)
        return Problem(dtype, earlier, tuple(x), tuple(weight), padding)

    def result(self) -> Shape:
        sizes = self.earlier + self.x[2], *self.x[3:]
        left = (n + sum(pad) - k + 1 for n, pad, k in zip(sizes, self.padding, self.weight[2:], strict=True))
        return self.x[0], self.weight[0], *left


def blocks_for(device: torch.device, convolution: Convolution, padding: Pads) -> tuple[int, ...]:
    """The blocks of channels with which the kernel may have cuDNN's bits, the likelier first.

    No trial can catch a race, so it runs only with the GPU and the Triton that its tests have passed on.
    """
    x, weight, _, (stride, _, dilation, groups, output_padding) = convolution
    problem = Problem.of(x.dtype, 0, x.shape, weight.shape, padding)
    filters, channels, depth, *sides = problem.weight
    is_plain = {*stride, *dilation, groups} == {1} and output_padding is None and problem.padding[0][0] < depth
    fits = x.dtype.itemsize == 2 and sides == [_SIDE, _SIDE] and not channels % _VECTOR
    if not (is_plain and fits and is_tested_hopper(device)):
        return ()
    return BLOCKS[::-1] if channels % BLOCKS[0] or filters < BLOCKS[1] else BLOCKS


def run_kernel(block: int, earlier: Tensor | None, x: Tensor, weight: Tensor, padding: Pads) -> Tensor:
    """The input's frames are those of `earlier`, and then x's. All three are dense and channels-last."""
    frames, device = 0 if earlier is None else earlier.shape[2], x.device
    launcher, result = prepared(block, device, x.dtype, frames, x.shape, weight.shape, padding)
    out = allocate(result, device)
    read = [t.clone() if t.data_ptr() % ALIGNMENT else t for t in (x if earlier is None else earlier, x, weight)]
    launcher([out.data_ptr(), *[t.data_ptr() for t in read for _ in range(2)]])  # each has two descriptors
    return out


@functools.lru_cache(maxsize=MOST_ENTRIES)
def prepared(
    block: int, device: torch.device, dtype: torch.dtype, earlier: int, x: Shape, weight: Shape, padding: Pads
) -> tuple[Launcher, Memory]:
    """With the result's layout. Raises `Postponed` until the kernel is compiled, which does not depend on `earlier`."""
    problem = Problem.of(dtype, earlier, x, weight, padding)
    samples, filters, frames, height, width = shape = problem.result()
    shape = shape if len(x) == 5 else (samples, filters, height, width)
    tiling, is_upright = quickest(block, filters, samples * frames, height, width, processors(device))
    launch = convolution_launch(problem, tiling, is_upright, processors(device))
    return launcher_of(launch, device, range(len(launch.views))), Memory(shape, channels_last(shape), dtype)


def convolution_launch(problem: Problem, tiling: Tiling, is_upright: bool, programs: int) -> Launch:
    (dtype, earlier, x, (_, channels, depth, *_), padding), result = problem, problem.result()
    order = (0, 2, 4, 3, 1) if is_upright else (0, 2, 3, 4, 1)

    def ordered(numbers: Shape) -> Shape:
        return tuple(numbers[d] for d in order)

    samples, frames, lines, pixels, filters = ordered(result)
    vector = 1 if filters % _VECTOR else _VECTOR
    leading = tuple(Integer(stride, vector) for stride in ordered(channels_last(result))[:-1])
    sources = [
        Descriptor(dtype, ordered(shape), ordered(channels_last(shape)), (1, 1, 1, length, tiling.block))
        for shape in ((*x[:2], earlier or x[2], *x[3:]), x)
        for length in (STRIP, PITCH - STRIP)
    ]
    weights = [
        Descriptor(dtype, (depth * TAPS, filters, channels), (channels, depth * TAPS * channels, 1), box)
        for box in ((1, tiling.filters[part], tiling.block) for part in (0, -1))
    ]
    sizes = Sizes(
        Integer(tiles := tiling.tiles(filters, samples * frames, lines, pixels)),
        Integer(filters, vector),
        *(Integer(frames), Integer(lines), Integer(pixels)),
        *(Integer(channels), Integer(depth), Integer(earlier)),
        tuple(Integer(padding[d - 2][0]) for d in order[1:4]),
        tuple(map(Integer, (1, PITCH) if is_upright else (PITCH, 1))),
    )
    out = View(Pointer(dtype, ALIGNMENT), Strides(leading, 1))
    return Launch(_KERNEL, (out, *sources, *weights), (sizes, tiling), min(tiles, programs), warps=4)
