"""Mistakes that involve more than one key, or that a type cannot express."""

import importlib.util
import math
import os
from collections.abc import Iterator
from typing import Any

from runner.config.frozen import Frozen, flatten
from runner.config.masking import masked
from runner.config.schema import Config, phase_prefix
from runner.config.typed import as_number
from runner.errors import Refused

MAX_RANKS_ON_A_MACHINE = 256
MAX_WORKERS_ON_A_MACHINE = 1024
DATA_PARTS = ("train", "val", "test", "predict", "collate", "sampler")


def check(config: Config, frozen: Frozen) -> None:
    for mistakes in (_hardware(config), _components(config, frozen), _training(config), _cluster(config)):
        for mistake in mistakes:
            raise Refused(mistake)


def check_files(config: Config, frozen: Frozen) -> None:
    """What a new run needs of the working directory. A resumed one has its snapshot and checkpoints."""
    if config.weights and not os.path.exists(config.weights):
        raise Refused(f"weights: there is no file {config.weights}.")
    for key, target in targets(frozen).items():
        module = target.partition(".")[0]
        # Lines of cluster.setup, or a container, can put more modules on the node's path.
        if not config.cluster.setup and not config.cluster.python and importlib.util.find_spec(module) is None:
            raise Refused(f"{key}={target}: there is no module {module} in {os.getcwd()} or on Python's path.")


def targets(node: Any, key: str = "") -> dict[str, str]:
    """Every `_target_` in a config, by its key."""
    if not isinstance(node, dict | list):
        return {key[1:]: str(node)} if key.endswith("._target_") and "${" not in str(node) else {}
    children = node.items() if isinstance(node, dict) else enumerate(node)
    found = [targets(child, f"{key}.{name}") for name, child in children if f"{key}.{name}" != ".vars"]
    return {name: target for each in found for name, target in each.items()}


def uncovered_step(config: Config, total: int) -> str | None:
    """The mistake, if in a run of `total` steps there is one on which no phase runs."""
    phases = config.phase_configs().values()
    period = min(math.lcm(*(phase.every for phase in phases)), 100_000)
    for start in sorted({0, *(step for phase in phases for step in (phase.from_step, phase.until_step or 0))}):
        for step in range(start, min(start + period, total)):
            if not any(step in phase.steps(total) for phase in phases):
                return f"phases: none runs on step {step}. Check their every, from_step and until_step."
    return None


def _hardware(config: Config) -> Iterator[str]:
    local, on_cpu = config.cluster.kind == "local", config.device == "cpu"
    if config.gpus == []:
        yield "gpus=[] names no GPU. To run on the CPU, use device=cpu."
    if config.backend == "nccl" and on_cpu:
        yield "backend=nccl needs GPUs, but device=cpu. Use backend=gloo or backend=mpi."
    if config.sync_batchnorm and on_cpu:
        yield "sync_batchnorm=true needs GPUs, but device=cpu."
    if isinstance(config.gpus, list):
        if not local:
            yield f"gpus={config.gpus}: SLURM chooses the devices. Use gpus={len(config.gpus)}."
        if len(set(config.gpus)) < len(config.gpus) and config.backend in ("auto", "nccl") and not on_cpu:
            yield f"gpus={config.gpus} puts two ranks on one GPU, which nccl cannot do. Use backend=gloo."
    if config.gpus == "all" and not local:
        yield "gpus=all: a SLURM job must ask for a number of GPUs per node, such as gpus=4."
    ranks = (config.gpu_count or 1) * (config.nodes if local and on_cpu else 1)
    if ranks > MAX_RANKS_ON_A_MACHINE:
        yield f"gpus and nodes ask for {ranks} ranks on one machine; the limit is {MAX_RANKS_ON_A_MACHINE}."
    if (workers := ranks * config.train.workers) > MAX_WORKERS_ON_A_MACHINE:
        yield f"train.workers asks for {workers} processes on one machine; the limit is {MAX_WORKERS_ON_A_MACHINE}."
    if config.sweep.runs_per_gpu > 1 and config.nodes * (config.gpu_count or 1) > 1:
        yield "sweep.runs_per_gpu is for runs of one GPU each. Set nodes=1 gpus=1."


def _components(config: Config, frozen: Frozen) -> Iterator[str]:
    if "_target_" in frozen["data"]:
        yield "data has a _target_ of its own, like a DataModule. Name each dataset: data.train, data.val."
    nodes: dict[str, Any] = {"strategy": config.strategy, "model": config.model, "data.train": config.data.train}
    for part in DATA_PARTS:
        nodes |= {f"data.{name.replace('/', '.')}": node for name, node in config.data.sets(part).items()}
    for name, phase in config.phase_configs().items():
        prefix = phase_prefix(name)
        nodes |= {prefix + "task": phase.task, prefix + "optimizer": phase.optimizer}
        nodes |= {prefix + "scheduler": phase.scheduler} if phase.scheduler else {}
    several = {"callbacks": config.callbacks, "hooks": config.hooks, "eval.metrics": config.eval.metrics}
    nodes |= {f"{section}.{name}": node for section, each in several.items() for name, node in each.items()}
    nodes |= {key: node for key, node in (("tracker", config.tracker), ("predict", config.predict)) if node}
    for key, node in nodes.items():
        if "${" not in str(node) and not (isinstance(node, dict) and node.get("_target_")):
            yield f"{key} needs a _target_, the dotted name of a class or function, but is {masked(node, key)!r}."
    for key, target in targets(frozen).items():
        if "." not in target or not all(part.isidentifier() for part in target.split(".")):
            yield f"{key} must be a dotted name such as my_project.Net, but is {target!r}."
    for key, node in frozen["data"].items():
        meant = [part for part in DATA_PARTS if key != part and str(key).startswith(part[:5])]
        if meant and isinstance(node, dict) and "_target_" in node and not frozen["data"].get(meant[0]):
            yield f"data.{key} would not be used. Did you mean data.{meant[0]}?"


def _training(config: Config) -> Iterator[str]:
    for name, phase in config.phase_configs().items():
        prefix = phase_prefix(name)
        for key, value in flatten(phase.optimizer, f"{prefix}optimizer.").items():
            numeric = key.rpartition(".")[2] in ("lr", "weight_decay", "momentum")
            if numeric and value is not None and "${" not in str(value):
                if type(number := as_number(value)) not in (int, float) or not 0 <= number < math.inf:
                    yield f"{key} must be a number of at least 0, such as 1e-3, but is {value!r}."
        if (interval := (phase.scheduler or {}).get("interval", "step")) not in ("step", "epoch"):
            yield f"{prefix}scheduler.interval must be step or epoch, but is {interval!r}."
        if not phase.steps(2**62):
            yield f"phases.{name} never runs: check its every, from_step and until_step."
    if mistake := uncovered_step(config, config.train.steps or 1):
        yield mistake
    if not config.objective.startswith(("train/", "val/")):
        name = config.objective.split("/")[-1].removeprefix("val_")
        yield f"objective={config.objective} is never reported. Did you mean val/{name}?"
    if config.objective.startswith("val/") and not config.data.val:
        yield f"objective={config.objective} is never reported, because there is no data.val."
    if config.weights_skip and not config.weights:
        yield "weights_skip needs weights=FILE."
    if (shards := config.data.shards) and (size := config.train.batch_size) % shards:
        fitting = [n for low in range(1, math.isqrt(size) + 1) if size % low == 0 for n in (low, size // low)]
        nearest = [max(n for n in fitting if n < shards), *sorted(n for n in fitting if n > shards)[:1]]
        yield f"data.shards={shards} does not divide train.batch_size={size}. Use {' or '.join(map(str, nearest))}."


def _cluster(config: Config) -> Iterator[str]:
    if config.cluster.kind == "local":
        if config.cluster.print_script:
            yield "cluster.print_script=true needs cluster=slurm."
        return
    options = vars(config.cluster) | config.cluster.additional_parameters | {"out": config.out}
    for key, value in options.items():
        if isinstance(value, str) and not (key + value).isprintable():
            yield f"{key}={value!r} holds a line break or control character, which sbatch cannot take."
