import json
import logging
import time

import numpy as np
import pandas as pd
import pytest
import torch
import xarray as xr

from runner.base.errors import InputError
from runner.domains.weather import ESFM, GridData, SimulatedAtmosphere, StationData
from runner.domains.weather.clock import DAY, ClimatologySlots, model_hours
from runner.domains.weather.data.masking import draw_mask
from runner.domains.weather.data.names import GRAVITY
from runner.domains.weather.form import Variables
from runner.domains.weather.options.data import MaskingOptions
from runner.parallel.transfer import move
from tests.domains.weather.harness import FIXED, WINDOWS, Setup, band_areas, globe, grid_data, saved
from tests.support.devices import KIND

ALL_TERMS = dict.fromkeys(["nll_weight", "crps_weight", "kernel_crps_weight", "stats_loss_weight"], 1.0)
MASKING = {"spatial": 0.4, "vertical": 0.3, "variable": 0.3, "prob_mask_var": 0.5}
EVERYTHING = {"num_ensemble": 3, "anomalies": True, "residual": True, "add_qk_norm_to_swin3d": True}


def stations(tmp_path):
    points = globe(missing=0.1)[["2t"]].stack(station=["latitude", "longitude"]).reset_index("station")
    table = points.isel(station=range(0, 35, 7)).assign_coords(station=list("edcba")).to_dataframe()
    table.to_csv(tmp_path / "stations.csv")
    return StationData(path=str(tmp_path / "stations.csv"), surf_vars=["2t"], **WINDOWS)


@pytest.mark.parametrize("model", [{"variable_aggregation": False}, FIXED])
def test_gradients_are_finite_and_blind_to_the_cut_of_the_batch(holed, model):
    data = grid_data(holed, masking=MASKING, rollout_steps=2)
    setup = Setup(data, ALL_TERMS, latent_levels=4, **model, **EVERYTHING)
    whole = setup.gradients([0, 1, 2, 3, 4])
    assert whole.keys() == dict(setup.model.named_parameters()).keys()
    assert all(
        gradient.isfinite().all() and gradient.any() for name, gradient in whole.items() if "k_" not in name
    )
    torch.testing.assert_close(setup.gradients([4, 0], [3], [2, 1]), whole, rtol=1e-7, atol=1e-8)


def test_a_nan_prediction_is_a_nan_loss(holed):
    setup = Setup(grid_data(holed))
    setup.model.decoder.surf_heads["msl"].bias.data[0] = torch.nan
    assert setup.task.loss_sums(setup.model, setup.batch([0]))["msl"].isnan()


def test_scores_are_blind_to_batch_order_of_variables_and_time_zone(holed, monkeypatch):
    expected = Setup(grid_data(holed), **EVERYTHING).scores()
    with monkeypatch.context() as patch:
        patch.setenv("TZ", "NZST-12")
        time.tzset()
        data = grid_data(holed, surf_vars=["msl", "2t"], atmos_vars=["z", "t"], atmos_levels=[850, 500])
        scores = Setup(data, **EVERYTHING).scores(batch_size=1)
    time.tzset()
    assert scores == pytest.approx(expected, abs=1e-10)


def test_scores_equal_the_plain_formulas(holed):
    setup = Setup(grid_data(holed, val_rollout_steps=2), num_ensemble=3)
    scores, clean = setup.scores(), xr.load_dataset(holed).t.sel(level=850)
    members, location, scale = setup.model(setup.batch(range(5), training=False).inputs)
    truth = clean[15:]
    forecast = truth.copy(data=(members * scale + location)[:, 1, :, 3].mean(1).detach().numpy())
    training = clean[:12]
    by_hour = training.groupby("time.hour").mean().fillna(training.mean("time"))
    climate = by_hour.sel(hour=truth.time.dt.hour)

    def mean(values):
        return (
            values.where(truth.notnull()).weighted(band_areas(truth.latitude)).mean(["latitude", "longitude"])
        )

    ours, theirs = forecast - climate, truth - climate
    expected = {
        "rmse": mean((forecast - truth) ** 2).mean() ** 0.5,
        "bias": mean(forecast - truth).mean(),
        "acc": (mean(ours * theirs) / (mean(ours**2) * mean(theirs**2)) ** 0.5).mean(),
        "climatology_mae": mean(abs(theirs)).mean(),
    }
    assert {key: scores[f"{key}/t_850/12h"] for key in expected} == pytest.approx(
        {k: v.item() for k, v in expected.items()}
    )


def test_validation_days_change_no_statistic(tmp_path, whole):
    changed = globe()
    changed["2t"][12:] += 100
    models = [
        Setup(grid_data(path), anomalies=True).model for path in (whole, saved(changed, tmp_path / "x.nc"))
    ]
    torch.testing.assert_close(*(model.state_dict() for model in models), rtol=0, atol=0)


@pytest.mark.parametrize("ensemble", [{}, FIXED])
def test_each_member_follows_its_own_trajectory(holed, ensemble):
    setup = Setup(grid_data(holed, rollout_steps=3), **EVERYTHING, **ensemble)
    inputs, steps = setup.batch([0, 5]).inputs, []
    setup.model(inputs, lambda _, members: steps.append(members))
    for member in range(3):
        history = inputs.history
        for step, members in enumerate(steps):
            single = inputs._replace(
                history=history, hours=inputs.hours[:, step : step + 3], rows=inputs.rows[[member]]
            )
            if inputs.noise is not None:
                single = single._replace(noise=inputs.noise[[step]][:, :, [member]])
            alone = {}
            setup.model(single, alone.__setitem__)
            torch.testing.assert_close(alone[0][:, 0], members[:, member], equal_nan=True)
            history = torch.cat([history[:, 1:], alone[0]], 1)
    assert not torch.allclose(steps[-1][:, 0, 0], steps[-1][:, 1, 0])


def test_training_draws_fixed_members_and_validation_takes_the_first(whole):
    setup = Setup(grid_data(whole), num_ensemble=2, **FIXED)
    drawn = {tuple(setup.batch([0], update_key=key).inputs.rows.tolist()) for key in range(60)}
    assert drawn == {(low, high) for high in range(5) for low in range(high)}
    assert setup.batch([0], training=False).inputs.rows.tolist() == [0, 1]


def test_outputs_may_differ_from_inputs(whole):
    options = {"atmos_levels": [500], "output_levels": [850], "input_only": ["t"], "output_only": ["msl"]}
    setup = Setup(grid_data(whole, **options), anomalies=True, residual=True)
    assert setup.batch([0]).inputs.form.inputs.fields == ["2t", "t_500", "z_500"]
    assert {key for key in setup.scores() if key.startswith("rmse/")} == {"rmse/2t", "rmse/msl", "rmse/z_850"}


@pytest.mark.parametrize(
    "options",
    [{"surf_vars": [], "static_vars": []}, {"atmos_vars": []}, {"output_only": ["t", "z"]}, {"history": 1}],
)
def test_any_group_may_be_empty(whole, options):
    setup = Setup(grid_data(whole, **options))
    assert setup.gradients([0, 1]).keys() == dict(setup.model.named_parameters()).keys()


def test_any_name_is_a_variable(tmp_path):
    path = saved(globe().rename({"2t": "pm2.5 $x^$", "msl": "keys"}), tmp_path / "names.nc")
    setup = Setup(grid_data(path, surf_vars=["pm2.5 $x^$", "keys"]), anomalies=True)
    assert setup.scores()["rmse/pm2.5 $x^$"] > 0
    with torch.no_grad():
        figures = setup.task.figures(setup.task.examples(setup.model, setup.batch([0], training=False)), "")
    assert list(figures) == ["map_keys", "map_pm2_5__x__", "map_t_850", "map_z_850"]
    figures["map_pm2_5__x__"].savefig(tmp_path / "map.png")


def test_sources_share_the_trunk_and_keep_their_own_tokenisers(tmp_path, whole):
    fine = SimulatedAtmosphere(num_train=2, num_val=1, num_latitudes=128, atmos_levels=[])
    sources = {"coarse": grid_data(whole), "fine": fine, "towns": stations(tmp_path)}
    setup = Setup(sources, use_resolution_specific_patch_tokenizers=True, patch_size=16)
    for source, suffix in (("coarse", "above_1p5"), ("fine", "above_0p5"), ("towns", "stations")):
        used = {".".join(name.split(".")[:2]) for name in setup.gradients([0], source=source)}
        own = {name for name in used if "surf_token_embeds" in name or "surf_heads" in name}
        assert own == {f"encoder.surf_token_embeds_{suffix}", f"decoder.surf_heads_{suffix}"}
        assert "backbone.encoder_layers" in used
    assert (setup.batch([0], "towns").area == 1).all()


def test_the_recipe_alone_forecasts_what_the_file_holds(tmp_path):
    dataset = globe(missing=0.05).sortby("latitude").roll(longitude=3, roll_coords=True).rename({"2t": "t2m"})
    dataset.t2m.attrs["units"] = "K"
    setup = Setup(grid_data(saved(dataset, tmp_path / "in.nc"), surf_vars=["t2m", "msl"]), **EVERYTHING)
    with torch.no_grad():
        path = setup.task.write_predictions(setup.model.eval(), lambda batch: batch, "", tmp_path / "out", 3)
    written = xr.load_dataset(path, decode_timedelta=True)
    assert written.t.dims == ("time", "lead_time", "member", "level", "latitude", "longitude")
    assert written.longitude.equals(dataset.longitude) and written.latitude.equals(dataset.latitude)
    assert (written.valid_time == written.time + written.lead_time).all() and written.t2m.units == "K"
    error = written.t2m.isel(lead_time=0).mean("member").swap_dims(time="valid_time") - dataset.t2m.rename(
        time="valid_time"
    )
    squares = (error**2).weighted(band_areas(error.latitude)).mean(["latitude", "longitude"])
    assert squares.mean().item() ** 0.5 == pytest.approx(setup.scores()["rmse/t2m"], abs=1e-4)

    model = ESFM(
        **{k: v for k, v in json.loads(json.dumps(setup.recipe)).items() if k != "_target_"}
    ).double()
    model.load_state_dict(setup.model.state_dict())
    state = dataset.isel(time=[12, 13])
    for name, values in model.forecast(state, "2001-03-01T06:00", steps=3).items():
        np.testing.assert_allclose(values, written[name][0], rtol=1e-6)
    state = state.assign_coords(latitude=state.latitude + 1)
    with pytest.raises(InputError, match="holds a climatology"):
        model.forecast(state, "2001-03-01T06:00", lat=state.latitude, lon=state.longitude)


def test_a_converted_variable_takes_the_models_name(tmp_path):
    clean = globe()[["2t", "z"]].assign(geopotential_at_surface=globe().lsm)
    cmip = clean[["2t"]].assign(
        zg=(clean.z / GRAVITY).assign_attrs(units="m"), orog=clean.geopotential_at_surface / GRAVITY
    )
    path = saved(cmip, tmp_path / "cmip.nc")
    listed = {"surf_vars": ["2t"], "atmos_vars": ["zg"], "static_vars": ["orog"]}
    mapped = listed | {"variable_name_mapping": {"zg": "z", "orog": "z"}}
    setup = Setup(grid_data(path, **mapped, valid_ranges={"zg": [400, 600]}))
    plain = Setup(
        grid_data(saved(clean, tmp_path / "z.nc"), surf_vars=["2t"], atmos_vars=["z"], static_vars=["z"])
    )
    assert setup.scores() == pytest.approx(plain.scores())
    assert grid_data(path, **mapped, input_only=["zg"]).form.outputs.fields == ["2t"]
    assert grid_data(path, **mapped, output_only=["zg"]).form.inputs.fields == ["2t"]

    with torch.no_grad():
        out = setup.task.write_predictions(setup.model.eval(), lambda batch: batch, "", tmp_path / "out", 1)
    written = xr.load_dataset(out)
    assert set(written) == {"2t", "z"} and written.z.units == "m2 s-2"
    state = clean.isel(time=[12, 13]).rename(geopotential_at_surface="static_z")
    np.testing.assert_allclose(
        setup.model.forecast(state, "2001-03-01T06")["z"][:, 0], written.z[0], rtol=1e-6
    )
    with pytest.raises(InputError, match="needs 'z'"):
        setup.model.forecast(cmip.isel(time=[12, 13]), "2001-03-01T06")
    with pytest.raises(InputError, match="'z' is in m, but the model takes m2 s-2"):
        setup.model.forecast(state.assign(z=cmip.zg[12:14]), "2001-03-01T06")
    with pytest.raises(InputError, match="'static_z' is in m, but"):
        setup.model.forecast(state.assign(static_z=cmip.orog.assign_attrs(units="m")), "2001-03-01T06")

    unmapped = Setup(grid_data(path, **listed)).scores()
    assert unmapped["persistence_rmse/zg_500"] * GRAVITY == pytest.approx(
        plain.scores()["persistence_rmse/z_500"]
    )


def test_station_forecasts_keep_their_names(tmp_path):
    setup = Setup(stations(tmp_path))
    with torch.no_grad():
        path = setup.task.write_predictions(setup.model.eval(), lambda batch: batch, "", tmp_path / "out", 2)
    written = xr.load_dataset(path)["2t"]
    assert written.dims == ("time", "lead_time", "station") and written.notnull().all()
    assert written.sel(station="e").latitude == 80


def test_stations_in_another_order_are_refused(tmp_path):
    setup = Setup(stations(tmp_path), anomalies=True)
    model, now = setup.model, "2001-03-01T06"
    table = pd.read_csv(tmp_path / "stations.csv", parse_dates=["time"])
    places = table.groupby("station")[["latitude", "longitude"]].first()
    frame = table.pivot(index="time", columns="station", values="2t")[12:14]
    field = xr.DataArray(frame).assign_coords(places.to_xarray())
    backwards = field[:, ::-1]
    for wrong in (backwards, backwards.reset_coords(drop=True), frame.iloc[:, ::-1]):
        with pytest.raises(InputError, match="station 'e' where the model has 'a'"):
            model.forecast({"2t": wrong}, now)
    with pytest.raises(InputError, match="latitude of '2t' is not the model's"):
        model.forecast({"2t": backwards.drop_vars("station")}, now)

    assert model.station_names() == list("abcde")
    expected = model.forecast({"2t": frame.to_numpy()}, now)["2t"]
    for right in (backwards.sel(station=model.station_names()), frame.tz_localize("UTC")):
        np.testing.assert_array_equal(model.forecast({"2t": right}, now)["2t"], expected)
    placed = model.forecast({"2t": backwards}, now, lat=backwards.latitude, lon=backwards.longitude)
    np.testing.assert_array_equal(placed["2t"], expected[..., ::-1])


def test_residuals_are_the_labelled_errors(holed):
    setup = Setup(grid_data(holed), {"latitude_weight": False})
    batch = setup.batch([0, 1])
    residuals = torch.cat(setup.task.residuals(setup.model, batch))
    assert len(residuals) == sum(setup.task.counts(batch).values())
    torch.testing.assert_close(residuals.abs().sum(), sum(setup.task.loss_sums(setup.model, batch).values()))


def test_ensemble_terms_need_an_ensemble(whole):
    with pytest.raises(InputError, match=r"loss\.kernel_crps_weight=1.*num_ensemble"):
        Setup(grid_data(whole), {"kernel_crps_weight": 1})
    with pytest.raises(InputError, match=r"loss\.almost_fair_crps_alpha=0.5.*num_ensemble"):
        Setup(grid_data(whole), {"almost_fair_crps_alpha": 0.5})


def test_a_weight_under_the_files_name_is_refused(whole):
    with pytest.raises(InputError, match=r"loss\.surf_var_weights\.t2m=5.*Valid: 2t, msl"):
        Setup(grid_data(whole), {"surf_var_weights": {"t2m": 5}})


def test_the_climatology_may_take_hours_together(whole):
    buffers = Setup(grid_data(whole, climatology_hours=24), anomalies=True).model.normaliser("")["2t"]
    np.testing.assert_allclose(buffers.climatology, [globe()["2t"][:12].mean("time")])


@pytest.mark.parametrize(
    ("days", "options", "seasons"),
    [
        (np.arange(0, 3650, 7), {}, 24),
        (np.arange(0, 1000, 7), {"climatology_harmonics": 0}, 1),
        (np.arange(0, 1500, 30), {}, 12),
        (np.arange(0, 1500, 30), {"climatology_seasons": 20}, 20),
        (np.arange(0, 1500, 15.5), {}, 12),
        (np.r_[0:70:7, 3500:3570:7], {}, 1),
    ],
)
def test_seasons_follow_the_time_covered_and_the_samples_in_a_year(tmp_path, caplog, days, options, seasons):
    times = np.datetime64("2001-01-15", "ns") + (24 * days).astype("timedelta64[h]")
    dataset = globe()[["2t"]].isel(time=[0] * len(days)).assign_coords(time=times)
    path, window = saved(dataset, tmp_path / "sparse.nc"), ["2001-01-01", "2012-01-01"]
    data = GridData(path=path, surf_vars=["2t"], train_window=window, lead_hours=24 * days.item(1), **options)
    with caplog.at_level(logging.INFO, "runner.domains.weather"):
        assert Setup(data).model.normaliser("").slots.num_seasons == seasons
    assert f"{seasons} season(s)" in caplog.text


def test_masks_hide_training_inputs_only(whole):
    plain, masked = Setup(grid_data(whole)), Setup(grid_data(whole, masking=MASKING))
    batch = masked.batch(range(10))
    hidden = batch.inputs.history.isnan()
    assert hidden.any() and torch.equal(hidden[:, 0], hidden[:, 1])
    assert torch.equal(batch.target, plain.batch(range(10)).target) and batch.inputs.static.isfinite().all()
    assert masked.scores() == plain.scores()


@pytest.mark.parametrize(
    ("options", "surface", "air"),
    [
        ({"variable": 0.5}, 0.1, 0.1),
        ({"vertical": 1, "version": 1}, 0, 0.06),
        ({"vertical": 1}, 0, 0.3),
        ({"spatial": 1, "version": 1}, 0.1, 0.1),
        ({"spatial": 1, "version": 2}, 0.5, 0.5),
        ({"spatial": 1, "contiguous_spatial_mask_ratio": 0.5}, 0.5, 0.5),
    ],
)
def test_masks_cover_their_share(options, surface, air):
    variables, options = Variables(("a",), ("b",), (1, 2, 3)), MaskingOptions(**options)
    masks = np.stack([draw_mask(key, options, variables, (20, 30), 4) for key in range(800)])
    assert [masks[:, 0].mean(), masks[:, 1:].mean()] == pytest.approx([surface, air], abs=0.025)
    if options.version < 3:
        np.testing.assert_array_equal(masks[..., ::4, ::4], masks[..., 3::4, 1::4])


@pytest.mark.parametrize(("calendar", "year"), [("360_day", 360), ("noleap", 365)])
def test_seasons_and_hours_do_not_drift_in_other_calendars(calendar, year):
    seconds = (np.array([-120, 0, 430]) * year + 100) * DAY + 18 * 3600
    assert (
        ClimatologySlots(12, 0, 6).of(torch.from_numpy(model_hours(seconds, calendar))).tolist()
        == [3 * 4 + 3] * 3
    )


@pytest.mark.parametrize("device", ["cpu", pytest.param(KIND, id="accelerator", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("autocast_decoder", [False, True])
def test_bfloat16_leaves_the_fields_in_single_precision(whole, device, autocast_decoder):
    setup = Setup(grid_data(whole), autocast_decoder=autocast_decoder, **EVERYTHING)
    inputs = setup.batch([0, 1]).inputs
    expected = setup.model(inputs).members
    inputs = move(inputs, torch.device(device))
    with torch.autocast(device, torch.bfloat16):
        members = setup.model.to(device, torch.float32)(inputs).members
    members.sum().backward()
    assert members.dtype == torch.float32
    assert (members.cpu() - expected).square().mean() < 0.01 * expected.square().mean()
