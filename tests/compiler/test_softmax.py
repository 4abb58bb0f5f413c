"""Softmax as a reduction of a chain, and rows that are read down their columns."""

import pytest
import torch
import torch.nn.functional as F
from compiling import check_compiled
from support import BF16, DEVICE, DTYPES, FP16, FP32, GPU, assert_same_bits, rand

from fusenorm.dispatch.selfcheck import verdict_of
from fusenorm.eager import orders
from fusenorm.ops.chain import trial
from fusenorm.ops.chain.program import Step

CHAIN = "fusenorm.chain.default"
safe = torch.ops.aten._safe_softmax
ROWS = 259 if GPU else 5
WIDTHS = [4, 7, 33, 77, 128, 197, 512, 1025, 2048, 2049, 4096, 9216] if GPU else [4, 7, 77, 600, 2049]


def scores(width, dtype):
    """Some rows reach down into the subnormals, and some have infinities or a NaN."""
    x = rand(ROWS, width, dtype=FP32)
    x[: ROWS // 2 : 2] *= 40
    x[1, 1::2], x[2, 1], x[3, -1] = -torch.inf, torch.inf, torch.nan
    return torch.cat([x, torch.full_like(x[:1], -torch.inf)]).to(dtype)


@pytest.mark.parametrize("width", WIDTHS)
def test_every_order(width):
    x = scores(width, DTYPES[WIDTHS.index(width) % 3])
    operators = check_compiled(lambda x: (x.softmax(-1), x.float().log_softmax(-1), safe(x * 2, -1)), x)
    assert set(operators) == {CHAIN}


@pytest.mark.parametrize("dtype", DTYPES if GPU else [BF16], ids=str)
def test_the_scale_bias_mask_and_casts_join_it(dtype):
    def weights(x, bias, hidden):
        masked = (x * 0.125 + bias).masked_fill(hidden, torch.finfo(dtype).min)
        return F.softmax(masked, -1, dtype=FP32).to(dtype)

    inputs = rand(2, 3, ROWS, 72, dtype=dtype), rand(1, 3, ROWS, 72, dtype=dtype), rand(2, 1, 1, 72) > 0
    assert check_compiled(weights, *inputs) == [CHAIN]


@pytest.mark.gpu
@pytest.mark.parametrize("width", [1024, 1500])
def test_from_fp16_to_fp32_in_one_call(width):
    operators = check_compiled(lambda x: x.softmax(-1, dtype=FP32) * 2, rand(ROWS, width, dtype=FP16))
    assert (CHAIN in operators) == (width == 1024)


def test_a_router():
    def route(logits):
        weights, experts = logits.softmax(-1, dtype=FP32).topk(8)
        return (weights / weights.sum(-1, keepdim=True)).to(BF16), experts

    assert check_compiled(route, rand(ROWS, 128)) == [CHAIN, "aten.topk.default", CHAIN]


def test_a_row_of_unknown_order_stays_atens():
    operators = check_compiled(lambda x: x.softmax(-1), rand(2, 9217), paths=(), is_fused=False)
    assert operators == ["aten._softmax.default"]


def test_a_subnormal_share_is_rounded_once():
    """Small sums make many quotients land on or beside a tie."""
    x = torch.zeros(2**15 if GPU else 2**8, 8, device=DEVICE)
    x[:, 1] = -torch.rand(len(x), device=DEVICE) * (torch.arange(len(x), device=DEVICE) % 2)
    x[:, 3:] = -87 - 4 * torch.rand(len(x), 5, device=DEVICE)
    assert check_compiled(lambda x: x.softmax(-1), x) == [CHAIN]


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:fusenorm")
def test_the_self_check_fails_another_order(fresh, monkeypatch):
    here = torch.empty(0, device=DEVICE).device
    assert verdict_of(trial.softmax_check("softmax", 256, FP16), here)
    monkeypatch.setattr(orders, "_softmax_order", lambda width: orders.Order("softmax", width, 64, 64, 32, True))
    assert not verdict_of(trial.softmax_check("softmax", 256, BF16), here)


@pytest.mark.gpu
def test_a_billion_shares_are_correctly_rounded():
    for scale in (0.1, 1, 7, 30) * 4:
        x = scale * rand(2**20, 64, dtype=FP32)
        assert_same_bits(trial._run([x], [], [Step("softmax", (0,), "float32")])[0], x.softmax(-1))


@pytest.mark.parametrize(("width", "side", "copies"), [(96, 8, 0), (192, 7, 0), (260, 3, 1)])
def test_a_layer_norm_after_a_permute(width, side, copies):
    def function(x, weight, bias):
        return F.layer_norm(x.permute(0, 2, 3, 1), (width,), weight, bias)

    operators = check_compiled(function, rand(2, width, side, side * (3 if GPU else 1)), rand(width), rand(width))
    assert operators == ["aten.clone.default"] * copies + [CHAIN]
