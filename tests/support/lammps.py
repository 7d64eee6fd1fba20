"""Runs a real LAMMPS. RUNNER_LAMMPS is the folder with its lmp and mpiexec."""

import os
import subprocess
import sys

from tests.support.folders import ROOT
from tests.support.processes import TIMEOUT_SECONDS


def run_lammps(folder, *arguments, ranks=1):
    programs = os.environ["RUNNER_LAMMPS"]
    launcher = [f"{programs}/mpiexec", "--allow-run-as-root", "--oversubscribe", "--mca", "btl", "self,sm"]
    imports = os.pathsep.join([str(ROOT), *(path for path in sys.path if path.endswith("site-packages"))])
    paths = {"PYTHONPATH": imports, "PATH": f"{programs}:{os.environ['PATH']}"}
    done = subprocess.run(
        [*launcher, "-n", str(ranks), f"{programs}/lmp", *arguments],
        cwd=folder,
        env=os.environ | paths | {"OMPI_MCA_pml": "ob1"},
        capture_output=True,
        text=True,
        timeout=TIMEOUT_SECONDS,
    )
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-2000:]
