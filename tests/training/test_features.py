"""Precision, compilation, weights, callbacks and the other things that a run can be asked for."""

import functools

import lab as project_code
import plain
import pytest
import torch
from cases import CASES, SGD, case, lab
from harness import STRATEGIES, assert_as_plain, assert_identical, lines, result, runs_of, series
from omegaconf import OmegaConf
from safetensors import safe_open
from safetensors.torch import load_file, save_file

EVERY = f"strategy={','.join(STRATEGIES)}"


@pytest.mark.real_command
def test_the_main_job_and_the_other_experiments(project):
    output = project.run("verbose=false")
    assert (
        output.startswith("No GPU found") and output.count("\n") == 1 if not torch.cuda.is_available() else not output
    )
    (folder,) = (project / "outputs").iterdir()
    assert result(folder)["metrics"]["val/accuracy"] >= 0.95
    assert {"config.yaml", "tensorboard", "logs", "checkpoints", "model.safetensors", "code"} <= {
        p.name for p in folder.iterdir()
    }
    assert {"train/loss", "lr", "samples_per_s", "peak_memory_mb"} <= set().union(*lines(folder))

    project.write("a text.txt", "the quick brown fox jumps over the lazy dog\n" * 200)
    project.run("experiment=gpt", "data.path='a text.txt'", "train.steps=40", "model.depth=1", "device=cpu", "out=gpt")
    assert result(project / "gpt")["metrics"]["val/loss"] < 1
    project.run("-m", "experiment=cnn,gpt", "debug=smoke", "strategy=fsdp", "gpus=2", "device=cpu", "out=smoke")
    for smoked in runs_of(project / "smoke").values():
        assert result(smoked)["step"] == 2


def test_mixed_precision_and_recomputation_under_each_strategy(project):
    experiment = case(CASES["clipped"], activation_checkpointing=True, gpus=2)
    project.run("-m", project.define(experiment), EVERY, "precision=bf16-mixed,16-mixed", "out=sweep")
    exact = plain.train(experiment).losses
    for (_, precision), folder in runs_of(project / "sweep").items():
        losses = [loss for _, loss in series(folder, "train/loss")]
        assert 1e-6 < abs(losses[0] - exact[0]) < 0.02
        if precision == "bf16-mixed":
            assert losses == pytest.approx(exact, abs=0.05)
        else:  # which skips steps until it has found its scale, on every strategy the same ones
            first = runs_of(project / "sweep")["ddp", precision]
            assert series(folder, "loss_scale") == series(first, "loss_scale")
            assert losses == pytest.approx([loss for _, loss in series(first, "train/loss")], abs=0.01)
            assert series(folder, "val/loss")[-1][1] < series(folder, "val/loss")[0][1]


@pytest.mark.real_command
def test_compile_under_each_strategy_is_no_hang(project):
    experiment = case(CASES["clipped"], data={"train": lab("points", n=32), "val": None}, train={"batch_size": 8})
    experiment |= {
        "task": lab("masked"),
        "compile": True,
        "activation_checkpointing": True,
        "gpus": 2,
        "hang_timeout_s": 5,
    }
    cache = {"TORCHINDUCTOR_CACHE_DIR": str(project / ".inductor")}
    project.run("-m", project.define(experiment), EVERY, "out=sweep", env=cache)
    assert list((project / ".inductor").rglob("*.so"))
    for folder in runs_of(project / "sweep").values():
        assert_as_plain(folder, experiment)


def test_dropout_and_batch_norm_depend_on_the_slices_alone(project):
    noisy = case(model=lab("Net", dropout=0.5), optimizer=SGD, train={"batch_size": 8, "drop_last": True})
    project.define(case(noisy, gpus=2), "ranks")
    project.define(case(noisy, train={"micro_batch_size": 4}), "passes")
    normed = case(
        model=lab("Net", batch_norm=True), data={"train": lab("points", n=39)}, blocks=["first"], optimizer=SGD
    )
    project.define(case(normed, activation_checkpointing=True), "recomputed")
    project.define(case(normed, gpus=4), "spread")
    project.run("-m", "experiment=ranks,passes,recomputed,spread", "out=sweep")
    runs = runs_of(project / "sweep")
    assert dict(series(runs["ranks",], "train/loss")) == pytest.approx(
        dict(series(runs["passes",], "train/loss")), abs=1e-5
    )
    assert_as_plain(runs["recomputed",], normed)
    # With statistics of its own on each rank, the figures are still those of the saved weights.
    model = project_code.Net(batch_norm=True).eval()
    model.load_state_dict(load_file(runs["spread",] / "model.safetensors"))
    loss = project_code.classify(model, project_code.points(19, seed=1).tensors)["loss"].item()
    assert result(runs["spread",])["metrics"]["val/loss"] == pytest.approx(loss, abs=1e-5)


def test_export_evaluate_and_weights(project):
    experiment = CASES["bucketed"]
    project.run(project.define(experiment), "strategy=fsdp", "gpus=2", "out=run")
    before, expected = result(project / "run"), plain.train(experiment)
    project_code.Speller().load_state_dict(load_file(project / "run/model.safetensors"), strict=True)
    with safe_open(project / "run/model.safetensors", "pt") as file:
        assert file.metadata() == {"format": "pt", "step": "6"}

    output = project.run("evaluate", "run", "from=3", "strategy=ddp", "gpus=3", "out=scored")
    assert result(project / "scored")["metrics"] == pytest.approx(expected.evaluations[3], abs=1e-4)
    assert "step 3" in output and result(project / "run") == before
    assert "[3, 6]" in project.run("export", "run", "from=4", status=2)
    project.run("export", "run", "from=3")
    assert (project / "run/model-step-3.safetensors").exists()

    # As transformers saves tied weights, and as Lightning saves a model inside its module.
    save_file({k: v for k, v in expected.weights.items() if k != "head.weight"}, project / "once.safetensors")
    settings = {"optimizer": functools.partial(torch.optim.Adam, lr=0.1), "config": OmegaConf.create({"a": [1]})}
    inside = {f"net.{k}": v for k, v in expected.weights.items()}
    torch.save({"state_dict": inside, "hyper_parameters": settings}, project / "old.ckpt")
    project.run("evaluate", "experiment=case", "weights=old.ckpt", "out=imported")
    assert result(project / "imported")["metrics"] == pytest.approx(expected.evaluations[6], abs=1e-4)
    files = "weights=run/model.safetensors,once.safetensors,old.ckpt"
    frozen = ["experiment=case", "optimizer.lr=0", "train.steps=1", "strategy=fsdp", "gpus=2"]
    project.run("-m", *frozen, files, "strategy.meta=false,true", "out=again")
    for folder in runs_of(project / "again").values():
        assert result(folder)["metrics"]["val/loss"] == pytest.approx(expected.evaluations[6]["val/loss"], abs=1e-4)
    output = project.run(project.define(case()), "weights=once.safetensors", status=1)
    assert "does not fit the model: first.0.weight" in output and "Traceback" not in output


def test_a_model_built_on_the_meta_device_starts_as_the_plain_one(project):
    gpt = {"_target_": "runner.zoo.gpt.GPT", "vocabulary": 11, "context": 8, "width": 8, "depth": 2, "heads": 2}
    data = {"train": {"_target_": "words.data"}, "val": None}
    project.write(
        "words.py", "import torch\ndef data():\n    return [(torch.arange(8) * n % 11,) * 2 for n in range(20)]\n"
    )
    project.define(case(model=gpt, data=data, task={"_target_": "runner.training.tasks.language_model"}), "gpt")
    project.define(CASES["clipped"], "net")
    project.define(CASES["awkward"], "awkward")
    reading = (
        "import lab\ndef net():\n    model = lab.Net()\n    next(model.parameters()).sum().item()\n    return model\n"
    )
    project.write("reading.py", reading)
    project.define(case(model={"_target_": "reading.net"}), "reading")
    every = "experiment=gpt,net,awkward,reading"
    project.run("-m", every, "strategy=fsdp", "gpus=3", "strategy.meta=true,false", "out=sweep")
    runs = runs_of(project / "sweep")
    assert_as_plain(runs["reading", "True"], case())
    assert "builds it in memory" in (runs["reading", "True"] / "logs/rank-1.log").read_text()
    assert_identical(runs["gpt", "True"], runs["gpt", "False"])
    assert_as_plain(runs["net", "True"], CASES["clipped"])
    assert_as_plain(runs["awkward", "True"], CASES["awkward"])


def test_callbacks_get_a_whole_model_on_rank_0(project):
    experiment = case(callbacks={"logits": lab("save_logits")}, gpus=2)
    project.run("-m", project.define(experiment), "strategy=ddp,fsdp", "out=sweep")
    wanted = plain.train(experiment).model(project_code.points(4).tensors[0]).detach()
    for folder in runs_of(project / "sweep").values():
        assert {file.name for file in folder.glob("logits-*")} == {"logits-5-False.pt", "logits-10-True.pt"}
        torch.testing.assert_close(torch.load(folder / "logits-10-True.pt"), wanted, atol=1e-4, rtol=0)


def test_the_micro_batch_is_halved_until_it_fits(project):
    experiment = case(CASES["clipped"], task=lab("greedy", most=2), gpus=2)
    assert "train.micro_batch_size=2" in project.run(
        project.define(experiment), "train.micro_batch_size=auto", "out=run"
    )
    assert result(project / "run")["adapted"] == {"train.micro_batch_size": 2}
    assert_as_plain(project / "run", case(experiment, task=lab("classify")))


def test_profile_and_the_summary_of_slow_data(project):
    slow = case(data={"train": lab("Augmented", n=37, delay=0.05)}, threads=1)  # more threads crawl on a busy machine
    output = project.run(project.define(slow), "debug=profile", "out=run")
    assert "profile/rank-0.json" in output and "Loading data took" in output
    assert "aten::addmm" in (project / "run/profile/rank-0.json").read_text()


@pytest.mark.parametrize("factory", ["split", "drawn"])
def test_no_training_sample_is_in_the_validation_set_by_the_runners_seeding(project, factory):
    project.write(
        "parts.py",
        """
import lab, torch

def noted(dataset, part):
    torch.save(torch.stack([dataset[i][0] for i in range(len(dataset))]), f"{part}.pt")
    return dataset

def split(part):
    return noted(torch.utils.data.random_split(lab.points(60), [40, 20])[part], part)

def drawn(part):
    n = (40, 20)[part]
    return noted(torch.utils.data.TensorDataset(torch.randn(n, 6), torch.randint(3, (n,))), part)
""",
    )
    data = {name: {"_target_": f"parts.{factory}", "part": part} for part, name in enumerate(("train", "val"))}
    project.run(project.define(case(data=data)), "debug=smoke")
    assert len(torch.cat([torch.load(project / "0.pt"), torch.load(project / "1.pt")]).unique(dim=0)) == 60
