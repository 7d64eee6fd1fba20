"""An exported model forecasts from new files that follow the conventions of its training files."""

import numpy as np
import pytest
import xarray as xr

import runner
from runner.base.errors import InputError
from runner.cli.main import main
from tests.domains.weather.test_accumulations import RAIN, SUM, TOTAL, era5_land
from tests.domains.weather.test_conventions import CAM, CELLS, rotated
from tests.domains.weather.test_runs import SMALL_MODEL, on_grid
from tests.domains.weather.written import HOUR, START, fields, with_bounds, write_wrf
from tests.support import runs

WINDOWS = {"train_window": ["2020-01-01", "2020-01-02"], "val_window": ["2020-01-03", "2020-01-03"]}
TRAINING, NEW = np.arange(6, 73, 6), np.array([78, 84, 90])


def exported(folder, path, **options):
    runs.train(folder / "run", *on_grid(path, **WINDOWS, **options), *SMALL_MODEL, "training.steps=1")
    assert not main(["export", str(folder / "run"), f"output={folder / 'model.safetensors'}"])
    return folder / "model.safetensors"


def assert_forecast(model, path, sums):
    """Returns the forecast from the file, which must equal that from the arrays `sums`."""
    assert not main(["predict", str(model), f"data.path={path}", f"output={path.parent / 'out'}"])
    written = xr.load_dataset(path.parent / "out" / "predictions.nc")
    assert written.time.values == START + NEW[-1] * HOUR
    for name, values in runner.load(model).forecast(sums, written.time.values[0]).items():
        np.testing.assert_allclose(written[name].values.ravel(), values.ravel(), atol=1e-4)
    return written


def step_sums():
    return np.diff(TOTAL[NEW], axis=0)


def test_a_rule_that_the_values_showed_on_a_rotated_pole(tmp_path):
    def write(name, hours):
        like = rotated()
        dataset = era5_land(hours).assign_coords(lat=like.lat, lon=like.lon).assign(crs=like.crs)
        dataset.to_netcdf(tmp_path / name)
        return tmp_path / name

    model = exported(tmp_path, write("old.nc", TRAINING), surf_vars=["tp"])
    written = assert_forecast(model, write("new.nc", NEW), {"tp": step_sums()})
    assert written.tp.cell_methods == "lead_time: sum" and written.latitude[2, 2] == pytest.approx(50.75)

    def forecast(dataset):
        return runner.load(model).forecast(dataset.drop_vars(["lat", "lon"]), START + NEW[-1] * HOUR)

    ends = NEW[1:]
    forecast(with_bounds(fields(ends, tp=(step_sums(), SUM | {"units": "m"})), ends - 6, ends))
    forecast(fields(ends, tp=step_sums()))
    hourly = with_bounds(fields(ends, tp=(RAIN[:2], SUM | {"units": "m"})), ends - 1, ends)
    for wrong in (era5_land(ends), hourly):
        with pytest.raises(InputError, match="the sum over each step"):
            forecast(wrong)


def test_wrf(tmp_path):
    def write(name, hours):
        u = "bottom_top south_north west_east_stag", hours[:, None, None, None] + np.arange(5.0)
        return write_wrf(tmp_path / name, hours, {"RAINNC": (CELLS, TOTAL[hours]), "U": u})

    model = exported(tmp_path, write("old", TRAINING), surf_vars=["RAINNC"], atmos_vars=["U"])
    u = np.broadcast_to(NEW[1:, None, None, None] + np.arange(0.5, 4), (2, 2, 4, 4))
    assert_forecast(model, write("new", NEW), {"RAINNC": step_sums(), "U": u})


def test_model_levels_and_a_repeated_meridian(tmp_path):
    def globe(hours):
        dataset = fields(hours, t=RAIN[hours]).isel(lon=[0, 1, 2, 3, 0]).expand_dims(lev=2, axis=1)
        return dataset.assign_coords(lon=np.arange(5) * 90.0, lev=("lev", [3.643466, 992.556], CAM))

    for name, hours in (("old.nc", TRAINING), ("new.nc", NEW)):
        globe(hours).to_netcdf(tmp_path / name)
    model = exported(tmp_path, tmp_path / "old.nc", atmos_vars=["t"])
    written = assert_forecast(model, tmp_path / "new.nc", globe(NEW[1:]))
    assert written.level.units == "1" and written.sizes["lon"] == 5


def test_corrected_time_units_apply_only_to_files_with_the_same_fault(tmp_path, capfd):
    def write(name, hours, units):
        dataset = fields(hours, tas=(TOTAL[hours], {})).assign_coords(time=("time", hours, {"units": units}))
        dataset.to_netcdf(tmp_path / name)
        return tmp_path / name

    wrong, right = "hours since 1900-01-01", "hours since 2020-01-01"
    model = exported(tmp_path, write("old.nc", TRAINING, wrong), surf_vars=["tas"], time_units=right)
    assert_forecast(model, write("alike.nc", NEW, wrong), {"tas": TOTAL[NEW[1:]]})
    other = write("other.nc", NEW, "hours since 2021-06-01")
    for source in (model, tmp_path / "run"):
        command = ["predict", str(source), f"data.path={other}", f"output={tmp_path / 'from' / source.stem}"]
        assert main(command) == 2
        assert "these files state 'hours since 2021-06-01'" in capfd.readouterr().err
        assert not main([*command, "data.time_units=null"])
