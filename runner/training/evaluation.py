"""Scoring datasets, with each sample counted exactly once."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from runner.config import targets
from runner.data import trees
from runner.data.batches import Batch, MicroBatch
from runner.data.loader import Cursor, Loader
from runner.data.seeding import seed_of
from runner.distributed.context import Context
from runner.errors import Failure, Refused
from runner.runs.folder import Ending
from runner.strategies.base import Task
from runner.training import metrics
from runner.training.phase import Forward
from runner.training.sync import Stop, SyncPoint
from runner.training.tasks import IGNORED, read_output


@contextmanager
def in_evaluation_mode(*roots: nn.Module) -> Iterator[None]:
    """Afterwards each module is as before, also one that the user keeps in evaluation mode."""
    modes = [(module, module.training) for root in roots for module in root.modules()]
    for root in roots:
        root.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        for root in roots:
            root.train()  # for models that do more in it than set the flag
        for module, training in modes:
            module.training = training


class Inference:
    """A task outside training. One that takes derivatives, as for a physical law, gets gradients switched on."""

    def __init__(self, task: Task, forward: Forward) -> None:
        self.task, self.forward, self.needs_grad = task, forward, False

    def __call__(self, model: nn.Module, batch: Any) -> Any:
        try:
            with torch.set_grad_enabled(self.needs_grad):
                returned = self.task(model, trees.map_tensors(lambda tensor: tensor, batch))
        except RuntimeError as error:
            if self.needs_grad or "does not require grad" not in str(error):
                raise
            self.needs_grad = True
            return self(model, batch)
        return trees.map_tensors(Tensor.detach, returned)

    def over(self, loader: Loader, most: int | None = None) -> Iterator[tuple[Batch, MicroBatch, Any]]:
        """Every rank must go through all of it. Raises Stop if the ranks agree to stop."""
        context = self.forward.context
        sync_point = SyncPoint(context, loader.key)
        try:
            for batch in loader.batches(Cursor(), most=most):
                for each in batch.micro_batches:
                    seed = seed_of(context.config.seed, loader.name, "pass", batch.index, each.slot)
                    yield batch, each, self.forward(self, batch, each, seed)
                if sync_point.is_due(batch):
                    sync_point.meet()
                    sync_point.stop_if_asked()
            sync_point.meet()
        finally:
            self.forward.strategy.reshard()


class Evaluator:
    def __init__(self, context: Context, tasks: dict[str, Inference], loaders: dict[str, Loader]) -> None:
        """`tasks` are by the names of their phases."""
        self.context, self.tasks, self.loaders = context, tasks, loaders
        nodes = context.config.eval.metrics.items()
        self.metrics = {name: Metric(targets.function(f"eval.metrics.{name}", node, "compute")) for name, node in nodes}

    def score(self, split: str) -> dict[str, Any]:
        """The metrics of data.`split`, if there is one. Every rank must call this, and all get the same."""
        scores: dict[str, Any] = {}
        for name, loader in self.loaders.items():
            if name.split("/")[0] == split:
                fed: set[str] = set()
                for phase, task in self.tasks.items():
                    with self.context.heartbeat.doing("evaluating", patient=False):
                        scores |= self._score(loader, task, f"{name}/{phase}".rstrip("/"), fed)
                for missing in self.metrics.keys() - fed:
                    raise Refused(f"eval.metrics.{missing} needs a tuple under {missing!r} in the task's output.")
        return metrics.for_json(scores)

    def _score(self, loader: Loader, task: Inference, prefix: str, fed: set[str]) -> dict[str, Any]:
        context, entries, sizes = self.context, metrics.Metrics(), {}
        for batch, micro_batch, returned in task.over(loader, context.config.eval.batches):
            output = read_output(returned, micro_batch, task.forward.count_stays)
            entries.add(0, prefix, output.means)
            sizes[batch.index] = batch.size
            for name in output.arguments.keys() - self.metrics.keys():
                raise Refused(f"the task gives a tuple under {name!r}, but there is no eval.metrics.{name} to take it.")
            own = {} if micro_batch.padding or not self.metrics else trees.to_host(output.arguments)
            for arguments in context.gather_object(own) if self.metrics else ():
                for name, values in arguments.items():
                    self.metrics[name].update(values)
        sums: metrics.Sums = {}
        for entry in (entry for of_rank in context.all_gather_object(entries.take()) for entry in of_rank):
            metrics.add(sums, prefix, entry[2])
        scores = metrics.means(sums)
        if not math.isfinite(scores.get(f"{prefix}/loss", math.nan)):
            problem = "is not finite" if sums else "is the mean of nothing: every count is 0"
            raise Stop(Ending("failed"), Failure(f"{prefix}/loss {problem} at step {context.heartbeat.step}."))
        if self.metrics:
            with context.heartbeat.doing("computing eval.metrics"):
                computed = {name: metric.compute() for name, metric in self.metrics.items() if metric.is_fed}
                computed = context.all_gather_object(trees.to_host(computed))[0]
            fed.update(computed)
            scores |= _flat(f"{prefix}/", computed)
        return scores | {f"{loader.name}/samples": sum(sizes.values())}


class Metric:
    """One that is not a mean. It lives on rank 0's CPU and sees every sample, in order.

    It is either an object with update, compute and reset, as in torchmetrics, or a function of whole tensors.
    """

    def __init__(self, target: Any) -> None:
        self.target, self.kept, self.is_fed = target, list[tuple[Any, ...]](), False
        for part in target.modules() if isinstance(target, nn.Module) else []:
            if hasattr(part, "distributed_available_fn"):  # or torchmetrics would wait for the other ranks
                part.distributed_available_fn = lambda: False  # type: ignore[assignment]

    def update(self, arguments: tuple[Any, ...]) -> None:
        self.is_fed = True
        if hasattr(self.target, "compute"):
            self.target.update(*arguments)
        else:
            self.kept.append(arguments)

    def compute(self) -> Any:
        kept, self.kept, self.is_fed = self.kept, [], False
        if not hasattr(self.target, "compute"):
            return self.target(*map(_joined, zip(*kept, strict=True)))
        value = self.target.compute()
        self.target.reset()
        return value


def _joined(parts: Sequence[Any]) -> Any:
    """Along dimension 0. Where another dimension differs, the shorter are padded with -100, or a mask with False."""
    if isinstance(parts[0], list | tuple):
        return [item for part in parts for item in part]
    tensors = [torch.atleast_1d(torch.as_tensor(part)) for part in parts]
    shape = [max(sizes) for sizes in zip(*(tensor.shape[1:] for tensor in tensors), strict=True)]
    filler = IGNORED if tensors[0].is_signed() else 0
    widths = [
        [n for most, own in zip(shape[::-1], t.shape[::-1], strict=False) for n in (0, most - own)] for t in tensors
    ]
    return torch.cat(
        [
            nn.functional.pad(t, width, value=filler) if any(width) else t
            for t, width in zip(tensors, widths, strict=True)
        ]
    )


def _flat(prefix: str, values: dict[Any, Any]) -> dict[str, float]:
    flat: dict[str, float] = {}
    for name, value in values.items():
        parts = dict(enumerate(value)) if getattr(value, "ndim", 0) else value
        flat |= _flat(f"{prefix}{name}/", parts) if isinstance(parts, dict) else {f"{prefix}{name}": float(value)}
    return flat
