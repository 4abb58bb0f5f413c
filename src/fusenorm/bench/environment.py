"""The versions and the device that a report or a benchmark's results come from."""

from __future__ import annotations

import importlib.metadata
import platform

import torch

from .. import __version__


def environment() -> dict[str, str]:
    found = {"fusenorm": __version__, "python": platform.python_version(), "torch": str(torch.__version__)}
    for package in ("triton", "diffusers"):
        try:
            found[package] = importlib.metadata.version(package)
        except importlib.metadata.PackageNotFoundError:
            found[package] = "not installed"
    if not torch.cuda.is_available():
        return found | {"device": "no CUDA GPU"}
    major, minor = torch.cuda.get_device_capability()
    return found | {"device": f"{torch.cuda.get_device_name()}, compute capability {major}.{minor}"}
