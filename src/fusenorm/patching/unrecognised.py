"""The parts of a model that `patch` leaves unfused, and that a user would expect it to fuse."""

from __future__ import annotations

from collections.abc import Container, Mapping

from torch import nn

from ..recognition.blocks import repeated_blocks
from .rewrite import Rewrite


def unrecognised_in(model: nn.Module, rewrites: Mapping[nn.Module, Rewrite]) -> Container[nn.Module]:
    """Its repeated blocks and its norms that are not among `rewrites`. A norm is told by the name of its class."""
    served = {part for module, rewrite in rewrites.items() if rewrite.covers_parts for part in module.modules()}
    rewritten = {module for module, rewrite in rewrites.items() if not rewrite.leaf and not rewrite.processor}
    blocks = [block for block in repeated_blocks(model).values() if rewritten.isdisjoint(block.modules())]
    norms = [module for module in model.modules() if "norm" in type(module).__name__.lower()]
    return {module for module in (*blocks, *norms) if module not in rewrites and module not in served}
