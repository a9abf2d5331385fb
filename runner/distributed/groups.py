"""The process groups of a run: one for tensors, one for small talk, and one for the checkpoint writer."""

import os
import sys
from typing import cast

import torch
import torch.distributed as dist

from runner.distributed import rendezvous
from runner.distributed.rendezvous import FOREVER
from runner.distributed.resolvers import Rank
from runner.runs.topology import Topology

SOCKET_VARIABLES = ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME")
MPI_SOCKET_VARIABLES = ("OMPI_MCA_btl_tcp_if_include", "FI_TCP_IFACE", "FI_SOCKETS_IFACE")

Group = dist.ProcessGroup | None


def connect(
    store: dist.Store, place: Rank, topology: Topology, interface: str, device: torch.device
) -> tuple[Group, Group]:
    """Called on every rank. Returns two groups for CPU tensors: the main thread's and the checkpoint writer's."""
    notes = [_use_interface(store, place, topology, interface)]
    if topology.backend == "mpi":
        from runner.distributed import mpi

        notes.append(mpi.initialise(store, place, device))
    else:
        # With a device_id NCCL connects at once, and without one at the first collective: all ranks must do alike.
        bound = device if topology.backend == "nccl" else None
        dist.init_process_group(
            topology.backend, store=store, rank=place.rank, world_size=place.size, timeout=FOREVER, device_id=bound
        )
    for note in filter(None, notes) if place.rank == 0 else ():
        print(note, flush=True)
    if place.size == 1:
        return None, None
    for_checkpoints = _over_gloo()
    return _over_gloo() if topology.backend == "nccl" else dist.group.WORLD, for_checkpoints


def disconnect() -> None:
    """Called on every rank, after an orderly end. mpiexec takes a rank that leaves without this for a crash."""
    if mpi := sys.modules.get("mpi4py.MPI"):
        if mpi.Is_initialized() and not mpi.Is_finalized():
            mpi.Finalize()


def _over_gloo() -> Group:
    return cast(Group, dist.new_group(backend="gloo", timeout=FOREVER))


def _use_interface(store: dist.Store, place: Rank, topology: Topology, interface: str) -> str:
    one_machine = bool(topology.private) or place.nodes == 1
    chosen = (
        "lo" if topology.private and interface == "auto" else rendezvous.agree_on_interface(store, place, interface)
    )
    kept = [f"{name}={os.environ[name]}" for name in SOCKET_VARIABLES if name in os.environ]
    os.environ.setdefault("GLOO_SOCKET_IFNAME", chosen)
    os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={chosen}")  # without "=", a prefix
    if interface != "auto":  # left alone, MPI knows its site's network better than we do
        for name in MPI_SOCKET_VARIABLES:
            os.environ.setdefault(name, chosen)
    if one_machine:
        return ""
    return f"network interface: {chosen}" + (f", but the environment's {' and '.join(kept)} wins" if kept else "")
