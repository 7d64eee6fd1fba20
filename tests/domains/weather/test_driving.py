"""What a forecast is given beside its states: computed forcings, and the boundary of a region."""

import numpy as np
import pytest
import torch
import xarray as xr

import runner
from runner.cli.main import main
from runner.contracts import InputError
from runner.domains.weather.clock import GREGORIAN, model_hours
from runner.domains.weather.model.forcings import computed_forcings
from tests.domains.weather.harness import WINDOWS, Setup, globe, grid_data, saved
from tests.domains.weather.test_runs import SMALL_MODEL, on_grid
from tests.support import runs
from tests.support.devices import ON_DEVICE

ALL = ["solar_zenith", "day_of_year", "local_time"]
SURFACE = {"surf_vars": ["2t"], "atmos_vars": [], "static_vars": []}
RING = np.pad(np.zeros((3, 5), bool), 1, constant_values=True)


def region():
    return globe().assign_coords(latitude=np.arange(54.0, 49, -1), longitude=np.arange(-3.0, 4))


@pytest.fixture(scope="module")
def regional(tmp_path_factory):
    return saved(region(), tmp_path_factory.mktemp("driving") / "region.nc")


@pytest.mark.parametrize(
    ("time", "declination", "noon_longitude"),
    [
        ("2021-06-21T12:00", 23.44, 0.47),
        ("2021-11-03T06:00", -15.14, 85.89),
        ("1985-02-11T18:00", -13.9, -86.44),
    ],
)
def test_the_sun_stands_where_the_almanac_has_it(whole, time, declination, noon_longitude):
    form = grid_data(whole, computed_forcings=ALL).form
    hours = model_hours(np.array([time], "datetime64[s]").astype(int), GREGORIAN)
    fields = dict(
        zip(form.computed, computed_forcings(torch.from_numpy(hours), form)[0].numpy(), strict=True)
    )
    lat, lon, declination = np.deg2rad(form.grid.lat), np.deg2rad(form.grid.lon), np.deg2rad(declination)
    turned = np.cos(lon - np.deg2rad(noon_longitude))
    expected = np.sin(lat) * np.sin(declination) + np.cos(lat) * np.cos(declination) * turned
    np.testing.assert_allclose(fields["cos_solar_zenith"], expected, atol=2e-3)

    date = np.datetime64(time).item()
    day = 2 * np.pi * (date.timetuple().tm_yday - 1 + date.hour / 24) / 365.25
    local = np.broadcast_to(2 * np.pi * date.hour / 24 + lon, form.grid.shape)
    for name, function in (("sin", np.sin), ("cos", np.cos)):
        np.testing.assert_allclose(fields[f"{name}_day_of_year"], function(day), atol=0.02)
        np.testing.assert_allclose(fields[f"{name}_local_time"], function(local), atol=1e-9)


def test_a_driven_roll_out_is_its_single_steps_and_reads_only_the_ring(regional):
    setup = Setup(grid_data(regional, boundary_cells=1, computed_forcings=ALL), anomalies=True, residual=True)
    model, truth, states = setup.model, region(), region()
    future = truth.isel(time=[2, 3, 4])
    at_once = model.forecast(truth.isel(time=[0, 1]), truth.time.values[1], steps=3, boundary=future)
    np.testing.assert_allclose(at_once["t"][:, 0][..., RING], future.t.values[..., RING])
    for step in range(3):
        only_ring = future.isel(time=[step]).where(xr.DataArray(RING, dims=["latitude", "longitude"]), 0)
        one = model.forecast(
            states.isel(time=[step, step + 1]), truth.time.values[step + 1], boundary=only_ring
        )
        for name, values in one.items():
            np.testing.assert_allclose(values[0], at_once[name][step])
            states[name][step + 2] = values[0, 0]
    moved = model.forecast(truth.isel(time=[0, 1]), truth.time.values[1], steps=3, boundary=future + 1)
    assert (moved["2t"][0, 0] != at_once["2t"][0, 0]).all()
    with pytest.raises(InputError, match="boundary"):
        model.forecast(truth.isel(time=[0, 1]), truth.time.values[1])
    with pytest.raises(InputError, match="no value on the ring"):
        model.forecast(truth.isel(time=[0, 1]), truth.time.values[1], steps=3, boundary=future * np.nan)


def test_predict_reads_each_boundary_once(tmp_path, regional, monkeypatch):
    data = grid_data(regional, **SURFACE, boundary_cells=1, val_window=["2001-03-01", "2001-03-01T12:00"])
    setup, read, times = Setup(data), data.boundary.at, []
    monkeypatch.setattr(data.boundary, "at", lambda time: times.append(time) or read(time))
    with torch.no_grad():
        setup.task.write_predictions(setup.model.eval(), lambda batch: batch, "", tmp_path / "out", 3)
    assert times == data.series.times[14:17].tolist()


def test_the_ring_is_neither_trained_nor_scored(regional):
    setup = Setup(grid_data(regional, **SURFACE, boundary_cells=1))
    assert setup.task.counts(setup.batch([0])) == {"2t": 15}
    inner = region()["2t"][:, 1:-1, 1:-1]
    squares = (inner.diff("time")[13:] ** 2).weighted(np.cos(np.deg2rad(inner.latitude))).mean()
    assert setup.scores()["persistence_rmse/2t"] == pytest.approx(squares.item() ** 0.5)


def driver(lat=(58, 48), units="K"):
    """A coarser model on a wider region, with the latitudes rising and other names."""
    axes = {"time": region().time.values, "lat": np.linspace(*lat, 4)[::-1], "lon": np.arange(-6.5, 7, 2.5)}
    return xr.DataArray(280 + np.random.default_rng(2).normal(size=(20, 4, 6)), axes, attrs={"units": units})


def test_a_driving_file_on_another_grid_is_interpolated(tmp_path, regional):
    path = saved(driver().rename("tas"), tmp_path / "driver.nc")
    data = grid_data(regional, **SURFACE, boundary_cells=1, boundary_path=path)
    expected = driver().interp(lat=region().latitude, lon=region().longitude)[2].values
    given = Setup(data).batch([0]).inputs.boundary[0, 0, 0]
    np.testing.assert_allclose(given, np.where(RING, expected, np.nan), rtol=1e-6)


@pytest.mark.parametrize(
    ("field", "message"),
    [
        (driver(lat=(53, 48)), "do not cover"),
        (driver(units="degC"), "is in degC, but in K"),
        (driver().where(False), "has no value on the ring"),
        (driver()[:12], "the targets' times in data.boundary_path"),
    ],
)
def test_a_driving_file_that_does_not_fit_is_refused(tmp_path, field, message):
    own = saved(region()["2t"].assign_attrs(units="K"), tmp_path / "own.nc")
    with pytest.raises(InputError, match=message):
        grid_data(
            own, **SURFACE, boundary_cells=1, boundary_path=saved(field.rename("2t"), tmp_path / "a.nc")
        )


def driven(path):
    keys = on_grid(path, **WINDOWS, **SURFACE, boundary_cells=1, computed_forcings=ALL, rollout_steps=2)
    return [*keys, *SMALL_MODEL, "model.num_ensemble=2", "training.steps=2"]


def test_a_model_file_forecasts_from_two_states_and_a_driving_file(tmp_path, regional, capfd):
    runs.train(tmp_path / "run", *driven(regional))
    latest, future = region().isel(time=[14, 15]), region().isel(time=[16, 17, 18])
    command = ["predict", str(tmp_path / "run/model.safetensors"), "steps=3", f"output={tmp_path / 'out'}"]
    command.append(f"data.path={saved(latest, tmp_path / 'latest.nc')}")
    assert main(command) == 2
    assert "Give it in data.boundary_path" in capfd.readouterr().err
    assert not main([*command, f"data.boundary_path={saved(future, tmp_path / 'future.nc')}"])
    expected = runner.load(tmp_path / "run").forecast(latest, latest.time.values[1], steps=3, boundary=future)
    np.testing.assert_allclose(
        xr.load_dataset(tmp_path / "out/predictions.nc")["2t"][0], expected["2t"], 1e-6
    )


@pytest.mark.gpu
def test_a_driven_ensemble_on_the_device_follows_the_cpu(tmp_path, regional):
    keys = [*driven(regional), "training.precision=fp64"]
    runs.train(tmp_path / "cpu", *keys)
    runs.train(tmp_path / "device", *keys, ON_DEVICE)
    runs.assert_same_result(tmp_path / "device", tmp_path / "cpu", 1e-7)
