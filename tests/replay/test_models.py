"""Replays of transformers' and diffusers' models, as people run them."""

import diffusers
import peft
import pytest
import torch
import transformers
from programs import randn
from replaying import UNTIL_REPLAYED, as_stock
from support import BF16, DEVICE, GPU

pytestmark = [pytest.mark.usefixtures("plain_cpu"), pytest.mark.filterwarnings("ignore::FutureWarning")]
DTYPE = BF16 if GPU else torch.float32
SIZES = {"vocab_size": 64, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}


def language_model(family, **settings):
    config = getattr(transformers, f"{family}Config")(**SIZES | {"num_key_value_heads": 2, "head_dim": 16} | settings)
    return transformers.AutoModelForCausalLM.from_config(config).to(DEVICE, DTYPE).eval()


def tokens(*shape):
    return torch.randint(3, 64, shape, device=DEVICE)


def generated(model, prompt, count=24, **options):
    options |= {"min_new_tokens": count, "max_new_tokens": count, "do_sample": False, "pad_token_id": 0}
    return model.generate(prompt, output_logits=True, return_dict_in_generate=True, **options).logits


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("Qwen3", {}),
        ("Llama", {"attn_implementation": "eager"}),
        ("Mistral", {"sliding_window": 8}),
        ("GPT2", {"bos_token_id": 1, "eos_token_id": 2}),
    ],
)
def test_generate_with_its_default_cache(family, settings):
    def program(use):
        model, padded = use(language_model(family, **settings)), tokens(2, 7)
        (mask := torch.ones_like(padded))[0, :3] = 0
        return (
            generated(model, tokens(1, 5)),
            generated(model, tokens(1, 9)),
            generated(model, padded, attention_mask=mask),
        )

    replays, refusals = as_stock(program, compiles=GPU)
    assert replays >= 30 and not [name for name in refusals if name.endswith(("Layer", "Block"))], refusals


def test_one_recording_spans_the_layers_whether_or_not_a_batch_is_padded():
    def program(use):
        model, mask = (
            use(language_model("Qwen3", tie_word_embeddings=True)),
            torch.ones(2, 7, dtype=torch.long, device=DEVICE),
        )
        mask[0, :3] = 0
        return [generated(model, tokens(2, 7), attention_mask=m) for m in (mask, torch.ones_like(mask), mask, mask)]

    replays, refusals = as_stock(program, compiles=GPU)
    assert not refusals and 4 * 12 <= replays <= 4 * 24


def test_a_prefix_that_is_trained_inside_the_cache():
    def program(use):
        config = peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
        model, losses = use(peft.get_peft_model(language_model("Llama"), config)), []
        with torch.enable_grad():
            for _ in range(2 * UNTIL_REPLAYED):
                losses.append(model(input_ids=(ids := tokens(1, 4)), labels=ids).loss)
        return [loss.requires_grad for loss in losses]

    assert not {"LlamaModel", "LlamaDecoderLayer"} & as_stock(program)[1].keys()


def test_beam_search_reorders_the_cache():
    replays, _ = as_stock(lambda use: generated(use(language_model("Qwen3")), tokens(1, 5), num_beams=3))
    assert replays >= 10


def test_a_static_cache_is_part_of_one_replay():
    def program(use):
        model, logits = use(language_model("Llama")), []
        cache, last = transformers.StaticCache(model.config, 40), tokens(1, 4)
        for _ in range(30):
            logits.append(model(input_ids=last, past_key_values=cache).logits[:, -1:])
            last = logits[-1].argmax(-1)
        return logits, [layer.keys for layer in cache.layers]

    replays, refusals = as_stock(program, compiles=GPU)
    assert not refusals and 16 <= replays <= 30


@pytest.mark.parametrize("is_masked", [False, True])
def test_bert(is_masked):
    def program(use):
        model, results = use(transformers.BertModel(transformers.BertConfig(**SIZES)).to(DEVICE, DTYPE).eval()), []
        for step in range(2 * UNTIL_REPLAYED):
            (mask := torch.ones(2, 16, dtype=torch.long, device=DEVICE))[0, 3 + step % 9 :] = 0
            results.append(model(tokens(2, 16), mask if is_masked else None).to_tuple())
        return results

    replays, refusals = as_stock(program, compiles=GPU)
    assert replays >= UNTIL_REPLAYED and set(refusals) == ({"BertModel"} if is_masked else set()), refusals


def test_a_unet_whose_loras_strength_changes():
    def program(use):
        blocks = {"down_block_types": ["CrossAttnDownBlock2D"], "up_block_types": ["CrossAttnUpBlock2D"]}
        model = diffusers.UNet2DConditionModel(
            **blocks, block_out_channels=[32], layers_per_block=1, cross_attention_dim=32
        )
        model.add_adapter(peft.LoraConfig(r=2, target_modules=["to_q"], init_lora_weights=False))
        use(model.to(DEVICE, DTYPE).eval())
        results, text = [], randn(1, 7, 32).to(DTYPE)
        for strength in (1.0, 0.5):
            model.set_adapters("default", strength)
            for t in torch.arange(2 * UNTIL_REPLAYED, device=DEVICE):
                results.append(model(randn(1, 4, 8, 8).to(DTYPE), t, text).sample)
        return results

    replays, refusals = as_stock(program, compiles=GPU)
    assert not refusals and 2 * UNTIL_REPLAYED <= replays <= 4 * UNTIL_REPLAYED


def test_wans_decoder_in_tiles():
    def program(use):
        model = diffusers.AutoencoderKLWan(
            base_dim=8, z_dim=4, dim_mult=[1, 1], num_res_blocks=1, temperal_downsample=[True]
        )
        model.to(DEVICE, DTYPE).eval().enable_tiling(16, 16, 16, 16)
        return use(model).decode(randn(1, 4, 8, 6, 2).to(DTYPE)).sample

    replays, refusals = as_stock(program)
    assert not refusals and replays >= 10
