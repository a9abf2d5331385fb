"""Where ranks agree on what none can decide alone: the time, whether to stop, and that they still hold one model."""

import time
from typing import Any

from torch import Tensor, nn

from runner.data.batches import Batch
from runner.distributed.context import Context
from runner.errors import Failure
from runner.runs.folder import Ending
from runner.strategies.base import Strategy, bit_sum, fingerprints, numbers

APART_S, MOST_BATCHES_APART = 0.25, 100
DRIFT_SHARE = 0.005  # of the run's time


class Stop(Exception):
    """All ranks have agreed to stop, and to save. A rank that has an `error` raises it after that."""

    def __init__(self, ending: Ending, error: Exception | None = None) -> None:
        self.ending, self.error = ending, error


class SyncPoint:
    """About four times a second, while going through the data of `key`."""

    def __init__(self, context: Context, key: str) -> None:
        self.context, self.key = context, key
        self.now: float = context.all_gather_object(time.monotonic())[0]  # rank 0's clock
        self.stop: Ending | None = None
        self.batches, self.apart, self.checksum = 0, 1, 0

    def is_due(self, batch: Batch) -> bool:
        """To be asked once after each batch."""
        self.batches += 1
        self.checksum = hash((self.checksum, batch.checksum, batch.size))
        return self.batches >= self.apart

    def meet(self, news: Any = None) -> list[Any]:
        """Every rank must call this. Returns each rank's `news`."""
        heartbeat = self.context.heartbeat
        said = self.context.all_gather_object((time.monotonic(), heartbeat.stop, self.checksum, news))
        clocks, stops, checksums, all_news = zip(*said, strict=True)
        if others := [rank for rank, checksum in enumerate(checksums) if checksum != checksums[0]]:
            raise Failure(
                f"ranks {others} draw other batches from {self.key} than rank 0. A stream or sampler must give "
                "every rank the same whole order, which the runner splits: remove any sharding by rank."
            )
        if self.batches:
            fits = int(APART_S * self.batches / max(clocks[0] - self.now, 1e-6))
            self.apart = max(1, min(fits, 4 * self.apart, MOST_BATCHES_APART))
        self.now, self.batches, self.stop = clocks[0], 0, next(filter(None, stops), None)
        heartbeat.syncs += 1
        return list(all_news)

    def stop_if_asked(self) -> None:
        if self.stop:
            raise Stop(self.stop)


class DriftCheck:
    """Compares the replicas' parameters, as often as fits into a small share of the time."""

    def __init__(self, context: Context, strategy: Strategy) -> None:
        self.context, self.strategy, self.next_at = context, strategy, 0.0

    def check_if_due(self, now: float) -> None:
        if now >= self.next_at:
            self.next_at = now + max(1.0, self.check() / DRIFT_SHARE)

    def check(self) -> float:
        """Every rank must call this. Returns the seconds that it took on rank 0."""
        if self.context.size == 1 or not self.context.config.drift_check:
            return 0.0
        began, parts = time.perf_counter(), self.strategy.replicas()
        shards, tensors = zip(*parts.values(), strict=True)
        own = list(zip(shards, fingerprints(tensors), strict=True))
        answers = self.context.all_gather_object((time.perf_counter() - began, own))
        for name, *held in zip(parts, *(prints for _, prints in answers), strict=True):
            first: dict[int, int] = {}  # the first rank that holds each shard
            if apart := [rank for rank, part in enumerate(held) if part != held[first.setdefault(part[0], rank)]]:
                raise Failure(
                    f"the replicas have drifted apart by step {self.context.heartbeat.step}: {name} differs between "
                    f"rank {first[held[apart[0]][0]]} and ranks {apart}. Something writes values into it that depend "
                    "on the rank's samples: the task, a callback, or Embedding's max_norm. Do that in a hook. "
                    "Otherwise a device computes wrongly."
                )
        return answers[0][0]


def agree_on_start(context: Context, module: nn.Module, lengths: dict[str, int | None]) -> None:
    """Ranks must have built the same shapes. Where only the values differ, rank 0's are taken."""
    tensors = dict[str, Tensor](module.named_parameters()) | dict(module.named_buffers())
    facts: dict[str, Any] = {f"the length of {key}": length for key, length in lengths.items()}
    for name, tensor in tensors.items():
        facts[name] = f"{'trainable ' * tensor.requires_grad}{tensor.dtype} {list(tensor.shape)}"
    first, *others = context.all_gather_object(facts)
    for rank, other in enumerate(others, 1):
        for name in first | other:
            if first.get(name) != other.get(name):
                both = f"{first.get(name, 'missing')} on rank 0, but {other.get(name, 'missing')} on rank {rank}"
                raise Failure(f"the ranks built different experiments: {name} is {both}.")
    real = {name: tensor for name, tensor in sorted(tensors.items()) if others and not tensor.is_meta}
    prints = context.all_gather_object(dict(zip(real, numbers([bit_sum(each) for each in real.values()]), strict=True)))
    everywhere = [name for name in prints[0] if all(name in each for each in prints)]
    if different := [name for name in everywhere if len({each[name] for each in prints}) > 1]:
        context.say(f"The ranks built different values for {', '.join(different[:3])}; all start from rank 0's.")
        for name in different:
            copy = real[name].detach().cpu()
            context.broadcast([copy], group=context.cpu_group)
            real[name].detach().copy_(copy)
