"""What eager PyTorch would do, worked out without running it.

`orders` says in which order its CUDA kernels sum, and `strides` how it lays out a result. `aten` calls its private
operators. `equality` defines what it means to have its bits.
"""
