import os

import pytest

from runner.distributed.devices import gpu_index
from runner.distributed.resolvers import Rank, outside_rank
from runner.runs.topology import Topology

SRUN = {"SLURM_STEP_NUM_TASKS": "5", "SLURM_STEP_TASKS_PER_NODE": "2(x2),1", "SLURM_JOB_ID": "7", "SLURM_STEP_ID": "0"}
TORCHRUN = {
    "RANK": "3",
    "LOCAL_RANK": "1",
    "WORLD_SIZE": "4",
    "LOCAL_WORLD_SIZE": "2",
    "MASTER_ADDR": "a",
    "MASTER_PORT": "1",
}


@pytest.fixture
def under(monkeypatch):
    def resolve(*variables):
        monkeypatch.setattr(os, "environ", {name: value for some in variables for name, value in some.items()})
        return outside_rank()

    return resolve


def test_srun_with_unequal_nodes(under):
    place = under(SRUN, {"SLURM_PROCID": "4", "SLURM_LOCALID": "0", "SLURM_NODEID": "2"})
    assert (place.rank, place.size, place.local_size, place.nodes) == (4, 5, 1, 3)
    assert (
        place.job
        != under(SRUN, {"SLURM_PROCID": "4", "SLURM_LOCALID": "0", "SLURM_NODEID": "2", "SLURM_STEP_ID": "1"}).job
    )


def test_an_sbatch_shell_is_no_launcher_and_torchrun_inside_srun_is(under):
    assert under({"SLURM_NTASKS": "4", "SLURM_PROCID": "0"}) is None
    place = under(SRUN, TORCHRUN)
    assert (place.launcher, place.rank, place.nodes, place.master) == ("torchrun", 3, 2, ("a", 1))


@pytest.mark.parametrize("wrong", [{"MASTER_PORT": ""}, {"RANK": "4"}, {"LOCAL_RANK": "x"}])
def test_a_wrong_variable_is_named(under, wrong):
    with pytest.raises(ValueError, match=next(iter(wrong))):
        under(TORCHRUN, wrong)


def test_a_task_bound_to_one_gpu_takes_the_one_it_sees():
    topology = Topology(1, 2, "cuda", "nccl")
    assert [gpu_index(topology, Rank(1, 1, 2, 2, launcher="srun"), visible) for visible in (1, 2)] == [0, 1]
    with pytest.raises(RuntimeError, match="needs GPU 1"):
        gpu_index(topology, Rank(1, 1, 2, 2, launcher="torchrun"), 1)
