"""Telling a user whose GPU can run no kernel why, and what to install.

Nothing here starts the GPU's driver, so a process can still fork after `patch`.
"""

from __future__ import annotations

import functools
import os
import shutil
import sys
import sysconfig
import warnings
from pathlib import Path

import torch

from .device import NO_TRITON, triton_failure

_WITH_TRITON_3_6 = ("2.10.", "2.11.")  # releases of PyTorch


@functools.cache
def warn_if_gpu_unused() -> None:
    """Once in a process."""
    if advice := why_gpu_unused():
        warnings.warn(f"fusenorm: {advice}", stacklevel=3)


def why_gpu_unused() -> str | None:
    """The cause and the cure. None if kernels can run, or if there is no GPU."""
    found = _obstacle()
    return found and f"No kernel can run on this GPU, so nothing will be faster. {found[0]}. {found[1]}."


def _obstacle() -> tuple[str, str] | None:
    interpreted, accelerator = os.environ.get("TRITON_INTERPRET") == "1", torch.accelerator.current_accelerator()
    if accelerator is None:
        if interpreted or not shutil.which("nvidia-smi"):  # which NVIDIA's driver installs
            return None
        return "This PyTorch is a build for CPUs", "Install one for CUDA: https://pytorch.org/get-started/locally"
    if not torch.get_device_module(accelerator).device_count():
        return None
    if accelerator.type == "mps":
        return "Triton has no back end for Apple's GPUs", "The model works as it did, and fusenorm can be left out"
    if interpreted:
        return "TRITON_INTERPRET is set", "Unset it"
    nvidia = accelerator.type == "cuda" and torch.version.hip is None
    if failure := triton_failure():
        return failure.rstrip("."), _triton_cure(failure, nvidia)
    return _missing_build_tool() if nvidia else None


def _triton_cure(failure: str, nvidia: bool) -> str:
    if not (nvidia and sys.platform == "win32"):
        return "Install the release of Triton that this PyTorch was built with. On Linux, reinstalling PyTorch does so"
    known = torch.__version__.startswith(_WITH_TRITON_3_6)
    command = f'{sys.executable} -m pip install "triton-windows{"==3.6.*" * known}"'
    command += "" if known else ", in the release that its page lists for this PyTorch"
    if failure == NO_TRITON:
        return f"PyTorch brings none on Windows. Run {command}"
    return f"It needs Microsoft's Visual C++ Redistributable. If that is there, uninstall Triton and run {command}"


def _missing_build_tool() -> tuple[str, str] | None:
    """Triton builds its launchers as C extensions. triton-windows brings a compiler for them."""
    windows = sys.platform == "win32"
    if not (windows or os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")):
        return "Triton needs a C compiler", "Install gcc or clang, or name a compiler in CC"
    folders = sysconfig.get_path("include"), sysconfig.get_config_var("INCLUDEPY")
    if any(folder and Path(folder, "Python.h").is_file() for folder in folders):
        return None
    embedded = f"Copy the folders include and libs from a full install of this Python version into {sys.base_prefix}"
    return "Triton needs Python's headers", embedded if windows else "Install them, as with apt install python3-dev"
