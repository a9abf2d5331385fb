"""Sending a run's metrics.jsonl to W&B, MLflow or a user's own tracker. Imports no torch.

This is a process of its own, beside the run's supervisor, so a slow or unreachable service costs training nothing.
A tracker is a class that is made with a `RunInfo`, and has `log(step, metrics)` and `close(status)`.
"""

import json
import os
import select
import signal
import sys
import time
import traceback
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from runner.config import frozen, masking, targets
from runner.launch import signals
from runner.runs import importer, lock
from runner.runs.folder import Run, is_sweep, read_json, write_json

PAUSE_S, LONGEST_PAUSE_S = 1.0, 60.0


@dataclass(frozen=True)
class RunInfo:
    id: str  # the same after every resume
    name: str
    group: str | None  # the sweep's name
    config: dict[str, Any]  # with secrets masked
    tags: list[str]
    folder: Path  # for the tracker's own files


class WandB:
    def __init__(self, run: RunInfo, **options: Any) -> None:
        import wandb

        given: dict[str, Any] = {
            "id": run.id,
            "name": run.name,
            "group": run.group,
            "config": run.config,
            "tags": run.tags,
            "dir": run.folder,
        }
        settings: dict[str, Any] = {
            "console": "off",
            "x_disable_stats": True,
            "x_disable_meta": True,
            "disable_git": True,
            "save_code": False,
        }
        given |= {"resume": "allow", "settings": wandb.Settings(**settings)}
        self.run = wandb.init(**given | options)

    def log(self, step: int, metrics: dict[str, float]) -> None:
        self.run.log(metrics, step=step)

    def close(self, status: str) -> None:
        self.run.finish(exit_code=int(status == "failed"))


class MLflow:
    STATUSES = {
        "completed": "FINISHED",
        "pruned": "FINISHED",
        "paused": "FINISHED",
        "failed": "FAILED",
        "queued": "SCHEDULED",
    }

    def __init__(self, run: RunInfo, project: str, uri: str | None) -> None:
        import mlflow

        self.entities, self.client = mlflow.entities, mlflow.MlflowClient(uri)
        found = self.client.get_experiment_by_name(project)
        self.experiment = found.experiment_id if found else self.client.create_experiment(project)
        tags = {"runner.id": run.id, **dict.fromkeys(run.tags, "true")}
        if run.group:  # MLflow shows runs under their parent
            with lock.held(run.folder.parents[1] / ".tracker"):
                parent = self._find_or_create(run.group, {"runner.id": f"sweep {run.folder.parents[1]}".encode().hex()})
            self.client.set_terminated(parent)
            tags |= {"group": run.group, "mlflow.parentRunId": parent}
        self.id = self._find_or_create(run.name, tags)
        self.client.update_run(self.id, "RUNNING")
        known = self.client.get_run(self.id).data.params  # which MLflow does not let change
        new = [
            self.entities.Param(_allowed(key), str(value)[:6000]) for key, value in frozen.flatten(run.config).items()
        ]
        self.client.log_batch(self.id, params=[each for each in new if each.key not in known])

    def log(self, step: int, metrics: dict[str, float]) -> None:
        now = int(time.time() * 1000)
        self.client.log_batch(
            self.id, [self.entities.Metric(_allowed(key), value, now, step) for key, value in metrics.items()]
        )

    def close(self, status: str) -> None:
        self.client.set_terminated(self.id, self.STATUSES.get(status, "KILLED"))

    def _find_or_create(self, name: str, tags: dict[str, str]) -> str:
        found = self.client.search_runs([self.experiment], f"tags.`runner.id` = '{tags['runner.id']}'")
        return str(
            (found[0] if found else self.client.create_run(self.experiment, tags=tags, run_name=name)).info.run_id
        )


def _allowed(name: str) -> str:
    return "".join(each if each.isalnum() or each in "_-. /" else "_" for each in name)


class Sender:
    """What was sent is noted by step and name, not by line: a run that goes back to a checkpoint logs steps again."""

    def __init__(self, run: Run) -> None:
        destination = zlib.crc32(repr(run.config()["tracker"]).encode())  # another one has been sent nothing yet
        self.run, self.note = run, run.path / "tracker" / f"sent-{destination:08x}.json"
        self.tracker: Any = None
        self.sent = read_json(self.note) or {"step": -1, "names": []}
        self.offset, self.last_line = 0, b""

    def catch_up(self) -> None:
        self.tracker = self.tracker or self._connect()
        if not (self.run.path / "metrics.jsonl").exists():
            return
        with (self.run.path / "metrics.jsonl").open("rb") as file:
            file.seek(self.offset - len(self.last_line))
            if file.read(len(self.last_line)) != self.last_line:  # the file was cut
                self.offset = file.seek(0)
            for line in file:
                if not line.endswith(b"\n"):
                    break
                self._send(json.loads(line))
                self.offset, self.last_line = self.offset + len(line), line

    def _send(self, values: dict[str, Any]) -> None:
        step = values.pop("step")
        names = self.sent["names"] if step == self.sent["step"] else []
        new = {name: value for name, value in values.items() if value is not None and name not in names}
        if new and step >= self.sent["step"]:
            self.tracker.log(step, new)
            self.sent = {"step": step, "names": [*names, *new]}
            write_json(self.note, self.sent)

    def _connect(self) -> Any:
        values, about, sweep = self.run.config(), self.run.about(), self.run.code().parent
        os.environ.update(frozen.resolve_environment(values))
        config = frozen.load(values, on_node=True)
        group = sweep.name if sweep != self.run.path.resolve() and is_sweep(sweep) else None
        name = f"{group}/{self.run.path.name}" if group else self.run.path.name
        info = RunInfo(about["id"], name, group, masking.masked(values), config.tags, self.note.parent)
        return targets.create("tracker", config.tracker, info)


def main(run: Run) -> int:
    """Until standard input is closed."""
    signals.disregard(*signals.STOP_SIGNALS, signal.SIGHUP)
    os.nice(10)
    importer.enter(run)
    with lock.held(run.path / "tracker"):
        sender, pause, last_tries = Sender(run), PAUSE_S, 3
        while last_tries:
            ended = bool(select.select([0], [], [], pause if sender.tracker or pause > PAUSE_S else 0)[0])
            try:
                sender.catch_up()
                if ended:
                    getattr(sender.tracker, "close", str)(run.result()["status"])
                    return 0
                pause = PAUSE_S
            except Exception:
                print(run.without_secrets(traceback.format_exc()), flush=True)
                pause, last_tries = min(2 * pause, LONGEST_PAUSE_S), last_tries - ended
    return 1


if __name__ == "__main__":
    signals.exit(main(Run(Path(sys.argv[1]))))
