"""The backward of the row and rope operations. It is an operation of its own, so it too has plans and an operator.

`functions` is what autograd calls: it decides what a forward saves, and which gradients to ask for. The kernel computes
them in fp32, and recomputes the norm's statistics. A gradient that is summed over rows is left as one partial sum per
program, and the fold kernel adds those in a fixed order. `formulas` is the "torch" path.
"""
