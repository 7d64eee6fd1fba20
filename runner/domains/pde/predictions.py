"""Writes predicted fields: all in one HDF5 file, or on the meshes that they came from."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import h5py
import numpy as np

from runner.domains.pde.layout import ArrayLayout
from runner.domains.pde.meshes import write_collection
from runner.domains.pde.source import FieldSource, Sample
from runner.domains.pde.windows import FileWindows

Predict = Callable[[Sample], dict[str, np.ndarray]]


def write_fields(source: FieldSource, predict: Predict, stem: Path, names: Sequence[str]) -> Path:
    """Predicts every sample of `source`, and returns the file or folder that it wrote.

    `predict` returns a sample's arrays by name, each shaped (*points, channels) after any axis of frames, and
    the `time` of each predicted frame. `names` are those of the predicted channels.
    """
    if source.has_whole_meshes:
        assert isinstance(source, FileWindows)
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


def _write_meshes(source: FileWindows, predict: Predict, folder: Path, names: Sequence[str]) -> Path:
    """Writes a `.vtu` for each mesh. A series gets a folder of them, and a `.pvd` with the times."""
    folder.mkdir()
    stems = _stems([records.path for records in source.records])
    series = defaultdict[str, list[tuple[float, Path]]](list)
    fields = _solver_fields(names, source.records[0].layout)
    for index in range(len(source)):
        (sample,) = source.read([index])
        assert sample.file is not None and sample.file.mesh is not None
        stem = stems[sample.file.path]
        for frame, time, arrays in _frames(sample, predict(sample)):
            path = folder / f"{stem}.vtu"
            if time is not None:
                path = folder / stem / f"{stem}_{len(series[stem]) + 1:04}.vtu"
                path.parent.mkdir(exist_ok=True)
                series[stem].append((time, path))
            channels = dict.fromkeys(arrays, names)
            for kind in channels:
                padded = np.concatenate([arrays[kind], np.zeros_like(arrays[kind][..., :1])], -1)
                arrays |= {f"{field}_{kind}": padded[..., places] for field, places in fields.items()}
            sample.file.mesh.write(path, frame, arrays, channels, time)
    for stem, entries in series.items():
        write_collection(folder / f"{stem}.pvd", entries)
    return folder


def _solver_fields(names: Sequence[str], layout: ArrayLayout) -> dict[str, list[int]]:
    """Groups the channels into the solver's arrays, and returns the channel of each array's components.

    A 2-D vector gets a third component, with the channel -1. If any other array is predicted only in part,
    each of its channels stands alone. The file need not hold the arrays.
    """
    keys = layout.options.target_key or []
    # The name of a scalar may end in a number too.
    scalars = {key.rpartition("/")[2] for key in ([keys] if isinstance(keys, str) else keys)}
    widths: dict[str, int] = {}
    for variable in layout.variables["target_key"]:
        if "c" in variable.axes:
            widths |= dict.fromkeys(variable.channel_names, variable.size("c"))
        else:
            scalars |= set(variable.channel_names)
    groups = defaultdict[str, dict[int, int]](dict)
    fields = {name: [channel] for channel, name in enumerate(names)}
    for channel, name in enumerate(names):
        if name not in scalars and (match := re.fullmatch(r"(.+)_(\d+)", name)):
            groups[match[1]][int(match[2])] = channel
    for array, channels in groups.items():
        width = max(3, max(channels) + 1, *(widths.get(names[each], 0) for each in channels.values()))
        if len(channels) == width or (len(channels), width) == (2, 3):
            fields = {name: own for name, own in fields.items() if set(own).isdisjoint(channels.values())}
            fields[array] = [channels.get(component, -1) for component in range(width)]
    return fields


def _stems(paths: Sequence[Path]) -> dict[Path, str]:
    """Names the predictions of each file. Files of one name also get those of the folders that differ."""
    namesakes = defaultdict[str, list[Path]](list)
    for path in dict.fromkeys(paths):
        namesakes[Path(path.name.removesuffix(".series")).stem].append(path)
    owners: dict[str, Path] = {}
    for stem, group in namesakes.items():
        shared = set.intersection(*(set(path.absolute().parent.parts) for path in group))
        for path in group:
            name = "_".join([*(part for part in path.absolute().parent.parts if part not in shared), stem])
            while name in owners:
                name += f"_{len(owners)}"
            owners[name] = path
    return {path: name for name, path in owners.items()}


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
