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

from ...eager.elementwise import ENTRIES, FP8, FUNCTIONS
from ...eager.orders import fp32
from ...ops.chain.trial import check_of
from ...ops.rope.trial import form_check
from ...runtime.device import DTYPES, facts, has_fp8
from ...runtime.overrides import override_among
from .nodes import arguments, aten, is_tensor, is_view, sizes, symbolic, value
from .verdicts import verdict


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
    """PyTorch has other kernels for a few exponents, some of which it looks for after rounding to the dtype."""
    special = {1: "cast", 2: "square", 3: "cube", 0.5: "sqrt", -0.5: "rsqrt", -1: "reciprocal", 0: None, -2: None}
    if not is_plain(exponent := a["exponent"]):
        return None
    if op := special.get(exponent):
        return Use(op, (a["self"],))
    return None if any(abs(exponent - n) < 0.02 for n in special) else Use("pow", (a["self"], exponent))


def _clamp(a: dict[str, Any]) -> Use:
    low, high = a.get("min", a.get("min_val")), a.get("max", a.get("max_val"))
    return Use("clamp", (a["self"], -math.inf if low is None else low, math.inf if high is None else high))


def _where(a: dict[str, Any]) -> Use:
    return Use("where", (a["condition"], _number_or(a["self"]), _number_or(a["other"])))


def _number_or(x: Node) -> Any:
    """The number, if x is a tensor made of one that its dtype holds exactly."""
    is_made = x.target is aten.scalar_tensor.default or (x.target is aten.full.default and not value(x).ndim)
    return x.args[-1] if is_made and is_exact(x.args[-1], value(x).dtype) else x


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
    aten.gelu_backward.default: lambda a: Use(
        "gelu_backward" + "_tanh" * (a["approximate"] == "tanh"), (a["grad_output"], a["self"])
    ),
    aten.hardtanh.default: _clamp,
    aten.where.self: _where,
    aten.masked_fill.Scalar: _same("where", "mask", "value", "self"),
    aten.leaky_relu.default: _same("leaky_relu", "self", "negative_slope"),
    aten._prelu_kernel.default: _same("leaky_relu", "self", "weight"),
    aten.pow.Scalar: _same("pow", "self", "exponent"),
    aten.pow.Tensor_Tensor: _same("pow", "self", "exponent"),
    aten.maximum.default: _same("maximum", "self", "other"),
    aten.minimum.default: _same("minimum", "self", "other"),
    aten.softplus.default: _same("softplus", "self", "beta", "threshold"),
    aten.elu.default: lambda a: Use("elu", (a["self"], a["alpha"], a["scale"], a["input_scale"])),
    **{getattr(aten, name).default: _same(name) for name, entry in FUNCTIONS.items() if entry.tried_on == ("x",)},
}

_MOVES = (
    aten.clone.default, aten.copy.default, aten.copy_.default, aten.cat.default, aten.repeat.default, aten.flip.default,
    aten.slice_scatter.default, aten.select_scatter.default, aten.constant_pad_nd.default, aten.where.self,
    aten.full.default, aten.index_put.default, aten._unsafe_index.Tensor, aten.lift_fresh_copy.default,
    aten.scalar_tensor.default, aten.index.Tensor,
)  # fmt: skip
_CHECKING_BOUNDS = (aten.index_put.default, aten.index.Tensor)

INTEGERS = (torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
_FP8S = (FP8, torch.float8_e5m2)

# These are written in terms of the moves by PyTorch's own decompositions, which round nothing.
DECOMPOSED = (
    aten.t.default, aten.transpose.int, aten.stack.default, aten.index_copy.default, aten.slice_backward.default,
    aten.select_backward.default, aten.zeros.default, aten.new_zeros.default,
)  # fmt: skip


def has_cuda_arithmetic(device: torch.device) -> bool:
    """Whether fusenorm's kernels run on this device, and reproduce its PyTorch."""
    return not (facts(device).no_kernels or facts(device).unknown_order)


def proven_form(name: str, device: torch.device) -> int | None:
    """The number of an entry's form that has PyTorch's bits here."""
    form: int | None = dict(verdict(check_of(name), device))[name]
    return form


def elementwise(node: Node, converting: bool = False) -> Use | None:
    """The node as an entry that has passed its self-check, on a device where fusenorm's kernels run.

    With `converting`, PyTorch may have to round an operand to the result's dtype first, or the result may be any
    integer. No chain takes those.
    """
    if not (use := entry_of(node, converting)) or not has_cuda_arithmetic(device := value(node).device):
        return None
    form = proven_form(use.op, device)
    return None if form is None else use._replace(detail=form or None)


def complex_form(device: torch.device) -> str | None:
    """Which of `COMPLEX_FORMS` PyTorch's multiply has. None if it cannot be spelled with `addcmul` for the fmas."""
    spellable = has_cuda_arithmetic(device) and proven_form("addcmul", device) is not None
    return verdict(form_check("complex"), device) if spellable else None


def elementwise_on_cpu(node: Node) -> Use | None:
    use = entry_of(node)
    if use and value(node).is_cpu and value(node).dtype == torch.float32 and ENTRIES[use.op].on_cpu:
        return use if all(is_tensor(x) and value(x).dtype == torch.float32 for x in use.operands) else None
    return None


def looked_up(node: Node) -> Use | None:
    """The node as a function of one 16-bit value. A lookup table of PyTorch's results is right with no self-check."""
    use = entry_of(node)
    tensors = [value(t) for t in use.operands if is_tensor(t)] if use else []
    narrow = len(tensors) == 1 and tensors[0].dtype == value(node).dtype != torch.float32
    return use if narrow and has_cuda_arithmetic(value(node).device) else None


def entry_of(node: Node, converting: bool = False) -> Use | None:
    if node.target not in _ELEMENTWISE or (use := _ELEMENTWISE[node.target](arguments(node))) is None:
        return None
    result, tensors = value(node), [value(t) for t in use.operands if is_tensor(t)]
    numbers = [n for n in use.operands if not is_tensor(n)]
    if not tensors or not all(map(is_plain, numbers)) or any(n == 0 for n in sizes(node)):
        return None
    if any(t.device != result.device or t.is_neg() for t in tensors) or is_overridden(node, result.device):
        return None
    dtypes = {*DTYPES, *INTEGERS * converting, *_FP8S * (converting and has_fp8(result.device))}
    if any(t.dtype not in dtypes for t in tensors[use.op == "where" :]):
        return None
    if not converting and use.op != "cast" and any(not t.ndim and t.dtype != result.dtype for t in tensors):
        return None  # such an operand is narrowed, where all others are widened
    if result.dtype not in DTYPES:
        if use.op != "cast" or tensors[0].dtype not in DTYPES:
            return None
        if result.dtype == FP8 and has_fp8(result.device):
            use = use._replace(op="to_fp8")
        elif result.dtype in (torch.int8, *(torch.int32, torch.int64) * converting):
            use = use._replace(op="to_integer")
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
    if node.target is aten.amax.default:
        return is_magnitude(arguments(node)["self"])
    if node.target not in _MOVES:
        return False
    named, result = arguments(node), value(node)
    floats = [value(t) for t in node.all_input_nodes if is_tensor(t) and value(t).is_floating_point()]
    if any(t.itemsize == 1 and t.is_cuda and not has_fp8(t.device) for t in floats):  # Triton cannot even load it
        return False
    fills = [named[name] for name in ("value", "fill_value", "s") if name in named]
    if named.get("accumulate") or not all(is_exact(fill, result.dtype) for fill in fills):
        return False
    if any(0 in sizes(t) for t in node.all_input_nodes if is_tensor(t)):  # `cat` lets these have any rank
        return False
    if any(map(_may_become_zero, _offsets(node))):
        return False
    if result.is_cpu and node.target in _CHECKING_BOUNDS:  # a bad index would abort a parallel loop's process
        return False
    selectors = tree_leaves([named.get(name) for name in ("condition", "indices")])
    if node.target is aten.index.Tensor and not all(_is_index(value(t), result) for t in selectors if t is not None):
        return False
    moved = [value(t) for t in tree_leaves(node.args) if is_tensor(t) and t not in selectors]
    return node.target is aten.copy_.default or all(t.dtype == result.dtype for t in moved)


def _is_index(index: Any, result: Any) -> bool:
    return bool(index.dtype in (torch.int32, torch.int64) and index.device == result.device)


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


def is_exact(number: Any, dtype: torch.dtype) -> bool:
    """Whether the dtype holds it as it is. Inductor does not round a constant."""
    if dtype in INTEGERS:
        low, high = (0, 1) if dtype == torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
        return isinstance(number, (int, float)) and low <= number <= high and number == int(number)
    if not is_plain(number) or dtype not in DTYPES:
        return is_plain(number) and number in (0, 1, -math.inf)
    about, (mantissa, _) = torch.finfo(dtype), math.frexp(number)
    is_normal = about.smallest_normal <= abs(number) <= about.max
    return math.isinf(number) or not number or (is_normal and (mantissa * 2 / about.eps).is_integer())


def is_plain(number: Any) -> bool:
    """Whether a compiler keeps it as it is in fp32. Triton and Inductor both take -0.0 for 0.0."""
    if not isinstance(number, (int, float)):
        return False
    return (
        math.isinf(number) or 2.0**-126 <= abs(number) <= torch.finfo(torch.float32).max or repr(float(number)) == "0.0"
    )
