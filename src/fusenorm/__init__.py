"""Fused norms, modulation and RoPE with the same bits as eager PyTorch."""

from . import nn
from .dispatch.exactness import configure
from .entry import compile, patch, unpatch
from .norm import Norm
from .ops import add_norm_modulate, channel_norm, gated_add, group_norm, norm_modulate, norm_rope, weight_norm
from .runtime.trace import trace
from .sites.report import Report
from .verification import verify

__version__ = "0.2.0"
__all__ = [
    "Norm",
    "Report",
    "add_norm_modulate",
    "channel_norm",
    "compile",
    "configure",
    "gated_add",
    "group_norm",
    "nn",
    "norm_modulate",
    "norm_rope",
    "patch",
    "trace",
    "unpatch",
    "verify",
    "weight_norm",
]
