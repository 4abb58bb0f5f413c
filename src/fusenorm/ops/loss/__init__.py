"""A language model's cross-entropy, with no fp32 copy of the logits.

The forward gives each row's log-probability of its target, which PyTorch's own `nll_loss` then adds up. It also copies
the logits, since their owner may write to them. The backward writes the gradient over that copy.
"""
