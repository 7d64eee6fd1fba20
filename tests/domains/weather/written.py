"""Small files as weather and climate models write them, and the means to look at what is read from them."""

import eccodes
import netCDF4
import numpy as np
import torch
import xarray as xr
import zarr

from runner.domains.weather import GridData
from runner.domains.weather.forecast_file import ForecastFile

START, HOUR = np.datetime64("2020-01-01T00", "s"), np.timedelta64(1, "h")
EVER = {"train_window": ["1800-01-01", "2200-01-01"]}
LATEST = {"purpose": "predicting", "needs_windows": False, "train_window": None}
PLACES = {"lat": np.arange(4.0)[::-1], "lon": np.arange(4.0)}


def amounts(*shape):
    """Positive numbers of about 1 on 4×4 cells, which single precision holds exactly."""
    return (np.arange(np.prod(shape) * 16) ** 2 % 61 + 32).reshape(*shape, 4, 4) / 64


def fields(hours, **variables):
    """A Dataset at `hours` after START. A variable is its values (times, 4, 4), perhaps with attributes."""
    variables = {name: each if isinstance(each, tuple) else (each,) for name, each in variables.items()}
    times = {"time": START + np.asarray(hours) * HOUR}
    return xr.Dataset({name: (("time", *PLACES), *each) for name, each in variables.items()}, times | PLACES)


def with_bounds(dataset, starts, ends):
    """Gives the times bounds, in hours after START."""
    dataset["time_bnds"] = ("time", "nv"), START + np.stack([starts, ends], 1) * HOUR
    dataset.time.attrs["bounds"] = "time_bnds"
    dataset.time.encoding |= {"units": "hours since 2020-01-01"}
    return dataset


def write_grib(path, messages, edition=2, sample="sfc"):
    """Writes messages of 4×4 cells. Each is its values, its start in hours after START, and its keys."""
    grid = {"Ni": 4, "Nj": 4, "iDirectionIncrementInDegrees": 1, "jDirectionIncrementInDegrees": 1}
    grid |= {"latitudeOfFirstGridPointInDegrees": 3, "latitudeOfLastGridPointInDegrees": 0}
    grid |= {"longitudeOfFirstGridPointInDegrees": 0, "longitudeOfLastGridPointInDegrees": 3}
    with path.open("wb") as file:
        for values, start, keys in messages:
            message, date = (
                eccodes.codes_grib_new_from_samples(f"regular_ll_{sample}_grib{edition}"),
                (START + start * HOUR).item(),
            )
            when = {"dataDate": int(f"{date:%Y%m%d}"), "dataTime": 100 * date.hour, "bitsPerValue": 24}
            for key, value in (grid | when | keys).items():
                eccodes.codes_set(message, key, value)
            eccodes.codes_set_values(message, np.ravel(values))
            eccodes.codes_write(message, file)
            eccodes.codes_release(message)
    return path


def write_rain(path, hourly, starts, ranges, edition=1):
    """Writes GRIB with the sums of the `hourly` amounts over `ranges` of hours after each of the `starts`."""
    keys = {"paramId": 228 if edition == 1 else 228228, "stepType": "accum"}
    messages = [
        (hourly[start + first : start + last].sum(0), start, keys | {"stepRange": f"{first}-{last}"})
        for start in starts
        for first, last in ranges
    ]
    return write_grib(path, messages, edition)


def write_wrf(path, hours, variables, drift=0.0, **attributes):
    """Writes WRF's output at `hours` after START. Each variable is its axes after Time, and its values."""
    rows, columns = np.mgrid[:4, :4]
    places = {
        "XLAT": 40 + rows + 0.1 * columns + drift * np.reshape(hours, (-1, 1, 1)),
        "XLONG": columns - 100.0,
    }
    with netCDF4.Dataset(path, "w", format="NETCDF3_64BIT") as file:
        file.setncatts({"SIMULATION_START_DATE": "2020-01-01_00:00:00"} | attributes)
        sizes = {"Time": None, "DateStrLen": 19, "south_north": 4, "west_east": 4, "bottom_top": 2}
        for axis, size in (
            sizes | {"south_north_stag": 5, "west_east_stag": 5, "bottom_top_stag": 3}
        ).items():
            file.createDimension(axis, size)
        text = [list(str(START + hour * HOUR).replace("T", "_")) for hour in hours]
        file.createVariable("Times", "S1", ("Time", "DateStrLen"))[:] = np.array(text, "S1")
        for name, (dims, values) in (
            {k: ("south_north west_east", v) for k, v in places.items()} | variables
        ).items():
            variable = file.createVariable(name, "f4", ("Time", *dims.split()))
            units = {"XLAT": "degree_north", "XLONG": "degree_east"}.get(name, "")
            variable.setncatts({"units": units, "coordinates": "XLONG XLAT", "MemoryOrder": "XY "})
            variable[:] = np.broadcast_to(values, (len(hours), *variable.shape[1:]))
    return path


def write_anemoi(path, values, metadata):
    """Writes a 6-hourly store of (times, variables, 4, 4). `metadata` has an entry for each variable."""
    attributes = {"variables": list(metadata), "field_shape": [4, 4], "variables_metadata": metadata}
    group = zarr.open_group(path, mode="w", zarr_format=2, attributes=attributes)
    lon, lat = np.meshgrid(PLACES["lon"], PLACES["lat"])
    arrays = {
        "data": values.reshape(len(values), -1, 1, 16),
        "dates": START + 6 * np.arange(len(values)) * HOUR,
    }
    for name, array in (arrays | {"latitudes": lat.ravel(), "longitudes": lon.ravel()}).items():
        group.create_array(name, data=array)
    return path


def read(source, *surf_vars, folder=None, kind=GridData, **options):
    """Opens a path, or a Dataset once it is saved in `folder`."""
    if folder is not None:
        (folder / "data.nc").unlink(missing_ok=True)  # An earlier series may hold it open.
        source.to_netcdf(folder / "data.nc")
        source = folder / "data.nc"
    return kind(**{"path": str(source), "surf_vars": list(surf_vars)} | EVER | options)


def hours_of(data):
    return ((data.series.times - START.astype(int)) / 3600).tolist()


def states_of(data):
    return np.array([data.series.state(time) for time in data.series.times])


def forecast_of(data, path, steps=2):
    """Returns the forecast file of a model that repeats the latest state."""
    series, form = data.series, data.form
    with netCDF4.Dataset(path, "w") as dataset:
        file = ForecastFile(dataset, series, form, False)
        file.define(series.times[-1:], steps, 1)
        for step in range(steps):
            file.write(0, step, torch.tensor(series.fields(series.times[-1], form.outputs))[None, None])
    return xr.load_dataset(path)
