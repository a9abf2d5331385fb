"""Handing jobs to sbatch, through submitit, and the srun line that each job runs."""

import os
import shlex
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from runner.config.schema import Config
from runner.errors import Refused
from runner.launch.programs import module_command

PASSED_ON = ("partition", "account", "qos", "constraint", "exclude", "comment", "mem_per_cpu", "mem_per_gpu")
# A submission from inside another job must not inherit that job's shape.
OF_THE_SITE = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_CLUSTERS", "SLURM_MPI_TYPE", "SLURM_ACCOUNT")
# sbatch lets a variable SBATCH_X beat the script's --x. These are named otherwise, or are always ours to set.
VARIABLES = {
    "time": ["TIMELIMIT"],
    "mem": ["MEM_PER_NODE"],
    "job_name": ["ARRAY_INX", "NO_REQUEUE", "WAIT", "ERROR", "OPEN_MODE", "GPU_BIND", "EXPORT"],
}
ONE_OF = (("mem", "mem_per_cpu", "mem_per_gpu"), ("gres", "gpus", "gpus_per_node", "gpus_per_task"))


def options(config: Config) -> dict[str, Any]:
    """Runs with equal ones share a job array."""
    cluster, sharing = config.cluster, config.sweep.runs_per_gpu
    # A short job must not be told at its start that its time is up.
    warning_s = min(cluster.signal_delay_s, cluster.timeout_min * 15)
    # B: warns the supervisor alone, and not every loader worker and subprocess.
    extra = {"signal": f"B:USR2@{warning_s}", "requeue": True, **_gpus(config), **cluster.additional_parameters}
    cpus = cpus_per_task(config)
    return {name: getattr(cluster, name) for name in PASSED_ON} | {
        "job_name": cluster.name,
        "time": cluster.timeout_min,
        "nodes": config.nodes,
        "ntasks_per_node": config.gpu_count or 1,
        "cpus_per_task": (cpus or 1) * sharing if sharing > 1 else cpus,
        "mem": cluster.mem_gb and f"{round(cluster.mem_gb * 1024)}MB",
        "setup": cluster.setup,
        "array_parallelism": cluster.array_parallelism,
        "additional_parameters": {
            key: value for key, value in extra.items() if value is not None and value is not False
        },
    }


def options_of_a_short_job(config: Config, after: Sequence[str]) -> dict[str, Any]:
    """For one that needs no GPU, once the jobs `after` have ended in any way."""
    whole = options(config)
    extra = {
        key: value
        for key, value in whole["additional_parameters"].items()
        if key not in (*_gpus(config), "signal", "exclusive", "mem")
    }
    small = {"time": 10, "nodes": 1, "ntasks_per_node": 1, "cpus_per_task": None, "mem": None, "mem_per_gpu": None}
    return whole | small | {"additional_parameters": extra | {"dependency": f"afterany:{':'.join(after)}"}}


def cpus_per_task(config: Config) -> int | None:
    """None leaves it to the site, whose default for a GPU is often several, with memory to match."""
    needed = (1 if config.threads == "auto" else config.threads) + config.train.workers
    return config.cluster.cpus_per_task or (needed if needed > 1 else None)


def srun(config: Config, folder: Path, cpus: int | None) -> list[str]:
    return [
        *("srun", "--kill-on-bad-exit=1", "--export=ALL"),
        *[f"--cpus-per-task={cpus}"] * bool(cpus),  # not inherited from the job since SLURM 22.05
        *[f"--mpi={config.cluster.mpi}"] * bool(config.cluster.mpi),
        *["--gpu-bind=none"] * ("gpu-bind" in _gpus(config)),
        *["--overlap"] * (config.sweep.runs_per_gpu > 1),
        *config.cluster.srun_args,
        *module_command("runner.worker", folder, python=config.cluster.python),
    ]


def submit(
    settings: dict[str, Any], jobs: Sequence[Sequence[object]], root: Path, dry: bool = False
) -> tuple[str, str]:
    """`jobs` has the arguments of runner.launch.job for each task of an array.

    Returns the job's id, and a name that SLURM shows in its script's path. If `dry`, returns the script for an id.
    """
    from submitit import SlurmExecutor  # local runs need not wait for its import
    from submitit.core.utils import FailedJobError

    lines = [shlex.join(module_command("runner.launch.job", *arguments)) for arguments in jobs]
    cases = "".join(f"  {number}) exec {line} ;;\n" for number, line in enumerate(lines))
    # submitit appends its own command, whose signal handlers would requeue without saving.
    command = (
        f"case $SLURM_ARRAY_TASK_ID in\n{cases}esac" if len(jobs) > 1 else f"exec {lines[0]}"
    ) + "\n# in the place of:"
    log = str(root / "slurm").replace("%", "%%") + ("/%A_%a.log" if len(jobs) > 1 else "/%j.log")
    settings = settings | {"additional_parameters": settings["additional_parameters"] | {"output": log}}
    # Private, and gone once SLURM has its copy: the script may hold values from the environment.
    with tempfile.TemporaryDirectory(prefix="runner-") as folder, _environment(settings):
        for program in ("srun", "sbatch") if dry else ():
            Path(folder, program).symlink_to(str(shutil.which("false")))
        os.environ["PATH"] = folder if dry else os.environ["PATH"]
        executor = SlurmExecutor(Path(folder, "jobs"), python=command)
        executor.update_parameters(**settings, wckey=None, use_srun=False, stderr_to_stdout=True)
        with suppress(*[FailedJobError] * dry):
            try:
                return executor.map_array(int, range(len(jobs)))[0].job_id.partition("_")[0], Path(folder).name
            except FailedJobError as error:
                raise error if dry else Refused(str(error).strip()) from None
        return next(Path(folder).rglob("*.sh")).read_text(), ""


def _gpus(config: Config) -> dict[str, str]:
    if config.device == "cpu":
        return {}
    flag, per_node, kind = config.cluster.gpu_flag, config.gpu_count or 1, config.cluster.gpu_type

    def some(count: int) -> str:
        return f"{kind}:{count}" if kind else str(count)

    if flag == "gpus-per-task":  # bound to its own GPU alone, a rank could not reach the others' directly
        return {flag: some(1), "gpu-bind": "none"}
    if flag == "gpus":  # which alone may be spread unevenly
        return {flag: some(per_node * config.nodes), "gpus-per-node": some(per_node)}
    return {flag: "gpu:" * (flag == "gres") + some(per_node)}


@contextmanager
def _environment(settings: dict[str, Any]) -> Iterator[None]:
    given = {
        key.replace("-", "_")
        for key, value in (settings | settings["additional_parameters"]).items()
        if value is not None
    }
    given = given.union(*(rivals for rivals in ONE_OF if given.intersection(rivals)))
    beaten = {f"SBATCH_{name}" for key in given for name in (key.upper(), *VARIABLES.get(key, []))}
    before = dict(os.environ)
    for name in before:
        of_a_job = "SLURM_JOB_ID" in before and name.startswith(("SLURM_", "SRUN_", "PMI")) and name not in OF_THE_SITE
        if of_a_job or name in beaten:
            del os.environ[name]
    try:
        yield
    finally:
        os.environ.update(before)
