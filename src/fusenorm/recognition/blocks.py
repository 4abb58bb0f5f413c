"""Finding the blocks that a model repeats, with no knowledge of the model."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable

from torch import nn

from .modules import is_scripted

_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)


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


def could_be_block(module: nn.Module) -> bool:
    """Wrappers of a single layer, such as a LoRA layer or a projection with its activation, are too small."""
    if is_scripted(module) or type(module).forward is nn.Module.forward or hasattr(module, "base_layer"):
        return False
    return sum(1 for inner in module.modules() if next(inner.parameters(recurse=False), None) is not None) > 1


def numbers_its_cache(module: nn.Module) -> bool:
    """As the attention of a language model's layer does."""
    return isinstance(vars(module).get("layer_idx"), int)


def _is_cache(cls: type) -> bool:
    """Whether it is one of transformers' classes for keys and values."""
    return any(base.__name__ == "Cache" and base.__module__.startswith("transformers.") for base in cls.__mro__)


is_cache: Callable[[type], bool] = functools.lru_cache(maxsize=256)(_is_cache)
