"""The one place for questions about hardware."""

from __future__ import annotations

import functools
import importlib
import os
from contextlib import AbstractContextManager
from contextvars import ContextVar
from dataclasses import dataclass

import torch

DTYPES = (torch.bfloat16, torch.float16, torch.float32)
NO_TRITON = "Triton is not installed"
_TESTED = {((9, 0), "3.6")}  # the compute capabilities and releases of Triton with which the GPU tests have passed

# Bytes of weights that a program has filled the GPU with, and that it drops on demand.
evictable: ContextVar[int] = ContextVar("fusenorm_evictable", default=0)


@dataclass(frozen=True)
class Facts:
    no_kernels: str | None = None  # why no Triton kernel can run here
    unknown_order: str | None = None  # why PyTorch's summation orders are not known here
    interpreted: bool = False
    packed_bf16: bool = True  # it has bf16x2 instructions, which Turing lacks
    untested: bool = False  # the tests have not run on this GPU with this Triton, so each kernel must prove itself


@functools.cache
def facts(device: torch.device) -> Facts:
    interpreted = os.environ.get("TRITON_INTERPRET") == "1"
    if not (device.type == "cpu" if interpreted else _may_have_triton(device.type)):
        return Facts(no_kernels=f"the tensors are on {device.type}" + (" under TRITON_INTERPRET" * interpreted))
    if failure := triton_failure():
        return Facts(no_kernels=failure)
    if interpreted:
        return Facts(interpreted=True)
    if device.type != "cuda" or torch.version.hip is not None:
        where = "AMD GPUs" if device.type == "cuda" else device.type
        return Facts(unknown_order=f"PyTorch's summation order on {where} is not known", untested=True)
    capability = torch.cuda.get_device_capability(device)
    release = ".".join(importlib.import_module("triton").__version__.split(".")[:2])
    return Facts(packed_bf16=capability >= (8, 0), untested=(capability, release) not in _TESTED)


def triton_failure() -> str | None:
    """Why Triton cannot be imported, if it cannot."""
    try:
        return None if importlib.import_module("triton").__version__ else NO_TRITON
    except Exception as error:
        absent = isinstance(error, ModuleNotFoundError) and error.name == "triton"
        return NO_TRITON if absent else f"Triton cannot be imported: {error}"


def _may_have_triton(kind: str) -> bool:
    """CUDA and ROCm may. So may another accelerator that this PyTorch was built for, which brings its own back end."""
    accelerator = torch.accelerator.current_accelerator()
    return kind == "cuda" or (kind != "mps" and accelerator is not None and kind == accelerator.type)


def has_fp8(device: torch.device) -> bool:
    """Whether the GPU converts to e4m3 itself, as Ada and its successors do."""
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 9)


def is_tested_hopper(device: torch.device) -> bool:
    """Whether it is a Hopper, with a release of Triton that the GPU tests have passed on."""
    if device.type != "cuda" or facts(device).no_kernels or facts(device).untested:
        return False
    return torch.cuda.get_device_capability(device) == (9, 0)


def made_current(device: torch.device) -> AbstractContextManager[object]:
    return torch.accelerator.device_index(device.index)


@functools.cache
def identity(device: torch.device) -> str:
    """The GPU's name and Triton's version, which launch shapes are tuned for."""
    name = "interpreter" if device.type == "cpu" else torch.get_device_module(device).get_device_name(device)
    return f"{name}, Triton {importlib.import_module('triton').__version__}"


def processors(device: torch.device) -> int:
    """How many multiprocessors the GPU has."""
    return int(_property(device, "multi_processor_count", 1 if device.type == "cpu" else 64))


def resident_threads(device: torch.device) -> int:
    """How many threads one multiprocessor can hold."""
    return _property(device, "max_threads_per_multi_processor", 2048)


def shared_memory(device: torch.device) -> int:
    """The bytes that one program may use."""
    return int(_property(device, "shared_memory_per_block_optin", 48 * 1024))


def _property(device: torch.device, name: str, default: int) -> int:
    return getattr(torch.cuda.get_device_properties(device), name, default) if device.type == "cuda" else default


def has_room(device: torch.device, size: int) -> bool:
    """Whether this many more bytes can be allocated, within any limit that the process has set itself."""
    if device.type != "cuda":
        return True
    free, total = torch.cuda.mem_get_info(device)
    most = free + torch.cuda.memory_reserved(device) + evictable.get()
    limit = min(most, total * torch.cuda.get_per_process_memory_fraction(device))
    return torch.cuda.memory_allocated(device) + size <= limit


def capturing(device: torch.device) -> bool:
    """Whether the device's current stream is recording a CUDA graph."""
    if device.type != "cuda":
        return False
    if torch.cuda.current_device() == device.index:  # entering the device costs several times as much as the question
        return torch.cuda.is_current_stream_capturing()
    with torch.cuda.device(device):
        return torch.cuda.is_current_stream_capturing()
