"""Tiny autoencoders and UNets, patched: their bits, their strides, and what else may be attached to them."""

import copy
import gc
import weakref
from collections import Counter

import pytest
import torch
from diffusers.models.resnet import ResnetBlock2D
from support import BF16, DEVICE, FP16, FP32, GPU, assert_same_bits, cuda_arithmetic, rand
from tiny import assert_same_results, run
from tiny_conv import AUTOENCODERS, UNETS, encoding, tiled

import fusenorm
from fusenorm.ops.convolution import launch
from fusenorm.patching.deferred.scope import run_deferred
from fusenorm.patching.families import wan_vae
from fusenorm.patching.installed import NEEDS_GRADIENT

GROUPED = ("kl", "flux2", "hunyuan_video", "minimax_h3")


def repeat(*values):
    """A case whose kind another case covers."""
    return pytest.param(*values, marks=pytest.mark.whole_matrix)


def built(example, dtype=BF16):
    return example.build(dtype, DEVICE), example.inputs(dtype, DEVICE)


def check(example, model, inputs):
    """Patch the model, and assert that it keeps its bits and strides. Returns the count of each (op, path)."""
    want, _ = run(example, model, inputs)
    assert all(t.isfinite().all() and t.any() for t in want)
    assert not fusenorm.patch(model).skipped
    got, calls = run(example, model, inputs)
    assert_same_results(got, want)
    assert [t.stride() for t in got] == [t.stride() for t in want]
    return Counter((call.op, call.path) for call in calls)


def norm_calls(example, model, inputs):
    """How many times the stock model calls a GroupNorm or a norm over the channels."""
    calls = []
    norms = [m for m in model.modules() if "norm" in type(m).__name__.lower() and type(m) is not torch.nn.LayerNorm]
    handles = [norm.register_forward_hook(lambda *_: calls.append(1)) for norm in norms]
    run(example, model, inputs)
    for handle in handles:
        handle.remove()
    return len(calls)


def check_all_norms_fused(name, example, dtype=BF16):
    model, inputs = built(example, dtype)
    count, paths = norm_calls(example, model, inputs), check(example, model, inputs)
    if name == "minimax_h3" and example.method == "decode":
        assert paths["norm_rope", "kernel"]
        return
    # An attention's GroupNorm gets three dimensions, and is left to PyTorch.
    attentions = sum(getattr(m, "group_norm", None) is not None for m in model.modules()) // 2
    fused = paths["group_norm" if name in GROUPED else "channel_norm", "kernel"]
    assert fused == count - attentions if example.sizes.batch == 1 else fused >= 0.9 * count
    assert all(path == "kernel" or (GPU and op == "convolution") for op, path in paths), paths


@pytest.mark.parametrize("direction", [lambda example: example, encoding], ids=["decode", "encode"])
@pytest.mark.parametrize("name", AUTOENCODERS)
def test_each_autoencoder(name, direction):
    check_all_norms_fused(name, direction(AUTOENCODERS[name]))


@pytest.mark.parametrize(
    ("name", "dtype"), [("kl", FP16), ("kl", FP32), repeat("wan", FP32), ("qwen_image", FP32), ("ltx", FP32)], ids=str
)
def test_other_dtypes(name, dtype):
    check_all_norms_fused(name, AUTOENCODERS[name], dtype)


@pytest.mark.parametrize(
    ("name", "method"),
    [(name, method) for name in AUTOENCODERS for method in ("decode", "encode")]
    if GPU
    else [("kl", "encode"), ("qwen_image", "decode"), repeat("kl", "decode"), repeat("qwen_image", "encode")],
)
def test_tiling_and_slicing(name, method):
    example = tiled(AUTOENCODERS[name])
    example = encoding(example) if method == "encode" else example
    paths = check(example, *built(example))
    assert sum(count for (op, path), count in paths.items() if "norm" in op and path == "kernel") > 12


@pytest.mark.parametrize(
    ("name", "dtype"),
    [("sd", BF16), ("unet2d", FP32), repeat("sdxl", BF16), repeat("unet2d", BF16), repeat("sd", FP16)],
    ids=str,
)
def test_each_unet(name, dtype):
    model, inputs = built(UNETS[name], dtype)
    paths = check(UNETS[name], model, inputs)
    assert paths["group_norm", "kernel"] == sum(type(m) is torch.nn.GroupNorm for m in model.modules())


@pytest.mark.parametrize(
    ("options", "dtype"),
    [({"time_embedding_norm": "scale_shift"}, BF16), ({"output_scale_factor": 1.5}, FP16)],
    ids=str,
)
@torch.no_grad()
def test_a_unets_other_resnets(options, dtype):
    block = ResnetBlock2D(in_channels=4, temb_channels=4, groups=2, **options).to(DEVICE, dtype).eval()
    inputs = rand(2, 4, 3, 3, dtype=dtype), rand(2, 4, dtype=dtype)
    with cuda_arithmetic(), fusenorm.trace() as calls:
        want = block(*inputs)
        fusenorm.patch(block)
        assert_same_bits(block(*inputs), want)
    assert [(call.op, call.path) for call in calls if call.op != "convolution"][-1] == ("pointwise", "kernel")


@pytest.mark.parametrize("example", [AUTOENCODERS["kl"], repeat(UNETS["unet2d"])], ids=["kl", "unet2d"])
def test_a_channels_last_model(example):
    model, inputs = built(example)
    assert check(example, model.to(memory_format=torch.channels_last), inputs)["group_norm", "kernel"]


@pytest.mark.parametrize(
    ("name", "part"),
    [
        ("qwen_image", "up_blocks.1.resnets.0"),
        ("qwen_image", "up_blocks.1.resnets.0.conv1"),
        ("kl", "up_blocks.0.resnets.1.norm2"),
    ],
)
def test_a_hook_sees_eagers_tensors(name, part):
    (model, inputs), seen = built(example := AUTOENCODERS[name]), []
    model.decoder.get_submodule(part).register_forward_hook(lambda module, args, y: seen.extend([args[0], y]))
    paths = check(example, model, inputs)
    assert paths["group_norm" if name in GROUPED else "channel_norm", "kernel"] >= 8
    for got, want in zip(seen[2:], seen[:2], strict=True):
        assert (type(got), got.stride()) == (torch.Tensor, want.stride())
        assert_same_bits(got, want)


def test_a_hook_that_is_added_between_two_frames():
    """The frames that the first call left in the cache are then read by stock code."""
    model, inputs = built(example := AUTOENCODERS["wan"])
    conv, handles = model.decoder.up_blocks[0].resnets[0].conv1, []
    model.decoder.register_forward_hook(lambda *_: handles.append(conv.register_forward_hook(lambda *_: None)))

    def start_again(*_):
        for handle in handles:
            handle.remove()

    model.post_quant_conv.register_forward_pre_hook(start_again)
    paths = check(example, model, inputs)
    assert paths["channel_norm", "kernel"] and paths["WanDecoder3d", "torch"] == 2


def test_the_callers_cache_holds_eagers_frames():
    model, inputs = built(AUTOENCODERS["wan"])
    caches = []
    for prepare in (lambda model: None, fusenorm.patch):
        prepare(model)
        caches.append([None] * 40)
        with torch.no_grad(), cuda_arithmetic(), fusenorm.trace() as calls:
            for frame in inputs["z"].split(1, 2)[:2]:
                model.decoder(frame, feat_cache=caches[-1], feat_idx=[0])
    assert any(call.op == "channel_norm" for call in calls)
    for want, got in zip(*caches, strict=True):
        if isinstance(want, torch.Tensor):
            assert (got.stride(), got.device) == (want.stride(), want.device)
            assert_same_bits(copy.deepcopy(got), want)


@pytest.mark.parametrize("example", [AUTOENCODERS["kl"], repeat(UNETS["unet2d"])], ids=["kl", "unet2d"])
def test_lora_on_a_convolution(example):
    import peft

    model, inputs = built(example)
    peft.inject_adapter_in_model(peft.LoraConfig(r=2, target_modules=["conv1"], init_lora_weights=False), model)
    assert check(example, model.to(BF16), inputs)["group_norm", "kernel"] >= 10


@pytest.mark.parametrize("level", ["block_level", "leaf_level"])
def test_group_offloading(level):
    model, inputs = built(example := AUTOENCODERS["kl"])
    model.enable_group_offload(torch.device(DEVICE), torch.device("cpu"), level, num_blocks_per_group=1)
    assert check(example, model, inputs)["group_norm", "kernel"] >= 10


def test_a_changed_weight_is_seen_and_no_weight_is_changed_or_kept():
    model, inputs = built(example := AUTOENCODERS["kl"])
    before = {name: (p.clone(), p.stride()) for name, p in model.named_parameters()}
    check(example, model, inputs)
    assert all(
        torch.equal(p, before[name][0]) and p.stride() == before[name][1] for name, p in model.named_parameters()
    )
    model.decoder.mid_block.resnets[0].conv1.weight.data.mul_(2)
    fusenorm.unpatch(model)
    assert check(example, model, inputs)["group_norm", "kernel"]
    weights = [weakref.ref(p) for p in model.parameters()]
    del model
    gc.collect()
    assert not any(weight() is not None for weight in weights)


@pytest.mark.parametrize("name", [repeat("wan"), "qwen_image"])
def test_a_residual_block_of_unknown_source_is_still_deferred(name, monkeypatch):
    model, inputs = built(example := AUTOENCODERS[name])
    calls, halves = [], wan_vae._both_halves
    monkeypatch.setattr(wan_vae, "_both_halves", lambda *args: calls.append(halves(*args)) or calls[-1])
    paths = check(example, model, inputs)
    assert calls
    calls.clear()
    fusenorm.unpatch(model)
    monkeypatch.setattr(wan_vae, "knows_method", lambda *args: False)
    assert check(example, model, inputs)["channel_norm", "kernel"] == paths["channel_norm", "kernel"]
    assert not calls


def seamless(block):
    def convolve(x, weight, bias):
        return original(x.roll(1, -1), weight, bias)

    original, block.conv1._conv_forward = block.conv1._conv_forward, convolve


def with_dropout(block):
    block.dropout.train().p = 0.5


def with_other_parts(block):
    block.train().dropout = torch.nn.Identity()


def with_a_list_for_padding(block):
    block.conv1.padding = list(block.conv1.padding)


@pytest.mark.parametrize("change", [seamless, with_dropout, with_other_parts, with_a_list_for_padding])
@pytest.mark.parametrize("name", [repeat("unet2d"), "qwen_image"])
def test_a_block_that_the_user_has_changed(name, change):
    model, inputs = built(example := (UNETS | AUTOENCODERS)[name])
    change((model.down_blocks[0] if name == "unet2d" else model.decoder.mid_block).resnets[0])
    paths = check(example, model, inputs)
    assert paths["ResnetBlock2D", "torch"] == 1 if name == "unet2d" else paths["channel_norm", "kernel"]


def with_lora(block, target="time_emb_proj"):
    import peft

    config = peft.LoraConfig(r=2, target_modules=[target], init_lora_weights=False)
    peft.inject_adapter_in_model(config, block).to(BF16).eval()


LATER_CHANGES = {  # and whether the block stays fused
    "eps": (lambda block: setattr(block.norm2, "eps", 0.5), True),
    "groups": (lambda block: setattr(block.norm1, "num_groups", 1), True),
    "a new weight": (lambda block: setattr(block.norm1.weight, "data", block.norm1.weight.repeat(2)[::2] * 2), True),
    "a strided weight": (lambda block: setattr(block.norm1.weight, "data", block.norm1.weight.repeat(2)[::2]), True),
    "no bias": (lambda block: setattr(block.conv2, "bias", None), True),
    "channels-last": (lambda block: block.to(memory_format=torch.channels_last), True),
    "dilation": (lambda block: vars(block.conv1).update(dilation=(2, 2), padding=(2, 2)), True),
    "LoRA": (with_lora, True),
    "LoRA on a convolution": (lambda block: with_lora(block, "conv1"), False),
    **{each.__name__: (each, False) for each in (seamless, with_dropout, with_other_parts, with_a_list_for_padding)},
    "a hook": (lambda block: block.conv2.register_forward_hook(lambda module, args, y: y * 2), False),
    "a forward": (lambda block: setattr(block.nonlinearity, "forward", torch.tanh), False),
    "padding mode": (lambda block: setattr(block.conv1, "padding_mode", "circular"), False),
}


@pytest.mark.parametrize("name", LATER_CHANGES)
@torch.no_grad()
def test_a_resnet_that_changes_after_its_first_call(name):
    stock = ResnetBlock2D(in_channels=4, out_channels=8, temb_channels=4, groups=2).to(DEVICE, BF16).eval()
    stock.norm1.weight.normal_()
    fusenorm.patch(patched := copy.deepcopy(stock))
    (change, fused), inputs = LATER_CHANGES[name], (rand(1, 4, 3, 3), rand(1, 4))
    patched(*inputs)
    for block in (stock, patched):
        torch.manual_seed(0)
        change(block)
    with cuda_arithmetic(), fusenorm.trace() as calls:
        with torch.random.fork_rng():
            got = patched(*inputs)
        want = stock(*inputs)
    assert_same_bits(got, want)
    assert got.stride() == want.stride()
    assert (("ResnetBlock2D", "torch") not in [(call.op, call.path) for call in calls]) == fused
    assert [call.path for call in calls if call.op == "group_norm"] == ["kernel"] * 2


@torch.no_grad()
def test_a_resnet_honours_an_override_that_is_made_after_its_first_call(monkeypatch):
    stock = ResnetBlock2D(in_channels=4, temb_channels=None, groups=2).to(DEVICE, BF16).eval()
    fusenorm.patch(patched := copy.deepcopy(stock))
    x, original = rand(1, 4, 3, 3), torch.nn.functional.group_norm
    patched(x, None)
    monkeypatch.setattr(torch.nn.functional, "group_norm", lambda *args: original(*args) * 2)
    assert_same_bits(patched(x, None), stock(x, None))


def test_a_cached_frame_has_its_numbers_for_any_reader():
    block = built(AUTOENCODERS["wan"])[0].decoder.mid_block.resnets[0]
    x, cache = torch.randn(1, 16, 2, 2, 3, device=DEVICE).to(BF16), [None] * 2
    fusenorm.patch(block)
    with torch.no_grad():
        block(x, cache, [0])
        assert type(cache[0]) is not torch.Tensor
        seen = cache[0].as_subclass(torch.Tensor)
        torch.compiler.reset()
        got = torch.compile(block, backend="eager")(x, cache.copy(), [0])
        assert_same_bits(seen, cache[0] + 0)
        assert_same_bits(got, type(block).forward(block, x, [t + 0 for t in cache], [0]))


def wan_block():
    """Stock, and as a patched decoder calls it. Then its input and its two caches."""
    stock = built(AUTOENCODERS["wan"])[0].decoder.mid_block.resnets[0]
    fusenorm.patch(patched := copy.deepcopy(stock))
    x, *cache = (torch.randn(1, 16, 2, 2, 3, device=DEVICE).to(BF16) for _ in range(3))
    return stock, lambda *args: run_deferred(patched, x.device, args, {}), x, cache


@torch.no_grad()
def test_wans_block_lets_go_of_the_old_frames_before_its_second_convolution(monkeypatch):
    """There, a decoder's memory peaks."""
    (_, patched, x, cache), alive, convolve = wan_block(), [], launch.run_cudnn
    patched(x, cache.copy(), [0])  # which tries the convolutions
    old = [weakref.ref(frames) for frames in cache]
    monkeypatch.setattr(launch, "run_cudnn", lambda *a: alive.append([r() is not None for r in old]) or convolve(*a))
    patched(x, cache, [0])
    assert alive == [[True, True], [False, False]]


@torch.no_grad()
def test_wans_block_runs_stock_from_its_start_if_its_second_cache_is_unusual():
    stock, patched, x, (first, second) = wan_block()
    ours, theirs = ([first, second[:, :, :0]] for _ in range(2))
    with cuda_arithmetic(), fusenorm.trace() as calls:
        results = [(patched(x, ours, [0]), stock(x, theirs, [0])), *zip(ours, theirs, strict=True)]
    assert [call.path for call in calls if call.op == "channel_norm"] == ["kernel"] * 3  # the first is made twice
    for got, want in results:
        assert_same_bits(got.clone(), want)


def test_inference_mode():
    with torch.inference_mode():
        check_all_norms_fused("wan", AUTOENCODERS["wan"])


@pytest.mark.parametrize("name", ["kl", "qwen_image"])
def test_where_a_gradient_is_needed_stock_code_runs(name):
    model, inputs = built(AUTOENCODERS[name], FP32)
    z, gradients = inputs["z"].requires_grad_(), []
    for prepare in (lambda model: None, fusenorm.patch):
        prepare(model)
        with fusenorm.trace() as calls, torch.backends.cudnn.flags(enabled=True, deterministic=True):
            gradients += torch.autograd.grad(model.decode(z).sample.square().sum(), z)
    assert calls[0].reason == NEEDS_GRADIENT and {call.path for call in calls} == {"torch"}
    torch.testing.assert_close(*gradients)


def test_under_autocast_the_stock_code_runs():
    model, inputs = built(example := AUTOENCODERS["qwen_image"], FP32)
    with torch.autocast(DEVICE, BF16):
        assert check(example, model, inputs)["QwenImageDecoder3d", "torch"] == 1


@pytest.mark.parametrize("part", ["decoder", "decoder.mid_block.resnets.0"])
def test_wrong_input_raises_pytorchs_error(part):
    model, _ = built(AUTOENCODERS["kl"])
    fusenorm.patch(model)
    with pytest.raises(RuntimeError, match="channels"), torch.no_grad():
        model.get_submodule(part)(torch.ones(1, 6, 2, 2, dtype=BF16, device=DEVICE), None)


def test_a_patched_decoder_compiles_to_one_graph():
    model, inputs = built(AUTOENCODERS["kl"])
    fusenorm.patch(model)
    torch.compiler.reset()
    with torch.no_grad():
        got = torch.compile(model.decoder, backend="eager", fullgraph=True)(inputs["z"])
        fusenorm.unpatch(model)
        torch.testing.assert_close(got, model.decoder(inputs["z"]), atol=0.1, rtol=0.1)


@pytest.mark.parametrize("first_use", [torch.nn.Parameter, torch.inference_mode()(torch.Tensor.sum)])
def test_a_cached_frame_behaves_as_any_tensor(first_use):
    stock, patched, x, _ = wan_block()
    with torch.no_grad(), cuda_arithmetic():
        stock(x, want := [None] * 2, [0])
        patched(x, got := [None] * 2, [0])
        assert type(got[0]) is not torch.Tensor
        first_use(got[0])
    assert type(got[0]) is torch.Tensor and not got[0].is_inference() and got[0].stride() == want[0].stride()
    assert_same_bits(got[0].mul_(2), want[0] * 2)
    assert isinstance(torch.nn.Parameter(got[0]), torch.nn.Parameter)
