"""Classes that are copies of rewritten ones: those in diffusers, and a user's own."""

import gc
import importlib
import inspect
import pickle
import sys
import weakref

import pytest
import tiny
import torch
from support import BF16, DEVICE, GPU, as_tuple, cuda_arithmetic, rand
from tiny import assert_same_results, changed, repeats, run

import fusenorm
from fusenorm.patching import fingerprints
from fusenorm.patching.registry import rewrite_of

pytestmark = pytest.mark.usefixtures("plain_cpu")  # the interpreter would add only time
PATH = "kernel" if GPU else "torch"
DIFFUSION = {  # with one block of each kind
    name: changed(example, **{key: 1 for key in ("num_layers", "num_single_layers") if key in example.config})
    for name, example in tiny.DIFFUSION.items()
}


@pytest.fixture
def vendored(tmp_path, monkeypatch):
    """Builds a family's tiny model from a user's copy of its file, with some text replaced."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def build(family, old="", new="", end=""):
        example = DIFFUSION[family]
        stock = example.build(BF16, DEVICE)
        source = inspect.getsource(sys.modules[type(stock).__module__])
        source = source.replace("\nfrom ...", "\nfrom diffusers.").replace("\nfrom ..", "\nfrom diffusers.models.")
        assert old in source
        (tmp_path / "users_model.py").write_text(source.replace(old, new) + end)
        with torch.device(DEVICE):
            model = getattr(importlib.import_module("users_model"), type(stock).__name__)(**example.config)
        model.load_state_dict(stock.state_dict(), assign=True)
        return model.eval().requires_grad_(False)

    yield build
    sys.modules.pop("users_model", None)


def operations(family, model):
    """Patch the model, and assert that it keeps its bits. Returns the names of the operations that it ran."""
    example = DIFFUSION[family]
    inputs = example.inputs(BF16, DEVICE)
    want, _ = run(example, model, inputs)
    fusenorm.patch(model, strict=True)
    got, calls = run(example, model, inputs)
    assert_same_results(got, want)
    calls = [call for call in calls if hasattr(fusenorm, call.op)]
    assert {call.path for call in calls} == {PATH}
    return [call.op for call in calls]


@pytest.mark.parametrize("family", ["flux2", *repeats("wan", "qwen_image", "ltx", "ltx2", "krea2")])
def test_a_users_copy_is_fused_as_the_original_is(family, vendored):
    assert operations(family, vendored(family)) == operations(family, DIFFUSION[family].build(BF16, DEVICE))


def test_a_renamed_copy_survives_a_pickle(vendored):
    model = vendored("flux", "FluxAtt", "OwnAtt")
    assert "norm_rope" in operations("flux", model)
    example = DIFFUSION["flux"]
    got, want = (run(example, m, example.inputs(BF16, DEVICE)) for m in (pickle.loads(pickle.dumps(model)), model))
    assert_same_results(got[0], want[0])
    assert got[1] == want[1]


OTHER_TORCH = """
import types
torch = types.SimpleNamespace(**vars(torch))
torch.cat = lambda tensors, dim, cat=torch.cat: cat(tensors, dim) / 2
"""


@pytest.mark.parametrize(
    ("family", "change", "lost"),
    [
        ("flux", {"end": "\ndef apply_rotary_emb(x, *args, **kwargs):\n    return -x\n"}, "norm_rope"),
        ("flux", {"old": "key = attn.to_k(hidden_states)", "new": "key = -attn.to_k(hidden_states)"}, "norm_rope"),
        ("flux", {"end": OTHER_TORCH}, "gated_add"),
        ("flux", {"end": "\nlen = lambda x: 2\n"}, "add_norm_modulate"),
        ("flux2", {"old": "mod_params = torch.chunk(mod,", "new": "mod_params = torch.chunk(-mod,"}, "gated_add"),
        ("qwen_image", {"old": "(1 + scale_result)", "new": "(2 + scale_result)"}, "gated_add"),
    ],
    ids=["helper", "helper's helper", "module", "builtin", "class", "method"],
)
def test_a_copy_that_means_something_else_is_left_alone(family, change, lost, vendored):
    assert lost not in operations(family, vendored(family, **change))


def test_a_copys_own_helper_is_guarded(vendored, monkeypatch):
    example, model = DIFFUSION["minimax_h3"], vendored("minimax_h3")
    assert "norm_rope" in operations("minimax_h3", model)
    monkeypatch.setattr("users_model._apply_rotary_emb", lambda x, *tables: -x)
    got, calls = run(example, model, example.inputs(BF16, DEVICE))
    assert any("_apply_rotary_emb" in call.reason for call in calls)
    fusenorm.unpatch(model)
    assert_same_results(got, run(example, model, example.inputs(BF16, DEVICE))[0])


def test_a_file_that_became_a_copy_after_its_import_is_not_one(vendored, tmp_path):
    model, file = vendored("wan", "(1 + c_scale_msa)", "(2 + c_scale_msa)"), tmp_path / "users_model.py"
    file.write_text(file.read_text().replace("(2 + c_scale_msa)", "(1 + c_scale_msa)"))
    assert "gated_add" not in operations("wan", model)


def test_a_relative_import_from_another_package_is_another_helper(vendored):
    model = vendored("hunyuan_video")
    assert rewrite_of(model.transformer_blocks[0]) is not None
    assert rewrite_of(model.transformer_blocks[0].attn) is None


def arguments_of(family, blocks):
    """What the family's tiny model passes to the first of these blocks, by position."""
    example, seen = DIFFUSION[family], []
    block = getattr(model := example.build(BF16, DEVICE), blocks)[0]
    block.register_forward_pre_hook(lambda _, *given: seen.append(given), with_kwargs=True)
    example.run(model, example.inputs(BF16, DEVICE))
    return inspect.signature(block.forward).bind(*seen[0][0], **seen[0][1]).args[:5]  # HunyuanVideo adds two idle ones


_WAN, _FLUX = ((96, 160, 3), "wan", "blocks"), ((96, 3, 32), "flux", "transformer_blocks")
_HUNYUAN = (3, 32, 2), "hunyuan_video", "transformer_blocks"
COPIES = {
    "wan_animate.WanTransformerBlock": _WAN,
    "chronoedit.WanTransformerBlock": _WAN,
    "hunyuanimage.HunyuanImageTransformerBlock": _HUNYUAN,
    "hunyuanimage.HunyuanImageSingleTransformerBlock": (*_HUNYUAN[:2], "single_transformer_blocks"),
    "longcat_image.LongCatImageTransformerBlock": _FLUX,
    "longcat_image.LongCatImageSingleTransformerBlock": (*_FLUX[:2], "single_transformer_blocks"),
    "ovis_image.OvisImageTransformerBlock": _FLUX,
    "bria_fibo.BriaFiboTransformerBlock": _FLUX,
    "minimax_h3_image.MiniMaxH3ImageTransformerBlock": (
        (80, 3, 32, 160, 24, 1e-5, 1e-5), "minimax_h3", "transformer_blocks",
    ),
}  # fmt: skip


def check_copy(name, sizes, arguments):
    file, cls = name.split(".")
    module = getattr(pytest.importorskip(f"diffusers.models.transformers.transformer_{file}"), cls)(*sizes)
    module.to(DEVICE, BF16).eval()
    with torch.no_grad(), cuda_arithmetic():
        want = as_tuple(module(*arguments))
        fusenorm.patch(module, strict=True)
        with fusenorm.trace() as calls:
            assert_same_results(as_tuple(module(*arguments)), want)
    return {(call.op, call.path) for call in calls}


@pytest.mark.parametrize("name", COPIES)
def test_the_blocks_that_diffusers_copies(name):
    sizes, *original = COPIES[name]
    assert check_copy(name, sizes, arguments_of(*original)) >= {("gated_add", PATH), ("norm_rope", PATH)}


def test_the_activation_that_flux3_copies():
    assert check_copy("flux3.Flux3SwiGLU", (), [rand(2, 3, 16)]) == {("activation", PATH)}


def test_source_is_read_for_each_class_and_not_for_each_module(monkeypatch):
    class Layer(torch.nn.Module):
        def forward(self, hidden_states):
            return hidden_states

    class Other(torch.nn.Module):
        def forward(self, unlike_any_rewrite):
            return unlike_any_rewrite

    read, fingerprint = [], fingerprints.fingerprint
    monkeypatch.setattr(fingerprints, "fingerprint", lambda function: read.append(function) or fingerprint(function))
    assert not any(rewrite_of(cls()) for cls in (Layer, Other) for _ in range(1000))
    assert read == [Layer.forward]


def test_a_class_is_not_kept_alive():
    module = torch.nn.utils.parametrizations.weight_norm(torch.nn.Linear(2, 2))
    assert rewrite_of(module) is None
    module = weakref.ref(module)
    gc.collect()
    assert module() is None
