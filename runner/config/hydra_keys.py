"""What Hydra's own settings mean here. Each is carried over to one of our keys, or refused; none is ignored."""

import dataclasses
from typing import Any

from hydra_plugins.hydra_submitit_launcher.config import SlurmQueueConf
from omegaconf import DictConfig, OmegaConf, open_dict

from runner.errors import Refused

OURS = "hydra_plugins.runner_launcher.Launcher"
STOCK = "hydra_plugins.hydra_submitit_launcher.submitit_launcher."
LAUNCHER_KINDS = {
    OURS: None,
    "hydra._internal.core_plugins.basic_launcher.BasicLauncher": None,
    STOCK + "SlurmLauncher": "slurm",
    STOCK + "LocalLauncher": "local",
}
# Logs always go to the run's folder, one file per rank.
WITHOUT_EFFECT = ("_target_", "submitit_folder", "stderr_to_stdout")


def as_typed(config: DictConfig, kind: str) -> list[str]:
    """The overrides of `kind` hydra or task. Reading the list the usual way would resolve the `${...}` in them."""
    overrides: Any = OmegaConf.to_container(config.hydra.overrides[kind], resolve=False)
    return list(overrides)


def for_ranks(config: DictConfig) -> dict[str, Any]:
    """The parts of Hydra's own node that users' code reads."""
    node: Any = OmegaConf.to_container(config.hydra, enum_to_str=True)
    return {
        name: node[name] for name in ("run", "sweep", "job", "runtime", "overrides", "mode", "verbose", "job_logging")
    }


def carry_over(config: DictConfig) -> None:
    """Move hydra.launcher.* and hydra.job.env_set to their places in `config`."""
    if config.hydra.job.chdir:
        raise Refused("hydra.job.chdir=true is not supported: ranks stay in the working directory. Use ${out}.")
    if config.hydra.callbacks:
        raise Refused("hydra.callbacks are not called. Use the key callbacks.")
    launcher: Any = OmegaConf.to_container(config.hydra.launcher)
    if launcher["_target_"] not in LAUNCHER_KINDS:
        raise Refused(f"the launcher {launcher['_target_']} cannot start ranks. Use cluster=local or cluster=slurm.")
    stock = dataclasses.asdict(SlurmQueueConf())
    typed = {text.lstrip("+").partition("=")[0] for text in as_typed(config, "hydra")}
    given = {
        key: value
        for key, value in launcher.items()
        if key not in WITHOUT_EFFECT and (value != stock.get(key) or f"hydra.launcher.{key}" in typed)
    }
    with open_dict(config):
        config.cluster.kind = LAUNCHER_KINDS[launcher["_target_"]] or config.cluster.kind
        for key, value in given.items():
            _carry(config, key, value)
        job = config.hydra.job
        variables: Any = OmegaConf.to_container(job.env_set)
        for name, value in variables.items():
            config.env[name] = f"${{oc.env:{name}}}" if name in job.env_copy else value


def _carry(config: DictConfig, key: str, value: Any) -> None:
    if key in ("nodes", "gpus_per_node", "tasks_per_node"):
        ours, unset = ("nodes", 1) if key == "nodes" else ("gpus", "auto")
        if value == f"${{{ours}}}" or (key == "tasks_per_node" and value == 1):
            return  # there is always one task for each GPU
        if config[ours] not in (unset, value):
            raise Refused(f"hydra.launcher.{key}={value} contradicts {ours}={config[ours]}. Set only {ours}.")
        config[ours] = value
    elif key == "gres" and str(value).startswith("gpu:") and str(value).rpartition(":")[2].isdigit():
        *kind, count = value.split(":")[1:]
        config.cluster.gpu_type = kind[0] if kind else config.cluster.gpu_type
        _carry(config, "gpus_per_node", int(count))
    elif key == "gpus_per_task" and value == 1:
        config.cluster.gpu_flag = "gpus-per-task"
    elif key == "cpus_per_gpu":
        config.cluster.cpus_per_task = value
    elif key in config.cluster:
        config.cluster[key] = value
    else:
        raise Refused(f"hydra.launcher.{key} is not supported. Use gpus, or cluster.additional_parameters.")
