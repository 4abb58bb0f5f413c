"""What is changed in Dynamo while it compiles one frame for fusenorm. All is put back when that compile ends.

A back end is first called when a frame has been traced, which is too late. So one wrapper stays around the function
that compiles a frame. It hands the compiles of other back ends straight on.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import sys
import threading
import traceback
import warnings
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from types import CodeType
from typing import Any, NoReturn, Protocol

import torch
from torch._C._dynamo.eval_frame import _FrameAction, _FrameExecStrategy
from torch._dynamo import config, convert_frame, exc, trace_rules
from torch._dynamo.eval_frame import remove_from_cache
from torch._dynamo.guards import GuardBuilder
from torch._dynamo.output_graph import OutputGraph
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.types import ConvertFrameReturn
from torch._dynamo.utils import orig_code_map
from torch._dynamo.variables import torch as torch_variables
from torch._dynamo.variables.base import AttributeMutationExisting, ValueMutationExisting
from torch._dynamo.variables.builder import GraphArg
from torch._guards import TracingContext
from torch.fx import GraphModule

from ...runtime import waiting
from ...runtime.autocast import may_keep_casts
from ...runtime.replacing import generators_left_alone, replaced
from . import composites
from .calls import as_python_does_them
from .gate import Handler, Translation, gated
from .graphs import all_nodes
from .guards import guard_on_global_state, guard_on_surroundings
from .refusals import Trace, refusal_of, sets_attributes

# Dynamo raises these through a back end to trace again, for example with a float as a constant.
RETRACING = (exc.RestartAnalysis,)

_QUESTIONS = {"is_compiling", "is_dynamo_compiling", "is_exporting"}
_FAST_PATH_QUESTION = "_is_make_fx_tracing"  # `nn.MultiheadAttention` asks it, and then leaves its fused kernel
_PACKAGES_THAT_SEE_IS_COMPILING = ("torch", "fusenorm", "kernels")  # their branch for a compiler computes the same
_SETTINGS = {
    "rewrite_assert_with_torch_assert": False,  # that raises another type, and on a GPU ends the process's use of it
    "skip_nnmodule_hook_guards": False,
    "specialize_float": False,
    "trace_numpy": False,
}
_WHERE_KNOWN = {
    "enable_dynamo_decompositions": False,  # later releases no longer look up the methods that `calls` replaces
}
_MADE_BEFORE = AttributeMutationExisting, ValueMutationExisting
_STATEFUL = "it sets attributes, so its checkpoint's recomputation might take another graph"
_MOST_FAILURES = 8  # of one frame's tracing, before it gets no more graphs. Bad input fails too

_dynamos_compile = convert_frame._compile
_dynamos_answers: Any = torch_variables.tracing_state_functions
_compile_subgraph = OutputGraph.compile_subgraph
_made_graph_input = GraphArg.__post_init__
_thread = threading.local()
_failures = weakref.WeakKeyDictionary[CodeType, int]()


class Owner(Protocol):
    """A back end of ours."""

    limit: int | None  # of the graphs of one frame, if it is not Dynamo's
    retraces: int  # which do not count towards that
    entries: list[CodeType]  # frames that may do no tensor's work on one call, and some on the next

    def broke(self, where: str, reason: str) -> None: ...

    def failed(self, error: Exception, by_bad_input: bool) -> None: ...

    def idle(self, python: Callable[[], Any], arguments: Any) -> Any: ...

    def put_off(self) -> None: ...

    def declines(self, code: CodeType, variables: dict[str, Any]) -> bool: ...

    def refused(self, reason: str) -> Handler: ...

    def stock(self, reason: str) -> Handler: ...


@dataclass
class Frame:
    """The frame that is being compiled. Its last four fields are set when its tracing ends."""

    owner: Any
    takes_eagers_branches: bool = True
    may_keep_casts: bool = field(default_factory=may_keep_casts)  # asked now, since Dynamo leaves inference mode
    at_end: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)
    asked: list[CodeType] = field(default_factory=list)  # the functions that were told that nothing is compiling
    trace: Trace | None = None
    is_complete: bool = False  # it runs to its end with no graph break
    refusal: str | None = None
    has_graph: bool = False


def current_frame() -> Frame | None:
    return getattr(_thread, "frame", None)


def serve(owner_of: Callable[[Any, dict[str, Any]], Owner | None]) -> None:
    """`owner_of` takes a back end and the options that `torch.compile` gave it. It says None if that is not ours."""
    signature = inspect.signature(_dynamos_compile)

    def compile_frame(*args: Any, **kwargs: Any) -> Any:
        given = (bound := signature.bind(*args, **kwargs)).arguments
        # Under DDP, Dynamo would cut each graph at the buckets, and so change the order in which gradients are added.
        splitter = getattr(given["compiler_fn"], "__self__", None)
        backend = given["compiler_fn"] = getattr(splitter, "backend_compile_fn", given["compiler_fn"])
        while hasattr(backend, "_torchdynamo_orig_backend"):
            backend = backend._torchdynamo_orig_backend
        owner = owner_of(getattr(backend, "compiler_fn", backend), getattr(backend, "kwargs", {}))
        if owner is None:
            return _dynamos_compile(*args, **kwargs)
        if owner.declines(given["code"], given["locals"]):
            return _skipped_once()
        if not waiting.may_stall():
            owner.put_off()
            return _skipped_once()
        waiting.note(waiting.AGAIN)
        with waiting.stall():
            compile = functools.partial(_dynamos_compile, *bound.args, **bound.kwargs)
            return _compile_ours(owner, given["code"], given["one_graph"], compile)

    convert_frame._compile = compile_frame


def forget(code: CodeType) -> None:
    """Drop Dynamo's graphs for this code."""
    remove_from_cache(code)


def recompile_limit() -> int:
    return int(config.recompile_limit)


def are_floats_fixed() -> bool:
    return bool(config.specialize_float)


def retrace_with_fixed_floats() -> NoReturn:
    config.specialize_float = True  # until the end of this frame's `_changes`
    raise exc.TensorifyScalarRestartAnalysis(restart_reason="a float that changes is more than a tensor's factor")


def _trace_a_sum() -> None:
    with torch.no_grad():
        torch.compile(lambda x: torch.nn.functional.silu(x) + 1, backend="eager")(torch.ones(2, device="cpu"))


FIRST_STEPS = (trace_rules.get_torch_obj_rule_map, _trace_a_sum)  # of a process's first trace


def _skipped_once() -> Any:
    return ConvertFrameReturn(_FrameExecStrategy(_FrameAction.SKIP, _FrameAction.SKIP), False)


def _compile_ours(owner: Owner, code: CodeType, whole: bool, compile: Callable[[], Any]) -> Any:
    """`whole` is `fullgraph=True`."""
    frame = Frame(owner)
    try:
        try:
            with _changes(frame, code):
                result = compile()
        except exc.Unsupported:
            if not (whole and frame.asked):
                raise
            where = f"{frame.asked[0].co_name} in {frame.asked[0].co_filename}"
            text = f"with fullgraph=True, {where} takes its branch for compilers, which may not be eager's"
            warnings.warn(f"fusenorm: {text}", stacklevel=1)
            with _changes(frame := Frame(owner, takes_eagers_branches=False), code):
                result = compile()
    except (exc.Unsupported, exc.UserError) as error:
        owner.broke(_place(getattr(error, "real_stack", None), code), _first_line(error))
        raise
    except exc.BackendCompilerFailed as error:
        raise error.inner_exception from error.inner_exception.__cause__  # only `strict=True` lets one out
    except Exception as error:
        if whole and not isinstance(error, exc.TorchRuntimeError):
            raise
        count = _failures[code] = _failures.get(code, 0) + 1
        owner.failed(error, by_bad_input=isinstance(error, exc.TorchRuntimeError) and count < _MOST_FAILURES)
        if count < _MOST_FAILURES:
            return _skipped_once()
        return ConvertFrameReturn(_FrameExecStrategy(_FrameAction.RUN_ONLY, _FrameAction.DEFAULT), True)
    if (guarded := result.guarded_code) is not None and (frame.refusal or frame.has_graph or frame.is_complete):
        handler = owner.refused(frame.refusal) if frame.refusal else None if frame.has_graph else owner.idle
        stateful = owner.stock(_STATEFUL) if frame.trace and sets_attributes(frame.trace) else None
        fits = guarded.guard_manager.check
        guarded.code = gated(code, Translation(guarded.code, frame.is_complete, fits, handler, stateful, owner.refused))
        orig_code_map[guarded.code] = code
    return result


@contextlib.contextmanager
def _changes(frame: Frame, code: CodeType) -> Iterator[None]:
    known = {name: setting for name, setting in _WHERE_KNOWN.items() if hasattr(config, name)}
    limit = {}
    if frame.owner.limit:  # the second counts the calls whose tracing was put off, too
        limit = {
            "recompile_limit": frame.owner.limit + max(frame.owner.retraces, 0),
            "accumulated_recompile_limit": sys.maxsize,
        }
    with frame.at_end as stack:
        stack.enter_context(
            config.patch(_SETTINGS | known | limit | {"allow_empty_graphs": code in frame.owner.entries})
        )
        stack.enter_context(composites.as_aten_has_them())
        for change in (
            replaced(_thread, "frame", frame),
            replaced(OutputGraph, "compile_subgraph", _end_of_trace),
            replaced(GraphArg, "__post_init__", _erased_at_the_end),
            replaced(GuardBuilder, "GLOBAL_STATE", guard_on_global_state),
            replaced(torch_variables, "tracing_state_functions", _answers),
            *as_python_does_them(),
            generators_left_alone(lambda: frame.trace is None or frame.trace.draws_in_python),
        ):
            stack.enter_context(change)
        yield


def _end_of_trace(output: Any, tx: Any, *args: Any, **kwargs: Any) -> Any:
    if (frame := current_frame()) is not None:
        reason, effects = kwargs.get("reason") or args[0], output.side_effects
        older = [each for each in effects.keepalive if isinstance(effects[each].mutation_type, _MADE_BEFORE)]
        changed = [each for each in older if effects.is_modified(effects[each])]
        parts = [part for part in output.nn_modules.values() if isinstance(part, GraphModule)]
        frame.trace = trace = Trace(
            [*output.graph.nodes, *(n for part in parts for n in all_nodes(part))],
            list(TracingContext.get_traced_code() or ()),
            list(effects.keepalive),
            changed,
            bool(output.random_calls),
        )
        frame.is_complete, frame.refusal, frame.has_graph = not reason.graph_break, refusal_of(trace), False
        if reason.graph_break:
            frame.owner.broke(_place(reason.user_stack, tx.f_code), _first_line(reason.reason))
        guard_on_surroundings(trace)
        frame.at_end.callback(_forget_real_tensors, output.tracing_context, output.tracing_context.fake_mode)
    return _compile_subgraph(output, tx, *args, **kwargs)


def _erased_at_the_end(graph_input: Any) -> None:
    """Each has a weak reference to a real tensor, and every copy of the graph has it too."""
    _made_graph_input(graph_input)
    if (frame := current_frame()) is not None:
        frame.at_end.callback(graph_input.erase)


def _forget_real_tensors(context: Any, tracing_mode: Any) -> None:
    """Dynamo knows them by weak references, and `swap_tensors` refuses a tensor that has one."""
    context.tensor_to_context.clear()
    for mode in (tracing_mode, context.fake_mode):  # by now the second is the back end's
        describer = mode.fake_tensor_converter.meta_converter.describer
        describer.lookup_tensor.clear()
        describer.lookup_storage.clear()


def _answers() -> dict[Any, Any]:
    """What `torch.compiler.is_compiling()` and its kind say while Dynamo traces.

    Libraries take another branch under a compiler, which may round differently.
    """
    answers: dict[Any, Any] = _dynamos_answers()
    if (frame := current_frame()) is None or not frame.takes_eagers_branches:
        return answers
    asking = InstructionTranslator.current_tx().output.current_tx
    package = asking.f_globals.get("__name__", "").partition(".")[0]
    sees = package in _PACKAGES_THAT_SEE_IS_COMPILING or any(
        map(_marks_a_cache, (asking, getattr(asking, "parent", None)))
    )
    denied = {_FAST_PATH_QUESTION} | (set() if sees else _QUESTIONS)
    if denied & set(asking.f_code.co_names):
        frame.asked.append(asking.f_code)
    return answers | {function: False for function in answers if function.__name__ in denied}


def _marks_a_cache(frame: Any) -> bool:
    """transformers asks before it marks a new static cache, since Dynamo refuses to trace that mark."""
    own = frame is not None and frame.f_globals.get("__name__", "").startswith("transformers.")
    return own and "mark_static_address" in frame.f_code.co_names


def _place(stack: list[traceback.FrameSummary] | None, code: CodeType) -> str:
    return f"{stack[-1].filename}:{stack[-1].lineno}" if stack else f"{code.co_filename}:{code.co_firstlineno}"


def _first_line(text: object) -> str:
    return str(text).strip().partition("\n")[0]
