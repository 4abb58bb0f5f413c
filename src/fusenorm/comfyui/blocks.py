"""Which modules are compiled, and a call of one.

Compiled code belongs to the process, and not to a node. ComfyUI runs a node again whenever a LoRA ahead of it changes,
and another checkpoint of the same architecture can use the same graphs.
"""

from __future__ import annotations

import contextlib
import functools
import logging
import warnings
from collections.abc import Callable, Iterator
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch._dynamo import maybe_mark_dynamic

from ..compiler.backend import Backend
from ..compiler.blocks import CompiledBlocks
from ..recognition.blocks import repeated_blocks
from ..runtime.private import switched_off
from ..runtime.trace import Tally, record_fallback
from ..sites import slots
from ..sites.outcomes import Outcome
from ..sites.site import Site
from ..sites.way import Declined
from .layers import Layers, without_polling
from .overlay import Overlay

_MOST_GRAPHS = 32  # for each kind of block. A server sees more kinds of call than Dynamo's 8
_MOST_CAST = 2**28  # bytes of weights that may be cast ahead of one call
_PATCHES = ("patches", "patches_replace", "optimized_attention_override")  # keys of `transformer_options`
_PLACE = ("block", "block_index", "transformer_index", "activations_shape")

_log = logging.getLogger("fusenorm")
_by_kind: dict[Any, CompiledBlocks] = {}
_by_model = WeakKeyDictionary[nn.Module, dict[str, CompiledBlocks]]()

Finder = Callable[[nn.Module], dict[str, nn.Module]]


def graphs() -> list[Outcome]:
    """Each graph that the nodes have made in this process."""
    return [outcome for compiled in _by_kind.values() for outcome in compiled.backend.outcomes]


def of_denoiser(model: nn.Module) -> dict[str, nn.Module]:
    """Its repeated blocks. A UNet never calls its `Sequential`s, but their members one by one."""
    found: dict[str, nn.Module] = {}
    for name, block in repeated_blocks(model).items():
        if isinstance(block, nn.Sequential):
            found |= {f"{name}.{own}": member for own, member in block.named_children() if slots.children(member)}
        else:
            found[name] = block
    return found or {"": model}


def of_autoencoder(model: nn.Module) -> dict[str, nn.Module]:
    """Each half is one graph, so that its feature maps stay channels-last from one block to the next."""
    halves = {name: half for name, half in model.named_children() if name.endswith(("encoder", "decoder"))}
    return halves or repeated_blocks(model)


@contextlib.contextmanager
def compiled(model: nn.Module, find: Finder) -> Iterator[None]:
    """While it is open, the blocks that `find` names go through the compiler."""
    if model not in _by_model:
        _by_model[model] = {name: _shared(block) for name, block in find(model).items()}
    if not _by_model[model]:
        warnings.warn(f"fusenorm: {type(model).__name__} has nothing to compile, and runs as it is", stacklevel=1)
    settled = [graph for graph in graphs() if graph.state != "unchecked"]
    with Overlay() as overlay:
        for name, shared in _by_model[model].items():
            try:
                block = model.get_submodule(name)  # a patcher may have replaced it since
            except AttributeError:
                continue
            if slots.is_original(block, block.forward):
                way = functools.partial(_run, shared, find is of_denoiser)
                overlay.put(block, forward=Site(block, [way]).forward)
            elif not isinstance(getattr(block.forward, "__self__", None), Site):
                record_fallback(type(block).__name__, reason := "something has replaced its forward")
                warnings.warn(f"fusenorm: {type(block).__name__} runs eagerly, since {reason}", stacklevel=1)
        yield
    for graph in graphs():
        if graph.state == "equal" and not any(graph is known for known in settled):
            _log.info("fusenorm: compiled %s, and checked it against eager", graph.name)


def _shared(block: nn.Module) -> CompiledBlocks:
    kind = type(block), *[weight.shape for weight in block.parameters()]
    if kind not in _by_kind:
        _by_kind[kind] = CompiledBlocks(backend := Backend(type(block).__name__), _MOST_GRAPHS)
        backend.while_tracing.append(without_polling)
    return _by_kind[kind]


def _run(
    shared: CompiledBlocks, denoises: bool, block: nn.Module, args: tuple[Any, ...], kwargs: Any, tally: Tally
) -> Any:
    """A `Way`, once it is given its first two arguments."""
    if reason := "gradients are on" if torch.is_grad_enabled() else switched_off():
        return Declined(reason)
    like = next((t for t in (*args, *kwargs.values()) if isinstance(t, Tensor) and t.is_floating_point()), None)
    if like is None:
        return Declined("none of its arguments is a floating-point tensor")
    layers = Layers(block)
    if layers.bytes_to_cast() > _MOST_CAST:
        reason = "too many of its weights are offloaded"
        warnings.warn(f"fusenorm: {type(block).__name__} runs eagerly, since {reason}", stacklevel=1)
        return Declined(reason)
    if denoises:
        args, kwargs = tuple(map(_general, args)), {key: _general(value) for key, value in kwargs.items()}
    with layers.traceable(like):
        return shared(block, args, kwargs, tally)


def _general(argument: Any) -> Any:
    return _of_any_place(argument) if type(argument) is dict else _of_any_length(argument)


def _of_any_place(options: dict[str, Any]) -> dict[str, Any]:
    """A UNet tells each block its place, to look up patches. With none, that would only cost a graph for each place."""
    if "block" not in options or any(options.get(key) for key in _PATCHES):
        return options
    return {key: value for key, value in options.items() if key not in _PLACE}


def _of_any_length(t: Any) -> Any:
    """Tokens, or their RoPE matrices, marked so that the first graph serves every prompt and resolution."""
    if type(t) is not Tensor or not (t.ndim == 3 or (t.ndim > 4 and t.shape[-2:] == (2, 2))):
        return t
    marked = t.detach()  # the mark is an attribute, and the caller's tensor must not keep it
    maybe_mark_dynamic(marked, [1] if t.ndim == 3 else list(range(1, t.ndim - 3)))
    return marked
