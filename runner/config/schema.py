"""Every config key, declared once: its type and range, its default, its meaning, and whether a resume may change it."""

import copy
import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from runner.config.typed import Above, AtLeast, Below, convert

Count = Annotated[int, AtLeast(1)]
Whole = Annotated[int, AtLeast(0)]
Positive = Annotated[float, Above(0)]
Seed = Annotated[int, AtLeast(0), Below(2**32)]
Node = dict[str, Any]  # a `_target_` and its arguments

# The three kinds of key that may change when a run is resumed. Any other key makes it another experiment.
HARDWARE, LOGGING, LENGTH = "hardware", "logging", "length"


def key(default: Any, meaning: str, free: str | None = None, *, on_node: bool = False) -> Any:
    """A key with `on_node` is for users' code. Only ranks resolve it, so the launcher never sees its secrets."""
    return dataclasses.field(metadata={"default": default, "meaning": meaning, "free": free, "on_node": on_node})


def section() -> Any:
    """Keys with a class of their own."""
    return dataclasses.field()


def group(free: str | None = None, *, on_node: bool = True) -> Any:
    """A key whose value comes from a config group in conf/."""
    return dataclasses.field(metadata={"free": free, "on_node": on_node})


@dataclass(frozen=True)
class Train:
    batch_size: Count = key(64, "samples per optimizer step, over all ranks")
    micro_batch_size: Count | Literal["auto"] | None = key(
        None, "most samples in one forward pass; `auto` halves it when memory runs out", HARDWARE
    )
    epochs: Count = key(20, "the length, unless `train.steps` is given", LENGTH)
    steps: Count | None = key(None, "when given, decides the length", LENGTH)
    shuffle: bool = key(True, "a new order each epoch")
    drop_last: bool = key(False, "leave out an epoch's short last batch")
    clip_norm: Positive | None = key(None, "the largest norm of the whole gradient")
    workers: Annotated[int, AtLeast(0), Below(257)] = key(0, "data loader processes per rank", HARDWARE)
    patience: Count | None = key(None, "stop after this many evaluations without a better objective", LENGTH)
    min_delta: Annotated[float, AtLeast(0)] = key(0.0, "the least change that counts as better")


@dataclass(frozen=True)
class Data:
    OPEN = True  # users add keys for their datasets to refer to

    train: Any = key(None, "the training dataset or stream", on_node=True)
    val: Any = key(None, "scored during the run; a dataset, or several by name", on_node=True)
    test: Any = key(None, "scored at the end; a dataset, or several by name", on_node=True)
    predict: Any = key(None, "for `predict`; by default `data.test`, else `data.val`", LOGGING, on_node=True)
    collate: Any = key(None, "turns a list of samples into a batch", on_node=True)
    sampler: Any = key(None, "gives an epoch's whole order, as indices or as lists of them", on_node=True)
    seed: Seed = key(0, "seeds the building of datasets, so that a split does not move with `seed`")
    shards: Count | None = key(None, "read the training stream as this many parts")

    @property
    def to_predict(self) -> str:
        """The split that `predict` reads."""
        return next((split for split in ("predict", "test") if self.sets(split)), "val")

    def sets(self, split: str) -> dict[str, Any]:
        """The nodes of `split`, by the prefix of their metrics: "val", or "val/NAME" for each of several."""
        node = getattr(self, split)
        if isinstance(node, dict) and "_target_" not in node and split in ("val", "test"):
            return {f"{split}/{name}": each for name, each in node.items() if each is not None}
        return {split: node} if node else {}


@dataclass(frozen=True)
class Phase:
    """One entry of `phases`. `Config.phase_configs` fills in the run's own task, optimizer, scheduler and clip."""

    task: Any = key(None, "by default the run's own")
    optimizer: Any = key(None, "by default the run's own; without a `_target_`, changes to it")
    scheduler: Any = key(None, "likewise; `null` for none")
    clip_norm: Positive | None = key(None, "by default `train.clip_norm`; `null` for none")
    parameters: str | list[str] = key("*", "patterns of the names of the parameters that it trains")
    every: Count = key(1, "it runs when `step % every == 0`")
    from_step: Whole = key(0, "its first step, counted from 0")
    until_step: Count | None = key(None, "the step before which it ends")

    def steps(self, total: int) -> range:
        """The steps that it runs on, in a run of `total`."""
        return range(-(-self.from_step // self.every) * self.every, min(total, self.until_step or total), self.every)


@dataclass(frozen=True)
class Eval:
    every_steps: Count | None = key(None, "by default after each epoch; the end is always evaluated")
    batch_size: Count | None = key(None, "by default `train.batch_size`")
    batches: Count | None = key(None, "score only this many batches")
    metrics: dict[str, Node] = key({}, "`name: {_target_: ...}`, for metrics that are not means", on_node=True)
    final: Literal["last", "best"] | None = key(
        None, "the weights to test and export; by default the last, or the best after early stopping"
    )


@dataclass(frozen=True)
class Ema:
    decay: Annotated[float, AtLeast(0), Below(1)] | None = key(None, "evaluate and export a moving average")


@dataclass(frozen=True)
class Log:
    every_steps: Count = key(50, "steps between lines of `metrics.jsonl`; the last is always logged", LOGGING)
    profile_steps: Count | None = key(None, "trace this many steps with torch.profiler", LOGGING)


@dataclass(frozen=True)
class Checkpoint:
    every_steps: Count | None = key(None, "steps between checkpoints", LOGGING)
    every_minutes: Positive | None = key(15, "minutes between checkpoints", LOGGING)
    keep: Count = key(2, "the newest to keep; the best is kept besides", LOGGING)
    keep_every_steps: Count | None = key(None, "also save at these steps, and keep those for good", LOGGING)
    reload: bool = key(False, "load the last checkpoint back at the end, as a check", LOGGING)


@dataclass(frozen=True)
class Sweep:
    halving: Annotated[int, AtLeast(2)] | None = key(None, "with 3, the best third go on after each round", LOGGING)
    first_step: Count = key(1, "no run is pruned before this step", LOGGING)
    runs_per_gpu: Count = key(1, "one-GPU runs that share a GPU", HARDWARE)


@dataclass(frozen=True)
class Network:
    interface: str = key("auto", "such as `ib0`", HARDWARE)


@dataclass(frozen=True)
class Snapshot:
    include: list[str] = key([], "patterns of more files to copy with the code", HARDWARE)
    exclude: list[str] = key([], "patterns of files and folders to leave out", HARDWARE)
    max_mb: Positive = key(100, "a larger snapshot is refused", HARDWARE)


@dataclass(frozen=True)
class Cluster:
    kind: Literal["local", "slurm"] = key("local", "set by `cluster=local` and `cluster=slurm`", HARDWARE)
    wait: bool = key(True, "`false` returns as soon as SLURM has the jobs", HARDWARE)
    print_script: bool = key(False, "print the sbatch script and the srun line, and submit nothing", HARDWARE)
    array_parallelism: Count = key(256, "most runs of a sweep at once, locally too", HARDWARE)
    name: str = key("runner", "the job's name", HARDWARE)
    partition: str | None = key(None, "as in `sbatch`", HARDWARE)
    account: str | None = key(None, "as in `sbatch`", HARDWARE)
    qos: str | None = key(None, "as in `sbatch`", HARDWARE)
    constraint: str | None = key(None, "as in `sbatch`", HARDWARE)
    exclude: str | None = key(None, "as in `sbatch`", HARDWARE)
    comment: str | None = key(None, "as in `sbatch`", HARDWARE)
    timeout_min: Count = key(60, "of one allocation; the job requeues until the run is done", HARDWARE)
    signal_delay_s: Count = key(120, "save this long before the time limit, at most a quarter of it", HARDWARE)
    max_num_timeout: Whole | None = key(None, "most requeues at the time limit", HARDWARE)
    cpus_per_task: Count | None = key(None, "the site's default, unless threads or workers need more", HARDWARE)
    mem_gb: Positive | None = key(None, "per node", HARDWARE)
    mem_per_cpu: str | None = key(None, "as in `sbatch`", HARDWARE)
    mem_per_gpu: str | None = key(None, "as in `sbatch`", HARDWARE)
    gpu_type: str | None = key(None, "such as `a100`", HARDWARE)
    gpu_flag: Literal["gres", "gpus-per-node", "gpus-per-task", "gpus"] = key(
        "gres", "how the site wants GPUs asked for: `gres`, `gpus-per-node`, `gpus-per-task`, `gpus`", HARDWARE
    )
    mpi: str | None = key(None, "srun's `--mpi`; by default the site's", HARDWARE)
    interface: str | None = key(None, "the site's network interface, where `network.interface` is auto", HARDWARE)
    python: list[str] = key([], "the command that starts Python on a node; by default this Python", HARDWARE)
    setup: list[str] = key([], "shell lines to run first, such as module loads", HARDWARE)
    srun_args: list[str] = key([], "more `srun` options", HARDWARE)
    additional_parameters: Node = key({}, "more `sbatch` options", HARDWARE)


CompileMode = Literal["default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs"]


@dataclass(frozen=True)
class Config:
    nodes: Count = key(1, "machines; with `cluster=local`, more than one is a rehearsal on CPUs", HARDWARE)
    gpus: Count | list[Whole] | Literal["all", "auto"] = key(
        "auto", "per node: a count, indices such as `[0,2]`, `all` or `auto`", HARDWARE
    )
    device: Literal["auto", "cpu", "cuda"] = key("auto", "`cpu` runs one CPU process for each GPU asked for", HARDWARE)
    threads: Count | Literal["auto"] = key("auto", "per rank; `auto` shares the cores out", HARDWARE)
    precision: Literal["fp32", "tf32", "bf16", "fp16"] = key(
        "fp32", "`bf16` and `fp16` are mixed precision; `tf32` is fp32 with TensorFloat-32 products"
    )
    compile: bool | CompileMode = key(False, "`true`, or a mode of torch.compile such as `reduce-overhead`", HARDWARE)
    cudnn_benchmark: bool = key(False, "let cuDNN time its convolutions and take the fastest", HARDWARE)
    activation_checkpointing: bool = key(False, "recompute each block in the backward pass", HARDWARE)
    blocks: list[str] | Literal["auto"] = key("auto", "class names or module patterns of the blocks", HARDWARE)
    sync_batchnorm: bool = key(False, "batch statistics over all ranks; GPUs only")
    deterministic: bool = key(False, "deterministic GPU kernels, for bit-for-bit reruns", HARDWARE)
    seed: Seed = key(0, "of the first weights, the data's order and every random draw in training")
    out: str = key(None, "the run's folder; by default a new one under `outputs/`", LOGGING)
    weights: str | None = key(None, "a file or Hugging Face folder of weights to start from")
    weights_skip: list[str] = key([], "patterns of names that keep their own first values")
    objective: str = key(None, "the metric that says which checkpoint is best; by default the loss")
    objective_mode: Literal["min", "max"] = key(None, "`min` or `max`; `min` if the objective's name ends in loss")
    hang_timeout_s: Positive = key(600, "seconds without progress before the run is declared hung", HARDWARE)
    drift_check: bool = key(True, "compare the ranks' parameters now and then", HARDWARE)
    verbose: bool = key(True, "`false` prints only errors and warnings", LOGGING)
    tags: list[str] = key([], "for trackers, `status` and `report`", LOGGING)
    imports: list[str] = key([], "modules to import first, such as those that register resolvers or options")
    env: dict[str, str] = key({}, "environment variables for the ranks", HARDWARE, on_node=True)
    phases: dict[str, Any] = key({}, "`name: {...}`, for several losses or optimizers that take turns", on_node=True)
    hooks: dict[str, Node] = key({}, "`name: {_target_: ...}`, called on every rank after each step", on_node=True)
    callbacks: dict[str, Node] = key(
        {}, "`name: {_target_: ...}`, called on rank 0 after each evaluation", LOGGING, on_node=True
    )
    predict: Node = key({}, "`_target_(model, batch)` for `predict`; by default `model(input)`", LOGGING, on_node=True)
    vars: Node = key({}, "your own keys", on_node=True)
    backend: Literal["auto", "nccl", "gloo", "mpi"] = group(HARDWARE, on_node=False)
    strategy: Node = group(HARDWARE, on_node=False)
    model: Node = group()
    task: Node = group()
    optimizer: Node = group()
    scheduler: Node = group()
    tracker: Node = group(LOGGING)
    data: Data = section()
    train: Train = section()
    eval: Eval = section()
    ema: Ema = section()
    log: Log = section()
    checkpoint: Checkpoint = section()
    sweep: Sweep = section()
    network: Network = section()
    snapshot: Snapshot = section()
    cluster: Cluster = section()

    @property
    def gpu_count(self) -> int | None:
        """GPUs per node, if the config gives a number and does not leave it to the machine."""
        if isinstance(self.gpus, str):
            return None
        return self.gpus if isinstance(self.gpus, int) else len(self.gpus)

    @property
    def interface(self) -> str:
        """The network interface: the user's, else the site's, else auto."""
        own = self.network.interface
        return (self.cluster.interface or own) if own == "auto" else own

    def phase_configs(self) -> dict[str, Phase]:
        """By name. A run without `phases` is a run of one, whose name is empty."""
        inherited = {"task": self.task, "optimizer": self.optimizer, "scheduler": self.scheduler}
        phases = {}
        for name, given in (self.phases or {"": {}}).items():
            values: Node = defaults(Phase) | inherited | {"clip_norm": self.train.clip_norm} | (given or {})
            for part, own in inherited.items():
                if values[part] and isinstance(values[part], dict) and "_target_" not in values[part]:
                    values[part] = own | values[part]
            phases[name] = convert(Phase, values, f"phases.{name}")
        return phases


def phase_prefix(name: str) -> str:
    """What a phase's keys and components begin with."""
    return f"phases.{name}." if name else ""


def declared(kind: Any = Config, prefix: str = "") -> Iterator[tuple[str, "dataclasses.Field[Any]"]]:
    """Each key's dotted name and its declaration."""
    for field in dataclasses.fields(kind):
        if dataclasses.is_dataclass(field.type):
            yield from declared(field.type, f"{prefix}{field.name}.")
        else:
            yield prefix + field.name, field


def defaults(kind: Any = Config) -> dict[str, Any]:
    return {
        field.name: copy.copy(field.metadata["default"]) if field.metadata else defaults(field.type)
        for field in dataclasses.fields(kind)
        if not field.metadata or "default" in field.metadata
    }


def with_defaults(values: dict[str, Any], kind: Any = Config) -> dict[str, Any]:
    """The config of a run from before some of the keys existed, as it would be today."""
    filled = defaults(kind) | values
    for field in dataclasses.fields(kind):
        if dataclasses.is_dataclass(field.type):
            filled[field.name] = with_defaults(filled[field.name], field.type)
        elif field.type is Node:
            filled.setdefault(field.name, {})
    return filled


def free_keys(*kinds: str) -> tuple[str, ...]:
    return tuple(name for name, field in declared() if field.metadata["free"] in kinds)
