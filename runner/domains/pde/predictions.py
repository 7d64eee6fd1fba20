"""Writes predicted fields: all in one HDF5 file, or each mesh as a copy of its own file."""

from collections.abc import Callable, Sequence
from pathlib import Path

import h5py
import numpy as np

from runner.base.errors import import_extra
from runner.base.stamps import stamp
from runner.domains.pde.array_files import read_mesh
from runner.domains.pde.source import FieldSource, Sample

Predict = Callable[[Sample], dict[str, np.ndarray]]


def write_fields(source: FieldSource, predict: Predict, stem: Path, names: Sequence[str]) -> Path:
    """Predicts every sample of `source`, and returns the file or folder that it wrote.

    `predict` returns a sample's arrays by name, each shaped (*points, channels) after any axis of frames.
    `names` are those of the predicted channels.
    """
    (first,) = source.read([0])
    if first.mesh_file and len(read_mesh(first.mesh_file, stamp(first.mesh_file)).points) == len(first.x):
        return _write_meshes(source, predict, stem)
    points, path = source.form.grid or (int(source.sizes().max()),), stem.with_suffix(".h5")
    # On a full disk, HDF5's own driver crashes the process.
    with path.open("w+b") as raw, h5py.File(raw, "w") as file:
        for index in range(len(source)):
            (sample,) = source.read([index])
            arrays = predict(sample)
            if sample.pos is not None:
                arrays["pos"] = sample.pos
            for name, array in arrays.items():
                frames = array.shape[: -len(points) - 1]
                rows = file.require_dataset(
                    name, (len(source), *frames, *points, array.shape[-1]), array.dtype
                )
                rows[(index, *map(slice, array.shape))] = array
            if not source.form.grid:
                file.require_dataset("mask", (len(source), *points), bool)[index, : len(sample.x)] = True
        file["prediction"].attrs["channels"] = list(names)
    return path


def _write_meshes(source: FieldSource, predict: Predict, folder: Path) -> Path:
    meshio = import_extra("meshio", "meshes")
    folder.mkdir()
    for index in range(len(source)):
        (sample,) = source.read([index])
        assert sample.mesh_file is not None
        mesh, arrays = read_mesh(sample.mesh_file, stamp(sample.mesh_file)).copy(), predict(sample)
        mesh.point_data["prediction"] = arrays["prediction"]
        if "y" in arrays:
            mesh.point_data["error"] = arrays["prediction"] - arrays["y"]
        path = folder / f"{sample.mesh_file.stem}.vtu"
        meshio.write(path.with_stem(f"{path.stem}_{index}") if path.exists() else path, mesh)
    return folder
