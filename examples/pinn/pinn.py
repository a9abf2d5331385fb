"""A physics-informed network (Raissi et al. 2019) for the heat equation, trained with Adam and then LBFGS.

    cd examples/pinn
    python -m runner gpus=2 device=cpu

It solves u_t = DIFFUSIVITY * u_xx for x in [-1, 1] and t in [0, 1], with u(x, 0) = sin(pi x) and u(+-1, t) = 0.
Each step takes all points, as LBFGS needs. `val/lbfgs/error` is the mean distance from the known solution.
"""

import torch
from torch import nn

DIFFUSIVITY = 0.1


def solution(points):
    x, t = points.unbind(1)
    return torch.sin(torch.pi * x) * torch.exp(-DIFFUSIVITY * torch.pi**2 * t)


def points(count):
    """A sample is three points (x, t): one inside, one at the start and one on a wall."""
    inside, start, wall = torch.rand(3, count, 2) * torch.tensor([2.0, 1.0]) - torch.tensor([1.0, 0.0])
    start[:, 1] = 0
    wall[:, 0] = wall[:, 0].sign()
    return torch.utils.data.TensorDataset(inside, start, wall)


def network(width):
    hidden = [layer for size in (2, width, width) for layer in (nn.Linear(size, width), nn.Tanh())]
    return nn.Sequential(*hidden, nn.Linear(width, 1), nn.Flatten(0))


def derivative(values, inputs):
    return torch.autograd.grad(values.sum(), inputs, create_graph=True)[0]


def task(model, batch):
    inside, start, wall = batch
    inside = inside.detach().requires_grad_()
    u = model(inside)
    u_x, u_t = derivative(u, inside).unbind(1)
    u_xx = derivative(u_x, inside)[:, 0]
    residual = (u_t - DIFFUSIVITY * u_xx).square().mean()
    conditions = (model(start) - torch.sin(torch.pi * start[:, 0])).square().mean() + model(wall).square().mean()
    error = (u - solution(inside)).abs().mean()  # only logged
    return {"loss": residual + conditions, "residual": residual, "error": error}
