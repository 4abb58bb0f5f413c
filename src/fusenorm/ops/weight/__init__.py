"""`weight_norm` and its backward, both with the bits of PyTorch's fused operators.

Those cover the first and the last dimension, and so does the kernel. For any other, PyTorch's own code runs. There is
no "split" path, because the operators do not give their norm apart from its scaling.
"""
