"""Rounding to powers of two, which every dimension of a Triton block must be."""

from __future__ import annotations


def ceil_power(n: int) -> int:
    return 1 << (n - 1).bit_length()


def floor_power(n: int) -> int:
    return 1 << n.bit_length() - 1
