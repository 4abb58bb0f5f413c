"""Finding the blocks that a model repeats, with no knowledge of the model."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable, Collection

from torch import nn

from .modules import is_scripted

_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)
_MOST_LAYERS = 128  # with weights. Dynamo takes about 10 ms over each


def repeated_blocks(model: nn.Module) -> dict[str, nn.Module]:
    """The model's blocks by name. None of them is inside another.

    A block is a module with submodules whose class the model names in `_repeated_blocks`, as diffusers' models do, or
    occurs more than once in its containers. One that holds a longer list of blocks is a stage, and is looked into.
    """
    named = {name for module in model.modules() for name in getattr(module, "_repeated_blocks", None) or ()}
    members = [child for module in model.modules() if isinstance(module, _CONTAINERS) for child in module.children()]
    counts = Counter(type(member) for member in members if could_be_block(member))

    def is_block(module: nn.Module) -> bool:
        return type(module).__name__ in named or (counts[type(module)] > 1 and module in listed)

    def is_stage(module: nn.Module) -> bool:
        inner = [type(other) for other in module.modules() if other is not module and is_block(other)]
        return type(module).__name__ not in named and any(counts[cls] > counts[type(module)] for cls in inner)

    listed, blocks = {member for member in members if could_be_block(member)}, {}
    inside: set[nn.Module] = set()
    for name, module in model.named_modules():
        if module not in inside and module is not model and is_block(module) and not is_stage(module):
            blocks[name] = module
            inside.update(module.modules())
    return blocks


def convolutional_runs(model: nn.Module, blocks: Collection[nn.Module]) -> list[nn.Module]:
    """The modules that call several of these blocks one after the other, where all of theirs have convolutions.

    A block's result has eager's layout, so each would change it twice. Such a module is the one that owns the blocks'
    containers, or else a `Sequential` among those. None has so many layers that tracing it is a long stall.
    """

    def called_by(module: nn.Module) -> list[nn.Module]:
        inside = [called_by(child) if is_container(child) else [child] for child in module.children()]
        return [part for parts in inside for part in parts]

    def is_run(module: nn.Module) -> bool:
        own = [part for part in called_by(module) if part in blocks]
        is_whole = len(own) > 1 and len(own) == sum(part in blocks for part in module.modules())
        has_forward = type(module).forward is not nn.Module.forward
        return is_whole and has_forward and all(map(_convolves, own)) and _layers_in(module) <= _MOST_LAYERS

    def is_container(module: nn.Module) -> bool:
        return isinstance(module, _CONTAINERS) and module not in blocks

    if model in blocks or is_scripted(model):
        return []
    return (
        [model] if is_run(model) else [run for child in model.children() for run in convolutional_runs(child, blocks)]
    )


def _convolves(block: nn.Module) -> bool:
    return any(isinstance(layer, (nn.Conv1d, nn.Conv2d, nn.Conv3d)) for layer in block.modules())


def _layers_in(module: nn.Module) -> int:
    return sum(next(inner.parameters(recurse=False), None) is not None for inner in module.modules())


def could_be_block(module: nn.Module) -> bool:
    """Wrappers of a single layer, such as a LoRA layer or a projection with its activation, are too small."""
    if is_scripted(module) or type(module).forward is nn.Module.forward or hasattr(module, "base_layer"):
        return False
    return _layers_in(module) > 1


def numbers_its_cache(module: nn.Module) -> bool:
    """As the attention of a language model's layer does."""
    return isinstance(vars(module).get("layer_idx"), int)


def _is_cache(cls: type) -> bool:
    """Whether it is one of transformers' classes for keys and values."""
    return any(base.__name__ == "Cache" and base.__module__.startswith("transformers.") for base in cls.__mro__)


is_cache: Callable[[type], bool] = functools.lru_cache(maxsize=256)(_is_cache)
