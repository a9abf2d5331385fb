"""What a task may return, and the shipped tasks. A task is `task(model, batch)`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from runner.data.batches import MicroBatch
from runner.errors import Refused

IGNORED = -100


@dataclass
class Mean:
    """A metric that is the mean of other items than the loss is."""

    value: Any
    count: Any


@dataclass
class Output:
    loss: Tensor
    count: float | Tensor  # the items that the loss is the mean of; 0 for padding
    counted: bool  # whether the task gave the count
    means: dict[str, tuple[Any, Any]]  # the loss and the other metrics, each with its count
    arguments: dict[str, tuple[Any, ...]]  # for eval.metrics


def read_output(returned: Any, micro_batch: MicroBatch, count_stays: bool) -> Output:
    values = (
        dict(returned) if not isinstance(returned, Tensor) and isinstance(returned, Mapping) else {"loss": returned}
    )
    loss, count = values.get("loss"), values.pop("count", None)
    if not isinstance(loss, Tensor) or loss.numel() != 1 or not loss.is_floating_point():
        found = f"{loss.dtype} of shape {list(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
        raise Refused(f"the task must return the mean loss as one real tensor, or a dict with `loss`; got {found}.")
    output = Output(loss.view(()) if loss.ndim else loss, micro_batch.samples, count is not None, {}, {})
    if count is not None and not micro_batch.padding:
        # Reading a count waits for the GPU. That is the price of keeping out the 0/0 of a pass with nothing to count.
        output.count = _number("count", count) if count_stays else float(count)
    for name, value in values.items():
        if isinstance(value, tuple):
            output.arguments[name] = value
        elif isinstance(value, Mean):
            output.means[name] = _number(name, value.value), 0 if micro_batch.padding else _number(name, value.count)
        elif value is not None:
            output.means[name] = _number(name, value), output.count
    return output


def _number(name: str, value: Any) -> float | Tensor:
    if isinstance(value, Tensor) and value.numel() == 1:
        return value.item() if value.is_cpu else value.detach().reshape(())
    if hasattr(value, "__float__") and not getattr(value, "ndim", 0):
        return float(value)
    raise Refused(f"the task's {name} must be one number, or a tuple of arguments for eval.metrics.{name}.")


def defined_when_empty(task: Callable[..., Any]) -> Callable[..., Any]:
    """Marks a task whose gradient is zero, not NaN, when its count is 0. That count can stay on the GPU."""
    task.defined_when_empty = True  # type: ignore[attr-defined]
    return task


@defined_when_empty
def classification(
    model: nn.Module, batch: Any, label_smoothing: float = 0.0, class_weights: list[float] | None = None
) -> dict[str, Any]:
    """Logits of shape batch x classes x ...; targets are class indices."""
    inputs, targets = _pair(batch)
    logits = model(inputs)
    if targets.is_floating_point():
        raise Refused(
            f"task=classification needs class indices, but the targets are {targets.dtype}. See task=regression."
        )
    targets = targets.long()
    counted = targets != IGNORED
    samples = counted.count_nonzero()
    chosen = logits.detach().max(1).indices  # argmax takes twice as long on a CPU, for a class at each pixel
    accuracy = (chosen == targets).count_nonzero() / samples
    if class_weights is None:
        loss = functional.cross_entropy(logits, targets, label_smoothing=label_smoothing)
        return {"loss": loss, "count": samples, "accuracy": accuracy}
    if len(class_weights) != logits.shape[1]:
        raise Refused(f"task.class_weights has {len(class_weights)} numbers, but there are {logits.shape[1]} classes.")
    # PyTorch's weighted mean divides by the targets' weights, so those are what counts.
    weights = _on_device(tuple(class_weights), logits.device, torch.promote_types(logits.dtype, torch.float32))
    count = (weights[targets.clamp(min=0)] * counted).sum()
    total = functional.cross_entropy(logits, targets, weights, reduction="sum", label_smoothing=label_smoothing)
    return {"loss": total / count.where(count > 0, 1), "count": count, "accuracy": Mean(accuracy, samples)}


@defined_when_empty
def language_model(model: nn.Module, batch: Any) -> dict[str, Any]:
    """Logits of shape batch x time x vocabulary; targets are shifted already."""
    inputs, targets = _pair(batch)
    output = model(inputs)
    loss = functional.cross_entropy(getattr(output, "logits", output).flatten(0, 1), targets.flatten().long())
    return {"loss": loss, "count": (targets != IGNORED).sum()}


def regression(model: nn.Module, batch: Any) -> Tensor:
    """The mean squared error."""
    inputs, targets = _pair(batch)
    predictions = model(inputs)
    if predictions.squeeze().shape != targets.squeeze().shape:  # broadcasting would compare the wrong pairs
        raise Refused(
            f"task=regression: the model gives {list(predictions.shape)}, the targets are {list(targets.shape)}."
        )
    exact = predictions.float() if predictions.element_size() < 4 else predictions
    return functional.mse_loss(exact, targets.to(exact.dtype).view_as(exact))


@cache
def _on_device(values: tuple[float, ...], device: torch.device, dtype: torch.dtype) -> Tensor:
    return torch.tensor(values, dtype=dtype, device=device)


def _pair(batch: Any) -> tuple[Any, Tensor]:
    if not isinstance(batch, list | tuple) or len(batch) != 2:
        raise Refused(f"the shipped tasks take (input, target), but a batch is a {type(batch).__name__}. Write a task.")
    return batch[0], batch[1]
