"""Compile what a call would launch, for any GPU, with no GPU."""

import re
import subprocess
import tempfile
from collections import Counter
from typing import NamedTuple
from unittest import mock

import triton
from triton.backends.compiler import GPUTarget

import fusenorm
from fusenorm.ops import rope, row, row_plan
from fusenorm.runtime import layout
from fusenorm.runtime.device import Facts
from fusenorm.runtime.launch import compile_variant


def launch_of(op, arch=90, /, **arguments):
    """The `Launch` behind a call of a public operation on the kernel path."""

    def describe(operation, options, tensors):
        options, operands = operation.options(*options), operation.operands(*tensors)
        checked = operation.check(options, operands)
        return rope.describe(options, operands) if op == "norm_rope" else row_plan.describe(options, operands, checked)

    with (
        mock.patch.object(row, "dispatch", describe),
        mock.patch.object(rope, "dispatch", describe),
        mock.patch.object(layout, "facts", lambda _: Facts(packed_bf16=arch >= 80)),
    ):
        return getattr(fusenorm, op)(**arguments)[0]


class Code(NamedTuple):
    spilled_bytes: int
    loads: Counter  # of global memory, by bytes per thread
    stores: Counter
    uses_fp64: bool
    flushes_subnormals: bool


def examine(arch, variant):
    compiled = compile_variant(variant, GPUTarget("cuda", arch, 32))
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", "--dump-sass", file.name]
        dump = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    usage, ptx = dict(re.findall(r"(STACK|LOCAL):(\d+)", dump)), compiled.asm["ptx"]

    def accesses(instruction):
        found = (re.search(r"\.[US]?(\d+)", options) for options in re.findall(rf" {instruction}(\.\S+)", dump))
        return Counter(int(bits[1]) // 8 if bits else 4 for bits in found)

    flushes = re.search(r"(?<!rsqrt\.approx)\.ftz", ptx) is not None  # rsqrt's argument is scaled first
    return Code(int(usage["STACK"]) + int(usage["LOCAL"]), accesses("LDG"), accesses("STG"), ".f64" in ptx, flushes)
