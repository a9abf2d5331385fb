"""The training loop. Every rank runs it, and every decision in it is the same on all of them."""

import math
import time
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from runner.checkpoint.save import Checkpointer
from runner.data.batches import Batch
from runner.errors import Failure
from runner.runs.folder import Ending
from runner.training import metrics
from runner.training.experiment import Experiment
from runner.training.logger import Logger, profiler
from runner.training.sync import DriftCheck, Stop, SyncPoint

BEST_WAITS_S = 2.0  # in memory: with short epochs, the next best often replaces it
WORTH_SAVING_S = 60.0
WARM_UP_S = 60.0  # ahead of a timed checkpoint


@dataclass
class Rung:
    """A step at which a sweep with halving compares its runs."""

    divisor: int  # of the run's length
    step: int
    pauses: bool


class Trainer:
    def __init__(self, experiment: Experiment, logger: Logger, checkpointer: Checkpointer, rungs: list[Rung]) -> None:
        self.experiment, self.logger, self.checkpointer, self.rungs = experiment, logger, checkpointer, rungs
        self.context, self.config, self.progress = experiment.context, experiment.context.config, experiment.progress
        self.loader, self.metrics = experiment.loaders["train"], experiment.metrics
        self.meter = metrics.Meter(self.context)
        self.sync_point = SyncPoint(self.context, self.loader.key)
        self.drift_check = DriftCheck(self.context, experiment.strategy)
        self.saved = (self.progress.step, self.progress.evaluated)  # the moment of the latest checkpoint
        self.saved_at = self.sync_point.now

    def train(self) -> None:
        """Until the run is finished. Raises Stop if the ranks agree to stop before that."""
        config, progress = self.config, self.progress
        self.evaluate_if_due()  # one that a stop has cut short
        batches = self.batches()
        with profiler(self.context) as trace_step:
            while not self.finished():
                self.score_if_at_rung()
                began = time.perf_counter()
                batch = next(batches)
                loaded = time.perf_counter()
                self.step(batch)
                self.meter.add(batch.size, loaded - began, time.perf_counter() - began)
                trace_step()

                logs = progress.step % config.log.every_steps == 0 or self.finished()
                saves = self.every(config.checkpoint.every_steps) or self.every(config.checkpoint.keep_every_steps)
                needs_metrics = logs or saves or self.evaluation_is_due()
                if self.sync_point.is_due(batch) or needs_metrics:
                    self.sync(needs_metrics)
                    if logs:
                        self.log()
                    self.sync_point.stop_if_asked()
                    self.evaluate_if_due()
                    if saves or self.is_time_to_save():
                        self.save()
        self.drift_check.check()

    def step(self, batch: Batch) -> None:
        """Each phase that is due, and then the hooks."""
        experiment, progress = self.experiment, self.progress
        for phase in experiment.phases:
            if progress.step in phase.steps:
                phase.step(batch, progress.step)
            if batch.ends_epoch:
                phase.end_epoch(progress.step)
        self.loader.advance(batch)
        progress.step += 1
        progress.epoch, progress.ends_epoch = self.loader.cursor.epoch, batch.ends_epoch
        experiment.share_buffers()
        experiment.hooks.after_step()
        self.context.heartbeat.step, self.context.heartbeat.unsaved = progress.step, True

    def batches(self) -> Iterator[Batch]:
        train = self.config.train
        epochs, most = (None, train.steps - self.progress.step) if train.steps else (train.epochs, None)
        yield from self.loader.batches(self.loader.cursor, epochs, most)

    def finished(self) -> bool:
        train, progress = self.config.train, self.progress
        return (progress.step >= train.steps if train.steps else progress.epoch >= train.epochs) or self.stopped_early()

    def stopped_early(self) -> bool:
        return self.progress.stale >= (self.config.train.patience or math.inf)

    def every(self, interval: int | None) -> bool:
        return interval is not None and self.progress.step % interval == 0

    def sync(self, with_metrics: bool) -> None:
        """Only `with_metrics` does this wait for the device, sum the losses and see that they are finite."""
        if with_metrics:
            began = time.perf_counter()
            entries = self.metrics.take()
            self.meter.add(0, 0.0, time.perf_counter() - began)
            of_ranks, readings = zip(*self.sync_point.meet((entries, self.meter.read())), strict=True)
            self.meter.merge(readings, self.metrics.merge(of_ranks, skips_overflows=self.config.precision == "fp16"))
            self.drift_check.check_if_due(self.sync_point.now)
        else:
            self.sync_point.meet()
        self.experiment.check_trainable()
        self.logger.show_progress()
        self.checkpointer.raise_if_failed()
        if self.saves_midway() or self.is_time_to_save(WARM_UP_S):
            self.checkpointer.warm_up()
        self.write_best_if_due()

    def log(self) -> None:
        means = metrics.means(self.metrics.since_log)
        self.metrics.since_log = {}
        self.progress.metrics |= means
        of_phases = {name: value for phase in self.experiment.phases for name, value in phase.settings().items()}
        self.logger.log(means | of_phases | self.meter.close_window())

    # Evaluation

    def evaluation_is_due(self) -> bool:
        return self.progress.evaluated < self.progress.step and (self.on_the_beat() or self.finished())

    def on_the_beat(self) -> bool:
        every = self.config.eval.every_steps
        return self.every(every) if every else self.progress.ends_epoch

    def evaluate_if_due(self) -> None:
        if not self.evaluation_is_due():
            return
        progress, experiment = self.progress, self.experiment
        # The first and the last are where mistakes in evaluations and callbacks show.
        if (not progress.evaluated or self.finished()) and self.sync_point.now - self.saved_at > WORTH_SAVING_S:
            self.save()
        with experiment.evaluation_weights():
            scores = experiment.evaluator.score("val")
            reported, before = metrics.means(self.metrics.since_evaluation) | scores, progress.state_dict()
            improved = self.note_evaluation(scores, reported)
            try:
                experiment.call_back(partial(self.logger.view, last=self.finished()))
            except Stop:  # a resume is to evaluate again
                progress.load_state_dict(before)
                raise
        self.logger.log(scores)
        # The last evaluation of a run that is extended later must leave no trace in its course.
        if self.on_the_beat():
            self.metrics.since_evaluation = {}
            for phase in experiment.phases:
                phase.after_evaluation(reported, progress.step - 1)
        if improved and not self.finished():
            self.stage()
            self.write_best_if_due()

    def note_evaluation(self, scores: dict[str, Any], reported: dict[str, Any]) -> bool:
        """Returns whether it is the best so far."""
        progress, value = self.progress, self.objective(reported)
        progress.evaluated, progress.metrics = progress.step, progress.metrics | scores
        if improved := value is not None and self.is_best(value):
            progress.best_step, progress.best_value, progress.stale = progress.step, value, 0
        elif self.on_the_beat() and self.config.objective in reported:
            progress.stale += 1
        return improved

    def objective(self, reported: dict[str, float | None]) -> float | None:
        name = self.config.objective
        # A phase that has not run since the last evaluation has no training metrics.
        resting = any(
            name.startswith(f"train/{each}/") and f"train/{each}/loss" not in reported for each in self.config.phases
        )
        if name not in reported and reported and not resting and self.progress.best_step is None:
            raise Stop(
                Ending("failed"), Failure(f"objective={name} is never reported. There are: {', '.join(reported)}.")
            )
        value = reported.get(name)
        return value if value is not None and math.isfinite(value) else None

    def is_best(self, value: float) -> bool:
        best, sign = self.progress.best_value, 1 if self.config.objective_mode == "min" else -1
        return best is None or sign * (best - value) > self.config.train.min_delta

    def score_if_at_rung(self) -> None:
        """The score leaves no trace: a run that goes on ends as it would alone."""
        if not self.rungs or self.progress.step < self.rungs[0].step:
            return
        reached = [rung for rung in self.rungs if rung.step <= self.progress.step]
        del self.rungs[: len(reached)]
        self.sync(with_metrics=True)
        scores = self.progress.metrics
        if self.progress.evaluated < self.progress.step:
            with self.experiment.evaluation_weights():
                scores = scores | metrics.means(self.metrics.since_evaluation) | self.experiment.evaluator.score("val")
        self.logger.note_rungs({str(rung.divisor): self.objective(scores) for rung in reached})
        if any(rung.pauses for rung in reached):
            self.logger.at_rung = scores
            raise Stop(Ending("paused"))

    # Checkpoints

    def saves_midway(self) -> bool:
        """A first evaluation is a best."""
        between = self.config.eval.every_steps or self.loader.batches_per_epoch() or math.inf
        return bool(self.config.checkpoint.every_steps) or between < (self.progress.total_steps or math.inf)

    def is_time_to_save(self, within_s: float = 0.0) -> bool:
        minutes = self.config.checkpoint.every_minutes
        return minutes is not None and self.sync_point.now + within_s - self.saved_at >= 60 * minutes

    def save(self) -> None:
        """In the background."""
        self.stage()
        self.write()

    def save_and_wait(self) -> None:
        self.stage(in_place=True)
        with self.context.heartbeat.doing("saving"):
            self.checkpointer.start()
            self.checkpointer.wait()
            self.context.barrier()

    def write_best_if_due(self) -> None:
        if self.checkpointer.staged and self.sync_point.now - self.saved_at >= BEST_WAITS_S:
            self.write()

    def write(self) -> None:
        self.checkpointer.start()
        self.saved_at = self.sync_point.now

    def stage(self, in_place: bool = False) -> None:
        progress = self.progress
        if self.metrics.entries:  # no checkpoint may hold a step whose loss has not been checked
            self.sync(with_metrics=True)
        if self.saved == (progress.step, progress.evaluated):
            return
        with self.context.heartbeat.doing("saving"):
            if self.saved[0] == progress.best_step:
                self.checkpointer.start()  # what waits in memory is still the best
            for_good = self.every(self.config.checkpoint.keep_every_steps)
            self.checkpointer.stage(progress.step, progress.best_step, for_good=for_good, in_place=in_place)
            self.saved = progress.step, progress.evaluated
