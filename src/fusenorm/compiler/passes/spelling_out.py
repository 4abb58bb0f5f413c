"""The pass that puts `eager/spelled_out.py` in place of ATen's larger operators.

One that rounds must first pass a self-check, in the dtypes and the layout of its call. That compares PyTorch with
itself, so it compiles nothing.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Graph, Node, map_arg
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import tree_flatten, tree_unflatten

from ...dispatch.selfcheck import Check, Random
from ...eager import spelled_out as spelled
from ...eager.equality import same_bits
from ...eager.strides import suggests_channels_last
from ...runtime.autocast import autocast_to
from ...runtime.device import DTYPES
from ...runtime.private import example_of
from .allow_list import has_cuda_arithmetic, is_overridden
from .nodes import aten, call, calls, eager_arguments, is_tensor, replace, results, sizes, value
from .verdicts import verdict

_EQUAL = "equal"
_CHANNELS = 32
_SIDES = {0: (), 1: (2**15,), 2: (168, 191), 3: (29, 32, 35)}  # so many 16-bit results show a change of an fp32 ulp


def _as_they_are(*arguments: Any) -> tuple[Any, ...]:
    return arguments


class _Spelling(NamedTuple):
    """For its self-check, `options` picks from the call's later arguments, and `sample` makes arguments of those."""

    function: Callable[..., Tensor]
    options: Callable[..., tuple[Any, ...]] | None = None  # None if it rounds nothing
    sample: Callable[..., tuple[Any, ...]] = _as_they_are


class _Case(NamedTuple):
    name: str
    dtype: torch.dtype
    rank: int
    is_contiguous: bool
    options: tuple[Any, ...]  # a dtype stands for a vector with a value for each channel


def _interpolation(is_cubic: bool) -> _Spelling:
    return _Spelling(
        functools.partial(spelled.interpolated, is_cubic),
        lambda size, corners, *factors: (corners,),
        lambda x, corners: (x, [n * 9 // 7 for n in x.shape[2:]], corners),
    )


_SPELLINGS: dict[Any, _Spelling] = {
    aten.batch_norm.default: _Spelling(spelled.batch_norm, _as_they_are),
    aten.sum.dim_IntList: _Spelling(spelled.short_sum, lambda *_: (), lambda x: (x.reshape(32, 16, -1), [1])),
    aten.max_pool2d_with_indices.default: _Spelling(spelled.max_pool),
    aten.avg_pool2d.default: _Spelling(spelled.average_pool, _as_they_are),
    **{getattr(aten, name.format(rank)).default: _Spelling(functools.partial(spelled.nearest, "exact" in name))
       for name in ("upsample_nearest{}d", "_upsample_nearest_exact{}d") for rank in (1, 2, 3)},
    **{getattr(aten, f"upsample_{name}").default: _interpolation("cubic" in name)
       for name in ("linear1d", "bilinear2d", "trilinear3d", "bicubic2d")},
    aten.index_select.default: _Spelling(spelled.selected),
    aten.embedding.default: _Spelling(spelled.embedded),
    aten.gather.default: _Spelling(spelled.gathered),
    aten.roll.default: _Spelling(spelled.rolled),
    aten.pixel_shuffle.default: _Spelling(spelled.shuffled),
    aten.pixel_unshuffle.default: _Spelling(spelled.unshuffled),
    **{getattr(aten, f"{kind}_pad{rank}d").default: _Spelling(functools.partial(spelled.padded, kind == "reflection"))
       for kind in ("reflection", "replication") for rank in (1, 2, 3)},
}  # fmt: skip


def spell_out(graph: Graph) -> None:
    for node in calls(graph, *_SPELLINGS):
        result = node if is_tensor(node) else results(node)[0] if results(node).keys() == {0} else None
        if result is None or not _is_served(node, result):
            continue
        with value(result).fake_mode, torch.no_grad(), autocast_to(value(result).device.type, None):
            if (steps := _traced(node)) and _is_proven(node):
                (copy := _inlined(steps, node)).meta["val"] = value(result)  # later passes go by eager's strides
                replace(result, copy)
    graph.eliminate_dead_code()


def _is_served(node: Node, result: Node) -> bool:
    x, tensors = value(node.args[0]), [t for t in (result, *node.all_input_nodes) if is_tensor(t)]
    if any(0 in sizes(t) or value(t).device != x.device for t in tensors) or x.dtype not in DTYPES:
        return False
    if any(example_of(n) is None for t in tensors for n in value(t).shape):  # a size that depends on the data
        return False
    return has_cuda_arithmetic(x.device) and not is_overridden(node, x.device)


def _traced(node: Node) -> Graph | None:
    """Its placeholders stand for the nodes among the call's arguments, in order."""
    given, structure = tree_flatten((node.args, dict(node.kwargs)))
    fakes = [fake for x, fake in zip(given, tree_flatten(eager_arguments(node))[0], strict=True) if isinstance(x, Node)]

    def steps(*values: Any) -> Tensor:
        own = iter(values)
        args, kwargs = tree_unflatten([next(own) if isinstance(x, Node) else x for x in given], structure)
        return _SPELLINGS[node.target].function(*args, **kwargs).clone()

    try:
        traced: Graph = make_fx(steps)(*fakes).graph
    except spelled.Declined:
        return None
    return traced


def _inlined(steps: Graph, node: Node) -> Node:
    given = [x for x in tree_flatten((node.args, dict(node.kwargs)))[0] if isinstance(x, Node)]
    copies = dict(zip(steps.find_nodes(op="placeholder"), given, strict=True))
    for step in steps.nodes:
        if step.op == "call_function":
            is_view = step.target in (aten.view.default, aten._unsafe_view.default)  # of eager's strides
            target = aten.reshape.default if is_view else step.target
            args, kwargs = map_arg((step.args, step.kwargs), copies.__getitem__)
            copies[step] = call(node, target, *args, **kwargs)
    return copies[steps.output_node().all_input_nodes[0]]


def _is_proven(node: Node) -> bool:
    spelling, (x, *others) = _SPELLINGS[node.target], eager_arguments(node)[0]
    if spelling.options is None:
        return True
    options = tuple(t.dtype if isinstance(t, Tensor) else t for t in spelling.options(*others))
    is_contiguous = x.is_contiguous() and not suggests_channels_last(x.shape, x.stride())
    case = _Case(str(node.target), x.dtype, x.ndim, is_contiguous, options)
    return bool(verdict(Check(repr(case), case.name, functools.partial(_try, case), _EQUAL), x.device) == _EQUAL)


def _try(case: _Case, random: Random) -> str:
    """PyTorch may take the kernel for contiguous data also where the data is not."""
    target = next(target for target in _SPELLINGS if str(target) == case.name)
    x = random(2 if case.rank > 2 else 2**16, _CHANNELS, *_SIDES[min(case.rank - 2, 3)]).to(case.dtype)
    options = [random(_CHANNELS).exp().to(each) if isinstance(each, torch.dtype) else each for each in case.options]
    for own in [x] if case.is_contiguous else [x, x.movedim(1, -1).contiguous().movedim(-1, 1)]:
        arguments = _SPELLINGS[target].sample(own, *options)
        if not same_bits(_SPELLINGS[target].function(*arguments), target(*arguments)):
            return "differs"
    return _EQUAL
