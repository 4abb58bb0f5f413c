"""The one meaning of "equal"."""

import torch

from fusenorm.bench.timing import differing_share
from fusenorm.eager.equality import differing, same_bits

VALUES = torch.tensor([0.0, 1.0, float("nan"), float("inf")])


def test_the_sign_of_a_zero_counts_and_any_nan_matches():
    other = torch.tensor([-0.0, 1.0, -float("nan"), float("inf")])
    assert same_bits(VALUES, VALUES.clone())
    assert differing(other, VALUES) == 1
    assert differing_share((other, VALUES), (VALUES, VALUES)) == 1 / 8


def test_with_another_shape_or_dtype_everything_differs():
    assert differing(VALUES.double(), VALUES) == differing(VALUES[None], VALUES) == differing([], [VALUES]) == 4
    assert not same_bits(VALUES, VALUES[:0])
