"""Pretrained models from the Hugging Face Hub are equal when compiled, on the kernel path."""

import itertools

import pytest
import torch
import transformers
from compiling import back_end, in_blocks
from programs import WARM_UP, as_stock, assert_same, what_ran
from support import BF16, DEVICE, GPU, rand
from torch.nn.attention import SDPBackend, sdpa_kernel

import fusenorm
from fusenorm import entry


@torch.no_grad()
def operators_of(model, run):
    model.to(DEVICE, BF16).eval()
    with in_blocks(model):
        want = run()
    with back_end(stock_first=True) as graphs:
        report = fusenorm.compile(model, strict=True, cuda_graphs=False)
        for _ in range(WARM_UP):
            with fusenorm.trace() as calls:
                assert_same(run(), want)
    what_ran(calls, [report]).assert_all_compiled()
    assert {call.path for call in calls if call.op != "convolution"} == {"kernel"}
    return [name for graph in graphs for name in graph]


@pytest.mark.gpu
def test_resnet_18():
    model, x = pytest.importorskip("timm").create_model("resnet18.a1_in1k", pretrained=True), rand(8, 3, 224, 224)
    operators = operators_of(model, lambda: model(x))
    assert operators.count("fusenorm.convolve.default") == 20
    assert not [name for name in operators if "batch_norm" in name or "pool" in name]


def test_minilm_with_its_softmax_written_out(monkeypatch):
    if not GPU:  # outside the blocks, both runs have the CPU's arithmetic
        monkeypatch.setattr(entry, "patch", lambda model: fusenorm.Report())
    name, ids = (
        "sentence-transformers/all-MiniLM-L6-v2",
        [[101, 1996, 4419, 2003, 2417, 102], [101, 7592, 102, 0, 0, 0]],
    )
    model = transformers.AutoModel.from_pretrained(name, attn_implementation="eager", num_hidden_layers=6 if GPU else 2)
    ids = torch.tensor(ids, device=DEVICE)
    operators = operators_of(model, lambda: model(ids, attention_mask=ids > 0).last_hidden_state)
    assert operators.count("fusenorm.chain.default") >= 3 and "aten._softmax.default" not in operators


@pytest.mark.filterwarnings("ignore:.*pin_memory")
def test_a_trainer_run_of_smollm2_that_is_resumed_ends_with_eagers_weights(tmp_path, plain_cpu):
    ids = torch.randint(49_152, (16, 8), generator=torch.Generator().manual_seed(0))
    settings = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "max_steps": 4, "save_steps": 2}
    settings |= {"gradient_checkpointing": True, "report_to": [], "disable_tqdm": True, "optim": "sgd"}

    runs = itertools.count()

    def program(use):
        folder, name = tmp_path / str(next(runs)), "HuggingFaceTB/SmolLM2-135M-Instruct"
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, num_hidden_layers=2)
        arguments, rows = (
            transformers.TrainingArguments(folder, **settings),
            [{"input_ids": t, "labels": t} for t in ids],
        )
        use(model)
        with sdpa_kernel(SDPBackend.MATH):
            for resumed in (None, folder / "checkpoint-2"):
                transformers.Trainer(model, arguments, train_dataset=rows).train(resumed and str(resumed))
        return list(model.parameters())

    ran = as_stock(program, grad=True, wait=True)
    assert ran.compiled and ran.states == {"equal"} and ran.graphs[0].name == "LlamaDecoderLayer", ran
