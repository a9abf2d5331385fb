"""Mistakes in a request are refused before anything starts, and without importing torch."""

import os
import shlex
import sys

import pytest
import yaml
from harness import needs

REFUSALS = {
    "train.batchsize=3": "Did you mean train.batch_size?",
    "optimizer.lrr=1": "Did you mean optimizer.lr?",
    "+train.foo=1": "train.foo is not a key",
    "strategy=fdsp": "Did you mean fsdp?",
    "stratgy=fsdp": "Did you mean strategy?",
    "precision=bf61": "Did you mean bf16?",
    "gpus=0": "gpus must be a whole number of at least 1",
    "gpus=0,1": "'gpus=[0,1]'",
    "gpus=300 device=cpu": "the limit is 256",
    "gpus=[0,0]": "backend=gloo",
    "nodes=2": "device=cpu",
    "backend=nccl device=cpu": "backend=nccl needs GPUs",
    "train.steps=1.5": "train.steps must be a whole number",
    "train.shuffle=1": "true or false",
    "optimizer.lr=fast": "optimizer.lr must be a number",
    "objective=val/accuracy": "objective_mode=max",
    "objective=val/loss data.val=null": "no data.val",
    "model._target_=nowhere.Net": "no module nowhere",
    "weights=no.safetensors": "no file no.safetensors",
    "'seed=${nothing}'": "seed: Interpolation key 'nothing' not found",
    "cluster.partition=gpu": "Add cluster=slurm",
    "hydra.job.chdir=true": "not supported",
    "experiment=gpt train.epochs=3": "train.steps=null",
    "--gpus 2": "Write gpus=VALUE",
    "out=.": "a folder of its own",
    "objective=val_loss": "Did you mean val/loss?",
    "--multirn": "Did you mean --multirun?",
    "resum x": "Did you mean resume?",
    "resume nowhere": "no run in nowhere",
    "'out=a(b'": "Quote a value",
    "-m seed=range(1000000000)": "limit of 10000",
    "-m device=cpu train.batch_size=4,0": "train.batch_size must be",
    "-m strategy=ddp,fdsp device=cpu": "Did you mean fsdp?",
    "strategy=ddp,fsdp": "Add -m",
    "cluster=slurm gpus=[0,1]": "SLURM chooses",
}


@pytest.mark.parametrize("typed", REFUSALS)
def test_a_mistake_is_refused_with_its_cause(project, typed):
    output = project.run(*shlex.split(typed), status=2)
    assert REFUSALS[typed] in output and "Traceback" not in output
    assert not (project / "outputs").exists()


@needs("a machine without GPUs", not os.path.exists("/dev/nvidiactl"))
def test_missing_gpus_are_refused(project):
    assert "needs 4 GPUs, but torch finds 0. To run one CPU process" in project.run("gpus=4", status=2)


def test_missing_mpi_gets_the_install_line(project):
    (project / "bin").mkdir()
    starter = "import sys, runner.cli; sys.executable = 'bin/python'; sys.exit(runner.cli.main(sys.argv[1:]))"
    output = project.run("backend=mpi", command=[sys.executable, "-c", starter], env={"PATH": "bin"}, status=2)
    assert "pip install mpi4py" in output


@pytest.mark.parametrize(
    "typed", ["--help", "--cfg job", "status", "debug=smoke device=cpu", "cluster=slurm cluster.print_script=true"]
)
def test_the_launchers_side_imports_no_torch(project, typed):
    starter = "import sys, runner.cli; sys.exit(runner.cli.main(sys.argv[1:]) or 'torch' in sys.modules)"
    assert project.run(*typed.split(), command=[sys.executable, "-c", starter])


CLEAN = "# @package _global_\ntrain:\n  steps: 100000\noptimizer:\n  lr: 0.001\n"
AS_SAVED = {
    "byte order mark": b"\xef\xbb\xbf" + CLEAN.encode(),
    "windows line ends": CLEAN.replace("\n", "\r\n").encode(),
    "exponents": CLEAN.replace("100000", "1e5").replace("0.001", "1e-3").encode(),
    "comment first": b"# By @someone, for the paper.\n\n" + CLEAN.encode(),
    "document marker": b"---\n" + CLEAN.encode(),
    "quoted number": CLEAN.replace("100000", "'100000'").encode() + b"vars:\n  # none\n",
    "underscores": CLEAN.replace("100000", "100_000").encode(),
}


@pytest.mark.parametrize("form", AS_SAVED)
def test_yaml_as_people_save_it(project, form):
    project.write("conf/experiment/mine.yaml", AS_SAVED[form])
    reader = "from runner.config import compose, plan; import pathlib\n"
    reader += "c = plan.make_plan(compose.Composer().compose(['experiment=mine']), pathlib.Path('x'), []).config\n"
    assert (
        project.run(command=[sys.executable, "-c", reader + "print(c.train.steps, c.optimizer['lr'])"])
        == "100000 0.001\n"
    )


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (CLEAN.replace("  ", "\t").encode(), "mine.yaml"),
        (CLEAN.encode("utf-16"), "not UTF-8"),
        ((CLEAN + "train:\n  epochs: 3\n").encode(), "duplicate key train"),
        (CLEAN.replace("0.001", "0,001").encode(), "optimizer.lr must be a number"),
        (CLEAN.partition("\n")[2].encode(), "# @package _global_"),
        ((CLEAN + "strategy: fsdp\n").encode(), "override /strategy: fsdp"),
    ],
)
def test_yaml_that_is_ambiguous_or_wrong(project, content, words):
    project.write("conf/experiment/mine.yaml", content)
    assert words in project.run("experiment=mine", status=2)


@pytest.mark.real_command
def test_the_users_conf_comes_first_and_hydras_flags_work(project):
    project.write("conf/model/mlp.yaml", "_target_: lab.Net\n")
    project.write("conf/config.yaml", "defaults: [runner_base, _self_]\nvars: {size: 5}\nseed: ${vars.size}\n")
    shown = yaml.safe_load(project.run("--cfg", "job", "--resolve", "topology=2x4", "gpus=1"))
    assert (shown["model"], shown["seed"], shown["nodes"], shown["gpus"]) == ({"_target_": "lab.Net"}, 5, 2, 1)
    project.write("other/top.yaml", "defaults: [runner_base, _self_]\nseed: 9\n")
    assert "seed: 9" in project.run("--config-dir", "other", "--config-name", "top", "--cfg", "job")
    assert "strategy=fsdp" in project.run("-sc", "query=bash", env={"COMP_LINE": "runner strategy=f"})
    project.write("conf/config.yaml", "seed: 1\n")
    assert "must extend runner_base" in project.run("device=cpu", status=2)
    (project / "conf/config.yaml").rename(project / "conf/config.yml")
    assert ".yml" in project.run(status=2)


@pytest.mark.parametrize("defaults", ["runner_base, _self_", "_self_, runner_base", "runner_base"])
def test_the_users_config_beats_the_base_and_yields_to_experiment_and_debug(project, defaults):
    values = "seed: 4\ntrain: {steps: 999, batch_size: 7}\n"
    project.write("conf/config.yaml", f"defaults: [{defaults}, {{override experiment: gpt}}]\n{values}")
    shown = yaml.safe_load(project.run("--cfg", "job", "debug=smoke"))
    assert (shown["seed"], shown["train"]["batch_size"], shown["train"]["steps"]) == (4, 32, 2)


@pytest.mark.parametrize("folder", [".", "configs"])
def test_a_config_outside_conf_is_not_passed_over(project, folder):
    project.write(f"{folder}/config.yaml", "defaults: [runner_base, _self_]\nseed: 77\n")
    assert f"--config-dir {folder}" in project.run(status=2)
    assert "seed: 77" in project.run("--config-dir", folder, "--cfg", "job")
