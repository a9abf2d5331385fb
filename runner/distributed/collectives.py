"""The two collectives between flat tensors and their shards. On gloo, its own take twice as long as these."""

from typing import Any

import torch.distributed as dist
from torch import Tensor

# torch 2.13 renamed these.
_all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
_reduce_scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor


def all_gather(output: Tensor, own: Tensor, group: Any, async_op: bool = False) -> Any:
    """`own` may be this rank's part of `output` already."""
    if dist.get_backend() != "gloo":
        return _all_gather(output, own, group=group, async_op=async_op)
    parts = output.view(group.size(), len(own))
    parts[group.rank()].copy_(own)
    works: list[Any] = [dist.broadcast(part, group=group, group_src=n, async_op=True) for n, part in enumerate(parts)]
    for work in works:
        work.wait()
    return None


def reduce_scatter(own: Tensor, summed: Tensor, group: Any, op: Any) -> Any:
    """`summed` may be overwritten."""
    if dist.get_backend() != "gloo":
        return _reduce_scatter(own, summed, group=group, op=op)
    dist.all_reduce(summed, op, group)
    own.copy_(summed.view(group.size(), -1)[group.rank()])
    return None
