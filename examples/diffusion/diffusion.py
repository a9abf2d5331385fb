"""A denoising diffusion model (Ho et al. 2020, algorithms 1 and 2) of points on a circle.

    cd examples/diffusion
    python -m runner gpus=2 device=cpu

The dataset draws the time and the noise, so any topology gives one result. After each evaluation, a callback draws
points with the moving average of the weights, and writes them to `samples-STEP.csv` in the run's folder.
"""

import numpy
import torch
from torch import nn

TIMES = 100
BETA = torch.linspace(1e-3, 0.2, TIMES)  # the paper's schedule, scaled from 1000 times to 100
ALPHA_BAR = (1 - BETA).cumprod(0)


class NoisyCircle(torch.utils.data.Dataset):
    def __init__(self, count):
        self.count = count

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        point, time, noise = nn.functional.normalize(torch.randn(2), dim=0), torch.randint(TIMES, ()), torch.randn(2)
        return ALPHA_BAR[time].sqrt() * point + (1 - ALPHA_BAR[time]).sqrt() * noise, time, noise


class Denoiser(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.register_buffer("frequencies", TIMES ** -torch.linspace(0, 1, 8), persistent=False)
        hidden = [layer for size in (18, width, width) for layer in (nn.Linear(size, width), nn.SiLU())]
        self.layers = nn.Sequential(*hidden, nn.Linear(width, 2))

    def forward(self, points, time):
        angles = time[:, None] * self.frequencies
        return self.layers(torch.cat([points, angles.sin(), angles.cos()], dim=1))


def task(model, batch):
    noisy, time, noise = batch
    return nn.functional.mse_loss(model(noisy, time), noise)


def sample(view, count):
    device, generator = view.model.frequencies.device, torch.Generator().manual_seed(0)
    points = torch.randn(count, 2, generator=generator)
    for time in reversed(range(TIMES)):
        noise = view.model(points.to(device), torch.full((count,), time, device=device)).cpu()
        points = (points - BETA[time] / (1 - ALPHA_BAR[time]).sqrt() * noise) / (1 - BETA[time]).sqrt()
        if time:
            points += BETA[time].sqrt() * torch.randn(count, 2, generator=generator)
    numpy.savetxt(view.folder / f"samples-{view.step}.csv", points.numpy(), delimiter=",")
    view.writer.add_scalar("samples/miss", (points.norm(dim=1) - 1).abs().mean(), view.step)
