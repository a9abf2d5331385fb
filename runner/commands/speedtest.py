"""`speedtest [overrides]`: a sweep over 1, 2, 4, ... GPUs that says whether more of them help."""

import itertools

from runner.commands import scaling
from runner.commands.arguments import take
from runner.commands.options import composer_and_overrides
from runner.config.compose import parse
from runner.config.plan import make_plan
from runner.config.schema import Config
from runner.errors import Refused
from runner.launch import machine
from runner.launch.sweep import Sweep, SweepOver
from runner.runs import state
from runner.runs.folder import shown
from runner.runs.topology import cores

# The user's own overrides come later, and win. The first logged steps are the warm-up.
SHORT = ["train.steps=100", "log.every_steps=10", "eval.every_steps=1000000000", "eval.batches=2"]
SHORT += ["sweep.halving=null", "sweep.runs_per_gpu=1", "tracker=none"]
COMPARED = ("strategy", "backend")


def main(arguments: list[str]) -> int:
    composer, overrides = composer_and_overrides(arguments)
    trials = take(overrides, "trials") or "3"
    if not trials.isdigit() or int(trials) < 1:
        raise Refused(f"trials must be a whole number of at least 1, but is {trials!r}.")
    choices = [[f"{key}={name}" for name in names.split(",")] for key in COMPARED if (names := take(overrides, key))]
    for override in parse(overrides):
        if override.is_sweep_override():
            raise Refused(f"{override.input_line}: speedtest varies only strategy, backend and, by itself, the GPUs.")
    by_epochs = any(override.startswith("train.epochs=") for override in overrides)
    overrides = [*SHORT, *["train.steps=null"] * by_epochs, *overrides]

    sweep = Sweep(composer, composer.compose(overrides), summaries=False)
    first = [*overrides, *(choice[0] for choice in choices)]
    config = make_plan(composer.compose(first), sweep.dispatch.root, first).config
    local = config.cluster.kind == "local"
    if not config.cluster.wait:
        raise Refused("cluster.wait=false: speedtest needs the results to write its report.")
    sweep.varied = [*COMPARED, "nodes", "gpus", "seed"]
    alone = ["cluster.array_parallelism=1"] * local
    # Trials outermost, so that a slow spell of the machine does not fall on one topology.
    grid = itertools.product(range(int(trials)), itertools.product(*choices), _topologies(config))
    batch = [[*overrides, *alone, *chosen, *shape, f"seed={config.seed + trial}"] for trial, chosen, shape in grid]
    try:
        sweep(batch, 0)
    except SweepOver:
        return sweep.dispatch.close(ranking=False)
    runs, root = sweep.dispatch.runs, sweep.dispatch.root
    rows = scaling.summarise(runs, state.states(runs), cores() if local else None)
    if rows:
        print(f"\n{scaling.write(rows, root)}\n\ntable, JSON and plot: {shown(root)}/speedtest.*")
    return sweep.dispatch.close(ranking=False)


def _topologies(config: Config) -> list[list[str]]:
    topology = machine.demand(config).topology if config.cluster.kind == "local" else None
    per_node = topology.size // topology.nodes if topology else config.gpu_count or 1
    # Without a GPU, `auto` is one CPU rank, which a number for gpus would turn into a refusal.
    device = ["device=cpu"] if topology and topology.device == "cpu" else []

    def gpus(count: int) -> str:
        return f"gpus={config.gpus[:count] if isinstance(config.gpus, list) else count}".replace(" ", "")

    shapes = [(1, count) for count in _doubling(per_node)] + [
        (nodes, per_node) for nodes in _doubling(config.nodes)[1:]
    ]
    return [[f"nodes={nodes}", gpus(count), *device] for nodes, count in shapes]


def _doubling(most: int) -> list[int]:
    return sorted({most, *(2**power for power in range(most.bit_length()))})
