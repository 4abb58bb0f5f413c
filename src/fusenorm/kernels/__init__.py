"""Triton helpers that several kernels share. Each operation's own kernel is in its folder under `ops/`.

`spec` defines a kernel's arguments, `memory` addresses operands of any strides, `rounding` rounds where eager PyTorch
does, `orders` sums in PyTorch's orders, and `stream` loads and normalises a row.

Nothing here imports torch. `spec` and `powers` do not import Triton either, so the host code can use them.
Annotations inside kernels are quoted, because Triton evaluates the ones that are not.
"""
