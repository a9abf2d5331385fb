"""Users write today's Python: lazy imports, annotations that are never evaluated, and frozen dicts."""

import builtins

import pytest
import torch
from cases import SGD, case
from harness import assert_as_plain, series
from safetensors.torch import load_file

from runner.data import trees

MODERN = """
lazy import not_installed
lazy import noise
lazy from noise import OTHER
import lab
import torch


class Rows:
    def __init__(self, n: Count, seed: Seed = 0, scale: float = 0.0):
        self.points, self.scale = lab.points(n, seed), scale

    def __len__(self):
        return len(self.points)

    def __getitem__(self, index):
        if index < 0:
            not_installed.complain()
        inputs, target = self.points[index]
        seldom = OTHER.random() if index == 20 else 0
        return inputs + self.scale * (noise.draw() + seldom), target


class SGD(torch.optim.SGD):
    def step(self, closure: Closure = None):
        return super().step(closure)


def task(model: Model, batch: Batch) -> Output:
    return frozendict(lab.classify(model, batch))
"""
NOISE = """
import random

OWN, OTHER = random.Random(), random.Random()


def draw():
    return OWN.random()
"""


def test_it_trains_as_older_code_does_and_generators_of_other_modules_are_seeded(project):
    project.write("modern.py", MODERN)
    project.write("noise.py", NOISE)
    older = case(optimizer=SGD)
    modern = case(
        data={"train": {"_target_": "modern.Rows", "n": 37, "scale": 0}},
        task={"_target_": "modern.task"},
        optimizer=SGD | {"_target_": "modern.SGD"},
    )
    project.run("-m", project.define(modern), "data.train.scale=0,1", "gpus=1,2", "strategy=fsdp", "out=sweep")
    folders = [project / f"sweep/{number}" for number in range(4)]
    assert_as_plain(folders[1], older)
    torch.testing.assert_close(*(load_file(each / "model.safetensors") for each in folders[2:]))
    assert dict(series(folders[2], "train/loss")) != pytest.approx(dict(series(folders[0], "train/loss")))


def test_a_frozen_dict_is_a_container_like_any_other():
    frozen = builtins.frozendict
    moved = trees.map_tensors(lambda tensor: tensor.tolist(), frozen(inner=[torch.ones(1)]))
    assert type(moved) is frozen and moved == {"inner": [[1.0]]}
