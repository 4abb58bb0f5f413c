"""The process's settings that choose PyTorch's kernels. Dynamo guards on few of them, and a CUDA graph on none."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch.backends import cuda, cudnn, mha, mkldnn

from ..ops.convolution.operands import cudnn_settings

_PRIORITIES = getattr(torch._C, "_get_sdp_priority_order", list)
_ATTENTION: dict[Callable[[], bool], Callable[[bool], Any]] = {
    cuda.flash_sdp_enabled: cuda.enable_flash_sdp,
    cuda.mem_efficient_sdp_enabled: cuda.enable_mem_efficient_sdp,
    cuda.math_sdp_enabled: cuda.enable_math_sdp,
    cuda.cudnn_sdp_enabled: cuda.enable_cudnn_sdp,
    cuda.fp16_bf16_reduction_math_sdp_allowed: cuda.allow_fp16_bf16_reduction_math_sdp,
}
_READERS: tuple[Callable[[], Any], ...] = (
    *_ATTENTION,
    _PRIORITIES,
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
_CALL_READERS: tuple[Callable[[], Any], ...] = (
    *[read for read in _READERS if read is not _PRIORITIES],
    lambda: tuple(_PRIORITIES()),
    *_REPLAY_READERS,
    torch.is_grad_enabled,
    torch.is_inference_mode_enabled,
    lambda: torch.is_autocast_enabled("cuda") and (torch.get_autocast_dtype("cuda"), torch.is_autocast_cache_enabled()),
    torch.get_default_dtype,
    torch._C._len_torch_function_stack,  # for the default device
)


def kernel_settings() -> list[Any]:
    """Those that compiling fixes: the attention's back end, and each convolution's layout."""
    return [read() for read in _READERS]


def replay_settings() -> list[Any]:
    """Those that ATen reads on each call of a compiled graph, and that only a CUDA graph fixes."""
    return [read() for read in _REPLAY_READERS]


def call_settings() -> list[Any]:
    """All that a whole call's kernels depend on."""
    return [read() for read in _CALL_READERS]


class Snapshot(NamedTuple):
    """Those that tracing and compiling read, as another process can take them on."""

    grad_enabled: bool
    inference_mode: bool
    default_dtype: torch.dtype
    autocast: tuple[tuple[str, torch.dtype], ...]
    attention: tuple[bool, ...]
    attention_order: tuple[int, ...]
    fast_path: bool
    deterministic: tuple[bool, bool]
    flags: tuple[Any, ...]
    threads: int


_FLAGS: tuple[tuple[Any, str], ...] = (
    (cudnn, "enabled"), (cudnn, "benchmark"), (cudnn, "deterministic"), (mkldnn, "enabled"),
)  # fmt: skip


def snapshot() -> Snapshot:
    return Snapshot(
        torch.is_grad_enabled(),
        torch.is_inference_mode_enabled(),
        torch.get_default_dtype(),
        tuple((on, torch.get_autocast_dtype(on)) for on in ("cpu", "cuda", "xpu") if torch.is_autocast_enabled(on)),
        tuple(read() for read in _ATTENTION),
        tuple(_PRIORITIES()),
        mha.get_fastpath_enabled(),
        (torch.are_deterministic_algorithms_enabled(), torch.is_deterministic_algorithms_warn_only_enabled()),
        tuple(getattr(owner, name) for owner, name in _FLAGS),
        torch.get_num_threads(),
    )


@contextlib.contextmanager
def restored(settings: Snapshot) -> Iterator[None]:
    """For a worker. What is not a mode of its thread stays set."""
    torch.set_default_dtype(settings.default_dtype)
    for write, setting in zip(_ATTENTION.values(), settings.attention, strict=True):
        write(setting)
    if torch.cuda.is_available() and settings.attention_order:
        _choose_an_attention()
        torch._C._set_sdp_priority_order(list(settings.attention_order))
    mha.set_fastpath_enabled(settings.fast_path)
    torch.use_deterministic_algorithms(settings.deterministic[0], warn_only=settings.deterministic[1])
    for (owner, name), setting in zip(_FLAGS, settings.flags, strict=True):
        setattr(owner, name, setting)
    torch.set_num_threads(settings.threads)
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.inference_mode(settings.inference_mode))
        stack.enter_context(torch.set_grad_enabled(settings.grad_enabled))
        for on, dtype in settings.autocast:
            stack.enter_context(torch.autocast(on, dtype))
        yield


def _choose_an_attention() -> None:
    """A process's first choice sets the order of the back ends, and would overwrite the one that is restored."""
    from torch._subclasses import FakeTensorMode

    with contextlib.suppress(RuntimeError), FakeTensorMode():
        x = torch.empty(1, 1, 8, 8, dtype=torch.float16, device="cuda")
        torch.nn.functional.scaled_dot_product_attention(x, x, x)
