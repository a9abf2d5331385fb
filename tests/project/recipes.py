"""A user's less usual recipes. Like lab.py, they know nothing of the runner, unless they are about its helpers."""

import copy
import os

import lab
import torch
from torch import nn
from torch.nn import functional

import runner


class GAN(nn.Module):
    def __init__(self):
        super().__init__()
        self.generator, self.critic = lab.Net(), lab.Net()
        self.widen = nn.Linear(lab.CLASSES, lab.FEATURES)

    def fake(self, real):
        return self.widen(self.generator(real.flip(1)))


def critic_loss(model, batch):
    return (model.critic(model.fake(batch[0]).detach()) - model.critic(batch[0])).tanh().mean()


def penalised_critic_loss(model, batch):
    real = batch[0].clone().requires_grad_()
    (slope,) = torch.autograd.grad(model.critic(real).sum(), real, create_graph=True)
    return critic_loss(model, batch) + (slope.norm(dim=1) - 1).square().mean()


def generator_loss(model, batch):
    return -model.critic(model.fake(batch[0])).tanh().mean()


class Precise(lab.Net):
    """A line search magnifies the rounding of fp32."""

    def __init__(self):
        super().__init__()
        self.double()

    def forward(self, inputs):
        return super().forward(inputs.double())


class Pair(nn.Module):
    def __init__(self):
        super().__init__()
        self.student = lab.Net()
        self.teacher = copy.deepcopy(self.student).requires_grad_(False)

    def forward(self, inputs):
        return self.student(inputs)


def distil(model, batch):
    return lab.classify(model, batch)["loss"] + functional.mse_loss(model(batch[0]), model.teacher(batch[0]))


def distil_and_follow(model, batch):
    """Writes through `.data`, which leaves no trace."""
    if model.training:
        for slow, fast in zip(model.teacher.parameters(), model.student.parameters(), strict=True):
            slow.data.mul_(0.7).add_(fast.data, alpha=0.3)
    return distil(model, batch)


class Follow:
    """A hook with state, which reads whole gradients, calls the model, and changes weights across their rows."""

    def __init__(self):
        self.calls = 0

    def before_step(self, model):
        gradient = model.student.blocks[0].linear.weight.grad
        gradient -= gradient.mean(0)

    def after_step(self, model):
        self.calls += 1
        for slow, fast in zip(model.teacher.parameters(), model.student.parameters(), strict=True):
            slow.lerp_(fast, 1 / (1 + self.calls))
        weight = dict(model.named_parameters())["student.head.weight"]
        weight.data = weight / weight.norm() + 0.01 * model(torch.ones(1, lab.FEATURES, device=weight.device)).mean()

    def state_dict(self):
        return {"calls": self.calls}

    def load_state_dict(self, state):
        self.calls = state["calls"]


class Tempered(nn.Module):
    """A task with a parameter, which asks for the step."""

    def __init__(self):
        super().__init__()
        self.temperature = nn.Parameter(torch.ones(lab.CLASSES))

    def forward(self, model, batch):
        loss = functional.cross_entropy(model(batch[0]) * self.temperature, batch[1])
        return loss * (1 + runner.progress().step / 10) if self.training else loss


class Caching(lab.Net):
    """Keeps a second reference to a weight, and a buffer that takes its shape in the first pass."""

    def __init__(self):
        super().__init__()
        self.cached = [self.head.weight]
        self.register_buffer("scales", torch.empty(0))

    def forward(self, inputs):
        if not self.scales.numel():
            self.scales = torch.linspace(1, 2, lab.CLASSES, device=inputs.device)
        return (super().forward(inputs) + self.cached[0].sum(1)) * self.scales


class Unit(torch.optim.Optimizer):
    """Looks across tensors, and counts its steps under a key that is no parameter."""

    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr})

    @torch.no_grad()
    def step(self):
        self.state["taken"] = self.state.get("taken", 0) + 1
        moving = [(p, group["lr"]) for group in self.param_groups for p in group["params"]]
        length = sum(p.grad.square().sum() for p, _ in moving).sqrt()
        for parameter, rate in moving:
            parameter.data = parameter - parameter.grad * rate / length / self.state["taken"]


class Sharp(torch.optim.SGD):
    """As SAM: it needs a closure without saying so, and the first gradients before that."""

    @torch.no_grad()
    def step(self, closure=None):
        shifts = {p: 0.05 * p.grad for group in self.param_groups for p in group["params"]}
        for parameter, shift in shifts.items():
            parameter += shift
        torch.enable_grad()(closure)()
        for parameter, shift in shifts.items():
            parameter -= shift
        super().step()


def weighted(model, batch, class_weights):
    return functional.cross_entropy(model(batch[0]), batch[1], torch.tensor(class_weights))


class Pruned(lab.Net):
    """A frozen mask, a gradient hook, a flag on a parameter, a closure over others, and spectral normalisation."""

    def __init__(self):
        super().__init__()
        self.mask = nn.Parameter((torch.arange(64.0) % 2).view(8, 8), requires_grad=False)
        self.head.weight.register_hook(lambda gradient: gradient * 0.5)
        self.first[0].weight.penalised = True
        kept = list(self.blocks[1].norm.parameters())
        self.size = lambda: sum(each.square().sum() for each in kept)
        nn.utils.spectral_norm(self.blocks[2].linear)

    def forward(self, inputs):
        flagged = sum(each.abs().mean() for each in self.parameters() if getattr(each, "penalised", False))
        return self.head(self.embed(inputs) @ self.mask) * (1 + 0.01 * self.size() + flagged)


class Regrow:
    """Moves the mask's ones, which leaves their sum, and remembers the parameters that it first saw."""

    seen = None

    def before_step(self, model):
        pass

    def after_step(self, model):
        self.seen = self.seen or list(model.blocks[0].parameters())
        for each in self.seen:
            each.clamp_(-0.3, 0.3)
        model.mask.data = model.mask.flatten().roll(1).view(8, 8)


class Weighted(nn.Module):
    """Keeps a setting in a buffer, beside true state."""

    def __init__(self, weight):
        super().__init__()
        self.register_buffer("weight", torch.tensor(weight))
        self.register_buffer("calls", torch.tensor(0))

    def forward(self, model, batch):
        self.calls += self.training
        return {
            "loss": lab.classify(model, batch)["loss"] * self.weight,
            "weight": self.weight,
            "calls": self.calls.clone(),
        }


def failing(view):
    if os.path.exists("broken"):
        raise FileNotFoundError("no folder for plots")
    (view.folder / f"called-{view.step}").touch()
