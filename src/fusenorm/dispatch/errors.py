"""What a bad operand raises. PyTorch raises `RuntimeError` for the same mistakes, so a handler for either works."""

from __future__ import annotations


class OperandError(ValueError, RuntimeError):
    """A wrong shape, device or overlap."""


class OperandTypeError(TypeError, NotImplementedError):
    """A wrong dtype. PyTorch raises this kind of `RuntimeError` where it has no kernel for one."""


class DimensionError(OperandError, IndexError):
    """A dimension that the tensor does not have."""
