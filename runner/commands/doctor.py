"""`doctor [overrides]`: start the ranks as a run would, once for each available backend, and test them."""

import importlib.util
import sys

from runner.commands.options import composer_and_overrides
from runner.config.plan import Plan, check_single, make_plan, scratch_folder
from runner.distributed.resolvers import outside_rank
from runner.errors import INSTALL_MPI, Refused
from runner.launch import machine, mpiexec
from runner.launch.dispatch import Dispatch
from runner.runs.folder import Run, shown

# The user's own overrides come later, and win.
QUICKLY = ["hang_timeout_s=60", "verbose=true", "sweep.halving=null", "sweep.runs_per_gpu=1"]
ON_SLURM = ["cluster.timeout_min=10", "cluster.max_num_timeout=0"]
HINTS = {
    "hung": "Try another network.interface (the table of ranks shows the one in use), or another backend.",
    "without a word": "If that log is missing, the nodes do not share the folder: try out= on a shared disk.",
    "srun exited": "Try another cluster.gpu_flag or cluster.mpi.",
    "NCCL": "Try another network.interface, +env.NCCL_DEBUG=INFO to see why, or +env.NCCL_IB_DISABLE=1.",
    "gloo": "Try another network.interface, and unset GLOO_SOCKET_IFNAME.",
}


def main(arguments: list[str]) -> int:
    composer, typed = composer_and_overrides(arguments)
    check_single(typed)
    composed = composer.compose(typed)
    root = scratch_folder(composed, "doctor")
    asked = make_plan(composed, root, typed)
    backends = _backends(asked)
    plans = []
    for backend in backends:
        slurm = ON_SLURM if asked.config.cluster.kind == "slurm" else ["cluster.array_parallelism=1"]
        overrides = [*QUICKLY, *slurm, *typed, f"backend={backend}"]
        plans.append(make_plan(composer.compose(overrides), root / backend if len(backends) > 1 else root, overrides))
        plans[-1].about["command"] = "doctor"
    dispatch = Dispatch(root, verbose=True, summaries=False)
    for plan, result in zip(plans, dispatch.execute(plans), strict=False):
        if hint := next((hint for sign, hint in HINTS.items() if sign in (result["error"] or "")), None):
            print(f"{plan.config.backend}: {hint}", file=sys.stderr)
    status = dispatch.close(ranking=False)
    if dispatch.runs and all(Run(plan.folder).result()["status"] == "completed" for plan in plans):
        print(f"all is well; the details are in {shown(root)}")
    return status


def _backends(asked: Plan) -> list[str]:
    config = asked.config
    if config.backend != "auto" or outside_rank():
        return [config.backend]
    local = config.cluster.kind == "local"
    on_gpus = machine.demand(config).topology.device == "cuda" if local else config.device != "cpu"
    try:
        has_mpi = bool(mpiexec.find()) if local else bool(importlib.util.find_spec("mpi4py"))
    except Refused:
        has_mpi = False
    if not has_mpi:
        print(f"mpi is not available. {INSTALL_MPI}")
    return ["nccl"] * on_gpus + ["gloo"] + ["mpi"] * has_mpi
