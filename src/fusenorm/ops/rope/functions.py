"""`norm_rope`, and the variant that only adapters and rewrites use."""

from __future__ import annotations

from torch import Tensor, nn

from ...dispatch.core import dispatch
from ...dispatch.norms import norm_parts
from ...norm import Norm
from ...reference import Arithmetic
from .plan import ROPE


def norm_rope(
    x: Tensor, cos: Tensor, sin: Tensor, *, interleaved: bool, norm: Norm | nn.Module | None = None,
    across_heads: bool = False, arithmetic: Arithmetic = "separate", out: Tensor | None = None,
) -> Tensor:  # fmt: skip
    """Normalise, then turn each pair (a, b) into (a * cos - b * sin, b * cos + a * sin).

    Args:
        x: [B, L, H, Dh], at any strides. The first 2P channels of each head are rotated.
        cos: One entry per pair. It broadcasts to [B, L, H, P], where 2P <= Dh.
        sin: Likewise.
        interleaved: Pair j is channels (2j, 2j + 1). If False, it is (j, j + P).
        norm: A `Norm`, an `nn.LayerNorm` or `nn.RMSNorm`, or None.
        across_heads: Normalise over all of a token's H * Dh channels, and not each head alone.
        arithmetic: Whose bits to give: those of "separate" products, a "complex" multiply, or "addcmul".
        out: Receives the result. It may be a strided view, or x itself.
    """
    form, weight, bias = norm_parts(norm, x)
    options = ("norm_rope", form, interleaved, across_heads, arithmetic)
    result: Tensor = dispatch(ROPE, options, (x, cos, sin, weight, bias, out))
    return result


def general_rope(
    x: Tensor, cos: Tensor, sin: Tensor, norm: Norm | None = None, out: Tensor | None = None, *, interleaved: bool,
    across_heads: bool = False, arithmetic: Arithmetic = "separate", widened: bool = False, per_channel: bool = False,
    narrowed: bool = False,
) -> Tensor:  # fmt: skip
    """`norm_rope` with three more options.

    If `widened`, the rotation is in fp32 and rounded once, whatever the tables' dtype. If `per_channel`, the tables are
    [..., 2P] and laid out like the channels. Models repeat each entry, but the result does not depend on that. If
    `narrowed`, they are first rounded to x's dtype.
    """
    form, weight, bias = norm_parts(norm, x)
    options = ("norm_rope", form, interleaved, across_heads, arithmetic, widened, per_channel, narrowed)
    result: Tensor = dispatch(ROPE, options, (x, cos, sin, weight, bias, out))
    return result
