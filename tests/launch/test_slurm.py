"""Against a real two-node SLURM from scripts/slurm-sandbox."""

import json
import os
import shlex
import shutil
import signal
import subprocess
import sys

import pytest
from cases import CASES, LONG, case, lab
from harness import (
    MPIEXEC,
    RUNNER,
    STRATEGIES,
    assert_as_plain,
    finish,
    importable,
    needs,
    needs_mpi,
    reaches,
    result,
    runs_of,
    wait_for,
)
from sandbox import SLURM, field, hurry, job_of, needs_slurm, preempt, slurm

pytestmark = needs_slurm

QUICK = CASES["clipped"]
SLOW = case(
    LONG, task=lab("Faulty", delay=0.1), train={"workers": 1}, checkpoint={"every_steps": None}, nodes=2, gpus=1
)
AS_SLOW = case(SLOW, task=lab("classify"))


@pytest.fixture
def project(on_slurm):
    return on_slurm


def state(project, folder):
    return json.loads(project.run("status", folder, "--json"))[0]


def test_two_nodes_with_each_strategy_as_one_array(project):
    every = f"strategy={','.join(STRATEGIES)}"
    output = project.run(
        "-m", project.define(QUICK), *SLURM, every, "nodes=2", "gpus=1", "cluster.array_parallelism=2", "out=sweep"
    )
    assert "network interface: lo" in output
    runs = runs_of(project / "sweep").values()
    assert len({job_of(folder).partition("_")[0] for folder in runs}) == 1
    for folder in runs:
        assert_as_plain(folder, QUICK)
        assert field(project, job_of(folder), "JobState") == "COMPLETED"


@needs_mpi
def test_mpi_through_srun_and_a_flavour_that_does_not_fit(project):
    experiment = project.define(QUICK)
    flavour = "pmi2" if "HYDRA" in project.run("--version", command=[MPIEXEC]) else "pmix"
    if subprocess.run(["srun", f"--mpi={flavour}", "true"], env=project.environment, capture_output=True).returncode:
        assert "mpi" not in os.environ.get("RUNNER_TESTS_NEED", ""), f"srun cannot load {flavour}"
        pytest.skip(f"needs srun's {flavour} plugin, and so libpmix-dev")
    project.run(
        experiment, *SLURM, f"cluster.mpi={flavour}", "backend=mpi", "strategy=hsdp", "nodes=2", "gpus=2", "out=run"
    )
    assert_as_plain(project / "run", QUICK)
    assert "cluster.mpi=" in project.run(
        "doctor", *SLURM, "backend=mpi", "cluster.mpi=none", "nodes=2", "device=cpu", status=1
    )


def test_a_sweep_over_nodes_with_the_plugins_spelling(project):
    plugin = ["hydra/launcher=submitit_slurm", "hydra.launcher.timeout_min=7", "network.interface=lo"]
    project.run("-m", project.define(QUICK), *plugin, "nodes=1,2", "out=sweep")
    for (nodes,), folder in runs_of(project / "sweep").items():
        assert [field(project, job_of(folder), name) for name in ("NumNodes", "TimeLimit")] == [nodes, "00:07:00"]
        assert_as_plain(folder, QUICK)


def test_a_queued_job_runs_what_was_submitted_and_text_stays_text(project):
    text, out = 'it\'s "$(touch hacked)" `touch hacked`; %j', "a b/it's $(touch hacked) 100%"

    def quoted(value):
        return "'" + value.replace("'", "\\'") + "'"

    held = ["+cluster.additional_parameters.hold=true", "cluster.wait=false", f"cluster.comment={quoted(text)}"]
    model = ["model._target_=lab.with_token", "+model.token=${vars.text}${oc.env:TOKEN}", f"+vars.text={quoted(text)}"]
    output = project.run(
        project.define(QUICK), *SLURM, *held, *model, f"out={quoted(out)}", env={"TOKEN": "hunter2-secret"}
    )
    folder = project / out
    assert f"SLURM job {job_of(folder)}" in output and state(project, out)["status"] == "queued"
    project.write("lab.py", "raise SystemExit('edited while queued')")
    shutil.rmtree(project / "conf")
    slurm(project, "scontrol", "release", job_of(folder))
    wait_for(lambda: not state(project, out)["alive"])
    assert_as_plain(folder, QUICK)
    assert (project / "token-seen").read_text() == text + "hunter2-secret"
    assert not list(project.path.rglob("hacked")) and list(folder.glob("slurm/*.log"))
    assert not [file for file in folder.rglob("*") if file.is_file() and b"hunter2" in file.read_bytes()]


@pytest.mark.parametrize(("fault", "words"), [("crash", "ZeroDivisionError"), ("kill", "killed from outside")])
def test_a_crash_on_rank_1_is_failed_in_slurm(project, fault, words):
    output = project.run(
        project.define(case(SLOW, task=lab("Faulty", fault=fault, rank=1))), *SLURM, "out=run", status=1
    )
    assert "rank 1 on n2" in output and words in output and "Connection" not in output
    assert field(project, job_of(project / "run"), "JobState") == "FAILED"


def test_the_time_limit_and_a_preemption_end_with_the_unbroken_runs_losses(project):
    process = project.start(project.define(SLOW), *SLURM, "out=run")
    folder = project / "run"
    reaches(folder, 3)
    job = job_of(folder)
    slurm(project, "scancel", "--batch", "--signal=USR2", job)
    wait_for(lambda: result(folder)["status"] == "queued")
    first = result(folder)["step"]
    hurry(project, job)

    reaches(folder, first + 3)
    preempt(project)
    wait_for(lambda: result(folder)["status"] != "running")
    assert result(folder)["status"] == state(project, "run")["status"] == "queued"
    second = result(folder)["step"]
    hurry(project, job)

    reaches(folder, second + 3)
    slurm(project, "scontrol", "update", "PartitionName=main", "GraceTime=60")
    preempt(project)
    wait_for(lambda: result(folder)["status"] != "running")
    slurm(project, "scontrol", "update", "PartitionName=main", "GraceTime=0")
    third = result(folder)["step"]
    hurry(project, job)

    output = finish(process)
    assert (
        all(f"resuming after step {step}" in output for step in (first, second, third)) and first < second < third < 60
    )
    assert_as_plain(folder, AS_SLOW)


def test_a_job_that_makes_no_progress_is_not_requeued_for_ever(project):
    stuck = case(data={"train": lab("prepared", n=9, seconds=3600)})
    process = project.start(project.define(stuck), *SLURM, "out=run")
    for requeued in (True, False):
        wait_for(lambda: (project / "run/.attempt/ranks/0").exists())
        slurm(project, "scancel", "--signal=USR2", job_of(project / "run"))
        if requeued:
            hurry(project, job_of(project / "run"))
    assert "with no progress" in finish(process, 1)


def test_ctrl_c_leaves_the_job_and_a_cancelled_job_stays_cancelled(project):
    process = project.start(
        "-m", project.define(SLOW), *SLURM, "train.steps=100000", "seed=0,1", "cluster.array_parallelism=1", "out=sweep"
    )
    reaches(project / "sweep/0", 3)
    os.killpg(process.pid, signal.SIGINT)
    assert "python -m runner cancel sweep" in finish(process, 130)
    assert state(project, "sweep/0")["status"] == "running"
    slurm(project, "scancel", job_of(project / "sweep/0"))
    wait_for(lambda: not state(project, "sweep/0")["alive"])
    assert result(project / "sweep/0")["status"] == "cancelled"
    assert list((project / "sweep/0/checkpoints").glob(f"step-{result(project / 'sweep/0')['step']:08d}*"))
    project.run("cancel", "sweep")
    wait_for(lambda: not slurm(project, "squeue", "-h"))
    assert state(project, "sweep/1")["status"] == "cancelled"


def test_refusals_and_jobs_that_die_without_a_word(project):
    assert "invalid partition specified: nowhere" in project.run(*SLURM, "cluster.partition=nowhere", status=2)
    assert "without a word" in project.run(*SLURM, "cluster.setup=[exit 3]", "device=cpu", status=1)


@needs("a machine without GPUs", not os.path.exists("/dev/nvidiactl"))
def test_a_gpu_job_never_falls_back_to_the_cpu(project):
    assert "needs GPU 0" in project.run(*SLURM, "out=run", status=1)
    assert "gpu:1" in field(project, job_of(project / "run"), "TresPerNode")


def test_under_the_users_own_srun_and_in_an_sbatch_shell(project):
    experiment = project.define(QUICK)
    output = project.run(experiment, "network.interface=lo", command=["srun", "-N2", "-n3", *RUNNER])
    (folder,) = (project / "outputs").iterdir()
    assert "3 CPU ranks on 2 nodes" in output
    assert_as_plain(folder, QUICK)
    assert "2 CPU ranks" in project.run(experiment, "gpus=2", command=["salloc", "-n4", *RUNNER])


@needs("optuna", importable("optuna"))
def test_optuna(project):
    search = [
        "hydra/sweeper=optuna",
        "hydra.sweeper.n_trials=2",
        "hydra.sweeper.n_jobs=2",
        "optimizer.lr=interval(0.01,0.1)",
    ]
    project.run("-m", project.define(QUICK), *SLURM, *search, "out=sweep")
    best = min(result(folder)["best"]["value"] for folder in runs_of(project / "sweep").values())
    assert f"best_value: {best}" in (project / "sweep/optimization_results.yaml").read_text()


def test_ranks_start_through_a_container_command_and_outlast_a_controller_that_is_down(project):
    """The container is a mount namespace, in which alone the dataset's file exists."""
    project.write("inside/secret", "")
    project.write("box", '#!/bin/sh\nmount --bind inside "$PWD/empty" && exec "$@"\n')
    project.write(
        "needy.py",
        "import lab\ndef task(model, batch, slow=lab.Faulty(delay=0.05)):\n    open('empty/secret').close()\n    return slow(model, batch)\n",
    )
    real = shutil.which("scontrol", path=project.environment["PATH"])
    project.write(
        "bin/scontrol",
        f'#!/bin/sh\nrm down 2>/dev/null && echo "Unable to contact slurm controller" >&2 && exit 1\nexec {real} "$@"\n'.replace(
            "rm down", '[ "$1" = requeue ] && rm down'
        ),
    )
    (project / "empty").mkdir()
    for name in ("box", "bin/scontrol"):
        (project / name).chmod(0o755)
    project.environment["PATH"] = f"{project / 'bin'}:{project.environment['PATH']}"
    project.write("down", "")
    wrapper = f"cluster.python=[unshare,'--mount',./box,'{sys.executable}']"
    process = project.start(
        project.define(SLOW), *SLURM, "nodes=1", "task._target_=needy.task", "~task.delay", wrapper, "out=run"
    )
    reaches(project / "run", 3)
    slurm(project, "scancel", "--batch", "--signal=USR2", job_of(project / "run"))
    hurry(project, job_of(project / "run"))
    assert "resuming after step" in finish(process) and not (project / "down").exists()
    assert_as_plain(project / "run", AS_SLOW)


def test_a_command_typed_into_srun_pty_with_several_tasks_starts_its_own_ranks(project):
    terminal, other_end = os.openpty()
    os.write(terminal, f"{shlex.join(RUNNER)} {project.define(QUICK)} verbose=false out=run; exit\n".encode())
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), other_end)
    subprocess.run(
        ["srun", "-n2", "--pty", "bash", "--norc"], cwd=project.path, env=project.environment, timeout=90, **streams
    )
    assert result(project / "run")["hardware"]["size"] == 1
