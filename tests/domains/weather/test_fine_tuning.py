"""Starting from a trained model: other variables, levels, grids and sources."""

import numpy as np
import pytest
import torch
import xarray as xr

import runner
from runner.base.errors import InputError
from runner.config.starting import Init
from runner.contracts import named_tensors
from runner.domains.weather import ForecastLoss
from runner.jobs.warm_start import Pretrained, load_pretrained_weights
from tests.domains.weather.harness import SMALL, VARIABLES, WINDOWS, Setup, globe, grid_data, saved
from tests.domains.weather.test_runs import SMALL_MODEL, on_grid
from tests.support import runs

FEWER = {"surf_vars": ["2t"], "atmos_vars": ["t"], "atmos_levels": [850]}
LATER = {"train_window": ["2001-02-27", "2001-02-28"]}


def continued(origin, data, anew=(), **model):
    """The new setup after strict loading, and its tensors before."""
    setup = Setup(data, **{"anomalies": origin.model.options.anomalies} | model)
    with torch.no_grad():
        for parameter in setup.model.parameters():
            parameter += 1
    fresh = {name: tensor.detach().clone() for name, tensor in named_tensors(setup.model).items()}
    load_pretrained_weights(
        setup.model,
        setup.task,
        Pretrained(origin.recipe, named_tensors(origin.model)),
        Init(fresh=list(anew)),
        "test",
    )
    return setup, fresh


def statistics(setup, field, source=""):
    return dict(setup.model.normaliser(source)[field].named_buffers())


def assert_equal(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


@pytest.mark.parametrize("aggregated", [False, True])
@pytest.mark.parametrize("fewer", [FEWER, {"surf_vars": ["2t"], "atmos_vars": []}])
def test_added_variables_are_fresh_and_dropped_ones_vanish(whole, aggregated, fewer):
    small = Setup(grid_data(whole, **fewer), anomalies=True, variable_aggregation=aggregated)
    large, fresh = continued(small, grid_data(whole, **LATER), variable_aggregation=aggregated)
    old = named_tensors(small.model)
    assert old.keys() < fresh.keys()
    assert not torch.equal(*(each["normalisers.data.fields.2t.scale"] for each in (old, fresh)))
    assert_equal(named_tensors(large.model), fresh | old)

    again, _ = continued(large, grid_data(whole, **fewer, **LATER), variable_aggregation=aggregated)
    assert_equal(named_tensors(again.model), old)


def test_all_statistics_can_start_anew(whole):
    origin = Setup(grid_data(whole), anomalies=True)
    tuned, fresh = continued(origin, grid_data(whole, **LATER), anew=["normalisers"])
    assert_equal(named_tensors(tuned.model), fresh | dict(origin.model.named_parameters()))


def test_another_architecture_is_refused(whole):
    origin = Setup(grid_data(whole, **FEWER))
    with pytest.raises(InputError, match=r"q_norm\.weight is missing"):
        continued(origin, grid_data(whole), add_qk_norm_to_swin3d=True)


def test_a_longer_history_keeps_the_forecast(whole):
    short = Setup(grid_data(whole))
    long, _ = continued(short, grid_data(whole, history=3))
    torch.testing.assert_close(long.model(long.batch([0]).inputs), short.model(short.batch([1]).inputs))


def test_another_grid_keeps_the_scales_and_is_scored_in_physical_units(tmp_path, whole):
    """The new grid has the shape of the old one, so no shape tells the climatologies apart."""
    moved = globe().assign_coords(latitude=np.linspace(60, 20, 5))
    moved["2t"] = 3 * moved["2t"] - 550
    origin, data = Setup(grid_data(whole), anomalies=True), grid_data(saved(moved, tmp_path / "moved.nc"))
    tuned, _ = continued(origin, data)
    climatology = moved["2t"].values[:12].reshape(3, 4, 5, 7).mean(0)
    expected = statistics(origin, "2t") | {"climatology": torch.from_numpy(climatology)}
    torch.testing.assert_close(statistics(tuned, "2t"), expected)

    forecasts = [
        tuned.model.forecast(moved.isel(time=[now - 1, now]), moved.time.values[now])["2t"][0, 0]
        for now in range(13, 19)
    ]
    squares = (moved["2t"][14:] - np.stack(forecasts)) ** 2
    scores = tuned.scores()
    assert scores["rmse/2t"] == pytest.approx(
        squares.weighted(np.cos(np.deg2rad(moved.latitude))).mean() ** 0.5
    )
    assert scores["climatology_rmse/2t"] == Setup(data).scores()["climatology_rmse/2t"]


def test_sources_are_matched_by_name_or_cells(tmp_path, whole):
    origin = Setup(grid_data(whole), anomalies=True)
    region = saved(globe().isel(latitude=slice(3)), tmp_path / "region.nc")
    mixed, fresh = continued(origin, {"globe": grid_data(whole, **LATER), "region": grid_data(region)})
    assert_equal(statistics(mixed, "2t", "globe"), statistics(origin, "2t"))
    assert_equal(statistics(mixed, "2t", "region")["scale"], fresh["normalisers.region.fields.2t.scale"])
    alone, _ = continued(mixed, grid_data(region, **LATER))
    assert_equal(statistics(alone, "2t"), statistics(mixed, "2t", "region"))


def test_statistics_that_do_not_describe_the_new_data_are_left_behind(tmp_path, whole):
    first, second = globe(), globe()
    first["2t"].attrs["units"], first["msl"][:, 1, 2] = "K", np.nan
    second["2t"] = (second["2t"] - 273.15).assign_attrs(units="degC")
    origin = Setup(grid_data(saved(first, tmp_path / "first.nc")), anomalies=True)
    data = grid_data(saved(second, tmp_path / "second.nc"), **LATER)
    (tuned, _), measured = continued(origin, data), Setup(data, anomalies=True)
    assert_equal(statistics(tuned, "2t"), statistics(measured, "2t"))
    expected = statistics(origin, "msl")["climatology"].clone()
    expected[:, 1, 2] = statistics(measured, "msl")["climatology"][:, 1, 2]
    assert_equal(statistics(tuned, "msl")["climatology"], expected)

    (tmp_path / "given.json").write_text('{"locations": {"msl": 990}, "scales": {"msl": 8}}')
    only = {"surf_vars": ["msl"], "atmos_vars": [], "static_vars": []}
    given, _ = continued(origin, grid_data(whole, **only, normalisation_file=str(tmp_path / "given.json")))
    assert [statistics(given, "msl")[part].item() for part in ("location", "scale")] == [990, 8]


def test_the_position_code_follows_the_origin_and_aurora_is_no_second_one(whole):
    origin, data = Setup(grid_data(whole), grid_deg_delta=0.5).recipe, grid_data(whole)
    task = data.task(ForecastLoss(), {"": data})
    assert task.continue_from(SMALL, origin, False) == SMALL | {"grid_deg_delta": 0.5}
    with pytest.raises(InputError, match="either this or init_from"):
        task.continue_from(SMALL | {"aurora_file": "aurora.ckpt"}, origin, True)


@pytest.mark.slow
def test_the_saved_architecture_leaves_dropout_and_members_to_the_config(tmp_path, whole):
    keys = [*on_grid(whole, **WINDOWS, **FEWER), "training.steps=0"]
    runs.train(tmp_path / "single", *keys, *SMALL_MODEL, "model.drop_path=0.3")

    def tuned(name, origin, *more):
        runs.train(tmp_path / name, *keys, f"init_from={tmp_path / origin}", "init.architecture=true", *more)
        old, new = runs.weights(tmp_path / origin), runs.weights(tmp_path / name)
        assert_equal({key: new[key] for key in old}, dict(old))
        o = runner.load(tmp_path / name).options
        return o.embed_dim, o.drop_path, o.attention_dropout, o.num_ensemble

    more = ["model.drop_path=0.1", "model.attention_dropout=0.2", "model.num_ensemble=3"]
    assert tuned("noisy", "single", *more) == (8, 0.1, 0.2, 3)
    assert tuned("larger", "noisy", "model.num_ensemble=9") == (8, 0, 0, 9)
    assert tuned("three", "single", *more, "model.ensemble=fixed") == (8, 0.1, 0.2, 3)
    assert tuned("two", "three", "model.num_ensemble=2") == (8, 0, 0, 2)
    with pytest.raises(InputError, match=r"model\.num_ensemble=4.*table of 3 members"):
        tuned("four", "two", "model.num_ensemble=4")

    assert tuned("same", "two") == (8, 0, 0, 2)
    assert "model.num_ensemble=2 (not 1)" in (tmp_path / "same" / "run.log").read_text()


def test_aurora_weights_are_read_on_the_first_start_only(tmp_path, whole):
    bias, file = torch.arange(8.0), tmp_path / "aurora.ckpt"
    torch.save({"encoder.pos_embed.bias": bias}, file)
    keys = [*on_grid(whole, **WINDOWS, **VARIABLES), *SMALL_MODEL, f"model.aurora_file={file}"]
    keys += ["model.aurora_options=false", "training.steps=2", "training.freeze=[encoder.pos_embed]"]
    runs.train(tmp_path / "run", *keys, "training.stop_at_step=1")
    file.unlink()
    assert runs.train(tmp_path / "run", *keys)["status"] == "finished"
    assert_equal(runs.weights(tmp_path / "run")["encoder.pos_embed.bias"], bias)


@pytest.mark.slow
def test_runs_with_a_reversed_and_a_longer_list(tmp_path, whole):
    variables = VARIABLES | {"atmos_vars": ["t"]}
    first = runs.train(
        tmp_path / "first", *on_grid(whole, **WINDOWS, **variables), *SMALL_MODEL, "training.steps=3"
    )
    start = [f"init_from={tmp_path / 'first'}", "init.architecture=true"]

    backwards = on_grid(whole, **WINDOWS | LATER, **variables | {"surf_vars": ["msl", "2t"]})
    scores = runs.train(tmp_path / "reversed", *backwards, *start, "training.steps=0")["val"]
    assert scores["rmse/2t"] == first["val"]["rmse/2t"]
    state = xr.load_dataset(whole).isel(time=[12, 13])
    forecasts = [runner.load(tmp_path / n).forecast(state, "2001-03-01T06") for n in ("first", "reversed")]
    assert_equal(*forecasts)

    longer = [*on_grid(whole, **WINDOWS | LATER, **VARIABLES), *start, "training.steps=2"]
    assert "rmse/z_500" in runs.train(tmp_path / "longer", *longer)["val"]
    runs.train(tmp_path / "broken", *longer, "training.stop_at_step=1")
    (tmp_path / "first").rename(tmp_path / "gone")
    runs.train(tmp_path / "broken", *longer)
    runs.assert_same_bits(tmp_path / "broken", tmp_path / "longer")
