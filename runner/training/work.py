"""A rank's work from start to end, for each command. Each returns how the run ended."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

import torch

from runner.checkpoint import export, folders, save
from runner.checkpoint.reader import Reader
from runner.distributed.context import Context
from runner.errors import Failure, Retry, retrying
from runner.runs.folder import Ending
from runner.training import branching, predictions
from runner.training.experiment import Experiment
from runner.training.logger import Logger
from runner.training.sync import Stop
from runner.training.trainer import Rung, Trainer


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
        if stop.error:
            trainer.logger.close()
            with _halving_when_out_of_memory(context):
                raise stop.error from stop.error.__cause__
    except Exception:
        trainer.checkpointer.let_finish()
        with suppress(OSError):
            trainer.logger.close(patience_s=0)
        raise
    trainer.logger.close()
    return ending


def evaluate(context: Context) -> Ending:
    experiment = _for_inference(context, ("val", "test"))
    with _halving_when_out_of_memory(context), _without_saving(), experiment.evaluation_weights():
        scores = experiment.evaluator.score("val") | experiment.evaluator.score("test")
    if context.rank == 0:
        context.run.update(step=experiment.progress.step, metrics=scores)
    return Ending("completed")


def predict(context: Context) -> Ending:
    experiment = _for_inference(context, (context.config.data.to_predict,))
    with _halving_when_out_of_memory(context), _without_saving(), experiment.evaluation_weights():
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
            branching.mark_changed(reader.values, context.run.about().get("changed", []))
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
        branching.apply_changes(context, reader.values, branched)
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
    return Trainer(experiment, logger, checkpointer, _rungs(context, progress.total_steps))


def _rungs(context: Context, total: int | None) -> list[Rung]:
    """Those still to come. A run that is resumed by name pauses at none, but is scored at each."""
    result = context.all_gather_object(None if context.rank else retrying(context.run.result))[0]
    assert result
    pause = (result.get("pause") or {}).get("divisor")
    unscored = {each for each in result.get("ladder", ()) if str(each) not in result.get("rungs", ())}
    divisors = unscored | {pause} if pause else unscored
    if divisors and not total:
        raise Failure("sweep.halving needs the run's length, which a stream does not tell. Set train.steps.")
    first = context.config.sweep.first_step
    return [Rung(each, max(first, (total or 0) // each), each == pause) for each in sorted(divisors, reverse=True)]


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


@contextmanager
def _without_saving() -> Iterator[None]:
    try:
        yield
    except Stop as stop:
        raise stop.error or Failure("it was stopped.") from None
