"""A file that is rewritten between two runs of one process, as in a notebook, gives its new values."""

import gc
import os
import shutil

import h5py
import numpy as np
import pytest
import xarray as xr

from runner.domains.pde import Fields
from tests.domains.pde.test_layouts import everything
from tests.domains.weather.test_conventions import plain
from tests.domains.weather.written import read, states_of
from tests.support.processes import exit_codes, start

ONES = np.ones((10, 5, 7))


def write_hdf5(path, value):
    with h5py.File(path, "w") as file:
        file.update({"x": ONES, "y": value * ONES})


def write_netcdf(path, value):
    axes = ("case", "i", "j")
    xr.Dataset({"coeff": (axes, ONES), "sol": (axes, value * ONES)}).to_netcdf(path)


def write_weather(path, value):
    xr.full_like(plain(), value).to_netcdf(path)


def field_reader(path):
    data = Fields(train=str(path))
    return lambda: set(np.ravel(everything(data.train)))


def weather_reader(path):
    data = read(path, "tas")
    return lambda: set(np.ravel(states_of(data)))


FORMATS = {
    "hdf5": (".h5", write_hdf5, field_reader),
    "netcdf": (".nc", write_netcdf, field_reader),
    "weather": (".nc", write_weather, weather_reader),
}


@pytest.mark.parametrize("rewrite", [shutil.copy, os.replace])
@pytest.mark.parametrize("kind", FORMATS)
def test_the_new_values_are_read_while_the_earlier_data_is_open(tmp_path, kind, rewrite):
    suffix, write, reader = FORMATS[kind]
    path, readers = tmp_path / f"data{suffix}", []
    path.touch()
    for value in (1, 2, 3):
        write(tmp_path / "new", value)
        rewrite(tmp_path / "new", path)
        os.utime(path, (value, value))  # The file clock may tick more slowly than this loop.
        readers.append(reader(path))
        assert readers[-1]() == {value}


@pytest.mark.parametrize("kind", FORMATS)
def test_a_touched_file_stays_readable_when_it_is_opened_again(tmp_path, kind):
    suffix, write, reader = FORMATS[kind]
    write(path := tmp_path / f"data{suffix}", 1)
    first = reader(path)
    assert first() == {1}
    os.utime(path, (0, 0))
    assert reader(path)() == first() == {1}


@pytest.mark.parametrize("kind", ["netcdf", "weather"])
def test_a_replaced_file_is_read_while_the_user_has_the_old_one_open(tmp_path, kind):
    _, write, reader = FORMATS[kind]
    write(path := tmp_path / "data.nc", 1)
    with xr.open_dataset(path):
        write(tmp_path / "new", 2)
        (tmp_path / "new").replace(path)
        assert reader(path)() == {2}


def read_again_and_again(path):
    first = weather_reader(path)
    for _ in range(10):
        assert first() == weather_reader(path)() == {1}
        gc.collect()


def test_several_readers_of_a_file_with_a_scalar_string_do_not_crash(tmp_path):
    xr.ones_like(plain()).assign_coords(expver="0001").to_netcdf(tmp_path / "data.nc")
    assert exit_codes([start(read_again_and_again, tmp_path / "data.nc")]) == [0]
