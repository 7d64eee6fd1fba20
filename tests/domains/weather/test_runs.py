"""Whole runs, through the engine and the command line."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
import xarray as xr

import runner
from runner.base.errors import InputError
from runner.cli.main import main
from runner.domains.weather import SimulatedAtmosphere
from runner.store.stored_run import StoredRun
from tests.domains.weather.harness import (
    SMALL,
    VARIABLES,
    WINDOWS,
    Setup,
    band_areas,
    globe,
    grid_data,
    saved,
)
from tests.support import runs
from tests.support.devices import ON_DEVICE
from tests.support.folders import real_data

ERA5 = "weather/era5_t2m_uk_2019-03.nc"
MARCH = {"train_window": ["2019-03-01", "2019-03-24"], "val_window": ["2019-03-25", "2019-03-31"]}
SMALL_MODEL = [f"model.{key}={value}" for key, value in SMALL.items() if key != "_target_"]
ENSEMBLE = ["model.variable_aggregation=true", "model.num_ensemble=3"]


def data_keys(prefix="data", **options):
    return [f"{prefix}.{key}={json.dumps(value)}" for key, value in options.items()]


def on_grid(path, **options):
    return ["experiment=weather", "data=grid", *data_keys(path=str(path), **options)]


@pytest.mark.slow
def test_workers_change_no_bit_and_recomputed_chunks_only_rounding(tmp_path, holed):
    keys = [*on_grid(holed, **WINDOWS, **VARIABLES, rollout_steps=2), *SMALL_MODEL, *ENSEMBLE]
    keys += ["data.masking.spatial=0.5", "model.drop_path=0.3", "training.steps=3", "training.precision=fp64"]
    runs.train(tmp_path / "plain", *keys)
    runs.train(tmp_path / "fed", *keys, "training.workers=1")
    runs.assert_same_bits(tmp_path / "fed", tmp_path / "plain")
    runs.train(tmp_path / "lean", *keys, "training.activation_checkpointing=true")
    runs.assert_same_result(tmp_path / "lean", tmp_path / "plain")


def test_fields_in_another_order_than_the_models_are_refused(whole):
    model, state = Setup(grid_data(whole)).model, globe().isel(time=[12, 13])
    for axis, told in (("level", "rising pressure"), ("time", "oldest first"), ("latitude", "80 to -80")):
        with pytest.raises(InputError, match=told):
            model.forecast(state.isel({axis: slice(None, None, -1)}), "2001-03-01T06")


@pytest.mark.parametrize(
    ("change", "told"),
    [
        (lambda state: state.assign_coords(level=[500, 700]), "500, 700 hPa, but the model takes 500, 850"),
        (lambda state: globe().isel(time=[11, 13]), "2001-02-28T18:00, 2001-03-01T06:00, but .* 6 h apart"),
        (lambda state: globe().isel(time=[13, 14]), "must be 2001-03-01T00:00, 2001-03-01T06:00"),
        (lambda state: state.assign_coords(time=[0, 1]), "holds no dates"),
        (lambda state: state.convert_calendar("noleap"), "noleap calendar"),
        (lambda state: state.transpose("level", "time", ...), "has its time along 'time'.*axis 0"),
    ],
)
def test_fields_at_other_levels_or_times_are_refused(whole, change, told):
    model = Setup(grid_data(whole, surf_vars=[])).model
    with pytest.raises(InputError, match=told):
        model.forecast(change(globe().isel(time=[12, 13])), "2001-03-01T06")


def test_fields_may_spell_their_coordinates_otherwise(whole):
    model, state = Setup(grid_data(whole)).model, globe().isel(time=[12, 13])
    expected = model.forecast({name: field.values for name, field in state.items()}, "2001-03-01T06")
    state = state.assign_coords(
        level=("level", [5e4, 8.5e4], {"units": "Pa"}), longitude=state.longitude - 360
    )
    state = (
        state.rename(time="valid_time")
        .assign_coords(step=("valid_time", [0, 1]))
        .swap_dims(valid_time="step")
    )
    torch.testing.assert_close(model.forecast(state, "2001-03-01T06"), expected, rtol=0, atol=0)
    noleap = globe().isel(time=[12, 13]).convert_calendar("noleap")
    assert model.forecast(noleap, noleap.time.values[-1]).keys() == expected.keys()


def test_fields_on_other_curvilinear_cells_are_refused(tmp_path):
    dataset = globe()[["2t"]].isel(longitude=slice(5)).rename(latitude="y", longitude="x")
    lat, lon = xr.broadcast(dataset.y / 8 + dataset.x / 100, dataset.x / 20 - 8)
    dataset = dataset.assign_coords(lat=lat, lon=lon).drop_vars(["x", "y"])
    path, state = saved(dataset, tmp_path / "rotated.nc"), dataset.isel(time=[12, 13])
    model = Setup(grid_data(path, surf_vars=["2t"], atmos_vars=[], static_vars=[])).model
    assert model.forecast(state.assign_coords(lon=state.lon.T % 360), "2001-03-01T06")["2t"].shape == (
        1,
        1,
        5,
        5,
    )
    moved = state.assign_coords(lon=state.lon + 1)
    for wrong in (
        moved,
        moved.reset_coords(),
        state.isel(y=slice(None, None, -1)),
        state.transpose("time", "x", "y"),
    ):
        with pytest.raises(InputError, match=r"(latitude|longitude) of '2t' is not the model's"):
            model.forecast(wrong, "2001-03-01T06")
    model.forecast(moved, "2001-03-01T06", lat=moved.lat, lon=moved.lon)


@pytest.mark.slow
def test_the_test_window_is_scored_and_reaches_nothing_else(tmp_path, whole):
    first, second = ["2001-03-01", "2001-03-01"], ["2001-03-02", "2001-03-02"]
    changed = globe()
    changed["2t"][16:] += 50

    def run(name, path, **windows):
        keys = on_grid(path, **WINDOWS | windows, **VARIABLES)
        return runs.train(tmp_path / name, *keys, *SMALL_MODEL, "training.steps=2")

    tested = run("tested", whole, val_window=first, test_window=second)
    other = run("other", saved(changed, tmp_path / "changed.nc"), val_window=second)
    torch.testing.assert_close(*(runs.weights(tmp_path / n) for n in ("tested", "other")), rtol=0, atol=0)
    assert tested["test"] == run("validated", whole, val_window=second)["val"] != other["val"]
    for window, owner in ((second, "validation"), (["2001-02-28", "2001-02-28"], "training")):
        with pytest.raises(InputError, match=f"data.test_window.*{owner} has"):
            grid_data(whole, test_window=window)


def test_simulated_splits_share_no_time_and_variables_can_be_chosen():
    sizes = {"num_train": 5, "num_val": 3, "val_rollout_steps": 2, "num_latitudes": 4, "num_longitudes": 6}
    data = SimulatedAtmosphere(**sizes, num_test=4, surf_vars=["msl"], atmos_vars=["z"])
    splits = (data.train, data.val, data.test)
    assert list(map(len, splits)) == [5, 3, 4]
    times = [np.unique([sample.times for sample in split.read(range(len(split)))]) for split in splits]
    np.testing.assert_array_equal(np.concatenate(times), data.series.times)
    (chosen,), (everything,) = (each.val.read([2]) for each in (data, SimulatedAtmosphere(**sizes)))
    assert np.stack(chosen.states).shape == (4, 3, 4, 6)
    np.testing.assert_array_equal(chosen.states, np.stack(everything.states)[:, [1, 4, 5]])


@pytest.mark.slow
def test_two_tasks_share_a_backbone(tmp_path):
    keys = ["experiment=weather", "~data", *SMALL_MODEL, "shared=[backbone]", "training.steps=6"]
    for name, rows in (("air", 4), ("ground", 6)):
        sizes = data_keys(f"tasks.{name}.data", num_train=8, num_val=2, num_latitudes=rows)
        keys += [f"+data@tasks.{name}.data=atmosphere", *sizes]
    keys += ["tasks.ground.data.atmos_vars=[]"]
    scores = runs.train(tmp_path / "run", *keys)["val"]
    assert {"air/rmse/t_850", "ground/rmse/2t"} <= scores.keys()
    assert not [name for name in runs.weights(tmp_path / "run") if name.startswith("tasks.ground.backbone")]

    alone = ["experiment=weather", *data_keys(num_train=8, num_val=2, num_latitudes=6, atmos_vars=[])]
    alone += [f"init_from={tmp_path / 'run'}", "init.branch=ground", "init.architecture=true"]
    again = runs.train(tmp_path / "alone", *alone, "training.steps=0")["val"]
    assert again["rmse/2t"] == scores["ground/rmse/2t"]
    with pytest.raises(InputError, match=r"tasks\.ground\.model\.window_size"):
        runs.train(tmp_path / "unlike", *keys, "+tasks.ground.model.window_size=[2,1,1]")


@pytest.mark.slow
def test_an_export_needs_neither_run_nor_data(tmp_path, capfd):
    path, run = tmp_path / "globe.nc", tmp_path / "run"
    saved(globe(), path)
    windows = WINDOWS | {"val_window": ["2001-03-01", "2001-03-01T12:00"]}
    scores = runs.train(run, *on_grid(path, **windows, **VARIABLES), *SMALL_MODEL, "training.steps=3")["val"]
    assert main(["export", str(run), "format=program"]) == 2
    assert "makes no program" in capfd.readouterr().err
    assert main(["export", str(run), f"output={tmp_path / 'model.safetensors'}"]) == 0
    shutil.rmtree(run)
    path.unlink()
    np.savez(tmp_path / "state.npz", **{k: v.values for k, v in globe().isel(time=[12, 13]).items()})
    script = (
        "import numpy, runner; model = runner.load('model.safetensors'); "
        "numpy.savez('forecast.npz', **model.forecast(numpy.load('state.npz'), '2001-03-01T06'))"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=runs.environment(), check=True)
    forecast, truth = np.load(tmp_path / "forecast.npz"), globe().isel(time=14)
    for field, error in (
        ("2t", truth["2t"] - forecast["2t"][0, 0]),
        ("t_850", truth["t"][1] - forecast["t"][0, 0, 1]),
    ):
        rmse = (error**2).weighted(band_areas(truth.latitude)).mean().item() ** 0.5
        assert rmse == pytest.approx(scores[f"rmse/{field}"], rel=1e-4)


@pytest.mark.slow
def test_split_layers_give_one_process_gradients(tmp_path, holed):
    def descent(name, *layout):
        """Plain descent at rate 1 moves the weights by the gradient. A block's MLP gets none in step 1."""
        keys = [*on_grid(holed, **WINDOWS, **VARIABLES), *SMALL_MODEL, *ENSEMBLE, "training.precision=fp64"]
        keys += ["schedule=constant", "schedule.start_lr=1", "schedule.warmup_ratio=0", "training.steps=2"]
        keys += ["model.ensemble=fixed", "training.max_grad_norm=null"]
        config = runs.compose(tmp_path / name, *keys, *layout)
        return config | {"optimizer": {"_target_": "torch.optim.SGD"}}

    split = "training.tensor_parallel=2"
    runs.train_all(
        [descent("split", split), descent("lean", split, "training.activation_checkpointing=true")], 2
    )
    runner.run(descent("alone"))
    runner.run(descent("start", "training.steps=0"))
    start, end = (dict(runner.load(tmp_path / name).named_parameters()) for name in ("start", "alone"))
    moves = [(end[name] - start[name]).abs().max() for name in start if ".mlp.fc" in name]
    assert len(moves) == 24 and min(moves) > 1e-8
    for name in ("split", "lean"):
        runs.assert_same_result(tmp_path / name, tmp_path / "alone", 1e-10)


def test_a_mistake_ends_with_status_2(tmp_path, whole):
    done = runs.cli(*on_grid(whole, **WINDOWS, **VARIABLES), "data.surf_vars=[tp]", cwd=tmp_path, status=2)
    assert "holds: 2t (time, latitude, longitude)" in done.stderr and "Traceback" not in done.stderr


@pytest.mark.slow
def test_the_simulated_atmosphere_is_learnt(tmp_path):
    scores = runs.train(tmp_path / "run", "experiment=weather", "training.steps=200")["val"]
    skills = [value for key, value in scores.items() if key.startswith("skill_vs_")]
    assert len(skills) == 12 and min(skills) > 0.3


@pytest.mark.slow
def test_era5_beats_its_climatology(tmp_path):
    scores = runs.train(tmp_path / "run", *on_grid(real_data(ERA5), surf_vars=["2t"], **MARCH))["val"]
    assert scores["rmse/2t"] < 1.85 < scores["climatology_rmse/2t"]


def mixed(run_dir, grid, reports, *overrides):
    """The config of a run on a grid and on stations, which share one variable under different names."""
    sources = {
        "globe": {"path": grid, "surf_vars": ["2t"], **WINDOWS},
        "towns": {"path": reports, "surf_vars": ["temp", "pressure"], **WINDOWS},
    }
    keys = [
        "experiment=weather",
        "data=mix",
        "+data@data.sources.globe=grid",
        "+data@data.sources.towns=stations",
    ]
    for name, options in sources.items():
        keys += data_keys(f"data.sources.{name}", **options)
        keys += [f"data.sources.{name}.masking.{kind}=0.4" for kind in ("spatial", "variable")]
    keys += ["+data.sources.towns.variable_name_mapping.temp=2t"]
    keys += ["+data.ratios.globe=2", "+data.batch_sizes.towns=7", *SMALL_MODEL, *ENSEMBLE]
    keys += ["model.encoder_depths=[1,1]", "model.decoder_depths=[1,1]"]
    keys += ["training.steps=6", "training.batch_size=5", "training.precision=fp64", "logging.every_steps=1"]
    return runs.compose(run_dir, *keys, *overrides)


@pytest.mark.slow
def test_a_grid_mixed_with_stations_keeps_both_promises(tmp_path, holed):
    points = globe(missing=0.1)[["2t", "msl"]].rename({"2t": "temp", "msl": "pressure"})
    points = points.stack(station=["latitude", "longitude"]).reset_index("station")
    towns = points.isel(station=range(0, 35, 7)).assign_coords(station=list("abcde"))
    towns.to_dataframe().to_csv(tmp_path / "towns.csv")
    files = holed, str(tmp_path / "towns.csv")
    scores = runner.run(mixed(tmp_path / "one", *files))["val"]
    assert {"globe/rmse/2t", "towns/crps/temp", "towns/spread_skill/pressure"} <= scores.keys()
    trained = [row for row in runs.rows(tmp_path / "one") if row["split"] == "train"]
    assert {row["towns/loss"] is None for row in trained} == {True, False}

    def at_stage(name, stage, *overrides):
        layout = ["training.processes=2", f"training.zero_stage={stage}", "training.micro_batch_size=2"]
        layout.append("training.blocks=[encoder_layers.*.blocks.*,decoder_layers.*.blocks.*]")
        return mixed(tmp_path / name, *files, *layout, *overrides)

    configs = [at_stage(f"stage{stage}", stage) for stage in range(4)]
    runs.train_all([*configs, at_stage("broken", 3, "training.stop_at_step=2"), at_stage("broken", 3)], 2)
    for stage in range(4):
        runs.assert_same_result(tmp_path / f"stage{stage}", tmp_path / "one")
    runs.assert_same_bits(tmp_path / "broken", tmp_path / "stage3")


@pytest.mark.slow
def test_memory_does_not_grow_with_the_time_axis(tmp_path):
    month = xr.load_dataset(real_data(ERA5))
    peaks = []
    for months in (1, 10):
        parts = [
            month.assign_coords(valid_time=month.valid_time + np.timedelta64(31 * n, "D"))
            for n in range(months)
        ]
        path = saved(xr.concat(parts, "valid_time"), tmp_path / f"{months}.nc")
        keys = on_grid(path, surf_vars=["t2m"], train_window=["2019-03-03", "2020-12-31"])
        keys += [
            "data.val_window=[2019-03-01,2019-03-02]",
            "training.steps=30",
            f"run_dir={tmp_path}/run{months}",
        ]
        runs.cli(*keys, "training.device=cpu", *runs.QUIET, cwd=tmp_path)
        peaks.append(1e6 * StoredRun(tmp_path / f"run{months}").rows[0]["memory/peak_mb"])
    # The added months hold 43 MB, in chunks of five months. Only the cache of states may fill up.
    assert peaks[1] - peaks[0] < 20e6, peaks


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_the_accelerator_trains_like_the_cpu(tmp_path, holed, precision):
    keys = [
        *on_grid(holed, **WINDOWS, **VARIABLES, rollout_steps=2),
        *SMALL_MODEL,
        *ENSEMBLE,
        "training.steps=4",
    ]
    expected = runs.train(tmp_path / "cpu", *keys)["val"]
    on_device = [ON_DEVICE, "training.processes=1", f"training.precision={precision}"]
    scores = runs.train(tmp_path / "device", *keys, *on_device)["val"]
    torch.testing.assert_close(scores["normalised_rmse"], expected["normalised_rmse"], rtol=0.02, atol=0)
