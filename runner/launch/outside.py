"""Join the ranks that torchrun, srun or mpirun has started. Rank 0's process acts as the launcher too."""

import dataclasses
import os
import socket
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from runner.config.plan import Plan
from runner.distributed.resolvers import Rank
from runner.errors import Refused
from runner.launch import keeper, programs, signals, summary
from runner.launch.follow import Follower
from runner.launch.supervisor import Supervisor, saving_first
from runner.runs.claim import Claims
from runner.runs.folder import Ending, Run
from runner.runs.topology import Topology, has_gpu_driver, topology_for


def join(plan: Plan, place: Rank, claims: Claims, follower: Follower) -> int:
    """Called on every rank. Returns its exit status."""
    # Ranks that were started by hand, with torchrun's variables, may well outlive their shell.
    if place.launcher != "torchrun" or "TORCHELASTIC_RUN_ID" in os.environ:
        signals.die_with_parent()
    if place.rank > 0:
        return keeper.keep(place.rank, lambda tell: _rank(plan, place, None, tell))
    try:
        return _lead(plan, place, claims, follower)
    finally:
        _card(place).unlink(missing_ok=True)


def _card(place: Rank) -> Path:
    """Where rank 0 leaves its address. Not in the run's folder, whose name the others do not know yet."""
    return Path(f".runner-{place.job}")


def _lead(plan: Plan, place: Rank, claims: Claims, follower: Follower) -> int:
    run = Run(plan.folder)
    try:
        topology = _topology(plan, place)
        todo = claims.claim([plan])
    except Refused as refusal:
        print(f"runner: {refusal}", file=sys.stderr, flush=True)
        return _dismiss(plan, place, 2)
    if not todo:
        follower.say(summary.done_already(run))
        return _dismiss(plan, place, 0)
    follower.start(run, f"{topology.describe(plan.config)} under {place.launcher} on {socket.gethostname()}")
    with signals.deferred():
        start = partial(programs.start_function, lambda: _rank(plan, place, {"folder": str(run.path)}))
        supervisor = Supervisor(run, plan.config, topology, lambda: {0: start()})
        with saving_first([supervisor]):
            while not supervisor.poll():
                if signals.received and not (run.attempt.path / "ranks" / "0").exists():  # not a rank yet
                    run.attempt.end(Ending("interrupted", signal=signals.received[0]))
                time.sleep(0.05)
                follower.refresh()
        supervisor.settle()
    follower.finish(run, run.result())
    programs.wait_for_trackers()
    return summary.exit_status([run.result()])


def _topology(plan: Plan, place: Rank) -> Topology:
    config = plan.config
    if config.cluster.kind == "slurm" and "cluster" in plan.typed:
        raise Refused(f"{place.launcher} has started the ranks already; cluster=slurm would submit a job for each.")
    # A resumed run's config holds the topology that it had before, which is no contradiction.
    given = plan.typed | ({"gpus", "nodes"} if "topology" in plan.typed else set())
    fresh = plan.code == "same"
    if (fresh or "gpus" in given) and config.gpu_count not in (None, place.local_size):
        raise Refused(f"gpus={config.gpus}, but {place.launcher} set {place.local_size_from}. Leave gpus out.")
    if ((fresh and config.nodes > 1) or "nodes" in given) and config.nodes != place.nodes:
        found = f"{place.size_from} and {place.local_size_from}"
        raise Refused(f"nodes={config.nodes}, but {place.launcher} set {found}. Leave nodes out.")
    on_gpu = config.device != "cpu" and has_gpu_driver()
    if not on_gpu and config.device != "cpu":
        if config.device == "cuda" or config.backend == "nccl" or config.gpus != "auto":
            raise Refused(f"GPUs were asked for, but {socket.gethostname()} has none. For CPU ranks, add device=cpu.")
        print(summary.NO_GPU, file=sys.stderr)
    topology = topology_for(config, place.nodes, place.size, "cuda" if on_gpu else "cpu")
    gpus = config.gpus if isinstance(config.gpus, list) and (fresh or "gpus" in given) else None
    return dataclasses.replace(topology, gpu_of_rank=gpus, restartable=False)


def _dismiss(plan: Plan, place: Rank, status: int) -> int:
    """Tell the other ranks that there is nothing to do."""
    process = programs.start_function(lambda: _rank(plan, place, {"status": status}))
    process.join()
    return status


def _rank(plan: Plan, place: Rank, word: dict[str, Any] | None, tell: Callable[[Run], None] | None = None) -> None:
    programs.call("runner.worker.entry:joined", place, _card(place), plan.frozen, word, tell)
