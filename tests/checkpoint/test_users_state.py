import pytest
import torch
from cases import SGD, case, lab
from safetensors.torch import load_file


@pytest.mark.parametrize("key", ["task", "hooks.anchor"])
def test_each_rank_resumes_with_its_own_state_and_other_ranks_are_told_of_the_loss(project, key):
    own = {"task": lab("Carrying")} if key == "task" else {"hooks": {"anchor": lab("Anchor")}}
    experiment = project.define(case(optimizer=SGD, gpus=3, **own)), "strategy=fsdp"
    project.run(*experiment, "train.steps=6", "out=unbroken")
    project.run(*experiment, "train.steps=3", "out=stopped")
    assert "rank 0's" not in project.run("resume", "stopped", "train.steps=6")
    weights = (load_file(project / name / "model.safetensors") for name in ("stopped", "unbroken"))
    torch.testing.assert_close(*weights, rtol=0, atol=0)
    output = project.run("resume", "stopped", "train.steps=7", "gpus=2", status=int(key != "task"))
    assert f"{key} had another state on each of 3 ranks" in output
