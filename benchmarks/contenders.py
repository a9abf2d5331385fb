"""Starting one contender on one job, in a scratch folder, and reading what the probe saw."""

import importlib.util
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

HERE = Path(__file__).resolve().parent
ZOO = Path(importlib.util.find_spec("runner").origin).parent / "zoo"
RUNNER = [sys.executable, "-m", "runner"]
RIVALS = [name for name in ("lightning", "accelerate") if importlib.util.find_spec(name)] + ["plain"]
DEFAULTS = {"ranks": 2, "strategy": "ddp", "device": "cpu", "compile": False, "workers": 0, "rate": 1e-3}


def overrides(job, backend):
    task = "language_model" if "context" in job["model"] else "classification"
    return [
        *("model=probed", "data=probed", f"task={task}", f"strategy={job['strategy']}", f"backend={backend}"),
        *(
            f"gpus={job['ranks']}",
            f"device={job['device']}",
            f"compile={job['compile']}",
            f"optimizer.lr={job['rate']}",
        ),
        *(f"train.batch_size={job['batch']}", f"train.steps={job['steps']}", f"train.workers={job['workers']}"),
        *([f"checkpoint.every_steps={job['save_every']}"] if "save_every" in job else []),
        *([f"log.every_steps={job['steps'] // 5}"] if job["steps"] < 250 and not job.get("whole") else []),
        *(["task._target_=workloads.by_column"] if job.get("kind") == "table" else []),
        "out=run",
    ]


def command(name, job):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    start = [*torchrun, f"--nproc-per-node={job['ranks']}"] if job["ranks"] > 1 else [sys.executable]
    if name in ("gloo", "mpi", "nccl"):
        return [*RUNNER, *overrides(job, name), *job.get("more", [])]
    if name == "lightning":  # it starts its own ranks
        return [sys.executable, "with_lightning.py"]
    return [*start, "with_accelerate.py"] if name == "accelerate" else [*start, "with_torchrun.py", name]


def scratch():
    folder = tempfile.TemporaryDirectory(prefix="benchmark-")
    for file in HERE.glob("[wrs]*.py"):
        shutil.copy(file, folder.name)
    for group, text in {
        "model/probed": "_target_: workloads.model",
        "data/probed": "train: {_target_: workloads.data}",
    }.items():
        Path(folder.name, "conf", group).parent.mkdir(parents=True)
        Path(folder.name, "conf", f"{group}.yaml").write_text(text)
    return folder


def timed(line, folder, job=None):
    """The seconds that the whole command takes."""
    environment = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "BENCHMARK_ZOO": str(ZOO)}
    environment |= {"BENCHMARK_JOB": json.dumps(job), "BENCHMARK_REPORT": os.path.join(folder, "report.json")}
    began = time.perf_counter()
    done = subprocess.run(line, cwd=folder, env=environment, capture_output=True, text=True, timeout=900)
    if done.returncode:
        sys.exit(f"{' '.join(line)} failed:\n{done.stdout[-2000:]}{done.stderr[-4000:]}")
    return time.perf_counter() - began


def measure(name, job):
    job = DEFAULTS | job
    with scratch() as folder:
        seconds = timed(command(name, job), folder, job)
        figures = json.loads(Path(folder, "report.json").read_text()) | {"seconds": seconds}
        if (log := Path(folder, "run/metrics.jsonl")).exists():
            last = [line for line in map(json.loads, log.read_text().splitlines()) if "train/loss" in line][-1]
            figures |= {"loss": last["train/loss"], "peak_mb": last["peak_memory_mb"]}
    return figures
