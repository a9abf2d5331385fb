"""Hugging Face models in and out, frozen weights, and half precision."""

import json
import shutil

import lab as code
import plain
import pytest
import torch
from cases import CASES, SGD, case, lab
from harness import assert_as_plain, needs_libraries, result, runs_of, series
from safetensors.torch import load_file

PROJECT = """
import lab, torch, torch.distributed as dist

def bert(labels):
    import transformers
    config = transformers.BertConfig.from_pretrained("base", num_labels=labels)
    return transformers.BertForSequenceClassification(config)

def rows():
    words = torch.randint(11, (16, 5), generator=torch.Generator().manual_seed(0))
    return [{"input_ids": row, "labels": row[0] % 3} for row in words]

def task(model, batch):
    return model(**batch).loss

def probed():
    model = lab.Net()
    model.first.append(torch.nn.Sequential(torch.nn.Linear(8, 9000), torch.nn.Linear(9000, 8)).requires_grad_(False))
    return model

def halved():
    model = lab.Net(dropout=0.5, batch_norm=True).bfloat16()
    model.first.eval()
    model.blocks.eval().requires_grad_(False)
    return model

def noting(model, batch):
    print(model.training, model.first[1].training, model.blocks[0].training, model.head.weight.dtype)
    return lab.classify(model, (batch[0].bfloat16(), batch[1]))

class Counting:
    sent, sharded = 0, True

    def __init__(self):
        broadcast = dist.broadcast
        def counted(tensor, *args, **options):
            self.sent += tensor.nbytes
            return broadcast(tensor, *args, **options)
        dist.broadcast = counted

    def __call__(self, model):
        print("gathered", self.sent)
"""


def own(name, **arguments):
    return {"_target_": f"mine.{name}", **arguments}


@pytest.fixture
def project(project):
    project.write("mine.py", PROJECT)
    return project


@needs_libraries("transformers")
def test_a_sharded_folder_goes_in_and_a_folder_that_scores_the_same_comes_out(project):
    import transformers

    sizes = {
        "hidden_size": 8,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "intermediate_size": 8,
        "vocab_size": 11,
    }
    base = transformers.BertModel(
        transformers.BertConfig(**sizes, hidden_dropout_prob=0, attention_probs_dropout_prob=0)
    )
    base.save_pretrained(project / "base", max_shard_size="5KB")
    assert (project / "base/model.safetensors.index.json").exists()
    schedule = {"_target_": "transformers.get_cosine_schedule_with_warmup", "num_warmup_steps": 1}
    data = {"train": own("rows"), "val": own("rows")}
    experiment = case(
        model=own("bert", labels=3), task=own("task"), data=data, optimizer=SGD, scheduler=schedule, weights="base"
    )
    arguments = [project.define(experiment), "train.steps=5", "train.shuffle=false", "train.batch_size=16"]
    project.run(*arguments, "weights_skip=[classifier.*]", "strategy=fsdp", "gpus=2", "out=run")
    project.run("resume", "run", "train.steps=8", "strategy=zero1")
    project.run("export", "run", "format=hf", "to=tuned")

    torch.manual_seed(0)
    model = transformers.BertForSequenceClassification(
        transformers.BertConfig.from_pretrained(project / "base", num_labels=3)
    )
    model.bert.load_state_dict(base.state_dict())
    words = torch.randint(11, (16, 5), generator=torch.Generator().manual_seed(0))
    optimizer = plain.make(SGD, model.parameters())
    scheduler, rates = transformers.get_cosine_schedule_with_warmup(optimizer, 1, 5), []
    for step in range(8):
        optimizer.zero_grad()
        model(input_ids=words, labels=words[:, 0] % 3).loss.backward()
        rates.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        if step < 4:  # after its end it would climb again
            scheduler.step()
    assert [rate for _, rate in series(project / "run", "lr")] == pytest.approx(rates)
    loaded = transformers.AutoModelForSequenceClassification.from_pretrained(project / "tuned")
    torch.testing.assert_close(loaded.state_dict(), model.state_dict())
    assert loaded(input_ids=words, labels=words[:, 0] % 3).loss.item() == pytest.approx(
        result(project / "run")["metrics"]["val/loss"]
    )


def test_frozen_weights_are_stored_once_and_inside_the_run(project):
    experiment = case(CASES["clipped"], model=own("probed"), scheduler={}, checkpoint={"every_steps": 2, "keep": 9})
    project.run(
        project.define(experiment), "strategy=fsdp", "gpus=2", "train.steps=5", "eval.every_steps=5", "out=first"
    )
    shutil.move(project / "first", project / "run")
    project.run("resume", "run", "strategy=hsdp", "nodes=2", "train.steps=10")
    sizes = {
        path.name: sum(file.stat().st_size for file in path.iterdir())
        for path in (project / "run/checkpoints").iterdir()
    }
    frozen, *steps = sorted(sizes)
    assert sizes[frozen] > 600_000 > 4 * max(sizes[name] for name in steps) and len(steps) == 6
    assert all(
        json.loads((project / "run/checkpoints" / name / "manifest.json").read_text())["frozen"] == frozen
        for name in steps
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(project.path)
        assert_as_plain(project / "run", case(experiment, train={"steps": 10}))


def test_a_pretrained_part_wakes_up_and_trains_in_fp32(project):
    experiment = case(model=own("halved"), task=own("noting"), train={"steps": 1}, data={"val": None})
    assert (
        project.run("-m", project.define(experiment), "precision=fp32,bf16", "out=sweep").count(
            "True True False torch.float32"
        )
        == 2
    )
    assert load_file(project / "sweep/1/model.safetensors")["blocks.0.linear.weight"].dtype == torch.bfloat16
    assert code.Net().state_dict().keys() <= load_file(project / "sweep/0/model.safetensors").keys()


def test_fsdp_gathers_half_the_bytes_in_half_precision(project):
    wide = {"_target_": "runner.zoo.models.MLP", "inputs": 6, "width": 200, "depth": 3, "outputs": 3}
    experiment = case(model=wide, task=lab("classify"), hooks={"count": own("Counting")}, train={"steps": 1}, gpus=2)
    project.run("-m", project.define(experiment), "strategy=fsdp", "precision=fp32,bf16", "out=sweep")
    sent = {
        key: int((folder / "logs/rank-0.log").read_text().split()[-1])
        for (key,), folder in runs_of(project / "sweep").items()
    }
    assert sent["bf16"] / sent["fp32"] == pytest.approx(0.5, abs=0.01)
