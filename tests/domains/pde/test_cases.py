"""A study of steady OpenFOAM cases that differ only in their inlet velocity, and held-out samples."""

import json
import re

import meshio
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from runner.base.errors import InputError
from runner.domains.pde import Fields, Trajectories
from runner.domains.pde.predictions import write_fields
from tests.domains.pde import vtk_files as vtk
from tests.domains.pde.test_layouts import SMALL
from tests.support import runs

RANDOM = np.random.default_rng(0)
POINTS, FLOW = RANDOM.random((16, 3)), RANDOM.random((4, 3))
KEYS = {"input_key": [], "target_key": ["U", "p"]}


def write_cases(folder, speeds=(1, 2, 3, 4)):
    """Writes cases as foamToVTK does. The inlet has two faces, with the areas 1 and 3."""
    for speed in speeds:
        fields = {"U": speed * FLOW, "p": speed * FLOW[:, 0], "Y_0": FLOW[:, 1], "Y_1": FLOW[:, 2]}
        interior = vtk.mesh(POINTS, vtk.TETRA, np.arange(16).reshape(4, 4), cell_data=fields)
        inlet = vtk.mesh(
            vtk.grid_points([0, 1, 4], [0, 1], [0]),
            vtk.QUAD,
            [[0, 1, 4, 3], [1, 2, 5, 4]],
            polydata=True,
            cell_data={"U": [[speed + 3.0, 0, 0], [speed - 1.0, 0, 0]]},
        )
        case = vtk.blocks(internal=interior, boundary=vtk.blocks(inlet=inlet))
        vtk.write(folder / f"U{speed}/VTK/case_500.vtm", case)
    return f"{folder}/*/VTK"


@pytest.mark.parametrize("kind", ["cases", "in time"])
def test_other_validation_files_leave_the_training_split_as_it_was(tmp_path, kind):
    if kind == "cases":
        keys = ["data=fields", f"data.train='{write_cases(tmp_path / 'cases')}'", "data.target_key=p"]
        keys += ["data.parameter_key=U@inlet:0", "data.num_val=2", "data.held_out=first"]
        other = "data.val=[cases/U1/VTK,cases/U2/VTK]"
    else:
        frames = RANDOM.random((1, 12, 8))
        np.savez(tmp_path / "all.npz", u=frames)
        np.savez(tmp_path / "end.npz", u=frames[:, -2:])
        keys = ["data=trajectories", f"data.train={tmp_path}/all.npz", "data.axes=ntx"]
        other = "data.val=end.npz"
    scores = runs.train(tmp_path / "run", *keys, *SMALL)["val"]
    done = runs.cli("evaluate", "run", other, cwd=tmp_path)
    assert not re.search("has changed|also trained on", done.stdout + done.stderr)
    assert json.loads(done.stdout.splitlines()[-1]) == pytest.approx(scores, rel=1e-5)
    if kind == "cases":
        done = runs.cli("evaluate", "run", "data.val=cases/U4/VTK", cwd=tmp_path)
        assert "also trained on" in done.stdout + done.stderr


def test_a_parameter_may_be_the_mean_over_a_patch(tmp_path):
    keys = KEYS | {"train": write_cases(tmp_path)}
    data = Fields(**keys, parameter_key="U@inlet")
    assert_allclose([sample.x[0] for sample in data.train.read([0, 1, 2])], [[n, 0, 0] for n in (1, 2, 3)])
    assert_allclose(Fields(**keys, parameter_key="U@inlet:0").val.read([0])[0].x, [[4]] * 4)
    with pytest.raises(InputError, match=r"U@inlt: .* has no block 'inlt'. Did you mean 'inlet'"):
        Fields(**keys, parameter_key="U@inlt")
    with pytest.raises(InputError, match=r"the block inlet of .* has no 'p'"):
        Fields(**keys, parameter_key="p@inlet")


def test_cases_that_differ_only_in_their_solutions_are_doubted(tmp_path):
    keys, ids = KEYS | {"train": write_cases(tmp_path)}, range(3)
    for more in ({}, {"points_per_sample": 2}):
        (doubt,) = Fields(**keys, **more).train.doubts(ids)
        assert "data.parameter_key" in doubt
    assert not Fields(**keys, parameter_key="U@inlet").train.doubts(ids)
    assert not Fields(**keys | {"target_key": "Y_0"}).train.doubts(ids)


@pytest.mark.parametrize("is_solved", [True, False])
@pytest.mark.parametrize(
    ("target", "expected"),
    [
        (["p", "U"], {"p": [1], "U": [2, 3, 4]}),
        (["U:0:2", "p"], {"U": [1, 2, 0], "p": [3]}),
        (["U:2", "U:0"], {"U": [2, 0, 1]}),
        (["U:1", "Y_0", "Y_1"], {"U_1": [1], "Y_0": [2], "Y_1": [3]}),
    ],
)
def test_each_field_of_the_solver_gets_its_own_arrays(tmp_path, target, expected, is_solved):
    source = Fields(train=write_cases(tmp_path, [1, 2]), input_key=[], target_key=target).val
    names = source.form.output_names
    if not is_solved:
        bare = vtk.write(tmp_path / "bare.vtu", vtk.mesh(POINTS, vtk.TETRA, np.arange(16).reshape(4, 4)))
        source = Fields(train=None, val=str(bare), target_key=target, purpose="predicting").val
        source.move_to("cells")
    values = np.tile(1.0 + np.arange(len(names)), (4, 1))
    arrays = {"prediction": values} | ({"y": 2 * values} if is_solved else {})
    (path,) = write_fields(source, lambda _: arrays, tmp_path / "out", names).iterdir()
    written = {name: own[0].reshape(4, -1) for name, own in meshio.read(path).cell_data.items()}
    assert_array_equal(written["prediction"], values)
    for kind, sign in {"prediction": 1, "error": -1}.items():
        found = {
            n.rpartition("_")[0]: list(sign * a[0]) for n, a in written.items() if n.endswith(f"_{kind}")
        }
        assert found == (expected if is_solved or kind == "prediction" else {})


def test_messages_name_all_cases_and_the_blocks(tmp_path):
    pattern = write_cases(tmp_path)
    for given in (str(tmp_path), f"{tmp_path}/*"):
        with pytest.raises(InputError, match=re.escape(f"give the pattern '{pattern}'")):
            Fields(train=given, **KEYS)
    with pytest.raises(InputError, match=r"has no 'p' in the blocks that data.blocks selects \(inlet\)"):
        Fields(train=pattern, blocks=["inlet"], **KEYS)


def test_the_description_says_where_the_samples_come_from(tmp_path):
    data = Fields(train=write_cases(tmp_path, range(1, 6)), parameter_key="U@inlet:0", target_key="p")
    assert "from 4 files (U1/VTK/case_500.vtm to U4/VTK/case_500.vtm);" in data.train.describe()
    assert data.val.describe() == (
        "1 sample on 3-D meshes, from U5/VTK/case_500.vtm; at the cells; parameters: U@inlet (3 channels, "
        "using U@inlet_0); solution: p (4 cells); not read: U, Y_0, Y_1"
    )
    np.savez(tmp_path / "a.npz", u=RANDOM.random((3, 5, 8)))
    assert Trajectories(train=str(tmp_path / "a.npz"), axes="ntx").train.describe() == (
        "8 samples on a grid of 8, 2 frames per sample, 2 trajectories, from entries 0 to 1 of a.npz; "
        "solution: u (3 samples, 5 frames, 8 along x)"
    )
