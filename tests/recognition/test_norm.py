"""`Norm.from_module`, and modules given as `norm=`."""

import pytest
import torch
from diffusers.models import normalization
from support import BF16, DEVICE, DTYPES, FP16, FP32, TOKENS, assert_same_bits, cuda_arithmetic, rand
from torch import nn
from transformers.models.gemma3.modeling_gemma3 import Gemma3RMSNorm
from transformers.models.llama.modeling_llama import LlamaRMSNorm
from transformers.models.t5.modeling_t5 import T5LayerNorm

import fusenorm
from fusenorm import Norm

D = 192
MODULES = {
    "LayerNorm": lambda: nn.LayerNorm(D, 1e-3),
    "LayerNorm, no bias": lambda: nn.LayerNorm(D, bias=False),
    "LayerNorm, bare": lambda: nn.LayerNorm(D, elementwise_affine=False),
    "RMSNorm": lambda: nn.RMSNorm(D, 1e-3),
    "RMSNorm, default eps": lambda: nn.RMSNorm(D),
    "FP32LayerNorm": lambda: normalization.FP32LayerNorm(D),
    "diffusers": lambda: normalization.RMSNorm(D, 1e-5, bias=True),
    "diffusers, bare": lambda: normalization.RMSNorm(D, 1e-5, elementwise_affine=False),
    "Llama": lambda: LlamaRMSNorm(D),
    "Gemma": lambda: Gemma3RMSNorm(D),
    "T5": lambda: T5LayerNorm(D),
}


def trained(module, dtype):
    for parameter in module.parameters():
        parameter.data.normal_()
    return module.to(DEVICE, dtype).requires_grad_(False)


def check_module(module, norm, dtype):
    """A modulation follows, since it shows whether the module's result is rounded."""
    x, scale = rand(TOKENS, D, dtype=dtype) / 100, rand(D, dtype=dtype)
    with cuda_arithmetic(), fusenorm.trace() as calls:
        assert_same_bits(fusenorm.norm_modulate(x, norm, scale=scale), (module(x) * (1 + scale)).to(dtype))
    assert calls[0].path == "kernel"


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", MODULES)
def test_a_converted_module_gives_its_own_bits(name, dtype):
    module = trained(MODULES[name](), dtype)
    norm = Norm.from_module(module)
    assert norm.weight is module.weight
    check_module(module, norm, dtype)
    check_module(module, module, dtype)


@pytest.mark.parametrize("name", ["RMSNorm", "FP32LayerNorm", "diffusers", "Llama", "Gemma"])
def test_an_fp32_module_on_bf16_input(name):
    module = trained(MODULES[name](), FP32)
    check_module(module, Norm.from_module(module), BF16)
    check_module(module, module, BF16)


def test_a_width_given_as_an_integer():
    module = trained(MODULES["Llama"](), BF16)
    module.normalized_shape = D
    check_module(module, module, BF16)


class SumsInstead(LlamaRMSNorm):
    def forward(self, x):
        return self.weight * (x * torch.rsqrt(x.float().pow(2).sum(-1, keepdim=True) / D + 1e-6)).to(x.dtype)


class WorksInPlace(LlamaRMSNorm):
    def forward(self, x):
        y = super().forward(x)
        y[..., 0].zero_()
        return y


class ReadsABuffer(LlamaRMSNorm):
    def forward(self, x):
        return super().forward(x) * self.gain

    gain = torch.ones(D)


@pytest.mark.parametrize("cls", [SumsInstead, WorksInPlace, ReadsABuffer, nn.PReLU, nn.BatchNorm1d, nn.Identity])
def test_anything_else_is_refused(cls):
    with pytest.raises(ValueError, match=f"{cls.__name__} runs operations that no Norm reproduces"):
        Norm.from_module(cls(D))


def test_a_module_that_rounds_to_its_weights_dtype():
    module = trained(T5LayerNorm(D), FP16)
    check_module(module, Norm.from_module(module, FP32), FP32)


def test_a_norm_over_two_dimensions_is_refused():
    with pytest.raises(ValueError, match="more than the last dimension"):
        Norm.from_module(nn.LayerNorm((4, D)))
