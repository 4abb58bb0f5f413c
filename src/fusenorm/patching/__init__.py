"""`patch` and `unpatch`: make a stock model call the fused operations.

`patch` puts a `Site` (`installed`) in place of a module's `forward`, inside any wrappers (`slots`). On each call the
site finds the module's `Rewrite` (`registry`), and runs it if the upstream source is still the one that it was written
from (`fingerprints`). Otherwise the stock `forward` runs, and `trace` says why. Each site keeps a
tally of its calls, which the `Report` reads.

The rewrites are in `families/` (the blocks of one model) and `leaves/` (small modules that any model may have). They
are built from `streams`, `heads` and `activations`, which call a submodule itself whenever it cannot be fused.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from torch import nn

from ..recognition.modules import is_scripted
from ..runtime.installation import warn_if_gpu_unused
from . import slots
from .attachment import Attachment, attached
from .installed import HookSite, Site, chosen_for
from .leaves import weight_norm
from .report import Report
from .rewrite import Rewrite
from .unrecognised import unrecognised_in

__all__ = ["Report", "patch", "unpatch"]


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
            slot.put(Site(module).forward)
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


def models_of(target: Any) -> dict[str, nn.Module]:
    """The module itself, or a pipeline's. Those of transformers are plain attributes."""
    if isinstance(target, nn.Module):
        return {"": target}
    components = getattr(target, "components", None)
    parts = components if isinstance(components, Mapping) else getattr(target, "__dict__", {})
    models = {name: part for name, part in parts.items() if isinstance(part, nn.Module)}
    if not models and parts is not components:
        kind = type(target).__name__
        raise TypeError(f"model_or_pipeline must be an nn.Module or a diffusers or transformers pipeline, not {kind}")
    return models


def modules_of(target: Any) -> Iterator[tuple[str, nn.Module]]:
    seen: set[nn.Module] = set()
    for name, model in models_of(target).items():
        yield from model.named_modules(seen, name)
