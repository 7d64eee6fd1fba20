import gc
import logging
import os
import sys

# Before NumPy and torch start their thread pools: the models are tiny, many tests start several processes,
# and threads that spin while waiting for a busy core slow a run down tenfold.
os.environ["OMP_NUM_THREADS"] = os.environ["OPENBLAS_NUM_THREADS"] = os.environ["MKL_NUM_THREADS"] = "1"
os.environ["GLOO_SOCKET_IFNAME"] = "lo"
# Many container images set this. Each new process would then compile the whole package again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)

import pytest
from hypothesis import settings

from runner.parallel.devices import device_type
from tests.support.processes import speed_up_this_process

pytest_plugins = ["tests.support.seeding"]

sys.dont_write_bytecode = False
speed_up_this_process()
settings.register_profile("seeded", derandomize=True, max_examples=60, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and device_type("auto") == "cpu":
        pytest.skip("needs an accelerator")


@pytest.fixture(autouse=True, scope="module")
def frozen_heap():
    """Keeps the garbage collector from searching the millions of objects of the imported libraries."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def unchanged_root_logger():
    """Hydra, run in this process, would leave its level and handler to whichever tests come next."""
    root = logging.getLogger()
    level, handlers = root.level, root.handlers[:]
    yield
    root.setLevel(level)
    for handler in set(root.handlers) - set(handlers):
        root.removeHandler(handler)
