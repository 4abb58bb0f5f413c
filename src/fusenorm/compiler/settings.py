"""The process's settings that choose PyTorch's kernels, and that Dynamo does not guard on.

Compiling fixes the attention's back end and each convolution's layout, and a CUDA graph fixes every kernel.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.backends import cuda, mha

from ..patching.deferred.convolution import cudnn_settings

_READERS: tuple[Callable[[], Any], ...] = (
    cuda.flash_sdp_enabled,
    cuda.mem_efficient_sdp_enabled,
    cuda.math_sdp_enabled,
    cuda.cudnn_sdp_enabled,
    cuda.fp16_bf16_reduction_math_sdp_allowed,
    getattr(torch._C, "_get_sdp_priority_order", list),
    mha.get_fastpath_enabled,
    cudnn_settings,
)


def kernel_settings() -> list[Any]:
    return [read() for read in _READERS]
