"""Writes predicted fields: all in one HDF5 file, or on the meshes that they came from."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import h5py
import numpy as np

from runner.domains.pde.meshes import write_collection
from runner.domains.pde.source import FieldSource, Sample

Predict = Callable[[Sample], dict[str, np.ndarray]]


def write_fields(source: FieldSource, predict: Predict, stem: Path, names: Sequence[str]) -> Path:
    """Predicts every sample of `source`, and returns the file or folder that it wrote.

    `predict` returns a sample's arrays by name, each shaped (*points, channels) after any axis of frames, and
    the `time` of each predicted frame. `names` are those of the predicted channels.
    """
    if source.has_whole_meshes:
        return _write_meshes(source, predict, stem, names)
    points, path = source.form.grid or (int(source.sizes().max()),), stem.with_suffix(".h5")
    # On a full disk, HDF5's own driver crashes the process.
    with path.open("w+b") as raw, h5py.File(raw, "w") as file:
        for index in range(len(source)):
            (sample,) = source.read([index])
            arrays = predict(sample)
            if (time := arrays.pop("time", None)) is not None:
                file.require_dataset("time", (len(source), *time.shape), float)[index] = time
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


def _write_meshes(source: FieldSource, predict: Predict, folder: Path, names: Sequence[str]) -> Path:
    """Writes a `.vtu` for each mesh. A series gets a folder of them, and a `.pvd` with the times."""
    folder.mkdir()
    stems: dict[Path, str] = {}
    series = defaultdict[str, list[tuple[float, Path]]](list)
    for index in range(len(source)):
        (sample,) = source.read([index])
        assert sample.file is not None and sample.file.mesh is not None
        stem = Path(sample.file.path.name.removesuffix(".series")).stem
        stem = stems.setdefault(sample.file.path, f"{stem}_{index}" if stem in stems.values() else stem)
        for frame, time, arrays in _frames(sample, predict(sample)):
            path = folder / f"{stem}.vtu"
            if time is not None:
                path = folder / stem / f"{stem}_{len(series[stem]) + 1:04}.vtu"
                path.parent.mkdir(exist_ok=True)
                series[stem].append((time, path))
            sample.file.mesh.write(path, frame, arrays, names, time)
    for stem, entries in series.items():
        write_collection(folder / f"{stem}.pvd", entries)
    return folder


def _frames(
    sample: Sample, arrays: dict[str, np.ndarray]
) -> Iterator[tuple[int | None, float | None, dict[str, np.ndarray]]]:
    """Yields each predicted frame's number in the sample's file, its time in a series, and its arrays."""
    prediction, truth, stored = arrays["prediction"], arrays.get("y"), sample.frames
    times = np.ravel(arrays.get("time", ())).tolist()
    if "given" in arrays:
        stored = stored[len(arrays["given"]) :]
    else:
        prediction, truth = prediction[None], None if truth is None else truth[None]
        # A single mesh may have a time too, as an input.
        times = times if sample.file and "t" in sample.file.axes.get("time", "") else []
    for step, values in enumerate(prediction):
        written = {"prediction": values}
        if truth is not None and step < len(truth):
            written["error"] = values - truth[step]
        yield stored[step] if step < len(stored) else None, times[step] if times else None, written
