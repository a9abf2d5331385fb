"""What the user sees while runs go on. All of it is read from their folders: ranks print only to their logs."""

import codecs
import sys
import time
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import timedelta
from pathlib import Path
from typing import Any

from runner.errors import WARNING
from runner.launch import summary
from runner.runs.folder import Result, Run, shown

REFRESH_S = 0.1


@dataclass
class Followed:
    prefix: str
    offset: int  # in rank 0's log
    since: float = field(default_factory=time.monotonic)
    decoder: Any = field(default_factory=lambda: codecs.getincrementaldecoder("utf-8")("replace"))
    unfinished_line: str = ""
    next_line_at: float = field(default_factory=lambda: time.monotonic() + 1)
    step_shown: int = 0
    bar: Any = None


class Follower:
    """Passes on rank 0's output, and shows progress: as bars on a terminal, elsewhere as plain lines."""

    def __init__(self, root: Path, verbose: bool, summaries: bool = True) -> None:
        self.root, self.verbose, self.summaries = root, verbose, summaries
        self.runs: dict[Run, Followed] = {}
        self.bars: Any = None
        self.refreshed = 0.0

    def say(self, text: str) -> None:
        if self.verbose:
            self._print(text)

    def start(self, run: Run, where: str) -> None:
        prefix = "" if run.path == self.root else f"[{run.path.name}] "
        self.runs[run] = Followed(prefix, run.log(0).stat().st_size if run.log(0).exists() else 0)
        self.say(f"{prefix}{where} -> {shown(run.path)}")

    def refresh(self, runs: list[Run] | None = None) -> None:
        if time.monotonic() < self.refreshed + REFRESH_S:
            return
        self.refreshed = time.monotonic()
        for run in self.runs if runs is None else runs:
            with suppress(OSError):  # it is only for show
                debugging = bool(run.attempt.read("debugging"))
                self._echo(run, debugging)
                if self.verbose and not debugging:
                    self._progress(self.runs[run], run.result())

    def finish(self, run: Run, result: Result) -> None:
        with suppress(OSError):
            self._echo(run, False)
        followed = self.runs.pop(run)
        if followed.unfinished_line:
            self.say(followed.prefix + followed.unfinished_line)
        if followed.bar is not None and self.bars:
            self.bars.remove_task(followed.bar)
        if not self.runs:
            self.close()
        if result["status"] == "paused":
            self.say(f"{followed.prefix}paused at step {result['step']}")
        elif result["status"] != "completed":
            self._print(followed.prefix + summary.trouble(run, result), error=True)
        elif self.summaries:
            self.say(followed.prefix + summary.summary(run, result, brief=bool(followed.prefix)))

    def close(self) -> None:
        if self.bars:
            self.bars.stop()
            self.bars = None
            for followed in self.runs.values():
                followed.bar = None

    def _echo(self, run: Run, debugging: bool) -> None:
        followed = self.runs[run]
        if not run.log(0).exists():
            return
        with run.log(0).open("rb") as log:
            log.seek(followed.offset)
            text = followed.unfinished_line + followed.decoder.decode(log.read())
            followed.offset = log.tell()
        if debugging:  # the debugger's prompt ends in no line break
            self.close()
            followed.unfinished_line = ""
            print(text, end="", flush=True)
            return
        *lines, followed.unfinished_line = text.split("\n")
        if lines := [line for line in lines if self.verbose or line.startswith(WARNING)]:
            self._print("\n".join(followed.prefix + line for line in lines))

    def _progress(self, followed: Followed, result: Result) -> None:
        step, steps, speed = result["step"], result.get("steps"), result.get("steps_per_s")
        if not speed or result["status"] != "running":
            return
        left = f", {timedelta(seconds=round(max(0, steps - step) / speed))} left" if steps else ""
        text = f"{step}/{steps or '?'}  {speed:.3g} steps/s{left}  {summary.in_a_line(result['metrics'])}"
        if sys.stdout.isatty():
            self._draw(followed, step, steps, text)
        elif (now := time.monotonic()) > followed.next_line_at and step != followed.step_shown:
            self._print(f"{followed.prefix}step {text}")
            followed.step_shown, followed.next_line_at = step, now + min(60, max(2, (now - followed.since) / 10))

    def _draw(self, followed: Followed, step: int, steps: int | None, text: str) -> None:
        from rich.progress import BarColumn, Progress, TextColumn

        if self.bars is None:
            columns = BarColumn(bar_width=24), TextColumn("{task.description}", markup=False)
            self.bars = Progress(*columns, auto_refresh=False, transient=True)
            self.bars.start()
        if followed.bar is None:
            followed.bar = self.bars.add_task("")
        self.bars.update(followed.bar, completed=step, total=steps, description=followed.prefix + text, refresh=True)

    def _print(self, text: str, error: bool = False) -> None:
        print(text, file=sys.stderr if error else sys.stdout, flush=True)
