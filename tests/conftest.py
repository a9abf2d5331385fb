import shutil
import subprocess
import tempfile

import pytest

pytest.register_assert_rewrite("harness")

from harness import ROOT, Project, wait_for  # noqa: E402
from sandbox import slurm  # noqa: E402


@pytest.fixture
def project(tmp_path, request):
    project = Project(tmp_path / "project", warm=not request.node.get_closest_marker("real_command"))
    yield project
    project.close()


@pytest.fixture(scope="module")
def shared_project(tmp_path_factory):
    """For a sweep that several tests look at: it imports torch once for all its runs."""
    project = Project(tmp_path_factory.mktemp("project"), warm=True)
    yield project
    project.close()


@pytest.fixture(scope="module")
def slurm_environment():
    folder, script = tempfile.mkdtemp(prefix="slurm-"), ROOT / "scripts/slurm-sandbox"
    up = subprocess.run(
        ["bash", "-c", 'eval "$("$0" up "$1")" && env -0', script, folder], capture_output=True, text=True
    )
    assert up.returncode == 0, up.stderr
    yield dict(entry.split("=", 1) for entry in up.stdout.split("\0") if entry.startswith(("PATH", "SLURM", "OMPI")))
    subprocess.run([script, "down", folder], check=True)
    shutil.rmtree(folder)


@pytest.fixture
def on_slurm(tmp_path, slurm_environment):
    """A project on a real two-node SLURM."""
    project = Project(tmp_path / "a project", slurm_environment)
    yield project
    slurm(project, "scancel", "--user=root")
    wait_for(lambda: not slurm(project, "squeue", "-h"))
    project.close()
