"""A direction is an angle: 359° lies beside 1°."""

import numpy as np
import pytest
import torch
import xarray as xr

import runner
from runner.cli.main import main
from runner.contracts import InputError
from runner.domains.weather import ForecastLoss
from runner.domains.weather.directions import is_direction
from tests.domains.weather.harness import WINDOWS, Setup, band_areas, globe, grid_data, saved
from tests.domains.weather.test_runs import SMALL_MODEL, on_grid
from tests.support import runs

LISTED = {"surf_vars": ["2t", "dd"], "atmos_vars": [], "static_vars": []}


def northerly(turn=360, units="degree"):
    dataset = globe()[["2t"]]
    angles = ((globe().msl - 1e3) * turn / 18) % turn
    return dataset.assign(dd=angles.assign_attrs(standard_name="wind_from_direction", units=units))


@pytest.mark.parametrize(("turn", "units"), [(360, "degree"), (2 * np.pi, "radian")])
def test_errors_go_the_shorter_way_round(tmp_path, turn, units):
    dataset = northerly(turn, units)
    setup = Setup(grid_data(saved(dataset, tmp_path / "a.nc"), **LISTED), num_ensemble=3)
    scores, truth = setup.scores(), dataset.dd[14:]
    members = [
        setup.model.forecast(dataset.isel(time=[n - 1, n]), dataset.time.values[n])["dd"][0]
        for n in range(13, 19)
    ]
    assert np.min(members) >= 0 and np.max(members) <= turn
    mean = np.angle(np.exp(2j * np.pi / turn * np.array(members)).sum(1)) * turn / (2 * np.pi)
    for key, forecast in (("mae", mean), ("persistence_mae", dataset.dd.values[13:19])):
        error = abs((truth - forecast + turn / 2) % turn - turn / 2)
        assert scores[f"{key}/dd"] == pytest.approx(error.weighted(band_areas(truth.latitude)).mean().item())
    assert scores["climatology_mae/dd"] < turn / 15


def test_the_model_cannot_tell_350_degrees_from_minus_10(tmp_path):
    signed = northerly().assign(dd=lambda own: own.dd.copy(data=(own.dd + 180) % 360 - 180))
    paths = saved(northerly(), tmp_path / "a.nc"), saved(signed, tmp_path / "b.nc")
    torch.testing.assert_close(*(Setup(grid_data(path, **LISTED)).gradients([0, 1]) for path in paths))


@pytest.mark.parametrize(
    ("variable", "expected"),
    [
        (("wind_dir", "", ""), True),
        (("mwd", "unknown", "Degree true"), True),
        (("x", "sea_surface_wave_from_direction", "degree"), True),
        (("stress_in_wind_direction", "", "Pa"), False),
        (("wd", "water_depth", ""), False),
    ],
)
def test_directions_are_found_by_standard_name_or_else_by_name(variable, expected):
    assert is_direction(*variable) == expected


def test_a_code_for_a_missing_direction_is_refused(tmp_path):
    dataset = northerly()
    dataset.dd[1, 2, 3] = 999
    path = saved(dataset, tmp_path / "a.nc")
    with pytest.raises(InputError, match=r"'dd' is 999 at 2001-02-26T06:00.*valid_ranges=\{dd:\[0,360\]"):
        Setup(grid_data(path, **LISTED))
    assert (
        Setup(grid_data(path, **LISTED, valid_ranges={"dd": [0, 360]}))
        .batch([0])
        .inputs.history.isnan()
        .sum()
        == 2
    )


def test_a_model_of_radians_refuses_a_direction_without_units(tmp_path):
    radians = northerly(2 * np.pi, "radian")
    model = Setup(grid_data(saved(radians, tmp_path / "a.nc"), **LISTED)).model
    data = grid_data(saved(radians.drop_attrs(), tmp_path / "b.nc"), **LISTED, directions=["dd"])
    with pytest.raises(InputError, match="takes 'dd' in radians"):
        data.task(ForecastLoss(), {"": data}).adopt(model, None)


def test_a_directions_weight_goes_to_both_components(tmp_path):
    data = grid_data(saved(northerly(), tmp_path / "a.nc"), **LISTED)
    both = Setup(data, {"surf_var_weights": {"dd_sin": 5, "dd_cos": 5}}).scores()["loss"]
    assert Setup(data, {"surf_var_weights": {"dd": 5}}).scores()["loss"] == both


def test_a_model_file_writes_the_angle_even_if_new_files_do_not_mark_it(tmp_path):
    keys = on_grid(saved(northerly(), tmp_path / "a.nc"), **WINDOWS, **LISTED)
    runs.train(tmp_path / "run", *keys, *SMALL_MODEL, "training.steps=1")
    latest, file = northerly().isel(time=[3, 4]).drop_attrs(), tmp_path / "run/model.safetensors"
    path = saved(latest, tmp_path / "latest.nc")
    assert not main(["predict", str(file), f"data.path={path}", "steps=2", f"output={tmp_path / 'out'}"])
    written = xr.load_dataset(tmp_path / "out/predictions.nc")
    assert set(written) == {"2t", "dd"}
    expected = runner.load(file).forecast(latest, latest.time.values[1], steps=2)["dd"]
    np.testing.assert_allclose(written.dd[0], expected[:, 0], rtol=1e-5)
