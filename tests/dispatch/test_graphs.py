"""CUDA graphs, and that nothing waits for the GPU."""

import contextlib

import pytest
import torch
import transformers
from support import BF16, DEVICE, GPU, affine, assert_same_bits, rand
from tiny import TINY

import fusenorm
from fusenorm import Norm, reference
from fusenorm.bench.case import tensors_in
from fusenorm.ops.rope.by_axes import axis_rope
from fusenorm.runtime import launch

L, D = (67, 384) if GPU else (2, 16)
gpu = pytest.mark.gpu


def captured(function, warm_ups=0):
    """A function that replays and returns the results, and the trace of the capture."""
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(warm_ups):
            function()
    torch.cuda.current_stream().wait_stream(stream)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream), fusenorm.trace() as calls:
        results = list(tensors_in(function()))

    def replay():
        graph.replay()
        return [t.clone() for t in results]

    return replay, calls


@contextlib.contextmanager
def no_waiting():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.fixture(autouse=True)
def backward_on_this_thread():
    """Where `trace` hears it."""
    with torch.autograd.set_multithreading_enabled(False):
        yield


def row(ops, residual, x, table, weight):
    index = torch.arange(x.shape[1], device=DEVICE)[None] % 2
    return ops.add_norm_modulate(residual, x, Norm("layer", weight), gate=table, scale=table, index=index)


def rope(ops, x, cos, sin, weight):
    norm = Norm("rms_unfused", weight)
    return ops.norm_rope(x, cos.detach(), sin.detach(), interleaved=False, norm=norm, arithmetic="addcmul")


# Each function, its arguments for n tokens, and its path where a capture comes before its self-check.
CASES = {
    "gated_add": (lambda ops, *a: ops.gated_add(*a), lambda n: [rand(n, D), rand(n, D), rand(D)], None),
    "row": (row, lambda n: [rand(1, n, D), rand(1, n, D), rand(1, 2, D), rand(D)], "split"),
    "rope": (rope, lambda n: [rand(1, n, 2, 64), rand(n, 1, 32), rand(n, 1, 32), rand(64)], "torch"),
    "weight": (lambda ops, *a: ops.weight_norm(*a), lambda n: [rand(n, D), rand(n, 1)], "torch"),
}


def refill(tensors):
    with torch.no_grad():
        for t in tensors:
            t.copy_(rand(*t.shape))


def with_gradients(function, tensors):
    results = list(tensors_in(function(fusenorm, *tensors)))
    gradients = torch.autograd.grad(results, tensors, [t.detach() for t in results], allow_unused=True)
    return [t.detach() for t in (*results, *gradients) if t is not None]


def assert_all_same(got, want):
    assert len(got) > 0
    for result, expected in zip(got, tensors_in(want), strict=True):
        assert_same_bits(result, expected)


@gpu
@pytest.mark.parametrize("name", CASES)
def test_a_first_call_inside_a_capture(name, fresh, monkeypatch):
    """No kernel has been loaded either. Once a call outside has run the self-check, a capture holds the kernel."""
    monkeypatch.setattr(launch, "_compiled", {})
    function, inputs, unchecked = CASES[name]
    tensors = inputs(L)
    for path in (unchecked, "kernel"):
        replay, calls = captured(lambda: function(fusenorm, *tensors))
        assert len(calls) == 1
        assert path in (calls[0].path, None)
        assert calls[0].path == "kernel" or "inside a graph capture" in calls[0].reason
        for _ in range(2):
            refill(tensors)
            assert_all_same(replay(), function(reference, *tensors))
        function(fusenorm, *tensors)


@gpu
@pytest.mark.parametrize("name", CASES)
def test_a_captured_forward_and_backward(name):
    function, inputs, _ = CASES[name]
    tensors = [t.requires_grad_() for t in inputs(L)]
    replay, calls = captured(lambda: with_gradients(function, tensors), warm_ups=2)
    assert [(call.op.endswith("_backward"), call.path) for call in calls] == [(False, "kernel"), (True, "kernel")]
    for _ in range(2):
        refill(tensors)
        assert_all_same(replay(), with_gradients(function, tensors))


@gpu
def test_a_first_backward_inside_a_capture(fresh, monkeypatch):
    monkeypatch.setattr(launch, "_compiled", {})
    function, inputs, _ = CASES["row"]
    tensors = [t.requires_grad_() for t in inputs(L)]
    replay, calls = captured(lambda: with_gradients(function, tensors))
    assert [call.path for call in calls] == ["split", "kernel"]
    refill(tensors)
    assert_all_same(replay(), with_gradients(function, tensors))


@gpu
@pytest.mark.parametrize("name", CASES)
def test_nothing_waits_for_the_gpu_after_the_self_check(name):
    """At a new length, so that the call is planned anew."""
    function, inputs, _ = CASES[name]
    first, second = ([t.requires_grad_() for t in inputs(n)] for n in (L, L + 32))
    with_gradients(function, first)
    with no_waiting(), fusenorm.trace() as calls:
        with_gradients(function, second)
        with torch.no_grad():
            function(fusenorm, *second)
    assert [call.path for call in calls] == ["kernel"] * 3


@gpu
def test_neither_do_the_other_paths_and_forms():
    x, odd, norm, table = rand(1, 1, 1, L, 2, 64), rand(L, 130), affine("layer", 130), rand(1, 1, 1, L, 1, 64)

    def calls_of_each():
        fusenorm.add_norm_modulate(odd, odd, norm, scale=odd, residual_out=torch.empty_like(odd))
        fusenorm.gated_add(odd.double(), odd.double())
        axis_rope(x, [(table, table)], first_head=0, pad=0, pad_every=0, out=x)

    calls_of_each()
    with no_waiting(), fusenorm.trace() as calls:
        calls_of_each()
    assert [call.path for call in calls] == ["split", "torch", "kernel"]


@gpu
def test_inductors_own_cuda_graphs():
    torch.compiler.reset()
    function, inputs, _ = CASES["row"]
    compiled = torch.compile(function, fullgraph=True, mode="reduce-overhead")
    for heard in (["kernel"], ["kernel"], [], []):  # it warms up, captures, and then replays
        tensors = inputs(L)
        with torch.no_grad(), fusenorm.trace() as calls:
            got = [t.clone() for t in compiled(fusenorm, *tensors)]
        assert {call.path for call in calls} <= {"kernel"}
        assert bool(calls) == bool(heard)
        assert_all_same(got, function(reference, *tensors))


@gpu
def test_a_captured_llama_decode_step_replays_with_equal_logits():
    """Both models have a cache of their own. The mask is given whole, so that transformers looks at no data."""
    example, slots, prompt = TINY["llama"], 16, 5
    tokens = torch.randint(3, 100, (2, slots), device=DEVICE)

    def prefilled(patch):
        model = example.build(BF16, DEVICE)
        model.set_attn_implementation("eager")
        assert not patch or fusenorm.patch(model, strict=True).patched
        cache = transformers.StaticCache(config=model.config, max_cache_len=slots)

        @torch.no_grad()
        def forward(ids, positions):
            hidden = torch.arange(slots, device=DEVICE) > positions[:, None]
            mask = (hidden * -1e30).to(BF16).expand(2, 1, -1, -1)
            inputs = {"attention_mask": mask, "position_ids": positions[None], "past_key_values": cache}
            return model(ids, **inputs, use_cache=True).logits

        forward(tokens[:, :prompt], torch.arange(prompt, device=DEVICE))
        return forward

    stock, fused = prefilled(False), prefilled(True)
    ids, position = tokens[:, prompt, None].clone(), torch.full((1,), prompt, device=DEVICE)
    stock(ids, position)  # the warm-up below takes this step
    replay, calls = captured(lambda: fused(ids, position), warm_ups=1)
    assert sorted((call.op, call.path) for call in calls) == sorted(
        [("norm_modulate", "kernel")] * 5 + [("norm_rope", "kernel")] * 4 + [("activation", "kernel")] * 2
    )
    for at in range(prompt + 1, prompt + 5):
        ids.copy_(tokens[:, at, None])
        position.fill_(at)
        assert_all_same(replay(), stock(ids, position))
