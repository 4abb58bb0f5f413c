"""The elementwise work on a convolutional network's feature maps, [N, C, ...], from any layout into any other.

One pass adds a convolution's bias and a residual, applies an epilogue, and writes a strided destination. GroupNorm and
the channel norm end in the same epilogue, and import it from here.
"""
