import torch
from cases import SGD, case, lab
from safetensors.torch import load_file


def test_each_rank_resumes_with_its_own_state_and_other_ranks_are_told_of_the_loss(project):
    experiment = project.define(case(optimizer=SGD, task=lab("Carrying"), gpus=3))
    project.run(experiment, "train.steps=6", "out=unbroken")
    project.run(experiment, "train.steps=3", "out=stopped")
    assert "rank 0's" not in project.run("resume", "stopped", "train.steps=6")
    weights = (load_file(project / name / "model.safetensors") for name in ("stopped", "unbroken"))
    torch.testing.assert_close(*weights, rtol=0, atol=0)
    assert "task had another state on each of 3 ranks" in project.run("resume", "stopped", "train.steps=7", "gpus=2")
