"""Times, places, levels and folders as weather and climate models write them."""

import gzip
import shutil

import numpy as np
import pytest
import xarray as xr

from runner.base.errors import InputError
from runner.domains.weather import StationData
from runner.domains.weather.clock import format_time
from runner.domains.weather.grid import Grid
from runner.domains.weather.model.labelled import LabelledField
from tests.domains.weather.written import (
    HOUR,
    LATEST,
    START,
    amounts,
    fields,
    forecast_of,
    hours_of,
    read,
    states_of,
    with_bounds,
    write_anemoi,
    write_grib,
    write_wrf,
)

VALUES, HOURS = amounts(4), np.arange(0, 24, 6)
MEAN = {"cell_methods": "area: time: mean (interval: 30 minutes)"}
MONTHS = (np.arange("2020-01", "2020-06", dtype="M8[M]") - START) // HOUR
CELLS = "south_north west_east"


def plain():
    return fields(HOURS, tas=VALUES)


def dates_of(data):
    return [format_time(time, data.series.calendar) for time in data.series.times]


def with_times(values, units, **attributes):
    return plain().assign_coords(time=("time", values, {"units": units} | attributes))


def on_levels(name, values, **attributes):
    dataset = plain().tas.expand_dims({name: len(values)}, 1) + xr.DataArray(range(len(values)), dims=name)
    return dataset.to_dataset(name="t").assign_coords({name: (name, values, attributes)})


@pytest.mark.parametrize(
    ("values", "units", "calendar", "second", "last"),
    [
        (
            20200228.5 + np.arange(4) / 4,
            "day as %Y%m%d.%f",
            "standard",
            "2020-02-28T18:00",
            "2020-02-29T06:00",
        ),
        (480.5 + np.arange(4), "months since 1960-01-01", "360", "2000-02-16T00:00", "2000-04-16T00:00"),
        (np.arange(4), "months since 1999-12-31", "standard", "2000-01-31T00:00", "2000-03-31T00:00"),
        (np.arange(4), "months since 2000-01", "", "2000-02-01T00:00", "2000-04-01T00:00"),
        (np.arange(4), "years since 1850-1-1", "365_days", "1851-01-01T00:00", "1853-01-01T00:00"),
        ([0, 0.083, 0.167, 0.25], "years since 1850-1-1", "NO_LEAP", "1850-02-01T00:00", "1850-04-01T00:00"),
        (202011.0 + np.array([0, 1, 90, 91]), "month as %Y%m.%f", "", "2020-12-01T00:00", "2021-02-01T00:00"),
        (np.arange(57, 61), "days since 2001-01-01", "366_days", "2001-02-28T00:00", "2001-03-01T00:00"),
        (
            np.float32(62091 + np.arange(4) / 24),
            "days since 1850-01-01",
            "",
            "2020-01-01T01:00",
            "2020-01-01T03:00",
        ),
    ],
)
def test_units_and_calendars(tmp_path, values, units, calendar, second, last):
    dataset = with_times(values, units, calendar=calendar)
    assert dates_of(read(dataset, "tas", folder=tmp_path, history=1, **LATEST))[1::2] == [second, last]


def test_keys_replace_units_and_calendar(tmp_path):
    with pytest.raises(InputError, match=r"units 'days since launch'.*data\.time_units.*data\.calendar"):
        read(with_times(np.arange(57, 61), "days since launch", calendar="none"), "tas", folder=tmp_path)
    keys = {"time_units": "days since 2001-01-01", "calendar": "360_day"}
    for units in ("days since launch", "hours since 1900-01-01"):
        data = read(with_times(np.arange(57, 61), units), "tas", folder=tmp_path, lead_hours=24, **keys)
        assert dates_of(data)[2] == "2001-02-30T00:00" and data.description().reader_options == keys
    grib = write_grib(tmp_path / "a.grib", [(VALUES[0], hour, {"paramId": 167}) for hour in HOURS])
    for key, value in keys.items():
        with pytest.raises(InputError, match=rf"data\.{key}=.*Unset it"):
            read(grib, "t2m", **{key: value})


def test_the_keys_of_a_model_warn_where_they_replace_valid_ones(tmp_path, caplog):
    keys = {"time_units": "hours since 2001-01-01", "calendar": "360_day"}
    read(with_times(HOURS, "hours"), "tas", folder=tmp_path, **keys, **LATEST)
    assert not caplog.text
    read(
        with_times(HOURS, "hours since 2020-1-1", calendar="noleap"), "tas", folder=tmp_path, **keys, **LATEST
    )
    assert "own 'hours since 2020-1-1'" in caplog.text and "own 'noleap'" in caplog.text


@pytest.mark.parametrize("attributes", [MEAN, {}])
def test_a_month_that_is_stamped_at_its_end(tmp_path, attributes):
    dataset = with_bounds(fields(MONTHS[1:], ts=(VALUES, attributes), ice=VALUES), MONTHS[:-1], MONTHS[1:])
    data = read(dataset, "ts", "ice", folder=tmp_path, lead_months=1)
    assert [date[:7] for date in dates_of(data)] == ["2020-01", "2020-02", "2020-03", "2020-04"]
    np.testing.assert_array_equal(states_of(data), np.stack([VALUES, VALUES], 1))
    bounds = forecast_of(data, tmp_path / "forecast.nc").valid_time_bounds.values[0, 0]
    assert bounds.astype("M8[D]").astype(str).tolist() == ["2020-05-01", "2020-06-01"]
    LabelledField.of(dataset, "ts").check_times(data.series.times, data.series.calendar, data.form)


@pytest.mark.parametrize(
    ("stamp", "names", "expected"),
    [(24, "a", 12), (0, "a", 12), (12, "a", 12), (24, "ab", 24), (24, "b", 24)],
)
def test_daily_means_and_the_instants_beside_them(tmp_path, stamp, names, expected):
    starts = 4 * HOURS
    dataset = with_bounds(fields(starts + stamp, a=(VALUES, MEAN), b=VALUES), starts, starts + 24)
    assert hours_of(read(dataset, *names, folder=tmp_path, lead_hours=24)) == (starts + expected).tolist()


def test_a_mean_joins_the_instant_at_its_end(tmp_path):
    with_bounds(fields(HOURS + 3, pr=(VALUES, MEAN)), HOURS, HOURS + 6).to_netcdf(tmp_path / "pr.nc")
    plain().to_netcdf(tmp_path / "tas.nc")
    data = read(tmp_path, "tas", "pr")
    assert hours_of(data) == [6, 12, 18]
    np.testing.assert_array_equal(states_of(data), np.stack([VALUES[1:], VALUES[:-1]], 1))


def test_wrf(tmp_path):
    u, w = np.arange(5.0) ** 2, np.arange(3.0)[:, None, None] ** 2
    variables = {"T2": (CELLS, VALUES), "HGT": (CELLS, VALUES[0]), "W": (f"bottom_top_stag {CELLS}", w)}
    variables["U"] = "bottom_top south_north west_east_stag", u
    write_wrf(tmp_path / "wrfout_d01_2020-01-01_00:00:00", HOURS, variables)
    data = read(tmp_path, "T2", atmos_vars=["U", "W"], static_vars=["HGT"])
    states = states_of(data)
    assert hours_of(data) == HOURS.tolist() and data.series.grid.lat[1, 2] == pytest.approx(41.2)
    assert data.series.variables.fields == ["T2", "U_0", "U_1", "W_0", "W_1"]
    np.testing.assert_array_equal(states[:, 0], VALUES)
    assert states[2, 1, 3].tolist() == [0.5, 2.5, 6.5, 12.5] and states[2, 3:, 0, 0].tolist() == [0.5, 2.5]
    assert states_of(read(tmp_path, "W", select={"bottom_top": 1})).max() == 2.5
    with pytest.raises(InputError, match=r"'T2' in .*nest.*moving nest"):
        read(write_wrf(tmp_path / "nest", HOURS, variables, drift=0.01), "T2")


@pytest.mark.parametrize("is_apart", [False, True])
def test_icon_has_its_cells_in_radians(tmp_path, is_apart):
    lat, lon = np.linspace(-80, 80, 16), np.linspace(-170, 170, 16)
    places = {"clat": np.deg2rad(lat), "clon": np.deg2rad(lon)}
    grid = xr.Dataset(coords={k: ("cell", v, {"units": "radian"}) for k, v in places.items()})
    output = xr.Dataset({"tas": (("time", "ncells"), VALUES.reshape(4, 16))}, {"time": plain().time})
    output = output if is_apart else output.assign_coords(grid.rename(cell="ncells").coords)
    output.assign_attrs(uuidOfHGrid="a").to_netcdf(tmp_path / "output.nc")
    if is_apart:
        with pytest.raises(InputError, match="add the grid file"):
            read(tmp_path, "tas", kind=StationData)
        grid.assign_attrs(uuidOfHGrid="b").to_netcdf(tmp_path / "grid.nc")
        with pytest.raises(InputError, match="has the grid b, but the data lies on a"):
            read(tmp_path, "tas", kind=StationData)
        grid.assign_attrs(uuidOfHGrid="a").to_netcdf(tmp_path / "grid.nc")
    data = read(tmp_path, "tas", kind=StationData)
    np.testing.assert_allclose([data.series.grid.file_lat, data.series.grid.file_lon], [lat, lon])
    np.testing.assert_array_equal(data.series.grid.unpack(states_of(data))[:, 0], output.tas)


def mapped(y, x, standard_names, units, **mapping):
    dataset = plain().assign(crs=((), 0, mapping))
    dataset.tas.attrs["grid_mapping"] = "crs"
    axes = zip(("lat", "lon"), (y, x), standard_names, strict=True)
    return dataset.assign_coords({k: (k, v, {"standard_name": name, "units": units}) for k, v, name in axes})


def rotated():
    pole = {"grid_north_pole_latitude": 39.25, "grid_north_pole_longitude": -162.0}
    axis, names = np.arange(-2.0, 2), ("grid_latitude", "grid_longitude")
    return mapped(axis, axis, names, "degrees", grid_mapping_name="rotated_latitude_longitude", **pole)


@pytest.mark.parametrize("names", [{}, {"lat": "rlat", "lon": "rlon"}])
def test_a_rotated_pole(tmp_path, names):
    data = read(dataset := rotated().rename(names), "tas", folder=tmp_path)
    (a, b), pole = np.deg2rad(np.mgrid[-2:2, -2:2]), np.deg2rad(39.25)
    lat = np.arcsin(np.sin(a) * np.sin(pole) + np.cos(a) * np.cos(b) * np.cos(pole))
    lon = np.arctan2(np.cos(a) * np.sin(b), np.sin(pole) * np.cos(a) * np.cos(b) - np.cos(pole) * np.sin(a))
    forecast = forecast_of(data, tmp_path / "forecast.nc")
    np.testing.assert_allclose(forecast.latitude, np.rad2deg(lat), atol=1e-6)
    np.testing.assert_allclose(forecast.longitude, 18 + np.rad2deg(lon), atol=1e-6)
    LabelledField.of(dataset, "tas").check_places(data.series.grid)
    with pytest.raises(InputError, match="needs its CF grid_mapping"):
        read(dataset.drop_vars("crs"), "tas", folder=tmp_path)


def test_axes_that_may_be_rotated_are_refused(tmp_path):
    dataset = rotated().assign_coords(lat=np.arange(4.0), lon=np.arange(4.0))
    with pytest.raises(InputError, match="do not say if they are rotated"):
        read(dataset, "tas", folder=tmp_path)
    dataset.lat.attrs["units"] = "degrees_north"
    assert read(dataset, "tas", folder=tmp_path).series.grid.lat.max() == 3


def test_a_projection_in_kilometres(tmp_path):
    axis, names = 100 * np.arange(4.0), ("projection_y_coordinate", "projection_x_coordinate")
    mapping = {"grid_mapping_name": "lambert_conformal_conic", "standard_parallel": [30.0, 60.0]}
    mapping |= {"longitude_of_central_meridian": -97.0, "latitude_of_projection_origin": 30.0}
    mapping |= {"false_easting": 100.0, "earth_radius": 6371e3}
    grid = read(mapped(axis, axis, names, "km", **mapping), "tas", folder=tmp_path).series.grid
    assert (grid.file_lat[0, 1], grid.file_lon[0, 1]) == pytest.approx((30, -97))
    assert grid.file_lat[1, 1] == pytest.approx(30 + np.rad2deg(100 / 6371), abs=0.01)
    with pytest.raises(InputError, match="grid mapping 'crs' cannot be used"):
        read(mapped(axis, axis, names, "km", grid_mapping_name="unheard_of"), "tas", folder=tmp_path)


def two_grids():
    lon, lat = np.meshgrid(np.arange(4.0), np.arange(4.0))
    dataset = plain().drop_vars(["lat", "lon"]).rename(lat="nj", lon="ni")
    for point, shift in (("U", 0.5), ("T", 0)):
        dataset.coords[f"{point}LAT"] = ("nj", "ni"), lat + shift, {"units": "degrees_north"}
        dataset.coords[f"{point}LON"] = ("nj", "ni"), lon + shift, {"units": "degrees_east"}
    dataset.tas.encoding["coordinates"] = "TLON TLAT"
    return dataset


def test_the_coordinates_attribute_chooses_among_grids(tmp_path):
    assert read(two_grids(), "tas", folder=tmp_path).series.grid.lat[0, 0] == 0


def round_the_globe(lon):
    return plain().isel(lon=[0, 1, 2, 3, 0]).assign_coords(lon=lon)


@pytest.mark.parametrize(
    "lon", [np.arange(5) * 90, np.arange(-2, 3) * 90, np.float32(0.1 + np.arange(5) * 90)]
)
def test_a_repeated_meridian_counts_once(tmp_path, lon):
    data = read(dataset := round_the_globe(lon), "tas", folder=tmp_path)
    grid = data.series.grid
    assert grid.shape == (4, 4) and grid.is_periodic and Grid(grid.file_lat, grid.file_lon) == grid
    np.testing.assert_array_equal(forecast_of(data, tmp_path / "forecast.nc").tas[0, 0], dataset.tas[-1])
    with pytest.raises(InputError, match="meridian 10°E appears twice"):
        Grid([0, 1], [0, 10, 10, 20])


def test_a_curvilinear_halo_has_no_area(tmp_path):
    dataset = round_the_globe(np.arange(5) * 90.0).rename(lat="y", lon="x")
    lat, lon = xr.broadcast(dataset.y, dataset.x)
    area = read(dataset.assign_coords(nav_lat=lat, nav_lon=lon), "tas", folder=tmp_path).description().area
    assert (area[:, :4] > 0).all() and not area[:, 4].any()


CAM = {"units": "hPa", "positive": "down", "standard_name": "atmosphere_hybrid_sigma_pressure_coordinate"}


@pytest.mark.parametrize(
    ("name", "values", "attributes", "units"),
    [
        ("deptht", np.float32([0.4940254, 50]), {"units": "meters", "positive": "down"}, "m"),
        ("z", [-5.0, 0], {"units": "m", "axis": "Z"}, "m"),
        ("lev", [3.6435, 992.556], CAM, "1"),
        ("level", [136, 137], {}, "1"),
        ("height", [1.0, 2], {"standard_name": "height", "long_name": "generalized_height"}, "1"),
        ("pres", [500.0, 850], {"units": "mbar"}, "hPa"),
    ],
)
def test_kinds_of_levels(tmp_path, name, values, attributes, units):
    dataset, levels = on_levels(name, values, **attributes), [float(f"{value:g}") for value in values]
    data = read(dataset, folder=tmp_path, atmos_vars=["t"], atmos_levels=levels)
    assert (list(data.form.inputs.levels), data.form.level_units) == (levels, units)
    np.testing.assert_array_equal(states_of(data), dataset.t)
    level = forecast_of(data, tmp_path / "forecast.nc").level
    assert level.units == units and (level.attrs.get("standard_name") == "air_pressure") == (units == "hPa")
    assert read(tmp_path / "forecast.nc", atmos_vars=["t"], history=1).form.level_units == units
    chosen = read(tmp_path / "data.nc", "t", select={name: float(values[1])})
    np.testing.assert_array_equal(states_of(chosen)[:, 0], VALUES + 1)
    LabelledField.of(dataset, "t").check_levels(levels, units)
    with pytest.raises(InputError, match="but the model takes levels in K"):
        LabelledField.of(dataset, "t").check_levels(levels, "K")
    with pytest.raises(InputError, match="rising"):
        LabelledField.of(dataset.isel({name: [1, 0]}), "t").check_levels(levels, units)


def test_one_height_is_the_surface_and_kinds_of_levels_do_not_mix(tmp_path):
    dataset = on_levels("height", [2.0], units="m", positive="up")
    for each in (dataset, dataset.isel(height=0)):
        assert read(each, "t", folder=tmp_path).form.inputs.fields == ["t"]
    on_levels("plev", [500, 850]).to_netcdf(tmp_path / "air.nc")
    assert read(tmp_path, atmos_vars=["t"]).form.inputs.fields == ["t_500", "t_850"]
    on_levels("depth", [5, 50], units="m").rename(t="so").to_netcdf(tmp_path / "sea.nc")
    with pytest.raises(InputError, match=r"no level at 7 m\. The files hold 5, 50 m"):
        read(tmp_path, atmos_vars=["so"], atmos_levels=[7])
    with pytest.raises(InputError, match="one kind of levels"):
        read(tmp_path, atmos_vars=["t", "so"])


def test_grib_with_a_file_for_each_hybrid_level(tmp_path):
    for level in (136, 137):
        keys = {"paramId": 130, "typeOfLevel": "hybrid", "level": level}
        write_grib(tmp_path / f"t_{level}", [(VALUES[0] + level, hour, keys) for hour in HOURS], sample="pl")
    data = read(tmp_path, atmos_vars=["t"])
    assert (data.form.inputs.fields, data.form.level_units) == (["t_136", "t_137"], "1")
    np.testing.assert_allclose(states_of(data)[0], [VALUES[0] + 136, VALUES[0] + 137])


def anemoi(path):
    on_level = {"units": "K", "mars": {"levtype": "ml"}}
    return write_anemoi(path, amounts(4, 3), {"2t": {"units": "K"}, "t_100": on_level, "t_137": on_level})


def test_anemoi_states_units_and_the_kind_of_levels(tmp_path):
    series = read(anemoi(tmp_path / "a.zarr"), "2t", atmos_vars=["t"]).series
    assert (series.units, series.level_units) == ({"2t": "K", "t": "K"}, "1")


def test_standard_names(tmp_path):
    messages = [(VALUES[0], hour, {"paramId": code}) for code in (140230, 3031, 151) for hour in HOURS]
    series = read(write_grib(tmp_path / "a.grib", messages, 1), "mwd", "wdir", "msl").series
    assert series.standard_names["msl"] == "air_pressure_at_mean_sea_level"
    assert all(series.standard_names[name].endswith("_direction") for name in ("mwd", "wdir"))
    dataset = fields(HOURS, heading=(VALUES, {"units": "Degree true"}), tas=VALUES)
    assert read(dataset, "heading", "tas", folder=tmp_path).series.standard_names == {
        "heading": "compass_direction"
    }


def scattered(folder):
    """Four times at the top of a folder, and later ones in a subfolder, without a suffix and in GRIB."""
    (folder / "2020" / "01").mkdir(parents=True)
    for name, first in (("a.nc", 0), ("2020/01/b.nc", 24), ("output", 48)):
        fields(HOURS + first, t2m=VALUES).to_netcdf(folder / name)
    write_grib(folder / "c.grib", [(VALUES[0], 72, {"paramId": 167})])
    (folder / "README").write_text("GRIB and NetCDF files.")
    return folder


def test_every_file_below_a_folder_is_read(tmp_path):
    assert hours_of(read(scattered(tmp_path), "t2m")) == list(range(0, 73, 6))
    assert hours_of(read(tmp_path / "**/*.nc", "t2m")) == list(range(0, 43, 6))
    (tmp_path / "run").mkdir()
    (tmp_path / "run" / "provenance.json").touch()
    forecast_of(read(tmp_path, "t2m"), tmp_path / "run" / "forecast.nc")
    assert hours_of(read(tmp_path, "t2m"))[-1] == 72
    (tmp_path / "run" / "provenance.json").unlink()
    with pytest.raises(InputError, match=r"forecast\.nc was written by `predict`"):
        read(tmp_path, "t2m")


@pytest.mark.parametrize(("edition", "keys"), [(2, {}), (1, {"dataType": "fc"})])
def test_every_part_of_a_grib_file_is_read(tmp_path, edition, keys):
    path = tmp_path / "a.grib"
    first = write_grib(
        path, [(VALUES[0], h, {"paramId": 167, "dataType": "an"}) for h in HOURS], 1
    ).read_bytes()
    write_grib(path, [(VALUES[0], 24 + hour, {"paramId": 167} | keys) for hour in HOURS], edition)
    path.write_bytes(first + path.read_bytes())
    assert hours_of(read(path, "t2m")) == list(range(0, 43, 6))
    assert len(hours_of(read(path, "t2m", conventions=False))) == 4


def test_tables_in_subfolders_are_read(tmp_path):
    (tmp_path / "more").mkdir()
    for day, name in enumerate(("a.csv", "more/b.csv"), 1):
        rows = "".join(f"A,2020-01-0{day}T{hour:02}:00,1,2,{hour}\n" for hour in HOURS)
        (tmp_path / name).write_text(f"station,time,lat,lon,temp\n{rows}")
    assert hours_of(read(tmp_path, "temp", kind=StationData)) == list(range(0, 43, 6))
    assert hours_of(read(tmp_path, "temp", kind=StationData, conventions=False)) == HOURS.tolist()


def test_a_file_without_a_time_is_refused(tmp_path):
    plain().isel(time=0, drop=True).to_netcdf(tmp_path / "more.nc")
    plain().to_netcdf(tmp_path / "a.nc")
    with pytest.raises(InputError, match=r"more\.nc has no time"):
        read(tmp_path, "tas")


@pytest.mark.parametrize("name", ["more.nc.gz", "more.zip"])
def test_packed_files_are_refused(tmp_path, name):
    plain().to_netcdf(tmp_path / "a.nc")
    if name.endswith("zip"):
        shutil.make_archive(tmp_path / "more", "zip", tmp_path, "a.nc")
    else:
        (tmp_path / name).write_bytes(gzip.compress((tmp_path / "a.nc").read_bytes()))
    with pytest.raises(InputError, match=rf"{name} .*Unpack it"):
        read(tmp_path, "tas")
