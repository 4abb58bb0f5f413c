"""Where a module's `forward` lives, and whether anything observes its calls.

Offloading, caching and context parallelism wrap `forward` and keep the original in a slot of their own. A rewrite
goes into that slot, so that it runs inside them. The private names of other libraries and of `nn.Module` that this
takes are used here alone. Where one is missing, the module counts as observed: it is called, not fused.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from types import MethodType
from typing import Any

import torch
from torch import nn
from torch.compiler import is_compiling, is_dynamo_compiling
from torch.nn.modules import module as torch_module

from ..runtime.dynamo import constant

REPLICATE = "_replicate_for_data_parallel"  # the method that `nn.DataParallel` copies a module with
PATCH_FUNCTIONS: set[Any] = set()  # the functions behind the `forward` of each kind of patched module
_GETATTR = nn.Module.__getattr__
_CHECKPOINT, _LOSS = "_gradient_checkpointing_func", "_loss_function"


class Patch:
    """The base of what `patch` installs."""

    def serves(self, module: nn.Module) -> bool:
        return True

    def for_copy(self, twin: nn.Module) -> Patch:
        raise NotImplementedError


@dataclass(frozen=True)
class Slot:
    module: nn.Module
    owner: Any  # the module, or one of the references in diffusers' hook registry
    name: str

    def put(self, forward: Callable[..., Any]) -> None:
        setattr(self.owner, self.name, forward)

    def restore(self) -> None:
        if self.owner is self.module and self.name == "forward":
            del self.module.forward
        else:
            self.put(MethodType(type(self.module).forward, self.module))


def is_original(module: nn.Module, forward: Any) -> bool:
    return isinstance(forward, MethodType) and forward.__self__ is module and forward.__func__ is type(module).forward


def holding(module: nn.Module, *tests: Callable[[nn.Module, Any], bool]) -> list[Slot]:
    """The module's slots whose content passes one of the tests."""
    references = getattr(vars(module).get("_diffusers_hook"), "_fn_refs", ())
    slots = [Slot(module, module, "forward"), Slot(module, module, "_old_forward")]
    slots += [Slot(module, reference, name) for reference in references for name in ("forward", "original_forward")]
    return [slot for slot in slots if any(test(module, getattr(slot.owner, slot.name, None)) for test in tests)]


def is_patched(module: nn.Module, forward: Any) -> bool:
    if not isinstance(forward, MethodType):
        return False
    if isinstance(owner := forward.__self__, Patch):
        return is_dynamo_compiling() or owner.serves(module)
    return not is_dynamo_compiling() and owner is module and forward.__func__ in PATCH_FUNCTIONS


def runs_a_patch(module: nn.Module) -> bool:
    """Whether a slot holds the patch, or the module's `forward` is a wrapper around its function."""
    return bool(holding(module, is_patched)) or inspect.unwrap(module.forward) in PATCH_FUNCTIONS


def is_reachable(module: nn.Module) -> bool:
    """Whether the module is patched, or has a slot that `patch` can fill."""
    return bool(holding(module, is_original)) or runs_a_patch(module)


def is_plain(module: nn.Module) -> bool:
    """Whether calling the module would run its class's `forward`, or fusenorm's stand-in for it, and nothing else."""
    try:
        watched = (
            module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks
            or torch_module._global_forward_hooks or torch_module._global_forward_pre_hooks
            or torch_module._global_backward_hooks or torch_module._global_backward_pre_hooks
            or module._compiled_call_impl is not None
        )  # fmt: skip
        if watched or (_traced_has_own_call if is_dynamo_compiling() else _has_own_call)(type(module)):
            return False
    except AttributeError:
        return False
    return is_original(module, forward := module.forward) or is_patched(module, forward)


def watches_a_part(module: nn.Module) -> bool:
    """Whether a module inside it has a forward hook, which may keep a result. `descendants` takes twice as long."""
    parts, seen = children(module), {id(module)}
    for part in parts:
        if part is None:
            continue
        if getattr(part, "_forward_hooks", None):
            return True
        if (registry := getattr(part, "_modules", None)) != {} and id(part) not in seen:
            seen.add(id(part))
            parts += part.children() if registry is None else registry.values()
    return False


def moves_weights_inside(module: nn.Module) -> bool:
    """Whether diffusers or accelerate has wrapped any of its layers, to move or cast it. Casting skips some by name."""
    parts = children(module)
    for part in parts:
        if "forward" in part.__dict__ and not is_unwrapped(part) and "weight" in parameters(part):
            return True
        parts += children(part)
    return False


def is_unwrapped(module: nn.Module) -> bool:
    """Whether neither diffusers nor accelerate has wrapped it, to offload or to cache it."""
    return vars(module).keys().isdisjoint(("_diffusers_hook", "_hf_hook"))


def _has_own_call(cls: type[nn.Module]) -> bool:
    """An export replaces `nn.Module.__call__` for a while, only to follow the calls."""
    if cls.__call__ is not nn.Module.__call__ or cls._call_impl is not nn.Module._call_impl:
        return True
    return cls.__call__ is not cls._wrapped_call_impl and not is_compiling()


_traced_has_own_call = constant(_has_own_call)


def checkpoints_itself(module: nn.Module) -> bool:
    """Whether a layer of transformers would make this call through a checkpoint, inside its own `forward`."""
    state = module.__dict__
    if not (state.get("gradient_checkpointing") and module.training and torch.is_grad_enabled()):
        return False
    code = getattr(type(module).forward, "__code__", None)
    return _CHECKPOINT in state and code is not None and code.co_name == "forward_with_checkpointing"


def inside_its_checkpoint(module: nn.Module, args: Any, kwargs: Any, run: Callable[..., Any]) -> Any:
    """Call such a layer. Its checkpoint gets `run(forward, *args, **kwargs)` in place of the `forward` inside."""
    checkpoint = vars(module)[_CHECKPOINT]

    def substituting(call: Any, *given: Any) -> Any:
        vars(module)[_CHECKPOINT] = checkpoint
        if isinstance(call, functools.partial) and len(call.args) == 1 and call.args[0] is module:
            call = functools.partial(run, call.func, **call.keywords)
        return checkpoint(call, *given)

    vars(module)[_CHECKPOINT] = substituting
    try:
        return type(module).forward(module, *args, **kwargs)
    finally:
        vars(module)[_CHECKPOINT] = checkpoint


def has_loss_function(module: nn.Module) -> bool:
    """As the models of transformers have, whose heads call it."""
    return isinstance(getattr(type(module), "loss_function", None), property)


@contextlib.contextmanager
def with_loss_function(model: nn.Module, function: Callable[..., Any]) -> Iterator[None]:
    state = vars(model)
    own, state[_LOSS] = state.get(_LOSS), function
    try:
        yield
    finally:
        state.pop(_LOSS, None) if own is None else state.update({_LOSS: own})


def has_hub_kernels(module: nn.Module) -> bool:
    """Whether the `kernels` package has replaced a function that the module's `forward` calls."""
    if (functions := vars(module).get("_kernel_funcs")) is None:  # if it wraps `forward`, it keeps them elsewhere now
        return bool(getattr(type(module).forward, "__globals__", {}).get("__name__", "").startswith("kernels."))
    return not all(map(is_plain, functions.values()))


def pre_hooks(module: nn.Module) -> list[Any]:
    return list(vars(module).get("_forward_pre_hooks", {}).values())


def children(module: nn.Module) -> list[Any]:
    registry = vars(module).get("_modules")
    return list(module.children()) if registry is None else [m for m in registry.values() if m is not None]


def descendants(module: nn.Module) -> list[Any]:
    """In half the time that `modules` takes."""
    found, seen = [module], {id(module)}
    for part in found:
        for child in children(part):
            if id(child) not in seen:
                seen.add(id(child))
                found.append(child)
    return found[1:]


def parameters(module: nn.Module) -> Mapping[str, Any]:
    """The module's own, by name. One that has been pruned or parametrized is not among them."""
    found: Mapping[str, Any] = module.__dict__.get("_parameters", {})
    return found


def members(module: nn.Module, names: Sequence[str]) -> list[Any]:
    """`getattr` for each of these parameters or submodules, without the failed lookup that precedes `__getattr__`."""
    state = module.__dict__
    if type(module).__getattr__ is not _GETATTR:
        return [getattr(module, name) for name in names]
    parameters, modules, found = state.get("_parameters", ()), state.get("_modules", ()), []
    for name in names:
        registry = state if name in state else parameters if name in parameters else modules
        found.append(registry[name] if name in registry else getattr(module, name))
    return found


def convolves_as_pytorch(module: nn.Module, cls: type[nn.Module]) -> bool:
    """Whether a convolution's inner step is PyTorch's own. Recipes for seamless pictures replace it."""
    functions = cls.forward, getattr(type(module), "_conv_forward", None)
    homes = {getattr(function, "__globals__", {}).get("__name__") for function in functions}
    return homes == {cls.__module__} and "_conv_forward" not in vars(module)
