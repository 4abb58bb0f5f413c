"""Running a convolution channels-last, with no bias and no zero frames, wherever that gives eager's bits.

cuDNN chooses its kernel by shape, version and free memory, and kernels sum in different orders. So each spelling is
tried against eager's on the device, once per signature. Weights are converted on every call, since a copy
that was kept could go stale.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.backends import cudnn

from ...eager.equality import same_bits
from ...runtime.cache import remember
from ...runtime.device import capturing
from ...runtime.layout import Memory, Shape, channels_last
from ...runtime.trace import Call, record
from .layouts import NotDeferred, allocate, layout_of, outcome_of
from .values import Padded, Pads, Value

_FORMATS = {4: torch.channels_last, 5: torch.channels_last_3d}
_LARGE = 2.0**10  # beside its square, an fp32 sum keeps about three bits of a product
_EAGERS = Call("convolution", "torch", "no channels-last spelling has given eager's bits at this size")


class Geometry(NamedTuple):
    """Each has one entry for every dimension from 2 on."""

    stride: Shape
    padding: Shape
    dilation: Shape


class Convolution(NamedTuple):
    """An ungrouped convolution as eager would call it."""

    x: Memory
    weight: Memory
    biased: bool
    geometry: Geometry


class _Spelling(NamedTuple):
    pads: Pads  # the zeros that are written into the input
    geometry: Geometry  # its padding stands for the others
    last_frame: str = ""  # "2-D" or "3-D": every frame but the last is zeros, and a convolution of that rank skips them


class _Choice(NamedTuple):
    spelling: _Spelling | None  # None: eager's own
    result: Memory  # eager's layout. It is read only with a spelling


_choices: dict[Any, _Choice] = {}


def cudnn_settings() -> tuple[Any, ...]:
    """All that a user can set, and that has a say in cuDNN's choice of a kernel."""
    flags: Any = cudnn
    deterministic = flags.deterministic, torch.are_deterministic_algorithms_enabled()
    return flags.enabled, flags.benchmark, flags.conv.fp32_precision, *deterministic


def convolve(
    x: Value, weight: Tensor, bias: Tensor | None, convolution: Convolution, settings: tuple[Any, ...]
) -> tuple[Value, Memory]:
    """Returns the result, and its layout in eager. `settings` are `cudnn_settings()`."""
    seen, _, _, geometry = convolution
    zeros = x.work if type(x.work) is Padded and x.work.mode == "constant" else None
    inner, pads = (zeros.source, zeros.pads) if zeros else (x, ((0, 0),) * len(geometry.stride))
    if (choice := _choice(x.device, convolution, pads, settings)) is None or choice.spelling is None:
        record(_EAGERS)
        y = _run(x.laid_out(seen.strides, seen.address), weight, bias, geometry)
        return Value.of(y, private=True), layout_of(y)
    if (written := choice.spelling.pads) != pads:
        shape = (*inner.shape[:2], *[n + sum(pad) for n, pad in zip(inner.shape[2:], written, strict=True)])
        x = inner if shape == inner.shape else inner.then(Padded(inner, written, "constant"), shape)
    y = _spelled(choice.spelling, x.laid_out(channels_last(x.shape)), weight)
    return Value.of(y, _per_channel(bias, y), private=True), choice.result


class Planned(NamedTuple):
    """`convolve` for a 2-D convolution with no pending padding, with its choices made ahead of the call."""

    x: Memory  # the layout that its input must have
    geometry: Geometry
    channels_last: bool  # or else it is eager's own call
    result: Memory  # eager's layout

    @staticmethod
    def of(device: torch.device, convolution: Convolution, bias: Memory | None) -> Planned:
        """Raises `NotDeferred` if PyTorch refuses these operands, or if the trial cannot run now."""
        seen, weight, _, geometry = convolution
        if (choice := _choice(device, convolution, ((0, 0), (0, 0)), cudnn_settings())) is None:
            raise NotDeferred
        result = outcome_of(device, F.conv2d, seen, weight, bias, *geometry).layout
        if choice.spelling is None:
            return Planned(seen, geometry, False, result)
        return Planned(Memory(seen.shape, channels_last(seen.shape), seen.dtype), geometry, True, choice.result)

    def run(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """The result, and the bias that is still to be added to it."""
        if not self.channels_last:
            record(_EAGERS)
            return _run(x, weight, bias, self.geometry), None
        y = _run(x, weight.contiguous(memory_format=torch.channels_last), None, self.geometry)
        return y, bias if bias is None else bias.view(-1, 1, 1)


def _choice(device: torch.device, convolution: Convolution, pads: Pads, settings: tuple[Any, ...]) -> _Choice | None:
    key = device, convolution, pads, settings
    if (choice := _choices.get(key)) is None and (choice := _choose(device, convolution, pads)) is not None:
        remember(_choices, key, choice)
    return choice


def _run(x: Tensor, weight: Tensor, bias: Tensor | None, geometry: Geometry) -> Tensor:
    return (F.conv2d if x.ndim == 4 else F.conv3d)(x, weight, bias, *geometry)


def _spelled(spelling: _Spelling, x: Tensor, weight: Tensor) -> Tensor:
    if spelling.last_frame == "3-D":
        weight = weight[:, :, -1:]
    if flat := spelling.last_frame == "2-D":
        x, weight = x.select(2, -1), weight.select(2, -1)
    y = _run(x, weight.contiguous(memory_format=_FORMATS[x.ndim]), None, spelling.geometry)
    return y.unsqueeze(2) if flat else y


def _per_channel(bias: Tensor | None, y: Tensor) -> Tensor | None:
    return None if bias is None else bias.view(-1, *(1,) * (y.ndim - 2))


def _spellings(seen: Memory, pads: Pads, kernel: Shape, geometry: Geometry) -> Iterator[_Spelling]:
    """The quickest come first."""
    stride, padding, dilation = geometry
    even = [before if before == after else 0 for before, after in pads]
    written = tuple((before - n, after - n) for (before, after), n in zip(pads, even, strict=True))
    own = geometry._replace(padding=tuple(a + b for a, b in zip(padding, even, strict=True)))
    if (
        len(pads) == 3
        and pads[0] == (kernel[0] - 1, 0)
        and (seen.shape[2], padding[0], dilation[0]) == (kernel[0], 0, 1)
    ):
        flat = ((0, 0), *written[1:])
        yield _Spelling(flat, Geometry(stride[1:], own.padding[1:], dilation[1:]), "2-D")
        yield _Spelling(flat, own, "3-D")
    yield _Spelling(written, own)
    if written != pads:
        yield _Spelling(pads, geometry)


def _choose(device: torch.device, convolution: Convolution, pads: Pads) -> _Choice | None:
    """The trial. None if it cannot run now."""
    if capturing(device):
        return None
    seen, weight, biased, geometry = convolution
    if seen.shape[1] == 1:  # the trial needs a constant channel and a random one
        return _Choice(None, seen)
    try:
        x, w, bias = _telling_operands(device, seen, pads, weight, biased)
        want = _run(_holding(seen, _padded(x, pads)), w, bias, geometry)
        for spelling in _spellings(seen, pads, weight.shape[2:], geometry):
            padded = _padded(x, spelling.pads)
            padded = _holding(Memory(padded.shape, channels_last(padded.shape), x.dtype), padded)
            y = _spelled(spelling, padded, w)
            del padded
            if same_bits(y if bias is None else y.add_(_per_channel(bias, y)), want):  # type: ignore[arg-type]
                return _Choice(spelling, layout_of(want))
            del y
        return _Choice(None, layout_of(want))
    except RuntimeError:  # the trial does not fit in memory, or eager's own call is about to say what is wrong
        return _Choice(None, seen)


def _telling_operands(
    device: torch.device, seen: Memory, pads: Pads, weight: Memory, biased: bool
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Another order of summing changes few 16-bit results, and real data may be all zeros.

    So two groups of x's channels are the same, and each even filter subtracts one from the other. Its result is nothing
    but the rounding errors of the order. That shows nothing with few channels, which a tensor core adds in one step.
    So channel 0 is constant, and each odd filter adds a large number at one tap and takes it off at the last. All that
    is summed in between is rounded coarsely.
    """
    generator, half, rank = torch.Generator(device).manual_seed(0), (seen.shape[1] - 1) // 2, len(pads)
    sizes = [n - sum(pad) for n, pad in zip(seen.shape[2:], pads, strict=True)]
    x = torch.empty((*seen.shape[:2], *sizes), dtype=seen.dtype, device=device).normal_(generator=generator)
    w = allocate(weight, device).normal_(generator=generator)
    bias = w.new_empty(len(w)).normal_(generator=generator)
    first, second = slice(1, 1 + half), slice(1 + half, 1 + 2 * half)
    x[:, 0], w[:, 0], x[:, second] = _LARGE, 0, x[:, first]
    w[::2, second], w[::2, second.stop :], bias[::2] = -w[::2, first], 0, 0
    # Some start in the last frame, since the others may be a causal convolution's zeros.
    for filters, start in ((w[1::4, 0], (-1, 0, 0)), (w[3::4, 0], (0, 0, 0))):
        taps = filters.movedim(0, -1)
        taps[start[-rank:]] += _LARGE
        taps[(-1,) * rank] -= _LARGE
    return x, w, bias if biased else None


def _padded(x: Tensor, pads: Pads) -> Tensor:
    return F.pad(x, [n for pad in reversed(pads) for n in pad]) if any(map(sum, pads)) else x


def _holding(m: Memory, values: Tensor) -> Tensor:
    return values if layout_of(values) == m else allocate(m, values.device).copy_(values)
