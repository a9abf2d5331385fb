"""What trains in one process trains under every strategy, to the same numbers."""

import pytest
from cases import CASES
from harness import assert_as_plain, result, runs_of

TOPOLOGIES = {
    "ddp": ["gpus=3"],
    "zero1": ["nodes=3", "gpus=1"],  # over the network, as GPUs go; one node's CPU ranks share memory
    "fsdp": ["gpus=3"],
    "hsdp": ["gpus=2", "nodes=2", "strategy.reshard=true"],
}


@pytest.fixture(scope="module")
def swept(shared_project):
    for name, case in CASES.items():
        shared_project.define(case, name)

    def folder(strategy, name):
        if not (shared_project / strategy).exists():
            every = f"experiment={','.join(CASES)}"
            shared_project.run(
                "-m", every, f"strategy={strategy}", *TOPOLOGIES[strategy], f"out={strategy}", status=None
            )
        return runs_of(shared_project / strategy)[name,]

    return folder


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("strategy", TOPOLOGIES)
def test_agrees_with_plain_pytorch(swept, strategy, name):
    assert_as_plain(swept(strategy, name), CASES[name])


def test_fsdp_gives_up_sharding_blocks_alone_only_where_it_must(swept):
    adapted = {name: result(swept("hsdp", name))["adapted"] for name in CASES}
    assert {name: changes for name, changes in adapted.items() if changes} == {
        "experts": {"strategy.whole": ["blocks.*"]},
        "boxing": {"strategy.reshard": False},
        "penalised": {"strategy.whole": ["*"]},
    }


def test_early_stopping_keeps_the_best_weights(swept):
    outcome = result(swept("ddp", "overfitting"))
    assert outcome["weights_step"] == outcome["best"]["step"] == outcome["step"] - 9 < 81
