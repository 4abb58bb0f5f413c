"""GroupNorm in three launches: each lane's moments, each channel's two coefficients, and a pointwise pass.

PyTorch gives a group 512 lanes, each a serial chain over the group's elements. Which ones depends on the release and
the layout (`order`). The moments are taken from the layout that PyTorch would read, and the last pass writes whichever
the caller wants.
"""
