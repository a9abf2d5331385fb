"""A batch, and how it is cut among ranks and passes. That cut is all that the topology decides."""

from dataclasses import dataclass, field
from typing import Any

from runner.data import trees
from runner.distributed import devices
from runner.errors import Refused


@dataclass
class MicroBatch:
    """What one forward pass gets."""

    slot: int  # its place in the batch: pass x ranks + rank
    start: int
    stop: int
    padding: bool  # real samples at weight 0, because every rank must make the same passes
    data: Any = None

    @property
    def samples(self) -> int:
        return 0 if self.padding else self.stop - self.start


@dataclass
class Batch:
    """One step's samples, as far as this rank needs to know them."""

    epoch: int
    index: int  # within the epoch
    offset: int  # of its first sample within the epoch
    size: int  # over all ranks
    ends_epoch: bool
    checksum: int  # equal on all ranks, if they agree on what the batch is
    position: Any = None  # what a sampler or stream needs to go on after this batch
    indices: Any = None  # dropped once they are loaded
    micro_batches: list[MicroBatch] = field(default_factory=list)

    def pin_memory(self) -> "Batch":
        for each in self.micro_batches:
            each.data = trees.map_tensors(devices.pinned, each.data)
        return self


def cut(size: int, rank: int, ranks: int, most: int | None, least: int = 1) -> list[MicroBatch]:
    """A rank's parts of `size` samples: even, of at most `most`, and of at least `least` before all else."""
    passes = -(-size // (ranks * most)) if most else 1
    used = max(1, min(ranks * passes, size // least))
    each, larger = divmod(size, used)
    parts = []
    for slot in range(rank, -(-used // ranks) * ranks, ranks):
        taken = min(slot, used - 1)
        start = taken * each + min(taken, larger)
        parts.append(MicroBatch(slot, start, start + each + (taken < larger), padding=slot >= used))
    return parts


def too_short(key: str, length: int, batch_size: int, advice: str = "") -> Refused:
    if length:
        return Refused(f"{key} has {length} samples, so train.drop_last leaves no batch of {batch_size}.")
    return Refused(f"{key} is empty.{advice}")
