"""Forecasts from the latest states, forcings, bounds, and what training may ask for."""

import json
import re

import numpy as np
import pandas as pd
import pytest
import torch
import xarray as xr

import runner
from runner.cli.main import main
from runner.contracts import Draw, InputError
from runner.domains.weather import ForecastLoss
from runner.testing import check
from tests.domains.weather.harness import (
    SMALL,
    VARIABLES,
    WINDOWS,
    Setup,
    band_areas,
    globe,
    grid_data,
    measure,
    saved,
)
from tests.domains.weather.test_runs import ENSEMBLE, SMALL_MODEL, data_keys, on_grid
from tests.support import runs
from tests.support.devices import ON_DEVICE

FORCED = {"input_only": ["msl"], "rollout_steps": 3, "bounds": {"2t": [279.5, None]}}
LEGACY = [*ENSEMBLE, "model.use_legacy_tails=true"]


def forced(path, **options):
    keys = on_grid(path, **WINDOWS, **VARIABLES, input_only=["msl"], rollout_steps=3, **options)
    return [*keys, "+data.bounds={2t:[279.5,null]}", *SMALL_MODEL, "training.steps=4"]


def tomorrow(dataset):
    return dataset.assign_coords(time=dataset.time + np.timedelta64(9000, "D"))


@pytest.fixture(scope="module")
def run(tmp_path_factory, whole):
    folder = tmp_path_factory.mktemp("forecasts")
    keys = [
        *on_grid(whole, **WINDOWS, **VARIABLES, output_only=["z"], val_rollout_steps=2),
        *SMALL_MODEL,
        *ENSEMBLE,
    ]
    runs.train(
        folder / "run", *keys, "training.steps=2", "logging.plots=true", "best.keep=1", "best.score=loss"
    )
    runs.cli("export", "run", "output=model.safetensors", cwd=folder)
    return folder


@pytest.mark.slow
@pytest.mark.parametrize(
    ("source", "latest"),
    [
        ("run", globe().isel(time=[-2, -1])),
        ("run", tomorrow(globe().drop_vars("z"))),
        ("model.safetensors", tomorrow(globe().drop_vars("z"))),
    ],
)
def test_one_command_forecasts_from_the_latest_states(tmp_path, run, source, latest):
    path = saved(latest, tmp_path / "latest.nc")
    done = runs.cli("predict", run / source, f"data.path={path}", "steps=4", "output=out", cwd=tmp_path)
    start = pd.Timestamp(latest.time.values[-1])
    assert f"Forecasting from {start:%Y-%m-%d %H:%M} UTC, +6 h to +24 h." in done.stdout
    assert "val: the latest states" in done.stdout and "far outside" not in done.stdout
    written = xr.load_dataset(tmp_path / "out/predictions.nc")
    assert written.time.values == latest.time.values[-1] and written.lead_time.dtype.kind == "m"
    assert (written.time + written.lead_time == written.valid_time).all()
    model = runner.load(run / "model.safetensors")
    for name, values in model.forecast(latest.isel(time=[-2, -1]), latest.time.values[-1], steps=4).items():
        np.testing.assert_allclose(written[name][0], values, rtol=1e-6)


def test_a_moved_archive_still_gives_the_validation_days_also_in_weatherbench_2s_layout(tmp_path, run):
    path = saved(globe(), tmp_path / "moved.nc")
    runs.cli(
        "predict",
        run / "run",
        f"data.path={path}",
        "data.forecast_layout=weatherbench2",
        "output=.",
        cwd=tmp_path,
    )
    field = xr.load_dataset(tmp_path / "predictions.nc")["2m_temperature"]
    assert field.dims[:3] == ("time", "prediction_timedelta", "number") and len(field) == 5
    assert field.prediction_timedelta == np.timedelta64(6, "h")
    runs.cli("predict", run / "run", "data.val_window=null", "output=.", cwd=tmp_path)
    assert xr.load_dataset(tmp_path / "predictions.nc").time.values == globe().time.values[-1]


def test_a_model_file_is_scored_without_its_training_data(tmp_path, run):
    path = saved(globe().isel(time=slice(12, None)), tmp_path / "val.nc")
    keys = [f"data.path={path}", "data.val_window=[2001-03-01,2001-03-02]", "data.val_rollout_steps=2"]
    done = runs.cli("evaluate", run / "model.safetensors", *keys, cwd=tmp_path)
    scores = json.loads(done.stdout[done.stdout.index("{") :])
    for key in ("rmse/2t", "crps/z_500/12h", "persistence_rmse/msl", "normalised_rmse", "acc/2t"):
        assert scores[key] == pytest.approx(runs.summary(run / "run")["val"][key], rel=1e-4, abs=1e-5)


@pytest.mark.parametrize(
    ("latest", "message"),
    [
        (globe().isel(time=[-3, -1]), "needs 2 states 6 h apart"),
        (globe().isel(time=[-2, -1], level=[0]), "but the model's are 2t, msl, t_500, t_850"),
        (globe().isel(time=[-2, -1], latitude=slice(4)), "cannot forecast 4×7 cells"),
    ],
)
def test_states_that_do_not_fit_are_refused(tmp_path, run, latest, message):
    path = saved(latest, tmp_path / "latest.nc")
    assert message in runs.cli("predict", run / "run", f"data.path={path}", cwd=tmp_path, status=2).stderr


@pytest.mark.parametrize("times", [None, [-2, -1], [-5, -1]])
def test_another_lead_time_is_refused_with_the_steps_to_give(tmp_path, run, times):
    keys = ["data.val_window=[2001-03-01,2001-03-02]", "data.val_rollout_steps=1", "data.history=1"]
    if times:
        keys = [f"data.path={saved(globe().isel(time=times), tmp_path / 'latest.nc')}"]
    done = runs.cli("predict", run / "run", *keys, "data.lead_hours=24", cwd=tmp_path, status=2)
    assert "the model steps 6 h" in done.stderr and "24 h ahead, give steps=4" in done.stderr


def test_an_input_in_other_units_gets_a_warning_and_the_forecast_keeps_its_names(tmp_path, run, caplog):
    latest, names = globe().isel(time=[-2, -1]), {"long_name": "Heat", "standard_name": "air_temperature"}
    latest["2t"] = (latest["2t"] - 273.15).assign_attrs(names)
    path = saved(latest, tmp_path / "celsius.nc")
    done = runs.cli("predict", run / "run", f"data.path={path}", "output=.", cwd=tmp_path)
    assert "far outside the training data: '2t' is around 6." in done.stdout and "'msl'" not in done.stdout
    assert xr.load_dataset(tmp_path / "predictions.nc")["2t"].attrs == names
    runner.load(run / "run").forecast(latest, latest.time.values[-1])
    assert "'2t' is around 6." in caplog.text


def test_files_without_the_windows_are_predicted_from_but_not_scored(tmp_path):
    path = saved(tomorrow(globe()), tmp_path / "later.nc")
    data = grid_data(path, needs_windows=False, purpose="predicting")
    assert data.train is None and data.val.times.tolist() == [data.series.times[-1]]
    with pytest.raises(InputError, match="first and last day to evaluate"):
        grid_data(path, needs_windows=False, purpose="scoring")
    with pytest.raises(InputError, match="it holds no sample"):
        grid_data(path, purpose="predicting")


def test_a_trained_model_keeps_the_description_of_its_sources(whole):
    trained = Setup(grid_data(whole)).recipe
    del trained["sources"][""]["units"]

    def prepared(**options):
        data = grid_data(whole, **options)
        task = data.task(ForecastLoss(), {"": data})
        return task.prepare(task.pin_sizes(SMALL, trained), measure)

    assert prepared(valid_ranges={"2t": [0, 400]}) == trained
    assert prepared(lead_hours=12, val_window=None) != trained
    with pytest.raises(InputError, match="a saved model keeps its own"):
        prepared(bounds={"2t": [0, None]})


def test_the_validation_loss_chooses_the_best_model_and_scores_are_drawn(run):
    summary = runs.summary(run / "run")
    assert summary["best"][0]["score"] == summary["val"]["loss"]
    drawn = {path.stem for path in run.glob("run/plots/*")}
    assert {"score_by_lead", "spread_and_error", "rank_histograms", "map_2t", "members_2t"} <= drawn


@pytest.mark.parametrize("anomalies", [False, True])
def test_a_roll_out_reads_its_forcing_at_each_step_and_feeds_on_bounded_states(whole, anomalies):
    setup, dataset = Setup(grid_data(whole, **FORCED), anomalies=anomalies), globe()
    members, location, scale = setup.model(setup.batch([0]).inputs)
    given = {name: dataset[name].values[: 4 if name == "msl" else 2] for name in ("2t", "msl", "t", "z")}
    at_once = setup.model.forecast(given | {"lsm": dataset.lsm}, dataset.time.values[1], steps=3)
    np.testing.assert_allclose(at_once["2t"], (members * scale + location)[0, :, :, 0].detach())
    assert at_once["2t"].min() == 279.5
    for step in range(3):
        one = setup.model.forecast(dataset.isel(time=[step, step + 1]), dataset.time.values[step + 1])
        for name, values in one.items():
            np.testing.assert_allclose(values[0], at_once[name][step])
            dataset[name][step + 2] = values[0, 0]


@pytest.mark.slow
def test_predict_takes_the_forcings_to_come_from_the_file(tmp_path, whole):
    runs.train(tmp_path / "run", *forced(whole))
    dataset = tomorrow(globe()).isel(time=slice(4))
    past = saved(dataset.drop_vars("msl").isel(time=[0, 1]), tmp_path / "past.nc")
    padded = dataset.assign({name: dataset[name][:2] for name in ("2t", "t", "z")})
    given = {name: dataset[name] if name in ("msl", "lsm") else dataset[name][:2] for name in dataset}
    expected = runner.load(tmp_path / "run").forecast(given, dataset.time.values[1], steps=3)["2t"]
    for paths in (
        f"[{past},{saved(dataset[['msl']], tmp_path / 'msl.nc')}]",
        saved(padded, tmp_path / "one.nc"),
    ):
        runs.cli("predict", "run", f"data.path={paths}", "steps=3", "output=.", cwd=tmp_path)
        np.testing.assert_allclose(
            xr.load_dataset(tmp_path / "predictions.nc")["2t"][0], expected[:, 0], rtol=1e-6
        )
    refusal = runs.cli("predict", "run", f"data.path={paths}", "steps=4", cwd=tmp_path, status=2).stderr
    assert "'msl' is not predicted, and has no value at" in refusal


def test_the_roll_out_lengthens_with_the_step(whole):
    data = grid_data(whole, rollout_steps=3, rollout_growth=2)
    setup, keys = Setup(data), {"source": "", "dtype": torch.float64, "update_key": 0, "sample_keys": [0]}
    batches = [
        setup.task.collate(data.train.read([0]), Draw(training=True, step=n, **keys)) for n in range(8)
    ]
    assert [batch.target.shape[1] for batch in batches] == [1, 1, 2, 2, 3, 3, 3, 3]
    assert setup.batch([0], training=False).target.shape[1] == 3


@pytest.mark.slow
def test_a_growing_forced_roll_out_with_a_loss_of_ones_own_keeps_the_promises(holed):
    config = runs.compose("", *forced(holed, rollout_growth=2), "data.regions=[tropics]", *LEGACY)
    check(config | {"loss": {"_target_": "torch.nn.HuberLoss", "reduction": "none"}})


def test_legacy_tails_give_each_member_its_own_heads(whole):
    setup = Setup(grid_data(whole, rollout_steps=2), num_ensemble=3, use_legacy_tails=True)
    assert not any("ensemble" in name for name, _ in setup.model.named_parameters())
    before = setup.model(setup.batch([0, 1]).inputs).members
    with torch.no_grad():
        setup.model.decoder.surf_heads_member_2["2t"].bias += 1
    moved = (setup.model(setup.batch([0, 1]).inputs).members - before).abs().amax((0, 3, 4, 5)) > 0
    assert moved.tolist() == [[False, False, True]] * 2


@pytest.mark.parametrize(("levels", "factors"), [("pressure", [500 / 675, 850 / 675]), ({850: 3}, [1, 3])])
def test_the_squared_error_with_weights_for_levels_is_the_validation_loss(whole, levels, factors):
    options = {"mae_weight": 0, "mse_weight": 1, "level_weights": levels, "atmos_var_weights": {"t": 5}}
    setup = Setup(grid_data(whole, surf_vars=[], atmos_vars=["t"]), options)
    batch, area = setup.batch(range(6), training=False), band_areas(globe().latitude).values[:, None]
    members, location, scale = setup.model(batch.inputs)
    squares = ((batch.target - location) / scale - members[:, :, 0]).detach().numpy() ** 2
    expected = 2 * 5 * (squares * area / area.mean() * np.reshape(factors, (2, 1, 1))).mean()
    assert setup.scores()["loss"] == pytest.approx(expected)


def weighted_squares(prediction, target, weights):
    return ((prediction - target).square() * weights).mean()


@pytest.mark.parametrize(
    "own",
    [
        {"_target_": "torch.nn.MSELoss", "reduction": "none"},
        {"_target_": f"{__name__}.weighted_squares", "_partial_": True},
    ],
)
def test_a_loss_of_ones_own_trains_like_the_built_in_one(tmp_path, whole, own):
    keys = [
        *on_grid(whole, **WINDOWS, surf_vars=["2t"]),
        *SMALL_MODEL,
        "training.steps=3",
        "training.precision=fp64",
    ]
    runs.train(
        tmp_path / "ours", *keys, "loss.mae_weight=0", "loss.mse_weight=1", "loss.surf_var_weights={2t:2}"
    )
    runner.run(runs.compose(tmp_path / "own", *keys) | {"loss": own})
    torch.testing.assert_close(
        runs.weights(tmp_path / "own"), runs.weights(tmp_path / "ours"), atol=1e-8, rtol=0
    )


@pytest.mark.gpu
def test_a_forced_bounded_roll_out_on_the_device_follows_the_cpu(tmp_path, holed):
    keys = [
        *forced(holed),
        *LEGACY,
        "loss.level_weights=pressure",
        "data.regions=[tropics]",
        "training.precision=fp64",
    ]
    runs.train(tmp_path / "cpu", *keys)
    runs.train(tmp_path / "device", *keys, ON_DEVICE)
    runs.assert_same_result(tmp_path / "device", tmp_path / "cpu", 1e-7)


@pytest.mark.slow
def test_a_model_file_cleans_new_reports_as_its_run_did_and_knows_its_stations(tmp_path):
    times, generator = pd.date_range("2001-02-26", periods=20, freq="6h"), np.random.default_rng(0)
    rows = [
        (name, time, number, 0, generator.normal()) for number, name in enumerate("ABC") for time in times
    ]
    table = pd.DataFrame(rows, columns=["station", "time", "lat", "lon", "temp"])
    table.to_csv(tmp_path / "all.csv", index=False)
    keys = data_keys(path=str(tmp_path / "all.csv"), **WINDOWS, surf_vars=["temp"], missing_values=[-999])
    runs.train(
        tmp_path / "run",
        "experiment=weather",
        "data=stations",
        *keys,
        *SMALL_MODEL,
        "model.anomalies=false",
        "training.steps=1",
    )
    table.loc[19, "temp"] = -999
    table.drop(range(20, 40)).to_csv(tmp_path / "new.csv", index=False)
    done = runs.cli("predict", "run/model.safetensors", "data.path=new.csv", "output=.", cwd=tmp_path)
    assert "1 stations have no reports, such as B" in done.stdout
    assert "without their own observations: B." in done.stdout
    latest = table.temp.to_numpy().reshape(3, 20)[:, -2:].T.copy()
    latest[:, 1] = latest[1, 0] = np.nan
    expected = runner.load(tmp_path / "run").forecast({"temp": latest}, times[-1])["temp"][0, 0]
    np.testing.assert_allclose(xr.load_dataset(tmp_path / "predictions.nc").temp[0, 0], expected, rtol=1e-6)
    for dropped, named in (([58, 59], ["C."]), ([59], [])):
        table.drop(dropped).to_csv(tmp_path / "new.csv", index=False)
        done = runs.cli("predict", "run", "data.path=new.csv", "data.val_window=null", cwd=tmp_path)
        assert re.findall("without their own observations: (.*)", done.stdout) == named
    keys = ["data.path=all.csv", "data.test_window=[2001-03-01,2001-03-02]", "split=test"]
    scores = runs.cli("evaluate", "run/model.safetensors", *keys, cwd=tmp_path).stdout.splitlines()[-1]
    assert "rmse/temp" in scores and "acc" not in scores and "climatology" not in scores


def test_an_empty_field_in_the_latest_states_is_named(tmp_path, run):
    latest = globe().isel(time=[-2, -1])
    latest.t[1, 1] = np.nan
    done = runs.cli(
        "predict", run / "run", f"data.path={saved(latest, tmp_path / 'a.nc')}", "output=.", cwd=tmp_path
    )
    assert "has no value of t_850" in done.stdout


@pytest.mark.slow
def test_a_model_of_several_sources_forecasts_those_that_get_a_file(tmp_path, whole, capfd):
    keys = ["experiment=weather", "data=mix", *SMALL_MODEL, "training.steps=2"]
    region = globe().isel(latitude=slice(3))
    for name, path, listed in (("all", whole, "msl"), ("part", saved(region, tmp_path / "part.nc"), "2t")):
        keys += [f"+data@data.sources.{name}=grid"]
        keys += data_keys(f"data.sources.{name}", path=path, surf_vars=[listed], **WINDOWS)
    runs.train(tmp_path / "run", *keys)
    latest = tomorrow(region).isel(time=[0, 1])
    path = saved(latest, tmp_path / "latest.nc")
    expected = runner.load(tmp_path / "run").forecast(latest, latest.time.values[1], steps=2, source="part")
    for source in (tmp_path / "run", tmp_path / "run/model.safetensors"):
        command = ["predict", str(source), "steps=2", f"output={tmp_path / 'out' / source.stem}"]
        assert main([*command, f"data.path={path}"]) == 2
        assert "data.sources.all.path=FILE or data.sources.part.path=FILE" in capfd.readouterr().err
        assert main([*command, f"data.sources.prat.path={path}"]) == 2
        assert "Did you mean 'part'" in capfd.readouterr().err
        assert not main([*command, f"data.sources.part.path={path}"])
        (written,) = (tmp_path / "out" / source.stem).glob("*.nc")
        np.testing.assert_allclose(xr.load_dataset(written)["2t"][0], expected["2t"][:, 0], rtol=1e-6)
