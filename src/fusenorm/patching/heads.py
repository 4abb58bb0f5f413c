"""An attention's work on q and k: their norms, RoPE, and concatenating the tokens of two streams.

Callers finish q before they start on k, and drop q, k and v before the output layer. That keeps the peak of memory at
that of the attention itself.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..eager.orders import MANY_ROWS
from ..ops.activation.functions import activation
from ..ops.rope.functions import general_rope
from ..ops.row.functions import norm_modulate_as
from ..reference import Arithmetic
from .fingerprints import home_of
from .streams import Normed, are_plain


class Rope(NamedTuple):
    """Tables of [..., L, H or 1, entries], and the options of `general_rope`."""

    cos: Tensor
    sin: Tensor
    interleaved: bool = True
    arithmetic: Arithmetic = "separate"
    widened: bool = False
    per_channel: bool = False
    narrowed: bool = False

    def of_tokens(self, tokens: slice) -> Rope:
        return self._replace(cos=self.cos[..., tokens, :, :], sin=self.sin[..., tokens, :, :])


def diffusers_rope(tables: Sequence[Tensor] | None, x: Tensor) -> Rope | None:
    """The rotation of diffusers' `apply_rotary_emb`, from cos and sin of [L, Dh]."""
    if tables is None:
        return None
    cos, sin = (t.to(x.device)[:, None] for t in tables)
    return Rope(cos, sin, widened=True, per_channel=True)


def complex_rope(z: Tensor | None) -> Rope | None:
    """The rotation by complex numbers of [L, P] or [B, L, P]."""
    if z is None:
        return None
    cos, sin = torch.view_as_real(z.resolve_conj()).unsqueeze(-3).unbind(-1)
    return Rope(cos, sin, arithmetic="complex")


def rotated(y: Normed, rope: Rope | None, heads: int = -1, out: Tensor | None = None) -> Tensor:
    """[B, L, H, Dh]. `y` has that shape for a norm of each head, and is [B, L, H * Dh] for one across `heads`."""
    across = y.x.ndim == 3
    if rope is None and out is not None:
        return out.copy_(y.x) if y.norm is None else norm_modulate_as(y.dtype, y.x, y.norm, out=out)
    if rope is None or y.dtype != y.x.dtype:
        y = Normed(y.modulated())
    x = y.x.unflatten(2, (heads, -1)) if across else y.x
    if rope is None:
        return x
    cos, sin, interleaved, arithmetic, widened, per_channel, narrowed = rope
    return general_rope(
        x, cos, sin, y.norm, out, interleaved=interleaved, across_heads=across,
        arithmetic=arithmetic, widened=widened, per_channel=per_channel, narrowed=narrowed,
    )  # fmt: skip


def concatenated(parts: Sequence[Normed], ropes: Sequence[Rope | None]) -> Tensor:
    """The tokens of all parts, each with its own rotation. They are written straight into the result."""
    tensors = [t for y in parts for t in (y.x, *((y.norm.weight, y.norm.bias) if y.norm else ()))]
    tensors += [t for rope in ropes if rope for t in rope[:2]]
    (batch, _, heads, size), lengths = parts[0].x.shape, [y.x.shape[1] for y in parts]
    if not are_plain(*tensors) or len({(y.dtype, len(y.x), y.x.shape[2:]) for y in parts}) > 1:
        return torch.cat([rotated(y, rope) for y, rope in zip(parts, ropes, strict=True)], 1)
    out = parts[0].x.new_empty((batch, sum(lengths), heads, size), dtype=parts[0].dtype)
    for y, rope, own in zip(parts, ropes, out.split_with_sizes(lengths, 1), strict=True):
        rotated(y, rope, out=own)
    return out


def concatenated_then_rotated(text: Normed, image: Normed, rope: Rope | None) -> Tensor:
    """`concatenated`, for one rotation over the text's tokens and then the image's."""
    boundary = text.x.shape[1]
    if rope is None or text.dtype != image.dtype or rope.cos.shape[-3] != boundary + image.x.shape[1]:
        return rotated(Normed(concatenated([text, image], [None, None])), rope)
    return concatenated([text, image], [rope.of_tokens(slice(boundary)), rope.of_tokens(slice(boundary, None))])


def cut(y: Normed, boundary: int) -> list[Normed]:
    """The tokens before and after a boundary. If the norm's bits depend on the row count, it is computed first."""
    batch, length, heads, size = y.x.shape
    if y.norm is not None and y.norm.kind == "rms_unfused":
        few = batch * heads * min(boundary, length - boundary) < MANY_ROWS
        y = Normed(y.modulated()) if few or size & (size - 1) else y
    return [Normed(part, y.norm) for part in y.x.tensor_split([boundary], 1)]


def repeated(x: Tensor, times: int) -> Tensor:
    """Each head of [B, L, H, Dh] so many times in a row. PyTorch's copy from an expanded tensor is not vectorised."""
    if times <= 1:
        return x
    if x.itemsize != 2 or not are_plain(x):
        return x.repeat_interleave(times, 2)
    x = x.unsqueeze(3).expand(-1, -1, -1, times, -1)
    return activation(None, x, out=x.new_empty(x.shape)).flatten(2, 3)


def helpers(self: Any) -> Any:
    """The Python module whose functions an attention's processor calls."""
    return home_of(type(self.processor), "__call__")


def attend(self: Any, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, **options: Any) -> Tensor:
    """[B, L, H * Dh], in q's dtype."""
    return dispatched(self, q, k, v, mask, **options).to(q.dtype)


def dispatched(self: Any, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, **options: Any) -> Tensor:
    """[B, L, H * Dh], from the `dispatch_attention_fn` that the processor would call."""
    processor = self.processor
    options = {"backend": processor._attention_backend, "parallel_config": processor._parallel_config} | options
    y: Tensor = helpers(self).dispatch_attention_fn(q, k, v, attn_mask=mask, **options)
    return y.flatten(2)


def projected(self: Any, y: Tensor) -> Tensor:
    """The output layer and its dropout."""
    result: Tensor = self.to_out[1](self.to_out[0](y))
    return result


DEFAULTS: dict[str, Any] = {"dropout_p": 0.0, "is_causal": False}  # most processors spell out these defaults
ADAPTER_KEYWORDS = ("ip_adapter_masks", "ip_hidden_states")
SHARED_ATTENTION = "diffusers.models.attention_processor.Attention"
