"""FSDP2 and DTensors in this process, as the only rank: over NCCL on a GPU, and otherwise over gloo."""

import contextlib
import copy
import functools

import pytest
import torch
import torch.distributed as dist
from programs import Block, called, randn, training, two_layers, what_ran
from support import BF16, DEVICE, FP32, GPU, TOKENS, assert_same_bits, cuda_arithmetic, rand
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor, init_device_mesh
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint
from transformers.models.llama.modeling_llama import LlamaRMSNorm

import fusenorm
from fusenorm import Norm, reference
from fusenorm.patching.installed import NEEDS_GRADIENT

D = 64


@pytest.fixture(scope="module", params=[pytest.param("nccl", marks=pytest.mark.gpu) if GPU else "gloo"])
def mesh(request):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOO_SOCKET_IFNAME", "lo")
        patch.setenv("NCCL_SOCKET_IFNAME", "lo")
        if GPU:
            torch.cuda.set_device(0)
        dist.init_process_group(request.param, store=dist.HashStore(), rank=0, world_size=1)
        dist.all_reduce(torch.ones(1, device=DEVICE))  # one rank skips most collectives, and would never connect
        yield init_device_mesh(DEVICE, (1,))
        dist.destroy_process_group()


@contextlib.contextmanager
def on_the_kernels(*ops):
    with torch.autograd.set_multithreading_enabled(False), fusenorm.trace() as calls:
        yield
    assert {(call.op, call.path) for call in calls} == {(op + end, "kernel") for op in ops for end in ("", "_backward")}


def assert_near(got, want):
    assert (got.float() - want.float()).norm() <= 0.03 * want.float().norm()


CALLS = {
    "add_norm_modulate": lambda ops, x, t: ops.add_norm_modulate(x, x, Norm("layer"), gate=t, scale=t)[0],
    "norm_rope": lambda ops, x, t: ops.norm_rope(x, *t.detach().chunk(2), interleaved=True, norm=Norm("rms", t)),
    "weight_norm": lambda ops, x, t: ops.weight_norm(x, t, 3),
}


@pytest.mark.parametrize("placement", [Shard(1), Partial()], ids=str)
@pytest.mark.parametrize("op", CALLS)
def test_operations_on_dtensors(op, placement, mesh):
    (x, seed), table = rand(2, 1, TOKENS, 2, D), rand(D)
    wholes = [t.clone().requires_grad_() for t in (x, table)]
    parts = [DTensor.from_local(x, mesh, [placement]), distribute_tensor(table, mesh, [Replicate()])]
    with on_the_kernels(op):
        y = CALLS[op](fusenorm, *[t.requires_grad_() for t in parts]).full_tensor()
        y.backward(seed)
    with cuda_arithmetic():
        assert_same_bits(y.detach(), CALLS[op](reference, x, table))
    CALLS[op](reference, *wholes).backward(seed)
    for part, whole in zip(parts, wholes, strict=True):
        assert_near(part.grad.full_tensor(), whole.grad)


def test_a_patched_model_trains_under_fsdp2(mesh):
    stock = nn.Sequential(*[nn.Sequential(nn.Linear(D, D), LlamaRMSNorm(D)) for _ in range(2)]).to(DEVICE)
    model, (x, seed) = copy.deepcopy(stock), rand(2, TOKENS, D)
    fusenorm.patch(model, strict=True)
    for module in (*stock, stock, *model, model):
        fully_shard(module, mesh=mesh, mp_policy=MixedPrecisionPolicy(BF16, FP32))
    (want := stock(x)).backward(seed)
    with fusenorm.trace() as calls:
        (got := model(x)).backward(seed)
    assert {call.reason for call in calls} == {NEEDS_GRADIENT}
    assert_same_bits(got.detach(), want.detach())
    for ours, theirs in zip(model.parameters(), stock.parameters(), strict=True):
        assert_same_bits(ours.grad.full_tensor(), theirs.grad.full_tensor())


@pytest.mark.usefixtures("plain_cpu")
def test_fsdp2s_hooks_on_two_results_leave_a_block_compiled(mesh):
    def program(use):
        block = Block(lambda block, x: ((h := block.linear(x).sin()) + x, h * x))
        use(fully_shard(block, mesh=mesh))
        for _ in range(4):
            sum(y.norm() for y in block(randn(4, 8))).backward()
        return [weight.grad.full_tensor() for weight in block.parameters()]

    training(program).assert_all_compiled()


class Stack(nn.Module):
    def __init__(self, call):
        super().__init__()
        self.call, self.blocks = call, nn.ModuleList(two_layers() for _ in range(2))

    def forward(self, x):
        return functools.reduce(lambda x, block: self.call(block, x), self.blocks, x).norm()


@pytest.mark.usefixtures("plain_cpu")
@pytest.mark.parametrize("reentrant", [None, False, True])
@pytest.mark.parametrize(("unsynchronised", "is_static"), [(3, False), (0, False), (0, True)])
def test_ddp_lays_out_eagers_buckets_and_its_blocks_are_then_compiled(unsynchronised, is_static, reentrant, mesh):
    """With three ranks or more, the layout decides the last bits of the sums."""

    def program(use):
        model = use(Stack(called if reentrant is None else functools.partial(checkpoint, use_reentrant=reentrant)))
        ddp, names = DistributedDataParallel(model, static_graph=is_static), {p: n for n, p in model.named_parameters()}

        def reduce(buckets, bucket):
            buckets.append([names[weight] for weight in bucket.parameters()])
            (done := torch.futures.Future()).set_result(bucket.buffer())
            return done

        ddp.register_comm_hook(buckets := [], reduce)
        for _ in range(4):
            with fusenorm.trace() as calls, torch.autograd.set_multithreading_enabled(False):
                for context in [*[ddp.no_sync] * unsynchronised, contextlib.nullcontext]:
                    with context():
                        ddp(randn(4, 8).requires_grad_()).backward()
        last_steps.append(what_ran(calls))
        return buckets, [weight.grad for weight in model.parameters()]

    last_steps = []
    training(program)
    last_steps[1].assert_all_compiled()


@pytest.mark.usefixtures("plain_cpu")
def test_a_teacher_whose_ddp_has_no_backward_leaves_its_student_compiled(mesh):
    def program(use):
        teacher, student = (DistributedDataParallel(use(Stack(called))) for _ in range(2))
        for _ in range(4):
            with torch.no_grad():
                target = teacher(x := randn(4, 8))
            with fusenorm.trace() as calls:
                (student(x) - target).square().backward()
        last_steps.append(what_ran(calls))
        return [weight.grad for weight in student.parameters()]

    last_steps = []
    training(program)
    last_steps[1].assert_all_compiled()


def changes_its_input(h):
    return h.add_(fusenorm.norm_modulate(h, Norm("rms_unfused")))


def changes_the_sum(h):
    y, total = fusenorm.add_norm_modulate(h, h, Norm("layer"))
    return total.mul_(y.detach()) + y


def changes_what_is_not_saved(h):
    return h.add_(fusenorm.gated_add(h, h)).add_(fusenorm.norm_modulate(h * 1, Norm("layer")).mul_(2))


@pytest.mark.parametrize("around", ["nothing", "a checkpoint", "the torch path"])
def test_a_dtensor_that_is_changed_in_place_gives_no_wrong_gradient(around, mesh, monkeypatch):
    x = rand(1, 2, D, dtype=FP32).requires_grad_()
    monkeypatch.setenv("FUSENORM_DISABLE", str(int(around == "the torch path")))
    call = functools.partial(checkpoint, use_reentrant=False) if around == "a checkpoint" else lambda f, h: f(h)

    def gradient(block, sharded=True):
        y = call(lambda h: block(h * 1).square(), DTensor.from_local(x, mesh, [Shard(1)]) if sharded else x)
        return torch.autograd.grad((y.to_local() if sharded else y).sum(), x)

    for block in (changes_its_input, changes_the_sum):
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            gradient(block)
    torch.testing.assert_close(gradient(changes_what_is_not_saved), gradient(changes_what_is_not_saved, False))
