"""Where the tests find reference values and real data."""

import os
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
REFERENCE = Path(os.environ.get("RUNNER_REFERENCE", ROOT / "tests" / "reference"))


def real_data(name):
    """A file or folder of the public data. Without it the test skips, unless RUNNER_DATA is set."""
    promised = os.environ.get("RUNNER_DATA")
    path = Path(promised or ROOT.parent / "shared" / "data").resolve() / name
    if not path.exists():
        (pytest.fail if promised else pytest.skip)(f"{path} is missing (set RUNNER_DATA)")
    return path
