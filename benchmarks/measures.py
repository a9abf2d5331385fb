"""What the benchmark measures. Each section yields the lines of a Markdown table."""

import importlib.util
import json
import os
import shlex
import shutil
import statistics
import subprocess
import sys
import time
from pathlib import Path

from contenders import DEFAULTS, RIVALS, RUNNER, command, measure, scratch, timed
from growing import GROWING

SMALL = {"model": {"inputs": 64, "width": 166, "depth": 2, "outputs": 10}, "batch": 128, "steps": 1000}
WIDE = {"model": {"inputs": 2048, "width": 2048, "depth": 2, "outputs": 10}, "batch": 64, "steps": 60, "rate": 1e-4}
GPT = {"model": {"vocabulary": 256, "context": 64, "width": 256, "depth": 4, "heads": 4}, "batch": 16, "steps": 30}
LARGE_GPT = {
    "model": {"vocabulary": 50304, "context": 1024, "width": 768, "depth": 12, "heads": 12},
    "batch": 8,
    "steps": 30,
}
MODELS = {"small MLP": SMALL, "wide MLP": WIDE, "small GPT": GPT}
OURS = ["gloo", "mpi"]
ALIKE = 0.25  # the most that a contender's last losses may lie from the median one's


def deep(millions):
    return {"model": {"inputs": 1024, "width": 1024, "depth": round(millions / 1.05), "outputs": 10}, "batch": 8}


def turns(names, job, rounds):
    """Each contender's figures, taken in alternating turns."""
    taken = {name: [] for name in names}
    for _ in range(rounds):
        for name in names:
            taken[name].append(measure(name, job))
    return taken


def median(figures, key):
    return statistics.median(each[key] for each in figures)


def spread(values):
    return f"{statistics.median(values):.3g} ({min(values):.3g}-{max(values):.3g})"


def header(*columns):
    return f"\n| {' | '.join(columns)} |\n|{'---|' * len(columns)}"


def compare(title, job, rounds, rivals, ours, others=(), key="step_ms"):
    taken = turns([*rivals, *others, *ours], job, rounds)
    # The floor's ranks each learn alone, and a whole command's last window is not the probe's.
    losses = {name: median(figures, "loss") for name, figures in taken.items() if name != "floor"}
    middle = statistics.median(losses.values())
    if any(abs(loss - middle) > ALIKE * middle for loss in losses.values()) and not job.get("whole"):
        sys.exit(f"{title}: the contenders do not learn alike: {losses}")
    fastest = min(median(taken[name], key) for name in rivals)
    cells = [spread([each[key] for each in figures]) for figures in taken.values()]
    return f"| {' | '.join([title, *cells, *(f'{fastest / median(taken[name], key):.2f}x' for name in ours)])} |"


def columns(first, names, ours):
    return header(first, *names, *(f"runner, {name}" for name in ours), *(f"ratio, {name}" for name in ours))


def steps(rounds):
    yield columns("ms a step, 2 ranks", [*RIVALS, "expert", "floor"], OURS)
    for title, job in MODELS.items():
        yield compare(title, job, rounds, RIVALS, OURS, ["expert", "floor"])


def single(rounds):
    yield columns("ms a step, 1 rank", [*RIVALS, "expert"], ["gloo"])
    for title, more in {"small MLP": [], "the same, no accuracy": ["task._target_=workloads.loss_alone"]}.items():
        yield compare(title, SMALL | {"ranks": 1, "steps": 3000, "more": more}, rounds, RIVALS, ["gloo"], ["expert"])


def sharded(rounds):
    yield columns("ms a step, 2 ranks", ["plain"], OURS)
    for strategy in ("zero1", "fsdp"):
        for title, job in MODELS.items():
            shorter = {"steps": min(job["steps"], 500), "strategy": strategy}
            yield compare(f"{strategy}, {title}", job | shorter, rounds, ["plain"], OURS)


def commands(rounds):
    short = SMALL | {"steps": 50, "whole": True}
    yield columns("seconds", RIVALS, ["gloo"])
    yield compare("whole command, 50 steps, 4 ranks", short | {"ranks": 4}, rounds, RIVALS, ["gloo"], key="seconds")
    job, taken = DEFAULTS | short, {name: [] for name in [*RIVALS, "gloo"]}
    for _ in range(rounds):
        for name, times in taken.items():
            lines = [[*command(name, job), "-m", "seed=range(8)"]] if name == "gloo" else [command(name, job)] * 8
            with scratch() as folder:
                times.append(sum(timed(line, folder, job) for line in lines))
    ratio = min(statistics.median(taken[name]) for name in RIVALS) / statistics.median(taken["gloo"])
    yield f"| sweep of 8 such runs, 2 ranks | {' | '.join(map(spread, taken.values()))} | {ratio:.2f}x |"


def checkpoints(rounds):
    taken = turns(["plain", "gloo"], deep(84) | {"steps": 37, "save_every": 12}, rounds)
    yield header("seconds standing still for 1 GB, 2 ranks", "torch.save", "runner", "share")
    for title, part in {"first save": slice(0, 1), "later saves": slice(1, None)}.items():
        theirs, ours = ([stall for each in figures for stall in each["stalls"][part]] for figures in taken.values())
        share = statistics.median(ours) / statistics.median(theirs)
        yield f"| {title} | {spread(theirs)} | {spread(ours)} | {share:.2f} |"


def traffic(rounds):
    job = deep(8) | {"ranks": 4, "steps": 15}
    ddp = measure("plain", job)["bytes"]
    job["more"] = ["nodes=4", "gpus=1"]  # on one node, gradients would not touch the network
    yield header("bytes a step over loopback, 4 ranks", "MB", "of hand-written DDP's")
    for title, name, strategy in (
        ("ddp", "gloo", "ddp"),
        ("zero1", "gloo", "zero1"),
        ("hand-written zero1", "plain", "zero1"),
    ):
        sent = measure(name, job | {"strategy": strategy})["bytes"]
        yield f"| {title} | {sent / 1e6:.0f} | {sent / ddp:.2f}x |"


def memory(rounds):
    job = deep(100) | {"ranks": 4, "steps": 5}
    peaks = {name: measure("gloo", job | {"strategy": name})["peak_mb"] for name in ("ddp", "zero1", "fsdp")}
    ideal = 0.75 * 8 * job["model"]["depth"] * 1025 * 1024 / 1e6
    yield header("peak memory per rank, 100M parameters, 4 ranks", "MB", "")
    yield f"| ddp | {peaks['ddp']:.0f} | |"
    saved = (peaks["ddp"] - peaks["zero1"]) / ideal
    yield f"| zero1 | {peaks['zero1']:.0f} | saves {saved:.0%} of the ideal {ideal:.0f} MB |"
    yield f"| fsdp | {peaks['fsdp']:.0f} | {peaks['fsdp'] / peaks['ddp']:.0%} of ddp's |"


def questions(rounds):
    lines = {"import torch": [sys.executable, "-c", "import torch"]}
    lines |= {text: [*RUNNER, *text.split()] for text in ("--help", "--cfg job", "status outputs")}
    lines["status of 1,000 runs"] = [*RUNNER, "status", "many"]
    lines |= {"report of 1,000 runs": [*RUNNER, "report", "many"], "verify": [*RUNNER, "verify"]}
    with scratch() as folder:
        timed([*RUNNER, "device=cpu", "out=outputs/0"], folder)
        config = Path(folder, "outputs/0/config.yaml").read_text()
        for number in range(1000):
            shutil.copytree(
                f"{folder}/outputs/0", f"{folder}/many/{number}", ignore=shutil.ignore_patterns("c*", "model*")
            )
            own = config.replace("lr: 0.003", f"lr: {(1 + number // 5) / 1000}").replace(
                "\nseed: 0", f"\nseed: {number % 5}"
            )
            Path(folder, f"many/{number}/config.yaml").write_text(own)
        taken = [{text: timed(line, folder) for text, line in lines.items()} for _ in range(2 * rounds + 1)]
    yield header("command", "seconds", "of import torch")
    for text in lines:
        share = median(taken, text) / median(taken, "import torch")
        yield f"| {text} | {spread([each[text] for each in taken])} | {share:.2f} |"


def datasets(rounds):
    yield columns("ms a step, small MLP", ["plain"], ["gloo"])
    kinds = {
        "table": "Hugging Face table",
        "batched": "`__getitems__`",
        "python": "cheap Python dataset",
        "jpeg": "JPEG",
    }
    for kind, title in kinds.items():
        for ranks, workers in ((1, 0), (1, 1), (2, 0), (2, 1)):
            job = SMALL | {"ranks": ranks, "steps": 50 if kind == "jpeg" else 250, "kind": kind, "workers": workers}
            yield compare(f"{title}, {ranks} x {workers}", job, rounds, ["plain"], ["gloo"])


def phases(rounds):
    config = "model._target_=recipes.gan data.train._target_=recipes.ring optimizer.lr=1e-3 train.epochs=1 device=cpu"
    for name in ("critic", "generator"):
        config += f" phases.{name}.parameters='{name}.*' phases.{name}.task._target_=recipes.{name}_loss"
    yield header("ms a step of a small GAN", "lightning", "runner, gloo", "ratio")
    for ranks in (1, 2):
        taken = [], []
        lines = [sys.executable, "recipes.py", "gan", str(ranks)], [*RUNNER, *config.split(), f"gpus={ranks}"]
        for times, line in [*zip(taken, lines, strict=True)] * rounds:
            with scratch() as folder:
                timed(line, folder)
                times.append(json.loads(Path(folder, "report.json").read_text()))
        ratio = statistics.median(taken[0]) / statistics.median(taken[1])
        yield f"| {ranks} rank{'s' * (ranks > 1)} | {spread(taken[0])} | {spread(taken[1])} | {ratio:.2f}x |"


def halving(rounds):
    import recipes

    rates, widths, depths = (",".join(map(str, values)) for values in recipes.GRID.values())
    config = f"""-m sweep.halving=3 device=cpu out=run eval.batch_size=1024 eval.every_steps=99999
        optimizer.lr={rates} model._target_=recipes.mlp model.inputs=32 model.outputs=10
        model.width={widths} model.depth={depths}
        data.train._target_=recipes.points +data.train.samples={recipes.GRID_SAMPLES} +data.train.seed=1
        data.val._target_=recipes.points +data.val.samples=1024 +data.val.seed=2"""
    optuna = ["sh", "-c", '"$0" recipes.py optuna $1 0 & "$0" recipes.py optuna $1 1 && wait', sys.executable]
    # Ray listens on every interface and reports its use, so it gets a network of its own.
    ray = 'ip link set lo up && RAY_USAGE_STATS_ENABLED=0 HOME="$PWD" RAY_TMPDIR="$PWD" "$0" recipes.py ray $1'
    rivals = {"Optuna with Lightning": optuna}
    if importlib.util.find_spec("ray"):  # it lags behind new versions of Python
        rivals["Ray Tune's ASHA"] = ["unshare", "--map-root-user", "--net", "sh", "-c", ray, sys.executable]
    yield header("a grid of 27", *rivals, "runner", "ratio")
    for steps in (1350, 13_500):
        seconds, losses = ([[] for _ in range(len(rivals) + 1)] for _ in range(2))
        for _ in range(rounds):
            for number, line in enumerate(rivals.values()):
                with scratch() as folder:
                    seconds[number].append(timed([*line, str(steps)], folder))
                    losses[number].append(json.loads(Path(folder, "report.json").read_text()))
            with scratch() as folder:
                seconds[-1].append(timed([*RUNNER, *config.split(), f"train.steps={steps}"], folder))
                results = [json.loads(file.read_text()) for file in Path(folder).glob("run/*/result.json")]
            losses[-1].append(next(each["metrics"]["val/loss"] for each in results if each["status"] == "completed"))
        *theirs, ours = map(statistics.median, seconds)
        yield f"| {steps:,} steps: seconds | {' | '.join(map(spread, seconds))} | {min(theirs) / ours:.2f}x |"
        yield f"| the winner's validation loss | {' | '.join(map(spread, losses))} | |"


def busy(rounds):
    """The default job, alone and beside a process that spins on each core."""
    environment = {name: value for name, value in os.environ.items() if name != "OMP_NUM_THREADS"}
    yield header("seconds for the default job", "`threads=auto`", "`threads=1`", "ratio")
    for title, count in (("idle machine", 0), ("busy machine", os.cpu_count())):
        spinning = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(count)]
        taken = {"auto": [], "1": []}
        for threads in [*taken] * rounds:
            with scratch() as folder:
                began = time.perf_counter()
                subprocess.run(
                    [*RUNNER, f"threads={threads}"], cwd=folder, env=environment, capture_output=True, check=True
                )
                taken[threads].append(time.perf_counter() - began)
        for process in spinning:
            process.kill()
        ratio = statistics.median(taken["auto"]) / statistics.median(taken["1"])
        yield f"| {title} | {spread(taken['auto'])} | {spread(taken['1'])} | {ratio:.2f} |"


def scale(rounds):
    yield header("CPU ranks", "file operations a second, all ranks", "seconds for the command")
    for nodes, per_node in ((1, 4), (16, 4)):
        job = f"nodes={nodes} gpus={per_node} device=cpu train.steps=60 eval.every_steps=999 out=run"
        with scratch() as folder:
            seconds = timed(
                [*RUNNER, *job.split(), "hooks.count._target_=sources.FileOperations", "hooks.count.last=59"], folder
            )
            operations = sum(float(file.read_text()) for file in Path(folder).glob("operations-*"))
        yield f"| {nodes} x {per_node} | {operations:.0f} | {seconds:.1f} |"


def streams(rounds):
    import pyarrow.parquet

    job = "model._target_=torch.nn.Linear +model.in_features=1 +model.out_features=1 task=regression data.shards=4"
    job += " data.train._target_=sources.stream +data.collate._target_=sources.numbers train.batch_size=1000 device=cpu"
    yield header("seconds to resume a Parquet stream for one step", "after 1,000 samples", "after 1,000,000")
    with scratch() as folder:
        for number in range(4):
            values = [number + row / 300_000 for row in range(300_000)]  # equal rows would hide a lost buffer
            pyarrow.parquet.write_table(pyarrow.table({"value": values}), f"{folder}/{number}.parquet", 1000)
        for title, shuffled in (("in order", False), ("with a shuffle buffer", True)):
            seconds = []
            for steps in (1, 1000):
                out = f"run{shuffled}{steps}"
                timed(
                    [
                        *RUNNER,
                        *job.split(),
                        f"+data.train.shuffled={shuffled}",
                        f"train.steps={steps}",
                        "gpus=2",
                        f"out={out}",
                    ],
                    folder,
                )
                seconds.append(timed([*RUNNER, "resume", out, f"train.steps={steps + 1}", "gpus=1"], folder))
            yield f"| {title} | {seconds[0]:.1f} | {seconds[1]:.1f} |"


def pretrained(rounds):
    """Needs the model gpt2, of 498 MB."""
    from sources import memory_of

    job = "model._target_=sources.gpt2 +model.lora=true data.train._target_=sources.tokens task=language_model"
    job += " strategy=fsdp gpus=4 device=cpu train.steps=2 checkpoint.every_steps=1 out=run"
    yield header("LoRA on gpt2, fsdp, 4 ranks", "peak MB on the node", "MB of a checkpoint", "MB of the adapter")
    for title in ("strategy.meta=false", "strategy.meta=true"):
        with scratch() as folder:
            process, peak = subprocess.Popen([*RUNNER, *job.split(), title], cwd=folder, stdout=subprocess.DEVNULL), 0
            while process.poll() is None:
                peak = max(peak, memory_of(process))
                time.sleep(0.1)
            timed([*RUNNER, "export", "run", "format=hf", "to=adapter"], folder)
            newest = sum(file.stat().st_size for file in max(Path(folder).glob("run/checkpoints/step-*")).iterdir())
            adapter = Path(folder, "adapter/adapter_model.safetensors").stat().st_size
        yield f"| `{title}` | {peak:.0f} | {newest / 1e6:.1f} | {adapter / 1e6:.1f} |"


def growth(rounds):
    yield header("seconds for the command", "sizes", "small", "ten times that")
    for title, (size, *lines) in GROWING.items():
        cells = []
        for n in (size, 10 * size):
            with scratch() as folder:
                for line in lines:
                    words = shlex.split(line.format(n=n, more=n + 1))
                    seconds = timed(words[1:] if words[0] == "!" else [*RUNNER, *words], folder)
            cells.append(f"{seconds:.1f}")
        yield f"| {title} | {size:,}; {10 * size:,} | {' | '.join(cells)} |"


def gpu(rounds):
    import torch

    on_gpu, count = {"device": "cuda", "ranks": 1}, torch.cuda.device_count()
    yield columns("ms a step, 1 GPU", [*RIVALS, "expert"], ["nccl"])
    for title, job in {"small MLP": SMALL, "small GPT": GPT | {"steps": 300}}.items():
        yield compare(title, job | on_gpu, rounds, RIVALS, ["nccl"], ["expert"])
    yield columns("ms a step, 1 GPU", ["expert"], ["nccl"])
    for compiled in (False, True):
        job = LARGE_GPT | on_gpu | {"compile": compiled, "rate": 1e-4}
        yield compare(f"124M GPT{', compiled' * compiled}", job, rounds, ["expert"], ["nccl"])
    if count > 1:
        one, many = (measure("nccl", LARGE_GPT | on_gpu | {"ranks": n, "batch": 8 * n})["step_ms"] for n in (1, count))
        yield f"\nScaling efficiency on {count} GPUs, 8 samples each: {one / many:.0%}"


ON_CPUS = [steps, single, sharded, commands, checkpoints, traffic, memory, questions, growth]
ON_CPUS += [datasets, streams, pretrained, phases, halving, busy, scale]
SECTIONS = {section.__name__: section for section in [*ON_CPUS, gpu]}
