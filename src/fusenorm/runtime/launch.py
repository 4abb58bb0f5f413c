"""Compiling a kernel for a `Variant` of its arguments, and launching it at the least cost to the host.

Only this module and `direct` touch Triton's compiler and launcher. It spells out each signature, because Triton's own
specialisation looks at every integer and would compile again for a new length.
"""

from __future__ import annotations

import hashlib
import importlib
import logging
import operator
import os
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from functools import lru_cache, partial
from types import SimpleNamespace
from typing import Any

import torch

from ..kernels.spec import Order, View
from . import waiting, workers
from .device import facts, made_current
from .direct import blank, build_launcher, load_directly
from .private import current_device, current_stream
from .ptx import packs_multiplies, with_scalar_multiplies

logger = logging.getLogger("fusenorm")

Launcher = Callable[[list[int]], None]

_compiled: dict[tuple[Variant, torch.device], Any] = {}  # never evicted: Triton 3.8 unloads a kernel that is freed
_building: dict[tuple[Variant, torch.device], threading.Lock] = {}
_requested: dict[tuple[Variant, torch.device, str | None], Future[None]] = {}
_front_end = threading.RLock()  # for the parts of Triton that keep state in globals

_MOST_ADDRESSES = 32
_NOT_READY = "its kernel is still being compiled"
_TYPES = {
    torch.bfloat16: "bf16", torch.float16: "fp16", torch.float32: "fp32", torch.bool: "i1",
    torch.float8_e4m3fn: "fp8e4nv",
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
class Descriptor:
    """A 16-bit tensor as Hopper's copy engine reads it. The compiled kernel depends only on `dtype` and `box`."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    box: tuple[int, ...]  # the shape of one copy

    def layout(self) -> Any:
        with _front_end:
            from triton.experimental.gluon.language import NVMMASharedLayout

        return NVMMASharedLayout(self.box[-1] * self.dtype.itemsize, 8 * self.dtype.itemsize, len(self.box))


@dataclass(frozen=True)
class Integer:
    """A run-time integer. The compiled kernel depends only on `divisor` and on whether it needs 64 bits."""

    value: int
    divisor: int = 1


@dataclass(frozen=True)
class Kernel:
    """A Triton function, by name. Its module imports Triton, so it is not imported until the first compile."""

    module: str
    function: str
    keeps_subnormals = False  # in libdevice's functions, which Triton has flush them

    @staticmethod
    def beside(caller: str, function: str, file: str = "kernel") -> Kernel:
        """A function in another file of the caller's folder. `caller` is its `__name__`."""
        return Kernel(f"{caller.rpartition('.')[0]}.{file}", function)

    @property
    def name(self) -> str:
        return self.function.removesuffix("_kernel")

    def load(self) -> Any:
        return getattr(importlib.import_module(self.module), self.function)


@dataclass(frozen=True)
class Launch:
    """Everything about one launch except its addresses. Arguments are nested tuples.

    A `Pointer`, `Descriptor`, `Integer` or float in them is passed at run time. Anything else is a constant.
    """

    kernel: Kernel
    views: tuple[View | Descriptor | None, ...]
    arguments: tuple[Any, ...]
    programs: int
    warps: int
    order: Order | None = None  # the summation order that it reproduces, which needs a self-check


@dataclass(frozen=True)
class Variant:
    """All that a compiled kernel depends on, apart from the GPU."""

    kernel: Kernel
    types: tuple[Any, ...]
    constants: tuple[tuple[tuple[int, ...], Any], ...]
    divisors: tuple[tuple[tuple[int, ...], int], ...]
    warps: int

    @property
    def has_descriptors(self) -> bool:
        return any(name.startswith("tensordesc") for name in _leaves(self.types))


def variant_of(launch: Launch) -> Variant:
    constants, divisors = [], []

    def describe(value: Any, path: tuple[int, ...]) -> str:
        if isinstance(value, Pointer):
            divisors.append((path, value.alignment))
            return "*" + _TYPES[value.dtype]
        if isinstance(value, Descriptor):
            return f"tensordesc<{_TYPES[value.dtype]}{list(value.box)},{value.layout()!r}>"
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
    with _front_end:  # Triton's modules import each other, which is not safe on two threads at once
        from triton.compiler import ASTSource
        from triton.runtime.cache import get_cache_manager

        if (function := variant.kernel.load()).is_gluon():
            from triton.experimental.gluon._runtime import GluonASTSource as ASTSource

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
    if variant.kernel.keeps_subnormals and (target.backend == "cuda" if target else torch.version.cuda):
        options["enable_reflect_ftz"] = False
    compiled = _compiled_with_ptx(source, target, options)
    for name, value in options.items():
        # Triton silently drops an option that it does not know. Gluon adds the warps of a kernel's other roles.
        if getattr(compiled.metadata, name, None) != value and not (name == "num_warps" and function.is_gluon()):
            raise ValueError(f"it ignored {name}={value}")
    if (ptx := compiled.asm.get("ptx")) and (scalar := with_scalar_multiplies(ptx)) != ptx:
        # The file's name is part of the second build's key in Triton's cache, so it must follow from its text.
        folder = get_cache_manager(hashlib.sha256(scalar.encode()).hexdigest())
        compiled = _compiled_with_ptx(source, target, options | {"ir_override": folder.put(scalar, "scalar.ptx")})
        if compiled.asm["ptx"] != scalar:
            raise ValueError("it ignored ir_override")
    return compiled


def _compiled_with_ptx(source: Any, target: Any, options: dict[str, Any]) -> Any:
    """With its PTX where that may need rewriting. TRITON_STORE_BINARY_ONLY drops it, and is not in the cache's key."""
    from unittest import mock

    import triton

    compiled = triton.compile(source, target, options)
    if "ptx" in compiled.asm or not packs_multiplies(compiled.metadata.target):
        return compiled
    knobs = vars(triton.knobs.compilation)  # setting an attribute would also set the variable, for every new process
    with _front_end, mock.patch.dict(knobs, store_binary_only=False, always_compile=True):
        return triton.compile(source, target, options)


def compiled_for(launch: Launch, device: torch.device) -> Any:
    """The kernel, compiled and loaded once. Different kernels can be built on different threads at the same time.

    Raises `Postponed` on a thread that does not wait, until a worker has compiled it.
    """
    key = variant_of(launch), device
    if workers.is_worker():
        _compile_in_worker(key[0], torch.cuda.get_device_capability(device))
        raise waiting.Postponed("a worker loads no kernel")
    if key not in _compiled and not waiting.thread.waits:
        _require_in_cache(*key)
    with _building.setdefault(key, threading.Lock()):
        if key not in _compiled:
            try:
                with waiting.stall():
                    _compiled[key] = _compile_and_load(*key)
            except Exception as error:  # only its text is kept: its traceback would keep the caller's tensors alive
                _compiled[key] = f"Triton could not build the kernel: {type(error).__name__}: {error}"
    if isinstance(_compiled[key], str):
        raise CompileFailure(_compiled[key])
    return _compiled[key]


def _require_in_cache(variant: Variant, device: torch.device) -> None:
    """If the worker fails, this process compiles the kernel, and so learns why."""
    if device.type == "cuda" and torch.version.hip is None:
        key = variant, device, os.environ.get("TRITON_CACHE_DIR")  # Inductor sets it when it first loads a kernel
        if key not in _requested:
            _requested[key] = workers.submit("", _compile_in_worker, variant, torch.cuda.get_device_capability(device))
        if not _requested[key].done():
            waiting.note(waiting.WORKER)
            raise waiting.Postponed(_NOT_READY)
    if not waiting.may_stall():
        raise waiting.Postponed(_NOT_READY)


def _compile_in_worker(variant: Variant, capability: tuple[int, int]) -> None:
    from triton.backends.compiler import GPUTarget
    from triton.runtime import driver

    compiled = compile_variant(variant, GPUTarget("cuda", 10 * capability[0] + capability[1], 32))
    if variant.has_descriptors:
        driver.active.launcher_cls(compiled.src, compiled.metadata)
    else:
        build_launcher(driver.active, compiled, _run_time_types(variant))


def _run_time_types(variant: Variant) -> list[str]:
    return [name for name in _leaves(variant.types) if name != "constexpr"]


def launcher_of(launch: Launch, device: torch.device, slots: Sequence[int]) -> Launcher:
    """A function that launches on the device's current stream. It checks nothing, and may extend its argument.

    It takes the addresses of the operands at `slots`, which are positions in `launch.views`.
    """
    if facts(device).interpreted:
        return _interpreter(launch, slots)
    compiled = compiled_for(launch, device)
    if not compiled.fusenorm_direct:
        return _public_launcher(compiled, launch, device, slots)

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
    run, pick, index = compiled.run, operator.itemgetter(*picks), device.index

    def launcher(addresses: list[int]) -> None:
        if current_device() != index:
            with torch.cuda.device(index):
                return launcher(addresses)
        addresses.append(current_stream(index))
        run(*pick(addresses + fixed))

    return launcher


def _public_launcher(compiled: Any, launch: Launch, device: torch.device, slots: Sequence[int]) -> Launcher:
    """Through `compiled[grid](...)`, which takes every argument as it was declared and works on any back end."""
    run = compiled[launch.programs, 1, 1]
    values = _map_leaves(lambda v, _: v.value if isinstance(v, Integer) else v, launch.views + launch.arguments)
    pointed = [(i, slot, _placing(values[slot])) for i, slot in enumerate(slots) if values[slot] is not None]

    def launcher(addresses: list[int]) -> None:
        arguments = list(values)
        for position, slot, at in pointed:
            arguments[slot] = at(addresses[position])
        with made_current(device):
            run(*arguments)

    return launcher


def _placing(operand: View | Descriptor) -> Callable[[int], Any]:
    """A function from the operand's address to its argument."""
    if isinstance(operand, View):
        return lambda address: operand._replace(pointer=address)
    from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

    rest = list(operand.shape), list(operand.strides), list(operand.box), operand.layout()

    @lru_cache(maxsize=_MOST_ADDRESSES)  # making them is half of a launch's time, and the allocator repeats itself
    def descriptor(address: int) -> Any:
        return TensorDescriptor(SimpleNamespace(data_ptr=lambda: address, dtype=operand.dtype), *rest)

    return descriptor


def _compile_and_load(variant: Variant, device: torch.device) -> Any:
    started = time.perf_counter()
    with made_current(device):
        compiled, direct = compile_variant(variant), device.type == "cuda" and not variant.has_descriptors
        if direct:
            try:
                load_directly(compiled, _run_time_types(variant))
            except Exception as error:
                logger.info("a %s kernel takes Triton's slower, public launcher: %r", variant.kernel.name, error)
                compiled, direct = compile_variant(variant), False
        if not direct:
            rehearse = compiled[0, 1, 1]  # loads the binary and builds Triton's launcher
            # Other back ends may refuse an empty grid, and a descriptor has no blank. A trial launches those.
            if device.type == "cuda" and not variant.has_descriptors:
                rehearse(*_map_leaves(lambda name, _: blank(name), variant.types))
    compiled.fusenorm_direct = direct
    logger.info("compiled a %s kernel for %s in %.2f s", variant.kernel.name, device, time.perf_counter() - started)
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
            launch.kernel.load()[(launch.programs,)](*arguments)

    return launcher


def _map_leaves(function: Callable[[Any, tuple[int, ...]], Any], tree: Any, path: tuple[int, ...] = ()) -> Any:
    if not isinstance(tree, tuple):
        return function(tree, path)
    leaves = [_map_leaves(function, branch, (*path, i)) for i, branch in enumerate(tree)]
    return tuple(leaves) if type(tree) is tuple else type(tree)(*leaves)


def _leaves(tree: Any) -> list[Any]:
    return [leaf for branch in tree for leaf in _leaves(branch)] if isinstance(tree, tuple) else [tree]
