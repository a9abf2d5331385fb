"""One result for any strategy, backend, rank count and micro-batch size."""

import random

import pytest
from cases import CASES, SGD, case, lab
from harness import BACKENDS, STRATEGIES, assert_as_plain, needs_mpi, runs_of


@pytest.mark.parametrize("backend", BACKENDS)
def test_each_strategy_at_1_2_and_4_ranks(project, backend):
    # Each rank of MPI imports torch for itself, and on one node hsdp is fsdp. The next test has it on two.
    strategies = [each for each in STRATEGIES if (each, backend) != ("hsdp", "mpi")]
    every = f"strategy={','.join(strategies)}"
    project.run("-m", project.define(CASES["clipped"]), every, "gpus=1,2,4", f"backend={backend}", "out=sweep")
    runs = runs_of(project / "sweep")
    assert len(runs) == 3 * len(strategies)
    for folder in runs.values():
        assert_as_plain(folder, CASES["clipped"])


@needs_mpi
@pytest.mark.parametrize(
    ("name", "overrides"), [("awkward", "strategy=hsdp nodes=2"), ("contrastive", "strategy=zero1")]
)
def test_mpi_has_subgroups_and_all_the_collectives(project, name, overrides):
    project.run(project.define(CASES[name]), *overrides.split(), "gpus=2", "backend=mpi", "out=run")
    assert_as_plain(project / "run", CASES[name])


def test_random_topologies_and_sizes(project):
    draw, drawn = random.Random(7), {}
    for number in range(16):
        base = CASES[draw.choice(["padded", "seldom", "augmented", "stream"])]
        sizes = {name: base["data"][name] | {"n": draw.randint(3, 30)} for name in ("train", "val")}
        nodes, gpus = draw.choice([(1, 1), (1, 2), (1, 3), (2, 1), (2, 2), (1, 5)])
        train = {"batch_size": draw.randint(1, 14), "micro_batch_size": draw.choice([None, 1, 2, 5])}
        train |= {
            "workers": draw.choice([0, 0, 1, 3]),
            "steps": draw.randint(1, 9),
            "clip_norm": draw.choice([0.5, 99]),
        }
        drawn[f"c{number}"] = case(base, data=sizes, train=train, optimizer=SGD, seed=number, nodes=nodes, gpus=gpus)
        project.define(drawn[f"c{number}"], f"c{number}")
    for strategy, names in zip(STRATEGIES, (list(drawn)[start::4] for start in range(4)), strict=True):
        project.run("-m", f"experiment={','.join(names)}", f"strategy={strategy}", f"out={strategy}")
        for name in names:
            assert_as_plain(runs_of(project / strategy)[name,], drawn[name])


@pytest.mark.parametrize(
    "way",
    ["gpus=3", "nodes=3 gpus=1", pytest.param("gpus=3 backend=mpi", marks=needs_mpi)],
    ids=["shared", "tcp", "mpi"],
)
def test_gradients_large_enough_to_go_in_pieces_and_to_their_owners_alone(project, way):
    wide = {"_target_": "runner.zoo.models.MLP", "inputs": 6, "width": 700, "depth": 3, "outputs": 3}
    experiment = case(model=wide, optimizer=SGD, task=lab("classify"), train={"clip_norm": 0.3})
    project.run(
        "-m", project.define(experiment), "strategy=ddp,zero1", "strategy.bucket_mb=1", *way.split(), "out=sweep"
    )
    for strategy in ("ddp", "zero1"):
        assert_as_plain(runs_of(project / "sweep")[strategy,], experiment)


def test_only_ranks_of_one_machine_share_memory_and_they_do_without_where_it_is_forbidden(project):
    project.write(
        "looking.py",
        "import os, pathlib, runner\n"
        "def look(model):\n"
        "    if 'memfd:gradients' in pathlib.Path('/proc/self/maps').read_text():\n"
        "        pathlib.Path('shared').touch()\n"
        "def forbid(path, *more, allowed=os.open, **options):\n"
        "    return allowed('/dev/null/no' if str(path).startswith('/proc/') else path, *more, **options)\n"
        "if os.path.exists('forbidden') and runner.world().rank == 1:\n"
        "    os.open = forbid\n",
    )
    job = project.define(CASES["awkward"]), "hooks.look._target_=looking.look"
    project.run(*job, "nodes=2", "gpus=1", "out=apart")
    assert not (project / "shared").exists()
    project.run(*job, "gpus=2", "out=together")
    assert (project / "shared").exists()
    project.write("forbidden", "")
    project.run(*job, "gpus=2", "hang_timeout_s=10", "out=without")
    for name in ("apart", "together", "without"):
        assert_as_plain(project / name, CASES["awkward"])


def test_buckets_wait_for_the_backward_passs_own_collectives(project):
    project.run(
        project.define(CASES["gathered"]),
        "nodes=3",
        "gpus=1",
        "strategy.bucket_mb=0.0001",
        "hang_timeout_s=10",
        "out=run",
    )
    assert_as_plain(project / "run", CASES["gathered"])
