"""The process's settings that choose PyTorch's kernels, and that Dynamo does not guard on."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.backends import cuda, mha, mkldnn

from ...ops.convolution.operands import cudnn_settings

_READERS: tuple[Callable[[], Any], ...] = (
    cuda.flash_sdp_enabled,
    cuda.mem_efficient_sdp_enabled,
    cuda.math_sdp_enabled,
    cuda.cudnn_sdp_enabled,
    cuda.fp16_bf16_reduction_math_sdp_allowed,
    getattr(torch._C, "_get_sdp_priority_order", list),
    mha.get_fastpath_enabled,
    cudnn_settings,
    lambda: mkldnn.enabled,
)
_OF_PRODUCTS = (
    "allow_fp16_accumulation", "allow_fp16_reduced_precision_reduction", "allow_bf16_reduced_precision_reduction",
)  # fmt: skip
_REPLAY_READERS: tuple[Callable[[], Any], ...] = (
    *[getattr(torch._C, f"_get_cublas_{name}") for name in _OF_PRODUCTS],  # the public ones leave out split-K
    lambda: torch._C._get_fp32_precision_getter("cuda", "matmul"),
    lambda: torch._C._get_fp32_precision_getter("cuda", "rnn"),
    torch._C._get_blas_preferred_backend,
    torch._C._get_linalg_preferred_backend,
)


def kernel_settings() -> list[Any]:
    """Those that compiling fixes: the attention's back end, and each convolution's layout."""
    return [read() for read in _READERS]


def replay_settings() -> list[Any]:
    """Those that ATen reads on each call of a compiled graph, and that only a CUDA graph fixes."""
    return [read() for read in _REPLAY_READERS]
