"""The package as users install it."""

import os
import subprocess
import sys

import pytest
from harness import ROOT, importable, needs, result

pytestmark = pytest.mark.real_command


@needs("a git checkout and build", (ROOT / ".git").exists() and importable("build"))
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_it_runs_from_any_folder_once_installed(project, tmp_path, source):
    if source == "wheel":
        subprocess.run([sys.executable, "-m", "build", "--outdir", tmp_path, ROOT], check=True, capture_output=True)
    package = next(tmp_path.glob("*.whl")) if source == "wheel" else f"git+{ROOT.as_uri()}"
    target = tmp_path / "site-packages"
    subprocess.run([sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", target, package], check=True)
    # -S leaves out the hooks of an editable install, so that nothing can come from the checkout.
    libraries = [entry for entry in sys.path if entry.endswith("-packages")]
    project.environment["PYTHONPATH"] = os.pathsep.join([str(target), *libraries])
    python = [sys.executable, "-S"]
    assert str(target) in project.run("-c", "import runner; print(runner.__file__)", command=python)
    project.run(
        "-m", "runner", "-m", "strategy=ddp", "gpus=4", "device=cpu", "train.epochs=10", "out=sweep", command=python
    )
    assert result(project / "sweep/0")["metrics"]["val/accuracy"] >= 0.95
    assert "Commands" in project.run("-m", "runner", "--help", command=python)
