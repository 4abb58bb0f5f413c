"""The trial that chooses a variant."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ...eager.equality import same_bits
from ...runtime.device import capturing, has_room
from ...runtime.launch import CompileFailure
from ...runtime.layout import Memory, Shape, allocate, channels_last, layout_of
from ...runtime.trace import untraced
from ...runtime.waiting import Postponed, may_stall, stall
from . import launch
from .hopper import blocks_for, prepared
from .launch import Variant, per_channel
from .operands import Convolution, Geometry, Pads

_LARGE = 2.0**10  # beside its square, an fp32 sum keeps about three bits of a product
# For some shapes cuDNN's only channels-last kernel is fifty times as slow. A variant may take so much of eager's time.
_SLOWEST, _NOISE_MS = 1.5, 0.2
_TIMINGS = 3  # other work on the GPU only ever adds to one
_COPIES = 4  # of the input and of the result that the trial may hold at once, cuDNN's workspace included
# fusenorm's kernel takes the host longer to launch. So it must save this much, and is not tried on a quick convolution.
_LEAST_GAIN_MS, _SHORTEST_MS = 0.1, 0.25


class Choice(NamedTuple):
    variant: Variant | None  # None: eager's own
    result: Memory  # eager's layout. It is read only with a variant
    rivals: tuple[Variant, ...] = ()  # those of fusenorm's own kernel that are still to be tried


def _variants(seen: Memory, pads: Pads, kernel: Shape, geometry: Geometry) -> Iterator[Variant]:
    """The quickest come first."""
    stride, padding, dilation, groups, output_padding = geometry
    even = [before if before == after else 0 for before, after in pads]
    written = tuple((before - n, after - n) for (before, after), n in zip(pads, even, strict=True))
    own = geometry._replace(padding=tuple(a + b for a, b in zip(padding, even, strict=True)))
    if (
        len(pads) == 3
        and output_padding is None
        and pads[0] == (kernel[0] - 1, 0)
        and (seen.shape[2], padding[0], dilation[0]) == (kernel[0], 0, 1)
    ):
        flat = ((0, 0), *written[1:])
        yield Variant(flat, Geometry(stride[1:], own.padding[1:], dilation[1:], groups), "2-D")
        yield Variant(flat, own, "3-D")
    yield Variant(written, own)
    if written != pads:
        yield Variant(pads, geometry)
    if len(pads) == 2:
        more = output_padding and (0, *output_padding)
        yield Variant(written, Geometry((1, *stride), (0, *own.padding), (1, *dilation), groups, more), as_volume=True)


def _rivals(device: torch.device, convolution: Convolution, pads: Pads) -> tuple[Variant, ...]:
    geometry = convolution.geometry
    padding = tuple((before + n, after + n) for (before, after), n in zip(pads, geometry.padding, strict=True))
    unwritten = ((0, 0),) * len(pads)
    return tuple(
        Variant(unwritten, geometry, block=n, padding=padding) for n in blocks_for(device, convolution, padding)
    )


def choose(device: torch.device, convolution: Convolution, pads: Pads) -> Choice | None:
    """Among cuDNN's variants. None if the trial cannot run now."""
    seen, weight, _, geometry = convolution
    if not _can_try(device, convolution):
        return None
    if seen.shape[1] == geometry.groups:  # the trial needs a constant channel and a random one
        return Choice(None, seen)
    try:
        trial = _Trial(device, convolution, pads)
        chosen, taken = None, trial.eager_ms
        for variant in _variants(seen, pads, weight.shape[2:], geometry):
            if (ms := trial.ms_if_equal(variant)) <= _SLOWEST * trial.eager_ms + _NOISE_MS:
                chosen, taken = variant, ms
                break
        rivals = _rivals(device, convolution, pads) if taken >= _SHORTEST_MS else ()
        return Choice(chosen, layout_of(trial.want), rivals)
    except torch.OutOfMemoryError:
        return None
    except RuntimeError:  # eager's own call is about to say what is wrong
        return Choice(None, seen)


def challenge(device: torch.device, convolution: Convolution, pads: Pads, choice: Choice) -> Choice | None:
    """The choice after the trial of its first rival. None if that cannot run now, as while its kernel is compiled."""
    (seen, weight, _, _), rival = convolution, choice.rivals[0]
    if capturing(device):
        return None
    try:
        prepared(rival.block, device, seen.dtype, 0, _unpadded(seen, pads), weight.shape, rival.padding)
        if not (may_stall() and _can_try(device, convolution)):
            return None
        with stall(), untraced():
            trial = _Trial(device, convolution, pads)
            if (ms := trial.ms_if_equal(rival)) == math.inf:
                return choice._replace(rivals=choice.rivals[1:])
            to_beat = trial.eager_ms if choice.variant is None else trial.ms_if_equal(choice.variant)
    except (Postponed, torch.OutOfMemoryError):
        return None
    except CompileFailure:
        return choice._replace(rivals=())
    return Choice(rival if ms + _LEAST_GAIN_MS < to_beat else choice.variant, choice.result)


def _can_try(device: torch.device, convolution: Convolution) -> bool:
    """If cuDNN's workspace does not fit, PyTorch takes another kernel and keeps it. So a trial waits for ample room."""
    seen, weight, _, geometry = convolution
    pixels = seen.shape[0] * math.prod(seen.shape[2:])
    thinning, is_transposed = math.prod(geometry.stride), geometry.output_padding is not None
    results = weight.shape[1] * geometry.groups * thinning if is_transposed else weight.shape[0] / thinning
    elements = int(pixels * (seen.shape[1] + results)) + math.prod(weight.shape)
    return not capturing(device) and has_room(device, _COPIES * elements * seen.dtype.itemsize)


class _Trial:
    """Eager's result and its time, on made-up operands."""

    def __init__(self, device: torch.device, convolution: Convolution, pads: Pads) -> None:
        self._x, self._weight, self._bias = _order_sensitive_inputs(device, convolution, pads)
        given = _holding(convolution.x, _padded(self._x, pads))
        run = partial(launch.run_cudnn, given, self._weight, self._bias, convolution.geometry)
        self.want, self.eager_ms = run(), _milliseconds(run, device)

    def ms_if_equal(self, variant: Variant) -> float:
        """Infinite if it differs."""
        x = _padded(self._x, variant.pads)
        x = _holding(Memory(x.shape, channels_last(x.shape), x.dtype), x)
        y = (run := partial(launch.run_variant, variant, x, self._weight))()
        bias = per_channel(self._bias, y)
        is_equal = same_bits(y if bias is None else y.add_(bias), self.want)
        del y
        return _milliseconds(run, x.device) if is_equal else math.inf


def _milliseconds(call: Callable[[], object], device: torch.device) -> float:
    """The least of a few calls in a row, so that the host launches one while the GPU runs another."""
    if device.type != "cuda":
        return 0.0
    events, stream = [torch.cuda.Event(enable_timing=True)], torch.cuda.current_stream(device)
    events[0].record(stream)
    for _ in range(_TIMINGS):
        call()
        events.append(torch.cuda.Event(enable_timing=True))
        events[-1].record(stream)
    events[-1].synchronize()
    return float(min(start.elapsed_time(end) for start, end in itertools.pairwise(events)))


def _unpadded(seen: Memory, pads: Pads) -> Shape:
    return *seen.shape[:2], *[n - sum(pad) for n, pad in zip(seen.shape[2:], pads, strict=True)]


def _order_sensitive_inputs(
    device: torch.device, convolution: Convolution, pads: Pads
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Another order of summing changes few 16-bit results, and real data may be all zeros.

    So two runs of x's channels are the same, and each even filter subtracts one from the other. Its result is nothing
    but the rounding errors of the order. That shows nothing with few channels, which a tensor core adds in one step.
    So channel 0 is constant, and each odd filter adds a large number at one tap and takes it off at the last. All that
    is summed in between is rounded coarsely.
    """
    (seen, layout, biased, geometry), generator = convolution, torch.Generator(device).manual_seed(0)
    whole = torch.empty(_unpadded(seen, pads), dtype=seen.dtype, device=device).normal_(generator=generator)
    weight = allocate(layout, device).normal_(generator=generator)
    # All groups get the same pattern, so they are viewed as a further dimension after the channels.
    x, w = (
        whole.unflatten(1, (geometry.groups, -1)).movedim(1, 2),
        weight.unflatten(0, (geometry.groups, -1)).movedim(0, 2),
    )
    w = w if geometry.output_padding is None else w.transpose(0, 1)
    bias, half, rank = (
        w.new_empty(geometry.groups, len(w)).normal_(generator=generator),
        (x.shape[1] - 1) // 2,
        len(pads),
    )
    first, second = slice(1, 1 + half), slice(1 + half, 1 + 2 * half)
    x[:, 0], w[:, 0], x[:, second] = _LARGE, 0, x[:, first]
    w[::2, second], w[::2, second.stop :], bias[:, ::2] = -w[::2, first], 0, 0
    # Some start in the last frame, since the others may be a causal convolution's zeros.
    for filters, start in ((w[1::4, 0], (-1, 0, 0)), (w[3::4, 0], (0, 0, 0))):
        taps = filters.movedim((0, 1), (-2, -1))
        taps[start[-rank:]] += _LARGE
        taps[(-1,) * rank] -= _LARGE
    return whole, weight, bias.flatten() if biased else None


def _padded(x: Tensor, pads: Pads) -> Tensor:
    return F.pad(x, [n for pad in reversed(pads) for n in pad]) if any(map(sum, pads)) else x


def _holding(m: Memory, values: Tensor) -> Tensor:
    return values if layout_of(values) == m else allocate(m, values.device).copy_(values)
