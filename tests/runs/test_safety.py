"""A run is what it began as, nothing of the user's is deleted, no secret leaks, and outside trouble costs nothing."""

import json
import resource
import shutil
import stat

import lab as code
import pytest
from cases import LONG, case
from harness import assert_as_plain, reaches, result, wait_for
from safetensors.torch import save_file
from sandbox import SLURM, field, job_of, needs_slurm, slurm

SHORT = case(LONG, train={"steps": 8})


def test_everything_that_decides_the_result_is_part_of_a_runs_identity(project):
    save_file(code.Net().state_dict(), project / "first.safetensors")
    experiment = case(
        SHORT, weights="first.safetensors", seed="${oc.decode:${oc.env:SEED}}", vars={"disk": "${oc.env:DISK}"}
    )
    start, usual = [project.define(experiment), "out=run"], {"SEED": "1", "DISK": "/scratch/1"}
    project.run(*start, env=usual)
    assert "done already" in project.run(*start, env=usual | {"DISK": "/scratch/2"})
    assert "the variable SEED had another value" in project.run("resume", "run", env=usual | {"SEED": "2"}, status=2)
    assert "command: train -> evaluate" in project.run(
        "evaluate", "weights=first.safetensors", *start, env=usual, status=2
    )
    project.run("evaluate", "run", "from=8", "out=scores", env=usual)
    assert "checkpoint: " in project.run("evaluate", "run", "from=4", "out=scores", env=usual, status=2)
    save_file(code.Net().state_dict(), project / "first.safetensors")
    assert "first.safetensors had another content" in project.run(*start, env=usual, status=2)
    text = (project / "run/config.yaml").read_text()
    project.write("run/config.yaml", text.replace("lr: 0.01", "lr: 0.5"))
    assert "optimizer.lr was edited" in project.run("resume", "run", "train.steps=9", env=usual, status=2)


def test_only_what_the_runner_no_longer_owes_is_deleted(project):
    project.run(project.define(SHORT), "checkpoint.every_steps=2", "checkpoint.keep=9", "out=run")
    folder = project / "run/checkpoints"
    before = {path.name for path in folder.iterdir()}
    for name in (".paper", "step-6", "step-00000009"):
        shutil.copytree(folder / "step-00000006", folder / name)
    project.run("resume", "run", "train.steps=12", "checkpoint.keep=1", "checkpoint.every_steps=1")
    (folder / "chosen").symlink_to(newest := max(folder.glob("step-00000012*")))
    project.run("resume", "run", "train.steps=14")
    assert before | {".paper", "step-6", "step-00000009", newest.name} < {path.name for path in folder.iterdir()}
    assert not (folder / "step-00000011").exists() and not (folder / "step-00000013").exists()

    curves = (project / "run/metrics.jsonl").read_text()
    shutil.rmtree(folder)
    (project / "run/model.safetensors").unlink()
    assert "the run starts over" in project.run("resume", "run", "train.steps=15", "verbose=false")
    assert (project / "run/earlier/1/metrics.jsonl").read_text() == curves and list(
        project.path.glob("run/earlier/1/tensorboard/*")
    )


def test_secrets_stay_with_their_owner(project):
    project.write(
        "hub.py",
        "import lab\ndef load(token):\n    if token.endswith('b'):\n        raise KeyError(token)\n    return lab.Net()\n",
    )
    (project / "hub.py").chmod(0o640)
    experiment = project.define(case(SHORT, model={"_target_": "hub.load", "token": "none"}))
    output = project.run("-m", experiment, "model.token=made-up-7c1a,made-up-7c1b", "out=sweep", status=1)
    assert "KeyError" in output and "made-up" not in output + project.run("status", "sweep") + project.run(
        "report", "sweep"
    )
    holding = [file for file in (project / "sweep").rglob("*") if file.is_file() and b"made-up" in file.read_bytes()]
    assert {file.name for file in holding} == {"config.yaml", "run.json", "hydra.json"}
    assert {stat.S_IMODE(file.stat().st_mode) for file in holding} == {0o600}
    assert stat.S_IMODE((project / "sweep/code/hub.py").stat().st_mode) == 0o640


def test_trouble_outside_training_costs_nothing(project):
    """Output that nobody reads, in a narrow encoding; a removed folder; a long TMPDIR; a thread that never ends."""
    project.write(
        "chatty.py",
        "import lab, threading, time\nthreading.Thread(target=time.sleep, args=[999]).start()\n"
        "def task(model, batch):\n    print('café ✓' * 999)\n    time.sleep(0.01)\n    return lab.classify(model, batch)\n",
    )
    (temporary := project / ("long" * 30)).mkdir()
    arguments = [project.define(LONG), "task._target_=chatty.task", "imports=[chatty]", "train.workers=1", "out=1.10"]
    process = project.start(*arguments, env={"PYTHONIOENCODING": "ascii", "TMPDIR": str(temporary)})
    reaches(project / "1.10", 5)
    shutil.rmtree(project / "1.10/tensorboard")
    wait_for(lambda: result(project / "1.10")["status"] == "completed")
    process.stdout.close()
    assert process.wait(30) == 0 and list((project / "1.10/tensorboard").iterdir())
    assert_as_plain(project / "1.10", LONG)


LAUGHS = "".join(f"  a{n}: &a{n} [{', '.join([f'*a{n - 1}' if n else 'x'] * 9)}]\n" for n in range(12))
DOUBLING = "  a0: xx\n" + "".join(f"  a{n}: ${{vars.a{n - 1}}}${{vars.a{n - 1}}}\n" for n in range(1, 23))
TOO_MUCH = {
    "aliases": ("vars:\n" + LAUGHS, "expands to more than"),
    "interpolations": ("vars:\n" + DOUBLING, "expands to more than"),
    "nesting": ("vars: " + "[" * 500 + "]" * 500, "nested more than"),
    "workers": ("train: {workers: 100000}", "train.workers must be"),
}


@pytest.mark.parametrize("name", TOO_MUCH)
def test_input_past_the_limits_is_refused_in_little_memory(project, name):
    project.write("conf/experiment/large.yaml", "# @package _global_\n" + TOO_MUCH[name][0])
    limit = lambda: resource.setrlimit(resource.RLIMIT_AS, (500 << 20, 500 << 20))  # noqa: E731
    output = project.run("experiment=large", "strategy=fsdp", status=2, preexec_fn=limit)
    assert TOO_MUCH[name][1] in output and len(output) < 500


def test_hydra_habits(project):
    project.write(
        "options.py",
        """
import logging, hydra, lab
from hydra.core.config_store import ConfigStore
from hydra.core.hydra_config import HydraConfig
ConfigStore.instance().store("stored", {"_target_": "options.model"}, "model")
def model():
    logging.getLogger("mine").info("in %s of %s", HydraConfig.get().runtime.output_dir, hydra.utils.get_original_cwd())
    return lab.Net()
""",
    )
    project.write(
        "conf/config.yaml",
        """
defaults: [runner_base, _self_]
imports: [options]
optimizer: {_target_: torch.optim.Adam, lr: "0.01"}
data: {train: {_target_: lab.points, n: 37}, val: {_target_: lab.points, n: 19, seed: 1}}
train: {batch_size: "9", epochs: 2}
log: {every_steps: 1}
""",
    )
    assert f"[mine][INFO] - in {project / 'run'} of {project.path}" in project.run(
        "model=stored", "device=cpu", "out=run"
    )
    assert_as_plain(project / "run", case(optimizer={"_target_": "torch.optim.Adam", "lr": 0.01}))
    shown = project.run("--cfg", "job")
    assert "weight_decay" not in shown and "split" not in shown


@needs_slurm
def test_another_job_with_the_same_number_is_left_alone(on_slurm):
    project = on_slurm
    held = ["+cluster.additional_parameters.hold=true", "cluster.wait=false", "device=cpu"]
    hiding = {"SQUEUE_PARTITION": "urgent", "SBATCH_TIMELIMIT": "3", "SBATCH_PARTITION": "urgent"}
    project.run(*SLURM, *held, "cluster.partition=main", "out=run", env=hiding)
    ours = job_of(project / "run")
    assert [field(project, ours, name) for name in ("TimeLimit", "Partition")] == ["01:00:00", "main"]
    assert json.loads(project.run("status", "run", "--json", env=hiding))[0]["alive"]
    slurm(project, "scancel", ours)
    other = slurm(project, "sbatch", "--parsable", "--hold", "--wrap", "true").strip()
    project.write("run/job.json", json.dumps(json.loads((project / "run/job.json").read_text()) | {"id": other}))
    assert "nothing in run" in project.run("cancel", "run") and field(project, other, "JobState") == "PENDING"
