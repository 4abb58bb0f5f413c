"""A traced graph as plain data: its operations, its inputs' layouts, and the settings that it was traced under.

That can be sent to a worker, and it names the compiled code on disk. It has no names of modules or weights, so a block
with another LoRA of the same shape has the same description.
"""

from __future__ import annotations

import hashlib
import importlib
import operator
import pickle
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import sympy
import torch
from torch import Tensor, nn
from torch._dynamo.source import LocalSource
from torch._ops import OpOverload, OpOverloadPacket
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.fx import Graph, GraphModule, Node
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv
from torch.fx.node import map_aggregate
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from ..dispatch.graph_operators import HOMES
from ..runtime.layout import span
from ..runtime.overrides import overridden
from ..sites.settings import Snapshot, snapshot
from .tracing.graphs import example, inputs_of

_PACKAGES = ("torch", "_operator", "math", "builtins", "einops")  # whose functions are the same in every process


class Indescribable(Exception):
    """The graph holds something that only this process has."""


@dataclass(frozen=True)
class _Result:
    """Of the node at this position."""

    position: int


@dataclass(frozen=True)
class _Operator:
    name: str
    home: str | None  # the module that a worker imports to have it

    def found(self) -> Any:
        if self.home:
            importlib.import_module(self.home)
        return operator.attrgetter(self.name)(torch.ops)


class _Plain(NamedTuple):
    """A tensor. Each of its numbers is a SymPy expression."""

    shape: tuple[Any, ...]
    strides: tuple[Any, ...]
    offset: Any
    dtype: torch.dtype
    device: torch.device
    requires_grad: bool
    is_parameter: bool


class _Wrapper(NamedTuple):
    """A subclass that holds other tensors, as a quantised weight does."""

    outer: _Plain
    cls: Any
    inner: dict[str, Any]
    context: Any


class Symbol(NamedTuple):
    """A dynamic size. Its name is s and its number."""

    position: int  # of the input that has its value
    may_be_small: bool  # 0 or 1, which Dynamo otherwise compiles apart


class Description(NamedTuple):
    nodes: list[tuple[str, Any, Any, Any]]
    inputs: list[Any]
    symbols: list[Symbol]
    settings: Snapshot

    def key(self) -> str:
        named = [(op, pickle.dumps(target), args, kwargs) for op, target, args, kwargs in self.nodes]
        return hashlib.sha256(repr((named, *self[1:])).encode()).hexdigest()

    def rebuilt(self, sizes: Sequence[int]) -> tuple[GraphModule, list[Any], FakeTensorMode, list[Any]]:
        """The graph, fake inputs for it, their mode and their symbols. `sizes` are an example of each of those."""
        graph, nodes = Graph(), list[Node]()

        def resolved(x: Any) -> Any:
            return nodes[x.position] if type(x) is _Result else x

        for op, target, *arguments in self.nodes:
            args, kwargs = map_aggregate(tuple(arguments), resolved)
            target = target.found() if type(target) is _Operator else target
            nodes.append(graph.create_node(op, f"input_{len(nodes)}" if op == "placeholder" else target, args, kwargs))
        mode = FakeTensorMode(shape_env=(shapes := ShapeEnv()))
        names, own = [_named(n) for n in range(len(sizes))], []
        for name, symbol, size in zip(names, self.symbols, sizes, strict=True):
            create = shapes.create_unspecified_symbol if symbol.may_be_small else shapes.create_symbol
            own.append(create(size, LocalSource(str(name)), DimDynamic.DYNAMIC))

        def number(formula: Any) -> Any:
            hint = int(formula.xreplace(dict(zip(names, map(sympy.Integer, sizes), strict=True))))
            return shapes.create_symintnode(formula.xreplace(dict(zip(names, own, strict=True))), hint=hint)

        with mode:
            inputs = [_fake(each, number) for each in self.inputs]
        return GraphModule(nn.Module(), graph), inputs, mode, list(map(number, names))


def described(graph: GraphModule) -> Description:
    if overridden():
        raise Indescribable("some of PyTorch's operators are overridden")
    fakes, names, symbols = list(map(example, inputs_of(graph))), dict[Any, Any](), list[Symbol]()
    for position, size in enumerate(fakes):
        if isinstance(size, torch.SymInt) and (symbol := size.node.expr).is_Symbol and symbol not in names:
            names[symbol] = _named(len(symbols))
            symbols.append(Symbol(position, bool(size.node.shape_env.var_to_range[symbol].lower < 2)))

    def formula(size: Any) -> Any:
        found = size.node.expr if isinstance(size, torch.SymInt) else sympy.Integer(size)
        if found.free_symbols - names.keys():
            raise Indescribable("one of its sizes is not among its inputs")
        return found.xreplace(names)

    positions: Any = {node: _Result(i) for i, node in enumerate(graph.graph.nodes)}
    nodes = [(node.op, _target(node), *torch.fx.map_arg((node.args, node.kwargs), positions.get)) for node in positions]
    description = Description(nodes, [_input(each, formula) for each in fakes], symbols, snapshot())
    try:
        pickle.dumps(description)
    except Exception as error:
        raise Indescribable(f"it cannot be pickled: {error}") from None
    return description


def _named(n: int) -> Any:
    return sympy.Symbol(f"s{n}", integer=True, positive=True)


def _target(node: Node) -> Any:
    target = node.target
    if node.op in ("placeholder", "output", "call_method"):
        return "" if node.op == "placeholder" else target
    if isinstance(target, (OpOverload, OpOverloadPacket)):
        return _Operator(str(target), _home_of(*str(target).split(".")[:2]))
    home = str(getattr(target, "__module__", None) or "torch")
    if node.op != "call_function" or home.partition(".")[0] not in _PACKAGES or "higher_order" in home:
        raise Indescribable(f"it calls {getattr(target, '__name__', target)}")
    return target


def _home_of(namespace: str, name: str) -> str | None:
    """A library names its operators' namespace after its package. A script is no package, and is never imported."""
    if namespace == "fusenorm":
        return HOMES.get(name)
    return namespace if hasattr(sys.modules.get(namespace), "__path__") else None


def _input(x: Any, formula: Callable[[Any], Any]) -> Any:
    if isinstance(x, (torch.SymInt, int)):
        return formula(x)
    wraps = is_traceable_wrapper_subclass(x)
    if not (wraps or type(x) is FakeTensor) or x.layout != torch.strided or x.is_nested or x.is_conj() or x.is_neg():
        raise Indescribable(f"one of its inputs is a {type(x).__name__}, or is not strided")
    layout = tuple(map(formula, x.shape)), tuple(map(formula, x.stride())), formula(x.storage_offset())
    plain = _Plain(*layout, x.dtype, x.device, x.requires_grad, isinstance(x, nn.Parameter))
    if not wraps:
        return plain
    names, context = x.__tensor_flatten__()
    return _Wrapper(plain, type(x), {name: _input(getattr(x, name), formula) for name in names}, context)


def _fake(x: Any, number: Callable[[Any], Any]) -> Any:
    if type(x) not in (_Plain, _Wrapper):
        return number(x)
    plain = x.outer if type(x) is _Wrapper else x
    shape, strides = [*map(number, plain.shape)], [*map(number, plain.strides)]
    t: Tensor
    if type(x) is _Wrapper:
        inner = {name: _fake(each, number) for name, each in x.inner.items()}
        t = x.cls.__tensor_unflatten__(inner, x.context, torch.Size(shape), tuple(strides))
    elif plain.offset == 0:
        t = torch.empty_strided(shape, strides, dtype=plain.dtype, device=plain.device)
    else:
        length = (offset := number(plain.offset)) + span(shape, strides)
        t = torch.empty(length, dtype=plain.dtype, device=plain.device).as_strided(shape, strides, offset).detach()
    return nn.Parameter(t, plain.requires_grad) if plain.is_parameter else t.requires_grad_(plain.requires_grad)
