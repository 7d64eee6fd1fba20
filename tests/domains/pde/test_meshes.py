"""Solvers' meshes train, are scored by area, roll out into files, and can be drawn from point by point."""

import json
import xml.etree.ElementTree
import zipfile

import meshio
import numpy as np
import pytest
import torch

import runner
from runner.base.errors import InputError
from runner.data.seeding import read_seeded
from runner.domains.pde import Fields, Trajectories, plots
from runner.testing import check
from tests.domains.pde import vtk_files as vtk
from tests.domains.pde.test_data import write_hdf5
from tests.domains.pde.test_layouts import SMALL, everything
from tests.support import runs
from tests.support.folders import real_data

RANDOM = np.random.default_rng(0)
POINTS, TRIANGLES = RANDOM.random((12, 3)), np.arange(10)[:, None] + np.arange(3)
AREAS = np.linalg.norm(np.cross(*np.diff(POINTS[TRIANGLES], axis=1).transpose(1, 0, 2)), axis=1) / 2
FRAMES = 10 + RANDOM.normal(size=(2, 11, 12))
EXACT = [*SMALL, "training.precision=fp64"]


def write(path, at_points=None, in_cells=None):
    path.parent.mkdir(exist_ok=True, parents=True)
    cell_data = {name: [values] for name, values in (in_cells or {}).items()}
    meshio.write(path, meshio.Mesh(POINTS, [("triangle", TRIANGLES)], at_points, cell_data))


def write_cases(folder):
    """Writes two transient runs as numbered files, each in its own folder."""
    for case, frames in zip("ab", FRAMES, strict=True):
        for number, frame in enumerate(frames):
            write(folder / case / f"flow_{50 * number}.vtu", {"T": frame, "source": frame / 2})
    return f"{folder}/*"


def listed(path):
    """Returns the time and the mesh of each entry of a `.pvd` file."""
    entries = xml.etree.ElementTree.parse(path).iter("DataSet")
    return {float(each.get("timestep")): meshio.read(path.parent / each.get("file")) for each in entries}


@pytest.mark.parametrize("loss", ["relative_l2", "mse"])
def test_errors_on_a_surface_are_weighted_by_area(tmp_path, loss):
    for number, values in enumerate(pressures := FRAMES[0, :4, :10]):
        write(tmp_path / f"walls/wall_{number}.vtu", {"p": np.zeros(12)}, {"p": values})
    keys = ["data=fields", f"data.train={tmp_path}/walls", "data.target_key=p", f"loss={loss}"]
    scores = runs.train(tmp_path / "run", *keys, *EXACT)["val"]
    centres = torch.tensor(POINTS[TRIANGLES].mean(1))[None]
    prediction = runner.load(tmp_path / "run")(centres[..., :0], centres).detach().numpy()[0, :, 0]
    squares = np.square(prediction - pressures[3])
    expected = {
        "rmse": np.sqrt(squares.mean()),
        "area_rmse": np.sqrt(AREAS @ squares / AREAS.sum()),
        "rel_l2": np.sqrt(AREAS @ squares / (AREAS @ pressures[3] ** 2)),
        "baseline/rmse": np.sqrt(np.square(pressures[3] - pressures[:3].mean()).mean()),
    }
    expected["loss"] = (
        expected["area_rmse"] ** 2 / pressures[:3].var(ddof=1) if loss == "mse" else expected["rel_l2"]
    )
    assert {key: scores[key] for key in expected} == pytest.approx(expected, rel=1e-6)
    if loss == "mse":
        meshio.write(tmp_path / "solid.vtu", meshio.Mesh(POINTS, [("tetra", [[0, 1, 2, 3]])]))
        done = runs.cli("predict", "run/model.safetensors", "data.val=solid.vtu", cwd=tmp_path, status=2)
        assert "has 3-D cells, but the model has 2-D cells" in done.stderr
        write(tmp_path / "new.vtu")
        for model in ("run", "run/model.safetensors"):
            done = runs.cli("predict", model, "data.val=new.vtu", "output=out", cwd=tmp_path)
            assert "from new.vtu; at the cells; no solution" in done.stdout
            written = meshio.read(tmp_path / "out/predictions/new.vtu").cell_data["prediction"][0]
            np.testing.assert_allclose(written.ravel(), prediction, rtol=1e-6)
        first = (tmp_path / "out/predictions/new.vtu").read_bytes()
        write(tmp_path / "solved/new.vtu", in_cells={"p": pressures[0]})
        runs.cli("predict", "run", "data.val=solved/new.vtu", "output=out", cwd=tmp_path)
        assert (tmp_path / "out/earlier/1/predictions/new.vtu").read_bytes() == first


@pytest.mark.slow
def test_numbered_files_are_trajectories_that_roll_out_into_a_pvd(tmp_path):
    keys = ["data=trajectories", f"data.train='{write_cases(tmp_path / 'cases')}'", "data.target_key=T"]
    scores = runs.train(tmp_path / "run", *keys, *EXACT, "logging.plots=true")["val"]
    assert scores["persistence/rmse"] == pytest.approx(
        np.sqrt(np.square(FRAMES[1, 1:] - FRAMES[1, 0]).mean())
    )
    runs.cli("predict", "run", "steps=12", cwd=tmp_path)
    meshes = listed(tmp_path / "run/predictions/predictions/b_flow_0.pvd")
    assert list(meshes) == [50 * step for step in range(1, 13)]
    model, frame = runner.load(tmp_path / "run"), torch.tensor(FRAMES[1, :1, :, None])
    for step, mesh in enumerate(meshes.values(), 1):
        frame = model(frame, torch.tensor(POINTS[None])).detach()
        np.testing.assert_allclose(mesh.point_data["prediction"].ravel(), frame.ravel())
        if step <= 10:
            np.testing.assert_allclose(
                mesh.point_data["error"].ravel(), frame.ravel() - FRAMES[1, step], atol=1e-9
            )
            np.testing.assert_array_equal(mesh.point_data["T"].ravel(), FRAMES[1, step])
        assert ("T" in mesh.point_data) == (step <= 10)


def test_a_roll_out_with_parameters_and_normals_starts_from_one_frame_at_its_time(tmp_path):
    for number, frame in enumerate(FRAMES[0, :4]):
        fields = {"Re": [100.0], "TimeValue": np.array([number / 10], "f4")}
        arrays = {"point_data": {"T": frame, "k": FRAMES[1, 0]}, "field_data": fields}
        vtk.write(tmp_path / f"case/wall_{number}.vtu", vtk.mesh(POINTS, vtk.TRIANGLE, TRIANGLES, **arrays))
    keys = {"train": str(tmp_path / "case"), "target_key": "T", "input_key": "normals"}
    given = [f"data.{key}={value}" for key, value in keys.items()]
    runs.train(tmp_path / "run", "data=trajectories", *given, "data.parameter_key=[Re,k]", *EXACT)
    runs.cli("predict", "run", "data.val=case/wall_2.vtu", "steps=3", cwd=tmp_path)
    meshes = listed(tmp_path / "run/predictions/predictions/wall_2.pvd")
    assert list(meshes) == pytest.approx([0.3, 0.4, 0.5], rel=1e-12)
    normals = Trajectories(**keys).train.read([0])[0].x
    inputs = torch.tensor(np.c_[FRAMES[0, 2], normals, np.full(12, 100), FRAMES[1, 0]])
    expected = runner.load(tmp_path / "run")(inputs[None], torch.tensor(POINTS[None])).detach()
    np.testing.assert_allclose(meshes[min(meshes)].point_data["prediction"].ravel(), expected.ravel())
    moving = Trajectories(**keys | {"input_key": ["points", "normals"]})
    assert moving.train.form.forcing_channels == 6
    with pytest.raises(InputError, match=r"'TimeValue' changes in frame 1 .* data\.input_key"):
        Trajectories(**keys, parameter_key="TimeValue").train.read([0])


def write_flow(folder, unit, third):
    """Writes a 2-D flow as solvers do, with a third component."""
    for number in range(4):
        velocity = unit * np.c_[FRAMES[0, number], FRAMES[1, number], third * FRAMES[0, number + 4]]
        write(folder / f"flow_{number}.vtu", {"U": velocity, "p": unit * FRAMES[1, number + 4]})
    return ["data=trajectories", f"data.train={folder}", "data.target_key=[p,U]", *EXACT]


def test_units_do_not_matter_with_a_component_that_is_zero(tmp_path):
    fast, slow = (
        runs.train(tmp_path / f"run{unit}", *write_flow(tmp_path / str(unit), unit, 0))["val"]
        for unit in (1, 1e-4)
    )
    assert slow["rollout/rel_l2"] == pytest.approx(fast["rollout/rel_l2"], rel=1e-6)
    assert json.loads(runs.cli("evaluate", "run1", cwd=tmp_path).stdout.splitlines()[-1])[
        "loss"
    ] == pytest.approx(fast["loss"])


def test_a_component_of_rounding_noise_is_refused_and_so_is_a_zero_solution(tmp_path):
    keys = write_flow(tmp_path / "noise", 1, 1e-18)
    with pytest.raises(InputError, match=r"U_2 holds only rounding noise.*'data.target_key=\[p,U:0,U:1\]'"):
        runs.train(tmp_path / "a", *keys)
    assert "rollout/rmse/U_1" in runs.train(tmp_path / "b", *keys, "data.target_key=[p,U:0,U:1]")["val"]
    with pytest.raises(InputError, match="are zero in all training samples"):
        runs.train(tmp_path / "c", *write_flow(tmp_path / "wall", 0, 0))


def test_messages_say_what_to_name(tmp_path):
    write(tmp_path / "a.vtu", {"T": FRAMES[0, 0], "p": FRAMES[0, 1]})
    with pytest.raises(InputError, match=r"Name the solution in data\.target_key\. Valid: T, p"):
        Fields(train=str(tmp_path))
    (tmp_path / "case/system").mkdir(parents=True)
    (tmp_path / "case/system/controlDict").touch()
    with pytest.raises(InputError, match=r"is an OpenFOAM case\. Run foamToVTK"):
        Fields(train=str(tmp_path / "case"))


def test_the_initial_guess_of_a_steady_case_is_no_sample(tmp_path):
    for time in (0, 281):
        interior = vtk.mesh(POINTS, vtk.TRIANGLE, TRIANGLES, point_data={"p": 1 + time * FRAMES[0, 0]})
        vtk.write(tmp_path / f"case_{time}.vtm", vtk.blocks(internal=interior))
    index = vtk.write_index(tmp_path / "case.vtm.series", [(0, "case_0.vtm"), (281, "case_281.vtm")])
    with pytest.raises(InputError, match="several times of one case, which may include its initial guess"):
        Fields(train=str(tmp_path))
    assert Fields(train=str(index)).train.form.has_time
    assert len(Fields(train=f"{tmp_path}/*.vtm").val) == 1
    (tmp_path / "case_0.vtm").unlink()
    np.testing.assert_array_equal(
        everything(Fields(train=str(tmp_path)).train)[0, :, 0], 1 + 281 * FRAMES[0, 0]
    )


def test_plots_have_x_to_the_right_and_ignore_the_thickness_of_a_2d_case():
    grid = np.arange(12.0).reshape(1, 4, 3, 1)
    np.testing.assert_array_equal(
        plots.comparison([(grid, grid, None)], ["u"]).axes[0].images[0].get_array(), grid[0, ..., 0].T
    )
    points = vtk.grid_points(range(3), range(4), [0, 100])
    field = points[None, :, :1]
    drawn = plots.comparison([(field, field, points)], ["u"]).axes[0].collections[0]
    np.testing.assert_array_equal(drawn.get_offsets(), points[:, :2])


def test_the_real_exodus_file_trains_and_rolls_out(tmp_path):
    keys = {"train": str(real_data("fields/mug.e")), "target_key": "convected"}
    frames = everything(Trajectories(**keys, val=keys["train"]).val)[0]
    assert frames.shape == (21, 3774, 1) and (frames.min(), frames.max()) == pytest.approx((0, 1), abs=1e-6)
    runs.train(tmp_path, "data=trajectories", *(f"data.{key}={value}" for key, value in keys.items()), *SMALL)
    runs.cli("predict", ".", cwd=tmp_path)
    meshes = listed(tmp_path / "predictions/predictions/mug.pvd")
    assert list(meshes) == pytest.approx([1.9, 2.0])
    np.testing.assert_array_equal(
        [each.point_data["convected"].ravel() for each in meshes.values()], frames[19:, :, 0]
    )


def test_the_real_series_of_surfaces_trains_and_rolls_out(tmp_path):
    zipfile.ZipFile(real_data("fields/wavy.zip")).extractall(tmp_path / "wavy")
    (path,) = tmp_path.glob("wavy/**/*.series")
    keys = ["data=trajectories", f"data.train={path}", f"data.val={path}", "data.target_key=z"]
    assert runs.train(tmp_path / "run", *keys, *SMALL)["val"]["persistence/rmse"] == pytest.approx(
        1.028306, abs=1e-6
    )
    runs.cli("predict", "run", "steps=2", cwd=tmp_path)
    (written,) = tmp_path.glob("run/predictions/predictions/*.pvd")
    assert [len(each.point_data["prediction"]) for each in listed(written).values()] == [6400, 6400]


@pytest.mark.parametrize("scratch_gb", [0, 1])
@pytest.mark.parametrize("subsample", [1, 2])
def test_drawn_points_are_fresh_rows_of_the_whole_sample(tmp_path, scratch_gb, subsample):
    keys = {"train": write_cases(tmp_path), "target_key": "T", "input_key": "source", "subsample": subsample}
    data, whole = Trajectories(**keys, points_per_sample=4, scratch_gb=scratch_gb), Trajectories(**keys).train
    assert (data.train.sizes().tolist(), data.val.sizes().tolist()) == ([4] * 10, [12 // subsample])
    (sample,), seen = whole.read([3]), set()
    for drawn in read_seeded(data.train, [3] * 20, range(20)):
        rows = [sample.pos.tolist().index(each) for each in drawn.pos.tolist()]
        assert len(set(rows)) == 4
        for part in ("y", "forcing", "areas"):
            np.testing.assert_array_equal(getattr(drawn, part), getattr(sample, part)[..., rows, :])
        seen |= set(rows)
    assert len(seen) == len(sample.pos)


def padded_meshes(folder):
    mask = np.arange(12) < np.array([12, 3, 9, 12, 7, 12, 5, 10])[:, None]
    write_hdf5(
        folder / "padded.h5",
        pos=np.tile(POINTS, (8, 1, 1)),
        mask=mask,
        y=np.where(mask, FRAMES[0, :8], np.nan),
    )
    return [
        "data=fields",
        f"data.train={folder}/padded.h5",
        "data.num_val=3",
        "data.points_per_sample=6",
        *EXACT,
    ]


@pytest.mark.slow
def test_validation_and_statistics_take_all_points(tmp_path):
    keys = [*padded_meshes(tmp_path), "training.steps=0"]
    drawn = runs.train(tmp_path / "drawn", *keys)["val"]
    assert drawn == pytest.approx(runs.train(tmp_path / "all", *keys, "data.points_per_sample=null")["val"])
    for name, workers in (("here", 0), ("workers", 2)):
        runs.train(tmp_path / name, *keys, "training.steps=4", f"training.workers={workers}")
    runs.assert_same_bits(tmp_path / "workers", tmp_path / "here")


@pytest.mark.slow
def test_drawn_points_keep_the_promises(tmp_path):
    check(runs.compose("", *padded_meshes(tmp_path)))


def test_points_are_not_drawn_from_a_grid(tmp_path):
    np.savez(tmp_path / "a.npz", x=FRAMES, y=FRAMES)
    with pytest.raises(InputError, match=r"data\.points_per_sample=5: .* data\.subsample"):
        Fields(train=str(tmp_path / "a.npz"), points_per_sample=5)
