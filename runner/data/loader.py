"""Loading this rank's micro-batches of a dataset with indices, in this process or in workers."""

import itertools
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy
import torch
from torch.utils.data import DataLoader, IterableDataset, Subset, TensorDataset, default_collate

from runner.data import arrow, trees
from runner.data.batches import Batch, MicroBatch, cut
from runner.data.order import Order
from runner.data.seeding import Insides, seed_of, watched
from runner.distributed import devices
from runner.distributed.context import Context
from runner.errors import Failure
from runner.launch import signals

Reader = Callable[[list[Any]], Any]


@dataclass
class Cursor:
    """Where the next batch is."""

    epoch: int = 0
    index: int = 0
    position: Any = None


@dataclass
class Shortcut:
    """A way to read that does not seed every generator for each sample, which takes longer than many a sample."""

    read: Callable[[list[Any], Iterable[int]], Any]  # of the indices and their seeds
    seeded: set[Any] = field(default_factory=set)  # the generators that it does seed
    collates: bool = False


class Loader:
    """What datasets and streams have in common. As a component, it is the place in the data."""

    length: int | None = None

    def __init__(self, context: Context, name: str, dataset: Any, collate: Reader | None, batch_size: int) -> None:
        """`name` is train, val, val/NAME and so on."""
        self.context, self.name, self.dataset, self.batch_size = context, name, dataset, batch_size
        self.key, self.seed, self.workers = (
            f"data.{name.replace('/', '.')}",
            context.config.seed,
            context.config.train.workers,
        )
        self.collate_fn, self.of_collate = collate, Insides(collate)
        most = context.config.train.micro_batch_size
        self.most, self.least = None if most == "auto" else most, 1  # samples in a micro-batch
        self.cursor = Cursor()

    def batches(self, start: Cursor, epochs: int | None = 1, most: int | None = None) -> Iterator[Batch]:
        """At most `most` batches from `start` on, until `epochs` are done or without end."""
        raise NotImplementedError

    def batches_per_epoch(self) -> int | None:
        return None

    def advance(self, batch: Batch) -> None:
        """Workers read ahead, so the place in the data is that of the batch which was trained on."""
        cursor = self.cursor
        cursor.epoch, cursor.index = (batch.epoch + 1, 0) if batch.ends_epoch else (batch.epoch, batch.index + 1)
        cursor.position = batch.position

    def state_dict(self) -> dict[str, Any]:
        return vars(self.cursor) | {"length": self.length}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["length"] not in (self.length, "any"):
            raise Failure(f"data.train had {state['length']} samples when the run began, and has {self.length} now.")
        self.cursor = Cursor(state["epoch"], state["index"], state["position"])

    def collate(self, samples: list[Any], *purpose: int) -> Any:
        if self.collate_fn is None:
            return default_collate(samples)
        self.of_collate.seed(seed_of(self.seed, "collate", *purpose))
        return self.collate_fn(samples)


class IndexLoader(Loader):
    order: Order

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.length = len(self.dataset) if hasattr(self.dataset, "__len__") else None
        self.insides, self.epoch = Insides(self.dataset), -1
        self.rows = None if self.collate_fn else _row_reader(self.dataset)
        self.shortcut: Shortcut | None = None
        self.tried = False

    def batches_per_epoch(self) -> int:
        return self.order.batches_per_epoch()

    def batches(self, start: Cursor, epochs: int | None = 1, most: int | None = None) -> Iterator[Batch]:
        numbers = itertools.count(start.epoch + 1) if epochs is None else range(start.epoch + 1, epochs)
        later = (batch for epoch in numbers for batch in self.order.batches(epoch, 0, None))
        plan = itertools.islice(
            itertools.chain(self.order.batches(start.epoch, start.index, start.position), later), most
        )
        if not self.workers or self.rows:
            return map(self.__getitem__, plan)
        return in_workers(self, self.workers, devices.can_pin(self.context.device), sampler=plan)

    def state_dict(self) -> dict[str, Any]:
        parts = [part.state_dict() for part in self.insides.with_state]
        return super().state_dict() | {"randperm": self.order.randperm, "dataset": parts}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.order.randperm = state.get("randperm", self.order.randperm)
        for part, saved in zip(self.insides.with_state, state.get("dataset", []), strict=False):
            part.load_state_dict(saved)

    def __getitem__(self, batch: Batch) -> Batch:
        batch.micro_batches = cut(batch.size, self.context.rank, self.context.size, self.most, self.least)
        if batch.epoch != self.epoch:
            self.epoch = batch.epoch
            self.insides.set_epoch(batch.epoch)
        for each in batch.micro_batches:
            indices = batch.indices[each.start : each.stop]
            each.data = self.rows(torch.from_numpy(indices)) if self.rows else self._read(batch, each, indices)
        batch.indices = None
        return batch

    def _read(self, batch: Batch, micro_batch: MicroBatch, indices: Any) -> Any:
        """A seed for each sample makes augmentation the same on any topology. What is not drawn from needs none."""
        indices = indices.tolist() if isinstance(indices, numpy.ndarray) else indices
        first = batch.offset + micro_batch.start
        self.context.heartbeat.tick()
        # By position, not by index: a sample that is drawn twice is augmented in two ways.
        seeds = (seed_of(self.seed, self.name, batch.epoch, first + number) for number in range(len(indices)))
        if not self.tried:
            self.tried = True
            return self._read_first(indices, list(seeds), partial(self._collate_a_copy, batch.epoch, first))
        if self.shortcut:
            # Seeded by the whole batch, for a dataset that draws now and then and puts the generators back.
            of_batch = seed_of(self.seed, self.name, batch.epoch, "batch", batch.index)
            read, moved = self._watched(partial(self.shortcut.read, indices, seeds), of_batch)
            if moved <= self.shortcut.seeded:
                return read if self.shortcut.collates else self.collate(read, batch.epoch, first)
            self.shortcut = None
            return self._read(batch, micro_batch, indices)
        return self.collate(self._one_by_one(self.insides.seed, indices, seeds), batch.epoch, first)

    def _one_by_one(self, seed: Callable[[int], object], indices: list[Any], seeds: Iterable[int]) -> list[Any]:
        return [(seed(each), self.dataset[index])[1] for index, each in zip(indices, seeds, strict=True)]

    def _read_first(self, indices: list[Any], seeds: list[int], collate: Reader) -> Any:
        """Read sample by sample, and look for a quicker way that gives the same under another seed."""
        dataset, fetch = self.dataset, getattr(self.dataset, "__getitems__", None)
        reads = [(partial(dataset.__getitem__, index), seed) for index, seed in zip(indices, seeds, strict=True)]
        first = self._watched(*reads[0])
        made_a_generator = self.insides.search()
        samples, moves = zip(
            self._watched(*reads[0]) if made_a_generator else first,
            *itertools.starmap(self._watched, reads[1:]),
            strict=True,
        )
        moved = set().union(*moves)
        try:
            wanted = collate(list(samples))
        except RuntimeError:
            if moved or not fetch:
                raise
            self.shortcut = Shortcut(lambda indices, _: fetch(indices))  # as when a table pads to the longest
            return collate(fetch(indices))
        ways = [Shortcut(partial(self._one_by_one, torch.default_generator.manual_seed), {torch.default_generator})]
        if not moved:
            readers = [] if self.collate_fn else arrow.readers(dataset, wanted)
            ways = [Shortcut(read, collates=True) for read in readers]
            ways += [Shortcut(lambda indices, _: fetch(indices))] if fetch else []
            ways += [Shortcut(lambda indices, _: [dataset[index] for index in indices])]
        for way in (each for each in ways if moved <= each.seeded):
            with suppress(Exception):  # then it is no way
                again, moved_again = self._watched(partial(way.read, indices, seeds), seeds[0] ^ 1)
                if moved_again <= way.seeded and trees.identical(again if way.collates else collate(again), wanted):
                    self.shortcut = way
                    break
        return wanted

    def _collate_a_copy(self, epoch: int, first: int, samples: list[Any]) -> Any:
        """Collators may take keys out of their samples."""
        return self.collate(trees.map_tensors(lambda tensor: tensor, samples), epoch, first)

    def _watched(self, read: Callable[[], Any], seed: int) -> tuple[Any, set[Any]]:
        return watched(read, partial(self.insides.seed, seed), self.insides.generators)


class Deferred(IterableDataset[Any]):
    """Has a worker go through an iterator that this process has not started."""

    def __init__(self, items: Iterator[Any]) -> None:
        self.items = items

    def __iter__(self) -> Iterator[Any]:
        # A stream that knows it is in a worker may take another order, as Hugging Face's shuffled ones do.
        torch.utils.data._utils.worker._worker_info = None
        return self.items


def in_workers(source: Any, workers: int, pin: bool = False, sampler: Any = None) -> Iterator[Any]:
    loader = DataLoader(
        source,
        batch_size=None,
        sampler=sampler,
        num_workers=workers,
        collate_fn=lambda batch: batch,
        pin_memory=pin,
        worker_init_fn=partial(_prepare_worker, os.getpid()),
        multiprocessing_context="fork",
        generator=torch.Generator(),
    )
    with signals.blocked():
        return iter(loader)


def _prepare_worker(rank_pid: int, worker: int) -> None:
    """SLURM and the terminal signal every process. A worker must last until its rank has saved, and no longer."""
    signals.die_with_parent(rank_pid)
    signals.disregard(*signals.STOP_SIGNALS)
    signals.unblock()


def _row_reader(dataset: Any) -> Callable[[torch.Tensor], list[torch.Tensor]] | None:
    """For a dataset that is plain tensors, a function that takes a whole micro-batch from them at once."""
    getter = getattr(type(dataset), "__getitem__", None)
    if getter is TensorDataset.__getitem__ and all(tensor.is_cpu for tensor in dataset.tensors):
        return lambda indices: [tensor.index_select(0, indices) for tensor in dataset.tensors]
    if getter is Subset.__getitem__ and (inner := _row_reader(dataset.dataset)):
        kept = torch.as_tensor(dataset.indices, dtype=torch.int64) % len(dataset.dataset)
        return lambda indices: inner(kept[indices])
    return None
