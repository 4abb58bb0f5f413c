"""The backward of a norm or a softmax as a step of a chain."""

import pytest
import torch
import torch.nn.functional as F
import written_operators
from compiling import check_compiled, check_gradients
from support import DTYPES, FP32, GPU, assert_same_bits, rand
from written_orders import tensor

from fusenorm.ops.chain import trial
from fusenorm.ops.chain.program import Step

aten, CHAIN = torch.ops.aten, "fusenorm.chain.default"
ROWS = 259 if GPU else 3
WIDTHS = [4, 72, 128, 320, 768, 1156, 1536, 3072, 5120, 16384] if GPU else [8, 72, 1156]


def statistics():
    return rand(ROWS, 1, dtype=FP32), rand(ROWS, 1, dtype=FP32).abs()


@pytest.mark.parametrize("width", WIDTHS)
def test_layer_norm_at_every_width(width):
    def backward(gradient, x, weight, mean, rstd):
        weights = weight if WIDTHS.index(width) % 2 else None
        return (
            aten.native_layer_norm_backward(gradient * 2, x, [width], mean, rstd, weights, None, trial._ONLY_X)[0] + x
        )

    dtype = DTYPES[WIDTHS.index(width) % 3] if GPU else FP32  # a CPU's statistics have the input's dtype
    inputs = *rand(2, ROWS, width, dtype=dtype), rand(width, dtype=dtype), *statistics()
    assert check_compiled(backward, *inputs) == [CHAIN]


@pytest.mark.parametrize("width", WIDTHS)
def test_rms_norm_at_every_width(width):
    given = [*rand(2, ROWS, width, dtype=FP32), statistics()[1], *[rand(width, dtype=FP32)] * (WIDTHS.index(width) % 2)]
    (got,) = trial._run(given, [], [Step("rms_norm_backward", tuple(range(len(given))), "float32")])
    if GPU:
        return assert_same_bits(got, trial.eager_norm_backward("rms_norm_backward", *given))
    assert_same_bits(got, tensor(written_operators.norm_backward(*given[:2], None, *[*given[2:], None][:2]), got))


@pytest.mark.parametrize("width", [5, 32, 77, 128, 197, 512, 1000, 1024] if GPU else [5, 77, 128])
def test_softmax_at_every_width(width):
    def backward(gradient, y):
        return aten._softmax_backward_data(gradient * 2, y, -1, y.dtype) * 0.125

    gradient, x = rand(2, ROWS, width, dtype=DTYPES[width % 3])
    gradient[0] = -0.0
    assert check_compiled(backward, gradient, x.softmax(-1)) == [CHAIN]


@pytest.mark.parametrize("norm", [F.layer_norm, pytest.param(F.rms_norm, marks=pytest.mark.gpu)])
def test_the_steps_around_it_join_it_and_the_weights_gradient_stays_atens(norm):
    def block(x, weight, scale):
        return (norm(x.float(), (72,), weight) * (1 + scale)).to(x.dtype)

    backward, _ = check_gradients(block, rand(2, ROWS, 72), rand(72, dtype=FP32), rand(2, 1, 72, dtype=FP32))
    assert CHAIN in backward and sum("norm_backward" in name for name in backward) == 1
