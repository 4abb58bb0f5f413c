"""What each rank checks of the operations on DTensors. Every rank makes the same whole tensors, from one seed."""

import contextlib
import functools

import pytest
import torch
import torch.distributed as dist
from ranks import case
from support import BF16, FP32, assert_same_bits, cuda_arithmetic, rand
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode

import fusenorm
from fusenorm import Norm, reference
from fusenorm.ops.activation.functions import activation
from fusenorm.ops.rope.by_axes import axis_rope
from fusenorm.ops.rope.functions import general_rope
from fusenorm.ops.row.functions import norm_modulate_and_pass, norm_modulate_as, norm_of_sum
from fusenorm.ops.weight import functions as weight

R, P, S0, S1, S2, S3 = Replicate(), Partial(), Shard(0), Shard(1), Shard(2), Shard(3)
B, L, H, D = 2, 3, 3, 8  # two ranks get 2 and 1 of the tokens or heads


@functools.cache
def mesh_of(*shape):
    return init_device_mesh("cpu", shape or (2,))


def placed(t, placement, mesh=None):
    """A DTensor with its own memory. If it is Partial, the first rank holds it all, so that the sum is exact."""
    if placement is None:
        return t.clone()
    mesh, placements = mesh or mesh_of(), placement if isinstance(placement, tuple) else (placement,)
    whole = distribute_tensor(t.clone(), mesh, [R if p == P else p for p in placements], src_data_rank=None)
    keeps = all(i == 0 for i, p in zip(mesh.get_coordinate(), placements, strict=True) if p == P)
    return DTensor.from_local(whole.to_local() * keeps, mesh, placements, shape=t.shape, stride=t.stride())


def listed(results):
    return list(results) if isinstance(results, tuple) else [results]


def assert_path(calls, result):
    assert [call.path for call in calls] == ["kernel" if result.to_local().numel() else "torch"], calls


def check(function, operands, placements, result, *, quiet=True, mesh=None, gradients=None):
    """Compare a call on DTensors with the same call on whole tensors. Operands with no placement are replicated.

    `result` is the placement of the results, and `quiet` says that there is no communication. `gradients` has the
    placements of some of the gradients, and asks for all to be compared.
    """
    mesh = mesh or mesh_of()
    result = result if isinstance(result, tuple) else (result,)
    sharded = {name: placed(t, placements.get(name, (R,) * mesh.ndim), mesh) for name, t in operands.items()}
    with cuda_arithmetic(), pytest.MonkeyPatch.context() as patch:
        patch.setenv("FUSENORM_DISABLE", "1")
        want = listed(function(**operands))
    with fusenorm.trace() as calls:
        got = listed(function(**sharded))
    assert_path(calls, got[0])
    assert got[0].placements == result
    for t, expected in zip(got, want, strict=True):
        assert t.shape == expected.shape
        assert_same_bits(t.full_tensor(), expected)
    with CommDebugMode() as communication:  # a dispatch mode, under which the local call takes the "torch" path
        function(**sharded)
    assert (communication.get_total_counts() == 0) == quiet
    if gradients is not None:
        check_gradients(function, operands, sharded, gradients, quiet)


def check_gradients(function, operands, sharded, placements, quiet):
    names = [name for name, t in operands.items() if t.is_floating_point() and name not in ("cos", "sin")]
    whole = operands | {name: operands[name].double().requires_grad_() for name in names}
    want = listed(function(**whole))
    incoming = [torch.randn(t.shape) for t in want]
    want = torch.autograd.grad(want, [whole[name] for name in names], incoming)
    leaves = [sharded[name].requires_grad_() for name in names]
    with fusenorm.trace() as calls:
        results = listed(function(**sharded))
    assert_path(calls, results[0])
    incoming = [placed(t, like.placements, like.device_mesh) for t, like in zip(incoming, results, strict=True)]
    with fusenorm.trace() as calls:
        got = torch.autograd.grad(results, leaves, incoming, retain_graph=True)
    if results[0].to_local().numel():
        assert_path(calls, results[0])
    for name, t, expected in zip(names, got, want, strict=True):
        if (placement := placements.get(name)) is not None:
            assert t.placements == (placement if isinstance(placement, tuple) else (placement,)), name
        t = t.full_tensor() if isinstance(t, DTensor) else t
        torch.testing.assert_close(t, expected.float(), rtol=1e-4, atol=1e-4, msg=lambda m, name=name: f"{name}: {m}")
    if quiet and all(isinstance(t, DTensor) for t in leaves):
        with CommDebugMode() as communication:
            torch.autograd.grad(results, leaves, incoming)
        assert communication.get_total_counts() == 0


def tensors(dtype=FP32, **shapes):
    return {name: rand(*shape, dtype=dtype) for name, shape in shapes.items()}


def block(residual, x, gate, w, b, table, temb, shift, index=None, **outputs):
    norm = Norm("layer", w, b)
    return fusenorm.add_norm_modulate(
        residual, x, norm, gate=gate, scale=(table, temb), shift=shift, index=index, **outputs
    )


def block_operands(dtype=FP32, batch=B, length=L):
    stream, row = (batch, length, D), (batch, 1, D)
    return tensors(dtype, residual=stream, x=stream, gate=row, w=[D], b=[D], table=[D], temb=stream, shift=row)


def qk(x, cos, sin, w, across=False):
    return fusenorm.norm_rope(x, cos, sin, interleaved=True, norm=Norm("rms", w), across_heads=across)


def qk_operands(across=False):
    return tensors(x=(B, L, H, D), cos=(L, 1, D // 2), sin=(L, 1, D // 2), w=[H * D if across else D])


@case("batch", "sequence")
def rows(axis):
    shard = S0 if axis == "batch" else S1
    gradients = dict.fromkeys(("gate", "w", "b", "table", "temb", "shift"), P) | {"residual": shard, "x": shard}
    check(block, block_operands(), {"residual": shard, "x": shard}, shard, gradients=gradients)


@case()
def one_sharded_operand_shards_the_call():
    check(block, block_operands(), {"temb": S1}, S1, gradients={"temb": S1, "x": P})


@case()
def replicated_operands_have_replicated_gradients():
    operands = block_operands(batch=1)
    check(block, operands, {}, R, gradients=dict.fromkeys(operands, R))


@case("batch", "sequence", "tables")
def indexed(axis):
    """There are as many rows in a table as tokens, and they must not be cut with them."""
    operands = block_operands() | tensors(gate=(B, L, D), table=(L, D), temb=(1, L, D), shift=(B, L, D))
    operands["index"] = torch.tensor([[2, 0, 1], [1, 2, 0]])
    shard = S0 if axis == "batch" else S1
    placements = {"residual": shard, "x": shard} | ({"gate": S1, "table": S0} if axis == "tables" else {})
    check(block, operands, placements, shard, quiet=axis != "tables", gradients={"shift": P})


@case()
def frames():
    def modulate(x, scale):
        return fusenorm.norm_modulate(x, Norm("rms"), scale=scale, rounding="once")

    check(modulate, tensors(BF16, x=(1, 3, 2, D), scale=(1, 3, 1, D)), {"x": S1}, S1)


@case()
def channels_without_a_norm():
    operands = tensors(residual=(B, L, 9), x=(L, 9), gate=(B, 1, 1))
    check(fusenorm.gated_add, operands, {"residual": S2}, S2, gradients={"residual": S2, "x": P, "gate": P})


@case()
def sharded_channels_are_gathered():
    check(block, block_operands(batch=1), dict.fromkeys(("residual", "x", "w"), Shard(-1)), R, quiet=False)
    check(block, block_operands(), {"residual": S1, "x": S2, "w": S0}, S1, quiet=False, gradients={"x": S2, "w": S0})


@case()
def partial_inputs_are_summed():
    check(block, block_operands(), {"residual": S1, "x": P, "shift": P}, S1, quiet=False, gradients={})
    x = rand(1, D)
    with fusenorm.trace() as calls:
        got = fusenorm.norm_modulate(DTensor.from_local(x, mesh_of(), [P]), None, shift=x)
    assert [call.path for call in calls] == ["kernel"] and got.placements == (R,)
    assert_same_bits(got.to_local(), x + x + x)


@case()
def a_stream_smaller_than_the_result_gets_its_gradient_once():
    def spread(residual, x, scale):
        return fusenorm.add_norm_modulate(residual, x, None, scale=scale)

    operands = tensors(residual=(1, 1, D), x=(1, 1, D), scale=(B, 1, D))
    sharded = {name: placed(t, S0 if name == "scale" else R).requires_grad_() for name, t in operands.items()}
    with fusenorm.trace() as calls:
        y, h = spread(**sharded)
    assert len(calls) == 1 and calls[0].path != "kernel" and y.placements == h.placements == (R,), calls
    (y.sum() + h.sum()).backward()
    torch.testing.assert_close(sharded["x"].grad.full_tensor(), (1 + operands["scale"]).sum(0, keepdim=True) + 1)


@case()
def empty_shards():
    check(block, block_operands(length=1), {"residual": S1, "x": S1}, S1, gradients={"w": P})
    check(qk, qk_operands() | tensors(x=(1, L, 1, D)), {"x": S2}, S2, gradients={"w": P})


@case()
def plain_tables_count_as_replicated():
    plain = dict.fromkeys(("gate", "w", "b", "table", "temb", "shift"))
    check(block, block_operands(), plain | {"residual": S1, "x": S1}, S1, gradients={})


@case()
def a_written_out_norm_sums_as_on_the_local_rows():
    x, norm = rand(16, 256, dtype=FP32) * torch.randn(256).exp(), Norm("rms_unfused")
    with cuda_arithmetic():
        want, whole = torch.cat([norm(part) for part in x.chunk(2)]), norm(x)
    with fusenorm.trace() as calls:
        got = fusenorm.norm_modulate(placed(x, S0), norm)
    assert [call.path for call in calls] == ["kernel"] and not torch.equal(want, whole)
    assert_same_bits(got.full_tensor(), want)


@case()
def results_keep_the_order_of_the_dimensions():
    x = rand(L, B, D)
    with fusenorm.trace() as calls:
        got = fusenorm.gated_add(*[placed(x, S2).transpose(0, 1)] * 2)
    assert [call.path for call in calls] == ["kernel"] and got.stride() == x.transpose(0, 1).stride()
    assert_same_bits(got.reshape(B * L, D).full_tensor(), (x + x).transpose(0, 1).reshape(B * L, D))


@case()
def an_unfinished_collective_is_awaited():
    x = rand(2, D, dtype=FP32)
    leaf = placed(x, S1).requires_grad_()
    for recording in (False, True):
        with torch.set_grad_enabled(recording), fusenorm.trace() as calls:
            gathered = leaf.redistribute(placements=[R], async_op=True)
            got = fusenorm.gated_add(gathered, gathered)
        assert_path(calls, got)
        assert_same_bits(got.full_tensor().detach(), x + x)
    got.sum().backward()
    assert_same_bits(leaf.grad.full_tensor(), torch.full_like(x, 2))


@case("in_place", "view", "other_placements", "inference")
def outputs(kind):
    operands = block_operands(BF16)
    with cuda_arithmetic(), pytest.MonkeyPatch.context() as patch:
        patch.setenv("FUSENORM_DISABLE", "1")
        want = block(**operands)
    with torch.inference_mode() if kind == "inference" else contextlib.nullcontext():
        sharded = {name: placed(t, S1 if name in ("residual", "x") else R) for name, t in operands.items()}
        out, residual_out, buffer = sharded["x"], sharded["residual"], placed(rand(B, L, 2 * D) * 0, S1)
        if kind == "view":
            out = buffer[..., D:]
        if kind == "other_placements":
            out, residual_out = placed(rand(B, L, D), R), placed(rand(B, L, D), S2)
        placements = out.placements, residual_out.placements
        with fusenorm.trace() as calls:
            got = block(**sharded, out=out, residual_out=residual_out)
        assert [call.path for call in calls] == ["kernel"]
        assert got[0] is out and got[1] is residual_out and (out.placements, residual_out.placements) == placements
        for t, expected in zip(got, want, strict=True):
            assert_same_bits(t.full_tensor(), expected)
        if kind == "view":
            assert torch.equal(buffer.full_tensor(), torch.cat([0 * want[0], want[0]], 2))


@case()
def autograd_notices_a_write():
    x, factor = placed(rand(2, D), S0), placed(rand(2, D), S0).requires_grad_()
    product = x * factor
    fusenorm.gated_add(x, x, out=x)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.sum().backward()


@case()
def errors_name_the_operand():
    whole, other = rand(4, D), DeviceMesh("cpu", [[0, 1]])
    x, shared = placed(whole, S0), placed(rand(5, D), R)
    for error, message, residual, options in [
        (TypeError, "residual is a plain tensor, but it must be a DTensor since x is one", whole, {}),
        (TypeError, "out is a plain tensor", x, {"out": whole}),
        (ValueError, "gate is on DeviceMesh.* but residual is on", x, {"gate": placed(whole, (R, R), other)}),
        (ValueError, "out has placements .* cannot be Partial", x, {"out": placed(whole, P)}),
        (ValueError, r"gate of shape \[2, 8\] does not broadcast with x of shape \[4, 8\]", x, {"gate": whole[:2]}),
        (ValueError, "out overlaps residual without being it", shared[:4], {"out": shared[1:]}),
        (ValueError, "out= cannot be used here, since gate", x, {"gate": rand(D).requires_grad_(), "out": x}),
    ]:
        with pytest.raises(error, match=f"gated_add: {message}"):
            fusenorm.gated_add(residual, x, **options)


@case()
def a_rank_outside_the_mesh():
    x, alone = rand(2, D), DeviceMesh("cpu", [0])
    got = fusenorm.gated_add(*[distribute_tensor(x, alone, [S0])] * 2)
    assert (got.shape, got.dtype, got.device) == (x.shape, x.dtype, x.device)
    assert torch.equal(got.to_local(), x + x if dist.get_rank() == 0 else x.new_empty(0))


@case("batch", "sequence", "heads")
def rope_per_head(axis):
    shard = {"batch": S0, "sequence": S1, "heads": S2}[axis]
    check(qk, qk_operands(), {"x": shard}, shard, gradients={"x": shard, "w": P})


@case()
def rope_across_heads():
    across = functools.partial(qk, across=True)
    check(across, qk_operands(True), {"x": S1, "cos": S0}, S1, gradients={"x": S1, "w": P})
    check(across, qk_operands(True), {"x": S2, "w": S0}, R, quiet=False, gradients={"x": S2, "w": S0})


@case()
def rope_gathers_sharded_pairs():
    rotate = functools.partial(general_rope, interleaved=False, per_channel=True, across_heads=True)
    operands = tensors(x=(1, 2, H, D), cos=(2, H, D), sin=(2, H, D))
    check(rotate, operands, {"x": S2}, S2)
    check(rotate, operands, {"x": S3, "cos": S2}, R, quiet=False)


@case("grid", "heads")
def compact_tables(axis):
    def rotate(x, cos, sin, cos1, sin1):
        return axis_rope(x, [(cos, sin), (cos1, sin1)], first_head=1, pad=1, pad_every=2, out=None)

    operands = tensors(x=(1, 1, 3, 2, H, D), cos=(3, 1, 1, 8), sin=(3, 1, 1, 8), cos1=(2, 1, 8), sin1=(2, 1, 8))
    shard = S2 if axis == "grid" else Shard(4)
    check(rotate, operands, {"x": shard}, shard)


@case()
def internal_row_forms():
    def passing(residual, x, gate, scale, passed, index):
        return norm_modulate_and_pass(residual, x, gate, Norm("layer"), scale, scale, passed, index)

    operands = tensors(BF16, **dict.fromkeys(("residual", "x", "gate", "scale", "passed"), (1, L, D)))
    check(passing, operands | {"index": torch.tensor([[2, 0, 1]])}, {"x": S1}, S1)
    streams = {name: operands[name] for name in ("residual", "x")}
    check(functools.partial(norm_of_sum, norm=Norm("rms")), streams, {"x": S1}, S1)
    check(lambda x: norm_modulate_as(FP32, x, Norm("rms")), {"x": operands["x"]}, {"x": S1}, S1)


@case()
def gated_activation():
    check(functools.partial(activation, "silu"), tensors(BF16, x=(2, 2 * D), factor=(2, 2 * D)), {"x": S1}, S1)


@case()
def weight_norm():
    first, last = tensors(v=(3, 2, 4), g=(3, 1, 1)), tensors(v=(3, 2, 4), g=[4])
    check(fusenorm.weight_norm, first, {"v": S0, "g": S0}, S0, gradients={"v": S0, "g": S0})
    check(functools.partial(fusenorm.weight_norm, dim=2), last, {"v": S2}, S2, gradients={"v": S2, "g": P})
    check(fusenorm.weight_norm, first, {"v": S1}, R, quiet=False, gradients={"v": S1, "g": R})
    check(fusenorm.weight_norm, tensors(v=(4, 2), g=(2, 2)), {"v": S0, "g": S1}, R, quiet=False)
    check(functools.partial(weight.weight_norm_interface, dim=0), first, {"v": S0}, S0)
    backward = first | tensors(w_grad=(3, 2, 4), norms=[3])
    check(functools.partial(weight.weight_norm_backward, dim=0), backward, {"v": S0}, S0)
    v, g = rand(3, 4, dtype=FP32), rand(dtype=FP32)
    with fusenorm.trace() as calls:
        got = fusenorm.weight_norm(placed(v, S1), placed(g, R), -1)
    assert [call.path for call in calls] == ["torch"]
    assert_same_bits(got.full_tensor(), reference.weight_norm(v, g, -1))


@case()
def compiled():
    operands = block_operands()
    sharded = {name: placed(t, S1 if name in ("residual", "x") else R).requires_grad_() for name, t in operands.items()}
    if dist.get_rank() == 0:
        return  # compiling is slow, and with no communication the rank with the later, shorter part can do it alone
    leaves, runs = list(sharded.values()), []
    for function in (block, torch.compile(block, fullgraph=True, backend="aot_eager")):
        y, h = function(**sharded)
        runs.append([y, h, *torch.autograd.grad((y, h), leaves, (y.detach(), h.detach()))])
    for want, got in zip(*runs, strict=True):
        assert got.placements == want.placements
        torch.testing.assert_close(got.to_local(), want.to_local(), rtol=1e-4, atol=1e-4)


@case(processes=4)
def two_axes_on_a_square_mesh():
    mesh = mesh_of(2, 2)
    placements = {"residual": (S0, S1), "x": (S0, S1), "gate": (S0, R)}
    gradients = {"x": (S0, S1), "gate": (S0, P), "w": (P, P)}
    check(block, block_operands(), placements, (S0, S1), mesh=mesh, gradients=gradients)
    check(qk, qk_operands(), {"x": (S2, R)}, (S2, R), mesh=mesh, gradients={"w": (P, R)})
    check(block, block_operands(), {"residual": (S1, S2), "x": (S2, P)}, (S1, R), mesh=mesh, quiet=False, gradients={})


@case(processes=4)
def one_axis_cut_twice():
    """Five tokens are cut into 3 and 2, and then into 2, 1, 1 and 1."""
    operands, twice = block_operands(batch=1, length=5), (S1, S1)
    check(block, operands, {"residual": twice}, twice, mesh=mesh_of(2, 2), gradients={"temb": (P, P)})
    check(block, operands, {"residual": twice, "x": (R, S1)}, twice, mesh=mesh_of(2, 2), quiet=False, gradients={})
