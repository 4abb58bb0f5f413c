"""An activation that is gated, or written into a slice. PyTorch's own kernels are slow on such strides.

A 16-bit value has only 65,536 bit patterns. PyTorch computes the function once on all of them, and the kernel looks
its results up. So they are PyTorch's on any GPU, and need no self-check.
"""
