"""Softmax and narrow LayerNorms for `fusenorm bench ops`, as the chains that a compiled graph makes of them."""

from __future__ import annotations

import torch.nn.functional as F
from torch import Tensor

from ..ops.chain.functions import chain
from ..ops.chain.program import Chain, Loop, Result, Step, Store
from .feature_cases import FeatureCase

_ELEMENTS = 3 * 2**25
_PIXELS = 56 * 56
_FRAME = (0,), (1,), (2,)


def _chained(op: str, x: Tensor, *vectors: Tensor) -> Tensor:
    frames = [_FRAME, *[_FRAME[-1:]] * len(vectors)]
    loads = [Step("load", (), "bfloat16", place) for place in enumerate(frames)]
    steps = *loads, Step(op, tuple(range(len(loads))), "bfloat16", 1e-5 if vectors else None)
    loop = Loop((None, None, x.shape[-1]), 2, None, steps, (Store(len(loads), 0, _FRAME),))
    return chain(Chain((loop,), (Result("bfloat16", (0, 1, 2)),)).text, [x, *vectors])[0]


def _softmax(op: str, width: int) -> FeatureCase:
    rows = _ELEMENTS // width
    return FeatureCase(
        f"Reduction: {op}, {rows} x {width}",
        "chain",
        lambda new: {"x": new(1, rows, width)},
        functions=(lambda x: _chained(op, x), lambda x: getattr(F, op)(x, -1)),
    )


def _layer_norm(width: int, is_permuted: bool) -> FeatureCase:
    batch = _ELEMENTS // (width * _PIXELS)
    return FeatureCase(
        f"Reduction: LayerNorm{' after a permute' * is_permuted}, {batch * _PIXELS} x {width}",
        "chain",
        lambda new: {
            "x": new(batch, width, _PIXELS).mT if is_permuted else new(batch, _PIXELS, width),
            "weight": new(width),
            "bias": new(width),
        },
        functions=(
            lambda x, weight, bias: _chained("layer_norm", x, weight, bias),
            lambda x, weight, bias: F.layer_norm(x, (width,), weight, bias),
        ),
    )


REDUCTION_CASES = [
    *(_softmax("softmax", width) for width in (128, 512, 2048, 4096)),
    _softmax("log_softmax", 1024),
    *(_layer_norm(width, is_permuted) for is_permuted in (False, True) for width in (96, 192)),
]
