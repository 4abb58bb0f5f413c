"""`patch`, `compile` and `unpatch`: which ways each gives to which modules."""

from __future__ import annotations

import warnings
from typing import Any

from torch import nn
from torch.nn.parameter import is_lazy

from .compiler import import_failure
from .patching import installed
from .patching.families import autoencoders
from .patching.installed import STORED, HookSite, Rewritten, chosen_for
from .patching.leaves import weight_norm
from .patching.rewrite import OptionalRewrite, Rewrite
from .patching.unrecognised import unrecognised_in
from .recognition.blocks import repeated_blocks
from .recognition.modules import is_scripted
from .runtime.installation import warn_if_gpu_unused
from .sites import slots
from .sites.attachment import Attachment, attached
from .sites.objects import models_of, modules_of
from .sites.report import Report
from .sites.site import Site
from .sites.way import Way


def patch(model_or_pipeline: Any, *, strict: bool = False) -> Report:
    """Fuse every block, norm, RoPE and weight norm that fusenorm knows, in place. Results keep their bits.

    Parameters, state dicts, classes and hooks stay as they are. Patching again changes nothing.

    Args:
        model_or_pipeline: An `nn.Module`, or a pipeline of diffusers or transformers.
        strict: Raise, and patch nothing, if a recognised part cannot be fused.

    Returns:
        What was patched, skipped or not recognised. Once the model has run, it also counts the calls that were fused.
    """
    report, modules, hooks = Report(), {}, {}
    named = list(modules_of(model_or_pipeline))
    warn_if_gpu_unused()
    rewrites: dict[nn.Module, Rewrite] = {}

    def accepts(name: str, obstacle: str | None, replaced: str | None) -> bool:
        if reason := obstacle or (replaced and f"something has replaced its {replaced}"):
            report.skipped[name] = reason
        else:
            report.patched.append(name)
        return not reason

    for name, module in named:
        if not is_scripted(module) and (rewrite := chosen_for(module)) is not None and rewrite.recognises(module):
            rewrites[module] = rewrite
            if accepts(name, rewrite.obstacle(module), None if slots.is_reachable(module) else "forward"):
                modules[name] = module
                report.leaves |= {name: rewrite.condition(module)} if rewrite.leaf else {}
        for hook in weight_norm.hooks_of(module):
            own = vars(hook).get("compute_weight")
            replaced = None if own is None or slots.is_patched(module, own) else "compute_weight"
            if accepts(weight := f"{name}.{hook.name}".lstrip("."), weight_norm.hook_obstacle(hook), replaced):
                hooks[weight], report.leaves[weight] = hook, ""
    if strict and report.skipped:
        raise RuntimeError(f"strict: some parts cannot be fused, so nothing was patched\n{Report([], report.skipped)}")

    for name, module in modules.items():
        for slot in slots.holding(module, slots.is_original):
            slot.put(installed.Site(module).forward)
        report._tallies[name] = attached(module).tally
    for name, hook in hooks.items():
        report._tallies[name] = vars(hook).setdefault("compute_weight", HookSite(hook).compute_weight).__self__.tally
    missed = [unrecognised_in(model, rewrites) for model in models_of(model_or_pipeline).values()]
    report.unrecognised = {name: type(module).__name__ for name, module in named if any(module in m for m in missed)}
    return report


def unpatch(model_or_pipeline: Any) -> None:
    """Undo `patch`. Hooks that were added in between stay."""
    for _, module in modules_of(model_or_pipeline):
        Attachment.remove(module)
        for slot in slots.holding(module, slots.is_patched):
            slot.restore()
        for hook in weight_norm.hooks_of(module):
            if slots.is_patched(module, hook.compute_weight):
                del vars(hook)["compute_weight"]


def compile(model_or_pipeline: Any, *, cuda_graphs: bool = False, strict: bool = False) -> Report:
    """Make any model faster, in place, with the same bits. `unpatch` undoes it.

    Each repeated block is compiled on its first call, and compared with its stock code before it is trusted. A model
    with none is compiled whole. Where `patch` has a rewrite that is as fast, that runs instead, and there is no wait.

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
    if blocks and (failure := import_failure()):
        warnings.warn(f"fusenorm: no block is compiled, since {failure}", stacklevel=2)

    patched, report, shared = patch(model_or_pipeline), Report(skipped=skipped), dict[Any, Any]()
    for at, model in models.items():
        for name, module in model.named_modules(prefix=at):
            if module in blocks and name not in skipped:
                if not (rewritten := name in patched.patched and not cuda_graphs and _is_fast(module)):
                    report.compiled.append(name)
                    for child in module.children():
                        unpatch(child)  # the graph takes their stock code, and Dynamo would guard on each site
                compiled = _shared_compile(module, shared, strict, cuda_graphs)
                _install(module, [Rewritten(module).run_without_gradients] * rewritten + [compiled])
            elif name in patched.patched and slots.runs_a_patch(module):
                _install(module, [Rewritten(module).run_without_gradients])
                report.leaves |= {name: patched.leaves[name]} if name in patched.leaves else {}
            else:
                continue
            report.patched.append(name)
            report._tallies[name] = attached(module).tally
    report._histories += [each.backend.history for each in shared.values()]
    return report


def _obstacle(block: nn.Module) -> str | None:
    if is_scripted(block):
        return "it is scripted"
    return import_failure() if slots.is_reachable(block) else "something has replaced its forward"


def _install(module: nn.Module, ways: list[Way]) -> None:
    """A copy or a pickle of the module is only patched."""
    site = Site(module, ways, STORED)
    for slot in slots.holding(module, slots.is_original, slots.is_patched):
        slot.put(site.forward)


def _shared_compile(block: nn.Module, shared: dict[Any, Any], strict: bool, cuda_graphs: bool) -> Way:
    """One for all blocks of a class whose weights have the same shapes."""
    from .compiler.backend import Backend
    from .compiler.blocks import CompiledBlocks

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
