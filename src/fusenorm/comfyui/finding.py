"""Which modules of a model get a site, by name."""

from __future__ import annotations

from torch import nn

from ..recognition.blocks import convolutional_runs, repeated_blocks
from ..sites import slots
from .deferring import is_known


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
    """The halves whose work can be deferred. Of any other kind, what `fusenorm.compile` would compile."""
    halves = {name: half for name, half in model.named_children() if name.endswith(("encoder", "decoder"))}
    known = {half for half in halves.values() if is_known(half)}
    blocks = set(repeated_blocks(model).values()) - {part for half in known for part in half.modules()}
    runs = set(convolutional_runs(model, blocks)) - {model}  # whose `decode` is called, and not its `forward`
    chosen = known | runs | blocks - {part for run in runs for part in run.modules()}
    return {name: module for name, module in model.named_modules() if module in chosen} or halves
