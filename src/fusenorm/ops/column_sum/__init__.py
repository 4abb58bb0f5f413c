"""A product summed over rows in PyTorch's order, with the product never stored.

It is the gradient of a norm's weight, of a gate and of a modulation. Only compiled graphs call it.
"""
