"""On whatever GPUs there are. scripts/gpu-check runs these and prints a table."""

import pytest
import torch
from cases import CASES, LONG, RECIPES, case, lab
from harness import (
    STRATEGIES,
    assert_as_plain,
    assert_identical,
    assert_recipe_as_plain,
    needs,
    needs_mpi,
    result,
    runs_of,
    series,
)

COUNT = torch.cuda.device_count()
pytestmark = [needs("a GPU", COUNT > 0), pytest.mark.real_command]
needs_two = needs("two GPUs", COUNT > 1)
EVERY = f"strategy={','.join(STRATEGIES)}"
ON_GPU = ["device=auto", f"gpus={min(COUNT, 4)}"]
CLIPPED = CASES["clipped"]


def assert_all_as_plain(project, experiment, runs):
    folders = runs_of(project / "sweep").values()
    assert len(folders) == runs
    for folder in folders:
        assert result(folder)["hardware"]["device"] == "cuda"
        assert_as_plain(folder, experiment, tolerance=1e-3)


@pytest.mark.parametrize("backend", ["nccl", pytest.param("mpi", marks=needs_mpi)])
def test_each_strategy(project, backend):
    output = project.run("-m", project.define(CLIPPED), *ON_GPU, EVERY, f"backend={backend}", "out=sweep")
    assert ("mpi: " in output) == (backend == "mpi")
    assert_all_as_plain(project, CLIPPED, 4)


@pytest.mark.parametrize("name", ["padded", "awkward", "augmented", "overfitting"])
def test_awkward_models_and_data(project, name):
    if name == "overfitting":
        pytest.importorskip("torchmetrics")
    project.run(
        "-m", project.define(CASES[name]), *ON_GPU, "strategy=zero1,fsdp", "+env.NVIDIA_TF32_OVERRIDE='0'", "out=sweep"
    )
    assert_all_as_plain(project, CASES[name], 2)


def test_each_precision(project):
    project.run("-m", project.define(CLIPPED), *ON_GPU, EVERY, "precision=bf16,fp16", "train.steps=30", "out=sweep")
    for folder in runs_of(project / "sweep").values():
        assert series(folder, "val/loss")[-1][1] < series(folder, "val/loss")[0][1]


def test_compile(project):
    project.run("-m", project.define(CLIPPED), *ON_GPU, "strategy=ddp,fsdp", "compile=true", "out=sweep")
    assert_all_as_plain(project, CLIPPED, 2)


def test_ranks_fork_safely_after_the_users_import_starts_cuda(project):
    project.write("eager.py", "import torch\ntorch.ones(1, device='cuda')\n")
    project.run("-m", project.define(CLIPPED), *ON_GPU, "imports=[eager]", "train.workers=0,2", "out=sweep")
    assert_all_as_plain(project, CLIPPED, 2)


def test_two_gloo_ranks_share_one_gpu(project):
    project.run(
        "-m",
        project.define(CASES["awkward"]),
        "device=auto",
        "gpus=[0,0]",
        "backend=gloo",
        "strategy=ddp,zero1,fsdp",
        "out=sweep",
    )
    assert_all_as_plain(project, CASES["awkward"], 3)


def test_whole_tensors_and_each_ranks_own_state_on_two_ranks(project):
    two = ["device=auto", "gpus=[0,0]", "backend=gloo", "strategy=fsdp"]
    for name in ("hooked", "adafactor"):
        project.run(project.define(RECIPES[name], name), *two, f"out={name}")
        assert_recipe_as_plain(project / name, RECIPES[name], tolerance=1e-3)
    output = project.run("verify", project.define(case(task=lab("Carrying"))), *two, status=1)
    assert "same          an unbroken run" in output


def test_resume_is_bit_for_bit(project):
    noisy = case(
        LONG,
        model=lab("Net", dropout=0.3),
        task=lab("Faulty", at=14, always=True),
        precision="fp16",
        deterministic=True,
    )
    sweep = ["-m", project.define(noisy), *ON_GPU, "strategy=ddp,fsdp", "train.steps=16"]
    project.run(*sweep, "out=unbroken")
    project.run(*sweep, "+task.fault=crash", "out=broken", status=1)
    project.run("resume", "broken")
    for key, folder in runs_of(project / "broken").items():
        assert_identical(folder, runs_of(project / "unbroken")[key])


def test_a_real_lack_of_memory_halves_the_micro_batch(project):
    hog = "def hog(model, batch):\n    room = torch.cuda.get_device_properties(0).total_memory\n"
    hog += "    torch.empty(len(batch[0]) * room // 4, dtype=torch.uint8, device='cuda')\n"
    hog += "    return classify(model, batch)\n"
    project.write("lab.py", (project / "lab.py").read_text() + hog)
    project.run(
        project.define(CLIPPED),
        "device=auto",
        "gpus=1",
        "task._target_=lab.hog",
        "train.micro_batch_size=auto",
        "out=run",
    )
    assert result(project / "run")["adapted"]["train.micro_batch_size"] <= 3
    assert_as_plain(project / "run", CLIPPED, tolerance=1e-3)


@needs_two
def test_synchronised_batch_norm(project):
    experiment = case(CLIPPED, model=lab("Net", batch_norm=True), data={"train": lab("points", n=40)})
    project.run(
        "-m",
        project.define(experiment),
        "device=auto",
        "gpus=2",
        "sync_batchnorm=true",
        "strategy=ddp,fsdp",
        "out=sweep",
    )
    assert_all_as_plain(project, experiment, 2)


def test_phases_hooks_closures_and_whole_tensor_optimizers(project):
    names = ["gan", "hooked", "lbfgs", "adafactor"]
    for name in names:
        project.define(RECIPES[name], name)
    project.run("-m", f"experiment={','.join(names)}", *ON_GPU, "strategy=zero1,fsdp", "train.steps=5", "out=sweep")
    project.run("resume", "sweep", "train.steps=10")
    for (name, _), folder in runs_of(project / "sweep").items():
        assert_recipe_as_plain(folder, RECIPES[name], tolerance=1e-3)


def test_tf32_cuda_graphs_and_cudnn_timing(project):
    project.run(
        project.define(CLIPPED), *ON_GPU, "precision=tf32", "compile=reduce-overhead", "cudnn_benchmark=true", "out=run"
    )
    assert_as_plain(project / "run", CLIPPED, tolerance=2e-2)


def test_verify_predict_and_runs_that_share_a_gpu(project):
    project.run("verify", "experiment=gpt", "precision=bf16", "strategy=fsdp", *ON_GPU)
    project.run(
        "-m", project.define(CLIPPED), "device=auto", "gpus=1", "sweep.runs_per_gpu=2", "threads=1,2", "out=sweep"
    )
    assert_all_as_plain(project, CLIPPED, 2)
    assert "19 rows" in project.run("predict", "sweep/0", "to=outputs.csv")
