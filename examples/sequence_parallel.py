"""Train the glue of a diffusion block with its tokens shared among the ranks.

    torchrun --standalone --nproc-per-node 2 examples/sequence_parallel.py

It uses a GPU for each rank if there are enough, and otherwise the CPU.
"""

import os
import sys

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

import fusenorm

STEPS = 3


def main() -> None:
    on_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    if on_gpus:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if on_gpus else "gloo")
    mesh = init_device_mesh("cuda" if on_gpus else "cpu", (dist.get_world_size(),))
    report = print if dist.get_rank() == 0 else lambda *_: None

    torch.manual_seed(0)
    tokens, width = (16384, 3072) if on_gpus else (63, 128)  # the ranks' shares need not be equal
    residual, branch = (distribute_tensor(torch.randn(1, tokens, width), mesh, [Shard(1)]) for _ in range(2))
    tables = [distribute_tensor(torch.randn(1, 1, width), mesh, [Replicate()]).requires_grad_() for _ in range(3)]
    gate, scale, shift = tables
    optimizer = torch.optim.SGD(tables, lr=0.2 * width)

    for step in range(STEPS):
        with fusenorm.trace() as calls:
            y, _ = fusenorm.add_norm_modulate(
                residual, branch, fusenorm.Norm("layer"), gate=gate, scale=scale, shift=shift
            )
        loss = y.square().sum() / y.numel()
        loss.backward()
        if step == 0:
            report(f"{calls[0].op} took the {calls[0].path!r} path. {calls[0].reason}")
            report(f"y is {y.placements}, with {y.to_local().shape[1]} of {tokens} tokens on this rank")
            report(f"the gradient of scale is {scale.grad.placements}")
        for table in tables:
            table.grad = table.grad.redistribute(placements=[Replicate()])  # training needs no other communication
        optimizer.step()
        optimizer.zero_grad()
        report(f"step {step}: loss {loss.full_tensor().item():.4f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
    # gloo's threads outlive their group. One that frees a tensor while Python shuts down would abort the process.
    sys.stdout.flush()
    os._exit(0)
