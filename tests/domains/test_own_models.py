"""The manual's examples of a potential, a forecast model and a whole domain of one's own."""

import ast
import json
import runpy
import shutil

import ase.build
import ase.io
import ase.neighborlist
import numpy as np
import pytest
import torch
import xarray as xr
import yaml
from ase.calculators.fd import calculate_numerical_forces, calculate_numerical_stress
from torch import nn

import runner
from runner.domains.atomistic import Calculator, Graph
from tests.domains.atomistic.harness import random_frame, write_system
from tests.domains.weather.harness import VARIABLES, WINDOWS, globe, saved
from tests.domains.weather.test_runs import on_grid
from tests.support.folders import ROOT
from tests.support.runs import cli, compose, summary, weights

EXAMPLES = ROOT / "docs" / "examples"
NETWORK = "docs.examples.own_potential.message_passing.MessagePassing"
FEW_FRAMES = ["experiment=potential", "data.cells=1", "data.num_train=6", "data.num_val=2"]


def potential(folder, *keys, **model):
    config = compose(folder, *FEW_FRAMES, "training.steps=3", "training.precision=fp64", *keys)
    return config | {"model": {"_target_": NETWORK, "num_types": None, "rcut": 3.2, "width": 4} | model}


def example(name, experiment, folder, *keys):
    """Trains it as the manual does, in a copy; returns its saved config."""
    shutil.copytree(EXAMPLES / name, folder, dirs_exist_ok=True)
    cli(
        "--config-dir",
        "conf",
        f"experiment={experiment}",
        "run_dir=run",
        "logging.plots=true",
        *keys,
        cwd=folder,
    )
    return yaml.safe_load((folder / "run" / "config.yaml").read_text())


@pytest.mark.slow
def test_message_passing_beats_its_baselines_and_keeps_the_promises(tmp_path):
    example("own_potential", "alloys", tmp_path, "data.num_train=64", "data.num_val=8", "training.steps=300")
    scores = summary(tmp_path / "run")["val"]
    assert (
        scores["rmse_f"] < 0.25 * scores["baseline/rmse_f"] and scores["rmse_e"] < scores["baseline/rmse_e"]
    )
    assert (tmp_path / "run/plots/parity.png").exists()
    runner.testing.check(potential(tmp_path, "sharding=zero3", "loss.start_pref_v=1"))


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("potential")
    runner.run(potential(folder))
    return folder


def alloy():
    atoms = ase.build.bulk("Cu", a=3.8, cubic=True)
    atoms.symbols[1] = "Au"
    atoms.rattle(0.1, seed=0)
    return atoms


def test_its_derivatives_are_those_of_its_energy(trained):
    with pytest.raises(runner.InputError, match="trust=True"):
        Calculator(trained)
    atoms = alloy()
    atoms.calc = calculator = Calculator(trained, trust=True)
    np.testing.assert_allclose(atoms.get_forces(), calculate_numerical_forces(atoms, 1e-5), atol=1e-8)
    np.testing.assert_allclose(atoms.get_stress(), calculate_numerical_stress(atoms, 1e-5), atol=1e-8)
    assert np.abs(atoms.get_forces()).max() > 1e-4

    def predict(shift, **more):
        return calculator.model.predict(atoms.symbols, atoms.positions + shift, atoms.cell.array, **more)

    step = 1e-5 * np.eye(12)[4].reshape(4, 3)
    slope = (predict(-step)["force"] - predict(step)["force"]).ravel() / 2e-5
    np.testing.assert_allclose(predict(0, hessian=True)["hessian"][4], slope, atol=1e-7)
    assert not calculator.model.predict(["Cu"], [[0, 0, 0]])["force"].any()


@pytest.mark.slow
def test_it_predicts_and_its_program_gives_the_same_energies(trained, tmp_path):
    cli("predict", trained, f"output={tmp_path}", cwd=tmp_path)
    frame, calculator = ase.io.read(tmp_path / "predictions.extxyz"), Calculator(trained, trust=True)
    np.testing.assert_allclose(frame.get_forces(), calculator.get_forces(frame), atol=1e-7)

    cli("export", trained, "format=program", "output=model.pt2", cwd=tmp_path)
    atoms = alloy().repeat((2, 1, 1))
    pairs = map(torch.from_numpy, ase.neighborlist.neighbor_list("ijD", atoms, 3.2))
    types = torch.tensor([calculator.model.type_map.index(symbol) for symbol in atoms.symbols])
    graph = Graph(types, torch.zeros_like(types), *pairs)
    energies = torch.export.load(tmp_path / "model.pt2").module()(*graph).detach()
    np.testing.assert_allclose(energies, calculator.get_potential_energies(atoms), atol=1e-12)


def test_it_is_fine_tuned_on_its_own_order_of_types(trained, tmp_path):
    start = [f"init_from={trained}", "training.steps=0", "data.elements=[Au,Cu]"]
    runner.run(potential(tmp_path / "kept", *start, "init.bias=keep"))
    kept, before = (
        {name: each for name, each in weights(run).items() if name.startswith(("network.", "fitting."))}
        for run in (tmp_path / "kept", trained)
    )
    torch.testing.assert_close(kept, before, atol=0, rtol=0)
    runner.run(potential(tmp_path / "more", *start, "data.elements=[Ag,Cu]", "init.fresh=[embedding]"))
    assert runner.load(tmp_path / "more", trust=True).type_map == ["Cu", "Au", "Ag"]
    with pytest.raises(runner.InputError, match="none of DeePMD's models"):
        runner.run(compose(tmp_path / "other", *FEW_FRAMES, *start))


@pytest.mark.slow
def test_it_learns_from_hessians_with_the_kalman_filter_and_beside_other_tasks(tmp_path):
    write_system(tmp_path / "data", [random_frame(seed, 3, hessian=81) for seed in range(2)])
    files = {
        "_target_": "runner.domains.atomistic.Atoms",
        "train": f"{tmp_path}/data",
        "val": f"{tmp_path}/data",
    }
    assert "rmse_h" in runner.run(potential(tmp_path / "h", "loss.start_pref_h=1") | {"data": files})["val"]
    assert runner.run(potential(tmp_path / "lkf", "optimizer=lkf"))["status"] == "finished"
    config = potential(tmp_path / "both")
    tasks = {"alloys": {"data": config.pop("data")}, "files": {"data": files}}
    runner.run(config | {"tasks": tasks, "shared": ["network"]})
    assert runner.load(tmp_path / "both", branch="files", trust=True).type_map == ["Cu", "Au", "O", "H", "C"]


class Summed(nn.Linear):
    rcut = 3.0

    def __init__(self, type_map, **_):
        super().__init__(3, len(type_map))

    def forward(self, graph):
        return super().forward(graph.vectors).sum()[None]


@pytest.mark.parametrize(
    ("keys", "model", "message"),
    [
        (
            [],
            {"_target_": f"{__name__}.Summed", "type_map": None},
            r"one energy for each atom, of shape \(4,\), not \(1,\)",
        ),
        ([], {"_target_": "torch.nn.Identity"}, "an attribute rcut"),
        ([], {"num_types": 1}, "model.num_types=1"),
        (["loss=denoise"], {}, "Yours can take loss=ener"),
        (["training.compile=true"], {}, "differentiated twice"),
    ],
)
def test_mistakes_with_a_potential(tmp_path, keys, model, message):
    with pytest.raises(runner.InputError, match=message):
        runner.run(potential(tmp_path, *keys, **model))


@pytest.mark.slow
def test_a_convolution_beats_its_baselines_and_keeps_the_promises(tmp_path):
    config = example("own_forecast", "convolution", tmp_path)
    scores = summary(tmp_path / "run")["val"]
    for field in ("2t", "msl", "t_850", "z_500"):
        assert scores[f"rmse/{field}"] < min(
            scores[f"{b}_rmse/{field}"] for b in ("persistence", "climatology")
        )
    assert (tmp_path / "run/plots/map_2t.png").exists()
    config["data"] |= {"num_train": 9, "num_val": 3, "rollout_steps": 2}
    config["training"]["zero_stage"] = 3
    runner.testing.check(config)


class Persistence(nn.Module):
    """Repeats the latest state, which lies before the one static field."""

    def __init__(self, in_channels, out_channels):
        super().__init__()
        assert in_channels == 2 * out_channels + 1
        self.latest, self.gain = slice(out_channels, -1), nn.Parameter(torch.ones(1))

    def forward(self, fields):
        return self.gain * fields[:, self.latest]


def forecaster(folder, path, *keys, **model):
    config = compose(folder, *on_grid(path, **WINDOWS, **VARIABLES), "training.steps=0", *keys)
    sizes = {"in_channels": None, "out_channels": None}
    return config | {"model": {"_target_": f"{__name__}.Persistence", **sizes} | model}


@pytest.mark.slow
def test_a_forecast_model_gets_channels_the_roll_out_and_files(tmp_path):
    path = saved(globe(), tmp_path / "globe.nc")
    scores = runner.run(forecaster(tmp_path / "run", path, "data.val_rollout_steps=2"))["val"]
    for field in ("2t", "z_850", "t_500/12h"):
        assert scores[f"rmse/{field}"] == pytest.approx(scores[f"persistence_rmse/{field}"], rel=1e-3)
    cli("predict", "run", "steps=3", cwd=tmp_path)
    forecast = xr.load_dataset(tmp_path / "run/predictions/predictions.nc")
    np.testing.assert_allclose(forecast["2t"][0, 2], globe()["2t"].sel(time=forecast.time[0]), rtol=1e-6)
    model, states = runner.load(tmp_path / "run", trust=True), globe().isel(time=[12, 13])
    np.testing.assert_allclose(model.forecast(states, "2001-03-01T06", steps=3)["t"][:, 0], forecast["t"][0])

    later = ["data.train_window=[2001-02-27,2001-02-28]", f"init_from={tmp_path}/run"]
    runner.run(forecaster(tmp_path / "tuned", path, *later))
    torch.testing.assert_close(weights(tmp_path / "tuned"), weights(tmp_path / "run"), atol=0, rtol=0)


def test_a_forecast_model_trains_on_gaps_and_its_mistakes_are_named(tmp_path):
    path = saved(globe(missing=0.2), tmp_path / "holed.nc")
    conv = {"_target_": "torch.nn.Conv2d", "kernel_size": 3}
    keys = ["training.steps=2", "data.masking.spatial=0.5"]
    assert runner.run(forecaster(tmp_path / "run", path, *keys, **conv, padding=1))["objective"] > 0
    with pytest.raises(runner.InputError, match=r"to \(4, 6, 3, 5\), where \(4, 6, 5, 7\) is needed"):
        runner.run(forecaster(tmp_path / "small", path, **conv))
    with pytest.raises(runner.InputError, match=r"model\.in_channels=6: the data has 13"):
        runner.run(forecaster(tmp_path / "narrow", path, in_channels=6))


def test_the_example_domain_is_short_and_imports_only_public_names():
    text = (EXAMPLES / "own_domain" / "waves.py").read_text()
    imports = [node for node in ast.walk(ast.parse(text)) if isinstance(node, ast.ImportFrom | ast.Import)]
    (ours,) = [node for node in imports if "runner" in ast.unparse(node)]
    assert ours.module == "runner.contracts" and {n.name for n in ours.names} <= set(runner.contracts.__all__)
    assert len(text.splitlines()) < 150


@pytest.mark.slow
def test_the_example_domain_keeps_the_promises_and_resumes_after_its_file_moves(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    runpy.run_path(str(EXAMPLES / "own_domain" / "write_waves.py"))
    config = example("own_domain", "waves", tmp_path, "training.stop_at_step=150")
    runner.testing.check(config)
    cli("--config-dir", "conf", "experiment=waves", "run_dir=whole", cwd=tmp_path)
    assert (
        "smallest valid value is 1" in cli("resume", "run", "data.num_val=0", cwd=tmp_path, status=2).stderr
    )
    assert "another experiment" in cli("resume", "run", "data.num_val=8", cwd=tmp_path, status=2).stderr

    (tmp_path / "waves.npy").rename(tmp_path / "moved.npy")
    cli("resume", "run", "data.path=moved.npy", cwd=tmp_path)
    torch.testing.assert_close(weights(tmp_path / "run"), weights(tmp_path / "whole"), atol=0, rtol=0)
    scores = json.loads(cli("evaluate", "run", "data.path=moved.npy", cwd=tmp_path).stdout.splitlines()[-1])
    assert scores["rmse"] < 0.2 * scores["persistence/rmse"]
    cli("predict", "run", "data.path=moved.npy", "steps=8", cwd=tmp_path)
    errors = np.load("run/predictions/predictions.npy") - np.load("moved.npy")[-16:, 1:]
    assert np.sqrt(np.mean(errors**2)) == pytest.approx(scores["rmse"], rel=1e-4)
