"""Faults for `verify` to find, each as someone might write it; and sound code that looks suspicious."""

import os
import time

import lab
import recipes
import torch
from torch import nn
from torch.nn import functional

import runner


def summed(model, batch):
    return functional.cross_entropy(model(batch[0]), batch[1], reduction="sum")


def uncounted(model, batch):
    mask = batch[0][:, 0] > -0.3
    return (functional.cross_entropy(model(batch[0]), batch[1], reduction="none") * mask).sum() / mask.sum().clamp(
        min=1
    )


def balanced(model, batch):
    logits = model(batch[0])
    return functional.cross_entropy(logits, batch[1]) + 0.3 * logits.softmax(1).mean(0).square().sum()


def centred(model, batch):
    return lab.classify(model, (batch[0] - batch[0].mean(0), batch[1]))


def by_rank(model, batch):
    return lab.classify(model, batch)["loss"] / runner.world().size


class WarmingUp:
    calls = 0

    def __call__(self, model, batch):
        self.calls += 1
        return lab.classify(model, batch)["loss"] * min(1, self.calls / 50)


class Forgetful(torch.optim.SGD):
    steps = 0

    def step(self, closure=None):
        self.steps += 1
        for group in self.param_groups:
            group["lr"] = 0.1 / self.steps
        super().step()


class Shrinking:
    calls = 0

    def __call__(self, model):
        self.calls += 1
        model.head.weight *= 1 - 0.01 * self.calls


class Annealing(lab.Net):
    sharpness = 1.0

    def forward(self, inputs):
        self.sharpness *= 1.1 if self.training else 1
        return super().forward(inputs) * self.sharpness


class Tracking(lab.Net):
    def __init__(self):
        super().__init__()
        self.register_buffer("centre", torch.zeros(lab.FEATURES))

    def forward(self, inputs):
        logits = super().forward(inputs - self.centre)
        self.centre.lerp_(inputs.mean(0), 0.5 * self.training)
        return logits


class Tiring(lab.Augmented):
    read = 0

    def __getitem__(self, index):
        self.read += 1
        return self.points[index][0] + 0.05 * self.read, self.points[index][1]


class Clocked(lab.Augmented):
    def __getitem__(self, index):
        return self.points[index][0] + (time.time_ns() + os.getpid()) % 997 / 997, self.points[index][1]


def diffusing(model, batch):
    noise = torch.randn_like(batch[0]) * torch.randint(1, 5, (len(batch[0]), 1))
    return functional.mse_loss(model(functional.dropout(batch[0], 0.2) + noise), noise[:, : lab.CLASSES])


def attending():
    layer = nn.TransformerEncoderLayer(2, 1, 8, batch_first=True)
    return nn.Sequential(nn.Unflatten(1, (3, 2)), layer, nn.Flatten(), nn.BatchNorm1d(6), recipes.lab.Net(dropout=0.3))


def too_large(model, batch):
    if runner.world().size == 1:
        raise torch.OutOfMemoryError("CUDA out of memory")
    return lab.classify(model, batch)
