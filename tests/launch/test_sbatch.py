"""The script, which needs no SLURM to print."""

import re

import pytest

STYLES = {
    "gres": "gres=gpu:a100:4",
    "gpus-per-node": "gpus-per-node=a100:4",
    "gpus-per-task": "gpus-per-task=a100:1",
    "gpus": "gpus=a100:8",
}


@pytest.mark.parametrize("style", STYLES)
def test_a_site_chooses_how_gpus_are_asked_for(project, style):
    script = project.run(
        "cluster=example_site",
        f"cluster.gpu_flag={style}",
        "topology=2x4",
        "train.workers=3",
        "cluster.print_script=true",
    )
    for option in (
        STYLES[style],
        "nodes=2",
        "ntasks-per-node=4",
        "cpus-per-task=4",
        "account=my-project",
        "signal=B:USR2@120",
    ):
        assert f"#SBATCH --{option}\n" in script
    assert "\nmodule load cuda\n" in script and not (project / "outputs").exists()


def test_one_array_for_each_shape_and_a_late_warning_for_a_short_job(project):
    arguments = [
        "cluster=slurm",
        "device=cpu",
        "cluster.timeout_min=2",
        "cluster.array_parallelism=2",
        "cluster.print_script=true",
    ]
    scripts = project.run("-m", *arguments, "nodes=1,2", "seed=0,1,2")
    assert scripts.count("#!/bin/bash") == scripts.count("--array=0-2%2\n") == scripts.count("B:USR2@30\n") == 2
    assert "--gres" not in scripts and not (project / "outputs").exists()


def test_cpus_and_memory_are_the_sites_unless_asked_for(project):
    script = project.run(
        "cluster=slurm", "cluster.print_script=true", "+cluster.additional_parameters.mem=0", "backend=mpi"
    )
    assert "cpus-per-task" not in script and "#SBATCH --mem=0\n" in script and "--mpi" not in script
    script = project.run(
        "cluster=slurm", "cluster.print_script=true", "cluster.gpu_flag=gpus-per-task", "cluster.python=[box,python]"
    )
    assert re.search(r"\n# srun .*--gpu-bind=none box python -P -m runner.worker ", script)
    assert "--gpus-per-node=4\n" in project.run(
        "cluster=slurm", "cluster.print_script=true", "cluster.gpu_flag=gpus", "topology=2x4"
    )
