"""Building the datasets that the config names, and their loaders."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from runner.config import targets
from runner.data import trees
from runner.data.loader import Deferred, IndexLoader, Loader, in_workers
from runner.data.order import Order, SampledOrder
from runner.data.seeding import seed_all, seed_of, watched
from runner.data.streams import StreamLoader
from runner.distributed import devices
from runner.distributed.context import Context
from runner.errors import Refused

COMPARED, SEARCHED = 8, 1000  # samples


def loaders(context: Context, splits: tuple[str, ...]) -> dict[str, Loader]:
    """One for each dataset of `splits`, by the prefix of its metrics. Every rank must call this."""
    data = context.config.data
    nodes = {name: node for split in ("train", "val", "test", "predict") for name, node in data.sets(split).items()}

    @cache
    def built(name: str) -> Any:
        """With one seed for all, a factory that shuffles and splits cuts the same way each time."""
        dataset, drew = _build(context, name, nodes[name], seed_of(data.seed, "data"))
        for other in list(nodes)[: list(nodes).index(name)] if drew and not _is_stream(dataset) else ():
            # But one that draws the samples themselves would repeat another dataset's, and needs a seed of its own.
            if repeated := _on_rank_0(context, partial(_repeated_parts, dataset, built(other))):
                own, _ = _build(context, name, nodes[name], seed_of(data.seed, "data", name))
                if _on_rank_0(context, partial(_is_new, own, built(other), repeated)):
                    return own
        return dataset

    collate = targets.function("data.collate", data.collate) if data.collate else None
    return {name: _loader(context, name, built(name), collate) for name in nodes if name.split("/")[0] in splits}


def _build(context: Context, name: str, node: Any, seed: int) -> tuple[Any, bool]:
    """Also says whether the factory drew from a global generator."""
    key, of_torch = f"data.{name.replace('/', '.')}", devices.generators(context.device)
    dataset, drew = watched(partial(targets.create, key, node), partial(seed_all, seed, of_torch), of_torch)
    if isinstance(dataset, DataLoader):
        raise Refused(f"{key} must give a Dataset, not a DataLoader: the runner makes the batches.")
    sampled = name == "train" and context.config.data.sampler
    if not hasattr(dataset, "__iter__" if _is_stream(dataset) else "__getitem__" if sampled else "__len__"):
        raise Refused(
            f"{key} gives a {type(dataset).__name__}, which has neither __getitem__ with __len__, nor __iter__."
        )
    return dataset, any(context.all_gather_object(bool(drew)))


def _loader(context: Context, name: str, dataset: Any, collate: Any) -> Loader:
    config, training = context.config, name == "train"
    batch_size = config.train.batch_size if training else config.eval.batch_size or config.train.batch_size
    shards, drop_last = config.data.shards if training else None, training and config.train.drop_last
    if shards and not (_is_stream(dataset) and hasattr(dataset, "shard")):
        raise Refused(
            f"data.shards needs a stream with shard(num_shards, index), but data.train is a {type(dataset).__name__}."
        )
    if _is_stream(dataset):
        if training:
            _check_stream(context, dataset)
        return StreamLoader(context, name, dataset, collate, batch_size, shards=shards, drop_last=drop_last)
    loader = IndexLoader(context, name, dataset, collate, batch_size)
    settings = loader.key, loader.length or 0, config.seed, batch_size, training and config.train.shuffle, drop_last
    if training and config.data.sampler:
        seed_all(seed_of(config.seed, "sampler"))
        bound = targets.factory("data.sampler", config.data.sampler)
        loader.order = SampledOrder(
            targets.call("data.sampler", bound, *[dataset][: len(targets.missing(bound))]), *settings
        )
    else:
        loader.order = Order(*settings)
    loader.batches_per_epoch()  # refuses an empty one
    return loader


def _check_stream(context: Context, stream: Any) -> None:
    config = context.config
    if config.data.sampler:
        raise Refused("data.sampler needs a dataset with indices, but data.train is a stream.")
    if (files := getattr(stream, "num_shards", None)) and isinstance(files, int) and (config.data.shards or 0) > files:
        raise Refused(f"data.shards={config.data.shards}, but data.train cannot be cut into more than {files}.")
    if not config.data.shards and max(context.size, config.train.workers) > 1:
        advice = " To share the reading out, set data.shards." if hasattr(stream, "shard") else ""
        context.say(f"data.train is a stream: each rank reads all of it, in at most one worker.{advice}")
    if not config.train.steps:
        context.say("data.train is a stream: an epoch lasts until it ends. For an endless one, set train.steps.")


def _is_stream(dataset: Any) -> bool:
    return isinstance(dataset, IterableDataset) or not hasattr(dataset, "__getitem__")


def _on_rank_0[T](context: Context, look: Callable[[], T]) -> T:
    """Workers must not fork from a process that has read a sample: they would share the files that it has opened."""
    looks = (look() for _ in range(1))
    found = None if context.rank else next(in_workers(Deferred(looks), 1) if context.config.train.workers else looks)
    return context.all_gather_object(found)[0]  # type: ignore[return-value]


def _columns(dataset: Any, samples: int) -> list[tuple[bytes, ...]]:
    """For each part of a sample, such as its input and its label, the values in the first samples."""
    rows = []
    for index in range(0 if _is_stream(dataset) or not hasattr(dataset, "__len__") else min(samples, len(dataset))):
        seed_all(0)
        with torch.no_grad():
            rows.append([hash(part).to_bytes(8, signed=True) for part in trees.contents(dataset[index])])
    return list(zip(*rows, strict=False))


def _repeated_parts(dataset: Any, other: Any) -> list[int]:
    """The parts in which the first samples differ among themselves, and are those of `other` one by one."""
    pairs = enumerate(zip(_columns(dataset, COMPARED), _columns(other, COMPARED), strict=False))
    return [
        n for n, (own, theirs) in pairs if len(set(own)) == len(own) > 1 and own[: len(theirs)] == theirs[: len(own)]
    ]


def _is_new(dataset: Any, other: Any, repeated: list[int]) -> bool:
    """Whether its own seed has ended a repetition, and has brought in no sample of `other` as a new cut would."""
    still = _repeated_parts(dataset, other)
    pairs = enumerate(zip(_columns(dataset, SEARCHED), _columns(other, SEARCHED), strict=False))
    shared = [n for n, (own, theirs) in pairs if len(set(theirs)) > 0.9 * len(theirs) and set(own) & set(theirs)]
    return bool(set(repeated) - set(still)) and not set(shared) - set(still)
