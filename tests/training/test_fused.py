"""Adam's kernel, called directly, beside PyTorch's own step."""

import copy
import functools
import random

import pytest
import torch
from torch import nn
from torch.optim import optimizer as base

from runner.training import fused


@pytest.mark.parametrize("seed", range(8))
def test_it_is_pytorchs_step_bit_for_bit(seed):
    draw, direct = random.Random(seed), 0
    torch.manual_seed(seed)
    kind, maximize = draw.choice([torch.optim.Adam, torch.optim.AdamW]), draw.random() < 0.5
    models = [model := nn.Sequential(nn.Linear(5, 7), nn.Linear(7, 2)), copy.deepcopy(model)]
    optimizers = [
        kind(
            [{"params": each[0].parameters(), "lr": 0.1}, {"params": each[1].parameters(), "betas": (0.5, 0.9)}],
            weight_decay=0.2,
            maximize=maximize,
            fused=True,
        )
        for each in models
    ]
    schedulers = [torch.optim.lr_scheduler.ExponentialLR(each, 0.9) for each in optimizers]
    for _ in range(12):
        for ours, theirs in zip(*(each.parameters() for each in models), strict=True):
            ours.grad = theirs.grad = torch.randn_like(ours) if draw.random() < 0.7 else None
        direct += (done := fused.step(optimizers[0]))
        for optimizer in optimizers[done:]:
            optimizer.step()
        for scheduler in schedulers:
            scheduler.step()
    assert direct > 3
    torch.testing.assert_close(*(each.state_dict() for each in models), atol=0, rtol=0)
    torch.testing.assert_close(*(each.state_dict()["state"] for each in optimizers), atol=0, rtol=0)


def test_a_step_that_someone_watches_is_left_to_pytorch():
    weight = nn.Parameter(torch.ones(3))
    adam, weight.grad = torch.optim.AdamW([weight], fused=True), torch.ones(3)
    adam.step()
    for register in (
        adam.register_step_pre_hook,
        adam.register_step_post_hook,
        base.register_optimizer_step_pre_hook,
        base.register_optimizer_step_post_hook,
    ):
        assert fused.step(adam)
        with register(print):
            assert not fused.step(adam)
    step = adam.step
    adam.step = functools.wraps(step)(lambda: step())
    assert not fused.step(adam)
