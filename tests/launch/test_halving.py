"""Sweeps that prune, share GPUs, and end in a report."""

import csv
import json
import os
import shutil
import signal
import statistics
import subprocess

import plain
import pytest
from cases import SGD, case, lab
from harness import assert_as_plain, assert_identical, finish, needs, reaches, result, runs_of, wait_for
from sandbox import SLURM, hurry, job_of, needs_slurm, slurm

RATES = ["0.001", "0.01", "0.05", "0.2"]
EXPERIMENT = case(optimizer=SGD, train={"steps": 20}, data={"val": lab("points", n=99, seed=1)}, sweep={"halving": 2})
GRID = [f"optimizer.lr={','.join(RATES)}", "seed=0,1"]


def at(rate, seed, steps=20):
    return case(EXPERIMENT, optimizer=SGD | {"lr": float(rate)}, seed=int(seed), train={"steps": steps})


def expected_steps(seeds):
    """How far each rate gets, by plain PyTorch's losses."""
    left, reached = RATES, {}
    for steps in (5, 10):
        left = sorted(
            left,
            key=lambda rate: sum(plain.train(at(rate, seed, steps)).evaluations[steps]["val/loss"] for seed in seeds),
        )
        reached |= dict.fromkeys(left, steps)
        left = left[: len(left) // 2]
    return reached | {left[0]: 20}


@pytest.fixture(scope="module")
def halved(shared_project):
    slow = shared_project.define(case(EXPERIMENT, task=lab("Faulty", delay=0.01)))
    process = shared_project.start("-m", slow, *GRID, "tags=['<b>x</b>']", "out=sweep")
    reaches(shared_project / "sweep/2", 2)
    os.killpg(process.pid, signal.SIGINT)
    finish(process, 130)
    return shared_project, shared_project.run("resume", "sweep")


def test_the_best_by_their_mean_go_on_and_end_as_they_would_alone(halved):
    (project, output), reached = halved, expected_steps((0, 1))
    runs = runs_of(project / "sweep")
    for (rate, seed), folder in runs.items():
        assert (result(folder)["step"], result(folder)["status"]) == (
            reached[rate],
            "completed" if reached[rate] == 20 else "pruned",
        )
        if reached[rate] == 20:
            assert_as_plain(folder, at(rate, seed))
    winner, loser = max(reached, key=reached.get), min(reached, key=reached.get)
    assert [winner, "2"] in [line.split()[:2] for line in output.splitlines()] and "±" in output
    shutil.copytree(project / "sweep", project / "copy")
    project.run("resume", project / "copy" / runs[loser, "1"].name)
    project.run("experiment=case", f"optimizer.lr={loser}", "seed=1", "threads=1", "out=alone")
    assert_identical(project / "copy" / runs[loser, "1"].name, project / "alone")


def test_a_run_that_is_finished_by_name_is_judged_by_its_scores_at_the_rungs(project):
    reached = expected_steps((0,))
    rates = [*sorted(RATES, key=reached.get)]
    stopping = project.define(case(EXPERIMENT, task=lab("Faulty", fault="stop_the_sweep", at=2)))
    project.run(
        "-m", stopping, f"optimizer.lr={','.join(rates)}", "cluster.array_parallelism=1", "out=sweep", status=130
    )
    project.run("resume", "sweep/0")
    assert_as_plain(project / "sweep/0", at(rates[0], 0))
    wanted = {str(20 // n): plain.train(at(rates[0], 0, n)).evaluations[n]["val/loss"] for n in (5, 10)}
    assert result(project / "sweep/0")["rungs"] == pytest.approx(wanted, abs=1e-4)
    output = project.run("resume", "sweep")
    assert [result(project / f"sweep/{n}")["step"] for n in (1, 2, 3)] == [reached[rate] for rate in rates[1:]]
    places = [line.split()[:4] for line in output.rpartition("\nrun ")[2].splitlines()[1:]]
    assert [step for *_, step in places] == ["20", "20", "10", "5"] and places[0][1] == rates[3]


def test_a_failed_run_loses_and_stops_no_other(project):
    failing = case(EXPERIMENT, task=lab("Faulty", fault="crash", at=2))
    project.run(
        "-m",
        project.define(failing),
        GRID[0],
        "sweep.first_step=7",
        "cluster.array_parallelism=1",
        "out=sweep",
        status=1,
    )
    outcomes = [result(project / f"sweep/{number}") for number in range(4)]
    assert outcomes[0]["status"] == "failed" and sorted(each["step"] for each in outcomes[1:]) == [7, 10, 20]


def test_the_report_has_means_over_seeds(halved):
    project, _ = halved
    project.run("report", "sweep")
    rows = {row["optimizer.lr"]: row for row in csv.DictReader((project / "sweep/report.csv").open())}
    for rate, steps in expected_steps((0, 1)).items():
        losses = [plain.train(at(rate, seed, steps)).evaluations[steps]["val/loss"] for seed in (0, 1)]
        found = [float(rows[rate][name]) for name in ("runs", "val/loss mean", "val/loss std")]
        assert found == pytest.approx([2, statistics.mean(losses), statistics.stdev(losses)], abs=1e-4)
    page = (project / "sweep/report.html").read_text()
    assert "&lt;b&gt;x" in page and "<b>x" not in page and page.count("<svg") == 5
    project.run("report", "sweep", "over=optimizer.lr")
    assert [
        row["seed"]
        for row in sorted(csv.DictReader((project / "sweep/report.csv").open()), key=lambda row: row["seed"])
    ] == ["0", "1"]


@needs("chromium", shutil.which("chromium"))
def test_the_report_sorts_in_a_browser_with_no_network(halved, tmp_path):
    project, _ = halved
    project.run("report", "sweep")
    clicks = "const h = document.querySelector('th'); h.click(); h.click();"
    reading = "document.title = [...h.closest('table').tBodies[0].rows].map(r => r.cells[0].textContent) + ' ' + performance.getEntriesByType('resource').length"
    (tmp_path / "page.html").write_text(
        (project / "sweep/report.html").read_text() + f"<script>{clicks}{reading}</script>"
    )
    browser = [
        "chromium",
        "--headless",
        "--no-sandbox",
        "--host-resolver-rules=MAP * ~NOTFOUND",
        f"--user-data-dir={tmp_path}/own",
    ]
    page = subprocess.run(
        [*browser, "--dump-dom", (tmp_path / "page.html").as_uri()], capture_output=True, text=True, timeout=120
    ).stdout
    assert f"<title>{','.join(reversed(RATES))} 0</title>" in page


@needs_slurm
@pytest.mark.parametrize("wait", [False, True])
def test_on_slurm_nothing_has_to_stay_alive_and_a_command_that_does_follows_every_round(on_slurm, wait):
    project = on_slurm
    output = project.run("-m", project.define(EXPERIMENT), GRID[0], *SLURM, f"cluster.wait={wait}", "out=sweep")
    if wait:
        assert output.count("goes on as SLURM job") == 3 and "pruned" in output.rpartition("optimizer.lr ")[2]
    else:
        wait_for(lambda: not slurm(project, "squeue", "-h"), seconds=300)
    runs = runs_of(project / "sweep")
    assert {rate: result(folder)["step"] for (rate,), folder in runs.items()} == expected_steps((0,))
    assert sorted(result(folder)["status"] for folder in runs.values()) == ["completed", "pruned", "pruned", "pruned"]


@needs_slurm
def test_runs_that_share_a_job_each_fail_and_requeue_for_themselves(on_slurm):
    project, experiment = on_slurm, case(optimizer=SGD, train={"steps": 60}, task=lab("Faulty", fault="", delay=0.05))
    process = project.start(
        "-m", project.define(experiment), "task.fault=crash,''", "sweep.runs_per_gpu=2", *SLURM, "out=sweep"
    )
    reaches(project / "sweep/1", 2)
    wait_for(lambda: json.loads(project.run("status", "sweep/0", "--json"))[0]["status"] == "failed")
    assert (job := job_of(project / "sweep/0")) == job_of(project / "sweep/1")
    slurm(project, "scancel", "--batch", "--signal=USR2", job)
    hurry(project, job)
    assert "resuming after step" in finish(process, 1)
    assert "ZeroDivisionError" in result(project / "sweep/0")["error"]
    assert_as_plain(project / "sweep/1", case(experiment, task=lab("classify")))
