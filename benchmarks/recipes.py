"""A small GAN and a grid of settings, for the runner to build by name and, as a script, in its rivals."""

import json
import os
import sys
import time
from itertools import chain, repeat
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset

GAN_STEPS, GRID_SAMPLES, BATCH = 600, 86_400, 64
GRID = {"rate": (1e-4, 1e-3, 1e-2), "width": (16, 64, 256), "depth": (1, 2, 3)}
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


def grid_in_optuna(steps, worker):
    """One of two processes that share a study. Each trial reports at the runner's three rungs."""
    import lightning
    import optuna

    class Job(lightning.LightningModule):
        def __init__(self, trial):
            super().__init__()
            self.rate, width, depth = (trial.suggest_categorical(*each) for each in GRID.items())
            self.trial, self.model = trial, mlp(32, width, depth, 10)

        def training_step(self, batch, index):
            return functional.cross_entropy(self.model(batch[0]), batch[1])

        def on_train_batch_end(self, *_):
            if self.global_step in (steps // 27, steps // 9, steps // 3, steps):
                self.score = functional.cross_entropy(self.model(validation[0]), validation[1]).item()
                self.trial.report(self.score, self.global_step)
                if self.global_step < steps and self.trial.should_prune():
                    raise optuna.TrialPruned

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), lr=self.rate)

    def objective(trial):
        lightning.Trainer(accelerator="cpu", max_steps=steps).fit(
            job := Job(trial), DataLoader(data, BATCH, shuffle=True)
        )
        return job.score

    data, validation = points(GRID_SAMPLES, 1), points(1024, 2).tensors
    pruner = optuna.pruners.SuccessiveHalvingPruner(steps // 27, reduction_factor=3)
    time.sleep(worker)  # one at a time makes the database
    study = optuna.create_study(
        storage="sqlite:///study.db",
        study_name="grid",
        load_if_exists=True,
        sampler=optuna.samplers.GridSampler(GRID),
        pruner=pruner,
    )
    study.optimize(objective)
    Path(os.environ["BENCHMARK_REPORT"]).write_text(json.dumps(study.best_value))


def grid_in_ray(steps):
    """ASHA around a plain loop, two trials at a time."""
    import ray
    from ray import tune

    def train(config):
        data, validation = points(GRID_SAMPLES, 1), points(1024, 2).tensors
        model = mlp(32, config["width"], config["depth"], 10)
        optimizer = torch.optim.AdamW(model.parameters(), lr=config["rate"])
        batches = chain.from_iterable(repeat(DataLoader(data, BATCH, shuffle=True)))
        for step, (inputs, targets) in zip(range(1, steps + 1), batches, strict=False):
            functional.cross_entropy(model(inputs), targets).backward()
            optimizer.step()
            optimizer.zero_grad()
            if step in (steps // 27, steps // 9, steps // 3, steps):
                tune.report(
                    {"step": step, "loss": functional.cross_entropy(model(validation[0]), validation[1]).item()}
                )

    ray.init(num_cpus=2, include_dashboard=False, _node_ip_address="127.0.0.1")
    asha = tune.schedulers.ASHAScheduler("step", max_t=steps, grace_period=steps // 27, reduction_factor=3)
    results = tune.Tuner(
        train,
        param_space={name: tune.grid_search(list(values)) for name, values in GRID.items()},
        tune_config=tune.TuneConfig(metric="loss", mode="min", scheduler=asha, reuse_actors=True),
        run_config=tune.RunConfig(storage_path=os.getcwd(), verbose=0),
    ).fit()
    Path(os.environ["BENCHMARK_REPORT"]).write_text(json.dumps(results.get_best_result().metrics["loss"]))


if __name__ == "__main__":
    {"gan": gan_in_lightning, "optuna": grid_in_optuna, "ray": grid_in_ray}[sys.argv[1]](*map(int, sys.argv[2:]))
