"""What rank 0 tells the world: metrics.jsonl, TensorBoard and result.json. A thread writes them, so no step waits."""

import io
import itertools
import json
import os
import shutil
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins.hparams.summary_v2 import hparams_pb
from tensorboard.summary.writer.record_writer import RecordWriter
from torch import nn

from runner.config.typed import as_number
from runner.distributed.context import Context
from runner.errors import WARNING, retrying
from runner.training.metrics import for_json
from runner.training.progress import Progress

LINES = "metrics.jsonl"
PROGRESS_S = 0.25
BETWEEN_WRITES_S = 0.1  # a thread that woke for each line of a quick run would take turns with it


@dataclass(frozen=True)
class View:
    """What a callback gets."""

    step: int
    last: bool  # whether this is the run's last evaluation
    metrics: dict[str, Any]  # the latest value of each
    model: nn.Module  # in evaluation mode; under fsdp and hsdp, a whole copy on the CPU
    writer: Any  # TensorBoard's SummaryWriter
    folder: Path


class Logger:
    """As a component, it is the files' sizes: what is logged after a checkpoint is cut off, so each step shows once."""

    def __init__(self, context: Context, progress: Progress) -> None:
        self.context, self.progress, self.run, self.is_on = context, progress, context.run, context.rank == 0
        self.events = f"tensorboard/events.out.tfevents.{time.time():.0f}.{socket.gethostname()}.{os.getpid()}"
        self.sizes: dict[str, int] = {}  # with what is still unwritten
        self.unwritten: dict[str, bytearray] = {}
        self.fields: dict[str, Any] = {}  # for result.json
        self.lock, self.writing, self.news = threading.Lock(), threading.Lock(), threading.Event()
        self.saving = threading.Event()  # a checkpoint counts on what has been logged
        self.at_rung: dict[str, Any] = {}  # scores for result.json alone, which no checkpoint holds
        self.rungs: dict[str, float | None] = {}
        self.writer: Any = None
        self.began = time.monotonic()
        self.speed: float | None = None

    def start(self) -> None:
        """After a checkpoint has been loaded."""
        self.shown = time.monotonic(), self.progress.step
        if not self.is_on:
            return
        retrying(self._cut)
        self._add_event(Event(wall_time=time.time(), file_version="brain.Event:2"))
        if (varied := self.run.about().get("varied")) and len(self.sizes) == 1:
            # With only each run's values given, TensorBoard works out the columns of its HParams page itself.
            self._add_event(Event(summary=hparams_pb({key: as_number(text) for key, text in varied.items()})))
        self._append(LINES, b"")
        self.update()
        threading.Thread(target=self._keep_writing, name="logger", daemon=True).start()

    def log(self, values: dict[str, Any]) -> None:
        if self.is_on and values:
            step, values = self.progress.step, for_json(values)
            self._append(LINES, json.dumps({"step": step, **values}).encode() + b"\n")
            scalars = [
                Summary.Value(tag=name, simple_value=value) for name, value in values.items() if value is not None
            ]
            self._add_event(Event(wall_time=time.time(), step=step, summary=Summary(value=scalars)))
            self.news.set()

    def show_progress(self) -> None:
        now, (then, step) = time.monotonic(), self.shown
        if now - then >= PROGRESS_S:
            speed = (self.progress.step - step) / (now - then)
            self.speed = speed if self.speed is None else 0.7 * self.speed + 0.3 * speed
            self.shown = now, self.progress.step
            self.update(steps_per_s=self.speed)

    def update(self, **fields: Any) -> None:
        progress = self.progress
        if self.is_on:
            best = {"step": progress.best_step, "value": progress.best_value} if progress.best_step else None
            now = {
                "step": progress.step,
                "steps": progress.total_steps,
                "metrics": for_json(progress.metrics | self.at_rung),
                "best": best,
            }
            with self.lock:
                self.fields |= now | fields
            self.news.set()

    def note_rungs(self, values: dict[str, float | None]) -> None:
        if self.is_on:
            self.rungs = (self.rungs or retrying(self.run.result).get("rungs", {})) | values
            self.update(rungs=self.rungs)

    def view(self, model: nn.Module, last: bool) -> View:
        from torch.utils.tensorboard import SummaryWriter

        if self.writer is None or not (self.run.path / self.events).exists():  # someone has removed the folder
            self.writer = retrying(lambda: SummaryWriter(str(self.run.path / "tensorboard"), flush_secs=10**9))
        return View(self.progress.step, last, dict(self.progress.metrics), model, self.writer, self.run.path)

    def close(self, patience_s: float = 10.0) -> None:
        if self.is_on:
            self._flush_callbacks_writer()
            retrying(self._write, patience_s)

    def state_dict(self) -> dict[str, Any]:
        self._flush_callbacks_writer()
        self.saving.set()
        return {"sizes": dict(self.sizes)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.sizes = dict(state["sizes"])

    def _files(self) -> dict[str, Path]:
        files = [*self.run.path.glob(LINES), *self.run.path.glob("tensorboard/events.out.*")]
        return {str(file.relative_to(self.run.path)): file for file in files}

    def _cut(self) -> None:
        """The lines that go are kept under earlier/. So are the curves, if all of them go."""
        files = self._files()
        longer = {name: file for name, file in files.items() if file.stat().st_size > self.sizes.get(name, 0)}
        if LINES in longer:
            earlier = next(path for n in itertools.count(1) if not (path := self.run.path / f"earlier/{n}").exists())
            for name in [LINES] if self.sizes else longer:
                (earlier / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(files[name], earlier / name)
            if not self.progress.step:
                self.context.say(
                    f"{WARNING}there is no checkpoint, so the run starts over. Its curves so far are in {earlier}."
                )
        for name, file in longer.items():
            os.truncate(file, self.sizes[name]) if name in self.sizes else file.unlink()
        self.sizes = {name: file.stat().st_size for name, file in self._files().items()}

    def _flush_callbacks_writer(self) -> None:
        with suppress(OSError):
            if self.writer:
                self.writer.flush()
                self.sizes |= {n: f.stat().st_size for n, f in self._files().items() if n not in (LINES, self.events)}

    def _add_event(self, event: Any) -> None:
        RecordWriter(record := io.BytesIO()).write(event.SerializeToString())
        self._append(self.events, record.getvalue())

    def _append(self, name: str, content: bytes) -> None:
        self.sizes[name] = self.sizes.get(name, 0) + len(content)
        with self.lock:
            self.unwritten.setdefault(name, bytearray()).extend(content)

    def _keep_writing(self) -> None:
        while self.news.wait():
            self.news.clear()
            try:
                self._write()
            except OSError:  # all is still in memory
                time.sleep(0.5)
                self.news.set()
            self.saving.wait(BETWEEN_WRITES_S)
            self.saving.clear()

    def _write(self) -> None:
        with self.writing:
            for name in sorted(self.unwritten):
                (path := self.run.path / name).parent.mkdir(exist_ok=True)
                with path.open("ab", buffering=0) as file:
                    while content := bytes(self.unwritten[name]):
                        written = file.write(content)
                        with self.lock:
                            del self.unwritten[name][:written]
                with self.lock:
                    if not self.unwritten[name]:
                        del self.unwritten[name]
            if fields := dict(self.fields):
                self.run.update(**fields)
                with self.lock:
                    self.fields = {} if self.fields == fields else self.fields


@contextmanager
def profiler(context: Context) -> Iterator[Callable[[], None]]:
    """A torch.profiler trace of `log.profile_steps` for each rank. Yields the function to call after each step."""
    if (steps := context.config.log.profile_steps) is None:
        yield lambda: None
        return

    def write(trace: torch.profiler.profile) -> None:
        file = context.run.path / "profile" / f"rank-{context.rank}.json"
        file.parent.mkdir(exist_ok=True)
        trace.export_chrome_trace(str(file))
        context.say(f"trace: {file} (open it in Perfetto or chrome://tracing)")

    plan = torch.profiler.schedule(wait=1, warmup=1, active=steps, repeat=1)
    with torch.profiler.profile(schedule=plan, on_trace_ready=write, record_shapes=True) as trace:
        yield trace.step
