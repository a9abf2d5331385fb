"""Each recipe is begun under one strategy and finished under another, and must end as the plain loop does."""

import pytest
from cases import OTHERS_OPTIMIZERS, RECIPES, case, gan, lab, own, recipe, torch_node
from harness import assert_recipe_as_plain, importable, needs_libraries, result, runs_of, series

LIBRARIES = ("pytorch_optimizer", "prodigyopt", "madgrad", "schedulefree")
EVERY = RECIPES | (OTHERS_OPTIMIZERS if importable(*LIBRARIES) else {})
JOURNEYS = {
    "ddp-fsdp": (["nodes=2", "gpus=1"], ["strategy=fsdp", "nodes=1", "gpus=3"]),
    "fsdp-zero1": (["strategy=fsdp", "gpus=2"], ["strategy=zero1", "gpus=3"]),
    "zero1-hsdp": (["strategy=zero1", "gpus=2"], ["strategy=hsdp", "nodes=2", "strategy.reshard=true"]),
}


@pytest.fixture(scope="module")
def swept(shared_project):
    for name, each in EVERY.items():
        shared_project.define(each, name)

    def folder(journey, name):
        if not (shared_project / journey).exists():
            first, then = JOURNEYS[journey]
            shared_project.run(
                "-m", f"experiment={','.join(EVERY)}", *first, "train.steps=5", f"out={journey}", status=None
            )
            shared_project.run("resume", journey, *then, "train.steps=10", status=None)
        return runs_of(shared_project / journey)[name,]

    return folder


@pytest.mark.parametrize(
    "name", [*RECIPES, *(pytest.param(each, marks=needs_libraries(*LIBRARIES)) for each in OTHERS_OPTIMIZERS)]
)
@pytest.mark.parametrize("journey", JOURNEYS)
def test_agrees_with_plain_pytorch(swept, journey, name):
    assert_recipe_as_plain(swept(journey, name), EVERY[name], 2e-3 if name == "muon" else 2e-4)  # which works in bf16


def test_only_what_must_be_whole_is(swept):
    adapted = {name: result(swept("ddp-fsdp", name))["adapted"] for name in EVERY}
    assert {name for name, changes in adapted.items() if changes} == {"penalty", "writing", "pruned", "tempered"}
    logs = {name: (swept("ddp-fsdp", name) / "logs/rank-0.log").read_text() for name in EVERY}
    together = {name for name, log in logs.items() if "all of its tensors together" in log}
    assert together == {"lbfgs", "unit", "sharp", "prodigy"} & EVERY.keys()


def test_each_phase_logs_its_own_rates_and_the_last_is_the_objective(swept):
    folder = swept("ddp-fsdp", "gan")
    assert series(folder, "lr/generator") == [(step, 0.01) for step in (1, 3, 5, 7, 9)]
    assert len(series(folder, "grad_norm/critic")) == 10 and result(folder)["objective"] == "val/generator/loss"


def test_phases_hooks_and_averages_in_mixed_precision(project):
    for name in ("gan", "hooked"):
        project.define(RECIPES[name], name)
    project.run("-m", "experiment=gan,hooked", "strategy=zero1,fsdp", "precision=bf16", "gpus=2", "out=sweep")
    for (name, _), folder in runs_of(project / "sweep").items():
        assert_recipe_as_plain(folder, RECIPES[name], 0.06)


MISTAKES = {
    "pattern": (recipe(phases={"a": {"parameters": "haed.*"}}), "phases.a.parameters: haed.* matches no parameter"),
    "gap": (recipe(phases={"a": {"until_step": 3}, "b": {"from_step": 5}}), "none runs on step 3"),
    "key": (recipe(phases={"a": {"evry": 2}}), "Did you mean phases.a.every?"),
    "detached": (
        case(gan("critic_loss"), phases={"a": {"parameters": "widen.*", "task": own("critic_loss")}}),
        "does not depend on phases.a.parameters",
    ),
    "closure": (
        recipe(optimizer=torch_node("LBFGS") | {"groups": {"head": torch_node("SGD", lr=0.1) | {"match": "head.*"}}}),
        "Give it a phase of its own",
    ),
    "monitor": (
        recipe(scheduler=torch_node("lr_scheduler.ReduceLROnPlateau", monitor="val/los", mode="min")),
        "scheduler.monitor=val/los is never reported",
    ),
    "overwritten": (
        recipe(
            task=lab("Faulty", fault="drift", rank=1, at=1, always=True),
            strategy={"_target_": "runner.strategies.zero1.ZeRO1"} | {"bucket_mb": 25},
        ),
        "head.bias, as the task left it, differs",
    ),
}


def test_mistakes_are_named_before_the_first_checkpoint(project):
    early = ("gap", "key")
    for name, (experiment, words) in MISTAKES.items():
        override = project.define(experiment, name)
        assert name not in early or words in project.run(override, status=2)
    late = [name for name in MISTAKES if name not in early]
    assert "Traceback" not in project.run("-m", f"experiment={','.join(late)}", "gpus=2", "out=sweep", status=1)
    for (name,), folder in runs_of(project / "sweep").items():
        assert MISTAKES[name][1] in result(folder)["error"] and not list(folder.glob("checkpoints/step-*"))
