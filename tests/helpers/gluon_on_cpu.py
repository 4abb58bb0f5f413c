"""Runs the convolution's own source on the CPU, since Triton's interpreter has no Gluon.

Each role is a thread. Copies land as early as the barriers allow, and products are computed as late as they do. So a
buffer that is released too soon changes the result, and a barrier that is never reached fails the test.
"""

import __future__

import ast
import math
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import torch
import torch.nn.functional as F

from fusenorm.ops.convolution import tiling
from fusenorm.runtime.launch import Integer, _map_leaves

SOURCE = Path(tiling.__file__).with_name("kernel.py").read_text()
_PATIENCE_S = 20


def accumulated(sums, a, b):
    """As the tensor cores add, but for the rounding inside a step."""
    for k in range(0, a.shape[1], 16):
        sums = (sums.double() + a[:, k : k + 16].double() @ b[k : k + 16].double()).float()
    return sums


def in_cudnns_order(x, weight, padding, block):
    x = F.pad(x, [n for pad in reversed(padding) for n in pad])
    windows = x.unfold(2, weight.shape[2], 1).unfold(3, 3, 1).unfold(4, 3, 1).movedim(1, -1)
    columns, rows = windows.flatten(0, 3).flatten(1, 3), weight.movedim(1, -1).flatten(1, 3)
    sums = torch.zeros(len(columns), len(rows))
    for a, b in zip(columns.split(block, 2), rows.split(block, 2), strict=True):
        for tap in range(a.shape[1]):
            sums = accumulated(sums, a[:, tap], b[:, tap].T)
    return sums.view(*windows.shape[:4], -1).movedim(-1, 1).to(x.dtype)


class _Shared:
    def __init__(self, memory, shape):
        self.memory, self.shape, self.dtype = memory, shape, memory.dtype

    def index(self, i):
        assert 0 <= i < self.shape[0]
        return _Shared(self.memory[i * math.prod(self.shape[1:]) :], self.shape[1:])

    def tensor(self):
        return self.memory[: math.prod(self.shape)].view(*self.shape)

    def permute(self, order):
        return self.tensor().permute(order)


class _Pointer:
    def __init__(self, tensor, offsets=0):
        self.tensor, self.offsets, self.dtype = tensor, offsets, SimpleNamespace(element_ty=tensor.dtype)

    def __add__(self, offsets):
        return _Pointer(self.tensor, self.offsets + offsets)

    def store(self, values, inside):
        flat = self.tensor.as_strided((self.tensor.numel(),), (1,))
        flat[self.offsets[inside]] = values[inside]


class _Program:
    def __init__(self):
        self._changed, self._own, self._loaders = threading.Condition(), threading.local(), {}

    def specialize(self, roles, *_):
        def run(function, arguments):
            self._own.products, self._own.name = [], function.__name__
            with self._changed:
                function(*arguments)
                self._loaders.pop(function.__name__, None)
                self._changed.notify_all()

        self._loaders = {function.__name__: lambda: True for function, _ in roles if "load" in function.__name__}
        with ThreadPoolExecutor(len(roles)) as pool:
            for job in [pool.submit(run, *role) for role in roles]:
                job.result()

    def allocate(self, dtype, shape, layout):
        if dtype == torch.int64:
            barriers = [SimpleNamespace(phase=0, bytes=0) for _ in range(shape[0])]
            return SimpleNamespace(shape=shape, index=barriers.__getitem__)
        return _Shared(torch.full((math.prod(shape),), math.nan, dtype=dtype), shape)

    def init(self, barrier, count):
        barrier.count = barrier.lacking = count

    def wait(self, barrier, phase):
        def has_passed():
            return barrier.phase % 2 != phase

        if self._own.name in self._loaders:
            self._loaders[self._own.name] = has_passed
        self._await(has_passed)

    def arrive(self, barrier, pred):
        if pred:
            self._count(barrier, arrivals=1)
            self._await(lambda: not any(can_go_on() for can_go_on in self._loaders.values()))

    def expect(self, barrier, size):
        self._count(barrier, arrivals=1, size=-size)

    def copy(self, source, corner, barrier, place):
        inside = [slice(max(i, 0), max(i + n, 0)) for i, n in zip(corner, source.block_shape, strict=True)]
        piece = source.tensor[tuple(inside)]
        at = [slice(max(-i, 0), max(-i, 0) + n) for i, n in zip(corner, piece.shape, strict=True)]
        place.tensor().zero_()[tuple(at)] = piece
        self._count(barrier, size=place.tensor().nbytes)

    def multiply(self, a, b, sums, is_async):
        self._own.products.append(lambda: sums.copy_(accumulated(sums, a.tensor(), b)))
        return sums

    def finish(self, outstanding, sums):
        while len(self._own.products) > outstanding:
            self._own.products.pop(0)()
        return sums if len(sums) > 1 else sums[0]

    def _count(self, barrier, arrivals=0, size=0):
        barrier.lacking, barrier.bytes = barrier.lacking - arrivals, barrier.bytes - size
        if not barrier.lacking and not barrier.bytes:
            barrier.phase, barrier.lacking = barrier.phase + 1, barrier.count

    def _await(self, condition):
        self._changed.notify_all()
        assert self._changed.wait_for(condition, _PATIENCE_S), "a deadlock"


def simulate(launch, out, earlier, x, weight, source=SOURCE):
    def descriptor(described, t):
        whole = t.as_strided(described.shape, described.strides)
        return SimpleNamespace(tensor=whole, dtype=t.dtype, block_shape=described.box, layout=None)

    read = [t for t in (earlier, x, weight) for _ in range(2)]
    view, *described, sizes, constants = _map_leaves(
        lambda leaf, _: leaf.value if isinstance(leaf, Integer) else leaf, launch.views + launch.arguments
    )
    for number in range(launch.programs):
        kernel = _loaded(source, _Program(), number, launch.programs)
        kernel(view._replace(pointer=_Pointer(out)), *map(descriptor, described, read), sizes, constants)


def _loaded(source, program, number, programs):
    def nothing(*_):
        return None

    def same(value, *_):
        return value

    layouts = "NVMMAShared", "NVMMADistributed", "SwizzledShared", "DistributedLinear", "Slice"
    gl = SimpleNamespace(
        **{f"{name}Layout": nothing for name in layouts},
        constexpr=same, convert_layout=same, thread_barrier=nothing, static_range=range, maximum=max,
        int64=torch.int64, float32=torch.float32, program_id=lambda _: number, num_programs=lambda _: programs,
        cdiv=lambda a, b: -(-a // b), cast=lambda t, dtype: t.to(dtype) if torch.is_tensor(t) else t,
        arange=lambda start, end, _: torch.arange(start, end), zeros=lambda shape, *_: torch.zeros(shape),
        store=_Pointer.store, allocate_shared_memory=program.allocate, warp_specialize=program.specialize,
        shared_memory_descriptor=SimpleNamespace(_reinterpret=lambda s, _, shape, layout: _Shared(s.memory, shape)),
    )  # fmt: skip
    program.MBarrierLayout = nothing
    names = {
        "gl": gl, "gluon": SimpleNamespace(jit=same, constexpr_function=same), "tiling": tiling, "mbarrier": program,
        "tma": SimpleNamespace(async_copy_global_to_shared=program.copy),
        "warpgroup_mma": program.multiply, "warpgroup_mma_wait": program.finish,
    }  # fmt: skip
    tree = ast.parse(source)
    tree.body = [node for node in tree.body if not isinstance(node, ast.ImportFrom)]
    exec(compile(tree, "kernel.py", "exec", __future__.annotations.compiler_flag), names)
    return names["convolution_kernel"]
