"""A Wasserstein GAN with gradient penalty (Gulrajani et al. 2017, algorithm 1) on a ring of eight Gaussians.

    cd examples/wgan
    python -m runner gpus=2 device=cpu

The critic and the generator are two phases. The dataset draws all noise, so any topology gives one result.
`val/generator/miss` is the mean distance from a generated point to the nearest centre; real points have 0.06.
"""

import torch
from torch import nn

NOISE, SPREAD = 2, 0.05
CENTRES = torch.view_as_real(torch.polar(torch.ones(8), torch.arange(8) * torch.pi / 4))


class Ring(torch.utils.data.Dataset):
    def __init__(self, count):
        self.count = count

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return {
            "real": CENTRES[index % 8] + SPREAD * torch.randn(2),
            "critic_noise": torch.randn(NOISE),
            "generator_noise": torch.randn(NOISE),
            "mix": torch.rand(1),
        }


def mlp(inputs, width, outputs):
    hidden = [layer for size in (inputs, width, width) for layer in (nn.Linear(size, width), nn.ReLU())]
    return nn.Sequential(*hidden, nn.Linear(width, outputs))


def networks(width):
    return nn.ModuleDict({"generator": mlp(NOISE, width, 2), "critic": mlp(2, width, 1)})


def critic_loss(model, batch, penalty_weight):
    real, fake = batch["real"], model.generator(batch["critic_noise"]).detach()
    between = (batch["mix"] * real + (1 - batch["mix"]) * fake).requires_grad_()
    (slope,) = torch.autograd.grad(model.critic(between).sum(), between, create_graph=True)
    penalty = (slope.norm(dim=1) - 1).square().mean()
    distance = (model.critic(real) - model.critic(fake)).mean()
    return {"loss": penalty_weight * penalty - distance, "distance": distance, "penalty": penalty}


def generator_loss(model, batch):
    fake = model.generator(batch["generator_noise"])
    miss = (fake.detach()[:, None] - CENTRES.to(fake.device)).norm(dim=2).amin(1).mean()
    return {"loss": -model.critic(fake).mean(), "miss": miss}
