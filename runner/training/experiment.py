"""Building what the config names, spread over the ranks; and the dict of all that changes during a run."""

import itertools
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from runner.checkpoint import weights
from runner.checkpoint.state import Constants, ModelState, Opaque
from runner.config import checks, schema, targets
from runner.config.frozen import import_modules
from runner.data import datasets
from runner.data.loader import Cursor
from runner.data.seeding import seed_all, seed_of
from runner.distributed import devices
from runner.distributed.context import Context
from runner.errors import Failure, Refused
from runner.runs.folder import Ending
from runner.strategies import blocks
from runner.strategies.base import Parameters, Strategy, local
from runner.training import models, optimizers, progress, recording
from runner.training.evaluation import Evaluator, Inference, in_evaluation_mode
from runner.training.hooks import EMA, Hooks
from runner.training.metrics import Metrics
from runner.training.phase import Forward, Phase
from runner.training.schedulers import Scheduler
from runner.training.sync import Stop, agree_on_start


class Experiment:
    """Every rank must call each method. It is ready for evaluation, and after `prepare_training` for that too."""

    def __init__(self, context: Context, splits: tuple[str, ...], fresh: bool) -> None:
        """`fresh` is false when a checkpoint is about to supply the weights."""
        self.context, config = context, context.config
        self.progress = progress.current = progress.Progress()
        self.recorder = recording.Recorder(context)
        import_modules(config.imports)
        self.tasks, self.task_keys = self._tasks()
        self.task_modules = {key: task for key, task in self.tasks.items() if isinstance(task, nn.Module)}
        self.loaders = datasets.loaders(context, splits)

        devices.keep_freed_host_memory(False)  # moving a model frees the copy that it was built as
        self.model = models.build(
            context, fresh and (not config.weights or bool(config.weights_skip)), self._first_pass
        )
        agree_on_start(context, self.model, {loader.key: loader.length for loader in self.loaders.values()})
        for task in self.task_modules.values():
            models.prepare(task, config.precision)
            agree_on_start(context, task, {})
            task.to(context.device)
        blocks.checkpoint_activations(self.model, config)
        if config.compile and context.size > 1:
            blocks.compile_each(self.model, config)
        devices.keep_freed_host_memory(True)
        self.strategy: Strategy = targets.create("strategy", config.strategy, self.model, context)
        constants = Constants(dict(self.model.named_buffers()) if context.rank == 0 else None)
        if fresh and config.weights:
            weights.load_into(self.model, config.weights, config.weights_skip)

        self.forwards = {key: Forward(context, self.strategy, task) for key, task in self.tasks.items()}
        self.functions = {key: blocks.compiled(self.recorder.wrap(task), config) for key, task in self.tasks.items()}
        inferences = {name: Inference(self.functions[key], self.forwards[key]) for name, key in self.task_keys.items()}
        self.evaluator = Evaluator(context, inferences, self.loaders)
        self.components: dict[str, Any] = {
            "model": ModelState(self.model, context.rank, constants),
            "progress": self.progress,
        }
        self._add_users(
            self.tasks | {f"eval.metrics.{name}": each.target for name, each in self.evaluator.metrics.items()}
        )
        self.phases: list[Phase] = []
        self.ema: EMA | None = None
        self.with_modes: list[optimizers.Optimizer] = []

    def prepare_training(self, first_total_steps: int | None) -> None:
        context, config, loader = self.context, self.context.config, self.loaders["train"]
        per_epoch = loader.batches_per_epoch()
        total = self.progress.total_steps = config.train.steps or (per_epoch and per_epoch * config.train.epochs)
        self.progress.first_total_steps = first_total_steps or total
        if mistake := checks.uncovered_step(config, total or 2**62):
            raise Refused(mistake)
        if not config.sync_batchnorm and any(isinstance(module, nn.BatchNorm1d) for module in self.model.modules()):
            loader.least = 1 if loader.most == 1 else 2  # it cannot normalise one sample

        of_tasks = {
            f"{key}.{name}": each for key, task in self.task_modules.items() for name, each in task.named_parameters()
        }
        self.parameters = dict(self.model.named_parameters()) | of_tasks
        self.trainable = {name: each for name, each in self.parameters.items() if each.requires_grad}
        chosen = {name: self._parameters_of(name, each) for name, each in config.phase_configs().items()}
        self.trained = {name: each for parameters in chosen.values() for name, each in parameters.items()}

        hooks = {
            f"hooks.{n}": targets.function(f"hooks.{n}", node, "before_step", "after_step")
            for n, node in config.hooks.items()
        }
        self.callbacks = {
            f"callbacks.{n}": targets.function(f"callbacks.{n}", node) for n, node in config.callbacks.items()
        }
        if config.ema.decay is not None:
            changing = {
                n: p for n, p in self.model.named_parameters() if n in self.trained or (hooks and p.is_floating_point())
            }
            self.ema = self.components["ema"] = EMA(dict(changing), config.ema.decay)
        every_hook = [*hooks.values(), *filter(None, [self.ema]), *self.recorder.hooks(self)]
        self.hooks = Hooks(every_hook, context, self.strategy, self.progress)
        context.needs_whole_gradients = bool(self.hooks.before)

        self.metrics = Metrics()
        self.components |= {"loader": loader, "metrics": self.metrics}
        self.phases = [
            self._phase(name, each, chosen[name], per_epoch) for name, each in config.phase_configs().items()
        ]
        self.with_modes = [each for phase in self.phases for each in phase.optimizers if each.has_modes]
        if self.with_modes and not self.ema:
            self.components["eval_weights"] = EvaluationWeights(self)
        self._add_users(hooks | self.callbacks | {"data.collate": loader.collate_fn})
        self.shared_buffers = self._buffers(in_training=True)

    def share_buffers(self) -> None:
        """Rank 0's buffers are the model's."""
        if self.shared_buffers:
            self._broadcast(self.shared_buffers)

    def check_trainable(self) -> None:
        """The optimizers and the gradients' buckets were made for the parameters that were trainable at the start."""
        for name, parameter in self.parameters.items():
            if parameter.requires_grad != (name in self.trainable):
                raise Failure(
                    f"{name} was frozen or unfrozen during the run. Use phases, with from_step or until_step."
                )

    @contextmanager
    def evaluation_weights(self) -> Iterator[None]:
        """Evaluation mode, with the average or an optimizer's other point in the model. All is exactly put back."""
        self._broadcast(self._buffers(in_training=False))
        moved = {name: each for optimizer in self.with_modes for name, each in optimizer.parameters.items()}
        swapped = [*moved.values(), *(self.ema.parameters.values() if self.ema else ())]
        kept, stop = [local(each).to("cpu", copy=True) for each in swapped], None
        for optimizer in self.with_modes:
            optimizer.set_mode(training=False)
        for name, average in self.ema.average.items() if self.ema else ():
            local(self.parameters[name]).copy_(local(average))
        with in_evaluation_mode(self.model, *self.task_modules.values()):
            try:
                yield
            except Stop as error:
                stop = error
            except Exception as error:
                if self.context.size > 1:  # it ends this rank alone, which must then make no collective call
                    raise
                stop = Stop(Ending("failed"), error)
        for optimizer in self.with_modes:
            optimizer.set_mode(training=True)
        for parameter, values in zip(swapped, kept, strict=True):
            local(parameter).copy_(values)
        if stop:
            raise stop

    def call_back(self, view: Callable[[nn.Module], Any]) -> None:
        if not self.callbacks:
            return
        context, error = self.context, None
        with context.heartbeat.doing("in a callback"), self.strategy.unsharded(on_host=True):
            seed_all(seed_of(context.config.seed, "callbacks", self.progress.step), devices.generators(context.device))
            try:
                for callback in () if context.rank else self.callbacks.values():
                    callback(view(self.model))
            except Exception as raised:
                error = raised
            if context.all_gather_object(error is not None)[0]:
                raise Stop(Ending("failed"), error)

    def frozen(self) -> dict[str, Tensor]:
        """The weights that are worth storing only once, by their keys in a checkpoint."""
        entries = ModelState(self.model).entries()[0].items()
        found = {
            f"model/{name}": each
            for name, each in entries
            if isinstance(each, nn.Parameter) and name not in self.trained
        }
        return dict(found) if 10 * blocks.size(found.values()) > blocks.size(self.trained.values()) else {}

    def _tasks(self) -> tuple[dict[str, Any], dict[str, str]]:
        """The tasks by their keys, and each phase's key. Phases that take the run's task share one object."""
        config, tasks, keys = self.context.config, dict[str, Any](), {}
        for name, phase in config.phase_configs().items():
            key = keys[name] = "task" if phase.task == config.task else f"phases.{name}.task"
            seed_all(seed_of(config.seed, key), devices.generators(self.context.device))
            task = tasks[key] = tasks[key] if key in tasks else targets.function(key, phase.task)
            if len(wanted := targets.missing(partial(getattr(task, "forward", task)))) > 2 or wanted[:1] == ["batch"]:
                raise Refused(f"a task is called as task(model, batch), but {key} takes ({', '.join(wanted)}).")
        return tasks, keys

    def _first_pass(self, model: nn.Module) -> None:
        """Lazy layers take their shapes from it."""
        random_state = torch.get_rng_state()
        batch = next(next(iter(self.loaders.values())).batches(Cursor(), most=1))
        torch.set_rng_state(random_state)
        with in_evaluation_mode(model, *self.task_modules.values()):
            for task in self.tasks.values():
                task(model, batch.micro_batches[0].data)

    def _parameters_of(self, name: str, phase: schema.Phase) -> Parameters:
        of_others = tuple(f"{key}." for key in self.task_modules if key != self.task_keys[name])
        names = [each for each in self.trainable if not each.startswith(of_others)]
        if not names:
            raise Refused("the model has no parameter that requires a gradient.")
        for pattern in [phase.parameters] if isinstance(phase.parameters, str) else phase.parameters or [""]:
            if not optimizers.matching(names, pattern):
                raise Refused(
                    f"phases.{name}.parameters: {pattern} matches no parameter that requires a gradient. "
                    f"There are: {', '.join(names[:8])}."
                )
        # A weight that two parts share has a name in each.
        aliases = dict(self.model.named_parameters(remove_duplicate=False))
        shared = {aliases[each] for each in optimizers.matching(aliases, phase.parameters)}
        matched = set(optimizers.matching(names, phase.parameters))
        return {each: self.trainable[each] for each in names if each in matched or self.trainable[each] in shared}

    def _phase(self, name: str, config: schema.Phase, parameters: Parameters, per_epoch: int | None) -> Phase:
        prefix, total = schema.phase_prefix(name), self.progress.first_total_steps
        steps = total and len(config.steps(total))
        epochs = steps and per_epoch and math.ceil(steps * config.every / per_epoch)
        built = optimizers.build(f"{prefix}optimizer", config.optimizer, parameters, self.context, self.strategy)
        schedulers = {
            prefix + key.removeprefix(prefix).replace("optimizer", "scheduler", 1): Scheduler(
                f"{prefix}scheduler", config.scheduler, optimizer.inner, self.context.config, steps or total, epochs
            )
            for key, optimizer in (built.items() if config.scheduler else ())
        }
        others = [each for key, each in self.trainable.items() if key not in parameters]
        key, parts = self.task_keys[name], (list(built.values()), list(schedulers.values()))
        phase = Phase(
            name,
            config,
            self.functions[key],
            self.forwards[key],
            parameters,
            others,
            *parts,
            self.metrics,
            self.hooks.before_step,
        )
        if self.recorder.mode:
            phase.scaler.scale = min(phase.scaler.scale, recording.SAFE_LOSS_SCALE)
        self.components |= {**built, **schedulers, f"{prefix}scaler": phase.scaler}
        return phase

    def _add_users(self, objects: dict[str, Any]) -> None:
        stateful = {
            key: each
            for key, each in objects.items()
            if hasattr(each, "state_dict") and hasattr(each, "load_state_dict")
        }
        self.components |= {
            key: Opaque(key, each, self.context, on_all_ranks=not key.startswith("callbacks."))
            for key, each in stateful.items()
        }

    def _buffers(self, in_training: bool) -> list[tuple[nn.Module, str]]:
        """BatchNorm does not read its running statistics in training, so they can wait for an evaluation."""
        found = []
        for root in (self.model, *self.task_modules.values()) if self.context.size > 1 else ():
            saved = root.state_dict().keys()
            for name, _ in root.named_buffers():
                module = root.get_submodule(name.rpartition(".")[0])
                if name in saved and not (in_training and blocks.is_batch_norm(module)):
                    found.append((module, name.rpartition(".")[2]))
        return found

    def _broadcast(self, buffers: list[tuple[nn.Module, str]]) -> None:
        if buffers:
            with self.context.stopwatch:
                self.context.broadcast(list(itertools.starmap(getattr, buffers)))


class EvaluationWeights:
    """What an optimizer's `eval()` makes of the weights. It is saved for `export`, which builds no optimizer."""

    def __init__(self, experiment: Experiment) -> None:
        self.experiment = experiment

    def state_dict(self) -> dict[str, Any]:
        moved = {name for optimizer in self.experiment.with_modes for name in optimizer.parameters}
        with self.experiment.evaluation_weights():
            return {
                name: each.detach().clone() for name, each in self.experiment.model.named_parameters() if name in moved
            }

    def destinations(self, stored: dict[str, Any]) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass
