"""Every crash, hang and mistake in a rank names its cause, once."""

import pytest
from cases import CASES, LONG, case, lab
from harness import BACKENDS, assert_as_plain, result, runs_of
from safetensors.torch import load_file

FAULTS = {
    "crash": ["rank 1 on", "ZeroDivisionError: a fault in the user's code", 'lab.py", line'],
    "kill": ["rank 1 on", "killed from outside", "out-of-memory killer"],
    "freeze": ["hung: rank 1 on", "does not answer", "ranks [0], training after step 9"],
    "stall": ["hung: rank 1 on", "is behind at step 9", "in stall"],
}


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.real_command
def test_a_fault_on_rank_1_is_named_and_leaves_nothing_running(project, backend):
    experiment = case(LONG, task=lab("Faulty", fault="", rank=1, at=10, always=True), gpus=2, hang_timeout_s=4)
    output = project.run(
        "-m", project.define(experiment), f"task.fault={','.join(FAULTS)}", f"backend={backend}", "out=sweep", status=1
    )
    project.assert_nothing_left()
    assert output.count("Traceback") == 1 and "Connection" not in output
    for (fault,), folder in runs_of(project / "sweep").items():
        assert result(folder)["status"] == "failed"
        for words in FAULTS[fault]:
            assert words in result(folder)["error"]
        assert result(folder)["error"] in output


MISTAKES = {
    "segfault": (case(task=lab("Faulty", fault="segfault", rank=1)), ["rank 1 on", "died of SIGSEGV", "in segfault"]),
    "leave": (case(task=lab("Faulty", fault="leave", rank=1)), ["rank 1 on", "exited with status 0 before"]),
    "drift": (case(task=lab("Faulty", fault="drift", rank=1)), ["head.bias differs between rank 0 and ranks [1]"]),
    "nan_loss": (case(LONG, task=lab("Faulty", fault="nan", rank=1, at=9)), ["the loss is nan at step 9"]),
    "nan_gradient": (
        case(LONG, task=lab("Faulty", fault="nan_gradient", at=12), train={"steps": 12}, data={"val": None}),
        ["finite after step 12"],
    ),
    "unequal": (case(data={"train": lab("unequal", n=9)}), ["length of data.train is 9 on rank 0, but 10 on rank 1"]),
    "unlike": (case(model=lab("unlike")), ["weight is", "[3, 6] on rank 0", "[4, 6] on rank 1"]),
    "sharded": (case(data={"train": lab("Stream", n=40, sharded=True)}), ["remove any sharding by rank"]),
    "gather": (case(CASES["contrastive"], train={"micro_batch_size": 2}), ["runner.gather needs the whole batch"]),
    "objective": (case(objective="val/acuracy", objective_mode="max"), ["never reported", "val/accuracy"]),
    "target": (case(model=lab("Nett")), ["model", "lab.Nett", "Did you mean Net?"]),
    "argument": (case(model=lab("Net", droput=0.1)), ["model", "droput", "Did you mean dropout?"]),
    "required": (case(data={"val": lab("points")}), ["data.val", "needs the argument n"]),
    "empty": (case(data={"val": lab("points", n=0)}), ["data.val is empty"]),
    "file": (
        case(
            data={"train": {"_target_": "runner.zoo.datasets.Text", "split": "train", "path": "no.txt", "context": 4}}
        ),
        ["data.train", "No such file", "no.txt"],
    ),
    "blocks": (case(model=lab("lazy"), blocks=["Blok"], activation_checkpointing=True), ["Blok matches no module"]),
    "debugger": (case(task=lab("Faulty", fault="debug")), ["breakpoint() needs a run with one rank"]),
    "memory": (case(task=lab("greedy", most=1)), ["OutOfMemoryError", "train.micro_batch_size"]),
}


@pytest.fixture(scope="module")
def mistaken(shared_project):
    for name, (experiment, _) in MISTAKES.items():
        always = {"always": True} if "Faulty" in experiment["task"]["_target_"] else {}
        shared_project.define(experiment | {"task": experiment["task"] | always}, name)
    shared_project.run("-m", f"experiment={','.join(MISTAKES)}", "gpus=2", "out=sweep", status=1)
    return runs_of(shared_project / "sweep")


@pytest.mark.parametrize("name", MISTAKES)
def test_a_mistake_names_its_cause(mistaken, name):
    outcome = result(mistaken[name,])
    assert outcome["status"] == "failed"
    for words in MISTAKES[name][1]:
        assert words in outcome["error"]
    assert ("Traceback" in outcome["error"]) == (name == "memory")


@pytest.mark.parametrize("name", ["nan_loss", "nan_gradient"])
def test_what_is_not_finite_never_replaces_a_good_checkpoint(mistaken, shared_project, name):
    shared_project.run("export", mistaken[name,], "from=last", f"to={name}.safetensors")
    assert all(tensor.isfinite().all() for tensor in load_file(shared_project / f"{name}.safetensors").values())


@pytest.mark.parametrize("backend", BACKENDS)
def test_slow_preparation_and_evaluation_are_no_hang(project, backend):
    slow = {"train": lab("prepared", n=37, seconds=6), "val": lab("Augmented", n=63, delay=0.1)}
    experiment = case(data=slow, model=lab("unseeded"), train={"epochs": 1}, gpus=2, hang_timeout_s=3)
    output = project.run(project.define(experiment), f"backend={backend}", "out=run")
    assert "rank 0 is still preparing" in output and "different values for head.bias" in output
    assert (project / "prepared").read_text() == "0\n"
    assert_as_plain(
        project / "run", case(experiment, data={"train": lab("points", n=37), "val": lab("Augmented", n=63)})
    )
