"""The model, data and tasks of this run."""

import os
import signal
import time

import torch
from torch import nn

import runner


def model():
    body = nn.Linear(4, 4).requires_grad_(False)
    return nn.ModuleDict({"body": body, "head": nn.Linear(4, 4), "judge": nn.Linear(4, 1)})


def data(n):
    inputs = torch.randn(n, 4, generator=torch.Generator().manual_seed(n))
    return torch.utils.data.TensorDataset(inputs, inputs.argmax(1))


class Tempered(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(1))

    def forward(self, model, batch):
        if model.training and "STOP_AT" in os.environ and runner.progress().step == int(os.environ["STOP_AT"]):
            os.kill(os.getpid(), signal.SIGTERM)
            time.sleep(0.5)
        return nn.functional.cross_entropy(self.scale * model.head(model.body(batch[0])), batch[1])


def judged(model, batch):
    return (model.judge(model.head(batch[0])).squeeze(1) - batch[1]).square().mean()
