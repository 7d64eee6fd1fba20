"""Cells without a value are an input to the model, and are left out of statistics, loss and metrics."""

import h5py
import numpy as np
import pytest
import torch

import runner
from runner.base.errors import InputError
from runner.domains.pde import MSE, Fields, RelativeL2
from runner.domains.pde.source import Form, Sample
from runner.domains.pde.symmetries import Symmetries
from tests.domains.pde.test_layouts import SMALL, everything
from tests.support import runs
from tests.support.devices import ON_DEVICE

RANDOM = np.random.default_rng(0)
X, Y = RANDOM.random((10, 6, 6)), 5 + RANDOM.normal(size=(10, 6, 6))
HOLES = RANDOM.random((10, 6, 6)) < 0.2
EXACT = [*SMALL, "data=fields", "training.precision=fp64", "data.num_val=3"]


def trained(folder, *keys, **arrays):
    folder.mkdir()
    np.savez(folder / "data.npz", **arrays)
    return runs.train(folder / "run", f"data.train={folder / 'data.npz'}", *EXACT, *keys)["val"]


def holed(values, fill=np.nan):
    return np.where(HOLES, fill, values)


def flow_around_obstacles(count, frames=6, size=12):
    """Returns a dye, (count, frames, size, size), that drifts and spreads around a block with NaN inside."""
    random, places = np.random.default_rng(1), np.arange(size)
    solid = np.zeros((count, size, size), bool)
    for sample, (row, column) in zip(solid, random.integers(2, size - 5, (count, 2)), strict=True):
        sample[row : row + 3, column : column + 3] = True
    phases = 2 * np.pi * (places / size + random.random((2, count, 1)))
    states = [2 + np.sin(phases[0])[:, :, None] + np.sin(phases[1])[:, None] / 2]
    for _ in range(frames - 1):
        dye, change = states[-1], 0
        for shift, axis, rate in ((1, 1, 0.6), (-1, 1, 0.1), (1, 2, 0.1), (-1, 2, 0.1)):
            change += rate * (np.roll(dye, shift, axis) - dye) * ~np.roll(solid, shift, axis)
        states.append(dye + change)
    return np.where(solid[:, None], np.nan, np.stack(states, 1))


@pytest.mark.slow
def test_flow_around_an_obstacle_beats_persistence_and_its_metrics_are_numpys(tmp_path):
    np.savez(tmp_path / "flow.npz", dye=(flow := flow_around_obstacles(40)))
    keys = ["experiment=burgers", "data=trajectories", f"data.train={tmp_path}/flow.npz", "data.axes=ntxy"]
    keys += [
        "model.modes=4",
        "model.width=8",
        "model.n_layers=2",
        "training.batch_size=8",
        "training.steps=300",
    ]
    scores = runs.train(tmp_path / "run", *keys, "data.history=1", "logging.plots=true")["val"]
    assert scores["rollout/rmse"] < 0.3 * scores["persistence/rmse"]
    model, frames, truth = (
        runner.load(tmp_path / "run"),
        [torch.tensor(flow[36:, 0, ..., None]).float()],
        flow[36:, 1:],
    )
    for _ in range(5):
        frames.append(model(frames[-1]).detach())
    rolled = torch.stack(frames[1:], 1)[..., 0].numpy()
    np.testing.assert_array_equal(np.isnan(rolled), np.isnan(truth))
    for side, error in (("rollout", rolled - truth), ("persistence", flow[36:, :1] - truth)):
        squares, norms = (np.nansum(np.square(each), (2, 3)) for each in (error, truth))
        expected = {
            "rmse": np.sqrt(np.nanmean(error**2)),
            "rel_l2": np.sqrt(squares.sum(1) / norms.sum(1)).mean(),
            "nrmse": np.sqrt(squares / norms).mean(),
            "vrmse": np.sqrt(np.nanmean(error**2, (2, 3)) / (np.nanvar(truth, (2, 3), ddof=1) + 1e-7)).mean(),
        }
        assert {key: scores[f"{side}/{key}"] for key in expected} == pytest.approx(expected, rel=1e-4)
    assert float(model.input_mean) == pytest.approx(np.nanmean([flow[:36, :-1], flow[:36, 1:]]))
    runs.cli("predict", "run", "steps=7", cwd=tmp_path)
    with h5py.File(tmp_path / "run/predictions/predictions.h5") as file:
        np.testing.assert_allclose(file["prediction"][:, :5, ..., 0], rolled, rtol=1e-4)
        np.testing.assert_array_equal(np.isnan(file["prediction"][:, 6, ..., 0]), np.isnan(flow[36:, 0]))
        assert file["time"][0].tolist() == [1, 2, 3, 4, 5, 6, 7]


def test_nan_a_fill_value_and_a_mask_are_the_same(tmp_path):
    plain = trained(tmp_path / "nan", x=holed(X), y=holed(Y))
    ways = {
        "huge": ([], {"x": holed(X, 1e20), "y": holed(Y, 9.96921e36)}),
        "declared": (["data.fill_values=[-999]"], {"x": holed(X, -999), "y": holed(Y, -999)}),
        "mask": (["data.mask_key=fluid"], {"x": holed(X, 7), "y": holed(Y, 1e6), "fluid": ~HOLES}),
    }
    for name, (keys, arrays) in ways.items():
        assert trained(tmp_path / name, *keys, **arrays) == plain
    error = (
        runner.load(tmp_path / "nan/run")(torch.tensor(holed(X)[7:, ..., None])).detach().numpy()[..., 0]
        - Y[7:]
    )
    assert plain["rmse"] == pytest.approx(np.sqrt(np.nanmean(error**2)))
    assert plain["loss"] == pytest.approx(plain["rel_l2"])
    assert plain["baseline/rmse"] == pytest.approx(
        np.sqrt(np.nanmean((np.nanmean(holed(Y)[:7], 0) - holed(Y)[7:]) ** 2))
    )


def test_huge_values_are_data_unless_they_stand_alone(tmp_path):
    def solution(values, **keys):
        np.savez(tmp_path / "a.npz", x=X, y=values)
        return everything(Fields(train=str(tmp_path / "a.npz"), **keys).val)[0, ..., 0]

    np.testing.assert_array_equal(solution(1e19 * Y), 1e19 * Y[9])
    with pytest.raises(InputError, match=r"only 0 and 1e\+20.*data\.fill_values"):
        solution(holed(0 * Y, 1e20))
    np.testing.assert_array_equal(solution(holed(0 * Y, 1e20), fill_values=[]), holed(0 * Y, 1e20)[9])
    np.testing.assert_array_equal(solution(holed(1e11 * Y, 9.96921e36)), holed(1e11 * Y)[9])
    with pytest.raises(InputError, match=r"only 1e\+20.*data\.fill_values"):
        solution(np.full_like(Y, 1e20))


@pytest.mark.parametrize("order", [("[]", "null"), ("null", "[]")])
def test_cached_statistics_are_those_of_the_runs_own_fill_values(tmp_path, order):
    np.savez(tmp_path / "a.npz", x=X, y=holed(Y, 1e20))
    keys = [*EXACT, f"data.train={tmp_path}/a.npz", f"stats.file={tmp_path}/s.h5", "training.stop_at_step=0"]
    for number, fills in enumerate(order):
        runs.train(tmp_path / str(number), *keys, f"data.fill_values={fills}")
        expected = np.nanmean(holed(Y, np.nan if fills == "null" else 1e20)[:7])
        assert float(runner.load(tmp_path / str(number)).output_mean) == pytest.approx(expected)


def test_a_symmetry_keeps_a_missing_component_from_the_other():
    form = Form((2, 2), 0, 2, 2, input_names=(), output_names=("u", "v"))
    flow = np.array([[[np.nan, 1], [2, 3]], [[4, 5], [6, 7]]])
    turned = Symmetries(["flip_x", "transpose"], [["u", "v"]], form)(Sample(flow[..., :0], flow, ""), 3)
    np.testing.assert_array_equal(turned.y, [[[5, -4], [1, np.nan]], [[7, -6], [3, -2]]])


def test_scattered_sensors_add_no_error_of_differences():
    weights = torch.zeros(10, 6, 6, 1).double()
    weights[:, 2, 3] = weights[1:] = 1
    prediction, target = torch.tensor(X[..., None], requires_grad=True), torch.tensor(Y[..., None])
    losses = RelativeL2(gradient_weight=1)(prediction, target, weights)
    assert losses[0].item() == pytest.approx(abs(X[0, 2, 3] / Y[0, 2, 3] - 1))
    torch.testing.assert_close(losses[1:], RelativeL2(gradient_weight=1)(prediction, target)[1:])
    assert torch.autograd.grad(losses.sum(), prediction)[0].isfinite().all()


def test_an_architecture_without_the_masks_channel_is_refused(tmp_path):
    trained(tmp_path / "a", x=X, y=Y)
    with pytest.raises(InputError, match="no input channel for the mask"):
        trained(tmp_path / "b", f"init_from={tmp_path}/a/run", "init.architecture=true", x=X, y=holed(Y))


def test_holes_that_only_the_solution_shows_must_be_given_to_the_model(tmp_path):
    scores = trained(tmp_path / "a", x=X, y=holed(Y))
    model, given = runner.load(tmp_path / "a/run"), torch.tensor(X[7:, ..., None])
    prediction = model(given, missing=torch.tensor(HOLES[7:, ..., None])).detach().numpy()
    assert scores["rmse"] == pytest.approx(np.sqrt(np.nanmean((prediction[..., 0] - Y[7:]) ** 2)))
    with pytest.raises(ValueError, match="missing=MASK"):
        model(given)
    np.savez(tmp_path / "new.npz", x=X[7:], fluid=~HOLES[7:])
    assert "data.mask_key" in runs.cli("predict", "a/run", "data.val=new.npz", cwd=tmp_path, status=2).stderr
    runs.cli("predict", "a/run", "data.val=new.npz", "data.mask_key=fluid", cwd=tmp_path)
    with h5py.File(tmp_path / "a/run/predictions/predictions.h5") as file:
        np.testing.assert_allclose(file["prediction"], prediction)


def test_without_the_mask_as_an_input_a_model_predicts_everywhere(tmp_path):
    scores = trained(tmp_path / "a", "data.mask_input=false", "loss=mse", x=X, y=holed(Y))
    error = runner.load(tmp_path / "a/run")(torch.tensor(X[7:, ..., None])).detach().numpy()[..., 0] - Y[7:]
    assert np.isfinite(error).all()
    squares = np.nanmean(np.where(HOLES[7:], np.nan, error) ** 2, (1, 2)) / np.nanvar(holed(Y)[:7], ddof=1)
    assert scores["loss"] == pytest.approx(squares.mean())


def test_a_model_of_complete_fields_refuses_an_input_with_holes(tmp_path):
    with pytest.raises(InputError, match=r"sample 7: .* data\.mask_input=true"):
        trained(tmp_path / "a", x=np.r_[X[:7], holed(X)[7:]], y=Y)
    assert np.isfinite(
        trained(tmp_path / "b", "data.mask_input=true", x=np.r_[X[:7], holed(X)[7:]], y=Y)["rmse"]
    )


MOVING = np.where(RANDOM.random((6, 4, 9, 2)) < 0.25, np.nan, 1 + RANDOM.random((6, 4, 9, 2)))


def moving_holes(folder):
    np.savez(folder / "moving.npz", u=MOVING)
    keys = ["data=trajectories", f"data.train={folder}/moving.npz", "data.axes=ntxc", "data.rollout_steps=2"]
    return [*SMALL, *keys, "data.num_val=2", "training.precision=fp64"]


def test_holes_that_move_and_differ_by_channel_are_given_at_each_step(tmp_path):
    scores = runs.train(tmp_path / "run", *moving_holes(tmp_path))["val"]
    model, frame, errors = runner.load(tmp_path / "run"), torch.tensor(MOVING[4:, 0]), []
    for truth in torch.tensor(MOVING[4:, 1:]).unbind(1):
        frame = model(frame, missing=truth.isnan()).detach()
        errors.append((frame - truth).numpy())
    assert scores["rollout/rmse"] == pytest.approx(np.sqrt(np.nanmean(np.square(errors))))
    assert scores["rollout/rmse/u_1"] == pytest.approx(np.sqrt(np.nanmean(np.square(errors)[..., 1])))
    runs.train(tmp_path / "single", *moving_holes(tmp_path), "training.micro_batch_size=1")
    runs.assert_same_result(tmp_path / "single", tmp_path / "run", 1e-11)


@pytest.mark.gpu
def test_the_device_treats_holes_like_the_cpu(tmp_path):
    runs.train(tmp_path / "cpu", *moving_holes(tmp_path), "logging.plots=true")
    runs.train(tmp_path / "device", *moving_holes(tmp_path), "logging.plots=true", ON_DEVICE)
    runs.assert_same_result(tmp_path / "device", tmp_path / "cpu", 1e-7)


@pytest.mark.parametrize("loss", [MSE(), RelativeL2(), RelativeL2(gradient_weight=0.5)])
def test_no_loss_depends_on_a_cell_of_weight_zero(loss):
    weights = torch.tensor(~HOLES[..., None]).double()
    prediction, target = (torch.tensor(each[..., None]) for each in (X, Y))
    torch.testing.assert_close(
        loss(prediction * weights, target + 9 * (1 - weights), weights), loss(prediction, target, weights)
    )
    torch.testing.assert_close(
        loss(prediction, target, 3 * torch.ones_like(weights)), loss(prediction, target)
    )


@pytest.mark.slow
def test_an_exported_program_keeps_the_holes(tmp_path):
    trained(tmp_path / "a", x=holed(X), y=holed(Y))
    runs.cli("export", "a/run", "format=program", "output=model.pt2", cwd=tmp_path)
    given = torch.tensor(holed(X)[..., None])
    program = torch.export.load(tmp_path / "model.pt2").module()
    torch.testing.assert_close(program(x=given), runner.load(tmp_path / "a/run")(given), equal_nan=True)
