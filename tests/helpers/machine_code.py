"""Which of a kernel's roundings ptxas has erased.

Triton assembles with line information, so the disassembler can name the line of PTX behind each instruction of the very
binary that would run. A rounding was fused if a multiply-add comes from a line that only adds or multiplies. One to 16
bits was dropped if an instruction reads a fresh fp32 result, where its line reads a value that was widened.
"""

import re
import subprocess
import tempfile
from pathlib import Path

import triton

_ARITHMETIC = re.compile(r"\b(add|sub|mul|fma)(?:\.\w+)*\.(b?f16|f32)(?:x2)?\s+\S+, ([^;]*);")
_WIDENS = re.compile(r"\b(?:cvt\.f32\.b?f16\s+(\S+),|shl\.b32\s+(\S+), \S+ 16;|and\.b32\s+(\S+), \S+ -65536;)")
_PAIRS = re.compile(r"\bmov\.b64\s+(%\w+), \{(%\w+), (%\w+)\}")


def erased_roundings(ptx, cubin):
    """A message for each, with its line of PTX."""
    lines, uncomputed, found, seen = ptx.splitlines(), _uncomputed_registers(ptx), [], False
    for number, name, operands, fresh in _instructions(cubin):
        seen, line = True, lines[number - 1].strip()
        if not (written := _ARITHMETIC.search(line)):
            continue
        sources = written[3].split(", ")
        if written[1] != "fma" and _is_multiply_add(name, operands):
            found.append(f"fused: {line}")
        elif _is_fp32(name) and fresh > sum(
            not source.startswith("0f") and source not in uncomputed for source in sources
        ):
            found.append(f"dropped: {line}")
    assert seen, "the binary has no line information"
    return found


def _uncomputed_registers(ptx):
    """Those that no fp32 arithmetic writes: they are loaded, or hold a widened 16-bit value, or a pair of such."""
    single = {register for groups in _WIDENS.findall(ptx) for register in groups if register}
    single.update(re.findall(r"%\w+", " ".join(re.findall(r"\bld\.global\S*\s([^\[]*)\[", ptx))))
    return single | {pair for pair, *halves in _PAIRS.findall(ptx) if single.issuperset(halves)}


def _instructions(cubin):
    """For each: its line of PTX, its name, its sources, and how many of those fp32 arithmetic has just written."""
    with tempfile.TemporaryDirectory() as folder:
        (file := Path(folder, "kernel.cubin")).write_bytes(cubin)
        command = [triton.knobs.nvidia.nvdisasm.path, "--print-code", "--print-line-info-ptx", file]
        listing = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    number, fresh = None, set()
    for line in listing.splitlines():
        if source := re.search(r'//## File ".nv_debug_ptx_txt", line (\d+)', line):
            number = int(source[1])
        elif line.endswith(":"):  # a label. One with $ starts a subroutine of ptxas's own, such as a slow division
            number, fresh = None if line.startswith("$") else number, set()
        elif instruction := re.search(r"\*/\s+(?:@!?U?P\w+ )?(\S+) ([^?&;]*)", line):
            name, operands = instruction[1], instruction[2].strip().split(", ")
            registers = [[int(n) for n in re.findall(r"(?<!U)R(\d+)", operand)] for operand in operands]
            if number:
                yield number, name, operands[1:], sum(bool(fresh.intersection(own)) for own in registers[1:])
            if _is_fp32(name):
                fresh.update(registers[0])
            else:  # it may write up to four registers, named first or after a predicate
                fresh -= {
                    n + i for own in registers[: 1 + (not registers[0])] for n in own for i in range(_width(name))
                }


def _width(name):
    return 4 if re.search(r"\.128|LDSM|\.256", name) else 2 if re.search(r"\.64|WIDE|CS2R", name) else 1


def _is_fp32(name):
    return name.startswith(("FADD", "FMUL", "FFMA"))


def _is_multiply_add(name, sources):
    """ptxas also spells a lone add as x * 1 + y, and a lone multiply as x * y + -0."""
    if not re.match(r"U?[FH]FMA", name):
        return False
    *factors, addend = sources
    return "RZ" not in addend and not any(re.fullmatch(r"-?1|-?U?RZ\S*", factor) for factor in factors)
