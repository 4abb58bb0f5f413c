"""Triton's own compiler and C launcher, with no GPU: a mock of CUDA's driver library records what would be launched."""

import contextlib
import ctypes
import functools
import re
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import pytest
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia import driver as nvidia

from fusenorm.runtime import device, launch

mocks_the_driver = pytest.mark.skipif(
    torch.cuda.is_available() or not shutil.which("cc"), reason="builds a mock of the GPU's driver"
)
FUNCTION, STREAM = 0xF00D, 0x57EA
_LAUNCH = """
void (*on_launch)(void *, void *, void **);
int cuLaunchKernelEx(void *config, void *function, void **parameters, void **extra) {
    on_launch(config, function, parameters);
    return 0;
}
"""
_Extents = ctypes.c_uint * 3
_PARAMETERS = {"u32": ctypes.c_int32, "u64": ctypes.c_int64, "f32": ctypes.c_float, "align": ctypes.c_int8}


class Config(ctypes.Structure):
    """The start of CUlaunchConfig."""

    _fields_ = (("grid", _Extents), ("block", _Extents), ("shared", ctypes.c_uint), ("stream", ctypes.c_void_p))


class Launched(NamedTuple):
    direct: bool
    grid: tuple
    block: tuple
    stream: int
    function: int
    parameters: list  # read with the types that the kernel's PTX declares


@functools.cache
def _library(folder):
    """Every other function that Triton names does nothing, and succeeds."""
    sources = "".join(path.read_text() for path in Path(nvidia.__file__).parent.glob("driver.*"))
    names = set(re.findall(r"\b(cu[A-Z]\w+)\(", sources)) - {"cuLaunchKernelEx"}
    stubs = "".join(f"int {name}{version}(void) {{ return 0; }}\n" for name in names for version in ("", "_v2"))
    command = ["cc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-o", f"{folder}/libcuda.so.1", "-x", "c", "-"]
    subprocess.run(command, input=stubs + _LAUNCH, text=True, check=True)
    library = ctypes.CDLL(f"{folder}/libcuda.so.1", ctypes.RTLD_GLOBAL)

    triton.knobs.nvidia.libcuda_path = folder
    driver = nvidia.CudaDriver()
    driver.get_current_device, driver.get_current_stream = lambda: 0, lambda index: STREAM
    driver.get_current_target = lambda: GPUTarget("cuda", 90, 32)
    driver.utils.get_device_properties = lambda index: {"max_shared_mem": 227 * 1024}
    driver.utils.load_binary = lambda *args: (1, FUNCTION, 0, 0, 1024)
    triton.runtime.driver.set_active(driver)
    return library


_folder = functools.cache(tempfile.TemporaryDirectory)


def launched(each, addresses, change=contextlib.nullcontext):
    """What the driver gets for a `Launch`, given the address for each slot, while `change` alters Triton."""
    library, gpu, seen = _library(_folder().name), torch.device("cuda", 0), []

    @ctypes.CFUNCTYPE(None, ctypes.POINTER(Config), ctypes.c_void_p, ctypes.POINTER(ctypes.c_void_p))
    def on_launch(config, function, parameters):
        compiled, config = launch.compiled_for(each, gpu), config.contents
        types = re.findall(r"\.param \.(\w+)", re.search(r"\.entry \w+\((.*?)\)", compiled.asm["ptx"], re.DOTALL)[1])
        values = [_PARAMETERS[name].from_address(parameters[i]).value for i, name in enumerate(types)]
        seen.append(
            Launched(compiled.fusenorm_direct, (*config.grid,), (*config.block,), config.stream, function, values)
        )

    ctypes.c_void_p.in_dll(library, "on_launch").value = ctypes.cast(on_launch, ctypes.c_void_p).value
    on_a_gpu = {"facts": lambda _: device.Facts(), "made_current": contextlib.nullcontext, "_compiled": {}}
    with mock.patch.multiple(launch, **on_a_gpu, current_device=lambda: 0, current_stream=lambda _: STREAM), change():
        launch.launcher_of(each, gpu, list(addresses))(list(addresses.values()))
    return seen
