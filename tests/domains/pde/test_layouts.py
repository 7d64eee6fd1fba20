"""Each collection's layout, made small, gives the samples of its plain form."""

import h5py
import meshio
import numpy as np
import pytest
import scipy.io
import torch

import runner
from runner.base.errors import InputError
from runner.config.recipes import build
from runner.domains.pde import Fields, Trajectories
from tests.domains.pde.test_data import write_hdf5
from tests.support import runs
from tests.support.folders import real_data

U = np.random.default_rng(0).random((10, 7, 4, 4, 3))
"""(trajectories, times, x, y, channels)."""
SMALL = ["model.n_layers=1", "model.n_hidden=8", "model.n_head=2", "model.slice_num=3", "training.steps=2"]


def everything(source, part="y"):
    return np.array([getattr(sample, part) for sample in source.read(range(len(source)))])


def the_well(path):
    with h5py.File(path, "w") as file:
        file.create_group("dimensions").attrs["spatial_dims"] = ["x", "y"]
        file.update(
            {
                "dimensions/time": np.arange(7) / 2,
                "dimensions/x": np.arange(4.0),
                "dimensions/y": np.arange(4.0),
            }
        )
        groups = {
            "t0_fields": {"pressure": (U[..., 0], 1, 1), "depth": (U[0, 0, :, :1, 0], 0, 0)},
            "t1_fields": {"velocity": (U[..., 1:], 1, 1)},
            "t2_fields": {},
            "scalars": {"reynolds": (np.arange(10.0), 1, 0)},
        }
        for group, arrays in groups.items():
            file.create_group(group).attrs["field_names"] = list(arrays)
            for name, (values, by_sample, by_time) in arrays.items():
                file[group][name] = values
                file[group][name].attrs.update(sample_varying=bool(by_sample), time_varying=bool(by_time))


LINE = U[:, :, :, 0, :1]
TRAJECTORIES = {
    "burgers.pt": (
        lambda path: torch.save(
            {"x": torch.tensor(LINE[:, 0, :, 0]), "y": torch.tensor(LINE[..., 0]), "visc": torch.ones(1, 1)},
            path,
        ),
        LINE,
        -1,
    ),
    "navier_stokes.mat": (
        lambda path: scipy.io.savemat(path, {"u": np.moveaxis(U[..., 0], 1, -1)}),
        U[..., :1],
        -1,
    ),
    "navier_stokes_v73.mat": (
        lambda path: write_hdf5(path, b"MATLAB 7.3", u=np.moveaxis(U[..., 0], 1, -1).T),
        U[..., :1],
        -1,
    ),
    "advection.hdf5": (
        lambda path: write_hdf5(path, tensor=LINE[..., 0], **{"t-coordinate": np.arange(8)}),
        LINE,
        0,
    ),
    "compressible.hdf5": (
        lambda path: write_hdf5(path, Vx=U[..., 2], density=U[..., 0], pressure=U[..., 1]),
        U,
        0,
    ),
    "shallow_water.h5": (
        lambda path: write_hdf5(
            path,
            **{f"{n:04}/{k}": v for n in range(10) for k, v in (("data", U[n]), ("grid/x", np.arange(4)))},
        ),
        U,
        0,
    ),
    "well.hdf5": (the_well, U, -1),
}


@pytest.mark.parametrize("name", TRAJECTORIES)
def test_trajectories_are_split_whole_and_cut_into_windows(tmp_path, name):
    write, plain, held_out = TRAJECTORIES[name]
    write(tmp_path / name)
    data = Trajectories(train=str(tmp_path / name), history=2, rollout_steps=2)
    np.testing.assert_array_equal(everything(data.val), plain[[held_out]])
    windows = [each[start : start + 4] for each in np.delete(plain, held_out, 0) for start in range(4)]
    np.testing.assert_array_equal(everything(data.train), windows)
    coarse = Trajectories(train=str(tmp_path / name), time_subsample=3, subsample=2)
    np.testing.assert_array_equal(
        everything(coarse.val)[0], plain[held_out][(np.s_[::3], *[np.s_[::2]] * (plain.ndim - 3))]
    )


def test_the_wells_constant_fields_and_scalars_are_inputs(tmp_path):
    the_well(tmp_path / "well.hdf5")
    data = Trajectories(train=str(tmp_path / "well.hdf5"))
    assert (data.train.form.input_names, data.train.form.output_names) == (
        ["depth", "reynolds"],
        ["pressure", "velocity_0", "velocity_1"],
    )
    np.testing.assert_array_equal(
        everything(data.val, "x")[0], np.stack(np.broadcast_arrays(U[0, 0, :, :1, 0], np.full((4, 4), 9)), -1)
    )


def test_an_unknown_time_axis_is_refused_until_it_is_named(tmp_path):
    np.save(tmp_path / "flow.npy", U.transpose(4, 2, 3, 1, 0))
    with pytest.raises(InputError, match=r"time axis is not known.*data\.axes"):
        Trajectories(train=str(tmp_path / "flow.npy"))
    np.testing.assert_array_equal(everything(Trajectories(train=str(tmp_path), axes="cxytn").val), U[-1:])


CURVED, Q, POINTS = U[:, 0, ..., :2], U[:, :5, ..., 2], U[:, :, 0, 0]
PRESETS = {
    "elasticity": (
        {
            "Random_UnitCell_XY_10": POINTS[..., :2].transpose(1, 2, 0),
            "Random_UnitCell_sigma_10": POINTS[..., 2].T,
        },
        POINTS[8:, :, :2],
        POINTS[8:, :, 2:],
    ),
    "airfoil": (
        {"NACA_Cylinder_X": CURVED[..., 0], "NACA_Cylinder_Y": CURVED[..., 1], "NACA_Cylinder_Q": Q},
        CURVED[5:7],
        Q[5:7, 4, ..., None],
    ),
    "pipe": (
        {"Pipe_X": CURVED[..., 0], "Pipe_Y": CURVED[..., 1], "Pipe_Q": Q[:, :3]},
        CURVED[5:7],
        Q[5:7, 0, ..., None],
    ),
    "plasticity": (
        {"input": U[:, 0, :, 0, 0], "output": np.moveaxis(U, 1, 3)},
        None,
        U[8:].reshape(14, 4, 4, 3),
    ),
    "navier_stokes": (
        {"u": np.tile(np.moveaxis(U[..., 0], 1, -1), 2)},
        None,
        np.tile(U[8:, ..., :1], (1, 2, 1, 1, 1)),
    ),
}


@pytest.mark.parametrize("name", PRESETS)
def test_the_papers_presets_read_their_files_and_train(tmp_path, name):
    arrays, positions, solutions = PRESETS[name]
    if positions is None:
        scipy.io.savemat(path := tmp_path / "data.mat", arrays)
    else:
        (path := tmp_path / "data").mkdir()
        for key, values in arrays.items():
            np.save(path / key, values)
    keys = [f"experiment={name}", f"data.train={path}", "data.num_train=5", "data.num_val=2", *SMALL]
    val = build(runs.compose("", *keys)["data"]).val
    np.testing.assert_array_equal(everything(val), solutions)
    assert positions is None or (everything(val, "pos") == positions).all()
    if name == "plasticity":
        assert everything(val, "time")[:7] == pytest.approx(np.linspace(0, 1, 7))
        assert (everything(val, "x")[0] == U[8, 0, :, :1, :1]).all()
    assert runs.train(tmp_path / "run", *keys)["objective"] > 0


@pytest.mark.parametrize("normalises", [True, False])
def test_coordinates_are_not_taken_for_an_input_and_its_solution(tmp_path, normalises):
    np.savez(tmp_path / "foil.npz", X=CURVED[..., 0], Y=CURVED[..., 1], Q=Q[:, 0])
    keys = {"train": str(tmp_path / "foil.npz"), "normalise_coordinates": normalises}
    with pytest.raises(InputError, match=r"data\.position_key=\[X,Y\]"):
        Fields(**keys)
    form = Fields(**keys, refuse_ambiguous=False).train.form
    assert (form.input_names, form.output_names) == (["X"], ["Y"])


def test_only_predicting_does_without_a_solution(tmp_path):
    np.savez(tmp_path / "input.npz", x=LINE[:, 0, :, 0])
    keys = {"train": None, "val": str(tmp_path / "input.npz")}
    assert Fields(**keys, purpose="predicting").val.form.output_channels == 0
    assert Trajectories(**keys, purpose="predicting").val.length == 1
    with pytest.raises(InputError, match=r"data\.target_key=null: .* has no such array"):
        Fields(**keys, purpose="scoring")
    with pytest.raises(InputError, match="its time axis is not known"):
        Trajectories(**keys, purpose="scoring")


def test_the_only_array_of_a_mesh_is_its_solution_in_scoring_as_in_training(tmp_path):
    mesh = meshio.Mesh(U[0, :, 0, 0], [("line", [[0, 1]])], {"stress": U[1, :, 0, 0, 0]})
    mesh.write(tmp_path / "part.vtu")
    keys = {"train": None, "val": str(tmp_path / "part.vtu")}
    assert Fields(**keys, purpose="scoring").val.form.output_names == ["stress"]
    assert Fields(**keys, purpose="predicting").val.form.output_names == []


def write_meshes(folder, suffix=".vtu", solved=True):
    folder.mkdir()
    for number in range(4):
        points = U[number, : 4 + number, 0, 0]
        arrays = {"load": points[:, 0]} | ({"stress": points[:, 1:] ** 2} if solved else {})
        meshio.write(
            folder / f"part_{number}{suffix}", meshio.Mesh(points, [("triangle", [[0, 1, 2]])], arrays)
        )
    return folder


def test_a_file_for_each_mesh_is_predicted_into_copies_without_solutions_or_training_data(tmp_path):
    keys = [
        "data=fields",
        f"data.train={write_meshes(tmp_path / 'solved')}",
        "data.input_key=load",
        "data.target_key=stress",
    ]
    runs.train(tmp_path / "run", *keys, *SMALL)
    (note := tmp_path / "run/predictions/predictions/notes.txt").parent.mkdir(parents=True)
    note.write_text("mine")
    (tmp_path / "solved").rename(tmp_path / "gone")
    runs.cli("predict", "run", f"data.val={write_meshes(tmp_path / 'new', solved=False)}", cwd=tmp_path)
    mesh = meshio.read(tmp_path / "run/predictions/predictions/part_2.vtu")
    given = [torch.tensor(each[None]).float() for each in (mesh.point_data["load"][:, None], mesh.points)]
    expected = runner.load(tmp_path / "run")(*given)[0].detach()
    np.testing.assert_allclose(mesh.point_data["prediction"], expected, rtol=1e-5)
    assert mesh.cells_dict["triangle"].tolist() == [[0, 1, 2]] and note.read_text() == "mine"


@pytest.mark.parametrize(
    ("name", "key", "shape"),
    [("mini_car.pt", "press", (3586, 1)), ("notch_stress_fixed.vtk", "Nodal Stress", (3537, 6))],
)
def test_real_meshes_train(tmp_path, name, key, shape):
    path = str(real_data(f"fields/{name}"))
    assert Fields(train=path, input_key=[], target_key=key).train.read([0])[0].y.shape == shape
    keys = ["data=fields", f"data.train={path}", f"data.target_key={key}", "data.input_key=[]", *SMALL]
    runs.train(tmp_path, *keys, "training.steps=20", "logging.every_steps=10")
    first, last = (row["loss"] for row in runs.rows(tmp_path) if row["split"] == "train")
    assert last < first


@pytest.mark.parametrize(
    "times", [np.arange(7.0) ** 2, np.arange(7.0)[:, None] ** 2, np.tile(np.arange(7.0) ** 2, (10, 1))]
)
def test_times_are_the_files_and_a_subsampled_grid_keeps_its_spacing(tmp_path, times):
    np.savez(tmp_path / "timed.npz", x=U[:, 0, :, 0, 0], y=LINE[..., 0], t=times, time="a date")
    val = Fields(train=str(tmp_path / "timed.npz"), axes="ntx", subsample=2).val
    assert everything(val, "time").tolist() == [0, 1, 4, 9, 16, 25, 36]
    assert val.read([0])[0].ticks["x"] == pytest.approx([0, 2 / 3])


@pytest.mark.parametrize(
    ("kind", "arrays", "options", "message"),
    [
        (Trajectories, {"tensor": U[:, :, 0]}, {}, "Name its axes"),
        (
            Fields,
            {"x": Q[:, 0], "y": Q[:, 1], "re": np.ones(12)},
            {"parameter_key": "re"},
            "does not fit n=10",
        ),
        (Trajectories, {"tensor": np.ones((3, 5, 12, 4))}, {}, r"two ways.*data\.axes"),
        (Trajectories, {"x": U[:, 0, 0, :, 0], "y": U[:, 1, ..., 0]}, {}, "two ways"),
        (Fields, dict.fromkeys("xy", np.ones((5, 64, 2))), {}, r"two ways.*nxc.*ncx.*nxy"),
        (Fields, dict.fromkeys("xy", np.ones((5, 6, 64))), {}, "two ways"),
        (Trajectories, {"tensor": LINE[..., 0], "g": U[:, :, 0, 0, 0]}, {"parameter_key": "g"}, "g:nt.*g:nc"),
        (Fields, {"x": np.arange(4), "sol": Q[:, 0, 0]}, {}, "'x' has only one value for each sample"),
    ],
)
def test_a_doubtful_reading_is_refused(tmp_path, kind, arrays, options, message):
    np.savez(tmp_path / "data.npz", **arrays)
    with pytest.raises(InputError, match=message):
        kind(train=str(tmp_path / "data.npz"), **options)


def test_a_model_takes_only_data_of_its_geometry_and_its_stride_in_time(tmp_path):
    np.savez(tmp_path / "line.npz", x=LINE[:, 0, :, 0], y=LINE[..., 0])
    np.savez(tmp_path / "start.npz", x=LINE[:, 0, :, 0])
    np.savez(tmp_path / "plane.npz", tensor=U[..., 0])
    keys = ["data=trajectories", f"data.train={tmp_path}/line.npz", "data.time_subsample=2"]
    runs.train(tmp_path / "run", *keys, *SMALL)
    runs.cli("predict", "run", "data=trajectories", "data.val=start.npz", "steps=2", cwd=tmp_path)
    done = runs.cli("predict", "run", "data=trajectories", "data.val=line.npz", cwd=tmp_path, status=2)
    assert "data.time_subsample=1: the model was trained with 2" in done.stderr
    done = runs.cli("predict", "run", "data.val=plane.npz", cwd=tmp_path, status=2)
    assert "but the model has grid_axes=1" in done.stderr


def test_the_manuals_axes_by_array_are_accepted_on_the_command_line(tmp_path):
    np.savez(tmp_path / "data.npz", XY=POINTS[..., :2].transpose(1, 2, 0), sigma=POINTS[..., 2].T)
    keys = ["data=fields", "data.train=data.npz", "data.position_key=XY", "data.target_key=sigma"]
    runs.cli(*keys, "data.axes={XY:pcn,sigma:pn}", *SMALL, *runs.QUIET, "run_dir=run", cwd=tmp_path)
    expected = np.sqrt(np.square(POINTS[9, :, 2] - POINTS[:9, :, 2].mean()).mean())
    assert runs.summary(tmp_path / "run")["val"]["baseline/rmse"] == pytest.approx(expected, rel=1e-5)


WAVES = U[:, :, :, 0, 0] + 3j * U[:, :, :, 0, 1]
PAIRS = np.rec.fromarrays([WAVES.real.T, WAVES.imag.T], names="real,imag")
COMPLEX = {
    "waves.npz": lambda path: np.savez(path, psi=WAVES),
    "waves.pt": lambda path: torch.save({"psi": torch.tensor(WAVES.conj()).conj()}, path),
    "waves.h5": lambda path: write_hdf5(path, psi=WAVES),
    "waves_v5.mat": lambda path: scipy.io.savemat(path, {"psi": WAVES}),
    "waves_v73.mat": lambda path: write_hdf5(path, b"MATLAB 7.3", psi=PAIRS),
}


@pytest.mark.parametrize("name", COMPLEX)
def test_a_complex_field_is_two_channels(tmp_path, name):
    COMPLEX[name](tmp_path / name)
    val = Trajectories(train=str(tmp_path / name), axes="ntx").val
    assert val.form.output_names == ["psi_re", "psi_im"]
    np.testing.assert_array_equal(everything(val) @ [1, 1j], WAVES[-1:])


def test_a_single_trajectory_is_split_in_time(tmp_path):
    np.savez(tmp_path / "long.npz", u=(frames := np.random.default_rng(0).random((20, 5))))
    keys = {"train": str(tmp_path / "long.npz"), "axes": "tx", "history": 2}
    data = Trajectories(**keys, num_val=4)
    np.testing.assert_array_equal(everything(data.train)[..., 0], [frames[n : n + 3] for n in range(14)])
    np.testing.assert_array_equal(everything(data.val)[..., 0], [frames[14:]])
    assert everything(Trajectories(**keys).val).shape[1] == 2 + 2
    assert Trajectories(**keys, split_in_time=False).val is None
    assert len(Trajectories(**keys, rollout_steps=17).train) == 1
    assert data.train.fingerprint() != Trajectories(**keys, num_val=5).train.fingerprint()
    with pytest.raises(InputError, match="leaves only 17 frames"):
        Trajectories(**keys, num_val=18)
    summary = runs.train(
        tmp_path / "run", "data=trajectories", *(f"data.{k}={v}" for k, v in keys.items()), *SMALL
    )
    assert summary["overlap"]["val"]["copies"] == 0
    expected = np.sqrt(np.square(frames[18:] - frames[17]).mean())
    assert summary["val"]["persistence/rmse"] == pytest.approx(expected, rel=1e-5)


def test_several_trajectories_are_split_in_time_on_request(tmp_path):
    np.savez(tmp_path / "a.npz", tensor=LINE[..., 0])
    data = Trajectories(train=str(tmp_path / "a.npz"), split_in_time=True, num_val=2)
    np.testing.assert_array_equal(everything(data.val), LINE[:, 4:])
    assert len(data.train) == 10 * 4


def test_frames_that_a_run_has_trained_on_are_not_held_out_later(tmp_path):
    frames = np.random.default_rng(0).random((20, 5))
    np.savez(tmp_path / "long.npz", u=frames)
    runs.train(
        tmp_path / "run", "data=trajectories", f"data.train={tmp_path}/long.npz", "data.axes=tx", *SMALL
    )
    refusal = runs.cli("fork", "run", "run_dir=b", "data.num_val=5", cwd=tmp_path, status=2).stderr
    assert "the parent may have trained on" in refusal
    np.savez(tmp_path / "long.npz", u=frames[:15])
    assert "may have trained on" in runs.cli("evaluate", "run", cwd=tmp_path, status=2).stderr
