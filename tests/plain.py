"""The expected values: a case trained in one process with plain PyTorch, seeded as docs/same-result.md says."""

import dataclasses
import fnmatch
import functools
import hashlib
import inspect
import itertools
import json
import math
import pkgutil
import random
from collections.abc import Mapping

import numpy
import torch
from torch.utils.data import IterableDataset, default_collate


@dataclasses.dataclass
class Expected:
    losses: list
    rates: list
    norms: list
    evaluations: dict  # by step
    test: dict
    weights: dict
    model: torch.nn.Module


def seed(*parts):
    number = int.from_bytes(hashlib.blake2b("/".join(map(str, parts)).encode()).digest()[:4])
    seed_everything(number)
    return number


def seed_everything(number):
    torch.manual_seed(number)
    numpy.random.seed(number)
    random.seed(number)


def make(node, *args):
    options = {key: value for key, value in node.items() if key not in ("_target_", "no_decay", "groups", "interval")}
    target = pkgutil.resolve_name(node["_target_"])
    return target(*args, **options)


def function(node):
    target = pkgutil.resolve_name(node["_target_"])
    options = {key: value for key, value in node.items() if key != "_target_"}
    return target() if inspect.isclass(target) else functools.partial(target, **options)


def batches(case, name, epoch):
    """Lists of samples."""
    base, size, data = case.get("seed", 0), case["train"]["batch_size"], case["data"]
    dataset, training = make(data[name]), name == "train"
    order_seed = seed(base, "order", epoch)
    if isinstance(dataset, IterableDataset):
        stream, positions = iter(dataset), itertools.count()

        def draw():
            seed(base, name, epoch, next(positions))
            return next(stream, None)

        samples = iter(draw, None)
        yield from iter(lambda: list(itertools.islice(samples, size)), [])
        return
    order = list(range(len(dataset)))
    if training and data.get("sampler"):
        order = list(make(data["sampler"], dataset))
    elif training and case["train"].get("shuffle", True):
        order = torch.randperm(len(dataset), generator=torch.Generator().manual_seed(order_seed)).tolist()
    groups = order if isinstance(order[0], list) else [order[i : i + size] for i in range(0, len(order), size)]
    positions = itertools.count()
    for group in groups:
        if len(group) == size or not (training and case["train"].get("drop_last")):
            yield [(seed(base, name, epoch, next(positions)), dataset[index])[1] for index in group]


def optimizer_for(case, model):
    node, groups = case["optimizer"], []
    for name, parameter in model.named_parameters():
        group = {"params": [parameter], "own": False}
        for options in reversed(node.get("groups", {}).values()):
            if fnmatch.fnmatch(name, options["match"]):
                group |= {"lr": options["lr"], "own": True}
        if node.get("no_decay") and parameter.ndim < 2:
            group["weight_decay"] = 0.0
        groups.append(group)
    return make(node, sorted(groups, key=lambda group: group["own"]))


def scheduler_for(case, optimizer, steps):
    node = case.get("scheduler")
    if not node:
        return None
    if not node["_target_"].endswith("cosine"):
        return make(node, optimizer)
    warm, floor = node["warmup_steps"], node["final_ratio"]
    return torch.optim.lr_scheduler.LambdaLR(
        optimizer,
        lambda k: (
            (k + 1) / warm
            if k < warm
            else floor + (1 - floor) * math.cos(math.pi / 2 * (k - warm) / (steps - warm)) ** 2
        ),
    )


def train(case):
    return _train(json.dumps(case))


@functools.cache
def _train(text):
    case = json.loads(text)
    settings, task = case["train"], function(case["task"])
    collate = function(case["data"]["collate"]) if case["data"].get("collate") else default_collate

    def forward(samples):
        output = task(model, collate(samples))
        return output if isinstance(output, Mapping) else {"loss": output}

    @torch.no_grad()
    def score(name):
        if not case["data"].get(name):
            return {}
        model.eval()
        every = list(batches(case, name, 0))
        outputs = [(forward(samples), len(samples)) for samples in every]
        model.train()
        counted = [(output, float(output.get("count", size))) for output, size in outputs if output.get("count", 1)]
        figures = {"samples": sum(map(len, every))}
        for key, value in outputs[0][0].items():
            if isinstance(value, tuple):
                columns = zip(*(output[key] for output, _ in outputs), strict=True)
                figures[key] = float(make(case["eval"]["metrics"][key])(*map(torch.cat, columns)))
            elif key != "count":
                figures[key] = sum(float(output[key]) * n for output, n in counted) / sum(n for _, n in counted)
        return {f"{name}/{key}": value for key, value in figures.items()}

    seed_everything(case.get("seed", 0))
    model = make(case["model"])
    if any(map(torch.nn.parameter.is_lazy, model.parameters())):
        state = torch.get_rng_state()
        samples = next(batches(case, "train", 0))
        torch.set_rng_state(state)
        forward(samples)
    optimizer = optimizer_for(case, model)
    steps = settings.get("steps")
    scheduler = scheduler_for(case, optimizer, steps)
    plateau = isinstance(scheduler, torch.optim.lr_scheduler.ReduceLROnPlateau)
    expected = Expected([], [], [], {}, {}, {}, model)
    best, stale = (math.inf, None), 0
    for epoch in itertools.count() if steps else range(settings["epochs"]):
        left = steps - len(expected.losses) if steps else None
        for samples in list(itertools.islice(batches(case, "train", epoch), left)):
            optimizer.zero_grad()
            output = forward(samples)
            if output.get("count", 1):
                output["loss"].backward()
            norm = torch.nn.utils.clip_grad_norm_(model.parameters(), settings.get("clip_norm", math.inf))
            expected.losses.append(output["loss"].item())
            expected.rates.append(optimizer.param_groups[0]["lr"])
            expected.norms.append(float(norm))
            optimizer.step()
            if scheduler and not plateau and case["scheduler"].get("interval") != "epoch":
                scheduler.step()
        figures = expected.evaluations[len(expected.losses)] = score("val")
        if scheduler and (plateau or case["scheduler"].get("interval") == "epoch"):
            scheduler.step(*[figures.get("val/loss")] * plateau)
        stale += 1
        if figures and figures["val/loss"] < best[0]:
            best, stale = (figures["val/loss"], {name: t.clone() for name, t in model.state_dict().items()}), 0
        if stale == settings.get("patience"):
            model.load_state_dict(best[1])
            break
        if len(expected.losses) == steps:
            break
    expected.test, expected.weights = score("test"), model.state_dict()
    return expected
