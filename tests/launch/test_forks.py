import psutil
import pytest
from cases import LONG, case, lab
from harness import needs_mpi, reaches

pytestmark = pytest.mark.real_command


def servers(project):
    """The command's own children that have loaded torch."""
    children = psutil.Process(project.started[-1].pid).children()
    return [child for child in children if any("libtorch" in area.path for area in child.memory_maps())]


@pytest.mark.parametrize(("backend", "expected"), [("gloo", 1), pytest.param("mpi", 0, marks=needs_mpi)])
def test_a_server_started_on_a_wrong_guess_is_stopped(project, backend, expected):
    slow = case(LONG, task=lab("Faulty", delay=1), backend=backend)
    project.start(project.define(slow), "out=run")
    reaches(project / "run", 1)
    assert len(servers(project)) == expected


def test_variables_that_imports_set_come_before_torchs_import(project):
    check = "'torch' not in sys.modules or sys.modules['torch']._dynamo.config.disable"
    project.write("site_setup.py", f"import os, sys\nassert {check}\nos.environ['TORCH_COMPILE_DISABLE'] = '1'\n")
    assert "completed" in project.run("imports=[site_setup]", "debug=smoke", "device=cpu")


def test_env_is_set_before_torch_is_imported(project):
    project.write(
        "asking.py", "import lab, torch\ndef model():\n    assert torch._dynamo.config.disable\n    return lab.Net()\n"
    )
    project.run(project.define(case()), "model._target_=asking.model", "env.TORCH_COMPILE_DISABLE=1", "gpus=2")
