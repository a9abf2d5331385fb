"""Each example, run as its header says, from a copy outside the checkout and on an installed wheel."""

import itertools
import os
import pkgutil
import runpy
import shutil
import subprocess
import sys
from pydoc_data.topics import topics

import pytest
import torch
from harness import ROOT, finish, importable, needs, needs_libraries, reaches, result, runs_of, series, wait_for
from safetensors.torch import load_file
from sandbox import SLURM, needs_slurm, preempt
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

pytestmark = pytest.mark.real_command


@pytest.fixture(scope="module")
def enter(tmp_path_factory):
    source, target = tmp_path_factory.mktemp("source"), tmp_path_factory.mktemp("wheel") / "site-packages"
    # From a copy, because a build writes beside the source, and another test builds at the same time.
    for folder in ("runner", "conf", "hydra_plugins"):
        shutil.copytree(ROOT / folder, source / folder, symlinks=True)
    for file in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / file, source)
    subprocess.run([sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", target, source], check=True)

    def enter(project, name):
        project.environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(target), os.environ.get("PYTHONPATH")]))
        assert str(target) in project.run("-c", "import runner; print(runner.__file__)", command=[sys.executable])
        shutil.copytree(ROOT / "examples" / name, project.path, dirs_exist_ok=True)
        return runpy.run_path(str(project / f"{name}.py")) if name != "notebook" else None

    return enter


@needs_slurm
@needs_libraries("transformers", "peft", "datasets")
def test_finetune_is_preempted_resumed_at_another_size_and_loaded_by_peft(on_slurm, enter, monkeypatch):
    project, steps, name = on_slurm, 8, "distilbert/distilgpt2"
    example = enter(project, "finetune")
    try:
        example["with_lora"](name, 8, 0.0)
    except OSError as error:
        pytest.skip(f"needs distilgpt2: {str(error)[:80]}")
    for number in range(4):
        project.write(f"texts/{number}.txt", topics["assignment"][1200 * number : 1200 * (number + 1)])
    job = ["data.files=texts/*.txt", "model.dropout=0.0", "train.batch_size=4", f"train.steps={steps}"]
    process = project.start(*job, *SLURM, "nodes=2", "device=cpu", "out=tuned")
    reaches(project / "tuned", 2)
    preempt(project)
    wait_for(lambda: result(project / "tuned")["status"] == "queued")
    project.run("cancel", "tuned")
    finish(process, 143)
    saved = result(project / "tuned")["step"]
    assert 2 <= saved < steps
    output = project.run("resume", "tuned", "cluster=local", "strategy=zero1", "nodes=1")
    assert f"resuming after step {saved}" in output and "replaying" not in output
    project.run("export", "tuned", "format=hf", "to=adapter")
    newest = max((project / "tuned/checkpoints").glob("step-*"))
    assert (
        sum(file.stat().st_size for file in newest.iterdir())
        < 2 * 3 * (project / "adapter/adapter_model.safetensors").stat().st_size
    )

    monkeypatch.chdir(project.path)
    torch.manual_seed(0)
    model, collate = example["with_lora"](name, 8, 0.0).train(), example["Collate"](name)
    parts = [example["lines"]("texts/*.txt", name, 128).shard(4, index) for index in range(4)]
    optimizer, losses = torch.optim.AdamW(model.parameters(), lr=1e-3, weight_decay=0.01), []
    scheduler = pkgutil.resolve_name("transformers.get_cosine_schedule_with_warmup")(optimizer, 2, steps)
    for rows in itertools.islice(zip(*parts, strict=False), steps):
        optimizer.zero_grad()
        (loss := model(**(batch := collate(list(rows)))).loss).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        scheduler.step()
        losses.append(loss.item())
    assert [loss for _, loss in series(project / "tuned", "train/loss")] == pytest.approx(losses, abs=1e-3)
    loaded = example["peft"].AutoPeftModelForCausalLM.from_pretrained(project / "adapter")
    assert loaded(**batch).loss.item() == pytest.approx(model(**batch).loss.item(), abs=1e-3)
    shutil.rmtree(project / "tuned")


def test_ptychography_retrieves_the_phase(project, enter):
    example = enter(project, "ptychography")
    project.run("gpus=2", "device=cpu", "out=retrieved")
    found = load_file(project / "retrieved/model.safetensors")["specimen"][8:-8, 8:-8]
    phases = torch.stack([(found * found.mean().conj()).angle(), example["true_phase"]()[8:-8, 8:-8]])
    assert torch.corrcoef(phases.flatten(1))[0, 1] > 0.95
    rates, of_probe = (series(project / "retrieved", name)[-1][1] for name in ("lr", "lr/probe"))
    assert rates == pytest.approx(10 * of_probe) and rates < 0.03
    assert EventAccumulator(str(project / "retrieved/tensorboard")).Reload().Tags()["images"] == [
        "phase, found and true"
    ]


def test_segmentation_over_seeds(project, enter):
    enter(project, "segmentation")
    project.run("segmentation.py", command=[sys.executable])
    project.run("-m", "seed=0,1", "gpus=2", "device=cpu", "out=sweep")
    scores = {result(folder)["best"]["value"] for folder in runs_of(project / "sweep").values()}
    assert len(scores) == 2 and min(scores) > 0.8


@needs_slurm
def test_reinforcement_across_two_nodes(on_slurm, enter):
    enter(on_slurm, "reinforcement")
    on_slurm.run("nodes=2", "gpus=1", "device=cpu", *SLURM, "out=run")
    lengths = [length for _, length in series(on_slurm / "run", "train/length")]
    assert lengths[0] < 50 and lengths[-1] > 90


@needs("nbclient", importable("nbclient") and importable("ipykernel"))
def test_the_notebook(project, enter):
    enter(project, "notebook")
    script = "import nbclient, nbformat; book = nbformat.read('curves.ipynb', 4); nbclient.execute(book); print(book)"
    output = project.run("-c", script, command=[sys.executable])
    assert "image/png" in output and "completed 184 steps" in output
