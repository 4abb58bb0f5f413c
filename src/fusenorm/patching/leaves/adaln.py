"""diffusers' AdaLayerNorm modules: a linear layer makes the tables, and the norm is modulated by the first two."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from ..rewrite import Rewrite
from ..streams import normed

UPSTREAM = "diffusers.models.normalization"


def tables(self: Any, emb: Tensor, count: int) -> Sequence[Tensor]:
    """[B, D] each."""
    chunks: Sequence[Tensor] = self.linear(self.silu(emb)).chunk(count, 1)
    return chunks


def _plain(self: Any, x: Tensor, timestep: Tensor | None = None, temb: Any = None) -> Tensor:
    temb = temb if self.emb is None else self.emb(timestep)
    if self.chunk_dim == 1:
        shift, scale = (t[:, None] for t in tables(self, temb, 2))
    else:
        scale, shift = self.linear(self.silu(temb)).chunk(2, 0)
    return normed(x, self.norm).modulated(scale, shift)


def _zero(
    self: Any, x: Tensor, timestep: Any = None, class_labels: Any = None, hidden_dtype: Any = None, emb: Any = None
) -> tuple[Tensor, ...]:
    emb = emb if self.emb is None else self.emb(timestep, class_labels, hidden_dtype=hidden_dtype)
    shift, scale, *others = tables(self, emb, 6)
    return normed(x, self.norm).modulated(scale[:, None], shift[:, None]), *others


def _zero_single(self: Any, x: Tensor, emb: Any = None) -> tuple[Tensor, ...]:
    shift, scale, gate = tables(self, emb, 3)
    return normed(x, self.norm).modulated(scale[:, None], shift[:, None]), gate


def _zero_twice(self: Any, hidden_states: Tensor, emb: Any = None) -> tuple[Tensor, ...]:
    shift, scale, *others, shift2, scale2, gate2 = tables(self, emb, 9)
    y = normed(hidden_states, self.norm)
    return y.modulated(scale[:, None], shift[:, None]), *others, y.modulated(scale2[:, None], shift2[:, None]), gate2


def _continuous(self: Any, x: Tensor, conditioning_embedding: Tensor) -> Tensor:
    scale, shift = self.linear(self.silu(conditioning_embedding).to(x.dtype)).chunk(2, 1)
    return normed(x, self.norm).modulated(scale[:, None], shift[:, None])


def _lumina(self: Any, x: Tensor, emb: Any = None) -> tuple[Tensor, ...]:
    scale, *others = tables(self, emb, 4)
    return normed(x, self.norm).modulated(scale[:, None]), *others


def _cogvideox(self: Any, hidden_states: Tensor, encoder_hidden_states: Tensor, temb: Tensor) -> tuple[Tensor, ...]:
    shift, scale, gate, text_shift, text_scale, text_gate = (t[:, None] for t in tables(self, temb, 6))
    video = normed(hidden_states, self.norm).modulated(scale, shift)
    return video, normed(encoder_hidden_states, self.norm).modulated(text_scale, text_shift), gate, text_gate


_FORWARDS: dict[str, Callable[..., Any]] = {
    "AdaLayerNorm": _plain,
    "AdaLayerNormZero": _zero,
    "AdaLayerNormZeroSingle": _zero_single,
    "SD35AdaLayerNormZeroX": _zero_twice,
    "AdaLayerNormContinuous": _continuous,
    "LuminaRMSNormZero": _lumina,
    "CogVideoXLayerNormZero": _cogvideox,
}
REWRITES = tuple(Rewrite(f"{UPSTREAM}.{name}", forward, leaf=True) for name, forward in _FORWARDS.items())
