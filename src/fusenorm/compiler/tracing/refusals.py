"""Python that Dynamo traces without following it. A frame that has any runs as it is, which is always right.

No check can be relied on for these: each agrees with eager on most calls.
"""

from __future__ import annotations

import dis
import functools
import gc
import operator
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.fx import GraphModule, Node, Proxy

from .graphs import Line, all_nodes, example, stack_of


class Trace(NamedTuple):
    """What Dynamo made of one frame."""

    nodes: Sequence[Node]
    codes: Sequence[CodeType]  # of every function that it entered
    objects: Sequence[Any]  # that it tracked
    changed: Sequence[Any]  # those among them that are older than the frame, and that it changes
    draws_in_python: bool  # from the `random` module, which it does ahead of the graph


# What Dynamo puts for Python's `max` and `min` of a tensor. They treat NaN in another way.
_FOR_MAX_AND_MIN = {torch.clamp, torch.maximum, torch.minimum, torch.clamp_max, torch.clamp_min}
_INTEGER_ARITHMETIC = {
    operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod, operator.neg, operator.getitem,
    operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge, torch.sym_max, torch.sym_min,
    "size", "stride", "numel", "storage_offset",
}  # fmt: skip
# These depend on nothing that differs between two calls of one graph, so tracing or the first check meets them.
_RAISED_ALWAYS_OR_NEVER = {
    "NotImplementedError", "AttributeError", "ImportError", "ModuleNotFoundError", "KeyError", "NameError",
    "StopIteration", "TypeError",
}  # fmt: skip
_COMPILER = str(Path(__file__).parents[1])
_LRU_CACHE = type(functools.cache(int))

_is_cached = WeakKeyDictionary[CodeType, bool]()


def refusal_of(trace: Trace) -> str | None:
    """The reason, with the line that is its cause."""
    rules: tuple[Callable[[Trace], Iterator[str]], ...] = (
        _max_or_min,
        _private_batch_norm,
        _numpy,
        _cached,
        _switched,
        _drawn,
    )
    return next((reason for rule in rules for reason in rule(trace)), None)


def _max_or_min(trace: Trace) -> Iterator[str]:
    for node in trace.nodes:
        if node.target in _FOR_MAX_AND_MIN and {"max", "min"} & _globals_on(line := _line_of(node), trace.codes):
            yield f"Dynamo does not treat NaN as Python's max and min do, at {line}"


def _private_batch_norm(trace: Trace) -> Iterator[str]:
    for node in trace.nodes:
        if getattr(node.target, "__name__", "").startswith(("_batch_norm_with_update", "_native_batch_norm_legit")):
            yield f"a traced {node.name} does not give eager's results on a GPU, at {_line_of(node)}"


def _numpy(trace: Trace) -> Iterator[str]:
    for node in trace.nodes:
        if getattr(getattr(node.target, "f", None), "__module__", "").startswith("torch._numpy"):
            yield f"Dynamo computes NumPy's functions with PyTorch's, at {_line_of(node)}"


def _cached(trace: Trace) -> Iterator[str]:
    """Dynamo ignores `lru_cache`, so a graph would compute anew a tensor that eager keeps.

    That is the same tensor if it is made from numbers alone. It is not if it is random, or is made from other tensors.
    """
    codes = [code for code in trace.codes if not code.co_filename.startswith(_COMPILER)]  # each entry is a new one
    if new := [code for code in codes if code not in _is_cached]:  # the search takes a fifth of a second
        wrappers = [each for each in gc.get_objects() if type(each) is _LRU_CACHE]
        cached = {getattr(getattr(each, "__wrapped__", None), "__code__", None) for each in wrappers}
        _is_cached.update({code: code in cached for code in new})
    places = {(code.co_filename, code.co_name) for code in codes if _is_cached[code]}
    inside = {node for node in trace.nodes if any((at.file, at.function) in places for at in stack_of(node))}
    for node in filter(inside.__contains__, trace.nodes):
        sources = [source for source in node.all_input_nodes if isinstance(example(source), Tensor)]
        if node.op != "placeholder" and (
            "rand" in str(node.target) or any(s.op == "placeholder" or s not in inside for s in sources)
        ):
            yield f"Dynamo does not keep what lru_cache does, at {_line_of(node)}"


def _switched(trace: Trace) -> Iterator[str]:
    """Dynamo makes a frame's assignments after its graph has run, so a flag would not hold for the steps under it."""
    homes = [each.__name__ if isinstance(each, ModuleType) else type(each).__module__ for each in trace.changed]
    if any(str(home).startswith("torch.backends") for home in homes):
        yield f"it changes a setting of torch.backends, at {_first_use({'backends', 'cudnn', 'matmul'}, trace.codes)}"


def _drawn(trace: Trace) -> Iterator[str]:
    if trace.draws_in_python:
        where = _first_use({"random", "uniform", "randint", "randrange"}, trace.codes)
        yield f"it draws from Python's random, at {where}"


def sets_attributes(trace: Trace) -> bool:
    """Whether it changes an object or a container that outlives the call. `kernels` puts back what it changes."""
    own = [each for each in trace.changed if not isinstance(each, (Tensor, Proxy))]
    return any(type(each).__module__.partition(".")[0] != "kernels" for each in own)


def handling_function(trace: Trace) -> Line | None:
    """A line in a function that has an `except`, by way of which some operation of the graph is called."""
    places = {(code.co_filename, code.co_name) for code in trace.codes if _has_except(code)}
    lines = (line for node in trace.nodes for line in stack_of(node)) if places else ()
    return next((line for line in lines if (line.file, line.function) in places), None)


def computes_with_sizes(graph: GraphModule) -> bool:
    """Whether it does more with dynamic sizes than integer arithmetic, which SymPy may not follow for all of them."""
    numbers = torch.SymInt, torch.SymFloat, torch.SymBool
    computed = [node for node in all_nodes(graph) if node.op != "placeholder" and isinstance(example(node), numbers)]
    return any(isinstance(example(node), torch.SymFloat) or node.target not in _INTEGER_ARITHMETIC for node in computed)


def _has_except(code: CodeType) -> bool:
    """Whether it may catch an error that a graph raises on some calls, and not on others."""
    instructions = list(dis.get_instructions(code))
    for i, match in enumerate(instructions):
        if "EXC_MATCH" in match.opname:
            last = instructions[i - 1]
            caught = instructions[i - 1 - last.argval : i - 1] if last.opname == "BUILD_TUPLE" else [last]
            if any(each.opname != "LOAD_GLOBAL" or each.argval not in _RAISED_ALWAYS_OR_NEVER for each in caught):
                return True
    return "PUSH_EXC_INFO POP_TOP" in " ".join(each.opname for each in instructions) or "suppress" in code.co_names


def _line_of(node: Node) -> Line:
    return (stack_of(node) or [Line("an unknown file", 0, "")])[-1]


def _lines(code: CodeType) -> Iterator[tuple[int, dis.Instruction]]:
    starts, number = dict(dis.findlinestarts(code)), code.co_firstlineno
    for instruction in dis.get_instructions(code):
        yield (number := starts.get(instruction.offset) or number), instruction


def _globals_on(line: Line, codes: Sequence[CodeType]) -> set[str]:
    own = [code for code in codes if (code.co_filename, code.co_name) == (line.file, line.function)]
    return {
        i.argval for code in own for number, i in _lines(code) if number == line.number and i.opname == "LOAD_GLOBAL"
    }


def _first_use(names: set[str], codes: Sequence[CodeType]) -> Line:
    uses = (
        Line(code.co_filename, number, code.co_name)
        for code in codes
        for number, instruction in _lines(code)
        if isinstance(instruction.argval, str) and instruction.argval in names
    )
    return next(uses, Line(codes[-1].co_filename, codes[-1].co_firstlineno, codes[-1].co_name))
