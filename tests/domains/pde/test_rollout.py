"""Trajectories: their solver, scores, predictions and promises."""

import h5py
import numpy as np
import pytest
import torch

import runner
from runner.domains.pde.burgers import solve
from runner.store.stored_run import StoredRun
from runner.testing import check
from tests.domains.pde.test_data import write_hdf5
from tests.domains.pde.test_layouts import SMALL, U, the_well
from tests.support import runs
from tests.support.devices import ON_DEVICE
from tests.support.folders import real_data

BURGERS = ["experiment=burgers", "data.num_train=5", "data.num_val=3", "data.frames=6", "data.resolution=8"]
BURGERS += [
    "model.width=4",
    "model.modes=3",
    "data.history=2",
    "data.rollout_steps=2",
    "training.batch_size=4",
]


def test_the_solutions_obey_burgers_equation():
    x, step = np.arange(512) / 512, 1e-5
    before, u, after = solve(np.sin(2 * np.pi * x) / 2, 0.02, 0.3 + step * np.arange(-1, 2))
    first, second = (np.fft.irfft(np.fft.rfft(u) * (2j * np.pi * np.arange(257)) ** n) for n in (1, 2))
    np.testing.assert_allclose((after - before) / (2 * step) + u * first, 0.02 * second, atol=1e-6)


@pytest.mark.slow
def test_scores_and_predictions_are_those_of_a_roll_out_by_hand(tmp_path):
    write_hdf5(tmp_path / "flow.h5", u=U)
    keys = ["data=trajectories", f"data.train={tmp_path / 'flow.h5'}", "data.axes=ntxyc", "data.history=2"]
    scores = runs.train(
        tmp_path / "run", *keys, "data.num_val=3", *SMALL, "training.precision=fp64", "logging.plots=true"
    )["val"]
    model, frames, truth = runner.load(tmp_path / "run"), list(torch.tensor(U[7:, :2]).unbind(1)), U[7:, 2:]
    for _ in range(8):
        frames.append(model(torch.cat(frames[-2:], -1)).detach())
    rolled = torch.stack(frames[2:], 1).numpy()
    for side, error in (("rollout", rolled[:, :5] - truth), ("persistence", U[7:, 1:2] - truth)):
        squares, norms = (np.square(each).mean((2, 3)) for each in (error, truth))
        expected = {
            "rel_l2": np.sqrt(squares.sum((1, 2)) / norms.sum((1, 2))).mean(),
            "nrmse": np.sqrt(squares / norms).mean(),
            "vrmse": np.sqrt(squares / (truth.var((2, 3), ddof=1) + 1e-7)).mean(),
            "rel_l2/step_4": np.sqrt(squares.sum(2) / norms.sum(2))[:, 3].mean(),
        }
        assert {key: scores[f"{side}/{key}"] for key in expected} == pytest.approx(expected)
    assert {"space_time.png", "error_by_step.png"} < {path.name for path in tmp_path.glob("run/plots/*")}
    write_hdf5(tmp_path / "start.h5", u=U[7:, :2])
    runs.cli(
        "predict", "run/model.safetensors", "data.val=start.h5", "data.axes=ntxyc", "steps=8", cwd=tmp_path
    )
    with h5py.File(tmp_path / "predictions/predictions.h5") as file:
        np.testing.assert_allclose(file["prediction"], rolled, atol=1e-9)


@pytest.mark.slow
def test_trajectories_keep_the_promises(tmp_path):
    the_well(path := tmp_path / "well.hdf5")
    keys = [
        "data=trajectories",
        f"data.train={path}",
        "data.num_val=3",
        "data.history=2",
        "data.rollout_steps=2",
    ]
    check(runs.compose("", *keys, "data.symmetries=[transpose,flip_x]", *SMALL))


@pytest.mark.gpu
def test_the_device_rolls_out_like_the_cpu(tmp_path):
    keys = [*BURGERS, "training.steps=3", "training.precision=fp64", "optimizer=adam", "logging.plots=true"]
    runs.train(tmp_path / "cpu", *keys)
    runs.train(tmp_path / "device", *keys, ON_DEVICE)
    runs.assert_same_result(tmp_path / "device", tmp_path / "cpu", 1e-7)


@pytest.mark.slow
def test_memory_does_not_grow_with_the_trajectories_in_a_file(tmp_path):
    def peak(count):
        with h5py.File(path := tmp_path / f"{count}.h5", "w") as file:
            file["tensor"] = np.broadcast_to(
                np.random.default_rng(0).random((40, 512), np.float32), (count, 40, 512)
            )
        keys = [
            "experiment=burgers",
            "data=trajectories",
            f"data.train={path}",
            "data.num_val=2",
            "training.steps=2",
        ]
        runs.cli(*keys, *runs.QUIET, f"run_dir=run_{count}", cwd=tmp_path, env=runs.environment())
        return max(row.get("memory/peak_mb", 0) for row in StoredRun(tmp_path / f"run_{count}").rows)

    assert 0 < peak(2000) < peak(200) + 30  # The file grows by 147 MB.


@pytest.mark.slow
def test_persistence_on_the_real_burgers_files(tmp_path):
    paths = [
        f"data.{key}={real_data(f'fields/burgers_{name}_16.pt')}"
        for key, name in (("train", "train"), ("val", "test"))
    ]
    scores = runs.train(tmp_path, "experiment=burgers", "data=trajectories", *paths, "training.steps=300")[
        "val"
    ]
    assert [scores["persistence/rel_l2"], scores["persistence/rel_l2/step_16"]] == pytest.approx(
        [0.4526, 0.8651], abs=5e-5
    )
    assert scores["rollout/rel_l2"] < 0.1
