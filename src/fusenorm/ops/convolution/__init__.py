"""A convolution on channels-last data, with no bias and no frames of zeros, wherever that gives eager's bits.

The kernel is cuDNN's, or on a Hopper fusenorm's own. cuDNN chooses one by shape, version and free memory, and they sum
in different orders. So each variant of the call is tried against eager's on the device, once per signature, for its
bits and its time. Weights are converted on every call, since a copy that was kept could go stale.
"""
