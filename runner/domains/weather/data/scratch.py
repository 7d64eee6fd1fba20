"""Unpacks chunks that span many times to a temporary file, once.

Training reads single times at random. A compressed chunk is read whole, and the NetCDF library by default
makes chunks that span months. Keeping those in memory would let it grow with the length of the file.
"""

import itertools
import logging
import os
import tempfile
import weakref
from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np

from runner.base.scratch import unpacking_to_scratch

log = logging.getLogger(__name__)

TOLERABLE_TIMES_PER_CHUNK = 24


class Tile(NamedTuple):
    """Where one chunk lies in a temporary file, time by time, and which `place` of a state it fills."""

    descriptor: int
    offset: int
    place: tuple[slice, ...]


class Scratch:
    """The unpacked chunks, up to `max_bytes`.

    A forked process reads what its parent unpacked, and adds to a file of its own.
    """

    def __init__(self, max_bytes: float) -> None:
        self._max_bytes, self._num_bytes, self._has_warned = max_bytes, 0, False
        self._tiles: dict[tuple[Hashable, int], list[Tile]] = {}
        self._files: dict[int, Any] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Scratch, (self._max_bytes,)

    def at_time(self, variable: Any, name: str, dim: str, index: int) -> Any:
        """Returns an xarray Variable at one index of its time axis `dim`. `name` tells it from all others."""
        length = variable.encoding.get("preferred_chunks", {}).get(dim, 1)
        block, step = divmod(index, length)
        if length > 1 and (name, block) not in self._tiles:
            with unpacking_to_scratch():
                self._unpack(variable, name, dim, block, length)
        if (name, block) not in self._tiles:
            return variable.isel({dim: index})
        sizes = {other: size for other, size in variable.sizes.items() if other != dim}
        values = np.empty(tuple(sizes.values()), variable.dtype)
        for tile in self._tiles[name, block]:
            part = values[tile.place]
            content = os.pread(tile.descriptor, part.nbytes, tile.offset + step * part.nbytes)
            values[tile.place] = np.frombuffer(content, values.dtype).reshape(part.shape)
        return type(variable)(tuple(sizes), values)

    def _unpack(self, variable: Any, name: str, dim: str, block: int, length: int) -> None:
        span = variable.isel({dim: slice(block * length, (block + 1) * length)})
        if self._num_bytes + span.nbytes > self._max_bytes:
            if length > TOLERABLE_TIMES_PER_CHUNK and not self._has_warned:
                self._has_warned = True
                log.warning(
                    "%s is stored in chunks of %d times, which is slow to read at random. Raise "
                    "data.scratch_gb, or store it in chunks of one time (nccopy -c %s/1).",
                    *(name, length, dim),
                )
            return
        file, tiles, cuts = self._own_file(), [], {}
        for other, size in variable.sizes.items():
            if other != dim:
                step = variable.encoding["preferred_chunks"].get(other, size)
                cuts[other] = [slice(start, start + step) for start in range(0, size, step)]
        for place in itertools.product(*cuts.values()):
            values = span.isel(dict(zip(cuts, place, strict=True))).values
            tiles.append(Tile(file.fileno(), file.tell(), place))
            file.write(np.ascontiguousarray(np.moveaxis(values, span.get_axis_num(dim), 0), variable.dtype))
        file.flush()
        self._tiles[name, block] = tiles
        self._num_bytes += span.nbytes

    def _own_file(self) -> Any:
        if os.getpid() not in self._files:
            self._files[os.getpid()] = file = tempfile.TemporaryFile()  # noqa: SIM115
            weakref.finalize(self, file.close)
        return self._files[os.getpid()]
