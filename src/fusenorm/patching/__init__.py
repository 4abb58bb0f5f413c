"""`patch` and `unpatch`: make a stock model call the fused operations."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from torch import nn

from . import slots
from .installed import Site, is_patched_forward, rewrite_of, why_not
from .report import Report

__all__ = ["Report", "patch", "unpatch"]


def patch(model_or_pipeline: Any, *, strict: bool = False) -> Report:
    """Fuse the glue of every block that fusenorm knows, in place. Results keep their bits.

    Parameters, state dicts, classes and hooks stay as they are. Patching again changes nothing.

    Args:
        model_or_pipeline: An `nn.Module`, or a diffusers pipeline.
        strict: Raise, and patch nothing, if a recognised part cannot be fused.

    Returns:
        What was patched, and what was skipped and why.
    """
    report, chosen = Report(), []
    for name, module in _named_modules(model_or_pipeline):
        rewrite = rewrite_of(module)
        if rewrite is None:
            continue
        reason = why_not(rewrite, module)
        if reason is None and not slots.holding(module, slots.is_original, is_patched_forward):
            reason = "something has replaced its forward"
        if reason is None:
            report.patched.append(name)
            chosen.append(module)
        else:
            report.skipped[name] = reason
    if strict and report.skipped:
        raise RuntimeError(f"strict: some parts cannot be fused, so nothing was patched\n{Report([], report.skipped)}")
    for module in chosen:
        for slot in slots.holding(module, slots.is_original):
            slot.put(Site(module).forward)
    return report


def unpatch(model_or_pipeline: Any) -> None:
    """Undo `patch`. Hooks that were added in between stay."""
    for _, module in _named_modules(model_or_pipeline):
        for slot in slots.holding(module, is_patched_forward):
            slot.restore()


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
