"""A process's place among the ranks, and the resolvers that read it from a launcher's environment.

To support another scheduler, write one function like `_srun` and add it to RESOLVERS.
"""

import os
import re
import zlib
from dataclasses import dataclass

from runner.errors import Refused


@dataclass(frozen=True)
class World:
    rank: int = 0  # over all nodes
    local_rank: int = 0  # within the node
    size: int = 1  # ranks over all nodes


@dataclass(frozen=True)
class Rank(World):
    local_size: int = 1
    nodes: int = 1
    launcher: str = "runner"
    master: tuple[str, int] | None = None  # rank 0's address and port, if the environment gives them
    job: str = ""  # otherwise a word that this launch's ranks share, and no other launch's
    size_from: str = ""  # the variables behind size and local_size, for messages
    local_size_from: str = ""


_world = World()


def world() -> World:
    """This process's `rank`, `local_rank` and the `size` of the run. Outside a run: 0, 0 and 1."""
    return _world


def settle_in(place: Rank) -> None:
    global _world
    _world = World(place.rank, place.local_rank, place.size)


def resolve() -> Rank | None:
    return next(filter(None, (resolver() for resolver in RESOLVERS)), None)


def outside_rank() -> Rank | None:
    """The place that another launcher has given this process. The lone task of `srun --pty bash` is none."""
    place = resolve()
    return None if place is None or (place.launcher == "srun" and place.size == 1) else place


def _torchrun() -> Rank | None:
    if not {"RANK", "WORLD_SIZE", "LOCAL_RANK"}.intersection(os.environ):
        return None
    for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "MASTER_ADDR", "MASTER_PORT"):
        _text(name, "torchrun")
    local_size = "LOCAL_WORLD_SIZE" if "LOCAL_WORLD_SIZE" in os.environ else "WORLD_SIZE"
    nodes = _number("GROUP_WORLD_SIZE", "torchrun") if "GROUP_WORLD_SIZE" in os.environ else None
    return _place("torchrun", "RANK", "LOCAL_RANK", "WORLD_SIZE", local_size, nodes=nodes)


def _open_mpi() -> Rank | None:
    names = [f"OMPI_COMM_WORLD_{name}" for name in ("RANK", "LOCAL_RANK", "SIZE", "LOCAL_SIZE")]
    if not set(names).intersection(os.environ):
        return None
    job = " ".join(os.environ.get(name, "") for name in ("PMIX_NAMESPACE", "OMPI_MCA_orte_precondition_transports"))
    return _place("mpirun", *names, job=job.strip())


def _mpich() -> Rank | None:
    if "MPI_LOCALRANKID" not in os.environ:
        return None
    import psutil

    # MPICH gives its ranks no job id, but tells each node's proxy the same address of mpiexec.
    above = " ".join(" ".join(parent.cmdline()) for parent in psutil.Process().parents()[:4])
    address = re.search(r"--(?:control-port|upstream-port) (\S+)", above)
    names = ("PMI_RANK", "MPI_LOCALRANKID", "PMI_SIZE", "MPI_LOCALNRANKS")
    return _place("mpirun", *names, job=address[1] if address else "")


def _srun() -> Rank | None:
    # The shell of sbatch or salloc has SLURM_PROCID and SLURM_NTASKS too, but not this.
    # Under `srun --pty`, only task 0 has the terminal, and no other runs what is typed there.
    typed_into_a_shell = "SLURM_PTY_PORT" in os.environ and _below_a_shell()
    if "SLURM_STEP_NUM_TASKS" not in os.environ or typed_into_a_shell:
        return None
    counts = re.findall(r"(\d+)(?:\(x(\d+)\))?", _text("SLURM_STEP_TASKS_PER_NODE", "srun"))  # such as 2(x3),1
    per_node = [int(tasks) for tasks, times in counts for _ in range(int(times or 1))]
    job = " ".join(os.environ.get(f"SLURM_{name}", "") for name in ("JOB_ID", "STEP_ID", "RESTART_COUNT"))
    names = ("SLURM_PROCID", "SLURM_LOCALID", "SLURM_STEP_NUM_TASKS", "SLURM_STEP_TASKS_PER_NODE")
    return _place("srun", *names, local_size=per_node[_number("SLURM_NODEID", "srun")], nodes=len(per_node), job=job)


def _below_a_shell() -> bool:
    """An interactive shell gives each command a process group of its own, which srun's task does not lead."""
    return os.getpgrp() != os.getsid(0)


# Innermost first: torchrun and mpirun are often started by srun.
RESOLVERS = (_torchrun, _open_mpi, _mpich, _srun)


def _place(launcher: str, *names: str, local_size: int | None = None, nodes: int | None = None, job: str = "") -> Rank:
    """`names` are the variables for rank, local rank, size and local size."""
    rank, local_rank, size = (_number(name, launcher) for name in names[:3])
    local_size = local_size or _number(names[3], launcher)
    said = [f"{name}={os.environ[name]}" for name in names]
    if rank >= size or local_rank >= local_size or local_size > size:
        raise Refused(f"the environment contradicts itself: {', '.join(said)}.")
    master = None
    if not job or {"MASTER_ADDR", "MASTER_PORT"} <= os.environ.keys():
        master = _text("MASTER_ADDR", launcher), _number("MASTER_PORT", launcher)
    nodes = nodes or -(-size // local_size)
    token = f"{zlib.crc32(job.encode()):08x}"
    return Rank(rank, local_rank, size, local_size, nodes, launcher, master, token, said[2], said[3])


def _text(name: str, launcher: str) -> str:
    if not os.environ.get(name):
        raise Refused(f"the environment looks like {launcher}'s, but {name} is not set. Set it, or unset the others.")
    return os.environ[name]


def _number(name: str, launcher: str) -> int:
    if not _text(name, launcher).isdigit():
        raise Refused(f"{name} must be a whole number, but is {os.environ[name]!r}.")
    return int(os.environ[name])
