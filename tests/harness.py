"""A scratch project in which tests run the real command, and ways to look at what it left."""

import importlib.util
import json
import os
import shutil
import subprocess
import sys
import time
import uuid
from pathlib import Path

import plain
import plain_recipes
import psutil
import pytest
import torch
import warm
import yaml
from safetensors.torch import load_file

ROOT = Path(__file__).parents[1]
STRATEGIES = ["ddp", "zero1", "fsdp", "hsdp"]
RUNNER = [sys.executable, "-m", "runner"]


def needs(what, present):
    """Skip where `what` is missing, unless RUNNER_TESTS_NEED lists it: then the test fails."""
    required = what in os.environ.get("RUNNER_TESTS_NEED", "").split(",")
    return pytest.mark.skipif(not present and not required, reason=f"needs {what}")


def importable(*modules):
    return all(importlib.util.find_spec(module) for module in modules)


def needs_libraries(*modules):
    return needs("libraries", importable(*modules))


MPIEXEC = shutil.which("mpiexec", path=os.path.dirname(sys.executable)) or shutil.which("mpiexec")
needs_mpi = needs("mpi", MPIEXEC and importable("mpi4py"))
IS_ADMIN = os.geteuid() == 0 and subprocess.run(["unshare", "--mount", "true"], capture_output=True).returncode == 0
needs_root = needs("root", IS_ADMIN and shutil.which("ip"))
BACKENDS = ["gloo", pytest.param("mpi", marks=needs_mpi)]


class Project:
    def __init__(self, path, environment=None, warm=False):
        self.warm = warm
        self.path, self.mark = Path(path), uuid.uuid4().hex
        self.path.mkdir(parents=True, exist_ok=True)
        for file in ROOT.glob("tests/project/*.py"):
            shutil.copy(file, self.path)
        # OMP_NUM_THREADS=1 would hide a fork after threads. The mark finds what a command left running.
        inherited = {name: value for name, value in os.environ.items() if name != "OMP_NUM_THREADS"}
        self.environment = (
            inherited | {"TEST_MARK": self.mark, "OMPI_MCA_mpi_yield_when_idle": "1"} | (environment or {})
        )
        self.started = []

    def __truediv__(self, name):
        return self.path / name

    def write(self, name, content):
        (self / name).parent.mkdir(parents=True, exist_ok=True)
        (self / name).write_bytes(content if isinstance(content, bytes) else content.encode())

    def define(self, case, name="case"):
        """Write `case` as an experiment, and return the override that chooses it."""
        cleared = [{f"override /{group}": None} for group in ("model", "data", "task", "optimizer")]
        text = yaml.safe_dump({"defaults": cleared, "device": "cpu", **case}, sort_keys=False)
        self.write(f"conf/experiment/{name}.yaml", "# @package _global_\n" + text)
        return f"experiment={name}"

    def start(self, *arguments, command=RUNNER, env=None, **options):
        options = {"stdin": subprocess.DEVNULL, "start_new_session": True} | options
        process = subprocess.Popen(
            [*command, *map(str, arguments)],
            cwd=self.path,
            env=self.environment | (env or {}),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            **options,
        )
        self.started.append(process)
        return process

    def run(self, *arguments, status=0, **options):
        """The command's output, once it has ended with `status`, or with any if that is None."""
        if self.warm and options.keys() <= {"env"}:
            ended, output = warm.run(list(map(str, arguments)), self.path, self.environment | options.get("env", {}))
            assert status in (ended, None), output[-6000:]
            return output
        return finish(self.start(*arguments, **options), status)

    def processes(self):
        """The living processes that this project's commands started."""
        found = []
        for process in psutil.process_iter():
            try:
                if process.environ().get("TEST_MARK") == self.mark and process.status() != psutil.STATUS_ZOMBIE:
                    found.append(process)
            except psutil.Error:
                continue
        return found

    def assert_nothing_left(self):
        wait_for(lambda: not self.processes(), seconds=5)

    def close(self):
        for process in self.processes():
            try:
                process.kill()
            except psutil.NoSuchProcess:
                continue
        for process in self.started:
            process.wait()


def finish(process, status=0, seconds=500, text=None):
    output, _ = process.communicate(text, timeout=seconds)
    assert process.returncode == status, output[-6000:]
    return output


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still not so after {seconds} s"
        time.sleep(0.05)
    return value


def result(folder):
    return json.loads((folder / "result.json").read_text())


def lines(folder):
    file = folder / "metrics.jsonl"
    return [json.loads(line) for line in file.read_text().split("\n")[:-1]] if file.exists() else []


def series(folder, name):
    return [(line["step"], line[name]) for line in lines(folder) if name in line]


def reaches(folder, step):
    wait_for(lambda: any(line["step"] >= step for line in lines(folder)))


def runs_of(sweep):
    """Each run's folder, by the values of the varied keys."""
    folders = [path.parent for path in sweep.glob("*/run.json")]
    return {tuple(json.loads((path / "run.json").read_text())["varied"].values()): path for path in folders}


def assert_as_plain(folder, case, tolerance=1e-4):
    """Losses, rates, norms, evaluations and weights are those of plain PyTorch, and each step is logged once."""
    expected = plain.train(case)
    assert result(folder)["status"] == "completed", result(folder)["error"]
    assert result(folder)["step"] == len(expected.losses)
    curves = {"train/loss": expected.losses, "lr": expected.rates}
    curves |= {"grad_norm": expected.norms} if "clip_norm" in case["train"] else {}
    for name, values in curves.items():
        wanted = [(step, value) for step, value in enumerate(values, 1) if value == value]  # NaN: nothing counted
        assert [step for step, _ in series(folder, name)] == [step for step, _ in wanted]
        assert dict(series(folder, name)) == pytest.approx(dict(wanted), abs=tolerance, rel=tolerance), name
    for name in next(iter(expected.evaluations.values())):
        wanted = {step: figures[name] for step, figures in expected.evaluations.items()}
        assert [step for step, _ in series(folder, name)] == list(wanted)
        assert dict(series(folder, name)) == pytest.approx(wanted, abs=tolerance), name
    final = expected.evaluations[result(folder)["weights_step"]] | expected.test
    assert {name: result(folder)["metrics"][name] for name in final} == pytest.approx(final, abs=tolerance)
    weights = load_file(folder / "model.safetensors")
    torch.testing.assert_close(weights, dict(expected.weights), atol=3 * tolerance, rtol=tolerance)


def assert_recipe_as_plain(folder, case, tolerance=2e-4):
    weights, losses, validation = plain_recipes.train(case)
    assert result(folder)["status"] == "completed", result(folder)["error"]
    for phase, wanted in losses.items():
        name = f"{phase}/loss".lstrip("/")
        assert [step for step, _ in series(folder, f"train/{name}")] == list(wanted)
        assert dict(series(folder, f"train/{name}")) == pytest.approx(wanted, abs=tolerance)
        assert result(folder)["metrics"][f"val/{name}"] == pytest.approx(validation[phase], abs=tolerance)
    torch.testing.assert_close(load_file(folder / "model.safetensors"), dict(weights), atol=tolerance, rtol=tolerance)


def assert_identical(folder, other):
    def learned(path):
        return [{k: v for k, v in line.items() if not k.endswith(("_per_s", "_mb"))} for line in lines(path)]

    assert learned(folder) == learned(other)
    assert result(folder)["metrics"] == result(other)["metrics"]
    torch.testing.assert_close(*(load_file(path / "model.safetensors") for path in (folder, other)), atol=0, rtol=0)
