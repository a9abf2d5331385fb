"""One phase of a step: passes that give the whole batch's gradient however the batch is cut, and the update."""

import dataclasses
import math
import sys
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from runner.config import schema
from runner.data import trees
from runner.data.batches import Batch, MicroBatch
from runner.data.seeding import Insides, seed_all, seed_of
from runner.distributed import devices
from runner.distributed.context import Context
from runner.errors import Failure, Refused
from runner.strategies.base import Number, Parameters, Strategy, Task
from runner.training.metrics import Metrics
from runner.training.optimizers import Optimizer
from runner.training.schedulers import Scheduler
from runner.training.tasks import Output, read_output

FIRST_LOSS_SCALE, STEPS_TO_DOUBLE_SCALE, LEAST_LOSS_SCALE = 2.0**16, 2000, 2.0**-4


class Forward:
    """A forward pass of one micro-batch: in training, evaluation or prediction."""

    def __init__(self, context: Context, strategy: Strategy, task: Any) -> None:
        """`task` is the user's own object. Like the model, it may keep generators."""
        self.context, self.strategy = context, strategy
        self.insides, self.generators = Insides((task, strategy.model)), devices.generators(context.device)
        self.replays_graphs = context.config.compile in ("reduce-overhead", "max-autotune")
        self.count_stays = hasattr(getattr(task, "func", task), "defined_when_empty")

    def __call__(self, function: Task, batch: Batch, micro_batch: MicroBatch, seed: int) -> Any:
        context, dtype = self.context, devices.HALF.get(self.context.config.precision)
        context.micro_batches, context.padding = len(batch.micro_batches), micro_batch.padding
        data = trees.to_device(micro_batch.data, context.device)
        seed_all(seed, self.generators)
        self.insides.seed(seed, and_global=False)
        if self.replays_graphs:
            torch.compiler.cudagraph_mark_step_begin()
        with torch.autocast(context.device.type, dtype) if dtype else nullcontext():
            returned = self.strategy.forward(function, data)
        context.heartbeat.tick()
        # The next replay of a CUDA graph writes over its outputs.
        return trees.map_tensors(Tensor.clone, returned) if self.replays_graphs else returned


@dataclass
class Scaler:
    """What each loss is multiplied by. Both are powers of two, which change no digit."""

    scale: float  # by GradScaler's rule. Its own check would look at gradients that only their owner holds truly
    good_steps: int = 0
    count_unit: float | None = None  # about the items counted in one sample, fixed in the first pass

    def update(self, finite: bool) -> None:
        self.good_steps += 1
        if not finite or self.good_steps == STEPS_TO_DOUBLE_SCALE:
            self.scale, self.good_steps = self.scale * (2.0 if finite else 0.5), 0
        if self.scale < LEAST_LOSS_SCALE:
            raise Failure("the gradient is not finite at any loss scale. Try precision=bf16 or a lower optimizer.lr.")

    def state_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update(state)


@dataclass
class Phase:
    """A task, some parameters and their optimizers. Every rank must call each method."""

    name: str  # empty in a run without `phases`
    config: schema.Phase
    task: Task
    forward: Forward
    parameters: Parameters
    others: list[nn.Parameter]  # trainable, but not by this phase
    optimizers: list[Optimizer]
    schedulers: list[Scheduler]
    metrics: Metrics
    before_update: Callable[[], None]  # the hooks

    def __post_init__(self) -> None:
        self.context, self.strategy = self.forward.context, self.forward.strategy
        self.steps, self.path = self.config.steps(sys.maxsize), [self.name] * bool(self.name)
        self.is_scaled = self.context.config.precision == "fp16"
        self.scaler = Scaler(FIRST_LOSS_SCALE if self.is_scaled else 1.0)
        self.rates: list[tuple[str, Any]] = []
        self.grad_norm: Number | None = None
        self.loss: Number = 0.0  # of the whole batch; only for a closure

    def step(self, batch: Batch, step: int) -> None:
        self.rates = [rate for optimizer in self.optimizers for rate in optimizer.rates()]
        self.is_logged = False
        if self.optimizers[0].needs_closure:
            self.optimizers[0].step(step, partial(self.closure, batch, step))
        elif self.compute_gradients(batch, step):
            for optimizer in self.optimizers:
                optimizer.step(step)
        self.zero_grad()
        for scheduler in self.schedulers:
            scheduler.after_step()

    def compute_gradients(self, batch: Batch, step: int) -> bool:
        """Of the mean loss over the whole batch, clipped. False if fp16 has overflowed."""
        for parameter in self.others:
            parameter.requires_grad = False
        count: Number = 0.0
        outputs = []
        for micro_batch in batch.micro_batches:
            seed = seed_of(self.context.config.seed, "step", step, micro_batch.slot, *self.path)
            returned = self.forward(self.task, batch, micro_batch, seed)
            output = read_output(returned, micro_batch, self.forward.count_stays)
            if not output.loss.requires_grad and (isinstance(output.count, Tensor) or output.count):
                whose = f"phases.{self.name}.parameters" if self.name else "any trainable parameter"
                raise Refused(f"the task's loss does not depend on {whose}. Is it detached?")
            # The true count is known only after the last pass, so weigh by a guess and correct below.
            expected = batch.size * self.count_unit(output, micro_batch)
            weight = output.count * (self.scaler.scale / expected)
            self.strategy.backward(output.loss, weight, self.parameters, last=micro_batch is batch.micro_batches[-1])
            self.context.heartbeat.tick()
            if self.forward.replays_graphs and micro_batch is not batch.micro_batches[-1]:
                for parameter in self.parameters.values():
                    parameter.grad = None if parameter.grad is None else parameter.grad.clone()
            count = count + output.count
            outputs.append(output.means)
        total = self.strategy.reduce_gradients(self.parameters, count)
        for parameter in self.others:
            parameter.requires_grad = True
        self.record(outputs, step, total, output.counted)
        correction = expected / _nonzero(total) if output.counted else 1.0
        if finite := self.scale_and_clip(correction / self.scaler.scale):
            self.before_update()
        return finite

    def scale_and_clip(self, factor: Number) -> bool:
        """Correct, unscale and clip, in one pass over the gradients."""
        if self.config.clip_norm or self.is_scaled:
            self.grad_norm = norm = _read_if_free(self.strategy.grad_norm(self.parameters)) * factor
            if self.is_scaled:
                self.scaler.update(finite := math.isfinite(norm))
                if not finite:
                    return False
            if self.config.clip_norm:
                share = self.config.clip_norm / (norm + 1e-6)
                factor = factor * (share.clamp(max=1.0) if isinstance(share, Tensor) else min(share, 1.0))
        if (isinstance(factor, Tensor) or factor != 1) and (gradients := self.strategy.gradients(self.parameters)):
            if isinstance(factor, Tensor) and gradients[0].dtype != torch.float64:
                factor = factor.float()  # of the gradients' type, it takes one kernel
            torch._foreach_mul_(gradients, factor)
        return True

    def closure(self, batch: Batch, step: int) -> Tensor:
        """For an optimizer that evaluates the loss several times. Each time has the same random draws."""
        with torch.enable_grad():
            self.zero_grad()
            while not self.compute_gradients(batch, step):  # again, at a lower loss scale
                self.zero_grad()
        return torch.as_tensor(self.loss)

    def zero_grad(self) -> None:
        for parameter in self.parameters.values():
            parameter.grad = None

    def count_unit(self, output: Output, micro_batch: MicroBatch) -> float:
        if self.scaler.count_unit is None:
            own = float(output.count), micro_batch.samples
            counts, samples = zip(*self.context.all_gather_object(own), strict=True)
            self.scaler.count_unit = 2.0 ** round(math.log2(sum(counts) / sum(samples) or 1))
        return self.scaler.count_unit

    def record(self, outputs: list[dict[str, tuple[Number, Number]]], step: int, total: Number, counted: bool) -> None:
        if not self.is_logged:  # of a closure's losses, the first
            self.is_logged = True
            for means in outputs:
                self.metrics.add(step + 1, "/".join(["train", *self.path]), means, counted)
        if self.optimizers[0].needs_closure:
            own = sum(float(loss) * float(count) for loss, count in (means["loss"] for means in outputs) if count)
            self.loss = torch.tensor(
                sum(self.context.all_gather_object(own)) / (float(total) or 1), dtype=torch.float64
            )

    def end_epoch(self, step: int) -> None:
        for scheduler in self.schedulers if self.is_active(step) else ():
            scheduler.after_epoch()

    def after_evaluation(self, reported: dict[str, Any], step: int) -> None:
        for scheduler in self.schedulers if self.is_active(step) else ():
            scheduler.after_evaluation(reported)

    def is_active(self, step: int) -> bool:
        return self.config.from_step <= step < (self.config.until_step or math.inf)

    def settings(self) -> dict[str, float]:
        """What its latest step had, if it has made one since this was last asked."""
        rates, self.rates = self.rates, []
        values = {"/".join(["lr", *self.path, *[label] * bool(label)]): float(rate) for label, rate in rates}
        if rates and self.config.clip_norm and self.grad_norm is not None:
            values["/".join(["grad_norm", *self.path])] = float(self.grad_norm)
        if rates and self.is_scaled:
            values["/".join(["loss_scale", *self.path])] = self.scaler.scale
        return values


def _read_if_free(value: Number) -> Number:
    return value.item() if isinstance(value, Tensor) and value.is_cpu else value


def _nonzero(count: Number) -> Number:
    count = _read_if_free(count)
    return count.where(count > 0, 1) if isinstance(count, Tensor) else count or 1.0
