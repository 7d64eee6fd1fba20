import pytest

from tests.domains.weather.harness import globe, saved


@pytest.fixture(scope="session")
def whole(tmp_path_factory):
    return saved(globe(), tmp_path_factory.mktemp("weather") / "whole.nc")


@pytest.fixture(scope="session")
def holed(tmp_path_factory):
    """A tenth of all values is missing, and one cell of `msl` always is."""
    dataset = globe(missing=0.1)
    dataset["msl"][:, 1, 2] = float("nan")
    return saved(dataset, tmp_path_factory.mktemp("weather") / "holed.nc")
