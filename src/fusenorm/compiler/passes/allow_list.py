"""What may be fused. A node that nothing here describes stays ATen's kernel.

`elementwise` finds a node's entry in `eager/elementwise.py`. `is_move` names the operators that round nothing, which
Inductor may lower in its own way. The reductions are in `reductions.py`.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.utils._pytree import tree_leaves

from ...dispatch.selfcheck import verdict_of
from ...eager.elementwise import ENTRIES, FP8
from ...eager.orders import fp32
from ...ops.chain.trial import proven_entries
from ...ops.rope.trial import form_check
from ...runtime.device import DTYPES, facts, has_fp8
from ...runtime.overrides import override_among
from .nodes import arguments, aten, is_tensor, is_view, sizes, symbolic, value


class Use(NamedTuple):
    op: str  # one of `ENTRIES`, or a step of a chain
    operands: tuple[Any, ...]  # nodes, and fp32 numbers
    detail: Any = None  # see `Step`


def _same(op: str, *names: str) -> Callable[[dict[str, Any]], Use | None]:
    return lambda a: Use(op, tuple(a[name] for name in names or ["self"])) if a.get("alpha", 1) == 1 else None


def _divide(a: dict[str, Any]) -> Use | None:
    """By a number, PyTorch multiplies by its reciprocal. Releases differ in whether they round the number first."""
    if isinstance(divisor := a["other"], Node):
        return Use("div", (a["self"], divisor))
    agreed = is_plain(divisor) and divisor and is_plain(1 / divisor) and fp32(1 / divisor) == fp32(1 / fp32(divisor))
    return Use("mul", (a["self"], 1 / divisor)) if agreed else None


def _power(a: dict[str, Any]) -> Use | None:
    op = {1: "cast", 2: "square", 3: "cube", 0.5: "sqrt", -0.5: "rsqrt"}.get(a["exponent"])
    return Use(op, (a["self"],)) if op else None


def _clamp(a: dict[str, Any]) -> Use:
    low, high = a.get("min"), a.get("max")
    return Use("clamp", (a["self"], -math.inf if low is None else low, math.inf if high is None else high))


_ELEMENTWISE: dict[Any, Callable[[dict[str, Any]], Use | None]] = {
    aten._to_copy.default: _same("cast"),
    aten.clone.default: _same("cast"),
    torch.ops.prims.convert_element_type.default: _same("cast", "a"),
    aten.add.Tensor: _same("add", "self", "other"),
    aten.add.Scalar: _same("add", "self", "other"),
    aten.sub.Tensor: _same("sub", "self", "other"),
    aten.sub.Scalar: _same("sub", "self", "other"),
    aten.rsub.Scalar: _same("sub", "other", "self"),
    aten.mul.Tensor: _same("mul", "self", "other"),
    aten.mul.Scalar: _same("mul", "self", "other"),
    aten.div.Tensor: _divide,
    aten.div.Scalar: _divide,
    aten.addcmul.default: lambda a: (
        Use("addcmul", (a["self"], a["tensor1"], a["tensor2"])) if a["value"] == 1 else None
    ),
    aten.neg.default: _same("neg"),
    aten.abs.default: _same("abs"),
    aten.pow.Tensor_Scalar: _power,
    aten.reciprocal.default: _same("reciprocal"),
    aten.sqrt.default: _same("sqrt"),
    aten.rsqrt.default: _same("rsqrt"),
    aten.round.default: _same("round"),
    aten.clamp.default: _clamp,
    aten.clamp_min.default: _clamp,
    aten.clamp_max.default: _clamp,
    aten.relu.default: lambda a: _clamp(a | {"min": 0}),
    aten.sigmoid.default: _same("sigmoid"),
    aten.tanh.default: _same("tanh"),
    aten.silu.default: _same("silu"),
    aten.silu_backward.default: _same("silu_backward", "grad_output", "self"),
    aten.gelu.default: lambda a: Use("gelu_tanh" if a["approximate"] == "tanh" else "gelu", (a["self"],)),
}

_MOVES = (
    aten.clone.default, aten.copy.default, aten.copy_.default, aten.cat.default, aten.repeat.default, aten.flip.default,
    aten.slice_scatter.default, aten.select_scatter.default, aten.constant_pad_nd.default, aten.where.self,
    aten.full.default, aten.index_put.default, aten._unsafe_index.Tensor, aten.lift_fresh_copy.default,
    aten.scalar_tensor.default,
)  # fmt: skip

# On integers and booleans these round nothing. Models build their attention masks with them.
_ON_INTEGERS = (
    aten.bitwise_and, aten.bitwise_or, aten.bitwise_not, aten.logical_and, aten.logical_or, aten.logical_not,
    aten.eq, aten.ne, aten.lt, aten.le, aten.gt, aten.ge, aten.add, aten.sub,
)  # fmt: skip
_INTEGERS = (torch.bool, torch.int64)

# These are written in terms of the moves by PyTorch's own decompositions, which round nothing.
DECOMPOSED = (
    aten.t.default, aten.transpose.int, aten.stack.default, aten.index_copy.default, aten.slice_backward.default,
    aten.select_backward.default, aten.zeros.default, aten.new_zeros.default,
)  # fmt: skip


def has_cuda_arithmetic(device: torch.device) -> bool:
    """Whether fusenorm's kernels run on this device, and reproduce its PyTorch."""
    return not (facts(device).no_kernels or facts(device).unknown_order)


def elementwise(node: Node) -> Use | None:
    """The node as an entry that has passed its self-check, on a device where fusenorm's kernels run."""
    if not (use := entry_of(node)) or not has_cuda_arithmetic(device := value(node).device):
        return None
    form = proven_entries(device).get(use.op)
    return None if form is None else use._replace(detail=form or None)


def complex_form(device: torch.device) -> str | None:
    """Which of `COMPLEX_FORMS` PyTorch's multiply has. None if it cannot be spelled with `addcmul` for the fmas."""
    spellable = has_cuda_arithmetic(device) and "addcmul" in proven_entries(device)
    return verdict_of(form_check("complex"), device) if spellable else None


def elementwise_on_cpu(node: Node) -> Use | None:
    use = entry_of(node)
    if use and value(node).is_cpu and value(node).dtype == torch.float32 and ENTRIES[use.op].on_cpu:
        return use if all(is_tensor(x) and value(x).dtype == torch.float32 for x in use.operands) else None
    return None


def looked_up(node: Node) -> Use | None:
    """The node as a function of one 16-bit value. A lookup table of PyTorch's results is right with no self-check."""
    use = entry_of(node)
    narrow = use and len(use.operands) == 1 and value(use.operands[0]).dtype == value(node).dtype != torch.float32
    return use if narrow and has_cuda_arithmetic(value(node).device) else None


def entry_of(node: Node) -> Use | None:
    if node.target not in _ELEMENTWISE or (use := _ELEMENTWISE[node.target](arguments(node))) is None:
        return None
    result, tensors = value(node), [t for t in use.operands if is_tensor(t)]
    numbers = [n for n in use.operands if not is_tensor(n)]
    if not tensors or not all(map(is_plain, numbers)) or any(n == 0 for n in sizes(node)):
        return None
    if any(value(t).device != result.device or value(t).dtype not in DTYPES or value(t).is_neg() for t in tensors):
        return None
    if is_overridden(node, result.device):
        return None
    if use.op != "cast" and any(not value(t).ndim and value(t).dtype != result.dtype for t in tensors):
        return None  # such an operand is narrowed, where all others are widened
    if result.dtype not in DTYPES:
        if result.dtype == FP8 and has_fp8(result.device):
            use = use._replace(op="to_fp8")
        elif result.dtype == torch.int8:
            use = use._replace(op="to_int8")
        else:
            return None
    return use._replace(operands=tuple(t if is_tensor(t) else fp32(t) for t in use.operands))


def is_widening(node: Node) -> bool:
    use = elementwise(node)
    return use is not None and use.op == "cast" and value(node).itemsize > value(use.operands[0]).itemsize


def is_overridden(node: Node, device: torch.device) -> bool:
    target: Any = node.target
    return bool(override_among(frozenset([target.overloadpacket.__name__]), device))


def is_move(node: Node) -> bool:
    if is_view(node):
        return True
    if getattr(node.target, "overloadpacket", None) in _ON_INTEGERS:
        tensors = [value(t) for t in (node, *node.all_input_nodes) if is_tensor(t)]
        numbers = [n for n in node.args if not is_tensor(n)]
        same = len({t.device for t in tensors}) == len({t.dtype for t in tensors[1:]}) == 1
        return same and all(t.dtype in _INTEGERS for t in tensors) and all(isinstance(n, int) for n in numbers)
    if node.target is aten.amax.default:
        return is_magnitude(arguments(node)["self"])
    if node.target not in _MOVES:
        return False
    named, result = arguments(node), value(node)
    floats = [value(t) for t in node.all_input_nodes if is_tensor(t) and value(t).is_floating_point()]
    if any(t.itemsize == 1 and t.is_cuda and not has_fp8(t.device) for t in floats):  # Triton cannot even load it
        return False
    if named.get("accumulate") or not all(map(_is_exact, (named.get(name) for name in ("value", "fill_value", "s")))):
        return False
    if any(0 in sizes(t) for t in node.all_input_nodes if is_tensor(t)):  # `cat` lets these have any rank
        return False
    if any(map(_may_become_zero, _offsets(node))):
        return False
    if result.is_cpu and node.target is aten.index_put.default:  # a bad index would abort a parallel loop's process
        return False
    selectors = tree_leaves([named.get(name) for name in ("condition", "indices")])
    moved = [value(t) for t in tree_leaves(node.args) if is_tensor(t) and t not in selectors]
    return node.target is aten.copy_.default or all(t.dtype == result.dtype for t in moved)


def _offsets(node: Node) -> list[Any]:
    """Where in its result a move puts an operand. Inductor subtracts these from an index.

    Those of `cat` are never zero, since tracing guards against an empty part.
    """
    named = arguments(node)
    if node.target is aten.constant_pad_nd.default:
        return [value(before) for before in named["pad"][::2]]
    if node.target is aten.slice_scatter.default and named["start"] is not None:
        start = value(named["start"])
        return [start] if statically_known_true(start >= 0) else [start, start + value(node).shape[named["dim"]]]
    return []


def _may_become_zero(offset: Any) -> bool:
    """ptxas 12.8 to 13.0 can drop a carry from `index // constant - offset`, where a 64-bit offset is 0 at run time.

    A graph's check would miss that if its first call had another offset.
    """
    return not isinstance(symbolic(offset), int) and not statically_known_true(offset != 0)


def is_magnitude(x: Any) -> bool:
    """Then the order of `amax` cannot matter, as there is only one zero."""
    source = x.args[0] if (use := entry_of(x)) and use.op == "cast" else x
    return source.target is aten.abs.default and value(x).dtype in DTYPES


def _is_exact(fill: Any) -> bool:
    """In every dtype. Inductor does not round a constant."""
    return fill is None or (is_plain(fill) and fill in (0, 1, -math.inf))


def is_plain(number: Any) -> bool:
    """Whether a compiler keeps it as it is in fp32. Triton and Inductor both take -0.0 for 0.0."""
    if not isinstance(number, (int, float)):
        return False
    return math.isinf(number) or 2.0**-126 <= abs(number) <= 3.4e38 or repr(float(number)) == "0.0"
