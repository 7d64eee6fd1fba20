"""Files that claim more than they hold, or are something else than their name says."""

import io
import pickle
import zipfile

import h5py
import netCDF4
import numpy as np
import pytest
import torch

from runner.base.errors import InputError
from runner.domains.atomistic import Atoms
from runner.domains.pde import Fields
from runner.domains.weather import GridData
from runner.domains.weather.model.aurora import read_state_dict
from tests.domains.atomistic.harness import random_frame, write_system

HUGE = 10**11


def atoms(path):
    (sample,) = Atoms(train=str(path)).train.read([0])
    return sample.frames.load(0, ["force"])


def fields(path):
    return Fields(train=str(path))


def grid(path):
    return GridData(path=str(path), surf_vars=["2t"], train_window=["2001-02-26", "2001-02-28"])


READERS = {"h5": atoms, "xyz": atoms, "nc": grid, "ckpt": read_state_dict, "safetensors": read_state_dict}
READERS |= dict.fromkeys(("npz", "mat", "pt", "hdf5"), fields)


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


@pytest.mark.parametrize("suffix", READERS)
@pytest.mark.parametrize("is_empty", [False, True])
def test_a_pickle_or_an_empty_file_is_named_and_not_run(tmp_path, suffix, is_empty):
    path = tmp_path / f"data.{suffix}"
    path.write_bytes(b"" if is_empty else pickle.dumps(Trap(tmp_path / "sprung"), protocol=2))
    with pytest.raises(InputError, match=path.name):
        READERS[suffix](path)
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("hollow", ["type.raw", "set.000/coord.npy", "set.000/force.npy"])
def test_a_system_in_hdf5_cannot_claim_a_terabyte(tmp_path, hollow):
    arrays = {"type.raw": [0], "nopbc": 1, "set.000/coord.npy": [[0.0] * 3], "set.000/force.npy": [[0.0] * 3]}
    with h5py.File(tmp_path / "data.h5", "w") as file:
        file.update({name: values for name, values in arrays.items() if name != hollow})
        file.create_dataset(hollow, (HUGE, 3), "f8", chunks=True)
    with pytest.raises(InputError, match=rf"data\.h5: '/{hollow}' claims"):
        atoms(tmp_path / "data.h5")


def test_fields_cannot_claim_a_terabyte(tmp_path):
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, {"descr": "<f8", "fortran_order": False, "shape": (HUGE, 4)})
    with zipfile.ZipFile(tmp_path / "data.npz", "w") as archive, h5py.File(tmp_path / "data.h5", "w") as file:
        for name in "xy":
            archive.writestr(f"{name}.npy", header.getvalue())
            file.create_virtual_dataset(name, h5py.VirtualLayout((HUGE, 4), "f4"))
    torch.save({name: torch.ones(1, 1).expand(HUGE, 4) for name in "xy"}, tmp_path / "data.pt")
    for path in tmp_path.iterdir():
        with pytest.raises(InputError, match=path.name):
            fields(path)


def test_a_virtual_array_is_read_from_its_source_or_not_at_all(tmp_path):
    with h5py.File(tmp_path / "part.h5", "w") as part, h5py.File(tmp_path / "all.h5", "w") as file:
        part["values"] = np.full((3, 4), 7.0)
        layout = h5py.VirtualLayout((3, 4), "f8")
        layout[:] = h5py.VirtualSource("part.h5", "values", (3, 4))
        for name in "xy":
            file.create_virtual_dataset(name, layout)
    assert (fields(tmp_path / "all.h5").train.read([0])[0].y == 7).all()
    (tmp_path / "part.h5").unlink()
    with pytest.raises(InputError, match=r"part\.h5, which is missing"):
        fields(tmp_path / "all.h5")


@pytest.mark.parametrize(("rows", "cause"), [(10**9, "the axis lat has"), (50_000, "2500000000 cells")])
def test_a_grid_cannot_claim_a_terabyte(tmp_path, rows, cause):
    with netCDF4.Dataset(tmp_path / "data.nc", "w") as file:
        for axis, length in {"time": 1, "lat": rows, "lon": 50_000}.items():
            file.createDimension(axis, length)
            file.createVariable(axis, "f8", axis, chunksizes=[min(length, 1000)])[0] = 0
        file["time"].units = "hours since 2001-02-26"
        file.createVariable("2t", "f4", ("time", "lat", "lon"), chunksizes=(1, 5, 5))
    with pytest.raises(InputError, match=cause):
        grid(tmp_path / "data.nc")


def test_an_absurd_type_is_refused(tmp_path):
    write_system(tmp_path, [random_frame(0, 2)], names=None)
    (tmp_path / "type.raw").write_text("0 2000000000")
    with pytest.raises(InputError, match=r"type\.raw: type 2000000000 has no name"):
        atoms(tmp_path)


def test_a_loop_of_links_repeats_no_system(tmp_path):
    write_system(tmp_path / "system", [random_frame(0)])
    for name in ("again", "system/up"):
        (tmp_path / name).symlink_to(tmp_path)
    assert len(Atoms(train=str(tmp_path)).train) == 1
