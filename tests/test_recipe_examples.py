"""The examples that follow a paper, against that paper's algorithm as a loop in one process of plain PyTorch."""

import copy
import itertools
import math
import runpy
import shutil

import numpy
import plain
import pytest
import torch
from harness import ROOT, result, series
from safetensors.torch import load_file
from torch.nn import functional
from torch.utils.data import default_collate

from runner.zoo.gpt import GPT

SHORT = {
    "wgan": ["model.width=16", "train.steps=12", "data.val.count=64"],
    "pinn": ["vars.points=50", "vars.adam_steps=5", "train.steps=7", "phases.lbfgs.optimizer.max_iter=4"],
    "diffusion": ["model.width=16", "train.steps=8", "data.val.count=64"],
    "muon": ["model.width=16", "model.depth=2", "data.context=8", "train.steps=6", "eval.batches=1"],
}


def install(project, name):
    """Copy an example into the project, and return what its module defines."""
    shutil.copytree(
        ROOT / "examples" / name, project.path, dirs_exist_ok=True, ignore=shutil.ignore_patterns("outputs")
    )
    module = project / f"{name}.py"
    return runpy.run_path(str(module)) if module.exists() else {}


def run_short(project, name, *overrides):
    project.run(*SHORT[name], "device=cpu", "log.every_steps=1", "out=run", *overrides)
    return project / "run"


def batches(dataset, size):
    """The first epoch, shuffled and seeded as docs/same-result.md says."""
    order = torch.randperm(len(dataset), generator=torch.Generator().manual_seed(plain.seed(0, "order", 0))).tolist()
    samples = ((plain.seed(0, "train", 0, position), dataset[index])[1] for position, index in enumerate(order))
    while group := list(itertools.islice(samples, size)):
        yield default_collate(group)


def update(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss.item()


def assert_as_loop(folder, losses, model, tolerance=1e-5):
    for name, by_step in losses.items():
        assert dict(series(folder, name)) == pytest.approx(by_step, abs=tolerance), name
    torch.testing.assert_close(
        load_file(folder / "model.safetensors"), dict(model.state_dict()), atol=tolerance, rtol=0
    )


def test_wgan_takes_five_critic_steps_before_each_generator_step(project):
    example = install(project, "wgan")
    folder = run_short(project, "wgan", "gpus=3", "strategy=fsdp", "train.micro_batch_size=9")

    torch.manual_seed(0)
    model = example["networks"](16)
    generator, critic = model.generator, model.critic
    for_generator, for_critic = (torch.optim.Adam(part.parameters(), 1e-3, (0.0, 0.9)) for part in (generator, critic))
    generator_losses, critic_losses = {}, {}
    for step, batch in zip(range(1, 13), batches(example["Ring"](64000), 64), strict=False):
        if len(critic_losses) in (5, 10):
            generator_losses[step] = update(for_generator, -critic(generator(batch["generator_noise"])).mean())
        real, fake = batch["real"], generator(batch["critic_noise"]).detach()
        between = torch.lerp(fake, real, batch["mix"]).requires_grad_()
        (slope,) = torch.autograd.grad(critic(between), between, torch.ones(64, 1), create_graph=True)
        penalty = (slope.norm(dim=1) - 1) ** 2
        critic_losses[step] = update(for_critic, ((critic(fake) - critic(real))[:, 0] + 0.1 * penalty).mean())
    assert_as_loop(folder, {"train/generator/loss": generator_losses, "train/critic/loss": critic_losses}, model)


def test_pinn_trains_with_adam_and_then_lbfgs(project):
    example = install(project, "pinn")
    folder = run_short(project, "pinn", "gpus=3", "strategy=fsdp")

    plain.seed(0, "data")
    inside, start, wall = example["points"](50).tensors
    torch.manual_seed(0)
    model = example["network"](20)

    def closure():
        model.zero_grad()
        x, t = (column.clone().requires_grad_() for column in inside.T)
        u_x, u_t = torch.autograd.grad(model(torch.stack([x, t], 1)).sum(), (x, t), create_graph=True)
        (u_xx,) = torch.autograd.grad(u_x.sum(), x, create_graph=True)
        errors = u_t - 0.1 * u_xx, model(start) - torch.sin(math.pi * start[:, 0]), model(wall)
        loss = sum((error**2).mean() for error in errors)
        loss.backward()
        return loss.detach()

    adam = torch.optim.Adam(model.parameters(), 0.01)
    lbfgs = torch.optim.LBFGS(model.parameters(), max_iter=4, history_size=50, line_search_fn="strong_wolfe")
    losses = {
        "train/adam/loss": {step: adam.step(closure).item() for step in range(1, 6)},
        "train/lbfgs/loss": {step: lbfgs.step(closure).item() for step in (6, 7)},
    }
    assert_as_loop(folder, losses, model, tolerance=2e-4)


def test_pinn_finds_the_known_solution(project):
    example = install(project, "pinn")
    project.run("device=cpu", "threads=1", "out=run")
    model = example["network"](20)
    model.load_state_dict(load_file(project / "run/model.safetensors"))
    grid = torch.cartesian_prod(torch.linspace(-1, 1, 41), torch.linspace(0, 1, 21))
    truth = torch.sin(math.pi * grid[:, 0]) * torch.exp(-0.1 * math.pi**2 * grid[:, 1])
    assert (model(grid) - truth).norm() / truth.norm() < 0.01
    assert result(project / "run")["metrics"]["val/lbfgs/error"] < 0.003


def test_diffusion_exports_and_samples_from_the_moving_average(project):
    example = install(project, "diffusion")
    folder = run_short(project, "diffusion", "nodes=2", "gpus=2", "strategy=hsdp")

    torch.manual_seed(0)
    model = example["Denoiser"](16)
    average, adam, losses = copy.deepcopy(model).requires_grad_(False), torch.optim.Adam(model.parameters(), 5e-3), {}
    for step, (noisy, time, noise) in zip(range(1, 9), batches(example["NoisyCircle"](64000), 64), strict=False):
        losses[step] = update(adam, ((noise - model(noisy, time)) ** 2).mean())
        for slow, fast in zip(average.parameters(), model.parameters(), strict=True):
            slow.copy_(0.99 * slow + 0.01 * fast.detach())
    assert_as_loop(folder, {"train/loss": losses}, average)

    torch.manual_seed(0)
    points, alpha = torch.randn(256, 2), 1 - torch.linspace(1e-3, 0.2, 100)
    for time in range(99, -1, -1):
        noise = average(points, torch.full((256,), time))
        mean = (points - (1 - alpha[time]) / (1 - alpha[: time + 1].prod()).sqrt() * noise) / alpha[time].sqrt()
        points = mean + (1 - alpha[time]).sqrt() * torch.randn(256, 2) * (time > 0)
    drawn = torch.from_numpy(numpy.loadtxt(folder / "samples-8.csv", delimiter=",", dtype="float32"))
    torch.testing.assert_close(drawn, points, atol=0.02, rtol=1e-3)  # an untrained model's points reach the hundreds


def test_muon_trains_the_matrices_of_the_blocks_and_adamw_the_rest(project):
    install(project, "muon")
    folder = run_short(project, "muon", "gpus=2", "strategy=fsdp", "scheduler.warmup_steps=2")

    torch.manual_seed(0)
    model = GPT(vocabulary=256, context=8, width=16, depth=2, heads=4, dropout=0.0)
    matrices = [parameter for parameter in model.blocks.parameters() if parameter.ndim == 2]
    vectors = [parameter for parameter in model.parameters() if parameter.ndim == 1]
    tables = [model.tokens.weight, model.positions.weight]  # the head is tied to the tokens
    optimizers = [
        torch.optim.Muon(matrices, lr=0.02, weight_decay=0.0),
        torch.optim.AdamW([{"params": tables}, {"params": vectors, "weight_decay": 0.0}], lr=3e-3, weight_decay=0.01),
    ]
    cosine = {"scheduler": {"_target_": "cosine", "warmup_steps": 2, "final_ratio": 0.1}}
    schedulers = [plain.scheduler_for(cosine, optimizer, 6) for optimizer in optimizers]
    text = plain.make({"_target_": "runner.zoo.datasets.Text", "split": "train", "path": None, "context": 8})
    losses, first = {}, copy.deepcopy(model.state_dict())
    for step, (tokens, targets) in zip(range(1, 7), batches(text, 32), strict=False):
        model.zero_grad()
        loss = functional.cross_entropy(model(tokens).flatten(0, 1), targets.flatten())
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        for stepper in optimizers + schedulers:
            stepper.step()
        losses[step] = loss.item()
    assert dict(series(folder, "train/loss")) == pytest.approx(losses, abs=2e-3)
    # Muon orthogonalises in bf16, which magnifies rounding: this loop with each batch in two passes is itself off by
    # 11% of the way that a matrix has moved.
    weights = load_file(folder / "model.safetensors")
    for name, last in model.state_dict().items():
        assert (weights[name] - last).norm() < 0.25 * (last - first[name]).norm(), name


@pytest.mark.parametrize("name", ["wgan", "pinn", "diffusion", "muon"])
def test_verify_finds_no_difference(project, name):
    install(project, name)
    project.run("verify", *SHORT[name], "device=cpu", "gpus=2", "strategy=zero1")
