"""What this machine has, and what a run asks of it."""

import os
from dataclasses import dataclass
from functools import cache

from runner.config.schema import Config
from runner.errors import Refused
from runner.launch import forks, mpiexec
from runner.runs.topology import Topology, has_gpu_driver, topology_for


@dataclass(frozen=True)
class Demand:
    topology: Topology
    pinned: list[str] | None = None  # the very GPUs, one for each rank, when the config names them


def gpu_variable() -> str:
    """ROCm reads its own first."""
    is_amd = "HIP_VISIBLE_DEVICES" in os.environ and os.path.exists("/dev/kfd")
    return "HIP_VISIBLE_DEVICES" if is_amd else "CUDA_VISIBLE_DEVICES"


@cache
def visible_gpus() -> list[str]:
    """The GPUs that torch finds, as that variable would name them."""
    listed = os.environ.get(gpu_variable())
    count = forks.count_gpus() if has_gpu_driver() and listed != "" else 0
    return [name.strip() for name in listed.split(",")[:count]] if listed else list(map(str, range(count)))


def demand(config: Config) -> Demand:
    if config.backend == "mpi":
        mpiexec.find()
    if config.device == "cpu":
        per_node = config.gpu_count or (len(visible_gpus()) if config.gpus == "all" else 0) or 1
        return Demand(topology_for(config, config.nodes, config.nodes * per_node, "cpu"))
    if config.nodes > 1:
        raise Refused(f"nodes={config.nodes} on one machine is a rehearsal: add device=cpu, or cluster=slurm.")
    gpus = visible_gpus()
    if not gpus and not _wants_gpu(config):
        return Demand(topology_for(config, 1, 1, "cpu"))
    needed = max(config.gpus) + 1 if isinstance(config.gpus, list) else config.gpu_count or 1
    if needed > len(gpus):
        listed = os.environ.get(gpu_variable())
        where = "" if listed is None else f" with {gpu_variable()}={listed}"
        raise Refused(
            f"{_wants_gpu(config)} needs {needed} GPU{'s' if needed > 1 else ''}, but torch finds {len(gpus)}{where}. "
            "To run one CPU process for each GPU instead, add device=cpu."
        )
    pinned = [gpus[index] for index in config.gpus] if isinstance(config.gpus, list) else None
    return Demand(
        topology_for(config, 1, config.gpu_count or (1 if config.sweep.runs_per_gpu > 1 else len(gpus)), "cuda"), pinned
    )


def _wants_gpu(config: Config) -> str | None:
    """The setting that rules out falling back to the CPU."""
    asked = {
        f"gpus={config.gpus}": config.gpus != "auto",
        "device=cuda": config.device == "cuda",
        "backend=nccl": config.backend == "nccl",
        "sync_batchnorm=true": config.sync_batchnorm,
    }
    return next((setting for setting, given in asked.items() if given), None)
