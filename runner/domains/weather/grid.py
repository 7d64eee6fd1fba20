"""Holds the cells' coordinates, and maps a file's arrays to the model's order: southwards and eastwards."""

import copy
import hashlib
import math
from typing import ClassVar, Self
from weakref import WeakValueDictionary

import numpy as np
import torch
from torch import Tensor

from runner.contracts import InputError

EARTH_RADIUS_KM = 6371
SMALLEST_AREA_KM2 = 2.23e-6
TOLERANCE_DEGREES = 1e-4
"""Coordinates that were stored in single precision differ by less than this."""
SPACING_CLASSES = {"above_1p5": 1.5, "above_0p5": 0.5, "above_0p15": 0.15, "above_0p05": 0.05, "finest": 0.0}


class Grid:
    """H×W cells: a regular grid, a curvilinear one, or stations packed with their neighbours.

    The coordinates are in degrees and in the file's order: two axes, or two matrices, or for stations two
    arrays of one shape. Grids with the same cells in the model's order are equal. A meridian that a regular
    grid repeats is one column in the model's order.
    """

    _alive: ClassVar[WeakValueDictionary[int, "Grid"]] = WeakValueDictionary()

    def __new__(cls, *arguments: object, **keywords: object) -> Self:
        grid = super().__new__(cls)
        cls._alive[id(grid)] = grid
        return grid

    @classmethod
    def with_digest(cls, digest: str) -> "Grid":
        """Returns an existing grid object with this digest.

        A compiled pass can hold a digest as a constant, while each batch brings a new grid object.
        """
        return next(grid for grid in list(cls._alive.values()) if vars(grid).get("digest") == digest)

    def __init__(self, lat: np.ndarray, lon: np.ndarray, stations: bool = False) -> None:
        self.file_lat, self.file_lon = np.asarray(lat, np.float64), np.asarray(lon, np.float64)
        self.is_stations = stations
        self.is_regular = self.file_lat.ndim == 1 and not stations
        if not (np.all(np.abs(self.file_lat) <= 90.001) and np.all(np.abs(self.file_lon) <= 720)):
            raise InputError(
                "The coordinates must be in degrees and have no missing values, with latitudes from -90 to "
                "90."
            )
        self.is_periodic = False
        if self.is_regular:
            self._rows = np.argsort(-self.file_lat, kind="stable")
            distinct, twins = np.unique(_first_on_meridian(self.file_lon), return_inverse=True)
            order, eastwards, self.is_periodic = _order_eastwards(self.file_lon[distinct])
            self._columns, self._file_columns = distinct[order], np.argsort(order)[twins]
            self.lat, self.lon = self.file_lat[self._rows, None], eastwards[None]
        else:
            self._cells = _pack_stations(self.file_lat, self.file_lon) if stations else self._all_cells()
            self.lat, self.lon = self.file_lat.ravel()[self._cells], self.file_lon.ravel()[self._cells] % 360
            if not stations:
                self.lon = np.unwrap(np.unwrap(self.lon, period=360, axis=0), period=360, axis=1)
        self.shape: tuple[int, ...] = np.broadcast_shapes(self.lat.shape, self.lon.shape)
        self.file_shape = (self.file_lat.size, self.file_lon.size) if self.is_regular else self.file_lat.shape
        self.digest = self._digest()

    def _all_cells(self) -> np.ndarray:
        return np.arange(self.file_lat.size).reshape(self.file_lat.shape)

    def _digest(self) -> str:
        content = repr((self.shape, self.is_stations)).encode() + self.lat.tobytes() + self.lon.tobytes()
        return hashlib.sha256(content).hexdigest()[:32]

    def __hash__(self) -> int:
        return hash(self.digest)

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and other.digest == self.digest

    def is_close(self, other: "Grid") -> bool:
        """Tells whether the cells are the same, up to the rounding of stored coordinates."""
        return (self.lat.shape, self.lon.shape) == (other.lat.shape, other.lon.shape) and all(
            np.allclose(mine, theirs, rtol=0, atol=TOLERANCE_DEGREES)
            for mine, theirs in ((self.lat, other.lat), (self.lon, other.lon))
        )

    def with_coordinates(self, lat: np.ndarray, lon: np.ndarray) -> "Grid":
        """Returns a grid of the same kind at these coordinates. Reordered stations give the same cells."""
        other = Grid(lat, lon, self.is_stations)
        if self.is_stations and other.file_lat.size == self.file_lat.size:
            # Spare cells lie at the last station, so they would move with the order.
            same = copy.copy(other)
            is_spare = self._cells < 0
            same.lat = np.where(is_spare, self.lat, other.lat)
            same.lon = np.where(is_spare, self.lon, other.lon)
            same.digest = same._digest()
            if same.is_close(self):
                return same
        return other

    def describe(self) -> str:
        """Returns the grid's size and extent as text, for messages."""
        if self.is_stations:
            return f"{self.file_lat.size} stations"
        extent = f"{self.lat.min():g}…{self.lat.max():g}°N, {self.file_lon.min():g}…{self.file_lon.max():g}°E"
        return f"{self.shape[0]}×{self.shape[1]} cells ({extent})"

    def pack(self, values: np.ndarray) -> np.ndarray:
        """Rearranges floats from (..., *file_shape) to (..., H, W). Cells without a station become NaN."""
        if self.is_regular:
            return values.take(self._rows, -2).take(self._columns, -1)
        packed = values.reshape(*values.shape[: -len(self.file_shape)], -1)[..., self._cells]
        packed[..., self._cells < 0] = np.nan
        return packed

    def unpack(self, values: np.ndarray) -> np.ndarray:
        """Rearranges (..., H, W) back to (..., *file_shape)."""
        if self.is_regular:
            return values.take(np.argsort(self._rows), -2).take(self._file_columns, -1)
        places = np.argsort(self._cells, axis=None)[-self.file_lat.size :]
        return values.reshape(*values.shape[:-2], -1)[..., places.reshape(self.file_shape)]

    def area_weights(self) -> np.ndarray:
        """Returns cos(latitude), scaled to the mean 1 and shaped (H, 1) or (H, W). Stations all weigh 1."""
        if self.is_stations:
            return np.ones_like(self.lat)
        weights = np.cos(np.deg2rad(self.lat)).clip(min=0)
        return weights / weights.mean()

    def spacing_class(self) -> str:
        """Returns the key of `SPACING_CLASSES` in whose range the distance between rows lies."""
        spacing = np.abs(np.diff(self.lat, axis=0)).mean() if self.shape[0] > 1 else 0.0
        above = (name for name, bound in SPACING_CLASSES.items() if spacing > bound + TOLERANCE_DEGREES)
        return next(above, "finest")

    def patch_centres(self, size: int) -> tuple[np.ndarray, np.ndarray]:
        """Returns the mean latitude, and the mean longitude in 0…360, of size×size patches, each (h, w)."""
        lat, lon = self._patches(size)
        return lat.mean((1, 3)), lon.mean((1, 3)) % 360

    def patch_root_areas(self, size: int, delta: float, float32: bool) -> Tensor:
        """Returns Aurora's measure of each patch's side in km, (h, w). A cell is `delta` degrees wide.

        The shortest wavelengths of the scale code resolve float32 rounding. Published weights have learnt
        from that rounding, but it may differ between processors, so it is not the default.
        """
        dtype = torch.float32 if float32 and size > 1 else torch.float64
        margin = 0 if size > 1 else delta / 2
        south, north, west, east = (
            torch.from_numpy(edge).to(dtype).deg2rad()
            for cells in self._patches(size)
            for edge in (cells.min((1, 3)) - margin, cells.max((1, 3)) + margin)
        )
        area = EARTH_RADIUS_KM**2 * math.pi * (north.sin() - south.sin()).abs() * (east - west)
        return area.clamp(min=SMALLEST_AREA_KM2).sqrt()

    def _patches(self, size: int) -> list[np.ndarray]:
        """Returns latitudes and longitudes as (h, size, w, size), continued evenly into the padding."""
        padding = [(0, -length % size) for length in self.shape]
        padded = (
            np.pad(np.broadcast_to(degrees, self.shape), padding, "reflect", reflect_type="odd")
            for degrees in (self.lat, self.lon)
        )
        return [cells.reshape(len(cells) // size, size, -1, size) for cells in padded]


def _first_on_meridian(lon: np.ndarray) -> np.ndarray:
    """Returns, for each column, the first one that lies on its meridian."""
    order, first = np.argsort(lon % 360, kind="stable"), np.arange(len(lon))
    gaps = np.diff(lon[order] % 360, append=lon[order[0]] % 360 + 360)
    for place in np.flatnonzero(gaps < 1e-7):
        one, other = sorted((order[place], order[(place + 1) % len(lon)]))
        # Only a grid that goes round the globe has a reason to come back to a meridian.
        if abs(lon[one] - lon[other]) < 1 and not (other - one == len(lon) - 1 > 1):
            raise InputError(f"The meridian {lon[one] % 360:g}°E appears twice. Drop one of its two columns.")
        first[other] = first[one]
    return first


def _order_eastwards(lon: np.ndarray) -> tuple[np.ndarray, np.ndarray, bool]:
    """Returns the columns from west to east, their rising longitudes, and whether they close the circle."""
    order = np.argsort(lon % 360, kind="stable")
    eastwards = lon[order] % 360
    gaps = np.diff(eastwards, append=eastwards[0] + 360)
    is_periodic = len(lon) > 1 and np.allclose(gaps, 360 / len(lon), rtol=0.01, atol=0)
    # A region begins after its widest gap, so that it stays in one piece across 0° and 180°.
    start = 0 if is_periodic else (gaps.argmax() + 1) % len(lon)
    eastwards = np.concatenate([eastwards[start:], eastwards[:start] + 360])
    return np.roll(order, -start), eastwards, bool(is_periodic)


def _pack_stations(lat: np.ndarray, lon: np.ndarray) -> np.ndarray:
    """Returns (H, W) station numbers, with -1 in spare cells: bands of latitude, each from west to east."""
    lat, lon = lat.ravel(), lon.ravel() % 360
    meridians = np.unique(lon)
    western_edge = meridians[np.diff(meridians, prepend=meridians[-1] - 360).argmax()]
    eastwards = (lon - western_edge) % 360
    width = math.ceil(math.sqrt(lat.size))
    cells = np.full((math.ceil(lat.size / width), width), -1)
    southwards = np.lexsort((eastwards, -lat))
    for row, start in zip(cells, range(0, lat.size, width), strict=True):
        band = southwards[start : start + width]
        row[: len(band)] = band[np.argsort(eastwards[band], kind="stable")]
    return cells
