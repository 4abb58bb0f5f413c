"""What the compiler needs from Dynamo beyond its public interface. If a name is gone, the graph runs eagerly."""

from __future__ import annotations

import copy
import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterable, Sequence
from functools import partialmethod
from pathlib import Path
from types import CodeType
from typing import Any

import torch
from torch import Tensor, nn
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo import config, exc
from torch._dynamo.eval_frame import remove_from_cache
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import GlobalStateSource
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.variables import ConstantVariable, TensorVariable
from torch._dynamo.variables import torch as torch_variables
from torch._guards import CompileContext, TracingContext
from torch.fx import GraphModule, Interpreter, Node

from .nodes import symbolic
from .settings import kernel_settings

# Dynamo raises these through a back end to trace again, for example with a float as a constant.
RETRACING = (exc.RestartAnalysis,)
SkipFrame = exc.SkipFrame  # from a back end, it has the frame's own Python run

_QUESTIONS = {"is_compiling", "is_dynamo_compiling", "is_exporting"}
_FAST_PATH_QUESTION = "_is_make_fx_tracing"  # `nn.MultiheadAttention` asks it, and then leaves its fused kernel
_TOLD_THE_TRUTH = ("torch", "fusenorm", "kernels")  # their code for a compiler computes what their eager code does
_RESHAPES = ("view", "reshape", "view_as", "reshape_as", "unflatten", torch.reshape)
_RESPELLED = {"addcdiv", "addcdiv_", "addcmul_"}  # with `value=`, Dynamo writes these as several operations
_FOR_BLOCKS = {"skip_nnmodule_hook_guards": False, "specialize_float": True, "trace_numpy": False}
_retraced = weakref.WeakSet[Any]()  # the compiles that take eager's branches
_thread = threading.local()
_closure_patcher = config._make_closure_patcher
_dynamos_answers: Any = torch_variables.tracing_state_functions


def _answers() -> dict[Any, Any]:
    """What `torch.compiler.is_compiling()` and its kind say while Dynamo traces. For other back ends, as ever.

    Libraries take another branch under a compiler, which may round differently. No check of a graph could see that.
    """
    answers: dict[Any, Any] = _dynamos_answers()
    if not _takes_eagers_branches():
        return answers
    frame = InstructionTranslator.current_tx().output.current_tx
    trusted = _is_trusted(frame.f_globals) or any(map(_marks_a_cache, (frame, getattr(frame, "parent", None))))
    denied = {_FAST_PATH_QUESTION} | (set() if trusted else _QUESTIONS)
    return answers | {function: False for function in answers if function.__name__ in denied}


torch_variables.tracing_state_functions = _answers  # type: ignore[assignment]


def _compare_with_text(_: TensorVariable, answer: bool, *arguments: Any) -> Any:
    """Wan's VAE asks whether a cached frame `== "Rep"`, at which the Dynamo of PyTorch 2.11 breaks the graph.

    None leaves the comparison to Dynamo.
    """
    other = arguments[-1]  # from PyTorch 2.11 on, the frame comes before it
    is_text = _takes_eagers_branches() and other.is_python_constant() and type(other.as_python_constant()) is str
    return ConstantVariable.create(answer) if is_text else None


for _handler, _answer in {"method___eq__": False, "method___ne__": True}.items():
    if not hasattr(TensorVariable, _handler):
        setattr(TensorVariable, _handler, partialmethod(_compare_with_text, _answer))


def _takes_eagers_branches() -> bool:
    context = CompileContext.try_get()
    return context is not None and (getattr(_thread, "in_block", False) or context in _retraced)


def _is_trusted(namespace: dict[str, Any]) -> bool:
    return namespace.get("__name__", "").partition(".")[0] in _TOLD_THE_TRUTH


def _marks_a_cache(frame: Any) -> bool:
    """transformers asks before it marks a new static cache, since Dynamo refuses to trace that mark."""
    own = frame is not None and frame.f_globals.get("__name__", "").startswith("transformers.")
    return own and "mark_static_address" in frame.f_code.co_names


def follow_eager() -> str | None:
    """Have Dynamo trace again if the frame asked whether it is being compiled, and was told so.

    With `fullgraph=True` eager's branch may be an error. Then it returns where the question was put.
    """
    if _takes_eagers_branches() or (context := CompileContext.try_get()) is None:
        return None
    packages = [sys.modules[name] for name in _TOLD_THE_TRUTH if name in sys.modules]
    roots = tuple(str(Path(package.__file__ or "").parent) + os.sep for package in packages)
    asking = [
        code
        for code in TracingContext.get_traced_code() or ()
        if _FAST_PATH_QUESTION in code.co_names
        or (_QUESTIONS & set(code.co_names) and not code.co_filename.startswith(roots))
    ]
    if not asking:
        return None
    if InstructionTranslator.current_tx().one_graph:
        return f"{asking[0].co_name} in {asking[0].co_filename}"
    _retraced.add(context)
    InstructionTranslator.current_tx().speculation_log.clear()  # the next trace takes another way
    raise exc.TensorifyScalarRestartAnalysis  # the one kind of restart that a back end may ask for


def respelled(graph: GraphModule) -> str | None:
    """What Dynamo has written in operations that round in another way. No check of a graph could see that either."""
    for code in TracingContext.get_traced_code() or ():
        keywords = [names for names in code.co_consts if isinstance(names, tuple)]
        if (names := _RESPELLED & set(code.co_names)) and any("value" in own for own in keywords):
            return f"Dynamo does not keep the rounding of {min(names)}(value=), in {code.co_name}"
    if any(
        getattr(getattr(node.target, "f", None), "__module__", "").startswith("torch._numpy")
        for node in graph.graph.nodes
    ):
        return "Dynamo computes NumPy's functions with PyTorch's"
    return None


def guard_on_surroundings(graph: GraphModule) -> None:
    """Have Dynamo trace again after a change to `kernel_settings`, or to the `forward` of a traced class."""
    stacks = [node.meta.get("nn_module_stack", {}) for node in graph.graph.nodes]
    classes = {cls for stack in stacks for _, cls in stack.values() if isinstance(cls, type)}
    forwards, settings = [(cls, getattr(cls, "forward", None)) for cls in classes], kernel_settings()
    add_guard = GuardBuilder.add_python_lambda_leaf_guard_to_root

    def unchanged() -> bool:
        return kernel_settings() == settings and all(getattr(cls, "forward", None) is own for cls, own in forwards)

    def guard(builder: GuardBuilder, _: Any) -> None:
        text = "fusenorm: the attention's and cuDNN's settings, and the forward of each class"
        add_guard(builder, ["___unchanged()"], [text], closure_vars={"___unchanged": unchanged})

    install_guard(GlobalStateSource().make_guard(guard))


def forget(code: CodeType) -> None:
    """Drop Dynamo's graphs for this code."""
    remove_from_cache(code)


def recompile_limit() -> int:
    return int(config.recompile_limit)


def block_caller(function: Callable[..., Any], limit: int, strict: bool) -> Callable[..., Any]:
    """Calls a compiled block under its own settings. By default Dynamo would miss a hook that is added later.

    `config.patch` would cost a fifth of the host's time for a block.
    """
    change = _closure_patcher(**_FOR_BLOCKS, suppress_errors=not strict, recompile_limit=limit)

    def call(*args: Any, **kwargs: Any) -> Any:
        outer, _thread.in_block = getattr(_thread, "in_block", False), True
        revert = change()
        try:
            return function(*args, **kwargs)
        finally:
            revert()
            _thread.in_block = outer

    return call


def example(node: Node) -> Any:
    """The fake value that Dynamo traced with."""
    return node.meta.get("example_value")


def inputs_of(graph: GraphModule) -> list[Node]:
    return [node for node in graph.graph.nodes if node.op == "placeholder"]


def name_of_input(node: Node) -> str:
    return str(node.target).lower().removeprefix("l_").replace("_modules_", ".").replace("_parameters_", ".").strip("_")


def copy_of(graph: GraphModule) -> GraphModule:
    """For the compiler. A fake view to a batch of one may look channels-last, where the real one does not.

    That is told by the batch's stride, and `unsqueeze` gives the real view's.
    """
    nodes = copy.deepcopy(graph.graph)
    for node in list(nodes.nodes):
        y = example(node) if node.op != "placeholder" and node.target in _RESHAPES else None
        if isinstance(y, Tensor) and y.ndim in (4, 5) and symbolic(y.shape[0]) == symbolic(y.stride(1)) == 1:
            with nodes.inserting_before(node.next):
                one = nodes.call_method("squeeze", (node, 0))
                batch = nodes.call_method("unsqueeze", (one, 0))
            node.replace_all_uses_with(batch, lambda user, one=one: user is not one)
    return GraphModule(graph, nodes)


def written_inputs(graph: GraphModule) -> list[int]:
    """The positions of the inputs that the graph may write to, through any alias.

    Tracing has counted each write in a fake's version. But making a fake counts as one too, if it lies at an offset or
    shares its memory. So where there is a count, the graph runs again on fakes whose versions start at 0.
    """
    fakes = list(map(example, inputs_of(graph)))
    if not (suspects := _written_among(fakes, map(example, graph.graph.nodes))):
        return []
    try:
        mode = fakes[suspects[0]].fake_mode
        again = Interpreter(graph, garbage_collect_values=False)
        with (
            mode,
            mode.shape_env.ignore_fresh_unbacked_symbols(),
            enable_python_dispatcher(),
            torch.set_grad_enabled(torch.is_grad_enabled()),  # the graph may leave it changed
        ):
            again.run(*[t.data if isinstance(t, Tensor) else t for t in fakes])
    except Exception:  # it takes a gradient, say
        return suspects
    return _written_among(fakes, again.env.values())


def _written_among(inputs: Sequence[Any], values: Iterable[Any]) -> list[int]:
    """`t.data` has a version of its own, so every value of the graph is looked at."""
    written = {_storage_of(t) for t in values if isinstance(t, Tensor) and not t.is_inference() and t._version}
    return [
        i for i, t in enumerate(inputs) if isinstance(t, Tensor) and (t.is_inference() or _storage_of(t) in written)
    ]


def _storage_of(t: Tensor) -> Any:
    return t.untyped_storage() if t.layout == torch.strided else id(t)


def has_backward(graph: GraphModule, written: Sequence[int]) -> bool:
    """Whether autograd records how it computes a result, or what it writes to an input."""
    inputs = inputs_of(graph)
    ends = [node for node in graph.graph.output_node().all_input_nodes if node not in inputs]
    ends += [inputs[i] for i in written if torch.is_grad_enabled()]
    return any(isinstance(t := example(node), Tensor) and not t.is_leaf for node in ends)


def has_autograd_function(graph: GraphModule) -> bool:
    """Whether Dynamo has traced a `torch.autograd.Function`. Even run eagerly, its second derivative is then wrong."""
    parts = [part for part in graph.modules() if isinstance(part, GraphModule)]
    traced = torch.ops.higher_order.autograd_function_apply
    return any(node.target is traced for part in parts for node in part.graph.nodes)


def devices_of(graph: GraphModule) -> set[torch.device]:
    return {t.device for node in graph.graph.nodes if isinstance(t := example(node), Tensor)}


def resident_inputs(graph: GraphModule) -> list[int]:
    """The positions of the parameters, the buffers, and tensors that their owner has marked as staying in place."""
    return [
        i
        for i, node in enumerate(inputs_of(graph))
        if isinstance(example(node), nn.Parameter) or node.meta.get("tensor_dict", {}).get("_dynamo_static_input_type")
    ]
