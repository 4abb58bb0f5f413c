"""What the compiler needs from Dynamo beyond its public interface. If a name is gone, the graph runs eagerly."""

from __future__ import annotations

import contextlib
import copy
import os
import sys
import threading
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from torch._dynamo import config, exc
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.variables import torch as torch_variables
from torch._guards import CompileContext, TracingContext
from torch.fx import GraphModule, Node

# Dynamo raises these through a back end to trace again, for example with a float as a constant.
RETRACING = (exc.RestartAnalysis,)

_QUESTIONS = {"is_compiling", "is_dynamo_compiling"}
_TOLD_THE_TRUTH = ("torch", "fusenorm")  # packages whose code for a compiler computes what their eager code does
_retraced = weakref.WeakSet[Any]()  # the compiles that take eager's branches
_thread = threading.local()
_dynamos_answers: Any = torch_variables.tracing_state_functions


def _answers() -> dict[Any, Any]:
    """What `torch.compiler.is_compiling()` and its kind say while Dynamo traces. For other back ends, as ever.

    Libraries take another branch under a compiler, which may round differently. No check of a graph could see that.
    """
    answers: dict[Any, Any] = _dynamos_answers()
    if _takes_eagers_branches() and not _is_trusted(InstructionTranslator.current_tx().output.current_tx.f_globals):
        return answers | {function: False for function in answers if function.__name__ in _QUESTIONS}
    return answers


torch_variables.tracing_state_functions = _answers  # type: ignore[assignment]


def _takes_eagers_branches() -> bool:
    context = CompileContext.try_get()
    return context is not None and (getattr(_thread, "in_block", False) or context in _retraced)


def _is_trusted(namespace: dict[str, Any]) -> bool:
    return namespace.get("__name__", "").partition(".")[0] in _TOLD_THE_TRUTH


def follow_eager() -> str | None:
    """Have Dynamo trace again if the frame asked whether it is being compiled, and was told so.

    With `fullgraph=True` eager's branch may be an error. Then it returns where the question was put.
    """
    if _takes_eagers_branches() or (context := CompileContext.try_get()) is None:
        return None
    roots = tuple(str(Path(sys.modules[name].__file__ or "").parent) + os.sep for name in _TOLD_THE_TRUTH)
    traced = TracingContext.get_traced_code() or ()
    asking = [code for code in traced if _QUESTIONS & set(code.co_names) and not code.co_filename.startswith(roots)]
    if not asking:
        return None
    if InstructionTranslator.current_tx().one_graph:
        return f"{asking[0].co_name} in {asking[0].co_filename}"
    _retraced.add(context)
    InstructionTranslator.current_tx().speculation_log.clear()  # the next trace takes another way
    raise exc.TensorifyScalarRestartAnalysis  # the one kind of restart that a back end may ask for


def recompile_limit() -> int:
    return int(config.recompile_limit)


@contextlib.contextmanager
def tracing_a_block(limit: int, strict: bool) -> Iterator[None]:
    """Dynamo's settings for one call of a block. By default it would miss a hook that is added after the compile."""
    outer, _thread.in_block = getattr(_thread, "in_block", False), True
    try:
        with config.patch(
            skip_nnmodule_hook_guards=False, specialize_float=True, suppress_errors=not strict, recompile_limit=limit
        ):
            yield
    finally:
        _thread.in_block = outer


def example(node: Node) -> Any:
    """The fake value that Dynamo traced with."""
    return node.meta.get("example_value")


def inputs_of(graph: GraphModule) -> list[Node]:
    return [node for node in graph.graph.nodes if node.op == "placeholder"]


def name_of_input(node: Node) -> str:
    return str(node.target).lower().removeprefix("l_").replace("_modules_", ".").replace("_parameters_", ".").strip("_")


def copy_of(graph: GraphModule) -> GraphModule:
    return GraphModule(graph, copy.deepcopy(graph.graph))


def written_inputs(graph: GraphModule) -> list[int]:
    """The positions of the inputs that the graph may write to. Tracing has written to their fake tensors."""
    fakes = enumerate(map(example, inputs_of(graph)))
    return [i for i, t in fakes if isinstance(t, Tensor) and (t.is_inference() or t._version)]


def resident_inputs(graph: GraphModule) -> list[int]:
    """The positions of the parameters, the buffers, and tensors that their owner has marked as staying in place."""
    return [
        i
        for i, node in enumerate(inputs_of(graph))
        if isinstance(example(node), nn.Parameter) or node.meta.get("tensor_dict", {}).get("_dynamo_static_input_type")
    ]
