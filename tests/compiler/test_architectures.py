"""Tiny models of many architectures are equal when compiled, with no graph left eager."""

import contextlib
from dataclasses import replace

import pytest
import tiny_conv
import torch
from compiling import back_end, in_blocks
from support import BF16, DEVICE, FP16, FP32, GPU
from tiny import IMAGE, TINY, VIDEO, assert_same_results, diffusion, language

import fusenorm
from fusenorm import entry
from fusenorm.bench.any_zoo import PLAIN_DIT
from fusenorm.bench.example import Example
from fusenorm.bench.runs import repeatable_attention

LANGUAGE_MODELS = (
    "Mistral", "Qwen2", "Gemma", "Gemma2", "Phi", "Phi3", "Olmo2", "Granite", "Starcoder2", "Cohere", "StableLm",
    "GPTNeoX", "GPT2", "OPT", "Bloom", "Falcon", "Bert", "Roberta", "DistilBert", "ModernBert", "CLIPText",
)  # fmt: skip
GROUPED = {"num_key_value_heads": 2, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
PICTURE = {"image_size": 16, "patch_size": 4}
ARCHITECTURES = {
    "plain_dit": replace(PLAIN_DIT, config={"heads": 3, "head_size": 32, "num_layers": 2, "channels": 8}, sizes=IMAGE),
    "sd3": diffusion(
        "SD3Transformer2DModel", IMAGE, caption_projection_dim=96, joint_attention_dim=20, pooled_projection_dim=12,
        pos_embed_max_size=8, qk_norm="rms_norm", dual_attention_layers=(0,),
    ),
    "chroma": diffusion(
        "ChromaTransformer2DModel", IMAGE, num_single_layers=2, joint_attention_dim=20, axes_dims_rope=(8, 12, 12),
        approximator_hidden_dim=32, approximator_layers=2,
    ),
    "cogvideox": diffusion(
        "CogVideoXTransformer3DModel", VIDEO, text_embed_dim=20, use_rotary_positional_embeddings=True
    ),
    **{name: example for name, example in TINY.items() if "_" not in name or name.split("_")[0] not in ("wan", "ltx2")},
    **{f"unet_{name}": example for name, example in tiny_conv.UNETS.items()},
    **{name.lower(): language(f"{name}Model", **GROUPED) for name in LANGUAGE_MODELS},
    **{name.lower(): language(f"{name}Model", **PICTURE) for name in ("ViT", "Dinov2", "SiglipVision")},
    "convnext": Example(
        "ConvNext", "transformers.ConvNextModel", PICTURE | {"num_stages": 1, "hidden_sizes": [16], "depths": [2]}
    ),
}  # fmt: skip
IN_EVERY_DTYPE = ["plain_dit", "sd3", "chroma", "cogvideox", "wan", "flux", "llama", "gemma2", "bert", "vit"]
WITHOUT_A_GPU = ["plain_dit", "sd3", "cogvideox", "wan", "qwen3"]


def case(name, dtype):
    marks = [] if dtype == BF16 and (GPU or name in WITHOUT_A_GPU) else [pytest.mark.whole_matrix]
    return pytest.param(name, dtype, marks=marks, id=f"{name}-{dtype}")


CASES = [case(name, BF16) for name in ARCHITECTURES] + [
    case(name, dtype) for name in IN_EVERY_DTYPE for dtype in (FP16, FP32)
]


@pytest.mark.parametrize(("name", "dtype"), CASES)
def test_equal_to_a_model_that_was_never_compiled(name, dtype, monkeypatch):
    monkeypatch.setattr(entry, "_fuses_all_of", lambda block: False)
    if not GPU:  # outside the blocks, both models have the CPU's arithmetic
        monkeypatch.setattr(entry, "patch", lambda model: fusenorm.Report())
    example = ARCHITECTURES[name]
    model, inputs = example.build(dtype, DEVICE), example.inputs(dtype, DEVICE)
    if hasattr(getattr(model, "config", None), "use_cache"):  # with one, only a layer's parts are compiled
        model.config.use_cache = False
    with back_end() as graphs:
        with in_blocks(model):
            want = example.run(model, inputs)
        report = fusenorm.compile(model, strict=True)
        with fusenorm.trace() as calls:
            got = example.run(model, inputs)
    assert_same_results(got, want)
    assert all(t.isfinite().all() for t in want) and report.compiled
    assert {(graph.state, graph.reason) for graph in report.graphs} == {("equal", "")}
    assert {call.path for call in calls if call.op in ("graph", "chain")} == {"kernel"}
    assert name == "oobleck" or any(operator.startswith("fusenorm.") for graph in graphs for operator in graph)


@pytest.mark.parametrize("name", ["wan", "flux"] if GPU else ["flux"])
def test_lora_training_has_eagers_losses_and_weights(name, request):
    """As people train: fp32 adapters, autocast and gradient checkpointing."""
    peft, example = pytest.importorskip("peft"), ARCHITECTURES[name]
    inputs = example.inputs(BF16, DEVICE)
    if not GPU:
        request.getfixturevalue("plain_cpu")

    def trained(prepare):
        model = example.build(BF16, DEVICE).train()
        torch.manual_seed(0)
        model.add_adapter(peft.LoraConfig(r=4, init_lora_weights=False, target_modules=["to_q", "to_v", "to_out.0"]))
        adapters = [p for p in model.parameters() if p.requires_grad]
        for adapter in adapters:
            adapter.data = adapter.data.float()
        model.enable_gradient_checkpointing()
        report, optimizer, losses = prepare(model), torch.optim.AdamW(adapters, lr=1e-3), []
        for _ in range(20 if GPU else 2):
            with torch.autocast(DEVICE, BF16):
                losses.append(model(**inputs).sample.float().pow(2).mean())
            losses[-1].backward()
            optimizer.step()
            optimizer.zero_grad()
        return [*losses, *adapters], report

    with back_end(emulated=False), repeatable_attention() if GPU else contextlib.nullcontext():
        want, _ = trained(lambda model: None)
        got, report = trained(lambda model: fusenorm.compile(model, strict=True))
    assert_same_results(got, want)
    assert {(graph.state, graph.reason) for graph in report.graphs} == {("equal", "")}
