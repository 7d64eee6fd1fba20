"""The peers' environment, as `benchmarks/peers.py` makes it. RUNNER_PEERS names its Python."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.folders import ROOT
from tests.support.runs import environment


def peers_python():
    if not (python := os.environ.get("RUNNER_PEERS")):
        pytest.skip("needs the peers' environment (set RUNNER_PEERS)")
    return Path(python)


def with_peers(module, folder):
    """What `module.main(folder)` returns, in a process that can import both the peers and the runner."""
    (packages,) = peers_python().parents[1].glob("lib/python*/site-packages")
    script = (
        f"import json, pathlib, sys; sys.path += [{str(packages)!r}, {str(ROOT / 'benchmarks')!r}]; "
        f"import peer_step; peer_step.without_timm(); import {module} as side; "
        "print(json.dumps(side.main(pathlib.Path(sys.argv[1]))))"
    )
    done = subprocess.run(
        [sys.executable, "-c", script, folder], env=environment(), capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-3000:]
    return json.loads(done.stdout.splitlines()[-1])
