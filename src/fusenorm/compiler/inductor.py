"""Handing a graph to Inductor. Its private names are used here and in `lowerings`. If they fail, a graph runs eagerly.

Nothing of Inductor's is changed: the settings hold for one compile, and each node is given its own lowering. An entry
of the allow-list becomes a pointwise loop, a move is left to Inductor, and any other ATen operator stays ATen's kernel.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch._functorch import config as autograd_config
from torch._functorch._aot_autograd import graph_compile
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch._guards import TracingContext
from torch._inductor import config, ir, lowering
from torch._inductor.compile_fx import compile_fx, compile_fx_inner
from torch._inductor.custom_graph_pass import CustomGraphPass, CustomPartitionerFn
from torch._inductor.decomposition import select_decomp_table
from torch._inductor.graph import GraphLowering
from torch._inductor.virtualized import V
from torch.fx import Graph, GraphModule, Node
from torch.utils._pytree import tree_leaves

from ..dispatch.graph_operators import DIRECT_NAMES
from ..runtime.overrides import overridden
from ..runtime.replacing import generators_left_alone, replaced
from ..runtime.waiting import Postponed
from ..sites.settings import kernel_settings
from . import parallel_build
from .lowerings import constants, floats, integers
from .passes import sequence, verdicts
from .passes.allow_list import DECOMPOSED, is_move
from .passes.nodes import aten, calls, eager_arguments, is_draw, is_tensor, strides, value, viewed
from .passes.recomputing import recompute
from .tracing import composites

_SETTINGS = {
    # Each of these rewrites arithmetic, or changes a layout that decides how PyTorch sums.
    "use_pre_grad_passes": False,
    "use_joint_graph_passes": False,
    "pattern_matcher": False,
    "constant_and_index_propagation": False,
    "freezing": False,
    "layout_optimization": False,
    "comprehensive_padding": False,
    "use_fast_math": False,
    "triton.codegen_upcast_to_fp32": True,
    "cpp.enable_unsafe_math_opt_flag": False,
    "cpp.enable_floating_point_contract_flag": "off",
    # Inductor stores a value that takes more steps. Ours have three for each of its own, since they round.
    "realize_opcount_threshold": 90,
    # Random numbers must be drawn by eager's kernels, in eager's order.
    "fallback_random": True,
    "reorder_for_locality": False,
    "reorder_for_peak_memory": False,
    # Whatever the process has set for its other compiles.
    "use_post_grad_passes": True,
    "fallback_by_default": False,
    "selective_decompose": False,
    "keep_output_stride": True,
    "assert_indirect_indexing": True,
    "cpp_wrapper": False,
    "coordinate_descent_tuning": False,  # torchao turns it on, and it takes minutes
    "triton.cudagraphs": False,
    "post_grad_custom_pre_pass": None,
}
_OURS = ("aten", "prims", "fusenorm")  # operators of other namespaces have one kernel, which Inductor calls
# Python functions that run the same code as these operators, without the 5 us that a call through `torch.ops` adds.
_SHORTCUTS = {
    aten.mm.default: "torch.mm",
    aten.addmm.default: "torch.addmm",
    aten.bmm.default: "torch.bmm",
    aten._scaled_mm.default: "torch._scaled_mm",
    aten.sum.dim_IntList: "torch.sum",
}


def compiled(graph: GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
    if missing := _SETTINGS.keys() - config.get_config_copy().keys():
        raise LookupError(f"this release of Inductor has no setting {min(missing)}")
    passes = {"post_grad_custom_post_pass": _Pass(), "custom_partitioner_fn": Partition()}
    patches = _SETTINGS | floats.KEEPING_SUBNORMALS | passes
    floats_left_alone = replaced(graph_compile, "tensorify_python_scalars", lambda *_: None)  # see `strengths`
    with composites.as_aten_has_them(), generators_left_alone(), floats_left_alone, parallel_build.building(inputs):
        run: Any = compile_fx(graph, inputs, _without_donation, config_patches=patches, decompositions=decompositions())
    return run  # type: ignore[no-any-return]


@contextlib.contextmanager
def generated_code() -> Iterator[list[str]]:
    """Yields a list that receives each module that Inductor writes, or finds in its cache."""
    modules, before = list[str](), GraphLowering.save_output_code
    GraphLowering.save_output_code = modules.append
    try:
        yield modules
    finally:
        GraphLowering.save_output_code = before


def has_own_kernel(module: str) -> bool:
    return bool(re.search(r"= async_compile\.|^@triton\.jit|torch\.ops\.fusenorm\.", module, re.MULTILINE))


def autograd_settings() -> contextlib.AbstractContextManager[Any]:
    """A backward runs outside autocast, as PyTorch advises. By default it would be compiled for the forward's."""
    settings = {"backward_pass_autocast": "off", "donated_buffer": False, "guess_tangent_strides_as_outputs": True}
    return autograd_config.patch(settings)  # type: ignore[no-any-return]


def base_of(t: Tensor) -> Tensor:
    """The tensor that t is a view of, or else t."""
    return t if t._base is None else t._base


def _without_donation(*args: Any, **kwargs: Any) -> Any:
    """A backward that may overwrite what the forward saved refuses `retain_graph=True`."""
    if (metadata := TracingContext.get().fw_metadata) is not None:
        metadata.bw_donated_idxs = []
    if "get_decomp_fn" in kwargs:  # from PyTorch 2.13. Inductor bypasses its cache if it cannot pickle this
        kwargs["get_decomp_fn"] = decompositions
    with generators_left_alone():  # a backward is compiled when it first runs
        return compile_fx_inner(*args, **kwargs)


def decompositions() -> dict[Any, Callable[..., Any]]:
    return {op: written for op, written in select_decomp_table().items() if op in DECOMPOSED}


class Partition(CustomPartitionerFn):
    def __call__(self, gm: GraphModule, joint_inputs: Any, **kwargs: Any) -> tuple[GraphModule, GraphModule]:
        recompute(gm.graph)
        return min_cut_rematerialization_partition(gm, joint_inputs, **kwargs)

    def uuid(self) -> bytes:
        return source_hash()


class _Pass(CustomGraphPass):
    def __call__(self, graph: Graph) -> None:
        sequence.rewrite(graph)
        _keep_results_out_of_inputs(graph)
        parallel_build.build_chains(graph)
        lowerings = {node: _lowering_of(node) for node in list(graph.nodes) if node.op == "call_function"}
        drawn: list[Any] = []
        lowerings |= {n: functools.partial(_in_turn, drawn, f) for n, f in lowerings.items() if f and is_draw(n)}
        if verdicts.lacking:
            raise Postponed("the worker lacks the verdict of a self-check")
        for node, lower in lowerings.items():
            if "tensors" in node.meta:
                node.args, node.kwargs = node.meta.pop("tensors"), {}
            if lower is not None:
                _retarget(node, lower, getattr(node.target, "__name__", "").replace(".", "_"))
        _restore_output_strides(graph)

    def uuid(self) -> bytes:
        return source_hash() + repr([kernel_settings(), sorted(overridden())]).encode()


@functools.cache
def source_hash() -> bytes:
    """What Inductor's caches know these passes by."""
    root = Path(__file__).parents[1]
    files = sorted(path for folder in ("compiler", "eager", "ops/chain") for path in (root / folder).rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in files)).digest()


def _lowering_of(node: Node) -> Callable[..., Any] | None:
    """None leaves the node to Inductor."""
    target: Any = node.target
    if getattr(target, "namespace", None) not in _OURS or not any(
        isinstance(t, Tensor) for t in tree_leaves(value(node))
    ):
        return None
    if is_move(node) and target in lowering.lowerings:
        if target is aten.full.default:  # Inductor leaves finding this to a decomposition
            node.update_kwarg("dtype", value(node).dtype)
        return None
    for lowering_of in (constants.lowering_of, floats.lowering_of, integers.lowering_of) if is_tensor(node) else ():
        if lower := lowering_of(node):
            return lower
    if target._schema.is_mutable:
        return None
    return functools.partial(_in_aten, target, eager_arguments(node))


def _retarget(node: Node, lower: Callable[..., Any], name: str) -> None:
    def target(*args: Any, **kwargs: Any) -> Any:
        return lower(*args, **kwargs)

    target.__name__ = target.__qualname__ = name
    fake = value(node)  # from torch 2.14, Inductor asks for it again after the passes
    vars(target).update(_inductor_lowering_function=True, _inductor_lowering_output_metadata_fn=lambda *_, **__: fake)
    node.target = target


def _keep_results_out_of_inputs(graph: Graph) -> None:
    """Inductor scatters in place into an input that is written later. The next call would overwrite that result."""
    written = {viewed(node.all_input_nodes[0]) for node in calls(graph, aten.copy_.default)}
    for result in dict.fromkeys(map(viewed, graph.output_node().all_input_nodes if written else ())):
        origin = result
        while origin.op == "call_function" and is_move(origin) and origin.args and isinstance(origin.args[0], Node):
            origin = viewed(origin.args[0])
        if origin in written and origin is not result:
            with graph.inserting_after(result):
                own = graph.call_function(torch.clone, (result,))
            for user in result.users.keys() - {own}:
                user.replace_input_with(result, own)
            own.meta["val"] = value(result).clone()
            _retarget(own, lowering.clone, "copy_of_result")


def _restore_output_strides(graph: Graph) -> None:
    """A backward graph is compiled for the strides of what the forward one saved, so those must be eager's too."""
    output = graph.output_node()
    for node, fake in zip(tree_leaves(output.args), tree_leaves(eager_arguments(output)[0]), strict=True):
        if is_tensor(node) and output in node.users and strides(node) != strides(fake):
            with graph.inserting_before(output):
                restored = graph.call_function(torch.clone, (node,))
            restored.meta["val"] = fake
            _retarget(restored, functools.partial(lowering.constrain_to_fake_tensor, fake_arg=fake), "restride")
            output.replace_input_with(node, restored)


def _in_turn(drawn: list[Any], lower: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Inductor's scheduler would move one draw of random numbers ahead of another, to fuse their readers."""
    earlier = len(V.graph.operations)
    results = lower(*args, **kwargs)
    kernel = [each for each in V.graph.operations[earlier:] if isinstance(each, ir.FallbackKernel)][-1]
    V.graph.additional_buffer_deps[kernel.get_operation_name()].update(each.get_name() for each in drawn[-1:])
    drawn.append(kernel)
    return results


def _in_aten(target: Any, fakes: tuple[Any, Any], /, *args: Any, **kwargs: Any) -> Any:
    args, kwargs = lowering.constrain_to_fake_tensor((args, kwargs), fakes)
    earlier = len(V.graph.operations)
    results = lowering.fallback_handler(target, add_to_fallback_set=False)(*args, **kwargs)
    kernels: list[Any] = V.graph.operations[earlier:]
    for kernel in kernels:
        target = getattr(kernel, "op_overload", None)
        if name := _SHORTCUTS.get(target) or DIRECT_NAMES.get(target):
            kernel.python_kernel_name = name
    return results
