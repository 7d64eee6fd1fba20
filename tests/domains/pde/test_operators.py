"""Units, symmetries, losses that know the equation, other libraries' models, and exports."""

import numpy as np
import onnxruntime
import pytest
import torch

import runner
from runner.base.errors import InputError
from runner.cli.main import main
from runner.domains.pde import Darcy
from runner.domains.pde.darcy import solve
from runner.domains.pde.source import Form, Sample
from runner.domains.pde.symmetries import Symmetries
from tests.domains.pde.test_layouts import SMALL, U, write_meshes
from tests.domains.pde.test_rollout import BURGERS
from tests.support import runs
from tests.support.peers import with_peers

EXACT = [*SMALL, "data=fields", "training.steps=5", "training.precision=fp64", "data.num_val=3"]


def trained(folder, *keys, **arrays):
    folder.mkdir()
    np.savez(folder / "data.npz", **arrays)
    return runs.train(folder / "run", f"data.train={folder / 'data.npz'}", *EXACT, *keys)["val"]


def test_millimetres_far_from_the_origin_learn_what_metres_do(tmp_path):
    pos, y = U[:, :, 0, :2, 0], U[:, :, 1, 0, 0]
    metres, others = (
        trained(tmp_path / name, pos=own, y=y) for name, own in (("m", pos), ("mm", 1e3 * pos + 5e4))
    )
    assert others == pytest.approx(metres, rel=1e-6)


def test_a_pressure_in_pascals_does_not_drown_the_velocity(tmp_path):
    x, y = U[:, 0, ..., 0], U[:, 1, ..., :2]
    plain, pascals = (
        trained(tmp_path / name, "data.axes=nxyc", x=x, y=own)
        for name, own in (("plain", y), ("pa", y * [1, 1e3] + [0, 1e5]))
    )
    for key in ("loss", "rel_l2/y_0", "vrmse/y_1"):
        assert pascals[key] == pytest.approx(plain[key], rel=1e-5)


@pytest.mark.parametrize("key", range(8))
def test_a_turned_solution_solves_the_turned_problem(key):
    (sample,) = (data := Darcy(resolution=7, symmetries=["transpose", "flip_x", "flip_y"])).train.read([0])
    turned = Symmetries(data.options.symmetries, [], data.train.form)(sample, key)
    np.testing.assert_allclose(turned.y[..., 0], solve(turned.x[..., 0].astype(float)), atol=1e-7)
    assert (turned.x == sample.x).all() == (key == 0)


@pytest.mark.parametrize("key", range(4))
def test_vectors_turn_with_the_axes(key):
    names, vectors = ["transpose", "flip_y"], [["dx", "dy"]]
    form, field = Form((4, 4), 1, 2, 2, output_names=["dx", "dy"]), U[0, 0, ..., :1]
    turned = Symmetries(names, vectors, form)(
        Sample(field, np.concatenate(np.gradient(field, axis=(0, 1)), -1), ""), key
    )
    np.testing.assert_allclose(turned.y, np.concatenate(np.gradient(turned.x, axis=(0, 1)), -1))
    with pytest.raises(InputError, match="does not map"):
        Symmetries(names, vectors, Form((4, 5), 1, 2, 2, output_names=["dx", "dy"]))


def what_it_was_given(prediction, target, input, pos, time):
    return 0 * prediction.sum((1, 2)) + input.mean((1, 2)) + pos[:, -1, 0] + time


def test_a_loss_gets_the_input_positions_and_time_in_physical_units(tmp_path):
    arrays = {"tensor": 50 + U[:, :2, :, 0, 0], "x-coordinate": 100 * np.arange(4), "t-coordinate": [0, 7000]}
    np.savez(tmp_path / "line.npz", **arrays)
    config = runs.compose(
        tmp_path / "run", *EXACT[:-4], "data=trajectories", f"data.train={tmp_path / 'line.npz'}"
    )
    summary = runner.run(config | {"loss": {"_target_": f"{__name__}.what_it_was_given", "_partial_": True}})
    assert summary["val"]["loss"] == pytest.approx(arrays["tensor"][0, 0].mean() + 300 + 7000)


def test_a_model_that_takes_channels_first_gets_its_sizes_from_the_data(tmp_path):
    config = runs.compose(tmp_path, *runs.TINY_DARCY, "data.channels_first=true")
    runner.run(config | {"model": {"_target_": "torch.nn.Conv2d", "kernel_size": 3, "padding": 1}})
    assert runner.load(tmp_path, trust=True)(torch.ones(2, 6, 6, 1)).shape == (2, 6, 6, 1)


@pytest.mark.slow
def test_the_peers_operators_train_resume_and_load(tmp_path):
    assert all(last < first for first, last in with_peers("tests.domains.pde.peers_side", tmp_path).values())


@pytest.mark.slow
@pytest.mark.parametrize("case", ["transolver", "fno", "mesh", "trajectory"])
def test_onnxruntime_gives_the_models_outputs(tmp_path, case):
    grid, darcy = {"x": 3 + torch.rand(3, 6, 6, 1)}, [key for key in runs.TINY_DARCY if "model." not in key]
    meshes = [
        f"data.train={write_meshes(tmp_path / 'meshes')}",
        "data.input_key=load",
        "data.target_key=stress",
    ]
    keys, inputs = {
        "transolver": ([*runs.TINY_DARCY, "model.n_layers=1"], grid),
        "fno": ([*darcy, "model=fno", "model.modes=3", "model.n_layers=2"], grid),
        "mesh": (["data=fields", *meshes, *SMALL], {"x": torch.rand(3, 11, 1), "pos": torch.rand(3, 11, 3)}),
        "trajectory": ([*BURGERS, "model.n_layers=1", "training.steps=2"], {"x": torch.rand(5, 8, 2)}),
    }[case]
    runs.train(tmp_path / "run", *keys)
    assert not main(["export", str(tmp_path / "run"), "format=onnx", f"output={tmp_path / 'model.onnx'}"])
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    (output,) = session.run(None, {name: values.numpy() for name, values in inputs.items()})
    np.testing.assert_allclose(output, runner.load(tmp_path / "run")(**inputs).detach(), atol=1e-5)
