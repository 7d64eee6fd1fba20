"""Meshes and series of meshes are read with the values that were written, or refused by name."""

import itertools
import multiprocessing
import subprocess
import sys
import zipfile

import h5py
import meshio
import netCDF4
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.io import netcdf_file

from runner.base.errors import InputError
from runner.base.stamps import using_file_cache
from runner.domains.pde.meshes import blocks, frames, is_mesh, mesh_files, open_meshes, write_collection
from runner.domains.pde.options import FieldsOptions
from tests.domains.pde import vtk_files as vtk
from tests.support.folders import real_data

RANDOM = np.random.default_rng(0)
POINTS, TETRAS = RANDOM.integers(0, 64, (16, 3)) / 8, np.arange(16).reshape(4, 4)
T, U, P = (RANDOM.integers(1, 800, shape) / 8 for shape in (16, (16, 3), 4))
SQUARES = vtk.grid_points(range(3), range(2), [0])
"""The points of two unit squares side by side."""
LEFT, RIGHT = [0, 1, 4, 3], [1, 2, 5, 4]


@pytest.fixture(autouse=True)
def nothing_is_printed(capfd):
    yield
    assert capfd.readouterr() == ("", "")


def solid(shift=0.0, **changes):
    arrays = {"point_data": {"T": T + shift, "U": U.astype("f4")}, "cell_data": {"p": P + shift}}
    return vtk.mesh(POINTS, vtk.TETRA, TETRAS, **arrays | changes)


def square(x, **arrays):
    return vtk.mesh(SQUARES[LEFT] + [x, 0, 0], vtk.QUAD, [range(4)], **arrays)


def open_all(*paths, joins=True, **keys):
    files = [
        f for path in paths for f in (sorted(filter(is_mesh, path.iterdir())) if path.is_dir() else [path])
    ]
    return open_meshes(files, FieldsOptions(train="unused", **keys), joins_numbered=joins)


def opened(path, **keys):
    (file,) = open_all(path, **keys)
    return file


def whole(file, name):
    array = file.open(name)
    values = array[(slice(None),) * len(array.shape)]
    assert (values.shape, values.dtype, len(file.axes[name])) == (array.shape, array.dtype, values.ndim)
    return values


def assert_solid(path):
    file = opened(path)
    for name, values in {"T": T, "U": U, "points": POINTS, "cell_data/p": P.repeat(4)}.items():
        assert_array_equal(whole(file, name), values)
    assert_array_equal(whole(opened(path, location="cells"), "p"), P)
    return file


ENCODINGS = {
    "ascii": ["SetDataModeToAscii"],
    "binary": ["SetDataModeToBinary"],
    "raw": ["SetDataModeToAppended", "EncodeAppendedDataOff"],
    "base64": ["SetDataModeToAppended", "EncodeAppendedDataOn"],
}


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_every_encoding_of_xml_gives_the_same_arrays(tmp_path, encoding):
    choices = (["None", "ZLib", "LZ4", "LZMA"], ["UInt32", "UInt64"], ["LittleEndian", "BigEndian"])
    for compressor, header, order in itertools.product(*choices):
        calls = [f"SetCompressorTypeTo{compressor}", f"SetHeaderTypeTo{header}", f"SetByteOrderTo{order}"]
        path = tmp_path / f"é 流 {compressor}{header}{order}.vtu"
        file = assert_solid(vtk.write(path, solid(), *ENCODINGS[encoding], *calls))
    assert file.axes == {"T": "p", "U": "pc", "cell_data/p": "p", "points": "pc"}
    assert (set(file.auxiliary), file.open("U").dtype, file.number) == ({"points"}, np.float32, 0)
    assert (file.mesh.location, file.mesh.is_surface, file.files) == ("points", False, [path])


@pytest.mark.parametrize(("kind", "version"), list(itertools.product(["ASCII", "Binary"], [42, 51])))
def test_every_encoding_of_legacy_files_gives_the_same_arrays(tmp_path, kind, version):
    assert_solid(
        vtk.write(tmp_path / "é 流.vtk", solid(), f"SetFileTypeTo{kind}", f"SetFileVersion {version}")
    )


def test_every_attribute_of_a_legacy_file_is_read(tmp_path):
    text = (
        "# vtk DataFile Version 2.0\nbinary\nASCII\nDATASET POLYDATA\nPOINTS 1 float\n0 0 0\nPOINT_DATA 1\n"
    )
    for name in "ab":
        text += f"SCALARS s%20{name} float\nLOOKUP_TABLE default\n1\nVECTORS v{name} float\n1 2 3\n"
        text += f"TENSORS t{name} float\n1 2 3 4 5 6 7 8 9\nFIELD f{name} 1\nf{name} 2 1 double\nnan -inf\n"
    (tmp_path / "a.vtk").write_text(text.strip())
    file = opened(tmp_path / "a.vtk")
    assert set(file.names) == {"s a", "s b", "va", "vb", "ta", "tb", "fa", "fb", "points"}
    assert_array_equal(whole(file, "tb"), [range(1, 10)])
    assert_array_equal(whole(file, "fb"), [[np.nan, -np.inf]])


def test_equal_scalars_in_raw_data_keep_their_names_also_without_a_last_newline(tmp_path):
    for count in range(4, 40, 4):
        fields = {name: np.full(count, index, "f4") for index, name in enumerate("uvwTp")}
        data = vtk.mesh(np.ones((count, 3)), vtk.TETRA, np.arange(count).reshape(-1, 4), point_data=fields)
        path = vtk.write(tmp_path / f"{count}.vtu", data, *ENCODINGS["raw"], "SetCompressorTypeToNone")
        path.write_bytes(path.read_bytes().replace(b"\n  </AppendedData>", b"</AppendedData>"))  # As SU2.
        for name, values in fields.items():
            assert_array_equal(whole(opened(path), name), values)


@pytest.mark.parametrize("name", ["a.vtu", "a.vtk", "a.xdmf"])
def test_files_of_meshio_give_what_it_wrote(tmp_path, name):
    meshio.Mesh(POINTS, [("tetra", TETRAS)], {"T": T, "U": U}, {"p": [P]}).write(tmp_path / name)
    assert_solid(tmp_path / name)


def test_a_plain_mesh_keeps_its_coincident_and_unused_points(tmp_path):
    points = np.concatenate([[[9, 9, 0]], SQUARES[RIGHT], SQUARES[LEFT]])
    data = vtk.mesh(points, vtk.QUAD, [[5, 6, 7, 8], [1, 2, 3, 4]], point_data={"T": T[:9]})
    for path in (vtk.write(tmp_path / "a.vtu", data), vtk.write(tmp_path / "b.vtm", vtk.blocks(only=data))):
        assert_array_equal(whole(opened(path), "points"), points)
        assert_array_equal(whole(opened(path), "T"), T[:9])


@pytest.mark.parametrize(
    ("keys", "location"),
    [
        ({}, "points"),
        ({"target_key": "both"}, "cells"),
        ({"target_key": ["U:0:2", "both"]}, "points"),
        ({"target_key": "wall%20p:0"}, "cells"),
        ({"target_key": "absent", "input_key": "wall p"}, "cells"),
        ({"target_key": "both", "location": "points"}, "points"),
    ],
)
def test_the_location_follows_the_solution(tmp_path, keys, location):
    data = solid(point_data={"both": T, "U": U}, cell_data={"both": P, "wall p": P})
    file = opened(vtk.write(tmp_path / "a.vtu", data), **keys)
    assert file.mesh.location == location
    assert_array_equal(whole(file, "both"), {"points": T, "cells": P}[location])


def test_cell_data_lies_at_the_centres_and_ids_are_no_fields(tmp_path):
    data = solid(point_data={"GlobalNodeId": np.arange(16)}, cell_data={"p": P, "cellID": np.arange(4)})
    file = opened(vtk.write(tmp_path / "a.vtu", vtk.filled(data, field_data={"Re": [100.0]})))
    assert [name for name in file.names if name not in file.auxiliary] == ["p"]
    assert_allclose(whole(file, "points"), POINTS[TETRAS].mean(1))
    assert (whole(file, "Re").tolist(), file.axes["Re"]) == ([100], "c")
    file = opened(vtk.write(tmp_path / "b.vtu", solid()), location="cells")
    assert_allclose(whole(file, "point_data/U"), U[TETRAS].mean(1))
    assert "point_data/U" not in file.auxiliary
    with pytest.raises(InputError, match=r"data\.location: .*c\.vtp has no cells"):
        opened(vtk.write(tmp_path / "c.vtp", vtk.mesh(POINTS, 1, [], polydata=True)), location="cells")


def test_arrays_with_the_names_of_ours_stay_apart(tmp_path):
    arrays = {
        "point_data": {"points": U[:4], "areas": T[:4], "normals": U[4:8]},
        "field_data": {"areas": [7]},
    }
    path = vtk.write(tmp_path / "a.vtu", square(0, **arrays))
    file = opened(path)
    expected = {"points": SQUARES[LEFT], "point_data/points": U[:4], "areas": 0.25, "point_data/areas": T[:4]}
    for name, values in (expected | {"field_data/areas": 7}).items():
        assert_array_equal(whole(file, name), values)
    file = opened(path, input_key="normals")  # Runs that named a stored array go on reading it.
    assert_array_equal(whole(file, "normals"), U[4:8])
    assert_array_equal(whole(file, "mesh/normals"), [[0, 0, 1]] * 4)


L_SHAPE = [[2, 1], [1, 1], [1, 2], [0, 2], [0, 0], [2, 0]]


@pytest.mark.parametrize(
    ("kind", "corners", "area"),
    [
        (vtk.TRIANGLE, [[0, 0], [2, 0], [0, 1]], 1),
        (vtk.QUAD, [[0, 0], [2, 0], [1, 1], [0, 1]], 1.5),
        (vtk.POLYGON, L_SHAPE, 3),
        (vtk.STRIP, [[0, 0], [1, 0], [0, 1], [1, 1], [0, 2]], 1.5),
        (vtk.QUADRATIC_TRIANGLE, [[0, 0], [2, 0], [0, 2], [1, 0], [1, 1], [0, 1]], 2),
        (vtk.QUADRATIC_QUAD, [[0, 0], [2, 0], [2, 2], [0, 2], [1, 0], [2, 1], [1, 2], [0, 1]], 4),
    ],
)
def test_areas_and_normals(tmp_path, kind, corners, area):
    """One cell lies in the plane z = 0, and one of twice its size in the plane x = 9."""
    count, flat = len(corners), np.pad(corners, [(0, 0), (0, 1)])
    points = np.concatenate([flat, 2 * np.roll(flat, 1, axis=1) + [9, 0, 0]])
    path = vtk.write(tmp_path / "a.vtu", vtk.mesh(points, kind, np.arange(2 * count).reshape(2, -1)))
    for location, share in (("cells", 1), ("points", count)):
        file = opened(path, location=location)
        assert file.mesh.is_surface and {"areas", "normals"} <= set(file.auxiliary)
        assert_allclose(whole(file, "areas"), np.repeat([area, 4 * area], share) / share)
        assert_allclose(whole(file, "normals"), np.repeat([[0, 0, 1], [1, 0, 0]], share, axis=0), atol=1e-12)


@pytest.mark.parametrize(("name", "is_surface"), [("a.vtp", True), ("a.vtk", True), ("a.vtu", False)])
def test_a_plane_is_a_surface_only_as_polydata(tmp_path, name, is_surface):
    tilted = (SQUARES @ np.linalg.qr(U[:3])[0]).astype("f4")
    data = vtk.mesh(tilted, vtk.QUAD, [LEFT, RIGHT], polydata=is_surface, point_data={"T": T[:6]})
    file = opened(vtk.write(tmp_path / name, data))
    assert file.mesh.is_surface == is_surface
    assert_allclose(whole(file, "areas"), [0.25, 0.5, 0.25] * 2, rtol=1e-5)


@pytest.mark.parametrize("kind", ["vti", "vtr", "vts"])
@pytest.mark.parametrize(("is_legacy", "sizes"), [(False, (4, 3, 5)), (True, (4, 1, 3)), (False, (1, 5, 1))])
def test_grids_are_not_transposed(tmp_path, kind, is_legacy, sizes):
    ticks = [
        start + step * np.arange(size)
        for start, step, size in zip((1, 2, 3), (0.5, 1, 2), sizes, strict=True)
    ]
    centres = [(each[1:] + each[:-1]) / 2 if len(each) > 1 else each for each in ticks]
    arrays = {"point_data": {"at": vtk.grid_points(*ticks)}, "cell_data": {"at": vtk.grid_points(*centres)}}
    path = vtk.write(tmp_path / f"a.{'vtk' if is_legacy else kind}", vtk.grid(kind, *ticks, **arrays))
    for location, lines in (("points", ticks), ("cells", centres)):
        file, expected = (
            opened(path, location=location),
            np.stack(np.meshgrid(*lines, indexing="ij"), -1).squeeze(),
        )
        axes = "xyz"[: expected.ndim - 1]
        assert (file.axes["at"], "points" in file.names, file.mesh.is_surface) == (
            axes + "c",
            kind == "vts",
            False,
        )
        assert_array_equal(whole(file, "at"), expected)
        if kind == "vts":
            assert_allclose(whole(file, "points"), expected)
        for axis, line in (
            zip(axes, [line for line in lines if len(line) > 1], strict=True) if kind != "vts" else ()
        ):
            assert_allclose(whole(file, f"{axis}-coordinate"), line)
        file.mesh.write(tmp_path / "out.vtu", None, {"copy": expected}, {})
        for flat, name in (
            (opened(path, location=location, as_mesh=True), "at"),
            (opened(tmp_path / "out.vtu"), "copy"),
        ):
            assert flat.axes[name] == "pc"
            assert_array_equal(whole(flat, name), vtk.grid_points(*lines))
            assert_allclose(whole(flat, "points"), vtk.grid_points(*lines))


def test_an_uneven_or_turned_grid_has_points(tmp_path):
    file = opened(vtk.write(tmp_path / "a.vtr", vtk.grid("vtr", [0, 1, 3], [0, 1], [0])))
    assert file.axes["points"] == "xyc" and "x-coordinate" not in file.names
    assert_array_equal(whole(file, "points")[:, 1], [[0, 1, 0], [1, 1, 0], [3, 1, 0]])
    (turned := vtk.grid("vti", [0, 1, 2], [0, 1], [0])).SetDirectionMatrix(0, -1, 0, 1, 0, 0, 0, 0, 1)
    assert_array_equal(whole(opened(vtk.write(tmp_path / "a.vti", turned)), "points")[2, 1], [-1, 2, 0])


def test_the_pieces_of_a_grid_are_one_grid(tmp_path):
    pieces = ""
    for start in (0, 2):
        values = vtk.grid_points(range(start, start + 3), range(2), [0]) @ [10.0, 1, 0]
        (piece := vtk.grid("vti", range(3), range(2), [0], point_data={"T": values})).SetExtent(
            start, start + 2, 0, 1, 0, 0
        )
        pieces += f'<Piece Extent="{start} {start + 2} 0 1 0 0" Source="{start}.vti"/>'
        vtk.write(tmp_path / f"{start}.vti", piece)
    (tmp_path / "a.pvti").write_text(
        '<VTKFile type="PImageData"><PImageData WholeExtent="0 4 0 1 0 0" Origin="0 0 0" Spacing="1 1 1">'
        f'<PPointData><PDataArray type="Float64" Name="T"/></PPointData>{pieces}</PImageData></VTKFile>'
    )
    assert_array_equal(whole(opened(tmp_path), "T"), 10 * np.arange(5)[:, None] + [0, 1])


@pytest.mark.parametrize("kind", ["vtr", "vts", "vtp"])
@pytest.mark.parametrize("ghosts", [0, 1])
def test_the_pieces_that_vtk_writes_are_the_whole(tmp_path, kind, ghosts):
    points = vtk.grid_points(*(ticks := ([0, 1, 3, 4, 6], [0, 1, 2], [0])))
    arrays = {"point_data": {"T": points @ [10, 1, 0]}, "cell_data": {"p": T[:8]}}
    quads = [np.add([0, 1, 6, 5], corner) for corner in (0, 1, 2, 3, 5, 6, 7, 8)]
    is_grid = kind != "vtp"
    data = (
        vtk.grid(kind, *ticks, **arrays) if is_grid else vtk.mesh(points, 9, quads, polydata=True, **arrays)
    )
    path = vtk.write_in_parallel(tmp_path / f"a.p{kind}", data, ghosts)
    file = opened(path, target_key="T", as_mesh=True)
    assert len(file.files) == 4 and sorted(whole(file, "T")) == sorted(arrays["point_data"]["T"])
    assert_array_equal(whole(file, "T"), whole(file, "points") @ [10, 1, 0])
    assert_array_equal(whole(opened(path, target_key="p", as_mesh=True), "p"), T[:8])


@pytest.mark.parametrize(
    ("flags", "points", "cells"),
    [
        ({"cell_data": {"vtkGhostType": np.array([0, 32], "u1")}}, [2, 5], [1]),
        ({"point_data": {"vtkGhostType": np.array([2, 0, 0, 0, 0, 0], "u1")}}, [0], [0]),
        ({"point_data": {"vtkValidPointMask": np.array([1, 1, 0, 1, 1, 1], "i1")}}, [2], [1]),
    ],
)
@pytest.mark.parametrize("kind", ["vti", "vts"])
def test_blanked_points_and_cells_are_nan(tmp_path, kind, flags, points, cells):
    data = vtk.grid(kind, range(3), range(2), [0], point_data={"T": np.arange(6)}, cell_data={"T": P[:2]})
    path = vtk.write(tmp_path / f"a.{kind}", vtk.filled(data, **flags))
    for location, hidden, values in (("points", points, np.arange(6.0)), ("cells", cells, P[:2].copy())):
        values[hidden] = np.nan
        file = opened(path, location=location, as_mesh=True)
        assert_array_equal(whole(file, "T"), values)
        assert np.isfinite(whole(file, "points")).all()


def test_pieces_share_their_nodes_and_lose_their_ghosts(tmp_path):
    pieces = []
    for flags, ghost_column in (([0, 1], 2), ([1, 0], 0)):
        is_ghost = SQUARES[:, 0] == ghost_column
        point_data = {"T": np.where(is_ghost, -1, T[:6]), "vtkGhostType": is_ghost.astype("u1")}
        cell_data = {"p": np.where(flags, -1, P[:2]), "vtkGhostType": np.array(flags, "u1")}
        pieces.append(vtk.mesh(SQUARES, vtk.QUAD, [LEFT, RIGHT], point_data=point_data, cell_data=cell_data))
    vtk.write_pieces(tmp_path / "a.pvtu", pieces)
    file = opened(tmp_path)
    assert [path.name for path in file.files] == ["a.pvtu", "a_0.vtu", "a_1.vtu"]
    assert_array_equal(whole(file, "points"), SQUARES)
    assert_array_equal(whole(file, "T"), T[:6])
    assert_array_equal(whole(file, "areas"), [0.25, 0.5, 0.25] * 2)
    assert_array_equal(whole(opened(tmp_path, target_key="p"), "p"), P[:2])
    assert_array_equal(whole(opened(tmp_path / "a_1.vtu", target_key="p"), "p"), P[1:2])


def test_blocks_keep_their_cracks_and_the_arrays_that_only_some_have(tmp_path):
    points = np.concatenate([SQUARES[LEFT], SQUARES[RIGHT]])
    cracked = vtk.mesh(points, vtk.QUAD, np.arange(8).reshape(2, 4), cell_data={"p": P[:2], "k": [1, 2]})
    path = vtk.write(
        tmp_path / "a.vtm", vtk.blocks(a=cracked, b=square(2, cell_data={"p": P[2:3].astype("f4")}))
    )
    assert_array_equal(whole(opened(path, location="points"), "points"), [*points, [3, 0, 0], [3, 1, 0]])
    assert_array_equal(whole(opened(path), "p"), P[:3])
    assert_array_equal(whole(opened(path), "k"), [1, 2, np.nan])


def test_blocks_with_one_mesh_must_agree(tmp_path):
    path = vtk.write(tmp_path / "a.vtm", vtk.blocks(early=solid(), late=solid(1)))
    with pytest.raises(InputError, match=r"a\.vtm: two blocks .* 'T'.*data\.blocks"):
        opened(path)
    assert_array_equal(whole(opened(path, blocks=["late"]), "T"), T + 1)


def test_the_output_of_foam_to_vtk_is_one_series_of_the_interior(tmp_path):
    for step in range(3):
        patches = {
            name: square(x, polydata=True, cell_data={"p": [step + x / 2]})
            for x, name in enumerate(["inlet", "wall"])
        }
        interior = solid(step, point_data={"p": T})
        vtk.write(
            tmp_path / f"case_{step}.vtm", vtk.blocks(internal=interior, boundary=vtk.blocks(**patches))
        )
    index = vtk.write_index(tmp_path / "case.vtm.series", [(s / 10, f"case_{s}.vtm") for s in range(3)])
    file = opened(tmp_path, target_key="p")
    assert (file.path, len(file.files), file.mesh.is_surface) == (index, 13, False)
    assert_array_equal(whole(file, "p"), P + np.arange(3)[:, None])
    assert_array_equal(whole(opened(tmp_path, blocks=["wall"]), "p"), [[0.5], [1.5], [2.5]])
    file = opened(tmp_path, blocks=["boundary"], location="points")
    assert file.mesh.is_surface and file.open("points").shape == (3, 6, 3)
    with pytest.raises(
        InputError, match=r"no block 'wal'. Did you mean 'wall'\? Valid: internal, boundary, in"
    ):
        opened(tmp_path, blocks=["wal"])
    with pytest.raises(InputError, match="It has no named blocks"):
        opened(vtk.write(tmp_path / "a.vtu", solid()), blocks=["wall"])


def write_series(folder, kind):
    """Writes the frames T, T + 1 and T + 2, at the times 0.5, 2 and 10."""
    times = [0.5, 2.0, 10.0]
    if kind in ("xdmf", "e", "vtkhdf"):
        return vtk.write_steps(folder / f"run.{kind}", {time: solid(n) for n, time in enumerate(times)})
    names = [
        f"run2_t{time:g}.vtu" if kind == "numbers" else f"run_{50 * n}.vtu" for n, time in enumerate(times)
    ]
    for shift, (time, name) in enumerate(zip(times, names, strict=True)):
        stated = {kind: [time]} if kind in ("TimeValue", "TIME") else {}
        vtk.write(
            (folder / name).with_suffix(".vtk" if kind == "TIME" else ".vtu"), solid(shift, field_data=stated)
        )
    if kind in ("pvd", "vtu.series"):
        vtk.write_index(folder / f"run.{kind}", list(zip(times, names, strict=True))[::-1])


@pytest.mark.parametrize("kind", ["pvd", "vtu.series", "numbers", "TimeValue", "TIME", "xdmf", "e", "vtkhdf"])
def test_each_kind_of_series(tmp_path, kind):
    write_series(folder := tmp_path / "é 流", kind)
    file, expected = opened(folder), T + np.arange(3)[:, None]
    assert set(file.files) == set(folder.iterdir())
    assert (file.axes["T"], file.axes["points"], file.axes["time"]) == ("tp", "tpc", "t")
    assert_array_equal(whole(file, "time"), [0.5, 2, 10])
    assert_array_equal(whole(file, "T"), expected)
    assert_array_equal(whole(file, "points"), [POINTS] * 3)
    for index in [(2, 3), (slice(0, 3, 2), slice(1, None, 5)), (slice(1, 3), 0), (np.int64(-1), slice(None))]:
        assert_array_equal(file.open("T")[index], expected[index])
    assert_array_equal(whole(opened(folder, target_key="p"), "p"), P + np.arange(3)[:, None])


def test_numbered_files_are_joined_only_on_request_and_by_run(tmp_path):
    for run, number in itertools.product("ab", (1, 2)):
        vtk.write(tmp_path / f"{run}_{number}.vtu", solid(number, field_data={"TimeValue": [0.0]}))
    assert [file.axes["T"] for file in open_all(tmp_path, joins=False)] == ["p"] * 4
    assert [whole(file, "time").tolist() for file in open_all(tmp_path)] == [[1, 2]] * 2
    vtk.write(tmp_path / "a_3.vtu", solid(field_data={"TimeValue": [1.0]}))
    with pytest.raises(
        InputError, match=r"a_2\.vtu follows a_1\.vtu by its number, but their times are 0 and 0"
    ):
        open_all(tmp_path)


def test_files_in_folders_that_are_named_after_their_times_are_a_series(tmp_path):
    for shift, time in enumerate(times := [0.1, 2, 10]):
        stated = {"TimeValue": np.array([time], "f4")}
        vtk.write(tmp_path / f"surfaces/{time}/plane1.vtu", solid(shift, field_data=stated))
        vtk.write(tmp_path / f"cases/{shift}/start.vtu", solid(shift, field_data={"TimeValue": [0.0]}))
    (file,) = open_all(*sorted(tmp_path.glob("surfaces/*")))
    assert whole(file, "time").tolist() == times
    assert_array_equal(whole(file, "T"), T + np.arange(3)[:, None])
    assert len(open_all(*tmp_path.glob("cases/*"))) == 3


def test_a_volume_beside_its_surface_is_refused(tmp_path):
    for number in range(2):
        vtk.write(tmp_path / f"flow_{number}.vtu", solid())
        vtk.write(tmp_path / f"surface_flow_{number}.vtu", square(0, point_data={"T": T[:4]}))
    for joins in (False, True):
        with pytest.raises(InputError, match=r"surface_flow_\d\.vtu has 2-D cells, .* ends in /flow_\*\.vtu"):
            open_all(tmp_path, joins=joins)
    assert len(open_all(tmp_path, refuse_ambiguous=False)) == 2


def test_cgns_with_one_time_step(tmp_path):
    points = np.stack(np.meshgrid([0.0, 1, 3, 4], [0.0, 1, 2], [0.0, 5], indexing="ij"), -1)
    arrays = points, points @ [100, 10, 1], T[:6].reshape(3, 2, 1)
    path = vtk.write_cgns(tmp_path / "a.cgns", *arrays)
    assert_array_equal(whole(opened(path, target_key="T"), "points"), points)
    assert_array_equal(whole(opened(path, target_key="T"), "T"), arrays[1])
    assert_array_equal(whole(opened(path, target_key="p"), "p"), arrays[2][..., 0])
    (tmp_path / "cut.cgns").write_bytes(path.read_bytes()[:-100])
    with pytest.raises(InputError, match=r"cut\.cgns cannot be read"):
        opened(tmp_path / "cut.cgns")
    with pytest.raises(InputError, match=r"b\.cgns has several time steps"):
        opened(vtk.write_cgns(tmp_path / "b.cgns", *arrays, times=[0, 1]))


def test_a_collection_with_a_restart_or_with_parts(tmp_path):
    for shift in range(3):
        vtk.write(tmp_path / f"{shift}.vtu", solid(shift))
    entries = [(0, "0.vtu"), (0.1 + 0.2, "1.vtu"), (0.3, "2.vtu")]
    assert_array_equal(whole(opened(vtk.write_index(tmp_path / "a.pvd", entries)), "T"), [T, T + 2])
    assert opened(tmp_path).path.name == "a.pvd"
    assert opened(vtk.write_index(tmp_path / "b.pvd", entries[:1])).axes["T"] == "p"
    for time, x in itertools.product(range(2), repeat=2):
        vtk.write(tmp_path / f"parts/{time}{x}.vtu", square(x, cell_data={"p": [10.0 * time + x]}))
    entries = [(time, f"parts\\{time}{x}.vtu", x) for time, x in itertools.product(range(2), repeat=2)]
    for name, listed in (("c.pvd", entries[::-1]), ("d.pvd", [entry[:2] for entry in entries])):
        assert_array_equal(whole(opened(vtk.write_index(tmp_path / name, listed)), "p"), [[0, 1], [10, 11]])
    files = open_all(*sorted(tmp_path.glob("*.pvd")), refuse_ambiguous=False)
    assert [file.path.name for file in files] == ["a.pvd", "c.pvd"]


def test_xdmf_with_a_collection_for_each_field_as_fenics_writes_it(tmp_path):
    def item(name):
        shape, kind = " ".join(map(str, heavy[name].shape)), "Int" if name == "cells" else "Float"
        attributes = f'Dimensions="{shape}" NumberType="{kind}" Precision="8" Format="HDF"'
        return f"<DataItem {attributes}>a.h5:/{name}</DataItem>"

    with h5py.File(tmp_path / "a.h5", "w") as heavy:
        heavy.update(points=POINTS, cells=TETRAS)
        text = (
            f'<Grid Name="mesh" GridType="Uniform"><Topology TopologyType="Tetrahedron" NumberOfElements="4">'
            f'{item("cells")}</Topology><Geometry GeometryType="XYZ">{item("points")}</Geometry></Grid>'
        )
        for name, factor in (("T", 1), ("c", -1)):
            text += f'<Grid Name="{name}" GridType="Collection" CollectionType="Temporal">'
            for time in range(3):
                heavy[f"{name}{time}"] = factor * (T[:, None] + time)
                text += (
                    f'<Grid Name="{name}" GridType="Uniform"><xi:include xpointer="xpointer(/Xdmf/Domain/Grid'
                    f'[1]/*[self::Topology or self::Geometry])"/><Time Value="{time}"/>'
                    f'<Attribute Name="{name}" Center="Node">{item(f"{name}{time}")}</Attribute></Grid>'
                )
            text += "</Grid>"
    namespace = 'xmlns:xi="http://www.w3.org/2001/XInclude"'
    (tmp_path / "a.xdmf").write_text(f'<Xdmf Version="3.0" {namespace}><Domain>{text}</Domain></Xdmf>')
    file = opened(tmp_path)
    assert_array_equal(whole(file, "T"), T + np.arange(3)[:, None])
    assert_array_equal(whole(file, "c"), -T - np.arange(3)[:, None])


def test_xdmf_with_fewer_values_than_it_declares_is_refused(tmp_path):
    data = meshio.Mesh(POINTS, [("tetra", TETRAS)], {"T": T})
    data.write(path := tmp_path / "a.xdmf", data_format="XML")
    path.write_text(path.read_text().replace(f"{T[3]:.16e}", ""))
    data.write(tmp_path / "b.xdmf")
    with h5py.File(tmp_path / "b.h5", "a") as heavy:
        heavy["data2"].resize(15, axis=0)
    for name in "ab":
        with pytest.raises(InputError, match=rf"{name}\.xdmf cannot be read: .* has 15 of 16 values"):
            opened(tmp_path / f"{name}.xdmf")


def test_exodus_with_a_restart_or_without_times(tmp_path):
    path = vtk.write_steps(tmp_path / "a.e", {float(time): solid(time) for time in range(4)})
    with netCDF4.Dataset(path, "a") as raw:
        raw.variables["time_whole"][:] = [0, 0.1 + 0.2, 0.3, 0.6]
    assert_array_equal(whole(opened(path), "T"), [T, T + 2, T + 3])
    with netCDF4.Dataset(path, "a") as raw:
        raw.variables["time_whole"][:] = 0
    with pytest.raises(InputError, match="starts at the time 0 and ends at 0"):
        opened(path)


def test_exodus_is_not_displaced(tmp_path):
    steps = {float(time): solid(point_data={"disp": U * time}) for time in range(2)}
    file = opened(vtk.write_steps(tmp_path / "a.e", steps))
    assert_array_equal(whole(file, "points"), [POINTS] * 2)
    assert_array_equal(whole(file, "disp"), [0 * U, U])


@pytest.mark.parametrize(
    ("other", "problem"),
    [
        (lambda: square(0, point_data={"T": T[:4]}), "has 4 points and 1 cells in place of 16 points"),
        (lambda: vtk.mesh(POINTS, vtk.TETRA, TETRAS.T, point_data={"T": T}), "connects its points"),
        (lambda: solid(point_data={"U": U}), "has no array 'T'"),
        (lambda: solid(point_data={"T": U}), r"has no array 'T' of shape \(16,\)"),
    ],
)
def test_a_frame_with_another_mesh_or_other_arrays_is_refused(tmp_path, other, problem):
    vtk.write(tmp_path / "a_1.vtu", solid())
    vtk.write(tmp_path / "a_2.vtu", other())
    with pytest.raises(InputError, match=rf"a_2\.vtu, frame 1 of a_1\.vtu, {problem}"):
        whole(opened(tmp_path), "T")


def test_a_mesh_may_move_but_no_uniform_grid(tmp_path):
    for x in range(2):
        vtk.write(tmp_path / f"a_{x}.vti", vtk.grid("vti", [x, x + 1], [0, 1], [0], point_data={"T": T[:4]}))
    assert_array_equal(whole(opened(tmp_path, as_mesh=True), "points")[:, 0, 0], [0, 1])
    with pytest.raises(InputError, match=r"a_1\.vti.*data\.as_mesh=true"):
        whole(opened(tmp_path), "T")


@pytest.mark.parametrize(
    ("name", "calls"),
    [
        *(("a.vtu", [*calls, "SetCompressorTypeToNone"]) for calls in ENCODINGS.values()),
        *(
            ("a.vtk", [f"SetFileTypeTo{kind}", f"SetFileVersion {v}"])
            for kind in ("ASCII", "Binary")
            for v in (42, 51)
        ),
        *((name, []) for name in ("a.vtm", "a.vtkhdf", "a.xdmf", "a.e")),
    ],
)
def test_a_file_that_is_cut_short_gives_no_wrong_values(tmp_path, name, calls):
    """A legacy file that ends between two arrays is valid, and lacks the later ones.

    One that ends within the last number of an array of text looks like one without a last newline.
    """
    path = vtk.write(tmp_path / name, vtk.blocks(a=solid()) if name == "a.vtm" else solid(), *calls)
    for member in assert_solid(path).files:
        content, refused = member.read_bytes(), 0
        for length in np.linspace(0, len(content) - 12, 60 if name == "a.vtk" else 8).astype(int):
            member.write_bytes(content[:length])
            try:
                file = opened(path, location="points")
            except InputError as error:
                assert str(tmp_path) in str(error) and "Copy or export it again" in str(error)
                refused += 1
                continue
            for key in {"points", "T", "U"} & set(file.names):
                values, stored = whole(file, key), {"points": POINTS, "T": T, "U": U}[key]
                assert_array_equal(values.flat[:-1], stored.flat[:-1])
                assert values.flat[-1] == stored.flat[-1] or "SetFileTypeToASCII" in calls
        assert refused >= (50 if name == "a.vtk" else 7)
        member.write_bytes(content)


@pytest.mark.parametrize(
    "suffix", [".vtk", ".vtu", ".pvtu", ".vtm", ".vtkhdf", ".xdmf", ".e", ".cgns", ".pvd", ".series"]
)
def test_a_foreign_file_is_refused(tmp_path, suffix):
    image = vtk.write(tmp_path / "a.vti", vtk.grid("vti", [0, 1], [0, 1], [0])).read_bytes()
    for content in (b"x,y\n1,2\n", bytes(range(256)) * 8, b"{}", b"<a/>", image):
        (path := tmp_path / f"foreign{suffix}").write_bytes(content)
        with pytest.raises(InputError, match=r"foreign\.\w+ cannot be read"):
            opened(path)


@pytest.mark.parametrize("kind", ["ASCII", "Binary"])
def test_a_legacy_curved_grid_that_is_cut_short_is_refused(tmp_path, kind):
    data = vtk.grid("vts", range(4), range(4), [0], point_data={"T": T})
    path = vtk.write(tmp_path / "a.vtk", data, f"SetFileTypeTo{kind}")
    path.write_bytes(path.read_bytes()[:-30])
    with pytest.raises(InputError, match=r"a\.vtk cannot be read"):
        opened(path)


def test_missing_members_and_cells_with_absent_points_are_refused(tmp_path):
    with pytest.raises(InputError, match=r"a\.pvd lists .*gone\.vtu, which does not exist"):
        opened(vtk.write_index(tmp_path / "a.pvd", [(0, "gone.vtu")]))
    with pytest.raises(InputError, match="its cells refer to other points than the 16"):
        opened(vtk.write(tmp_path / "a.vtu", vtk.mesh(POINTS, vtk.TETRA, TETRAS + 1)))


@pytest.mark.parametrize("kind", ["pvd", "xdmf", "e", "vtkhdf"])
def test_forked_workers_read_the_same_values(tmp_path, kind):
    write_series(tmp_path, kind)
    array, context = opened(tmp_path).open("cell_data/p"), multiprocessing.get_context("fork")
    workers = [
        context.Process(target=lambda n=n: assert_array_equal(array[n, :], P.repeat(4) + n)) for n in (1, 2)
    ]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join(60)
    assert [worker.exitcode for worker in workers] == [0, 0]


def test_opening_reads_one_frame_once_and_the_cache_is_bounded(tmp_path, monkeypatch):
    write_series(tmp_path, "pvd")
    reads, read_blocks = [], blocks.read_blocks
    monkeypatch.setattr(
        blocks, "read_blocks", lambda *a, **k: reads.append(a[0].path.name) or read_blocks(*a, **k)
    )
    monkeypatch.setattr("runner.base.stamps._SETTLED_NS", -1e9)
    with using_file_cache({}):
        for _ in range(2):
            monkeypatch.setattr(mesh_files, "_CACHE", frames.FrameCache())
            file = opened(tmp_path)
    assert reads == ["run_0.vtu"]
    monkeypatch.setattr(frames, "_CACHE_BYTES", 1)
    for number, name in [(1, "T"), (1, "cell_data/p"), (2, "T"), (1, "T")]:
        file.open(name)[number, :]
    assert reads[1:] == ["run_50.vtu", "run_100.vtu", "run_50.vtu"]


def test_a_roll_out_is_written_with_its_times(tmp_path):
    write_series(tmp_path / "in", "TimeValue")
    mesh, entries = opened(tmp_path / "in", target_key="p").mesh, []
    predicted = np.array([[1, 2], [np.nan, 4], [5, 6], [7, 8]], "f4")
    for frame, time in ((2, 0.1), (None, 1 / 3)):
        entries.append((time, tmp_path / f'é <&"> {frame}.vtu'))
        mesh.write(entries[-1][1], frame, {"prediction": predicted}, {"prediction": ["p", "a<b"]}, time)
    write_collection(tmp_path / "out.pvd", entries)
    assert str(tmp_path) not in (tmp_path / "out.pvd").read_text("utf-8")
    file = opened(tmp_path, target_key="prediction")
    assert_allclose(whole(file, "time"), [0.1, 1 / 3], rtol=1e-13)
    assert_array_equal(whole(file, "TimeValue"), [[0.1], [1 / 3]])
    assert_array_equal(whole(file, "prediction"), [predicted] * 2)
    assert_array_equal(whole(opened(entries[0][1], target_key="T"), "T"), T + 2)
    assert opened(entries[1][1]).names == ["prediction", "TimeValue", "points"]
    assert b'ComponentName1="a&lt;b"' in entries[0][1].read_bytes()


def test_names_that_are_special_in_xml_are_written_as_text(tmp_path):
    mesh = opened(vtk.write(tmp_path / "a.vtk", solid(point_data={"<u'u'> é": T}))).mesh
    mesh.write(tmp_path / "b.vtu", 0, {'"&"': U}, {})
    assert opened(tmp_path / "b.vtu").names[:2] == ["<u'u'> é", '"&"']


def test_a_failed_write_raises(tmp_path):
    mesh = opened(vtk.write(tmp_path / "a.vtu", solid())).mesh
    with pytest.raises(OSError, match=r"b\.vtu"):
        mesh.write(tmp_path / "absent/b.vtu", 0, {}, {})


@pytest.mark.slow
def test_vtk_is_imported_late_and_without_graphics(tmp_path):
    write_series(tmp_path, "pvd")
    code = (
        "import sys, pathlib; from runner.domains.pde import meshes, options\n"
        "assert 'vtkmodules' not in sys.modules\n"
        "keys = options.FieldsOptions(train='')\n"
        "meshes.open_meshes([pathlib.Path(sys.argv[1])], keys, joins_numbered=True)\n"
        "assert not [name for name in sys.modules if name == 'vtk' or 'vtkRendering' in name]"
    )
    subprocess.run([sys.executable, "-c", code, tmp_path / "run.pvd"], check=True)


def test_the_real_mug_has_the_nodes_and_values_of_its_file(tmp_path):
    file = opened(path := real_data("fields/mug.e"))
    with netcdf_file(path, mmap=False) as raw:
        stored = {name: variable.data for name, variable in raw.variables.items()}
    values = whole(file, "convected")
    assert values.shape == (21, 3774) and (values.min(), values.max()) == pytest.approx((0, 1))
    assert_array_equal(values, stored["vals_nod_var1"])
    assert_allclose(file.open("points")[20, :, 2], stored["coordz"], rtol=1e-6)
    assert_array_equal(whole(file, "func_pp"), stored["vals_glo_var"])
    cells = opened(path, target_key="aux_elem").open("aux_elem")[20, :]
    assert_array_equal(cells, np.r_[stored["vals_elem_var1eb1"][20], stored["vals_elem_var1eb2"][20]])
    assert_allclose(opened(path, blocks=["top"]).open("points")[0, :, 2], 2.625)
    (tmp_path / "cut.e").write_bytes(path.read_bytes()[:-4000])
    with pytest.raises(InputError, match="shorter than its header says"):
        opened(tmp_path / "cut.e")


def test_the_real_waves_and_notch(tmp_path):
    with zipfile.ZipFile(real_data("fields/wavy.zip")) as archive:
        archive.extractall(tmp_path)
    z = whole(opened(tmp_path), "z")
    assert z.shape == (15, 6400) and np.abs(z).max() <= 1
    assert np.sqrt(np.mean((z[1:] - z[0]) ** 2)) == pytest.approx(1.028306, abs=1e-6)
    file, released = opened(path := real_data("fields/notch_stress_fixed.vtk")), meshio.read(path)
    assert_array_equal(whole(file, "Nodal Stress"), released.point_data["Nodal%20Stress"])
    assert_array_equal(whole(file, "points"), released.points)
    assert file.open("Nodal Stress").shape == (3537, 6)
