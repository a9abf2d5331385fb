"""A user's less usual datasets and streams."""

import os
import random

import lab
import numpy
import torch
from torch.utils.data import Dataset, IterableDataset, Subset, TensorDataset, random_split

SHARED = numpy.random.default_rng(3)


class Jitter:
    def __init__(self):
        self.generators = numpy.random.RandomState(5), torch.Generator(), random.Random().random

    def __call__(self, inputs):
        legacy, own, draw = self.generators
        return (
            inputs + float(legacy.randn()) * torch.rand(lab.FEATURES, generator=own) * draw() + float(SHARED.random())
        )


class Jittered(Dataset):
    """Keeps generators in a transform, makes one at first use, and opens a file that no two processes may share."""

    def __init__(self, n):
        self.points, self.transforms, self.epoch, self.late, self.opener = lab.points(n), [Jitter()], 0, None, None

    def __len__(self):
        return len(self.points)

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __getitem__(self, index):
        if self.late is None:
            self.late, self.opener = random.Random(), os.getpid()
        assert self.opener == os.getpid()
        inputs, target = self.points[index]
        return self.transforms[0](inputs) + self.late.random(), (target + self.epoch) % lab.CLASSES


def jittered(part):
    return random_split(Jittered(50), [37, 13])[part]


class ByEpoch(Dataset):
    def __init__(self):
        self.points, self.epoch = lab.points(37), 0

    def __len__(self):
        return len(self.points)

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __getitem__(self, index):
        return self.points[index][0] * (1 + self.epoch), self.points[index][1]


def wrapped():
    return Subset(ByEpoch(), range(30))


class Seldom(Dataset):
    """Draws from `random` for one sample only, which the first batch does not show; if `noisy`, from torch for all."""

    def __init__(self, n, noisy=False):
        self.points, self.noisy = lab.points(n), noisy

    def __len__(self):
        return len(self.points)

    def __getitem__(self, index):
        inputs, target = self.points[index]
        return inputs + (3 * random.random() if index == 20 else 0) + (torch.rand(()) if self.noisy else 0), target


class Named:
    """Its indices are texts, and it has no length."""

    def __getitem__(self, name):
        return lab.points(40)[int(name.removeprefix("scan "))]


class Curriculum:
    """Each epoch goes on where the one before ended."""

    def __init__(self):
        self.start = 0

    def __iter__(self):
        self.start += 7
        return (f"scan {(self.start + number) % 40}" for number in range(25))

    def state_dict(self):
        return {"start": self.start}

    def load_state_dict(self, state):
        self.start = state["start"]


class Counting(IterableDataset):
    """Parts of unequal length that can tell where they are. It notes who reads what."""

    def __init__(self, lengths, first=0):
        self.lengths, self.first, self.next = lengths, first, 0

    def shard(self, num_shards, index):
        return Counting([self.lengths[index]], sum(self.lengths[:index]))

    def __iter__(self):
        points, self.at, self.next = lab.points(200), self.next, 0
        while self.at < sum(self.lengths):
            self.at += 1
            with open(os.environ.get("READS", os.devnull), "a") as file:
                print(os.environ.get("RANK"), self.first + self.at - 1, file=file)
            yield points[self.first + self.at - 1]

    def state_dict(self):
        return {"next": self.at}

    def load_state_dict(self, state):
        self.next = state["next"]


def noted(dataset, name):
    torch.save(torch.stack([dataset[index][-2] for index in range(len(dataset))]), f"{name}.pt")
    return dataset


def labels_first(part, name):
    inputs, labels = lab.points(60).tensors
    return noted(random_split(TensorDataset(labels % 2, inputs, labels), [40, 20])[part], f"{name}-{part}")


def without_first(model, batch):
    return lab.classify(model, batch[1:])


def table(n):
    import datasets

    inputs, targets = lab.points(n).tensors
    return datasets.Dataset.from_dict({"inputs": inputs.numpy(), "target": targets.numpy()}).with_format("torch")


def by_column(model, batch):
    return lab.classify(model, (batch["inputs"], batch["target"]))


def parquet(shuffled):
    """Texts that are tokenized and then packed into rows of equal length."""
    import datasets

    datasets.config.SLEEP_TIME_ON_THREADS_SHUTDOWN = 0  # otherwise five seconds at the end of each shuffled part

    def packed(rows):
        words = [word for row in rows["words"] for word in row]
        return {"words": [words[start : start + 5] for start in range(0, len(words) - 4, 5)]}

    stream = datasets.IterableDataset.from_parquet(sorted(name for name in os.listdir() if name.endswith(".parquet")))
    stream = stream.map(
        lambda row: {"words": [ord(letter) % lab.WORDS for letter in row["text"]]}, remove_columns=["text"]
    )
    stream = stream.map(packed, batched=True, batch_size=3)
    return Shuffled(stream) if shuffled else stream


class Shuffled:
    def __init__(self, stream):
        self.stream = stream

    def __iter__(self):
        return iter(self.stream)

    def shard(self, num_shards, index):
        return self.stream.shard(num_shards, index).shuffle(seed=index, buffer_size=6)


def words(rows):
    return lab.pad([(row["words"], True) for row in rows])


class Tars(IterableDataset):
    def __init__(self, files):
        self.files = files

    def shard(self, num_shards, index):
        return Tars(self.files[index::num_shards])

    def __iter__(self):
        import webdataset

        for sample in webdataset.WebDataset(self.files, shardshuffle=False, nodesplitter=None).decode():
            yield torch.from_numpy(sample["npy"]), sample["cls"]
