"""Ctrl-C saves, and nothing outlives its launcher."""

import json
import os
import signal
import subprocess
import time

import pytest
from cases import LONG, case, lab
from harness import BACKENDS, assert_as_plain, finish, reaches, result, runs_of, series, wait_for

pytestmark = pytest.mark.real_command

SLOW = case(LONG, task=lab("Faulty", delay=0.05), train={"workers": 1}, gpus=2)
ENDLESS = case(SLOW, train={"steps": 10**6})


@pytest.mark.parametrize("backend", BACKENDS)
def test_ctrl_c_and_sigterm_save_and_the_run_goes_on(project, backend):
    process = project.start(project.define(SLOW), f"backend={backend}", "checkpoint.every_steps=null", "out=run")
    reaches(project / "run", 7)
    os.killpg(process.pid, signal.SIGINT)  # as a terminal does
    output = finish(process, 130)
    assert "python -m runner resume run" in output and "Traceback" not in output
    stopped = result(project / "run")
    assert stopped["status"] == "interrupted" and stopped["step"] == len(series(project / "run", "lr"))
    project.assert_nothing_left()

    process = project.start("resume", "run")
    reaches(project / "run", stopped["step"] + 3)
    assert "still queued or running" in project.run("resume", "run", status=2)
    process.terminate()
    assert f"resuming after step {stopped['step']}" in finish(process, 143)
    project.run("resume", "run", "backend=gloo")
    assert_as_plain(project / "run", SLOW)


def test_a_second_ctrl_c_ends_a_stuck_run(project):
    process = project.start(project.define(case(SLOW, task=lab("Faulty", fault="stall", rank=1))), "out=run")
    wait_for((project / "fault-done").exists)
    os.killpg(process.pid, signal.SIGINT)
    time.sleep(1)
    assert process.poll() is None
    os.killpg(process.pid, signal.SIGINT)
    finish(process, 130, seconds=20)
    assert result(project / "run")["status"] == "interrupted"
    project.assert_nothing_left()


@pytest.mark.parametrize("backend", BACKENDS)
def test_nothing_outlives_the_launcher_whenever_it_dies(project, backend):
    experiment = project.define(ENDLESS)
    for moment, number in [(0.0, signal.SIGKILL), (0.7, signal.SIGKILL), (0.7, signal.SIGINT), (None, signal.SIGKILL)]:
        process = project.start(experiment, f"backend={backend}", "out=run")
        wait_for(lambda: len(project.processes()) > 1)
        reaches(project / "run", 3) if moment is None else time.sleep(moment)
        process.send_signal(number)
        assert "Traceback" not in finish(process, 130 if number == signal.SIGINT else -9)
        project.assert_nothing_left()
    (state,) = json.loads(project.run("status", "run", "--json"))
    assert state["status"] == "failed" and "without a word" in state["error"]


def test_cancel_stops_a_local_sweep(project):
    process = project.start("-m", project.define(ENDLESS), "seed=0,1,2", "cluster.array_parallelism=1", "out=sweep")
    reaches(project / "sweep/0", 2)
    states = json.loads(project.run("status", "sweep", "--json"))
    assert [state["status"] for state in states] == ["running", "queued", "queued"]
    project.run("cancel", "sweep")
    finish(process, 143)
    assert [result(folder)["status"] for folder in runs_of(project / "sweep").values()] == ["cancelled"] * 3
    assert list((project / "sweep/0/checkpoints").glob(f"step-{result(project / 'sweep/0')['step']:08d}*"))


def test_breakpoint_works_with_one_rank(project):
    process = project.start(project.define(case(task=lab("Faulty", fault="debug"))), stdin=subprocess.PIPE)
    output = finish(process, text="p self.passes * 111\ncontinue\n")
    assert "(Pdb) 555" in output and "completed 10 steps" in output
