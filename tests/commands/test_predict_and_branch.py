import csv
import json

import lab as code
import plain
import pytest
import torch
from cases import SGD, case, lab, own, torch_node
from harness import assert_as_plain, result, runs_of, series
from safetensors.torch import load_file
from torch.utils.data import default_collate

STEP = torch_node("lr_scheduler.StepLR", step_size=3, gamma=0.5)
SETS = {"near": lab("points", n=19, seed=1), "far": lab("points", n=7, seed=5)}
EXPERIMENT = case(
    optimizer=SGD,
    scheduler=STEP,
    data={"test": lab("points", n=23, seed=2)},
    train={"steps": 10},
    checkpoint={"keep_every_steps": 4, "keep": 1},
)
NAMING = """
def named(model, batch):
    return {"id": [f"=cmd|{int(1000 * x[0])}, \\"é\\"" for x in batch[0]], "scores": model(batch[0]), "target": batch[1]}
"""


@pytest.fixture(scope="module")
def trained(shared_project):
    shared_project.write("naming.py", NAMING)
    shared_project.run(shared_project.define(EXPERIMENT), "out=run")
    return shared_project


def test_predict_gives_each_sample_once_and_in_order(trained):
    inputs, targets = code.points(23, seed=2).tensors
    wanted = plain.train(EXPERIMENT).model(inputs).detach()
    trained.run("predict", "run", "to=all.safetensors", "strategy=fsdp", "gpus=4", "train.micro_batch_size=2")
    torch.testing.assert_close(load_file(trained / "all.safetensors"), {"output": wanted})
    ids, named = [f'=cmd|{int(1000 * x[0])}, "é"' for x in inputs], "predict._target_=naming.named"
    trained.run("predict", "run", "to=deep/all.jsonl", named, "gpus=2", "eval.batch_size=11")
    rows = [json.loads(line) for line in (trained / "deep/all.jsonl").read_text().splitlines()]
    assert [(row["id"], row["target"]) for row in rows] == list(zip(ids, targets.tolist(), strict=True))
    torch.testing.assert_close(torch.tensor([row["scores"] for row in rows]), wanted)
    trained.run("predict", "experiment=case", "weights=run/model.safetensors", "to=all.csv", named, "gpus=3")
    header, *lines = csv.reader((trained / "all.csv").open())
    assert header == ["id", "scores.0", "scores.1", "scores.2", "target"]
    assert [line[0] for line in lines] == [f"'{each}" for each in ids]
    torch.testing.assert_close(torch.tensor([list(map(float, line[1:4])) for line in lines]), wanted)
    assert "exists already" in trained.run("predict", "run", "to=all.csv", status=2)


def test_a_branch_applies_its_changes_from_its_step_on(trained):
    assert {4, 8, 10} <= {int(path.name[5:13]) for path in (trained / "run/checkpoints").iterdir()}
    before = (trained / "run/metrics.jsonl").read_text()
    trained.run(
        "branch", "run", "from=4", "optimizer.lr=0.2", "ema.decay=0.0", "strategy=zero1", "gpus=2", "out=branch"
    )
    torch.manual_seed(0)
    model, losses = code.Net(), []
    optimizer = plain.make(SGD, model.parameters())
    for step, samples in enumerate(
        each for epoch in (0, 1) for each in list(plain.batches(EXPERIMENT, "train", epoch))
    ):
        optimizer.param_groups[0]["lr"] = (0.05 if step < 4 else 0.2) * 0.5 ** (step // 3)
        optimizer.zero_grad()
        (loss := code.classify(model, default_collate(samples))["loss"]).backward()
        optimizer.step()
        losses.append(loss.item())
    assert dict(series(trained / "branch", "train/loss")) == pytest.approx(
        dict(list(enumerate(losses, 1))[4:]), abs=1e-5
    )
    torch.testing.assert_close(load_file(trained / "branch/model.safetensors"), dict(model.state_dict()))
    assert (trained / "run/metrics.jsonl").read_text() == before


def test_several_sets_and_a_table_of_scores_that_belong_together(project):
    experiment = case(
        EXPERIMENT,
        data={"val": SETS},
        optimizer=SGD | {"lr": 0.3},
        scheduler={},
        train={"steps": 25},
        eval={"batch_size": 4},
    )
    output = project.run("-m", project.define(experiment), "eval.final=last,best", "out=sweep")
    last, best = (result(folder) for _, folder in sorted(runs_of(project / "sweep").items(), reverse=True))
    assert last["objective"] == "val/near/loss" and "best val/near/loss" not in output
    assert last["weights_step"] == 25 > best["weights_step"] == best["best"]["step"]
    for outcome, folder in ((last, "sweep/0"), (best, "sweep/1")):
        model = code.Net()
        model.load_state_dict(load_file(project / folder / "model.safetensors"))
        for name, node in {
            "val/near": SETS["near"],
            "val/far": SETS["far"],
            "test": EXPERIMENT["data"]["test"],
        }.items():
            loss = code.classify(model, plain.make(node).tensors)["loss"].item()
            assert outcome["metrics"][f"{name}/loss"] == pytest.approx(loss, abs=1e-5)


def test_a_changed_key_beats_a_saved_setting_and_a_plateau_keeps_its_rate(project):
    plateau = torch_node("lr_scheduler.ReduceLROnPlateau", factor=0.5, patience=0, threshold=0.9)
    project.run(
        project.define(case(task=own("Weighted", weight=1.0), scheduler=plateau, train={"steps": 15})), "out=run"
    )
    project.run("branch", "run", "task.weight=3.0", "train.steps=16", "optimizer.weight_decay=0", "out=branch")
    assert [series(project / "branch", name) for name in ("train/weight", "train/calls", "lr")] == [
        [(16, 3)],
        [(16, 16)],
        [(16, 0.0025)],
    ]
    assert "val/weight 5" in project.run("evaluate", "run", "task.weight=5.0")


def test_a_failing_callback_costs_no_training(project):
    experiment = case(callbacks={"plot": own("failing")}, ema={"decay": 0.0}, gpus=2)
    project.write("broken", "")
    assert "no folder for plots" in project.run(project.define(experiment), "strategy=fsdp", "out=run", status=1)
    (project / "broken").unlink()
    assert "resuming after step 5" in project.run("resume", "run") and (project / "run/called-5").exists()
    assert_as_plain(project / "run", experiment)
