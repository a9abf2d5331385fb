"""An MPI backend for PyTorch's stock wheels, which are built without one. All but a broadcast block until done."""

import ctypes
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from runner.distributed.rendezvous import FOREVER
from runner.distributed.resolvers import Rank
from runner.errors import INSTALL_MPI, Failure

NAME = "mpi4py"
MOST_ITEMS = 2**30  # counts are C ints before MPI 4
# Sums go in pieces. For a whole bucket MPI maps a fresh buffer as large, and takes three times as long.
SUM_ITEMS = 2**19
CUDA_SWITCHES = ("OMPI_MCA_opal_cuda_support", "MPIR_CVAR_ENABLE_GPU")
OPERATIONS = {"SUM": "SUM", "AVG": "SUM", "PRODUCT": "PROD", "MIN": "MIN", "MAX": "MAX"}


def initialise(store: dist.Store, place: Rank, device: torch.device) -> str:
    """Make MPI the default backend. Returns a note on how GPU tensors travel."""
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        raise Failure(f"backend=mpi cannot load MPI: {str(error).splitlines()[0]}. {INSTALL_MPI}") from None
    _check_size(MPI.COMM_WORLD.size, place)
    direct = device.type == "cuda" and _cuda_aware()

    def create(options: Any, _: object) -> Group:
        members = options.global_ranks_in_group or list(range(place.size))
        return Group(MPI, MPI.COMM_WORLD.Create_group(MPI.COMM_WORLD.group.Incl(members)), options.group_id, direct)

    dist.Backend.register_backend(NAME, create, extended_api=True, devices=["cpu", "cuda"])
    dist.init_process_group(NAME, store=store, rank=place.rank, world_size=place.size, timeout=FOREVER)
    if device.type == "cpu":
        return ""
    return "mpi: CUDA-aware, GPU tensors are sent directly" if direct else "mpi: GPU tensors go through host memory"


def _cuda_aware() -> bool:
    # The query below may tell only how the library was built.
    if any(os.environ.get(name, "").lower() in ("0", "false") for name in CUDA_SWITCHES):
        return False
    for library in (None, "libmpi.so.40", "libmpi.so.12"):
        try:
            return bool(ctypes.CDLL(library, mode=os.RTLD_NOLOAD).MPIX_Query_cuda_support())
        except (OSError, AttributeError):
            continue
    return False


def _check_size(size: int, place: Rank) -> None:
    if size != place.size:
        advice = (
            "Try cluster.mpi=pmi2 or pmix, or srun --mpi=...; `srun --mpi=list` shows the choices."
            if place.launcher == "srun"
            else "Start the ranks with the mpiexec of the MPI library that mpi4py loads."
        )
        raise Failure(f"{place.size} ranks were started, but MPI sees {size}. {advice}")


class Done(dist.Work):
    def __init__(self, result: Any) -> None:
        super().__init__()
        self.value = result

    def wait(self, timeout: Any = None) -> bool:
        return True

    def is_completed(self) -> bool:
        return True

    def get_future(self) -> torch.futures.Future[Any]:
        self.wait()
        future: torch.futures.Future[Any] = torch.futures.Future()
        future.set_result(self.value)
        return future


class Pending(Done):
    def __init__(self, result: Any, request: Any) -> None:
        super().__init__(result)
        self.request = request

    def wait(self, timeout: Any = None) -> bool:
        self.request.Wait()
        return True

    def is_completed(self) -> bool:
        return bool(self.request.Test())


class Group(dist.ProcessGroup):
    def __init__(self, mpi: Any, communicator: Any, name: str, direct: bool) -> None:
        super().__init__(communicator.rank, communicator.size)  # type: ignore[call-arg]
        self.mpi, self.communicator, self.label, self.direct = mpi, communicator, name, direct

    def getBackendName(self) -> str:
        return NAME

    def getGroupName(self) -> str:
        return self.label

    @property
    def group_name(self) -> Any:
        return self.label

    def allreduce(self, tensors: Any, opts: Any = None) -> Done:  # type: ignore[override]
        for tensor in tensors:
            self._reduce(tensor, opts, partial(self.communicator.Allreduce, self.mpi.IN_PLACE))
        return Done(tensors)

    def reduce(self, tensors: Any, opts: Any) -> Done:  # type: ignore[override]
        root = opts.rootRank

        def to_root(part: Any, op: Any) -> None:
            buffers = (self.mpi.IN_PLACE, part) if root == self.rank() else (part, None)
            self.communicator.Reduce(*buffers, op, root)

        self._reduce(tensors[0], opts, to_root)
        return Done(tensors)

    def broadcast(self, tensors: Any, opts: Any) -> Done:  # type: ignore[override]
        (tensor,) = tensors
        with self._flat(tensor) as flat:
            if tensor.is_cpu and tensor.nbytes <= MOST_ITEMS:  # ZeRO starts one for each owner, and they overlap
                work = Pending(tensors, self.communicator.Ibcast(flat.view(torch.uint8).numpy(), opts.rootRank))
                if not tensor.is_contiguous():  # `flat` is a copy, and is written back below
                    work.wait()
                return work
            for part in flat.view(torch.uint8).split(MOST_ITEMS):
                self.communicator.Bcast(self._buffer(part), opts.rootRank)
        return Done(tensors)

    def all_gather_single(self, output: Tensor, tensor: Tensor, opts: Any = None) -> Done:  # type: ignore[override]
        with self._flat(output) as whole:
            whole.view(self.size(), -1)[self.rank()].copy_(tensor.detach().reshape(-1))
            words = whole.view(torch.int32 if whole.element_size() >= 4 else torch.uint8)
            self.communicator.Allgather(self.mpi.IN_PLACE, self._buffer(words))
        return Done(output)

    def allgather(self, outputs: Any, tensors: Any, opts: Any = None) -> Done:  # type: ignore[override]
        whole = tensors[0].new_empty(self.size(), *tensors[0].shape)
        self.all_gather_single(whole, tensors[0])
        for output, part in zip(outputs[0], whole, strict=True):
            output.detach().copy_(part)
        return Done(outputs[0])

    def gather(self, outputs: Any, tensors: Any, opts: Any) -> Done:  # type: ignore[override]
        whole = tensors[0].new_empty(self.size() if outputs else 0, *tensors[0].shape)
        with self._flat(tensors[0]) as own, self._flat(whole) as flat:
            self.communicator.Gather(*(self._buffer(each.view(torch.uint8)) for each in (own, flat)), opts.rootRank)
        for output, part in zip(outputs[0] if outputs else [], whole, strict=True):
            output.detach().copy_(part)
        return Done(outputs)

    def reduce_scatter_single(self, output: Tensor, tensor: Tensor, opts: Any = None) -> Done:  # type: ignore[override]
        name = _operation(opts)
        op = getattr(self.mpi, OPERATIONS[name])
        with self._flat(output, summable=True) as flat:
            whole, own = _real(tensor.detach().reshape(-1).to(flat.device, flat.dtype)), _real(flat)
            if len(own) <= SUM_ITEMS or not own.is_cpu:
                self.communicator.Reduce_scatter_block(self._buffer(whole), self._buffer(own), op)
            else:
                for root, share in enumerate(whole.view(self.size(), -1)):
                    for sent, received in zip(share.split(SUM_ITEMS), own.split(SUM_ITEMS), strict=True):
                        self.communicator.Reduce(sent.numpy(), received.numpy(), op, root)
            if name == "AVG":
                flat /= self.size()
        return Done(output)

    def barrier(self, opts: Any = None) -> Done:  # type: ignore[override]
        self.communicator.Barrier()
        return Done([])

    def allgather_into_tensor_coalesced(self, outputs: Any, tensors: Any, opts: Any = None) -> Done:
        return Done([self.all_gather_single(*pair).value for pair in zip(outputs, tensors, strict=True)])

    def reduce_scatter_tensor_coalesced(self, outputs: Any, tensors: Any, opts: Any = None) -> Done:
        return Done([self.reduce_scatter_single(*pair, opts).value for pair in zip(outputs, tensors, strict=True)])

    allreduce_coalesced = allreduce  # type: ignore[assignment]
    # Their names before torch 2.13.
    _allgather_base = all_gather_single  # type: ignore[assignment]
    _reduce_scatter_base = reduce_scatter_single  # type: ignore[assignment]

    def _reduce(self, tensor: Tensor, opts: Any, call: Callable[[Any, Any], None]) -> None:
        op = _operation(opts)
        plain = tensor.is_cpu and tensor.dtype == torch.float32 and tensor.is_contiguous()
        if plain and op == "SUM" and tensor.numel() <= SUM_ITEMS:  # a small model's whole step
            return call(tensor.detach().numpy(), self.mpi.SUM)
        with self._flat(tensor, summable=True) as flat:
            for part in _real(flat).split(SUM_ITEMS if flat.is_cpu else MOST_ITEMS):
                call(self._buffer(part), getattr(self.mpi, OPERATIONS[op]))
            if op == "AVG":
                flat /= self.size()

    @contextmanager
    def _flat(self, tensor: Tensor, summable: bool = False) -> Iterator[Tensor]:
        """`tensor` as one row in memory that MPI can read. If that is a copy, it is written back."""
        tensor = tensor.detach()
        staged = tensor if self.direct else tensor.cpu()
        if summable and tensor.dtype in (torch.float16, torch.bfloat16):  # MPI has no 16-bit floats
            staged = staged.float()
        staged = staged.contiguous()
        yield staged.view(-1)
        if staged is not tensor:
            tensor.copy_(staged)

    def _buffer(self, tensor: Tensor) -> Any:
        if tensor.is_cpu:
            return tensor.numpy()
        torch.accelerator.current_stream().synchronize()  # MPI knows nothing of streams
        return tensor


def _real(flat: Tensor) -> Tensor:
    return torch.view_as_real(flat).view(-1) if flat.is_complex() else flat


def _operation(opts: Any) -> str:
    name = "SUM" if opts is None else opts.reduceOp.op.name
    if name not in OPERATIONS:
        raise Failure(f"backend=mpi has no reduction {name}. Use backend=gloo or backend=nccl.")
    return name
