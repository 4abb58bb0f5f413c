"""`patch` and `unpatch`: make a stock model call the fused operations.

`patch` puts a `Site` (`installed`) in place of a module's `forward`, inside any wrappers (`slots`). On each call the
site finds the module's `Rewrite` (`registry`), and runs it if the upstream source is still the one that it was written
from (`fingerprints`). Otherwise the stock `forward` runs, and `trace` says why.

The rewrites are in `families/` (the blocks of one model) and `leaves/` (small modules that any model may have). They
are built from `streams`, `heads` and `activations`, which call a submodule itself whenever it cannot be fused.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from torch import nn

from . import slots
from .installed import HookSite, Site
from .leaves import weight_norm
from .registry import rewrite_of
from .report import Report

__all__ = ["Report", "patch", "unpatch"]


def patch(model_or_pipeline: Any, *, strict: bool = False) -> Report:
    """Fuse every block, norm, RoPE and weight norm that fusenorm knows, in place. Results keep their bits.

    Parameters, state dicts, classes and hooks stay as they are. Patching again changes nothing.

    Args:
        model_or_pipeline: An `nn.Module`, or a diffusers pipeline.
        strict: Raise, and patch nothing, if a recognised part cannot be fused.

    Returns:
        What was patched, and what was skipped and why.
    """
    report, modules, hooks = Report(), [], []

    def accepts(name: str, obstacle: str | None, replaced: str | None) -> bool:
        if reason := obstacle or (replaced and f"something has replaced its {replaced}"):
            report.skipped[name] = reason
        else:
            report.patched.append(name)
        return not reason

    for name, module in _named_modules(model_or_pipeline):
        if (rewrite := rewrite_of(module)) is not None and rewrite.recognises(module):
            found = slots.holding(module, slots.is_original, slots.is_patched)
            if accepts(name, rewrite.obstacle(module), None if found else "forward"):
                modules.append(module)
        for hook in weight_norm.hooks_of(module):
            own = vars(hook).get("compute_weight")
            replaced = None if own is None or slots.is_patched(module, own) else "compute_weight"
            if accepts(f"{name}.{hook.name}".lstrip("."), weight_norm.hook_obstacle(hook), replaced):
                hooks.append(hook)
    if strict and report.skipped:
        raise RuntimeError(f"strict: some parts cannot be fused, so nothing was patched\n{Report([], report.skipped)}")
    for module in modules:
        for slot in slots.holding(module, slots.is_original):
            slot.put(Site(module).forward)
    for hook in hooks:
        vars(hook).setdefault("compute_weight", HookSite(hook).compute_weight)
    return report


def unpatch(model_or_pipeline: Any) -> None:
    """Undo `patch`. Hooks that were added in between stay."""
    for _, module in _named_modules(model_or_pipeline):
        for slot in slots.holding(module, slots.is_patched):
            slot.restore()
        for hook in weight_norm.hooks_of(module):
            if slots.is_patched(module, hook.compute_weight):
                del vars(hook)["compute_weight"]


def _named_modules(target: Any) -> Iterator[tuple[str, nn.Module]]:
    if isinstance(target, nn.Module):
        yield from target.named_modules()
        return
    components = getattr(target, "components", None)
    if not isinstance(components, Mapping):
        raise TypeError(f"model_or_pipeline must be an nn.Module or a diffusers pipeline, not {type(target).__name__}")
    seen: set[nn.Module] = set()
    for name, component in components.items():
        if isinstance(component, nn.Module):
            yield from component.named_modules(seen, name)
