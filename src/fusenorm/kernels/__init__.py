"""Triton kernels. Nothing here imports torch, and `spec` does not import Triton either.

Annotations inside kernels are quoted, because Triton evaluates the ones that are not.
"""
