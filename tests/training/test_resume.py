"""No work lost: a run goes on from its checkpoints, anywhere."""

import itertools
import json
import shutil
import sys

import pytest
import yaml
from cases import CASES, LONG, case, lab
from harness import (
    ROOT,
    RUNNER,
    STRATEGIES,
    assert_as_plain,
    assert_identical,
    assert_recipe_as_plain,
    needs_mpi,
    needs_root,
    result,
    runs_of,
    series,
)
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

SHORT = case(LONG, train={"steps": 14})


def steps_in_tensorboard(folder, tag):
    events = [
        event for file in sorted(folder.glob("tensorboard/*")) for event in LegacyEventFileLoader(str(file)).Load()
    ]
    return [event.step for event in events for value in event.summary.value if value.tag == tag]


def test_every_pair_of_strategies_at_another_size(project):
    experiment = case(CASES["awkward"], data={"train": lab("Augmented", n=37)}, train={"steps": 12})
    every = f"strategy={','.join(STRATEGIES)}"
    project.run("-m", project.define(experiment), every, "gpus=3", "train.steps=7", "eval.every_steps=5", "out=first")
    for strategy, topology in zip(STRATEGIES, ("gpus=1", "gpus=2", "gpus=2", "topology=2x4 gpus=2"), strict=True):
        shutil.copytree(project / "first", project / strategy)
        project.run("resume", strategy, f"strategy={strategy}", *topology.split(), "train.steps=12")
        for folder in runs_of(project / strategy).values():
            text = (folder / "metrics.jsonl").read_text().splitlines(keepends=True)
            first_end = [line for line in text if line.startswith('{"step": 7, "val')]  # it was evaluated too
            (folder / "metrics.jsonl").write_text("".join(line for line in text if line not in first_end))
            assert len(first_end) == 1
            assert_as_plain(folder, experiment)


def test_bit_for_bit_with_dropout_batch_norm_and_fp16(project):
    noisy = case(SHORT, model=lab("Net", dropout=0.3, batch_norm=True), precision="fp16", log={"every_steps": 3})
    noisy = case(noisy, data={"train": lab("Augmented", n=38)}, task=lab("Faulty", at=7, always=True), gpus=3)
    sweep = ["-m", project.define(noisy), f"strategy={','.join(STRATEGIES[:3])}"]
    project.run(*sweep, "out=unbroken")
    project.run(*sweep, "+task.fault=crash", "task.at=14", "out=broken", status=1)
    project.run("resume", "broken")
    for key, folder in runs_of(project / "broken").items():
        assert_identical(folder, runs_of(project / "unbroken")[key])
        assert series(folder, "loss_scale")[-1][1] < 2**16  # steps were skipped
        assert steps_in_tensorboard(folder, "train/loss") == [3, 6, 9, 12, 14]


@needs_mpi
def test_on_another_backend_without_loading_what_it_skips(project):
    counting = "class Counting(Augmented):\n    def __getitem__(self, i):\n        print(i, file=open('loads', 'a'))\n"
    project.write("lab.py", (project / "lab.py").read_text() + counting + "        return super().__getitem__(i)\n")
    experiment = case(SHORT, task=lab("Faulty", fault="interrupt", at=12))
    project.run(project.define(experiment), "data.train._target_=lab.Counting", "out=run", status=143)
    assert result(project / "run")["step"] == 12
    (project / "loads").unlink()
    project.run("resume", "run", "backend=mpi", "gpus=2")
    assert len((project / "loads").read_text().split()) == 2 * 9
    assert_as_plain(project / "run", experiment)


def test_a_stream_is_replayed_and_a_stopped_evaluation_is_made_up(project):
    stream = case(CASES["stream"], task=lab("Faulty", fault="interrupt", at=7), gpus=2)
    project.run(project.define(stream), "out=stream", status=143)
    assert "replaying it to skip the 2 batches" in project.run("resume", "stream", "gpus=3")
    assert_as_plain(project / "stream", stream)

    (project / "fault-done").unlink()
    stopped = case(task=lab("Faulty", fault="interrupt", at=1, training=False), gpus=2)
    project.run(project.define(stopped), "out=run", status=143)
    assert (result(project / "run")["step"], series(project / "run", "val/loss")) == (5, [])
    project.run("resume", "run")
    assert_as_plain(project / "run", stopped)


def test_extending_a_finished_run_does_not_make_the_rate_jump(project):
    one_cycle = {"_target_": "torch.optim.lr_scheduler.OneCycleLR", "max_lr": 0.01}
    project.define(SHORT, "cosine")
    project.define(case(SHORT, scheduler=one_cycle), "cycle")
    project.run("-m", "experiment=cosine,cycle", "strategy=zero1", "out=sweep")
    assert "keeps to its 14 steps" in project.run("resume", "sweep", "train.steps=30")
    for folder in runs_of(project / "sweep").values():
        rates = [rate for _, rate in series(folder, "lr")]
        assert len(rates) == 30
        assert all(0 < later <= earlier and earlier - later < 2e-4 for earlier, later in itertools.pairwise(rates[13:]))


def test_a_damaged_checkpoint_falls_back_to_the_one_before(project):
    project.run(project.define(SHORT), "strategy=fsdp", "gpus=2", "out=run")
    outcome, kept = result(project / "run"), sorted((project / "run/checkpoints").iterdir())
    assert {int(path.name[5:13]) for path in kept} == {12, 14, outcome["best"]["step"]}

    def damage(checkpoint):
        with (checkpoint / "__1_0.distcp").open("r+b") as file:
            file.seek(2000)
            file.write(bytes(4096))

    damage(kept[-1])
    (project / "run/result.json").write_text(json.dumps(outcome | {"status": "failed"}))
    shutil.copytree(project / "run", project / "hopeless")
    assert "damaged" in project.run("export", "run", status=2)
    assert "step 14 is damaged: __1_0.distcp" in project.run("resume", "run", "verbose=false")
    assert_as_plain(project / "run", SHORT)

    for checkpoint in (project / "hopeless/checkpoints").iterdir():
        damage(checkpoint)
    assert "no checkpoint is whole" in project.run("resume", "hopeless", status=1)
    assert len(series(project / "hopeless", "train/loss")) == 14


@needs_root
def test_a_full_disk_fails_clearly_and_keeps_the_last_checkpoint(project):
    wide = {"_target_": "runner.zoo.models.MLP", "inputs": 6, "width": 300, "depth": 2, "outputs": 3}
    experiment = case(SHORT, model=wide, checkpoint={"every_steps": 2, "keep": 9}, gpus=2)
    script = 'mkdir disk && mount -t tmpfs -o size=3m none disk && "$@"; status=$?; cp -r disk/run run; exit $status'
    command = ["unshare", "--mount", "sh", "-c", script, "sh", *RUNNER]
    output = project.run(project.define(experiment), "out=disk/run", command=command, status=1)
    assert "disk is full" in output and "Traceback" not in output
    assert result(project / "run")["status"] == "failed"
    assert "resuming after step 4" in project.run("resume", "run")
    assert_as_plain(project / "run", experiment, tolerance=1e-3)


@pytest.mark.parametrize(("number", "assert_right"), [(1, assert_as_plain), (2, assert_recipe_as_plain)])
def test_a_folder_of_each_format_opens_whole(project, monkeypatch, number, assert_right):
    """Written by zero1 on two ranks, and stopped in their second epoch. They must never be made anew."""
    shutil.copytree(ROOT / f"tests/runs/format-{number}", project / "run")
    monkeypatch.syspath_prepend(project / "run/code")
    sys.modules.pop("small", None)  # each folder has its own
    experiment = yaml.safe_load((project / "run/code/conf/experiment/case.yaml").read_text())
    assert json.loads(project.run("status", "run", "--json"))[0]["status"] == "interrupted"
    assert "/loss" in project.run("evaluate", "run", "gpus=1")
    project.run("export", "run", "from=best")
    project.run("resume", "run", "strategy=fsdp", "gpus=3")
    assert_right(project / "run", experiment)


@pytest.mark.parametrize("script", ["kill-check", "fault-check"])
def test_a_few_rounds_of_the_random_scripts(project, script):
    assert "2 of 2" in project.run("2", command=[sys.executable, ROOT / "scripts" / script])
