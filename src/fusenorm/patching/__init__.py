"""Rewrites: making a stock module call the fused operations.

A patched module's site asks its `Rewritten` way (`installed`). On each call that finds the module's `Rewrite`
(`registry`), and runs it if the upstream source is still the one that it was written from (`fingerprints`). Otherwise
it declines, so the stock `forward` runs and `trace` says why.

The rewrites are in `families/` (the blocks of one model) and `leaves/` (small modules that any model may have). They
are built from `streams`, `heads` and `activations`, which call a submodule itself whenever it cannot be fused.
"""
