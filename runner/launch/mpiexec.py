"""The command that starts MPI ranks on this machine."""

import importlib.util
import os
import shutil
import sys

from runner.errors import INSTALL_MPI, Refused

# As variables, because other MPIs would refuse the options. The user's own values win.
OPEN_MPI = {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
    # One machine: shared memory only, with no search for network hardware.
    "OMPI_MCA_pml": "ob1",
    "OMPI_MCA_btl": "^tcp,openib,ofi,uct,usnic",
    "OMPI_MCA_oob_tcp_if_include": "lo",
    "OMPI_MCA_ras": "^slurm",
    "OMPI_MCA_plm_rsh_agent": "false",  # or it insists on finding ssh
    "HYDRA_LAUNCHER": "fork",
}


def find() -> str:
    """The mpiexec beside Python comes first: it belongs to the library that mpi4py will load."""
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ.get("PATH", "")])
    program = shutil.which("mpiexec", path=path)
    if program is None:
        raise Refused(f"backend=mpi needs mpiexec, which is not on PATH. {INSTALL_MPI}")
    if not importlib.util.find_spec("mpi4py"):
        raise Refused(f"backend=mpi needs mpi4py. {INSTALL_MPI}")
    return program


def command(ranks: int, program: list[str]) -> tuple[list[str], dict[str, str]]:
    """The command line and the variables to add."""
    # Unbound, or Open MPI pins each rank and all its loader workers to one core.
    line = [find(), "--bind-to", "none", "-n", str(ranks), *program]
    return line, {name: value for name, value in OPEN_MPI.items() if name not in os.environ}
