"""NetCDF gives physical values, and the names of its dimensions settle the axes."""

import h5py
import netCDF4
import numpy as np
import pytest
import xarray

from runner.base.errors import InputError
from runner.domains.pde import Fields, Trajectories
from tests.domains.pde.test_layouts import everything

X, Y = np.random.default_rng(0).random((2, 10, 5, 7))
GRID = ("case", "i", "j")


def write(path, encoding=None, format=None, **variables):
    xarray.Dataset(variables).to_netcdf(path, encoding=encoding, format=format)
    return str(path)


@pytest.mark.parametrize(
    ("name", "format"), [("a.nc", "NETCDF4"), ("a.nc", "NETCDF3_64BIT"), ("a.h5", "NETCDF4")]
)
def test_packed_values_are_unpacked_and_fill_values_are_missing(tmp_path, name, format):
    solution = np.where(X > 0.9, np.nan, 300 + Y)
    packing = {"dtype": "int16", "scale_factor": 0.001, "add_offset": 300.0, "_FillValue": -32767}
    path = write(tmp_path / name, {"sol": packing}, format, coeff=(GRID, X), sol=(GRID, solution))
    np.testing.assert_allclose(everything(Fields(train=path).train)[..., 0], solution[:9], atol=6e-4)


def test_unwritten_cells_and_those_outside_the_valid_range_are_missing(tmp_path):
    with netCDF4.Dataset(tmp_path / "a.nc", "w") as file:
        for name, size in zip(GRID, X.shape, strict=True):
            file.createDimension(name, size)
        file.createVariable("coeff", "f8", GRID)[:] = X
        file["coeff"].valid_range = [0.0, 0.9]
        file.createVariable("sol", "f4", GRID)[:, :4] = Y[:, :4]
    (sample,) = Fields(train=str(tmp_path / "a.nc"), fill_values=[]).train.read([0])
    np.testing.assert_array_equal(np.isnan(sample.x[..., 0]), X[0] > 0.9)
    assert np.isnan(sample.y[4]).all() and not np.isnan(sample.y[:4]).any()


def test_plain_hdf5_with_a_fill_value_is_masked_too(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.update({"x": X, "y": np.where(X > 0.9, -999, Y)})
        file["y"].attrs["_FillValue"] = -999.0
    found = everything(Fields(train=str(tmp_path / "a.h5")).val)
    np.testing.assert_array_equal(found[..., 0], np.where(X > 0.9, np.nan, Y)[9:])


def test_arrays_are_aligned_by_their_dimensions_and_coordinates_are_no_fields(tmp_path):
    square = {"coeff": (("n", "x", "y"), X[..., :5]), "sol": (("y", "n", "x"), Y[..., :5].transpose(2, 0, 1))}
    path = write(tmp_path / "a.nc", **square, x=np.arange(5.0), y=2 * np.arange(5.0))
    (sample,) = Fields(train=path, axes={"coeff": "nxy"}).val.read([0])
    np.testing.assert_array_equal(sample.y[..., 0], Y[9, :, :5])
    assert sample.ticks["y"].tolist() == [0, 2, 4, 6, 8]


def test_a_file_for_each_sample(tmp_path):
    for number in range(3):
        write(tmp_path / f"case_{number}.nc", coeff=(("y", "x"), X[number]), sol=(("y", "x"), Y[number]))
    np.testing.assert_array_equal(everything(Fields(train=str(tmp_path)).train)[..., 0], Y[:2])
    write(tmp_path / "case_3.nc", coeff=(("x", "y"), X[3]), sol=(("x", "y"), Y[3]))
    with pytest.raises(InputError, match=r"case_3\.nc has its grid along x, y, but .* along y, x"):
        Fields(train=str(tmp_path))


def test_a_reversed_axis_is_refused(tmp_path):
    paths = [
        write(tmp_path / f"{sign}.nc", coeff=(GRID, X), sol=(GRID, Y), i=sign * np.arange(5))
        for sign in (1, -1)
    ]
    with pytest.raises(InputError, match=r"along -i, j, but .* along i, j"):
        Fields(train=paths[0], val=paths[1])


def test_time_is_found_by_its_units_and_steps_are_compared_in_seconds(tmp_path):
    def series(name, units, step):
        times = ("valid", step * np.arange(10), {"units": f"{units} since 2000-01-01"})
        return write(tmp_path / name, h=(("valid", "lat", "lon"), Y), valid=times)

    data = Trajectories(train=series("a.nc", "hours", 6), val=series("b.nc", "days", 0.25))
    assert (data.val.form.grid, data.val.form.time_step) == ((5, 7), 21600)
    np.testing.assert_array_equal(everything(data.val)[0, ..., 0], Y)
    with pytest.raises(InputError, match="time step of 518400"):
        Trajectories(train=str(tmp_path / "a.nc"), val=series("c.nc", "days", 6))


@pytest.mark.parametrize("format", ["NETCDF4", "NETCDF3_64BIT"])
def test_a_file_cut_short_is_named(tmp_path, format):
    write(path := tmp_path / "short.nc", None, format, coeff=(GRID, X), sol=(GRID, Y))
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 3 // 4])
    with pytest.raises(InputError, match=r"short\.nc"):
        Fields(train=str(path))


@pytest.mark.parametrize(
    "dimensions", [("eta_rho", "xi_rho"), ("yh", "xq"), ("south_north", "west_east"), ("rlat", "rlon")]
)
def test_the_rows_of_a_solvers_grid_are_no_samples(tmp_path, dimensions):
    path = write(tmp_path / "a.nc", coeff=(dimensions, X[0]), sol=(dimensions, Y[0]))
    np.testing.assert_array_equal(everything(Fields(train=path).train)[..., 0], Y[:1])


def test_shapes_do_not_overrule_the_names_of_dimensions(tmp_path):
    two = ("case", "member", "x")
    path = write(tmp_path / "a.nc", coeff=(two, X), sol=(two, Y))
    with pytest.raises(InputError, match=r"member of .* holds samples"):
        Fields(train=path)
    assert Fields(train=path, axes="nxy").train.form.grid == (5, 7)
    path = write(tmp_path / "b.nc", h=(("time", "y", "x"), Y), wind=(("wind_time", "y", "x"), X[:4]))
    with pytest.raises(InputError, match="wind_time of 'wind' holds time, but it would be read as channels"):
        Trajectories(train=path, target_key="h", input_key="wind")


def test_times_are_found_along_their_dimension_and_a_temperature_is_none(tmp_path):
    temperature = (("Time", "y", "x"), Y[:7])
    assert (
        Trajectories(train=write(tmp_path / "a.nc", t=temperature, note="text")).train.form.time_step is None
    )
    path = write(tmp_path / "b.nc", t=temperature, XTIME=("Time", np.arange(7), {"units": "hr since 2000"}))
    assert Trajectories(train=path, target_key="t").train.form.time_step == 3600


def test_the_times_of_dedalus_are_read_and_a_groups_scale_factor_packs_nothing(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.update({"tasks/u": Y, "scales/sim_time": np.arange(10) / 4})
        file["scales"].attrs["scale_factor"] = 0.5
    train = Trajectories(train=str(tmp_path / "a.h5"), target_key="u", axes="txy").train
    assert train.form.time_step == 0.25
    assert not train.records[0].layout.file.dimensions
