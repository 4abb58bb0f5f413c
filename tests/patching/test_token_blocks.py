"""The transformer blocks of the UNets and of MiniMax-H3's VAE, diffusers' default attention, and GEGLU."""

import copy

import diffusers
import pytest
import torch
from diffusers.hooks import apply_group_offloading
from diffusers.models.activations import GEGLU
from diffusers.models.attention import BasicTransformerBlock
from diffusers.models.attention_processor import Attention, AttnProcessor, AttnProcessor2_0, IPAdapterAttnProcessor2_0
from diffusers.models.autoencoders.autoencoder_kl_minimax_h3 import MiniMaxH3VideoViTDecoder3d
from peft import LoraConfig, inject_adapter_in_model
from support import BF16, DEVICE, DTYPES, FP32, GPU, assert_same_bits, cuda_arithmetic, is_operation, rand
from torch import nn

import fusenorm

D, TEXT, L = 48, 20, 257 if GPU else 3
BLOCK = ["norm_modulate", "add_norm_modulate", "add_norm_modulate", "activation"]
DECODER = ["norm_modulate", "norm_rope", "norm_rope", "gated_add", "norm_modulate", "activation", "gated_add"]
NORM = ["norm_modulate"]
PATH_OF_PLAIN_CPU = "kernel" if GPU else "torch"


def trained(module, dtype=BF16):
    for parameter in module.parameters():
        if parameter.ndim == 1:
            parameter.data += 0.3 * torch.randn_like(parameter)
    return module.to(DEVICE, dtype).eval().requires_grad_(False)


def unet_block(dtype=BF16, **options):
    return trained(BasicTransformerBlock(D, 3, 16, **{"cross_attention_dim": TEXT} | options), dtype)


def unet_inputs(dtype=BF16):
    return {"hidden_states": rand(2, L, D, dtype=dtype), "encoder_hidden_states": rand(2, 5, TEXT, dtype=dtype)}


def decoder(dtype=BF16, pinned=True):
    """With `pinned`, it has the dtypes that `from_pretrained` gives it."""
    model = trained(MiniMaxH3VideoViTDecoder3d(4, 3, 2, 1, 1, 2, 16, num_register_tokens=1), dtype)
    for name, parameter in model.named_parameters():
        if pinned and set(name.split(".")) & set(diffusers.AutoencoderKLMiniMaxH3._keep_in_fp32_modules):
            parameter.data = parameter.data.float()
    model.rope.float()
    return model


def decoder_inputs(dtype=BF16):
    return {"hidden_states": rand(1, 4, 1, L, 1, dtype=dtype)}


MODELS = {"unet": (unet_block, unet_inputs, BLOCK), "decoder": (decoder, decoder_inputs, DECODER + NORM)}


def compare(model, inputs, operations, path="kernel"):
    """Patched, the model keeps its bits and strides, and runs these operations. Returns why modules ran stock."""
    with cuda_arithmetic():
        torch.manual_seed(0)
        want = model(**inputs)
        fusenorm.patch(model, strict=True)
        torch.manual_seed(0)
        with fusenorm.trace() as calls:
            got = model(**inputs)
    fusenorm.unpatch(model)
    assert want.isfinite().all()
    assert_same_bits(got, want)
    assert got.stride() == want.stride()
    assert [(call.op, call.path) for call in calls if is_operation(call)] == [(op, path) for op in operations]
    return [call.reason for call in calls if not is_operation(call)]


def unactivated(operations):
    return [op for op in operations if op != "activation"]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", MODELS)
def test_each_dtype(name, dtype):
    build, inputs, operations = MODELS[name]
    assert not compare(build(dtype), inputs(dtype), unactivated(operations) if dtype == FP32 else operations)


def test_a_transposed_stream():
    """As SD gives it to the first block, from a convolution."""
    assert not compare(unet_block(), unet_inputs() | {"hidden_states": rand(2, D, L).transpose(1, 2)}, BLOCK)


@pytest.mark.parametrize("stream", [BF16, FP32], ids=str)
@pytest.mark.parametrize("pinned", [False, True], ids=["cast", "pinned"])
def test_a_decoders_block_on_either_stream(pinned, stream):
    (block,), angles = decoder(pinned=pinned).transformer_blocks, rand(1, L, 1, 12, dtype=FP32)
    inputs = {"hidden_states": rand(1, L, 32, dtype=stream), "rotary_emb": (angles.cos(), angles.sin())}
    assert not compare(block, inputs, DECODER)


@pytest.mark.usefixtures("plain_cpu")  # the interpreter would add only time
class TestWithoutTheInterpreter:
    def compare(self, model, inputs, operations):
        return compare(model, inputs, operations, PATH_OF_PLAIN_CPU)

    def test_the_options_of_a_unets_block(self):
        masks = {"attention_mask": rand(2, 1, L), "encoder_attention_mask": rand(2, 1, 5)}
        assert not self.compare(unet_block(), unet_inputs() | masks, BLOCK)
        assert not self.compare(unet_block(only_cross_attention=True), unet_inputs(), BLOCK)
        assert not self.compare(unet_block(cross_attention_dim=None), unet_inputs(), BLOCK[:1] + BLOCK[2:])
        assert not self.compare(unet_block(dropout=0.5).train(), unet_inputs(), BLOCK)
        block = unet_block(norm_elementwise_affine=False)
        block.attn1.rescale_output_factor = 3.0
        assert not self.compare(block, unet_inputs() | {"cross_attention_kwargs": {"ip_adapter_masks": None}}, BLOCK)

    def test_a_decoders_attention_without_rope(self):
        attention = decoder().transformer_blocks[0].attn
        assert not self.compare(attention, {"hidden_states": rand(1, L, 32)}, ["norm_modulate"] * 2)

    def test_an_unusual_call_runs_the_stock_block(self):
        block = unet_block(attention_type="gated")
        block.fuser.alpha_attn.fill_(1)
        gligen = {"cross_attention_kwargs": {"gligen": {"objs": rand(2, 2, TEXT)}}}
        assert (
            "gligen"
            in self.compare(block, unet_inputs() | gligen, [*NORM * 3, "activation", *NORM * 2, "activation"])[0]
        )
        block.set_chunk_feed_forward(1, 0)
        assert self.compare(block, unet_inputs(), NORM * 3 + ["activation"] * 2) == ["its feed-forward runs in chunks"]
        image = {"hidden_states": rand(2, D, 2, 3)}
        assert self.compare(block.attn1, image, []) == ["its input is not [B, L, D]"]

    def test_another_processor_before_or_after_patch(self):
        block, adapter = unet_block(), trained(IPAdapterAttnProcessor2_0(D, TEXT))
        inputs = unet_inputs() | {"encoder_hidden_states": (rand(2, 5, TEXT), [rand(2, 1, 4, TEXT)])}
        fusenorm.patch(early := copy.deepcopy(block))
        for each in (block, early):
            each.attn2.set_processor(adapter)
        assert not self.compare(block, inputs, BLOCK)
        with fusenorm.trace() as calls:
            assert_same_bits(early(**inputs), block(**inputs))
        assert [call.op for call in calls if not is_operation(call)] == ["Attention"]

    @pytest.mark.parametrize("name", MODELS)
    @torch.no_grad()
    def test_every_hook_is_called_in_order_with_eagers_tensors(self, name):
        build, inputs, _ = MODELS[name]
        model, inputs, seen = build(), inputs(), []

        def hook(module, args, y):
            if isinstance(y, torch.Tensor):
                seen.append((module, y))
                return y * 2 if isinstance(module, (nn.Dropout, nn.LayerNorm, nn.RMSNorm)) else None

        for module in model.modules():
            module.register_forward_hook(hook)
        left = {
            "unet": [*NORM, *["gated_add", *NORM] * 2, "activation"],
            "decoder": [*NORM, *NORM * 2, *["norm_rope"] * 2, *["gated_add", *NORM] * 2],
        }[name]
        assert set(self.compare(model, inputs, left)) == {"it has hooks, or its forward was replaced"}
        for (module, got), (expected, want) in zip(seen[len(seen) // 2 :], seen[: len(seen) // 2], strict=True):
            assert module is expected and got.stride() == want.stride()
            assert_same_bits(got, want)

    @pytest.mark.parametrize("name", MODELS)
    def test_lora_and_its_gradients(self, name):
        build, inputs, operations = MODELS[name]
        config = LoraConfig(r=2, target_modules=["to_q", "to_v", "to_out.0", "proj"], init_lora_weights=False)
        model, inputs = inject_adapter_in_model(config, build(FP32)), inputs(FP32)
        with torch.no_grad():
            assert not self.compare(model, inputs, unactivated(operations))
        weights = [parameter for parameter in model.parameters() if parameter.requires_grad]
        want = torch.autograd.grad(model(**inputs).square().mean(), weights)
        fusenorm.patch(model)
        got = torch.autograd.grad(model(**inputs).square().mean(), weights)
        torch.testing.assert_close(got, want, rtol=0, atol=1e-6 * GPU)  # attention's backward uses atomics there

    @pytest.mark.parametrize("name", MODELS)
    def test_offloading(self, name):
        build, inputs, _ = MODELS[name]
        model, inputs = build(), inputs()
        want = model(**inputs)
        apply_group_offloading(model, torch.device(DEVICE), offload_type="leaf_level")
        fusenorm.patch(model, strict=True)
        with fusenorm.trace() as calls:
            assert_same_bits(model(**inputs), want)
        assert {call.path for call in calls if is_operation(call)} == {PATH_OF_PLAIN_CPU}

    @pytest.mark.parametrize("name", MODELS)
    def test_autocast(self, name):
        build, inputs, operations = MODELS[name]
        with torch.autocast(DEVICE, BF16):
            assert not self.compare(build(FP32), inputs(FP32), operations)

    @pytest.mark.parametrize("name", MODELS)
    def test_a_compiled_block_is_one_graph(self, name):
        build, inputs, operations = MODELS[name]
        model, inputs = build(), inputs()
        want = model(**inputs)
        fusenorm.patch(model)
        torch.compiler.reset()
        (model if name == "unet" else model.transformer_blocks[0]).compile(fullgraph=True, backend="eager")
        with fusenorm.trace() as calls:
            assert_same_bits(model(**inputs), want)
        ran = [(call.op, call.path) for call in calls]
        assert ran == [(op, PATH_OF_PLAIN_CPU) for op in unactivated(operations)]


def test_what_a_shared_rewrite_cannot_serve_is_in_neither_list():
    class OwnProcessor(AttnProcessor2_0):
        def __call__(self, *args, **kwargs):
            return super().__call__(*args, **kwargs)

    class OwnAttention(Attention):
        def forward(self, x):
            return super().forward(x)

    wrapped = Attention(D)
    wrapped.forward = lambda x: x
    others = [Attention(D, processor=processor()) for processor in (AttnProcessor, OwnProcessor)]
    others += [OwnAttention(D), wrapped, Attention(D, residual_connection=True)]
    assert fusenorm.patch(nn.ModuleList([Attention(D), *others]), strict=True) == fusenorm.Report(["0"])
    assert "" not in fusenorm.patch(unet_block(norm_type="ada_norm_single"), strict=True).patched


def test_a_block_of_unknown_source_is_left_alone(monkeypatch):
    monkeypatch.setattr(BasicTransformerBlock, "forward", lambda self, x: x)
    assert "" not in fusenorm.patch(unet_block(), strict=True).patched


def test_a_replaced_gelu_is_noticed():
    module, x = trained(GEGLU(D, 8)), rand(L, D)
    fusenorm.patch(module)
    module.gelu = torch.tanh
    with fusenorm.trace() as calls:
        assert_same_bits(module(x), GEGLU.forward(module, x))
    assert [call.reason for call in calls] == ["the source of gelu is not one that this fusenorm knows"]
