"""Members from noise, fixed members, and the losses and metrics that judge them."""

import itertools
import json
import math

import numpy as np
import pytest
import torch
import xarray as xr

import runner
from runner.cli.main import main
from runner.contracts import InputError
from runner.domains.weather import ForecastLoss
from runner.domains.weather.diagnostics import power_spectra, rank_shares
from runner.domains.weather.form import Variables
from runner.domains.weather.grid import Grid
from runner.domains.weather.loss import energy_score, kernel_score, spectral_crps
from runner.domains.weather.model.noise import WhiteNoise, noise_fields
from runner.domains.weather.options import ESFMOptions, ForecastLossOptions
from runner.domains.weather.scores import finish_scores, sum_scores
from runner.report.console import format_metrics
from tests.domains.weather.harness import FIXED, VARIABLES, WINDOWS, Setup, globe, grid_data, saved
from tests.domains.weather.test_runs import SMALL_MODEL, on_grid
from tests.support import runs

SURFACE = {"surf_vars": ["2t"], "atmos_vars": [], "static_vars": []}
STATE, NOW = globe().isel(time=[12, 13]), "2001-03-01T06"


def normal(*shape, seed=0):
    return torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))


def test_a_member_depends_on_its_seed_and_number_alone(whole):
    model = Setup(grid_data(whole), num_ensemble=4).model
    many = model.forecast(STATE, NOW, steps=3, members=16)["2t"]
    assert len(np.unique(many[:, :, 0, 0])) == 3 * 16
    np.testing.assert_allclose(model.forecast(STATE, NOW, steps=2)["2t"], many[:2, :4], rtol=1e-12)
    assert not np.isclose(model.forecast(STATE, NOW, seed=1)["2t"], many[:1, :4], rtol=1e-9).any()
    with pytest.raises(InputError, match="members=16: must be 4"):
        Setup(grid_data(whole), num_ensemble=4, **FIXED).model.forecast(STATE, NOW, members=16)


@pytest.mark.parametrize("lon", [np.arange(12) * 30, np.arange(12)])
def test_the_noise_has_variance_1_and_is_independent_between_members_and_steps(lon):
    grid = Grid(np.arange(5.0)[::-1], lon)
    noise = WhiteNoise(range(600), range(2), grid)
    fields = torch.cat([noise_fields(noise[step], grid) for step in range(2)], 1)
    covariance = torch.einsum("nachw,nbchw->abhw", fields, fields) / (600 * fields.shape[2])
    assert (covariance - torch.eye(4)[:, :, None, None]).abs().max() < 0.05
    if grid.is_periodic:
        jumps = (fields - fields.roll(1, -1)).square().mean((0, 1, 2, 3))
        assert jumps[0].item() == pytest.approx(jumps[1:].mean().item(), rel=0.1)


def test_the_three_scores_equal_their_definitions():
    errors = normal(2, 3, 2, 4, 6)

    def fair(values, distance):
        pairs = [distance(a - b) for a, b in itertools.permutations(values.unbind(1), 2)]
        return sum(map(distance, values.unbind(1))) / 3 - sum(pairs) / (2 * len(pairs))

    spectrum = torch.from_numpy(np.fft.rfft2(errors.numpy()) / math.sqrt(24))
    by_wave = fair(spectrum, lambda each: each.real.abs() + each.imag.abs())
    by_cell = fair(errors, lambda each: each.square().mean(1).sqrt())
    torch.testing.assert_close(kernel_score(errors, 1), fair(errors, torch.abs))
    everywhere = torch.ones(2, 2, 4, 6, dtype=torch.float64)
    torch.testing.assert_close(spectral_crps(errors, everywhere, 1), by_wave.sum((0, 2, 3)))
    torch.testing.assert_close(energy_score(errors, everywhere, 1), by_cell[:, None])


def test_a_sparse_variable_has_the_loss_of_a_complete_one():
    members, target = normal(40, 4, 2, 20, 20), normal(40, 2, 20, 20, seed=1)
    sparse = target.clone()
    sparse[:, 1].masked_fill_(normal(40, 20, 20, seed=2) < 1.7, torch.nan)
    loss, variables = ForecastLoss(), Variables(("a", "b"))
    loss.fit([], ESFMOptions(num_ensemble=4))
    complete, thinned = (loss.sums(members, each, torch.ones(20, 1), variables) for each in (target, sparse))
    for name, count in zip("ab", sparse.isfinite().sum((0, 2, 3)), strict=True):
        assert (thinned[name] / count).item() == pytest.approx(complete[name].item() / 16_000, rel=0.07)


def test_a_field_of_weight_0_is_not_trained(whole):
    weights = {"surf_var_weights": {"msl": 0}, "level_weights": {500: 0}}
    setup = Setup(grid_data(whole), weights, num_ensemble=3)
    output = setup.model(batch := setup.batch([0]).inputs)
    members = output.members.detach().requires_grad_()
    sums = setup.task.loss_from(output._replace(members=members), setup.batch([0]))
    sum(total for name, total in sums.items() if name != "msl").backward()
    trained = itertools.compress(batch.form.outputs.fields, members.grad.abs().sum((0, 1, 2, 4, 5)))
    assert list(trained) == ["2t", "t_850", "z_850"]


def test_fixed_members_are_trained_and_scored_by_the_plain_crps(whole):
    errors = normal(7, 5)
    plain = errors.abs().mean(1) - (errors[:, None] - errors[:, :, None]).abs().mean((1, 2)) / 2
    alpha = ForecastLossOptions().for_model(ESFMOptions(num_ensemble=3, **FIXED)).almost_fair_crps_alpha
    drawn = [kernel_score(errors[:, list(rows)], alpha) for rows in itertools.combinations(range(5), 3)]
    torch.testing.assert_close(torch.stack(drawn).mean(0), plain)

    setup = Setup(grid_data(whole, **SURFACE), num_ensemble=5, **FIXED)
    scores, scale = setup.scores(), setup.model.normaliser("")["2t"].scale.item()
    batch = setup.batch(range(6), training=False)
    members, location, _ = setup.model(batch.inputs)
    errors = (members * scale + location - batch.target[:, :, None])[:, 0].detach()
    plain = errors.abs().mean(1) - (errors[:, None] - errors[:, :, None]).abs().mean((1, 2)) / 2
    assert scores["crps/2t"] == pytest.approx((plain * batch.area).mean().item())
    assert scores["loss/2t"] * scale == pytest.approx(scores["crps/2t"])


@pytest.mark.parametrize(("inward", "expected"), [(True, [0, -0.1, 1, -1]), (False, [1, -1, 1, -1])])
def test_a_value_beyond_its_bound_gets_only_a_gradient_that_leads_inside(whole, inward, expected):
    data = grid_data(whole, **SURFACE, bounds={"2t": [280, None]}, inward_gradient=inward)
    values = torch.tensor([[[-5.0, -5, 5, 5]]], dtype=torch.float64, requires_grad=True)
    bounded = Setup(data).model.normaliser("").bound(values, data.form.outputs)
    bounded.backward(torch.tensor([[[1.0, -1, 1, -1]]], dtype=torch.float64))
    assert values.grad.flatten().tolist() == expected


@pytest.mark.parametrize(("spread", "outliers"), [(1, 1), (0.3, 1.9)])
def test_the_metrics_tell_a_calibrated_ensemble_from_a_narrow_one(spread, outliers):
    members, truth = spread * normal(50, 1, 4, 1, 20, 20), normal(50, 1, 1, 20, 20, seed=1)
    area = torch.ones(20, 1, dtype=torch.float64)
    sums = sum_scores(members, truth, truth + 1, truth + 2, area)
    scores = finish_scores({key: value.numpy() for key, value in sums.items()}, ["x"], [1], str, 4)
    assert scores["outlier_ratio/x"] == pytest.approx(outliers, abs=0.05)
    assert scores["debiased_rmse/x"] == pytest.approx(1, abs=0.01)
    assert scores["rmse/x"] == pytest.approx(math.hypot(1, spread / 2), abs=0.01)
    assert format_metrics(scores).split()[2::2] == ["crps/x", "persistence_mae/x", "spread_skill/x"]


def test_dry_days_leave_the_rank_histogram_flat():
    members, truth = (
        normal(50, 1, 4, 1, 20, 20).clamp(min=0.5),
        normal(50, 1, 1, 20, 20, seed=1).clamp(min=0.5),
    )
    shares = rank_shares(members, truth, torch.ones(20, 1), list(range(5))).mean(0).flatten()
    assert shares.tolist() == pytest.approx([0.2] * 5, abs=0.01)


def test_the_spectrum_shows_a_pattern_of_patches():
    grid, angles = Grid([10, -10], np.arange(16) * 22.5), torch.arange(16.0).double() * math.pi / 8
    truth = (2 * angles.sin()).expand(1, 1, 1, 2, 16)
    members = (truth + (4 * angles).cos())[:, :, None]
    power, true_power = power_spectra(members, truth, 0 * truth, torch.ones(2, 1), grid)
    assert true_power.flatten().tolist() == pytest.approx([2, 0, 0, 0, 0, 0, 0, 0], abs=1e-12)
    assert power.flatten().tolist() == pytest.approx([2, 0, 0, 0.5, 0, 0, 0, 0], abs=1e-12)


def test_what_would_remove_the_spread_is_refused(tmp_path, whole):
    keys = [*on_grid(whole, **WINDOWS, **SURFACE), *SMALL_MODEL, "model.num_ensemble=2", "training.steps=1"]
    with pytest.raises(InputError, match="Give your loss an argument `members`"):
        runner.run(runs.compose(tmp_path / "own", *keys) | {"loss": {"_target_": "torch.nn.MSELoss"}})
    with pytest.raises(InputError, match="optimizer=lkf fits the members' mean"):
        runs.train(tmp_path / "lkf", *keys, "optimizer=lkf")


@pytest.mark.slow
def test_a_model_trained_with_4_members_forecasts_16(tmp_path, whole, capfd):
    keys = [*on_grid(whole, **WINDOWS, **VARIABLES), *SMALL_MODEL, "model.num_ensemble=4", "seed=3"]
    run, file = tmp_path / "run", tmp_path / "run/model.safetensors"
    scores = runs.train(run, *keys, "training.steps=1")["val"]
    expected = runner.load(run).forecast(STATE, NOW, steps=2, members=16, seed=3)["t"]
    for source, more in ((run, []), (file, [f"data.path={saved(STATE, tmp_path / 'a.nc')}", "seed=3"])):
        output = tmp_path / f"from_{source.stem}"
        assert not main(
            ["predict", str(source), *more, "model.num_ensemble=16", "steps=2", f"output={output}"]
        )
        np.testing.assert_allclose(xr.load_dataset(output / "predictions.nc").t[0], expected, rtol=1e-6)
    assert not main(["evaluate", str(run), "model.num_ensemble=16"])
    more = json.loads(capfd.readouterr().out.splitlines()[-1])
    assert (
        more["persistence_rmse/2t"] == scores["persistence_rmse/2t"] and more["rmse/2t"] != scores["rmse/2t"]
    )
    assert main(["evaluate", str(run), "model.num_ensemble=1"]) == 2
    assert "Ask for 2 members or more" in capfd.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize("ensemble", ["noise", "fixed"])
def test_four_members_with_bounded_rain_have_the_spread_of_their_error(tmp_path, ensemble):
    random, values = np.random.default_rng(1), np.zeros((500, 2, 4, 4))
    for time in range(1, len(values)):
        values[time] = 0.8 * values[time - 1] + random.normal(size=(2, 1, 1))
    axes = {"time": np.datetime64("2020-01-01", "ns") + np.arange(500) * np.timedelta64(2, "h")}
    axes |= {"lat": np.arange(4.0), "lon": np.arange(4.0)}
    fields = {"t2m": (tuple(axes), 280 + values[:, 0]), "pr": (tuple(axes), (values[:, 1] - 1).clip(0))}
    windows = {"train_window": ["2020-01-01", "2020-02-02"], "val_window": ["2020-02-03", "2020-02-11"]}
    keys = on_grid(saved(xr.Dataset(fields, axes), tmp_path / "a.nc"), surf_vars=list(fields), **windows)
    keys += ["data.lead_hours=2", "data.val_rollout_steps=4", "+data.bounds={pr:[0,null]}", *SMALL_MODEL]
    keys += ["model.encoder_depths=[1,1]", "model.decoder_depths=[1,1]", "model.patch_size=4"]
    keys += ["model.num_ensemble=4", f"model.ensemble={ensemble}", "training.batch_size=16"]
    scores = runs.train(tmp_path / "run", *keys, "schedule.start_lr=0.01", "training.steps=120")["val"]
    assert 0.7 < scores["spread_skill/t2m"] < 1.4
    assert scores["crps/t2m"] < scores["persistence_mae/t2m"]
    for name in ("t2m", "pr", "t2m/8h", "pr/8h"):
        assert scores[f"rmse/{name}"] < 1.2 * scores[f"climatology_rmse/{name}"]
