import json
import sys

import pytest
import yaml
from cases import CASES, case, lab
from harness import assert_as_plain, importable, needs, result, runs_of
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader
from tensorboard.plugins.hparams import metadata

pytestmark = pytest.mark.real_command


def test_a_failed_run_stops_no_other_and_resume_runs_only_that_one(project):
    experiment = case(CASES["clipped"], task=lab("Faulty", fault="crash"))
    sweep = ["-m", project.define(experiment), "optimizer.lr=0.05,0.001,0.02", "cluster.array_parallelism=1"]
    output = project.run(*sweep, "hydra.sweep.dir=sweep", "hydra/launcher=submitit_local", status=1)
    table = [line.split()[:3] for line in output.splitlines()[-5:-1]]
    assert table == [
        ["run", "optimizer.lr", "status"],
        ["2", "0.02", "completed"],
        ["1", "0.001", "completed"],
        ["0", "0.05", "failed"],
    ]
    assert [path.name for path in (project / "sweep").rglob("code")] == ["code"]

    untouched = (project / "sweep/1/result.json").stat().st_mtime_ns
    assert project.run("resume", "sweep").count("done already") == 2
    assert (project / "sweep/1/result.json").stat().st_mtime_ns == untouched
    assert_as_plain(project / "sweep/0", experiment)

    (file,) = (project / "sweep/2/tensorboard").iterdir()
    values = [value for event in LegacyEventFileLoader(str(file)).Load() for value in event.summary.value]
    (start,) = [value for value in values if value.tag == metadata.SESSION_START_INFO_TAG]
    assert (
        metadata.parse_session_start_info_plugin_data(start.metadata.plugin_data.content)
        .hparams["optimizer.lr"]
        .number_value
        == 0.02
    )


@needs("optuna", importable("optuna"))
def test_optuna_gets_the_best_value_of_the_objective(project):
    search = [
        "-m",
        project.define(case()),
        "hydra/sweeper=optuna",
        "hydra.sweeper.n_trials=4",
        "optimizer.lr=interval(0.001,0.1)",
    ]
    search += ["objective=val/accuracy", "objective_mode=max", "out=sweep"]
    assert "hydra.sweeper.direction=maximize" in project.run(*search, status=2)
    project.run(*search, "hydra.sweeper.direction=maximize")
    values = [result(folder)["best"]["value"] for folder in runs_of(project / "sweep").values()]
    assert len(values) == 4
    assert yaml.safe_load((project / "sweep/optimization_results.yaml").read_text())["best_value"] == max(values)


def test_runs_share_out_the_free_gpus(monkeypatch, tmp_path):
    from runner.config.compose import Composer
    from runner.config.plan import make_plan
    from runner.launch import local, machine

    monkeypatch.setattr(machine, "visible_gpus", lambda: ["4", "5", "6", "7"])
    composer, active = Composer(), {}

    def place(gpus):
        room = local._room_for(make_plan(composer.compose([f"gpus={gpus}"]), tmp_path, []), active)
        active[object()] = room or []
        return room

    assert [place(gpus) for gpus in ("[2]", "2", "[0]", "2", "1", "all")] == [
        ["6"],
        ["4", "5"],
        None,
        None,
        ["7"],
        None,
    ]


def test_run_from_python_twice_and_a_sweep(project):
    experiment = project.define(case())
    project.write(
        "script.py",
        f"""
import json, sys, runner
results = [runner.run("{experiment}", "gpus=2"), runner.run("-m", "{experiment}", "seed=0,1")]
for arguments in (["gpus=0"], ["{experiment}", "model._target_=lab.Nett"]):
    try:
        runner.run(*arguments)
    except (ValueError, runner.RunFailed) as error:
        results.append([isinstance(error, ValueError), str(error)])
assert "torch" not in sys.modules
with runner.main_first():
    assert (runner.world().rank, runner.world().size) == (0, 1)
print(json.dumps(results))
""",
    )
    single, sweep, refused, failed = json.loads(project.run("script.py", command=[sys.executable]).splitlines()[-1])
    assert single["metrics"] == pytest.approx(sweep[0]["metrics"], abs=1e-5) != sweep[1]["metrics"]
    assert_as_plain(project / single["out"], case())
    assert refused[0] and "gpus must be" in refused[1] and not failed[0] and "lab.Nett" in failed[1]


def test_a_sweep_keeps_interpolations_in_its_overrides(project):
    model = ["model._target_=lab.with_token", "+model.token=${oc.env:TOKEN}-${seed}"]
    where = ["hydra.sweep.subdir=seed-${seed}", "cluster.array_parallelism=1", "out=sweep"]
    project.run("-m", project.define(case()), *model, "seed=3,4", *where, env={"TOKEN": "hunter2-secret"})
    assert (project / "token-seen").read_text() == "hunter2-secret-4" and (project / "sweep/seed-3").is_dir()
    assert not [file for file in (project / "sweep").rglob("*") if file.is_file() and b"hunter2" in file.read_bytes()]
