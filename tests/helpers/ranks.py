"""Run the cases of `test_distributed.py` in real processes over gloo: `python ranks.py FOLDER [PART_OF_NAME]`.

The processes are forked once everything is imported, since importing takes longer than most cases.
"""

import gc
import importlib
import json
import os
import sys
import traceback
from datetime import timedelta
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist

ENVIRONMENT = {"CUDA_VISIBLE_DEVICES": "", "TRITON_INTERPRET": "1", "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
MODULES = ("distributed_ops", "distributed_models")
CASES = {}  # by name: the number of processes, and what each runs


def case(*variants, processes=2):
    """Register a function, once for each variant if it takes one."""

    def register(function):
        named = {f"{function.__name__}-{variant}": partial(function, variant) for variant in variants}
        for name, run in (named or {function.__name__: function}).items():
            CASES[name] = processes, run
        return function

    return register


def cases():
    for module in MODULES:
        importlib.import_module(module)
    return CASES


def outcomes(folder, name):
    """For each rank, "passed" or why not."""
    files = [Path(folder, f"{CASES[name][0]}-{rank}.json") for rank in range(CASES[name][0])]
    return [json.loads(file.read_text()).get(name, "not reached") if file.exists() else "not run" for file in files]


def _rank(rank, processes, names, folder):
    patience, done = timedelta(seconds=180), {}
    store = dist.FileStore(os.path.join(folder, f"{processes}.store"), processes)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=processes, timeout=patience)
    between = dist.new_group(timeout=patience)  # a rank that fails alone must not pair up with the wrong collective
    for name in names:
        torch.manual_seed(0)
        try:
            CASES[name][1]()
            done[name] = "passed"
        except BaseException:
            done[name] = traceback.format_exc()
        Path(folder, f"{processes}-{rank}.json").write_text(json.dumps(done))
        dist.barrier(between)
    dist.destroy_process_group()


def main(folder, wanted=""):
    import interpreter

    interpreter.mend()
    counts = sorted({count for count, _ in cases().values()})
    gc.freeze()  # or each process would copy the imported modules' memory as it looks for garbage
    for processes in counts:
        if names := [name for name, (count, _) in CASES.items() if count == processes and wanted in name]:
            torch.multiprocessing.start_processes(_rank, (processes, names, folder), processes, start_method="fork")


if __name__ == "__main__":
    importlib.import_module("ranks").main(*sys.argv[1:])  # the cases register with the module of that name
