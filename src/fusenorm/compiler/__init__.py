"""`compile`, and the "fusenorm" back end of `torch.compile`: Dynamo and Inductor, with eager's bits.

    blocks, sites   which modules are compiled, and how a call reaches Dynamo
    backend         compiles each graph, and has `check` hold it against eager on its first call
    passes          rewrite the graph's ATen operators: `spellings`, then `chains` around each norm, then `convolutions`
    table           what may be fused. Everything else stays ATen's kernel, on eager's strides
    inductor        fuses the rest of the table's entries, allocates and schedules. The chains are built `meanwhile`

The table is the guarantee, and the check is the net. Importing this package imports neither Dynamo nor Inductor.
"""

from __future__ import annotations

import importlib
import warnings
from typing import Any

from torch import nn
from torch.nn.parameter import is_lazy

from ..patching import Report, models_of, patch, slots, unpatch
from ..patching.attachment import attached
from ..patching.families import autoencoders
from ..patching.installed import chosen_for
from ..patching.rewrite import OptionalRewrite
from ..recognition.blocks import repeated_blocks
from ..recognition.modules import is_scripted
from . import sites
from .backend import Backend
from .report import CompileReport

__all__ = ["compile"]


def compile(model_or_pipeline: Any, *, cuda_graphs: bool = False, strict: bool = False) -> Report:
    """Make any model faster, in place, with the same bits. `unpatch` undoes it.

    Each repeated block is compiled on its first call. A model with none is compiled whole. Where `patch` has a rewrite
    that is as fast, that runs instead, and there is no wait.

    Args:
        model_or_pipeline: An `nn.Module`, or a pipeline of diffusers or transformers.
        cuda_graphs: Replay each block as a CUDA graph, for models that the host limits.
        strict: Raise where a block would otherwise run eagerly with a warning.

    Returns:
        What is compiled or patched. Once the model has run, its `graphs` say what became of each graph.
    """
    for name, setting in (("cuda_graphs", cuda_graphs), ("strict", strict)):
        if not isinstance(setting, bool):
            raise TypeError(f"compile: {name} must be True or False, not {setting!r}")
    models = models_of(model_or_pipeline)
    blocks = {
        block: f"{at}.{name}".strip(".") for at, model in models.items() for name, block in _blocks(model).items()
    }
    skipped = {name: obstacle for block, name in blocks.items() if (obstacle := _obstacle(block))}
    if strict and skipped:
        raise RuntimeError(f"strict: some blocks cannot be compiled, so nothing was\n{Report([], skipped)}")
    if blocks and (failure := _dynamo_failure()):
        warnings.warn(f"fusenorm: no block is compiled, since {failure}", stacklevel=2)

    patched, report, shared = patch(model_or_pipeline), CompileReport(skipped=skipped), dict[Any, Any]()
    for at, model in models.items():
        for name, module in model.named_modules(prefix=at):
            if module in blocks and name not in skipped:
                if not (rewritten := name in patched.patched and not cuda_graphs and _is_fast(module)):
                    report.compiled.append(name)
                    for child in module.children():
                        unpatch(child)  # the graph takes their stock code, and Dynamo would guard on each site
                sites.install(module, _shared_compile(module, shared, strict, cuda_graphs), rewritten)
            elif name in patched.patched and slots.runs_a_patch(module):
                sites.install(module)
                report.leaves |= {name: patched.leaves[name]} if name in patched.leaves else {}
            else:
                continue
            report.patched.append(name)
            report._tallies[name] = attached(module).tally
    report._backends += [each.backend for each in shared.values()]
    return report


def _obstacle(block: nn.Module) -> str | None:
    if is_scripted(block):
        return "it is scripted"
    return _dynamo_failure() if slots.is_reachable(block) else "something has replaced its forward"


def _dynamo_failure() -> str | None:
    try:
        importlib.import_module(f"{__name__}.dynamo")  # which takes seconds
    except (AttributeError, ImportError) as error:
        return f"this release of PyTorch lacks what fusenorm needs of Dynamo: {error}"
    return None


def _shared_compile(block: nn.Module, shared: dict[Any, Any], strict: bool, cuda_graphs: bool) -> sites.Compiled:
    """One for all blocks of a class whose weights have the same shapes."""
    from .blocks import CompiledBlocks

    kind = type(block), *[(weight.shape, weight.dtype) for weight in block.parameters() if not is_lazy(weight)]
    if kind not in shared:
        shared[kind] = CompiledBlocks(Backend(type(block).__name__, strict, cuda_graphs))
    compiled: CompiledBlocks = shared[kind]
    compiled.add(block)
    return compiled


def _blocks(model: nn.Module) -> dict[str, nn.Module]:
    """Those of an autoencoder that `patch` knows are left to it, since it fuses across them."""
    rewrites = {module: chosen_for(module) for module in model.modules() if not is_scripted(module)}
    wholes = [
        m for m, rewrite in rewrites.items() if rewrite in autoencoders.REWRITES and ".autoencoders." in rewrite.cls
    ]
    inside = {inner for whole in wholes for inner in whole.modules()}
    found = {name: block for name, block in repeated_blocks(model).items() if block not in inside}
    return found if found or wholes else {"": model}


def _is_fast(block: nn.Module) -> bool:
    """Whether a family's rewrite fuses all of it. Those of a UNet cost the host more than its compiled blocks do."""
    rewrite = chosen_for(block)
    return rewrite is not None and not rewrite.leaf and not isinstance(rewrite, OptionalRewrite)
