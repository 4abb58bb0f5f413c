"""Pretrained models from the Hugging Face Hub. They are too large to interpret, so a CPU takes the "torch" path."""

import re
from collections import Counter

import pytest
import torch
import transformers
from support import BF16, DEVICE, FP16, FP32, GPU
from tiny import assert_same_results

import fusenorm
from fusenorm.bench.case import tensors_in
from fusenorm.cli import main

pytestmark = pytest.mark.usefixtures("plain_cpu")
PATH = "kernel" if GPU else "torch"


def check(model, run):
    """Returns the results, and how often each operation ran."""
    with torch.no_grad():
        want = [*tensors_in(run(model.to(DEVICE)))]
        fusenorm.patch(model, strict=True)
        with fusenorm.trace() as calls:
            got = [*tensors_in(run(model))]
    assert_same_results(got, want)
    assert {(hasattr(fusenorm, call.op) or call.op == "activation", call.path) for call in calls} == {(True, PATH)}
    return got, Counter(call.op for call in calls)


def generating(inputs, count):
    options = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    return lambda model: model.generate(**inputs.to(DEVICE), min_new_tokens=count, max_new_tokens=count, **options)


def test_smollm2_generates_the_same_tokens_from_the_same_logits():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=BF16)
    (tokens, *_), counts = check(model, generating(tokenizer("The capital of France is", return_tensors="pt"), 8))
    assert "Paris" in tokenizer.decode(tokens[0])
    assert counts == {"norm_modulate": 8 * 61, "norm_rope": 8 * 60, "activation": 8 * 30}


@pytest.mark.parametrize("dtype", [FP32, FP16], ids=str)
def test_t5_small(dtype):
    """In fp16 its feed-forward layers stay fp32, so most norms round an fp32 stream to their weight's dtype."""
    tokenizer = transformers.AutoTokenizer.from_pretrained("google-t5/t5-small")
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained("google-t5/t5-small", dtype=dtype)
    inputs = tokenizer("translate English to German: The house is wonderful.", return_tensors="pt")
    (tokens, *_), counts = check(model, generating(inputs, 4))
    assert "Haus" in tokenizer.decode(tokens[0])
    assert counts == {"norm_modulate": 13 + 4 * 19}


def test_verify_gives_ddpms_images(capsys):
    """The checkpoint has the old layout, with every file in one folder. It runs in bf16, which NumPy lacks."""
    name = "google/ddpm-cifar10-32"
    assert main(["verify", name, "--steps", "1"]) == (0 if GPU else 3)
    shown = capsys.readouterr().out
    assert f"equal: True (0 of {3072 * (256 if GPU else 1)} output values differ)" in shown
    assert "The stock" not in shown  # which begins the warnings that the comparison may mean nothing
    assert re.search(rf"^paths: .*\d+ {PATH}", shown, re.MULTILINE)


def test_wav2vec2():
    model, sound = transformers.AutoModelForCTC.from_pretrained("facebook/wav2vec2-base-960h"), torch.randn(1, 8000)
    counts = check(model, lambda model: model(sound.to(DEVICE)))[1]
    assert counts == {"weight_norm": 1, "group_norm": 1, "norm_modulate": 26}
