"""Climatologies, areas and regions, against formulas that are worked out here."""

import numpy as np
import pytest
import xarray as xr

from runner.base.errors import InputError
from runner.domains.weather import GridData, StationData
from runner.domains.weather.areas import cell_areas
from runner.domains.weather.grid import Grid
from tests.domains.weather.harness import Setup, band_areas, globe, grid_data, saved
from tests.support.folders import real_data

SURFACE = {"surf_vars": ["2t"], "atmos_vars": [], "static_vars": []}
CELLS = ["latitude", "longitude"]


def climatology_of(dataset):
    """Noise in WeatherBench 2's layout: long names, longitude first, latitudes rising."""
    axes = {"hour": [0, 6, 12, 18], "dayofyear": np.arange(1, 367), "level": [850, 700, 500]}
    axes |= {"longitude": dataset.longitude.values, "latitude": dataset.latitude.values[::-1]}
    noise = xr.DataArray(np.random.default_rng(1).normal(size=tuple(map(len, axes.values()))), axes)
    return xr.Dataset({"temperature": 250 + noise, "2m_temperature": 280 - noise.isel(level=1, drop=True)})


def test_rmse_acc_and_crps_on_a_globe_with_both_poles_are_weatherbench_2s(tmp_path):
    dataset = globe().assign_coords(latitude=np.linspace(90, -90, 5), longitude=np.arange(7) * 360 / 7 - 10)
    climate = climatology_of(dataset)
    options = {"climatology_file": saved(climate, tmp_path / "climate.nc"), "start_hours": [0, 12]}
    options |= {"regions": ["tropics", "europe"], "surf_vars": ["2t"], "atmos_vars": ["t"]}
    setup = Setup(grid_data(saved(dataset, tmp_path / "poles.nc"), **options), num_ensemble=3)
    truth = dataset.t.sel(level=850)[15::2]
    members = np.stack(
        [
            setup.model.forecast(dataset.isel(time=[n - 1, n]), dataset.time.values[n])["t"][0, :, 1]
            for n in (14, 16, 18)
        ],
        1,
    )
    members = xr.DataArray(members, dims=("member", *truth.dims), coords=truth.coords)
    usual = climate.temperature.sel(level=850, hour=truth.time.dt.hour, dayofyear=truth.time.dt.dayofyear)
    lat, lon = truth.latitude, truth.longitude
    regions = {"": 1, "tropics/": abs(lat) <= 20, "europe/": (lat >= 35) & (lat <= 75) & (lon <= 42.5)}
    ours, theirs = members.mean("member") - usual, truth - usual
    between = abs(members - members.rename(member="other")).sum(["member", "other"]) / (2 * 3 * 2)

    def expected(inside):
        def mean(values):
            return values.weighted(band_areas(lat) * inside).mean(CELLS)

        return {
            "rmse": mean((ours - theirs) ** 2).mean() ** 0.5,
            "acc": (mean(ours * theirs) / (mean(ours**2) * mean(theirs**2)) ** 0.5).mean(),
            "crps": mean(abs(members - truth).mean("member") - between).mean(),
            "climatology_rmse": mean(theirs**2).mean() ** 0.5,
        }

    scores = setup.scores()
    for region, inside in regions.items():
        for key, value in expected(inside).items():
            assert scores[f"{region}{key}/t_850"] == pytest.approx(value.item(), abs=1e-9)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda own: own.isel(latitude=slice(4)), "Regrid it"),
        (lambda own: own.sel(level=[850]), "lacks some of the data's levels"),
        (lambda own: own.sel(hour=[0, 12]), "has no hour 18"),
        (lambda own: own[["temperature"]], "has no '2t'"),
        (lambda own: own.isel(dayofyear=0), "no axis `dayofyear`"),
    ],
)
def test_a_climatology_that_does_not_fit_is_refused(tmp_path, whole, change, message):
    path = saved(change(climatology_of(globe())), tmp_path / "climate.nc")
    with pytest.raises(InputError, match=message):
        Setup(grid_data(whole, surf_vars=["2t"], atmos_vars=["t"], climatology_file=path)).scores()


def test_cell_measures_give_the_areas_even_from_another_file(tmp_path):
    dataset = globe()[["2t"]]
    areas = (dataset["2t"].isel(time=0, drop=True) - 275).rename("areacella")
    dataset["2t"].attrs["cell_measures"] = "area: areacella"
    paths = [saved(dataset, tmp_path / "data.nc"), saved(areas, tmp_path / "areas.nc")]
    expected = (dataset["2t"].diff("time")[13:] ** 2).weighted(areas).mean() ** 0.5
    assert Setup(grid_data(paths, **SURFACE)).scores()["persistence_rmse/2t"] == pytest.approx(
        expected.item()
    )


def test_the_cells_of_a_rotated_grid_keep_their_areas():
    lat, lon = np.deg2rad(np.meshgrid(np.arange(30, -31, -1.0), np.arange(40.0), indexing="ij"))
    x, y, z = np.cos(lat) * np.cos(lon), np.cos(lat) * np.sin(lon), np.sin(lat)
    turned = Grid(np.rad2deg(np.arcsin(0.8 * x + 0.6 * z)), np.rad2deg(np.arctan2(y, 0.6 * x - 0.8 * z)))
    np.testing.assert_allclose(cell_areas(turned), np.cos(lat) * np.deg2rad(1) ** 2, rtol=0.01)


def seasons(path, days, noise=1.0):
    """A year of two harmonics, with noise. One cell is observed in summer only."""
    angles = 2 * np.pi * (days[:, None, None] + 11323) / 365.2425
    values = (
        280
        - 15 * np.cos(angles)
        + 3 * np.sin(2 * angles)
        + noise * np.random.default_rng(0).normal(size=(len(days), 4, 4))
    )
    values[np.cos(angles[:, 0, 0]) > -0.7, 0, 0] = np.nan
    axes = {"time": np.datetime64("2001-01-01", "ns") + days * np.timedelta64(1, "D")}
    fields = xr.DataArray(values, axes | {name: np.arange(4.0) for name in CELLS}, name="2t")
    windows = {"train_window": ["2001-01-01", "2002-12-31"], "val_window": ["2003-01-01", "2003-03-01"]}
    return {"path": saved(fields, path), "lead_hours": 24, **windows, **SURFACE}


def test_the_seasons_of_two_years_are_no_skill(tmp_path):
    assert (
        abs(Setup(GridData(**seasons(tmp_path / "a.nc", np.arange(800)))).scores()["persistence_acc/2t"])
        < 0.1
    )
    clean = Setup(GridData(**seasons(tmp_path / "b.nc", np.arange(800), 0)), anomalies=True)
    assert clean.scores()["climatology_rmse/2t"] < 1e-9
    batch = clean.batch([0], training=False)
    normaliser = clean.model.normaliser("")
    (stored,) = normaliser.slots.look_up([normaliser["2t"].climatology], batch.inputs.hours[:, -1])
    np.testing.assert_allclose(stored, batch.baselines[1][:, 0, 0])
    assert 280 < stored[0, -1, 0] < 300


@pytest.mark.parametrize(("days", "has_acc"), [(np.r_[:180, 730:740], False), (np.r_[:20, 730:740], True)])
def test_the_acc_is_left_out_where_the_seasons_would_count_as_skill(tmp_path, days, has_acc):
    scores = Setup(GridData(**seasons(tmp_path / "part.nc", days))).scores()
    flattered = {"acc/2t", "persistence_acc/2t", "skill_vs_climatology/2t"}
    assert flattered & scores.keys() == (flattered if has_acc else set())
    assert "climatology_rmse/2t" in scores


@pytest.mark.parametrize(
    ("days", "weighs", "harmonics"),
    [
        (np.r_[25:310], True, 1),
        (np.r_[25:310], False, 3),
        (np.r_[:335], True, 3),
        (np.r_[:670], True, 3),
        (np.r_[25:220], True, 0),
    ],
)
def test_a_few_days_of_a_month_do_not_pass_for_the_month(tmp_path, days, weighs, harmonics):
    data = GridData(**seasons(tmp_path / "a.nc", np.r_[days, 730:740]), climatology_weighs_months=weighs)
    table = Setup(data, anomalies=True).model.normaliser("")["2t"].climatology
    assert table[:, 1, 1].count_nonzero() == 2 * harmonics + 1


@pytest.mark.slow
def test_the_memory_limit_refuses_a_climatology_and_never_chooses_another(tmp_path):
    keys = seasons(tmp_path / "a.nc", np.arange(800))
    smooth = Setup(GridData(**keys)).scores()
    with pytest.raises(InputError, match="max_memory_gb"):
        Setup(GridData(**keys, max_memory_gb=2e-6))
    plain = Setup(GridData(**keys, max_memory_gb=2e-6, climatology_harmonics_gb=2e-6)).scores()
    assert plain == Setup(GridData(**keys, climatology_harmonics=0)).scores() != smooth


@pytest.mark.parametrize(("harmonics", "low", "high"), [(None, 0, 0.2), (0, 0.75, 0.85)])
def test_the_ten_day_acc_of_persistence_in_five_cities(harmonics, low, high):
    data = StationData(
        path=str(real_data("weather/daily_surface_cancities_1990-1993.nc")),
        train_window=["1990-01-01", "1991-12-31"],
        val_window=["1993-01-01", "1993-12-31"],
        **{"surf_vars": ["tas"], "lead_hours": 240, "climatology_harmonics": harmonics},
        seasonless_acc=True,
    )
    assert low < Setup(data).scores()["persistence_acc/tas"] < high
