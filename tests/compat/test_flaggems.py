"""`fusenorm.compat.flaggems` against its contract."""

import pytest
import torch
from support import DTYPES, FP16, FP32, check_contract, rand, tensor

import fusenorm
from fusenorm.compat.flaggems import weight_norm_interface, weight_norm_interface_backward


def test_known_values():
    v, g = tensor([[3, 4]]), tensor([[2]])
    w, norm = check_contract(weight_norm_interface, v, g)
    v_grad, g_grad = check_contract(weight_norm_interface_backward, torch.ones_like(v), v, g, norm, 0)
    want = [[[1.2, 1.6]], [[5]], [[0.064, -0.048]], [[1.4]]]
    torch.testing.assert_close([w, norm, v_grad, g_grad], [tensor(values) for values in want])
    _, norm = check_contract(weight_norm_interface, tensor([[60000, 60000]], FP16), tensor([[1000]], FP16))
    assert norm.item() == pytest.approx(84852.8)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("dim", "gain"), [(0, (9,)), (0, (3, 3)), (3, (24, 1))])
def test_pytorchs_bits_with_g_in_any_shape(dim, gain, dtype):
    (v, w_grad), g = rand(2, 9, 8, 3, 24, dtype=dtype), rand(*gain, dtype=dtype)
    _, norm = check_contract(weight_norm_interface, v, g, dim)
    assert (norm.shape, norm.dtype) == (gain, FP32)
    assert check_contract(weight_norm_interface_backward, w_grad, v, g, norm, dim)[1].shape == gain


@pytest.mark.parametrize("dim", [1, -1, -2, -3])
def test_middle_and_negative_dimensions(dim):
    v, w_grad = rand(2, 3, 4, 5, dtype=FP32)
    g = rand(v.shape[dim], dtype=FP32)
    with fusenorm.trace() as calls:
        w, norm = weight_norm_interface(v, g, dim)
        grads = weight_norm_interface_backward(w_grad, v, g, norm, dim)
    assert [call.path for call in calls] == ["kernel"] * 2
    v, g = v.requires_grad_(), g.requires_grad_()
    want_norm = v.movedim(dim, 0).flatten(1).norm(dim=1)
    want = (v.movedim(dim, -1) * g / want_norm).movedim(-1, dim)
    torch.testing.assert_close((w, norm, *grads), (want, want_norm, *torch.autograd.grad(want, (v, g), w_grad)))


def test_an_empty_row_has_norm_zero():
    w, norm = weight_norm_interface(rand(1, 0), rand(1, 1))
    v_grad, g_grad = weight_norm_interface_backward(w, w, rand(1, 1), norm, 0)
    assert (w.shape, v_grad.shape, norm.tolist(), norm.dtype, g_grad.tolist()) == ((1, 0), (1, 0), [[0]], FP32, [[0]])


def test_bad_operands_are_named():
    v, g, norm = rand(4, 6), rand(4), rand(4, dtype=FP32)
    with pytest.raises(ValueError, match="dim=-3 is not a dimension"):
        weight_norm_interface(v, g, -3)
    with pytest.raises(ValueError, match=r"w_grad has shape \[4, 5\]"):
        weight_norm_interface_backward(v[:, :5], v, g, norm, 0)
    with pytest.raises(TypeError, match=r"norms is torch\.bfloat16"):
        weight_norm_interface_backward(v, v, g, g, 0)
