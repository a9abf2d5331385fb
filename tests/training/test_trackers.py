"""The real clients get each logged step once, in one run of theirs, across a crash and a resume."""

import json
import sys

from cases import LONG, case, lab
from harness import finish, lines, needs_libraries, series

CRASHING = case(
    LONG, task=lab("Faulty", fault="crash", at=7), train={"steps": 10}, tags=["first"], vars={"api_key": "made-up-51ab"}
)
OWN = """
import json, os

class Notebook:
    def __init__(self, run, file):
        self.file = file

    def log(self, step, metrics):
        if os.path.exists("unreachable"):
            raise ConnectionError
        print(json.dumps({"step": step, **metrics}), file=open(self.file, "a"))
"""
READ_MLFLOW = """
import json, mlflow
client = mlflow.MlflowClient("sqlite:///store.db")
runs = client.search_runs([client.get_experiment_by_name("trial").experiment_id])
history = lambda run: sorted((each.step, each.value) for each in client.get_metric_history(run.info.run_id, "train/loss"))
print(json.dumps({run.info.run_name: [run.info.status, run.data.params, run.data.tags, history(run)] for run in runs}))
"""
READ_WANDB = """
import glob, json, struct
from wandb.proto.wandb_internal_pb2 import Record

def records(file):
    data, at, pending = open(file, "rb").read(), 7, b""
    while at + 7 <= len(data):
        if (left := -at % 32768) and left < 7:
            at += left
        _, length, kind = struct.unpack_from("<IHB", data, at)
        pending, at = pending + data[at + 7 : at + 7 + length], at + 7 + length
        if kind in (1, 4):
            yield Record.FromString(pending)
            pending = b""

found = [record for file in sorted(glob.glob("run/tracker/wandb/offline-*/*.wandb")) for record in records(file)]
rows = [{item.key or item.nested_key[0]: json.loads(item.value_json) for item in each.history.item} for each in found]
runs = [each.run for each in found if each.HasField("run")]
print(json.dumps([[[run.run_id, list(run.tags), str(run.config)] for run in runs], [[row["_step"], row["train/loss"]] for row in rows if "train/loss" in row]]))
"""


def read(project, script):
    return json.loads(project.run("-c", script, command=[sys.executable]).splitlines()[-1])


@needs_libraries("mlflow")
def test_mlflow(project):
    tracker = ["tracker=mlflow", "tracker.uri=sqlite:///store.db", "tracker.project=trial"]
    project.run("-m", project.define(CRASHING), *tracker, "out=sweep", status=1)
    project.run("resume", "sweep")
    runs = read(project, READ_MLFLOW)
    assert runs.keys() == {"sweep", "sweep/0"}
    status, parameters, tags, losses = runs["sweep/0"]
    assert (status, parameters["optimizer.lr"], parameters["vars.api_key"], tags["group"]) == (
        "FINISHED",
        "0.01",
        "***",
        "sweep",
    )
    assert "first" in tags and list(map(tuple, losses)) == series(project / "sweep/0", "train/loss")


@needs_libraries("wandb")
def test_wandb_offline(project):
    project.environment |= {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "HOME": str(project.path)}
    project.run(project.define(CRASHING), "tracker=wandb", "out=run", status=1)
    project.run("resume", "run")
    runs, losses = read(project, READ_WANDB)
    assert len({identity for identity, _, _ in runs}) == 1 and runs[0][1] == ["first"]
    assert "***" in runs[0][2] and "made-up" not in str(runs)
    assert list(map(tuple, losses)) == series(project / "run", "train/loss")


def test_a_users_tracker_that_is_unreachable_costs_nothing_and_catches_up(project):
    project.write("notebook.py", OWN)
    project.write("conf/tracker/notebook.yaml", "_target_: notebook.Notebook\nfile: notes.jsonl\n")
    project.write("unreachable", "")
    process = project.start(project.define(case(CRASHING, task=lab("classify"))), "tracker=notebook", "out=run")
    assert "the tracker is behind" in finish(process)
    (project / "unreachable").unlink()
    assert "done already" in project.run("resume", "run")
    assert list(map(json.loads, (project / "notes.jsonl").read_text().splitlines())) == lines(project / "run")
