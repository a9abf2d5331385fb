"""The hardware of one attempt, with nothing left to `auto`."""

import math
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from runner.config.schema import Config
from runner.runs.folder import Run


@dataclass(frozen=True)
class Topology:
    nodes: int
    size: int  # ranks over all nodes
    device: str  # cpu or cuda
    backend: str
    threads: int | None = None  # per rank; None leaves it to each rank's share of its node
    gpu_of_rank: list[int] | None = None  # by local rank, among the visible devices
    private: str | None = None  # a folder for this user alone, if all ranks are on the launcher's machine
    restartable: bool = True  # whether the supervisor can start fresh ranks

    @classmethod
    def of(cls, run: Run) -> "Topology":
        """That of the run's present attempt."""
        return cls(**run.attempt.read("topology"))

    def describe(self, config: Config) -> str:
        unit = "GPU" if self.device == "cuda" else "CPU rank"
        nodes = f" on {self.nodes} nodes" if self.nodes > 1 else ""
        hardware = f"{self.size} {unit}{'s' if self.size > 1 else ''}{nodes}"
        model, data = short_name(config.model), short_name(config.data.train)
        return (
            f"{model} on {data}: {short_name(config.strategy).lower()}, {hardware}, {self.backend}, {config.precision}"
        )


def short_name(node: Any) -> str:
    return str(node["_target_"] if isinstance(node, dict) else node).rpartition(".")[2]


def topology_for(config: Config, nodes: int, size: int, device: str) -> Topology:
    backend = config.backend if config.backend != "auto" else "nccl" if device == "cuda" else "gloo"
    return Topology(nodes, size, device, backend, None if config.threads == "auto" else config.threads)


def has_gpu_driver() -> bool:
    """A quick look that needs no torch: NVIDIA, AMD, or WSL."""
    return any(map(os.path.exists, ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg")))


def threads_from_environment() -> int | None:
    given = os.environ.get("OMP_NUM_THREADS", "")
    return max(1, int(given)) if given.isdigit() else None


def cores() -> int:
    """The cores that this process may use. A container's quota counts."""
    count, quota = len(os.sched_getaffinity(0)), Path("/sys/fs/cgroup/cpu.max")
    limit, period = quota.read_text().split() if quota.exists() else ("max", "1")
    return count if limit == "max" else min(count, math.ceil(int(limit) / int(period)))
