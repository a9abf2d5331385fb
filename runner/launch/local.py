"""Run on this machine: as many runs at once as there are free GPUs, or free cores for CPU ranks."""

import dataclasses
import os
import socket
import sys
import tempfile
from collections import Counter, deque
from collections.abc import Sequence
from functools import partial
from multiprocessing.connection import Connection, wait
from pathlib import Path

from runner.config.plan import Plan
from runner.launch import forks, machine, mpiexec, programs, signals
from runner.launch.follow import Follower
from runner.launch.supervisor import Processes, Supervisor, saving_first
from runner.runs import lock
from runner.runs.folder import FINAL, Run
from runner.runs.topology import Topology, cores, threads_from_environment


def run_all(plans: Sequence[Plan], follower: Follower) -> None:
    waiting = deque(plans)
    active: dict[Supervisor, list[str]] = {}  # with the GPUs that each holds
    try:
        with tempfile.TemporaryDirectory(prefix="runner-") as private, signals.deferred(), saving_first(active):
            while active or (waiting and not signals.received):
                while waiting and not signals.received and (gpus := _room_for(waiting[0], active)) is not None:
                    # With nothing running yet, Ctrl-C need not wait for torch's import.
                    with signals.deferred(bool(active)):
                        if supervisor := _start(waiting[0], gpus, len(plans), Path(private), follower):
                            active[supervisor] = gpus
                    waiting.popleft()
                # A forked rank's end wakes us. Looking more often would take time from the ranks.
                ranks = [
                    process for each in active for name, process in each.processes.items() if isinstance(name, int)
                ]
                sentinels = [process.sentinel for process in ranks if process.exitcode is None]
                wait(sentinels, 0.1 if sentinels or not ranks else 0)
                for supervisor in [supervisor for supervisor in active if supervisor.poll()]:
                    supervisor.settle()
                    del active[supervisor]
                    follower.finish(supervisor.run, supervisor.run.result())
                    lock.release(supervisor.run.path)
                follower.refresh()
    except BaseException:
        for supervisor in active:
            for process in supervisor.processes.values():
                process.kill()
        raise
    finally:
        for run in (Run(plan.folder) for plan in waiting):
            if signals.received and run.result()["status"] not in FINAL:
                run.update(status="interrupted", signal=signals.received[0])


def _room_for(plan: Plan, active: dict[Supervisor, list[str]]) -> list[str] | None:
    """The GPUs that `plan` would get now, one for each rank. None if it has to wait."""
    demand = machine.demand(plan.config)
    if len(active) >= plan.config.cluster.array_parallelism:
        return None
    if demand.topology.device == "cpu":
        busy = sum(supervisor.topology.size * (supervisor.topology.threads or 1) for supervisor in active)
        return [] if not active or busy + demand.topology.size <= cores() * plan.config.sweep.runs_per_gpu else None
    users = Counter(gpu for held in active.values() for gpu in set(held))
    free = sorted(
        (gpu for gpu in machine.visible_gpus() if users[gpu] < plan.config.sweep.runs_per_gpu), key=users.__getitem__
    )
    wanted = demand.pinned or free[: demand.topology.size]
    return wanted if len(wanted) == demand.topology.size and set(wanted) <= set(free) else None


def _start(plan: Plan, gpus: list[str], runs: int, private: Path, follower: Follower) -> Supervisor | None:
    run, topology = Run(plan.folder), machine.demand(plan.config).topology
    if run.result()["status"] == "cancelled":
        return None
    lock.acquire(run.path)
    distinct = list(dict.fromkeys(gpus))
    topology = dataclasses.replace(
        topology,
        threads=topology.threads
        or threads_from_environment()
        or _threads(topology, run, min(runs, plan.config.cluster.array_parallelism), plan.config.sweep.runs_per_gpu),
        gpu_of_rank=[distinct.index(gpu) for gpu in gpus],
        private=str(private),
    )
    follower.start(run, f"{topology.describe(plan.config)} on {socket.gethostname()}")
    # The fork server has imported torch, and with it read the variables that `env` is to set.
    start = _through_mpiexec if topology.backend == "mpi" else _started if plan.config.env else _forked
    return Supervisor(
        run, plan.config, topology, partial(start, run, topology, {machine.gpu_variable(): ",".join(distinct)})
    )


def _threads(topology: Topology, run: Run, runs: int, sharing: int) -> int:
    slots = len(machine.visible_gpus()) * sharing if topology.device == "cuda" else cores()
    at_once = max(1, min(runs, slots // topology.size))
    share = max(1, cores() // (topology.size * at_once))
    # The thread count decides the order of sums, so a resumed run keeps the one that it had.
    result = run.result()
    before = result.get("hardware", {}) if result["step"] else {}
    return min(share, before.get("threads") or share) if before.get("size") == topology.size else share


def _forked(run: Run, topology: Topology, environment: dict[str, str]) -> Processes:
    forks.warm_up()
    # A Connection is how multiprocessing hands a descriptor to a child: here the terminal, for breakpoint().
    terminal = Connection(os.dup(0)) if topology.size == 1 and sys.stdin else None
    entry = partial(programs.call, "runner.worker.entry:forked", run.path)
    return {rank: forks.fork(entry, rank, environment, terminal) for rank in range(topology.size)}


def _started(run: Run, topology: Topology, environment: dict[str, str]) -> Processes:
    commands = [programs.module_command("runner.worker", run.path, rank) for rank in range(topology.size)]
    return {rank: programs.start_program(command, environment, run.log(rank)) for rank, command in enumerate(commands)}


def _through_mpiexec(run: Run, topology: Topology, environment: dict[str, str]) -> Processes:
    command, variables = mpiexec.command(topology.size, programs.module_command("runner.worker", run.path))
    variables[forks.LAUNCHER_VARIABLE] = str(os.getpid())
    return {"mpiexec": programs.start_program(command, environment | variables, run.log("mpiexec"))}
