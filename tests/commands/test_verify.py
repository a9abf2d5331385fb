import re

import pytest
from cases import CASES, RECIPES, SGD, case, lab, own


def planted(name, **arguments):
    return {"_target_": f"planted.{name}", **arguments}


def trial(**changes):
    return case(case(optimizer=SGD, gpus=2, train={"batch_size": 16}), **changes)


CUT, TOPOLOGY, RESUME = "a batch taken whole", "one process and", "an unbroken run"
FAULTS = {
    "weighted": (trial(task=own("weighted", class_weights=[1.0, 4.0, 0.5])), {CUT, TOPOLOGY}),
    "summed": (trial(task=planted("summed")), {CUT, TOPOLOGY}),
    "uncounted": (trial(task=planted("uncounted")), {CUT, TOPOLOGY}),
    "balanced": (trial(task=planted("balanced"), gpus=1), {CUT}),
    "centred": (trial(task=planted("centred"), precision="bf16", gpus=1), {CUT}),
    "by_rank": (trial(task=planted("by_rank")), {TOPOLOGY}),
    "counter": (trial(task=planted("WarmingUp")), {CUT, RESUME}),
    "optimizer": (trial(optimizer=planted("Forgetful"), gpus=1), {RESUME}),
    "hook": (trial(hooks={"shrink": planted("Shrinking")}, gpus=1), {RESUME}),
    "attribute": (trial(model=planted("Annealing"), gpus=1), {CUT, RESUME}),
    "buffer": (trial(model=planted("Tracking")), {CUT, TOPOLOGY}),
    "dataset": (trial(data={"train": planted("Tiring", n=37)}), {CUT, TOPOLOGY, RESUME}),
    "clock": (trial(data={"train": planted("Clocked", n=37)}, gpus=1), {CUT, TOPOLOGY, RESUME}),
}
SOUND = {
    "noisy": trial(
        model=planted("attending"), task=planted("diffusing"), optimizer=CASES["groups"]["optimizer"] | {"groups": {}}
    ),
    "weights": trial(task={"_target_": "runner.training.tasks.classification", "class_weights": [1, 4, 0.5]}),
    "contrastive": case(CASES["contrastive"], gpus=2),
    "penalty": case(RECIPES["penalty"], gpus=2, precision="fp16"),
    "lbfgs": case(RECIPES["lbfgs"], model=lab("Net"), gpus=2),
}
SHIPPED = [
    "experiment=gpt precision=bf16 strategy=fsdp gpus=2 device=cpu model.depth=2 model.width=16 data.context=16 train.batch_size=8",
    "experiment=cnn precision=fp16 device=cpu model.width=4 train.batch_size=16",
]
TOO_LARGE = "experiment=large strategy=fsdp gpus=3"


@pytest.mark.parametrize("name", FAULTS)
def test_a_planted_fault_is_found_by_the_right_comparisons(project, name):
    said = project.run("verify", project.define(FAULTS[name][0]), status=1)
    different = [line for line in said.splitlines() if line.startswith("DIFFERENT")]
    assert {kind for kind in (CUT, TOPOLOGY, RESUME) if kind in "".join(different)} == FAULTS[name][1], said
    assert all(re.search(r"(gradient of|weight|buffer|train/loss) .* step \d", line) for line in different)


@pytest.mark.parametrize("line", [*(f"experiment={name}" for name in SOUND), *SHIPPED, TOO_LARGE])
def test_no_false_alarm(project, line):
    for name, each in (SOUND | {"large": trial(task=planted("too_large"), train={"batch_size": 2})}).items():
        project.define(each, name)
    said = project.run("verify", *line.split())
    assert len(re.findall("^same", said, re.M)) == (2 if "contrastive" in line else 3), said
    assert ("2 ranks stand in" in said) == (line == TOO_LARGE) and not list((project / "outputs").iterdir())
