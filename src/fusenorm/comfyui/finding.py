"""Which modules of a model are compiled, by name."""

from __future__ import annotations

from torch import nn

from ..recognition.blocks import convolutional_runs, repeated_blocks
from ..sites import slots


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
    """Each half is one graph, so that its feature maps stay channels-last from one block to the next.

    A half that is given a whole video cuts it up by the GPU's memory as it goes. There, each run of blocks is a graph.
    """
    halves = {name: half for name, half in model.named_children() if name.endswith(("encoder", "decoder"))}
    if halves and not getattr(model, "comfy_has_chunked_io", False):
        return halves
    blocks = set(repeated_blocks(model).values())
    runs = set(convolutional_runs(model, blocks)) - {model, *halves.values()}
    chosen = runs | blocks - {part for run in runs for part in run.modules()}
    return {name: module for name, module in model.named_modules() if module in chosen}
