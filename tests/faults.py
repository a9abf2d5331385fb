"""Random faults at random moments, for scripts/kill-check and scripts/fault-check."""

import itertools
import os
import random
import shutil
import signal
import sys
import tempfile
import time

import psutil
from cases import LONG, case, lab
from harness import (
    MPIEXEC,
    STRATEGIES,
    Project,
    assert_as_plain,
    assert_identical,
    finish,
    importable,
    lines,
    result,
    wait_for,
)

# A save in every other step, so that many faults fall into one.
EXPERIMENT = case(LONG, train={"steps": 40}, checkpoint={"every_steps": 2}, hang_timeout_s=4)
RAISING = "\nimport signal\nsignal.signal(signal.SIGUSR1, lambda *_: Faulty().crash(None, None))\n"
FAULTS = {
    "raise": (signal.SIGUSR1, 1, "ZeroDivisionError"),
    "kill": (signal.SIGKILL, 1, "killed from outside"),
    "freeze": (signal.SIGSTOP, 1, "does not answer"),
    "signal": (signal.SIGTERM, 143, "interrupted"),
}


def main(check, default_rounds):
    rounds = int(sys.argv[1]) if len(sys.argv) > 1 else default_rounds
    draw = random.Random(int(sys.argv[2]) if len(sys.argv) > 2 else 0)
    with tempfile.TemporaryDirectory() as folder:
        project = Project(folder)
        try:
            print(check(project, rounds, draw))
        finally:
            project.close()


def rank_processes(project, folder):
    """By rank. A rank is the process whose output goes to that rank's log."""
    ranks = {}
    for process in project.processes():
        try:
            log = os.readlink(f"/proc/{process.pid}/fd/1")
        except OSError:
            continue
        if log.startswith(f"{folder}/logs/rank-"):
            ranks[int(log.rpartition("-")[2].removesuffix(".log"))] = process
    return ranks


def under_way(folder, draw, beyond):
    """Wait for a random moment after the run has logged a step that it had not logged before."""
    target = beyond + draw.randint(1, 4)
    wait_for(lambda: any(line["step"] >= target for line in lines(folder)))
    time.sleep(draw.uniform(0, 0.05))


def last_step(folder):
    return max((line["step"] for line in lines(folder)), default=0)


def kills(project, rounds, draw):
    """SIGKILL to every process at once. A run that was killed several times must equal the unbroken one exactly."""
    noisy = case(EXPERIMENT, model=lab("Net", dropout=0.2), task=lab("Faulty", delay=0.02), train={"steps": 60}, gpus=3)
    experiment, done, in_a_save = project.define(noisy), 0, 0
    for number, strategy in enumerate(itertools.cycle(STRATEGIES)):
        folder, unbroken = project / f"run{number}", project / f"unbroken-{strategy}"
        project.run(experiment, f"strategy={strategy}", f"out={unbroken}")
        process = project.start(experiment, f"strategy={strategy}", f"out={folder}")
        while done < rounds and last_step(folder) < 40:
            under_way(folder, draw, last_step(folder))
            if done % 2:
                deadline = time.monotonic() + 0.2
                while not list(folder.glob("checkpoints/.draft-*")) and time.monotonic() < deadline:
                    time.sleep(0.001)
            os.killpg(process.pid, signal.SIGKILL)
            finish(process, -9)
            project.assert_nothing_left()
            done, in_a_save = done + 1, in_a_save + bool(list(folder.glob("checkpoints/.draft-*")))
            process = project.start("resume", folder)
        finish(process)
        assert_identical(folder, unbroken)
        if done == rounds:
            return f"{done} of {rounds} kills were resumed to the unbroken run's result; {in_a_save} fell into a save"


def trouble(project, folder, draw):
    if (kind := draw.choice(["ESTALE", "ENOSPC", "tensorboard"])) == "tensorboard":
        return shutil.rmtree(folder / "tensorboard", ignore_errors=True)
    project.write(f"trouble-{kind}", "")
    time.sleep(draw.uniform(0.05, 0.6))
    (project / f"trouble-{kind}").unlink()


def faults(project, rounds, draw):
    """First there is trouble outside training, which must cost nothing. Then a rank raises, is killed, freezes or is
    signalled. The run must say so, and resume to the plain result."""
    experiment = case(EXPERIMENT, task=lab("Faulty", delay=0.02), train={"steps": 120}, gpus=2, imports=["flaky"])
    project.write("lab.py", (project / "lab.py").read_text() + RAISING)
    backends = ["gloo", "mpi"] if MPIEXEC and importable("mpi4py") else ["gloo"]
    plans = list(itertools.product(FAULTS, STRATEGIES, backends))
    draw.shuffle(plans)
    arguments, folder = [project.define(experiment), "out=run0"], project / "run0"
    for done, (fault, strategy, backend) in zip(range(1, rounds + 1), itertools.cycle(plans)):
        beyond = last_step(folder)
        process = project.start(*arguments, f"strategy={strategy}", f"backend={backend}")
        under_way(folder, draw, beyond)
        trouble(project, folder, draw)
        under_way(folder, draw, last_step(folder))
        number, status, words = FAULTS[fault]
        rank, victim = draw.choice(sorted(rank_processes(project, folder).items()))
        psutil.Process(victim.pid).send_signal(number)
        output = finish(process, status, seconds=60)
        assert words in output and (fault == "signal" or f"rank {rank} on" in output), output
        assert result(folder)["status"] == ("interrupted" if fault == "signal" else "failed")
        project.assert_nothing_left()
        arguments = ["resume", folder]
        if last_step(folder) > 60 or done == rounds:
            project.run(*arguments, "backend=gloo")
            assert_as_plain(folder, case(experiment, task=lab("classify")))
            arguments, folder = ["experiment=case", f"out=run{done}"], project / f"run{done}"
    return f"{done} of {rounds} faults were named, left no process, and were resumed to plain PyTorch's result"
