"""How a patch is installed and guarded."""

import copy
import functools
import pickle
import pickletools
import pkgutil
import sys
import weakref

import diffusers
import pytest
import torch
from diffusers.models.transformers import transformer_flux
from diffusers.models.transformers.transformer_wan import WanAttnProcessor, WanTransformerBlock
from support import BF16, DEVICE, FP32, GPU, assert_same_bits
from test_ecosystem import Replaces, diffusers_hook
from tiny import DIFFUSION, check_patched

import fusenorm
from fusenorm.bench.zoo import TINY_WAN as TINY
from fusenorm.patching import fingerprints, refresh
from fusenorm.patching.registry import FUNCTIONS

pytestmark = pytest.mark.usefixtures("plain_cpu")  # the interpreter would add only time
PATH = "kernel" if GPU else "torch"
PARTS = ["", ".norm1", *(f".attn{n}{part}" for n in "12" for part in ("", ".norm_q", ".norm_k")), ".norm2", ".norm3"]
NAMES = [f"blocks.{i}{part}" for i in range(2) for part in PARTS] + ["norm_out"]
OPERATIONS = 17  # in two blocks, and the last norm


@pytest.fixture
def model():
    return TINY.build(BF16, DEVICE)


def run(model, dtype=BF16):
    with torch.no_grad(), fusenorm.trace() as calls:
        return model(**TINY.inputs(dtype, DEVICE)).sample, calls


def check_same(model, want, operations=OPERATIONS):
    got, calls = run(model, want.dtype)
    assert_same_bits(got, want)
    assert [call.path for call in calls if hasattr(fusenorm, call.op)] == [PATH] * operations
    return [call for call in calls if not hasattr(fusenorm, call.op) and "as quick" not in call.reason]


def test_patching_changes_nothing_else_and_can_be_repeated_and_undone(model):
    def looks():
        return (
            str(model),
            [(k, id(v)) for k, v in model.state_dict(keep_vars=True).items()],
            [*map(type, model.modules())],
        )

    (want, _), before, attributes = run(model), looks(), [set(vars(module)) for module in model.modules()]
    for _ in range(2):
        report = fusenorm.patch(model, strict=True)
        assert (report.patched, report.skipped) == (NAMES, {})
        assert not check_same(model, want)
    assert looks() == before
    assert str(report).startswith("fusenorm: 21 modules patched, 0 skipped")
    assert not run(TINY.build(BF16, DEVICE))[1]  # other instances stay stock
    fusenorm.unpatch(model)
    check_same(model, want, operations=0)
    assert [set(vars(module)) for module in model.modules()] == attributes


def test_no_weight_is_kept(model):
    stock = copy.deepcopy(model)
    fusenorm.patch(model)
    run(model)
    state = {name: value * 1.25 for name, value in model.state_dict().items()}
    for each in (stock, model):
        each.load_state_dict(state, assign=True)
        each.to(FP32)
    check_same(model, run(stock, FP32)[0])


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_is_patched_and_uses_its_own_weights(model, duplicate):
    want, _ = run(model)
    fusenorm.patch(model)
    twin = duplicate(model)
    for parameter in model.parameters():
        parameter.zero_()
    check_same(twin, want)


def test_the_pickle_format(model):
    """Version 1 names one class of fusenorm. Stored models need it for good."""
    want, _ = run(model)
    fusenorm.patch(model)
    names = {name for op, name, _ in pickletools.genops(pickle.dumps(model, 2)) if op.name == "GLOBAL"}
    assert {name for name in names if "fusenorm" in name} == {"fusenorm.patching.installed Site"}
    assert b"replicate" not in pickle.dumps(model)
    getter, (site, method) = model.blocks[0].forward.__reduce__()
    assert (getter, site.__reduce__()[1], method) == (getattr, (model.blocks[0], 1), "forward")
    for module in map(model.get_submodule, NAMES):
        module.forward = pkgutil.resolve_name("fusenorm.patching.installed:Site")(module, 1).forward
    check_same(model, want)


def test_del_frees_the_weights_at_once():
    model = TINY.build(BF16, DEVICE)
    fusenorm.patch(model)
    run(model)
    weight = weakref.ref(model.blocks[0].attn1.to_q.weight)
    del model
    assert weight() is None


def test_a_pipeline(model):
    pipeline = diffusers.WanPipeline(None, None, None, diffusers.UniPCMultistepScheduler(), model, copy.deepcopy(model))
    want, _ = run(model)
    assert fusenorm.patch(pipeline).patched == [f"transformer{n}.{name}" for n in ("", "_2") for name in NAMES]
    check_same(pipeline.transformer_2, want)
    fusenorm.unpatch(pipeline)
    check_same(model, want, operations=0)


def test_the_patch_outlives_a_hook_that_was_there_first(model):
    want, _ = run(model)
    diffusers_hook(Replaces(), model.blocks[0])
    fusenorm.patch(model)
    model.blocks[0]._diffusers_hook.remove_hook("test")
    check_same(model, want)


def test_a_global_hook_sees_every_norm(model):
    fusenorm.patch(model)
    seen = []
    with torch.nn.modules.module.register_module_forward_hook(lambda module, args, result: seen.append(module)):
        run(model)
    assert all(module in seen for name, module in model.named_modules() if "norm" in name)


class Halves(WanAttnProcessor):
    def __call__(self, *args, **kwargs):
        return super().__call__(*args, **kwargs) / 2


def test_a_custom_processor_is_left_alone(model):
    stock = copy.deepcopy(model)
    fusenorm.patch(model)
    for each in (stock, model):
        each.blocks[0].attn1.set_processor(Halves())
    want, _ = run(stock)
    assert [(call.op, "Halves" in call.reason) for call in check_same(model, want)] == [("WanAttention", True)]
    with pytest.raises(RuntimeError, match=r"attn1 +1 +skipped.*Halves"):
        fusenorm.patch(stock, strict=True)
    check_same(stock, want, operations=0)
    assert list(fusenorm.patch(stock).skipped) == ["blocks.0.attn1"]
    check_same(stock, want)


def test_a_replaced_forward_is_left_alone(model):
    forward = model.blocks[1].forward
    model.blocks[1].forward = lambda *args: forward(*args) * 2
    want, _ = run(model)
    assert fusenorm.patch(model).skipped == {"blocks.1": "something has replaced its forward"}
    check_same(model, want, 16)


def test_changed_source_is_skipped_and_reported(model, monkeypatch):
    original, early = WanTransformerBlock.forward, copy.deepcopy(model)
    fusenorm.patch(early)
    monkeypatch.setattr(WanTransformerBlock, "forward", functools.wraps(original)(lambda *args: original(*args) * 2))
    want, _ = run(model)
    report = fusenorm.patch(model)
    assert list(report.skipped) == ["blocks.0", "blocks.1"]
    assert "WanTransformerBlock.forward is not one that this fusenorm knows" in str(report)
    assert not check_same(model, want, 15)
    assert [call.op for call in check_same(early, want, 15)] == ["WanTransformerBlock"] * 2


def test_a_fingerprint_follows_the_code_and_not_its_prose():
    def variant(number):
        if number == 0:

            def f(x: int) -> int:
                """Prose."""
                return x + 1  # more prose

        elif number == 1:

            def f(x):
                return x + 1

        else:

            def f(x):
                return x + 1.0

        return fingerprints.fingerprint(f)

    assert variant(0) == variant(1) != variant(2)


def releases_of(name):
    return {release for releases in fingerprints.known()[name].values() for release in releases}


def test_the_installed_releases_and_two_earlier_ones_are_known(tmp_path, monkeypatch):
    for name in FUNCTIONS:
        if name.startswith("diffusers"):
            assert {f"diffusers {version}" for version in (diffusers.__version__, "0.42.1", "0.42.0")} <= releases_of(
                name
            )
    (file := tmp_path / "fingerprints.json").write_text(fingerprints.FILE.read_text())
    monkeypatch.setattr(refresh, "FILE", file)
    assert refresh.main([]) == 0


def test_refresh_records_new_source_only_when_told_to(tmp_path, monkeypatch, capsys):
    (file := tmp_path / "fingerprints.json").write_text(fingerprints.FILE.read_text())
    monkeypatch.setattr(refresh, "FILE", file)
    monkeypatch.setattr(WanTransformerBlock, "forward", run)
    for arguments, status in (([], 1), (["--accept", "WanTransformerBlock"], 0)):
        assert refresh.main(arguments) == status
        assert capsys.readouterr().out.endswith("WanTransformerBlock.forward\n")
        assert (fingerprints.fingerprint(run) in file.read_text()) == (status == 0)


def test_a_replaced_helper_or_method_is_noticed(monkeypatch):
    flux, qwen = DIFFUSION["flux"], DIFFUSION["qwen_image"]
    monkeypatch.setattr(transformer_flux, "apply_rotary_emb", lambda x, *args, **kwargs: x)
    skipped = fusenorm.patch(flux.build(BF16, DEVICE)).skipped
    assert list(skipped.values()) == ["the source of apply_rotary_emb is not one that this fusenorm knows"] * 4
    model = qwen.build(BF16, DEVICE)
    model.transformer_blocks[1]._modulate = lambda x, *args: (x, 1)
    assert list(fusenorm.patch(model).skipped) == ["transformer_blocks.1"]


@pytest.mark.parametrize("family", DIFFUSION)
def test_attention_goes_through_diffusers_dispatch(family, monkeypatch):
    example, seen = DIFFUSION[family], []
    model = example.build(BF16, DEVICE)

    def dispatch(*tensors, attn_mask, **options):
        seen.append(([(t.shape, t.stride()) for t in (*tensors, attn_mask) if t is not None], options))
        return tensors[0]

    home = sys.modules[type(model).__module__.removesuffix("_vace")]  # VACE uses Wan's attention
    monkeypatch.setattr(home, "dispatch_attention_fn", dispatch)
    for module in model.modules():
        if hasattr(module, "processor"):
            module.processor._parallel_config = "the parallel configuration"
    check_patched(example, model, example.inputs(BF16, DEVICE))
    assert seen[: len(seen) // 2] == seen[len(seen) // 2 :] != []


def test_fp64_runs_the_stock_block():
    model = TINY.build(FP32, DEVICE).double()
    want, _ = run(model, torch.float64)
    fusenorm.patch(model)
    got, calls = run(model, torch.float64)
    assert_same_bits(got, want)
    assert "float64" in calls[0].reason
