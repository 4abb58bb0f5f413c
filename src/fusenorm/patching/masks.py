"""The square mask of an attention among the tokens that are not padding.

PyTorch's attention turns a boolean mask into an additive one. For a video, each is larger than q, k and v together, so
the additive one is made directly where PyTorch's attention is sure to get it. The private names that this takes are
used here alone. Where one is missing, the mask is boolean.
"""

from __future__ import annotations

import sys
from types import BuiltinFunctionType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..eager.equality import same_bits
from ..runtime.device import capturing
from ..runtime.dynamo import autocasts
from .heads import helpers
from .streams import are_plain

# What PyTorch adds where a boolean mask is False. Some releases use the second for cuDNN. A row of padding, in which
# every entry is masked, tells them apart.
_FILLS = (-torch.inf, -65504.0)
_TRIAL_TOKENS = 128

_fills: dict[tuple[Any, ...], float | None] = {}


def among(self: Any, last: Tensor, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """[B, 1, L, L] for this attention module. `last` is [B, T], and says which of the last T tokens are kept."""
    first = q.shape[1] - last.shape[1]
    kept = F.pad(last, (first, 0), value=True).bool()
    try:
        direct = are_plain(q, k, v, kept) and not autocasts(q.device.type) and _calls_pytorch(self)
        fill = _fill_for(q, k, v, kept[:, None]) if direct else None
    except (AttributeError, KeyError, RuntimeError):  # the attention itself reports operands that do not fit
        fill = None
    return (_boolean(kept) if fill is None else _additive(kept, max(first, 0), fill, q))[:, None]


def _boolean(kept: Tensor) -> Tensor:
    return kept[:, :, None] & kept[:, None]


def _additive(kept: Tensor, first: int, fill: float, q: Tensor) -> Tensor:
    """The `first` tokens are all kept. So most of the mask is zeros, which are quicker to write than a broadcast."""
    mask, row = q.new_zeros((*kept.shape, kept.shape[1])), q.new_full(kept.shape, fill).masked_fill_(kept, 0)[:, None]
    mask[:, :first, first:] = row[..., first:]
    mask[:, first:].copy_(row).masked_fill_(~kept[:, first:, None], fill)
    return mask


def _calls_pytorch(self: Any) -> bool:
    """Whether the mask would go to PyTorch's own attention as it is."""
    upstream, processor = sys.modules["diffusers.models.attention_dispatch"], self.processor
    backend = processor._attention_backend or upstream._AttentionBackendRegistry.get_active_backend()[0]
    own = helpers(self).dispatch_attention_fn is upstream.dispatch_attention_fn
    own = own and type(F.scaled_dot_product_attention) is BuiltinFunctionType
    return bool(own and backend == "native" and processor._parallel_config is None)


def _fill_for(q: Tensor, k: Tensor, v: Tensor, columns: Tensor) -> float | None:
    """The fill of the kernel that PyTorch picks for these, or None if that cannot be told."""
    q, k, v = (t.transpose(1, 2) for t in (q, k, v))
    mask = columns[:, None].expand(-1, -1, q.shape[2], -1)
    kernel = torch._fused_sdp_choice(q, k, v, mask)
    if kernel != torch._fused_sdp_choice(q, k, v, q.new_empty(columns.shape)[:, None].expand(mask.shape)):
        return None
    if (key := (kernel, q.device, q.dtype, q.shape[3])) not in _fills and not capturing(q.device):
        _fills[key] = _tried(kernel, q)
    return _fills.get(key)


def _tried(kernel: int, like: Tensor) -> float | None:
    """The fill with which a small call gives the bits that it gives with a boolean mask."""
    x = torch.arange(_TRIAL_TOKENS * like.shape[3], device=like.device).sin().to(like.dtype)
    x, kept = x.view(1, 1, _TRIAL_TOKENS, -1), torch.arange(_TRIAL_TOKENS, device=like.device)[None] > 2
    masks = [mask[:, None] for mask in (_boolean(kept), *(_additive(kept, 0, fill, x) for fill in _FILLS))]
    if any(torch._fused_sdp_choice(x, x, x, mask) != kernel for mask in masks):
        return None
    want, *results = (F.scaled_dot_product_attention(x, x, x, mask) for mask in masks)
    return next((fill for fill, got in zip(_FILLS, results, strict=True) if same_bits(got, want)), None)
