"""Other ways to store the same weather give the same samples."""

import functools
import http.server
import shutil
import threading

import netCDF4
import numpy as np
import pytest
import xarray as xr
import zarr

from runner.base.errors import InputError
from runner.domains.weather import GridData, StationData
from tests.domains.weather.harness import WINDOWS, Setup, globe, grid_data, saved
from tests.domains.weather.test_runs import ERA5, SMALL_MODEL, on_grid
from tests.support import runs
from tests.support.folders import real_data

SURFACE = {"surf_vars": ["2t"], "atmos_vars": [], "static_vars": []}


def assert_same_series(data, expected):
    np.testing.assert_array_equal(data.series.times, expected.series.times)
    for split in ("train", "val"):
        assert getattr(data, split).fingerprint() == getattr(expected, split).fingerprint()


def as_anemoi(path, field_shape=(5, 7), missing=()):
    dataset = globe()
    fields = {name: dataset[name].broadcast_like(dataset["2t"]) for name in ("msl", "2t", "lsm")}
    fields |= {f"{name}_{level}": dataset[name].sel(level=level) for name in "zt" for level in (850, 500)}
    lon, lat = np.meshgrid(dataset.longitude, dataset.latitude)
    attributes = {"variables": list(fields), "frequency": "6h", "field_shape": field_shape}
    group = zarr.open_group(path, mode="w", zarr_format=2, attributes=attributes | {"missing_dates": missing})
    group.create_array(
        "data", data=np.stack(list(fields.values()), 1).reshape(20, -1, 1, 35), chunks=(1, 7, 1, 35)
    )
    for name, values in {
        "dates": dataset.time.values.astype("M8[s]"),
        "latitudes": lat,
        "longitudes": lon,
    }.items():
        group.create_array(name, data=values.ravel())
    return str(path)


def test_an_anemoi_store(tmp_path, whole):
    assert_same_series(grid_data(as_anemoi(tmp_path / "whole.zarr")), grid_data(whole))
    holed = grid_data(as_anemoi(tmp_path / "holed.zarr", missing=["2001-02-26T06:00:00"]))
    assert_same_series(holed, grid_data(saved(globe().drop_isel(time=1), tmp_path / "holed.nc")))
    series = StationData(path=as_anemoi(tmp_path / "cells.zarr", [35]), surf_vars=["t_850"], **WINDOWS).series
    np.testing.assert_array_equal(
        series.grid.unpack(series.state(series.times[3]))[0], globe().t[3, 1].values.ravel()
    )


@pytest.mark.parametrize("root", [".", "globe.zarr"])
def test_a_zipped_store(tmp_path, whole, root):
    globe().to_zarr(tmp_path / "globe.zarr", zarr_format=2)
    path = shutil.make_archive(
        tmp_path / "packed.zarr", "zip", tmp_path / "globe.zarr" if root == "." else tmp_path, root
    )
    assert_same_series(grid_data(path), grid_data(whole))


def test_urls(tmp_path, whole, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    globe().to_zarr(tmp_path / "globe.zarr", zarr_format=2)
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/globe.zarr"
        try:
            assert_same_series(grid_data(url), grid_data(whole))
            runs.train(
                tmp_path / "run", *on_grid(url, **WINDOWS, **SURFACE), *SMALL_MODEL, "training.steps=1"
            )
            with pytest.raises(InputError, match=r"other\.zarr cannot be read"):
                grid_data(url.replace("globe", "other"))
        finally:
            server.shutdown()


@pytest.mark.parametrize("has_valid_time", [True, False])
def test_forecast_steps_lie_at_their_valid_times(tmp_path, whole, has_valid_time):
    field, steps = globe()["2t"], np.array([6, 12], "m8[h]").astype("m8[ns]")
    axes = {"time": field.time.values[::2] - steps[0], "step": steps}
    folded = xr.DataArray(
        field.values.reshape(10, 2, 5, 7),
        axes | dict(field[0].drop_vars("time").coords),
        ("time", "step", *field.dims[1:]),
        "2t",
    )
    folded = folded.assign_coords(valid_time=folded.time + folded.step) if has_valid_time else folded
    path = saved(folded, tmp_path / "steps.nc")
    assert_same_series(grid_data(path, **SURFACE), grid_data(whole, **SURFACE))
    late = grid_data(path, **SURFACE, select={"step": 12}, lead_hours=12).series
    assert late.times.tolist() == field.time[1::2].values.astype("M8[s]").astype(int).tolist()
    np.testing.assert_array_equal(late.state(late.times[2])[0], field[5])
    starts = [saved(folded[number], tmp_path / f"start_{number}.nc") for number in range(10)]
    assert (
        grid_data(starts, **SURFACE, select={"step": 12}, lead_hours=12).series.times.tolist()
        == late.times.tolist()
    )


@pytest.mark.parametrize(
    "attributes",
    [
        {"valid_range": np.int16([-100, 100])},
        {"valid_min": np.int16(-100), "valid_max": np.int16(100)},
        {"valid_range": np.float32([270, 290])},
    ],
)
@pytest.mark.parametrize("scale", [0.1, -0.1])
def test_values_outside_the_valid_range_are_missing(tmp_path, attributes, scale):
    path = saved(globe()[["msl"]], tmp_path / "packed.nc")
    with netCDF4.Dataset(path, "a") as file:
        variable = file.createVariable("2t", "i2", ("time", "latitude", "longitude"))
        variable[:] = [-9999, -101, -100, 0, 100, 101, 9999]
        variable.setncatts({"scale_factor": np.float32(scale), "add_offset": np.float32(280), **attributes})
    series, before = (grid_data(path, **SURFACE, cf_valid_range=heeds).series for heeds in (True, False))
    assert np.isnan(series.state(series.times[0])[0, 0]).tolist() == [True] * 2 + [False] * 3 + [True] * 2
    assert np.isfinite(before.state(series.times[0])).all()


@pytest.mark.parametrize(
    ("lead", "calendar"), [({"lead_months": 1}, "noleap"), ({"lead_hours": 732}, "standard")]
)
def test_monthly_means_give_a_sample_for_every_month(tmp_path, lead, calendar):
    months = xr.date_range("2001-01-01", periods=36, freq="MS", calendar=calendar)
    dataset = globe()[["2t"]].isel(time=[0] * 36).assign_coords(time=months) + xr.DataArray(
        np.arange(36), dims="time"
    )
    windows = {"train_window": ["2001-01-01", "2002-12-01"], "val_window": ["2003-01-01", "2003-12-01"]}
    data = grid_data(
        saved(dataset, tmp_path / "months.nc"), **SURFACE, **windows, **lead, val_rollout_steps=3
    )
    assert (len(data.train), len(data.val)) == (22, 8)
    setup = Setup(data)
    assert setup.scores()["persistence_rmse/2t/3mo"] == pytest.approx(3)
    assert setup.model.forecast(dataset.isel(time=[1, 2]), months[2], steps=2)["2t"].shape == (2, 1, 5, 7)
    with pytest.raises(InputError, match=r"give data\.lead_months=1"):
        grid_data(str(tmp_path / "months.nc"), **SURFACE, **windows)


def test_the_real_monthly_file():
    (path,) = real_data("weather").glob("o3_Amon*")
    data = GridData(
        path=str(path), atmos_vars=["o3"], lead_months=1, train_window=["1850-01-01", "1949-12-31"]
    )
    assert len(data.train) == 1200 - 2


@pytest.mark.slow
def test_grib_gives_the_weights_of_its_netcdf_copy_and_leaves_no_index(tmp_path):
    (tmp_path / "data").mkdir()
    grib = shutil.copy(real_data("weather/era5-2mt-2019-03-uk.grib"), tmp_path / "data")
    windows = {"train_window": ["2019-03-01", "2019-03-02"], "val_window": ["2019-03-31", "2019-03-31"]}
    for name, path in (("grib", grib), ("netcdf", real_data(ERA5))):
        keys = on_grid(path, **windows, surf_vars=["t2m"])
        runs.train(tmp_path / name, *keys, *SMALL_MODEL, "model.patch_size=8", "training.steps=3")
    runs.assert_same_result(tmp_path / "grib", tmp_path / "netcdf", 0)
    assert len(list((tmp_path / "data").iterdir())) == 1


def test_grib_with_steps_levels_and_a_reduced_grid(tmp_path):
    steps, reduced = (
        real_data(f"weather/{name}.grib") for name in ("multi_param_on_multi_dims", "reduced_gg")
    )
    (mixed := tmp_path / "mixed.grib").write_bytes(reduced.read_bytes() + steps.read_bytes())
    ever = {"train_window": ["1900-01-01", "2100-01-01"]}
    data = GridData(path=str(mixed), atmos_vars=["z", "t"], lead_hours=12, **ever)
    assert (len(data.train), data.form.inputs.levels) == (2, (300, 500, 850, 1000))
    cells = StationData(path=str(mixed), surf_vars=["u10"], history=1, train_window=None, needs_windows=False)
    area, lat = cells.form.grid.unpack(cells.description().area), cells.form.grid.file_lat
    assert area[lat > 30].sum() / area.sum() == pytest.approx(0.25, abs=0.01)
    mixed.write_bytes(steps.read_bytes()[:-999])
    with pytest.raises(InputError, match=r"mixed\.grib cannot be read"):
        GridData(path=str(mixed), atmos_vars=["z"], lead_hours=12, **ever)


@pytest.mark.slow
def test_the_storm_files_beat_persistence(tmp_path):
    paths = [str(real_data(f"weather/{name}storm.cdf")) for name in "TP"]
    options = {"surf_vars": ["t", "p"], "train_window": ["1996-01-05", "1996-01-16"]}
    options |= {"val_window": ["1996-01-17", "1996-01-20"]}
    with pytest.raises(InputError, match=r"data\.time_axis and data\.time_units"):
        GridData(path=paths, **options)
    options |= {"time_axis": "timestep", "time_units": "hours since reftime"}
    keys = [*on_grid("", **options), f"data.path={paths}", "training.steps=300"]
    scores = runs.train(tmp_path, *keys)["val"]
    assert min(scores["skill_vs_persistence/t"], scores["skill_vs_persistence/p"]) > 0
