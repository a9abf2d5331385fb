"""Going between shards and whole tensors under fsdp: for optimizers, for hooks, and over the network."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from runner.data import trees
from runner.distributed import collectives
from runner.distributed.context import Context
from runner.strategies.base import Parameters, Partition, local, rows, share_out, whole


def with_attributes(copy: nn.Parameter, original: Tensor) -> nn.Parameter:
    """Those that the user has set on a parameter, such as a flag for the optimizer."""
    vars(copy).update(getattr(original, "users_attributes", {} if isinstance(original, DTensor) else vars(original)))
    return copy


class Shards(Partition):
    """The optimizer sees each rank's rows as plain tensors. It is faster so, and need not know of DTensor."""

    def __init__(self, parameters: Parameters) -> None:
        self.sharded = {name: each for name, each in parameters.items() if isinstance(each, DTensor)}
        super().__init__(
            parameters | {name: with_attributes(nn.Parameter(local(each)), each) for name, each in self.sharded.items()}
        )

    def before_update(self) -> None:
        for name, parameter in self.sharded.items():
            self.tensors[name].grad = None if parameter.grad is None else local(parameter.grad)

    def after_update(self) -> None:
        for name, parameter in self.sharded.items():
            own, shard = self.tensors[name], local(parameter)
            own.grad = None
            if own.data_ptr() != shard.data_ptr():  # the optimizer has set `.data`
                own.data = shard.copy_(own.detach())

    def for_checkpoint(self, name: str, state: Any) -> Any:
        like = self.sharded.get(name)
        if like is None or not isinstance(state, Tensor) or state.shape != self.tensors[name].shape:
            return state
        return DTensor.from_local(state, like.device_mesh, like.placements, shape=like.shape, stride=like.stride())


class WholeCopies(Partition):
    """For an optimizer that looks across rows: each tensor is whole on an owner or, without `loads`, on all ranks."""

    def __init__(self, parameters: Parameters, context: Context, loads: list[int] | None) -> None:
        self.parameters, self.context, self.exclusive = parameters, context, loads is not None
        sizes = {name: each.numel() for name, each in parameters.items()}
        self.owners = dict.fromkeys(sizes, context.rank) if loads is None else share_out(sizes, loads)
        wholes = ((name, whole(each)) for name, each in parameters.items())
        super().__init__(
            {
                name: with_attributes(nn.Parameter(each.clone()), parameters[name])
                for name, each in wholes
                if self.owners[name] == context.rank
            }
        )

    @torch.no_grad()
    def before_update(self) -> None:
        with self.context.stopwatch:
            for name, parameter in self.parameters.items():
                values, gradient = whole(parameter), None if parameter.grad is None else whole(parameter.grad)
                if name in self.tensors:
                    self.tensors[name].copy_(values).grad = gradient

    @torch.no_grad()
    def after_update(self) -> None:
        with self.context.stopwatch:
            for name, parameter in self.parameters.items():
                own = self.tensors.get(name)
                values = local(parameter).new_empty(parameter.shape) if own is None else own.detach().contiguous()
                if self.exclusive:
                    dist.broadcast(values, self.owners[name])
                local(parameter).copy_(values[rows(parameter)])
                if self.exclusive and own is not None:
                    own.grad = None


@contextmanager
def on_host(model: nn.Module, context: Context) -> Iterator[None]:
    """Meanwhile rank 0's model has whole copies on the CPU, for reading."""
    copies = {}
    for tensor in (*model.parameters(), *model.buffers()):
        values = whole(tensor)
        if context.rank == 0:
            copy = values.to("cpu", copy=True)
            copies[tensor] = nn.Parameter(copy, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else copy
    with _replaced(model, copies):
        yield


@contextmanager
def gathered(model: nn.Module, wholes: dict[Tensor, Tensor]) -> Iterator[None]:
    """Meanwhile the model has whole tensors in the place of its shards, which then take over any change.

    They are the same objects each time, since a hook may remember them. In between `wholes` has them, empty.
    """
    shards: list[Tensor] = [each for each in model.parameters() if isinstance(each, DTensor)]
    for shard in shards:
        values = whole(shard)
        wholes.setdefault(shard, with_attributes(nn.Parameter(values, shard.requires_grad), shard)).data = values
        wholes[shard].grad = None if shard.grad is None else whole(shard.grad)
    with _replaced(model, wholes) as places:
        yield
        for module, name, shard in places:
            changed = getattr(module, name)
            local(shard).copy_(changed.detach()[rows(shard)])
            shard.requires_grad_(changed.requires_grad)
            if changed.grad is None:
                shard.grad = None
            elif shard.grad is not None:
                local(shard.grad).copy_(changed.grad[rows(shard)])
    for each in wholes.values():
        each.grad, each.data = None, each.new_empty(0)


@contextmanager
def _replaced(model: nn.Module, others: dict[Tensor, Tensor]) -> Iterator[list[tuple[nn.Module, str, Tensor]]]:
    places = [
        (module, name, tensor)
        for module in model.modules()
        for named in (module.named_parameters, module.named_buffers)
        for name, tensor in named(recurse=False, remove_duplicate=False)
        if tensor in others
    ]
    for module, name, tensor in places:
        setattr(module, name, others[tensor])
    try:
        yield places
    finally:
        for module, name, tensor in places:
            setattr(module, name, tensor)


@torch.no_grad()
def materialise(parameters: list[nn.Parameter], context: Context) -> None:
    """Give parameters on the meta device memory, and rank 0's values if it has any. Every rank must call this."""
    real = context.all_gather_object([not parameter.is_meta for parameter in parameters])
    for parameter, *on_ranks in zip(parameters, *real, strict=True):
        values = (
            torch.zeros_like(parameter, device=context.device) if parameter.is_meta else parameter.to(context.device)
        )
        if on_ranks[0] and not all(on_ranks):  # writing into weights that are mapped from a file would copy them
            context.broadcast([values])
        if values is not parameter:  # it stays the same object, so that tied weights stay tied
            torch.utils.swap_tensors(parameter, nn.Parameter(values, parameter.requires_grad))


class Timed:
    """One of FSDP's two collectives."""

    def __init__(self, collective: Callable[..., Any], context: Context) -> None:
        self.collective, self.stopwatch = collective, context.stopwatch

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(*size, dtype=dtype, device=device)

    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, **options: Any) -> Any:
        with self.stopwatch:
            return self.collective(output_tensor, input_tensor, **options)


def configure(unit: Any, context: Context) -> None:
    """Sums, not averages; of every parameter, used or not; and timed."""
    unit.set_gradient_divide_factor(1.0)
    unit.set_force_sum_reduction_for_comms(True)
    unit.set_custom_all_gather(Timed(collectives.all_gather, context))
    unit.set_custom_reduce_scatter(Timed(collectives.reduce_scatter, context))
    if hasattr(unit, "set_reduce_scatter_unused_params"):
        unit.set_reduce_scatter_unused_params(True, recurse=False)


def send_unused_too(unit: nn.Module, gathered: list[nn.Parameter]) -> None:
    """For torch before 2.13, which leaves out what a rank did not use: start every gradient from zeros."""

    def fill(_: object) -> None:
        for parameter in gathered:
            if parameter.requires_grad and parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)

    def after_forward(unit: nn.Module, inputs: object, output: Any) -> None:
        if tensors := [tensor for tensor in trees.tensors(output) if tensor.requires_grad]:
            torch.autograd.graph.register_multi_grad_hook(tensors, fill, mode="any")

    if not hasattr(unit, "set_reduce_scatter_unused_params"):
        unit.register_forward_hook(torch.compiler.disable(after_forward), prepend=True)
