"""A rank's work from start to end, for each command. Each returns how the run ended."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch

from runner.checkpoint import export, folders, save
from runner.checkpoint.state import Reader
from runner.config import identity
from runner.distributed.context import Context
from runner.errors import Failure, Retry, retrying
from runner.runs.folder import Ending
from runner.training import predictions
from runner.training.experiment import Experiment
from runner.training.logger import Logger
from runner.training.sync import Stop
from runner.training.trainer import Trainer

SET_BY_SCHEDULERS = {"lr", "initial_lr", "max_lr", "min_lr", "momentum", "max_momentum", "base_momentum", "betas"}


def train(context: Context) -> Ending:
    with context.heartbeat.doing("preparing"):
        trainer = _prepare(context)
    ending = Ending("completed")
    try:
        with _halving_when_out_of_memory(context):
            with context.heartbeat.doing("training", patient=False):
                trainer.train()
            trainer.save_and_wait()
            _finish(trainer)
    except Stop as stop:
        trainer.save_and_wait()
        trainer.logger.update()
        ending = stop.ending
    except Exception:
        trainer.checkpointer.let_finish()
        with suppress(OSError):
            trainer.logger.close(patience_s=0)
        raise
    trainer.logger.close()
    return ending


def evaluate(context: Context) -> Ending:
    experiment = _for_inference(context, ("val", "test"))
    with _halving_when_out_of_memory(context), experiment.evaluation_weights():
        scores = experiment.evaluator.score("val") | experiment.evaluator.score("test")
    if context.rank == 0:
        context.run.update(step=experiment.progress.step, metrics=scores)
    return Ending("completed")


def predict(context: Context) -> Ending:
    split = next(name for name in ("predict", "test", "val") if context.config.data.sets(name))
    experiment = _for_inference(context, (split,))
    with _halving_when_out_of_memory(context), experiment.evaluation_weights():
        rows = predictions.write(experiment, Path(context.run.about()["to"]))
    if context.rank == 0:
        context.run.update(step=experiment.progress.step, rows=rows)
    return Ending("completed")


def _for_inference(context: Context, splits: tuple[str, ...]) -> Experiment:
    folder = context.run.about().get("checkpoint")
    with context.heartbeat.doing("preparing"):
        experiment = Experiment(context, splits, fresh=not folder)
        if folder:
            reader = Reader(folders.at(Path(folder)), context.device)
            reader.load_weights(experiment.model)
            reader.load({name: each for name, each in experiment.components.items() if name != "model"})
            experiment.progress.total_steps = experiment.progress.first_total_steps
    return experiment


def _prepare(context: Context) -> Trainer:
    checkpoint = save.newest_whole(context)
    reader = checkpoint and Reader(checkpoint, context.device)
    experiment = Experiment(context, ("train", "val", "test"), fresh=not reader)
    branched = context.run.about().get("branched")
    if reader and branched and branched["checkpoint"] == reader.checkpoint.path.name:
        _apply_changes(context, reader.values, branched)
    experiment.prepare_training(reader.values["progress"]["first_total_steps"] if reader else None)
    progress, logger = experiment.progress, Logger(context, experiment.progress)
    experiment.components["logger"] = logger
    if reader:
        reader.values["progress"]["first_total_steps"] = progress.first_total_steps
        reader.load(experiment.components)
        if experiment.ema and "ema" not in reader.values:
            experiment.ema.reset()
        kept = (
            any(phase.schedulers for phase in experiment.phases) and progress.total_steps != progress.first_total_steps
        )
        context.say(
            f"resuming after step {progress.step}"
            + f"; the schedule keeps to its {progress.first_total_steps} steps" * kept
        )
    context.heartbeat.step = progress.step
    logger.start()
    logger.update(steered=any(each.on_plateau for phase in experiment.phases for each in phase.schedulers))
    trained = {f"model/{name}" for name in experiment.trained}
    checkpointer = save.Checkpointer(context, experiment.components, experiment.frozen(), trained, checkpoint)
    return Trainer(experiment, logger, checkpointer, _pause_at(context, progress.total_steps))


def _pause_at(context: Context, total: int | None) -> int | None:
    """The step at which the launcher wants the run to stop and be scored, as in a sweep with halving."""
    pause = context.run.result().get("pause")
    if pause and not total:
        raise Failure("sweep.halving needs the run's length, which a stream does not tell. Set train.steps.")
    return max(pause["first_step"], total // pause["divisor"]) if pause and total else None


def _apply_changes(context: Context, saved: dict[str, dict[str, Any]], branched: dict[str, Any]) -> None:
    """For a branch: take out of the saved state whatever would undo a changed key."""
    changed = branched["changed"]

    def changes_under(*sections: str) -> list[str]:
        return [key for key in changed if identity.under(key, sections)]

    longer = changes_under("train.steps", "train.epochs", "train.batch_size", "data")
    saved["progress"] |= {"best_step": None, "best_value": None, "stale": 0} | (
        {"first_total_steps": None} if longer else {}
    )
    del saved["logger"]
    if changes_under("data.train", "data.sampler", "data.shards", "data.seed"):
        saved["loader"] |= {"index": 0, "position": None, "length": "any"}
    elif changes_under("train.batch_size"):
        saved["loader"] |= {
            "index": saved["loader"]["index"] * branched["batch_size"] // context.config.train.batch_size,
            "position": None,
        }
    for name in [name for name in saved if changes_under(f"{name}._target_") and name != "model"]:
        del saved[name]
    for phase in context.config.phase_configs():
        prefix = f"phases.{phase}." * bool(phase)
        of_optimizer = changes_under("optimizer", f"{prefix}optimizer", f"{prefix}parameters")
        regrouped = any(
            key.rpartition(".")[2] in ("_target_", "match", "ndim", "no_decay", "parameters") for key in of_optimizer
        )
        rescheduled = longer or of_optimizer or changes_under("scheduler", f"{prefix}scheduler")
        if regrouped:
            context.say(f"{prefix}optimizer is of another kind or has other groups, so it starts without its state.")
        for name in [name for name in saved if identity.under(name, (f"{prefix}optimizer",))] if rescheduled else ():
            fresh = SET_BY_SCHEDULERS | {key.rpartition(".")[2] for key in of_optimizer}
            for group in saved[name]["/shared"].get("param_groups", []):
                for key in fresh:
                    group.pop(key, None)
            if regrouped:
                del saved[name]
        if rescheduled:
            counts = {
                "steps": len(context.config.phase_configs()[phase].steps(saved["progress"]["step"])),
                "epochs": saved["progress"]["epoch"],
            }
            named = {
                f"{prefix}scheduler.groups.{label}"
                for label in context.config.phase_configs()[phase].optimizer.get("groups") or {}
            }
            saved |= {name: {"state": None} | counts for name in (f"{prefix}scheduler", *named)}
    for name in [name for name in saved if name.endswith("scaler") and changes_under("precision")]:
        del saved[name]


def _finish(trainer: Trainer) -> None:
    """Score and export the final weights."""
    context, experiment, progress, config = trainer.context, trainer.experiment, trainer.progress, trainer.config
    listed = context.all_gather_object(
        [] if context.rank else retrying(partial(folders.listed, context.run.checkpoints))
    )[0]
    wants_best = config.eval.final == "best" or (config.eval.final is None and trainer.stopped_early())
    step, scores = (wants_best and progress.best_step) or progress.step, progress.metrics
    if not (checkpoint := {each.step: each for each in listed}.get(step)):
        raise Failure(
            f"the checkpoint of step {step} is not in {context.run.checkpoints}. Do all nodes share that folder?"
        )
    if step != progress.step or config.checkpoint.reload:
        if damage := checkpoint.damage(context.rank, context.size):
            raise Failure(f"the checkpoint of step {step} is damaged: {damage}.")
        reader = Reader(checkpoint, context.device)
        reader.load(
            {name: each for name, each in experiment.components.items() if name not in ("progress", "logger", "loader")}
        )
        scores = reader.values["progress"]["metrics"]
    if trainer.stopped_early():
        context.say(f"stopped early: no better {config.objective} in the last {progress.stale} evaluations")
    tested = {}
    if config.data.test:
        with experiment.evaluation_weights():
            tested = experiment.evaluator.score("test")
    trainer.logger.log(tested)
    if context.rank == 0:
        retrying(partial(export.to_safetensors, checkpoint, context.run.path / "model.safetensors"))
    timing = trainer.meter.summary() | {"seconds": time.monotonic() - trainer.logger.began}
    progress.metrics = scores | tested
    trainer.logger.update(weights_step=step, timing=timing)


@contextmanager
def _halving_when_out_of_memory(context: Context) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        train = context.config.train
        share = -(-max(train.batch_size, context.config.eval.batch_size or 0) // context.size)
        current = min(share, train.micro_batch_size) if isinstance(train.micro_batch_size, int) else share
        if context.run.config()["train"]["micro_batch_size"] != "auto" or current == 1:
            raise
        reason = f"Rank {context.rank} ran out of memory with {current} samples in a pass."
        raise Retry(reason, {"train.micro_batch_size": -(-current // 2)}) from error
