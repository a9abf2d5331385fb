"""Under torchrun and mpirun, on one machine and across two network namespaces."""

import socket
import subprocess
import sys
import uuid

import pytest
from cases import CASES, LONG, case, lab
from harness import MPIEXEC, RUNNER, assert_as_plain, finish, needs_mpi, needs_root, reaches, result

TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]
HERE = [*TORCHRUN, "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2", "-m", "runner"]
QUICK = CASES["clipped"]


def test_torchrun_gives_one_folder_and_names_the_micro_batch_to_use(project):
    experiment = project.define(case(QUICK, task=lab("greedy", most=3)))
    output = project.run(experiment, "train.micro_batch_size=auto", command=HERE, status=1)
    assert "Start again with train.micro_batch_size=3" in output
    (folder,) = (project / "outputs").iterdir()
    assert result(folder)["status"] == "failed"
    project.run("resume", folder, "train.micro_batch_size=3", command=HERE)
    assert_as_plain(folder, case(QUICK, task=lab("classify")))
    assert "done already" in project.run("resume", folder, command=HERE)


@needs_mpi
@pytest.mark.parametrize("backend", ["gloo", "mpi"])
def test_mpirun(project, backend):
    from runner.launch.mpiexec import OPEN_MPI

    command = [MPIEXEC, "-n", "2", *RUNNER]
    assert "under mpirun" in project.run(project.define(QUICK), f"backend={backend}", command=command, env=OPEN_MPI)
    (folder,) = (project / "outputs").iterdir()
    assert_as_plain(folder, QUICK)
    assert not list(project.path.glob(".runner-*"))


def by_hand(rank, size):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    values = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": size, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
    return {name: str(value) for name, value in values.items()}


def test_a_wrong_environment_and_a_rank_that_never_joins_are_named(project):
    assert "WORLD_SIZE is not set" in project.run(env={"RANK": "0"}, status=2)
    output = project.run("gpus=4", "device=cpu", "hang_timeout_s=1", env=by_hand(0, 2), status=2)
    assert "gpus=4, but torchrun set WORLD_SIZE=2" in output
    assert "rank 1 never joined" in project.run("device=cpu", "hang_timeout_s=3", env=by_hand(0, 2), status=1)


@pytest.fixture
def hosts():
    """Two hosts whose names resolve to loopback. eth0 and ib0 join them; dead0 is up on both, and leads nowhere."""
    names = [f"runner-{uuid.uuid4().hex[:8]}" for _ in range(2)]

    def ip(text):
        subprocess.run(["ip", *text.split()], check=True)

    for name in names:
        ip(f"netns add {name}")
    try:
        for link in ("eth0", "ib0"):
            ip(f"link add {link} netns {names[0]} type veth peer {link} netns {names[1]}")
        for number, name in enumerate(names, 1):
            ip(f"-n {name} link add dead0 type veth peer dead1")
            for network, link in enumerate(("eth0", "ib0", "dead0")):
                ip(f"-n {name} address add 10.77.{network}.{number}/24 dev {link}")
            for link in ("lo", "eth0", "ib0", "dead0", "dead1"):
                ip(f"-n {name} link set {link} up")
        yield names
    finally:
        for name in names:
            ip(f"netns delete {name}")


def on_both(project, hosts, *arguments):
    project.write("hosts", "127.0.0.1 localhost\n127.0.1.1 node0 node1\n")
    started = []
    for number, name in enumerate(hosts):
        script = f'hostname node{number} && mount --bind hosts /etc/hosts && exec "$@"'
        enter = ["ip", "netns", "exec", name, "unshare", "--uts", "--mount", "sh", "-c", script, "sh"]
        torchrun = [*TORCHRUN, "--nnodes=2", f"--node-rank={number}", "--master-addr=10.77.0.1", "-m", "runner"]
        started.append(project.start(*arguments, command=[*enter, *torchrun]))
    return started


@needs_root
def test_two_hosts_prefer_infiniband_and_survive_a_cut_link(project, hosts):
    experiment = case(LONG, task=lab("Faulty", delay=0.05), hang_timeout_s=8)
    first, second = on_both(project, hosts, project.define(experiment), "strategy=zero1", "out=run")
    reaches(project / "run", 9)
    subprocess.run(["ip", "-n", hosts[1], "link", "set", "ib0", "down"], check=True)
    output = finish(first, 1)
    finish(second, 1)
    assert "network interface: ib0" in output and "hung:" in output and "network may be cut" in output

    first, second = on_both(project, hosts, "resume", "run")
    assert "network interface: eth0" in finish(first)
    finish(second)
    assert_as_plain(project / "run", case(experiment, task=lab("classify")))


@needs_root
def test_doctor_finds_a_wrong_interface(project, hosts):
    first, second = on_both(project, hosts, "doctor", "device=cpu", "network.interface=dead0")
    assert "network.interface=dead0 does not join rank 0 and ranks [1]. Try network.interface=ib0" in finish(first, 1)
    finish(second, 1)
    first, second = on_both(project, hosts, "doctor", "device=cpu", "network.interface=eth0")
    output = finish(first)
    finish(second)
    assert ["1", "node1", "cpu", "eth0"] in map(str.split, output.splitlines()) and "all-reduce is correct" in output


def test_ranks_do_not_outlive_torchrun(project):
    process = project.start(project.define(case(LONG, train={"steps": 10**6})), "out=run", command=HERE)
    reaches(project / "run", 2)
    process.kill()
    project.assert_nothing_left()
