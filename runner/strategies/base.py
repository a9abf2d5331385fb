"""What training needs of a strategy, and how one process does it."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, lru_cache
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from runner.distributed import collectives
from runner.distributed.context import Context

LARGE_MODEL = 25_000_000  # parameters, from which memory counts for more than speed
FINGERPRINTED_AT_ONCE = 1 << 22  # numbers
WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
Number = float | Tensor  # on a GPU it stays a tensor, since reading it would wait for the device
Parameters = dict[str, nn.Parameter]  # a phase's, by name: the same dict in every step
Task = Callable[[nn.Module, Any], Any]
# What an optimizer must see to update one number: only that, its whole tensor, or all tensors.
Reach = Literal["element", "tensor", "all"]


class Partition:
    """The tensors that this rank's optimizer updates. By default they are the parameters themselves."""

    exclusive = False  # whether no other rank has their optimizer state

    def __init__(self, tensors: Parameters) -> None:
        self.tensors = tensors

    def before_update(self) -> None:
        """Give them the model's values and gradients."""

    def after_update(self) -> None:
        """Give the model their values."""

    def for_checkpoint(self, name: str, state: Any) -> Any:
        """A value of the optimizer's state, as a DTensor if it is a shard."""
        return state


class Strategy:
    """Spreads `model`, which keeps its own parameter names, over the ranks. All ranks call each method in one order.

    A phase's step is `forward` and `backward` for each micro-batch, `reduce_gradients`, and the optimizer's update.
    """

    def __init__(self, model: nn.Module, context: Context) -> None:
        self.model, self.context = model.to(context.device), context

    def forward(self, task: Task, batch: Any) -> Any:
        return task(self.model, batch)

    def backward(self, loss: Tensor, weight: Number, parameters: Parameters, last: bool) -> None:
        """Add `weight` times the loss's gradient. `last` says that this is the batch's last micro-batch."""
        if isinstance(weight, Tensor) or weight:
            (loss if isinstance(weight, float) and weight == 1 else loss * weight).backward()
        elif self.context.collectives_in_backward:
            Mute.apply(loss).backward()

    def reduce_gradients(self, parameters: Parameters, count: Number) -> Number:
        """Sum the gradients and `count` over the ranks. A gradient that no rank has stays None."""
        return count

    def gradients(self, parameters: Parameters) -> list[Tensor]:
        """This rank's parts of the summed gradients, as plain tensors."""
        return [parameter.grad for parameter in parameters.values() if parameter.grad is not None]

    def grad_norm(self, parameters: Parameters) -> Tensor:
        """The norm of the whole gradient, the same on all ranks."""
        return norm(self.gradients(parameters), self.context.device)

    def partition(self, parameters: Parameters, reach: Callable[[], Reach]) -> Partition:
        """Called once for each optimizer, before the first step."""
        return Partition(parameters)

    @contextmanager
    def unsharded(self, on_host: bool = False) -> Iterator[None]:
        """Meanwhile the model has whole, plain tensors, and changes to them are kept.

        With `on_host`, it is enough that rank 0 can call the model by itself.
        """
        yield

    def reshard(self) -> None:
        """Called after forward passes that had no backward pass."""

    def replicas(self) -> dict[str, tuple[int, Tensor]]:
        """This rank's part of each parameter, with a number that is equal among ranks that should agree on it."""
        return {name: (0, parameter) for name, parameter in self.model.named_parameters()}


class Mute(torch.autograd.Function):
    """A loss that sends no gradient back. Times zero would not do: the gradient of a mean of nothing may be NaN."""

    @staticmethod
    def forward(ctx: Any, loss: Tensor) -> Tensor:
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> None:  # type: ignore[override]
        return None


def local(tensor: Tensor) -> Tensor:
    """This rank's part of a tensor that may be sharded, outside autograd."""
    with torch.no_grad():
        return (tensor.to_local() if isinstance(tensor, DTensor) else tensor).detach()


def whole(tensor: Tensor) -> Tensor:
    """Every rank must call this. DTensor's `full_tensor` needs collectives that not all backends have."""
    if not isinstance(tensor, DTensor):
        return tensor.detach()
    group, own = tensor.device_mesh.get_group(tensor.device_mesh.ndim - 1), local(tensor)
    parts = own.new_empty(group.size(), -(-len(tensor) // group.size()), *tensor.shape[1:])
    parts[group.rank(), : len(own)] = own
    collectives.all_gather(parts.view(-1), parts[group.rank()].view(-1), group)
    return parts.flatten(0, 1)[: len(tensor)]


def rows(tensor: Tensor) -> Any:
    """The index of this rank's part in the whole tensor."""
    if not isinstance(tensor, DTensor):
        return ...
    mesh = tensor.device_mesh
    each = -(-len(tensor) // mesh.size(mesh.ndim - 1))
    start = min(len(tensor), each * mesh.get_local_rank(mesh.ndim - 1))
    return slice(start, start + len(local(tensor)))


def norm(tensors: list[Tensor], device: torch.device) -> Tensor:
    dense = [tensor.coalesce().values() if tensor.is_sparse else tensor for tensor in tensors if tensor.numel()]
    return nn.utils.get_total_norm(dense).double() if dense else torch.zeros((), dtype=torch.float64, device=device)


def bit_sum(tensor: Tensor) -> Tensor:
    """Quick, and equal for equal tensors. It does not see numbers change places."""
    words = _words(tensor)
    return words.sum(dtype=words.dtype).long()


def fingerprints(tensors: Iterable[Tensor]) -> list[int]:
    """For each tensor, a sum of its bits weighted by their places. Those of its shards add up to it, in any order."""
    # One buffer for all: large temporaries between small results would fragment the heap by more than the model's size.
    buffer_of = cache(lambda size, device: torch.empty(size, dtype=torch.int64, device=device))
    prints = []
    for tensor in tensors:
        own, first_row = _words(local(tensor)), getattr(rows(tensor), "start", 0)
        matrix = own.reshape(len(own) if tensor.ndim else 1, own.shape[1:].numel() if tensor.ndim else -1)
        of_columns = _odd_numbers(2**40, matrix.shape[1], own.device)
        buffer = buffer_of(max(FINGERPRINTED_AT_ONCE, len(of_columns)), own.device)
        parts = matrix.split(len(buffer) // max(1, len(of_columns)))
        sums = [buffer[: part.numel()].view_as(part).copy_(part).mul_(of_columns).sum(1) for part in parts]
        prints.append((torch.cat(sums) * _odd_numbers(first_row, len(matrix), own.device)).sum())
    return numbers(prints)


@lru_cache(64)
def _odd_numbers(start: int, count: int, device: torch.device) -> Tensor:
    mixed = torch.arange(start + 1, start + 1 + count, device=device) * 0x2545F4914F6CDD1D
    return (mixed ^ (mixed // 2**29)) * 0x369DEA0F31A53F86 + 1


def numbers(scalars: Sequence[Tensor]) -> list[int]:
    """With one wait for the device."""
    return torch.stack([each.to(scalars[0].device) for each in scalars]).tolist() if scalars else []


def _words(tensor: Tensor) -> Tensor:
    dense = tensor.detach().to_dense().resolve_conj().resolve_neg()
    real = torch.view_as_real(dense) if dense.is_complex() else dense
    return real.view(WORDS[real.element_size()])


def versions(tensors: Iterable[Tensor]) -> list[int]:
    """Each grows with every write in place. PyTorch has no public name for it."""
    return [tensor._version for tensor in tensors]


def share_out(sizes: dict[str, int], loads: list[int]) -> dict[str, int]:
    """An owner for each name, the largest first, so that `loads` grow evenly."""
    owners = {}
    for name in sorted(sizes, key=lambda name: -sizes[name]):
        owners[name] = loads.index(min(loads))
        loads[owners[name]] += sizes[name]
    return owners
