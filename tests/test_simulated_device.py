"""Parity, resuming, evaluation, phases and the average on a device that is not the CPU: see project/simulated.py."""

import pytest
from cases import CASES, RECIPES, case, lab
from harness import assert_as_plain, assert_recipe_as_plain, result, runs_of

# The variable has the ranks run `imports` before they choose their device.
SIMULATED = {
    "imports": ["simulated"],
    "vars": {"any": "${oc.env:PATH}"},
    "device": "auto",
    "backend": "gloo",
    "gpus": [0, 0],
}
PLAIN = {"clipped": CASES["clipped"], "metric": case(CASES["overfitting"], train={"epochs": 2})}
OTHERS = {name: case(RECIPES[name], train={"micro_batch_size": None}) for name in ("gan", "hooked", "adafactor")}


def test_results_are_those_of_the_cpu_and_survive_a_resume(project):
    for name, each in (PLAIN | OTHERS).items():
        project.define(each | SIMULATED, name)
    strategies = "strategy=ddp,zero1,fsdp"
    project.run("-m", f"experiment={','.join(PLAIN)}", strategies, "out=whole")
    for (name, _), folder in runs_of(project / "whole").items():
        assert result(folder)["hardware"]["device"] == "cuda"
        assert_as_plain(folder, PLAIN[name])
    project.run("-m", f"experiment={','.join(OTHERS)}", strategies, "train.steps=5", "out=halves")
    project.run("resume", "halves", "train.steps=10")
    for (name, _), folder in runs_of(project / "halves").items():
        assert_recipe_as_plain(folder, OTHERS[name])
    project.run("evaluate", "halves/5", "out=scored")
    assert result(project / "scored")["metrics"]["val/loss"] == pytest.approx(
        result(project / "halves/5")["metrics"]["val/loss"]
    )


def test_only_a_step_that_logs_waits_for_the_device(project):
    quiet = {
        "log": {"every_steps": 4},
        "eval": {"every_steps": 4},
        "train": {"steps": 8, "drop_last": True, "clip_norm": 0.5, "micro_batch_size": 4},
    }
    shipped = {"_target_": "runner.training.tasks.classification"}
    project.define(case(task=shipped, ema={"decay": 0.9}, **quiet) | SIMULATED, "counting")
    project.define(case(RECIPES["gan"], **quiet) | SIMULATED, "gan")
    project.run("-m", "experiment=counting,gan", "strategy=ddp,zero1,fsdp", "out=sweep")
    waits = [line.split() for line in (project / "waits.log").read_text().splitlines()]
    assert waits and not [wait for wait in waits if int(wait[0]) not in (1, 4, 8)]

    project.write(
        "mixing.py", "import lab, torch\ndef task(model, batch):\n    return (model(batch[0]) * torch.ones(3)).sum()\n"
    )
    assert "two devices, sim:0 and cpu" in project.run(
        project.define(case(task={"_target_": "mixing.task"}) | SIMULATED), status=1
    )
    project.run(project.define(case(task=lab("masked"), **quiet) | SIMULATED))  # whose count must be read
    assert "\n3 " in (project / "waits.log").read_text()
