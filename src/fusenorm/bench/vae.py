"""`fusenorm bench vae`: whole autoencoders and UNets, stock and patched, measured as `models` measures."""

from __future__ import annotations

import copy
import math
import os
from functools import partial
from typing import Any

import torch

from . import models
from .contenders import as_contender
from .example import Example
from .timing import FEWEST_ROUNDS, Work
from .vae_zoo import DECODES, ENCODES, LONG_WAN_DECODE, UNETS

CASES = [*UNETS, *DECODES, *ENCODES]
_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}
_PEAK_ELEMENTS = {"decode": 2000, "encode": 1200}  # about how many an eager pass holds for each pixel that it works on
_FRAMES_AT_ONCE = 4


def warm_ups(example: Example) -> dict[str, float]:
    """The long video needs no kernel that the short one does not."""
    return {name: footprint(example) for name in models.names_for(example)[1:] if example != LONG_WAN_DECODE}


def warm(example: Example, name: str, device: str) -> None:
    run = prepare(example, example.build(example.dtype, device), example.inputs(example.dtype, device), name)
    models.rehearse(run)
    del run
    models.release()


def measure(example: Example, device: str) -> dict[str, Any]:
    ready = partial(prepare, example, example.build(example.dtype, device), example.inputs(example.dtype, device))
    measured = models.compare(example, ready, 1 if example == LONG_WAN_DECODE else FEWEST_ROUNDS)
    del ready
    models.release()
    return measured


def prepare(example: Example, stock: Any, inputs: dict[str, Any], name: str) -> Work:
    """A contender's pass, on a copy of the stock model. The copy shares the weights unless their layout changes."""
    if name == "compile":
        model = copy.deepcopy(stock)
        _compile_channels_last(model.decoder)
    else:
        model = as_contender(example, copy.deepcopy(stock, {id(weight): weight for weight in stock.parameters()}), name)
    return partial(example.run, model, inputs)


def footprint(example: Example) -> float:
    """About how many bytes a pass takes, with the weights. They are built in fp32."""
    weights = sum(parameter.nbytes for parameter in example.unprepared("meta").parameters())
    if example.method == "forward":
        return float(weights)
    geometry = example.geometry
    batch, _, *frames, height, width = geometry.pixel_shape(example.sizes)
    pixels = batch * min(math.prod(frames), _FRAMES_AT_ONCE) * height * width
    patch = max(1, geometry.spatial // 16) ** 2  # a model that compresses further works on patches of pixels
    return float(max(weights, weights / 2 + pixels / patch * _PEAK_ELEMENTS[example.method] * example.dtype.itemsize))


def _compile_channels_last(decoder: Any) -> None:
    """`Module.to` cannot do it, since a video's decoder has both 2-D and 3-D convolutions."""
    for weight in decoder.parameters():
        if weight.ndim in _CHANNELS_LAST:
            weight.data = weight.data.contiguous(memory_format=_CHANNELS_LAST[weight.ndim])
    torch.compiler.reset()
    # Unlike a repeated block, a whole decoder has hundreds of kernels, so they compile side by side.
    decoder.compile(dynamic=False, options={"compile_threads": min(8, os.cpu_count() or 1)})
