"""Loading a stream, as one part that every rank reads or as `data.shards` parts that are shared out."""

import copy
import dataclasses
import itertools
import pickle
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from runner.data import trees
from runner.data.batches import Batch, MicroBatch, cut, too_short
from runner.data.loader import Cursor, Deferred, Loader, in_workers
from runner.data.seeding import Insides, seed_of
from runner.errors import Failure

END = object()


@dataclass
class Position:
    """In one part, between two batches."""

    read: int = 0  # samples so far
    following: int = 0  # samples that the part adds to the next batch
    checksum: int = 0  # of the first and the last of those
    state: Any = None  # the part's state_dict


Chunk = tuple[list[Any], Position]  # one part's samples for a batch, and the position after them


class StreamLoader(Loader):
    def __init__(self, *arguments: Any, shards: int | None = None, drop_last: bool = False) -> None:
        super().__init__(*arguments)
        self.shards, self.drop_last = shards, drop_last
        rank, ranks, parts = self.context.rank, self.context.size, shards or 1
        # Either a rank has several parts, or a part has several ranks, which all read it and each keep a share.
        readers = [
            range(r * parts // ranks, max(r * parts // ranks + 1, (r + 1) * parts // ranks)) for r in range(ranks)
        ]
        self.parts = readers[rank]
        self.sharing = [other for other in range(ranks) if readers[other] == self.parts]
        self.padding: MicroBatch | None = None

    def batches(self, start: Cursor, epochs: int | None = 1, most: int | None = None) -> Iterator[Batch]:
        numbers = itertools.count(start.epoch) if epochs is None else range(start.epoch, epochs)
        epochs_batches = (self._epoch(start if epoch == start.epoch else Cursor(epoch)) for epoch in numbers)
        return itertools.islice(itertools.chain.from_iterable(epochs_batches), most)

    def state_dict(self) -> dict[str, Any]:
        """Every rank must call this."""
        own = {part: vars(position) for part, position in (self.cursor.position or {}).items()}
        positions = {part: at for each in self.context.all_gather_object(own) for part, at in each.items()}
        return super().state_dict() | {"position": positions}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        positions = {part: Position(**at) for part, at in (state["position"] or {}).items()}
        super().load_state_dict(state | {"position": positions})

    def _epoch(self, start: Cursor) -> Iterator[Batch]:
        context, least = self.context, self.batch_size if self.drop_last else 1
        prepared = self._prepared(start)
        for index in itertools.count(start.index):
            if index == start.index and index:
                with context.heartbeat.doing("finding its place in the stream"):
                    micro_batches, size, positions = next(prepared)
            else:
                micro_batches, size, positions = next(prepared)
            following = sum(position.following for position in positions.values())
            checksum = 0 if self.shards else positions[0].checksum
            if self.shards:
                size, following, micro_batches = self._level(micro_batches, following)
            if size < least:
                raise too_short(self.key, size, self.batch_size, " A stream must start anew each time it is iterated.")
            ends = following < least
            yield Batch(start.epoch, index, 0, size, ends, checksum, None if ends else positions, None, micro_batches)
            if ends:
                return

    def _level(self, own: list[MicroBatch], following: int) -> tuple[int, int, list[MicroBatch]]:
        """Parts end at different times, so the ranks must tell each other what they have, and pad to the most."""
        context = self.context
        self.padding = own[0] if own else self.padding
        news = (
            len(own),
            sum(each.samples for each in own),
            following * (self.sharing[0] == context.rank),
            not self.padding,
        )
        passes, sizes, followings, lacking = zip(*context.all_gather_object(news), strict=True)
        if any(lacking) and any(passes):
            lender = next(rank for rank, count in enumerate(passes) if count)
            self.padding = context.all_gather_object(own[0] if context.rank == lender else None)[lender]
        while self.padding and len(own) < max(passes):
            own.append(dataclasses.replace(self.padding, padding=True, data=copy.deepcopy(self.padding.data)))
        for number, each in enumerate(own):
            each.slot = number * context.size + context.rank
        return sum(sizes), sum(followings), own

    def _prepared(self, start: Cursor) -> Iterator[tuple[list[MicroBatch], int, dict[int, Position]]]:
        """This rank's share of each batch, without end."""
        workers = min(self.workers, len(self.parts))
        if workers > 1:
            groups = [self.parts[number::workers] for number in range(workers)]
            # As bytes, because each tensor of each sample would otherwise take a file descriptor.
            readers = [in_workers(Deferred(map(pickle.dumps, self._chunks(parts, start))), 1) for parts in groups]
            merged = (
                {p: c for sent in each for p, c in pickle.loads(sent).items()} for each in zip(*readers, strict=True)
            )
            return self._collated(merged, start)
        collated = self._collated(self._chunks(self.parts, start), start)
        return in_workers(Deferred(collated), 1) if workers else collated

    def _collated(self, chunks: Iterator[dict[int, Chunk]], start: Cursor) -> Iterator[Any]:
        for index, of_parts in enumerate(chunks, start.index):
            samples = [sample for part in self.parts for sample in of_parts[part][0]]
            place = self.sharing.index(self.context.rank), len(self.sharing)
            micro_batches = cut(len(samples), *place, self.most, self.least) if samples else []
            for each in micro_batches:
                first = index * self.batch_size + self.parts[0] * self.batch_size // (self.shards or 1) + each.start
                each.data = self.collate(samples[each.start : each.stop], start.epoch, first)
            yield micro_batches, len(samples), {part: position for part, (_, position) in of_parts.items()}

    def _chunks(self, parts: range, start: Cursor) -> Iterator[dict[int, Chunk]]:
        readers = {part: self._read_part(part, start) for part in parts}
        while True:
            yield {part: next(reader) for part, reader in readers.items()}

    def _read_part(self, part: int, start: Cursor) -> Iterator[Chunk]:
        size = self.batch_size // (self.shards or 1)
        at = (start.position or {}).get(part) or Position(start.index * size, following=-1)
        while at.following == 0:  # it has ended
            yield [], at
        # A state is trusted only if the stream then goes on as it did. That of a shuffle buffer, for one, is not whole.
        for state in [at.state, None] if at.state is not None else [None]:
            stream, samples = self._open(part, start.epoch, at.read, state)
            ahead = list(itertools.islice(samples, size))
            if at.following < 0 or (len(ahead), _checksum(ahead)) == (at.following, at.checksum):
                break
        else:
            raise Failure(
                f"{self.key} does not go on after {at.read} samples as it did before. Its files have changed, or "
                "its order depends on something that the runner does not seed, such as the time."
            )
        read = at.read
        while True:
            chunk, read = ahead, read + len(ahead)
            state = copy.deepcopy(stream.state_dict()) if chunk and hasattr(stream, "load_state_dict") else None
            ahead = list(itertools.islice(samples, size))
            yield chunk, Position(read, len(ahead), _checksum(ahead), state)

    def _open(self, part: int, epoch: int, skip: int, state: Any) -> tuple[Any, Iterator[Any]]:
        """The part, and its samples after the first `skip`."""
        stream, of_part = self.dataset, [f"part{part}"] * bool(self.shards)
        if self.shards:
            Insides(stream).seed(seed_of(self.seed, "order", epoch))
            stream = stream.shard(num_shards=self.shards, index=part)
        elif state is not None:
            stream = _fresh_copy(stream)  # a loaded state would also be where the next epoch begins
        insides = Insides(stream)
        insides.set_epoch(epoch)
        if state is not None:
            stream.load_state_dict(copy.deepcopy(state))
        elif skip and part == self.parts[0]:
            batches = skip * (self.shards or 1) // self.batch_size
            self.context.say(f"{self.key} is a stream: replaying it to skip the {batches} batches already trained on.")

        def samples() -> Iterator[Any]:
            insides.seed(seed_of(self.seed, "order", epoch, *of_part))
            iterator = iter(stream)
            for number in itertools.count(0 if state is None else skip):
                insides.seed(seed_of(self.seed, self.name, epoch, *of_part, number))
                if (sample := next(iterator, END)) is END:
                    return
                self.context.heartbeat.tick()
                if number >= skip:
                    yield sample

        return stream, samples()


def _fresh_copy(stream: Any) -> Any:
    """Deep, so that the streams which it wraps are left alone too, unless it holds a file or a lock."""
    try:
        return copy.deepcopy(stream)
    except TypeError:
        return copy.copy(stream)


def _checksum(samples: list[Any]) -> int:
    return trees.checksum(samples[:1] + samples[-1:])
