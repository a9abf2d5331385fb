"""A hand-written loop: `plain` as in PyTorch's tutorials, `expert` tuned, `floor` tuned and with no communication."""

import ctypes
import multiprocessing
import os
import sys

import torch
import torch.distributed as dist
import workloads
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler
from workloads import BATCH, JOB, RATE, STEPS

multiprocessing.set_start_method("fork")  # for the loader's workers, as in the runner
style = sys.argv[1]
tuned = style != "plain"
rank, ranks = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
device = torch.device(f"cuda:{rank}" if JOB["device"] == "cuda" else "cpu")
if device.type == "cuda":
    torch.cuda.set_device(device)
if tuned:
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    ctypes.CDLL(None).mallopt(-3, 32 << 20)
    ctypes.CDLL(None).mallopt(-1, 256 << 20)
if ranks > 1:
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")

model, dataset = workloads.model().to(device), workloads.data()
if JOB["strategy"] == "fsdp":
    from torch.distributed.fsdp import fully_shard

    for block in getattr(model, "blocks", None) or [layer for layer in model if isinstance(layer, torch.nn.Linear)]:
        fully_shard(block)
    fully_shard(model)
elif ranks > 1 and style != "floor":
    model = DistributedDataParallel(model, gradient_as_bucket_view=tuned)
options = {"lr": RATE, "fused": True} if tuned else {"lr": RATE}
if JOB["strategy"] == "zero1":
    from torch.distributed.optim import ZeroRedundancyOptimizer

    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW, **options)
else:
    optimizer = torch.optim.AdamW(model.parameters(), **options)
forward = torch.compile(model) if JOB["compile"] else model

if tuned and hasattr(dataset, "tensors"):
    order = torch.randperm(len(dataset), generator=torch.Generator().manual_seed(0))[rank::ranks]
    batches = ([tensor.index_select(0, part) for tensor in dataset.tensors] for part in order.split(BATCH // ranks))
else:
    sampler = DistributedSampler(dataset, ranks, rank)
    batches = DataLoader(
        dataset, BATCH // ranks, sampler=sampler, num_workers=JOB["workers"], pin_memory=device.type == "cuda"
    )

for step, batch in zip(range(1, STEPS + 1), batches, strict=False):
    inputs, targets = batch.values() if isinstance(batch, dict) else batch
    optimizer.zero_grad()
    loss = workloads.loss_of(forward(inputs.to(device, non_blocking=True)), targets.to(device, non_blocking=True))
    loss.backward()
    optimizer.step()
    if rank == 0 and step % 50 == 0:
        print(step, loss.item())
    if rank == 0 and JOB["strategy"] == "ddp" and step % (JOB.get("save_every") or STEPS) == 0:
        torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, "checkpoint.pt")

if ranks > 1:
    dist.barrier()
    dist.destroy_process_group()
sys.stdout.flush()
os._exit(0)  # gloo's threads sometimes abort a finished process at the interpreter's exit
