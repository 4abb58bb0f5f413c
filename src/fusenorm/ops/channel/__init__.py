"""The norms over the channels that video VAEs use, in one launch from the previous convolution to the next.

PyTorch's order of summing follows the strides that it sees. A rewrite holds its data channels-last where eager would
not, so it says which strides eager's tensor would have had.
"""
