"""The one place for questions about hardware."""

from __future__ import annotations

import functools
import importlib.util
import os
from dataclasses import dataclass

import torch

DTYPES = (torch.bfloat16, torch.float16, torch.float32)


@dataclass(frozen=True)
class Facts:
    no_kernels: str | None = None  # why no Triton kernel can run here
    unknown_order: str | None = None  # why PyTorch's summation orders are not known here
    interpreted: bool = False
    packed_bf16: bool = True  # it computes on two bf16 values in one register, which Turing cannot


@functools.cache
def facts(device: torch.device) -> Facts:
    interpreted = os.environ.get("TRITON_INTERPRET") == "1"
    if device.type != ("cpu" if interpreted else "cuda"):
        return Facts(no_kernels=f"the tensors are on {device.type}" + (" under TRITON_INTERPRET" * interpreted))
    if importlib.util.find_spec("triton") is None:
        return Facts(no_kernels="Triton is not installed")
    if interpreted:
        return Facts(interpreted=True)
    if torch.version.hip is not None:
        return Facts(unknown_order="PyTorch's summation order on AMD GPUs is not known")
    return Facts(packed_bf16=torch.cuda.get_device_capability(device) >= (8, 0))


def capturing(device: torch.device) -> bool:
    """Whether the device's current stream is recording a CUDA graph."""
    if device.type != "cuda":
        return False
    with torch.cuda.device(device):
        return torch.cuda.is_current_stream_capturing()
