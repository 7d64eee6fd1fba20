"""Figures computed independently from the public files."""

import numpy as np
import pytest
import torch

from runner.domains.weather import GridData, StationData
from runner.domains.weather.data.files import Files
from runner.domains.weather.data.stored import StoredVariable
from runner.domains.weather.scores import finish_scores, sum_scores
from tests.domains.weather.harness import Setup
from tests.support.folders import real_data


def era5(**options):
    windows = {"train_window": ["2019-03-01", "2019-03-24"], "val_window": ["2019-03-25", "2019-03-31"]}
    path = str(real_data("weather/era5_t2m_uk_2019-03.nc"))
    return GridData(surf_vars=["t2m"], **{"path": path} | windows | options)


@pytest.mark.parametrize(
    ("lead", "sizes", "persistence", "climatology"),
    [
        (6, (564, 156), 2.7499, 1.8512),
        (24, (528, 120), 1.5671, 1.9008),
    ],
)
def test_era5_baselines(lead, sizes, persistence, climatology):
    data = era5(lead_hours=lead)
    setup = Setup(data, patch_size=8, variable_aggregation=False)
    scores, buffers = setup.scores(), setup.model.normaliser("")["2t"]
    assert (len(data.train), len(data.val)) == sizes
    assert [buffers.location.item(), buffers.scale.item()] == pytest.approx([280.6598, 2.2788], abs=5e-5)
    assert scores["persistence_rmse/t2m"] == pytest.approx(persistence, abs=5e-5)
    assert scores["climatology_rmse/t2m"] == pytest.approx(climatology, abs=5e-5)
    if lead == 6:
        assert scores["persistence_mae/t2m"] == pytest.approx(1.7275, abs=5e-5)
        assert scores["persistence_acc/t2m"] == pytest.approx(0.3016, abs=5e-5)


def mean_squared_errors(data):
    """Each forecast's mean squared error: of the training days' mean, and of persistence."""
    series, val = data.series, data.val
    mean = torch.tensor(np.mean([series.state(time) for time in data.train.states.times], 0, np.float64))
    states = torch.tensor(np.stack([sample.states for sample in val.read(range(len(val)))])).double()[None]
    area = torch.from_numpy(series.grid.area_weights())
    # The forecasts stand on the axis of the steps, which is not summed.
    sums = sum_scores(mean.expand_as(states[:, :, :1]), states[:, :, 2], states[:, :, 1], mean, area)
    return sums["mse"], sums["persistence_mse"]


def test_era5_mean_climatology():
    errors, persistence = mean_squared_errors(era5(lead_hours=6))
    assert errors.mean().sqrt().item() == pytest.approx(2.3259, abs=5e-5)
    assert persistence.sqrt().mean().item() == pytest.approx(2.4881, abs=5e-5)


def test_ensemble_scores():
    path, window = str(real_data("weather/era5_members_zt_2017-01.nc")), ["2017-01-01", "2017-01-02"]
    options = {
        "path": path,
        "atmos_vars": ["z"],
        "atmos_levels": [500],
        "lead_hours": 12,
        "train_window": window,
    }
    members = [GridData(**options, select={"number": number}).series for number in range(10)]
    states = torch.tensor(np.array([[series.state(time) for series in members] for time in members[0].times]))
    truth, area = states[:, :1], torch.from_numpy(members[0].grid.area_weights())
    sums = sum_scores(states[:, None, 1:], truth, truth + 1, truth + 2, area)
    scores = finish_scores({key: value.numpy() for key, value in sums.items()}, ["z"], [1], str, 9)
    expected = {"rmse/z": 10.4056, "spread/z": 14.7828, "spread_skill/z": 1.4975, "crps/z": 5.1579}
    assert {key: scores[key] for key in expected} == pytest.approx(expected, abs=5e-5)


def test_station_persistence():
    windows = {"train_window": ["2013-01-01", "2013-10-31"], "val_window": ["2013-11-01", "2013-12-31"]}
    val = StationData(path=str(real_data("weather/nyc_stations_2013.csv")), surf_vars=["temp"], **windows).val
    kelvins = np.stack([sample.states for sample in val.read(range(len(val)))], 1) / 1.8
    errors = (kelvins[2] - kelvins[1])[~np.isnan(kelvins).any(0)]
    assert (len(errors), np.sqrt(np.mean(errors**2))) == (4219, pytest.approx(3.1382, abs=5e-5))


def test_negative_scale_factors():
    path = real_data("weather/eraint_uvz.nc")
    files = Files(1, 0)
    (dataset,) = files[path]
    z = StoredVariable(dataset, path, "z", {"month": 1})
    row, column = z.grid.lat.ravel().tolist().index(45), z.grid.lon.ravel().tolist().index(0)
    assert z.read(files, 0)[z.levels.tolist().index(500), row, column] == pytest.approx(54726.157, abs=1e-3)
    assert z.grid.is_periodic and column == 0


def test_weatherbench_axis_order():
    path = real_data("weather/era5_tl31_19590102T00.nc")
    files = Files(1, 0)
    (dataset,) = files[path]
    t = StoredVariable(dataset, path, "temperature", {})
    np.testing.assert_array_equal(t.read(files, 0), dataset.temperature.values.swapaxes(1, 2)[:, ::-1])
    assert t.times.astype("datetime64[s]").tolist() == [np.datetime64("1959-01-02T00:00:00")]
    assert t.grid.shape == (32, 64) and t.levels[-1] == 1000
