"""A small GAN and a grid of settings, for the runner to build by name and, as a script, in Lightning."""

import json
import os
import sys
import time
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset

GAN_STEPS, GRID_STEPS, BATCH = 600, 1350, 64
RATES, WIDTHS, DEPTHS = (1e-4, 1e-3, 1e-2), (16, 64, 256), (1, 2, 3)
began = []


def mlp(inputs, width, depth, outputs):
    torch.manual_seed(0)
    layers = [layer for size in [inputs, *[width] * depth][:depth] for layer in (nn.Linear(size, width), nn.ReLU())]
    return nn.Sequential(*layers, nn.Linear(width, outputs))


def points(samples, seed):
    teacher = mlp(32, 64, 2, 10).requires_grad_(False)
    inputs = 3 * torch.randn(samples, 32, generator=torch.Generator().manual_seed(seed))
    return TensorDataset(inputs, teacher(inputs).argmax(1))


def gan():
    return nn.ModuleDict({"generator": mlp(16, 128, 2, 2), "critic": mlp(2, 128, 2, 1)})


def ring():
    return TensorDataset(functional.normalize(torch.randn(GAN_STEPS * BATCH, 2)), torch.randn(GAN_STEPS * BATCH, 16))


def critic_loss(model, batch):
    began.append(time.perf_counter())
    if len(began) == GAN_STEPS and os.environ.get("LOCAL_RANK", "0") == "0":
        Path(os.environ["BENCHMARK_REPORT"]).write_text(json.dumps((began[-1] - began[100]) / (GAN_STEPS - 101) * 1000))
    fake = model.generator(batch[1]).detach()
    return (functional.softplus(-model.critic(batch[0])) + functional.softplus(model.critic(fake))).mean()


def generator_loss(model, batch):
    return functional.softplus(-model.critic(model.generator(batch[1]))).mean()


def gan_in_lightning(ranks):
    import lightning

    class Job(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model, self.automatic_optimization = gan(), False

        def training_step(self, batch, index):
            for optimizer, task in zip(self.optimizers(), (critic_loss, generator_loss), strict=True):
                self.toggle_optimizer(optimizer)
                self.manual_backward(loss := task(self.model, batch))
                self.log(task.__name__, loss)
                optimizer.step()
                optimizer.zero_grad()
                self.untoggle_optimizer(optimizer)

        def configure_optimizers(self):
            return [torch.optim.AdamW(part.parameters(), lr=1e-3) for part in (self.model.critic, self.model.generator)]

    strategy = "ddp_find_unused_parameters_true" if ranks > 1 else "auto"
    lightning.Trainer(accelerator="cpu", devices=ranks, strategy=strategy, max_epochs=1).fit(
        Job(), DataLoader(ring(), BATCH // ranks)
    )


def grid_in_optuna(worker):
    """One of two processes that share a study. Each trial reports at the runner's three rungs."""
    import lightning
    import optuna

    class Job(lightning.LightningModule):
        def __init__(self, trial):
            super().__init__()
            self.trial, self.rate = trial, trial.suggest_categorical("rate", RATES)
            self.model = mlp(
                32, trial.suggest_categorical("width", WIDTHS), trial.suggest_categorical("depth", DEPTHS), 10
            )

        def training_step(self, batch, index):
            return functional.cross_entropy(self.model(batch[0]), batch[1])

        def on_train_batch_end(self, *_):
            if self.global_step in (GRID_STEPS // 27, GRID_STEPS // 9, GRID_STEPS // 3, GRID_STEPS):
                self.score = functional.cross_entropy(self.model(validation[0]), validation[1]).item()
                self.trial.report(self.score, self.global_step)
                if self.global_step < GRID_STEPS and self.trial.should_prune():
                    raise optuna.TrialPruned

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), lr=self.rate)

    def objective(trial):
        lightning.Trainer(accelerator="cpu", max_steps=GRID_STEPS).fit(
            job := Job(trial), DataLoader(data, BATCH, shuffle=True)
        )
        return job.score

    data, validation = points(GRID_STEPS * BATCH, 1), points(1024, 2).tensors
    grid = {"rate": RATES, "width": WIDTHS, "depth": DEPTHS}
    pruner = optuna.pruners.SuccessiveHalvingPruner(GRID_STEPS // 27, reduction_factor=3)
    time.sleep(worker)  # one at a time makes the database
    study = optuna.create_study(
        storage="sqlite:///study.db",
        study_name="grid",
        load_if_exists=True,
        sampler=optuna.samplers.GridSampler(grid),
        pruner=pruner,
    )
    study.optimize(objective)
    Path(os.environ["BENCHMARK_REPORT"]).write_text(json.dumps(study.best_value))


if __name__ == "__main__":
    {"gan": gan_in_lightning, "grid": grid_in_optuna}[sys.argv[1]](int(sys.argv[2]))
