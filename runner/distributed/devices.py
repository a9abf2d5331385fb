"""A rank's share of the machine: its device, threads and host memory. All that is particular to CUDA is here."""

import ctypes
import os
import resource
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Any

import torch
from torch import Tensor

from runner.config.schema import Config
from runner.distributed.resolvers import Rank
from runner.errors import Failure
from runner.runs.topology import Topology, cores, threads_from_environment

HALF = {"bf16": torch.bfloat16, "fp16": torch.float16}  # by `precision`
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3


def take(config: Config, topology: Topology, place: Rank) -> torch.device:
    share = min(cores() // place.local_size, int(os.environ.get("SLURM_CPUS_PER_TASK", cores())) - config.train.workers)
    torch.set_num_threads(topology.threads or threads_from_environment() or max(1, share))
    # Gloo's network thread spins on a lock that the thread it has just preempted holds. As a batch process,
    # whose new threads inherit the policy, it preempts nobody: a small all-reduce takes a fifth of the time.
    with suppress(OSError):  # some sandboxes do not allow it
        if place.size > 1:
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    if config.deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)
    if topology.device == "cpu":
        return torch.device("cpu")
    torch.accelerator.set_device_index(index := gpu_index(topology, place, torch.accelerator.device_count()))
    device = torch.device(getattr(torch.accelerator.current_accelerator(), "type", "cuda"), index)
    if device.type == "cuda":
        if config.precision == "bf16" and not torch.cuda.is_bf16_supported(including_emulation=False):
            raise Failure(f"precision=bf16: the {torch.cuda.get_device_name(device)} has no bf16. Use precision=fp16.")
        if config.precision == "tf32":
            torch.set_float32_matmul_precision("high")
        torch.backends.cudnn.benchmark |= config.cudnn_benchmark
    return device


def gpu_index(topology: Topology, place: Rank, visible: int) -> int:
    if visible == 1 and place.launcher == "srun":  # --gpus-per-task may show each task its own device alone
        return 0
    index = topology.gpu_of_rank[place.local_rank] if topology.gpu_of_rank else place.local_rank
    if index >= visible:
        raise Failure(
            f"local rank {place.local_rank} needs GPU {index}, but torch {torch.__version__} finds {visible}. "
            "To run on the CPU, add device=cpu."
        )
    return index


def describe(device: torch.device) -> tuple[str, dict[str, str]]:
    """Its name, and the versions of its libraries."""
    if device.type != "cuda":
        return str(device), {}
    nccl = ".".join(map(str, torch.cuda.nccl.version()))
    return f"{device} {torch.cuda.get_device_name(device)}", {"cuda": str(torch.version.cuda), "nccl": nccl}


def generators(device: torch.device) -> list[torch.Generator]:
    """Those that random operations on the host and on `device` draw from."""
    return [torch.default_generator, *([torch.cuda.default_generators[device.index]] if device.type == "cuda" else [])]


def can_pin(device: torch.device) -> bool:
    return device.type == "cuda"


def pinned(tensor: Tensor) -> Tensor:
    if not tensor.is_cpu or tensor.layout != torch.strided:
        return tensor
    return (tensor.contiguous() if 0 in tensor.stride() else tensor).pin_memory()  # an expanded one cannot be written


@cache
def uploader(device: torch.device) -> Callable[[Tensor], Tensor]:
    """Copies a tensor to `device` without waiting, and beside the kernels that are queued there."""
    if device.type != "cuda":
        return lambda tensor: tensor.to(device, non_blocking=True)
    side = torch.cuda.Stream(device)

    def upload(tensor: Tensor) -> Tensor:
        if not tensor.is_cpu or tensor.layout != torch.strided:
            return tensor.to(device)
        with torch.cuda.stream(side):
            copy = pinned(tensor).to(device, non_blocking=True)
        main = torch.cuda.current_stream(device)
        main.wait_stream(side)
        copy.record_stream(main)
        return copy

    return upload


def marker(device: torch.device) -> Callable[[], None]:
    """A function, for any thread, that waits for the work which is queued on `device` now."""
    if device.type != "cuda":
        return lambda: None
    event = torch.cuda.Event()
    event.record()
    return event.synchronize


def peak_memory_mb(device: torch.device) -> float:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device) / 1e6
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6


def keep_freed_host_memory(keep: bool) -> None:
    """Kept, it need not be faulted in again for the next step. Given back at once, it cannot fragment the heap."""
    libc = ctypes.CDLL(None)
    libc.mallopt(M_MMAP_THRESHOLD, 32 << 20 if keep else 1 << 20)
    if keep:
        libc.mallopt(M_TRIM_THRESHOLD, 256 << 20)


class Stopwatch:
    """A context manager that adds up its time. On a GPU it times the stream, and makes the host wait for nothing."""

    def __init__(self, device: torch.device) -> None:
        self.on_gpu = device.type == "cuda"
        self.events: list[Any] = []
        self.seconds = 0.0

    def __enter__(self) -> None:
        self._mark(-1)

    def __exit__(self, *error: object) -> None:
        self._mark(+1)

    def take(self) -> float:
        """The seconds since the last call. On a GPU this waits for the stream."""
        for start, end in zip(self.events[::2], self.events[1::2], strict=True):
            end.synchronize()
            self.seconds += start.elapsed_time(end) / 1000
        seconds, self.seconds, self.events = self.seconds, 0.0, []
        return seconds

    def _mark(self, sign: int) -> None:
        if self.on_gpu:
            self.events.append(torch.cuda.Event(enable_timing=True))
            self.events[-1].record()
        else:
            self.seconds += sign * time.perf_counter()
