import copy
import json
import multiprocessing

import numpy as np
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st

from runner.base.errors import InputError
from runner.domains.weather import StationData
from runner.domains.weather.data.names import GRAVITY
from runner.domains.weather.grid import Grid
from tests.domains.weather.harness import WINDOWS, Setup, globe, grid_data, saved

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:zarr")


def assert_reads_as_globe(data, atol=1e-9):
    clean = globe()
    expected = np.concatenate([clean["2t"].values[:, None], clean.msl.values[:, None], clean.t, clean.z], 1)
    assert data.series.variables.fields == ["2t", "msl", "t_500", "t_850", "z_500", "z_850"]
    assert (len(data.train), len(data.val)) == (10, 6)
    np.testing.assert_allclose(data.train.read([3])[0].states, expected[3:6], atol=atol, rtol=0)
    np.testing.assert_allclose(data.val.read([5])[0].states, expected[17:], atol=atol, rtol=0)
    np.testing.assert_allclose(data.series.static()[0], clean.lsm, atol=atol)
    assert data.series.grid.is_close(Grid(clean.latitude, clean.longitude)) and data.series.grid.is_periodic


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_weatherbench_zarr(tmp_path, zarr_format):
    names = {
        "2t": "2m_temperature",
        "msl": "mean_sea_level_pressure",
        "t": "temperature",
        "z": "geopotential",
    }
    dataset = (
        globe()
        .rename(names | {"lsm": "land_sea_mask"})
        .sortby("latitude")
        .transpose(..., "longitude", "latitude")
    )
    dataset.to_zarr(tmp_path / "era5.zarr", zarr_format=zarr_format)
    assert_reads_as_globe(grid_data(str(tmp_path / "era5.zarr")))


def test_new_cds_layout_in_several_files(tmp_path):
    dataset = globe().rename({"time": "valid_time", "level": "pressure_level", "2t": "t2m"})
    dataset = dataset.sortby("pressure_level", ascending=False).assign_coords(number=0)
    dataset = dataset.assign_coords(longitude=(dataset.longitude + 180) % 360 - 180).sortby("longitude")
    for month, part in dataset.groupby("valid_time.month"):
        saved(part[["t2m", "msl"]], tmp_path / f"surface {9 - month}.nc")
        for level in (500, 850):
            saved(part[["t", "z"]].sel(pressure_level=[level]), tmp_path / f"air_{month}_{level}.nc")
    static = dataset.lsm.expand_dims(valid_time=dataset.valid_time[:1])
    saved(xr.Dataset({"lsm": static, "z": 2 * static}), tmp_path / "static.nc")

    assert_reads_as_globe(grid_data(str(tmp_path), max_open_files=2))
    static = grid_data(str(tmp_path / "*.nc"), static_vars=["z", "lsm"]).series.static()
    np.testing.assert_array_equal(static[1], 2 * static[0])


def test_old_cds_layout_packed_differently_in_each_file(tmp_path):
    for number, part in enumerate([globe().isel(time=slice(9)), globe().isel(time=slice(9, None))]):
        split = [
            part.drop_vars("lsm").where(part.time.dt.day != 2),
            part.drop_vars("lsm").where(part.time.dt.day == 2),
        ]
        part = xr.concat(split, xr.DataArray([1, 5], dims="expver", name="expver")).assign(lsm=part.lsm)
        packing = {"dtype": "int16", "scale_factor": [2e-4, -3e-4][number], "_FillValue": -32767}
        encoding = {name: packing | {"add_offset": float(part[name].mean())} for name in part}
        encoding["time"] = {"units": "hours since 1900-01-01", "dtype": "int32"}
        saved(part, tmp_path / f"{number}.nc", encoding=encoding, format="NETCDF3_64BIT")
    assert_reads_as_globe(grid_data(str(tmp_path)), atol=1.6e-4)


@pytest.mark.parametrize(
    ("calendar", "days"), [("noleap", "02-26 02-28 03-01 03-02"), ("360_day", "02-26 02-28 02-29 02-30")]
)
def test_cmip(tmp_path, calendar, days):
    dataset = globe().assign(z=globe().z / GRAVITY, lsm=globe().lsm * 100)
    times = xr.date_range("2400-02-26", periods=20, freq="6h", calendar=calendar, use_cftime=True)
    dataset = dataset.assign_coords(time=times, level=("level", [50000.0, 85000.0], {"units": "Pa"}))
    names = {"2t": "tas", "msl": "psl", "t": "ta", "z": "zg", "lsm": "sftlf"}
    dataset = dataset.rename(names).rename(level="plev", latitude="lat", longitude="lon").sortby("lat")
    dataset["lat_bnds"] = ("lat", "bnds"), np.zeros((5, 2))
    dates = [f"2400-{day}" for day in days.split()]
    path = saved(dataset, tmp_path / "cmip.nc")
    assert_reads_as_globe(grid_data(path, train_window=dates[:2], val_window=dates[2:]))


@pytest.mark.parametrize(
    ("units", "message"),
    [(("m", "m"), "is read in m2 s-2, but .* in m"), (("m2 s-2", "m2 s-2"), "'zg' .* is in m2 s-2 already")],
)
def test_a_conversion_that_the_units_contradict_is_refused(tmp_path, units, message):
    dataset = globe()[["z"]]
    saved(dataset.z[:8].assign_attrs(units=units[0]), tmp_path / "a.nc")
    saved(dataset.z[8:].assign_attrs(units=units[1]).rename("zg"), tmp_path / "b.nc")
    with pytest.raises(InputError, match=message):
        grid_data(str(tmp_path), surf_vars=[], atmos_vars=["z"], static_vars=[])


@pytest.mark.parametrize("scratch_gb", [0, 1e-5, 1])
def test_chunks_of_many_times_read_the_same_with_any_room_to_unpack(tmp_path, scratch_gb):
    dataset = globe().transpose("latitude", "time", ...)
    chunks = {
        name: {"zlib": True, "chunksizes": (2, 7, 1, 4)[: dataset[name].ndim]} for name in ("2t", "t", "z")
    }
    path = saved(dataset, tmp_path / "chunked.nc", encoding=chunks)
    data = grid_data(path, scratch_gb=scratch_gb, cache_mb=0)
    assert_reads_as_globe(data)
    assert_reads_as_globe(copy.deepcopy(data))


def test_axes_by_attribute_and_mapped_names(tmp_path):
    dataset = globe().rename({"latitude": "a", "longitude": "b", "time": "c", "level": "d", "2t": "air"})
    dataset.a.attrs["units"], dataset.b.attrs["standard_name"] = "degrees_north", "longitude"
    dataset.c.attrs["axis"], dataset.d.attrs["standard_name"] = "T", "air_pressure"
    path = saved(dataset.transpose("b", "d", "a", "c").sortby("c", ascending=False), tmp_path / "odd.nc")
    for label in ("air", "2t"):
        data = grid_data(path, surf_vars=["msl", label], variable_name_mapping={"air": "2t"})
        assert_reads_as_globe(data)
        assert data.series.labels["2t"] == label


def test_fill_values_absent_levels_and_scalar_series(tmp_path):
    dataset = globe()
    dataset["2t"][0, 0, 0] = 1e20
    saved(dataset.drop_vars("z"), tmp_path / "a.nc")
    saved(dataset[["z"]].sel(level=[500]), tmp_path / "b.nc")
    years = np.array(["2000-07-02", "2001-07-02"], "datetime64[ns]")
    saved(xr.Dataset({"co2": ("time", [0.0, 365.0])}, {"time": years}), tmp_path / "c.nc")
    data = grid_data(str(tmp_path), surf_vars=["2t", "co2"], rollout_steps=2)

    state = dict(zip(data.series.variables.fields, data.train.read([0])[0].states[0], strict=True))
    assert np.isnan(state["2t"]).sum() == 1 and np.isnan(state["z_850"]).all()
    np.testing.assert_allclose(state["co2"], 239)
    scores = Setup(data).scores()
    assert "rmse/z_850" not in scores and np.isfinite(list(scores.values())).all()


@pytest.mark.parametrize("fill", [-999, np.nan])
def test_a_scalar_series_is_interpolated_between_its_valid_points(tmp_path, fill):
    saved(globe(), tmp_path / "a.nc")

    def with_series(*values):
        saved(xr.Dataset({"co2": ("time", list(values))}, {"time": globe().time[::4]}), tmp_path / "b.nc")
        return grid_data(str(tmp_path), surf_vars=["2t", "co2"], valid_ranges={"co2": [0, 1000]})

    series = with_series(400.0, fill, 408, fill, fill).series
    expected = [*range(400, 409), *[408] * 4, *[np.nan] * 7]
    np.testing.assert_allclose([series.state(time)[1, 0, 0] for time in series.times], expected)
    with pytest.raises(InputError, match="'co2' has no value"):
        Setup(with_series(*[fill] * 5))


def test_curvilinear_grids_and_station_arrays(tmp_path):
    dataset = globe()[["2t"]].rename(latitude="y", longitude="x")
    lat, lon = xr.broadcast(dataset.y / 8 + dataset.x / 100, dataset.x / 20 - 8)
    dataset = dataset.assign_coords(lat=lat, lon=lon).drop_vars(["x", "y"])
    data = grid_data(saved(dataset, tmp_path / "rotated.nc"), surf_vars=["2t"], atmos_vars=[], static_vars=[])
    np.testing.assert_array_equal(np.stack(data.train.read([0])[0].states)[:, 0], dataset["2t"][:3])
    assert (np.diff(data.series.grid.lon) > 0).all()

    points = dataset.stack(station=["y", "x"], create_index=False)
    data = StationData(path=saved(points, tmp_path / "points.nc"), surf_vars=["2t"], **WINDOWS)
    np.testing.assert_array_equal(
        data.series.grid.unpack(np.stack(data.train.read([0])[0].states)[:, 0]), points["2t"][:3]
    )


@given(st.integers(-180, 359), st.integers(2, 30), st.booleans(), st.randoms(use_true_random=False))
def test_a_region_stays_in_one_piece_in_any_convention_and_order(west, width, signed, random):
    eastwards = west + 10.0 * np.arange(width)
    order = random.sample(range(width), width)
    grid = Grid([10, 20], ((eastwards + 180) % 360 - 180 if signed else eastwards % 360)[order])
    values = np.array([order, order], float)
    np.testing.assert_array_equal(grid.pack(values)[0], range(width))
    np.testing.assert_array_equal(grid.lon[0], west % 360 + eastwards - west)
    np.testing.assert_array_equal(grid.unpack(grid.pack(values)), values)
    assert not grid.is_periodic


@given(st.lists(st.tuples(st.integers(-90, 90), st.integers(-180, 180)), min_size=1, max_size=40))
def test_packing_keeps_every_station_with_its_place(places):
    lat, lon = np.array(places, float).T
    grid = Grid(lat, lon, stations=True)
    packed = grid.pack(np.stack([lat, lon % 360]))
    is_used = ~np.isnan(packed[0])
    assert is_used.sum() == len(places)
    np.testing.assert_array_equal(packed[:, is_used], [grid.lat[is_used], grid.lon[is_used]])
    np.testing.assert_array_equal(grid.unpack(packed), [lat, lon % 360])


def test_no_sample_reaches_over_a_gap_a_skip_or_its_window(tmp_path):
    path = saved(globe().drop_isel(time=3), tmp_path / "gap.nc")
    data = grid_data(path, skip_intervals=[["2001-02-28T00:00", "2001-02-28T00:00"]])
    first = data.series.times[0]
    assert ((data.train.times - first) / 21600).tolist() == [1, 5, 6, 10]
    assert ((data.val.times - first) / 21600).tolist() == [13, 14, 15, 16, 17, 18]
    assert ((data.train.states.times - first) / 21600).tolist() == [0, 1, 2, 4, 5, 6, 7, 9, 10, 11]


def test_the_fingerprint_follows_the_values_of_the_split(tmp_path, whole):
    changed = globe().sortby("latitude")
    changed["t"][-1, 0, 0, 0] += 1
    data, other = grid_data(whole), grid_data(saved(changed, tmp_path / "other.nc"), surf_vars=["msl", "2t"])
    assert data.train.fingerprint() == other.train.fingerprint()
    assert data.val.fingerprint() != other.val.fingerprint()


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_worker_reads_the_same(tmp_path, whole):
    path = saved(globe(), tmp_path / "chunked.nc", encoding={"2t": {"zlib": True, "chunksizes": (3, 5, 7)}})
    source, expected = grid_data(path, cache_mb=0).train, grid_data(whole).train.read([2])[0].states
    source.read([0])
    worker = multiprocessing.get_context("fork").Process(
        target=lambda: np.testing.assert_array_equal(source.read([2])[0].states, expected)
    )
    worker.start()
    worker.join(60)
    assert worker.exitcode == 0
    np.testing.assert_array_equal(source.read([2])[0].states, expected)


def test_given_statistics_replace_measured_ones(tmp_path, whole):
    path, names = tmp_path / "statistics.json", {"surf_vars": ["2t"], "atmos_vars": []}
    path.write_text(json.dumps({"locations": {"2t": 278, "lsm": 0}, "scales": {"2t": 21, "lsm": 1}}))
    buffers = Setup(grid_data(whole, normalisation_file=str(path), **names)).model.normaliser("")["2t"]
    assert (buffers.location.item(), buffers.scale.item()) == (278, 21)
    with pytest.raises(InputError, match="lacks 'msl'"):
        Setup(grid_data(whole, normalisation_file=str(path)))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"surf_vars": ["tp"]}, r"no 'tp'.*holds: 2t \(time, latitude, longitude\); msl"),
        ({"surf_vars": ["t"], "atmos_vars": []}, r"no 't' with a time axis and no levels"),
        ({"surf_vars": [], "atmos_vars": []}, r"Name the variables.*holds: 2t"),
        ({"surf_vars": ["2t", "t2m"]}, "are one variable"),
        ({"atmos_levels": [700]}, "no level at 700 hPa. The files hold 500, 850 hPa"),
        (
            {"lead_hours": 4},
            "data.lead_hours=4.*20 times from 2001-02-26T00:00 to 2001-03-02T18:00, every 6 h",
        ),
        (
            {"val_window": ["2002-01-01", "2002-02-01"]},
            "data.val_window.*no sample.*20 times from 2001-02-26",
        ),
        (
            {"val_window": ["2001-02-28", "2001-03-02"]},
            "training has 2001-02-28T00:00 to 2001-02-28T18:00 too",
        ),
        ({"train_window": ["2001-02-26", "2001-02-30"]}, "no such date"),
        ({"train_window": ["26/02/2001", "2001-02-28"]}, "write it as"),
        ({"select": {"member": 0}}, "no such axis"),
        ({"output_levels": [500], "rollout_steps": 2}, "the input t_850, z_850 is not predicted"),
        ({"max_memory_gb": 1e-6}, "climatology .* needs"),
    ],
)
def test_mistakes_say_what_the_file_holds(whole, options, message):
    with pytest.raises(InputError, match=message):
        Setup(grid_data(whole, **options))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda part: globe().isel(time=slice(7, None)), "2001-02-27T18:00 comes twice"),
        (lambda part: part.assign_coords(latitude=part.latitude + 1), "One source has one grid"),
        (lambda part: part.assign(msl=part.msl.assign_attrs(units="hPa")), "is in hPa, but .* in Pa"),
        (lambda part: part.convert_calendar("noleap"), "noleap calendar"),
        (lambda part: part.expand_dims(number=[0, 1]), r"values 0, 1. Choose one with \+data.select.number"),
        (lambda part: part.assign_coords(time=range(12)), "holds no dates"),
    ],
)
def test_files_that_do_not_belong_together_are_refused(tmp_path, change, message):
    dataset = globe()
    dataset.msl.attrs["units"] = "Pa"
    saved(dataset.isel(time=slice(8)), tmp_path / "a.nc")
    saved(change(dataset.isel(time=slice(8, None))), tmp_path / "b.nc")
    with pytest.raises(InputError, match=message):
        grid_data(str(tmp_path))


@pytest.mark.parametrize("layout", ["NETCDF4", "NETCDF3_64BIT"])
@pytest.mark.parametrize("share", [0, 0.9])
def test_a_truncated_file_is_refused(tmp_path, layout, share):
    path = tmp_path / "cut.nc"
    saved(globe(), path, format=layout)
    path.write_bytes(path.read_bytes()[: int(share * path.stat().st_size)])
    with pytest.raises(InputError, match=r"cut\.nc (cannot be read|is cut short)"):
        grid_data(str(path))
