"""Each family's patched model, on the kernel path."""

import contextlib
import threading
from collections import Counter
from dataclasses import replace

import diffusers
import offline
import pytest
import tiny
import torch
from support import BF16, DEVICE, FP16, FP32, GPU, assert_same_bits
from tiny import changed, check_patched, run
from torch.nn.attention import SDPBackend, sdpa_kernel

import fusenorm
from fusenorm.bench import zoo
from fusenorm.ops.activation.operands import FUNCTIONS
from fusenorm.patching import warmup
from fusenorm.runtime import launch

DIFFUSION, TINY = tiny.DIFFUSION | tiny.IRREGULAR, tiny.TINY | tiny.IRREGULAR

# With one block of each kind: norm_modulate, add_norm_modulate, gated_add, norm_rope and weight_norm.
OPERATIONS = {
    "wan": (4, 2, 1, 2, 0),
    "wan_i2v": (7, 2, 1, 2, 0),
    "wan_ti2v": (4, 2, 1, 2, 0),
    "wan_vace": (6, 5, 2, 4, 0),
    "krea2": (9, 3, 3, 2, 0),
    "z_image": (14, 0, 0, 6, 0),
    "qwen_image_21": (3, 1, 1, 2, 0),
    "hunyuan_video_15": (10, 2, 2, 2, 0),
    "flux": (4, 2, 3, 6, 0),
    "flux2": (4, 2, 3, 6, 0),
    "qwen_image": (4, 2, 2, 4, 0),
    "qwen_image_edit": (4, 2, 2, 4, 0),
    "hunyuan_video": (10, 2, 3, 4, 0),
    "hunyuan_video_token_replace": (10, 2, 3, 4, 0),
    "ltx": (4, 1, 2, 2, 0),
    "ltx2": (12, 4, 4, 8, 0),
    "ltx2_3": (14, 4, 4, 8, 0),
    "minimax_h3": (7, 1, 1, 2, 0),
    "llama": (3, 0, 0, 2, 0),
    "qwen3": (5, 0, 0, 2, 0),
    "gemma3": (7, 0, 0, 2, 0),
    "deepseek_v3": (5, 0, 0, 0, 0),
    "t5": (3, 0, 0, 0, 0),
    "wav2vec2": (4, 0, 0, 0, 1),
    "oobleck": (0, 0, 0, 0, 18),
}
ACTIVATIONS = {"flux": 2, "flux2": 4, "hunyuan_video": 2, "hunyuan_video_token_replace": 2, "minimax_h3": 2}
ACTIVATIONS |= {"krea2": 5 + 3 * ("sigmoid" in FUNCTIONS), "z_image": 3, "qwen_image_21": 1}
ACTIVATIONS |= dict.fromkeys(("llama", "qwen3", "gemma3", "deepseek_v3"), 1)
NAMES = ("norm_modulate", "add_norm_modulate", "gated_add", "norm_rope", "weight_norm", "activation", "group_norm")
PATH = "kernel" if GPU else "torch"


@pytest.fixture(autouse=True)
def short_z_image(monkeypatch):
    """It pads the text and the image to 32 tokens each, and the interpreter's time goes by rows."""
    if not GPU:
        monkeypatch.setattr(diffusers.models.transformers.transformer_z_image, "SEQ_MULTI_OF", 4)


def one_block(example):
    counts = ("num_layers", "num_single_layers", "num_hidden_layers", "n_layers")
    ones = dict.fromkeys(counts, 1) | {"vace_layers": [0]}
    return changed(example, **{name: one for name, one in ones.items() if name in example.config})


def check(example, dtype=BF16, prepare=lambda model: None):
    prepare(model := example.build(dtype, DEVICE))
    return check_patched(example, model, example.inputs(dtype, DEVICE))


def paths(calls):
    return {call.path for call in calls}


def in_turn(first, *others):
    """Each family with the first setting, and every third with one of the others. The whole matrix has the rest."""
    cases = []
    for n, family in enumerate(TINY):
        usual = [first] if n % 3 else [first, others[n // 3 % len(others)]]
        for setting in (first, *others):
            cases.append(pytest.param(family, *setting, marks=[] if setting in usual else pytest.mark.whole_matrix))
    return cases


@pytest.mark.parametrize(("family", "dtype"), in_turn([BF16], [FP16], [FP32]), ids=str)
def test_equal_to_stock(family, dtype):
    sizes = {} if GPU or dtype == BF16 else {"batch": 1}  # the interpreter's time goes by rows
    calls = check(changed(one_block(TINY[family]), sizes), dtype)
    assert paths(calls) == {"kernel"}
    counts, expected = Counter(call.op for call in calls), OPERATIONS[family]
    assert [counts[name] for name in NAMES[:-1]] == [*expected, ACTIVATIONS.get(family, 0) * (dtype != FP32)]


LOADED = in_turn((FP16, "from_pretrained"), (BF16, "to"), (FP16, "to"), (BF16, "from_pretrained"))


@pytest.mark.parametrize(("family", "dtype", "way"), LOADED, ids=str)
def test_two_blocks_with_the_dtypes_of_either_way_of_loading(family, dtype, way, plain_cpu):
    example = changed(TINY[family], {"batch": 1} if way == "to" else {})
    calls = check(example, dtype, lambda model: way == "to" and torch.nn.Module.to(model, dtype))
    if (family, way) == ("krea2", "to"):  # its norms then round 1 + weight to 16 bits, which no `Norm` does
        calls = [call for call in calls if call.op != "Krea2RMSNorm"]
    assert {(call.op in NAMES, call.path) for call in calls} == {(True, PATH)}


@pytest.mark.parametrize(("family", "weights", "autocast"), in_turn((FP32, BF16), (BF16, BF16), (FP32, FP16)), ids=str)
def test_autocast(family, weights, autocast, plain_cpu):
    with torch.autocast(DEVICE, autocast):
        calls = check(TINY[family] if GPU else one_block(TINY[family]), weights)
    assert paths(call for call in calls if call.op in NAMES) == {PATH}
    assert all("autocast" in call.reason or "one dtype" in call.reason for call in calls if call.op not in NAMES)


@pytest.mark.parametrize("family", ["wan", "flux", "qwen_image", "hunyuan_video", "ltx", "minimax_h3", "qwen3"])
def test_mixed_dtypes_on_the_kernel_path(family):
    """The norms are kept in fp32, and autocast lets the layers after them take that."""

    def widen(model):
        for module in model.modules():
            if "RMSNorm" in type(module).__name__:
                module.float()

    with torch.autocast(DEVICE, BF16):
        calls = check(one_block(TINY[family]), BF16, widen)
    assert paths(call for call in calls if call.op in NAMES) == {"kernel"}


@pytest.mark.parametrize("family", ["wan", "wan_i2v", "flux", "flux2", "minimax_h3"])
def test_fused_projections(family):
    example = changed(one_block(TINY[family]), {"batch": 1})
    assert paths(check(example, prepare=lambda model: model.fuse_qkv_projections())) == {"kernel"}


def test_wan_with_no_cross_attention_norm():
    assert paths(check(changed(one_block(TINY["wan"]), cross_attn_norm=False))) == {"kernel"}


@pytest.mark.parametrize(
    "options",
    [
        {"isolate_modalities": True},
        {"spatio_temporal_guidance_blocks": [0]},
        {"spatio_temporal_guidance_blocks": [1], "perturbation_mask": [0.0, 1.0]},
    ],
    ids=str,
)
@pytest.mark.parametrize("prompt_adaln", [False, True])
def test_ltx2s_guidance(options, prompt_adaln, plain_cpu):
    example = changed(TINY["ltx2_3"], use_prompt_adaln_single=prompt_adaln)
    masks = {name: torch.tensor(value, device=DEVICE, dtype=BF16) for name, value in options.items() if "mask" in name}
    calls = check_patched(example, example.build(BF16, DEVICE), example.inputs(BF16, DEVICE) | options | masks)
    assert {(call.op in NAMES, call.path) for call in calls} == {(True, PATH)}


@pytest.mark.parametrize("family", ["flux", "hunyuan_video", "ltx", "minimax_h3", "llama"])
def test_rope_tables_whose_entries_do_not_repeat(family):
    def perturb(model):
        (rope,) = (m for name, m in model.named_modules() if name.endswith(("rope", "pos_embed", "rotary_emb")))
        rope.register_forward_hook(lambda module, args, tables: tuple(t + t.roll(1, -1) / 3 for t in tables))

    assert paths(check(changed(one_block(TINY[family]), {"batch": 1}), FP32, perturb)) == {"kernel"}


@pytest.mark.parametrize("dim", [96, 64, 2048])
@pytest.mark.parametrize("given", ["sizes", "coordinates"])
def test_ltxs_rope_tables(given, dim, monkeypatch):
    module = diffusers.models.transformers.transformer_ltx.LTXVideoRotaryPosEmbed(dim)
    x, coordinates = torch.zeros(2, 1, device=DEVICE), torch.randint(500, (2, 3, 30), device=DEVICE)
    arguments = (x, 2, 3, 5, (0.32, 32, 32)) if given == "sizes" else (x, None, None, None, None, coordinates)
    want = module(*arguments)
    assert fusenorm.patch(module).patched == [""]
    monkeypatch.delattr(torch, "cat")  # which the stock code pads with
    with fusenorm.trace() as calls:
        got = module(*arguments)
    assert not calls
    for table, expected in zip(got, want, strict=True):
        assert_same_bits(table, expected)
        assert table.stride() == expected.stride()


@pytest.mark.parametrize("family", DIFFUSION)
def test_every_module_is_called_in_upstreams_order(family, plain_cpu):
    """A hook on each. Offloading with prefetch learns the order, and then relies on it."""
    example, order = one_block(TINY[family]), []

    def watch(model):
        for name, module in model.named_modules():
            module.register_forward_pre_hook(lambda module, args, name=name: order.append(name))
            if "norm" in name.rpartition(".")[2] and not list(module.children()):
                module.register_forward_hook(lambda module, args, y: y * 1.5)

    calls = check(example, prepare=watch)
    assert order[: len(order) // 2] == order[len(order) // 2 :]
    assert paths(call for call in calls if call.op in NAMES) == {PATH}
    assert all("hooks" in call.reason for call in calls if call.op not in NAMES)


@pytest.mark.parametrize("name", ["norm1", "norm2", "norm3", "attn1.norm_q", "attn2.norm_k"])
def test_a_hooked_norm_is_called_and_the_rest_stays_fused(name):
    def hook(model):
        model.blocks[0].get_submodule(name).register_forward_hook(lambda module, args, result: result * 1.5)

    calls = check(changed(one_block(TINY["wan_ti2v"]), {"batch": 1}), prepare=hook)
    assert ["hooks" in call.reason for call in calls if call.path != "kernel"] == [True]


@pytest.mark.parametrize("family", ["flux", "hunyuan_video"])
def test_q_k_and_the_single_blocks_tensors_are_not_concatenated(family, monkeypatch):
    """What is left: v in each of two double blocks, and the stream once."""
    example, seen, cat = changed(TINY[family], {"batch": 1}), [], torch.cat
    model = example.build(BF16, DEVICE)
    fusenorm.patch(model)
    if GPU:
        run(example, model, example.inputs(BF16, DEVICE))  # the self-check has some of its own
    first, last = model.transformer_blocks[0], model.single_transformer_blocks[-1]
    first.register_forward_pre_hook(lambda *_: monkeypatch.setattr(torch, "cat", lambda *a: seen.append(1) or cat(*a)))
    last.register_forward_hook(lambda *_: monkeypatch.undo())
    with fusenorm.trace() as calls:
        example.run(model, example.inputs(BF16, DEVICE))
    assert (len(seen), paths(call for call in calls if call.op in NAMES)) == (3, {"kernel"})


@pytest.mark.parametrize("family", [*DIFFUSION, "qwen3"])
def test_a_second_prompt_length_or_resolution_compiles_nothing(family):
    def variants(sizes):
        example = changed(one_block(TINY[family]), sizes)
        fusenorm.patch(model := example.build(BF16, "cpu"))
        found = offline.launches_of(model, only_kernels=False, **example.inputs(BF16, "cpu"))
        return set(map(launch.variant_of, found))

    more = 512 * (family == "wan_i2v")
    first = variants({"batch": 1, "grid": (2, 4, 4), "text": more or 24})
    assert first
    assert variants({"batch": 1, "grid": (3, 4, 6), "text": more or 37}) <= first


@pytest.mark.gpu
@pytest.mark.parametrize("example", zoo.DIFFUSION, ids=lambda example: example.name)
def test_real_widths(example):
    """Wan gets a batch of two. The others keep the benchmark's sizes."""
    sizes = {"batch": 2, "grid": (5, 15, 26)} if "Wan" in example.name else {}
    assert paths(check(changed(one_block(example), sizes))) == {"kernel"}
    torch.cuda.empty_cache()


@pytest.mark.gpu
@pytest.mark.parametrize("attention", ["math", "default"])
@pytest.mark.parametrize("batch", [1, 5, 32])
@pytest.mark.parametrize("example", zoo.LANGUAGE[::6], ids=lambda example: example.cls)
def test_prefill_and_64_decode_steps_at_real_width(example, batch, attention):
    text = 77 if attention == "math" else 60  # past 128 keys, stock's default attention now and then gives other bits
    example = replace(changed(example, {"batch": batch, "text": text}, num_hidden_layers=2), new_tokens=65)
    model, inputs = example.build(BF16, DEVICE), example.inputs(BF16, DEVICE)
    if attention == "default" and not all(map(torch.equal, *(example.run(model, inputs) for _ in range(2)))):
        pytest.skip("with PyTorch's default attention, the stock model does not repeat its own logits")
    with sdpa_kernel(SDPBackend.MATH) if attention == "math" else contextlib.nullcontext():
        calls = check_patched(example, model, inputs)
    assert (paths(calls), sum(call.op == "norm_rope" for call in calls)) == ({"kernel"}, 65 * 4)


def test_a_denoising_loop_of_flux(plain_cpu):
    example = changed(zoo.FLUX, num_layers=1, num_single_layers=2) if GPU else TINY["flux"]
    model, inputs = example.build(BF16, DEVICE), example.inputs(BF16, DEVICE)

    def denoise():
        scheduler, latents = diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0), inputs["hidden_states"]
        scheduler.set_timesteps(50 if GPU else 4, device=DEVICE)
        for t in scheduler.timesteps:
            step = {"hidden_states": latents, "timestep": t.expand(len(latents)) / 1000}
            latents = scheduler.step(example.run(model, inputs | step)[0], t, latents).prev_sample
        return latents

    want = denoise()
    assert want.isfinite().all()
    fusenorm.patch(model, strict=True)
    with fusenorm.trace() as calls:
        assert_same_bits(denoise(), want)
    assert {(call.op in NAMES, call.path) for call in calls} == {(True, PATH)}


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["wan", "wan_ti2v"])
def test_wans_warm_up_compiles_every_kernel_for_every_length(family, fresh, monkeypatch):
    build, threads = launch._compile_and_load, []
    monkeypatch.setattr(launch, "_compile_and_load", lambda *a: threads.append(threading.current_thread()) or build(*a))
    monkeypatch.setattr(launch, "_compiled", {})
    monkeypatch.setattr(warmup, "_warm", set())
    for sizes in ({"batch": 1, "grid": (3, 3, 5)}, {"batch": 3, "grid": (1, 5, 7)}):
        assert paths(check(changed(TINY[family], sizes))) == {"kernel"}
    assert len(threads) == 9  # six for the block, two for the self-check, and then one for the last norm
    assert threading.current_thread() not in threads[:-1]
