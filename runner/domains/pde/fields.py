"""Pairs of input and solution fields from a user's files."""

import bisect
import itertools
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from runner.base.errors import suggest
from runner.contracts import InputError, OptionError, fingerprint
from runner.domains.pde.array_files import ArrayFile
from runner.domains.pde.options import FieldsOptions
from runner.domains.pde.source import FieldData, FieldSource, Form, Sample

log = logging.getLogger(__name__)

_USUAL_NAMES = {
    "input_key": ("coeff", "x", "nu"),
    "target_key": ("sol", "y", "tensor"),
    "position_key": ("pos",),
    "mask_key": ("mask",),
    "time_key": (),
}


class FieldFile:
    def __init__(self, path: Path, options: FieldsOptions) -> None:
        self.path, self._options, self._file = path, options, ArrayFile(path)
        self.chosen: dict[str, str] = {}
        self._pos = self._find("position_key")
        is_mesh = self._pos is not None
        self._x, self._y = (
            self._find("input_key", required=not is_mesh),
            self._find("target_key", required=True),
        )
        self._mask: Any = self._find("mask_key") if is_mesh or options.mask_key else None
        self._time = self._find("time_key")
        if len(self._y.shape) < 2:
            raise InputError(
                f"{path}: the solution has shape {self._y.shape}; expected (samples, points...)."
            )
        self.count = self._y.shape[0]
        self._points = self._mesh_points() if is_mesh else self._grid_points()
        x_channels, self._x_first = (0, False) if self._x is None else self._channels(self._x, "input")
        y_channels, self._y_first = self._channels(self._y, "solution")
        has_channels = any(len(a.shape) > len(self._points) + 1 for a in (self._x, self._y) if a is not None)
        if options.channel_axis and not has_channels:
            problem = f"the samples of {path} would be read as a grid without channels. Give data.grid_axes."
            raise OptionError("data.channel_axis", options.channel_axis, problem)
        if self._time is not None and (self._time.shape[0], np.prod(self._time.shape[1:])) != (self.count, 1):
            raise InputError(
                f"{path}: '{options.time_key}' is {self._time.shape}, not one time for each sample."
            )
        grid = () if is_mesh else tuple(len(range(0, size, options.subsample)) for size in self._points)
        coordinates = self._pos.shape[-1] if is_mesh else len(grid)
        self.form = Form(grid, x_channels, y_channels, coordinates, self._time is not None)

    def _find(self, key: str, required: bool = False) -> Any:
        given, names = getattr(self._options, key), self._file.names
        name = given or next(
            (name for usual in _USUAL_NAMES[key] for name in names if name.lower() == usual), None
        )
        if name is not None and name in names:
            self.chosen[key] = name
            return self._file.open(name)
        if given or required:
            raise OptionError(
                f"data.{key}", given, f"{self.path} has no such array. {suggest(given or '', names)}"
            )
        return None

    def warn_of_missed_input(self) -> None:
        """A mesh needs no input but its coordinates, so an input under an unusual name is no error."""
        chosen, names = self.chosen, self._file.names
        unread = [name for name in names if name not in chosen.values()]
        if (
            unread
            and not self._options.input_key
            and chosen.get("input_key") in (None, chosen.get("position_key"))
        ):
            log.warning(
                "%s: no input field was found, so the model sees none. The file holds %s. "
                "If one of them is the input, select it, as in data.input_key=%s.",
                self.path,
                ", ".join(names),
                unread[0],
            )

    def _mesh_points(self) -> tuple[int, ...]:
        points = self._y.shape[1]
        if self._pos.shape[:-1] not in ((self.count, points), (points,)):
            expected = f"({self.count}, {points}, coordinates)"
            raise InputError(
                f"{self.path}: the positions are {self._pos.shape}; the solution needs {expected}."
            )
        if self._mask is not None and self._mask.shape != (self.count, points):
            raise InputError(f"{self.path}: the mask is {self._mask.shape}, not ({self.count}, {points}).")
        for key in ("grid_axes", "channel_axis"):
            if getattr(self._options, key) not in (None, "last"):
                raise OptionError(
                    f"data.{key}", getattr(self._options, key), f"{self.path} holds meshes. Unset it."
                )
        return (points,)

    def _grid_points(self) -> tuple[int, ...]:
        options, simplest = self._options, min(self._x.shape[1:], self._y.shape[1:], key=len)
        if self._mask is not None:
            raise OptionError(
                "data.mask_key", options.mask_key, "masks are for meshes: give data.position_key."
            )
        axes = options.grid_axes or (len(simplest) - (options.channel_axis is not None and len(simplest) > 2))
        if len(simplest) == axes and (options.grid_axes or (axes <= 2 and 1 not in simplest)):
            return simplest
        if len(simplest) == axes + 1 and options.channel_axis:
            return simplest[1:] if options.channel_axis == "first" else simplest[:-1]
        raise InputError(
            f"{self.path}: samples of shape {simplest} may or may not have channels. Say which: "
            "data.grid_axes=1, 2 or 3, and data.channel_axis=first or last if there are channels."
        )

    def _channels(self, array: Any, what: str) -> tuple[int, bool]:
        """How many there are, and whether they come before the points."""
        shape, choice = array.shape[1:], self._options.channel_axis
        first, last = (
            shape[1:] == self._points and choice != "last",
            shape[:-1] == self._points and choice != "first",
        )
        if array.shape[0] != self.count or not (first or last or shape == self._points):
            raise InputError(
                f"{self.path}: the {what} is {array.shape}, not {self.count} samples of {self._points}."
            )
        if first and last:
            raise InputError(
                f"{self.path}: the {what} is {array.shape}. Give data.channel_axis=first or last."
            )
        return (shape[0], True) if first else (shape[-1] if last else 1, False)

    def sizes(self) -> np.ndarray:
        if self._mask is None:
            return np.full(
                self.count, np.prod([len(range(0, n, self._options.subsample)) for n in self._points])
            )
        return np.array([len(self._kept_points(index)) for index in range(self.count)])

    def _kept_points(self, index: int) -> np.ndarray:
        return np.flatnonzero(self._mask[index])[:: self._options.subsample]

    def sample(self, index: int) -> Sample:
        sample = self._file.guarded(lambda: self._read(index))
        values = {"input": sample.x, "solution": sample.y, "position": sample.pos, "time": sample.time}
        for what, array in values.items():
            if array is not None and not np.isfinite(array).all():
                raise InputError(f"{sample.origin}: its {what} holds NaN or infinity. Repair or remove it.")
        if not sample.y.size:
            raise InputError(f"{sample.origin} has no points. Remove it.")
        return sample

    def _read(self, index: int) -> Sample:
        every = (slice(None, None, self._options.subsample),) * len(self._points)
        kept = every if self._mask is None else self._kept_points(index)

        def field(array: Any, channels_first: bool) -> np.ndarray:
            values = np.asarray(array[index])
            values = np.moveaxis(values, 0, -1) if channels_first else values.reshape(*self._points, -1)
            return values[kept].astype(np.float64)

        y, pos = field(self._y, self._y_first), None
        if self._pos is not None:
            pos = np.asarray(self._pos[index if len(self._pos.shape) == 3 else slice(None)], np.float64)[kept]
        x = y[..., :0] if self._x is None else field(self._x, self._x_first)
        time = None if self._time is None else float(np.asarray(self._time[index]).item())
        return Sample(x, y, f"{self.path}, sample {index}", pos, time)


class FileSource(FieldSource):
    """The samples `span` of several files in a row."""

    def __init__(self, files: Sequence[FieldFile], span: range, options: FieldsOptions) -> None:
        self._files, self._span, self._options, self.form = files, span, options, files[0].form
        self._starts = [0, *itertools.accumulate(file.count for file in files)]
        for file in files:
            if file.form != self.form:
                raise InputError(
                    f"{file.path} holds {file.form}, but {files[0].path} {self.form}. "
                    "Grids of different sizes go into separate sources of data=mix."
                )

    def __len__(self) -> int:
        return len(self._span)

    def read(self, ids: Sequence[int]) -> list[Sample]:
        places = [
            (bisect.bisect_right(self._starts, self._span[index]) - 1, self._span[index]) for index in ids
        ]
        return [self._files[number].sample(index - self._starts[number]) for number, index in places]

    def sizes(self) -> np.ndarray:
        return np.concatenate([file.sizes() for file in self._files])[self._span.start : self._span.stop]

    def sample_spans(self) -> list[tuple[str, range]]:
        first, end = self._span.start, self._span.stop
        return [
            (str(file.path.resolve()), range(max(first - start, 0), min(end - start, file.count)))
            for file, start in zip(self._files, self._starts, strict=False)
        ]

    def files(self) -> list[Path]:
        return [file.path for file in self._files]

    def stored_as(self) -> dict[str, list[str]]:
        keys = {"x": "input_key", "y": "target_key", "pos": "position_key", "time": "time_key"}
        return {name: [file.chosen.get(key, "") for file in self._files] for name, key in keys.items()}

    def fingerprint(self) -> str:
        reading = {
            key: getattr(self._options, key)
            for key in (*_USUAL_NAMES, "subsample", "grid_axes", "channel_axis")
        }
        return fingerprint([reading, self._span.start, self._span.stop], self.files())

    def describe(self) -> str:
        names = self._files[0].path.name + (f" and {len(self._files) - 1} more" if self._files[1:] else "")
        return f"{super().describe()} ({self._span.start} to {self._span.stop - 1} of {names})"


class Fields(FieldData):
    def __init__(self, **options: Any) -> None:
        chosen = FieldsOptions.parse(options)
        train = _open_all("train", chosen)
        train[0].warn_of_missed_input()
        total = sum(file.count for file in train)
        if chosen.val is None:
            num_val = _how_many("num_val", chosen.num_val or max(total // 10, 1), total - 1)
            self.val = FileSource(train, range(total - num_val, total), chosen)
            total -= num_val
        else:
            val = _open_all("val", chosen)
            self.val = FileSource(
                val, range(_how_many("num_val", chosen.num_val, sum(f.count for f in val))), chosen
            )
        self.train = FileSource(train, range(_how_many("num_train", chosen.num_train, total)), chosen)

        if chosen.test is not None:
            test = _open_all("test", chosen)
            self.test = FileSource(test, range(sum(file.count for file in test)), chosen)


def _open_all(key: str, options: FieldsOptions) -> list[FieldFile]:
    paths = getattr(options, key)
    if not paths:
        raise OptionError(f"data.{key}", paths, "name at least one file.")
    return [FieldFile(Path(path), options) for path in ([paths] if isinstance(paths, str) else paths)]


def _how_many(key: str, wanted: int | None, available: int) -> int:
    if wanted is not None and wanted > available:
        raise OptionError(f"data.{key}", wanted, f"the files leave only {max(available, 0)} samples for it.")
    return available if wanted is None else wanted
