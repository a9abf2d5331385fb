"""A user's project: models, data and tasks that know nothing of the runner, unless they are about its helpers."""

import collections
import dataclasses
import os
import random
import time
from pathlib import Path

import numpy
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint
from torch.utils.data import Dataset, IterableDataset, TensorDataset, WeightedRandomSampler

import runner

FEATURES, CLASSES, WORDS = 6, 3, 11


# Data


def points(n, seed=0):
    generator = torch.Generator().manual_seed(seed)
    inputs = torch.randn(n, FEATURES, generator=generator)
    return TensorDataset(inputs, (inputs[:, :CLASSES] + 0.5 * torch.randn(n, CLASSES, generator=generator)).argmax(1))


class Augmented(Dataset):
    def __init__(self, n, seed=0, delay=0.0):
        self.points, self.delay = points(n, seed), delay

    def __len__(self):
        return len(self.points)

    def __getitem__(self, index):
        time.sleep(self.delay)
        inputs, target = self.points[index]
        return inputs + 0.3 * torch.randn(FEATURES) + 0.3 * float(numpy.random.rand()) - random.random(), target


class Replaying(Augmented):
    """Leaves the generators as it found them, so that nothing shows that it draws."""

    def __getitem__(self, index):
        states = numpy.random.get_state(), random.getstate()
        sample = super().__getitem__(index)
        numpy.random.set_state(states[0])
        random.setstate(states[1])
        return sample


class Stream(IterableDataset):
    def __init__(self, n, endless=False, sharded=False):
        self.samples, self.endless, self.sharded = Augmented(n), endless, sharded

    def __iter__(self):
        while True:
            order = random.sample(range(len(self.samples)), len(self.samples))
            for index in order[runner.world().rank :: runner.world().size] if self.sharded else order:
                yield self.samples[index]
            if not self.endless:
                return


def sentences(n, seed=0):
    """Of unequal length. In every third one, no word counts."""
    draw = random.Random(seed)
    return [([draw.randrange(WORDS) for _ in range(draw.randint(2, 9))], index % 3 > 0) for index in range(n)]


@dataclasses.dataclass(frozen=True)
class Padded:
    words: torch.Tensor
    more: dict


def pad(samples):
    words = nn.utils.rnn.pad_sequence([torch.tensor(words) for words, _ in samples], True, -100)
    counts = torch.tensor([counts for _, counts in samples])
    return Padded(words[:, :-1].clamp(min=0), {"targets": words[:, 1:].masked_fill(~counts[:, None], -100)})


def balanced(dataset):
    labels = dataset.points.tensors[1]
    return WeightedRandomSampler(1 / labels.bincount()[labels].float(), 29)


class ByLength:
    def __init__(self, dataset):
        order = sorted(range(len(dataset)), key=lambda index: len(dataset[index][0]))
        self.buckets = [order[:11], order[11:16], order[16:]]

    def __iter__(self):
        return iter(random.sample(self.buckets, len(self.buckets)))


# Models


class Block(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.linear, self.norm, self.dropout = nn.Linear(8, 8), nn.LayerNorm(8), nn.Dropout(dropout)

    def forward(self, hidden):
        return hidden + self.dropout(self.linear(self.norm(hidden)).tanh())


class Net(nn.Module):
    def __init__(self, dropout=0.0, batch_norm=False):
        super().__init__()
        self.first = nn.Sequential(nn.Linear(FEATURES, 8), nn.BatchNorm1d(8) if batch_norm else nn.Identity())
        self.blocks = nn.ModuleList(Block(dropout) for _ in range(3))
        self.head = nn.Linear(8, CLASSES)

    def embed(self, inputs):
        hidden = self.first(inputs)
        for block in self.blocks:
            hidden = block(hidden)
        return hidden

    def forward(self, inputs):
        return self.head(self.embed(inputs))


class Awkward(Net):
    """Shared, frozen, scalar, complex, double, unused and seldom used parameters, and a buffer."""

    def __init__(self):
        super().__init__()
        self.blocks[2].linear.weight = self.blocks[1].linear.weight
        self.blocks[0].norm.requires_grad_(False)
        self.blocks[0].spare = nn.Linear(2, 2)
        self.never, self.seldom = nn.Linear(3, 3), nn.Linear(FEATURES, CLASSES)
        self.temperature = nn.Parameter(torch.tensor(1.0))
        self.wave = nn.Parameter(torch.randn(CLASSES, dtype=torch.complex64))
        self.precise = nn.Parameter(torch.randn(CLASSES, dtype=torch.float64))
        self.register_buffer("offset", torch.randn(CLASSES))

    def forward(self, inputs):
        logits = super().forward(inputs) * self.temperature + self.wave.abs() + self.precise.float() + self.offset
        if (rare := inputs[:, 0] > 1.2).any():
            logits = logits + self.seldom(inputs) * rare[:, None]
        return logits


class Gaussian(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner, self.mean = nn.Linear(FEATURES, 5), nn.Linear(5, FEATURES)

    def forward(self, inputs):
        return torch.distributions.Normal(self.mean(self.inner(inputs).tanh()), 1.0)


class Boxing(nn.Module):
    """Its blocks return objects, in which nothing looks for tensors."""

    def __init__(self):
        super().__init__()
        self.blocks, self.head = nn.ModuleList([Gaussian(), Gaussian()]), nn.Linear(FEATURES, CLASSES)

    def forward(self, inputs):
        for block in self.blocks:
            inputs = block(inputs).mean
        return self.head(inputs)


class Experts(Net):
    """Ranks call different blocks of one shape."""

    def embed(self, inputs):
        hidden = self.first(inputs)
        for number, expert in enumerate(self.blocks):
            if (chosen := inputs[:, :3].argmax(1) == number).any():
                hidden = torch.where(chosen[:, None], expert(hidden), hidden)
        return hidden


class Choosy(Net):
    """Ranks call all blocks, and keep the outputs of different ones."""

    def embed(self, inputs):
        hidden = self.first(inputs)
        for number, output in enumerate([block(hidden) for block in self.blocks]):
            if (chosen := inputs[:, :3].argmax(1) == number).any():
                hidden = torch.where(chosen[:, None], output, hidden)
        return hidden


class Recomputing(Net):
    def embed(self, inputs):
        hidden = self.first(inputs)
        for block in self.blocks:
            hidden = checkpoint(block, hidden, use_reentrant=True) if self.training else block(hidden)
        return hidden


def lazy():
    return nn.Sequential(nn.LazyLinear(5), nn.Tanh(), nn.Linear(5, CLASSES))


@dataclasses.dataclass
class Prediction:
    logits: torch.Tensor


class Speller(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.memory = nn.Embedding(WORDS, 8), nn.GRU(8, 8, batch_first=True)
        self.layers = nn.Sequential(nn.Linear(8, 8), nn.ReLU(inplace=True), nn.Linear(8, 8), nn.ReLU(inplace=True))
        self.head = nn.Linear(8, WORDS, bias=False)
        self.head.weight = self.words.weight

    def forward(self, words):
        return Prediction(self.head(self.layers(self.memory(self.words(words))[0])))


# Tasks


def classify_in_a_mapping(model, batch):
    return collections.UserDict(classify(model, batch))


def classify(model, batch):
    logits = model(batch[0])
    return {
        "loss": functional.cross_entropy(logits, batch[1]),
        "accuracy": (logits.argmax(1) == batch[1]).float().mean(),
    }


def with_scores(model, batch):
    logits = model(batch[0])
    return {"loss": functional.cross_entropy(logits, batch[1]), "auc": (logits.softmax(1), batch[1])}


def spell(model, batch):
    """0/0 where no word counts, in the loss and in its gradient."""
    targets = batch.more["targets"]
    mask = targets != -100
    losses = functional.cross_entropy(model(batch.words).logits.transpose(1, 2), targets.clamp(min=0), reduction="none")
    return {"loss": (losses * mask).sum() / mask.sum(), "count": mask.sum()}


def masked(model, batch):
    """As `spell`, with only class 0 counting."""
    mask = batch[1] == 0
    losses = functional.cross_entropy(model(batch[0]), batch[1], reduction="none")
    return {"loss": (losses * mask).sum() / mask.sum(), "count": mask.sum()}


def after_gather(model, batch):
    """The head's gradient comes before the gather's collective, and only on ranks with a rare sample."""
    loss = runner.gather(model.embed(batch[0])).square().mean()
    rare = batch[0][:, 0] > 1
    return loss + (model.head(model.first(batch[0])).square().sum(1) * rare).mean() if rare.any() else loss


def penalised(model, batch):
    return classify(model, batch)["loss"] + 0.01 * sum(p.square().sum() for p in model.blocks.parameters())


def contrast(model, batch):
    left, right = (runner.gather(model.embed(view)) for view in (batch[0], batch[0].flip(1)))
    return functional.cross_entropy(left @ right.T / 8, torch.arange(len(left), device=left.device))


class Faulty:
    """`classify`, until pass number `at` on `rank` does `fault`. It does so once, unless `always`."""

    def __init__(self, fault="", rank=0, at=5, delay=0.0, always=False, training=True):
        self.fault, self.rank, self.at, self.delay, self.always, self.training = (
            fault,
            rank,
            at,
            delay,
            always,
            training,
        )
        self.passes = 0

    def __call__(self, model, batch):
        time.sleep(self.delay)
        output = classify(model, batch)
        self.passes += model.training == self.training
        marker = Path("fault-done")
        if self.fault and runner.world().rank == self.rank and self.passes == self.at:
            if self.always or not marker.exists():
                marker.touch()
                getattr(self, self.fault)(model, output)
        return output

    def crash(self, model, output):
        raise ZeroDivisionError("a fault in the user's code")

    def kill(self, model, output):
        os.kill(os.getpid(), 9)

    def segfault(self, model, output):
        os.kill(os.getpid(), 11)

    def leave(self, model, output):
        os._exit(0)

    def freeze(self, model, output):
        os.kill(os.getpid(), 19)

    def stall(self, model, output):
        time.sleep(3600)

    def stop_the_sweep(self, model, output):
        os.kill(int(os.environ["RUNNER_LAUNCHER_PID"]), 2)
        time.sleep(1)

    def interrupt(self, model, output):
        os.kill(os.getpid(), 15)
        time.sleep(0.5)

    def nan(self, model, output):
        output["loss"] = output["loss"] * float("nan")

    def nan_gradient(self, model, output):
        output["loss"].register_hook(lambda gradient: gradient * float("nan"))

    def drift(self, model, output):
        model.head.bias.data += 1e-3

    def debug(self, model, output):
        breakpoint()


def greedy(model, batch, most):
    """A device with room for `most` samples."""
    if len(batch[0]) > most:
        raise torch.OutOfMemoryError("CUDA out of memory")
    return classify(model, batch)


# Things for single tests


def prepared(n, seconds=0.0):
    with runner.main_first():
        if not Path("prepared").exists():
            time.sleep(seconds)
            with Path("prepared").open("a") as file:
                print(runner.world().rank, file=file)
    return points(n)


def unequal(n):
    return points(n + runner.world().rank)


def unlike():
    return nn.Linear(FEATURES, CLASSES + runner.world().rank)


def unseeded():
    model = Net()
    model.head.bias.data += runner.world().rank
    return model


def with_token(token):
    Path("token-seen").write_text(token)
    return Net()


def save_logits(view):
    torch.save(view.model(points(4).tensors[0]), view.folder / f"logits-{view.step}-{view.last}.pt")
    view.writer.add_text("note", "from a callback", view.step)


class Carrying:
    """Carries something of each pass into the next, as a recurrent model's hidden state."""

    def __init__(self):
        self.carried = torch.zeros(())

    def __call__(self, model, batch):
        output = classify(model, [batch[0] + self.carried, batch[1]])
        self.carried = batch[0].mean() if model.training else self.carried
        return output

    def state_dict(self):
        return {"carried": self.carried}

    def load_state_dict(self, state):
        self.carried = state["carried"]


class Anchor:
    """A hook that pulls the weights towards those of the step before, on shards."""

    sharded, before = True, None

    def __call__(self, model):
        for name, parameter in model.named_parameters() if self.before else ():
            parameter.lerp_(self.before[name], 0.5)
        self.before = {name: parameter.detach().clone() for name, parameter in model.named_parameters()}

    def state_dict(self):
        return {"before": self.before}

    def load_state_dict(self, state):
        self.before = state["before"]
