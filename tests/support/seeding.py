"""Seeds the global random generators by the name of each test module, fixture and test.

A test then draws the same numbers whichever tests its worker has run before. This is a plugin, since the
hooks of a `conftest.py` are not called for session fixtures.
"""

import os

from runner.base.seeds import derive_key
from runner.parallel.host_generators import seed_host_generators


def seed_by_name(name):
    seed_host_generators(derive_key(os.environ.get("RUNNER_TEST_SEED", "0"), name))


def pytest_collectstart(collector):
    seed_by_name(collector.name)


def pytest_fixture_setup(fixturedef):
    seed_by_name(fixturedef.argname)


def pytest_runtest_call(item):
    seed_by_name(item.name)
