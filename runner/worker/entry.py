"""How a process becomes a rank. Every launcher ends in `become_rank`, which needs only the run's folder."""

import dataclasses
import faulthandler
import gc
import importlib
import multiprocessing
import os
import pkgutil
import signal
import socket
import sys
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from hydra.core.hydra_config import HydraConfig
from hydra.core.utils import configure_log, setup_globals
from omegaconf import OmegaConf

from runner.config import frozen, identity
from runner.distributed import resolvers
from runner.distributed.resolvers import Rank
from runner.errors import Failure, Refused
from runner.launch import console, forks, keeper, programs, signals
from runner.runs import importer
from runner.runs.folder import Ending, Run, read_json, write_json
from runner.runs.topology import Topology
from runner.worker import failures
from runner.worker.watchdog import Watchdog

if TYPE_CHECKING:
    from torch.distributed import Store

WORK = {
    "train": "runner.training.work:train",
    "evaluate": "runner.training.work:evaluate",
    "predict": "runner.training.work:predict",
    "doctor": "runner.worker.doctor:examine",
}


def forked(folder: Path, rank: int, environment: dict[str, str], terminal: Connection | None) -> NoReturn:
    """A rank from the fork server."""
    signals.die_with_parent()
    _leave_if_orphaned()
    os.environ.update(environment)
    if terminal:
        os.dup2(terminal.fileno(), 0)
    become_rank(Run(folder), _local_rank(Run(folder), rank))


def started(folder: str, rank: str | None = None) -> int:
    """A rank from our own mpiexec or srun; or with its number, from the local launcher."""
    signals.die_with_parent()
    run = Run(Path(folder))
    if rank is not None:
        become_rank(run, _local_rank(run, int(rank)))
    try:
        run.about()
        place = resolvers.resolve()
        if place is None:
            raise Refused("the program that started this rank did not tell it its number.")
    except Refused as refusal:
        sys.exit(f"runner: {refusal}")
    if Topology.of(run).private:
        _leave_if_orphaned()
        place = _local_rank(run, place.rank)
    return keeper.keep(place.rank, lambda _: become_rank(run, place), run)


def joined(
    place: Rank, card: Path, values: frozen.Frozen, word: dict[str, Any] | None, tell: Callable[[Run], None] | None
) -> NoReturn:
    """A rank from someone else's launcher. It has yet to learn rank 0's `word`, which names the folder."""
    config = frozen.load(values)
    os.environ.update(frozen.resolve_environment(values))
    import_torch()

    from runner.distributed import rendezvous

    try:
        store = rendezvous.meet(place, card, config.interface, config.hang_timeout_s)
        word = rendezvous.from_rank_0(store, place, word, config.hang_timeout_s)
        if "status" in word:
            os._exit(word["status"])
        run = Run(Path(word["folder"]))
        run.about()
    except (Failure, Refused) as error:
        print(f"runner: rank {place.rank} on {socket.gethostname()}: {error}", file=sys.stderr, flush=True)
        os._exit(1)
    if tell:
        tell(run)
    become_rank(run, place, store)


def become_rank(run: Run, place: Rank, store: "Store | None" = None) -> NoReturn:
    topology, values, about = Topology.of(run), run.config(), run.about()
    watchdog = Watchdog(run, place)
    try:
        _prepare_process(run, place)
        values = frozen.changed(values, run.result().get("adapted", {}))
        os.environ.update(frozen.resolve_environment(values))
        config, command = frozen.load(values), about.get("command", "train")
        watchdog.start(config.hang_timeout_s, ever_patient=command != "doctor")
        if place.size != topology.size:
            raise Failure(f"{topology.size} ranks were asked for, but {place.launcher} started {place.size_from}.")
        if place.rank == 0:
            _compare_variables(run, values, about)
        import_torch()

        from runner.distributed import context, devices, groups, rendezvous

        config = frozen.load(values, on_node=True)
        if config.train.workers:
            forks.make_room_for_sockets()
        device = devices.take(config, topology, place)
        with watchdog.heartbeat.doing("joining the other ranks"):
            store = store or rendezvous.meet(
                place, run.attempt.path / "address", config.interface, float("inf"), topology.private
            )
            cpu_groups = groups.connect(store, place, topology, config.interface, device)
        own = context.Context(
            run, config, device, place.rank, place.size, topology.nodes, watchdog.heartbeat, *cpu_groups
        )
        context.current = own
        ending: Ending = pkgutil.resolve_name(WORK[command])(own)
        own.barrier()  # where rank 0 has failed after a save, the others wait here for its word
        if place.rank == 0:
            run.attempt.end(dataclasses.replace(ending, orderly=True))
        own.barrier()
        groups.disconnect()
        watchdog.leave(0)
    except BaseException as error:
        try:
            failures.report(run, place.rank, error, topology, watchdog.heartbeat.step)
        finally:
            watchdog.leave(1)


def import_torch(*more: str) -> None:
    """That is most of a short run's time."""
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # or each rank's numpy takes every core
    # An idle thread of OpenMP would spin for milliseconds, on a busy machine in the way of the one that it waits for.
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", "1000")
    # Should a module ask whether there is a GPU, the answer must not start CUDA.
    os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")
    gc.disable()  # it would search the growing heap again and again, and find nothing
    try:
        for module in ("torch", "torch._dynamo", "runner.training.work", *more):  # the first optimizer needs dynamo
            importlib.import_module(module)
        # The first use of a backend searches every installed package for it. Forked ranks inherit the result.
        sys.modules["torch.distributed"].BackendConfig("gloo")
    finally:
        gc.freeze()
        gc.enable()


def _prepare_process(run: Run, place: Rank) -> None:
    programs.redirect_output(run.log(place.rank))
    console.forgive()
    # The stack of C would push the user's own lines out of the report.
    faulthandler.enable(**{"c_stack": False} if sys.version_info >= (3, 14) else {})  # type: ignore[arg-type]
    signal.signal(signal.SIGHUP, lambda *_: None)
    multiprocessing.set_start_method("fork", force=True)
    resolvers.settle_in(place)
    os.environ.update(RANK=str(place.rank), LOCAL_RANK=str(place.local_rank), WORLD_SIZE=str(place.size))
    importer.enter(run)
    _be_a_hydra_job(run)


def _be_a_hydra_job(run: Run) -> None:
    """For users' code that asks HydraConfig, or logs."""
    saved = read_json(run.path / "hydra.json") or {
        "job": {"name": "runner"},
        "runtime": {"choices": run.about()["choices"]},
    }
    saved["runtime"] |= frozen.escape({"cwd": os.getcwd(), "output_dir": run.path})
    handlers = (saved.get("job_logging") or {}).get("handlers", {})
    # Each rank's output is in a file already, where Hydra's own would mix them.
    if handlers.get("file", {}).get("filename", "").endswith("${hydra.job.name}.log"):
        handlers["file"] = {"class": "logging.NullHandler"}
    setup_globals()
    # set_config insists on Hydra's own class for the node, which takes as long to build as a short run to train.
    config = HydraConfig.instance().cfg = OmegaConf.create({"hydra": saved})  # type: ignore[assignment]
    configure_log(config.hydra.get("job_logging"), saved.get("verbose", False))


def _compare_variables(run: Run, values: frozen.Frozen, about: dict[str, Any]) -> None:
    """A node may have other values than the machine that submitted the run."""
    if "variables" in about and run.saved_step is not None:
        run.check_inputs(variables=True, weights=False)
    elif "oc.env" in repr(values) and "id" in about:
        write_json(run.path / "run.json", about | {"variables": identity.variables(values, about["id"])})


def _local_rank(run: Run, rank: int) -> Rank:
    topology = Topology.of(run)
    per_node = topology.size // topology.nodes
    return Rank(rank, rank % per_node, topology.size, per_node, topology.nodes)


def _leave_if_orphaned() -> None:
    """For a launcher that died before this process was tied to its parent."""
    if not os.path.exists(f"/proc/{os.environ[forks.LAUNCHER_VARIABLE]}/exe"):
        os._exit(1)
