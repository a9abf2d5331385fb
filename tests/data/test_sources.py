"""Datasets, samplers and streams as people write them give the same samples on any topology, also after a resume."""

import collections
import itertools
import random
import tracemalloc

import lab as code
import numpy
import plain
import pytest
import sources
import torch
from cases import SGD, case, lab
from harness import needs_libraries, runs_of, series
from safetensors.torch import load_file
from torch.utils.data import default_collate

from runner.data import arrow
from runner.data.order import Order, permuted


def source(name, /, **arguments):
    return {"_target_": f"sources.{name}", **arguments}


def with_data(train=(), **data):
    return case(optimizer=SGD, data=data, train={"steps": 11, **dict(train)}, eval={"every_steps": 99})


def assert_trained_on(folder, experiment, batches):
    """As a plain loop over these lists of samples."""
    torch.manual_seed(0)
    model, task = plain.make(experiment["model"]), plain.function(experiment["task"])
    collate = plain.function(experiment["data"]["collate"]) if "collate" in experiment["data"] else default_collate
    optimizer, losses = plain.make(SGD, model.parameters()), []
    for samples in itertools.islice(batches, experiment["train"]["steps"]):
        optimizer.zero_grad()
        (loss := task(model, collate(samples))["loss"]).backward()
        optimizer.step()
        losses.append(loss.item())
    assert [loss for _, loss in series(folder, "train/loss")] == pytest.approx(losses, abs=1e-4)
    torch.testing.assert_close(load_file(folder / "model.safetensors"), dict(model.state_dict()), atol=1e-4, rtol=0)


def in_parts(open_part, shards, batch_size):
    for epoch in itertools.count():
        parts = [iter(open_part(index, epoch)) for index in range(shards)]
        while batch := [sample for part in parts for sample in itertools.islice(part, batch_size // shards)]:
            yield batch


def in_two_halves(project, experiments, first, then):
    for name, each in experiments.items():
        project.define(each, name)
    project.run("-m", f"experiment={','.join(experiments)}", "train.steps=5", *first, "out=sweep")
    output = project.run("resume", "sweep", "train.steps=11", *then)
    return {name: folder for (name,), folder in runs_of(project / "sweep").items()}, output


def test_generators_epochs_and_samplers_inside_wrappers(project):
    experiments = {
        "jittered": with_data(train=())
        | {"data": {"train": source("jittered", part=0), "val": source("jittered", part=1)}},
        "wrapped": case(with_data([("shuffle", False)]), data={"train": source("wrapped")}),
        "seldom": case(with_data([("shuffle", False)]), data={"train": source("Seldom", n=37)}),
        "noisy": case(with_data([("shuffle", False)]), data={"train": source("Seldom", n=37, noisy=True)}),
        "named": case(with_data(), data={"train": source("Named"), "sampler": source("Curriculum")}),
    }
    runs, _ = in_two_halves(project, experiments, ["gpus=2", "train.workers=2"], ["gpus=3", "train.workers=0"])
    project.run("experiment=jittered", "out=alone")
    torch.testing.assert_close(
        *(load_file(each / "model.safetensors") for each in (runs["jittered"], project / "alone"))
    )
    assert len({round(loss, 5) for _, loss in series(project / "alone", "train/loss")}) == 11

    def chunks(samples):
        return [samples[start : start + 9] for start in range(0, len(samples), 9)]

    points = code.points(37)
    scaled = [[(points[i][0] * (1 + epoch), points[i][1]) for i in range(30)] for epoch in range(3)]
    assert_trained_on(runs["wrapped"], experiments["wrapped"], (batch for epoch in scaled for batch in chunks(epoch)))
    for name in ("seldom", "noisy"):
        drawn = [samples for epoch in range(3) for samples in plain.batches(experiments[name], "train", epoch)]
        assert_trained_on(runs[name], experiments[name], drawn)
    sampler = sources.Curriculum()
    named = (batch for _ in range(4) for batch in chunks([sources.Named()[name] for name in sampler]))
    assert_trained_on(runs["named"], experiments["named"], named)


def test_a_split_depends_on_data_seed_alone(project):
    data = {
        name: source("labels_first", part=part, name="${seed}-${data.seed}")
        for part, name in enumerate(("train", "val"))
    }
    experiment = project.define(case(data=data, task=source("without_first"), train={"steps": 1}))
    project.run(
        "-m",
        experiment,
        "seed=0,3",
        "data.seed=0,1,2",
    )
    seen = {
        (seed, of_data): [torch.load(project / f"{seed}-{of_data}-{part}.pt") for part in (0, 1)]
        for seed in (0, 3)
        for of_data in range(3)
    }
    for (_, of_data), parts in seen.items():
        assert len(torch.cat(parts).unique(dim=0)) == 60 and torch.equal(parts[1], seen[0, of_data][1])
    assert not torch.equal(seen[0, 0][1], seen[0, 1][1])


def test_a_rank_reads_only_its_parts_and_a_resume_reads_nothing_again(project):
    lengths = [30, 4, 11, 9]
    experiment = case(
        with_data([("batch_size", 8), ("steps", 19)]), data={"train": source("Counting", lengths=lengths), "shards": 4}
    )
    project.run(project.define(experiment), "train.steps=4", "gpus=2", "out=run", env={"READS": "first"})
    readers = collections.defaultdict(set)
    for rank, sample in map(str.split, (project / "first").read_text().splitlines()):
        readers[rank].add(int(sample))
    assert max(readers["0"]) < 34 <= min(readers["1"])
    project.run(
        "resume", "run", "train.steps=8", "gpus=3", "train.workers=2", "train.micro_batch_size=1", env={"READS": "then"}
    )
    assert min(int(line.split()[1]) for line in (project / "then").read_text().splitlines()) == 8
    project.run("resume", "run", "train.steps=19", "gpus=5", "strategy=fsdp", "train.workers=0")
    assert_trained_on(project / "run", experiment, in_parts(lambda i, _: sources.Counting(lengths).shard(4, i), 4, 8))
    assert "Use 2 or 4" in project.run("experiment=case", "data.shards=3", status=2)


@needs_libraries("datasets", "webdataset")
def test_hugging_face_tables_parquet_streams_and_tar_files(project, monkeypatch):
    import pyarrow.parquet
    import webdataset

    draw, points = random.Random(0), code.points(80)
    for number in range(4):
        texts = ["".join(draw.choices("abcdefgh", k=draw.randint(4, 14))) for _ in range(8 + 3 * number)]
        pyarrow.parquet.write_table(pyarrow.table({"text": texts}), project / f"{number}.parquet", row_group_size=4)
        with webdataset.TarWriter(str(project / f"{number}.tar")) as tar:
            for index in range(20 * number, 20 * number + 11 + number):
                tar.write({"__key__": str(index), "npy": points[index][0].numpy(), "cls": int(points[index][1])})
    streamed = case(with_data([("batch_size", 12)]), data={"shards": 4, "val": None})
    spelled = case(streamed, model=lab("Speller"), task=lab("spell"), data={"collate": source("words")})
    tars = [f"{number}.tar" for number in range(4)]
    experiments = {
        "packed": case(spelled, data={"train": source("parquet", shuffled=False)}),
        "shuffled": case(spelled, data={"train": source("parquet", shuffled=True)}),
        "tars": case(streamed, data={"train": source("Tars", files=tars)}),
        "table": case(with_data(), task=source("by_column"), data={"train": source("table", n=37), "val": None}),
    }
    project.environment["HF_HOME"] = str(project / ".cache")
    runs, output = in_two_halves(project, experiments, ["gpus=1", "train.workers=2"], ["gpus=2", "train.workers=0"])
    assert output.count("replaying") == 1  # the shuffle buffer; the tar files' epoch has just ended
    monkeypatch.chdir(project.path)

    def part_of(name, index, epoch):
        part = plain.make(experiments[name]["data"]["train"]).shard(4, index)
        getattr(part, "set_epoch", int)(epoch)
        return part

    for name in ("packed", "shuffled", "tars"):
        assert_trained_on(runs[name], experiments[name], in_parts(lambda *at, name=name: part_of(name, *at), 4, 12))
    rows = (samples for epoch in range(3) for samples in list(plain.batches(experiments["table"], "train", epoch)))
    assert_trained_on(runs["table"], experiments["table"], rows)


def test_a_long_order_is_a_permutation_that_needs_no_memory():
    draw = random.Random(0)
    for length in [1, 2, *(draw.randint(3, 5000) for _ in range(40))]:
        assert sorted(permuted(numpy.arange(length), length, draw.randrange(2**32))) == list(range(length))
    places = numpy.arange(100_000)
    assert abs(numpy.corrcoef(places, permuted(places, 10**9, 1))[0, 1]) < 0.02
    assert abs(numpy.corrcoef(permuted(places, 10**9, 1), permuted(places + 1, 10**9, 1))[0, 1]) < 0.02
    tracemalloc.start()
    order = Order("data.train", 10**9, 0, 4096, shuffle=True, drop_last=False)
    early, late = list(itertools.islice(order.batches(0, 0, None), 40)), next(order.batches(0, 39, None))
    assert tracemalloc.get_traced_memory()[1] < 20e6 and list(early[39].indices) == list(late.indices)
    tracemalloc.stop()


@needs_libraries("datasets")
def test_rows_from_arrow_memory_are_the_tables_own():
    import datasets

    draw = random.Random(0)
    parts = [{"grid": numpy.random.rand(n, 2, 3).tolist(), "label": draw.choices(range(5), k=n)} for n in (7, 1, 12)]
    whole = datasets.concatenate_datasets([datasets.Dataset.from_dict(part) for part in parts]).with_format("torch")
    for table in (whole, whole.shuffle(seed=1).select(range(3, 15))):
        rows = arrow.Rows(table, default_collate([table[0]]))
        for _ in range(20):
            indices = draw.choices(range(len(table)), k=draw.randint(1, 9))
            torch.testing.assert_close(
                rows(indices), default_collate([table[index] for index in indices]), atol=0, rtol=0
            )
