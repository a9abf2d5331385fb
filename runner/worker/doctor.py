"""A rank's work for `doctor`: describe itself, try the folder, and time a checked all-reduce."""

import os
import platform
import socket
import statistics
import time
from typing import Any

import torch
import torch.distributed as dist

from runner import tables
from runner.distributed import devices
from runner.distributed.context import Context
from runner.errors import Failure, Refused
from runner.runs import lock
from runner.runs.folder import Ending
from runner.runs.topology import Topology

LARGE = 4 << 20  # floats
SECONDS_FOR_EACH_SIZE, MOST_ROUNDS = 1.0, 50


def examine(context: Context) -> Ending:
    backend, size = Topology.of(context.run).backend, context.size
    name, versions = devices.describe(context.device)
    interface = os.environ["NCCL_SOCKET_IFNAME" if backend == "nccl" else "GLOO_SOCKET_IFNAME"].lstrip("=")
    versions = {"python": platform.python_version(), "torch": str(torch.__version__)} | versions
    ranks = context.all_gather_object(
        ({"host": socket.gethostname(), "device": name, "interface": interface}, versions)
    )
    context.say(tables.table([{"rank": rank, **about} for rank, (about, _) in enumerate(ranks)]))
    findings = {"ranks": [about | own for about, own in ranks]} | _compare_versions(context, [own for _, own in ranks])
    _try_folder(context)
    context.say("the output folder is shared and writable, and only one rank at a time gets its lock")
    metrics = {}
    if size > 1:
        small, large = _time_all_reduce(context, 1), _time_all_reduce(context, LARGE)
        # Each rank sends and receives 2(n-1)/n of the tensor, so this can be held against the link's speed.
        bandwidth = 4 * LARGE * 2 * (size - 1) / size / large
        metrics = {"latency_us": small * 1e6, "bandwidth_gb_s": bandwidth / 1e9}
        context.say(f"{backend} all-reduce is correct: {small * 1e6:.0f} us latency, {bandwidth / 1e9:.2f} GB/s")
    else:
        context.say(f"{backend} starts; with one rank there is no network to measure")
    if context.rank == 0:
        context.run.update(metrics=metrics, findings=findings)
    return Ending("completed")


def _compare_versions(context: Context, of_ranks: list[dict[str, str]]) -> dict[str, Any]:
    first = of_ranks[0]
    different = [
        f"{name} is {version} on rank 0, but {other.get(name)} on rank {rank}"
        for rank, other in enumerate(of_ranks)
        for name, version in first.items()
        if other.get(name) != version
    ]
    if different:
        context.say(f"versions differ: {'; '.join(different)}. Load one environment on all nodes, in cluster.setup.")
    else:
        context.say("versions agree: " + ", ".join(f"{name} {version}" for name, version in first.items()))
    return {"versions_differ": different}


def _try_folder(context: Context) -> None:
    run = context.run
    try:
        (run.path / "logs" / f"seen-{context.rank}").write_text(socket.gethostname())
    except OSError as error:
        raise Failure(f"rank {context.rank} cannot write to {run.path}: {error}. Try out= on a shared disk.") from None
    context.barrier()
    names = os.listdir(run.path / "logs")
    if unseen := [rank for rank in range(context.size) if f"seen-{rank}" not in names]:
        raise Failure(f"rank {context.rank} does not see the files of ranks {unseen}. Try out= on a shared disk.")
    try:
        lock.acquire(run.path / "logs")
        got_it = True
    except Refused:
        got_it = False
    if (holders := sum(context.all_gather_object(got_it))) != 1:
        raise Failure(
            f"{holders} ranks got one lock in {run.path}, so two jobs could share a run there. Try another out=."
        )


def _time_all_reduce(context: Context, items: int) -> float:
    """The median seconds. Every round's sum is checked."""
    size, times = context.size, list[float]()
    pattern = torch.arange(items, device=context.device).remainder(251).float()
    # The first round connects, and is left out.
    while (
        len(times) < 3
        or context.all_gather_object(sum(times[1:]) < SECONDS_FOR_EACH_SIZE and len(times) < MOST_ROUNDS)[0]
    ):
        tensor = pattern + context.rank
        tensor[0].item()  # waits for the device, as below
        context.barrier()
        began = time.perf_counter()
        dist.all_reduce(tensor)
        tensor[0].item()
        times.append(time.perf_counter() - began)
        if not torch.equal(tensor, pattern * size + size * (size - 1) // 2):
            raise Failure(
                f"an all-reduce gave rank {context.rank} a wrong sum. Try another backend, or NCCL_P2P_DISABLE=1."
            )
        context.heartbeat.tick()
    return statistics.median(times[1:])
