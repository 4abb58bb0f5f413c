"""Running an autoencoder's own code with the work between its convolutions put off, and then done in one pass.

Autoencoders spell the same few steps in many ways, so none of them is rewritten. Their stock `forward` runs in a
`Scope`, which sees each PyTorch call. A call that has a rule returns a `Deferred`: a tensor with eager's shape and
strides whose `Value` only describes the work. A convolution then has that value written, channels-last and padded,
straight into its input. Any other call gets real tensors with eager's strides, so it computes what it always did.

    scope.py        the mode that intercepts calls, and what it does about writes and at its end
    rules.py        the table from a PyTorch function to the value that it makes
    tensor.py       `Deferred`
    convolution.py  a convolution of a deferred value, through `ops/convolution`
    values.py       the kinds of pending work, and how each is written into a destination
    layouts.py      the strides that eager gives a result

The order of PyTorch's sums follows the strides that eager would have had, and not those of the data that is held.
"""
