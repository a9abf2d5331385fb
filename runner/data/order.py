"""Which indices make up each batch of an epoch."""

import copy
import itertools
import zlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy
import torch

from runner.data import trees
from runner.data.batches import Batch, too_short
from runner.data.seeding import Insides, seed_of
from runner.errors import Refused

LONGEST_RANDPERM = 1 << 22  # samples; a longer order is computed piece by piece
PIECE = 1 << 16
ENDLESS_SAMPLER = 1000  # times the dataset's length


class Order:
    """The dataset's own order, or a shuffled one."""

    def __init__(self, key: str, length: int, seed: int, batch_size: int, shuffle: bool, drop_last: bool) -> None:
        self.key, self.length, self.seed, self.batch_size = key, length, seed, batch_size
        self.shuffle, self.drop_last = shuffle, drop_last
        self.randperm = length <= LONGEST_RANDPERM

    def batches_per_epoch(self) -> int:
        """Of the first epoch."""
        return len(self._starts(self.length))

    def batches(self, epoch: int, skip: int, position: Any) -> Iterator[Batch]:
        seed, starts = seed_of(self.seed, "order", epoch), self._starts(self.length)
        piece, first = numpy.arange(0), 0
        if self.shuffle and self.randperm:
            piece = torch.randperm(self.length, generator=torch.Generator().manual_seed(seed)).numpy()
        for index in range(skip, len(starts)):
            start, stop = starts[index], min(starts[index] + self.batch_size, self.length)
            if stop > first + len(piece):
                piece, first = numpy.arange(start, min(stop + PIECE, self.length)), start
                piece = permuted(piece, self.length, seed) if self.shuffle else piece
            indices = piece[start - first : stop - first]
            yield Batch(
                epoch, index, start, len(indices), index == len(starts) - 1, zlib.crc32(indices.data), None, indices
            )

    def _starts(self, length: int) -> range:
        if starts := range(0, length - length % self.batch_size if self.drop_last else length, self.batch_size):
            return starts
        raise too_short(self.key, length, self.batch_size)


class SampledOrder(Order):
    """A sampler's. Its position is its state from before it gave the next batch's epoch."""

    def __init__(self, sampler: Any, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.sampler, self.insides = sampler, Insides(sampler)
        self.first_epoch: tuple[Any, list[Sequence[Any]], Any] | None = self._draw(0)
        self.first_length = len(self.first_epoch[1])

    def batches_per_epoch(self) -> int:
        return self.first_length

    def batches(self, epoch: int, skip: int, position: Any) -> Iterator[Batch]:
        for part, state in zip(self.insides.with_state, position, strict=True) if position else ():
            part.load_state_dict(copy.deepcopy(state))
        before, groups, after = (
            self.first_epoch if epoch == 0 and not position and self.first_epoch else self._draw(epoch)
        )
        offset = sum(map(len, groups[:skip]))
        for index, indices in enumerate(groups[skip:], skip):
            last = index == len(groups) - 1
            checksum = zlib.crc32(indices) if isinstance(indices, numpy.ndarray) else trees.checksum(indices)
            yield Batch(epoch, index, offset, len(indices), last, checksum, after if last else before, indices)
            offset += len(indices)
        self.first_epoch = None

    def _draw(self, epoch: int) -> tuple[Any, list[Sequence[Any]], Any]:
        before, seed = self._state(), seed_of(self.seed, "order", epoch)
        self.insides.seed(seed)
        for sampler in (self.sampler, getattr(self.sampler, "sampler", None)):  # a BatchSampler wraps another
            if isinstance(getattr(sampler, "generator", None), torch.Generator):
                sampler.generator.manual_seed(seed)  # type: ignore[union-attr]
        self.insides.set_epoch(epoch)
        most = ENDLESS_SAMPLER * (self.length or LONGEST_RANDPERM // 100)
        drawn = list(itertools.islice(self.sampler, most + 1))
        if not 0 < len(drawn) <= most:
            raise Refused(f"data.sampler must give one epoch's order, but gave {'no end' if drawn else 'nothing'}.")
        if isinstance(drawn[0], list | range) or getattr(drawn[0], "ndim", 0) > 0:
            return before, [_compact(group) for group in drawn if len(group)], self._state()
        indices = _compact(drawn)
        return before, [indices[start : start + self.batch_size] for start in self._starts(len(drawn))], self._state()

    def _state(self) -> list[Any]:
        return copy.deepcopy([part.state_dict() for part in self.insides.with_state])


def permuted(places: numpy.ndarray, length: int, seed: int) -> numpy.ndarray:
    """Where a random permutation of range(length) takes `places`, without the memory for all of it.

    A Feistel network permutes the next power of four, and is applied again to what lands beyond the end.
    """
    bits = numpy.uint64(-(-max(length - 1, 1).bit_length() // 2))
    mask, values = numpy.uint64((1 << int(bits)) - 1), places.astype(numpy.uint64)
    pending = numpy.arange(len(values))
    while len(pending):
        left, right = values[pending] >> bits, values[pending] & mask
        for number in range(6):
            mixed = (right + numpy.uint64(seed_of(seed, number))) * numpy.uint64(0x9E3779B97F4A7C15)
            mixed = (mixed ^ (mixed >> numpy.uint64(31))) * numpy.uint64(0xBF58476D1CE4E5B9)
            left, right = right, left ^ (mixed >> (numpy.uint64(64) - bits))
        values[pending] = (left << bits) | right
        pending = pending[values[pending] >= length]
    return values.astype(numpy.int64)


def _compact(indices: Any) -> Any:
    """Whole numbers as an array, and any other kind of index as it is."""
    first = indices[0]
    if isinstance(first, int | numpy.integer) or (isinstance(first, torch.Tensor) and not first.is_floating_point()):
        return numpy.array([int(index) for index in indices], dtype=numpy.int64)
    return list(indices)
