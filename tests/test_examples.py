"""Each example, run as its header says, from a copy outside the checkout and on an installed wheel."""

import os
import runpy
import shutil
import subprocess
import sys
from pydoc_data.topics import topics

import pytest
import torch
from harness import ROOT, finish, importable, needs, reaches, result, runs_of, series, wait_for
from safetensors.torch import load_file
from sandbox import SLURM, needs_slurm, preempt, slurm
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
@needs("transformers", importable("transformers"))
def test_finetune_is_preempted_and_resumed_as_zero1(on_slurm, enter):
    project, steps = on_slurm, 8
    example = enter(project, "finetune")
    try:
        model = example["AutoModelForCausalLM"].from_pretrained(
            "distilbert/distilgpt2", attn_pdrop=0, embd_pdrop=0, resid_pdrop=0
        )
    except OSError as error:
        pytest.skip(f"needs distilgpt2: {str(error)[:80]}")
    project.write("book.txt", topics["assignment"][:3000])
    job = [
        "data.path=book.txt",
        "vars.dropout=0.0",
        "train.shuffle=false",
        "train.batch_size=4",
        f"train.steps={steps}",
    ]
    process = project.start(*job, *SLURM, "nodes=2", "device=cpu", "out=tuned")
    reaches(project / "tuned", 2)
    slurm(project, "scontrol", "update", "PartitionName=main", "GraceTime=120")  # for a step and 1 GB, on CPUs
    preempt(project)
    wait_for(lambda: result(project / "tuned")["status"] == "queued")
    project.run("cancel", "tuned")
    finish(process, 143)
    saved = result(project / "tuned")["step"]
    assert 2 <= saved < steps
    assert f"resuming after step {saved}" in project.run(
        "resume", "tuned", "cluster=local", "strategy=zero1", "nodes=1", "gpus=3"
    )

    texts, collate = example["lines"](project / "book.txt", "train"), example["Collate"]("distilbert/distilgpt2", 128)
    optimizer, losses = torch.optim.AdamW(model.parameters(), lr=5e-5, weight_decay=0.01, fused=True), []
    for step in range(steps):
        with torch.autocast("cpu", torch.bfloat16):
            loss = model.train()(**collate(texts[4 * step : 4 * step + 4])).loss
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        losses.append(loss.item())
    assert [loss for _, loss in series(project / "tuned", "train/loss")] == pytest.approx(losses, rel=0.01)
    assert "Assignment is" in project.run("finetune.py", "tuned", "Assignment is", command=[sys.executable])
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
