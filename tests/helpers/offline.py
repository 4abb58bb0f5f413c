"""Compile what a call would launch, for any GPU, with no GPU."""

import contextlib
import os
import re
import subprocess
import tempfile
from collections import Counter
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import triton
from machine_code import erased_roundings
from triton.backends.compiler import GPUTarget

import fusenorm
from fusenorm.dispatch import core
from fusenorm.ops.row import launch as row_launch
from fusenorm.runtime import device, launch
from fusenorm.runtime.launch import compile_variant

# In bytes. The launch shapes are chosen for Triton 3.6; with 3.9, a transposed tile spills up to four registers.
TOLERATED_SPILL = 0 if triton.__version__.startswith("3.6.") else 32
# The shared memory that one program may have, by compute capability.
SHARED_BYTES = {arch: 1024 * n for arch, n in {75: 64, 80: 163, 86: 99, 89: 99, 90: 227, 100: 227, 120: 99}.items()}
SELDOM = (86, 89, 100)  # their code is close to a neighbour's, so few of their cases run without --whole-matrix


@contextlib.contextmanager
def kernels_on_cpu():
    """CPU tensors take the kernel path, also on a machine with a GPU."""
    device.facts.cache_clear()
    try:
        with mock.patch.dict(os.environ, TRITON_INTERPRET="1"):
            yield
    finally:
        device.facts.cache_clear()


def launches_of(function, arch=90, /, only_kernels=True, **arguments):
    """Each `Launch` behind a call on CPU tensors. Nothing is launched."""
    found, interpreted = [], device.Facts(interpreted=True, packed_bf16=arch != 75)
    with (
        kernels_on_cpu(),
        mock.patch.object(core, "_plans", {}),
        mock.patch.object(launch, "_interpreter", lambda each, slots: lambda addresses: found.append(each)),
        mock.patch.object(row_launch, "facts", lambda _: interpreted),
        mock.patch("torch.cuda.is_available", lambda: False),
        fusenorm.trace() as calls,
    ):
        function(**arguments)
    assert not only_kernels or {call.path for call in calls} == {"kernel"}
    return found


class Code(NamedTuple):
    spilled_bytes: int
    loads: Counter  # of global memory, by bytes per thread
    stores: Counter
    uses_fp64: bool
    flushes_subnormals: bool
    shared_bytes: int
    erased_roundings: list


def examine(arch, variant):
    compiled = compile_variant(variant, GPUTarget("cuda", arch, 32))
    usage, ptx = dict(re.findall(r"(STACK|LOCAL):(\d+)", _dump(compiled, "resource-usage"))), compiled.asm["ptx"]
    loads, stores = (_ptx_accesses(ptx, instruction) for instruction in ("ld", "st"))
    # The disassembler takes 0.4 s to start. It is asked only whether narrow accesses are dead code.
    if variant.kernel.name != "weight_norm" and {*loads, *stores} != {16}:
        sass = _dump(compiled, "sass")
        loads, stores = (_sass_accesses(sass, instruction) for instruction in ("LDG(?:STS)?", "STG"))
    flushes = re.search(r"(?<!rsqrt\.approx)\.ftz", ptx) is not None  # rsqrt's argument is scaled first
    spilled = int(usage["STACK"]) + int(usage["LOCAL"])
    erased = erased_roundings(ptx, compiled.asm["cubin"])
    return Code(spilled, loads, stores, ".f64" in ptx, flushes, compiled.metadata.shared, erased)


def _dump(compiled, what):
    with tempfile.TemporaryDirectory() as folder:
        (file := Path(folder, "kernel.cubin")).write_bytes(compiled.asm["cubin"])
        command = [triton.knobs.nvidia.cuobjdump.path, f"--dump-{what}", file]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def _ptx_accesses(ptx, instruction):
    found = re.findall(rf"\b{instruction}\.global\S*?(?:\.v(\d))?\.[a-z](\d+)\s", ptx)
    copies = re.findall(r"cp\.async\.c[ag]\.shared\.global.*\], (\w+)", ptx) if instruction == "ld" else []
    return Counter([int(count or 1) * int(bits) // 8 for count, bits in found] + [int(size, 0) for size in copies])


def _sass_accesses(sass, instruction):
    found = (re.search(r"\.[US]?(\d+)", options) for options in re.findall(rf" {instruction}(\.\S+)", sass))
    return Counter(int(bits[1]) // 8 if bits else 4 for bits in found)


def amd_code(arch, variant):
    """Triton's IR and the bytes of the binary."""
    compiled = compile_variant(variant, GPUTarget("hip", arch, 64))
    return compiled.asm["ttir"], len(compiled.asm["hsaco"])


def ptx(arch, variant):
    return compile_variant(variant, GPUTarget("cuda", arch, 32)).asm["ptx"]
