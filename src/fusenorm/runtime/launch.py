"""Compiling a kernel for one class of arguments, and launching it at the least cost to the host.

This is the only module that touches Triton's compiler and launcher. It spells out each signature, because Triton's
own specialisation looks at every integer and would compile again for a new length.
"""

from __future__ import annotations

import importlib
import logging
import operator
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from ..kernels.spec import Order, View
from .device import facts, made_current
from .private import current_device, current_stream

logger = logging.getLogger("fusenorm")

Launcher = Callable[[list[int]], None]

_compiled: dict[tuple[Variant, torch.device], Any] = {}
_building: dict[tuple[Variant, torch.device], threading.Lock] = {}
_front_end = threading.RLock()  # for the parts of Triton that keep state in globals

_TYPES = {
    torch.bfloat16: "bf16", torch.float16: "fp16", torch.float32: "fp32", torch.bool: "i1",
    torch.int8: "i8", torch.int16: "i16", torch.int32: "i32", torch.int64: "i64",
    torch.uint8: "u8", torch.uint16: "u16", torch.uint32: "u32", torch.uint64: "u64",
}  # fmt: skip


class CompileFailure(RuntimeError):
    """Triton could not build or load a kernel: it found no C compiler, say, or does not support the GPU."""


@dataclass(frozen=True)
class Pointer:
    dtype: torch.dtype
    alignment: int  # in bytes


@dataclass(frozen=True)
class Integer:
    """A run-time integer. The compiled kernel depends only on `divisor` and on whether it needs 64 bits."""

    value: int
    divisor: int = 1


@dataclass(frozen=True)
class Launch:
    """One launch, but for its addresses. Arguments are nested tuples.

    A `Pointer`, `Integer` or float in them is passed at run time. Anything else is a compile-time constant.
    """

    kernel: str  # a module of fusenorm.kernels
    views: tuple[View | None, ...]
    arguments: tuple[Any, ...]
    programs: int
    warps: int
    order: Order | None = None  # that its result depends on


@dataclass(frozen=True)
class Variant:
    """All that a compiled kernel depends on, apart from the GPU."""

    kernel: str
    types: tuple[Any, ...]
    constants: tuple[tuple[tuple[int, ...], Any], ...]
    divisors: tuple[tuple[tuple[int, ...], int], ...]
    warps: int


def variant_of(launch: Launch) -> Variant:
    constants, divisors = [], []

    def describe(value: Any, path: tuple[int, ...]) -> str:
        if isinstance(value, Pointer):
            divisors.append((path, value.alignment))
            return "*" + _TYPES[value.dtype]
        if isinstance(value, Integer):
            divisors.append((path, value.divisor))
            return "i32" if -(2**31) <= value.value < 2**31 else "i64"
        if isinstance(value, float):
            return "fp32"
        constants.append((path, value))
        return "constexpr"

    types = _map_leaves(describe, launch.views + launch.arguments)
    return Variant(launch.kernel, types, tuple(constants), tuple(d for d in divisors if d[1] > 1), launch.warps)


def compile_variant(variant: Variant, target: Any = None) -> Any:
    """Compile for the current GPU, or for a `GPUTarget`, which needs no GPU."""
    with _front_end:  # its modules import each other, which two threads must not do at once
        import triton
        from triton.compiler import ASTSource

        function = _function(variant.kernel)

    class Source(ASTSource):  # type: ignore[misc]
        def make_ir(self, *args: Any, **kwargs: Any) -> Any:
            with _front_end:  # it swaps the process's warning filters, and holds the GIL anyway
                return super().make_ir(*args, **kwargs)

    source = Source(
        function,
        dict(zip(function.arg_names, variant.types, strict=True)),
        dict(variant.constants),
        {path: [["tt.divisibility", divisor]] for path, divisor in variant.divisors},
    )
    # Fusion would turn a multiply and an add into one fma, and erase a rounding that eager makes.
    options = {"num_warps": variant.warps, "num_stages": 1, "enable_fp_fusion": False}
    return triton.compile(source, target, options)


def compiled_for(launch: Launch, device: torch.device) -> Any:
    """The kernel, compiled and loaded once. Different kernels can be built on different threads at the same time."""
    key = variant_of(launch), device
    with _building.setdefault(key, threading.Lock()):
        if key not in _compiled:
            try:
                _compiled[key] = _compile_and_load(*key)
            except Exception as error:  # only its text is kept: its traceback would keep the caller's tensors alive
                _compiled[key] = f"Triton could not build the kernel: {type(error).__name__}: {error}"
    if isinstance(_compiled[key], str):
        raise CompileFailure(_compiled[key])
    return _compiled[key]


def launcher_of(launch: Launch, device: torch.device, slots: Sequence[int]) -> Launcher:
    """A function that launches on the device's current stream. It checks nothing, and may extend its argument.

    It takes the addresses of the operands at `slots`, which are positions in `launch.views`.
    """
    if facts(device).interpreted:
        return _interpreter(launch, slots)
    compiled = compiled_for(launch, device)

    # Each call picks the launcher's arguments out of [*addresses, stream, *fixed].
    fixed = [launch.programs, 1, compiled.function, compiled.packed_metadata, None]
    stream, programs, one, function, metadata, no_hook = range(len(slots), len(slots) + 6)
    picks = [programs, one, one, stream, function, metadata, no_hook, no_hook, no_hook]
    for slot, argument in enumerate(launch.views + launch.arguments):
        for leaf in _leaves(argument):
            if isinstance(leaf, Pointer):
                picks.append(slots.index(slot))
            elif isinstance(leaf, (Integer, float)):
                fixed.append(leaf.value if isinstance(leaf, Integer) else leaf)
                picks.append(stream + len(fixed))
    if device.type != "cuda":
        return partial(
            _launch_anywhere, compiled[launch.programs, 1, 1], operator.itemgetter(*picks[9:]), fixed, device
        )
    run, pick, index = compiled.run, operator.itemgetter(*picks), device.index

    def launcher(addresses: list[int]) -> None:
        if current_device() != index:
            with torch.cuda.device(index):
                return launcher(addresses)
        addresses.append(current_stream(index))
        run(*pick(addresses + fixed))

    return launcher


def _launch_anywhere(run: Any, pick: Any, fixed: list[Any], device: torch.device, addresses: list[int]) -> None:
    """Through Triton's public launcher, which finds the stream on any back end."""
    with made_current(device):
        run(*pick([*addresses, None, *fixed]))


def _compile_and_load(variant: Variant, device: torch.device) -> Any:
    started = time.perf_counter()
    with made_current(device):
        compiled = flatten_launcher(compile_variant(variant), variant)
        compiled[1, 1, 1]  # loads the binary and builds Triton's launcher; it launches nothing
    logger.info("compiled a %s kernel for %s in %.2f s", variant.kernel, device, time.perf_counter() - started)
    return compiled


def flatten_launcher(compiled: Any, variant: Variant) -> Any:
    """Have Triton's launcher take the run-time arguments alone, in a row. Parsing the nested ones costs 3 us more."""
    types = [name for name in _leaves(variant.types) if name != "constexpr"]
    compiled.src = type(compiled.src)(compiled.src.fn, {f"argument{i}": name for i, name in enumerate(types)})
    return compiled


def _interpreter(launch: Launch, slots: Sequence[int]) -> Launcher:
    import numpy
    import triton.language as tl
    from triton.runtime.interpreter import TensorHandle

    def given(addresses: list[int], value: Any, path: tuple[int, ...]) -> Any:
        if isinstance(value, Pointer):
            pointer = tl.str_to_ty("*" + _TYPES[value.dtype], None)
            return tl.tensor(TensorHandle(numpy.array([addresses[slots.index(path[0])]], "uint64"), pointer), pointer)
        return value.value if isinstance(value, Integer) else tl.constexpr(value) if isinstance(value, int) else value

    def launcher(addresses: list[int]) -> None:
        arguments = _map_leaves(partial(given, addresses), launch.views + launch.arguments)
        with _front_end:
            _function(launch.kernel)[(launch.programs,)](*arguments)

    return launcher


def _function(kernel: str) -> Any:
    return getattr(importlib.import_module(f"..kernels.{kernel}", __package__), f"{kernel}_kernel")


def _map_leaves(function: Callable[[Any, tuple[int, ...]], Any], tree: Any, path: tuple[int, ...] = ()) -> Any:
    if not isinstance(tree, tuple):
        return function(tree, path)
    leaves = [_map_leaves(function, branch, (*path, i)) for i, branch in enumerate(tree)]
    return tuple(leaves) if type(tree) is tuple else type(tree)(*leaves)


def _leaves(tree: Any) -> list[Any]:
    return [leaf for branch in tree for leaf in _leaves(branch)] if isinstance(tree, tuple) else [tree]
