"""A rank's part in `verify`: a sample of every gradient and weight at each step, the same on any topology."""

import json
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from runner.data.seeding import seed_all, watched
from runner.distributed import devices
from runner.distributed.context import Context
from runner.strategies import blocks
from runner.strategies.base import Task, local, whole

SAMPLED = 128  # numbers of each tensor
SAFE_LOSS_SCALE = 2.0**7  # whether fp16 overflows depends on the cut
DROPOUTS = ("dropout", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout", "feature_alpha_dropout")
FILLED = {
    "rand": 0.5,
    "rand_like": 0.5,
    "uniform_": 0.5,
    "randn": 0.5,
    "randn_like": 0.5,
    "normal_": 0.5,
    "bernoulli_": 1,
    "bernoulli": 1,
}


class Recorder:
    """Outside `verify` it does nothing. `neutral` takes away the two exceptions: random draws, and BatchNorm.

    It also begins each step with the first weights, so that no optimizer can magnify rounding from step to step.
    """

    sharded = True

    def __init__(self, context: Context) -> None:
        self.context, self.mode = context, context.run.about().get("record")
        self.drew = False

    def wrap(self, task: Task) -> Task:
        def neutral(model: nn.Module, batch: Any) -> Any:
            for module in model.modules():
                if blocks.is_batch_norm(module) or isinstance(module, nn.MultiheadAttention | nn.RNNBase):
                    module.training = module.training and isinstance(module, nn.RNNBase)
                    module.dropout = 0.0  # type: ignore[assignment]
            with WithoutChance():
                return self._watched(lambda: task(model, batch))

        return neutral if self.mode == "neutral" else task

    def hooks(self, experiment: Any) -> list[Any]:
        if not self.mode:
            return []
        self.experiment, loader = experiment, experiment.loaders["train"]
        if self.mode == "neutral" and (collate := loader.collate_fn):
            loader.collate_fn = lambda samples: self._watched(lambda: collate(samples))
        self.before = self._sample(experiment.parameters)
        neutral = experiment.parameters.values() if self.mode == "neutral" else ()
        self.first = [(each, local(each).to("cpu", copy=True)) for each in neutral]
        self.gradients: dict[str, list[float]] = {}
        return [self]

    def before_step(self, model: nn.Module) -> None:
        found = {name: p.grad for name, p in self.experiment.parameters.items() if p.grad is not None}
        self.gradients = self._sample(found) | self.gradients  # of a closure's, the first

    def after_step(self, model: nn.Module) -> None:
        experiment, context = self.experiment, self.context
        step, weights = experiment.progress.step, self._sample(experiment.parameters)
        record = {
            "step": step,
            "gradient": self.gradients,
            "weight": weights,
            "first": self.before if step == 1 else {},
            "buffer": self._sample(dict(model.named_buffers())) if self.mode == "as is" else {},
            "closure": any(
                phase.optimizers[0].needs_closure and step - 1 in phase.steps for phase in experiment.phases
            ),
            "half": any(each.element_size() < 4 and each.is_floating_point() for each in model.parameters()),
            "drew": any(context.all_gather_object(self.drew)),
            "gathers": context.collectives_in_backward,
        }
        self.gradients = {}
        for parameter, values in self.first:
            local(parameter).copy_(values)
        if context.rank == 0:
            with (context.run.path / "record.jsonl").open("a") as file:
                print(json.dumps(record), file=file)

    def _watched(self, function: Callable[[], Any]) -> Any:
        of_torch = devices.generators(self.context.device)
        returned, drew = watched(function, lambda: seed_all(0, of_torch), of_torch)
        self.drew |= bool(drew)
        return returned

    def _sample(self, tensors: dict[str, Tensor]) -> dict[str, list[float]]:
        samples = {}
        for name, tensor in tensors.items():
            flat = whole(tensor).to_dense().resolve_conj().reshape(-1)
            flat = torch.view_as_real(flat).reshape(-1) if flat.is_complex() else flat
            places = torch.randint(len(flat) or 1, (SAMPLED,), generator=torch.Generator().manual_seed(0))
            samples[name] = (flat[places.to(flat.device)] if len(flat) > SAMPLED else flat).double().tolist()
        return samples


class WithoutChance(TorchFunctionMode):
    """Dropout drops nothing, and noise is a constant, so that no sample's share depends on how the batch is cut."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(function, "__name__", ""), dict(kwargs or {})
        if name in DROPOUTS:
            return args[0] if args else kwargs["input"]
        if function is functional.scaled_dot_product_attention:
            return function(
                *args[:4], **kwargs | ({"dropout_p": 0.0} | dict(zip(("is_causal",), args[5:], strict=False)))
            )
        if name not in FILLED and name not in ("randint", "randint_like"):
            return function(*args, **kwargs)
        device = next(
            (each.device for each in args if isinstance(each, Tensor)), torch.device(kwargs.get("device") or "cpu")
        )
        with torch.random.fork_rng(devices=[] if device.type == "cpu" else [device]):
            drawn = function(*args, **kwargs)
        bounds = [each for each in (*args, kwargs.get("low"), kwargs.get("high")) if isinstance(each, int)]
        drawn.detach().fill_(FILLED[name] if name in FILLED else (sum(bounds[:2]) - 1) // 2)
        return drawn
