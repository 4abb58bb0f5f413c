"""FlashInfer-Bench's `fused_add_rmsnorm_h7168`."""

from __future__ import annotations

import torch
from torch import Tensor

from ..norm import Norm
from ..ops.row.functions import norm_of_sum

__all__ = ["run"]


def run(hidden_states: Tensor, residual: Tensor, weight: Tensor) -> Tensor:
    """The RMSNorm of hidden_states + residual, times weight, computed in fp32 from bf16 and rounded once to bf16.

    The inputs are [B, H], [B, H] and [H]. Those on a CPU go to the GPU if there is one, and the result comes back on
    hidden_states' device.
    """
    given = {"hidden_states": hidden_states, "residual": residual, "weight": weight}
    for name, t in given.items():
        if not isinstance(t, Tensor):
            raise TypeError(f"run: {name} must be a tensor, not {type(t).__name__}")
    shape = hidden_states.shape
    for name, wanted in (("residual", shape), ("weight", shape[-1:])):
        if given[name].shape != wanted:
            raise ValueError(
                f"run: {name} has shape {list(given[name].shape)}, "
                f"but hidden_states of shape {list(shape)} needs {list(wanted)}"
            )
    devices = [t.device for t in given.values() if not t.is_cpu]
    device = devices[0] if devices else torch.device("cuda" if torch.cuda.is_available() else "cpu")
    x, added, w = (t.to(device, torch.bfloat16) for t in given.values())
    return norm_of_sum(x, added, Norm("rms_unfused", w, eps=1e-6)).to(hidden_states.device)
