"""The process's settings that choose PyTorch's kernels. Dynamo guards on few of them, and a CUDA graph on none."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import starmap
from typing import Any, NamedTuple

import torch
from torch.backends import cuda, cudnn, mha, mkldnn

from ..ops.convolution.operands import cudnn_settings


class _Setting(NamedTuple):
    read: Callable[[], Any]
    write: Callable[[Any], Any]


def _flags(owner: Any, *names: str) -> list[_Setting]:
    return [_Setting(partial(getattr, owner, name), partial(setattr, owner, name)) for name in names]


def _of_cublas(name: str) -> _Setting:
    """The public names leave out split-K."""
    read, write = (getattr(torch._C, f"_{verb}_cublas_{name}") for verb in ("get", "set"))
    return _Setting(read, lambda value: write(*value) if isinstance(value, tuple) else write(value))


def _set_priorities(order: tuple[int, ...]) -> None:
    torch._C._set_sdp_priority_order(list(order))


_PRIORITIES = getattr(torch._C, "_get_sdp_priority_order", list)
_ORDER = _Setting(lambda: tuple(_PRIORITIES()), _set_priorities)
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
    _of_cublas("allow_fp16_accumulation"),
    _of_cublas("allow_fp16_reduced_precision_reduction"),
    _of_cublas("allow_bf16_reduced_precision_reduction"),
)
_REPLAY_READERS: tuple[Callable[[], Any], ...] = (
    *[setting.read for setting in _OF_PRODUCTS],
    lambda: torch._C._get_fp32_precision_getter("cuda", "matmul"),
    lambda: torch._C._get_fp32_precision_getter("cuda", "rnn"),
    torch._C._get_blas_preferred_backend,
    torch._C._get_linalg_preferred_backend,
)
_CALL_READERS: tuple[Callable[[], Any], ...] = (
    *[read for read in _READERS if read is not _PRIORITIES],
    _ORDER.read,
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


def differ_only_in_order(one: Sequence[Any], other: Sequence[Any]) -> bool:
    """Of the attention's back ends, which a process's first attention changes. Both are `kernel_settings`."""
    return all(a == b for read, a, b in zip(_READERS, one, other, strict=True) if read is not _PRIORITIES)


def replay_settings() -> list[Any]:
    """Those that ATen reads on each call of a compiled graph, and that only a CUDA graph fixes."""
    return [read() for read in _REPLAY_READERS]


def call_settings() -> list[Any]:
    """All that a whole call's kernels depend on."""
    return [read() for read in _CALL_READERS]


_OF_COMPILING = (
    *starmap(_Setting, _ATTENTION.items()),
    _ORDER,
    _Setting(mha.get_fastpath_enabled, mha.set_fastpath_enabled),
    _Setting(
        lambda: (torch.are_deterministic_algorithms_enabled(), torch.is_deterministic_algorithms_warn_only_enabled()),
        lambda setting: torch.use_deterministic_algorithms(setting[0], warn_only=setting[1]),
    ),
    *_flags(cudnn, "enabled", "benchmark", "deterministic"),
    *_flags(mkldnn, "enabled"),
)
_OF_RUNNING = (
    *_OF_COMPILING,
    *_OF_PRODUCTS,
    *_flags(cuda.matmul, "fp32_precision"),
    *_flags(getattr(cudnn, "conv"), "fp32_precision"),  # noqa: B009
)


def running_settings() -> list[Any]:
    """Those that a program may change around a forward alone."""
    return [setting.read() for setting in _OF_RUNNING]


@contextlib.contextmanager
def running_with(values: Sequence[Any]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for (read, write), value in zip(_OF_RUNNING, values, strict=True):
            if (before := read()) != value:
                write(value)
                stack.callback(write, before)
        yield


class Snapshot(NamedTuple):
    """Those that tracing and compiling read, as another process can take them on."""

    grad_enabled: bool
    inference_mode: bool
    default_dtype: torch.dtype
    autocast: tuple[tuple[str, torch.dtype], ...]
    kernels: tuple[Any, ...]
    threads: int


def snapshot() -> Snapshot:
    return Snapshot(
        torch.is_grad_enabled(),
        torch.is_inference_mode_enabled(),
        torch.get_default_dtype(),
        tuple((on, torch.get_autocast_dtype(on)) for on in ("cpu", "cuda", "xpu") if torch.is_autocast_enabled(on)),
        tuple(setting.read() for setting in _OF_COMPILING),
        torch.get_num_threads(),
    )


@contextlib.contextmanager
def restored(settings: Snapshot) -> Iterator[None]:
    """For a worker. What is not a mode of its thread stays set."""
    torch.set_default_dtype(settings.default_dtype)
    if torch.cuda.is_available():
        _choose_an_attention()
    for (read, write), value in zip(_OF_COMPILING, settings.kernels, strict=True):
        if read() != value:
            write(value)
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
