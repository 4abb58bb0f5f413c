"""Guards on what Dynamo takes to be fixed: the traced methods, the environment, and some of PyTorch's settings."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from types import CodeType
from typing import Any

from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import AttrSource, GlobalStateSource
from torch.fx import GraphModule
from torch.nn import Parameter

from ...sites.settings import differ_only_in_order, kernel_settings
from .checkpoints import is_recomputing
from .graphs import inputs_of
from .refusals import Trace

# The prefixes of the variables that change while a frame compiles.
_COMPILERS_OWN = ("TORCH", "_TORCH", "TRITON", "PYTEST")


def guard_on_surroundings(trace: Trace) -> None:
    methods, environment, settings = _traced_methods(trace), _environment_guard(trace.codes), list[Any]()

    def unchanged() -> bool:
        for cls, name, attribute, function, code in methods:
            if getattr(cls, name, None) != attribute or function.__code__ is not code:
                return False
        # Eager's recomputation works only if it gets the forward's attention, in whatever order it asks.
        if (now := kernel_settings()) != settings and not (is_recomputing() and differ_only_in_order(now, settings)):
            return False
        return environment is None or environment()

    def guard(builder: GuardBuilder, _: Any) -> None:
        # No earlier: a traced `with` holds until now, and a process's first attention sets the order of its back ends.
        settings[:] = kernel_settings()
        text = "fusenorm: the traced methods, the environment, and the settings of the attention and cuDNN"
        builder.add_python_lambda_leaf_guard_to_root(
            ["___unchanged()"], [text], closure_vars={"___unchanged": unchanged}
        )

    install_guard(GlobalStateSource().make_guard(guard))


def guard_on_global_state(builder: Any, _: Any) -> None:
    """In place of Dynamo's own, which would fail in a recomputation on a GPU's thread for its number of CPU threads.

    That thread takes the number that was last set anywhere, and a `DataLoader`'s thread for pinning sets it to 1.
    """
    state = builder.check_fn_manager.global_state = builder.check_fn_manager.output_graph.global_state_guard

    def unchanged() -> bool:
        return bool(state.check() or (state.reason().split() == ["num_threads"] and is_recomputing()))

    text = "fusenorm: PyTorch's global state, such as the grad mode and autocast"
    builder.add_python_lambda_leaf_guard_to_root(
        ["___unchanged()"], [text], closure_vars={"___unchanged": unchanged}, is_epilogue=False
    )


def guard_on_grad_dtypes(graph: GraphModule, inputs: Sequence[Any]) -> None:
    """Those of the weights. FSDP2 changes them between the passes of one step."""
    for node, weight in zip(inputs_of(graph), inputs, strict=True):
        if isinstance(weight, Parameter) and weight.requires_grad:
            install_guard(
                AttrSource(vars(node)["_dynamo_source"], "grad_dtype").make_guard(GuardBuilder.CONSTANT_MATCH)
            )


def _traced_methods(trace: Trace) -> list[tuple[type, str, Any, Any, CodeType]]:
    """Each as a class, a name, what the class has under that name, and the function behind that with its code.

    A base's method is listed under the base too, where `super()` finds it.
    """
    stacks = [node.meta.get("nn_module_stack", {}) for node in trace.nodes]
    classes = {cls for stack in stacks for _, cls in stack.values() if isinstance(cls, type)}
    codes, found = set(trace.codes), dict[tuple[type, str], tuple[Any, Any, CodeType]]()
    for cls in classes.union(map(type, trace.objects)):
        for base in cls.__mro__:
            for name, member in vars(base).items():
                function = getattr(member, "fget", None) or getattr(member, "__func__", member)
                if getattr(function, "__code__", None) in codes or (
                    name == "forward" and hasattr(function, "__code__")
                ):
                    found |= {(each, name): (getattr(each, name), function, function.__code__) for each in (cls, base)}
    return [(*key, *values) for key, values in found.items() if key[0].__module__ != "torch.nn.modules.module"]


def _environment_guard(codes: Sequence[CodeType]) -> Callable[[], bool] | None:
    """None unless the frame reads the environment. Which variables it reads may be computed, so all are watched."""
    if not any({"environ", "getenv"} & set(code.co_names) for code in codes):
        return None
    named = {constant for code in codes for constant in code.co_consts if isinstance(constant, str)}

    def watched() -> dict[str, str]:
        return {name: text for name, text in os.environ.items() if name in named or not name.startswith(_COMPILERS_OWN)}

    raw: Any = getattr(os.environ, "_data", os.environ)  # which compares a hundred times as quickly
    traced, last = watched(), dict(raw)

    def unchanged() -> bool:
        if raw != last and watched() == traced:
            last.clear()
            last.update(raw)
        return bool(raw == last)

    return unchanged
