"""Starting into a folder that holds a run, and the code that a run keeps."""

import json
import shutil
import subprocess

import pytest
import yaml
from cases import LONG, case, lab
from harness import ROOT, assert_as_plain, result

STOPPING = case(LONG, train={"steps": 14}, task=lab("Faulty", fault="interrupt", at=6))


def test_the_same_experiment_goes_on_and_nothing_is_overwritten(project):
    experiment = project.define(STOPPING)
    assert "lab.Nett" in project.run(experiment, "model._target_=lab.Nett", "hydra.run.dir=run", status=1)
    project.run(experiment, "out=run", status=143)  # the run that never trained is no obstacle
    before = (project / "run/config.yaml").read_text()
    for arguments in ([experiment, "out=run"], ["resume", "run"]):
        output = project.run(*arguments, "optimizer.lr=0.5", "train.batch_size=4", "gpus=2", status=2)
        assert "optimizer.lr: 0.01 -> 0.5" in output and "train.batch_size: 9 -> 4" in output and "gpus" not in output
    assert "is at step 6" in project.run("resume", "run", "train.steps=3", status=2)
    assert (project / "run/config.yaml").read_text() == before
    assert "resuming after step 6" in project.run(experiment, "out=run", "gpus=2")
    assert "done already" in project.run(experiment, "out=run")
    assert_as_plain(project / "run", STOPPING)

    project.write("lab.py", (project / "lab.py").read_text() + "# edited\n")
    assert "lab.py changed since" in project.run(experiment, "out=run", status=2)
    project.write("mine/checkpoints/precious", "")
    assert "has its own checkpoints" in project.run(experiment, "out=mine", status=2)


def test_resume_runs_the_snapshot_unless_told_otherwise(project):
    project.run(project.define(STOPPING), "out=run", status=143)
    project.write("lab.py", (project / "lab.py").read_text() + "print('the edited code')\n")
    output = project.run("resume", "run", "train.steps=8")
    assert "code=current" in output and "the edited code" not in output
    assert "the edited code" in project.run("resume", "run", "train.steps=10", "code=current")
    assert json.loads((project / "run/run.json").read_text())["code"] == ["code", "code-2"]


@pytest.mark.real_command
def test_what_a_snapshot_takes(project, tmp_path):
    library, site = tmp_path / "library", tmp_path / "site"
    (library / "src/helper").mkdir(parents=True)
    (library / "src/helper/__init__.py").write_text("WORD = 'as submitted'\n")
    (site / "helper-1.0.dist-info").mkdir(parents=True)
    origin = {"url": library.as_uri(), "dir_info": {"editable": True}}
    (site / "helper-1.0.dist-info/direct_url.json").write_text(json.dumps(origin))
    project.environment["PYTHONPATH"] = ":".join(
        [str(site), str(library / "src"), project.environment.get("PYTHONPATH", "")]
    )
    project.write("package/table.txt", "beside the code")
    project.write(
        "package/deep/resolvers.py",
        "from omegaconf import OmegaConf\nOmegaConf.register_new_resolver('twice', lambda n: 2 * n)\n",
    )
    project.write(
        "package/model.py",
        "import helper, lab, pathlib\ndef make():\n"
        "    beside = pathlib.Path(__file__).with_name('table.txt')\n"
        "    print(helper.WORD, beside.read_text(), open('relative.txt').read())\n"
        "    return lab.Net()\n",
    )
    for name in (
        "relative.txt",
        ".env",
        "secrets.yaml",
        "env/pyvenv.cfg",
        "env/lib/x.py",
        "old/code/y.py",
        "more/a.json",
    ):
        project.write(name, "relative")
    project.write("old/run.json", json.dumps({"format": 1, "cwd": ".", "code": ["code"]}))
    git = ["git", "-C", project.path, "-c", "user.name=test", "-c", "user.email=test@example.org"]
    for command in (["init", "-q"], ["commit", "-q", "--allow-empty", "-m", "first"]):
        subprocess.run([*git, *command], check=True)

    arguments = [project.define(case()), "model._target_=package.model.make", "imports=[package.deep.resolvers]"]
    assert "snapshot.max_mb" in project.run(*arguments, "snapshot.max_mb=0.001", status=2)
    project.run(*arguments, "train.steps=${twice:1}", "snapshot.include=[more/*.json]", "out=run")
    manifest = json.loads((project / "run/code/snapshot.json").read_text())
    own = {file.name for file in ROOT.glob("tests/project/*.py")}
    own |= {"conf/experiment/case.yaml", "package/model.py", "package/deep/resolvers.py", "more/a.json"}
    assert {name for name in manifest["files"] if not name.startswith(".elsewhere")} == own
    assert manifest["git"]["commit"] == subprocess.check_output([*git, "rev-parse", "HEAD"], text=True).strip()
    assert (
        "torch" in manifest["packages"]
        and yaml.safe_load((project / "run/config.yaml").read_text())["train"]["steps"] == 2
    )

    (library / "src/helper/__init__.py").write_text("WORD = 'edited'\n")
    (project / "package/model.py").unlink()
    (project / "package/deep").rename(project / "package/moved")
    assert "as submitted beside the code relative" in project.run("resume", "run", "train.steps=3")
    assert result(project / "run")["step"] == 3


def test_a_finished_model_outlasts_its_checkpoints(project):
    project.run(project.define(case()), "out=run")
    before = (project / "run/model.safetensors").read_bytes()
    assert "completed train.epochs=2 already" in project.run("resume", "run", "train.epochs=1", status=2)
    shutil.rmtree(project / "run/checkpoints")
    assert "weights=run/model.safetensors" in project.run("experiment=case", "train.epochs=3", "out=run", status=2)
    assert f"val/loss {result(project / 'run')['metrics']['val/loss']:.4g}" in project.run("evaluate", "run")
    assert (project / "run/model.safetensors").read_bytes() == before


def test_a_run_copied_with_its_project_belongs_to_the_copy(project):
    project.run(project.define(case()), "out=run")
    original, project.path = project.path, shutil.copytree(project.path, project.path.with_name("copy"))
    project.write("lab.py", (project / "lab.py").read_text() + "print('the copy in', os.getcwd())\n")
    assert f"the copy in {project.path}" in project.run("resume", "run", "train.epochs=3", "code=current")
    assert (result(original / "run")["step"], result(project / "run")["step"]) == (10, 15)
