"""The versions and the device that a report or a benchmark's results come from."""

from __future__ import annotations

import importlib.metadata
import platform

import torch

from .. import __version__


def environment() -> dict[str, str]:
    found = {"fusenorm": __version__, "python": platform.python_version(), "torch": str(torch.__version__)}
    found |= {"triton": _version("triton", "triton-windows"), "diffusers": _version("diffusers")}
    if not torch.cuda.is_available():
        return found | {"device": "no CUDA GPU"}
    major, minor = torch.cuda.get_device_capability()
    return found | {"device": f"{torch.cuda.get_device_name()}, compute capability {major}.{minor}"}


def _version(*names: str) -> str:
    """That of the first of these distributions that is installed."""
    return next(
        (found.version for name in names for found in importlib.metadata.distributions(name=name)), "not installed"
    )
