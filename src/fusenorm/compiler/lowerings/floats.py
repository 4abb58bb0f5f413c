"""An entry of the allow-list as one of Inductor's pointwise loops: by its formula, or from a lookup table."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._inductor import config, ir, lowering
from torch._inductor.virtualized import V, ops
from torch.fx import Node

from ...dispatch.graph_operators import graph_operator
from ...eager.elementwise import ENTRIES, FUNCTIONS
from ...runtime.private import example_of
from ..passes.allow_list import Use, elementwise, elementwise_on_cpu, entry_of, looked_up
from ..passes.nodes import aten, is_tensor, is_view, symbolic, value
from . import integers

# From PyTorch 2.11. Without it, Inductor's kernels cannot compute `FUNCTIONS`.
KEEPING_SUBNORMALS = dict.fromkeys({"eager_numerics.disable_ftz"} & config.get_config_copy().keys(), True)
_SMALL = 2**18  # elements
_COSTLY, _MANY_READS = 8, 16  # see `_is_read_often`


def lowering_of(node: Node) -> Callable[..., Any] | None:
    on_gpu = value(node).is_cuda
    use = elementwise(node, converting=True) if on_gpu else elementwise_on_cpu(node)
    if use and (KEEPING_SUBNORMALS or use.op not in FUNCTIONS):
        sources, is_stored = list(dict.fromkeys(filter(is_tensor, use.operands))), _is_stored(node)
        places = tuple(sources.index(x) if isinstance(x, Node) else x for x in use.operands)
        node.meta["tensors"] = tuple(sources)
        return functools.partial(_pointwise, use._replace(operands=places), value(node), is_stored)
    if on_gpu and (use := looked_up(node)):
        (source,) = filter(is_tensor, use.operands)
        x, numbers = value(source), " ".join("x" if n is source else n.hex() for n in use.operands)
        with node.graph.inserting_before(node):
            table = node.graph.call_function(_LOOKUP_TABLE, (use.op, numbers, x.dtype, x.device))
        table.meta["val"] = x.new_empty(2**16)
        node.meta["tensors"] = source, table
        return functools.partial(_lookup, use)
    return None


def _is_stored(node: Node) -> bool:
    return _is_modulation(node) or (_is_read_often(node, node) and _cost(node, 6) >= _COSTLY)


def _is_modulation(node: Node) -> bool:
    """A small tensor that is cut into parts, such as AdaLN's. It takes one launch whole, and otherwise one for each."""
    size = symbolic(value(node).numel())
    parts = [user for user in node.users if user.target in (aten.slice.Tensor, aten.select.int)]
    return len(parts) > 1 and isinstance(size, int) and size <= _SMALL


def _is_read_often(node: Node, view: Node) -> bool:
    """Whether it is broadcast over a far larger tensor. Inductor would compute it again for each element of that."""
    own = example_of(value(node).numel()) or 1
    return any(
        _is_read_often(node, user) if is_view(user) else (example_of(value(user).numel()) or 0) >= _MANY_READS * own
        for user in view.users
        if is_tensor(user) and (is_view(user) or entry_of(user, converting=True))
    )


def _cost(node: Node, depth: int) -> int:
    """About how many simple steps Inductor would repeat for it. A function counts as many."""
    use = entry_of(node, converting=True) if is_tensor(node) else None
    if node.target is aten.cat.default or (use and use.op in (*FUNCTIONS, "div", "reciprocal")):
        return _COSTLY
    if not depth or not (use or is_view(node) or integers.step_of(node)):
        return 0
    return (not is_view(node)) + sum(_cost(source, depth - 1) for source in node.all_input_nodes)


def _pointwise(use: Use, fake: Tensor, stored: bool, /, *tensors: Any) -> Any:
    """Each of the use's operands is a number, or the position of a tensor."""
    tensors, dtype = tuple(lowering.broadcast_tensors(*tensors)), fake.dtype
    loaders, device = [t.make_loader() for t in tensors], tensors[0].get_device()
    m = _Cuda(dtype) if device.type == "cuda" else _Plain(dtype)

    def element(index: Any) -> Any:
        wide = [widened(load(index), t.get_dtype()) for load, t in zip(loaders, tensors, strict=True)]
        formula = ENTRIES[use.op].forms[use.detail or 0]
        result = formula(m, *[m.number(x) if isinstance(x, float) else wide[x] for x in use.operands])
        if use.op == "to_integer":
            whole = torch.int64 if dtype == torch.int64 else torch.int32
            return ops.to_dtype(ops.to_dtype(result, whole, torch.float32), dtype, whole)
        return result if dtype == torch.float32 else ops.to_dtype(m.rounded(result), dtype, torch.float32)

    def widened(x: Any, own: torch.dtype) -> Any:
        """By way of the result's dtype, as PyTorch converts an operand."""
        wide = ops.to_dtype(x, torch.float32, src_dtype=own)
        return wide if own in (dtype, torch.bool) or use.op == "cast" else m.rounded(wide)

    loop = ir.Pointwise.create(device=device, dtype=dtype, inner_fn=element, ranges=tensors[0].get_size())
    return lowering.constrain_to_fake_tensor(loop, fake) if stored else loop


def _lookup(use: Use, x: Any, kept: Any) -> Any:
    dtype, load = x.get_dtype(), x.make_loader()
    V.graph.never_reuse_buffers.add(kept.get_name())
    table = kept.make_loader()

    def element(index: Any) -> Any:
        bits = ops.to_dtype_bitcast(ops.to_dtype(load(index), dtype, use_compute_types=False), torch.int16, dtype)
        place = ops.bitwise_and(ops.to_dtype(bits, torch.int32), ops.constant(0xFFFF, torch.int32))
        return table([ops.indirect_indexing(place, 2**16, check=False, wrap_neg=False)])

    return ir.Pointwise.create(device=x.get_device(), dtype=dtype, inner_fn=element, ranges=x.get_size())


@functools.cache
def _lookup_table(entry: str, operands: str, dtype: torch.dtype, device: torch.device) -> Tensor:
    """PyTorch's result for each 16 bits. It is no constant of the graph, since a worker cannot compute it."""
    with torch.inference_mode(False):
        x = torch.arange(2**16, device=device).to(torch.int16).view(dtype)
        table: Tensor = ENTRIES[entry].eager(*[x if n == "x" else float.fromhex(n) for n in operands.split()])
    return table


_LOOKUP_TABLE = graph_operator(
    "lookup_table(str entry, str operands, ScalarType dtype, Device device) -> Tensor",
    _lookup_table,
    lambda entry, operands, dtype, device: torch.empty(2**16, dtype=dtype, device=device),
)


class _Plain:
    """An `Arithmetic` of Inductor's own operations. It suffices for the entries that are fused on a CPU."""

    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype = dtype

    def number(self, value: float) -> Any:
        return ops.constant(value, torch.float32)

    def add(self, a: Any, b: Any) -> Any:
        return ops.add(a, b)

    def sub(self, a: Any, b: Any) -> Any:
        return ops.sub(a, b)

    def mul(self, a: Any, b: Any) -> Any:
        return ops.mul(a, b)

    def div(self, a: Any, b: Any) -> Any:
        return ops.truediv(a, b)

    def call(self, function: str, *operands: Any) -> Any:
        return getattr(ops, "round" if function == "rint" else function)(*operands)

    def rounded(self, a: Any) -> Any:
        return a  # it gets only fp32 results


class _Cuda(_Plain):
    """Inductor lets the compiler fuse a multiply into an add, and flush subnormals. It cannot do so to assembly.

    Its own switch for that also changes the libdevice of the whole process.
    """

    def add(self, a: Any, b: Any) -> Any:
        return _assembly("add.rn.f32 $0, $1, $2;", a, b)

    def sub(self, a: Any, b: Any) -> Any:
        return _assembly("sub.rn.f32 $0, $1, $2;", a, b)

    def mul(self, a: Any, b: Any) -> Any:
        return _assembly("mul.rn.f32 $0, $1, $2;", a, b)

    def div(self, a: Any, b: Any) -> Any:
        return _assembly("div.rn.f32 $0, $1, $2;", a, b)

    def fma(self, a: Any, b: Any, c: Any) -> Any:
        return _assembly("fma.rn.f32 $0, $1, $2, $3;", a, b, c)

    def call(self, function: str, *operands: Any) -> Any:
        instruction = {"rsqrt": "rsqrt.approx", "sqrt": "sqrt.rn"}.get(function)
        return _assembly(f"{instruction}.f32 $0, $1;", *operands) if instruction else super().call(function, *operands)

    def if_less(self, a: Any, b: Any, then: Any, otherwise: Any) -> Any:
        return ops.where(ops.lt(a, b), then, otherwise)

    def rounded(self, a: Any) -> Any:
        if self.dtype == torch.float16:  # after a plain cast, LLVM would narrow an add of bf16 values to fp16
            return _assembly("{ .reg .b16 h; cvt.rn.f16.f32 h, $1; cvt.f32.f16 $0, h; }", a)
        if self.dtype != torch.bfloat16:
            return a
        return ops.to_dtype(ops.to_dtype(a, self.dtype, use_compute_types=False), torch.float32)


def _assembly(text: str, *operands: Any) -> Any:
    return ops.inline_asm_elementwise(*operands, asm=text, constraints="=f" + ",f" * len(operands), dtype=torch.float32)
