"""Running the command from Python or a notebook."""

import json
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from runner.errors import Refused
from runner.launch.signals import die_with_parent

REPORT_VARIABLE = "RUNNER_REPORT"


class RunFailed(RuntimeError):
    """A run failed or was stopped. `result` is what `run` would have returned."""

    def __init__(self, message: str, result: Any) -> None:
        super().__init__(message)
        self.result = result


def run(*arguments: str) -> Any:
    """Do what `python -m runner ARGUMENTS` does, in a fresh process.

    Returns the content of result.json with `out`, the run's folder, added; for a sweep, a list of those.
    Raises ValueError for a refused request, and RunFailed if a run did not complete.
    """
    with tempfile.TemporaryDirectory() as scratch:
        report = Path(scratch, "report.json")
        path = os.pathsep.join(filter(None, sys.path))
        environment = os.environ | {REPORT_VARIABLE: str(report), "PYTHONPATH": path}
        status, last_lines = _call([sys.executable, "-m", "runner", *arguments], environment)
        result = json.loads(report.read_bytes()) if report.exists() else None
    if status == 2:
        raise Refused(last_lines)
    if status:
        raise RunFailed(f"exit status {status}\n{last_lines}", result)
    return result


def _call(command: list[str], environment: dict[str, str]) -> tuple[int, str]:
    """The exit status and the end of the output, which passes through sys.stdout for a notebook to show."""
    tail = ""
    with subprocess.Popen(
        command,
        env=environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
        start_new_session=True,
        preexec_fn=die_with_parent,
    ) as process:
        assert process.stdout
        while True:
            try:
                for line in process.stdout:
                    print(line, end="", flush=True)
                    tail = (tail + line)[-2000:]
                return process.wait(), tail.strip()
            except KeyboardInterrupt:
                process.send_signal(signal.SIGINT)
