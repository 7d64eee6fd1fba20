"""Fits cubic B-splines to the radial functions of a `MomentForm`, and expands its harmonics in monomials.

A spline has two continuous derivatives, and the exact value and slope at the cut-off. Its knots are evenly
spaced in √r, and so lie closer at short distances, where the functions vary faster.
"""

import itertools
import math
from typing import NamedTuple, Self

import numpy as np
import torch
from scipy.interpolate import BSpline, make_interp_spline

from runner.domains.atomistic.fused.simd import LANES
from runner.domains.atomistic.model.moment_form import MomentForm
from runner.domains.atomistic.model.wall import COULOMB, ZBL_LENGTH, ZBL_SCREENING, Wall

SHORTEST = 0.4
"""Where the tables start, in Å. The shortest chemical bond has 0.74 Å."""
INTERVAL_COUNTS = (64, 96, 128, 192, 256, 384, 512, 768, 1024, 1536, 2048, 3072, 4096, 6144, 8192)
GOAL, LIMIT = 2e-5, 2e-4
"""Bounds on the error of a spline's slope anywhere, relative to the slope there plus a typical pair's.

A spline grows until it meets the goal. The rounding of its coefficients grows too, and may prevent that. The
best one is then used if it is within the limit.
"""


class Splines(NamedTuple):
    """The splines of all pairs of types, as the loops read them."""

    coefficients: np.ndarray
    """Flat float32, with rows of `width` numbers. An interval reads four consecutive rows."""
    first_row: np.ndarray
    """(types, types)"""
    intervals: np.ndarray
    """(types, types): the number of intervals, or 0 if the pair has no spline."""
    density: np.ndarray
    """(types, types): the intervals for each unit of √r. The last one ends at the cut-off."""
    width: int
    channels: int
    """The number of channels, rounded up to whole vectors. A row has them once, or once for each degree."""
    start: float
    """The smallest √r that all splines cover. `end` is that of the cut-off."""
    end: float


class Sparse(NamedTuple):
    """The entries of a matrix that are not 0, row by row."""

    starts: np.ndarray
    """(rows + 1,) uint64. Unsigned numbers spare Numba its tests for a negative index."""
    columns: np.ndarray
    values: np.ndarray

    @classmethod
    def of(cls, matrix: np.ndarray) -> Self:
        """Takes entries below 1e-6 for rounding errors."""
        rows, columns = (np.abs(matrix) > 1e-6).nonzero()
        starts = np.searchsorted(rows, np.arange(len(matrix) + 1)).astype(np.uint64)
        return cls(starts, columns.copy(), matrix[rows, columns].astype(np.float32))


class WallTerms(NamedTuple):
    """The constants of a `Wall`. The arrays are (types, types), in eV and Å."""

    radii: np.ndarray
    strengths: np.ndarray
    inverse_lengths: np.ndarray
    full_strength: float
    screening: tuple[tuple[float, float], ...] = ZBL_SCREENING

    @classmethod
    def of(cls, wall: Wall) -> Self:
        """Reads a wall in float64."""
        charges = wall.charges.numpy()
        inverse_lengths = np.add.outer(charges**0.23, charges**0.23) / ZBL_LENGTH
        strengths = COULOMB * np.outer(charges, charges)
        return cls(wall.radii.numpy(), strengths, inverse_lengths, wall.full_strength)


class Monomials(NamedTuple):
    """The products xᵃ yᵇ zᶜ up to some degree, in which the loops sum the moments.

    On the sphere z² is 1 − x² − y², so c is 0 or 1, and there are as many monomials as harmonics.
    """

    parent: np.ndarray
    """(monomials,): each is an earlier one, its parent, times `factor`, which is one of x, y and z."""
    factor: np.ndarray
    groups: np.ndarray
    """Where the monomials of each set of radial functions start, and where the last ones end."""
    to_harmonics: Sparse
    transposed: Sparse


class RadialTables:
    """Fits the spline of a pair of types when it is first needed. `form` must compute in float64."""

    def __init__(self, form: MomentForm, num_types: int, rcut: float) -> None:
        self._form = form
        start, end = math.sqrt(max(SHORTEST, form.shortest)), math.sqrt(rcut)
        self._tried = np.zeros((num_types, num_types), dtype=bool)
        _, self.num_groups, self.num_channels = self._exact(np.array([end]), 0, 0).shape
        channels = LANES * math.ceil(self.num_channels / LANES)
        first_row, intervals = np.zeros((2, num_types, num_types), dtype=np.int64)
        rows, density = np.zeros(0, dtype=np.float32), np.zeros(intervals.shape)
        width = self.num_groups * channels
        self.splines = Splines(rows, first_row, intervals, density, width, channels, start, end)

    def cover(self, centre_types: np.ndarray, neighbour_types: np.ndarray) -> bool:
        """Fits the missing splines between these types. Returns whether all of them are accurate enough."""
        splines, wanted = self.splines, np.ix_(centre_types, neighbour_types)
        if splines.start < splines.end and not self._tried[wanted].all():
            parts = [splines.coefficients]
            for pair in itertools.product(centre_types.tolist(), neighbour_types.tolist()):
                if not self._tried[pair] and (fitted := self._fit(*pair)):
                    rows, splines.density[pair] = fitted
                    splines.first_row[pair] = sum(map(len, parts)) // splines.width
                    splines.intervals[pair] = len(rows) - 3
                    parts.append(np.pad(rows, [(0, 0), (0, 0), (0, -self.num_channels % LANES)]).ravel())
            # torch aligns its memory, so that no vector straddles two cache lines.
            self.splines = splines._replace(coefficients=torch.tensor(np.concatenate(parts)).numpy())
            self._tried[wanted] = True
        return bool(splines.intervals[wanted].all())

    def _exact(self, roots: np.ndarray, *pair: int) -> np.ndarray:
        with torch.no_grad():
            return self._form.radial(torch.from_numpy(roots**2), *pair).numpy()

    def _slopes(self, roots: np.ndarray, *pair: int, step: float = 1e-6) -> np.ndarray:
        return (self._exact(roots + step, *pair) - self._exact(roots - step, *pair)) / (2 * step)

    def _knots(self, count: int) -> tuple[np.ndarray, float]:
        """Returns the √r of about `count` intervals and of three more at each end, and their spacing."""
        start, end = self.splines.start, self.splines.end
        spacing, joint = (end - start) / count, math.sqrt(self._form.joint or 0)
        if start < joint < end - spacing:
            spacing = (end - joint) / math.ceil((end - joint) / spacing)
        return end - spacing * np.arange(math.ceil((end - start) / spacing - 1e-9) + 3, -4, -1), spacing

    def _fit(self, *pair: int) -> tuple[np.ndarray, float] | None:
        """Returns the float32 coefficients and the density of the smallest spline that is accurate enough."""
        best, least = None, LIMIT
        for knots, spacing in map(self._knots, INTERVAL_COUNTS):
            values, (first, last) = self._exact(knots[3:-3], *pair), self._slopes(knots[[3, -4]], *pair)
            ends = [(1, first)], [(1, last)]
            spline = make_interp_spline(knots[3:-3], values, t=knots, bc_type=ends, check_finite=False)
            rows = spline.c.astype(np.float32)
            # The slope of a cubic spline is worst at 0.21 and 0.79 of an interval.
            probes = (knots[3:-4, None] + spacing * np.array([0.21, 0.79])).ravel()
            exact = self._slopes(probes, *pair)
            errors = np.linalg.norm(BSpline(knots, rows, 3)(probes, 1) - exact, axis=2)
            sizes = np.linalg.norm(exact, axis=2)
            typical = np.average(sizes, axis=0, weights=probes**5)  # The number of pairs grows as r² dr.
            # The last term admits the rounding noise in the slope of a constant.
            if (error := (errors / (sizes + typical + 1e-7)).max()) < least:
                best, least = (rows, 1 / spacing), error
            if least <= GOAL:
                break
        return best


def expand_harmonics(form: MomentForm, num_groups: int) -> Monomials:
    """Returns the monomials of a float64 `form` that has `num_groups` sets of radial functions."""
    degrees = range(form.max_degree + 1)
    factors = [each for n in degrees for each in itertools.combinations_with_replacement(range(3), n)]
    factors = [each for each in factors if each.count(2) < 2]
    directions = np.random.default_rng(0).normal(size=(3, 16 * len(factors)))
    directions /= np.linalg.norm(directions, axis=0)
    monomials = np.stack([directions[list(each)].prod(0) for each in factors])
    harmonics = form.harmonics(torch.from_numpy(directions)).numpy()
    groups = np.array([*range(num_groups), len(degrees)]) ** 2
    matrix = np.zeros((len(harmonics), len(factors)))
    for rows in itertools.starmap(slice, itertools.pairwise(groups)):
        matrix[rows, rows] = np.linalg.lstsq(monomials[rows].T, harmonics[rows].T)[0].T
    if not np.allclose(matrix @ monomials, harmonics, atol=1e-9):
        raise ValueError(f"The harmonics of {type(form).__name__} are not the polynomials that it declares.")
    parent = np.array([factors.index(each[:-1]) for each in factors])
    factor = np.array([factors.index(each[-1:]) for each in factors])
    return Monomials(parent, factor, groups, Sparse.of(matrix), Sparse.of(matrix.T))
