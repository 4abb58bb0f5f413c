"""GroupNorm in three launches: each lane's moments, each channel's two coefficients, and a pointwise pass.

PyTorch gives a group 512 lanes, each a serial chain over every 512th element of the contiguous group. So the moments
are taken from a contiguous tensor, and the last pass writes whichever layout the caller wants.
"""
