"""The expected values for recipes with phases, closures, hooks and averages: one process, and plain PyTorch."""

import copy
import fnmatch
import functools
import inspect
import itertools
import json
import math
import types
from unittest import mock

import plain
import torch
from torch.utils.data import default_collate

import runner


def chosen(named, patterns, ndim=None):
    patterns = [patterns] if isinstance(patterns, str) else patterns
    return {
        n: p for n, p in named.items() if any(fnmatch.fnmatch(n, each) for each in patterns) and ndim in (None, p.ndim)
    }


def optimizers_for(node, named):
    own = []
    for group in node.get("groups", {}).values():
        members = chosen(named, group["match"], group.get("ndim"))
        own.append(plain.make({k: v for k, v in group.items() if k not in ("match", "ndim")}, list(members.values())))
        named = {name: each for name, each in named.items() if name not in members}
    return [*own, plain.make(node, list(named.values()))]


def scheduler_for(node, optimizer):
    inner = [scheduler_for(each, optimizer) for each in node.get("schedulers", [])]
    return plain.make(node | ({"schedulers": inner} if inner else {}), optimizer)


def train(case):
    """The weights to export, each phase's losses by step, and the last validation losses."""
    return _train(json.dumps(case))


@functools.cache
def _train(text):
    case = json.loads(text)
    plain.seed_everything(case.get("seed", 0))
    model, shared = plain.make(case["model"]), plain.function(case["task"])
    named = {name: each for name, each in model.named_parameters() if each.requires_grad}
    named |= {f"task.{name}": each for name, each in getattr(shared, "named_parameters", list)()}
    phases = {}
    for name, given in case.get("phases", {"": {}}).items():
        phase = {
            "every": 1,
            "from_step": 0,
            "until_step": math.inf,
            "clip_norm": case["train"].get("clip_norm"),
        } | given
        phase = phases[name] = types.SimpleNamespace(**phase)
        phase.task = plain.function(given["task"]) if "task" in given else shared
        phase.own = chosen(named, given.get("parameters", "*"))
        phase.optimizers = optimizers_for(given.get("optimizer", case["optimizer"]), phase.own)
        node = given.get("scheduler", case.get("scheduler"))
        phase.schedulers = [scheduler_for(node, each) for each in phase.optimizers] if node else []
    hooks = [plain.function(node) for node in case.get("hooks", {}).values()]
    average, decay = copy.deepcopy(dict(model.named_parameters())), case.get("ema", {}).get("decay")
    every = [each for phase in phases.values() for each in phase.optimizers]
    for optimizer in every:
        getattr(optimizer, "train", list)()

    def loss_of(phase, samples):
        output = phase.task(model, default_collate(samples))
        return output["loss"] if isinstance(output, dict) else output

    def gradients(phase, samples, seen):
        for parameter in named.values():
            parameter.grad = None
        (loss := loss_of(phase, samples)).backward()
        torch.nn.utils.clip_grad_norm_(phase.own.values(), phase.clip_norm or math.inf)
        with torch.no_grad():
            for hook in hooks:
                hook.before_step(model)
        seen.append(loss.item())
        return loss

    losses = {name: {} for name in phases}
    batches = (samples for epoch in itertools.count() for samples in list(plain.batches(case, "train", epoch)))
    for step, samples in zip(range(case["train"]["steps"]), batches, strict=False):
        for name, phase in phases.items():
            if step % phase.every or not phase.from_step <= step < phase.until_step:
                continue
            closure = functools.partial(gradients, phase, samples, seen := [])
            with mock.patch.object(runner, "progress", lambda step=step: types.SimpleNamespace(step=step)):
                first = phase.optimizers[0]
                if not isinstance(first, torch.optim.LBFGS):
                    closure()
                for optimizer in phase.optimizers:
                    takes = (
                        type(first).__name__ in ("LBFGS", "Sharp")
                        and "closure" in inspect.signature(first.step).parameters
                    )
                    optimizer.step(*[closure] * takes)
            losses[name][step + 1] = seen[0]
            for scheduler in phase.schedulers:
                scheduler.step()
        with torch.no_grad():
            for hook in hooks:
                hook.after_step(model)
            for name, parameter in model.named_parameters() if decay else ():
                average[name].copy_(decay * average[name] + (1 - decay) * parameter)
    for each in (*every, model, shared):
        getattr(each, "eval", list)()
    if decay:
        model.load_state_dict(average, strict=False)
    validation = [sample for samples in plain.batches(case, "val", 0) for sample in samples]
    return model.state_dict(), losses, {name: loss_of(phase, validation).item() for name, phase in phases.items()}
